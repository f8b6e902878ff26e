"""A damaged file of an earlier format version raises ModelFileError, and nothing else."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import cookoff
from cookoff.serialization import archive

TESTS = Path(__file__).parents[1]
PATHS = [
    "model/fixtures/version-1.cookoff",
    "compatibility/version-2/models/monotone.cookoff",
    "compatibility/version-3/models/dependent.cookoff",
    "compatibility/version-3/models/series.cookoff",
]
INVALID_VALUES = [None, {}, [], [[]], "text", -1, 1, 10**30, 10**400, float("nan"), True]


def alter_random_value(document, random):
    """Return a copy of `document` in which one value, at any depth, is invalid or absent."""
    if not isinstance(document, dict | list) or not document:
        return INVALID_VALUES[random.integers(len(INVALID_VALUES))]
    altered, keys = document.copy(), list(document) if isinstance(document, dict) else None
    index = int(random.integers(len(document)))
    key, draw = keys[index] if keys else index, random.random()
    if draw < 0.1:
        del altered[key]
    else:
        altered[key] = alter_random_value(None if draw < 0.25 else document[key], random)
    return altered


@pytest.mark.parametrize("name", PATHS)
def test_altered_document_is_rejected_or_loads(name, tmp_path, monkeypatch):
    document, arrays, version = archive.read_archive(TESTS / name)
    random, loaded_count = np.random.default_rng(0), 0
    for _ in range(20):
        altered = alter_random_value(document, random)
        with monkeypatch.context() as patch:
            patch.setattr(archive, "FORMAT_VERSION", version)
            archive.write_model_file(tmp_path / "model", altered, arrays)
        with suppress(cookoff.ModelFileError):
            cookoff.load(tmp_path / "model")
            loaded_count += 1
    assert 0 < loaded_count < 15
