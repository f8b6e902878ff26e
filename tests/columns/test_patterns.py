import math
import random
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cookoff.columns.drift import DriftScreen
from cookoff.columns.kinds.pattern import PatternEncoder, Slot
from cookoff.columns.parsing.formats import ParseFormat
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table
from cookoff.serialization.component import (
    deserialize_component,
    restore_component,
    serialize_component,
)

NAN = math.nan
WORDS = "amber birch cedar delta ember fjord grove heath inlet juniper kelp larch moss"
# Each takes `n`, which draws a whole number between two bounds.
COLUMNS = {
    "area": lambda n: f"{n(300, 1500) / 10}平米",
    "reviews": lambda n: f"{(k := n(1, 40))} customer review{'s' * (k > 1)}",
    "days": lambda n: f"{(k := n(1, 40))} day{'s' * (k > 1)}",
    "duration": lambda n: f"{n(1, 9)}h {n(1, 59):02}m",
    "stars": lambda n: f"{n(10, 50) / 10} out of 5 stars",
    "rooms": lambda n: f"{n(1, 4)}室{n(0, 2)}厅",
    "installs": lambda n: f"{n(1, 90) * 1000:,}+",
    "money": lambda n: f"€{n(10, 99) / 10}M" if n(0, 1) else f"€{n(100, 999)}K",
    "likes": lambda n: str(n(1, 999)) if n(0, 19) else f"{n(10, 99) / 10}k",
    "distance": lambda n: f"{n(1, 40)} km" if n(0, 1) else f"{n(100, 900)} m",
    "comma": lambda n: f"ca. {n(20, 200)},{n(0, 9)} m²",
    "mileage": lambda n: f"{n(1, 250)}.{n(0, 9)}00km" if n(0, 3) else f"{n(300, 999)}km",
    "spaced": lambda n: f"{n(1, 250)} {n(0, 9)}00 km/an, {n(1, 9)} places",
    "range": lambda n: f"{n(5, 20)}k-{n(21, 50)}k",
    "point": lambda n: f"POINT ({n(-9000, 9000) / 100} {n(-9000, 9000) / 100})",
    "edition": lambda n: f"{['Paperback', 'Hardcover'][n(0, 1)]},– {n(1, 28)} Mar {n(1990, 2020)}",
    "sold": lambda n: f"Sold {n(1, 28)}/{n(1, 12)}/{n(2000, 2020)} for ${n(1, 900)}k",
    "title": lambda n: f"{' '.join(WORDS.split()[n(0, 12)] for _ in 'abcd')} ({n(1950, 2020)})",
    "shop": lambda n: f"Shop {n(1, 60)}",
    "model": lambda n: f"X{n(100, 999)} {2 ** n(2, 9)}GB",
}


def infer_schema(name):
    draw = random.Random(0).randint
    return Schema.infer(pl.DataFrame({"c": [COLUMNS[name](draw) for _ in range(400)]}))


def to_timestamp(*day):
    return datetime(*day, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        ("area", "89.5平米", [89.5]),
        ("area", " ８９．５平米", [89.5]),
        ("area", "约90平方米", [90]),
        ("area", 89.5, [89.5]),
        ("area", "暂无", [NAN]),
        ("area", None, [NAN]),
        ("reviews", "1 customer review", [1]),
        ("reviews", "1,234 customer reviews", [1234]),
        ("days", "1 day", [1]),
        ("duration", "2h 50m", [2, 50]),
        ("duration", "50m", [0, 50]),
        ("duration", "2h", [2, 0]),
        ("duration", "1d 2h 3m", [2, 3]),
        ("duration", "2 hours 5 minutes", [2, 5]),
        ("stars", "4.0 out of 5 stars", [4]),
        ("rooms", "6室3厅", [6, 3]),
        ("installs", "10,000,000+", [1e7]),
        ("installs", "1.5万+", [15_000]),
        ("installs", "2亿次", [2e8]),
        ("money", "€1.2M", [1.2e6]),
        ("money", "-€.5M", [-5e5]),
        ("money", "€2bn", [2e9]),
        ("likes", "1.2k", [1200]),
        ("distance", "5 km", [5]),
        ("distance", "50m", [50]),
        ("comma", "ca. 1.089,5 m²", [1089.5]),
        ("comma", 12.345, [12.345]),
        ("mileage", "12.500km", [12_500]),
        ("spaced", "12 500 km/an, 4 places", [12_500, 4]),
        ("range", "900-12k", [900, 12_000]),
        ("point", "POINT (-1.5 -2.5)", [-1.5, -2.5]),
        ("edition", "Paperback,– 10 Mar 2016", [to_timestamp(2016, 3, 10), 3]),
        ("edition", "Cards, September 2nd, 2001", [to_timestamp(2001, 9, 2), 9]),
        ("edition", "2016年3月第1版", [to_timestamp(2016, 3, 1), 3]),
        ("edition", "Paperback,– 2016", [to_timestamp(2016, 1, 1), 1]),
        ("edition", "Paperback,– 31 Feb 2016", [NAN, NAN]),
        ("sold", "Sold 03/04/2019 for $5k", [5000, to_timestamp(2019, 4, 3), 4]),
        ("title", "Apollo 13 (1995)", [1995]),
    ],
)
def test_numbers_and_dates_are_extracted(name, cell, expected):
    schema = infer_schema(name)
    features = schema.all_encoders[-1].features
    pattern_features = slice(-len(features), -1 if features[-1].n_categories else None)
    for n_rows in (1, 40):
        assert_allclose(schema.encode([{"c": cell}] * n_rows)[0, pattern_features], expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    {
        "area": "pattern",
        "edition": "pattern",
        "title": "text",
        "model": "text",
        "shop": "category",
        "rooms": "category",
    }.items(),
)
def test_the_whole_cell_is_encoded_where_it_adds_information(name, kind):
    schema = infer_schema(name)
    assert schema.kinds == {"c": kind}
    assert ("c" in schema.embedded) == (kind != "pattern")


