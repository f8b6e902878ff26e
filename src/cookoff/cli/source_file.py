"""What a model stores about the file that it was fitted on, so that later files parse alike."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from cookoff.columns.kinds.base import ColumnEncoder
from cookoff.columns.parsing.formats import ParseFormat, merge_formats
from cookoff.io.formats import ColumnFormat, FileFormat
from cookoff.model.model import Model

# The keys in `History.extras` of the string fields of `SourceFile`.
_STORED_KEYS = {"file_name": "file", "target": "target", "weight": "weight", "run_token": "run"}


@dataclass(frozen=True)
class SourceFile:
    """The record in `History.extras`. The defaults describe a model that was fitted in Python."""

    #: Of the columns that the model uses, the target and the weight.
    format: FileFormat = field(default_factory=lambda: FileFormat({}))
    file_name: str | None = None
    target: str | None = None
    weight: str | None = None
    #: Identifies the run that saved the model: see `output_directory`.
    run_token: str | None = None

    @classmethod
    def from_history(cls, model: Model) -> Self:
        """Return the record as it is stored."""
        if "format" not in (extras := model.history.extras):
            return cls()
        values = {name: extras.get(key) for name, key in _STORED_KEYS.items()}
        strings = msgspec.convert(values, dict[str, str | None])
        return cls(FileFormat.from_json(extras["format"]), **strings)

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the record with the columns of the model's encoders, which a refit may change."""
        source = cls.from_history(model)
        stored = source.format.columns
        columns = {
            name: get_column_format(encoder, stored.get(name))
            for name, encoder in model.schema.encoders.items()
        }
        columns |= {n: f for n, f in stored.items() if n in (source.target, source.weight)}
        return replace(source, format=replace(source.format, columns=columns))

    def store_in(self, model: Model) -> Model:
        """Return `model` with this record, and with encoders that parse the file's raw cells."""
        extras = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        history = replace(model.history, extras=extras | {"format": self.format.to_json()})
        schema = model.schema.replace_encoders(map(self._apply_format, model.schema.all_encoders))
        return replace(model, schema=schema, history=history)

    def _apply_format(self, encoder: ColumnEncoder) -> ColumnEncoder:
        if encoder.format is None:
            return encoder
        column, na = self.format.columns[encoder.column], self.format.na
        # If the file holds the column as text, the encoder inferred its format itself.
        if encoder.parsed_kind is None or column.kind == "text":
            return encoder.replace_format(copy.replace(encoder.format, na=na))
        parse_format = copy.replace(column.parse_format, na=na)
        return encoder.replace_format(parse_format, column.has_invalid_values)


def merge_file_formats(sources: Iterable[SourceFile]) -> FileFormat:
    """Return the first source's format, with the columns of all of them."""
    formats = [source.format for source in sources]
    return replace(formats[0], columns={**each.columns for each in formats})


def get_column_format(encoder: ColumnEncoder, stored: ColumnFormat | None = None) -> ColumnFormat:
    """Return the format that `encoder` reads. `stored` adds the kind that the training file had."""
    if encoder.parsed_kind is None:
        return stored or ColumnFormat("text")
    if stored is None:
        kind = "datetime" if encoder.kind == "date" else encoder.kind
        if encoder.format is None:
            return ColumnFormat("text" if encoder.allows_invalid else kind)
        return ColumnFormat(kind, copy.replace(encoder.format, na=()), encoder.allows_invalid)
    if stored.kind == "text" or encoder.format is None:
        return stored
    # An encoder that release 0.2.0 refitted on typed columns has an empty format.
    return fill_column_format(stored.kind, encoder.format, encoder.allows_invalid, stored)


def fill_column_format(
    kind: str, parse_format: ParseFormat, has_invalid_values: bool, defaults: ColumnFormat
) -> ColumnFormat:
    """Return a format that takes from `defaults` whatever `parse_format` leaves undetermined."""
    merged = copy.replace(merge_formats(parse_format, defaults.parse_format), na=())
    return ColumnFormat(kind, merged, has_invalid_values or defaults.has_invalid_values)
