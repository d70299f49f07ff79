"""Impute missing values under a mixture, in float64, with one component per lane."""

from functools import cached_property

import numpy as np

from gpu_anomaly.kernels.array_api.mixtures import ImputationKernel
from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.mixture_tables import (
    TILE_ROWS,
    UNROLL_ROWS,
    BlockLayout,
    ComponentPacker,
    argsort_by_mixture,
    get_codes_and_mixture_ids,
    get_strip_offset,
    read_levels,
    select_tile_rows,
    sum_level_pairs,
    write_block_sums,
)
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    allocate_vectors,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load,
    load_scalar,
    multiply,
    splat,
    store,
    store_scalar,
    sub,
    sum_strided_lanes,
)
from gpu_anomaly.kernels.numba.tiles import load_input_value, to_kernel_input
from gpu_anomaly.kernels.specs import IMPUTATION_CLIP, ImputationSpec, MixtureBatch
from gpu_anomaly.utils.devices import Device
from gpu_anomaly.utils.typing import FloatType

_MAX_MISSING_PER_ROW = 128  # Rows with more missing values use the portable LAPACK solver.
# 2^16 / golden ratio, which distributes missingness patterns over 16 bits.
_PATTERN_HASH_MULTIPLIER = 40503


class NumbaImputationKernel:
    """Imputes missing values with their conditional means under the best component.

    Rows are sorted by missingness pattern, so that consecutive rows share one factorization.
    """

    def __init__(self, spec: ImputationSpec, device: Device, dtype: FloatType) -> None:
        self.spec = spec
        self.device = device
        self.dtype = dtype
        mixtures = spec.mixtures
        packer = ComponentPacker(mixtures, len(mixtures.numeric_features), True, np.float64)
        tril_rows, tril_columns = np.tril_indices(len(mixtures.numeric_features))
        self.parameters = (
            packer.layout,
            packer.block_starts,
            mixtures.level_starts,
            np.ascontiguousarray(spec.terms),
            packer.pack_columns(mixtures.tables.columns),
            packer.pack_entries(mixtures.tables.pairs),
            packer.pack_offsets(mixtures),
            packer.pack_entries(spec.precisions[:, tril_rows, tril_columns].T),
            float(np.finfo(dtype).max),
        )

    def impute(self, batch: MixtureBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return an imputed copy of the numeric columns and each row's missing-value cost."""
        n_rows = len(batch)
        imputed = np.empty(batch.numbers.shape, self.dtype)
        costs = np.zeros(n_rows, self.dtype)
        missing_counts = np.empty(n_rows, np.int32)
        pattern_hashes = np.empty(n_rows, np.uint16)
        _copy_and_hash_missing(
            *to_kernel_input(batch.numbers), imputed, missing_counts, pattern_hashes
        )
        codes, mixture_ids = get_codes_and_mixture_ids(batch)
        if len(fallback := np.flatnonzero(missing_counts > _MAX_MISSING_PER_ROW)):
            fallback_batch = batch.select_rows(fallback, imputed[fallback])
            imputed[fallback], costs[fallback] = self._portable.impute(fallback_batch)
            missing_counts[fallback] = 0
        order = np.flatnonzero(missing_counts > 0)
        order = order[np.argsort(pattern_hashes[order], kind="stable")]
        if len(mixture_ids):
            n_mixtures = len(self.spec.mixtures.component_counts)
            order = order[argsort_by_mixture(mixture_ids[order], n_mixtures)]
        if len(order):
            max_missing = int(missing_counts.max())
            _impute_rows(imputed, codes, mixture_ids, order, max_missing, *self.parameters, costs)
        return imputed, costs

    @cached_property
    def _portable(self) -> ImputationKernel:
        return ImputationKernel(self.spec, self.device, self.dtype)


@kernel
def _copy_and_hash_missing(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    copy: np.ndarray,
    missing_counts: np.ndarray,
    pattern_hashes: np.ndarray,
) -> None:
    """Copy `rows`, count the NaNs in each row, and hash their column indices."""
    n_rows, n_dims = copy.shape
    for row in range(n_rows):
        count = pattern_hash = 0
        for column in range(n_dims):
            value = load_input_value(rows, column_offsets, row, column)
            store_scalar(copy, row * n_dims + column, value)
            count += value != value
            pattern_hash += (value != value) * ((column + 1) ** 2 * _PATTERN_HASH_MULTIPLIER >> 3)
        store_scalar(missing_counts, row, count)
        store_scalar(pattern_hashes, row, pattern_hash)


@inline_kernel
def _read_incomplete_row(
    rows: np.ndarray,
    row: int,
    terms: np.ndarray,
    mixture: int,
    i: int,
    points: np.ndarray,
    missing: np.ndarray,
) -> int:
    """Scale `rows[row]` into row `i` of `points`, with 0 in place of NaN.

    Writes the column indices of the NaNs to row `i` of `missing`, and returns their count.
    """
    n_dims = rows.shape[1]
    n_missing = 0
    for column in range(n_dims):
        value = np.float64(load_scalar(rows, row * n_dims + column))
        shift = load_scalar(terms, 4 * mixture * n_dims + column)
        inverse_scale = load_scalar(terms, (4 * mixture + 2) * n_dims + column)
        scaled = (value - shift) * inverse_scale
        scaled = simd.minimum(simd.maximum(scaled, -IMPUTATION_CLIP), IMPUTATION_CLIP)
        store_scalar(points, i * n_dims + column, scaled if value == value else 0.0)
        store_scalar(missing, i * n_dims + n_missing, column)
        n_missing += value != value
    return n_missing


@inline_kernel
def _factorize_precision(
    precisions: np.ndarray,
    base: int,
    width: int,
    missing: np.ndarray,
    start: int,
    n_missing: int,
    out: np.ndarray,
) -> None:
    """Compute the L D L' factorization of the precision submatrix of the missing columns.

    `out` receives a packed lower triangle with -L below the diagonal and 1 / D on it. The
    `n_missing` vectors after the triangle are scratch space.
    """
    n_lanes = count_lanes(out)
    scratch = (n_missing * (n_missing + 1) >> 1) * n_lanes
    for a in range(n_missing):
        column = load_scalar(missing, start + a)
        row_a = (a * (a + 1) >> 1) * n_lanes
        source = base + (column * (column + 1) >> 1)
        pivot = load(precisions, (source + column) * width)
        for b in range(a):
            row_b = (b * (b + 1) >> 1) * n_lanes
            entry = load(precisions, (source + load_scalar(missing, start + b)) * width)
            for c in range(0, b * n_lanes, n_lanes):
                entry = fma(load(out, scratch + c), load(out, row_b + c), entry)
            store(out, scratch + b * n_lanes, entry)
            ratio = multiply(sub(splat(out, 0), entry), load(out, row_b + b * n_lanes))
            store(out, row_a + b * n_lanes, ratio)
            pivot = fma(entry, ratio, pivot)
        store(out, row_a + a * n_lanes, simd.divide(splat(out, 1), pivot))


@inline_kernel
def _compute_lanewise_dot(
    whitened: np.ndarray, offset: int, table: np.ndarray, start: int, stride: int, n_strips: int
) -> SimdVector:
    """Return the lane-wise dot product of a whitened row and table strips `stride` apart."""
    n_lanes = count_lanes(whitened)
    first = second = splat(whitened, 0)
    for strip in range(n_strips):
        row_offset = offset + strip * 2 * n_lanes
        table_offset = start + strip * stride
        first = fma(load(whitened, row_offset), load(table, table_offset), first)
        second = fma(
            load(whitened, row_offset + n_lanes), load(table, table_offset + n_lanes), second
        )
    return simd.add(first, second)


@inline_kernel
def _back_substitute(factors: np.ndarray, n_missing: int, solution: np.ndarray) -> None:
    """Complete `solution` in place, using the triangle from `_factorize_precision`."""
    n_lanes = count_lanes(solution)
    for a in range(n_missing - 1, 0, -1):
        solved = load(solution, a * n_lanes)
        row_a = (a * (a + 1) >> 1) * n_lanes
        for b in range(0, a * n_lanes, n_lanes):
            store(solution, b, fma(load(factors, row_a + b), solved, load(solution, b)))


@kernel
def _impute_rows(
    rows: np.ndarray,
    codes: np.ndarray,
    mixture_ids: np.ndarray,
    order: np.ndarray,
    max_missing: int,
    layout: BlockLayout,
    block_starts: np.ndarray,
    level_starts: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    pairs: np.ndarray,
    offsets: np.ndarray,
    precisions: np.ndarray,
    max_value: float,
    costs: np.ndarray,
) -> None:
    """Impute the rows listed in `order` in place, and write their costs to `costs`.

    A row with the same missingness pattern as the previous row reuses its factorization.
    """
    n_rows = len(order)
    n_dims = layout.n_numeric
    n_lanes = count_lanes(columns)
    width = layout.width
    tile_rows = min(TILE_ROWS, -(-n_rows // UNROLL_ROWS) * UNROLL_ROWS)
    row_size = layout.n_strips * 2 * n_lanes
    whitened = allocate_vectors(tile_rows * layout.n_strips * 2, columns)
    base_scores = allocate_vectors(tile_rows, columns)
    factors = allocate_vectors(max_missing * (max_missing + 3) // 2, columns)
    gradients = allocate_vectors(max_missing, columns)
    solution = allocate_vectors(max_missing, columns)
    points = np.zeros(tile_rows * n_dims)
    values = np.zeros(tile_rows * n_dims)
    best_scores = np.zeros(tile_rows)
    row_indices = np.zeros(TILE_ROWS, np.int64)
    levels = np.zeros(layout.n_categories * TILE_ROWS, np.int64)
    missing = np.zeros(tile_rows * n_dims + 1, np.int64)
    missing_counts = np.zeros(TILE_ROWS, np.int64)
    is_repeat = np.zeros(TILE_ROWS, np.int64)
    stride = layout.n_terms * 2 * n_lanes
    span_bits = simd.find_lowest_bit(layout.skip_per_strip)
    n_done = 0
    while n_done < n_rows:
        count, mixture = select_tile_rows(
            order, mixture_ids, n_done, n_rows, TILE_ROWS, row_indices
        )
        n_done += count
        read_levels(codes, level_starts, row_indices, count, levels)
        for i in range(count):
            n_missing = _read_incomplete_row(
                rows, load_scalar(row_indices, i), terms, mixture, i, points, missing
            )
            is_same_pattern = i > 0 and n_missing == load_scalar(missing_counts, i - 1)
            for a in range(i * n_dims, i * n_dims + n_missing):
                is_same_pattern = is_same_pattern and load_scalar(missing, a) == load_scalar(
                    missing, a - n_dims
                )
                store_scalar(values, a, 0.0)
            store_scalar(missing_counts, i, n_missing)
            store_scalar(is_repeat, i, is_same_pattern)
            store_scalar(best_scores, i, np.inf)
        for block in range(
            load_scalar(block_starts, mixture), load_scalar(block_starts, mixture + 1)
        ):
            write_block_sums(points, n_dims, levels, count, columns, block, layout, whitened)
            for i in range(0, count, UNROLL_ROWS):
                initial = load(offsets, block * n_lanes)
                pair_sums = sum_level_pairs(levels, i, pairs, block, initial, layout)
                store(base_scores, i * n_lanes, pair_sums[0])
                store(base_scores, (i + 1) * n_lanes, pair_sums[1])
                store(base_scores, (i + 2) * n_lanes, pair_sums[2])
                store(base_scores, (i + 3) * n_lanes, pair_sums[3])
            base = get_strip_offset(columns, block, 0, layout)
            for i in range(count):
                n_missing = load_scalar(missing_counts, i)
                row_offset = i * row_size
                if not load_scalar(is_repeat, i):
                    precision_base = block * (n_dims * (n_dims + 1) >> 1)
                    _factorize_precision(
                        precisions, precision_base, width, missing, i * n_dims, n_missing, factors
                    )
                squares = _compute_lanewise_dot(
                    whitened, row_offset, whitened, row_offset, 2 * n_lanes, layout.n_strips
                )
                squares = sum_strided_lanes(squares, width)
                for a in range(n_missing):
                    column = load_scalar(missing, i * n_dims + a)
                    row_a = (a * (a + 1) >> 1) * n_lanes
                    start = base + column * 2 * n_lanes
                    n_strips = (column >> span_bits) + 1
                    gradient = _compute_lanewise_dot(
                        whitened, row_offset, columns, start, stride, n_strips
                    )
                    gradient = sum_strided_lanes(gradient, width)
                    for b in range(0, a * n_lanes, n_lanes):
                        gradient = fma(load(factors, row_a + b), load(gradients, b), gradient)
                    update = multiply(gradient, load(factors, row_a + a * n_lanes))
                    store(gradients, a * n_lanes, gradient)
                    store(solution, a * n_lanes, update)
                    squares = sub(squares, multiply(gradient, update))
                scores = fma(squares, splat(whitened, 0.5), load(base_scores, i * n_lanes))
                if simd.less(scores, splat(whitened, load_scalar(best_scores, i))) & (
                    (1 << width) - 1
                ):
                    scores = simd.minimum(scores, splat(whitened, np.inf))
                    store_scalar(best_scores, i, simd.reduce_min(scores))
                    lane = simd.find_lowest_bit(
                        simd.equal(scores, splat(whitened, load_scalar(best_scores, i)))
                    )
                    _back_substitute(factors, n_missing, solution)
                    for a in range(n_missing):
                        store_scalar(
                            values, i * n_dims + a, -load_scalar(solution, a * n_lanes + lane)
                        )
        for i in range(count):
            row = load_scalar(row_indices, i)
            cost = 0.0
            for a in range(i * n_dims, i * n_dims + load_scalar(missing_counts, i)):
                term = 4 * mixture * n_dims + load_scalar(missing, a)
                value = load_scalar(terms, term) + load_scalar(values, a) * load_scalar(
                    terms, term + n_dims
                )
                clipped = min(max(value, -max_value), max_value)
                store_scalar(rows, row * n_dims + load_scalar(missing, a), clipped)
                cost += load_scalar(terms, term + 3 * n_dims)
            store_scalar(costs, row, cost)
