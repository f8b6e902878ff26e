import json
import runpy
import shutil
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.stats import uniform
from sklearn.linear_model import Ridge

from cookoff import ASHASearchCV
from cookoff.search.journal import read_journal

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = runpy.run_path(str(FIXTURES / "make_version_1.py"))
VERSION_3 = runpy.run_path(str(FIXTURES / "make_version_3.py"))
X, y = VERSION_1["X"], VERSION_1["y"]


def copy_version_1_journal(name, directory):
    path = shutil.copy(FIXTURES / "version-1" / f"{name}.jsonl", directory)
    return path, read_journal(path)[1]


def has_same_results(search, other):
    first, second = search.cv_results_, other.cv_results_
    close = np.allclose(first["mean_test_score"], second["mean_test_score"])
    return close and first["rung"].tolist() == second["rung"].tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["finished", "killed"])
def test_version_1_journal_resumes_with_its_results(tmp_path, name):
    path, records = copy_version_1_journal(name, tmp_path)
    for _ in range(2):
        search = VERSION_1["make_search"](path, random_state=0).fit(X, y)
        assert search.records_[: len(records)] == records
        assert has_same_results(search, VERSION_1["make_search"](None).fit(X, y))
    assert (
        Path(f"{path}.v1").read_bytes() == (FIXTURES / "version-1" / f"{name}.jsonl").read_bytes()
    )


@pytest.mark.filterwarnings("error")
def test_version_1_journal_resumes_if_written_under_the_current_pickle_protocol(tmp_path):
    path, records = copy_version_1_journal("killed", tmp_path)
    header, *lines = Path(path).read_text().splitlines(keepends=True)
    header = json.loads(header) | {"data": joblib.hash((X, y, None))}
    Path(path).write_text("".join([json.dumps(header), "\n", *lines]))
    assert VERSION_1["make_search"](path).fit(X, y).records_[: len(records)] == records


@pytest.mark.parametrize(
    ("params", "target", "cause"),
    [({}, -(y**2), "data"), ({"cv": 2}, y, "cv"), ({"scoring": "neg_max_error"}, y, "scoring")],
    ids=["data", "cv", "scoring"],
)
def test_version_1_losses_of_another_search_are_not_reused(tmp_path, params, target, cause):
    path, _ = copy_version_1_journal("finished", tmp_path)
    with pytest.warns(UserWarning, match=f"{cause}.* cannot be matched"):
        search = VERSION_1["make_search"](path, **params).fit(X, target)
    assert has_same_results(search, VERSION_1["make_search"](None, **params).fit(X, target))


def test_version_1_journal_with_a_function_as_scorer_provides_only_its_params(tmp_path):
    path, records = copy_version_1_journal("tpe", tmp_path)
    search = VERSION_1["make_tpe_search"](path).set_params(
        scoring=lambda model, X, y: -model.score(X, y)
    )
    with pytest.warns(UserWarning, match="scoring.* cannot be matched"):
        search.fit(X, y)
    rates = {record.job.trial: record.job.params["learning_rate"] for record in records}
    assert search.cv_results_["param_learning_rate"].tolist() == [rates[n] for n in range(12)]
    assert search.best_score_ < 0


def test_version_1_journal_with_other_rungs_is_rejected_and_unchanged(tmp_path):
    path, records = copy_version_1_journal("killed", tmp_path)
    with pytest.raises(ValueError, match="its rungs differs"):
        VERSION_1["make_search"](path, max_resource=12).fit(X, y)
    assert read_journal(path)[1] == records


def test_version_3_journal_resumes_and_new_lines_have_the_same_keys(tmp_path):
    def get_keys(line):
        record = json.loads(line)
        nested = record["job"], record["job"]["plan"], record["details"], record["details"]["best"]
        return [list(document) for document in (record, *nested)]

    fixture = FIXTURES / "version-3" / "finished.jsonl"
    lines, records = fixture.read_text().splitlines(keepends=True), read_journal(fixture)[1]
    (path := tmp_path / "journal").write_text("".join(lines[:4]))
    resumed = VERSION_3["fit_search"](path).records_
    assert resumed[:3] == records[:3]
    assert [r.job.params for r in resumed] == [r.job.params for r in records]
    assert [r.loss for r in resumed] == pytest.approx([r.loss for r in records], rel=1e-4)
    new_lines = path.read_text().splitlines(keepends=True)
    assert new_lines[:4] == lines[:4]
    assert list(map(get_keys, new_lines[4:])) == list(map(get_keys, lines[4:]))


def make_ridge_search(journal, sign=1, **params):
    params = {
        "estimator": Ridge(),
        "param_distributions": {"alpha": uniform(0, 9), "tol": [1e-4, 1e-3]},
        "scoring": lambda model, X, y: sign * model.score(X, y),
        "random_state": 0,
        **params,
    }
    return ASHASearchCV(n_initial_configs=3, journal=journal, **params)


def test_equal_values_resume(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x")
    first = make_ridge_search(tmp_path / "j").fit(frame, y)
    rebuilt = pd.DataFrame({name: frame[name].astype(int) for name in frame})
    assert make_ridge_search(tmp_path / "j").fit(rebuilt, pd.Series(y)).records_ == first.records_


@pytest.mark.parametrize(
    ("params", "n_rows", "message"),
    [
        ({"sign": -1}, 80, "scoring differs"),
        ({"random_state": 1}, 80, "seed differs"),
        ({"cv": 4}, 80, "cv differs"),
        ({"estimator": Ridge(fit_intercept=False)}, 80, "estimator differs"),
        ({"param_distributions": {"alpha": uniform(0, 8)}}, 80, "param_distributions differs"),
        ({}, 70, "X and y differ"),
    ],
)
def test_mismatch_error_names_only_the_changed_inputs(tmp_path, params, n_rows, message):
    make_ridge_search(tmp_path / "j").fit(X, y)
    with pytest.raises(ValueError, match=f"its {message}"):
        make_ridge_search(tmp_path / "j", **params).fit(X[:n_rows], y[:n_rows])
