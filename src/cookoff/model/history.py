"""What a model records of the fit that produced it. The keys of the typed dicts are stored."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, ClassVar, Literal, Self, TypedDict

import msgspec

from cookoff.objectives.bounds import Bounds
from cookoff.serialization.component import State, StateReader


class FitStopReason(StrEnum):
    """Why the search ended. The values are stored, and shown in reports."""

    TIME_BUDGET = "the time was spent"
    PLATEAU = "more time was not helping"
    ALL_TRIALS_DECIDED = "every trial was decided"
    RETRAINED = "an earlier model's members were trained again"
    INTERRUPTED = "interrupted"
    WORKERS_LOST = "workers lost"


type TrialOutcome = Literal["blended", "finished", "eliminated", "out of time", "failed"]


class TrialRecord(TypedDict):
    """A trial at its best result: one row of the leaderboard."""

    trial: int
    family: str
    status: TrialOutcome
    rung: int
    resource: int
    loss: float | None
    weight: float
    seconds: float
    settings: dict[str, Any]
    error: str | None


class JobSummary(TypedDict):
    """One job. Its `loss` is None if it failed or was stopped."""

    trial: int
    family: str
    rung: int
    resource: int
    loss: float | None
    started: float
    finished: float
    error: str | None
    stopped: bool


class FamilyRecord(TypedDict):
    """One family's part in the search. `resource` names what its `rungs` count."""

    resource: str
    rungs: list[int]
    seconds: float
    weight: float


class GroupRecord(TypedDict, total=False):
    """The `count` groups that `rows` dependent rows form. Empty if none were inferred."""

    rows: int
    count: int
    key_columns: list[str]
    #: The validation loss on rows that match a training group.
    known_loss: float | None


class Roles(TypedDict, total=False):
    """The arguments of `fit` that were passed: the name of a column, or None for a vector."""

    sample_weight: str | None
    groups: str | None
    time: str | None


class StoredConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of a fit that a refit reuses."""

    time_budget: int | float | None = msgspec.field(name="time_budget", default=None)
    #: None for a callable, which is not stored.
    metric: str | None = msgspec.field(name="metric", default=None)
    bounds: Bounds | None = msgspec.field(name="bounds", default=None)
    #: Extreme targets that the user has confirmed.
    allowed_targets: tuple[float, ...] = msgspec.field(name="true_targets", default=())
    seed: int = msgspec.field(name="seed", default=0)
    monotone: dict[str, int] = msgspec.field(name="monotone", default_factory=dict)
    cv: int | None = msgspec.field(name="cv", default=None)
    series: tuple[str, ...] | None = msgspec.field(name="series", default=None)
    #: The columns that a refit left out, with the kind that was requested for each.
    unused_columns: dict[str, str | None] = msgspec.field(name="idle", default_factory=dict)
    #: `cv` was a splitter or a list of splits, which is not stored.
    has_user_splits: bool = msgspec.field(name="has_user_splits", default=False)


@dataclass(frozen=True)
class History:
    """The record of a fit, available as `Model.history`.

    Attributes
    ----------
    metric : str
        The name of the metric or of the callable. Every loss here is a value of it.
    time_budget : float or None
        The budget in seconds.
    seconds : float
        The duration of the fit.
    slots : int
        How many jobs could run at once.
    stop_reason : FitStopReason
        Why the search ended.
    row_count : int
        The number of rows passed to the fit.
    missing_target_count : int
        How many of them had no target.
    training_row_count : int
        How many were trained on.
    validation_row_count : int
        How many were validated on. Duplicate rows count once.
    sampled : bool
        Whether time or memory allowed training on only a sample of the rows.
    target_mean : float
        The weighted mean of the target.
    validation : str
        A description of the folds, for display.
    notes : list of str
        Warnings about the data.
    validation_loss : float or None
        The ensemble's loss on the rows that selected it, so slightly optimistic. None if no trial
        finished.
    validation_sample : dict of str to list of float
        `actual`, `predicted`, `linear` (the baseline) and `weight` for a sample of the validation
        rows. For series, also `last value` and `last season`.
    families : dict of str to FamilyRecord
        By the family's name.
    jobs : list of JobSummary
        In the order of the journal.
    trials : list of TrialRecord
        Best first.
    progress : list of [float, float]
        Pairs of the seconds elapsed and the loss of the best ensemble by then.
    roles : dict
        Those of `sample_weight`, `groups` and `time` that were passed: the name of a column, or
        None for a vector.
    config : StoredConfig
        The other arguments that a refit reuses.
    timeline : dict of str to list of float
        For series, the mean actual and predicted values of the backtests at each time.
    inferred_groups : dict
        Empty unless groups of dependent rows were inferred. Then the `count` of groups that the
        `rows` form, their `key_columns`, and `known_loss`: the validation loss on rows that match
        a group, or None.
    extras : dict
        JSON that the command line adds, to read new files as it read the training file.
    """

    type_name: ClassVar[str] = "history"

    metric: str
    time_budget: int | float | None
    seconds: float
    slots: int
    stop_reason: FitStopReason
    row_count: int
    missing_target_count: int
    training_row_count: int
    validation_row_count: int
    sampled: bool
    target_mean: float
    validation: str
    notes: list[str]
    validation_loss: float | None
    validation_sample: dict[str, list[float]]
    families: dict[str, FamilyRecord]
    jobs: list[JobSummary]
    trials: list[TrialRecord]
    progress: list[list[float]]
    roles: Roles = field(default_factory=Roles)
    config: StoredConfig = field(default_factory=StoredConfig)
    timeline: dict[str, list[float]] = field(default_factory=dict)
    inferred_groups: GroupRecord = field(default_factory=GroupRecord)
    extras: dict[str, Any] = field(default_factory=dict)

    def get_state(self) -> State:
        """Return the values to store.

        Returns
        -------
        state : dict
        """
        return {key: getattr(self, name) for key, name in _ATTRIBUTE_OF_KEY.items()}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Rebuild the history from a model file.

        Parameters
        ----------
        state : StateReader

        Returns
        -------
        history : History
        """
        types = {attribute.name: attribute.type for attribute in fields(cls)}
        items = _ATTRIBUTE_OF_KEY.items()
        return cls(**{name: state.read_field(key, types[name]) for key, name in items})


_ATTRIBUTE_OF_KEY = {
    "metric": "metric",
    "time_budget": "time_budget",
    "seconds": "seconds",
    "slots": "slots",
    "stop_reason": "stop_reason",
    "rows": "row_count",
    "rows_without_target": "missing_target_count",
    "rows_used": "training_row_count",
    "rows_scored": "validation_row_count",
    "sampled": "sampled",
    "target_mean": "target_mean",
    "validation": "validation",
    "notes": "notes",
    "validation_loss": "validation_loss",
    "validation_sample": "validation_sample",
    "families": "families",
    "jobs": "jobs",
    "trials": "trials",
    "progress": "progress",
    "roles": "roles",
    "arguments": "config",
    "timeline": "timeline",
    "inferred_groups": "inferred_groups",
    "extras": "extras",
}
