"""The grammar of numbers: decimal and thousands separators, signs, currencies and units."""

import re
from collections.abc import Sequence

import polars as pl

DECIMAL_SEPARATORS = (".", ",")
#: Every integer below this is exact in a float.
MAX_EXACT_INTEGER = 10**15
#: For typographic signs and full-width forms. NFKC would do more, such as turn 10² into 102.
ASCII_EQUIVALENTS = {chr(0xFF10 + digit): str(digit) for digit in range(10)} | dict(
    zip("−–‒－＋．，％’\xa0\u2009\u202f", "----+.,%'   ", strict=True)
)
#: `ASCII_EQUIVALENTS` for `str.translate`.
ASCII_TRANSLATION = str.maketrans(ASCII_EQUIVALENTS)
CURRENCY_WORDS = r"USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR|SEK|NOK|DKK|PLN|BRL|Rs\.?|kr\.?"
#: A number that does not reveal the decimal separator, such as 1234 or 1,234.
AMBIGUOUS_NUMBER = re.compile(r"^[-+]?(?:[0-9]+|[1-9][0-9]{0,2}[.,][0-9]{3})$")

_INFINITIES = {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity", "∞")
}
_CURRENCY = rf"[A-Z]{{0,3}}\p{{Sc}}|{CURRENCY_WORDS}"
# A word counts as a unit only after a space: 12A is a code.
_UNIT = r" ?(?:[%‰°]|°[CF]|\p{Sc}|[円元원])| \p{L}[\p{L}/²³.]{0,11}"
# In a column that is known to be numeric, no space is required.
_ANY_UNIT = rf"{_UNIT}|[\p{{L}}㎡][\p{{L}}\p{{Sc}}/²³.]{{0,11}}"
_NUMBER_TEMPLATE = (
    rf"^(?<open>\()?(?<sign>[-+])? ?(?<prefix>{_CURRENCY})? ?(?<inner_sign>[-(])?"
    r"(?<digits>[0-9.,](?:[0-9.,' ]*[0-9.])?)(?<exponent>[eE][-+]?[0-9]+)?"
    r"(?<trailing_minus>-)?(?<suffix>UNIT)?(?<close>\))?$"
)
_FLOAT_OR_EMPTY = re.compile(r"(?:-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)?")


def _build_digits_pattern(decimal: str, thousands: str) -> str:
    western = rf"[1-9][0-9]{{0,2}}(?:[{thousands}' ][0-9]{{3}})+"
    indian = rf"[1-9][0-9]?(?:[{thousands}][0-9]{{2}})+[{thousands}][0-9]{{3}}"
    integer = f"[0-9]+|{western}" + (f"|{indian}" if thousands == "," else "")
    return rf"(?:(?:{integer})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"


#: By decimal separator, the regular expression of an unsigned number.
DIGITS_PATTERNS = {".": _build_digits_pattern(".", ","), ",": _build_digits_pattern(",", ".")}


def has_unambiguous_separator(cells: Sequence[str], decimal: str) -> bool:
    """Return whether one of these numbers has a `decimal` that cannot separate thousands."""
    return any(decimal in cell and not AMBIGUOUS_NUMBER.match(cell) for cell in cells)


def are_float_literals(cells: Sequence[str]) -> bool:
    """Return whether `cells` are empty or like -1.5e3, and prove a decimal point."""
    return has_unambiguous_separator(cells, ".") and all(map(_FLOAT_OR_EMPTY.fullmatch, cells))


def strip_grouping(digits: pl.Expr, decimal: str) -> pl.Expr:
    """Remove all but the digits, the minus and `decimal`, which becomes a point."""
    return digits.str.replace_all(f"[^-0-9{decimal}]", "").str.replace(",", ".", literal=True)


def parse_numbers(
    cells: pl.Series, *, any_unit: bool = False
) -> tuple[dict[str, pl.Series], pl.Series]:
    """Return the values by decimal separator (null where invalid), and each cell's unit.

    A percentage becomes a fraction, as in a spreadsheet. Parentheses mean a negative number.
    """
    pattern = _NUMBER_TEMPLATE.replace("UNIT", _ANY_UNIT if any_unit else _UNIT)
    groups = cells.str.replace_many(ASCII_EQUIVALENTS).str.extract_groups(pattern).struct.unnest()
    digits, inner_sign = pl.col("digits"), pl.col("inner_sign")
    unit = pl.concat_str("prefix", pl.col("suffix").str.strip_chars(), ignore_nulls=True)
    has_parenthesis = pl.col("open").is_not_null() | inner_sign.eq_missing("(")
    minus_count = pl.sum_horizontal(
        has_parenthesis,
        pl.col("sign").eq_missing("-"),
        inner_sign.eq_missing("-"),
        pl.col("trailing_minus").is_not_null(),
    )
    has_valid_sign = (minus_count <= 1) & (has_parenthesis == pl.col("close").is_not_null())
    # Shifting the exponent is exact, unlike a division by 100.
    exponent = pl.col("exponent").fill_null("e0").str.slice(1).cast(pl.Int32, strict=False)
    exponent = exponent - 2 * (unit == "%").cast(pl.Int32)
    values = {}
    for decimal, digits_pattern in DIGITS_PATTERNS.items():
        literal = pl.concat_str(strip_grouping(digits, decimal), pl.lit("e"), exponent)
        magnitude = literal.cast(pl.Float64, strict=False)
        is_valid = has_valid_sign & digits.str.contains(f"^{digits_pattern}$")
        signed = pl.when(minus_count == 1).then(-magnitude).otherwise(magnitude)
        values[decimal] = pl.when(is_valid).then(signed)
    parsed = groups.select(**values, unit=unit)
    infinities = cells.str.to_lowercase().replace_strict(_INFINITIES, default=None)
    return {decimal: parsed[decimal].fill_null(infinities) for decimal in values}, parsed["unit"]


def parse_unitless_number(cell: str, decimal: str) -> float | None:
    """Parse one number with the separator `decimal`, without Polars. Return None if invalid."""
    cell = cell.translate(ASCII_TRANSLATION).lower()
    if not re.fullmatch(f"[-+]?{DIGITS_PATTERNS[decimal]}(?:e[-+]?[0-9]+)?", cell):
        return _INFINITIES.get(cell)
    return float(re.sub(f"[^-+e0-9{decimal}]", "", cell).replace(",", "."))


def is_currency(unit: str) -> bool:
    # Python's `re` has no Unicode categories.
    return bool(pl.Series([unit]).str.contains(f"^(?:{_CURRENCY})$")[0])
