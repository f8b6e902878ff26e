"""Build the summary and the HTML page of a `Model`."""

import math
import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from cookoff.columns.schema import Exclusion, Schema
from cookoff.features.text.features import get_top_words
from cookoff.forecasting.temporal import NAIVE_FORECASTS, build_timeline
from cookoff.model.base import BaseModel
from cookoff.model.history import History
from cookoff.objectives.registry import get_report_metric
from cookoff.report import details, sentences, summary
from cookoff.report.error_analysis import analyze_errors
from cookoff.report.evaluation import (
    get_constant_baselines,
    get_validation_sample,
    make_model_adapter,
    predict_test_rows,
)
from cookoff.report.formatting import format_count
from cookoff.report.inspection import Inspection, inspect_estimator, measure_speed
from cookoff.report.page import Report, render_template, write_page
from cookoff.report.predictions import (
    Baseline,
    Predictions,
    Stopwatch,
    get_vector_name,
    has_test_rows,
    predict_rows,
)
from cookoff.report.scoring import evaluate_holdout, evaluate_predictions
from cookoff.trees.ensemble import TreeEnsemble

_MAX_DESCRIBED_COLUMNS = 100
_MAX_PARSE_MESSAGES = 8
_MAX_KEY_COLUMNS = 2
# Samples of this size estimate the distributions of the tree shapes well enough.
_MAX_TREE_NODES = 60_000
_MAX_TREES = 200
_MAX_TREE_ROWS = 2000


def write_model_report(
    path: str | os.PathLike[str] | None,
    models: Mapping[str, BaseModel],
    X: Any,
    targets: Mapping[str, Any],
    sample_weight: Any,
    baselines: Mapping[str, Any],
) -> Report:
    """Write a page with a part for each of `models`. The keys are target names, or "" for one."""
    parts = []
    for name, model in models.items():
        stopwatch, predictions = Stopwatch(), None
        y, others = targets.get(name), baselines.get(name)
        if has_test_rows(X, y, sample_weight, others):
            predictions = predict_test_rows(
                model, X, y, sample_weight, baselines=others, seconds=details.TEST_SECONDS
            )
        model_summary = summarize_model(model, predictions, name or get_vector_name(y))
        seconds = details.PREDICTION_SECONDS - stopwatch.seconds
        parts.append(build_report_part(model, model_summary, predictions, seconds))
    return write_page(path, parts)


def render_notebook_summary(model: BaseModel) -> str:
    """Return a short HTML summary, which needs no prediction and inherits the notebook's colors."""
    return render_template("notebook.html", summary=summarize_model(model))


def summarize_model(
    model: BaseModel, predictions: Predictions | None = None, target: str | None = None
) -> summary.Summary:
    """Summarize the history of `model`, and evaluate its test `predictions`, if any."""
    history, metric = model.history, get_report_metric(model.history.metric)
    test = None if predictions is None else evaluate_holdout(predictions, metric)
    sample = get_validation_sample(model)
    baselines = {
        name: Baseline(sample[name]) for name in (*NAIVE_FORECASTS, "linear") if name in sample
    }
    for name, constant in get_constant_baselines(model).items():
        baselines[name] = Baseline(np.full(len(sample["actual"]), constant))
    arrays = sample["actual"], sample["predicted"], sample["weight"]
    groups, warnings = None, list(history.notes)
    if history.inferred_groups:
        groups = summary.InferredGroupSummary(**history.inferred_groups)
        warnings.append(sentences.describe_inferred_groups(groups))
    return summary.Summary(
        target=target,
        data=summary.DataSummary(
            file=None,
            rows=history.row_count - history.missing_target_count,
            rows_without_target=history.missing_target_count,
            rows_trained=history.training_row_count,
            target_mean=history.target_mean,
            columns=model.schema.kinds,
            parse_messages=list_parse_messages(model.schema),
        ),
        split=summary.SplitDescription(None, history.validation),
        metric=metric.name,
        test=test,
        validation=evaluate_predictions(metric, *arrays, baselines, history.validation_row_count),
        inferred_groups=groups,
        refitted=False,
        warnings=list(dict.fromkeys(warnings + sentences.list_test_warnings(test, metric.name))),
        seconds=history.seconds,
        search=summarize_search(history)[0],
    )


def summarize_search(history: History) -> tuple[summary.SearchSummary, summary.SearchLog]:
    trials = [
        summary.TrialSummary(rank, params=trial.pop("settings"), **trial)
        for rank, trial in enumerate(map(dict[str, Any], history.trials), start=1)
    ]
    jobs = [
        summary.JobLoss(job["trial"], job["resource"], job["loss"], job["finished"])
        for job in history.jobs
        if job["loss"] is not None
    ]
    end_time = max((job["finished"] for job in history.jobs), default=0.0)
    search = summary.SearchSummary.from_trials(
        trials,
        history.families,
        metric=history.metric,
        time_budget=history.time_budget,
        seconds=history.seconds,
        worker_count=history.slots,
        stop_reason=history.stop_reason,
        loss=history.validation_loss,
        more_time=summary.BudgetAdvice.from_progress(
            history.progress, end_time, history.validation_row_count, history.sampled
        ),
    )
    return search, summary.SearchLog(trials, jobs, history.progress)


