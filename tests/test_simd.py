import os
import pickle
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff import simd
from cookoff.network.embedding import locate_training_rows
from cookoff.network.run import NetworkSettings
from cookoff.network.training import train_network
from cookoff.trees.binning import bin_table
from cookoff.trees.boosting import Booster
from cookoff.trees.primitives import LANES, append, get_pointer, load
from cookoff.trees.settings import BoostingSettings

ON_ANOTHER_TARGET = """
import pickle, sys
from cookoff.simd import REGISTERS

X, network, booster = pickle.load(sys.stdin.buffer)
stored = booster.ensemble().predict(X)
booster.grow(10)
results = REGISTERS, network.predict(X), stored, booster.ensemble().predict(X)
pickle.dump(results, sys.stdout.buffer)
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs LLVM's x86 target")
@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc"])
@pytest.mark.parametrize(
    ("cpu_name", "features", "expected"),
    [
        ("generic", "+avx2,+avx512dq,+avx512f", simd.AVX_512),
        ("generic", "+avx2,-avx512dq,-avx512f", simd.AVX2),
        ("generic", "+avx,-avx2", simd.SSE2),
        ("x86-64-v2", "", simd.SSE2),
        ("x86-64-v3", "", simd.AVX2),
        ("x86-64-v4", "", simd.AVX_512),
        ("znver3", "", simd.AVX2),
        ("skylake-avx512", "", simd.AVX_512),
        ("skylake-avx512", "-avx512f", simd.AVX2),
        ("haswell", "-avx", simd.SSE2),
        ("bdver2", "", simd.SSE2),
    ],
)
def test_x86_registers_follow_cpu_name_and_features(triple, cpu_name, features, expected):
    assert simd.detect_registers(triple, cpu_name, features) == expected


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("arm64-apple-darwin", "", simd.NEON),
        ("aarch64-unknown-linux-gnu", "+neon", simd.NEON),
        ("powerpc64le-unknown-linux-gnu", "", simd.SSE2),
    ],
)
def test_other_registers_follow_the_triple(triple, features, expected):
    assert simd.detect_registers(triple, "generic", features) == expected


@numba.njit
def append_positive(values, out):
    vector = load(get_pointer(values), 0)
    return append(get_pointer(out), 1, vector, vector > 0)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=LANES, max_size=LANES))
def test_append_stores_the_selected_lanes_in_order(values):
    out = np.full(LANES + 1, 7)
    stop = append_positive(np.array(values), out)
    selected = [value for value in values if value > 0 or not simd.REGISTERS.can_permute]
    assert out[:stop].tolist() == [7, *selected]


@pytest.mark.skipif(not simd.REGISTERS.can_permute, reason="needs a processor with AVX2")
@pytest.mark.parametrize(
    ("name", "features", "expected", "tolerance"),
    [("x86-64-v3", "", simd.AVX2, 0), ("generic", "", simd.SSE2, 1e-5)],
)
def test_models_predict_and_grow_identically_on_narrower_registers(
    name, features, expected, tolerance
):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1003, 4))
    y = X[:, 0] * X[:, 1] + rng.normal(size=len(X))
    X[::7, 1] = np.nan
    settings = NetworkSettings(steps=30, loss="histogram")
    network = train_network(locate_training_rows(X), y, settings).network
    booster = Booster(bin_table(X), y, None, BoostingSettings(min_samples_leaf=3), 0)
    booster.grow(5)

    child = subprocess.run(
        [sys.executable, "-c", ON_ANOTHER_TARGET],
        input=pickle.dumps((X, network, booster)),
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        stdout=subprocess.PIPE,
        check=True,
    )
    child_registers, network_output, stored_output, grown_output = pickle.loads(child.stdout)
    assert child_registers == expected
    np.testing.assert_allclose(network_output, network.predict(X), rtol=0, atol=tolerance)
    np.testing.assert_array_equal(stored_output, booster.ensemble().predict(X))
    booster.grow(10)
    np.testing.assert_allclose(grown_output, booster.ensemble().predict(X), atol=1e-8)
