"""Map a function over a thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    n_threads: int,
    initializer: Callable[[], object] | None = None,
) -> list[Result]:
    """Return `function(item)` for each item, in order. An exception waits for running calls."""
    if min(n_threads, len(items)) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(n_threads, initializer=initializer) as pool:
        return list(pool.map(function, items))


def map_slices[Result](
    function: Callable[[slice], Result], size: int, step: int, n_threads: int
) -> list[Result]:
    """Return the results of `function` for consecutive slices of `range(size)`, in order."""
    slices = [slice(start, start + step) for start in range(0, size, step)]
    return map_in_threads(function, slices, n_threads)
