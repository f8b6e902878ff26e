"""Prepare the inputs of the compiled tree grower: targets, weights, constants and buffers."""

import math

import numpy as np

from cookoff.compilation import allocate_aligned
from cookoff.trees.binning import BinnedTable
from cookoff.trees.growing import LEAF_FIELDS, STACK_FIELDS, STACK_SIZE, link_split_function
from cookoff.trees.histograms import MAILBOX_SIZE, MIN_ROWS_PER_THREAD
from cookoff.trees.nodes import SCRATCH_SIZE, check_code_count, get_feature_shift
from cookoff.trees.primitives import LANES, Struct
from cookoff.trees.settings import TreeSettings
from cookoff.trees.splitting import BATCH_SIZE

_BINS_PER_CACHE_LINE = 8
# Beyond either limit, scanning whole histograms costs more than visiting the occupied bins.
_MAX_HISTOGRAM_CODES = 4097
_MAX_HISTOGRAM_BINS = 2**22
# Subtraction needs every column's histogram. Below this fraction per node, building is cheaper.
_MIN_FRACTION_FOR_SUBTRACTION = 0.4
# With a multiplicative `lambda_alpha` and no `min_gain`, the threshold tends to this.
_DEFAULT_MIN_GAIN = 1e-3
# Preferring random columns in nodes with this fraction of the weight decorrelates the trees enough.
# Smaller nodes would spend their last rows on columns that may be uninformative.
_NEAR_ROOT_FRACTION = 0.1
# The factor on the other columns' gains, so they still win where the preferred ones are noise.
_NEAR_ROOT_DISCOUNT = 0.2


