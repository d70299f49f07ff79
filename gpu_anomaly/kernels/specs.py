"""Kernel specifications: what each kernel computes, described by float64 host arrays.

A mixture component scores scaled features z as offset + |W (z - center)|^2 / 2. Rotating W, so that
only its first rows depend on the numeric features, changes no score. In those rows each category
adds one table column, and the other rows reduce to one table value per pair of categories. So the
cost depends on the number of input columns, and not on the number of one-hot indicators.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.forks import ForkSafeLock, create_fork_safe_lock
from gpu_anomaly.utils.typing import Array, FloatType

IMPUTATION_CLIP = 1e6
"""Imputation clips scaled values to this magnitude. Larger ones add no information, and their
squares would absorb the other terms."""
DIAGONAL_JITTER_FACTOR = 1 + 1e-14
"""Multiplies the diagonal of a precision matrix, so that rounding keeps it positive definite."""
MIN_RELATIVE_LOG_DENSITY = -60.0
"""Lower bound of a log density relative to the maximum. `exp` is slow where it underflows."""

_TABLE_CHUNK_VALUES = 2**19  # Whitening matrix elements that are converted to tables at a time.


@dataclass(frozen=True)
class Scaling:
    """The affine map from raw to scaled values: (x - shift) / scale."""

    shift: np.ndarray
    scale: np.ndarray
    constant: np.ndarray
    """Mask of the columns that were constant in training. Their `scale` is a tolerance."""

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.shift) / self.scale

    def build_terms(self, dtype: FloatType) -> np.ndarray:
        """Stack shift, factor and correction, for (x - shift) * factor + correction in `dtype`.

        The correction compensates for rounding the shift to `dtype`, so a large offset loses no
        precision. It is 0 for a constant column, whose values round exactly as its shift does.
        """
        shift = self.shift.astype(dtype)
        correction = np.where(self.constant, 0, (shift - self.shift) / self.scale)
        return np.array([shift, 1 / self.scale, correction], dtype=dtype)

    @cached_property
    def supports_float32(self) -> bool:
        """Whether the shift, the scale and its inverse are safely within the float32 range."""
        magnitudes = np.concatenate([np.abs(self.shift), self.scale, 1 / self.scale])
        return bool(magnitudes.max() < 1e30)


@dataclass(frozen=True)
class WhiteningSpec:
    """The score of a scaled row z is offset + |matrix @ z|^2 / 2."""

    scaling: Scaling
    matrix: np.ndarray | None
    """Upper triangular, or None for the identity."""
    offset: float


class SphereGrid(NamedTuple):
    """A uniform grid over the scaled box, in C order, with candidate spheres for each cell."""

    shape: np.ndarray
    bounds: np.ndarray
    """The float32 lower and upper bounds of the maximum margin in each cell."""
    starts: np.ndarray
    sphere_indices: np.ndarray
    """int32. Entries `starts[c]:starts[c + 1]` are the spheres that can be maximal in cell c."""


@dataclass(frozen=True)
class SpheresSpec:
    """The score is the maximum margin over the spheres: radius minus distance to the center.

    A row outside the box is projected onto the box. Its score is the margin at the projection,
    if positive, plus the scaled L1 distance to the projection.
    """

    scaling: Scaling
    box_bounds: np.ndarray
    """The raw lower and upper bounds of the box, with shape (2, n_columns)."""
    padding: float
    """In scaled coordinates, the box is [-padding, 1 + padding]."""
    columns: np.ndarray
    """Indices of the columns in which the centers have coordinates."""
    centers: np.ndarray
    radii: np.ndarray
    sample_points: np.ndarray
    """Representative scaled query points, used to select a search strategy."""
    _grid_cache: list[SphereGrid] = field(default_factory=list, init=False)
    _lock: ForkSafeLock = field(default_factory=create_fork_safe_lock, init=False)

    def get_grid(self) -> SphereGrid:
        """Return the lookup grid, which is built on first use and shared by all kernels."""
        from gpu_anomaly.kernels.numba.sphere_grid import build_score_grid

        with self._lock:
            if not self._grid_cache:
                arrays = build_score_grid(self.centers, self.radii, self.padding)
                self._grid_cache.append(SphereGrid(*arrays))
        return self._grid_cache[0]

    def build_terms(self, dtype: FloatType) -> np.ndarray:
        """Return the three scaling terms and the two box bounds, with shape (5, n_columns)."""
        return np.concatenate([self.scaling.build_terms(dtype), self.box_bounds], dtype=dtype)

    def build_table(self, dtype: FloatType) -> np.ndarray:
        """Return one row per sphere: its center, followed by its radius."""
        return np.column_stack([self.centers, self.radii]).astype(dtype)


@dataclass(frozen=True)
class NeighborsSpec:
    """A k-nearest-neighbor query of scaled rows among `sites`."""

    scaling: Scaling
    sites: np.ndarray


@dataclass(slots=True)
class MixtureBatch:
    """The input of a mixture kernel: C-contiguous arrays of equal length, on one device."""

    numbers: Array
    """Shape (n_rows, n_numeric). On the CPU, it may be a `ColumnarArray`."""
    codes: Array | None = None
    """int32 levels of shape (n_rows, n_categories). A negative code is treated as level 0."""
    mixture_indices: Array | None = None
    """The int32 index of each row's mixture, or None for the first mixture."""
    skip_finite_check: bool = False
    """Whether `numbers` is already validated, so that a kernel need not synchronize to check it."""
    is_complete: bool = False
    """Whether `numbers` is known to hold no NaN, so that imputation can be skipped."""

    def __len__(self) -> int:
        return self.numbers.shape[0]

    def __getitem__(self, row_slice: slice) -> "MixtureBatch":
        codes = None if self.codes is None else self.codes[row_slice, :]
        mixture_indices = None if self.mixture_indices is None else self.mixture_indices[row_slice]
        return MixtureBatch(
            self.numbers[row_slice, :], codes, mixture_indices, self.skip_finite_check
        )

    def select_rows(self, indices: Array, numbers: Array) -> "MixtureBatch":
        """Return the rows at `indices`, with `numbers` as their numeric values."""
        take = get_device(numbers).xp.take
        codes = None if self.codes is None else take(self.codes, indices, axis=0)
        mixture_indices = (
            None if self.mixture_indices is None else take(self.mixture_indices, indices)
        )
        return MixtureBatch(numbers, codes, mixture_indices, self.skip_finite_check)


