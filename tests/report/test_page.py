import html
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import matplotlib as mpl
import numpy as np
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from cookoff.automl.regressor import AutoRegressor
from cookoff.report.formatting import format_number
from cookoff.search_cv.estimator import ASHASearchCV

# Lays the report out at each width, and records what is visible.
HARNESS = """<!DOCTYPE html><meta charset="utf-8"><body>{frames}<script>
onload = () => {{
  const seen = [...document.querySelectorAll("iframe")].map(({{contentWindow: view}}) => {{
    const page = view.document, texts = [...page.querySelectorAll("svg text")];
    page.querySelectorAll("details").forEach(fold => fold.open = true);
    const outside = text => {{
      const box = text.getBoundingClientRect(), plot = text.closest("svg").getBoundingClientRect();
      return box.left < plot.left - 8 || box.right > plot.right + 8;
    }};
    return {{
      text: page.body.innerText,
      labels: texts.map(text => text.textContent),
      cut: texts.filter(outside).map(text => text.textContent),
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      scripts: page.scripts.length,
      requests: view.performance.getEntriesByType("resource").length,
      plots: [...page.querySelectorAll("svg")].map(plot => plot.getBoundingClientRect().height),
    }};
  }});
  document.body.textContent = "SEEN" + JSON.stringify(seen) + "SEEN";
}};
</script>"""


def extract_text(page):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.DOTALL))


def write_and_read_text(subject, path, *test_rows):
    subject.report(path / "report.html", *test_rows)
    return extract_text((path / "report.html").read_text("utf-8"))


