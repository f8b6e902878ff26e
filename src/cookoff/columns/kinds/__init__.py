"""The registry of column kinds. To add one, subclass `base.ColumnEncoder` and list it here."""

from cookoff.columns.kinds.base import ColumnEncoder
from cookoff.columns.kinds.category import CategoryEncoder
from cookoff.columns.kinds.date import DateEncoder
from cookoff.columns.kinds.number import BooleanEncoder, NumberEncoder
from cookoff.columns.kinds.pattern import PatternEncoder
from cookoff.columns.kinds.sparse import SparseEncoder
from cookoff.columns.kinds.text import TextEncoder

#: Inference tries these in order, so put a new kind first. `CategoryEncoder` accepts any column.
ENCODERS: list[type[ColumnEncoder]] = [
    SparseEncoder,
    NumberEncoder,
    BooleanEncoder,
    DateEncoder,
    PatternEncoder,
    TextEncoder,
    CategoryEncoder,
]
#: The value in `columns` that excludes a column.
IGNORE = "ignore"


def get_selectable_kinds() -> list[str]:
    """Return the values that the user's `columns` argument accepts."""
    return [*sorted(each.type_name for each in ENCODERS if each.is_selectable), IGNORE]


def get_encoder_type(kind: str | None) -> type[ColumnEncoder] | None:
    return next((each for each in ENCODERS if each.type_name == kind), None)
