"""Build the summary and the HTML page of a fitted `ASHASearchCV`, without importing `Model`."""

import math
import os
from collections import defaultdict
from typing import Any

import numpy as np
lazy from sklearn.base import RegressorMixin

from cookoff.objectives.registry import get_report_metric
from cookoff.report import details, summary
from cookoff.report.adapters import make_estimator_adapter
from cookoff.report.error_analysis import analyze_errors
from cookoff.report.inspection import inspect_estimator
from cookoff.report.page import Report, write_page
from cookoff.report.predictions import (
    HeldOutRows,
    Stopwatch,
    get_vector_name,
    has_test_rows,
    predict_rows,
    read_baselines,
)
from cookoff.report.scoring import evaluate_holdout
from cookoff.report.sentences import list_test_warnings
from cookoff.search.jobs import StopReason, TrialStatus

_METRIC_BY_SCORER = {"root_mean_squared_error": "rmse", "mean_absolute_error": "mae"}
_BUDGET_NOT_REACHED = "More time would not help: the search was not cut short by its budget."


def write_search_cv_report(
    search_cv: Any,
    path: str | os.PathLike[str] | None,
    X: Any,
    y: Any,
    sample_weight: Any,
    baselines: Any,
) -> Report:
    stopwatch, (search, log) = Stopwatch(), summarize_search_cv(search_cv)
    metric = get_report_metric(search.metric)
    test = points = inspection = errors = None
    if has_test_rows(X, y, sample_weight, baselines):
        adapter, encoded = make_estimator_adapter(search_cv, X)
        rows = HeldOutRows.from_table(X, encoded, y, sample_weight)
        predictions = predict_rows(adapter.predict, rows, details.TEST_SECONDS)
        # A search stores no training targets, so the mean baseline is that of the test rows.
        mean = float(np.average(predictions.rows.actual, weights=predictions.rows.weights))
        user_baselines = read_baselines(baselines, X, len(encoded))
        predictions = predictions.add_baselines(user_baselines, {"mean": mean})
        test = evaluate_holdout(predictions, metric)
        points = details.sample_points(predictions.rows.actual, predictions.predicted)
        seconds = details.PREDICTION_SECONDS - stopwatch.seconds
        inspection = inspect_estimator(adapter, predictions, metric, seconds)
        errors = analyze_errors(adapter, predictions, inspection, list(adapter.columns))
    splits = "one holdout" if search_cv.n_splits_ == 1 else f"the same {search_cv.n_splits_} folds"
    search_cv_summary = summary.Summary(
        target=get_vector_name(y),
        estimator=_describe_best_estimator(search_cv),
        split=summary.SplitDescription(None, f"Every trial was scored on {splits}."),
        metric=metric.name,
        test=test,
        validation=None,
        inferred_groups=None,
        refitted=False,
        warnings=list_test_warnings(test, metric.name),
        seconds=search.seconds,
        search=search,
    )
    part = details.ReportPart(search_cv_summary, log, points, inspection, errors)
    return write_page(path, [part])


def summarize_search_cv(search_cv: Any) -> tuple[summary.SearchSummary, summary.SearchLog]:
    metric, offset = _get_loss_definition(_get_score_name(search_cv))
    jobs = [
        summary.JobLoss(r.job.trial, r.job.resource, offset + r.loss, r.end_time)
        for r in search_cv.records_
        if not r.error
    ]
    progress: list[list[float]] = []
    for job in sorted(jobs, key=lambda job: job.seconds):
        if not progress or job.loss < progress[-1][1]:
            progress.append([job.seconds, job.loss])
    advice = summary.BudgetAdvice(False, None, _BUDGET_NOT_REACHED)
    if search_cv.stop_reason_ == StopReason.TIME_BUDGET:
        advice = summary.BudgetAdvice.from_progress(progress, search_cv.search_time_, math.inf)
    trials = _summarize_trials(search_cv, offset)
    seconds = sum(trial.seconds for trial in trials)
    family = {"resource": search_cv.resource_, "rungs": search_cv.rungs_, "seconds": seconds}
    search = summary.SearchSummary.from_trials(
        trials,
        {trials[0].family: family | {"weight": 0.0}},
        metric=metric,
        time_budget=search_cv.time_budget,
        seconds=search_cv.search_time_,
        worker_count=None,
        stop_reason=search_cv.stop_reason_,
        loss=trials[0].loss,
        more_time=advice,
    )
    return search, summary.SearchLog(trials, jobs, progress)


def _summarize_trials(search_cv: Any, offset: float) -> list[summary.TrialSummary]:
    results, seconds = search_cv.cv_results_, defaultdict[int, float](float)
    for record in search_cv.records_:
        seconds[record.job.trial] += record.seconds
    trials = []
    for rank, row in enumerate(np.argsort(results["rank_test_score"], kind="stable"), start=1):
        number, status = int(results["trial"][row]), str(results["status"][row])
        loss = None if status == TrialStatus.FAILED else offset - results["mean_test_score"][row]
        status = "finished" if status == TrialStatus.COMPLETED else status
        trial = summary.TrialSummary(
            rank=rank,
            trial=number,
            family=_get_final_class(search_cv).__name__,
            rung=int(results["rung"][row]),
            resource=summary.to_json(results["n_resources"][row]),
            loss=summary.to_json(loss),
            status="winner" if row == search_cv.best_index_ else status,
            weight=0.0,
            seconds=seconds[number],
            params=summary.to_json(results["params"][row]),
            error=results["error"][row],
        )
        trials.append(trial)
    return trials


def _describe_best_estimator(search_cv: Any) -> summary.BestEstimator:
    params = "".join(
        f"    {name!r}: {value.item() if isinstance(value, np.generic) else value!r},\n"
        for name, value in search_cv.best_params_.items()
    )
    code = (
        "from sklearn.base import clone\n\n"
        f"params = {{\n{params}}}\nmodel = clone(search.estimator).set_params(**params)"
    )
    name = _get_final_class(search_cv).__name__
    return summary.BestEstimator(name, _get_score_name(search_cv), search_cv.best_score_, code)


def _get_final_class(search_cv: Any) -> type:
    """Return the class of the estimator, or of the last step if it is a pipeline."""
    estimator = search_cv.estimator
    while hasattr(estimator, "steps"):
        estimator = estimator.steps[-1][1]
    return type(estimator)


def _get_score_name(search_cv: Any) -> str:
    if (scoring := search_cv.scoring) is None:
        score_method = getattr(_get_final_class(search_cv), "score", None)
        return "r2" if score_method is RegressorMixin.score else "score"
    return scoring if isinstance(scoring, str) else getattr(scoring, "__name__", "score")


def _get_loss_definition(score_name: str) -> tuple[str, float]:
    """Return the name of the loss `offset - score`, and that offset."""
    if score_name == "r2":
        return "1 - R2", 1.0
    if (name := score_name.removeprefix("neg_")) != score_name:
        return _METRIC_BY_SCORER.get(name, name.replace("_", " ")), 0.0
    return f"negated {score_name}", 0.0
