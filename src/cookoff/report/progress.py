"""Show a search's progress: live in a terminal or a notebook, and as a few log lines elsewhere."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

lazy from rich import console, live, progress_bar, table, text

from cookoff.io.messages import escape_for_terminal
from cookoff.report.formatting import format_count, format_metric, format_number

type ProgressCallback = Callable[[float, int, float, str], None]

# Drawing holds the GIL for about a millisecond, so it runs at this rate and not for each result.
_REFRESH_RATE = 4
_LOG_LINE_COUNT = 4
_BAR_WIDTH = 20


class _Status:
    def __init__(self, time_budget: float | None, metric: str, seconds: float) -> None:
        self.time_budget = time_budget
        self._metric = escape_for_terminal(format_metric(metric))
        self._started = time.perf_counter() - seconds
        self._best: tuple[int, float, str] | None = None
        self._next_log_time = 0.0

    def update(self, seconds: float, n_trials: int, best_loss: float, best_family: str) -> None:
        self._started = time.perf_counter() - seconds
        self._best = n_trials, best_loss, best_family

    def log(self, seconds: float, n_trials: int, best_loss: float, best_family: str) -> None:
        """Print the first result, then a line per quarter of the budget or doubling of the time."""
        if seconds < self._next_log_time or sys.stderr is None:
            return
        self.update(seconds, n_trials, best_loss, best_family)
        print(self, file=sys.stderr, flush=True)
        step = self.time_budget / _LOG_LINE_COUNT if self.time_budget else max(seconds, 2)
        self._next_log_time = seconds + step

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def __str__(self) -> str:
        clock = f"{self.seconds:.1f}" + (f"/{self.time_budget:g} s" if self.time_budget else " s")
        if self._best is None:
            return f"{clock}  starting the first trials"
        n_trials, loss, family = self._best
        return (
            f"{clock}  {format_count(n_trials, 'trial')}, validation {self._metric} "
            f"{format_number(loss)}, best family: {family}"
        )


@contextmanager
def show_progress(
    time_budget: float | None, metric_name: str, elapsed_seconds: float = 0.0
) -> Iterator[ProgressCallback]:
    """Yield the callback `update(seconds, n_trials, best_loss, best_family)`."""
    status = _Status(time_budget, metric_name, elapsed_seconds)
    ipython = sys.modules.get("IPython")
    is_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    display = _open_notebook_display(status) if is_notebook else _open_terminal_display(status)
    with display or nullcontext():
        yield status.update if display else status.log


def _open_terminal_display(status: _Status) -> AbstractContextManager[object] | None:
    """Return a live display, or None if standard error is not an interactive terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        return None

    def render() -> table.Table:
        bar = progress_bar.ProgressBar(status.time_budget, status.seconds, _BAR_WIDTH)
        line = table.Table.grid(padding=(0, 1))
        line.add_row(bar, text.Text(str(status), no_wrap=True, overflow="crop"))
        return line

    if not (terminal := console.Console(stderr=True)).is_interactive:
        return None
    return live.Live(
        get_renderable=render,
        console=terminal,
        refresh_per_second=_REFRESH_RATE,
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def _open_notebook_display(status: _Status) -> Iterator[None]:
    """Keep updating one output of the cell, which needs no widget extension."""
    from IPython.display import display

    def make_mime_bundle(is_done: bool = False) -> dict[str, str]:
        fraction = 1 if is_done else status.time_budget and status.seconds / status.time_budget
        attribute = "" if fraction is None else f' value="{fraction:.3f}"'
        markup = f"<progress{attribute}></progress> {html.escape(str(status))}"
        return {"text/html": markup, "text/plain": str(status)}

    def update_until_done() -> None:
        while not done.wait(1 / _REFRESH_RATE):
            output.update(make_mime_bundle(), raw=True)

    output, done = display(make_mime_bundle(), raw=True, display_id=True), threading.Event()
    thread = threading.Thread(target=update_until_done, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        output.update(make_mime_bundle(is_done=True), raw=True)
