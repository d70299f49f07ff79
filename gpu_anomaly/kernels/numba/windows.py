"""Fused CPU kernel for the four view distances that `SeriesModel` defines.

Rows are processed one tile at a time. A tile holds `_TILE_BLOCKS` blocks of `n_sensors` columns,
each with `_TILE_ROWS` rows. Integer arguments such as `source`, `target` and `view` are offsets
into `tiles`, and `count` is the number of rows padded to whole SIMD vectors.
"""

from typing import Protocol

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    add,
    count_lanes,
    divide,
    equal,
    find_lowest_bit,
    fma,
    inline_kernel,
    kernel,
    load,
    load_scalar,
    maximum,
    replace_nan,
    splat,
    store,
    sub,
)
from gpu_anomaly.kernels.numba.tiles import as_read_only

_BASELINE_WINDOW = 8
_SHORT_WINDOW = 4
_HALO_ROWS = 32  # Leading rows of a tile that serve only as lookback.
_TILE_ROWS = 320
_COLUMN_PADDING = 16  # Zeros before each tile column, which stand for the rows before the first.
_STRIDE = _COLUMN_PADDING + _TILE_ROWS + 8
_TILE_BLOCKS = 4
_SCRATCH_COLUMNS = 4  # They follow the blocks, and are followed by one SIMD vector per sensor.
_MAX_TILE_SUM_OF_SQUARES = 1e100  # Larger input falls back to the portable code, which clamps it.
_MAX_INCOMPLETE_TILE_SUM_OF_SQUARES = 1e10
# Overflows to infinity when multiplied by 3 or more, the missing count that invalidates a baseline.
_MISSING_COUNT_OVERFLOW = np.finfo(float).max / 2.5


class ViewParameters(Protocol):
    """The attributes of a `SeriesModel` that the kernel reads."""

    @property
    def centers(self) -> np.ndarray: ...
    @property
    def range_centers(self) -> np.ndarray: ...
    @property
    def inverse_range_limits(self) -> np.ndarray: ...
    @property
    def nonstationary_projection(self) -> np.ndarray: ...
    @property
    def precision_factors(self) -> np.ndarray: ...
    @property
    def precisions(self) -> np.ndarray: ...
    @property
    def thresholds(self) -> np.ndarray: ...
    @property
    def max_row_distance(self) -> float: ...
    @property
    def long_window(self) -> int: ...


def compute_view_scores(
    residuals: np.ndarray, bounds: np.ndarray, series: ViewParameters
) -> np.ndarray | None:
    """Return the maximum view score of each row, or None if a value is too large.

    `residuals` has shape (n_sensors, n_rows). `bounds` holds 0, the index of the first row after
    each outage, and `n_rows`.
    """
    n_sensors, n_rows = residuals.shape
    out = np.empty(n_rows)
    tiles = simd.allocate_aligned(
        (_TILE_BLOCKS * n_sensors + _SCRATCH_COLUMNS) * _STRIDE + _COLUMN_PADDING * (n_sensors + 1),
        np.float64,
    )
    tiles[:] = 0
    vectors = np.vstack([series.centers, series.range_centers, series.inverse_range_limits])
    parameters = (
        vectors,
        series.nonstationary_projection,
        series.precision_factors,
        series.precisions,
        1 / series.thresholds,
    )
    arrays = map(as_read_only, (residuals, bounds, *parameters))
    scratch = (np.empty((3, n_sensors), np.int64), np.empty((n_sensors, n_sensors + 1)))
    return (
        out
        if _score_tiles(*arrays, series.max_row_distance, series.long_window, tiles, *scratch, out)
        else None
    )


