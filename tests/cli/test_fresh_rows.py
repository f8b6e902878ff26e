"""The error and coverage that a fit reports hold on fresh rows from the same source."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cookoff

KINDS = ["duplicates", "common row", "few cells", "weights", "groups", "skewed"]


def draw_table(random, n_rows, kinds):
    X = (
        random.integers(0, 3, (n_rows, 3))
        if "few cells" in kinds
        else random.random((n_rows, 3)) * 2
    )
    group = random.integers(10**6) + np.arange(n_rows) // 4
    y = 5 + X[:, 0] + X[:, 1] * X[:, 2] + random.normal(size=n_rows)
    if "groups" in kinds:  # Rows of a group are alike, which a random split would reward.
        X = X[np.arange(n_rows) // 4 * 4]
        y = (
            5
            + X[:, 0]
            + np.repeat(random.normal(size=n_rows // 4), 4)
            + random.normal(0, 0.3, n_rows)
        )
    y = np.exp(y / 3) if "skewed" in kinds else y
    y = y.round() if "few cells" in kinds else y
    active = random.random(n_rows) > 0.2 * ("common row" in kinds)
    weight = random.uniform(0.5, 2, n_rows) if "weights" in kinds else 1.0
    table = pl.DataFrame(X * 1.0 * active[:, None], ["a", "b", "c"])
    return table.with_columns(y=y * active, w=weight, group=group)


@settings(max_examples=8)
@given(st.integers(0, 999), st.sets(st.sampled_from(KINDS), min_size=1, max_size=3))
@example(0, {"duplicates", "weights", "groups"})
@example(1, {"common row", "skewed"})
@example(2, {"few cells", "duplicates"})
def test_the_stated_error_and_coverage_hold_on_fresh_rows(fit, seed, kinds):
    random = np.random.default_rng(seed)
    table, fresh = draw_table(random, 2400, kinds), draw_table(random, 20_000, kinds)
    if "duplicates" in kinds:
        rounded = table.with_columns(pl.col("a", "b", "c", "y").cast(pl.Float32).cast(pl.Float64))
        table = pl.concat([table, rounded, table.head(800)])
    grouped = "groups" in kinds
    options = ["--weight", "w", *(["--group", "group"] if grouped else ["--drop", "group"])]
    options += ["--families", "forest", "--max-trials", 2, "--force", "--json"]
    summary = fit(*options, table=table, target="y").json

    def check(model, rmse, coverage=0.9):
        result = model.evaluate(fresh, fresh["y"], fresh["w"])
        assert rmse == pytest.approx(result["rmse"], rel=0.2 if "skewed" in kinds else 0.15)
        assert get_90_percent_coverage(result) == pytest.approx(coverage, abs=0.06)
        # Whole numbers and common rows tie at an interval's end, so more can be inside.
        assert get_90_percent_coverage(result) >= 0.87

    check(
        cookoff.load(summary["model"]),
        summary["test"]["rmse"],
        get_90_percent_coverage(summary["test"]),
    )
    model = cookoff.AutoRegressor(
        max_trials=2, families="forest,linear", columns={"group": "ignore"}, random_state=seed
    ).fit(table.drop("y"), table["y"], "w", groups="group" if grouped else None)
    check(model, model.model_.history.validation_loss)


def get_90_percent_coverage(result):
    return next(each["measured"] for each in result["intervals"] if each["coverage"] == 0.9)


WORDS = ["".join(word) for word in itertools.product("bdgklm", "aeiou", ["rt", "ns", "x"])]


def make_population(kind, random, count):
    """Return `count` independent groups: their columns, their mean target, and the noise."""
    if kind == "experiment":
        settings = random.uniform(-1, 1, (count, 3))
        return pl.DataFrame(settings, ["a", "b", "c"]), 9 * settings[:, 0] * settings[:, 1], 0.5
    table = pl.DataFrame(random.normal(size=(count, 3)), ["a", "b", "c"])
    y = table["a"].to_numpy() + random.normal(size=count)
    if kind == "reposts":
        table = table.select("a", text=pl.Series(map(" ".join, random.choice(WORDS, (count, 12)))))
    elif kind == "price list":
        table = pl.DataFrame(
            {"item": [f"item {code}" for code in random.integers(2**40, size=count)]}
        )
    return table, y, 0


def draw_rows(kind, random, population, groups):
    table, y, noise = population
    table = table[groups].with_columns(y=y[groups] + random.normal(0, noise, len(groups)))
    has_row_column = kind in ("join", "reposts")
    return (
        table.with_columns(row_value=random.integers(0, 500, len(groups)))
        if has_row_column
        else table
    )


GROUP_SIZES = {
    "experiment": lambda random: np.full(500, 3),
    "join": lambda random: random.integers(3, 8, 500),
    "reposts": lambda random: np.full(500, 2),
    "duplicates": lambda random: np.minimum(random.zipf(2, 500), 2000),
    "price list": lambda random: random.integers(3, 8, 500),
}


@pytest.mark.parametrize("kind", GROUP_SIZES)
@settings(max_examples=2)
@given(st.integers(0, 999))
def test_the_stated_errors_hold_on_fresh_rows_of_new_and_known_groups(fit, kind, seed):
    random = np.random.default_rng(seed)
    population, groups = make_population(kind, random, 500), np.arange(500)
    table = draw_rows(kind, random, population, np.repeat(groups, GROUP_SIZES[kind](random)))
    known = draw_rows(kind, random, population, np.tile(groups, 4))
    new = draw_rows(kind, random, make_population(kind, random, 4000), np.arange(4000))

    def check(model, rmse, rows, tolerance):
        result = model.evaluate(rows, rows["y"])
        assert rmse == pytest.approx(result["rmse"], rel=tolerance, abs=1e-6)
        assert get_90_percent_coverage(result) >= 0.83
        assert (
            get_90_percent_coverage(result) <= 0.96 or result["intervals"][-1]["mean_width"] < 1e-6
        )

    options = "--families", "forest", "--refit", "--force", "--json"
    summary = fit(*options, table=table, target="y").json
    saved = cookoff.load(summary["model"])
    check(saved, summary["test"]["rmse"], new, 0.25)  # The test has only 100 groups.
    check(saved, summary["inferred_groups"]["known_loss"], known, 0.15)
    model = cookoff.AutoRegressor(max_trials=1, families="forest", random_state=seed)
    history = model.fit(table.drop("y"), table["y"]).model_.history
    check(model, history.validation_loss, new, 0.15)
    check(model, history.inferred_groups["known_loss"], known, 0.15)


def test_new_texts_are_covered_when_reposts_differ_slightly_in_their_target():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(400), 2)
    table, new = (
        draw_rows("reposts", random, (*make_population("reposts", random, 400)[:2], 0.1), groups)
        for _ in range(2)
    )
    model = cookoff.AutoRegressor(max_trials=1, families="linear", random_state=0)
    result = model.fit(table.drop("y"), table["y"]).evaluate(new, new["y"])
    assert model.model_.history.validation_loss == pytest.approx(result["rmse"], rel=0.15)
    assert 0.83 <= get_90_percent_coverage(result) <= 0.96


def test_the_saved_model_knows_the_whole_price_list_by_default(fit):
    prices = np.random.default_rng(0).uniform(10, 100, 60).round(2)
    table = pl.DataFrame({"item": [f"item {index}" for index in range(60)], "y": prices})
    summary = fit("--json", table=pl.concat([table] * 4), target="y").json
    assert summary["test"]["rmse"] > 15
    np.testing.assert_allclose(cookoff.load(summary["model"]).predict(table), prices)
