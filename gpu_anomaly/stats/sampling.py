"""Seeded uniform row samples of bounded size that merge across partitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_anomaly.utils.typing import Array

_SPLITMIX = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_SPLITMIX_INCREMENT, *_SPLITMIX_MULTIPLIERS = _SPLITMIX.view(np.int64).tolist()


@dataclass(frozen=True)
class ReservoirSample:
    """A reservoir sample: each row gets a uniform random key, and the smallest keys are kept.

    Attributes
    ----------
    size : int
        Maximum number of rows.
    keys : ndarray of shape (n_sampled,)
        Random key of each sampled row.
    rows : ndarray of shape (n_sampled, ...)
        Sampled rows, in their original order.
    """

    size: int
    keys: np.ndarray
    rows: np.ndarray

    @classmethod
    def draw_rows(
        cls, n_rows: int, take: Callable[..., np.ndarray], size: int, seed: Sequence[int]
    ) -> "ReservoirSample":
        """Sample up to `size` of `n_rows` rows.

        ``take()`` must return all rows, and ``take(indices)`` the rows at those indices.
        """
        rng = np.random.default_rng(seed)
        if n_rows <= size:
            return cls(size, rng.random(n_rows), take().copy())
        # Generate only the smallest keys, from exponential spacings, and assign them at random.
        sums = np.cumsum(rng.standard_exponential(size))
        keys = rng.permutation(sums) / (sums[-1] + rng.standard_gamma(n_rows + 1 - size))
        return cls(size, keys, take(np.sort(rng.choice(n_rows, size, replace=False))))

    def merge(self, other: "ReservoirSample") -> "ReservoirSample":
        """Return a uniform sample of the union of both populations."""
        keys = np.concatenate([self.keys, other.keys])
        keep = np.ones(len(keys), bool)
        if len(keys) > self.size:
            keep[np.argpartition(keys, self.size)[self.size :]] = False
        keep_self, keep_other = np.split(keep, [len(self.keys)])
        rows = np.concatenate([self.rows[keep_self], other.rows[keep_other]])
        return ReservoirSample(self.size, keys[keep], rows)


def compute_threshold_sample_size(false_alarm_rate: float, n_columns: int) -> int:
    """Return the number of rows to sample for estimating a threshold.

    The target is 100 rows above the threshold and at least 32,768 in total. It is capped at 64 MiB
    of float64, but never below 1,024 rows.
    """
    target_size = max(2**15, int(100 / false_alarm_rate))
    return max(min(target_size, (64 << 20) // (8 * n_columns)), 1024)


def hash_splitmix64(values: Array) -> Array:
    """Hash int64 values on any device with SplitMix64, which is a bijection.

    Model files store hashes from this function, so its output must never change.
    """
    values = values + _SPLITMIX_INCREMENT
    for shift, multiplier in zip((30, 27), _SPLITMIX_MULTIPLIERS, strict=True):
        values = (values ^ ((values >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return values


def compute_index_keys(start: int, n_rows: int) -> np.ndarray:
    """Return uniform keys in [0, 1) for `n_rows` rows. Each depends only on its row index."""
    indices = np.arange(start, start + n_rows, dtype=np.int64)
    bits = hash_splitmix64(indices * _SPLITMIX_INCREMENT).view(np.uint64)
    return (bits >> np.uint64(11)) * 2.0**-53
