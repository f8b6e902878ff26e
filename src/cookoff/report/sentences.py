"""The sentences and table rows that the terminal, the notebook and the HTML page share."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from cookoff.columns.cells import quote_values, shorten_text
from cookoff.columns.schema import Exclusion
from cookoff.objectives.metrics import MetricKind
from cookoff.objectives.registry import get_report_metric
from cookoff.report.formatting import (
    format_count,
    format_duration,
    format_metric,
    format_number,
    format_percent,
    format_r2,
)
from cookoff.report.predictions import BASELINE_LABELS
from cookoff.report.summary import (
    Comparison,
    DataSummary,
    HoldoutEvaluation,
    InferredGroupSummary,
    SearchSummary,
    Summary,
    Verdict,
)

if TYPE_CHECKING:
    from cookoff.model.history import History
    from cookoff.report.error_analysis import WeakSegment

REFIT_MESSAGE = (
    "The saved model was then trained again on all rows, the test rows included. "
    "The errors shown are those of the model before that."
)
_VERDICT_LABELS = {
    Verdict.BETTER: "a significant gain",
    Verdict.WORSE: "a significant loss",
    Verdict.UNCLEAR: "could be chance",
    None: "not tested",
}
# The other stop reasons are clauses already.
_STOP_REASON_CLAUSES = {
    "interrupted": "it was interrupted",
    "workers lost": "the workers were lost",
    "finished early": "it was told to finish early",
}
# The loss on known groups is shown if it is at most this fraction of that on new ones.
_MAX_KNOWN_LOSS_RATIO = 0.9
_MIN_RELIABLE_TEST_ROWS = 50
# Coverage gets a warning if it is too low by this much, and by three standard errors.
_COVERAGE_TOLERANCE = 0.05


def describe_error(summary: Summary) -> str:
    """Return the headline: the error, in the terms that suit the kind of metric."""
    evaluation, metric = summary.evaluation, get_report_metric(summary.metric)
    of_target = f" of {summary.target}" if summary.target else ""
    if evaluation.calibration is not None:
        explained = evaluation.calibration.deviance_explained
        amount = format_percent(explained) if explained and explained > 0 else "none"
        return f"The model explains {amount} of the {metric.label}{of_target}."
    if evaluation.fraction_at_or_below is not None:
        return (
            f"{evaluation.fraction_at_or_below:.1%} of the values{of_target} lie at or below "
            f"their prediction, which aims at {100 * metric.quantile_level:g}%."
        )
    if metric.kind is MetricKind.RELATIVE:
        error = format_percent(evaluation.scores[metric.name])
        return f"Predictions{of_target} are off by {error} on average."
    error = format_number(evaluation.scores["mae"], 3)
    text = f"Predictions{of_target} are off by {error} on average"
    if (relative := evaluation.typical.relative) is not None:
        text += f", which is {format_percent(relative)} of the mean value"
    return f"{text}."


def list_headline_details(summary: Summary) -> list[str]:
    """Return the sentences that follow the headline."""
    evaluation, sentences = summary.evaluation, [describe_group_errors(summary)]
    if (calibration := evaluation.calibration) is not None:
        sentences.insert(0, _describe_total(calibration.actual, calibration.predicted))
    comparisons = dict(evaluation.comparisons)
    if "last value" in comparisons:
        del comparisons["linear"]  # It uses cookoff's forecast features, so it is not independent.
    # The strongest of the user's baselines, and the strongest built-in one.
    for is_user_defined in (True, False):
        changes = {
            name: (comparison.change is None, comparison.change)
            for name, comparison in comparisons.items()
            if comparison.is_user_defined == is_user_defined
        }
        if changes:
            sentences.append(_describe_comparison(summary, max(changes, key=changes.__getitem__)))
    return [*filter(None, sentences)]


def _describe_total(actual: float, predicted: float) -> str:
    text = f"The mean target is {format_number(actual)}, and the mean prediction "
    text += format_number(predicted)
    if not actual or actual == predicted:
        return f"{text}."
    direction = "high" if predicted > actual else "low"
    return f"{text}: in total {format_percent(abs(predicted / actual - 1))} too {direction}."


def _describe_comparison(summary: Summary, name: str) -> str:
    comparison = summary.evaluation.comparisons[name]
    baseline = "a linear model" if name == "linear" else BASELINE_LABELS.get(name, name)
    if comparison.rows < summary.evaluation.rows:
        baseline += f" (on {format_count(comparison.rows, 'row')} with both)"
    change = f"its {format_metric(summary.metric)} is {_format_change(comparison.change)}"
    return {
        Verdict.BETTER: f"The model beats {baseline}: {change}.",
        Verdict.WORSE: f"The model is worse than {baseline}: {change}.",
        Verdict.UNCLEAR: f"The model is not clearly different from {baseline}: {change}"
        + (", which could be chance." if comparison.change else "."),
        None: f"Compared with {baseline}, {change}.",
    }[comparison.verdict]


def _format_change(change: float | None) -> str:
    if not change:
        return "higher" if change is None else "the same"
    return f"{format_percent(abs(change))} {'lower' if change < 0 else 'higher'}"


def describe_group_errors(summary: Summary) -> str | None:
    """Return the errors on new and on known groups, if they differ."""
    if summary.test is None or not summary.test.by_group_match:
        search = summary.search
        return _compare_group_losses(summary.inferred_groups, search.metric, search.loss)
    parts = (
        f"{format_number(scores.errors[summary.metric])} on the "
        f"{format_count(scores.rows, 'row')} of {name} groups"
        for name, scores in summary.test.by_group_match.items()
    )
    return f"The test {format_metric(summary.metric)} is {', and '.join(parts)}."


def describe_inferred_groups(groups: InferredGroupSummary) -> str:
    shared = quote_values(groups.key_columns) if groups.key_columns else "all of their values"
    return (
        f"The {groups.rows:,} training rows form {groups.count:,} groups of dependent rows, "
        f"which share {shared}. The reported error is that of new groups, which are held out whole."
    )


def list_fit_warnings(history: History) -> list[str]:
    """Return a fit's warnings and its inferred groups, for callers that show no summary."""
    if not history.inferred_groups:
        return history.notes
    groups = InferredGroupSummary(**history.inferred_groups)
    losses = _compare_group_losses(groups, history.metric, history.validation_loss)
    return [*history.notes, " ".join(filter(None, (describe_inferred_groups(groups), losses)))]


