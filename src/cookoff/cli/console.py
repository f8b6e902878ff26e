"""The process's interface to its terminal: messages and signals."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from cookoff.atomic import describe_write_errors
from cookoff.io.messages import escape_for_terminal

STDOUT_NAME = "<stdout>"
#: By the shells' convention, the exit code after a signal is this plus the signal's number.
SIGNAL_EXIT_BASE = 128
# `timeout` and launchers signal both the process and its group, which counts as one signal.
_DEBOUNCE_SECONDS = 0.05
_SIGNALS = [getattr(signal, s) for s in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, s)]


def print_message(text: str, stream: TextIO | None = None) -> None:
    """Print one line, by default to stdout. It may quote a table, so control codes are escaped."""
    stream = stream or sys.stdout
    with describe_write_errors(STDOUT_NAME if stream is sys.stdout else "<stderr>"):
        print(escape_for_terminal(text), file=stream, flush=True)


def print_error(text: str) -> None:
    print_message(text, sys.stderr)


class Interrupted(Exception):
    """A signal stopped the command. The message says what was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class _SignalHandler:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._received_time = 0.0
        self._previous_hook = sys.unraisablehook

    def raise_or_exit(self, signal_number: int, frame: Any) -> None:
        if self.signal_number is None:
            self.signal_number, self._received_time = signal_number, time.monotonic()
            raise KeyboardInterrupt
        if time.monotonic() - self._received_time > _DEBOUNCE_SECONDS:
            os._exit(SIGNAL_EXIT_BASE + signal_number)

    def raise_again(self, unraisable: Any) -> None:
        """Repeat a signal whose exception was dropped in a finalizer or a C callback of Numba."""
        if unraisable.exc_type is KeyboardInterrupt and self.signal_number is not None:
            signal_number, self.signal_number = self.signal_number, None
            threading.Timer(0.01, signal.raise_signal, [signal_number]).start()
        else:
            self._previous_hook(unraisable)


@contextmanager
def handle_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block on a first signal, and exit at once on a second.

    The KeyboardInterrupt leaves the block as `Interrupted`.
    """
    handler = _SignalHandler()
    with ExitStack() as cleanup:
        for number in _SIGNALS:
            cleanup.callback(signal.signal, number, signal.signal(number, handler.raise_or_exit))
        cleanup.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = handler.raise_again
        try:
            yield
        except KeyboardInterrupt as interrupt:
            raise Interrupted(str(interrupt), handler.signal_number or signal.SIGINT) from None
        except Exception:
            if handler.signal_number is None:
                raise
            # An import or a compiled call may have wrapped the interrupt in another exception.
            raise Interrupted("", handler.signal_number) from None
