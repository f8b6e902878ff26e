"""The keys of the current model format, so that no rename changes it silently.

A key that is renamed or removed needs a new format version and a migration. After that, or after
adding a key, run this file as a script to update `stored-keys.json`.
"""

import json
from collections import defaultdict
from pathlib import Path

import cookoff
from cookoff.serialization.archive import FORMAT_VERSION
from cookoff.serialization.component import serialize_component
from cookoff.serialization.registry import COMPONENT_TYPES

DIRECTORY = Path(__file__).parent
EXPECTED_PATH = DIRECTORY / "stored-keys.json"
# The keys inside these are data, such as the names of columns or of hyperparameters.
FREE_FORM_KEYS = {"details", "excluded", "extras", "idle", "monotone", "settings"}


def collect_keys(value, arrays, keys_by_type, type_name=None, prefix=""):
    if isinstance(value, list):
        for item in value:
            collect_keys(item, arrays, keys_by_type, type_name, prefix)
    elif isinstance(value, dict):
        if "type" in value:
            value, prefix = dict(value), ""
            type_name, group = value.pop("type"), f"{value.pop('arrays', None)}/"
            keys_by_type[type_name] |= {
                n.removeprefix(group) for n in arrays if n.startswith(group)
            }
        for key, item in value.items():
            keys_by_type[type_name].add(prefix + key)
            if key not in FREE_FORM_KEYS:
                items = [*item.values()] if key == "families" else item
                collect_keys(items, arrays, keys_by_type, type_name, f"{prefix}{key}.")


def describe_format():
    """Return the keys of each component type, from the fixtures of all earlier versions."""
    keys_by_type = defaultdict(set)
    for path in DIRECTORY.parent.rglob("*.cookoff"):
        collect_keys(*serialize_component(cookoff.load(path)), keys_by_type)
    types = {name: " ".join(sorted(keys)) for name, keys in sorted(keys_by_type.items())}
    return {"format": FORMAT_VERSION, "types": types}


def test_stored_keys_are_unchanged_and_the_fixtures_hold_every_registered_type():
    description = describe_format()
    assert description == json.loads(EXPECTED_PATH.read_text())
    assert description["types"].keys() >= COMPONENT_TYPES.keys()


if __name__ == "__main__":
    EXPECTED_PATH.write_text(json.dumps(describe_format(), indent=1) + "\n")