def _compare_group_losses(
    groups: InferredGroupSummary | None, metric: str, new_loss: float | None
) -> str | None:
    known_loss = None if groups is None else groups.known_loss
    if known_loss is None or new_loss is None or known_loss > _MAX_KNOWN_LOSS_RATIO * new_loss:
        return None
    known_loss = 0.0 if abs(known_loss) < 1e-9 * abs(new_loss) else known_loss  # Rounding error.
    return (
        f"The validation {format_metric(metric)} is {format_number(new_loss)} on new groups, and "
        f"{format_number(known_loss)} on rows that match a known group."
    )


def list_test_warnings(test: HoldoutEvaluation | None, metric: str) -> list[str]:
    if test is None:
        return []
    warnings = [
        f"The baseline {name!r} has no value in any test row, and is left out."
        for name in test.empty_baselines
    ]
    if test.rows < _MIN_RELIABLE_TEST_ROWS:
        rows = format_count(test.rows, "test row")
        warnings.append(f"With only {rows}, the test errors are rough estimates.")
    if test.scores[metric] >= test.baselines["mean"][metric] > 0:
        warnings.append("On the test rows the model is no better than predicting the mean.")
    if (interval := test.default_interval) is not None:
        nominal, measured = interval.coverage, interval.measured
        std_error = (nominal * (1 - nominal) / (test.groups or test.rows)) ** 0.5
        if nominal - measured > max(_COVERAGE_TOLERANCE, 3 * std_error):
            warnings.append(
                f"The {nominal:.0%} intervals covered only {measured:.0%} of the test targets. "
                "The test rows may differ from the training rows."
            )
    return warnings


class ScoreRow(NamedTuple):
    """A row of the table of errors: the model or a baseline."""

    name: str
    #: In the summary's metric.
    error: float
    #: Formatted, by metric name and "r2".
    cells: dict[str, str]
    #: For a baseline: its comparison with the model, and that as text.
    comparison: Comparison | None
    change: str
    verdict: str


