"""Piecewise linear interpolation on any device."""

import numpy as np

from gpu_anomaly.utils.devices import Device, DeviceCache, get_device
from gpu_anomaly.utils.typing import Array


class PiecewiseLinear:
    """The function that interpolates `values` linearly, and extrapolates its first and last piece.

    Parameters
    ----------
    knots : ndarray of shape (n_knots,)
        At least 2 strictly increasing inputs.
    values : ndarray of shape (n_knots,)
        The output at each knot.

    Attributes
    ----------
    pieces : ndarray of shape (n_knots - 1, 3)
        The upper bound, slope and intercept of each piece. The last bound does not apply.
    """

    def __init__(self, knots: np.ndarray, values: np.ndarray) -> None:
        slopes = np.diff(values) / np.diff(knots)
        self.pieces = np.column_stack([knots[1:], slopes, values[:-1] - slopes * knots[:-1]])
        self._two_pieces = np.r_[knots[1], values[1], slopes].tolist() if len(slopes) == 2 else None
        self._cache = DeviceCache()

    def __call__(self, inputs: Array) -> Array:
        """Evaluate the function at float64 `inputs`, on their device."""
        device = get_device(inputs)
        xp = device.xp
        if self._two_pieces:  # one comparison is over twice as fast as a search
            knot, value, lower_slope, upper_slope = self._two_pieces
            offsets = inputs - knot
            return value + xp.where(offsets > 0, offsets * upper_slope, offsets * lower_slope)
        bounds, slopes, intercepts = self._cache.get("pieces", device, lambda: self._upload(device))
        piece_indices = xp.searchsorted(bounds, inputs)
        return xp.take(slopes, piece_indices) * inputs + xp.take(intercepts, piece_indices)

    def _upload(self, device: Device) -> list[Array]:
        bounds, slopes, intercepts = self.pieces.T
        return [device.put(array) for array in (bounds[:-1], slopes, intercepts)]
