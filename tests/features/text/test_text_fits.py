import json
import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import cookoff
from cookoff import AutoRegressor, DataWarning
from cookoff.automl import Dataset, FitConfig
from cookoff.automl.data.preparation import prepare_table
from cookoff.cli.app import run
from cookoff.features.text.similar_categories import LabelIndex
from cookoff.serialization.archive import ModelFileError, read_model_file, write_model_file

pytestmark = pytest.mark.filterwarnings("ignore::cookoff.DataWarning")

RANKS = ["junior", "senior", "chief", "assistant", "deputy", "trainee"]
TRADES = ["engineer", "nurse", "librarian", "accountant", "driver", "teacher", "chemist", "plumber"]


def fit(X, y, families=("linear",), **options):
    roles = {role: options.pop(role) for role in ("groups", "time") if role in options}
    options = {"max_trials": 1, "n_jobs": 1, "random_state": 0} | options
    return AutoRegressor(families=list(families), **options).fit(X, y, **roles)


def make_documents(n_rows, words=None, separator=" ", seed=0):
    """Every word moves the target, and the first two most. The noise is 0.3."""
    random = np.random.default_rng(seed)
    letters = np.random.default_rng(1).choice(list("abcdefghijklmnopqrstuvwxyz"), (80, 6))
    words = words or ["splendid", "<", *map("".join, letters)]
    effects = np.r_[5, -5, np.random.default_rng(2).normal(size=len(words) - 2)]
    word_indices = np.argsort(random.random((n_rows, len(words))))[:, :6]
    x = random.normal(size=n_rows)
    X = pl.DataFrame(
        {"notes": [separator.join(words[k] for k in row) for row in word_indices], "x": x}
    )
    return X, effects[word_indices].sum(axis=1) + 2 * x + random.normal(0, 0.3, n_rows)


@pytest.fixture(scope="module")
def fitted():
    X, y = make_documents(900)
    return fit(X[:700], y[:700]), X[700:], y[700:]


@pytest.mark.parametrize(
    ("words", "separator"),
    [(None, " "), (None, "|"), ([chr(0x4E00 + k) + chr(0x5E00 + k) for k in range(60)], "")],
)
def test_words_tags_and_unspaced_text_are_learned(words, separator):
    X, y = make_documents(900, words, separator)
    assert fit(X[:700], y[:700]).score(X[700:], y[700:]) > 0.93


@pytest.mark.parametrize("family", ["linear", "smoother", "forest"])
def test_noise_is_not_learned_from_unique_text(family):
    X, y = make_documents(500)[0], np.random.default_rng(5).normal(size=500)
    model = fit(X, y, [family]).model_
    assert model.history.validation_loss > 0.98 * y.std()
    assert not model.schema.learned.models[0].top_words


def test_fold_features_do_not_depend_on_its_validation_targets():
    X, y = make_documents(400)
    dataset, config = Dataset.from_arguments(X, y), FitConfig(max_trials=1, n_jobs=1)
    first = prepare_table(dataset, config)
    valid, shuffled = first.plan.rows[first.data.folds[0].valid], y.copy()
    shuffled[valid] = y[valid[::-1]]
    second = prepare_table(replace(dataset, y=shuffled), config, first.plan)
    first_fold, second_fold = (
        [p.data.get_rows(k, slice(None)) for p in (first, second)] for k in (0, 1)
    )
    assert_allclose(*first_fold, atol=1e-4)
    assert not np.allclose(*second_fold, atol=1e-2)


def test_duplicate_texts_within_a_group_do_not_leak():
    X, groups = make_documents(80)[0].drop("x"), np.repeat(np.arange(80), 6)
    y = np.random.default_rng(1).normal(size=80)[groups] + np.arange(480) % 6 / 100
    model = fit(X[groups], y, groups=groups, columns={"notes": "text"}).model_
    assert model.history.validation_loss > 0.95 * y.std()


def test_rows_that_differ_only_in_their_words_are_not_duplicates():
    X = make_documents(300)[0].drop("x")
    y = X["notes"].str.contains("splendid").to_numpy() * 1.0
    assert fit(X, y).model_.history.training_row_count == 300


def test_a_training_text_is_predicted_no_worse_than_a_new_one(fitted):
    X, y = make_documents(900)
    assert fitted[0].score(X[:700], y[:700]) > fitted[0].score(X[700:], y[700:]) > 0.98


