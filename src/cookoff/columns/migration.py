"""Convert the schema of file formats 1 to 3 to the node of a `Schema` component."""

from collections.abc import Sequence
from typing import Any

type Node = dict[str, Any]

_EXCLUSIONS = ("identifier", "constant", "empty", "dropped")
# Versions 1 and 2 lack some of these. An encoder ignores those that it has no field for.
_DEFAULTS = {"spelling": None, "stray_text": False, "serial": None, "unseen_rate": 0.0}


def migrate_schema(schema: Node, text: Sequence[Node] = ()) -> Node:
    """Return the node for a document's "schema" and "text" entries. Loading validates it."""
    text_models = [{**entry, "type": "text_model"} for entry in text]
    learned = {"type": "text_features", "models": text_models} if text_models else None
    inactive = None
    if "inactive" in schema:
        inactive = migrate_schema({"named": True, "columns": schema["inactive"]})
    entries = schema["columns"]
    return {
        "type": "schema",
        "named": schema["named"],
        "columns": [entry["column"] for entry in entries],
        "excluded": {e["column"]: e["kind"] for e in entries if e["kind"] in _EXCLUSIONS},
        "encoders": [_migrate_encoder(e) for e in entries if e["kind"] not in _EXCLUSIONS],
        "embedded": [
            _migrate_encoder(entry["embedded"] | {"column": entry["column"], "kind": "pattern"})
            for entry in entries
            if entry["kind"] in ("category", "text") and "embedded" in entry
        ],
        "inactive": inactive,
        "learned": learned,
    }


def _migrate_encoder(entry: Node) -> Node:
    return {"type": entry["kind"], "fields": _DEFAULTS | entry}
