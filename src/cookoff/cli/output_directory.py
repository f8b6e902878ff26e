"""The output directory of `fit`, and the rules for which files in it may be replaced.

While a run is open, the marker file `run.unfinished` holds a token, which every model that the run
saves holds too. Any other model is a finished one. Deleting the marker finishes the run atomically,
so a kill at any moment leaves either a run to resume or a model with its report.

A user file has one of the run's file names, but was not written by cookoff. It is never replaced
or deleted.
"""

import math
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cookoff.atomic import atomic_write, check_replaceable, delete_temporary_files
from cookoff.automl.search.run_directory import (
    JOURNAL_NAME,
    discard_run,
    list_checkpoint_files,
    list_checkpoints,
    list_target_directories,
)
from cookoff.cli.console import print_error
from cookoff.cli.options import MODEL_NAME, REPORT_NAME
from cookoff.cli.source_file import SourceFile
from cookoff.model.history import FitStopReason
from cookoff.model.model import AnyModel, get_models_by_target, load
from cookoff.search.journal import lock_journal, read_header

# How each kind of file starts, in every release.
_ARCHIVE_SIGNATURE = re.compile(rb"PK\x03\x04.{26}model\.json", re.DOTALL)
_REPORT_SIGNATURE = re.compile(
    r"\s*<!DOCTYPE html>.*? · cookoff report</title>\s*<style>".encode(), re.DOTALL
)
_JOURNAL_SIGNATURE = re.compile(rb'\{"format": \d+, "(?:X|data)": "')
_MARKER_SIGNATURE = re.compile(rb"[0-9a-f]{32}\Z")
# Large, because a report's title lists all of its targets.
_SIGNATURE_BYTES = 2**16