def test_the_pattern_is_a_category():
    cells = ["5 km", "7  km", "300 m", "2 miles"]
    codes = infer_schema("distance").encode(pl.DataFrame({"c": cells}))[:, -1]
    assert codes[0] == codes[1] != codes[2]
    assert np.isnan(codes).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "cell", ["RED-{:05}", "{}A", "2021-{}", "Order {} shipped", "#{}", "{} RED"]
)
def test_no_feature_follows_a_serial_number(cell):
    cells = [cell.format(1000 + i).replace("RED", "BLUE", i % 2) for i in range(300)]
    table = pl.DataFrame({"c": cells, "x": np.arange(300) % 7})
    features = Schema.infer(table).encode(table)
    assert max(len(np.unique(feature)) for feature in features.T) == 7


@pytest.mark.parametrize("seed", range(5))
def test_long_amounts_differ_from_long_codes_by_their_distribution(seed):
    random = np.random.default_rng(seed)
    amounts, codes = random.normal(55_000, 9000, 400), random.uniform(20_000, 90_000, 400)
    rows = [
        {"a": f"Salary {a:.0f}", "b": f"Claim {b:.0f}"} for a, b in zip(amounts, codes, strict=True)
    ]
    assert Schema.infer(rows).kinds == {"a": "pattern", "b": "identifier"}


def test_order_numbers_that_repeat_are_only_a_category():
    schema = Schema.infer(pl.DataFrame({"c": [f"Order {i // 3}" for i in range(900)]}))
    assert (schema.kinds, schema.embedded) == ({"c": "category"}, {})


def test_a_requested_kind_gets_no_pattern():
    table = pl.DataFrame({"c": [f"{i}.5kg" for i in range(50)]})
    assert len(Schema.infer(table, {"c": "category"}).features) == 1


FRAGMENTS = [
    *"0123456789.,-/ '()#$€kMmh万年月日５－\n\xa0é",
    "Mar",
    "sept",
    "2016",
    "000",
    "NA",
    "1st",
    "e\u0301",
]
CELLS = st.none() | st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
DATED = st.tuples(
    CELLS.filter(bool),
    st.sampled_from(["3 Mar 2016", "1.2.2003", "2003-13-1", "1999"]),
    CELLS.filter(bool),
).map("".join)


@settings(max_examples=150)
@given(
    st.lists(CELLS | DATED, min_size=1, max_size=12),
    st.sampled_from(".,"),
    st.sampled_from([None, "dmy", "mdy"]),
    st.booleans(),
)
def test_transform_equals_transform_cell(cells, decimal, date_order, spaced):
    slots = Slot("h", 0.0, 9.0), Slot("m", 5.0, 5.0), Slot("", 3.0, 9.0)
    parse_format = ParseFormat(decimal, date_order, na=("-9",))
    encoder = PatternEncoder("c", slots, ("#h", "#-#", "<date>", ""), parse_format, spaced)
    whole = np.column_stack(encoder.transform(pl.Series(cells, dtype=pl.String)))
    assert_array_equal(whole, [encoder.transform_cell(cell) for cell in cells])


@pytest.mark.parametrize("name", ["duration", "sold", "title", "rooms"])
def test_a_schema_survives_serialization(name):
    schema = infer_schema(name)
    loaded = restore_component(Schema, schema.get_state())
    assert loaded.all_encoders[-1] == schema.all_encoders[-1]
    assert loaded == schema
    assert [each.name for each in loaded.features] == [each.name for each in schema.features]


@pytest.mark.parametrize(
    "damage",
    [
        {"slots": [{"unit": "h", "low": 2.0, "high": 1.0}]},
        {"slots": [{"unit": 1, "low": 1.0, "high": 2.0}]},
        {"slots": [{"unit": "h", "low": "1", "high": "2"}]},
        {"slots": {}},
        {"slots": [], "patterns": []},
        {"patterns": ["#h", "#h"]},
        {"patterns": [1]},
        {"patterns": "#h"},
        {"spaced": "]"},
        {"spelling": None},
        {"spelling": {"decimal": "]", "na": []}},
    ],
)
@pytest.mark.parametrize("name", ["area", "rooms"])
def test_a_damaged_pattern_is_rejected(name, damage):
    document = serialize_component(infer_schema(name))[0]
    (document["embedded"] or document["encoders"])[0]["fields"].update(damage)
    with pytest.raises(ValueError, match="pattern component is damaged"):
        deserialize_component(document, {}, Schema)


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        ("area", "91.23平米", ""),
        ("area", 91, ""),
        ("rooms", "5室2厅", ""),
        ("title", "No Year", ""),
        ("area", "950 sqft", "patterns not seen"),
        ("area", "9000平米", "far outside"),
        ("area", None, "new missing values"),
        ("rooms", None, "new missing values"),
    ],
)
def test_a_new_pattern_is_drift_and_a_new_number_is_not(name, cell, expected):
    schema, table = infer_schema(name), Table.wrap([{"c": cell}])
    findings = DriftScreen(schema).describe_drift(table, schema.encode(table))
    assert expected in findings
    assert bool(findings) == bool(expected)
