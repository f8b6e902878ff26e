import json
import subprocess
import sys
from typing import NamedTuple

import pytest

from cookoff.cli.app import run
from cookoff.cli.demo import generate_houses
from cookoff.report.details import ReportPart

MINIMAL_FIT = ["--max-trials", "1", "--families", "linear"]


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line with which the command failed."""
        assert self.code != 0
        assert "Traceback" not in self.err
        (line,) = [line for line in self.err.splitlines() if line.startswith("Error: ")]
        assert self.err.endswith(line + "\n")
        return line


@pytest.fixture(autouse=True)
def _in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def houses(tmp_path):
    table = generate_houses(300)
    table.write_csv(tmp_path / "houses.csv")
    return table


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return CommandResult(code, *capsys.readouterr())

    return call


@pytest.fixture
def fit(cli, houses, monkeypatch):
    """Run a minimal fit of houses.csv or `table`, without the slow rendering of the page."""

    def build_report_part(model, summary, predictions, n_jobs):
        return ReportPart(summary, search_log=None)

    monkeypatch.setattr("cookoff.cli.fit.build_report_part", build_report_part)
    monkeypatch.setattr("cookoff.cli.fit.write_page", lambda path, _: path.write_text(""))

    def call(*arguments, table=None, file="houses.csv", target="price"):
        if table is not None:
            table.write_csv(file)
        return cli("fit", file, "--target", target, *MINIMAL_FIT, *arguments)

    return call


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    generate_houses(300).write_csv(directory / "houses.csv")
    arguments = ["fit", str(directory / "houses.csv"), "--target", "price", "--out", str(directory)]
    assert run([*arguments, "--max-trials", "2", "--families", "boosting,linear"]) == 0
    return directory / "model.cookoff"


@pytest.fixture
def spawn():
    processes = []

    def start(*arguments, python=(), **options):
        command = [sys.executable, *python, "-m", "cookoff", *map(str, arguments)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(command, **pipes, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
