"""Which unseen categories and patterns are normal, and so pass `strict=True`."""

import copy

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import cookoff
from cookoff.cli.app import run
from cookoff.columns.drift import DriftMonitor, is_count_normal
from cookoff.columns.schema import Schema
from cookoff.serialization.component import restore_component

pytestmark = pytest.mark.filterwarnings("error::cookoff.DataWarning")

RANDOM = np.random.default_rng(0)
LETTERS = str.maketrans("0123456789", "bcdfghjklm")
NAMES = [f"model {rank}".translate(LETTERS) for rank in RANDOM.zipf(1.4, 1000)]
CARS = pl.DataFrame(
    {
        "name": NAMES,
        "fuel": ["electric", *RANDOM.choice(["petrol", "diesel"], 999)],
        "age": RANDOM.uniform(0, 10, 1000),
    }
)
TRAIN, TEST = CARS[:800], CARS[800:]
NEW_NAME = TEST.row(0, named=True) | {"name": "prototype"}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("cars") / "model.cookoff"
    y = TRAIN["age"] + np.random.default_rng(1).normal(size=800)
    cookoff.AutoRegressor(max_trials=1, families="linear", random_state=0).fit(TRAIN, y).save(path)
    return path


def get_findings(schema, *batches):
    drift = DriftMonitor(schema)
    for batch in batches:
        drift.add(batch)
    return drift.findings


def test_held_out_rows_pass_alone_and_as_a_batch(model_path):
    model = cookoff.load(model_path)
    unseen_rate = 1 - TEST["name"].is_in(TRAIN["name"].implode()).mean()
    assert unseen_rate > 0.05
    assert model.schema.encoders["name"].unseen_rate == pytest.approx(unseen_rate, abs=0.04)
    alone = [model.predict(row, strict=True)[0] for row in TEST.to_dicts()]
    np.testing.assert_allclose(alone, model.predict(TEST, strict=True), atol=1e-5)
    model.predict(TEST)  # A warning would be an error.


@pytest.mark.parametrize("normal_row_count", [0, 200])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fuel": "hydrogen"}, "'fuel' has categories not seen"),
        ({"name": None}, "'name' has new missing values"),
        ({"age": 40.0}, "'age' has values far outside"),
    ],
)
def test_abnormal_values_are_rejected(model_path, change, message, normal_row_count):
    rows = [*TEST[:normal_row_count].to_dicts(), NEW_NAME | change]
    with pytest.raises(ValueError, match=message):
        cookoff.load(model_path).predict(rows, strict=True)


def test_batch_with_too_many_unseen_values_is_rejected(model_path):
    with pytest.raises(ValueError, match=r"'name' .* in 20 rows of 20 \(about \d+\.\d% is normal"):
        cookoff.load(model_path).predict([NEW_NAME] * 20, strict=True)


@pytest.mark.parametrize(("rows", "is_accepted"), [(TEST, True), ([NEW_NAME] * 20, False)])
def test_command_line_applies_the_same_rule(model_path, tmp_path, rows, is_accepted):
    input_path, output_path = tmp_path / "new.csv", tmp_path / "out.csv"
    pl.DataFrame(rows).write_csv(input_path)
    status = run(
        ["predict", str(model_path), str(input_path), "--strict", "--out", str(output_path)]
    )
    assert (status == 0) == output_path.exists() == is_accepted


def test_later_batches_do_not_withdraw_a_finding():
    """The command line skips a rejected batch, so it must still fail after the last one."""
    schema = Schema.infer(TRAIN)
    assert get_findings(schema, [NEW_NAME] * 20, TRAIN)
    assert not get_findings(schema, TRAIN, [NEW_NAME] * 20)


def test_one_rare_value_does_not_open_a_category():
    schema = Schema.infer({"fuel": ["electric"] + ["petrol", "diesel"] * 15})
    assert get_findings(schema, {"fuel": "hydrogen"})


def test_schema_without_rates_reports_every_unseen_value():
    schema = Schema.infer(TRAIN)
    encoder = copy.replace(schema.encoders["name"], unseen_rate=0.0)
    assert get_findings(schema.replace_encoders([encoder]), NEW_NAME)


@pytest.mark.parametrize("rare_pattern_count", [0, 10])
def test_unseen_pattern_is_normal_only_among_rare_patterns(rare_pattern_count):
    cells = [f"{100 + index}.5Nm@ {1000 + 7 * index}rpm" for index in range(300)]
    cells += [f"150.5Nm@ 2000rpm ({letter})" for letter in "abcdefghij"[:rare_pattern_count]]
    schema = restore_component(Schema, Schema.infer({"torque": cells}).get_state())
    findings = get_findings(schema, {"torque": "150.5Nm at 2000rpm"})
    assert ("patterns not seen" in "".join(findings)) == (rare_pattern_count == 0)


@given(st.floats(0.005, 0.99), st.integers(1, 100_000))
def test_normal_batches_pass(rate, row_count):
    high_count = int(binom.ppf(0.999, row_count, rate))
    assert is_count_normal(high_count, row_count, rate)
    assert is_count_normal(1, row_count, rate)
