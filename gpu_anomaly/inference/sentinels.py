"""Detect sentinels: numbers that encode a missing value, such as -999."""

import re
from collections import defaultdict

import numpy as np

from gpu_anomaly.inference.column_names import is_measure_name
from gpu_anomaly.preprocessing.encoders import add_float32_sentinels

_MIN_SENTINEL_COUNT = 3
# A value in a smaller fraction of the rows could be an anomaly, so it is left to be flagged.
_MIN_SENTINEL_FRACTION = 0.01
# Distance from a sentinel to the nearest real value, in median steps of the column.
_MIN_SENTINEL_DISTANCE = 5
_INTEGER_TYPE_LIMITS = {-32768, -32767, 32767, 65535, 2**31 - 1, -(2**31), 2**32 - 1}


def find_sentinels(columns: dict[str, np.ndarray], ranking: bool) -> dict[str, tuple[float, ...]]:
    """Return the sorted sentinels of each column.

    A sentinel has a conventional form, repeats, and is isolated at one extreme of its column.
    A stuck sensor's value also repeats and is isolated, but has no conventional form.

    In normal training data, the frequency of a sentinel is summed over all columns. With
    `ranking`, the data contains anomalies, so each column must reach the minimum on its own.
    """
    candidates = {name: _find_sentinel_candidates(name, values) for name, values in columns.items()}
    totals: defaultdict[float, float] = defaultdict(float)
    for fractions in candidates.values():
        for sentinel, fraction in fractions.items():
            totals[sentinel] += fraction
    return {
        name: tuple(
            sorted(
                sentinel
                for sentinel in fractions
                if (fractions if ranking else totals)[sentinel] >= _MIN_SENTINEL_FRACTION
            )
        )
        for name, fractions in candidates.items()
    }


def _find_sentinel_candidates(name: str, values: np.ndarray) -> dict[float, float]:
    """Map each candidate to its fraction of the rows. Removing one can expose another."""
    fractions: dict[float, float] = {}
    remaining = values[~np.isnan(values)]
    while len(remaining) and (extreme := _find_extreme_sentinel(name, remaining)) is not None:
        fractions[_round_sentinel(extreme)] = np.count_nonzero(remaining == extreme) / len(values)
        remaining = remaining[remaining != extreme]
    return fractions


def _find_extreme_sentinel(name: str, values: np.ndarray) -> float | None:
    for extreme in (values.min(), values.max()):
        if _MIN_SENTINEL_COUNT <= np.count_nonzero(values == extreme) < len(values):
            sentinel, remaining = _round_sentinel(extreme), values[values != extreme]
            if _has_sentinel_form(sentinel, name) and _is_isolated_value(sentinel, remaining):
                return float(extreme)
    return None


def _round_sentinel(value: float) -> float:
    """Remove the digits that a conversion from float32 added."""
    return value if value in _INTEGER_TYPE_LIMITS else float(f"{value:.7g}")


def _has_sentinel_form(value: float, name: str) -> bool:
    """Match conventional sentinels. 999 and -100 count unless `name` denotes an amount."""
    pattern = r"-9{3,}(\.9+)?|9{6,}(\.9+)?"
    if not is_measure_name(name):
        pattern += r"|9{3,}(\.9+)?|-9+(\.9+)?|99\.99+|-1|-[1-9]00+|-?(7777+|8888+)"
    return bool(re.fullmatch(pattern, f"{value:.10g}")) or value in _INTEGER_TYPE_LIMITS


def _is_isolated_value(value: float, others: np.ndarray) -> bool:
    """Return whether `value` lies farther beyond `others` than their tail and step size explain.

    For a negative `value` among non-negative `others`, only the step size counts.
    """
    sign = 1 if value > np.median(others) else -1
    q25, q75, q90, extreme = np.quantile(sign * others, [0.25, 0.75, 0.9, 1])
    steps = np.diff(np.unique(others))
    step = np.median(steps) if len(steps) else max(abs(extreme), 1)
    margin = 0 if value < 0 <= others.min() else max((q75 - q25) / 2, 2 * (extreme - q90))
    return bool(sign * value - extreme > max(margin, _MIN_SENTINEL_DISTANCE * step))


def mask_sentinels(values: np.ndarray, sentinels: tuple[float, ...]) -> np.ndarray:
    """Return `values` with NaN in place of `sentinels`."""
    if not sentinels:
        return values
    return np.where(np.isin(values, add_float32_sentinels(sentinels)), np.nan, values)