@kernel
def _compute_tile_distances(
    tiles: np.ndarray, view: int, factor: np.ndarray, target: int, count: int
) -> None:
    """Write the squared distances of `view` to `target`. `factor` is upper triangular."""
    n_sensors = len(factor)
    step = count_lanes(tiles)
    for t in range(0, count, 4 * step):
        s0 = s1 = s2 = s3 = splat(tiles, 0)
        for i in range(n_sensors):
            w0 = w1 = w2 = w3 = splat(tiles, 0)
            for j in range(i, n_sensors):
                coefficient = splat(tiles, load_scalar(factor, i * n_sensors + j))
                source = view + j * _STRIDE + t
                w0 = fma(coefficient, load(tiles, source), w0)
                w1 = fma(coefficient, load(tiles, source + step), w1)
                w2 = fma(coefficient, load(tiles, source + 2 * step), w2)
                w3 = fma(coefficient, load(tiles, source + 3 * step), w3)
            s0 = fma(w0, w0, s0)
            s1 = fma(w1, w1, s1)
            s2 = fma(w2, w2, s2)
            s3 = fma(w3, w3, s3)
        store(tiles, target + t, s0)
        store(tiles, target + t + step, s1)
        store(tiles, target + t + 2 * step, s2)
        store(tiles, target + t + 3 * step, s3)


@inline_kernel
def _update_max_scores(
    tiles: np.ndarray, max_scores: int, source: int, scale: float, count: int
) -> None:
    for t in range(0, count, count_lanes(tiles)):
        score = fma(load(tiles, source + t), splat(tiles, scale), splat(tiles, 0))
        store(tiles, max_scores + t, maximum(score, load(tiles, max_scores + t)))


@kernel
def _sum_lagged_rows(
    tiles: np.ndarray, source: int, target: int, n_sensors: int, n_terms: int, lag: int, count: int
) -> None:
    for column in range(0, n_sensors * _STRIDE, _STRIDE):
        for t in range(column, column + count, count_lanes(tiles)):
            total = load(tiles, source + t)
            for k in range(1, n_terms):
                total = add(total, load(tiles, source + t - k * lag))
            store(tiles, target + t, total)


@inline_kernel
def _sum_baseline(tiles: np.ndarray, row: int) -> object:
    """Return the baseline sums of the SIMD vector of rows at offset `row`."""
    total = load(tiles, row - 1)
    for lag in range(2, _BASELINE_WINDOW + 1):
        total = add(total, load(tiles, row - lag))
    return total


@kernel
def _compute_baselines_with_missing(
    tiles: np.ndarray, source: int, target: int, drifts: np.ndarray, scratch: int, count: int
) -> None:
    """Write each baseline plus its drift to `target`.

    The result is NaN where too many values are missing, or where `target` is already NaN.
    """
    zero = splat(tiles, 0)
    missing_flags = scratch + _STRIDE
    for j in range(len(drifts)):
        for t in range(0, count, count_lanes(tiles)):
            residual = load(tiles, source + j * _STRIDE + t)
            store(tiles, scratch + t, replace_nan(residual, zero))
            store(tiles, missing_flags + t, replace_nan(fma(residual, zero, zero), splat(tiles, 1)))
        for t in range(0, count, count_lanes(tiles)):
            n_missing = _sum_baseline(tiles, missing_flags + t)
            mean = divide(
                _sum_baseline(tiles, scratch + t), sub(splat(tiles, _BASELINE_WINDOW), n_missing)
            )
            # 0 * inf and 0 * NaN are NaN, which marks the baseline as missing without a branch.
            invalid = fma(
                n_missing,
                splat(tiles, _MISSING_COUNT_OVERFLOW),
                load(tiles, target + j * _STRIDE + t),
            )
            mean = fma(invalid, zero, add(mean, splat(tiles, drifts[j])))
            store(tiles, target + j * _STRIDE + t, mean)


@inline_kernel
def _compute_changes(
    tiles: np.ndarray, residuals: int, baselines: int, target: int, n_sensors: int, count: int
) -> None:
    for column in range(0, n_sensors * _STRIDE, _STRIDE):
        for t in range(0, count, count_lanes(tiles)):
            change = sub(load(tiles, residuals + column + t), load(tiles, baselines + column + t))
            store(tiles, target + column + t, change if t >= _BASELINE_WINDOW else splat(tiles, 0))


@inline_kernel
def _solve_in_place(system: np.ndarray, size: int) -> None:
    """Solve a positive definite system of `size` equations. Column `size` receives the solution."""
    for i in range(size):
        for k in range(i + 1, size):
            multiplier = system[i, k] / system[i, i]
            for j in range(k, size + 1):
                system[k, j] -= multiplier * system[i, j]
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            system[i, size] -= system[i, k] * system[k, size]
        system[i, size] /= system[i, i]


