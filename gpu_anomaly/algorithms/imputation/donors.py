"""Hot-deck imputation: missing values (NaN) are filled from the nearest stored rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpu_anomaly.algorithms.base import ScaledScorer
from gpu_anomaly.kernels.array_api.primitives import clamp, iter_slices
from gpu_anomaly.kernels.specs import Scaling
from gpu_anomaly.utils.devices import CPU, Device, get_device
from gpu_anomaly.utils.typing import Array

_N_MEDIAN_DONORS = 9
_DONOR_CLIP = 1e6  # scaled; a larger value adds no information, and its square absorbs the others
_DONOR_TIE_BREAK = 1e-9  # times a donor's squared norm, so that the most central donor wins a tie
_MIN_DONOR_TILE_ROWS = 16  # amortizes each pass over a large set of donors


class DonorImputer:
    """Imputes the missing values of rows on one device from their nearest donors.

    Parameters
    ----------
    donors : ndarray of shape (n_donors, n_columns)
        Unscaled donor rows, which may contain NaN.
    scaling : Scaling
        Scaling under which distances are measured.
    device : Device
        Device of the rows to impute.
    """

    def __init__(self, donors: np.ndarray, scaling: Scaling, device: Device) -> None:
        missing = np.isnan(donors)
        points = np.where(missing, 0, np.clip(scaling.apply(donors), -_DONOR_CLIP, _DONOR_CLIP))
        squares = points**2 + missing  # a missing donor value counts as one standard deviation
        all_missing = missing.all(axis=0)
        self.device = device
        self.shift = device.put(scaling.shift)
        self.scale = device.put(scaling.scale)
        self.distance_terms = device.put(np.hstack([squares, -2 * points]))
        self.tie_breaks = device.put(_DONOR_TIE_BREAK * squares.sum(axis=1))
        self.values = device.put(np.where(all_missing, scaling.shift, donors))
        self.eligible_donors = {
            column: device.put(np.flatnonzero(~missing[:, column]))
            for column in np.flatnonzero(missing.any(axis=0) & ~all_missing).tolist()
        }

    def impute_nearest(self, rows: Array) -> Array:
        """Replace each NaN with the value of the nearest donor on the row's observed columns.

        Unlike mean imputation, this preserves the variance and the clusters of a column.
        """
        return self._impute(rows, self._take_nearest_values)

    def impute_median(self, rows: Array) -> Array:
        """Replace each NaN with the median of the nearest donors, which is robust to outliers."""
        return self._impute(rows, self._take_median_values)

    def find_nearest(self, rows: Array) -> Array:
        """Return the index of each row's nearest donor on the row's observed columns."""
        xp = self.device.xp
        tiles = self._iter_tiles(rows)
        return xp.concat([xp.argmin(self._compute_distances(tile), axis=1) for tile in tiles])

    def _iter_tiles(self, rows: Array) -> Iterator[Array]:
        n_donors, n_columns = self.values.shape
        row_cost = 4 * (n_donors + _N_MEDIAN_DONORS * n_columns)
        tile_rows = max(self.device.memory_budget // row_cost, _MIN_DONOR_TILE_ROWS)
        return (rows[span, :] for span in iter_slices(rows.shape[0], tile_rows))

    def _impute(self, rows: Array, estimate: Callable[[Array, Array], Array]) -> Array:
        """Fill NaN from ``estimate(missing, distances)``, which returns one row per input row."""
        xp = self.device.xp
        missing = xp.isnan(rows)
        is_incomplete = xp.any(missing, axis=1)
        incomplete_rows = xp.take(rows, xp.nonzero(is_incomplete)[0], axis=0)
        if not incomplete_rows.shape[0]:
            return rows
        tiles = self._iter_tiles(incomplete_rows)
        estimates = xp.concat(
            [estimate(xp.isnan(tile), self._compute_distances(tile)) for tile in tiles]
        )
        indices = xp.maximum(xp.cumulative_sum(xp.astype(is_incomplete, xp.int64)) - 1, 0)
        return xp.where(missing, xp.take(xp.astype(estimates, rows.dtype), indices, axis=0), rows)

    def _compute_distances(self, rows: Array) -> Array:
        """Return squared distances on each row's observed columns, minus the row's squared norm.

        The shape is (n_rows, n_donors).
        """
        xp = self.device.xp
        observed = ~xp.isnan(rows)
        points = (xp.astype(rows, xp.float64) - self.shift) / self.scale
        points = clamp(points, -_DONOR_CLIP, _DONOR_CLIP)
        points = xp.where(observed, points, xp.zeros_like(points))
        row_terms = xp.concat([xp.astype(observed, xp.float64), points], axis=1)
        distances = row_terms @ self.distance_terms.T
        distances += self.tie_breaks
        return distances

    def _take_nearest_values(self, missing: Array, distances: Array) -> Array:
        """Take each missing value from the nearest donor in which that column is observed."""
        xp = self.device.xp
        values = xp.take(self.values, xp.argmin(distances, axis=1), axis=0)
        for column, eligible in self.eligible_donors.items():
            unfilled = missing[:, column] & xp.isnan(values[:, column])
            if xp.any(unfilled):
                eligible_distances = xp.take(distances[unfilled], eligible, axis=1)
                nearest = xp.take(eligible, xp.argmin(eligible_distances, axis=1))
                values[:, column][unfilled] = xp.take(self.values[:, column], nearest)
        return values

    def _take_median_values(self, missing: Array, distances: Array) -> Array:
        xp = self.device.xp
        k = min(_N_MEDIAN_DONORS, distances.shape[1])
        if self.device is CPU:  # the array API has no partial sort
            order = np.argpartition(distances, k - 1, axis=1)
        else:
            order = xp.argsort(distances, axis=1)
        neighbors = xp.take(self.values, xp.reshape(order[:, :k], (-1,)), axis=0)
        sorted_values = xp.sort(xp.reshape(neighbors, (-1, k, missing.shape[1])), axis=1)
        return (sorted_values[:, (k - 1) // 2, :] + sorted_values[:, k // 2, :]) / 2


@dataclass(frozen=True, eq=False, kw_only=True)
class DonorScorer(ScaledScorer):
    """Base class of scorers that store training rows and impute missing values from them.

    Attributes
    ----------
    rows : ndarray of shape (n_stored, n_columns)
        Unscaled training rows.
    """

    rows: np.ndarray

    @property
    def n_stored_rows(self) -> int:
        return len(self.rows)

    def impute(self, rows: Array) -> tuple[Array, Array]:
        device = get_device(rows)
        return self._get_imputer(device).impute_nearest(rows), device.xp.zeros_like(rows)

    def compute_expected_values(self, rows: Array) -> Array:
        return self._get_imputer(get_device(rows)).impute_median(rows)

    def _get_imputer(self, device: Device) -> DonorImputer:
        return self.get_cached(
            "donors", device, lambda: DonorImputer(self.rows, self.scaling, device)
        )
