import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cookoff
from cookoff import AutoRegressor, DataWarning
from cookoff.automl.search.run_directory import JOURNAL_NAME
from cookoff.cli.app import run
from cookoff.search.journal import Journal, lock_journal, read_journal


def make_regressor(run_dir, **changes):
    defaults = {"max_trials": 9, "families": "boosting,forest", "cv": 2, "random_state": 0}
    return AutoRegressor(run_dir=run_dir, **defaults | changes)


def raise_interrupt_after(n_records, monkeypatch):
    append = Journal.append

    def append_then_interrupt(journal, record):
        append(journal, record)
        if len(journal.records) == n_records:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "append", append_then_interrupt)


def test_interrupted_run_keeps_its_best_model_and_resumes(tmp_path, houses, monkeypatch):
    raise_interrupt_after(5, monkeypatch)
    model = make_regressor(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*houses)
    assert model.score(*houses) > 0.9
    before = read_journal(tmp_path / JOURNAL_NAME)[1]
    with (tmp_path / JOURNAL_NAME).open("a") as journal:
        journal.write('{"job": {"tri')

    monkeypatch.undo()
    resumed, uninterrupted = (
        make_regressor(tmp_path).fit(*houses),
        make_regressor(None).fit(*houses),
    )
    assert read_journal(tmp_path / JOURNAL_NAME)[1][: len(before)] == before
    np.testing.assert_array_equal(resumed.predict(houses[0]), uninterrupted.predict(houses[0]))


def test_a_timed_run_resumes_on_the_same_clock(tmp_path, houses, monkeypatch):
    timed = {"time_budget": 600, "max_trials": 6, "random_state": None}
    raise_interrupt_after(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        make_regressor(tmp_path, **timed).fit(*houses)
    before = read_journal(tmp_path / JOURNAL_NAME)[1]
    monkeypatch.undo()
    assert make_regressor(tmp_path, **timed).fit(*houses).score(*houses) > 0.9
    later = read_journal(tmp_path / JOURNAL_NAME)[1][len(before) :]
    assert min(record.start_time for record in later) >= max(record.end_time for record in before)


def test_run_with_other_data_or_arguments_is_rejected(tmp_path, houses):
    X, y = houses
    make_regressor(tmp_path, max_trials=2).fit(X, y)
    journal = (tmp_path / JOURNAL_NAME).read_bytes()
    with pytest.raises(ValueError, match="its y differs"):
        make_regressor(tmp_path, max_trials=2).fit(X, y + 1)
    with pytest.raises(ValueError, match="its max_trials differs"):
        make_regressor(tmp_path, max_trials=1).fit(X, y)
    assert (tmp_path / JOURNAL_NAME).read_bytes() == journal


def test_locked_directory_is_rejected(tmp_path, houses):
    lock = lock_journal(tmp_path / JOURNAL_NAME)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="Another run"):
        pool.submit(make_regressor(tmp_path).fit, *houses).result()
    lock.release()


@pytest.mark.parametrize("budget", [None, 600])
def test_trials_whose_checkpoints_were_deleted_run_again(tmp_path, houses, budget):
    model = make_regressor(tmp_path, max_trials=2, time_budget=budget)
    before = model.fit(*houses).model_.history.validation_loss
    for _ in range(2):
        for path in (tmp_path / "checkpoints").glob("*.member"):
            path.unlink()
        assert model.fit(*houses).model_.history.validation_loss == pytest.approx(before, rel=0.05)
        assert len(model.leaderboard_) == 2


@pytest.mark.parametrize("budget", [None, 600])
def test_a_run_resumes_on_its_stored_folds_and_on_an_equal_frame(
    tmp_path, houses, monkeypatch, budget
):
    X, y = houses
    expected = make_regressor(tmp_path, max_trials=2, time_budget=budget).fit(X, y).predict(X)
    journal = (tmp_path / JOURNAL_NAME).read_bytes()
    monkeypatch.delattr("cookoff.automl.data.preparation.plan_folds")
    again = make_regressor(tmp_path, max_trials=2, time_budget=budget).fit(X.to_pandas(), y)
    np.testing.assert_array_equal(again.predict(X), expected)
    assert (tmp_path / JOURNAL_NAME).read_bytes() == journal


def test_larger_budget_continues_the_run(tmp_path, houses):
    first = make_regressor(tmp_path, max_trials=2, time_budget=600).fit(*houses).model_.history
    second = make_regressor(tmp_path, max_trials=5, time_budget=900).fit(*houses).model_.history
    assert second.jobs[: len(first.jobs)] == first.jobs
    assert len(second.trials) == 5
    assert second.time_budget == 900


