"""The records that the terminal text, `cookoff fit --json` and the HTML page are rendered from.

The JSON keys are public. `to_json` writes each field under its name, or under the one that
`field(name=...)` gives, and omits a field that has a default if its value is None.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct, field, structs

#: As a field's JSON name: merge the field's own keys into the enclosing object.
_INLINE = "*"
_LEADERBOARD_SIZE = 10
# A relative gain may be noise below `_MIN_GAIN`, or below `_GAIN_NOISE / sqrt(validation rows)`.
_MIN_GAIN = 0.01
_GAIN_NOISE = 0.4

#: The coverage of the prediction interval that summaries and segments report.
DEFAULT_COVERAGE = 0.9

#: The error by metric name, and "r2", which is None for a constant target.
type Scores = dict[str, Any]


class Verdict(StrEnum):
    """The result of the paired test of a model against a baseline."""

    BETTER = "better"
    WORSE = "worse"
    UNCLEAR = "unclear"


class Comparison(Struct, frozen=True):
    """A model against one baseline, on the rows that both predict."""

    is_user_defined: bool = field(name="given")
    rows: int
    #: The model's error.
    error: float
    #: `error / baseline error - 1`, or None if only the baseline's error is 0.
    change: float | None
    #: The confidence interval of `change`. It and `verdict` are None if there was no test.
    confidence: list[float] | None
    verdict: Verdict | None


class TypicalErrors(Struct, frozen=True):
    #: The MAE over the mean target, or None if a target is negative.
    relative: float | None
    median: float = field(name="half_within")
    percentile_90: float = field(name="nine_in_ten_within")


class DecileMeans(Struct, frozen=True):
    decile: int
    actual: float
    predicted: float


class Calibration(Struct, frozen=True):
    """The mean target and the mean prediction, overall and by decile of the prediction."""

    deviance_explained: float | None
    actual: float
    predicted: float
    deciles: list[DecileMeans]


class IntervalCoverage(Struct, frozen=True):
    #: The nominal coverage, and the fraction of targets inside the intervals.
    coverage: float
    measured: float
    mean_width: float


class SegmentScores(Struct, frozen=True):
    rows: int
    errors: dict[str, float] = field(name=_INLINE)
    #: The mean of predicted minus actual.
    bias: float
    #: Measured for the `DEFAULT_COVERAGE` interval, if the model has one.
    coverage: float | None


class Evaluation(Struct, frozen=True, kw_only=True):
    """The errors of a model and its baselines on validation or test rows."""

    scores: Scores = field(name=_INLINE)
    typical: TypicalErrors
    rows: int
    weighted: bool
    baselines: dict[str, Scores]
    comparisons: dict[str, Comparison]
    empty_baselines: list[str]
    #: For a quantile metric.
    fraction_at_or_below: float | None = None
    #: For a deviance.
    calibration: Calibration | None = None
    #: The row count before sampling.
    sampled_from: int


class HoldoutEvaluation(Evaluation, frozen=True, kw_only=True):
    """An evaluation on test rows. Its JSON form is what `Model.evaluate` returns."""

    rows_without_target: int
    groups: int | None
    #: The confidence interval of each error, or None with too few rows or groups.
    confidence: dict[str, list[float] | None]
    intervals: list[IntervalCoverage]
    #: For "new" and "known" groups, if any row matches a training group.
    by_group_match: dict[str, SegmentScores] | None = None

    @property
    def default_interval(self) -> IntervalCoverage | None:
        """The interval whose nominal coverage is nearest to `DEFAULT_COVERAGE`."""
        return min(self.intervals, key=lambda i: abs(i.coverage - DEFAULT_COVERAGE), default=None)


class TrialSummary(Struct, frozen=True):
    """A trial at its best result."""

    rank: int
    trial: int
    family: str
    rung: int
    resource: int
    loss: float | None
    status: str
    #: Its weight in the ensemble.
    weight: float
    seconds: float
    params: dict[str, Any] = field(name="settings")
    error: str | None


class FamilySummary(Struct, frozen=True):
    #: The name of the resource that `rungs` counts.
    resource: str
    rungs: list[int]
    seconds: float
    weight: float
    trials: int
    best_loss: float | None


class TrialFailure(Struct, frozen=True):
    """The trials of one family that failed with the same message."""

    family: str
    error: str
    trials: list[int]


class BudgetAdvice(Struct, frozen=True):
    """Whether a larger time budget is `likely` to reduce the error."""

    likely: bool
    #: The relative decrease of the validation loss in the second half of the search.
    gain: float | None
    text: str

    @classmethod
    def from_progress(
        cls, progress: list[list[float]], seconds: float, row_count: float, is_sampled: bool = False
    ) -> Self:
        """Judge by `progress`, the (time, best loss) pairs on `row_count` validation rows."""
        early = [loss for time, loss in progress if time <= seconds / 2]
        gain = (early[-1] - progress[-1][1]) / (abs(early[-1]) or 1) if early else None
        if is_sampled:
            likely, reason = True, "only a sample of the rows was trained on"
        elif gain is None:
            likely, reason = True, "no trial finished in the first half of the search"
        else:
            likely = bool(gain >= max(_MIN_GAIN, _GAIN_NOISE / max(row_count, 1) ** 0.5))
            change = f"fell by {'' if likely else 'only '}{gain:.1%}"
            change = change if gain > 5e-4 else "did not fall"
            reason = f"the validation error {change} in the second half of the search"
        outlook = "likely to help" if likely else "unlikely to help much"
        return cls(likely, gain, f"More time is {outlook}: {reason}.")


class SearchSummary(Struct, frozen=True, kw_only=True):
    #: The name of the metric of every loss in this record.
    metric: str
    time_budget: float | None
    seconds: float
    worker_count: int | None = field(name="slots")
    stop_reason: str
    loss: float | None
    more_time: BudgetAdvice
    trials: int
    statuses: dict[str, int]
    families: dict[str, FamilySummary]
    #: The best trials, and every member of the ensemble.
    leaderboard: list[TrialSummary]
    failures: list[TrialFailure]

    @classmethod
    def from_trials(
        cls, trials: list[TrialSummary], families: Mapping[str, Mapping[str, Any]], **fields: Any
    ) -> Self:
        """Aggregate `trials`, sorted by rank. `families` is laid out as `History.families`."""
        summaries = {
            name: FamilySummary(**family, trials=len(losses), best_loss=losses[0])
            for name, family in families.items()
            if (losses := [trial.loss for trial in trials if trial.family == name])
        }
        failures = defaultdict(list)
        for trial in trials:
            if trial.error:
                failures[trial.family, trial.error].append(trial.trial)
        ranked = [trial for trial in trials if trial.loss is not None]
        return cls(
            trials=len(trials),
            statuses=Counter(trial.status for trial in trials),
            families=summaries,
            leaderboard=[t for t in ranked if t.rank <= _LEADERBOARD_SIZE or t.weight],
            failures=[TrialFailure(*key, sorted(numbers)) for key, numbers in failures.items()],
            **fields,
        )


class JobLoss(NamedTuple):
    """The validation `loss` of a trial at some `resource`, and the time when it was measured."""

    trial: int
    resource: int
    loss: float
    seconds: float


class SearchLog(NamedTuple):
    """What the plots of a search need beyond its summary."""

    #: Sorted by rank.
    trials: list[TrialSummary]
    #: The successful jobs.
    jobs: list[JobLoss]
    #: (seconds, best loss so far) pairs.
    progress: list[list[float]]

    def group_by_family(self) -> dict[str, list[tuple[TrialSummary, list[JobLoss]]]]:
        """Return each family's trials that have a successful job, with those jobs, by rank."""
        jobs_by_trial, families = defaultdict(list), defaultdict(list)
        for job in self.jobs:
            jobs_by_trial[job.trial].append(job)
        for trial in self.trials:
            if trial.trial in jobs_by_trial:
                families[trial.family].append((trial, jobs_by_trial[trial.trial]))
        return dict(families)