def list_score_rows(summary: Summary) -> list[ScoreRow]:
    evaluation, rows = summary.evaluation, []
    model_name = summary.estimator.name if summary.estimator else "cookoff"
    baselines = (
        (BASELINE_LABELS.get(name, name), evaluation.baselines[name], comparison)
        for name, comparison in evaluation.comparisons.items()
    )
    for name, scores, comparison in [(model_name, evaluation.scores, None), *baselines]:
        cells = {key: (format_r2 if key == "r2" else format_number)(v) for key, v in scores.items()}
        change = _format_change(comparison.change) if comparison else ""
        verdict = _VERDICT_LABELS[comparison.verdict] if comparison else ""
        name, error = shorten_text(name, 40), scores[summary.metric]
        rows.append(ScoreRow(name, error, cells, comparison, change, verdict))
    return rows


def describe_partial_baselines(summary: Summary) -> list[str]:
    """Return a sentence for each baseline that has missing values."""
    metric = format_metric(summary.metric)
    return [
        f"{BASELINE_LABELS.get(name, name)} has a value in {comparison.rows:,} of these rows, and "
        f"is compared on those. There the model's {metric} is {format_number(comparison.error)}."
        for name, comparison in summary.evaluation.comparisons.items()
        if comparison.rows < summary.evaluation.rows
    ]


def describe_evaluated_rows(summary: Summary) -> str:
    evaluation = summary.evaluation
    rows = format_count(evaluation.sampled_from, "test row" if summary.test else "validation row")
    if evaluation.rows < evaluation.sampled_from:
        rows = f"a sample of {evaluation.rows:,} of the {rows}"
    rows += ", weighted" * evaluation.weighted
    if summary.test:
        return f"Measured on {rows}."
    return f"Measured on {rows}. These rows were used to select the model, so this is optimistic."


def describe_confidence(test: HoldoutEvaluation, metric: str) -> str:
    if (bounds := test.confidence[metric]) is None:
        return f"Too few {'groups' if test.groups else 'rows'} for a confidence interval"
    return f"95% confidence interval {format_number(bounds[0])} to {format_number(bounds[1])}"


def describe_weak_segment(segment: WeakSegment) -> str:
    text = (
        f"Where {shorten_text(segment.column, 60)} is {shorten_text(segment.label, 60)} "
        f"({format_percent(segment.fraction)} of the rows), predictions are off by "
        f"{format_number(segment.error, 3)} on average"
    )
    if segment.bias:
        return f"{text}, and are {describe_bias(segment.bias)}."
    return f"{text}, {format_number(segment.error_ratio, 2)} times the overall error."


def describe_bias(bias: float | None) -> str:
    return f"{format_number(abs(bias), 3)} too {'high' if bias > 0 else 'low'}" if bias else ""


def describe_column_kinds(data: DataSummary) -> str:
    kinds = Counter(kind for kind in data.columns.values() if kind not in Exclusion)
    parts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    return f"{format_count(kinds.total(), 'column')} ({parts})"


def get_unused_columns(data: DataSummary) -> dict[str, str]:
    return {name: kind for name, kind in data.columns.items() if kind in Exclusion}


def describe_search(search: SearchSummary) -> str:
    failed = search.statuses.get("failed")
    text = f"{format_count(search.trials, 'trial')} ran in {format_duration(search.seconds)}"
    text += f" on {format_count(search.worker_count, 'worker')}" if search.worker_count else ""
    return text + (f", and {failed:,} failed." if failed else ".")


def describe_stop_reason(search: SearchSummary) -> str:
    return f"It ended because {_STOP_REASON_CLAUSES.get(search.stop_reason, search.stop_reason)}."


def describe_ensemble(search: SearchSummary) -> str:
    weights = sorted(((f.weight, name) for name, f in search.families.items()), reverse=True)
    parts = ", ".join(f"{weight:.0%} {name}" for weight, name in weights if weight)
    member_count = sum(bool(trial.weight) for trial in search.leaderboard)
    if member_count == 1:
        return f"The model is one {weights[0][1]} trial, which no ensemble improved on."
    return f"The model is an ensemble of {member_count:,} trials: {parts}." if parts else ""
