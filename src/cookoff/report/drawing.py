"""Draw the report's records. Each function draws on `ax` and returns it."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from cookoff.columns.cells import shorten_text
from cookoff.report.axes import (
    BLUE,
    DARK,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    format_tick,
    set_row_labels,
    set_up_axes,
)
from cookoff.report.details import Points, Timeline, TreeSample
from cookoff.report.formatting import format_count, format_duration, format_metric, format_number
from cookoff.report.inspection import Importance, PartialDependence
from cookoff.report.summary import SearchLog, SearchSummary
lazy from cookoff.trees.diagnostics import plot_shapes

#: The number of trials that are drawn for one family.
MAX_TRIALS = 500
_MAX_JOBS = 1000
_STATUS_COLORS = {"blended": BLUE, "winner": BLUE, "finished": DARK}
_DASHED = 0, (3, 3)
_MAX_TREND_BINS = 12
_MIN_ROWS_PER_BIN = 25
_SECONDS_PER_DAY = 86_400
_MAX_CELL_LENGTH = 12
_TREE_AXIS_LABELS = {
    "leaf_depth": ("depth", "leaves"),
    "node_size": ("rows", "nodes"),
    "split_imbalance": ("|left − right| / (left + right)", "splits"),
}


def draw_trials(ax: Axes, search: SearchSummary, log: SearchLog, family: str) -> Axes:
    """Draw a line for each trial, which ends in a cross if it was eliminated. Rungs are dashed."""
    trials, schedule = log.group_by_family()[family][:MAX_TRIALS], search.families[family]
    resources, losses = np.array([(j.resource, j.loss) for _, jobs in trials for j in jobs]).T
    # Larger losses are clipped, so that a few outliers do not flatten the other lines.
    best, upper_quartile = np.quantile(losses, [0, 0.75])
    max_loss = best + 2.5 * (upper_quartile - best) if upper_quartile > best else np.inf
    ax.set_xscale("log")
    set_up_axes(ax, schedule.resource, f"validation {format_metric(search.metric)}")
    for color in (GRAY, DARK, BLUE):
        points: list[tuple[float, float]] = []
        for trial, jobs in trials:
            if _STATUS_COLORS.get(trial.status, GRAY) == color:
                points += [*((job.resource, job.loss) for job in jobs), (np.nan, np.nan)]
        if not points:
            continue
        x, y = np.array(points).T
        y, is_last = np.minimum(y, max_loss), np.append(np.isnan(x[1:]), False)
        is_eliminated, is_clipped = is_last & (color == GRAY), y == max_loss
        ax.plot(x, y, color=color, linewidth=0.8 if color == GRAY else 1.7)
        is_dot = ~is_eliminated & ~is_clipped & ~np.isnan(x)
        for marker, mask in (("o", is_dot), ("x", is_eliminated & ~is_clipped), ("^", is_clipped)):
            if mask.any():
                size = 3 if (marker, color) == ("o", GRAY) else 5
                ax.plot(x[mask], y[mask], marker, color=color, markersize=size)

    low, high = resources.min(), resources.max()
    rungs = schedule.rungs[: np.searchsorted(schedule.rungs, high) + 1]
    ticks = rungs[:: -(-len(rungs) // 6)]
    ax.set_xticks(ticks, [format_tick(float(f"{r:.3g}") if r > 9999 else r) for r in ticks])
    ax.minorticks_off()
    ax.set_xlim(max(min(low, rungs[0]), 1) / 1.3, max(high, rungs[-1]) * 1.3)
    for rung in rungs:
        ax.axvline(rung, color=GRAY, linewidth=0.7, linestyle=_DASHED, zorder=1)
    return ax


def draw_progress(ax: Axes, search: SearchSummary, log: SearchLog) -> Axes:
    """Draw the best loss so far as a step line, and each job's loss as a dot."""
    set_up_axes(ax, "seconds", f"validation {format_metric(search.metric)}")
    if not log.progress:
        return ax
    seconds, losses = np.array(log.progress).T
    end = max(search.seconds, seconds[-1])
    jobs = np.array([(j.seconds, j.loss) for j in log.jobs[:: -(-len(log.jobs) // _MAX_JOBS)]])
    # The y range ignores the first tenth of the time, whose losses would flatten the late gains.
    early_loss = losses[np.searchsorted(seconds, min(0.1 * end, seconds[-1]))]
    top = max(early_loss, np.quantile(jobs[:, 1], 0.4))
    margin = 0.08 * (top - losses[-1] or abs(top) or 1)
    ax.plot(*jobs.T, "o", color=GRAY, markersize=3.5, markeredgewidth=0, label="one trial")
    steps = np.append(seconds, end), np.append(losses, losses[-1])
    ax.plot(*steps, drawstyle="steps-post", color=BLUE, linewidth=2, label="best so far")
    ax.set(xlim=(0, 1.02 * end), ylim=(losses[-1] - margin, top + 3 * margin))
    return ax


def draw_family_time(ax: Axes, search: SearchSummary) -> Axes:
    """Draw a bar for each family, which is blue if the family is in the ensemble."""
    families = sorted(search.families.items(), key=lambda item: -item[1].seconds)
    seconds = [family.seconds for _, family in families]
    set_up_axes(ax, "seconds of work", grid="x")
    colors = [BLUE if family.weight else GRAY for _, family in families]
    ax.barh(range(len(families)), seconds, 0.6, color=colors)
    for row, (_, family) in enumerate(families):
        label = f"  {format_duration(family.seconds)}, {format_count(family.trials, 'trial')}"
        ax.text(family.seconds, row, label, va="center", color=DARK)
    ax.set_xlim(0, 1.5 * max(seconds, default=0) or 1)
    ax.spines["left"].set_color(LIGHT_GRAY)
    set_row_labels(ax, [name for name, _ in families])
    return ax


def draw_predictions(ax: Axes, points: Points, target: str | None = None) -> Axes:
    set_up_axes(ax, f"actual {target or ''}".strip(), "predicted")
    _draw_scatter(ax, points.actual, points.predicted)
    limits = [np.min(points), np.max(points)]
    ax.plot(limits, limits, color=DARK, linewidth=1)
    return ax


def draw_residuals(ax: Axes, points: Points, target: str | None = None) -> Axes:
    """Draw the residuals against the predictions and, with enough rows, their binned means."""
    predicted, residuals = points.predicted, points.actual - points.predicted
    set_up_axes(ax, f"predicted {target or ''}".strip(), "actual − predicted")
    _draw_scatter(ax, predicted, residuals)
    ax.axhline(0, color=DARK, linewidth=1)
    if (n_bins := min(_MAX_TREND_BINS, len(predicted) // _MIN_ROWS_PER_BIN)) > 2:
        bins = np.array_split(np.argsort(predicted), n_bins)
        means = np.array([(predicted[rows].mean(), residuals[rows].mean()) for rows in bins])
        ax.plot(*means.T, color=ORANGE, linewidth=2)
    return ax


def draw_importances(ax: Axes, importances: list[Importance], metric: str) -> Axes:
    """Draw bars with error bars of two standard errors. A bar is gray if those reach zero."""
    values, errors = np.array([(each.importance, 2 * each.std_error) for each in importances]).T
    rows = np.arange(len(values))
    set_up_axes(ax, f"rise in {format_metric(metric)} when shuffled", grid="x")
    ax.barh(rows, values, 0.66, color=[BLUE if i.is_significant else GRAY for i in importances])
    ax.hlines(rows, values - errors, values + errors, color=DARK, linewidth=1)
    ax.spines["left"].set_visible(False)
    ax.axvline(0, color=GRAY, linewidth=0.8)
    set_row_labels(ax, [each.column for each in importances])
    return ax


def draw_partial_dependence(ax: Axes, curve: PartialDependence) -> Axes:
    """Draw `curve`, and its mean prediction as a dashed line."""
    predictions = np.array(curve.predictions)
    mean_style: dict[str, Any] = {"color": GRAY, "linewidth": 1, "linestyle": _DASHED}
    if curve.kind == "category":
        order = np.argsort(-predictions)
        set_up_axes(ax, "mean prediction", grid="x")
        ax.axvline(curve.mean_prediction, **mean_style)
        ax.hlines(range(len(order)), curve.mean_prediction, predictions[order], color=BLUE)
        ax.plot(predictions[order], range(len(order)), "o", color=BLUE)
        set_row_labels(ax, [str(curve.values[index]) for index in order])
        return ax
    set_up_axes(ax, curve.name, "mean prediction")
    ax.axhline(curve.mean_prediction, **mean_style)
    ax.plot(curve.values, predictions, "o-", color=BLUE, linewidth=2, markersize=4)
    if curve.kind == "date":
        _set_date_ticks(ax, curve.values)
    return ax


def draw_timeline(ax: Axes, timeline: Timeline, target: str | None = None) -> Axes:
    set_up_axes(ax, timeline.column, target or "")
    times, styles = timeline.times, ((DARK, 1.6), (BLUE, 2), (GRAY, 1))
    marker = "o" if len(times) < 30 else ""
    for (label, values), (color, width) in zip(timeline.lines.items(), styles, strict=True):
        ax.plot(times, values, marker=marker, ms=3, color=color, linewidth=width, label=label)
    ax.margins(y=0.2)
    ax.legend(loc="upper left", ncols=3, frameon=False)
    if timeline.is_date:
        _set_date_ticks(ax, times)
    return ax


def draw_tree_shape(ax: Axes, sample: TreeSample, measure: str) -> Axes:
    plot_shapes(sample.trees, measure, X=None if measure == "leaf_depth" else sample.X, ax=ax)
    ax.patches[-1].set(fill=True, color=BLUE, linewidth=0)
    set_up_axes(ax, *_TREE_AXIS_LABELS[measure])
    if measure == "node_size":
        ax.xaxis.set_major_locator(LogLocator())
        ax.minorticks_off()
    elif measure == "leaf_depth":
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    return ax


def draw_waterfall(
    ax: Axes, base: float, effects: dict[str, float], cells: dict[str, Any], top: int
) -> Axes:
    """Draw the `top` largest `effects`, labeled with their `cells`, then the sum of the others."""
    names = sorted(filter(effects.__getitem__, effects), key=lambda name: -abs(effects[name]))
    labels = [f"{n} = {_format_short_cell(cells[n])}" if n in cells else n for n in names[:top]]
    steps = [effects[name] for name in names[:top]]
    if others := names[top:]:
        labels.append(format_count(len(others), "other column"))
        steps.append(sum(effects[name] for name in others))
    totals, rows = base + np.cumsum([0, *steps]), np.arange(len(steps) + 2)

    set_up_axes(ax, "prediction", grid="x")
    colors = [BLUE if step > 0 else ORANGE for step in steps]
    ax.barh(rows[1:-1], steps, 0.66, left=totals[:-1], color=colors)
    ax.vlines(totals, rows[:-1], rows[1:], color=GRAY, linewidth=0.8, zorder=0.9)
    ax.plot(totals[[0, -1]], rows[[0, -1]], "o", color=DARK)
    step_texts = ("+" * (step > 0) + format_number(step, 3) for step in steps)
    texts = [format_number(base), *step_texts, format_number(totals[-1])]
    ends = [base, *np.maximum(totals[:-1], totals[1:]), totals[-1]]
    for row, (text, end) in enumerate(zip(texts, ends, strict=True)):
        ax.annotate(text, (end, row), (6, 0), textcoords="offset points", va="center", color=DARK)
    span = np.ptp(totals) or abs(base) or 1.0
    ax.set_xlim(totals.min() - 0.05 * span, totals.max() + 0.25 * span)
    set_row_labels(ax, ["(base)", *labels, "prediction"])
    return ax


def _format_short_cell(cell: Any) -> str:
    if cell is None or cell != cell:
        return "(missing)"
    return f"{cell:.6g}" if isinstance(cell, float) else shorten_text(str(cell), _MAX_CELL_LENGTH)


def _set_date_ticks(ax: Axes, timestamps: list[float]) -> None:
    ticks = np.linspace(timestamps[0], timestamps[-1], 7)[1::2]
    pattern = "%Y-%m-%d" if np.ptp(ticks) > 3 * _SECONDS_PER_DAY else "%m-%d %H:%M"
    dates = (datetime(1970, 1, 1) + timedelta(seconds=tick) for tick in ticks)
    ax.set_xticks(ticks, [date.strftime(pattern) for date in dates])


def _draw_scatter(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    size, alpha = (3.2, 0.35) if len(x) > 400 else (5, 0.55)
    ax.plot(x, y, "o", color=BLUE, markersize=size, markeredgewidth=0, alpha=alpha)
