import os
import subprocess
import sys
import threading
from datetime import date
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse, stats
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import cookoff.search.processes  # noqa: F401 (it changes how a lazy import is pickled)
from cookoff.search.fingerprint import compute_fingerprint

COLUMNS = {"size": [1.5, None, 3.0], "town": ["a", None, "c"], "rooms": [1, 2, 3]}


def define_function(source, **variables):
    variables["__name__"] = "notebook"
    exec(source, variables)
    return variables["f"]


def make_closure(factor):
    return lambda y: y * factor


def make_frozen_estimator(slope):
    return FrozenEstimator(Ridge().fit([[0], [1]], [0, slope]))


@given(arrays(np.float32, (4, 3)), st.integers(0, 11))
def test_array_is_hashed_by_every_value_and_not_by_its_layout(array, index):
    wide = np.repeat(array.astype(">f8"), 2, axis=1)
    assert (
        compute_fingerprint(array)
        == compute_fingerprint(np.asfortranarray(array))
        == compute_fingerprint(wide[:, ::2])
    )
    changed = array.copy()
    changed.flat[index] = 7 if array.flat[index] != 7 else 8
    assert (
        compute_fingerprint(changed)
        != compute_fingerprint(array)
        != compute_fingerprint(array.reshape(3, 4))
    )


def test_frame_is_hashed_by_its_values_in_any_library():
    frame = pd.DataFrame(COLUMNS)
    chunked = pl.concat([pl.DataFrame(COLUMNS)[:1], pl.DataFrame(COLUMNS)[1:]], rechunk=False)
    equal = [frame.set_axis([7, 8, 9]), frame.convert_dtypes(), frame.astype({"town": object})]
    assert {compute_fingerprint(other) for other in [*equal, chunked]} == {
        compute_fingerprint(frame)
    }


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [1, 1.0][n],
        lambda n: [([1], [2, 3]), ([1, 2], [3])][n],
        lambda n: {"a": {n, "b"}},
        lambda n: np.arange(5000) == 2500 + n,
        lambda n: np.array([2**60 + n]),
        lambda n: np.array([["ab", "c"], ["a", "bc"]][n]),
        lambda n: np.array([["a\0b", "c"], ["a", "b\0c"]][n], object),
        lambda n: sparse.eye_array(3, k=n),
        lambda n: pd.DataFrame([[1, n]], columns=["a", "a"]),
        lambda n: pd.DataFrame({"ab"[n]: [1]}),
        lambda n: pd.Series(["a", "bc"[n], None], dtype="category"),
        lambda n: pd.Series(pd.date_range("2020", periods=2, tz=["UTC", "Asia/Tokyo"][n])),
        lambda n: pl.DataFrame({"day": [date(2020, 1, 1 + n), None], "list": [[1], [2, 3]]}),
        lambda n: [np.sin, np.cos][n],
        make_closure,
        lambda n: lambda y, factor=n: y * factor,
        lambda n: define_function(f"f = lambda y: y {'+-'[n]} 1"),
        lambda n: define_function("def f(y): return [f(v) * FACTOR for v in y]", FACTOR=n),
        lambda n: define_function(f"class f:\n def __call__(self): return {n}")(),
        lambda n: define_function(
            f"lazy from math import {['sin', 'cos'][n]} as g\nf = lambda y: g(y)"
        ),
        lambda n: define_function(f"lazy import absent_{n} as g\nf = lambda y: g(y)"),
        lambda n: partial(mean_pinball_loss, alpha=n),
        lambda n: make_scorer(mean_pinball_loss, alpha=n),
        lambda n: make_pipeline(FunctionTransformer(make_closure(n)), Ridge()),
        lambda n: (threading.Lock(), np.random.RandomState(n)),
        lambda n: np.ma.array([1, 2], mask=[0, n]),
        lambda n: stats.uniform(0, 1 + n),
        make_frozen_estimator,
    ],
)
def test_equal_values_have_equal_fingerprints_and_others_differ(make):
    assert (
        compute_fingerprint(make(0)) == compute_fingerprint(make(0)) != compute_fingerprint(make(1))
    )


def test_distribution_is_independent_of_the_global_random_state():
    before = compute_fingerprint(distribution := stats.loguniform(1, 9))
    distribution.rvs()
    assert compute_fingerprint(distribution) == before


def test_lazy_import_has_the_same_fingerprint_before_and_after_its_first_use():
    f = define_function("lazy import math, absent\nf = lambda y: math.sin(y) if y else absent")
    before = compute_fingerprint(f)
    f(1)
    assert compute_fingerprint(f) == before


def test_fingerprint_is_independent_of_the_process():
    program = (
        "from cookoff.search.fingerprint import compute_fingerprint\n"
        "print(compute_fingerprint({'a', 'b', 'c'}, lambda x: x in {'d', 'e', 'f'}, object()))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1
