import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff import AutoRegressor, DataWarning
from cookoff.automl import Dataset

NAME = "序号"


def make_table(numbers, seed=0):
    """Return a table that is sorted by its target, with `numbers` in the column `NAME`."""
    random = np.random.default_rng(seed)
    feature = random.normal(size=len(numbers))
    y = feature + random.normal(size=len(numbers))
    order = np.argsort(y)
    return pd.DataFrame({NAME: numbers, "feature": feature[order]}), y[order]


def infer_kind(X, y, **arguments):
    return next(iter(Dataset.from_arguments(X, y, **arguments).schema.kinds.values()))


@given(
    st.integers(100, 2000),
    st.sampled_from([0, 1, 1001, 48_213]),
    st.sampled_from([1, -1]),
    st.sampled_from([1, 0.8, 0.5]),
    st.sampled_from([int, float, str]),
    st.integers(0, 100),
)
def test_row_numbers_are_identifiers(row_count, start, direction, fraction, dtype, seed):
    X, y = make_table(np.arange(start, start + row_count)[::direction].astype(dtype), seed)
    rows = np.random.default_rng(seed).permutation(row_count)[: int(fraction * row_count)]
    assert infer_kind(X.iloc[rows], y[rows]) == "identifier"


@pytest.mark.parametrize("start", [0, 1, 1001])
def test_row_numbers_need_no_sorted_target_and_may_be_skipped_or_duplicated(start):
    X, y = make_table(np.arange(start, start + 500))
    y = np.random.default_rng(1).permutation(y)
    y[::3] = np.nan
    rows = np.r_[:500, 40:50]
    assert infer_kind(X.iloc[rows], y[rows]) == "identifier"


@pytest.mark.parametrize("region_count", [1, 4, 20])
@pytest.mark.parametrize("decimals", [0, 8])
def test_a_target_may_be_sorted_within_regions_and_have_ties(region_count, decimals):
    random = np.random.default_rng(0)
    regions = np.sort(random.integers(0, region_count, 600))
    y = (random.normal(size=region_count)[regions] + random.normal(size=600)).round(decimals)
    X = pd.DataFrame({NAME: np.arange(48_213, 48_813), "feature": random.normal(size=600)})
    assert infer_kind(X, y[np.lexsort((-y, regions))]) == "identifier"


COUNTER_SIGNALS = {
    "trend": (1, 365, lambda day, x, noise: 0.5 * day + x + 5 * noise),
    "trend behind a strong feature": (1, 365, lambda day, x, noise: day / 100 + 50 * x + noise),
    "annual season": (1, 365, lambda day, x, noise: 20 * np.sin(day / 58) + 2 * noise),
    "weekly season": (1, 365, lambda day, x, noise: 2 * (day % 7 > 4) + x + noise),
    "season in few rows": (1, 24, lambda month, x, noise: month % 12 + noise),
    "monotone trend": (18, 90, lambda age, x, noise: 8 * age + 1.5 * noise),
    "rounded monotone trend": (18, 90, lambda age, x, noise: np.round(3 * age + 0.4 * noise)),
    "almost monotone trend": (1, 104, lambda week, x, noise: 3 * week + 1.6 * noise),
    "trend in small counts": (1, 365, lambda day, x, noise: np.round(day / 50 + 0.15 * noise)),
    "trend from a round number": (1000, 1100, lambda rpm, x, noise: 2 * rpm + 3 * noise),
}


@pytest.mark.parametrize("name", COUNTER_SIGNALS)
@pytest.mark.parametrize("fraction", [1, 0.8])
def test_a_counter_with_a_trend_or_a_season_is_used(name, fraction):
    first, last, compute_target = COUNTER_SIGNALS[name]
    for seed in range(5):
        random = np.random.default_rng(seed)
        numbers = random.permutation(np.arange(first, last + 1))
        numbers = numbers[: int(fraction * len(numbers))]
        x, noise = random.normal(size=(2, len(numbers)))
        X = pd.DataFrame({NAME: numbers, "feature": x})
        assert infer_kind(X, compute_target(numbers, x, noise)) == "number"


def test_an_array_loses_a_column_only_if_the_target_is_sorted_by_it():
    X, y = make_table(np.arange(300))
    assert infer_kind(X.to_numpy(), y) == "identifier"
    for trend in (3 * X[NAME] + 0.1 * X["feature"], X[NAME] + 20 * X["feature"]):
        assert infer_kind(X.to_numpy(), trend) == "number"


@pytest.mark.parametrize(
    "arguments",
    [
        {"time": NAME},
        {"time": np.arange(200)},
        {"time": pd.date_range("2024-01-01", periods=200)},
        {"monotone": {NAME: 1}},
        {"columns": {NAME: "number"}},
        {"columns": {0: "number"}},
    ],
)
def test_a_column_with_a_role_or_a_kind_is_used(arguments):
    assert infer_kind(*make_table(np.arange(200)), **arguments) == "number"


@pytest.mark.parametrize(
    "values",
    [np.arange(1850, 2025), np.arange(0, 1000, 5), np.arange(200) / 2, np.arange(-100, 100)],
)
def test_years_and_grids_are_used(values):
    assert infer_kind(*make_table(values)) == "number"


def test_ages_smooth_curves_and_only_features_are_used():
    X, y = make_table(np.arange(18, 91))
    assert infer_kind(X, X[NAME] + 5 * X["feature"]) == "number"
    X, y = make_table(np.arange(200))
    assert infer_kind(X, np.sin(X[NAME] / 20)) == "number"
    assert infer_kind(X[[NAME]], np.random.default_rng(0).permutation(y)) == "number"
    assert infer_kind(X[[NAME]], y) == infer_kind(X[[NAME]].to_numpy(), y) == "number"


@pytest.mark.parametrize("row_count", [20, 60, 500])
@pytest.mark.parametrize("range_factor", [1, 3, 9, 100])
def test_independent_integers_are_used(row_count, range_factor):
    for seed in range(10):
        values = np.random.default_rng(seed).integers(0, range_factor * row_count, row_count)
        assert infer_kind(*make_table(values)) == "number"


def test_intervals_cover_new_rows_and_the_warning_names_the_override():
    X, y = make_table(np.arange(1, 501))
    with pytest.warns(DataWarning, match=f"'{NAME}'.*columns=.*--numeric"):
        model = AutoRegressor(max_trials=1, families=["linear"], random_state=0).fit(X, y)
    X_new, y_new = make_table(np.random.default_rng(1).permutation(500), seed=1)
    lower, upper = model.predict_interval(X_new).T
    assert np.mean((lower <= y_new) & (y_new <= upper)) > 0.85
