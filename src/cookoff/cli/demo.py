"""`cookoff demo`: run `fit` on a generated table of house sales."""

import codecs
import io
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from cookoff.cli.console import print_message
from cookoff.cli.fit import run_fit
from cookoff.cli.options import DemoOptions, FitOptions
from cookoff.cli.output_directory import OutputDirectory, check_no_user_files, rename_user_files
from cookoff.cli.source_file import SourceFile
from cookoff.io.writing import write_batches
from cookoff.model.model import get_first_model, load

__all__ = ["generate_houses"]

_TRAINING_FILE, _NEW_FILE = "demo_houses.csv", "demo_new_houses.csv"
_TRAINING_ROWS, _NEW_ROWS = 4_000, 10
_STYLE_PREMIUMS = {"flat": 0.85, "terrace": 0.95, "semi-detached": 1.05, "detached": 1.25}


def run_demo(options: DemoOptions) -> None:
    """Write the generated tables to `options.out`, and fit a model there."""
    out, stream = options.out.expanduser(), sys.stderr if options.as_json else sys.stdout
    houses = generate_houses(_TRAINING_ROWS + _NEW_ROWS)
    tables = {
        out / _TRAINING_FILE: houses.head(_TRAINING_ROWS),
        out / _NEW_FILE: houses.tail(_NEW_ROWS).drop("price"),
    }
    directory = OutputDirectory(out, force=options.force)
    edited = [path for path, table in tables.items() if _has_other_content(path, table)]
    if not options.force:
        check_no_user_files([*edited, *directory.find_user_files()])
        with suppress(OSError, ValueError):  # A model of an earlier demo is replaced.
            source = SourceFile.from_model(get_first_model(load(directory.model_path)))
            directory.force = source.file_name == _TRAINING_FILE
    directory.check()
    out.mkdir(parents=True, exist_ok=True)
    rename_user_files(edited)
    for path, table in tables.items():
        write_batches([table], path)
    file = str(out / _TRAINING_FILE)
    print_message(f"Generated {_TRAINING_ROWS:,} made-up house sales in {file}.", stream)
    options = replace(options, force=directory.force)
    run_fit(FitOptions(file=file, target=["price"], **vars(options)))
    command = f"cookoff predict {directory.model_path} {out / _NEW_FILE} --interval 0.9"
    print_message(f"Next: {command}", stream)


def _has_other_content(path: Path, table: pl.DataFrame) -> bool:
    write_batches([table], expected := io.BytesIO())
    return path.is_file() and path.read_bytes() != codecs.BOM_UTF8 + expected.getvalue()


def generate_houses(n_rows: int) -> pl.DataFrame:
    """Generate a synthetic table of house sales, with a fixed seed.

    It has numeric, categorical and boolean columns, and missing values in `built`. The price is
    a nonlinear function of the other columns, with 5% noise.

    Parameters
    ----------
    n_rows : int
        The number of rows.

    Returns
    -------
    polars.DataFrame
        The columns `area_m2`, `rooms`, `style`, `built`, `garden`, `km_east` and `km_north`, and
        the target `price`.

    Examples
    --------
    >>> from cookoff.cli.demo import generate_houses
    >>> generate_houses(100).shape
    (100, 8)
    """
    random = np.random.default_rng(0)
    east, north = random.uniform(-10, 10, (2, n_rows))
    area = random.lognormal(4.6, 0.35, n_rows)
    built = random.integers(1890, 2025, n_rows)
    style = random.choice(list(_STYLE_PREMIUMS), n_rows)
    has_garden = random.random(n_rows) < np.where(style == "flat", 0.1, 0.8)
    centrality = np.exp(-(east**2 + north**2) / 25)
    river = np.exp(-((north - 4 * np.sin(east / 3)) ** 2) / 3)
    price = 4_000 * area**0.9 * (1 + 0.9 * centrality + 0.3 * river)
    price *= 1 + 0.25 * ((built - 1965) / 70) ** 2
    price *= np.array([_STYLE_PREMIUMS[name] for name in style])
    price *= (1 + has_garden * (0.03 + 0.2 * centrality)) * random.lognormal(0, 0.05, n_rows)
    return pl.DataFrame(
        {
            "area_m2": area.round().astype(int),
            "rooms": np.clip(area / 25 + random.normal(0, 0.7, n_rows), 1, None).astype(int),
            "style": style,
            "built": pl.Series(built).set(pl.Series(random.random(n_rows) < 0.05), None),
            "garden": has_garden,
            "km_east": east.round(2),
            "km_north": north.round(2),
            "price": price.round(-2).astype(int),
        }
    )
