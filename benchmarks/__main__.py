"""The command line of the benchmarks."""

import argparse
import json
from dataclasses import fields
from pathlib import Path

from benchmarks.output import print_rows
from benchmarks.runner import Options, find_benchmarks, run_benchmark


def main() -> None:
    benchmarks = find_benchmarks()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Run one benchmark, and print its results as Markdown tables.",
        epilog="\n".join(f"  {name:20}{summary}" for name, (_, summary) in benchmarks.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=benchmarks, metavar="NAME", help="one of those below")
    parser.add_argument("data", type=Path, nargs="?", help="a directory with a manifest.json")
    parser.add_argument("--tables", nargs="+", default=[], help="only these tables or cases")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--budget", type=float, default=10, help="seconds for each timed fit")
    parser.add_argument("--variants", nargs="+", default=[], help="peers or ablations to run")
    parser.add_argument("--cache", type=Path, help="a directory for results that are reused")
    parser.add_argument("--against", metavar="COMMIT", help="alternate with this commit's code")
    parser.add_argument("--save", type=Path, help="write the rows to this JSON file")
    arguments = parser.parse_args()

    options = Options(**{field.name: getattr(arguments, field.name) for field in fields(Options)})
    rows = print_rows(run_benchmark(arguments.name, options, arguments.against))
    if arguments.save:
        arguments.save.write_text(json.dumps(rows, default=float), encoding="utf-8")


if __name__ == "__main__":
    main()
