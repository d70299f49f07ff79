"""Detect cumulative counters, and convert them to rates."""

import numpy as np

from gpu_anomaly.monitoring.features import Segment, forward_fill, lag_values
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array

MAX_RATE_LOOKBACK = 8
"""Maximum number of rows that one rate spans when samples are missing."""

_MIN_COUNTER_INCREMENTS = 3  # For a column that never decreases.
# For a column that resets or counts down, which a setpoint can do by chance.
_MIN_AMBIGUOUS_COUNTER_STEPS = 20
_MIN_INCREMENTS_PER_RESET = 3  # Admits a daily total that is sampled every six hours.
_MIN_RESET_SIZE = 2.5  # In median increments. A noisy gauge drops by about one.
_MAX_FRACTION_AFTER_RESET = 0.1  # Fraction of the value before the reset.


def infer_counter_direction(column: np.ndarray) -> int:
    """Return 1 for an increasing counter, -1 for a decreasing counter and 0 for a gauge."""
    values = column[~np.isnan(column)]
    differences = np.diff(values)
    n_increases = int(np.count_nonzero(differences > 0))
    n_decreases = int(np.count_nonzero(differences < 0))
    if not n_decreases:
        return int(n_increases >= _MIN_COUNTER_INCREMENTS)
    if not n_increases:
        return -int(n_decreases >= _MIN_AMBIGUOUS_COUNTER_STEPS)
    min_increases = max(_MIN_AMBIGUOUS_COUNTER_STEPS, _MIN_INCREMENTS_PER_RESET * n_decreases)
    if n_increases < min_increases or values.min() < 0:
        return 0
    increments = differences[differences > 0]
    before = values[:-1][differences < 0]
    after = values[1:][differences < 0]
    is_near_zero = after <= np.maximum(
        _MAX_FRACTION_AFTER_RESET * before, 2 * np.quantile(increments, 0.9)
    )
    is_large_drop = before - after >= _MIN_RESET_SIZE * np.median(increments)
    return int(np.mean(is_near_zero & is_large_drop) > 0.5)


def compute_counter_rates(
    values: Array, directions: Array, segment: Segment, per_unit_time: bool
) -> Array:
    """Compute the rate of each counter since its previous observed value.

    Parameters
    ----------
    values : array of shape (n_counters, n_rows)
        Cumulative values, NaN where missing.
    directions : array of shape (n_counters, 1), or int
        1 for an increasing counter and -1 for a decreasing one.
    segment : Segment
        Supplies the timestamps and outages of the rows.
    per_unit_time : bool
        Whether rates are per unit of time rather than per row.

    Returns
    -------
    array of shape (n_counters, n_rows)
        NaN at a reset, because the increment just before the reset is unknown.
    """
    device = get_device(values)
    xp = device.xp
    n_rows = values.shape[1]
    time = (
        segment.elapsed
        if per_unit_time
        else xp.arange(n_rows, dtype=xp.float64, device=device.xp_device)
    )
    filled_values = values
    filled_times = time[None, :]
    if xp.any(missing := xp.isnan(values)):
        filled_values = forward_fill(values, MAX_RATE_LOOKBACK - 1, segment.rows_since_outage)
        filled_times = forward_fill(
            xp.where(missing, xp.nan, filled_times),
            MAX_RATE_LOOKBACK - 1,
            segment.rows_since_outage,
        )
    increments = (
        values - lag_values(filled_values, 1, segment.rows_since_outage, xp.nan)
    ) * directions
    durations = time - lag_values(filled_times, 1, segment.rows_since_outage, xp.nan)
    valid_increments = xp.where(increments >= 0, increments, xp.nan)
    return valid_increments / xp.where(durations > 0, durations, xp.nan)
