"""Quantization of sensor values, in training and in the rows being scored."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from gpu_anomaly.monitoring.features import Segment, lag_values, widen_rolling_sums
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, DeviceCachedState
from gpu_anomaly.utils.typing import Array

ROUNDING_WINDOW = 16
"""Number of rows from which a sensor's rounding is inferred."""

_DECIMAL_STEPS = 10.0 ** np.arange(-6, 1)  # From six decimals to integers.
_GRID_RTOL = 1.2e-7  # Relative error that a conversion to float32 can add.
# On a finer grid, `_GRID_RTOL` would match unrounded values by chance.
_MIN_RELATIVE_GRID_STEP = 1e-4
# Total digits lost from changing values, which has a probability of 1e-6 by chance.
_MIN_LOST_DIGITS = 6
_MAX_LOST_DIGITS_PER_VALUE = 3  # A single round value is therefore not enough evidence.
_MAX_GRID_STEP_STDS = 4  # On a coarser grid, a normal sensor would rarely change.
# A larger step relative to the value belongs to a count or a setpoint, which is exact.
_MAX_RELATIVE_RESOLUTION = 0.025
_DEFAULT_GRID_STEP = 0.01  # For an integer constant, which shows no decimals.
_EQUALITY_RTOL = 1e-6  # About 16 float32 rounding errors.
_GRID_SAMPLE_SIZE = 1000


def _is_on_grid(values: Array, inverse_step: Array | float) -> Array:
    """Return whether each value is a multiple of 1 / `inverse_step`. True for NaN."""
    xp = get_device(values).xp
    steps = values * inverse_step
    errors = xp.round(steps)
    errors -= steps
    errors *= errors
    steps *= steps
    steps *= _GRID_RTOL**2
    return ~(errors > steps)


