from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.automl import Dataset, FitConfig
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.forecasting.backtests import plan_examples
from cookoff.automl.forecasting.layout import find_series
from cookoff.automl.forecasting.relative import RelativeTrainingSet
from cookoff.automl.forecasting.series import fit_forecaster
from cookoff.forecasting.series import SeriesLayout, TimeGrid
from cookoff.forecasting.temporal import Trend
from cookoff.objectives.transformers import IDENTITY_LINK, LOG1P_LINK

LINKS = IDENTITY_LINK, LOG1P_LINK


def find_table_series(X, y=None, **roles):
    y = np.arange(len(X), dtype=float) if y is None else y
    return find_series(Dataset.from_arguments(X, y, **roles))


def make_timestamps(start, unit, steps):
    return (np.datetime64(start, unit) + np.asarray(steps)).astype("datetime64[us]")


@given(st.integers(0, 999), st.integers(1, 15), st.integers(0, 46), st.sampled_from(LINKS))
def test_targets_after_the_origin_never_change_a_rows_inputs(
    make_sales, seed, lead_time, origin, link
):
    random = np.random.default_rng(seed)
    table = make_sales(4, 48, seed).filter(random.random(4 * 48) < 0.9)

    def build_inputs(y):
        dataset = Dataset.from_arguments(
            table.drop("sales"), y, time="month", series="shop", horizon=6
        )
        series = find_series(dataset)
        features = fit_forecaster(dataset, series, link).build_features(series.X, lead_time)
        return series.periods, np.column_stack(
            [features.X, features.row_scaler.offsets, features.row_scaler.scales]
        )

    y = table["sales"].to_numpy()
    periods, before = build_inputs(y)
    _, after = build_inputs(np.where(periods > origin, y * random.lognormal(0, 2, len(y)), y))
    is_before_origin = (periods - lead_time >= 0) & (periods - lead_time <= origin)
    np.testing.assert_array_equal(after[is_before_origin], before[is_before_origin])
    if (is_later := periods - lead_time > origin + 3).any():
        assert not np.array_equal(after[is_later], before[is_later])


@given(st.integers(0, 999), st.integers(4, 90), st.integers(1, 60), st.integers(1, 4))
def test_a_backtest_validates_only_from_origins_after_its_training_rows(
    seed, length, horizon, count
):
    random = np.random.default_rng(seed)
    periods = np.concatenate([[0, length - 1], random.integers(0, length, 200)])
    layout = SeriesLayout(TimeGrid("number", 0.0, 1.0), 0, (), (12,), horizon)
    rows, lead_time, folds = plan_examples(periods, layout, 6000, count, seed)
    assert 1 <= len(folds) <= count
    assert periods[rows[folds[0].valid]].max() == length - 1
    for train, valid in folds:
        assert periods[rows[train]].max() <= (periods[rows] - lead_time)[valid].min()
        assert 1 <= lead_time[valid].min() <= lead_time[valid].max() <= horizon


@pytest.mark.parametrize(
    ("times", "period", "seasons"),
    [
        (make_timestamps("2020-01-01", "h", range(400)), "1 hour", (24, 168)),
        (make_timestamps("2020-01-01", "m", range(0, 3000, 15)), "1 period", (96,)),
        (make_timestamps("2020-01-01", "D", range(800)), "1 day", (7, 364)),
        (
            make_timestamps("2024-01-01", "D", [d for d in range(99) if d % 7 < 5]),
            "1 business day",
            (5,),
        ),
        (make_timestamps("2024-01-01", "D", [d for d in range(99) if d % 7 < 6]), "1 day", (7,)),
        (
            make_timestamps("2024-01-01", "h", [24 * d - (d > 90) for d in range(150)]),
            "1 day",
            (7,),
        ),
        ([100 * y + m for y in (2021, 2022, 2023) for m in range(1, 13)], "1 month", (12,)),
        ([f"{y}-{m:02}" for y in (2021, 2022, 2023) for m in range(1, 13)], "1 month", (12,)),
        ([f"{y}Q{q}" for y in range(2010, 2020) for q in range(1, 5)], "1 quarter", (4,)),
        ([f"{m} {y}" for y in range(2000, 2020) for m in ("Jan", "July")], "1 period", (2,)),
        ([*range(20240101, 20240132), *range(20240201, 20240230)], "1 day", (7,)),
        (range(202401, 202453), "1 period", ()),
        (make_timestamps("2020-01-03", "D", range(0, 700, 7)), "1 week", (52,)),
        (make_timestamps("2020-01-03", "D", range(0, 1400, 28)), "1 period", (13,)),
        (make_timestamps("2020-01", "M", range(40)) - np.timedelta64(1, "D"), "1 month", (12,)),
        (make_timestamps("2000-01", "M", range(0, 120, 3)), "1 quarter", (4,)),
        (make_timestamps("1980", "Y", range(40)), "1 year", ()),
        (np.round(2001 + np.arange(60) / 12, 3), "1 period", ()),
    ],
)
def test_the_period_and_the_seasons_follow_from_the_times(times, period, seasons):
    layout = find_table_series(pl.DataFrame({"t": times}), time="t").layout
    assert (layout.grid.format_duration(1), layout.seasons) == (period, seasons)