@inline_kernel
def _get_missing_bits(tiles: np.ndarray, offset: int) -> int:
    values = load(tiles, offset)
    return ~equal(values, values) & ((1 << count_lanes(tiles)) - 1)


@kernel
def _impute_tile(
    tiles: np.ndarray,
    view: int,
    mask: int,
    precision: np.ndarray,
    missing_table: np.ndarray,
    system: np.ndarray,
    count: int,
) -> None:
    """Replace the cells of `view` that are NaN in `mask` with their conditional means.

    `missing_table` is scratch space. For the current SIMD vector of rows, its row 1 lists the
    sensors with a missing value and its row 2 their lanes as bit masks. Row 0 lists the entries
    that are missing in a single lane.
    """
    n_sensors = len(precision)
    zero = splat(tiles, 0)
    for start in range(0, count, count_lanes(tiles)):
        n_affected = any_bits = multiple_bits = 0
        for j in range(n_sensors):
            bits = _get_missing_bits(tiles, mask + j * _STRIDE + start)
            missing_table[1, np.uintp(n_affected)] = j
            missing_table[2, np.uintp(n_affected)] = bits
            n_affected += bits != 0
            multiple_bits |= any_bits & bits
            any_bits |= bits
        for i in range(n_affected):
            offset = load_scalar(missing_table, n_sensors + i) * _STRIDE + start
            masked = fma(load(tiles, mask + offset), zero, load(tiles, view + offset))
            store(tiles, view + offset, replace_nan(masked, zero))
        # Compute precision @ row for the affected sensors, which suffices for one missing value.
        gradients = (
            _COLUMN_PADDING + _TILE_BLOCKS * n_sensors * _STRIDE + _SCRATCH_COLUMNS * _STRIDE
        )
        for i in range(n_affected):
            row = load_scalar(missing_table, n_sensors + i) * n_sensors
            even = odd = zero
            for j in range(0, n_sensors - 1, 2):
                cell = view + j * _STRIDE + start
                even = fma(splat(tiles, load_scalar(precision, row + j)), load(tiles, cell), even)
                odd = fma(
                    splat(tiles, load_scalar(precision, row + j + 1)),
                    load(tiles, cell + _STRIDE),
                    odd,
                )
            if n_sensors % 2:
                last = load(tiles, view + (n_sensors - 1) * _STRIDE + start)
                even = fma(splat(tiles, load_scalar(precision, row + n_sensors - 1)), last, even)
            store(tiles, gradients + i * count_lanes(tiles), add(even, odd))
        for i in range(n_affected):
            j = load_scalar(missing_table, n_sensors + i)
            bits = load_scalar(missing_table, 2 * n_sensors + i) & ~multiple_bits
            while bits:
                lane = find_lowest_bit(bits)
                bits &= bits - 1
                gradient = load_scalar(tiles, gradients + i * count_lanes(tiles) + lane)
                diagonal = load_scalar(precision, j * n_sensors + j)
                tiles[view + j * _STRIDE + start + lane] = -gradient / diagonal
        while multiple_bits:
            lane = find_lowest_bit(multiple_bits)
            multiple_bits &= multiple_bits - 1
            n_missing = 0
            for i in range(n_affected):
                missing_table[0, np.uintp(n_missing)] = i
                n_missing += load_scalar(missing_table, 2 * n_sensors + i) >> lane & 1
            if n_missing == n_sensors:
                continue
            for i in range(n_missing):
                row = (
                    load_scalar(missing_table, n_sensors + load_scalar(missing_table, i))
                    * n_sensors
                )
                system[i, n_missing] = -load_scalar(
                    tiles, gradients + load_scalar(missing_table, i) * count_lanes(tiles) + lane
                )
                for k in range(i, n_missing):
                    sensor = load_scalar(missing_table, n_sensors + load_scalar(missing_table, k))
                    system[i, k] = load_scalar(precision, row + sensor)
            _solve_in_place(system, n_missing)
            for i in range(n_missing):
                sensor = load_scalar(missing_table, n_sensors + load_scalar(missing_table, i))
                tiles[view + sensor * _STRIDE + start + lane] = system[i, n_missing]


