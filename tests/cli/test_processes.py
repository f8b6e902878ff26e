"""What only a real process shows: signals, pipes, the terminal's encoding and imports."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cookoff
from cookoff.cli.console import Interrupted, handle_signals

FIT = ["fit", "houses.csv", "--target", "price", "--families", "boosting"]
JOURNAL = Path("houses-cookoff/journal.jsonl")

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def collect_imports(process, stdin=b""):
    out, err = process.communicate(stdin)
    assert process.returncode == 0, err
    lines = [line for line in err.decode().splitlines() if line.startswith("import time:")]
    return out, {line.rpartition("|")[2].strip() for line in lines}


def test_help_imports_nothing_heavy(spawn):
    out, modules = collect_imports(spawn("--help", python=["-X", "importtime"]))
    assert b"predict" in out
    assert "typer" in modules
    assert not modules & {"numpy", "polars", "rich"}


def test_predict_in_a_pipe_imports_neither_scikit_learn_nor_the_search(spawn, model_file, houses):
    process = spawn("predict", model_file, "-", python=["-X", "importtime"])
    out, modules = collect_imports(process, houses.write_csv().encode())
    assert out.count(b"\n") == 301
    assert "polars" in modules
    assert not modules & {"sklearn", "cookoff.search", "matplotlib"}


def test_fit_from_a_pipe_on_an_ascii_terminal_needs_no_scikit_learn(spawn, houses):
    arguments = ["fit", "-", "--target", "价格", "--max-trials", 2, "--families", "boosting,linear"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = spawn(*arguments, python=["-X", "importtime"], env=environment)
    out, modules = collect_imports(process, houses.rename({"price": "价格"}).write_csv().encode())
    assert rb"\u4ef7\u683c" in out
    assert "sklearn" not in modules
    assert Path("stdin-cookoff/report.html").exists()


def wait_for_records(process):
    while not (JOURNAL.exists() and JOURNAL.read_bytes().count(b"\n") > 2):
        assert process.poll() is None
        time.sleep(0.005)


@posix_only
def test_a_signal_saves_the_best_model(spawn, houses):
    process = spawn(*FIT, "--max-trials", 9999)
    wait_for_records(process)
    process.terminate()
    _, err = process.communicate()
    assert process.returncode == 143
    assert err.splitlines()[-1].startswith(b"Interrupted. The best model")
    assert b"Traceback" not in err
    assert len(cookoff.load("houses-cookoff/model.cookoff").predict(houses)) == 300


@pytest.mark.usefixtures("houses")
def test_a_killed_run_resumes_and_loses_no_record(spawn, cli):
    process = spawn(*FIT, "--max-trials", 20)
    wait_for_records(process)
    process.kill()
    assert process.wait() != 0
    complete_lines = JOURNAL.read_bytes().rpartition(b"\n")[0]
    assert cli(*FIT, "--max-trials", 20, "--json").json["race"]["trials"] == 20
    assert JOURNAL.read_bytes().startswith(complete_lines)


@posix_only
def test_a_second_signal_exits_at_once_but_an_immediate_duplicate_does_not():
    script = """
import signal, time
from cookoff.cli.console import handle_signals
with handle_signals():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        signal.raise_signal(signal.SIGINT)
        print("saving", flush=True)
        time.sleep(0.2)
        signal.raise_signal(signal.SIGTERM)
    finally:
        print("saved", flush=True)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (143, "saving\n")


def test_a_signal_that_lands_in_a_finalizer_is_not_lost():
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted), handle_signals():
        Finalizer()
        for _ in range(1000):
            time.sleep(0.01)
