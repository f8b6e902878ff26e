"""The records that the HTML page shows in addition to the summary."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cookoff.report.error_analysis import ErrorAnalysis
from cookoff.report.inspection import Inspection
from cookoff.report.summary import SearchLog, Summary

if TYPE_CHECKING:
    from cookoff.trees.ensemble import TreeEnsemble

# A page takes about 2 s, and Matplotlib needs half of that. These are for all of its
# predictions, and for those of the test rows.
PREDICTION_SECONDS = 0.65
TEST_SECONDS = 0.35
MAX_POINTS = 1500


class Points(NamedTuple):
    """A sample of targets and predictions, for scatter plots."""

    actual: np.ndarray
    predicted: np.ndarray


class Timeline(NamedTuple):
    """A forecaster's mean target and predictions at each of `times`, by legend label."""

    column: str
    is_date: bool
    series_count: int
    times: list[float]
    lines: dict[str, list[float]]


class TreeSample(NamedTuple):
    """The first `trees` of an ensemble member that has `n_trees` in each fold."""

    trees: TreeEnsemble
    n_trees: int
    leaves_per_tree: float
    is_forest: bool
    weight: float
    #: Rows as the trees read them. A saved tree has no node sizes, so they are counted on these.
    X: np.ndarray | None


class ModelDetails(NamedTuple):
    """What a `Model` has, and an `ASHASearchCV` lacks."""

    column_descriptions: dict[str, str]
    #: By text column: its `TopWord` records.
    top_words: Mapping[str, Sequence[Any]]
    timeline: Timeline | None
    nbytes: int
    fitted_model_count: int
    tree_sample: TreeSample | None


class ReportPart(NamedTuple):
    """One target's part of a page."""

    summary: Summary
    search_log: SearchLog
    points: Points | None = None
    inspection: Inspection | None = None
    errors: ErrorAnalysis | None = None
    model: ModelDetails | None = None


def sample_points(actual: np.ndarray, predicted: np.ndarray) -> Points:
    rows = np.linspace(0, len(actual) - 1, min(len(actual), MAX_POINTS)).round().astype(int)
    return Points(actual[rows], predicted[rows])
