"""Rewrites the search journals of format versions 1 (cookoff 0.1.0) and 2 (cookoff 0.2.0)."""

import pickle
import re
import warnings
from dataclasses import dataclass
from typing import Any

import joblib
import numpy as np
from joblib.hashing import NumpyHasher

from cookoff.search.journal import Header, StoredRecord, check_header, serialize_params
from cookoff.search.migrations import compute_version_2_fingerprint
from cookoff.search.space import Sampler, Space, make_sampler
from cookoff.search_cv.task import CVSplit, SearchTask

_VERSION_1, _VERSION_2 = "cookoff search 1", "cookoff search 2"
OLD_FORMATS = (_VERSION_1, _VERSION_2)

#: The keys that a version-1 header stores unhashed.
_LITERAL_KEYS = ("seed", "resource", "rungs", "reduction_factor")
#: Version 1 identified the space by this many samples.
_N_SPACE_SAMPLES = 8
# joblib pickles a dtype with Python's default protocol: 4 before Python 3.14, and 5 since.
_PICKLE_PROTOCOLS = (4, 5)
# Such a repr does not identify its value: it names a function or an object, or it is truncated.
_INCOMPLETE_REPR = re.compile(r" at 0x|\.\.\.|<lambda>|make_scorer\(")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class JournalMigration:
    """The `Migration` of one search. It keeps results only if they are known to be of it."""

    path: Any
    #: The header of this search in the current format.
    header: Header
    derived_keys: tuple[str, ...]
    #: The values behind the fingerprints in `header`.
    inputs: dict[str, Any]
    task: SearchTask
    space: Space

    def __call__(self, stored: Header, records: list[StoredRecord]) -> list[StoredRecord] | None:
        if stored.get("format") == _VERSION_1:
            return self._migrate_version_1(stored, records)
        if stored.get("format") == _VERSION_2:
            check_header(self.path, stored, self._build_version_2_header(), self.derived_keys)
            return records
        return None

    def _build_version_2_header(self) -> Header:
        fingerprints = {k: compute_version_2_fingerprint(v) for k, v in self.inputs.items()}
        header = self.header | fingerprints | {"format": _VERSION_2}
        # Version 2 passed the fit's weights and nothing else to the scorer, whatever it requested.
        metadata = self.task.metadata
        has_same_weights = metadata.fit_params.get("sample_weight") is self.task.score_weights
        if has_same_weights and metadata.score_params.keys() <= {"sample_weight"}:
            del header["metadata routing"]
        return header

    def _migrate_version_1(self, stored: Header, records: list[StoredRecord]) -> list[StoredRecord]:
        headers = ({key: h.get(key) for key in _LITERAL_KEYS} for h in (stored, self.header))
        check_header(self.path, *headers)
        unverified = self._find_unverified_keys(stored)
        if not unverified and not self._has_same_params(records):
            unverified.append("space")
        if not unverified:
            return records
        warnings.warn(
            f"{self.path} was written by cookoff 0.1.0, and its {', '.join(unverified)} cannot be "
            f"matched with this search, so its trials run again. It is kept as {self.path}.v1.",
            stacklevel=2,
        )
        if {"space", "options"} & set(unverified):
            return []
        # The seed reproduces the hyperparameters, except TPE's. Stopped records carry those over.
        return [
            {**record, "loss": None, "error": "must run again", "details": {}, "stopped": True}
            for record in records
            if "sampler" in record["job"]["plan"]
        ]

    def _find_unverified_keys(self, stored: Header) -> list[str]:
        """Return the keys of a version-1 header whose hash differs, or proves nothing."""
        task, sampler = self.task, Sampler(self.space, self.task.seed)
        hashed_by_repr = {
            "options": task.options,
            "estimator": (type(task.estimator), sorted(task.estimator.get_params().items())),
            "space": [sampler.settings(trial) for trial in range(_N_SPACE_SAMPLES)],
            "scoring": task.scoring.scorer,
            "fit parameters": sorted(task.metadata.fit_params.items()),
        }
        keys = []
        for key, value in hashed_by_repr.items():
            text = repr(value)
            # A scorer that has a name is identified by its repr.
            is_exempt = key == "scoring" and task.scoring.name
            is_incomplete = not is_exempt and _INCOMPLETE_REPR.search(text)
            if is_incomplete or stored.get(key) != joblib.hash(_ADDRESS.sub("", text)):
                keys.append(key)
        for key, value in {"data": (task.X, task.y, task.score_weights), "cv": task.folds}.items():
            if stored.get(key) not in (_Hasher(p).hash(value) for p in _PICKLE_PROTOCOLS):
                keys.append(key)
        return keys

    def _has_same_params(self, records: list[StoredRecord]) -> bool:
        """A few samples can miss a change to the space, so every trial is compared."""
        sampler = make_sampler(self.space, self.task.seed, self.task.options.sampler)
        try:
            for job in (record["job"] for record in records):
                params = sampler.restore(job["trial"], job["plan"].get("sampler", {}))
                if serialize_params(params) != job["settings"]:
                    return False
        except ValueError, LookupError:  # TPE's choice is not in this space.
            return False
        return True


class _Hasher(NumpyHasher):
    """`joblib.hash` under the default pickle `protocol`, with the old class name of `CVSplit`."""

    def __init__(self, protocol: int) -> None:
        super().__init__()
        self._dtype_protocol = protocol

    def save(self, value: Any) -> None:
        if isinstance(value, np.dtype):
            self._hash.update(b"_HASHED_DTYPE" + pickle.dumps(value, self._dtype_protocol))
        elif value is CVSplit and id(value) not in self.memo:
            self.write(b"ccookoff.search_cv.task\nFold\n")
            self.memoize(value)
        else:
            super().save(value)
