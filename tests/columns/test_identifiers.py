import base64
import hashlib
import random
import uuid

import numpy as np
import pytest

from cookoff import AutoRegressor, load
from cookoff.columns.schema import Schema

WORDS = [
    "amber",
    "birch",
    "cedar",
    "delta",
    "ember",
    "fjord",
    "grove",
    "heath",
    "inlet",
    "juniper",
    "kelp",
    "larch",
    "moss",
]


def hash_index(i):
    return hashlib.sha256(str(i).encode()).digest()


def sample_words(i, count, vocabulary=WORDS):
    return random.Random(i).sample(vocabulary, count)


CODES = {
    "serial": lambda i: f"ORD-{i:06}",
    "serial with a year": lambda i: f"INV/{2020 + i // 100}/{i}",
    "serial after a word": lambda i: f"Order {i + 5000}",
    "serial in Chinese": lambda i: f"订单{i:05}",
    "uuid": lambda i: str(uuid.UUID(bytes=hash_index(i)[:16])),
    "hash": lambda i: hash_index(i).hex(),
    "short hash": lambda i: hash_index(i).hex()[:7],
    "random key": lambda i: base64.urlsafe_b64encode(hash_index(i)).decode()[:11],
    "file": lambda i: f"photos/IMG_{i:04}.jpg",
    "numbered page": lambda i: f"https://example.com/item/{i}",
    "telephone": lambda i: f"({200 + hash_index(i)[0]}) {300 + hash_index(i)[1]}-{1000 + 17 * i}",
    "address": lambda i: ".".join(map(str, hash_index(i)[:4])),
}
TEXTS = {
    "Chinese": lambda i: "".join(
        sample_words(i, 4, ["山", "河", "花园", "地铁", "朝南", "学校", "安静", "新房", "电梯"])
    ),
    "tags": lambda i: "|".join(sample_words(i, 4)),
    "numbered tags": lambda i: "|".join(sample_words(i, 3, [f"t{k}" for k in range(30)])),
    "numbered words": lambda i: " ".join(sample_words(i, 8, [f"w{k}" for k in range(900)])),
    "one-word names": lambda i: "".join(sample_words(i, 3)).title(),
    "titles": lambda i: " ".join(sample_words(i, 3)).title(),
    "pages": lambda i: f"https://example.com/{'-'.join(sample_words(i, 3))}",
}


def infer_kind(cell, name="column"):
    rows = [{name: cell(i), "x": i % 7} for i in range(300)]
    return Schema.infer(rows).kinds[name]


@pytest.mark.parametrize("name", CODES)
def test_codes_are_identifiers(name):
    assert infer_kind(CODES[name]) == "identifier"


@pytest.mark.parametrize("name", TEXTS)
def test_words_are_text(name):
    assert infer_kind(TEXTS[name]) == "text"


def test_the_column_name_decides_whether_single_words_are_identifiers():
    assert infer_kind(TEXTS["one-word names"], "booking_id") == "identifier"


def test_codes_that_repeat_are_a_category():
    assert infer_kind(lambda i: f"SKU-{i % 100:04}") == "category"


@pytest.mark.parametrize(
    "cell", ["Ticket #{i}: {words}", "https://example.com/2024/{words}-{i}", "2024/{i}\n{words} 7"]
)
def test_a_serial_number_among_words_changes_no_feature(cell, tmp_path):
    def make_rows(first):
        return [
            {"c": cell.format(i=first + i, words="-".join(sample_words(i, 3)))} for i in range(300)
        ]

    model = AutoRegressor(max_trials=1, families=["linear"], n_jobs=1).fit(
        make_rows(0), np.arange(300)
    )
    model.save(tmp_path / "model")
    schema, loaded = model.model_.schema, load(tmp_path / "model").schema
    assert schema.kinds == {"c": "text"}
    np.testing.assert_array_equal(schema.encode(make_rows(0)), loaded.encode(make_rows(70_000)))
    np.testing.assert_array_equal(
        schema.encode(make_rows(0))[:3], loaded.encode(make_rows(70_000)[:3])
    )
