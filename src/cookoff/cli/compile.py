"""`cookoff compile`: compile ahead of time, so that the first fit and prediction start quickly."""

import compileall
import sys
import time
from importlib import import_module
from pathlib import Path

from numba.core import config

from cookoff.automl import warm_up
from cookoff.cli.console import print_error, print_message
from cookoff.compilation import find_cache_directory
from cookoff.features.preprocessor import scale_in_place
from cookoff.features.text.learning import warm_up as warm_up_text

_ENTRY_POINTS = "cookoff.cli.fit", "cookoff.cli.predict", "cookoff.automl.regressor"
_REMEDY = "Run this as the owner of the installation, or set NUMBA_CACHE_DIR to a shared directory."


def run_compile() -> None:
    started, package = time.perf_counter(), Path(__file__).parents[1]
    warm_up()
    warm_up_text()
    if (directory := find_cache_directory(scale_in_place)) is None:
        raise RuntimeError(f"No cache directory is writable, so nothing was stored. {_REMEDY}")

    # Container images often lack Python bytecode too, and a read-only user cannot create it.
    for name in _ENTRY_POINTS:
        import_module(name)
    sources = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    for source in {*filter(None, sources), *map(str, package.rglob("*.py"))}:
        compileall.compile_file(source, quiet=2)

    is_in_package = directory.is_relative_to(package)
    location = package if is_in_package else directory.parent
    seconds = time.perf_counter() - started
    print_message(f"Ready after {seconds:.1f} s. The machine code is under {location}.")
    if not (is_in_package or config.CACHE_DIR):
        print_error(f"Warning: Other users will not find it there. {_REMEDY}")
