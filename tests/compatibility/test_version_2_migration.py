"""The migration of run directories and search journals from format version 2 to 3."""

import json
import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import sklearn
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_pinball_loss

import cookoff
from cookoff.search import journal
from cookoff.search.journal import JournalMismatchError, read_journal
from cookoff.search.migrations import compute_version_2_fingerprint

FIXTURES = Path(__file__).parent / "version-2"
SCRIPT = runpy.run_path(str(FIXTURES.with_name("make_version_2.py")), run_name="__fixtures__")


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in paths}


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FIXTURES / "runs" / "finished", tmp_path / "run")


def test_migrated_run_keeps_its_backup_and_ignores_a_new_docstring(run_directory, tmp_path):
    path = run_directory / "journal.jsonl"
    original, records = path.read_bytes(), read_journal(path)[1]
    SCRIPT["fit_run"]("finished", run_directory)
    (tmp_path / "metric.py").write_text(
        "import numpy as np\ndef mae(y_true, y_pred):\n"
        ' "Text."\n return np.abs(y_true-y_pred).mean()'
    )
    SCRIPT["fit_run"](
        "finished", run_directory, metric=runpy.run_path(tmp_path / "metric.py")["mae"]
    )
    assert (read_journal(path)[0]["format"], read_journal(path)[1]) == (3, records)
    assert (run_directory / "journal.jsonl.v2").read_bytes() == original


def test_version_2_fingerprint_of_a_partial_equals_that_of_release_0_2_0():
    assert (
        compute_version_2_fingerprint(partial(mean_pinball_loss, alpha=0.3))
        == "03b9f122f36a32a1ab6757b67d941e59"
    )


def test_run_resumes_after_an_interrupted_migration(run_directory, monkeypatch):
    records = read_journal(run_directory / "journal.jsonl")[1]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(journal, "atomic_write", lambda path: 1 / 0)
        SCRIPT["fit_run"]("finished", run_directory)
    SCRIPT["fit_run"]("finished", run_directory)
    assert read_journal(run_directory / "journal.jsonl")[1] == records


def test_run_with_another_metric_is_rejected_and_unchanged(run_directory):
    files = read_files(run_directory)
    with pytest.raises(JournalMismatchError, match="its metric differs"):
        SCRIPT["fit_run"]("finished", run_directory, metric=lambda y, p: abs(y - p).max())
    assert read_files(run_directory) == files


def test_search_with_another_scorer_is_rejected_and_unchanged(tmp_path):
    path = shutil.copy(FIXTURES / "searches" / "killed.jsonl", tmp_path)
    files = read_files(tmp_path)
    with pytest.raises(JournalMismatchError, match="its scoring differs"):
        SCRIPT["fit_search"](path, lambda model, X, y: -model.score(X, y))
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("is_requested", [True, False])
def test_losses_of_a_fit_with_declined_weights_are_not_reused(tmp_path, is_requested):
    """Version 2 fitted with the weights in either case."""
    X, y = SCRIPT["make_houses"]()
    path = tmp_path / "search.jsonl"

    def fit_search(estimator):
        search = cookoff.ASHASearchCV(estimator, {}, journal=path)
        return search.fit(X.drop("town"), y, sample_weight=y)

    records = fit_search(Ridge()).records_
    # Without a user's function, the fingerprints of both versions are the same.
    header, *lines = path.read_text().splitlines(keepends=True)
    header = json.loads(header) | {"format": "cookoff search 2"}
    del header["metadata routing"]
    path.write_text("".join([json.dumps(header), "\n", *lines]))
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = Ridge().set_fit_request(sample_weight=is_requested)
        if is_requested:
            assert fit_search(estimator).records_ == records
        else:
            with pytest.raises(JournalMismatchError, match="its metadata routing differs"):
                fit_search(estimator)
