"""Generated tables."""

import numpy as np
import polars as pl
from scipy import sparse

from benchmarks.tables import Split, split_rows


def generate_friedman(row_count: int, column_count: int, seed: int = 0) -> Split:
    """Return Friedman's first problem, with `row_count` training rows and noise of variance 1."""
    random = np.random.default_rng(seed)
    X = random.uniform(size=(row_count + max(2_000, row_count // 20), column_count))
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2
    y += 10 * X[:, 3] + 5 * X[:, 4] + random.normal(size=len(X))
    train, test = slice(row_count), slice(row_count, None)
    return Split(f"{row_count}x{column_count}", X[train], y[train], X[test], y[test], seed)


def generate_crossed_categories(seed: int, noise: float) -> Split:
    """Return 60,000 rows with additive standard normal effects of two large categories."""
    random = np.random.default_rng(seed)
    columns, y = {}, random.normal(0, noise, 60_000)
    for name, category_count in {"customer": 3000, "product": 1500}.items():
        codes = random.integers(0, category_count, len(y))
        columns[name] = [f"{name[0]}{code}" for code in codes]
        y += random.normal(size=category_count)[codes]
    return split_rows("crossed", pl.DataFrame(columns), y, seed=seed)


def generate_documents(row_count: int, word_count: int) -> Split:
    """Return texts from a vocabulary of 50,000 words, of which 30% affect the target."""
    random, size = np.random.default_rng(0), 50_000
    letters = random.integers(ord("a"), ord("z") + 1, (size, 9), dtype=np.uint8)
    words = pl.Series([row[: 3 + i % 7].tobytes().decode() for i, row in enumerate(letters)])
    effects = random.normal(size=size) * (random.random(size) < 0.3)
    texts, y = [], random.normal(size=row_count)
    for rows in np.array_split(np.arange(row_count), -(-row_count // 2000)):
        indices = _draw_zipf(random, size, (len(rows), word_count))
        texts.append(words.gather(indices.ravel()).reshape(indices.shape).arr.join(" "))
        y[rows] += effects[indices].sum(axis=1)
    return split_rows("documents", pl.DataFrame({"text": pl.concat(texts, rechunk=True)}), y)


def generate_sparse(row_count: int, column_count: int) -> Split:
    """Return a linear target of a sparse matrix with up to 100 entries per row."""
    random = np.random.default_rng(0)
    indices = _draw_zipf(random, column_count, (row_count, 100)).ravel()
    parts = random.random(indices.size), indices, np.arange(row_count + 1) * 100
    X = sparse.csr_array(parts, (row_count, column_count))
    effects = random.normal(size=column_count) * (random.random(column_count) < 0.3)
    return split_rows("sparse", X, X @ effects + random.normal(size=row_count))


def generate_mixed_columns(row_count: int) -> pl.DataFrame:
    """Return seven columns of decimals, three of integers, one of words and one of dates."""
    random = np.random.default_rng(0)
    return pl.DataFrame(
        {f"x{i}": random.normal(0, 100, row_count).round(4) for i in range(7)}
        | {f"n{i}": random.integers(0, 5000, row_count) for i in range(3)}
    ).with_columns(
        word=pl.Series(["north", "south", "far east"]).gather(random.integers(0, 3, row_count)),
        day=pl.Series(random.integers(15_000, 19_000, row_count)).cast(pl.Date),
    )


def _draw_zipf(random: np.random.Generator, count: int, shape: tuple[int, int]) -> np.ndarray:
    """Return integers below `count` whose frequency falls as 1 / rank."""
    return (count ** random.random(shape)).astype(np.int32) - 1