def list_parse_messages(schema: Schema) -> list[str]:
    """Return a sentence for each of the first columns whose strings were split into parts."""
    messages = schema.describe_parsing()
    if (n_omitted := len(messages) - _MAX_PARSE_MESSAGES) > 0:
        messages[_MAX_PARSE_MESSAGES:] = [f"Likewise for {format_count(n_omitted, 'more column')}."]
    return messages


def build_report_part(
    model: BaseModel,
    model_summary: summary.Summary,
    predictions: Predictions | None,
    seconds: float = details.PREDICTION_SECONDS,
    n_jobs: int | None = None,
) -> details.ReportPart:
    """Compute what the page shows beyond the summary, with about `seconds` of predictions."""
    schema, adapter, errors = model.schema, make_model_adapter(model, n_jobs), None
    described_columns = islice(schema.kinds, _MAX_DESCRIBED_COLUMNS)
    model_details = details.ModelDetails(
        column_descriptions={name: schema.describe_column(name) for name in described_columns},
        top_words=get_top_words(schema),
        timeline=_build_timeline(model, predictions),
        nbytes=model.nbytes,
        fitted_model_count=sum(len(member.models) for member in model.ensemble.members),
        tree_sample=sample_trees(model, None if predictions is None else predictions.rows.encoded),
    )
    if predictions is None:
        sample = get_validation_sample(model)
        points = details.sample_points(sample["actual"], sample["predicted"])
        # The speed hardly depends on the values of the rows.
        inspection = Inspection(measure_speed(adapter, np.zeros((1, len(adapter.features)))))
    else:
        points = details.sample_points(predictions.rows.actual, predictions.predicted)
        reference = predictions
        if model.known_groups and model.known_groups.lookup:  # The adapter omits the lookup.
            reference = predict_rows(adapter.predict, predictions.rows, seconds / 4)
        metric = get_report_metric(model.history.metric)
        inspection = inspect_estimator(adapter, reference, metric, seconds)
        key_columns = _list_key_columns(model)
        errors = analyze_errors(adapter, predictions, inspection, schema.columns, key_columns)
    log = summarize_search(model.history)[1]
    return details.ReportPart(model_summary, log, points, inspection, errors, model_details)


def sample_trees(model: BaseModel, encoded: np.ndarray | None) -> details.TreeSample | None:
    """Sample the forest with the largest weight or, without any, such boosted trees."""
    candidates = []
    for member, weight in zip(model.ensemble.members, model.ensemble.weights, strict=True):
        preprocessor, trees = member.models[0]
        if isinstance(trees, TreeEnsemble) and trees.n_trees:
            is_forest = member.spec is not None and member.spec.family == "forest"
            candidates.append((is_forest, weight, preprocessor, trees))
    if not candidates:
        return None
    is_forest, weight, preprocessor, trees = max(candidates, key=lambda entry: entry[:2])
    nodes_per_tree, X = len(trees.nodes) / trees.n_trees, None
    n_sampled = min(trees.n_trees, _MAX_TREES, math.ceil(_MAX_TREE_NODES / nodes_per_tree))
    if encoded is not None:
        X = preprocessor.transform(model.transform_features(encoded[:_MAX_TREE_ROWS])[0])
    sample = trees.select_trees(0, n_sampled, 0, 1)
    return details.TreeSample(sample, trees.n_trees, (nodes_per_tree + 1) / 2, is_forest, weight, X)


def _build_timeline(model: BaseModel, predictions: Predictions | None) -> details.Timeline | None:
    """Return a forecaster's timeline of the test rows or, without any, of its backtests."""
    transformer = model.temporal_transformer
    if transformer is None or (axis := transformer.time_axis) is None:
        return None
    lines = dict(model.history.timeline)
    if predictions is not None:
        rows = predictions.rows
        baselines = {name: each.predicted for name, each in predictions.baselines.items()}
        times = rows.encoded[:, axis.feature]
        lines = build_timeline(times, rows.weights, rows.actual, predictions.predicted, baselines)
    column = model.schema.features[axis.feature].column
    return details.Timeline(column, axis.is_date, axis.series_count, lines.pop("time", []), lines)


def _list_key_columns(model: BaseModel) -> list[str]:
    """Return the columns that identify a row: an identifier, then the group and the time."""
    names = [n for n, kind in model.schema.kinds.items() if kind == Exclusion.IDENTIFIER]
    roles = [n for role, n in model.history.roles.items() if role != "sample_weight"]
    return [*names[:1], *(name for name in roles if isinstance(name, str))][:_MAX_KEY_COLUMNS]
