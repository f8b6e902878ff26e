"""The command line as whole processes, and the file reader."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

import cookoff
from benchmarks.runner import Options, Rows
from benchmarks.synthetic import generate_mixed_columns
from benchmarks.tables import load_tables
from benchmarks.timing import time_call
from cookoff.cli.demo import generate_houses

_COMMAND = [sys.executable, "-m", "cookoff"]


def run_command(*arguments: object) -> str:
    command = [*_COMMAND, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def start_fit(output_directory: Path, *arguments: object) -> subprocess.Popen[bytes]:
    """Return a `cookoff fit` process once its search has begun."""
    command = [*_COMMAND, *map(str, [*arguments, "--out", output_directory])]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None and not (output_directory / "journal.jsonl").exists():
        time.sleep(0.002)
    return process


def measure_commands(options: Options) -> Rows:
    """Wall time and peak memory of --help, fit, predict, streaming and stopping."""
    entry, table = next(load_tables(options, ["california_housing"]))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        table.write_csv(directory / "train.csv")
        table.head(100).write_csv(directory / "short.csv")
        table.sample(5_000_000, with_replacement=True, seed=0).write_csv(directory / "long.csv")
        fit = ["fit", directory / "train.csv", "--target", entry["target"]]
        model, linear, output = (directory / name for name in ("model", "linear", "out.csv"))
        run_command(*fit, "--families=linear", "--budget=1", "--out", linear)
        predict = ["predict", model, directory / "short.csv", "--out", output]
        commands = {
            "--help": ["--help"],
            "fit": [*fit, "--budget", options.budget, "--out", model],
            "predict, 100 rows": predict,
            "predict --interval, 100 rows": [*predict, "--interval", 0.9],
            "predict, linear, 5,000,000 rows": [
                "predict",
                linear,
                directory / "long.csv",
                "--out",
                output,
            ],
        }
        for label, arguments in commands.items():
            repeat_seconds = 0 if label == "fit" else 3
            timing = time_call(
                run_command, *arguments, repeat_seconds=repeat_seconds, track_memory=True
            )
            yield label, {"seconds": timing.seconds, "peak MB": timing.megabytes}
        process = start_fit(directory / "stopped", *fit, "--budget=60")
        time.sleep(4)
        process.terminate()
        seconds = time_call(process.wait).seconds
        cookoff.load(directory / "stopped" / "model.cookoff")
        yield "from SIGTERM to exit, with the model saved", {"seconds": seconds}


def measure_kills(options: Options) -> Rows:
    """Kill `cookoff fit` at 20 random times; fail if resuming loses a journaled result."""
    generator = random.Random(options.seeds[0])
    limits = ["--budget=1"], ["--max-trials=24", "--families=boosting,linear,forest"]
    with tempfile.TemporaryDirectory() as name:
        generate_houses(600).write_csv(path := Path(name, "houses.csv"))
        for index, limit in enumerate(limits):
            fit = ["fit", path, "--target=price", "--json", *limit]
            expected = json.loads(run_command(*fit, "--out", Path(name, f"whole-{index}")))
            kill_count = 0
            while kill_count < 10:
                directory = Path(tempfile.mkdtemp(dir=name))
                process = start_fit(directory, *fit)
                time.sleep(delay := generator.uniform(0, 1.5 * expected["seconds"]))
                process.kill()
                process.wait()
                if not (directory / "run.unfinished").exists():
                    continue
                journal = directory / "journal.jsonl"
                complete_lines = journal.read_bytes().rpartition(b"\n")[0]
                summary = json.loads(run_command(*fit, "--out", directory))
                if not journal.read_bytes().startswith(complete_lines):
                    raise RuntimeError(f"A kill after {delay:.2f} s lost a journaled result.")
                kill_count += 1
                ratio = summary["test"]["rmse"] / expected["test"]["rmse"]
                yield limit[0], {"killed after s": delay, "RMSE / uninterrupted": ratio}


def measure_reading(options: Options) -> Rows:
    """Seconds that `read_table` takes for a long and a wide CSV file, beside Polars."""
    columns = generate_mixed_columns(1000).select("x0", "n0", "x1", "word").get_columns()
    tables = {
        "12 columns": generate_mixed_columns(1_080_000),
        "2,000 columns": pl.DataFrame({f"c{index}": columns[index % 4] for index in range(2000)}),
    }
    with tempfile.TemporaryDirectory() as directory:
        for label, table in tables.items():
            table.write_csv(path := Path(directory, "table.csv"))
            timings = {
                "Polars": time_call(pl.read_csv, path, try_parse_dates=True, repeat_seconds=1),
                "read_table": time_call(cookoff.read_table, path, repeat_seconds=1),
                "with encoding=": time_call(
                    cookoff.read_table, path, encoding="utf-8", repeat_seconds=1
                ),
            }
            metrics = {name: timing.seconds for name, timing in timings.items()}
            yield f"{path.stat().st_size / 1e6:.0f} MB, {label}", metrics
