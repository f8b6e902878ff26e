import io
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from cookoff.report.progress import show_progress


def simulate_search(update):
    for trial in range(1, 1001):
        update(trial / 100, trial, 1 / trial, "forest")


@pytest.mark.parametrize("budget", [10, None])
def test_a_log_gets_a_few_plain_lines(capsys, budget):
    with show_progress(budget, "rmse", 0) as update:
        simulate_search(update)
    out, err = capsys.readouterr()
    assert not out and "\x1b" not in err and "\r" not in err
    assert 3 <= len(err.splitlines()) <= 5
    assert "1 trial, validation RMSE 1.000, best family: forest" in err


def test_a_terminal_is_redrawn_and_restored_after_an_interrupt(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr("cookoff.report.progress._REFRESH_RATE", 1e-6)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with pytest.raises(KeyboardInterrupt), show_progress(10, "[bold]", 0) as update:
        simulate_search(update)
        raise KeyboardInterrupt
    assert "1,000 trials, validation [bold] 0.001000" in terminal.getvalue()
    assert terminal.getvalue().count("best family") < 50
    assert "\x1b[?25h" in terminal.getvalue()  # the cursor is back


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch, capsys):
    outputs, n_threads = [], threading.active_count()

    def display(bundle, raw, display_id):
        outputs.append(versions := [bundle])
        return SimpleNamespace(update=lambda bundle, raw: versions.append(bundle))

    shell = SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with show_progress(None, "<lambda>", 0) as update:
        simulate_search(update)
    assert len(outputs) == 1 and threading.active_count() <= n_threads
    assert "1,000 trials, validation &lt;lambda&gt;" in outputs[0][-1]["text/html"]
    assert capsys.readouterr() == ("", "")


def test_progress_and_the_terminal_load_no_heavy_library():
    code = (
        "import sys, cookoff.report.progress, cookoff.report.terminal\n"
        "print({'matplotlib', 'jinja2', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
