"""Run a benchmark on the working tree and, optionally, in alternation with another commit.

A benchmark is a generator `measure_NAME(options)` in any module of this package. It yields a label
and a dict of metrics for each case. The first line of its docstring is its entry in `--help`.
"""

import ast
import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent
_PREFIX = "measure_"

type Metrics = dict[str, Any]
type Row = tuple[str, Metrics]
type Rows = Iterator[Row]


@dataclass(frozen=True)
class Options:
    """The command line's options. Each benchmark reads those that apply to it."""

    data: Path | None = None
    tables: Sequence[str] = ()
    seeds: Sequence[int] = (0,)
    budget: float = 10
    variants: Sequence[str] = ()
    cache: Path | None = None

    def is_selected(self, table_name: str) -> bool:
        return not self.tables or table_name in self.tables


def find_benchmarks() -> dict[str, tuple[str, str]]:
    """Return each benchmark's module and summary, without importing the modules' peers."""
    return {
        node.name.removeprefix(_PREFIX): (path.stem, (ast.get_docstring(node) or "").split("\n")[0])
        for path in sorted(Path(__file__).parent.glob("*.py"))
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith(_PREFIX)
    }


def run_benchmark(name: str, options: Options, commit: str | None = None) -> Rows:
    """Yield the rows of benchmark `name`; with `commit`, each metric beside its ratio to that.

    Each source tree has its own process. They alternate by row, so that both see the same load.
    """
    sources = [PROJECT_DIRECTORY / "src", *([extract_commit(commit)] if commit else [])]
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in sources]
        for worker, source in zip(workers, sources, strict=True):
            worker.submit(_start_benchmark, source, name, options).result()
        while all(rows := [worker.submit(_get_next_row).result() for worker in workers]):
            (label, metrics), *baseline = rows
            yield label, compare_metrics(metrics, baseline[0][1] if baseline else {})


def compare_metrics(metrics: Metrics, baseline: Metrics) -> Metrics:
    """Return `metrics` with ratios to `baseline`. An array gives its mean and largest change."""
    compared = {}
    for name, value in metrics.items():
        compared[name] = float(np.mean(value))
        if name not in baseline:
            continue
        if np.ndim(value):
            compared[f"{name}, max change"] = float(np.abs(value - baseline[name]).max())
        else:
            compared[f"{name} ratio"] = value / baseline[name] if baseline[name] else np.nan
    return compared


def extract_commit(commit: str) -> Path:
    """Return the source directory of `commit`. It is kept, so that its code is compiled once."""

    def run_git(*arguments: str) -> bytes:
        return subprocess.check_output(["git", *arguments], cwd=PROJECT_DIRECTORY)

    commit_hash = run_git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    directory = PROJECT_DIRECTORY / ".benchmarks" / commit_hash
    if not directory.exists():
        with tarfile.open(fileobj=io.BytesIO(run_git("archive", commit_hash, "src"))) as archive:
            archive.extractall(partial_directory := directory.with_suffix(".partial"))
        partial_directory.rename(directory)
    return directory / "src"


_rows: Rows


def _start_benchmark(source: Path, name: str, options: Options) -> None:
    global _rows
    sys.path.insert(0, str(source))
    os.environ["PYTHONPATH"] = str(source)  # for the command line, and for worker processes
    # In another process, so that no benchmark's first timing includes compilation.
    compile_command = [sys.executable, "-m", "cookoff", "compile"]
    subprocess.run(compile_command, check=True, stdout=subprocess.DEVNULL)
    module = import_module(f"benchmarks.{find_benchmarks()[name][0]}")
    warnings.simplefilter("ignore")
    _rows = getattr(module, _PREFIX + name)(options)


def _get_next_row() -> Row | None:
    return next(_rows, None)
