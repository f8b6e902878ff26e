"""Models and run directories of format version 3."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import cookoff
from cookoff.search.journal import read_journal

FIXTURES = Path(__file__).parent / "version-3"
SCRIPT = runpy.run_path(str(FIXTURES.with_name("make_version_3.py")), run_name="__fixtures__")
SHARED = SCRIPT["SHARED"]


def load_model(name):
    return cookoff.load(FIXTURES / "models" / f"{name}.cookoff")


@pytest.mark.parametrize("name", SCRIPT["MODELS"])
def test_model_predicts_as_before_also_after_saving(name, tmp_path):
    expected = json.loads((FIXTURES / "models" / "outputs.json").read_text())[name]
    load_model(name).save(tmp_path / "saved.cookoff")
    for model in (load_model(name), cookoff.load(tmp_path / "saved.cookoff")):
        for method, values in SCRIPT["compute_outputs"](name, model).items():
            np.testing.assert_allclose(values, expected[method], rtol=1e-4, err_msg=method)


def test_refit_asks_again_for_the_users_splitter():
    with pytest.raises(ValueError, match="cv="):
        cookoff.refit(load_model("forest"), *SHARED.make_houses())


def test_refit_uses_a_column_that_an_earlier_refit_left_out():
    model = load_model("refitted")
    assert "age" not in model.schema.used_columns
    assert "age" in cookoff.refit(model, *SHARED.make_houses()).schema.used_columns


def test_run_on_dependent_rows_resumes_with_its_results(tmp_path):
    path = shutil.copytree(FIXTURES / "runs" / "dependent", tmp_path / "run")
    records = read_journal(path / "journal.jsonl")[1]
    history = SHARED.fit_run("dependent", path).model_.history
    assert read_journal(path / "journal.jsonl")[1] == records
    assert {job["loss"] for job in history.jobs} == {record.loss for record in records}
    assert history.inferred_groups["count"] == 60