FIXTURES = Path(__file__).parent / "fixtures"
# The arguments with which release 0.1.0 wrote each directory.
VERSION_1 = {
    "version-1-finished": {"max_trials": 4, "families": "gp,linear,smoother"},
    "version-1-killed": {"time_budget": 600, "max_trials": 6, "families": "boosting,linear"},
}


def make_version_1_rows():
    """Return whole numbers, so that every machine prepares the same rows."""
    X = np.arange(64)[:, None] * [7, 11, 13] % [64, 17, 5] * 1.0
    return X, 2 * X[:, 0] + X[:, 1] * X[:, 2]


def resume_version_1(name, directory, X, y, **changes):
    shutil.copytree(FIXTURES / name, directory, dirs_exist_ok=True)
    return make_regressor(directory, **VERSION_1[name] | changes).fit(X, y)


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_run_resumes_with_its_results(name, tmp_path):
    model = resume_version_1(name, tmp_path, *make_version_1_rows())
    jobs = {(job["trial"], job["loss"]) for job in model.model_.history.jobs}
    old = read_journal(FIXTURES / name / JOURNAL_NAME)[1]
    assert {record.job.trial for record in old} <= set(model.leaderboard_["trial"])
    best = min(old, key=lambda record: record.loss)
    assert (best.job.trial, best.loss) in jobs
    assert model.score(*make_version_1_rows()) > 0.95


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_run_on_other_rows_keeps_only_its_params(name, tmp_path):
    X, y = make_version_1_rows()
    with pytest.warns(DataWarning, match="tried again"):
        model = resume_version_1(name, tmp_path, X, -1000 * y)
    params = {trial["trial"]: trial["settings"] for trial in model.model_.history.trials}
    for record in read_journal(FIXTURES / name / JOURNAL_NAME)[1]:
        assert params[record.job.trial] == record.job.params
    assert model.leaderboard_["loss"].min() > 100
    assert model.score(X, -1000 * y) > 0.95
    assert (tmp_path / "checkpoints.v1").exists()


def test_version_1_run_with_other_arguments_is_rejected_and_unchanged(tmp_path):
    with pytest.raises(ValueError, match="its seed differs"):
        resume_version_1("version-1-killed", tmp_path, *make_version_1_rows(), random_state=1)
    assert (tmp_path / JOURNAL_NAME).read_bytes() == (
        FIXTURES / "version-1-killed" / JOURNAL_NAME
    ).read_bytes()


VERSION_3 = runpy.run_path(str(FIXTURES.with_name("make_version_3.py")))


@pytest.mark.parametrize("state", ["finished", "killed", "series", "command-killed"])
def test_version_3_run_resumes_with_its_results(state, tmp_path):
    name = f"version-3-{state}"
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    old_records = read_journal(directory / JOURNAL_NAME)[1]
    if name in VERSION_3["RUN_ARGUMENTS"]:
        model = VERSION_3["fit_run"](name, directory).model_
    else:
        assert run(VERSION_3["make_fit_command"](directory)) == 0
        model = cookoff.load(directory / "model.cookoff")
    records = read_journal(directory / JOURNAL_NAME)[1]
    assert records[: len(old_records)] == old_records
    assert len(records) == len(old_records) + (state == "killed")  # No job ran again.
    assert {record.loss for record in old_records} <= {job["loss"] for job in model.history.jobs}
    X, y = VERSION_3["make_orders"]()
    if state == "series":
        X = X[-4:].with_columns(week=40, line=np.arange(4))
        expected = VERSION_3["fit_run"](name, None).predict(X)
        np.testing.assert_allclose(model.predict(X), expected, rtol=1e-4)
    else:
        assert np.std(model.drop_known_groups().predict(X) - y) < 0.2 * y.std()


@pytest.mark.parametrize("name", ["rows.plan", "0-0.member"])
def test_damaged_file_is_named_with_a_remedy(name, tmp_path):
    directory = shutil.copytree(FIXTURES / "version-3-finished", tmp_path / "run")
    shutil.copy(
        next((FIXTURES / "version-3-command-killed").glob("*/test-*")),
        directory / "checkpoints" / name,
    )
    with pytest.raises(cookoff.ModelFileError, match=f"{name}.*Delete that file"):
        VERSION_3["fit_run"]("version-3-finished", directory)
