"""What a stopped, repeated or forced run may and may not replace."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from filelock import FileLock

import cookoff
from cookoff.automl import fit_model
from cookoff.cli.fit import run_fit
from cookoff.cli.output_directory import OutputDirectory
from cookoff.search.jobs import WorkersLostError
from cookoff.search.journal import Journal

DIRECTORY = Path("houses-cookoff")
MODEL, JOURNAL = DIRECTORY / "model.cookoff", DIRECTORY / "journal.jsonl"
TRIALS = ["--max-trials", 4, "--jobs", 1]


@contextmanager
def raise_after_first_record(error=KeyboardInterrupt):
    append, pending = Journal.append, [error]

    def append_and_fail(journal, record):
        append(journal, record)
        if pending:
            raise pending.pop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "append", append_and_fail)
        yield


def test_a_finished_model_needs_force(fit):
    fit()
    saved = MODEL.read_bytes()
    assert "--force" in fit().error
    assert MODEL.read_bytes() == saved
    assert fit("--force", "--seed", 1).code == 0
    assert MODEL.read_bytes() != saved
    names = {path.name for path in DIRECTORY.iterdir()} - {"journal.jsonl.lock"}
    assert names == {"model.cookoff", "report.html", "journal.jsonl", "checkpoints"}


def test_a_file_that_is_no_model_needs_force_too(fit):
    with raise_after_first_record():
        fit(*TRIALS)
    MODEL.write_text("mine")
    assert "--force" in fit(*TRIALS).error


@pytest.mark.parametrize(
    ("cause", "code"), [(KeyboardInterrupt, 130), (WorkersLostError("gone"), 1)]
)
def test_a_stopped_run_saves_a_model_and_resumes(fit, cli, cause, code):
    with raise_after_first_record(cause):
        stopped = fit(*TRIALS, "--json")
    assert (stopped.code, stopped.out) == (code, "")
    assert str(MODEL) in stopped.err
    assert cli("predict", DIRECTORY, "houses.csv").code == 0
    journal = JOURNAL.read_bytes()
    JOURNAL.write_bytes(journal + b'{"job": {"tri')
    resumed = fit(*TRIALS, "--json")
    assert "Resuming" in resumed.err
    assert JOURNAL.read_bytes().startswith(journal)
    assert resumed.json["test"] == fit(*TRIALS, "--json", "--out", "whole").json["test"]
    assert "--force" in fit(*TRIALS).error


@pytest.mark.parametrize("change", [["--seed", 1], ["--drop", "rooms"], ["--refit"]])
def test_a_changed_run_is_never_mixed_in(fit, change):
    with raise_after_first_record():
        fit(*TRIALS)
    journal = JOURNAL.read_bytes()
    assert "--force" in fit(*TRIALS, *change).error
    assert JOURNAL.read_bytes() == journal
    forced = fit(*TRIALS, *change, "--force", "--json").json
    assert forced["test"] == fit(*TRIALS, *change, "--json", "--out", "whole").json["test"]


@pytest.mark.parametrize("cause", [KeyboardInterrupt, OSError("disk full")])
def test_a_forced_run_replaces_a_finished_model_only_on_success(fit, cause):
    fit()
    saved = MODEL.read_bytes()
    with raise_after_first_record(cause):
        assert fit(*TRIALS, "--force").code != 0
    assert MODEL.read_bytes() == saved
    assert (DIRECTORY / "unfinished.cookoff").exists() == (cause is KeyboardInterrupt)
    assert "--force" in fit(*TRIALS).error
    assert "Resuming" in fit(*TRIALS, "--force").out
    assert len(cookoff.load(MODEL).leaderboard_) > 1
    assert not (DIRECTORY / "unfinished.cookoff").exists()


def test_a_run_whose_report_failed_keeps_its_model_and_resumes(fit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cookoff.cli.fit.write_page", lambda path, *_: (path / "absent").touch())
        assert "report.html" in fit().error
    assert cookoff.load(MODEL).schema.used_columns
    assert fit().code == 0


def test_a_directory_whose_model_was_removed_starts_a_new_run(fit):
    fit()
    MODEL.unlink()
    assert fit("--seed", 1).code == 0


def test_other_files_in_the_directory_are_unchanged(fit):
    mine = DIRECTORY / "checkpoints" / "mine.txt"
    mine.parent.mkdir(parents=True)
    mine.touch()
    JOURNAL.write_text("dear diary\n")
    assert "--force" in fit().error
    assert JOURNAL.read_text() == "dear diary\n"
    assert fit("--force").code == 0
    assert mine.exists()


@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "model.cookoff",
        "unfinished.cookoff",
        "run.unfinished",
        "journal.jsonl",
        "target-2/journal.jsonl",
        "checkpoints/0-0.member",
        "checkpoints/rows.plan",
    ],
)
def test_user_file_is_an_error_and_with_force_renamed(fit, name):
    path, content = DIRECTORY / name, '{"test_size": 0.3}\n'
    path.parent.mkdir(parents=True)
    path.write_text(content)
    assert str(path) in fit().error
    assert path.read_text() == content
    assert f"{path}.backup-1" in fit("--force").err
    assert Path(f"{path}.backup-1").read_text() == content


def test_files_with_similar_names_are_preserved(fit):
    fit()
    copy = shutil.copytree(DIRECTORY, "copy")
    paths = [Path(shutil.move(copy, DIRECTORY / "target-2024")) / "journal.jsonl"]
    for name in ("checkpoints/team.member", ".report.html.draft.tmp", "target-3.csv"):
        paths.append(DIRECTORY / name)
        paths[-1].write_text("mine")
    assert fit("--force").code == 0
    assert all(path.exists() for path in paths)


def test_report_that_appears_during_the_run_is_backed_up(fit, monkeypatch):
    monkeypatch.setattr(
        "cookoff.cli.fit._print_columns", lambda *_: (DIRECTORY / "report.html").write_text("mine")
    )
    assert fit().code == 0
    assert (DIRECTORY / "report.html.backup-1").read_text() == "mine"


def test_reports_of_this_and_the_previous_release_are_recognized(model_file):
    stored = Path(__file__).parents[1] / "compatibility/version-2/runs/command-finished"
    for directory in (stored, model_file.parent):
        assert (directory / "report.html").stat().st_size
        assert OutputDirectory(directory, force=False).find_user_files() == []


@pytest.mark.parametrize("name", ["demo_houses.csv", "demo_new_houses.csv", "report.html"])
def test_demo_replaces_only_files_that_it_wrote(fit, cli, monkeypatch, name):
    monkeypatch.setattr("cookoff.cli.demo._TRAINING_ROWS", 100)
    monkeypatch.setattr(
        "cookoff.cli.demo.run_fit",
        lambda options: run_fit(replace(options, budget=None, max_trials=1, families=["linear"])),
    )
    assert [cli("demo").code, cli("demo").code] == [0, 0]
    (path := Path("cookoff-demo", name)).write_text("mine")
    assert name in cli("demo").error
    assert path.read_text() == "mine"
    assert cli("demo", "--force").code == 0
    assert Path(f"{path}.backup-1").read_text() == "mine"


def test_interrupt_keeps_the_targets_so_far_and_resumes(fit, cli, monkeypatch):
    arguments = "--target", "rooms", "--target", "area_m2"

    def fit_until(model_count):
        outcomes = iter([fit_model] * model_count + [Mock(side_effect=KeyboardInterrupt)])
        with monkeypatch.context() as patch:
            patch.setattr(
                "cookoff.automl.targets.fit_model", lambda *values: next(outcomes)(*values)
            )
            stopped = fit(*arguments)
        assert stopped.code == 130
        return stopped.err

    assert "covers 'price', but not 'rooms', 'area_m2'." in fit_until(1)
    assert "Scored against 'price'" in cli("predict", DIRECTORY, "houses.csv").err
    for model_count in (2, 1):  # An earlier interrupt of the resumed run loses nothing.
        assert "covers 'price', 'rooms', but not 'area_m2'." in fit_until(model_count)
        assert list(cookoff.load(MODEL).models) == ["price", "rooms"]
    assert list(fit(*arguments, "--json").json["targets"]) == ["price", "rooms", "area_m2"]


def test_a_second_run_in_the_directory_is_rejected(fit):
    DIRECTORY.mkdir()
    with FileLock(DIRECTORY / "journal.jsonl.lock"):
        assert "Another run" in fit("--force").error


def test_continue_keeps_the_old_model_until_the_new_one_is_saved(fit):
    forest = ["--families", "forest", "--jobs", 1]
    assert "no run to continue" in fit("--continue").error
    fit(*forest, "--max-trials", 2)
    saved, journal = MODEL.read_bytes(), JOURNAL.read_bytes()
    assert "--continue" in fit(*forest, "--max-trials", 5).error
    assert "above 2" in fit(*forest, "--max-trials", 2, "--continue").error
    assert "seed differs" in fit(*forest, "--max-trials", 5, "--continue", "--seed", 1).error
    with raise_after_first_record():
        assert fit(*forest, "--max-trials", 5, "--continue").code == 130
    assert MODEL.read_bytes() == saved
    assert fit(*forest, "--max-trials", 5, "--continue", "--json").json["race"]["trials"] == 5
    assert JOURNAL.read_bytes().startswith(journal)


def test_a_continued_run_is_tested_on_its_stored_rows(fit, monkeypatch):
    expected = fit("--json").json["test"]
    # A later release may draw other test rows.
    monkeypatch.setattr(
        "cookoff.splits.splitter.Splitter._make_generator", lambda *_: np.random.default_rng(5)
    )
    continued = fit("--json", "--continue", "--max-trials", 2).json
    assert continued["test"]["baselines"]["mean"] == expected["baselines"]["mean"]
    restarted = fit("--json", "--force").json
    assert restarted["test"]["baselines"]["mean"] != expected["baselines"]["mean"]
