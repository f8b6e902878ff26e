"""Render a summary as plain text, in the order of the HTML page."""

from collections.abc import Iterator

from cookoff.columns.cells import shorten_text
from cookoff.io.messages import escape_for_terminal
from cookoff.report import sentences
from cookoff.report.error_analysis import ErrorAnalysis
from cookoff.report.formatting import format_count, format_metric, format_number
from cookoff.report.inspection import Inspection
from cookoff.report.summary import Summary

_MAX_UNUSED_COLUMNS = 8
_MAX_IMPORTANT_COLUMNS = 3
_MAX_SEGMENTS = 2


def render_text(
    summary: Summary, inspection: Inspection | None = None, errors: ErrorAnalysis | None = None
) -> str:
    """Return the text, with control characters escaped. It omits `DataSummary.parse_messages`."""
    search = summary.search
    sections = [
        [sentences.describe_error(summary), *sentences.list_headline_details(summary)],
        [f"Warning: {warning}" for warning in summary.warnings],
        _iter_decile_lines(summary),
        _iter_error_lines(summary),
        _iter_inspection_lines(inspection, errors),
        _iter_data_lines(summary),
        [
            sentences.describe_search(search),
            sentences.describe_ensemble(search),
            search.more_time.text,
        ],
    ]
    paragraphs = ("\n".join(map(escape_for_terminal, filter(None, lines))) for lines in sections)
    return "\n\n".join(filter(None, paragraphs))


def _iter_decile_lines(summary: Summary) -> Iterator[str]:
    if calibration := summary.evaluation.calibration:
        yield "By decile of the prediction, from the lowest:"
        yield f"  {'decile':>6}{'actual':>14}{'predicted':>14}"
        for row in calibration.deciles:
            actual, predicted = format_number(row.actual, 3), format_number(row.predicted, 3)
            yield f"  {row.decile:>6}{actual:>14}{predicted:>14}"


def _iter_error_lines(summary: Summary) -> Iterator[str]:
    metric, test, scores = summary.metric, summary.test, summary.evaluation.scores
    title = f"{'Test' if test else 'Validation'} {format_metric(metric)}"
    title += f" of {summary.target}" if summary.target else ""
    confidence = f" ({sentences.describe_confidence(test, metric)})" if test else ""
    yield f"{title}: {format_number(scores[metric])}{confidence}"
    table = [["", *("R2" if name == "r2" else format_metric(name) for name in scores), ""]]
    for row in sentences.list_score_rows(summary):
        comment = f"cookoff's is {row.change}: {row.verdict}" if row.comparison and test else ""
        table.append([escape_for_terminal(row.name), *row.cells.values(), comment])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells, comment in table:
        aligned = (cell.rjust(width + 3) for cell, width in zip(cells, widths[1:-1], strict=True))
        yield f"  {name.ljust(widths[0])}{''.join(aligned)}   {comment}".rstrip()
    yield sentences.describe_evaluated_rows(summary)
    yield from sentences.describe_partial_baselines(summary)
    if test and (interval := test.default_interval):
        yield (
            f"The {interval.coverage:.0%} prediction intervals covered {interval.measured:.1%} of "
            f"the test targets, and are {format_number(interval.mean_width)} wide on average."
        )
    if summary.refitted:
        yield sentences.REFIT_MESSAGE


def _iter_inspection_lines(
    inspection: Inspection | None, errors: ErrorAnalysis | None
) -> Iterator[str]:
    importances = inspection.importances if inspection else ()
    if names := [shorten_text(each.column, 60) for each in importances if each.is_significant]:
        yield f"The model relies most on {', then '.join(names[:_MAX_IMPORTANT_COLUMNS])}."
    if errors is not None:
        yield from map(sentences.describe_weak_segment, errors.segments[:_MAX_SEGMENTS])


def _iter_data_lines(summary: Summary) -> Iterator[str]:
    if (data := summary.data) is None:
        return
    source = f"{data.file}: " if data.file else ""
    yield f"{source}{format_count(data.rows, 'row')}, {sentences.describe_column_kinds(data)}."
    if data.rows_without_target:
        yield f"Left out {format_count(data.rows_without_target, 'row')} with no target."
    if unused := [f"{n} ({kind})" for n, kind in sentences.get_unused_columns(data).items()]:
        n_omitted = len(unused) - _MAX_UNUSED_COLUMNS
        suffix = f" and {n_omitted:,} more" if n_omitted > 0 else ""
        yield f"Columns not used: {', '.join(unused[:_MAX_UNUSED_COLUMNS])}{suffix}."
    yield summary.split.test or ""
    if summary.validation and "last value" in summary.validation.baselines:
        yield summary.split.validation
