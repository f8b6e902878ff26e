"""Benchmark rows as Markdown tables."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np

from benchmarks.runner import Row


def compute_geometric_mean(values: Iterable[float]) -> float:
    """Return NaN if a value is negative, and 0 if one is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.exp(np.mean(np.log(list(values)))))


def print_rows(rows: Iterable[Row]) -> list[Row]:
    """Print each row as it arrives, and return all of them.

    Consecutive rows with the same columns form a table, which ends with summary statistics.
    """
    printed: list[Row] = []
    for columns, table in groupby(rows, key=lambda row: list(row[1])):
        print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        start = len(printed)
        for label, metrics in table:
            _print_line(label, metrics.values())
            printed.append((label, metrics))
        values = np.array([list(metrics.values()) for _, metrics in printed[start:]], float)
        if len(values) > 2:
            _print_line("**geometric mean**", map(compute_geometric_mean, values.T))
            _print_line("**min**", values.min(axis=0))
            _print_line("**max**", values.max(axis=0))
    return printed


def _print_line(label: str, values: Iterable[float]) -> None:
    print(f"| {label} | {' | '.join(f'{value:.4g}' for value in values)} |", flush=True)
