import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cookoff
from cookoff.families.registry import FAMILIES
from cookoff.model.ensemble import Ensemble, FoldModel
from cookoff.model.linear import LinearPredictor
from cookoff.serialization.archive import ModelFileError, read_model_file, write_model_file
from cookoff.serialization.component import restore_component

FIXTURES = Path(__file__).parent / "fixtures"


def make_table():
    random = np.random.default_rng(0)
    size, shop = random.lognormal(size=160), random.integers(0, 12, 160)
    table = pl.DataFrame({"size": size, "shop": [f"s{s}" for s in shop], "x": random.random(160)})
    rows = np.r_[:160, :20]
    return table[rows], (size * (1 + shop % 3) + random.normal(0, 0.1, 160))[rows]


def fit_model_of_every_family():
    models = [
        cookoff.AutoRegressor(max_trials=1, families=name, cv=2, random_state=0)
        .fit(*make_table())
        .model_
        for name in FAMILIES
    ]
    members = [model.ensemble.members[0] for model in models]
    assert models[0].known_groups.lookup is not None
    return replace(models[0], ensemble=Ensemble(members, [1 / len(members)] * len(members)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("saved") / "model.cookoff", fit_model_of_every_family()
    model.save(path)
    return path, model


def load_and_use(path):
    model, X = cookoff.load(path), make_table()[0]
    with suppress(ValueError), np.errstate(all="ignore"):  # the table may no longer suit it
        encoded = model.schema.encode(X)
        assert model.predict_with_interval_encoded(encoded, 0.9)[1].shape == (len(X), 2)


def test_a_loaded_model_is_identical(saved):
    (path, model), X = saved, make_table()[0]
    loaded = cookoff.load(path)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))
    assert loaded.leaderboard_.equals(model.leaderboard_)
    assert loaded.bounds == model.bounds
    new = model.schema.encode({"size": [500.0, None], "shop": ["s1", "new"], "x": [0.5, 0.5]})
    assert model.intervals.novelty.compute_extra_std(new).all()
    np.testing.assert_array_equal(
        *(m.predict_with_interval_encoded(new, 0.9)[1] for m in (loaded, model))
    )


def test_predicting_imports_neither_the_search_nor_scikit_learn(saved):
    script = (
        "import sys, cookoff\n"
        "cookoff.load(sys.argv[1]).predict([{'size': 1, 'shop': 's1', 'x': 0.5}])\n"
        "print([m for m in ('sklearn', 'cookoff.search', 'matplotlib') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, saved[0]]).strip() == b"[]"


def test_the_version_1_file_still_loads():
    expected = json.loads((FIXTURES / "version-1.json").read_text())
    model = cookoff.load(FIXTURES / "version-1.cookoff")
    assert model.bounds == (None, None)
    with pytest.warns(cookoff.DataWarning):
        predictions, bounds = model.predict_with_interval(expected["rows"])
    np.testing.assert_allclose(predictions, expected["predictions"], rtol=1e-4)
    np.testing.assert_allclose(bounds, expected["bounds"], rtol=1e-4, atol=1e-4)
    assert len(model.leaderboard_) == 1


@given(st.floats(0, 0.9999))
def test_a_truncated_file_is_rejected(saved, fraction):
    content, path = saved[0].read_bytes(), saved[0].with_name("cut.cookoff")
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ModelFileError):
        cookoff.load(path)


@given(st.floats(0, 0.9999), st.integers(1, 255))
def test_a_changed_byte_is_rejected_or_harmless(saved, fraction, change):
    content, path = bytearray(saved[0].read_bytes()), saved[0].with_name("changed.cookoff")
    content[int(fraction * len(content))] ^= change
    path.write_bytes(content)
    with suppress(ModelFileError):
        X = make_table()[0]
        np.testing.assert_array_equal(cookoff.load(path).predict(X), saved[1].predict(X))


@settings(max_examples=250)
@given(st.integers(0, 10**6), st.sampled_from(["value", "cut", "type", "shape", "drop"]))
def test_an_altered_array_is_rejected_or_safe_to_use(saved, seed, change):
    (document, arrays), random = read_model_file(saved[0]), np.random.default_rng(seed)
    name = random.choice([name for name in arrays if arrays[name].size])
    array = arrays[name]
    if change == "value":
        value = np.array(random.choice([-1, 0, 7, 2**31 - 1, -(2**40), 2**62])).astype(array.dtype)
        array.flat[random.integers(array.size)] = value
    elif change == "drop":
        del arrays[name]
    else:
        flat = np.atleast_1d(array)
        arrays[name] = {"cut": flat[..., 1:], "type": flat.astype("i2"), "shape": flat[None]}[
            change
        ]
    write_model_file(path := saved[0].with_name("altered.cookoff"), document, arrays)
    with suppress(ModelFileError):
        load_and_use(path)


@pytest.mark.parametrize("part", ["schema", "target", "blend", "intervals", "history"])
@pytest.mark.parametrize("value", [None, {}, [1], "text"])
def test_an_altered_document_is_rejected(saved, part, value):
    document, arrays = read_model_file(saved[0])
    write_model_file(path := saved[0].with_name("json.cookoff"), document | {part: value}, arrays)
    with pytest.raises(ModelFileError, match="not a valid cookoff model"):
        cookoff.load(path)


@pytest.mark.parametrize("bounds", [None, [1], [2, 1], ["0", None], [float("nan"), None]])
def test_altered_bounds_are_rejected(saved, bounds):
    document, arrays = read_model_file(saved[0])
    path = saved[0].with_name("bounds.cookoff")
    write_model_file(path, document | {"bounds": bounds}, arrays)
    with pytest.raises(ModelFileError, match="bounds must be"):
        cookoff.load(path)


def test_an_oversized_file_is_rejected(saved, monkeypatch):
    monkeypatch.setattr("cookoff.serialization.archive.MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(ModelFileError, match="limit"):
        cookoff.load(saved[0])


def test_nbytes_is_the_size_of_the_stored_arrays(saved):
    arrays = read_model_file(saved[0])[1]
    assert saved[1].nbytes == sum(array.nbytes for array in arrays.values())


def test_linear_predictor_without_limits_is_saved_and_extrapolates():
    state = LinearPredictor(np.array([2.0, 1.0])).get_state()
    predictor = restore_component(LinearPredictor, state, feature_count=1)
    assert predictor.predict(np.array([[1e9]])) == 2e9 + 1


def test_ensemble_keeps_every_output_of_its_predictors(saved):
    model = saved[1]
    member, X = model.linear_baseline.members[0], model.schema.encode(make_table()[0])
    preprocessor, linear = member.models[0]
    two_outputs = SimpleNamespace(predict=lambda X: linear.predict(X)[:, None] * [1, -1])
    member = replace(member, models=(FoldModel(preprocessor, two_outputs),))
    expected = model.linear_baseline.predict_raw(X)
    assert expected.shape == (len(X), 1)
    np.testing.assert_allclose(Ensemble([member], [1.0]).predict_raw(X), expected * [1, -1])
