"""Models, run directories and search journals that release 0.2.0 stored."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import KFold

import cookoff
from cookoff.automl import describe_degradation
from cookoff.cli.app import run
from cookoff.model.model import get_models_by_target
from cookoff.search.journal import read_journal

FIXTURES = Path(__file__).parent / "version-2"
SCRIPT = runpy.run_path(str(FIXTURES.with_name("make_version_2.py")), run_name="__fixtures__")


def load_model(name):
    return cookoff.load(FIXTURES / "models" / f"{name}.cookoff")


def copy_run(name, directory):
    """Return the path of the copy, and the records of its journal."""
    path = shutil.copytree(FIXTURES / "runs" / name, directory / name)
    return path, read_journal(path / "journal.jsonl")[1]


def get_losses(records):
    return {(record.job.trial, record.job.rung, record.loss) for record in records}


def get_job_losses(model):
    return {(job["trial"], job["rung"], job["loss"]) for job in model.history.jobs}


@pytest.mark.parametrize("name", SCRIPT["MODELS"])
def test_model_predicts_as_before_also_after_saving(name, tmp_path):
    expected = json.loads((FIXTURES / "models" / "outputs.json").read_text())[name]
    load_model(name).save(tmp_path / "saved.cookoff")
    for model in (load_model(name), cookoff.load(tmp_path / "saved.cookoff")):
        for method, values in SCRIPT["compute_outputs"](name, model).items():
            np.testing.assert_allclose(values, expected[method], rtol=1e-4, err_msg=method)


@pytest.mark.parametrize("name", ["duplicates", "text", "series", "targets"])
def test_model_reports_and_refits(name):
    model, (X, y) = load_model(name), SCRIPT["MODELS"][name][0]()
    assert "Validation" in model.report().html
    refitted = cookoff.refit(model, X, y)
    for old, new in zip(
        get_models_by_target(model).values(), get_models_by_target(refitted).values(), strict=True
    ):
        assert new.history.validation_loss == pytest.approx(old.history.validation_loss, rel=0.25)


@pytest.mark.parametrize("name", ["finished", "killed"])
def test_run_resumes_with_its_results(name, tmp_path):
    path, records = copy_run(name, tmp_path)
    for _ in range(2):
        model = SCRIPT["fit_run"](name, path).model_
        assert read_journal(path / "journal.jsonl")[1][: len(records)] == records
        assert min(get_losses(records), key=lambda job: job[2]) in get_job_losses(model)
    if name == "finished":
        assert len(read_journal(path / "journal.jsonl")[1]) == len(records)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("command-killed", []),
        ("command-finished", ["--continue"]),
        ("command-duplicates", ["--continue"]),
    ],
)
def test_command_line_run_resumes_with_its_results(name, options, tmp_path):
    path, records = copy_run(name, tmp_path)
    assert run([*SCRIPT["make_fit_command"](name, path, 4 + len(options)), *options]) == 0
    assert get_losses(records) <= get_job_losses(cookoff.load(path / "model.cookoff"))


def test_refit_that_first_validates_new_groups_is_not_called_worse():
    X, y = SCRIPT["make_order_lines"]()
    options = {"max_trials": 1, "families": "forest", "random_state": 0}
    leaked = cookoff.AutoRegressor(cv=KFold(5, shuffle=True, random_state=0), **options).fit(X, y)
    refitted = cookoff.refit(leaked.model_, X, y, cv=5)
    assert refitted.history.validation_loss > 1.5 * leaked.model_.history.validation_loss
    assert describe_degradation(leaked.model_, refitted) is None


def test_run_whose_folds_split_dependent_rows_keeps_its_settings_and_its_files(tmp_path):
    path, records = copy_run("dependent", tmp_path)
    with pytest.warns(cookoff.DataWarning, match="tried again"):
        model = SCRIPT["fit_run"]("dependent", path).model_
    assert model.history.inferred_groups["count"] == 60
    settings = {trial["trial"]: trial["settings"] for trial in model.history.trials}
    assert settings == {record.job.trial: record.job.params for record in records}
    assert not get_losses(records) & get_job_losses(model)
    for original in (FIXTURES / "runs/dependent/checkpoints").iterdir():
        assert (path / "checkpoints.v2" / original.name).read_bytes() == original.read_bytes()


@pytest.mark.parametrize("name", ["finished", "killed"])
def test_search_resumes_with_its_results(name, tmp_path):
    path = shutil.copy(FIXTURES / "searches" / f"{name}.jsonl", tmp_path)
    records = read_journal(path)[1]
    for _ in range(2):
        search = SCRIPT["fit_search"](path)
        assert search.records_[: len(records)] == records
        assert search.best_params_ == SCRIPT["fit_search"](None).best_params_