class LookupTables(NamedTuple):
    """The tables of a `MixtureSpec`.

    A row's terms are its scaled numeric values, its one-hot levels, and a constant 1.
    """

    columns: np.ndarray
    """Each term's contribution to the whitened row, with shape (n_terms, n_components, n_numeric).
    It is triangular in the numeric terms: term j contributes only to outputs 0 to j."""
    pairs: np.ndarray
    """Shape (n_pairs, n_components). Row `count_pairs(a) + b` is the score of levels a >= b."""


@dataclass(frozen=True, eq=False)
class MixtureSpec:
    """The score is the negative log density of a row's mixture, plus its pair penalties."""

    scaling: Scaling
    """Its arrays have shape (n_mixtures, n_features)."""
    centers: Sequence[np.ndarray]
    whitenings: Sequence[np.ndarray]
    """For each mixture, its components' upper triangular whitening matrices for scaled rows."""
    offsets: np.ndarray
    """The score of each component at its center, concatenated over the mixtures."""
    category_indices: np.ndarray
    """The category index of each feature that is passed as a code, and -1 for the others."""
    pair_penalties: Sequence[np.ndarray] = ()
    """For each mixture, the (n_levels, n_levels) penalties for rows that contain both levels."""

    @cached_property
    def numeric_features(self) -> np.ndarray:
        """Indices of the features that are passed as numbers."""
        return np.flatnonzero(self.category_indices < 0)

    @cached_property
    def indicator_features(self) -> np.ndarray:
        """Indices of the other features, sorted by category."""
        return np.argsort(self.category_indices, kind="stable")[len(self.numeric_features) :]

    @cached_property
    def level_starts(self) -> np.ndarray:
        """The start of each category in `indicator_features`."""
        return np.unique(self.category_indices[self.indicator_features], return_index=True)[1]

    @cached_property
    def component_counts(self) -> np.ndarray:
        """The number of components in each mixture."""
        return np.array([len(centers) for centers in self.centers])

    @cached_property
    def component_starts(self) -> np.ndarray:
        """The index of each mixture's first component, followed by the total component count."""
        return np.concatenate([[0], np.cumsum(self.component_counts)])

    @cached_property
    def max_components(self) -> int:
        return int(self.component_counts.max())

    @cached_property
    def numeric_scaling(self) -> Scaling:
        arrays = self.scaling.shift, self.scaling.scale, self.scaling.constant
        return Scaling(*(array[:, self.numeric_features] for array in arrays))

    @cached_property
    def distinct_pair_penalties(self) -> tuple[np.ndarray, np.ndarray]:
        """A zero table followed by the nonzero `pair_penalties`, and each mixture's index there."""
        is_nonzero = np.array(
            [bool(table.any()) for table in self.pair_penalties]
            or [False] * len(self.component_counts)
        )
        zeros = np.zeros((len(self.indicator_features), len(self.indicator_features)))
        tables = [self.pair_penalties[index] for index in np.flatnonzero(is_nonzero).tolist()]
        return np.array([zeros, *tables]), is_nonzero * np.cumsum(is_nonzero)

    @cached_property
    def tables(self) -> LookupTables:
        n_components = len(self.offsets)
        n_numeric = len(self.numeric_features)
        columns = np.empty((len(self.category_indices) + 1, n_components, n_numeric))
        pairs = np.empty((count_pairs(len(self.indicator_features)), n_components))
        for component_slice, mixture_indices, whitenings in self.iter_chunks():
            terms = self.compute_term_coefficients(component_slice, mixture_indices, whitenings)
            if len(self.indicator_features):
                basis = np.linalg.qr(terms[..., :n_numeric]).Q
                projected = basis.mT @ terms
                residuals = terms[..., n_numeric:] - basis @ projected[..., n_numeric:]
                pair_scores = self._compute_pair_scores(residuals[..., :-1], mixture_indices)
                pairs[:, component_slice] = pair_scores.T
                terms = np.triu(projected)
            columns[:, component_slice] = terms.transpose(2, 0, 1)
        return LookupTables(columns, pairs)

    def iter_chunks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield chunks of components as (slice, mixture indices, whitening matrices)."""
        step = max(
            _TABLE_CHUNK_VALUES // (len(self.category_indices) ** 2 * self.max_components), 1
        )
        for start in range(0, len(self.component_counts), step):
            stop = min(start + step, len(self.component_counts))
            component_slice = slice(self.component_starts[start], self.component_starts[stop])
            mixture_indices = np.repeat(np.arange(start, stop), self.component_counts[start:stop])
            yield component_slice, mixture_indices, np.concatenate(self.whitenings[start:stop])

    def compute_term_coefficients(
        self, component_slice: slice, mixture_indices: np.ndarray, matrices: np.ndarray
    ) -> np.ndarray:
        """Convert a chunk's `matrices` from acting on centered, scaled rows to acting on terms.

        A level's coefficient covers the centered indicators of its whole category. Indicators sum
        to 1, so their individual coefficients are very large, and would cancel poorly in float32.
        """
        centers = self._all_centers[component_slice]
        n_numeric = len(self.numeric_features)
        terms = np.empty((*matrices.shape[:2], len(self.category_indices) + 1))
        terms[..., :n_numeric] = (
            matrices[..., self.numeric_features] if len(self.indicator_features) else matrices
        )
        terms[..., -1:] = terms[..., :n_numeric] @ -centers[:, self.numeric_features, None]
        if len(self.indicator_features):
            shift = self.scaling.shift[mixture_indices][:, self.indicator_features]
            scale = self.scaling.scale[mixture_indices][:, self.indicator_features]
            slopes = matrices[..., self.indicator_features] / scale[:, None]
            means = shift + centers[:, self.indicator_features] * scale
            category_means = np.add.reduceat(slopes * means[:, None], self.level_starts, axis=2)
            terms[..., n_numeric:-1] = (
                slopes - category_means[..., self.category_indices[self.indicator_features]]
            )
        return terms

    @cached_property
    def _all_centers(self) -> np.ndarray:
        return np.concatenate(self.centers)

    def _compute_pair_scores(
        self, residuals: np.ndarray, mixture_indices: np.ndarray
    ) -> np.ndarray:
        """Return the scores of level pairs, with shape (components in the chunk, n_pairs).

        `residuals` are the levels' whitened offsets, orthogonal to the numeric features' span.
        """
        rows, columns = np.tril_indices(len(self.indicator_features))
        scores = (residuals.mT @ residuals)[:, rows, columns]
        scores[:, rows == columns] /= 2
        if self.pair_penalties:
            penalties = np.array(self.pair_penalties[mixture_indices[0] : mixture_indices[-1] + 1])
            scores += penalties[:, rows, columns][mixture_indices - mixture_indices[0]]
        return scores


@dataclass(frozen=True, eq=False)
class ImputationSpec:
    """Impute each NaN by its conditional mean, under the component that minimizes the row's score.

    With precision P and offset d, minimizing over the missing cells M lowers the squared distance
    by (Pd)_M' inv(P_MM) (Pd)_M. If P is ill-conditioned, both quantities are huge. Their difference
    is then only accurate enough to select a component, in float64, so the imputed row is rescored.
    """

    mixtures: MixtureSpec
    costs: np.ndarray
    """The score that a missing value adds, with shape (n_mixtures, n_features)."""

    @cached_property
    def terms(self) -> np.ndarray:
        """Shift, scale, inverse scale and cost, with shape (n_mixtures, 4, n_numeric)."""
        scaling = self.mixtures.numeric_scaling
        costs = self.costs[:, self.mixtures.numeric_features]
        return np.stack([scaling.shift, scaling.scale, 1 / scaling.scale, costs], axis=1)

    @cached_property
    def precisions(self) -> np.ndarray:
        """Jittered precisions given the categories, of shape (n_components, d, d) for d numbers."""
        d = len(self.mixtures.numeric_features)
        columns = np.ascontiguousarray(self.mixtures.tables.columns[:d].transpose(1, 0, 2))
        precisions = columns @ columns.mT
        precisions[:, np.arange(d), np.arange(d)] *= DIAGONAL_JITTER_FACTOR
        return precisions

    @cached_property
    def float32_error(self) -> float:
        """A bound on the whitened error of rounding a typical imputed value to float32."""
        scaling = self.mixtures.numeric_scaling
        magnitudes = np.max(np.abs(scaling.shift) / scaling.scale + 1, axis=0)
        slopes = np.sqrt(np.diagonal(self.precisions, axis1=1, axis2=2).max(axis=0))
        return float(np.finfo(np.float32).eps) * float(np.max(magnitudes * slopes, initial=0))


@dataclass(frozen=True, eq=False)
class ScoreDecreaseSpec:
    """For each column, the largest decrease of a row's minimum component score by changing it."""

    mixtures: MixtureSpec
    column_indices: np.ndarray
    """The column index of each feature. The indicators of a category change together."""

    @cached_property
    def column_sizes(self) -> np.ndarray:
        """The number of features in each column."""
        return np.bincount(self.column_indices)

    @cached_property
    def table(self) -> np.ndarray:
        """Like `LookupTables.columns`, projected on an orthonormal basis for each column.

        A column's basis spans its whitened directions. Half the sum of the squared projections is
        the decrease of that component's score.
        """
        spec = self.mixtures
        n_features = len(self.column_indices)
        order = np.argsort(self.column_indices, kind="stable")
        ends = np.cumsum(self.column_sizes).tolist()
        multi_feature_slices = [
            slice(end - size, end)
            for end, size in zip(ends, self.column_sizes, strict=True)
            if size > 1
        ]
        table = np.empty((n_features + 1, len(spec.offsets), n_features))
        for component_slice, mixture_indices, whitenings in spec.iter_chunks():
            basis = whitenings[..., order]
            basis /= np.linalg.norm(basis, axis=1, keepdims=True)
            for feature_slice in multi_feature_slices:
                basis[..., feature_slice] = np.linalg.qr(basis[..., feature_slice]).Q
            projections = basis.mT @ whitenings
            terms = spec.compute_term_coefficients(component_slice, mixture_indices, projections)
            table[:, component_slice] = terms.transpose(2, 0, 1)
        return table


@dataclass(frozen=True, eq=False)
class MixtureAttribution:
    """Twice the decreases of `decrease_spec`, with the penalties of each category's level added.

    A missing value gets 0, and a row that would overflow is scaled down as a whole.
    """

    decrease_spec: ScoreDecreaseSpec
    max_scaled: float
    """Scaled values are clipped to this magnitude."""


KernelSpec = (
    WhiteningSpec | SpheresSpec | NeighborsSpec | MixtureSpec | ImputationSpec | ScoreDecreaseSpec
)
"""The specs that every backend implements."""


def count_pairs(n: Array) -> Array:
    """Return the number of pairs a >= b among `n` items: the start of row `n` in a packed table."""
    return n * (n + 1) // 2
