"""The options of each command: a field declares one, and a class docstring is the help text.

Nothing slow is imported here, so that `--help` responds at once.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from cookoff.objectives.registry import METRIC_TYPES
lazy from cookoff.io.formats import ReadOptions

MODEL_NAME = "model.cookoff"
REPORT_NAME = "report.html"
_MAX_SKIPPED_LINES = 1_000_000


def _make_option(metavar: str, help_text: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=help_text, **settings)


def _make_flag(name: str, help_text: str) -> Any:
    return typer.Option(name, help=help_text)


def _make_column_option(help_text: str) -> Any:
    return _make_option("COLUMN", help_text)


def _make_budget_option(help_text: str) -> Any:
    def check(seconds: float | None) -> float | None:
        if seconds is not None and not 0 < seconds < math.inf:
            raise typer.BadParameter(f"{seconds:g} is not a positive number of seconds.")
        return seconds

    return _make_option("SECONDS", help_text, callback=check)


def _check_test_size(fraction: float) -> float:
    if not 0 <= fraction < 1:
        raise typer.BadParameter(f"{fraction:g} is not a fraction from 0 to below 1, such as 0.2.")
    return fraction


def _check_coverage(fraction: float | None) -> float | None:
    if fraction is not None and not 0 < fraction < 1:
        raise typer.BadParameter(f"{fraction:g} is not a fraction between 0 and 1, such as 0.9.")
    return fraction


Names = list[str] | None
ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A model file, or the directory that fit wrote.")
]
RealValues = Annotated[
    list[float] | None,
    _make_option("NUMBER", "A true value that looks like a missing-value code. Repeatable."),
]
StoredColumn = Annotated[str | None, _make_column_option("[default: as in the fit]")]


@dataclass(kw_only=True, eq=False, repr=False)
class InputOptions:
    """The options of every command that reads a table."""

    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="CSV, TSV, Parquet or Excel, perhaps gzipped; - is standard input."
        ),
    ]
    jobs: Annotated[int | None, _make_option("N", "Threads.  [default: every core]", min=1)] = None
    na: Annotated[Names, _make_option("VALUE", "A missing-value code. Repeatable.")] = None
    sheet: Annotated[
        str | None, _make_option("NAME", "A workbook's sheet, by name or number from 1.")
    ] = None
    encoding: Annotated[str | None, _make_option("NAME", "The encoding, such as cp1252.")] = None
    decimal: Annotated[
        str | None, _make_option(".|,", "The decimal separator, for ambiguous numbers.")
    ] = None
    date_order: Annotated[
        str | None, _make_option("dmy|mdy|ymd", "For ambiguous dates, in text too.")
    ] = None
    separator: Annotated[str | None, _make_option("CHAR", "A character, tab or space.")] = None
    header_line: Annotated[
        int | None, _make_option("N", "The line of the column names; 0 for none.", min=0)
    ] = None
    skip_lines: Annotated[Names, _make_option("LINES", "Lines to ignore: 3,7,10-12.")] = None
    pad_rows: Annotated[bool, _make_flag("--pad-rows", "Let rows omit their last cells.")] = False

    @property
    def file_name(self) -> str:
        return "stdin" if self.file == "-" else Path(self.file).name

    def to_read_options(self) -> ReadOptions:
        """Return the options that `ReadOptions` has fields of the same name for."""
        values = {f.name: vars(self)[f.name] for f in fields(ReadOptions) if f.name in vars(self)}
        values["skip_lines"] = parse_line_numbers(self.skip_lines or ())
        return ReadOptions(**values)


@dataclass(kw_only=True, eq=False, repr=False)
class RunOptions:
    """The options of the commands that write an output directory."""

    seed: Annotated[
        int, _make_option("N", "The random seed of the split and the trials.", min=0, max=2**32 - 1)
    ] = 0
    as_json: Annotated[bool, _make_flag("--json", "Print the summary as one JSON object.")] = False
    force: Annotated[
        bool,
        _make_flag(
            "--force",
            "Replace a finished model on success; discard another unfinished run; rename other "
            "files that would be overwritten.",
        ),
    ] = False


@dataclass(kw_only=True, eq=False, repr=False)
class FitOptions(RunOptions, InputOptions):
    """Search for models of a table, and save the best ensemble.

    Writes model.cookoff, report.html and the run's journal. Give the same command again to resume
    a run that was stopped.
    """

    target: Annotated[list[str], _make_column_option("The column to predict. Repeatable.")]
    budget: Annotated[float | None, _make_budget_option("Time to train for.  [default: 10]")] = None
    max_trials: Annotated[
        int | None, _make_option("N", "Trials to run. Without --budget, time is unlimited.", min=1)
    ] = None
    out: Annotated[
        Path | None, _make_option("DIR", "The output directory.  [default: <file stem>-cookoff]")
    ] = None
    continue_run: Annotated[
        bool, _make_flag("--continue", "Continue a finished run, up to a larger --budget.")
    ] = False
    test_size: Annotated[
        float, _make_option("FRACTION", "Rows held out for the test.", callback=_check_test_size)
    ] = 0.2
    group: Annotated[
        str | None, _make_column_option("Rows with the same value stay on one side of every split.")
    ] = None
    time: Annotated[
        str | None, _make_column_option("Score only rows that are later than the training rows.")
    ] = None
    series: Annotated[
        Names, _make_column_option("Forecast each value of it from its own history. Repeatable.")
    ] = None
    horizon: Annotated[int | None, _make_option("N", "Periods to forecast ahead.", min=1)] = None
    weight: Annotated[str | None, _make_column_option("The weight of each row.")] = None
    baseline: Annotated[
        Names, _make_column_option("Your predictions, to compare with. Not a feature. Repeatable.")
    ] = None
    refit: Annotated[
        bool | None,
        typer.Option(
            help="Retrain the tested model on all rows.  [default: with --time, or if most rows "
            "repeat an inferred group]"
        ),
    ] = None
    metric: Annotated[
        str, _make_option("NAME", f"The error to minimize: {', '.join(METRIC_TYPES)}.")
    ] = "rmse"
    monotone: Annotated[
        Names,
        _make_option("COLUMN=+1", "Predictions only rise with it, or fall with -1. Repeatable."),
    ] = None
    bounds: Annotated[
        str | None,
        _make_option(
            "LOW,HIGH",
            "Limit the predictions. An empty end is open.  [default: from 0, if no target is "
            "negative]",
        ),
    ] = None
    families: Annotated[
        Names,
        _make_option(
            "NAMES", "Some of boosting,network,gp,linear,forest,smoother,svr.  [default: all]"
        ),
    ] = None
    cluster: Annotated[
        str | None, _make_option("ADDRESS", "Run trials on this Dask scheduler.")
    ] = None
    drop: Annotated[Names, _make_column_option("Leave it out. Repeatable.")] = None
    categorical: Annotated[Names, _make_column_option("Read it as categories. Repeatable.")] = None
    text: Annotated[Names, _make_column_option("Read it as free text. Repeatable.")] = None
    numeric: Annotated[Names, _make_column_option("Read it as numbers. Repeatable.")] = None
    real: RealValues = None

    @property
    def output_directory(self) -> Path:
        if self.out is not None:
            return self.out.expanduser()
        return Path(f"{Path(self.file_name.removesuffix('.gz')).stem}-cookoff")


@dataclass(kw_only=True, eq=False, repr=False)
class PredictOptions(InputOptions):
    """Add a prediction to each row of a table.

    The file is parsed like the one that the model was fitted on, and may be larger than memory.
    """

    model: ModelPath
    out: Annotated[
        str | None,
        _make_option("FILE", "A .csv, .tsv, .parquet or .xlsx file.  [default: standard output]"),
    ] = None
    interval: Annotated[
        float | None,
        _make_option(
            "FRACTION", "Add bounds that cover this fraction of targets.", callback=_check_coverage
        ),
    ] = None
    quantiles: Annotated[
        str | None, _make_option("LEVELS", "Add these quantiles of the target: 0.1,0.5,0.9.")
    ] = None
    reasons: Annotated[
        int,
        _make_option(
            "N", "Add the N columns with the largest effects. Slow.", min=0, show_default=False
        ),
    ] = 0
    strict: Annotated[
        bool, _make_flag("--strict", "Fail on input that is abnormal for the model.")
    ] = False


@dataclass(kw_only=True, eq=False, repr=False)
class RefitOptions(InputOptions):
    """Retrain a model on a newer table, with no search.

    A model that is replaced is kept as MODEL.backup-N.
    """

    model: ModelPath
    out: Annotated[
        Path | None, _make_option("FILE", "The new model.  [default: replace MODEL]")
    ] = None
    budget: Annotated[
        float | None, _make_budget_option("A time limit.  [default: none; aims at half the fit's]")
    ] = None
    force: Annotated[
        bool, _make_flag("--force", "Accept a model that is much worse, or has lost history.")
    ] = False
    target: Annotated[Names, _make_column_option("[default: as in the fit]")] = None
    group: StoredColumn = None
    time: StoredColumn = None
    weight: StoredColumn = None
    real: RealValues = None


@dataclass(kw_only=True, eq=False, repr=False)
class DemoOptions(RunOptions):
    """Try cookoff on a generated table of house sales."""

    budget: Annotated[float, _make_budget_option("Time to train for.")] = 5
    out: Annotated[Path, _make_option("DIR", "The output directory.")] = Path("cookoff-demo")


class CompileOptions:
    """Compile now, so that the first fit and prediction are quick.

    Run it when you build a container's image. Users who cannot write to the cache still read it.
    """


def resolve_model_path(argument: Path) -> Path:
    """Return the model file that MODEL names, which may be the directory that `fit` wrote."""
    path = argument.expanduser()
    return path / MODEL_NAME if path.is_dir() else path


def parse_bounds(text: str) -> tuple[float, float]:
    with suppress(ValueError):
        low, high = (end.strip() for end in text.split(","))
        return float(low or "-inf"), float(high or "inf")
    raise ValueError(f"--bounds takes two ends, such as 0,100 or 0, but got '{text}'.")


def parse_quantile_levels(text: str) -> list[float]:
    with suppress(ValueError):
        levels = list(dict.fromkeys(map(float, text.split(","))))
        if all(0 < level < 1 for level in levels):
            return levels
    raise typer.BadParameter(
        f"'{text}' is not a list of levels between 0 and 1, such as 0.1,0.5,0.9.",
        param_hint="'--quantiles'",
    )


def parse_monotone(texts: Iterable[str]) -> dict[str, int]:
    directions: dict[str, int] = {}
    for text in texts:
        if not (match := re.fullmatch(r"(?s)(.+?)\s*=\s*([+-]?1)\s*", text)):
            raise ValueError(f"--monotone takes COLUMN=+1 or COLUMN=-1, but got '{text}'.")
        if directions.setdefault(match[1], int(match[2])) != int(match[2]):
            raise ValueError(f"--monotone gives '{match[1]}' both directions.")
    return directions


def parse_line_numbers(texts: Iterable[str]) -> list[int]:
    """Expand lists and ranges of line numbers, such as "3,7,10-12"."""
    lines: list[int] = []
    for part in (part for text in texts for part in text.split(",")):
        match = re.fullmatch(r"\s*([0-9]{1,15})\s*(?:-\s*([0-9]{1,15})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[0] == 0:
            raise ValueError(f"--skip-lines takes lines from 1, such as 3,7,10-12, got '{part}'.")
        if len(lines) + len(span) > _MAX_SKIPPED_LINES:
            raise ValueError(f"--skip-lines takes at most {_MAX_SKIPPED_LINES:,} lines.")
        lines += span
    return lines
