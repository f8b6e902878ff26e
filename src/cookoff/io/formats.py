"""How to read a file (`ReadOptions`), and how a file was read (`FileFormat`)."""

import codecs
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from cookoff.columns.parsing.dates import DATE_ORDERS
from cookoff.columns.parsing.formats import ParseFormat
from cookoff.columns.parsing.numbers import DECIMAL_SEPARATORS
from cookoff.io.messages import TableFileError, format_names, format_quoted

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}
_VALID_SEPARATORS = tuple(chr(code) for code in range(1, 128) if chr(code) not in '"\r\n')


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_table`, which documents them, and those of the command line."""

    sheet: str | int | None = None
    encoding: str | None = None
    na: Collection[str | float] = ()
    decimal: str | None = None
    date_order: str | None = None
    categorical: Collection[str] = ()
    text: Collection[str] = ()
    numeric: Collection[str] = ()
    drop: Collection[str] = ()
    separator: str | None = None
    header_line: int | None = None
    skip_lines: Collection[int] = ()
    pad_rows: bool = False
    #: Parsed as numbers if possible. A cell without a digit is missing; other failures are errors.
    targets: Collection[str] = ()
    #: Further columns in which an invalid value is an error: the weight, the time and the group.
    strict_columns: Collection[str] = ()
    #: The columns of `categorical`, `text` and `numeric` that the file may lack.
    may_be_absent: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("na", "categorical", "text", "numeric", "drop", "skip_lines"):
            value = getattr(self, name)
            items = [value] if isinstance(value, str | int | float) else value
            object.__setattr__(self, name, () if items is None else tuple(items))
        if self.separator in _SEPARATOR_ALIASES:
            object.__setattr__(self, "separator", _SEPARATOR_ALIASES[self.separator])
        _check_choice("--decimal", self.decimal, DECIMAL_SEPARATORS)
        _check_choice("--date-order", self.date_order, DATE_ORDERS)
        _check_encoding(self.encoding)
        _check_separator(self.separator)
        for line in (*self.skip_lines, self.header_line or 0):
            if not isinstance(line, int) or not 0 <= line < 2**63:
                raise TableFileError(
                    f"--header-line and --skip-lines take line numbers, got {format_quoted(line)}."
                )


@dataclass(frozen=True)
class ColumnFormat:
    """How one column of a file was parsed."""

    #: A result of `get_dtype_kind`, or "empty" for a column without values.
    kind: str
    #: Its `na` is ignored: `FileFormat.na` applies to all columns.
    parse_format: ParseFormat = field(default_factory=ParseFormat)
    #: If True, any number of invalid values in a later file are read as missing.
    has_invalid_values: bool = False


class _ColumnDocument(msgspec.Struct, forbid_unknown_fields=True):
    """The stored form of a `ColumnFormat`."""

    kind: Literal["integer", "number", "boolean", "date", "datetime", "time", "text", "empty"]
    decimal: str | None = None
    date_order: str | None = None
    unit: str = ""
    utc_offset: int = 0
    has_invalid_values: bool = msgspec.field(default=False, name="has_strays")


class _FileDocument(msgspec.Struct, forbid_unknown_fields=True):
    """The stored form of a `FileFormat`."""

    columns: dict[str, _ColumnDocument]
    na: list[str]
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    expects_subheader: bool = True


@dataclass(frozen=True)
class FileFormat:
    """How a file was read. A model stores it, to read later files in the same way."""

    columns: Mapping[str, ColumnFormat]
    na: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    #: False if the file is known to have had no header rows, such as units, below its names.
    expects_subheader: bool = True

    @property
    def decimal(self) -> str:
        """The decimal separator for new numbers that are written beside those of this file."""
        decimals = {column.parse_format.decimal for column in self.columns.values()}
        return "," if "," in decimals and "." not in decimals else "."

    def select(self, names: Iterable[str]) -> FileFormat:
        """Return a copy with only the columns `names`. Others are neither required nor parsed."""
        return replace(self, columns={name: self.columns[name] for name in names})

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, as plain JSON data."""
        columns = {
            name: _ColumnDocument(
                column.kind,  # type: ignore[arg-type]
                column.parse_format.decimal,
                column.parse_format.date_order,
                column.parse_format.unit,
                column.parse_format.utc_offset,
                column.has_invalid_values,
            )
            for name, column in self.columns.items()
        }
        file_fields = self.encoding, self.separator, self.sheet, self.expects_subheader
        return msgspec.to_builtins(_FileDocument(columns, list(self.na), *file_fields))

    @classmethod
    def from_json(cls, document: Any) -> FileFormat:
        """Invert `to_json`. Raise `TableFileError` if `document` is invalid."""
        try:
            file = msgspec.convert(document, _FileDocument)
            _check_encoding(file.encoding)
            _check_separator(file.separator)
            columns = {
                name: ColumnFormat(
                    entry.kind,
                    ParseFormat(entry.decimal, entry.date_order, entry.unit, (), entry.utc_offset),
                    entry.has_invalid_values,
                )
                for name, entry in file.columns.items()
            }
        except ValueError as error:
            raise TableFileError(f"The stored file format is damaged: {error}") from error
        file_fields = file.encoding, file.separator, file.sheet, file.expects_subheader
        return cls(columns, tuple(file.na), *file_fields)


def _check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise TableFileError(
            f"{option} must be one of {format_names(choices)}, got {format_quoted(value)}."
        )


def _check_encoding(encoding: str | None) -> None:
    if encoding is None:
        return
    try:
        "".encode(codecs.lookup(encoding).name)  # Raises for a codec that is not for text.
    except LookupError, TypeError, ValueError:
        raise TableFileError(
            f"--encoding {format_quoted(encoding)} is not an encoding; try utf-8 or cp1252."
        ) from None


def _check_separator(separator: object) -> None:
    if separator is not None and separator not in _VALID_SEPARATORS:
        raise TableFileError(
            "--separator must be 'tab', 'space' or one ASCII character, got "
            f"{format_quoted(separator)}."
        )
