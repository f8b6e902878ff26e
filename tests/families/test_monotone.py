from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cookoff

pytestmark = pytest.mark.filterwarnings("ignore::cookoff.DataWarning")

GRADES = pl.Enum(["a", "b", "c", "d", "e"])
DIRECTIONS = {"age": 1, "price": -1, "day": 1, "grade": -1, "member": 1}
NUMBERS = st.floats(allow_nan=False) | st.floats(-2, 2)
VALUES = {
    "age": NUMBERS,
    "price": NUMBERS,
    "day": st.dates(date(1700, 1, 1), date(2200, 1, 1))
    | st.dates(date(2020, 1, 1), date(2022, 1, 1)),
    "grade": st.sampled_from(GRADES.categories.to_list()),
    "member": st.booleans(),
    "shop": st.sampled_from(["s0", "s1", "s7", "never seen"]),
    "size": NUMBERS,
}


def make_table(n_rows=600):
    """The target violates every constraint, and would benefit from derived features."""
    rng = np.random.default_rng(0)
    age, size = rng.uniform(0, 1, (2, n_rows))
    price, days = rng.lognormal(-4, 1, n_rows), rng.integers(700, size=n_rows)
    grade, shop = rng.choice([0, 1, 3, 4], n_rows), rng.integers(12, size=n_rows)
    member = rng.random(n_rows) < 0.5
    log = age + np.sin(9 * (age - size)) / 2 - np.log(price) / 4 + days / 700 + (days % 7 == 0) / 2
    log += (grade == 3) - grade / 3 + np.cos(shop + 3 * member) / 2 + member / 3
    table = pl.DataFrame(
        {
            "age": np.where(rng.random(n_rows) < 0.1, np.nan, age),
            "price": price,
            "day": [date(2020, 1, 1) + timedelta(int(day)) for day in days],
            "grade": pl.Series([None] * 30 + ["abcde"[i] for i in grade[30:]], dtype=GRADES),
            "member": member,
            "shop": [f"s{i}" for i in shop],
            "size": size,
        }
    )
    return table, np.exp(log + rng.normal(0, 0.1, n_rows))


TABLE, Y = make_table()


def fit_regressor(table=TABLE, y=Y, **arguments):
    model = cookoff.AutoRegressor(max_trials=1, monotone=DIRECTIONS, cv=2, n_jobs=1, random_state=0)
    return model.set_params(**arguments).fit(table, y)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = tmp_path_factory.mktemp("monotone") / "model"
    fit_regressor(max_trials=6, families=["boosting"]).save(path)
    fit_regressor(families=["network"], metric="poisson").save(path.with_name("network"))
    return [
        cookoff.load(path),
        cookoff.refit(cookoff.load(path), TABLE[100:], Y[100:]),
        cookoff.load(path.with_name("network")),
        fit_regressor(max_trials=2, families=["linear"]),
        fit_regressor(max_trials=2, families=["forest"], metric="mae", bounds=(0, Y.max())),
        fit_regressor(max_trials=5, metric="gamma"),
        fit_regressor(max_trials=3, metric=("quantile", 0.9)),
        fit_regressor(pl.concat([TABLE, TABLE[:200]]), np.append(Y, Y[:200]), metric="rmsle"),
    ]


def compute_changes(predict, row, column, values):
    """Return the changes of a row's prediction along `values`, times the column's direction."""
    rows = row[[0] * len(values)].with_columns(pl.Series(column, values, TABLE.schema[column]))
    return DIRECTIONS[column] * np.diff(predict(rows))


@given(st.data(), st.sampled_from(list(DIRECTIONS)))
def test_any_row_is_monotone_along_any_values(models, data, column):
    cells = {name: [data.draw(st.none() | values)] for name, values in VALUES.items()}
    values = sorted(data.draw(st.lists(VALUES[column], min_size=2, max_size=20)))
    for predict in [*(model.predict for model in models), models[0].predict_linear_baseline]:
        assert (
            compute_changes(predict, pl.DataFrame(cells, TABLE.schema), column, values) >= 0
        ).all()


@pytest.mark.parametrize("column", DIRECTIONS)
def test_training_rows_are_monotone_from_end_to_end_and_not_flat(models, column):
    values = TABLE[column].drop_nulls().unique().sort().to_list()
    if column in ("age", "price"):
        values = [-np.inf, -1.7e308, -9.0, *filter(np.isfinite, values), 9.0, 1.7e308, np.inf]
    elif column == "grade":
        values = GRADES.categories.to_list()
    for model in models:
        changes = np.array(
            [compute_changes(model.predict, TABLE[row], column, values) for row in range(4)]
        )
        assert changes.min() >= 0 < changes.max()


@pytest.mark.parametrize("metric", ["rmse", "gamma"])
def test_the_network_learns_the_unconstrained_columns_beside_the_monotone_effect(metric):
    X = np.random.default_rng(0).uniform(size=(2000, 3))
    X[:, 0] += X[:, 1]
    total = X[:, 0] ** 2 / 2 + np.sin(6 * X[:, 1] * X[:, 2])
    y = np.exp(total) if metric == "gamma" else total
    model = fit_regressor(X[:1500], y[:1500], families=["network"], metric=metric, monotone={0: 1})
    assert model.score(X[1500:], y[1500:]) > 0.96


def test_missing_value_of_an_ordered_category_is_unconstrained():
    y = np.where(TABLE["grade"].is_null(), 50, 0) + Y
    predicted = fit_regressor(y=y, families=["linear"]).predict(TABLE)
    assert predicted[:30].mean() > predicted[30:].mean() + 40


def test_families_without_the_capability_are_excluded_with_a_warning():
    history = fit_regressor(max_trials=2, families=["linear", "svr"]).model_.history
    assert "These families do not support monotone, and were excluded: svr." in history.notes
    assert {trial["family"] for trial in history.trials} == {"linear"}
    with pytest.raises(ValueError, match=r"requires monotone, which none of families=\['svr'\]"):
        fit_regressor(families=["svr"])


@pytest.mark.parametrize(
    ("monotone", "message"),
    [
        ({"shop": 1}, "'shop', which is read as category"),
        ({"Age": 1}, "Is 'age' meant"),
        ({"age": "up"}, "the direction 'up'"),
        ([1, 0], "must be a dict"),
    ],
)
def test_a_malformed_constraint_is_rejected(monotone, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_regressor(monotone=monotone)


def test_run_directory_names_a_changed_constraint(tmp_path):
    fit_regressor(families=["linear"], run_dir=tmp_path)
    with pytest.raises(ValueError, match="monotone"):
        fit_regressor(families=["linear"], run_dir=tmp_path, monotone={"age": -1})


def test_a_forecast_is_monotone_in_a_price_and_rejects_a_constraint_on_time():
    rng, weeks = np.random.default_rng(0), np.tile(np.arange(60), 6)
    price = rng.uniform(1, 2, 360)
    table = pl.DataFrame({"week": weeks, "shop": np.arange(6).repeat(60), "price": price})
    y = (table["shop"].to_numpy() + 1) * (weeks + 50) * (np.sin(9 * price) / 4 + 2 / price)
    model = cookoff.AutoRegressor(max_trials=3, monotone={"price": -1}, n_jobs=1, random_state=0)
    model.fit(table, y, time="week", series="shop", horizon=4)
    changes = compute_changes(
        model.predict, table[-1].with_columns(week=61), "price", np.linspace(0, 3, 99)
    )
    assert changes.min() >= 0 < changes.max()
    with pytest.raises(ValueError, match="cannot be monotone in 'week'"):
        model.set_params(monotone={"week": 1}).fit(table, y, time="week", series="shop")
