"""Mergeable count, mean and central second moments, shared by `fit`, `partial_fit` and Dask."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import MomentsSpec
from gpu_anomaly.utils.devices import CPU, get_device, to_host
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import get_float_dtype

_MAX_FUSED_SCATTER_COLUMNS = 2048  # For wider scatter matrices, BLAS is as fast.


@dataclass(frozen=True)
class Moments:
    """Sufficient statistics of a Gaussian.

    The arrays are in host memory, unless they come from `from_batch_on_device`.

    Attributes
    ----------
    count : int
        Number of rows.
    mean : array of shape (n_columns,)
        Mean of each column.
    scatter : array of shape (n_columns, n_columns) or (n_columns,)
        Sums of products of deviations from the mean, or only the diagonal of that matrix.
    """

    count: int
    mean: Array
    scatter: Array

    @classmethod
    def empty(cls, n_columns: int, full: bool) -> "Moments":
        """Return the moments of zero rows, which are the identity of `merge`."""
        return cls(0, np.zeros(n_columns), np.zeros((n_columns,) * (2 if full else 1)))

    @classmethod
    def from_batch(cls, rows: Array, full: bool) -> "Moments":
        """Compute the moments of one or more finite rows on their device, and copy to the host."""
        return cls(rows.shape[0], *map(to_host, compute_batch_moments(rows, full)))

    @classmethod
    def from_batch_on_device(cls, rows: Array, full: bool) -> "Moments":
        """Like `from_batch`, but keep the result on the device, where merging is much faster."""
        moments = cls(rows.shape[0], *compute_batch_moments(rows, full))
        get_device(rows).synchronize()
        return moments

    def to_host(self) -> "Moments":
        return Moments(self.count, to_host(self.mean), to_host(self.scatter))

    def merge(self, other: "Moments") -> "Moments":
        """Merge on the device if it holds both and has enough memory, and otherwise on the host."""
        if not (self.count and other.count):
            return self if self.count else other
        device = get_device(self.mean)
        if device is not CPU and device is get_device(other.mean):
            with suppress(MemoryError), device.activate():
                merged = self._merge_pairwise(other)
                device.synchronize()  # another thread's stream may reuse the operands' memory
                return merged
        return self.to_host()._merge_pairwise(other.to_host())

    def _merge_pairwise(self, other: "Moments") -> "Moments":
        """Apply the pairwise update of Chan, Golub and LeVeque."""
        count = self.count + other.count
        with np.errstate(
            over="ignore", invalid="ignore"
        ):  # `build_column_scaling` reports overflow
            delta = other.mean - self.mean
            between = (delta[:, None] if self.scatter.ndim == 2 else delta) * delta
            scatter = self.scatter + other.scatter + between * (self.count * other.count / count)
            return Moments(count, self.mean + delta * (other.count / count), scatter)

    @property
    def covariance(self) -> np.ndarray:
        """Maximum-likelihood covariance, with the shape of `scatter`."""
        return self.scatter / self.count


def compute_batch_moments(rows: Array, full: bool) -> tuple[Array, Array]:
    """Return the float64 mean and scatter of finite `rows`. Unless `full`, only the diagonal."""
    device = get_device(rows)
    xp = device.xp
    n_rows, n_columns = rows.shape
    if not full or n_columns <= _MAX_FUSED_SCATTER_COLUMNS:
        portable_ns = n_rows * (8 + n_columns * (2 + n_columns / 40 * full))
        dtype = get_float_dtype(rows)
        if kernel := get_kernel(MomentsSpec, device, dtype, portable_ns=portable_ns, n_rows=n_rows):
            return kernel(rows, full)
    ones = xp.ones(n_rows, dtype=xp.float64, device=device.xp_device)
    origin = xp.astype(rows[0, :], xp.float64)
    deviations = rows - origin  # exact for a constant column
    shift = (ones @ deviations) / n_rows
    deviations -= shift
    scatter = deviations.T @ deviations if full else ones @ (deviations * deviations)
    return origin + shift, scatter
