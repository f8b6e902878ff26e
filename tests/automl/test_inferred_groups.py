import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

import cookoff
from cookoff import AutoRegressor, DataWarning
from cookoff.automl import Dataset, split_holdout
from cookoff.automl.data.dataset import find_target_outliers
from cookoff.automl.groups.selection import select_rows
from cookoff.search.journal import Journal

seeds = st.integers(0, 10_000)


def select_table_rows(X, y, **roles):
    dataset = Dataset.from_arguments(
        X if isinstance(X, pl.DataFrame) else X * 1.0, y * 1.0, **roles
    )
    return select_rows(dataset, dataset.schema.encode(dataset.X), always_sorted=False)


def label_duplicates(X, y, **roles):
    return select_table_rows(X, y, **roles).indices


@given(seeds, st.integers(2, 12), st.sampled_from(["exact", "float32", "jitter", "digits"]))
def test_duplicates_are_found_with_any_rounding(seed, n_columns, rounding):
    random = np.random.default_rng(seed)
    table = random.lognormal(size=(400, n_columns + 1)) * 10.0 ** random.integers(
        -6, 6, n_columns + 1
    )
    table[random.random(400) < 0.1, 0] = np.nan
    drawn = random.permutation(np.repeat(np.arange(400), random.geometric(0.4, 400)))
    rows = table[drawn]
    rows[::2] = {
        "exact": rows,
        "float32": rows.astype(np.float32),
        "jitter": rows * (1 + 1e-9 * random.normal(size=rows.shape)),
        "digits": np.char.mod("%.7g", rows).astype(float),
    }[rounding][::2]
    labels = label_duplicates(rows[:, :-1], rows[:, -1])
    assert len(set(zip(labels, drawn, strict=True))) == labels.max() + 1
    assert labels.max() + 1 <= 402


@given(seeds, st.sampled_from([3, 12, 200]), st.sampled_from(["price", "flag", "count", "rounded"]))
def test_rows_that_new_rows_would_repeat_are_not_merged(seed, n_items, target):
    random = np.random.default_rng(seed)
    item, size = random.integers(n_items, size=9000), random.integers(2, size=9000)
    mean = random.uniform(0.1, 0.9, (n_items, 2))[item, size]
    y = {"price": mean, "flag": random.random(9000) < mean, "count": random.poisson(3 * mean)}
    y["rounded"] = np.round(100 * mean + random.normal(0, 2, 9000))
    _, indices, _, groups = select_table_rows(np.column_stack([item, size]), y[target])
    if (target, n_items) == ("price", 200):  # Enough items to validate new ones too.
        assert groups.key_columns == ("x0", "x1")
    else:
        assert indices.max() + 1 >= 0.97 * 9000


@given(seeds, st.sampled_from([1, 2, 12]))
def test_duplicates_are_found_in_low_cardinality_columns(seed, digits):
    random = np.random.default_rng(seed)
    X, y = random.integers(3, size=(300, 4)), random.normal(size=300).round(digits)
    assert label_duplicates(np.tile(X, (3, 1)), np.tile(y, 3)).max() + 1 <= 300


@pytest.mark.parametrize(("n_rows", "n_duplicated", "times"), [(25, 25, 12), (500, 8, 30)])
def test_many_duplicates_of_a_few_rows_are_found(n_rows, n_duplicated, times):
    rows = np.r_[:n_rows, np.repeat(np.arange(n_duplicated), times - 1)]
    table = np.random.default_rng(0).random((n_rows, 4))[rows]
    assert label_duplicates(table[:, 1:], table[:, 0]).max() + 1 == n_rows


@pytest.mark.parametrize("n_inactive", [8, 400, 3000])
def test_one_common_row_is_not_merged(n_inactive):
    table = np.random.default_rng(0).random((4000, 5))
    table[:n_inactive] = 0
    assert label_duplicates(table[:, 1:], table[:, 0]).max() + 1 == 4000


