"""Gaussian mixture scoring and imputation, written against the array API.

The Numba and CUDA backends have fused implementations.

Missing values are imputed in a separate pass, and the imputed row is then scored like any other.
Imputation may need float64: when columns have an exact sum, the precision can reach 10^14, and
subtracting a missing value's contribution from the distance would leave only rounding error.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np

from gpu_anomaly.kernels.array_api.primitives import clamp, iter_slices
from gpu_anomaly.kernels.specs import (
    IMPUTATION_CLIP,
    MIN_RELATIVE_LOG_DENSITY,
    ImputationSpec,
    MixtureBatch,
    MixtureSpec,
    ScoreDecreaseSpec,
    count_pairs,
)
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import CPU, Device, get_device
from gpu_anomaly.utils.typing import Array, FloatType
from gpu_anomaly.utils.validation import require_finite

# A missingness pattern that saves more solver work than this, in array elements, gets its own
# call, in which all of its rows share one factorization.
_MIN_PATTERN_WORK = 20_000

PatternSolver = Callable[[Array, Array], Array]
"""Maps row indices (n,) and missing column indices (n or 1, m) to imputed values (n, m)."""

_CPU_TILE_BYTES = 1 << 20  # Every step is a pass over the tile, so it should fit in the cache.
_MAX_LOGADDEXP_SIZE = 512  # Up to this size, one slow NumPy call is faster than eight fast ones.
_MIN_MATMUL_TILE_ROWS = 256  # Keeps the matrix product efficient when there is one mixture.


def impute_by_pattern(
    points: Array,
    missing: Array,
    solve: PatternSolver,
    n_components: int,
    scratch_per_row: int,
    shares_precisions: bool = True,
) -> Array:
    """Impute `points` in place, calling `solve` on rows with equally many missing values.

    Only the mask is transferred to the host, never the values.

    Parameters
    ----------
    points : array of shape (n_rows, n_columns)
        The rows to impute, which are also returned.
    missing : bool array of shape (n_rows, n_columns)
        The cells to impute.
    solve : PatternSolver
        Computes the imputed values of one group of rows.
    n_components : int
        The number of Gaussians that `solve` evaluates per row.
    scratch_per_row : int
        The number of temporary float64 values that `solve` needs per row.
    shares_precisions : bool
        Whether rows with the same missingness pattern have the same precision matrices.
    """
    device = get_device(points)
    xp = device.xp
    n_columns = points.shape[1]
    flat_indices = []
    values = []
    groups = _iter_missing_groups(device.get(missing), n_components, shares_precisions)
    for row_indices, missing_columns in groups:
        n_missing = missing_columns.shape[1]
        has_row_patterns = len(missing_columns) > 1
        pattern_scratch = n_components * n_missing * (n_missing + n_columns) * has_row_patterns
        step = device.memory_budget // (8 * (scratch_per_row + pattern_scratch))
        for row_slice in iter_slices(len(row_indices), step):
            columns = missing_columns[row_slice] if has_row_patterns else missing_columns
            imputed = solve(device.put(row_indices[row_slice]), device.put(columns))
            values.append(xp.reshape(imputed, (-1,)))
            flat_indices.append((row_indices[row_slice, None] * n_columns + columns).ravel())
    if flat_indices:
        points[missing] = device.take(xp.concat(values), np.argsort(np.concatenate(flat_indices)))
    return points


def _iter_missing_groups(
    missing: np.ndarray, n_components: int, shares_precisions: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (row indices, missing column indices) for groups with equally many missing values.

    The column indices have a single row if the whole group shares one pattern.
    """
    missing_counts = missing.sum(axis=1)
    for n_missing in set(missing_counts.tolist()) - {0}:
        rows = np.flatnonzero(missing_counts == n_missing)
        columns = np.nonzero(missing[rows])[1].reshape(-1, n_missing)
        row_work = n_components * n_missing * (n_missing + missing.shape[1])
        if shares_precisions and len(rows) > 1 and len(rows) * row_work > _MIN_PATTERN_WORK:
            keys = np.packbits(missing[rows], axis=1)
            keys = keys.view(f"V{keys.shape[1]}")[:, 0]
            _, pattern_indices, sizes = np.unique(keys, return_inverse=True, return_counts=True)
            is_frequent = (sizes - 1) * row_work > _MIN_PATTERN_WORK
            order = np.argsort(pattern_indices, kind="stable")
            ends = np.cumsum(sizes)
            for end, size in zip(ends[is_frequent], sizes[is_frequent], strict=True):
                members = order[end - size : end]
                yield rows[members], columns[members[:1]]
            is_remaining = ~is_frequent[pattern_indices]
            rows = rows[is_remaining]
            columns = columns[is_remaining]
        if len(rows):
            yield rows, columns


