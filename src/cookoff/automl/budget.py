"""The clock of a fit, and the division of its time budget among the stages."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Self


class Clock:
    """Measures the seconds that count against a time budget."""

    def __init__(self, elapsed_seconds: float = 0.0) -> None:
        self._start_time = time.perf_counter() - elapsed_seconds

    def get_time(self) -> float:
        return time.perf_counter() - self._start_time

    def add_seconds(self, seconds: float) -> None:
        """Count the time of a resumed run or, if `seconds` is negative, exempt a compilation."""
        self._start_time -= seconds


@dataclass(frozen=True)
class Budget:
    """The part of a time budget that is available to a stage. All times are on `clock`."""

    clock: Clock = field(default_factory=Clock)
    #: The time budget of the whole fit. None is no limit.
    seconds: float | None = None
    #: If False, `seconds` only sizes the work.
    is_strict: bool = True
    #: Later stages have reserved the rest of this fraction, and `reserved_seconds` within it.
    available_fraction: float = 1.0
    reserved_seconds: float = 0.0

    @property
    def planned_end(self) -> float:
        """The time at which the stage should end."""
        if self.seconds is None:
            return math.inf
        return self.seconds * self.available_fraction - self.reserved_seconds

    @property
    def deadline(self) -> float:
        """The time at which the stage's jobs are cancelled."""
        return self.planned_end if self.is_strict else math.inf

    def get_time(self) -> float:
        return self.clock.get_time()

    def reserve(self, *, fraction: float = 0.0, seconds: float = 0.0) -> Self:
        """Return the budget that remains after reserving time for a later stage."""
        return replace(
            self,
            available_fraction=self.available_fraction * (1 - fraction),
            reserved_seconds=self.reserved_seconds + seconds,
        )

    def check_overrun(self) -> None:
        """Raise ValueError if preprocessing alone has exceeded the budget and its tolerance."""
        limit, elapsed = self.seconds, self.get_time()
        if self.is_strict and limit is not None and elapsed > limit + max(0.3, 0.05 * limit):
            raise ValueError(
                f"Preprocessing the table took {elapsed:.1f} s, more than the whole budget of "
                f"{limit:g} s. Give at least {math.ceil(3 * elapsed)} s, or fewer rows."
            )