def test_close_timestamps_and_different_times_are_not_merged():
    seconds = 1.7e9 + np.arange(100_000)
    assert label_duplicates(seconds[:, None], np.arange(100_000) // 5000).max() + 1 == 100_000
    table = np.tile(np.random.default_rng(0).random((100, 4)), (2, 1))
    assert label_duplicates(table[:, 1:], table[:, 0], time=np.arange(200) // 100).max() + 1 == 200


@given(seeds, st.booleans(), st.booleans())
def test_no_test_row_has_a_duplicate_or_a_group_in_the_training_rows(seed, grouped, weighted):
    random = np.random.default_rng(seed)
    drawn, table = random.integers(300, size=900), random.normal(size=(300, 4))
    groups = random.integers(40, size=900) if grouped else None
    X = pl.DataFrame(table[drawn, 1:]).with_row_index("id")
    weights = random.uniform(1, 2, 900) if weighted else np.ones(900)
    train, test, test_weights, *_ = split_holdout(
        Dataset.from_arguments(X, table[drawn, 0], weights, groups=groups), 0.2
    )
    assert not set(drawn[train]) & set(drawn[test])
    assert not grouped or not set(groups[train]) & set(groups[test])
    assert len(train) > 450
    sizes = np.bincount(drawn)
    typical_size = np.quantile(sizes[sizes > 0], 0.9, method="higher")
    expected = np.bincount(drawn, weights) * np.minimum(1, typical_size / np.maximum(sizes, 1))
    np.testing.assert_allclose(test_weights, expected[drawn[test]])


def make_order_lines(seed, noise=0.0, slope=0.0, order_count=300):
    """Return shuffled lines that repeat their order's three columns, and each line's order."""
    random = np.random.default_rng(seed)
    orders = random.normal(size=(order_count, 3))
    order = random.permutation(
        np.repeat(np.arange(order_count), random.integers(3, 7, order_count))
    )
    X = pl.DataFrame(orders[order], ["a", "b", "c"]).with_columns(
        quantity=random.random(len(order)), product=random.integers(0, 20, len(order))
    )
    y = (orders[:, 0] + random.normal(size=order_count))[order]
    return X, y + slope * X["quantity"].to_numpy() + random.normal(0, noise, len(y)), order


def fit_quickly(X, y, **arguments):
    options = {"max_trials": 1, "families": "linear", "random_state": 0}
    return AutoRegressor(**options | arguments).fit(X, y).model_


@given(seeds, st.sampled_from([0, 0.5]), st.sampled_from([0, 3]))
def test_the_orders_of_a_join_are_its_groups(seed, noise, slope):
    X, y, order = make_order_lines(seed, noise, slope)
    rows, _, _, groups = select_table_rows(X, y)
    assert groups.key_columns == ("a", "b", "c")
    assert len(set(zip(groups.labels, order[rows], strict=True))) == groups.count == 300


@given(seeds, st.integers(1, 6), st.sampled_from([2, 5, 40]), st.sampled_from([100, 2000]))
def test_independent_rows_of_rounded_columns_form_no_groups(seed, width, value_count, row_count):
    random = np.random.default_rng(seed)
    X = random.integers(value_count, size=(row_count, width))
    y = X.sum(axis=1) / value_count + random.normal(size=row_count)
    assert select_table_rows(X, y).groups is None


def test_inferred_groups_do_not_depend_on_the_order_of_the_rows():
    X, y, _ = make_order_lines(0, noise=0.3)
    first, second = fit_quickly(X, y), fit_quickly(X.reverse(), y[::-1])
    np.testing.assert_allclose(first.predict(X), second.predict(X))


def test_where_other_columns_matter_known_groups_keep_the_accuracy_of_a_random_split(tmp_path):
    def make_sales(seed, first_product):
        catalogue, random = np.random.default_rng(0), np.random.default_rng(seed)
        attributes, prices = catalogue.random((2000, 2)), catalogue.uniform(10, 50, 2000)
        product = first_product + random.integers(100 if first_product == 0 else 1900, size=2000)
        quantity = random.uniform(2, 4, 2000)
        return np.column_stack([attributes[product], quantity]), prices[product] * quantity

    training, known, new = make_sales(1, 0), make_sales(2, 0), make_sales(3, 100)
    fit_quickly(*training, families="boosting").save(tmp_path / "model")
    model = cookoff.load(tmp_path / "model")
    random_split_model = fit_quickly(
        *training, families="boosting", cv=KFold(8, shuffle=True, random_state=0)
    )
    on_known, on_new = model.evaluate(*known), model.evaluate(*new)
    assert on_known["rmse"] < 1.2 * random_split_model.evaluate(*known)["rmse"]
    assert model.history.validation_loss == pytest.approx(on_new["rmse"], rel=0.25)
    assert on_known["by_group_match"]["known"]["coverage"] > 0.85
    assert on_known["intervals"][2]["mean_width"] < 0.2 * on_new["intervals"][2]["mean_width"]
    assert on_new["intervals"][2]["measured"] > 0.8
    # A known group's interval still widens for what is new in its row.
    X = known[0] * [1, 1, np.nan]
    assert model.evaluate(X, known[1])["intervals"][2]["measured"] > 0.8


@pytest.mark.parametrize("journal_count", [1, 2], ids=["in the search", "in the second pass"])
def test_an_interrupted_fit_on_known_groups_still_covers_new_ones(journal_count, monkeypatch):
    append, journals = Journal.append, set()

    def append_then_interrupt(journal, record):
        append(journal, record)
        journals.add(journal)
        if len(journals) == journal_count:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "append", append_then_interrupt)
    model = AutoRegressor(max_trials=1, families="forest", random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*make_order_lines(0, noise=0.1)[:2])
    assert model.evaluate(*make_order_lines(1, noise=0.1)[:2])["intervals"][2]["measured"] > 0.8


@pytest.mark.parametrize("has_replicate_column", [False, True])
def test_the_conditions_of_an_experiment_are_its_groups(has_replicate_column):
    random = np.random.default_rng(0)
    X = np.repeat(random.integers(5, size=(15, 4)), 3, axis=0)
    y = np.repeat(random.normal(0, 7, 15), 3) + random.normal(size=45)
    X = np.column_stack([X, np.tile([1, 2, 3], 15)]) if has_replicate_column else X
    assert select_table_rows(X, y).groups.key_columns == ("x0", "x1", "x2", "x3")


@pytest.mark.parametrize("level", [0.1, 0.9])
def test_a_quantile_keeps_its_level_for_known_replicates(level):
    random = np.random.default_rng(0)
    X, means = (
        np.repeat(random.random((100, 3)), 20, axis=0),
        np.repeat(random.normal(0, 3, 100), 20),
    )
    y, y_new = means + random.normal(size=(2, 2000))
    predictions = fit_quickly(X, y, metric=("quantile", level)).predict(X)
    assert np.mean(y_new <= predictions) == pytest.approx(level, abs=0.03)


def test_the_warning_and_the_report_give_both_errors():
    X, y, _ = make_order_lines(0)
    with pytest.warns(DataWarning, match=r"300 groups.* is [01]\.\d+ on new groups, and 0 on rows"):
        model = fit_quickly(X, y)
    X_new, y_new, _ = make_order_lines(1)
    page = model.report(None, pl.concat([X_new[:50], X[:30]]), np.r_[y_new[:50], y[:30]]).html
    assert "on the 50 rows of new groups" in page
    assert "on the 30 rows of known groups" in page


@pytest.mark.parametrize("arguments", [{}, {"monotone": {"x0": 1}}], ids=str)
def test_a_common_row_among_duplicates_is_predicted_without_bias(arguments):
    random = np.random.default_rng(0)
    X = random.uniform(1, 5, (1000, 3)) * (np.arange(1000) >= 400)[:, None]
    y = (20 + X[:, 0] + random.normal(size=1000)) * X.any(axis=1)
    rows = np.r_[:1000, 900:1000]
    model = fit_quickly(X[rows], y[rows], families="boosting", **arguments)
    assert model.history.validation_loss < 1.25
    assert abs(model.predict(X[:1])[0]) < 1


def test_a_known_group_keeps_predictions_monotone_and_positive():
    X, y, _ = make_order_lines(0)
    model = fit_quickly(X, y, monotone={"a": 1})
    assert (model.predict(X.with_columns(a=X["a"] + 1e-3)) >= model.predict(X)).all()
    counts = np.maximum(y, 0).round()
    predictions = fit_quickly(X, counts, metric="poisson").predict(X)
    assert predictions.min() > 0
    np.testing.assert_allclose(predictions, counts, atol=0.01)


def test_a_resumed_run_keeps_its_groups(tmp_path, monkeypatch):
    X, y, _ = make_order_lines(0, noise=0.3)
    expected = fit_quickly(X, y, run_dir=tmp_path).predict_interval(X)
    monkeypatch.delattr("cookoff.automl.data.preparation.select_rows")
    np.testing.assert_array_equal(fit_quickly(X, y, run_dir=tmp_path).predict_interval(X), expected)


@given(seeds, st.integers(20, 20_000), st.sampled_from(["lognormal", "pareto", "claims"]))
def test_heavy_tails_are_not_outliers(seed, n_rows, kind):
    random = np.random.default_rng(seed)
    y = random.pareto(1.2, n_rows) if kind == "pareto" else random.lognormal(7, 2, n_rows)
    assert not len(
        find_target_outliers(y * (random.random(n_rows) < 0.05) if kind == "claims" else y)
    )
