"""Nearest-neighbor distance to small random subsamples of the training rows."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import ScaledScorer, write_squares
from gpu_anomaly.algorithms.imputation.donors import DonorScorer
from gpu_anomaly.algorithms.transforms import AsinhTransform
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.execution.dataset import ColumnInfo
from gpu_anomaly.kernels.array_api.primitives import iter_slices
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import SubsampleDistancesSpec
from gpu_anomaly.stats.covariance import build_column_scaling
from gpu_anomaly.utils.devices import Device, get_device
from gpu_anomaly.utils.frozen import ArraySpecs
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import require_finite

_N_SUBSAMPLES = 64
_SUBSAMPLE_SIZE = 8
_RMS_WINSOR_LIMIT = 3  # in upper quartiles of a column's nonzero distances from its median
# A change in a constant column adds about the distance that 1 changed row in 10,000 would get in a
# varying column. The distance saturates over the given number of tolerances.
_CONSTANT_CHANGE_DISTANCE = 5.0
_CONSTANT_CHANGE_TOLERANCES = 100
_MAX_INDICATOR_FREQUENCY = 0.99  # keeps the weight of an indicator positive
_ZERO_DISTANCE_RTOL = 1e-12  # on a squared distance, relative to the squared norm of the point
_SUBSAMPLE_TIE_BREAK = 1e-7  # added per index in a subsample, so that rounding never decides a tie
_MAX_FUSED_DISTANCE_COLUMNS = 128  # above this, the matrix product dominates the cost


@dataclass(frozen=True, eq=False, kw_only=True)
class SubsampleDistanceScorer(DonorScorer):
    """Scores a row by the distance to its nearest neighbor in a subsample, averaged over many.

    Distances are computed from dot products, which suffer from cancellation. The arithmetic is
    therefore float64 for any input and output dtype.

    Attributes
    ----------
    unit : ndarray of shape (n_columns,), dtype bool
        True for indicators and list elements, which are scaled linearly instead of by asinh.
    subsample_indices : ndarray of shape (subsample_size, n_subsamples)
        Indices into `rows`. In a small table, a row is in several subsamples.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        **ScaledScorer.ARRAYS,
        "unit": ("bool", ("d",)),
        "rows": ("float64", ("n", "d")),
        "subsample_indices": ("int64", ("size", "draws")),
    }

    unit: np.ndarray
    subsample_indices: np.ndarray

    @classmethod
    def from_rows(
        cls, rows: np.ndarray, columns: ColumnInfo, rng: np.random.Generator
    ) -> "SubsampleDistanceScorer":
        """Draw the subsamples from host rows, which must be in random order."""
        n_rows = len(rows)
        unit = (
            np.zeros(columns.count, bool)
            if columns.prescaled_mask is None
            else columns.prescaled_mask
        )
        transposed = np.ascontiguousarray(rows.T)
        median = np.sort(transposed)[:, (n_rows - 1) // 2]
        scale = _compute_winsorized_rms(transposed - median[:, None])
        scale[unit] = 1 / _compute_indicator_weights(transposed[unit])
        scaling = build_column_scaling(median, scale, columns.names)
        subsample_size = max(min(_SUBSAMPLE_SIZE, n_rows // 4), 1)
        n_indices = subsample_size * _N_SUBSAMPLES
        rows = rows[:n_indices].copy()
        permutations = [rng.permutation(len(rows)) for _ in range(ceil(n_indices / n_rows))]
        indices = np.concatenate(permutations)[:n_indices]
        return cls(
            shift=scaling.shift,
            scale=scaling.scale,
            constant=scaling.constant,
            unit=unit,
            rows=rows,
            subsample_indices=indices.reshape(_N_SUBSAMPLES, subsample_size).T,
        )

    def check_consistency(self) -> None:
        super().check_consistency()
        indices = self.subsample_indices
        if not indices.size:
            raise ValueError(f"subsample_indices must not be empty, got shape {indices.shape}")
        if not 0 <= indices.min() <= indices.max() < len(self.rows):
            raise ValueError(
                f"subsample_indices must be in [0, {len(self.rows)}), "
                f"got values from {indices.min()} to {indices.max()}"
            )

    @cached_property
    def cost(self) -> RowCost:
        n_columns = self.n_columns
        return RowCost(
            self.subsample_indices.size * (n_columns + 2) / 40 + 6 * n_columns, 32 * n_columns + 32
        )

    def compute_scores(self, rows: Array, out: Array) -> None:
        totals, _ = self._sum_distances(rows)
        out[...] = get_device(rows).xp.astype(totals / self.subsample_indices.shape[1], out.dtype)

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        """Skip the subsamples that contain the row itself, but not those with its duplicates."""
        xp = get_device(rows).xp
        totals, n_matches = self._sum_distances(rows)
        n_skipped = xp.minimum(n_matches, float(ceil(self.subsample_indices.size / len(self.rows))))
        out[...] = xp.astype(
            totals / xp.maximum(self.subsample_indices.shape[1] - n_skipped, 1.0), out.dtype
        )

    def explain(self, rows: Array, out: Array) -> None:
        """Write the squared offsets from the mean of the nearest rows of all subsamples."""
        require_finite(rows)
        device = get_device(rows)
        xp = device.xp
        subsample_size, n_subsamples = self.subsample_indices.shape
        references, _, indices = self._get_references(device)
        bias = device.put(_SUBSAMPLE_TIE_BREAK * np.arange(subsample_size)[:, None, None])
        members = xp.arange(subsample_size, device=device.xp_device)[:, None, None]
        for span in self._split_into_tiles(rows):
            points = self._transform_rows(rows[span, :])
            nearest = xp.argmin(self._compute_reduced_distances(points) + bias, axis=0)
            weights = xp.astype(nearest == members, xp.float64)
            weights = xp.reshape(weights, (subsample_size * n_subsamples, -1))
            if self._reuses_rows:
                membership = xp.arange(len(self.rows), device=device.xp_device)[:, None] == indices
                weights = xp.astype(membership, xp.float64) @ weights
            write_squares(points - weights.T @ references / n_subsamples, out[span, :])

    def _transform_rows(self, rows: Array) -> Array:
        """Map rows to the space in which distances are measured."""
        device = get_device(rows)
        xp = device.xp
        asinh_weights = ~self.unit * 1.0
        transform = self.get_cached(
            "asinh", device, lambda: AsinhTransform(self, asinh_weights, 1 - asinh_weights, device)
        )
        points = transform(rows)
        if not self.constant.any():
            return points
        # The scale of a constant column is only a tolerance, so any change would dominate.
        steps = (
            xp.tanh(self.scale_rows(rows) / _CONSTANT_CHANGE_TOLERANCES) * _CONSTANT_CHANGE_DISTANCE
        )
        saturated = steps + points / _CONSTANT_CHANGE_TOLERANCES
        return xp.where(device.put(self.constant & ~self.unit), saturated, points)

    def _sum_distances(self, rows: Array) -> tuple[Array, Array]:
        """Return each row's sum of distances over the subsamples, and its count of zeros."""
        require_finite(rows)
        device = get_device(rows)
        xp = device.xp
        n_rows, n_columns = rows.shape
        points = self._transform_rows(rows)
        portable_ns = n_rows * self.subsample_indices.size * (2 + n_columns / 20)
        if n_columns <= _MAX_FUSED_DISTANCE_COLUMNS:
            kernel = get_kernel(
                SubsampleDistancesSpec,
                device,
                np.float64,
                self._build_spec,
                self.device_cache,
                portable_ns=portable_ns,
                n_rows=n_rows,
            )
            if kernel is not None:
                return kernel(points)
        totals = device.empty((n_rows,), np.float64)
        n_matches = device.empty((n_rows,), np.float64)
        norms = xp.sum(points * points, axis=1)
        for span in self._split_into_tiles(rows):
            squared = xp.min(self._compute_reduced_distances(points[span, :]), axis=0) + norms[span]
            is_match = squared <= _ZERO_DISTANCE_RTOL * (1 + norms[span])
            distances = xp.sqrt(xp.where(is_match, xp.zeros_like(squared), squared))
            totals[span] = xp.sum(distances, axis=0)
            n_matches[span] = xp.sum(xp.astype(is_match, xp.float64), axis=0)
        return totals, n_matches

    def _build_spec(self) -> SubsampleDistancesSpec:
        references = self._host_references[self.subsample_indices.T]
        return SubsampleDistancesSpec(references, _ZERO_DISTANCE_RTOL)

    def _split_into_tiles(self, rows: Array) -> list[slice]:
        return list(
            iter_slices(
                rows.shape[0], get_device(rows).memory_budget // (16 * self.subsample_indices.size)
            )
        )

    def _compute_reduced_distances(self, points: Array) -> Array:
        """Return the squared distances minus the squared norms of `points`.

        The shape is (subsample_size, n_subsamples, n_points).
        """
        device = get_device(points)
        references, norms, indices = self._get_references(device)
        distances = references @ (-2 * points).T
        distances += norms
        if self._reuses_rows:
            distances = device.xp.take(distances, indices, axis=0)
        return device.xp.reshape(distances, (*self.subsample_indices.shape, points.shape[0]))

    @property
    def _reuses_rows(self) -> bool:
        """Whether a row can be in several subsamples.

        Its distance is then computed only once, which matters for a short, wide table.
        """
        return len(self.rows) < self.subsample_indices.size

    @cached_property
    def _host_references(self) -> np.ndarray:
        return self._transform_rows(self.rows)

    def _get_references(self, device: Device) -> list[Array]:
        """Return the transformed stored rows, their squared norms, and the flattened indices."""

        def copy_to_device() -> list[Array]:
            indices = self.subsample_indices.ravel()
            references = self._host_references
            if not self._reuses_rows:
                references = references[indices]
            norms = np.sum(references**2, axis=1, keepdims=True)
            return [device.put(array) for array in (references, norms, indices)]

        return self.get_cached("references", device, copy_to_device)


def _compute_winsorized_rms(offsets: np.ndarray) -> np.ndarray:
    """Return a robust root mean square of each column, even if most of its offsets are 0.

    `offsets` has shape (n_columns, n_rows).
    """
    magnitudes = np.sort(np.abs(offsets))
    n_rows = magnitudes.shape[1]
    n_nonzero = np.count_nonzero(magnitudes, axis=1)
    ranks = n_rows - n_nonzero + 3 * (n_nonzero - 1) // 4
    quartiles = magnitudes[np.arange(len(magnitudes)), ranks]
    with np.errstate(over="ignore"):
        ratios = magnitudes / np.where(n_nonzero, quartiles, 1)[:, None]
        clipped = np.minimum(ratios, _RMS_WINSOR_LIMIT)
    return quartiles * np.sqrt(np.mean(clipped**2, axis=1))


def _compute_indicator_weights(values: np.ndarray) -> np.ndarray:
    """Weight each indicator by the z-score of about equal probability, and other columns by 1.

    `values` has shape (n_columns, n_rows).
    """
    min_frequency = 1 / (values.shape[1] + 1)
    frequency = np.clip(np.mean(values != 0, axis=1), min_frequency, _MAX_INDICATOR_FREQUENCY)
    is_binary = np.all((values == 0) | (values == 1), axis=1)
    return np.where(is_binary, np.sqrt(-2 * np.log(frequency)), 1)