def solve_conditional_means(scores: Array, gradients: Array, precisions: Array) -> Array:
    """Return the m missing values of each of n rows that minimize its score over k components.

    A linear solve preserves an exact sum among columns, which multiplying by an inverse would not.

    Parameters
    ----------
    scores : array of shape (n, k)
        Each component's score, with the missing values set to 0.
    gradients : array of shape (n, k, m)
        The gradients of `scores` with respect to the missing values.
    precisions : array of shape (n or 1, k, m, m)
        The precision submatrices of the missing columns.

    Returns
    -------
    array of shape (n, m)
    """
    xp = get_device(scores).xp
    if gradients.shape[2] == 1:
        steps = gradients / precisions[..., 0]
    elif precisions.shape[0] == 1:
        steps = xp.linalg.solve(precisions[0, ...], xp.permute_dims(gradients, (1, 2, 0)))
        steps = xp.permute_dims(steps, (2, 0, 1))
    else:
        steps = xp.linalg.solve(precisions, gradients[..., None])[..., 0]
    best_components = xp.argmin(scores - 0.5 * xp.sum(steps * gradients, axis=2), axis=1)
    return -xp.take_along_axis(steps, best_components[:, None, None], axis=1)[:, 0, :]


def combine_component_scores(scores: Array) -> Array:
    """Return -log(sum(exp(-scores))) along axis 1. It is +inf where all scores of a row are."""
    xp = get_device(scores).xp
    if scores.shape[1] == 1:
        return scores[:, 0]
    if xp is np and scores.size <= _MAX_LOGADDEXP_SIZE:
        return -np.logaddexp.reduce(-scores, axis=1)
    minima = xp.min(scores, axis=1, keepdims=True)
    log_ratios = xp.minimum(minima, xp.finfo(minima.dtype).max) - scores
    return minima[:, 0] - xp.log(
        xp.sum(xp.exp(xp.maximum(log_ratios, MIN_RELATIVE_LOG_DENSITY)), axis=1)
    )


