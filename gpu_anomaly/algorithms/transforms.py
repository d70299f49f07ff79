"""The asinh transform, which is monotonic and keeps an extreme value from dominating a distance."""

import numpy as np

from gpu_anomaly.algorithms.base import MAX_SCALED_VALUE, ScaledState
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import AsinhSpec
from gpu_anomaly.utils.devices import Device, DeviceCache
from gpu_anomaly.utils.typing import Array

_PORTABLE_NS_PER_VALUE = 10


class AsinhTransform:
    """Maps each scaled value z to asinh_weight * asinh(z) + linear_weight * z, and NaN to 0.

    Parameters
    ----------
    state : ScaledState
        Provides the shift and scale.
    asinh_weights, linear_weights : ndarray of shape (n_columns,)
        The weights of the two terms.
    device : Device
        The device of the rows to transform. The result is float64.
    """

    def __init__(
        self,
        state: ScaledState,
        asinh_weights: np.ndarray,
        linear_weights: np.ndarray,
        device: Device,
    ) -> None:
        self.state = state
        self.device = device
        self.asinh_weights = device.put(asinh_weights)
        self.linear_weights = device.put(linear_weights) if linear_weights.any() else None
        self.spec = AsinhSpec(state.scaling, asinh_weights, linear_weights, MAX_SCALED_VALUE)
        self.cache = DeviceCache()

    def __call__(self, rows: Array) -> Array:
        xp = self.device.xp
        n_rows, n_columns = rows.shape
        portable_ns = n_rows * n_columns * _PORTABLE_NS_PER_VALUE
        if kernel := get_kernel(
            AsinhSpec,
            self.device,
            np.float64,
            lambda: self.spec,
            self.cache,
            portable_ns=portable_ns,
            n_rows=n_rows,
        ):
            return kernel(rows)
        with np.errstate(over="ignore"):
            scaled = self.state.scale_rows(rows)
        points = xp.asinh(scaled) * self.asinh_weights
        if self.linear_weights is not None:
            points += scaled * self.linear_weights
        return xp.where(xp.isnan(points), 0.0, points)