def test_a_duplicate_row_is_looked_up():
    X, y = make_documents(300)
    rows = np.r_[np.arange(300), np.arange(60)]
    assert_allclose(fit(X[rows], y[rows]).predict(X), y, atol=1e-9)


def test_one_row_predicts_as_in_a_batch_from_any_frame(fitted):
    model, X, _ = fitted
    X = pl.concat([pl.DataFrame({"notes": [None, "", "nothing known"], "x": [0.0] * 3}), X])
    batch = model.predict(X)
    assert_allclose([model.predict(X[row : row + 1])[0] for row in range(6)], batch[:6], atol=1e-9)
    assert_array_equal(model.predict(X.to_pandas()), batch)
    assert_array_equal(model.predict(X.cast({"notes": pl.Categorical})), batch)


def test_threads_do_not_change_the_model(fitted):
    X, y = make_documents(900)
    assert_array_equal(fit(X[:700], y[:700], n_jobs=2).predict(X), fitted[0].predict(X))


def test_a_saved_or_pickled_model_predicts_the_same(fitted, tmp_path):
    model, X, _ = fitted
    model.save(tmp_path / "model")
    assert_array_equal(cookoff.load(tmp_path / "model").predict(X), model.predict(X))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize("name", ["hashes", "weights", "coefficients", "common", "loadings"])
def test_a_damaged_text_model_is_rejected(fitted, tmp_path, name):
    fitted[0].save(path := tmp_path / "model")
    document, arrays = read_model_file(path)
    key = f"{document['schema']['learned']['models'][0]['arrays']}/{name}"
    changed = arrays[key] + 10**7 if name in ("hashes", "common") else arrays[key][1:]
    write_model_file(path, document, arrays | {key: changed})
    with pytest.raises(ModelFileError, match="text_model"):
        cookoff.load(path)


def test_a_resumed_run_keeps_its_features(tmp_path):
    X, y = make_documents(300)
    first = fit(X, y, run_dir=tmp_path).predict(X)
    assert_array_equal(fit(X, y, run_dir=tmp_path).predict(X), first)


def test_the_report_shows_columns_and_words(fitted):
    model, X, y = fitted
    assert model.importance(X, y)["column"].to_list() == ["notes", "x"]
    assert model.model_.explain(X[:2]).columns == ["(base)", "notes", "x"]
    report = model.model_.report(None, X, y)
    words = report.parts[0].model.top_words["notes"]
    assert (words[0].word, words[0].n_rows) == (
        "splendid",
        make_documents(900)[0][:700]["notes"].str.contains("splendid").sum(),
    )
    assert 4 < words[0].difference < 6
    assert ">&lt;<" in report.html
    assert "topic" not in report.html


def test_a_huge_cell_is_truncated_with_a_warning():
    X, y = make_documents(200)
    X[3, "notes"] = "and so on " * 100_000
    assert "truncates 1 of the cells of 'notes'" in " ".join(fit(X, y).model_.history.notes)


@pytest.mark.parametrize("cells", [["same"] * 30, ["", "..."] * 15, [1, 2, 3] * 10])
def test_degenerate_text_does_not_hurt_the_fit(cells):
    X = pl.DataFrame({"notes": cells, "x": np.arange(30.0)})
    assert fit(X, X["x"], columns={"notes": "text"}).score(X, X["x"]) > 0.99


@pytest.fixture(scope="module")
def titles():
    random = np.random.default_rng(0)
    names = [f"{rank} {trade}" for rank in RANKS for trade in TRADES]
    pay = np.add.outer(np.arange(6.0), 2 * np.arange(8.0)).ravel()
    rows = random.choice(np.delete(np.arange(48), 39), 1000)  # No deputy plumber.
    X, y = (
        pl.DataFrame({"title": [names[k] for k in rows]}),
        pay[rows] + random.normal(0, 0.2, 1000),
    )
    return fit(X, y, ["forest"]), X, y


def test_a_typo_is_corrected_and_still_reported_as_unseen(titles):
    model = titles[0]
    known = pl.DataFrame({"title": ["chief plumber"] * 3})
    typos = pl.DataFrame({"title": ["chief plumbr", "plumber, chief", "Chief plumber II"]})
    with pytest.warns(DataWarning, match="not seen in training in 3 rows"):
        assert_array_equal(model.predict(typos), model.predict(known))
    assert (
        np.ptp(model.predict_interval(typos), 1) > np.ptp(model.predict_interval(known), 1)
    ).all()


