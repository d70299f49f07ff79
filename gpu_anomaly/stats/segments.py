"""Vectorized segment reductions: per-group statistics with no loop over the groups."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_GRAM_TILE_VALUES = 2**20


@dataclass(frozen=True)
class RowSegments:
    """An assignment of rows to segments.

    Attributes
    ----------
    labels : ndarray of shape (n_rows,)
        Segment index of each row.
    count : int
        Number of segments, including empty ones.
    """

    labels: np.ndarray
    count: int

    @cached_property
    def sizes(self) -> np.ndarray:
        """Row count of each segment."""
        return np.bincount(self.labels, minlength=self.count)

    @cached_property
    def starts(self) -> np.ndarray:
        """Offset of each segment in `order`."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def order(self) -> np.ndarray:
        """Row indices, stably sorted by segment."""
        return np.argsort(self.labels, kind="stable")

    @cached_property
    def ranks(self) -> np.ndarray:
        """Zero-based index of each row within its segment."""
        ranks = np.empty(len(self.labels), int)
        ranks[self.order] = np.arange(len(ranks)) - self.starts[self.labels[self.order]]
        return ranks

    def draw_derangement(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a permutation that maps each row to another row of its segment.

        A row that is alone in its segment maps to itself.
        """
        order = np.lexsort([rng.random(len(self.labels)), self.labels])
        labels = self.labels[order]
        starts = self.starts[labels]
        successors = starts + (np.arange(len(order)) - starts + 1) % self.sizes[labels]
        permutation = np.empty_like(order)
        permutation[order] = order[successors]
        return permutation

    def compute_sums(self, rows: np.ndarray) -> np.ndarray:
        """Return the float64 sum of each segment of a 1-D or 2-D array."""
        if rows.ndim == 1:
            return np.bincount(self.labels, rows, self.count).astype(float)
        n_columns = rows.shape[1]
        bins = self.labels[:, None] * n_columns + np.arange(n_columns)
        sums = np.bincount(bins.ravel(), rows.ravel(), self.count * n_columns)
        return sums.astype(float, copy=False).reshape(self.count, n_columns)

    def compute_means(self, rows: np.ndarray) -> np.ndarray:
        """Return the mean of each segment, or 0 for an empty segment."""
        return (self.compute_sums(rows).T / np.maximum(self.sizes, 1)).T

    def compute_medians(self, values: np.ndarray) -> np.ndarray:
        """Return the lower median of each segment. It is undefined for an empty segment."""
        middles = np.minimum(self.starts + (self.sizes - 1) // 2, len(values) - 1)
        return values[np.lexsort([values, self.labels])[middles]]

    def compute_gram_matrices(self, rows: np.ndarray) -> np.ndarray:
        """Return ``rows.T @ rows`` of each segment, with shape (count, n_columns, n_columns).

        Segments are bucketed by the power of two of their size, and zero-padded within a bucket.
        """
        n_columns = rows.shape[1]
        padded = np.vstack([rows[self.order], np.zeros(n_columns)])
        result = np.zeros((self.count, n_columns, n_columns))
        exponents = np.frexp(self.sizes)[1]
        for exponent in np.unique(exponents[self.sizes > 0]).tolist():
            bucket = np.flatnonzero(exponents == exponent)
            offsets = np.arange(self.sizes[bucket].max())
            n_values = len(bucket) * len(offsets) * n_columns
            n_tiles = min(n_values // _GRAM_TILE_VALUES + 1, len(bucket))
            for segments in np.array_split(bucket, n_tiles):
                in_range = offsets < self.sizes[segments, None]
                tile = padded[np.where(in_range, self.starts[segments, None] + offsets, -1)]
                result[segments] = tile.mT @ tile
        return result