class DataSummary(Struct, frozen=True, kw_only=True):
    """The table that a model was fitted on."""

    file: str | None
    #: The rows that have a target, including the test rows.
    rows: int
    rows_without_target: int
    rows_trained: int
    target_mean: float
    #: Each column's kind, or the reason why it is unused.
    columns: dict[str, str]
    parse_messages: list[str] = field(name="reading")


class SplitDescription(Struct, frozen=True):
    """How the test rows and the validation rows were chosen, as sentences."""

    test: str | None
    validation: str


class InferredGroupSummary(Struct, frozen=True):
    """The `count` groups of dependent rows that were found among `rows` training rows."""

    rows: int
    count: int
    key_columns: list[str]
    #: The validation loss on rows that match a training group.
    known_loss: float | None


class BestEstimator(Struct, frozen=True):
    """The result of an `ASHASearchCV`."""

    name: str
    score_name: str
    score: float
    #: Python source that rebuilds the estimator.
    code: str


class Summary(Struct, frozen=True, kw_only=True):
    """One target's results. An `ASHASearchCV` has `estimator` instead of `data`."""

    target: str | None
    data: DataSummary | None = field(default=None, name=_INLINE)
    estimator: BestEstimator | None = None
    split: SplitDescription
    metric: str
    test: HoldoutEvaluation | None
    validation: Evaluation | None
    inferred_groups: InferredGroupSummary | None
    #: Whether the saved model was trained again, on the test rows too.
    refitted: bool
    warnings: list[str]
    seconds: float
    search: SearchSummary = field(name="race")

    @property
    def evaluation(self) -> Evaluation:
        """The test evaluation or, without test rows, the validation one."""
        if (evaluation := self.test or self.validation) is None:
            raise ValueError("The summary has neither test nor validation rows.")
        return evaluation


_get_fields = cache(structs.fields)


def to_json(value: Any) -> Any:
    """Convert `value` to JSON types: NaN and infinity to None, and unknown objects to `repr`."""
    if isinstance(value, Struct):
        document: dict[str, Any] = {}
        for info in _get_fields(type(value)):
            item = to_json(getattr(value, info.name))
            if item is not None or info.required:
                document |= item if info.encode_name == _INLINE else {info.encode_name: item}
        return document
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):  # Also unwraps a StrEnum.
        return str(value)
    return value if value is None or isinstance(value, int) else repr(value)
