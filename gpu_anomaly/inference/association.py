"""Estimate how well one column predicts another, from pairs of rows with equal values.

Group means are unusable for this: a sample of a large table has only one or two rows per key.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

MIN_INFORMATION_GAIN = 0.1
"""Minimum information gain, in nats per row, for one column to be used to predict another."""

_SIMILARITY_Z_THRESHOLD = 4  # standard errors above which a similarity is significant


class RowPairs(NamedTuple):
    """The row indices of each pair, as two arrays of shape (n_pairs,)."""

    first: np.ndarray
    second: np.ndarray

    def select(self, mask: np.ndarray) -> "RowPairs":
        return RowPairs(self.first[mask], self.second[mask])

    def drop_equal(self, values: np.ndarray) -> "RowPairs":
        """Keep the pairs whose two rows differ in `values`, of shape (n_rows,)."""
        return self.select(values[self.first] != values[self.second])


def sample_row_pairs(codes: np.ndarray, step: int = 0) -> RowPairs:
    """Sample pairs of rows with equal codes or, with `step=1`, with consecutive codes.

    `codes` are integers of shape (n_rows,). Rows with the code -1 are never paired.
    """
    rows = np.random.default_rng(0).permutation(np.flatnonzero(codes >= 0))
    rows = rows[np.argsort(codes[rows], kind="stable")]
    sorted_codes = codes[rows]
    counts = np.bincount(sorted_codes, minlength=1)
    partner_indices = np.arange(len(rows)) + (counts[sorted_codes] if step else 1)
    partner_indices = np.minimum(partner_indices, len(rows) - 1)
    pairs = RowPairs(rows, rows[partner_indices])
    has_expected_code = sorted_codes[partner_indices] == sorted_codes + step
    return pairs.select(has_expected_code & (pairs.first != pairs.second))


def subsample_per_code(codes: np.ndarray, max_rows: int) -> np.ndarray:
    """Keep about `max_rows` random rows of each code, and set the other rows to -1."""
    counts = np.bincount(codes + 1)[codes + 1]
    return np.where(np.random.default_rng(0).random(len(codes)) * counts < max_rows, codes, -1)


class PairSimilarity(NamedTuple):
    """The similarity of paired rows in one column."""

    correlation: float
    """0 if paired rows are no more similar than random rows, and 1 if they are equal."""
    standard_error: float
    """The standard error of `correlation` under independence."""
    gain: float
    """The approximate information, in nats, that one row of a pair gives about the other."""

    @property
    def is_significant(self) -> bool:
        return self.correlation > _SIMILARITY_Z_THRESHOLD * self.standard_error

    def exceeds_double(self, other: "PairSimilarity") -> bool:
        """Return whether the correlation is significantly more than twice that of `other`."""
        standard_error = np.hypot(self.standard_error, other.standard_error)
        excess = self.correlation - max(2 * other.correlation, 0)
        return excess > _SIMILARITY_Z_THRESHOLD * standard_error


NO_SIMILARITY = PairSimilarity(0.0, 1.0, 0.0)


@dataclass(frozen=True)
class ContinuousTarget:
    """Numbers as ranks, or times of day as complex points on the unit circle. NaN is missing."""

    values: np.ndarray

    @classmethod
    def from_numbers(cls, numbers: np.ndarray) -> "ContinuousTarget":
        is_valid = ~np.isnan(numbers)
        _, indices, counts = np.unique(numbers[is_valid], return_inverse=True, return_counts=True)
        ranks = np.full(len(numbers), np.nan)
        ranks[is_valid] = (np.cumsum(counts) - counts / 2)[indices]
        return cls(ranks)

    @cached_property
    def _standardized(self) -> np.ndarray:
        observed = self.values[~np.isnan(self.values)]
        std = observed.std() if len(observed) else 0
        return (self.values - observed.mean()) / std if std else self.values * np.nan

    def compute_similarity(self, pairs: RowPairs) -> PairSimilarity:
        """Estimate the intraclass correlation of `pairs`."""
        first, second = self._standardized[pairs.first], self._standardized[pairs.second]
        products = (first * second.conj()).real
        is_valid = ~np.isnan(products)
        sum_of_squares = np.sum(np.abs(first[is_valid]) ** 2 + np.abs(second[is_valid]) ** 2) / 2
        if not sum_of_squares:
            return NO_SIMILARITY
        correlation = float(products[is_valid].sum() / sum_of_squares)
        standard_error = float(np.sqrt(products[is_valid] @ products[is_valid]) / sum_of_squares)
        return PairSimilarity(correlation, standard_error, -np.log1p(-min(correlation, 0.999)) / 2)


@dataclass(frozen=True)
class CategoricalTarget:
    """Nominal values as integer codes from 0, with -1 for missing values."""

    values: np.ndarray

    @cached_property
    def _collision_probability(self) -> float:
        """The probability that two random rows have equal values."""
        counts = np.bincount(self.values[self.values >= 0]).astype(float)
        n_rows = counts.sum()
        return float(counts @ (counts - 1) / (n_rows * (n_rows - 1))) if n_rows > 1 else 1.0

    def compute_similarity(self, pairs: RowPairs) -> PairSimilarity:
        """Estimate the chance-corrected agreement (kappa) of `pairs`."""
        first, second = self.values[pairs.first], self.values[pairs.second]
        is_valid = (first >= 0) & (second >= 0)
        n_pairs = np.count_nonzero(is_valid)
        expected = self._collision_probability
        if not (n_pairs and 0 < expected < 1):
            return NO_SIMILARITY
        observed = np.count_nonzero(is_valid & (first == second)) / n_pairs
        kappa = (observed - expected) / (1 - expected)
        variance = max(observed * (1 - observed), expected * (1 - expected))
        standard_error = np.sqrt(variance / n_pairs) / (1 - expected)
        gain = max(kappa, 0) * np.log(max(observed / expected, 2))
        return PairSimilarity(kappa, standard_error, gain)


PairTarget = ContinuousTarget | CategoricalTarget