def gather_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices]` for N-D `indices`, which the array API's `take` does not accept."""
    if isinstance(table, np.ndarray):
        return table.take(indices, axis=0)
    xp = get_device(table).xp
    rows = xp.take(table, xp.reshape(indices, (-1,)), axis=0)
    return xp.reshape(rows, (*indices.shape, *table.shape[1:]))


class _TermTableKernel:
    """Base class of kernels that sum each row's terms in a lookup table.

    `table` has shape (n_terms, n_components, n_outputs). `LookupTables` defines the terms.
    """

    def __init__(
        self, spec: MixtureSpec, table: np.ndarray, device: Device, dtype: FloatType
    ) -> None:
        self.spec = spec
        self.device = device
        self.n_numeric = len(spec.numeric_features)
        self.n_components = len(spec.offsets)
        self.n_outputs = table.shape[2]
        self.table = device.put(table.reshape(len(table), -1), dtype)
        self.numeric_table = self.table[: self.n_numeric, :]
        self.level_table = self.table[self.n_numeric :, :]
        self.intercepts = self.table[-1, :]
        self.level_starts = device.put(spec.level_starts)
        # A product with ones is faster than `sum` along a short axis.
        self.category_ones = device.put(np.ones(len(spec.level_starts)), dtype)
        if len(spec.component_counts) > 1:
            self.component_starts = device.put(spec.component_starts)
            self.component_counts = device.put(spec.component_counts)
            self.local_indices = device.put(np.arange(spec.max_components))
            self.numeric_terms = device.put(np.arange(self.n_numeric))

    def iter_tiles(self, batch: MixtureBatch) -> Iterable[tuple[slice, MixtureBatch]]:
        n_rows = len(batch)
        if 0 < n_rows <= self._tile_rows and not isinstance(batch.numbers, ColumnarArray):
            return [(slice(None), batch)]
        return ((row_slice, batch[row_slice]) for row_slice in iter_slices(n_rows, self._tile_rows))

    @cached_property
    def _tile_rows(self) -> int:
        spec = self.spec
        n_categories = len(spec.level_starts)
        is_single = len(spec.component_counts) == 1
        n_terms = n_categories + 2 + (0 if is_single else self.n_numeric)
        component_values = n_terms * self.n_outputs + count_pairs(n_categories) + 4
        row_bytes = 8 * spec.max_components * component_values
        max_rows = self.device.memory_budget // row_bytes
        if self.device is not CPU:
            return max_rows
        return min(max_rows, max(_CPU_TILE_BYTES // row_bytes, is_single * _MIN_MATMUL_TILE_ROWS))

    def select_by_mixture(self, values: Array, batch: MixtureBatch) -> Array:
        """Index per-mixture `values` by each row's mixture, or return one row to broadcast."""
        if batch.mixture_indices is None or values.shape[0] == 1:
            return values[:1, ...]
        return gather_rows(values, batch.mixture_indices)

    def get_component_indices(self, batch: MixtureBatch) -> Array | None:
        """Return each row's components, with shape (n_rows, max_components).

        A shorter mixture repeats its last component. The result is None if there is one mixture.
        """
        if len(self.spec.component_counts) == 1:
            return None
        xp = self.device.xp
        counts = self.select_by_mixture(self.component_counts, batch)[:, None]
        starts = self.select_by_mixture(self.component_starts, batch)[:, None]
        indices = starts + xp.minimum(self.local_indices, counts - 1)
        return xp.broadcast_to(indices, (len(batch), self.spec.max_components))

    def get_level_indices(self, batch: MixtureBatch) -> Array | None:
        """Return the codes as indices among the levels of all categories, or None if none exist."""
        if batch.codes is None or not batch.codes.shape[1]:
            return None
        return self.device.xp.maximum(batch.codes, 0) + self.level_starts

    def sum_terms(self, points: Array, levels: Array | None, components: Array | None) -> Array:
        """Return the sum of each row's terms, with shape (n_rows, max_components, n_outputs)."""
        xp = self.device.xp
        if components is None:
            sums = points @ self.numeric_table
            sums += self.intercepts
            if levels is not None:
                sums += self.category_ones @ gather_rows(self.level_table, levels)
            return xp.reshape(sums, (points.shape[0], self.n_components, self.n_outputs))
        sums = points[:, None, None, :] @ self.gather_terms(self.numeric_terms[None, :], components)
        sums = sums[:, :, 0, :]
        intercepts = xp.reshape(self.intercepts, (self.n_components, self.n_outputs))
        sums += gather_rows(intercepts, components)
        if levels is not None:
            sums += self.category_ones @ self.gather_terms(levels + self.n_numeric, components)
        return sums

    def gather_terms(self, terms: Array, components: Array) -> Array:
        """Return table entries of shape (n_rows, components per row, terms per row, n_outputs)."""
        flat_shape = (self.table.shape[0] * self.n_components, self.n_outputs)
        flat_table = self.device.xp.reshape(self.table, flat_shape)
        return gather_rows(
            flat_table, terms[:, None, :] * self.n_components + components[:, :, None]
        )


class MixtureKernel(_TermTableKernel):
    """Implements `MixtureSpec`."""

    def __init__(self, spec: MixtureSpec, device: Device, dtype: FloatType) -> None:
        super().__init__(spec, spec.tables.columns, device, dtype)
        n_categories = len(spec.level_starts)
        self.scaling_terms = [device.put(term) for term in spec.numeric_scaling.build_terms(dtype)]
        self.halves = device.put(np.full(self.n_outputs, 0.5), dtype)
        self.pair_ones = device.put(np.ones(count_pairs(n_categories)), dtype)
        self.offsets = device.put(spec.offsets, dtype)
        self.pair_table = device.put(spec.tables.pairs, dtype)
        self.tril_rows, self.tril_columns = map(device.put, np.tril_indices(n_categories))
        self.pair_starts = device.put(count_pairs(np.arange(len(spec.indicator_features))))

    def compute_scores(self, batch: MixtureBatch, out: Array) -> None:
        for row_slice, tile in self.iter_tiles(batch):
            out[row_slice] = combine_component_scores(self._score_tile(tile))

    def compute_component_scores(self, batch: MixtureBatch, out: Array) -> None:
        for row_slice, tile in self.iter_tiles(batch):
            out[row_slice, :] = self._score_tile(tile)

    def _score_tile(self, batch: MixtureBatch) -> Array:
        if not batch.skip_finite_check:
            require_finite(batch.numbers)
        xp = self.device.xp
        levels = self.get_level_indices(batch)
        components = self.get_component_indices(batch)
        whitened = self.sum_terms(self._scale_numbers(batch), levels, components)
        scores = self.score_whitened(whitened, levels, components)
        invalid = xp.isnan(scores)  # caused by overflow
        if components is not None:
            counts = self.select_by_mixture(self.component_counts, batch)
            invalid |= self.local_indices >= counts[:, None]
        return xp.where(invalid, xp.inf, scores)

    def _scale_numbers(self, batch: MixtureBatch) -> Array:
        shift, factor, correction = (
            self.select_by_mixture(term, batch) for term in self.scaling_terms
        )
        return (batch.numbers - shift) * factor + correction

    def score_whitened(
        self, whitened: Array, levels: Array | None, components: Array | None
    ) -> Array:
        """Return component scores of shape (n, k), given `whitened` rows of shape (n, k, d)."""
        xp = self.device.xp
        n, k, d = whitened.shape
        scores = xp.reshape(xp.reshape(whitened * whitened, (n * k, d)) @ self.halves, (n, k))
        scores += self.offsets if components is None else gather_rows(self.offsets, components)
        if levels is None:
            return scores
        pairs = gather_rows(gather_rows(self.pair_starts, levels).T, self.tril_rows)
        pairs = (pairs + gather_rows(levels.T, self.tril_columns)).T
        if components is None:
            return scores + self.pair_ones @ gather_rows(self.pair_table, pairs)
        flat_indices = pairs[:, :, None] * self.n_components + components[:, None, :]
        return scores + self.pair_ones @ gather_rows(
            xp.reshape(self.pair_table, (-1,)), flat_indices
        )


class ImputationKernel:
    """Implements `ImputationSpec`, with one solve for rows with equally many missing values."""

    def __init__(self, spec: ImputationSpec, device: Device, dtype: FloatType) -> None:
        self.device = device
        self.dtype = dtype
        self.mixture_kernel = MixtureKernel(spec.mixtures, device, np.float64)
        self.terms = device.put(spec.terms)
        self.precisions = device.put(spec.precisions.ravel())
        self.all_components = device.put(np.arange(self.mixture_kernel.n_components)[None, :])

    def impute(self, batch: MixtureBatch) -> tuple[Array, Array]:
        xp = self.device.xp
        kernel = self.mixture_kernel
        numbers = batch.numbers[: len(batch), :]
        missing = xp.isnan(numbers)
        terms = kernel.select_by_mixture(self.terms, batch)
        shift, scale, inverse_scale, costs = (terms[:, i, :] for i in range(4))
        points = (xp.astype(numbers, xp.float64, copy=False) - shift) * inverse_scale
        points = xp.where(missing, 0.0, clamp(points, -IMPUTATION_CLIP, IMPUTATION_CLIP))

        is_single = len(kernel.spec.component_counts) == 1
        k, d = kernel.spec.max_components, kernel.n_numeric
        scratch_per_row = k * d * (4 if is_single else d + 4)
        solve = partial(self._solve_missing, batch, points)
        points = impute_by_pattern(points, missing, solve, k, scratch_per_row, is_single)

        max_value = float(np.finfo(self.dtype).max)
        imputed = clamp(shift + points * scale, -max_value, max_value)
        imputed = xp.where(missing, xp.astype(imputed, numbers.dtype), numbers)
        row_costs = xp.sum(xp.where(missing, costs, 0.0), axis=1)
        return imputed, xp.astype(row_costs, numbers.dtype)

    def _solve_missing(
        self, batch: MixtureBatch, points: Array, row_indices: Array, missing_columns: Array
    ) -> Array:
        xp = self.device.xp
        kernel = self.mixture_kernel
        d = kernel.n_numeric
        subset = batch.select_rows(row_indices, gather_rows(points, row_indices))
        levels = kernel.get_level_indices(subset)
        components = kernel.get_component_indices(subset)
        whitened = kernel.sum_terms(subset.numbers, levels, components)
        scores = kernel.score_whitened(whitened, levels, components)
        if components is None:
            components = self.all_components
        jacobians = kernel.gather_terms(missing_columns, components)
        if missing_columns.shape[0] == 1 == components.shape[0]:  # one product per component
            gradients = xp.permute_dims(whitened, (1, 0, 2)) @ jacobians[0, ...].mT
            gradients = xp.permute_dims(gradients, (1, 0, 2))
        else:
            gradients = (jacobians @ whitened[..., None])[..., 0]
        cell_indices = missing_columns[:, :, None] * d + missing_columns[:, None, :]
        flat_indices = components[:, :, None, None] * d * d + cell_indices[:, None, ...]
        return solve_conditional_means(
            scores, gradients, gather_rows(self.precisions, flat_indices)
        )


class ScoreDecreaseKernel(_TermTableKernel):
    """Implements `ScoreDecreaseSpec`."""

    def __init__(self, spec: ScoreDecreaseSpec, device: Device, dtype: FloatType) -> None:
        super().__init__(spec.mixtures, spec.table, device, np.float64)
        self.feature_to_column = None
        if spec.column_sizes.max() > 1:
            one_hot = np.repeat(np.eye(len(spec.column_sizes)), spec.column_sizes, axis=0)
            self.feature_to_column = device.put(one_hot)

    def compute_decreases(self, batch: MixtureBatch, excess: Array, out: Array) -> None:
        xp = self.device.xp
        for row_slice, tile in self.iter_tiles(batch):
            levels = self.get_level_indices(tile)
            squares = self.sum_terms(tile.numbers, levels, self.get_component_indices(tile))
            squares *= squares
            if self.feature_to_column is not None:
                n, k, d = squares.shape
                squares = xp.reshape(squares, (n * k, d)) @ self.feature_to_column
                squares = xp.reshape(squares, (n, k, -1))
            out[row_slice, :] = xp.max(0.5 * squares - excess[row_slice, :, None], axis=1)


KERNELS: dict[type, Callable[..., object]] = {
    MixtureSpec: MixtureKernel,
    ImputationSpec: ImputationKernel,
    ScoreDecreaseSpec: ScoreDecreaseKernel,
}
