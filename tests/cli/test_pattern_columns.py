from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import cookoff
from cookoff.columns.schema import Schema

MODEL = Path("houses-cookoff/model.cookoff")


@pytest.fixture
def flats():
    random = np.random.default_rng(0)
    area, rooms = random.integers(300, 1500, 300) / 10, random.integers([1, 0], [5, 3], (300, 2))
    return pl.DataFrame(
        {
            "area": [f"{size}平米" for size in area],
            "rooms": [f"{beds}室{halls}厅" for beds, halls in rooms],
            "price": 3 * area + 20 * rooms[:, 0] + random.normal(size=300),
        }
    )


def test_a_file_is_read_as_a_frame_is_and_the_summary_says_how(fit, cli, flats):
    summary = fit("--json", table=flats).json
    assert summary["columns"] == Schema.infer(flats.drop("price")).kinds
    assert summary["reading"][-2:] == [
        "Read 'area' as a number, as in '#平米'.",
        "Read 'rooms' also as 2 numbers, as in '#室#厅'.",
    ]
    new = pl.DataFrame({"area": ["100.25平米", "50平米"], "rooms": ["5室1厅", "1室0厅"]})
    new.write_csv("new.csv")
    printed = pl.read_csv(cli("predict", MODEL, "new.csv").out.encode())["prediction"]
    assert_allclose(printed, cookoff.load(MODEL).predict(new, strict=True), rtol=1e-5)
    assert_allclose(printed, [400, 170], rtol=0.05)


def test_a_refit_keeps_the_numbers_inside_a_category(fit, cli, flats):
    fit(table=flats)
    features = cookoff.load(MODEL).schema.features
    assert cli("refit", MODEL.parent, "houses.csv").code == 0
    assert cookoff.load(MODEL).schema.features == features
