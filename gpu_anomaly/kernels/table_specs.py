"""Specs of the kernels of a table's pipeline, which only the CUDA backend fuses.

Their reference implementations are the encoders and scorers that build these specs.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gpu_anomaly.kernels.specs import Scaling


@dataclass(frozen=True)
class NumberEncoding:
    """Sentinels and infinities become NaN, and heavy-tailed columns pass through asinh.

    Each array has one entry per column.
    """

    sentinels: np.ndarray
    """Shape (n_sentinels, n_columns), padded with NaN."""
    is_infinity_unseen: np.ndarray
    """Where False, infinity counts as missing."""
    constants: np.ndarray
    tolerances: np.ndarray
    """A value farther than this from its column's constant is unseen. NaN if there is none."""
    medians: np.ndarray
    asinh_scales: np.ndarray
    """Where positive, a value becomes asinh((value - median) / scale)."""


@dataclass(frozen=True)
class SimilarityTerms:
    """The terms of `ConfirmedCaseModel.compute_scores`. With no centers, scores stay unguided."""

    centers: np.ndarray
    weights: np.ndarray
    slopes: np.ndarray
    log_odds_pieces: np.ndarray
    deviation_pieces: np.ndarray
    """Maps to surprisal, of shape (n_pieces, 3): upper bound, slope and intercept."""
    intercept: float = 0.0
    width: float = 1.0
    min_exponent: float = 0.0
    deviation_slope: float = 0.0
    deviation_cap: float = 1.0
    log_odds_offset: float = 0.0
    deviation_offset: float = 0.0
    breakpoint: float = 0.0
    damping: float = 1.0
    """The slope of the deviation's surprisal beyond `breakpoint`."""


@dataclass(frozen=True)
class SuppressionTerms:
    """Caps at `score` a row within its nearest point's radius and maximum deviation."""

    points: np.ndarray
    radii: np.ndarray
    max_deviations: np.ndarray
    score: float = 0.0


@dataclass(frozen=True)
class GuidedCorrection:
    """Turns a row's features and unguided score into its guided score."""

    sources: np.ndarray
    """Shape (n_features, 2): the column among the numbers, codes and evidence end to end, and for
    an indicator its level."""
    scaling: Scaling
    max_scaled: float
    feature_factors: np.ndarray
    """A point is asinh of the scaled features, times these."""
    score_median: float
    score_step: float
    max_deviation: float
    """The deviation is asinh((unguided score - median) / step), and at most this."""
    similarity: SimilarityTerms
    suppression: SuppressionTerms


class LinkKind(IntEnum):
    """What a key's conditional distribution is a distribution of."""

    NUMBER = 0
    TIME_OF_DAY = 1
    CATEGORY = 2
    WEEKDAY = 3
    KEY = 4


LINK_DTYPE = np.dtype(
    [
        *((name, "i8") for name in ("kind", "key_column", "source_column", "tail_count")),
        *((name, "i8", 2) for name in ("keys", "pairs", "values")),
        *((f"{name}_start", "i8") for name in ("counts", "means", "scatters")),
        *((f"{name}_start", "i8") for name in ("pair_counts", "rarities")),
        *((name, "f8") for name in ("median", "asinh_scale", "log_unit", "center", "spread")),
        *((name, "f8") for name in ("prior_weight", "pooled_rows", "pooled_variance")),
        *((name, "f8") for name in ("max_scaled", "max_learned")),
        ("prior_means", "f8", 2),
        ("tails", "f8", (2, 5)),
    ]
)
"""One conditional distribution, as `Link` in cuda/keys.cu lays it out."""


@dataclass(frozen=True)
class KeyLinks:
    """The conditional distributions of all keys, and the map from surprisal to score."""

    links: np.ndarray
    """Of `LINK_DTYPE`. They point into `hashes` and `statistics`."""
    hashes: np.ndarray
    statistics: np.ndarray
    quantiles: np.ndarray
    quantile_step: float
    """`quantiles[i]` is the score whose surprisal is i steps."""
    discount: float
    """Subtracted from a row's largest surprisal."""