class OutputDirectory:
    def __init__(self, path: Path, *, force: bool, continue_run: bool = False) -> None:
        self.path, self.force, self._continue_run = path, force, continue_run
        self.model_path, self.report_path = path / MODEL_NAME, path / REPORT_NAME
        self._partial_path, self._marker_path = path / "unfinished.cookoff", path / "run.unfinished"
        self._paths = self.model_path, self.report_path, self._partial_path, self._marker_path
        self._has_finished_model = self._has_discarded_run = False

    def check(self) -> None:
        """Raise ValueError if the run may not start. Nothing is created."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out takes a directory, but '{self.path}' is a file.")
        if not self.force:
            check_no_user_files(self.find_user_files())
        for path in self._paths if self.path.exists() else ():
            check_replaceable(path)
        is_unfinished = bool(self._list_saved_targets(self.model_path))
        self._has_finished_model = self.model_path.exists() and not is_unfinished
        if self._has_finished_model and not (self.force or self._continue_run):
            raise ValueError(
                f"'{self.model_path}' is a finished model. Give --force to replace it, --continue "
                "with a larger --budget to continue its search, or --out with another directory."
            )

    def check_can_continue(self, time_budget: float | None, max_trials: int | None) -> None:
        """Raise ValueError unless there is a run to continue, and one of its limits is raised."""
        if not read_header(self.path / JOURNAL_NAME):
            raise ValueError(f"'{self.path}' holds no run to continue. Leave out --continue.")
        if not self._has_finished_model:
            return
        histories = [
            model.history for model in get_models_by_target(load(self.model_path)).values()
        ]
        if histories[0].stop_reason == FitStopReason.RETRAINED:
            raise ValueError(
                f"'{self.model_path}' was refitted since the run, and --continue would replace it "
                "by a model of the run's original rows. Move it out of the directory first."
            )
        seconds = round(sum(history.time_budget or 0 for history in histories), 6)
        trials = len(histories[0].trials)
        if (time_budget or 0) <= (seconds or math.inf) and (max_trials or 0) <= trials:
            limit = f"--budget above {seconds:g}" if seconds else f"--max-trials above {trials}"
            raise ValueError(f"--continue takes the total, so give a {limit}.")

    @contextmanager
    def open_run(self) -> Iterator[None]:
        """Lock the directory, and start a run in it unless it holds an unfinished one."""
        lock = lock_journal(self.path / JOURNAL_NAME)
        try:
            self.check()
            rename_user_files(self.find_user_files())
            self._has_finished_model &= self.model_path.exists()
            for path in self._paths:
                delete_temporary_files(path)
            if not self._marker_path.exists():
                # Only a command's run has a test size. Discarding one from Python needs --force.
                header = read_header(self.path / JOURNAL_NAME)
                is_finished_command = "test_size" in (header.get("command") or header)
                if (self.force or is_finished_command) and not self._continue_run:
                    self.discard_run()
                with atomic_write(self._marker_path) as marker:
                    marker.write(uuid.uuid4().hex.encode())
            yield
        finally:
            lock.release()

    @property
    def has_checkpoints(self) -> bool:
        return bool(list_checkpoints(self.path))

    def read_run_token(self) -> str:
        return self._marker_path.read_bytes().decode("latin-1")

    def discard_run(self) -> None:
        discard_run(self.path)
        self._has_discarded_run = True

    def save_partial_model(self, model: AnyModel) -> tuple[Path, list[str]]:
        """Save a stopped run's model, never over a finished one. Return its path and targets.

        If a resumed run stops at an earlier target than before, the saved model stays.
        """
        path = self._partial_path if self._has_finished_model else self.model_path
        saved_targets = [] if self._has_discarded_run else self._list_saved_targets(path)
        if len(saved_targets) > len(get_models_by_target(model)):
            return path, saved_targets
        self._save_model(model, path)
        return path, self._list_run_targets(model)

    def save_final_model(self, model: AnyModel) -> None:
        self._save_model(model, self.model_path)
        if self._has_finished_model:
            self._has_finished_model = False
            self.report_path.unlink(missing_ok=True)  # It describes the replaced model.

    def finish_run(self) -> None:
        """Mark the run as finished. Its checkpoints stay, for `--continue`."""
        self._partial_path.unlink(missing_ok=True)  # First: without the marker it is a user file.
        self._marker_path.unlink()

    def find_user_files(self) -> list[Path]:
        signatures = {
            self.model_path: _ARCHIVE_SIGNATURE,
            self.report_path: _REPORT_SIGNATURE,
            self._marker_path: _MARKER_SIGNATURE,
        }
        for directory in list_target_directories(self.path):
            signatures[directory / JOURNAL_NAME] = _JOURNAL_SIGNATURE
            signatures |= dict.fromkeys(list_checkpoint_files(directory), _ARCHIVE_SIGNATURE)
        paths = [path for path, signature in signatures.items() if _is_user_file(path, signature)]
        if self._partial_path.is_file() and not self._list_saved_targets(self._partial_path):
            paths.append(self._partial_path)
        return paths

    def _save_model(self, model: AnyModel, path: Path) -> None:
        rename_user_files(self.find_user_files())  # Any that appeared during the run.
        model.save(path)

    def _list_saved_targets(self, path: Path) -> list[str]:
        """Return the targets of the model at `path` if the open run saved it, or else []."""
        with suppress(FileNotFoundError, ValueError):
            if self._marker_path.exists():
                return self._list_run_targets(load(path))
        return []

    def _list_run_targets(self, model: AnyModel) -> list[str]:
        sources = map(SourceFile.from_history, get_models_by_target(model).values())
        return [str(s.target) for s in sources if s.run_token == self.read_run_token()]


def find_report(model_path: Path) -> Path | None:
    """Return the report that `fit` wrote beside `model_path`, if there is one."""
    path = model_path.with_name(REPORT_NAME)
    exists = model_path.name == MODEL_NAME and path.is_file()
    return path if exists and not _is_user_file(path, _REPORT_SIGNATURE) else None


def check_no_user_files(paths: Sequence[Path]) -> None:
    if paths:
        raise ValueError(
            f"'{paths[0]}' would be replaced, but it was not written by this command. Give --out "
            "with another directory, or --force to rename it."
        )


def rename_user_files(paths: Sequence[Path]) -> None:
    for path in paths:
        backup = path.rename(_choose_backup_path(path))
        print_error(f"Warning: '{path}' was not written by this command, and is now '{backup}'.")


def save_with_backup(model: AnyModel, path: Path) -> Path | None:
    """Save `model`, and return the backup of the file that it replaced, if any."""
    backup = _choose_backup_path(path) if path.exists() else None
    if backup is not None:
        with path.open("rb") as source, atomic_write(backup) as file:
            shutil.copymode(path, file.name)
            shutil.copyfileobj(source, file)
    try:
        model.save(path)
    except OSError:
        if backup is not None:  # Nothing was replaced.
            backup.unlink()
        raise
    return backup


def _is_user_file(path: Path, signature: re.Pattern[bytes]) -> bool:
    """Return whether `path` is a non-empty file that does not start with `signature`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
    return bool(head) and not signature.match(head)


def _choose_backup_path(path: Path) -> Path:
    """Return an unused NAME.backup-N beside `path`. The newest backup has the largest N."""
    prefix = f"{path.name}.backup-"
    pattern = re.compile(rf"{re.escape(prefix)}(\d+)", re.IGNORECASE)
    matches = filter(None, (pattern.fullmatch(entry.name) for entry in path.parent.iterdir()))
    return path.with_name(f"{prefix}{1 + max((int(match[1]) for match in matches), default=0)}")
