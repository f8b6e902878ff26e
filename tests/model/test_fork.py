"""Entry points in a process that was forked after its parent started Polars' thread pool."""

import datetime as dt
import multiprocessing
import os
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import Ridge

import cookoff
from cookoff.columns.parsing.formats import ParseFormat

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

TIMEOUT_SECONDS = 120  # Only a deadlock reaches it.
WORDS = ["red", "large", "old", "quiet", "garden", "lift", "new", "small", "sunny", "view"]
RANDOM = np.random.default_rng(0)
ROWS = [
    {
        "size": RANDOM.normal(),
        "town": "abc"[index % 3],
        "day": (dt.date(2020, 1, 1) + dt.timedelta(index)).isoformat(),
        "weight": f"{RANDOM.integers(1, 99)}.5 kg",
        "duration": f"{RANDOM.integers(9)}h {RANDOM.integers(60)}m",
        "title": " ".join(RANDOM.choice(WORDS[:6], 2)),
        "text": " ".join(RANDOM.choice(WORDS, 6)),
    }
    for index in range(200)
]
Y = np.array([row["size"] + len(row["text"]) for row in ROWS])
NUMBERS = RANDOM.normal(size=(200, 2))
FRAME = pl.DataFrame(ROWS).with_columns(pl.col("day").str.to_date())


def fit_model(X, y, **roles):
    estimator = cookoff.AutoRegressor(max_trials=1, families="linear", random_state=0)
    return estimator.fit(X, y, **roles)


@pytest.fixture(scope="module")
def estimator():
    return fit_model(ROWS, Y)