@kernel
def _compute_changes_with_missing(
    tiles: np.ndarray,
    drifts: np.ndarray,
    precision: np.ndarray,
    missing_table: np.ndarray,
    system: np.ndarray,
    count: int,
) -> None:
    """Compute the changes (block 1) from the residuals (block 0), overwriting blocks 2 and 3."""
    n_sensors = len(drifts)
    residuals = _COLUMN_PADDING
    changes = residuals + n_sensors * _STRIDE
    filled = changes + n_sensors * _STRIDE
    baselines = filled + n_sensors * _STRIDE
    scratch = baselines + n_sensors * _STRIDE
    for column in range(0, n_sensors * _STRIDE, _STRIDE):
        for t in range(0, count, count_lanes(tiles)):
            store(tiles, baselines + column + t, splat(tiles, 0))
    _compute_baselines_with_missing(tiles, residuals, baselines, drifts, scratch, count)
    _compute_changes(tiles, residuals, baselines, changes, n_sensors, count)
    _impute_tile(tiles, changes, changes, precision, missing_table, system, count)
    for column in range(0, n_sensors * _STRIDE, _STRIDE):
        for t in range(column, column + count, count_lanes(tiles)):
            residual = load(tiles, residuals + t)
            imputed = add(load(tiles, baselines + t), load(tiles, changes + t))
            store(
                tiles,
                filled + t,
                replace_nan(residual, imputed) if t >= column + _BASELINE_WINDOW else residual,
            )
    _compute_baselines_with_missing(tiles, filled, baselines, drifts, scratch, count)
    _compute_changes(tiles, residuals, baselines, changes, n_sensors, count)


@kernel
def _load_tile(
    tiles: np.ndarray,
    residuals: np.ndarray,
    first: int,
    tile_rows: int,
    vectors: np.ndarray,
    count: int,
) -> tuple[float, bool]:
    """Load `tile_rows` residuals into block 0 and their changes into block 1.

    The last scratch column receives the range scores. Returns the sum of squares of the residuals,
    and whether any is missing.
    """
    n_sensors, n_rows = residuals.shape
    step = count_lanes(tiles)
    zero = sum_of_squares = total = splat(tiles, 0)
    max_scores = _COLUMN_PADDING + (_TILE_BLOCKS * n_sensors + _SCRATCH_COLUMNS - 1) * _STRIDE
    for t in range(0, count, step):
        store(tiles, max_scores + t, zero)
    for j in range(n_sensors):
        column = _COLUMN_PADDING + j * _STRIDE
        for t in range(0, tile_rows - tile_rows % step, step):
            store(tiles, column + t, load(residuals, j * n_rows + first + t))
        for t in range(tile_rows - tile_rows % step, count):
            tiles[column + t] = residuals[j, first + t] if t < tile_rows else 0
        drift = splat(tiles, vectors[0, j])
        range_center = splat(tiles, vectors[2, j])
        inverse_limit = splat(tiles, vectors[3, j])
        for t in range(0, count, step):
            residual = load(tiles, column + t)
            change = sub(
                residual,
                fma(_sum_baseline(tiles, column + t), splat(tiles, 1 / _BASELINE_WINDOW), drift),
            )
            store(
                tiles, column + n_sensors * _STRIDE + t, change if t >= _BASELINE_WINDOW else zero
            )
            excess = fma(sub(residual, range_center), inverse_limit, zero)
            store(
                tiles,
                max_scores + t,
                maximum(fma(excess, excess, zero), load(tiles, max_scores + t)),
            )
            sum_of_squares = add(sum_of_squares, replace_nan(fma(residual, residual, zero), zero))
            total = add(total, residual)
    return simd.reduce_sum(sum_of_squares), np.isnan(simd.reduce_sum(total))


