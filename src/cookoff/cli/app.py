"""The entry point: it runs a command, and turns a failure into one line and an exit code."""

import gc
import inspect
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any
lazy from importlib import metadata

import typer

from cookoff.cli import options
from cookoff.cli.console import SIGNAL_EXIT_BASE, Interrupted, handle_signals, print_error
lazy from cookoff.cli.compile import run_compile
lazy from cookoff.cli.demo import run_demo
lazy from cookoff.cli.fit import run_fit
lazy from cookoff.cli.predict import run_predict
lazy from cookoff.cli.refit import run_refit

# Each command's options and function. A lambda defers the lazy import until the command runs.
_COMMANDS: dict[str, tuple[type, Callable[[Any], None]]] = {
    "fit": (options.FitOptions, lambda values: run_fit(values)),
    "predict": (options.PredictOptions, lambda values: run_predict(values)),
    "refit": (options.RefitOptions, lambda values: run_refit(values)),
    "demo": (options.DemoOptions, lambda values: run_demo(values)),
    "compile": (options.CompileOptions, lambda _: run_compile()),
}
# Imports create about 300,000 objects and no garbage, so frequent collections only cost time.
_GC_THRESHOLD = 50_000


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Escapes what the encoding cannot represent.
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    exit_code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Already reported. A normal exit would flush again, and print a second error.
        os._exit(exit_code or 1)
    if exit_code > SIGNAL_EXIT_BASE:
        os._exit(exit_code)  # A normal exit would wait for the trials that are still running.
    gc.freeze()  # Skips the final collection of all imported objects.
    sys.exit(exit_code)


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    try:
        with _print_warnings_as_lines():
            app = _build_app(arguments)
            return app(list(arguments) or ["--help"], "cookoff", standalone_mode=False) or 0
    except Interrupted as interrupt:
        print_error(f"Interrupted. {interrupt}".strip())
        return SIGNAL_EXIT_BASE + interrupt.signal_number
    except KeyboardInterrupt:
        return SIGNAL_EXIT_BASE + signal.SIGINT
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "cookoff"
        print_error(f"Error: {error.format_message().removesuffix('.')}. See '{command} --help'.")
        return error.exit_code
    except (ValueError, RuntimeError, OSError, MemoryError) as error:
        print_error(f"Error: {_describe_error(error)}")
        return 1


def _build_app(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        help="The most accurate regression model that a CPU can find in a few seconds.",
        callback=_accept_global_options,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, (options_class, function) in _COMMANDS.items():
        # Typer is slow to build options, so a command that is only listed gets none.
        command = _make_command(options_class if name in arguments else object, function)
        app.command(name, help=options_class.__doc__)(command)
    return app


def _make_command(options_class: type, function: Callable[[Any], None]) -> Callable[..., None]:
    """Return a function whose parameters are the fields of `options_class`, inherited ones last."""

    def execute(**values: Any) -> None:
        # Importing Polars later would install its SIGINT handler, which keeps a pipe read blocked.
        import polars  # noqa: F401

        with handle_signals():
            function(options_class(**values))

    parameters = inspect.signature(options_class).parameters
    names = (field for base in options_class.__mro__ for field in inspect.get_annotations(base))
    vars(execute)["__signature__"] = inspect.Signature([parameters[field] for field in names])
    return execute


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cookoff {metadata.version('cookoff')}")
        raise typer.Exit


def _accept_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", is_eager=True, callback=_print_version),
    ] = False,
) -> None:
    """Declare the options that precede the command."""


@contextmanager
def _print_warnings_as_lines() -> Iterator[None]:
    """Print each distinct Python warning as one line, without its source location."""
    printed: set[str] = set()

    def print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in printed:
            printed.add(str(message))
            print_error(f"Warning: {message}")

    previous, warnings.showwarning = warnings.showwarning, print_warning
    try:
        yield
    finally:
        warnings.showwarning = previous


def _describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Use fewer rows or columns, or a larger machine."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use '{error.filename}': {error.strerror}."
    return str(error)
