"""Report how new rows differ from the training data. Each encoder supplies its own tests."""

import math
from collections import Counter, defaultdict
from collections.abc import Container
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from cookoff.columns.cells import normalize_value, quote_values
from cookoff.columns.kinds.base import MAX_DRIFT_EXAMPLES, ColumnEncoder, DriftResult, DriftType
from cookoff.columns.kinds.category import SIMILAR_CATEGORY_OFFSET
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table

_QUOTED_EXAMPLES = 3
_MAX_FINDINGS = 8
# A normal rate is an estimate, and rows are not independent, so its odds are multiplied by this.
_MAX_ODDS_RATIO = 2.0
_SIGNIFICANCE_LEVEL = 0.001


class DriftMonitor:
    """Accumulates drift over batches. A finding is never withdrawn."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._row_count = 0
        # These three are keyed by column and problem. `_reported` holds the normal rate.
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], dict[Any, None]] = defaultdict(dict)
        self._reported: dict[tuple[str, str], float] = {}

    def add(self, X: Any) -> None:
        table = self._schema.open_table(X)
        self.add_encoded(table, self._schema.apply_encoders(table), self._schema.encoders)

    def add_encoded(self, table: Table, encoded: np.ndarray, columns: Container[str]) -> None:
        """Check `columns` of `table`, which the schema encodes as `encoded`."""
        self._row_count += table.n_rows
        located = self._schema.locate_encoders(table)
        for (index, encoder), features in zip(located, self._schema.feature_slices, strict=True):
            if encoder.column in columns and _is_monitored(self._schema, encoder):
                get_cells = partial(table.get_cells, index)
                for result in encoder.detect_drift(encoded[:, features], get_cells):
                    self._record_result(encoder.column, result)

    @property
    def findings(self) -> list[str]:
        """One sentence for each column and problem."""
        sentences = []
        for (column, problem), normal_rate in self._reported.items():
            count = self._counts[column, problem]
            rows = "1 row" if count == 1 else f"{count:,} rows"
            if normal_rate:
                rows += f" of {self._row_count:,} (about {normal_rate:.1%} is normal)"
            if examples := self._examples[column, problem]:
                rows += f", such as {quote_values(islice(examples, _QUOTED_EXAMPLES))}"
            sentences.append(f"Column {quote_values([column])} has {problem} in {rows}.")
        return sentences

    def _record_result(self, column: str, result: DriftResult) -> None:
        if not result.row_count:
            return
        key = column, result.problem
        self._counts[key] += result.row_count
        examples = self._examples[key]
        if result.problem != DriftType.MISSING and len(examples) < _QUOTED_EXAMPLES:
            values = map(normalize_value, result.examples[:MAX_DRIFT_EXAMPLES])
            examples |= dict.fromkeys(v if isinstance(v, int | float) else str(v) for v in values)
        if not is_count_normal(self._counts[key], self._row_count, result.normal_rate):
            self._reported[key] = result.normal_rate


class DriftScreen:
    """Finds the drift of one encoded batch quickly, by a vectorized test of all features first."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        # The training ranges have no margin here, since infinity is encoded just outside them.
        self._low = np.full(len(schema.features), -np.inf)
        self._high = np.full(len(schema.features), np.inf)
        self._rejects_missing = np.zeros(len(schema.features), dtype=np.bool_)
        for encoder, indices in zip(schema.all_encoders, schema.feature_slices, strict=True):
            if _is_monitored(schema, encoder):
                for index, feature in enumerate(schema.features[indices], indices.start):
                    self._low[index], self._high[index] = feature.low, feature.high
                    self._rejects_missing[index] = not feature.allows_missing
        # Only learned features substitute similar categories.
        self._categorical = np.flatnonzero(schema.n_categories if schema.learned else [])

    def describe_drift(self, table: Table, encoded: np.ndarray) -> str:
        """Return the first few of `DriftMonitor.findings` as one message, or "" if none."""
        is_suspect = (encoded < self._low) | (encoded > self._high)
        is_suspect |= np.isnan(encoded) & self._rejects_missing
        if len(indices := self._categorical):
            is_suspect[:, indices] |= encoded[:, indices] % 1 == SIMILAR_CATEGORY_OFFSET
        if not is_suspect.any():
            return ""
        monitor, features = DriftMonitor(self._schema), self._schema.features
        columns = {features[index].column for index in np.flatnonzero(is_suspect.any(axis=0))}
        monitor.add_encoded(table, encoded, columns)
        findings = monitor.findings
        if (omitted_count := len(findings) - _MAX_FINDINGS) > 0:
            findings[_MAX_FINDINGS:] = [f"And {omitted_count:,} more such findings."]
        return " ".join(findings)


def is_count_normal(count: int, row_count: int, normal_rate: float) -> bool:
    """Return whether `count` out of `row_count` rows is consistent with `normal_rate`."""
    if not normal_rate:
        return not count
    odds = _MAX_ODDS_RATIO * normal_rate / (1 - normal_rate)
    max_rate, observed_rate = odds / (1 + odds), count / row_count
    if observed_rate <= max_rate:
        return True
    # The Chernoff bound on the upper tail of the binomial distribution.
    log_p_value = count * math.log(max_rate / observed_rate)
    if other_count := row_count - count:
        log_p_value += other_count * math.log((1 - max_rate) / (1 - observed_rate))
    return log_p_value >= math.log(_SIGNIFICANCE_LEVEL)


def _is_monitored(schema: Schema, encoder: ColumnEncoder) -> bool:
    """Prefer an embedded encoder with patterns: a new number in a known pattern is not drift."""
    embedded = schema.embedded.get(encoder.column)
    return embedded is None or (encoder is embedded) == bool(embedded.features[-1].n_categories)
