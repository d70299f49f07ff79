"""Reference kernels, written against the array API and tiled to fit the device's memory budget."""

from collections.abc import Iterator

import numpy as np

from gpu_anomaly.kernels.specs import NeighborsSpec, SpheresSpec, WhiteningSpec
from gpu_anomaly.utils.devices import Device, get_device
from gpu_anomaly.utils.typing import Array, FloatType
from gpu_anomaly.utils.validation import require_finite

_TILE_WIDTH = 2048  # Spheres or sites per tile.


def _apply_scaling(rows: Array, terms: Array) -> Array:
    """Scale `rows` by the `terms` that `Scaling.build_terms` returns."""
    return (rows - terms[0, :]) * terms[1, :] + terms[2, :]


def clamp(values: Array, low: Array | float, high: Array | float) -> Array:
    """Clip `values`. array-api-compat's `clip` uses masks, which are slow and synchronize a GPU."""
    xp = get_device(values).xp
    return xp.minimum(xp.maximum(values, low), high)


def iter_slices(length: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `step` items that cover `range(length)`."""
    step = max(step, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


class _ScoreKernel:
    """Base class of kernels that implement `_score_tile`, using `row_bytes` of memory per row."""

    device: Device
    row_bytes: int

    def _score_tile(self, rows: Array) -> Array:
        raise NotImplementedError

    def compute_scores(self, rows: Array, out: Array) -> None:
        for row_slice in iter_slices(rows.shape[0], self.device.memory_budget // self.row_bytes):
            require_finite(rows[row_slice, :])
            out[row_slice] = self._score_tile(rows[row_slice, :])

    def compute_labels(self, rows: Array, out: Array, threshold: float) -> None:
        xp = self.device.xp
        for row_slice in iter_slices(rows.shape[0], self.device.memory_budget // 8):
            scores = xp.empty_like(rows[row_slice, 0])
            self.compute_scores(rows[row_slice, :], scores)
            out[row_slice] = xp.astype(scores > threshold, xp.int8)


class WhiteningKernel(_ScoreKernel):
    """Implements `WhiteningSpec` with a matrix product."""

    def __init__(self, spec: WhiteningSpec, device: Device, dtype: FloatType) -> None:
        self.device = device
        self.offset = spec.offset
        self.terms = device.put(spec.scaling.build_terms(dtype))
        self.matrix = None if spec.matrix is None else device.put(spec.matrix.T, dtype)
        self.row_bytes = 24 * len(spec.scaling.shift)

    def _score_tile(self, rows: Array) -> Array:
        xp = self.device.xp
        whitened = _apply_scaling(rows, self.terms)
        if self.matrix is not None:
            whitened = whitened @ self.matrix
        scores = 0.5 * xp.sum(whitened * whitened, axis=1) + self.offset
        return xp.where(xp.isnan(scores), xp.full_like(scores, xp.inf), scores)


class SpheresKernel(_ScoreKernel):
    """Implements `SpheresSpec` by brute force, one tile of spheres at a time."""

    def __init__(self, spec: SpheresSpec, device: Device, dtype: FloatType) -> None:
        self.device = device
        self.padding = spec.padding
        self.columns = spec.columns.tolist()
        self.terms = device.put(spec.build_terms(dtype))
        self.table = device.put(spec.build_table(dtype).T)
        self.row_bytes = 24 * (min(len(spec.radii), _TILE_WIDTH) + len(spec.scaling.shift))

    def _score_tile(self, rows: Array) -> Array:
        xp = self.device.xp
        projected = clamp(rows, self.terms[3, :], self.terms[4, :])
        box_distances = xp.sum(xp.abs(rows - projected) * self.terms[1, :], axis=1)
        points = clamp(_apply_scaling(projected, self.terms), -self.padding, 1 + self.padding)
        margins = xp.full_like(box_distances, -xp.inf)
        for sphere_slice in iter_slices(self.table.shape[1], _TILE_WIDTH):
            squared_distances = xp.zeros_like(box_distances)[:, None]
            for axis, column in enumerate(self.columns):
                offsets = points[:, column : column + 1] - self.table[axis, sphere_slice]
                squared_distances = squared_distances + offsets * offsets
            tile_margins = self.table[-1, sphere_slice] - xp.sqrt(squared_distances)
            margins = xp.maximum(margins, xp.max(tile_margins, axis=1))
        outside_scores = xp.maximum(margins, xp.zeros_like(margins)) + box_distances
        return xp.where(box_distances > 0, outside_scores, margins)


class NeighborsKernel:
    """Selects neighbors with a float64 matrix product, then computes their distances directly."""

    def __init__(self, spec: NeighborsSpec, device: Device, dtype: FloatType) -> None:
        self.device = device
        self.dtype = dtype
        self.terms = device.put(spec.scaling.build_terms(dtype))
        sites = spec.sites.astype(dtype, copy=False).astype(np.float64, copy=False)
        self.sites = device.put(sites)
        self.half_norms = device.put(0.5 * np.einsum("ij,ij->i", sites, sites))
        self.row_bytes = 16 * (min(len(spec.sites), _TILE_WIDTH) + spec.sites.shape[1])

    def query(self, rows: Array, k: int) -> tuple[Array, Array]:
        require_finite(rows)
        xp = self.device.xp
        shape = (rows.shape[0], k)
        distances = xp.empty(shape, dtype=rows.dtype, device=self.device.xp_device)
        indices = self.device.empty(shape, np.int64)
        for row_slice in iter_slices(
            rows.shape[0], self.device.memory_budget // (self.row_bytes + 64 * k)
        ):
            points = _apply_scaling(rows[row_slice, :], self.terms)
            distances[row_slice, :], indices[row_slice, :] = self._find_nearest(points, k)
        return distances, indices

    def _find_nearest(self, points: Array, k: int) -> tuple[Array, Array]:
        xp = self.device.xp
        clipped = clamp(xp.astype(points, xp.float64), -1e150, 1e150)
        sort_keys = self.device.empty((points.shape[0], 0), np.float64)
        indices = self.device.empty((points.shape[0], 0), np.int64)
        for site_slice in iter_slices(self.sites.shape[0], _TILE_WIDTH):
            tile = self.half_norms[site_slice] - clipped @ self.sites[site_slice, :].T
            tile_keys, tile_indices = self._select_smallest(tile, k)
            indices = xp.concat([indices, tile_indices + site_slice.start], axis=1)
            candidate_keys = xp.concat([sort_keys, tile_keys], axis=1)
            sort_keys, selected = self._select_smallest(candidate_keys, k)
            indices = xp.take_along_axis(indices, selected, axis=1)
        distances = self.device.empty(indices.shape, self.dtype)
        for i in range(k):
            offsets = points - xp.astype(xp.take(self.sites, indices[:, i], axis=0), points.dtype)
            # A sequential sum is bit-identical to that of the fused kernels.
            distances[:, i] = xp.sqrt(xp.cumulative_sum(offsets * offsets, axis=1)[:, -1])
        distances, order = self._select_smallest(distances, k)
        return distances, xp.take_along_axis(indices, order, axis=1)

    def _select_smallest(self, values: Array, k: int) -> tuple[Array, Array]:
        """Return the `k` smallest values of each row, and their indices.

        The array API has no top-k. For a small `k`, repeated argmin is faster than a sort.
        """
        xp = self.device.xp
        k = min(k, values.shape[1])
        if k > 16 or values.shape[1] <= 2 * k:
            indices = xp.argsort(values, axis=1, stable=True)[:, :k]
        else:
            columns = xp.arange(values.shape[1], device=self.device.xp_device)
            remaining = values
            selected = [xp.argmin(values, axis=1, keepdims=True)]
            while len(selected) < k:
                infinity = xp.full_like(remaining[:, :1], xp.inf)
                remaining = xp.where(columns == selected[-1], infinity, remaining)
                selected.append(xp.argmin(remaining, axis=1, keepdims=True))
            indices = xp.concat(selected, axis=1)
        return xp.take_along_axis(values, indices, axis=1), indices


KERNELS = {
    WhiteningSpec: WhiteningKernel,
    SpheresSpec: SpheresKernel,
    NeighborsSpec: NeighborsKernel,
}
