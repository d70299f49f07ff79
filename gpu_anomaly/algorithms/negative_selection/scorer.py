"""The bounding box, and the scorer of spheres that cover the non-self region.

An extent is an array of shape (2, n_columns), with the minima followed by the maxima.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from gpu_anomaly.algorithms.base import KernelScorer, select_dtype
from gpu_anomaly.algorithms.neighbors import NearestScorer
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.kernels.dispatch import ScoreKernel, get_kernel
from gpu_anomaly.kernels.specs import Scaling, SpheresSpec
from gpu_anomaly.stats.covariance import build_column_scaling, is_constant
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import ColumnNames, describe_column

Bounds = Iterable[ArrayLike]
"""The `bounds` parameter: (low, high), each a scalar or one value per column."""


def parse_bounds(bounds: Bounds, n_columns: int) -> np.ndarray:
    """Validate `bounds`, and return it as a float64 array of shape (2, n_columns)."""
    try:
        low, high = (np.broadcast_to(np.asarray(side, np.float64), n_columns) for side in bounds)
    except (TypeError, ValueError):
        raise ValueError(
            "bounds must be None or (low, high), each a number or one number for each of the "
            f"{n_columns} columns, got {bounds!r}."
        ) from None
    if not (np.isfinite([low, high]).all() and (low <= high).all() and (low < high).any()):
        raise ValueError(f"bounds must be finite, with low below high, got {bounds!r}.")
    return np.array([low, high])


def check_extent_within_bounds(extent: np.ndarray, bounds: np.ndarray, names: ColumnNames) -> None:
    """Raise ValueError if `extent` exceeds `bounds`, other than by float32 rounding."""
    with np.errstate(over="ignore"):
        is_rounded_bound = extent == bounds.astype(np.float32)
    outside = np.array([extent[0] < bounds[0], extent[1] > bounds[1]]) & ~is_rounded_bound
    if outside.any():
        side, column = np.argwhere(outside)[0]
        raise ValueError(
            f"The training value {extent[side, column]:g} in {describe_column(column, names)} is "
            f"outside bounds, ({bounds[0, column]:g}, {bounds[1, column]:g})."
        )


def compute_extent(rows: np.ndarray) -> np.ndarray:
    """Return the extent of host rows."""
    return np.array([[column.min(), column.max()] for column in rows.T]).T  # faster than axis=0


def count_varying_columns(extent: np.ndarray) -> int:
    with np.errstate(over="ignore", invalid="ignore"):
        return int(np.count_nonzero(~is_constant(extent[0], extent[1] - extent[0])))


def compute_min_max_scaling(extent: np.ndarray, names: ColumnNames) -> Scaling:
    """Return the scaling that maps `extent` to the unit cube."""
    with np.errstate(over="ignore"):
        return build_column_scaling(extent[0], extent[1] - extent[0], names)


def compute_box_bounds(extent: np.ndarray, scaling: Scaling, padding: float) -> np.ndarray:
    """Extend `extent` by `padding` scaled units, or by its tolerance in a constant column."""
    unscaled_padding = scaling.scale * np.where(scaling.constant, 1, padding)
    return np.array([extent[0] - unscaled_padding, extent[1] + unscaled_padding])


@dataclass(frozen=True, eq=False, kw_only=True)
class SphereScorer(KernelScorer):
    """Scores a row by its largest margin, radius minus distance, over the spheres.

    Attributes
    ----------
    box_bounds : ndarray of shape (2, n_columns)
        Lower and upper bounds of the bounding box, unscaled.
    padding : float
        The scaled bounding box is ``[-padding, 1 + padding]`` in each varying column.
    centers : ndarray of shape (n_spheres, n_varying_columns)
        Scaled centers.
    radii : ndarray of shape (n_spheres,)
        Scaled radii.
    self_radius : float
        Scaled radius of the self region around each training row.
    rows : ndarray of shape (n_stored, n_columns)
        Downsampled, unscaled training rows, for explanations and imputation.
    n_sites : int
        The first `n_sites` of `rows` are the sites from which the spheres were generated.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        **KernelScorer.ARRAYS,
        "box_bounds": ("float64", ("two", "d")),
        "padding": ("float64", ()),
        "centers": ("float64", ("m", "v")),
        "radii": ("float64", ("m",)),
        "self_radius": ("float64", ()),
        "rows": ("float64", ("n", "d")),
        "n_sites": ("int64", ()),
    }

    box_bounds: np.ndarray
    padding: float
    centers: np.ndarray
    radii: np.ndarray
    self_radius: float
    rows: np.ndarray
    n_sites: int

    def check_consistency(self) -> None:
        super().check_consistency()
        n_varying = np.count_nonzero(~self.constant)
        if self.centers.shape[1] != n_varying:
            raise ValueError(
                f"centers must have shape (n_spheres, {n_varying}), got {self.centers.shape}"
            )
        if not len(self.rows):
            raise ValueError(f"rows must not be empty, got shape {self.rows.shape}")
        if not 0 <= self.padding < 1e30:
            raise ValueError(f"padding must be in [0, 1e30), got {self.padding}")
        is_ordered = self.box_bounds[0] <= self.box_bounds[1]
        if not is_ordered.all():
            raise ValueError(
                f"box_bounds must have low <= high, got low > high in column {is_ordered.argmin()}"
            )

    @property
    def n_stored_rows(self) -> int:
        return len(self.rows)

    @cached_property
    def cost(self) -> RowCost:
        n_spheres, n_dims = self.centers.shape
        search_ns = n_spheres**0.4 if n_dims <= 4 else n_spheres * n_dims / 40
        return RowCost(5 + len(self.shift) + search_ns, min_rows=4096)

    def get_kernel(self, rows: Array) -> ScoreKernel:
        device, dtype = get_device(rows), select_dtype(self, rows)
        return get_kernel(SpheresSpec, device, dtype, self._build_spec, self.device_cache)

    def _build_spec(self) -> SpheresSpec:
        return self._sphere_spec

    @cached_property
    def _sphere_spec(self) -> SpheresSpec:
        columns = np.flatnonzero(~self.constant)
        centers = self.centers
        radii = self.radii
        if not len(radii):  # a zero-dimensional sphere gives every row in the box a margin of -1
            columns = columns[:0]
            centers = np.empty((1, 0))
            radii = np.array([-1.0])
        points = self.scaling.apply(self.rows)[:, columns]
        return SpheresSpec(
            self.scaling, self.box_bounds, self.padding, columns, centers, radii, points
        )

    @cached_property
    def _nearest_scorer(self) -> NearestScorer:
        return NearestScorer(
            shift=self.shift,
            scale=self.scale,
            constant=self.constant,
            rows=self.rows,
            repeated=np.ones(len(self.rows), bool),
            k=1,
        )

    def explain(self, rows: Array, out: Array) -> None:
        self._nearest_scorer.explain(rows, out)

    def impute(self, rows: Array) -> tuple[Array, Array]:
        return self._nearest_scorer.impute(rows)
