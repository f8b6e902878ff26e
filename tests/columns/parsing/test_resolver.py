import polars as pl
import pytest

from cookoff.columns.parsing.formats import ParseFormat, ParseOptions
from cookoff.columns.parsing.parser import parse_column
from cookoff.columns.parsing.resolver import FormatResolver

POINT, COMMA = ParseFormat("."), ParseFormat(",")


def parse_cells(*cells):
    return parse_column(pl.Series(cells), ParseOptions())


@pytest.mark.parametrize(
    ("cell", "other_cell", "preferred", "arguments", "expected"),
    [
        ("1,234", "5", [], {}, None),
        ("1.234", "5", [], {}, POINT),
        ("1.234", "5", [], {"locale_decimal": ","}, None),
        ("1.234", "0,5", [], {}, COMMA),
        ("1.234", "0,5", [], {"has_native_numbers": True}, None),
        ("1.234", "0,5", [ParseFormat(), POINT, COMMA], {}, POINT),
        ("1,234", "5", [], {"typed_columns": [pl.Series([0.5])]}, POINT),
        ("1,234", "5", [], {"fitted": {"other": COMMA}}, COMMA),
        ("1,234", "0,5", [], {"fitted": {"x": POINT, "other": COMMA}}, POINT),
        # The other column has changed its format since the fit, so this one has too.
        ("1,234", "0,5", [], {"fitted": {"x": POINT, "other": POINT}}, COMMA),
        ("1,5", "0.5", [POINT], {}, COMMA),
    ],
)
def test_strongest_evidence_resolves_the_format(cell, other_cell, preferred, arguments, expected):
    results = {"x": parse_cells(cell), "other": parse_cells(other_cell)}
    resolver = FormatResolver(results, **arguments)
    assert resolver.resolve_format(results["x"], *preferred, name="x") == expected