def capture_outcome(call):
    """Return the result or the error message of `call`, and its warning messages."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = call()
        except (RuntimeError, ValueError) as error:
            result = repr(error)
    return result, [str(warning.message) for warning in caught]


def run_in_child(call):
    pl.thread_pool_size()  # Starts the pool.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(capture_outcome(call)))
    child.start()
    sender.close()
    try:
        assert receiver.poll(TIMEOUT_SECONDS), "the child deadlocked"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def assert_same_outcome(call):
    """Return the outcome, after checking that it is the same in the parent and in a child."""
    expected, expected_warnings = capture_outcome(call)
    actual, actual_warnings = run_in_child(call)
    assert actual_warnings == expected_warnings
    if isinstance(expected, str) or isinstance(actual, str):
        assert str(actual) == str(expected)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
    return expected, expected_warnings


TABLES = {
    "dict": ROWS[0],
    "dicts": ROWS * 3,
    "numpy": FRAME.to_pandas().to_numpy(),
    "pandas": FRAME.to_pandas(),
    "pandas row": FRAME.to_pandas().iloc[0],
    "arrow": pa.Table.from_pylist(ROWS),
    "chunked polars": pl.concat([FRAME] * 20, rechunk=False),
}


@pytest.mark.parametrize("container", TABLES)
def test_child_predicts_as_parent(estimator, container):
    intervals, _ = assert_same_outcome(lambda: estimator.predict_interval(TABLES[container]))
    assert intervals.shape[1] == 2


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"size": 1e6, "town": "z", "day": None, "duration": "9 days", "title": "gardn lift"},
        {"size": np.inf, "day": "2031/01/05", "duration": "900h 5m", "text": None},
        {"size": "unknown", "day": "soon", "weight": "3 lb"},
    ],
)
def test_child_reports_the_same_findings(estimator, change, strict):
    rows = [*ROWS[:30], ROWS[0] | change]
    result, messages = assert_same_outcome(lambda: estimator.predict(rows, strict=strict))
    assert "Column 'size'" in (result if strict else messages[-1])


def test_child_rejects_a_column_of_invalid_values(estimator):
    message, _ = assert_same_outcome(lambda: estimator.predict(ROWS[0] | {"size": "large"}))
    assert "held numbers at fit time" in message


def test_child_loads_a_model_with_time_zone_and_missing_value_codes(tmp_path):
    times = pd.date_range("2020-01-01", periods=200, freq="5h", tz="Asia/Tokyo")
    X = pd.DataFrame({"size": NUMBERS[:, 0], "time": times})
    model = fit_model(X, Y).model_
    encoder = model.schema.encoders["size"].replace_format(ParseFormat(na=("-999", "void")))
    replace(model, schema=model.schema.replace_encoders([encoder])).save(tmp_path / "model")
    X["size"] = [-999.0, "void", *X["size"][2:]]
    predictions, _ = assert_same_outcome(lambda: cookoff.load(tmp_path / "model").predict(X))
    assert predictions.shape == (200,)


def test_child_forecasts_series():
    rows = [
        {"store": "ab"[i % 2], "month": f"{2015 + i // 24}-{i // 2 % 12 + 1:02}"}
        for i in range(200)
    ]
    model = fit_model(rows, Y, time="month", series="store", horizon=2)
    future = [{"store": "a", "month": "2023-06"}] * 50
    assert assert_same_outcome(lambda: model.predict(future))[0].shape == (50,)


def test_child_explains_and_scores_several_targets():
    y = np.column_stack([Y, -Y])
    model = fit_model(ROWS, y)

    def compute_values():
        effects = model.explain(ROWS[:20])["size"].to_list()
        return np.array([*effects, model.score(ROWS, y), model.evaluate(ROWS, y)["y0"]["rows"]])

    assert assert_same_outcome(compute_values)[0].shape == (42,)


def test_child_fits_a_numeric_array():
    def fit_and_predict():
        return fit_model(NUMBERS, Y, groups=np.arange(200) // 4).predict(NUMBERS)

    assert assert_same_outcome(fit_and_predict)[0].shape == (200,)


UNSUPPORTED_CALLS = {
    "parser": lambda model: model.predict(ROWS[0] | {"weight": "(1,200.5)"}),
    "fit": lambda _: fit_model(ROWS, Y),
    "text target": lambda _: fit_model(NUMBERS, Y.astype(str)),
    "float groups": lambda _: fit_model(NUMBERS, Y, groups=np.arange(200.0) // 4),
    "refit": lambda model: cookoff.refit(model, ROWS, Y),
    "evaluate": lambda model: model.evaluate(ROWS, Y, by=Y),
    "importance": lambda model: model.importance(ROWS, Y),
    "report": lambda model: model.report(None, ROWS, Y),
    "read_table": lambda _: cookoff.read_table(__file__),
    "trees": lambda _: cookoff.BoostedTreesRegressor().fit(FRAME[["size"]], Y),
    "kernels": lambda _: cookoff.KernelSmoother().fit(FRAME[["size"]], Y),
    "search": lambda _: cookoff.ASHASearchCV(Ridge(), {"alpha": [1]}).fit(FRAME[["size"]], Y),
}


@pytest.mark.parametrize("name", UNSUPPORTED_CALLS)
def test_child_raises_instead_of_deadlocking(estimator, name):
    message, _ = run_in_child(lambda: UNSUPPORTED_CALLS[name](estimator))
    assert "RuntimeError" in message
    assert "'spawn'" in message


SCRIPT = """
import os, signal, sys
import polars as pl

def print_row_count_in_child():
    if os.fork() == 0:
        signal.alarm(120)
        import cookoff
        pl.thread_pool_size()  # The child may start the pool before cookoff does.
        try:
            print(len(cookoff.read_table(sys.argv[1])), flush=True)
        except RuntimeError:
            print("error", flush=True)
        os._exit(0)
    os.wait()

if sys.argv[2:]:
    import cookoff
    cookoff.load(sys.argv[2])
else:
    pl.LazyFrame({"a": [2, 1]}).sort("a").collect()
print_row_count_in_child()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")
@pytest.mark.parametrize(("parent_only_loads", "expected"), [(True, "200"), (False, "error")])
def test_detection_depends_on_the_parents_pool(estimator, tmp_path, parent_only_loads, expected):
    paths = [tmp_path / "rows.csv", tmp_path / "model"]
    FRAME.write_csv(paths[0])
    estimator.save(paths[1])
    command = [sys.executable, "-c", SCRIPT, *paths[: 1 + parent_only_loads]]
    assert subprocess.check_output(command, text=True).strip() == expected