def test_in_a_browser(case, page, tmp_path):
    names = "chromium", "chromium-browser", "google-chrome"
    if (browser := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    frames = "".join(
        f'<iframe width="{width}" height="800" srcdoc="{html.escape(page)}"></iframe>'
        for width in (1280, 360)
    )
    (harness := tmp_path / "harness.html").write_text(HARNESS.format(frames=frames), "utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags), harness.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()

    wide, narrow = json.loads(html.unescape(dom.split("SEEN")[1]))
    for seen in (wide, narrow):
        assert (seen["overflow"], seen["scripts"], seen["requests"], seen["cut"]) == (0, 0, 0, [])
        assert len(seen["plots"]) >= 12 and min(seen["plots"]) > 80
        assert case.y.name in seen["text"]
        assert {*case.names, "北京", "<b>$5 & $6</b>"} <= set(seen["labels"])


def test_the_page_has_every_section(case, page):
    text, rmse = (
        extract_text(page),
        np.sqrt(np.mean((case.model.predict(case.X) - case.y.to_numpy()) ** 2)),
    )
    assert re.search(
        rf"Test error \(RMSE\)\s+{format_number(rmse)}\s+95% confidence interval", text
    )
    for part in ("linear model", "Leaderboard", "Residuals", "Split imbalance", "per second"):
        assert part in text
    order = ["are off by", "How it compares", "What drives", "Where it is wrong", "The data"]
    positions = [text.index(part) for part in [*order, "The search", "The shape of"]]
    assert positions == sorted(positions) and page.count('class="collapsed">') == 2
    assert re.search(r"day\s+date\s+2024-01-\d+ to 2025-1", text)
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!#|data:)|url\((?!#)|@import', page)


def test_without_test_rows_the_errors_are_labeled_as_validation(case, tmp_path):
    failed = {**case.model.history.trials[-1], "status": "failed", "error": "<Oops>", "trial": 77}
    history = replace(case.model.history, trials=[*case.model.history.trials, failed])
    with mpl.rc_context({"text.usetex": True}):
        text = write_and_read_text(replace(case.model, history=history), tmp_path)
        assert mpl.rcParams["text.usetex"]
    assert "Validation error" in text and "Used for selection" in text
    assert "Test error" not in text
    assert re.search(r"trial 77\s+<Oops>", text)


def test_a_model_with_no_trials_and_one_test_row(case, tmp_path):
    history = replace(case.model.history, trials=[], jobs=[], progress=[])
    model = replace(case.model, ensemble=case.model.linear_baseline, history=history)
    assert "Too few rows for a confidence" in write_and_read_text(
        model, tmp_path, case.X[:1], case.y[:1]
    )


def test_a_forest_is_distinguished_from_boosted_trees(case, tmp_path):
    forest = AutoRegressor(max_trials=1, families=["forest"], metric="mae", random_state=0)
    text = write_and_read_text(forest.fit(case.X, case.y), tmp_path)
    assert "The shape of the forest" in text and "Validation error (MAE)" in text


def test_many_rows_make_a_small_page(case, tmp_path):
    rows = np.arange(300_000) % len(case.y)
    assert "300,000 test rows" in write_and_read_text(
        case.model, tmp_path, case.X[rows], case.y[rows]
    )
    assert (tmp_path / "report.html").stat().st_size < 2_000_000


def test_bad_test_rows_leave_the_old_page(case, tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    with pytest.raises(ValueError, match="y_test was not given"):
        case.model.report(path, X_test=case.X)
    with pytest.raises(ValueError, match="lacks columns"):
        case.model.report(path, case.X.drop("day"), case.y)
    assert path.read_text() == "old"


def test_a_notebook_shows_the_summary_as_text(case):
    model = replace(case.model, history=replace(case.model.history, notes=["<img src=x>"]))
    assert "<img" not in model._repr_html_()
    assert "<img src=x>" in extract_text(model._repr_html_())
    assert "linear model" in case.regressor._repr_mimebundle_()["text/html"]


def test_a_notebook_shows_the_page_in_a_frame(case, tmp_path):
    report = case.model.report(tmp_path / "report.html")
    assert report.html == (tmp_path / "report.html").read_text("utf-8")
    frame = report._repr_html_()
    assert frame.startswith("<iframe sandbox ") and frame.count("<") == 2
    assert "How it compares" in html.unescape(frame)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.FitFailedWarning")
def test_the_page_of_a_search(case, tmp_path):
    X, y = case.X.drop("day").to_pandas(), case.y.to_pandas()
    encoder = make_column_transformer((OrdinalEncoder(), case.names[1:2]), remainder="passthrough")
    search = ASHASearchCV(
        make_pipeline(encoder, GradientBoostingRegressor(n_estimators=27)),
        {"gradientboostingregressor__max_depth": [-1, 1, 2, 3, 4, 5]},
        random_state=0,
    )
    with pytest.raises(NotFittedError):
        search.report(tmp_path / "report.html")
    text = write_and_read_text(search.fit(X[:300], y[:300]), tmp_path)
    assert re.search(rf"Validation score \(R²\)\s+{format_number(search.best_score_)}", text)
    assert format_number(1 - search.best_score_) in text and "Failed trials" in text

    namespace = {"search": search}
    exec(re.search(r"from sklearn.*\*\*params\)", text, re.DOTALL)[0], namespace)
    predicted = namespace["model"].fit(X[:300], y[:300]).predict(X[300:])
    assert np.array_equal(predicted, search.predict(X[300:]))
    text = write_and_read_text(search, tmp_path, X[300:], y[300:])
    assert re.search(
        rf"RMSE\)\s+{format_number(np.sqrt(np.mean((predicted - y[300:]) ** 2)))}", text
    )
    assert re.search(rf"relies most on\s+{re.escape(case.names[0])}", text)


def test_the_page_of_a_search_on_a_sparse_matrix(tmp_path):
    X = sparse.random(200, 5, density=0.5, format="csr", random_state=0)
    y = X @ np.arange(5.0)
    search = ASHASearchCV(Ridge(), {"alpha": [0.1, 1, 10]}, scoring="neg_mean_absolute_error")
    assert "Test error (MAE)" in write_and_read_text(search.fit(X, y), tmp_path, X, y)


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        ("report.search_cv_report report.drawing", "numba cookoff.model"),
        ("model.model", "cookoff.report"),
        ("cli.predict", "cookoff.report.summary matplotlib jinja2 sklearn"),
        ("report.model_report", "matplotlib"),
    ],
)
def test_only_what_is_needed_is_imported(modules, forbidden):
    imports = "".join(f"import cookoff.{module}\n" for module in modules.split())
    code = f"{imports}import sys\nprint(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(forbidden.split()) & set(loaded)