def test_a_new_category_is_predicted_like_those_with_its_words(titles):
    model, _, y = titles
    assert model.predict(pl.DataFrame({"title": ["deputy plumber"]}))[0] > y.mean() + 3


def test_another_grade_is_not_a_typo():
    index = LabelIndex(["Housing Inspector II", "Clerk I", "Model 12 deluxe"])
    texts = ["Housing Inspector I", "Model 13 deluxe", "Housing Inspecter II", "", "second_fold"]
    matches = map(index.correct_typo, texts, index.find_similar(texts), strict=True)
    assert list(matches) == [None, None, 0, None, None]


def test_a_tokenized_category_is_plotted_by_its_labels(titles, monkeypatch):
    model, X, y = titles
    # By default, the sample's size depends on the measured prediction speed.
    monkeypatch.setattr("cookoff.report.inspection._PREDICTION_LIMITS", (100_000, 100_000))
    curve = model.model_.report(None, X, y).parts[0].inspection.dependences[0]
    expected = model.predict(pl.DataFrame({"title": curve.values}))
    assert_allclose(curve.predictions, expected, atol=0.7)


def test_codes_and_small_categories_are_not_tokenized():
    numbers = np.arange(600)
    X = pl.DataFrame({"who": [f"customer {k % 50}" for k in numbers], "trade": TRADES * 75})
    assert fit(X, numbers % 7).model_.schema.learned is None


def test_a_large_table_with_many_rows_per_category_is_not_tokenized(titles):
    X = titles[1][np.arange(60_000) % 1000]
    dataset = Dataset.from_arguments(X, np.random.default_rng(0).normal(size=60_000))
    assert prepare_table(dataset, FitConfig(max_trials=1)).schema.learned is None


def make_wide_matrix(n_rows=1200, width=3000):
    random = np.random.default_rng(0)
    tags = sparse.random_array((n_rows, 150), density=0.04, rng=random)
    size = random.normal(size=(n_rows, 1))
    X = sparse.hstack([tags, 1e5 * size, sparse.csr_array((n_rows, width - 151))], format="csr")
    return X, tags @ random.normal(size=150) + np.abs(size[:, 0])


def test_a_wide_sparse_matrix_is_learned_and_never_made_dense(monkeypatch, tmp_path):
    X, y = make_wide_matrix()
    dense, toarray = X[1000:].toarray(), type(X).toarray

    def convert_if_narrow(matrix):
        assert matrix.shape[1] <= 100
        return toarray(matrix)

    monkeypatch.setattr(type(X), "toarray", convert_if_narrow)
    model = fit(X[:1000].tocoo(), y[:1000], ["forest"])
    assert model.n_features_in_ == 3000
    assert model.score(X[1000:], y[1000:]) > 0.8
    model.save(tmp_path / "model")
    assert_array_equal(cookoff.load(tmp_path / "model").predict(dense), model.predict(X[1000:]))
    assert (
        model.model_.report(None, X[1000:], y[1000:]).parts[0].inspection.importances[0].column
        == "X"
    )
    with pytest.raises(ValueError, match="X has 2999 features, but cookoff is expecting 3000"):
        model.predict(X[:, 1:])


@pytest.mark.parametrize("width", [20, 151])
def test_a_model_of_an_array_takes_it_sparse(width):
    X, y = make_wide_matrix(200)
    model = fit(X[:, :width].toarray(), y)
    assert_array_equal(model.predict(X[:, :width]), model.predict(X[:, :width].toarray()))


def test_nan_and_infinity_in_a_sparse_matrix_are_missing():
    X, y = make_wide_matrix(300)
    X.data[:3] = np.nan, np.inf, 1e300
    before = X.data.copy()
    assert np.isfinite(fit(X, y).predict(X)).all()
    assert_array_equal(X.data, before)


def test_the_command_line_reads_a_column_as_text(tmp_path, capsys):
    X, y = make_documents(200, ["1", "2", "3", "4", "5", "6", "7"], "")
    X.with_columns(y=y).write_csv(path := tmp_path / "table.csv")
    options = ["--target", "y", "--max-trials", "1", "--families", "linear", "--json"]
    run(["fit", str(path), *options, "--text", "NOTES", "--out", str(tmp_path / "out")])
    assert json.loads(capsys.readouterr().out)["columns"]["notes"] == "text"