@kernel
def _compute_row_view(
    tiles: np.ndarray, centers: np.ndarray, projection: np.ndarray, count: int
) -> None:
    """Compute the row view (block 2) from the residuals (block 0) and the changes (block 1)."""
    n_sensors = len(projection)
    for i in range(n_sensors):
        row = _COLUMN_PADDING + (2 * n_sensors + i) * _STRIDE
        for t in range(0, count, count_lanes(tiles)):
            residual = load(tiles, _COLUMN_PADDING + i * _STRIDE + t)
            store(tiles, row + t, sub(residual, splat(tiles, centers[i])))
        for j in range(n_sensors):
            if projection[i, j]:
                weight = splat(tiles, projection[i, j])
                other = _COLUMN_PADDING + j * _STRIDE
                for t in range(0, count, count_lanes(tiles)):
                    negative_baseline = sub(
                        load(tiles, other + n_sensors * _STRIDE + t), load(tiles, other + t)
                    )
                    store(tiles, row + t, fma(weight, negative_baseline, load(tiles, row + t)))


@kernel
def _score_tiles(
    residuals: np.ndarray,
    bounds: np.ndarray,
    vectors: np.ndarray,
    projection: np.ndarray,
    factors: np.ndarray,
    precisions: np.ndarray,
    inverse_thresholds: np.ndarray,
    max_row_distance: float,
    long_window: int,
    tiles: np.ndarray,
    missing_table: np.ndarray,
    system: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Write the scores to `out`. Returns False if a value is too large.

    The rows of `vectors` are the change centers, the row centers, the range centers and the inverse
    range limits.
    """
    n_sensors = len(residuals)
    # Reuses the block of the residuals once they are no longer needed.
    long_sums = _COLUMN_PADDING
    changes = short_sums = _COLUMN_PADDING + n_sensors * _STRIDE
    rows = changes + n_sensors * _STRIDE
    mask = rows + n_sensors * _STRIDE
    max_scores = mask + (n_sensors + _SCRATCH_COLUMNS - 1) * _STRIDE
    distances = max_scores - _STRIDE
    for k in range(len(bounds) - 1):
        start = bounds[k]
        while start < bounds[k + 1]:
            first = max(start - _HALO_ROWS, bounds[k])
            tile_rows = min(_TILE_ROWS, bounds[k + 1] - first)
            count = tile_rows + -tile_rows % (4 * count_lanes(tiles))
            sum_of_squares, has_missing = _load_tile(
                tiles, residuals, first, tile_rows, vectors, count
            )
            max_sum = (
                _MAX_INCOMPLETE_TILE_SUM_OF_SQUARES if has_missing else _MAX_TILE_SUM_OF_SQUARES
            )
            if not sum_of_squares < max_sum:
                return False
            if has_missing:
                _compute_changes_with_missing(
                    tiles, vectors[0], precisions[0], missing_table, system, count
                )
            _compute_row_view(tiles, vectors[1], projection, count)
            if has_missing:
                _sum_lagged_rows(tiles, rows, mask, n_sensors, 1, 0, count)
            for view, source in enumerate((changes, rows)):
                if has_missing:
                    _impute_tile(
                        tiles, source, source, precisions[view], missing_table, system, count
                    )
                _compute_tile_distances(tiles, source, factors[view], distances, count)
                _update_max_scores(tiles, max_scores, distances, inverse_thresholds[view], count)
            for t in range(tile_rows):
                if load_scalar(tiles, distances + t) > max_row_distance:
                    for j in range(n_sensors):
                        tiles[rows + j * _STRIDE + t] *= np.sqrt(
                            max_row_distance / tiles[distances + t]
                        )
            _sum_lagged_rows(tiles, rows, short_sums, n_sensors, _SHORT_WINDOW, 1, count)
            _sum_lagged_rows(
                tiles,
                short_sums,
                long_sums,
                n_sensors,
                long_window // _SHORT_WINDOW,
                _SHORT_WINDOW,
                count,
            )
            for view, source in enumerate((short_sums, long_sums), 2):
                if has_missing:
                    _impute_tile(
                        tiles, source, mask, precisions[view], missing_table, system, count
                    )
                _compute_tile_distances(tiles, source, factors[view], distances, count)
                _update_max_scores(tiles, max_scores, distances, inverse_thresholds[view], count)
            for t in range(start - first, tile_rows):
                out[first + t] = load_scalar(tiles, max_scores + t)
            start = first + tile_rows
    return True