def test_numbered_periods_get_the_season_that_the_target_shows():
    random, X = np.random.default_rng(0), pl.DataFrame({"t": np.arange(300)})
    walk = random.normal(size=300).cumsum()
    seasonal = walk + np.tile(random.normal(0, 3, 10), 30)
    assert find_table_series(X, seasonal, time="t").layout.seasons == (10,)
    assert find_table_series(X, walk, time="t").layout.seasons == ()


def test_series_are_found_by_a_category_a_number_or_two_columns(make_sales):
    X = make_sales(4).drop("sales")
    number = pl.col("shop").str.slice(1).cast(int)
    assert find_table_series(X, time=X["month"]).layout.series_features == (0,)
    assert find_table_series(X.with_columns(number), time="month").layout.series_features == (0,)
    both = X.select(number // 2, (number % 2).alias("item"), "month")
    assert find_table_series(both, time="month").layout.series_features == (0, 1)


def test_tabular_data_is_not_detected_as_series(make_sales):
    random, X = np.random.default_rng(0), make_sales().drop("sales")
    orders = pl.DataFrame(
        {"day": random.integers(0, 60, 900), "item": random.integers(0, 400, 900)}
    )
    assert find_table_series(orders, time="day") is None
    assert find_table_series(pl.DataFrame({"t": random.random(99)}), time="t") is None
    assert find_table_series(X.drop("month"), time=X["month"]) is None
    assert find_table_series(X, time="month", groups="shop") is None


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"series": "shop"}, "needs the times"),
        ({"time": "month", "series": "store"}, "must name columns.*'store'"),
        ({"time": "month", "series": np.zeros(432)}, "got a vector"),
        ({"time": "month", "horizon": 0}, "horizon must be a whole number"),
        ({"time": "month", "horizon": "6M"}, "horizon must be a whole number"),
        ({"time": "month", "series": "offer"}, "rows repeat the series"),
        ({"time": "month", "series": "shop", "groups": "shop"}, "either the groups"),
        ({"time": np.arange(432) % 7, "series": "shop"}, "must be a column of X"),
        ({"time": "offer", "series": "shop"}, "at least 4 periods.*whole history"),
        ({"time": "uneven", "series": "shop"}, "not evenly spaced"),
    ],
)
def test_an_invalid_forecast_request_raises_with_its_cause(make_sales, roles, message):
    X = make_sales().drop("sales").with_columns(uneven=np.arange(432) ** 1.5)
    with pytest.raises(ValueError, match=message):
        find_table_series(X, **roles)


def test_relative_training_set_keeps_the_threads_and_the_seconds():
    X = np.random.default_rng(0).random((50, 2))
    data = replace(
        prepare_table(Dataset.from_arguments(X, X[:, 0]), FitConfig()).data,
        n_threads=4,
        core_seconds=7.0,
    )
    relative = RelativeTrainingSet.from_unscaled(
        data, Trend(0, 0.5, 1.0, False, IDENTITY_LINK).get_row_scaler(X)
    )
    assert (relative.n_threads, relative.core_seconds) == (4, 7.0)