def validate_targets(
    y: np.ndarray, weights: np.ndarray | None, n_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `y` and `weights` as contiguous float64 arrays of length `n_rows`."""
    y = np.ascontiguousarray(y, np.float64)
    weights = np.ones(n_rows) if weights is None else np.ascontiguousarray(weights, np.float64)
    if y.shape != (n_rows,) or weights.shape != (n_rows,):
        raise ValueError(
            f"Expected {n_rows} targets and weights, got shapes {y.shape} and {weights.shape}."
        )
    if not np.isfinite(y).all():
        raise ValueError("The target y contains NaN or infinity. Remove those rows.")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError("Sample weights must be finite and non-negative, and not all zero.")
    return y, weights


def compute_target_range(y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of `y` over the rows with a positive weight."""
    targets = y[weights > 0]
    return float(targets.min()), float(targets.max())


def get_max_total_weight(n_rows: int) -> float:
    """Return the sum that integer weights may have in a packed histogram bin.

    The sums of weights and of targets share 62 bits, and each needs log2(n_rows) of them before
    any precision.
    """
    spare_bits = 62 - 2 * int(n_rows).bit_length()
    return float(n_rows * 2.0 ** max(0.45 * spare_bits, 0))


def rescale_weights(weights: np.ndarray) -> np.ndarray:
    """Rescale `weights` so that rounding them up to integers loses little or no precision."""
    positive = weights[weights > 0]
    if (positive == positive[0]).all():
        return (weights > 0).astype(np.float64)
    limit = get_max_total_weight(len(positive))
    if (weights == np.rint(weights)).all() and weights.max() <= limit and weights.sum() <= limit:
        return weights
    weights = weights / weights.max()
    return weights * (limit / weights.sum())


def resolve_penalties(settings: TreeSettings, *, is_cart: bool) -> np.ndarray:
    """Return `lambda_alpha`, `lambda_beta` and `min_gain`, with its default resolved."""
    if settings.min_gain is not None:
        min_gain = settings.min_gain
    elif settings.lambda_alpha == 0:
        # CART splits any impure node, since the gain may appear one level down, as with XOR.
        min_gain = -math.inf if is_cart else 0.0
    elif settings.penalty == "multiplicative":
        min_gain = -_DEFAULT_MIN_GAIN * math.expm1(-settings.lambda_alpha)
    else:
        min_gain = 0.0
    return np.array([settings.lambda_alpha, settings.lambda_beta, min_gain], np.float64)


def make_grower(
    table: BinnedTable,
    settings: TreeSettings,
    weights: np.ndarray,
    total_weight: float,
    *,
    is_cart: bool,
    uses_all_rows: bool,
    min_leaf_weight: float,
    min_leaf_rows: int = 1,
    l2: float = 0.0,
    n_threads: int = 1,
    adapts_alpha: bool = False,
    adapts_beta: bool = False,
    feature_factors: tuple[np.ndarray, np.ndarray] | None = None,
) -> Struct:
    """Return the `grower` argument of the compiled code, for use by one thread at a time.

    `weights` come from `rescale_weights`; rounded up, they never sum to more than `total_weight`.
    With `is_cart`, a node splits without gain, and samples more features if it finds no split.
    `feature_factors` multiply each column's gain and its `lambda_beta`.
    """
    n_rows, n_features, n_codes = table.n_rows, table.n_features, table.bins.n_codes
    max_codes = int(n_codes.max())
    check_code_count(n_features, max_codes)
    n_tree_features = max(1, round(settings.max_features_per_tree * n_features))
    n_preferred = max(1, round(settings.max_features * n_tree_features))
    n_node_features = n_tree_features if settings.near_root else n_preferred
    is_random = settings.splitter == "random"
    if len(settings.directions) not in (0, n_features):
        raise ValueError(f"Expected {n_features} directions, got {len(settings.directions)}.")

    # A stride of an odd number of cache lines keeps columns from competing for cache sets.
    bin_stride = (-(-max_codes // _BINS_PER_CACHE_LINE) | 1) * _BINS_PER_CACHE_LINE
    n_bins = n_features * bin_stride
    # Per column, comparing all pairs costs rows² / LANES, and scanning a histogram one per bin.
    max_rows_pairwise = int(min(max(math.sqrt(6 * n_codes.mean()), 12), 64))
    if max_codes > _MAX_HISTOGRAM_CODES or n_bins > _MAX_HISTOGRAM_BINS:
        max_rows_without_histogram, n_bins = n_rows, 0
    else:
        max_rows_without_histogram = max_rows_pairwise * (2 if is_random else 1)
    n_histograms = (n_rows // max_rows_without_histogram).bit_length() + 1
    n_workers = max(0, min(n_threads, n_rows // MIN_ROWS_PER_THREAD) - 1) if n_bins else 0
    n_candidates = 2 * (BATCH_SIZE + max_codes + 2 * LANES)
    n_node_rows = max(BATCH_SIZE, n_rows) + LANES

    max_depth = min(settings.max_depth or n_rows, n_rows)
    max_leaves = min(n_rows, 2 ** min(max_depth, 30))
    weight_bits = int(total_weight).bit_length()
    gain_factors, beta_factors = feature_factors or (np.ones(n_features), np.ones(n_features))
    grower = Struct(
        split_address=np.zeros(1, np.int64),
        by_row=table.by_row,
        by_column=table.by_column,
        n_rows=n_rows,
        n_features=n_features,
        n_codes=n_codes,
        has_missing=table.has_missing,
        shift=get_feature_shift(n_features),
        weights=weights,
        uses_all_rows=uses_all_rows,
        weight_bits=weight_bits,
        weight_mask=2**weight_bits - 1,
        # Stopping criteria.
        max_depth=max_depth,
        max_nodes=2 * max_leaves,
        min_split_rows=min(max(settings.min_samples_split, 2 * min_leaf_rows), n_rows + 1),
        min_leaf_rows=min(min_leaf_rows, n_rows),
        min_leaf_weight=float(max(1, min_leaf_weight)),
        # The split score.
        l2=float(l2),
        penalties=resolve_penalties(settings, is_cart=is_cart),
        depth_scale=float(settings.max_depth or max(1, math.ceil(2 * math.log2(n_rows)))),
        is_additive=settings.penalty == "additive",
        adapts_alpha=adapts_alpha,
        adapts_beta=adapts_beta,
        has_feature_factors=feature_factors is not None,
        gain_factors=gain_factors,
        beta_factors=beta_factors,
        # Which splits are tried, and by which algorithm.
        is_random=is_random,
        is_monotonic=any(settings.directions),
        directions=np.array(settings.directions, np.int64),
        n_tree_features=n_tree_features,
        n_node_features=n_node_features,
        n_preferred=n_preferred,
        min_weight_near_root=_NEAR_ROOT_FRACTION * total_weight if settings.near_root else math.inf,
        discount=_NEAR_ROOT_DISCOUNT,
        is_cart=is_cart,
        uses_subtraction=n_node_features >= _MIN_FRACTION_FOR_SUBTRACTION * n_tree_features,
        max_rows_pairwise=max_rows_pairwise,
        max_rows_without_histogram=max_rows_without_histogram,
        bin_stride=bin_stride,
        code_bits=(max_codes - 1).bit_length(),
        n_bins=n_bins,
        # Buffers. Pages that a fit never touches cost no memory.
        features=np.empty(3 * n_features, np.int64),
        packed=allocate_aligned(n_rows),
        packing_scale=np.empty(1),
        rows=np.empty(2 * n_rows, np.uint32),
        oob_rows=np.empty(n_rows, np.uint32),
        stack=np.empty(STACK_SIZE * STACK_FIELDS, np.int64),
        leaves=np.empty(max_leaves * LEAF_FIELDS, np.int64),
        margins=np.empty(2 * max_leaves, np.uint32),
        leaf_starts=np.empty(2 * max_leaves, np.int64),
        leaf_stops=np.empty(2 * max_leaves, np.int64),
        histograms=allocate_aligned(n_histograms * n_bins),
        n_workers=n_workers,
        worker_histograms=allocate_aligned(n_workers * n_bins),
        mailboxes=np.zeros((n_workers, MAILBOX_SIZE), np.int64),
        sparse_bins=np.zeros(max_codes, np.int64),
        occupied_bins=np.zeros(max_codes // 64 + 1, np.int64),
        node_codes=allocate_aligned(n_node_rows),
        node_packed=allocate_aligned(n_node_rows),
        node_ones=allocate_aligned(n_node_rows),
        left_sums=allocate_aligned(n_candidates),
        left_counts=allocate_aligned(n_candidates),
        tags=allocate_aligned(n_candidates),
        scores=allocate_aligned(n_candidates, np.float64),
        traversal_scratch=allocate_aligned(SCRATCH_SIZE),
    )
    link_split_function(grower)
    return grower