def _infer_decimal_step(values: np.ndarray) -> float:
    """Return the step of the last decimal that `values` use, or 0 if they use more than six."""
    sample = values[:: len(values) // _GRID_SAMPLE_SIZE + 1]
    fits = _is_on_grid(sample, 1 / _DECIMAL_STEPS[:, None]).all(axis=1)
    return float(_DECIMAL_STEPS[fits].max(initial=0))


def infer_resolution(values: np.ndarray) -> float:
    """Return a sensor's quantization step, or 0 if its values are exact, as counts are."""
    steps = np.diff(np.unique(values))
    if not len(steps):
        return 0.0
    min_step = float(steps.min())
    grid = _infer_decimal_step(values)
    is_last_decimal = grid < 1 and min_step < 1.5 * grid
    return (
        min_step
        if is_last_decimal or min_step <= _MAX_RELATIVE_RESOLUTION * abs(np.median(values))
        else 0.0
    )


def compute_constant_tolerance(constant: float) -> float:
    """Return the tolerance of `constant`, which covers a change in its last digit or rounding."""
    max_tolerance = _MAX_RELATIVE_RESOLUTION * abs(constant)
    grid = _infer_decimal_step(np.array([constant]))
    grid = _DEFAULT_GRID_STEP if grid == 1 else grid
    rounding_errors = np.abs(
        np.round(constant / _DECIMAL_STEPS[:-1]) * _DECIMAL_STEPS[:-1] - constant
    )
    candidates = np.r_[_DECIMAL_STEPS[grid >= _DECIMAL_STEPS], rounding_errors]
    return float(candidates[candidates <= max_tolerance].max(initial=0)) + compute_float_tolerance(
        constant
    )


def compute_float_tolerance(values: Array) -> Array:
    """Return the tolerance that covers only floating-point error in `values`."""
    return _EQUALITY_RTOL * abs(values)


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundingDetector(DeviceCachedState):
    """Detects sensor values that have fewer decimals than in training.

    Every field has shape (n_sensors,).
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "min_grid_steps": ("float64", ("d",)),
        "lost_digits": ("int64", ("d",)),
        "max_grid_steps": ("float64", ("d",)),
        "mean_abs_changes": ("float64", ("d",)),
    }

    min_grid_steps: np.ndarray
    """Finest grid step that is coarser than in training. Greater than 1 if there is none."""
    lost_digits: np.ndarray
    """Number of digits that a value on that grid has lost."""
    max_grid_steps: np.ndarray
    """Coarsest grid step at which the sensor's own values are evidence of rounding."""
    mean_abs_changes: np.ndarray
    """Mean absolute change between consecutive rows."""

    @classmethod
    def from_values(cls, values: np.ndarray) -> "RoundingDetector":
        """Fit to the sensors' training values, of shape (n_sensors, n_rows)."""
        observed = [column[~np.isnan(column)] for column in values]
        magnitudes = np.array([np.abs(sensor_values).mean() for sensor_values in observed])
        training_steps = np.maximum(
            [_infer_decimal_step(sensor_values) for sensor_values in observed],
            2 * _GRID_RTOL * magnitudes,
        )
        lower_bounds = np.maximum(_MIN_RELATIVE_GRID_STEP * magnitudes, _DECIMAL_STEPS[0])
        min_steps = 10 ** np.ceil(np.log10(np.maximum(2 * training_steps, lower_bounds)))
        return cls(
            min_grid_steps=min_steps,
            lost_digits=np.clip(
                np.round(np.log10(min_steps / training_steps)), 1, _MAX_LOST_DIGITS_PER_VALUE
            ),
            max_grid_steps=np.array(
                [_MAX_GRID_STEP_STDS * sensor_values.std() for sensor_values in observed]
            ),
            mean_abs_changes=np.array(
                [np.abs(np.diff(sensor_values)).mean() for sensor_values in observed]
            ),
        )

    def check_consistency(self) -> None:
        if not (self.min_grid_steps > 0).all():
            raise ValueError(f"min_grid_steps must be positive, got {self.min_grid_steps.min()}")
        if not ((self.lost_digits > 0) & (self.lost_digits <= _MAX_LOST_DIGITS_PER_VALUE)).all():
            raise ValueError(
                f"lost_digits must be between 1 and {_MAX_LOST_DIGITS_PER_VALUE}, "
                f"got values from {self.lost_digits.min()} to {self.lost_digits.max()}"
            )

    @cached_property
    def _roundable_sensors(self) -> np.ndarray:
        """Indices of the sensors that had decimals in training."""
        return np.flatnonzero(self.min_grid_steps <= 1)

    @cached_property
    def _finest_sensors(self) -> np.ndarray:
        """Indices into `_roundable_sensors` of those that any rounding of a whole row affects."""
        return np.flatnonzero(
            self.min_grid_steps[self._roundable_sensors] == self.min_grid_steps.min()
        )

    def build_working_arrays(self) -> dict[str, np.ndarray]:
        return {
            "inverse_steps": 1 / self.min_grid_steps[self._roundable_sensors, None],
            "lost_digits": self.lost_digits[self._roundable_sensors, None].astype(np.int8),
            "mean_abs_changes": self.mean_abs_changes[:, None],
        }

    def detect_steps(self, segment: Segment) -> Array | None:
        """Return the grid step of each cell of `segment`, or 0 where it is as in training.

        `segment` holds only the sensors. Returns None if no cell is rounded more coarsely.
        """
        if not self._may_be_rounded(segment):
            return None
        device = get_device(segment.values)
        xp = device.xp
        has_changed = _find_changed_values(segment)
        steps = xp.zeros_like(segment.values)
        for grid in _DECIMAL_STEPS[self.min_grid_steps.min() / 2 <= _DECIMAL_STEPS].tolist():
            extra_digits = np.round(np.log10(grid / self.min_grid_steps))
            capped_digits = np.minimum(self.lost_digits + extra_digits, _MAX_LOST_DIGITS_PER_VALUE)
            lost_digits = np.where(extra_digits < 0, 0, capped_digits)[:, None]
            evidence_digits = device.put(
                lost_digits * (self.max_grid_steps[:, None] >= grid), np.int8
            )
            is_coarser = device.put(lost_digits > 0)
            is_on_grid = _is_on_grid(segment.values, 1 / grid)
            digits = xp.astype(is_on_grid & has_changed, xp.int8) * evidence_digits
            window_digits = widen_rolling_sums(
                digits, 1, ROUNDING_WINDOW, segment.rows_since_outage
            )
            is_detected = _is_window_on_grid(is_on_grid, segment) & (
                window_digits >= _MIN_LOST_DIGITS
            )
            # Files are usually rounded as a whole, after which some sensors no longer change.
            row_digits = xp.sum(digits, axis=0)
            has_evidence = xp.any(is_detected, axis=0) | (row_digits >= _MIN_LOST_DIGITS)
            is_whole_row = has_evidence & xp.all(is_on_grid | ~is_coarser, axis=0)
            steps = xp.where(is_detected | (is_coarser & is_whole_row), grid, steps)
        return steps if xp.any(steps > 0) else None

    def _may_be_rounded(self, segment: Segment) -> bool:
        """Run a cheap pre-check on each sensor's finest grids, since most logs are not rounded."""
        device = get_device(segment.values)
        xp = device.xp
        inverse_step = self.get_device_arrays(segment.values).inverse_steps
        if len(self._roundable_sensors) < len(self.min_grid_steps):
            segment = segment._replace(values=device.take(segment.values, self._roundable_sensors))
        is_on_grid = _is_on_grid(segment.values, inverse_step)
        if xp.count_nonzero(is_on_grid) < _MIN_LOST_DIGITS // _MAX_LOST_DIGITS_PER_VALUE:
            return False
        is_whole_row = xp.all(device.take(is_on_grid, self._finest_sensors), axis=0)
        stays_on_grid = _is_window_on_grid(is_on_grid, segment)
        if not (xp.any(is_whole_row) or xp.any(stays_on_grid[:, 1:])):
            return False
        has_changed = _find_changed_values(segment)
        digits = xp.astype(is_on_grid & has_changed, xp.int8)
        if not (
            xp.any(is_whole_row)
            or xp.any(
                stays_on_grid
                & (widen_rolling_sums(digits, 1, ROUNDING_WINDOW, segment.rows_since_outage) > 1)
            )
        ):
            return False
        digits *= self.get_device_arrays(segment.values).lost_digits
        for extra_digits in range(1, _MAX_LOST_DIGITS_PER_VALUE):
            digits += xp.astype(
                _is_on_grid(segment.values, inverse_step / 10**extra_digits) & has_changed, xp.int8
            )
        window_digits = widen_rolling_sums(digits, 1, ROUNDING_WINDOW, segment.rows_since_outage)
        is_detected = stays_on_grid & (window_digits >= _MIN_LOST_DIGITS)
        return bool(
            xp.any(is_detected)
            or xp.any(is_whole_row & (xp.sum(digits, axis=0) >= _MIN_LOST_DIGITS))
        )


def _find_changed_values(segment: Segment) -> Array:
    """Return a mask of the nonzero values that differ from the previous row.

    A frozen or idle value can lie on a grid without being rounded.
    """
    xp = get_device(segment.values).xp
    previous = lag_values(segment.values, 1, segment.rows_since_outage)
    return (xp.abs(segment.values - previous) > 0) & (segment.values != 0)


def _is_window_on_grid(is_on_grid: Array, segment: Segment) -> Array:
    """Return whether all of the last `ROUNDING_WINDOW` values are on the grid."""
    xp = get_device(is_on_grid).xp
    return (
        widen_rolling_sums(
            xp.astype(~is_on_grid, xp.int8), 1, ROUNDING_WINDOW, segment.rows_since_outage
        )
        == 0
    )
