"""Profiles of groups that are too small for a model of their own, and their scorer."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.table_scorers import GroupedScorer
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.kernels.array_api.mixtures import gather_rows
from gpu_anomaly.preprocessing.encoded import (
    NO_CODE,
    EncodedBatch,
    FeatureLayout,
    replace_columns,
    take_columns,
)
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

_LEVEL_PRIOR_WEIGHTS = np.array([0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300])  # candidates, in rows
# A category is modeled per group if its gain in log likelihood exceeds the sum of these two terms.
_MIN_GAIN_PER_ROW = 0.01
_MIN_TOTAL_GAIN = 5.0
_MAX_COUNT_TABLE_SIZE = 2**22

# The upper quantiles of chi-squared / 2 exceed its mean in proportion to this power of the mean.
_CHI_SQUARED_TAIL_EXPONENT = 0.4
_CATEGORY_NS_PER_ROW = 30
_CATEGORY_SCRATCH_BYTES = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupLevelFrequencies(FrozenState):
    """Smoothed level frequencies per group, for the categories in which the groups differ.

    A level's frequency in a group of n rows is (count + a * p) / (n + a), where a is the category's
    prior weight and p is the level's frequency in the whole table.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "category_indices": ("int64", ("c",)),
        "cardinalities": ("int64", ("c",)),
        "prior_weights": ("float64", ("c",)),
        "counts": ("int32", ("g", "levels")),
    }

    category_indices: np.ndarray
    cardinalities: np.ndarray
    prior_weights: np.ndarray
    counts: np.ndarray
    """One row per group, with the levels of all the categories concatenated."""

    @classmethod
    def from_codes(
        cls, codes: np.ndarray, cardinalities: np.ndarray, groups: np.ndarray, n_groups: int
    ) -> "GroupLevelFrequencies":
        """Select the categories and their prior weights by leave-one-out likelihood."""

        def count_levels(category_index: int) -> np.ndarray:
            n_levels = cardinalities[category_index]
            is_observed = codes[:, category_index] >= 0
            flat_indices = groups[is_observed] * n_levels + codes[is_observed, category_index]
            return np.bincount(flat_indices, minlength=n_groups * n_levels).reshape(n_groups, -1)

        n_categories = len(cardinalities)
        gains = np.array([_compute_loo_gains(count_levels(index)) for index in range(n_categories)])
        gains = gains.reshape(n_categories, len(_LEVEL_PRIOR_WEIGHTS))
        best_gains = gains.max(axis=1)
        order = np.argsort(-best_gains, kind="stable")
        order = order[best_gains[order] > _MIN_TOTAL_GAIN + _MIN_GAIN_PER_ROW * len(groups)]
        table_sizes = np.cumsum(cardinalities[order]) * n_groups
        selected = np.sort(order[table_sizes <= _MAX_COUNT_TABLE_SIZE])
        return cls(
            category_indices=selected,
            cardinalities=cardinalities[selected],
            prior_weights=_LEVEL_PRIOR_WEIGHTS[gains[selected].argmax(axis=1)],
            counts=np.hstack([np.empty((n_groups, 0), int), *map(count_levels, selected.tolist())]),
        )

    def check_consistency(self) -> None:
        if (n_levels := self.cardinalities.sum()) != self.counts.shape[1]:
            raise ValueError(
                f"counts must have shape (n_groups, {n_levels}), got {self.counts.shape}"
            )
        if self.cardinalities.min(initial=1) < 1:
            raise ValueError(f"cardinalities must be positive, got {self.cardinalities}")
        if self.counts.min(initial=0) < 0:
            raise ValueError(f"counts must be non-negative, got a minimum of {self.counts.min()}")
        if self.prior_weights.min(initial=1) <= 0:
            raise ValueError(f"prior_weights must be positive, got {self.prior_weights}")

    @cached_property
    def _count_tables(self) -> list[np.ndarray]:
        """One array of shape (n_groups, n_levels) per category."""
        return np.split(self.counts, np.cumsum(self.cardinalities), axis=1)[:-1]

    def get_modal_levels(self, rows: EncodedBatch) -> Array:
        """Return the most frequent level in each row's group, of shape (n_rows, n_categories)."""

        def build_mode_table() -> np.ndarray:
            modes = [table.argmax(axis=1) for table in self._count_tables]
            return np.reshape(modes, (len(modes), len(self.counts))).T

        device = rows.device
        mode_table = self.get_cached(
            "modes", device, lambda: device.put(build_mode_table(), np.int32)
        )
        return gather_rows(mode_table, _clip_group_indices(rows))

    def _build_lookup_arrays(self) -> list[np.ndarray]:
        tables = self._count_tables
        frequencies = np.concatenate([_compute_pooled_frequencies(table) for table in tables])
        totals = np.array([table.sum(axis=1) for table in tables], float).T
        starts = np.cumsum(self.cardinalities) - self.cardinalities
        return [
            self.category_indices,
            starts,
            self.prior_weights,
            frequencies,
            totals,
            self.counts.ravel(),
        ]

    def compute_surprisals(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        """Return log(pooled frequency / group frequency) of each row's levels, or 0 if negative.

        The result has shape (n_rows, n_categories), and is 0 for a missing value.
        """
        device = rows.device
        xp = device.xp
        if not len(self.category_indices):
            return device.empty((len(rows), 0), np.float64)
        category_indices, starts, prior_weights, frequencies, totals, counts = self.get_cached(
            "arrays", device, lambda: [*map(device.put, self._build_lookup_arrays())]
        )
        groups = _clip_group_indices(rows)
        codes = xp.take(rows.codes, category_indices, axis=1)
        levels = xp.maximum(codes, 0) + starts
        counts = gather_rows(counts, levels + groups[:, None] * self.counts.shape[1])
        counts = xp.maximum(xp.astype(counts, xp.float64) - float(leave_one_out), 0.0)
        totals = xp.maximum(gather_rows(totals, groups) - float(leave_one_out), 0.0)
        log_ratios = xp.log(
            (totals + prior_weights) / (counts / gather_rows(frequencies, levels) + prior_weights)
        )
        return xp.where(codes < 0, 0.0, xp.maximum(log_ratios, 0.0))


def _clip_group_indices(rows: EncodedBatch) -> Array:
    """Return each row's group index, with 0 for an unseen group."""
    return rows.device.xp.maximum(rows.group_indices, 0)


def _compute_pooled_frequencies(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(axis=0) + 0.5
    return totals / totals.sum()


def _compute_loo_gains(counts: np.ndarray) -> np.ndarray:
    """Return the gain in leave-one-out log likelihood of group frequencies over pooled ones.

    `counts` has shape (n_groups, n_levels). There is one gain per entry of `_LEVEL_PRIOR_WEIGHTS`.
    """
    groups, levels = np.nonzero(counts)
    level_counts = counts[groups, levels]
    other_row_counts = (counts.sum(axis=1) - 1)[groups]
    prior_weights = _LEVEL_PRIOR_WEIGHTS[:, None]
    numerators = (level_counts - 1) / _compute_pooled_frequencies(counts)[levels] + prior_weights
    return np.log(numerators / (other_row_counts + prior_weights)) @ level_counts


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNumericBlock(FrozenState):
    """A small Gaussian mixture per stratum, over one block of a table's numeric columns.

    A stratum is a group or, if `category_index` is set, the rows of a group that have one level of
    that category, such as a machine in one operating mode.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "columns": ("int64", ("d",)),
        "has_mixture": ("bool", ("strata",)),
    }

    columns: np.ndarray
    category_index: int | None
    n_levels: int
    scorer: GroupedScorer
    """Its groups are the strata, and each threshold is the mean score of the stratum's rows."""
    has_mixture: np.ndarray
    """Mask of the strata that have a mixture. The rows of the others get a surprisal of 0."""
    damping: float = 1.0
    """Factor on the surprisals, which keeps a heavy-tailed block from dominating the others."""

    def check_consistency(self) -> None:
        if not isinstance(self.scorer, GroupedScorer):
            raise ValueError(f"scorer must be a GroupedScorer, got {type(self.scorer).__name__}")
        if len(self.has_mixture) != len(self.scorer.scorer_indices):
            raise ValueError(
                f"has_mixture must have length {len(self.scorer.scorer_indices)}, got "
                f"{len(self.has_mixture)}"
            )
        n_numeric = len(self.scorer.layout.numeric_indices)
        if not len(self.columns) == self.scorer.n_columns == n_numeric:
            raise ValueError(
                f"scorer must have {len(self.columns)} features, all numeric, "
                f"got {self.scorer.n_columns}, of which {n_numeric} are numeric"
            )

    def is_compatible(self, layout: FeatureLayout) -> bool:
        """Return whether `layout` has the numeric columns and the category of this block."""
        categories = [(None, 1), *enumerate(layout.level_counts.tolist())]
        has_columns = np.isin(self.columns, np.arange(len(layout.numeric_indices))).all()
        return bool(has_columns) and (self.category_index, self.n_levels) in categories

    def compute_surprisals(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        block, has_mixture = self._extract_block(rows)
        excess = rows.device.empty((len(rows),), np.float64)
        if leave_one_out:
            self.scorer.compute_loo_scores(block, excess)
        else:
            self.scorer.compute_scores(block, excess)
        surprisals = 1 + excess / max(len(self.columns) / 2, 1) ** _CHI_SQUARED_TAIL_EXPONENT
        return rows.device.xp.where(has_mixture, self.damping * surprisals, 0.0)

    def merge_attributions(self, rows: EncodedBatch, attributions: Array) -> Array:
        """Return the elementwise maximum of all columns' `attributions` and this block's."""
        xp = rows.device.xp
        block, has_mixture = self._extract_block(rows)
        previous = take_columns(attributions, self.columns)
        block_attributions = xp.empty_like(previous)
        self.scorer.explain(block, block_attributions)
        merged = xp.maximum(self.damping * block_attributions, previous)
        merged = xp.where(has_mixture[:, None], merged, previous)
        return replace_columns(attributions, self.columns, merged)

    def merge_expected_values(self, rows: EncodedBatch, numbers: Array) -> Array:
        """Return the expected values `numbers`, with this block's columns replaced by its own."""
        block, has_mixture = self._extract_block(rows)
        previous = take_columns(numbers, self.columns)
        block_expected = self.scorer.compute_expected_inputs(block)[0]
        merged = rows.device.xp.where(has_mixture[:, None], block_expected, previous)
        return replace_columns(numbers, self.columns, merged)

    def _extract_block(self, rows: EncodedBatch) -> tuple[EncodedBatch, Array]:
        """Return the input for `scorer`, and whether each row's stratum has a mixture."""
        strata = compute_stratum_indices(rows, self.category_index, self.n_levels)
        block = EncodedBatch(
            take_columns(rows.numbers, self.columns), rows.codes[:, :0], group_indices=strata
        )
        return block, self.scorer.look_up_by_group(block, "has_mixture", self.has_mixture, np.bool_)


def compute_stratum_indices(rows: EncodedBatch, category_index: int | None, n_levels: int) -> Array:
    """Return the index of each row's stratum, or `NO_CODE` if its group or level is unknown."""
    assert rows.group_indices is not None
    if category_index is None:
        return rows.group_indices
    codes = rows.codes[:, category_index]
    return rows.device.xp.where(
        (codes < 0) | (rows.group_indices < 0), NO_CODE, rows.group_indices * n_levels + codes
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupProfiles(FrozenState):
    """The numeric and categorical distributions of every group.

    A row's surprisal approximates -log of the fraction of its group's rows that deviate as much.
    It is undefined for a group that was not in the training data.
    """

    numeric_blocks: tuple[GroupNumericBlock, ...]
    level_frequencies: GroupLevelFrequencies

    def check_consistency(self) -> None:
        for block in self.numeric_blocks:
            if not isinstance(block, GroupNumericBlock):
                raise ValueError(
                    f"numeric_blocks must hold GroupNumericBlock, got {type(block).__name__}"
                )
        if not isinstance(self.level_frequencies, GroupLevelFrequencies):
            raise ValueError(
                "level_frequencies must be a GroupLevelFrequencies, "
                f"got {type(self.level_frequencies).__name__}"
            )

    def is_compatible(self, layout: FeatureLayout, n_groups: int) -> bool:
        """Return whether the profiles can score rows that have `layout` and `n_groups` groups."""
        category_indices = self.level_frequencies.category_indices
        return bool(
            np.isin(category_indices, np.arange(len(layout.level_counts))).all()
            and np.array_equal(
                layout.level_counts[category_indices], self.level_frequencies.cardinalities
            )
            and len(self.level_frequencies.counts) == n_groups
            and all(block.is_compatible(layout) for block in self.numeric_blocks)
        )

    @property
    def is_empty(self) -> bool:
        return not (self.numeric_blocks or len(self.level_frequencies.category_indices))

    @cached_property
    def cost(self) -> RowCost:
        n_categories = len(self.level_frequencies.category_indices)
        costs = [block.scorer.cost for block in self.numeric_blocks]
        ns = _CATEGORY_NS_PER_ROW * n_categories + sum(cost.cpu_ns for cost in costs)
        scratch = _CATEGORY_SCRATCH_BYTES * n_categories + sum(cost.scratch_bytes for cost in costs)
        return RowCost(ns, scratch, max((cost.min_rows for cost in costs), default=0))

    def compute_surprisals(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        """Return float64 surprisals of shape (n_rows, n_blocks + 1).

        The last column is the sum over all categories. With `leave_one_out`, each row is removed
        from the statistics of its group.
        """
        xp = rows.device.xp
        categorical = xp.sum(self.level_frequencies.compute_surprisals(rows, leave_one_out), axis=1)
        numeric = [block.compute_surprisals(rows, leave_one_out) for block in self.numeric_blocks]
        return xp.stack([*numeric, categorical], axis=1)

    def write_attributions(self, rows: EncodedBatch, out: Array) -> None:
        # If a level occurs once in a group, that occurrence is probably the row itself.
        surprisals = self.level_frequencies.compute_surprisals(rows, leave_one_out=True)
        input_indices = rows.numbers.shape[1] + self.level_frequencies.category_indices
        attributions = replace_columns(
            rows.device.xp.zeros_like(out), input_indices, 2 * surprisals
        )
        for block in self.numeric_blocks:
            attributions = block.merge_attributions(rows, attributions)
        out[...] = attributions

    def refine_expected_values(
        self, rows: EncodedBatch, numbers: Array, codes: Array
    ) -> tuple[Array, Array]:
        """Replace the pooled model's imputed `numbers` and `codes` in the profiled columns."""
        for block in self.numeric_blocks:
            numbers = block.merge_expected_values(rows, numbers)
        modes = replace_columns(
            codes,
            self.level_frequencies.category_indices,
            self.level_frequencies.get_modal_levels(rows),
        )
        return numbers, rows.device.xp.where(rows.codes < 0, modes, codes)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShrinkageScorer(GroupedScorer):
    """Scores the rows of small groups by both the pooled model and their group's profile.

    Such a row's score is the larger of the two scores, each minus its threshold.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        **GroupedScorer.ARRAYS,
        "has_profile": ("bool", ("g",)),
        "threshold_offsets": ("float64", ("g",)),
    }

    profiles: GroupProfiles
    has_profile: np.ndarray
    """Mask of the groups that are scored by their profile."""
    threshold_offsets: np.ndarray
    """Added to each group's threshold. It is larger for a group whose rows all score high."""
    surprisal_threshold: float
    surprisal_scale: float
    """The profile score is (surprisal - `surprisal_threshold`) times this."""

    def check_consistency(self) -> None:
        super().check_consistency()
        n_groups = len(self.scorer_indices) - 1
        if not isinstance(self.profiles, GroupProfiles):
            raise ValueError(
                f"profiles must be a GroupProfiles, got {type(self.profiles).__name__}"
            )
        if not self.profiles.is_compatible(self.layout, n_groups):
            raise ValueError(
                f"profiles must match the scorer's {n_groups} groups, "
                f"{len(self.layout.numeric_indices)} "
                f"numeric columns and category cardinalities {self.layout.level_counts}"
            )
        if not (self.surprisal_scale > 0 and np.isfinite(self.surprisal_scale)):
            raise ValueError(
                f"surprisal_scale must be positive and finite, got {self.surprisal_scale}"
            )
        if not np.isfinite(self.surprisal_threshold):
            raise ValueError(f"surprisal_threshold must be finite, got {self.surprisal_threshold}")

    @cached_property
    def cost(self) -> RowCost:
        pooled = self.stack.cost
        profile = self.profiles.cost
        min_rows = max(pooled.min_rows, profile.min_rows)
        return RowCost(
            pooled.cpu_ns + profile.cpu_ns, pooled.scratch_bytes + profile.scratch_bytes, min_rows
        )

    @property
    def accepts_columnar(self) -> bool:
        return False

    def compute_scores(self, rows: EncodedBatch, out: Array) -> None:
        super().compute_scores(rows, out)
        self._apply_profile_scores(rows, out, leave_one_out=False)

    def compute_loo_scores(self, rows: EncodedBatch, out: Array) -> None:
        super().compute_loo_scores(rows, out)
        self._apply_profile_scores(rows, out, leave_one_out=True)

    def explain(self, rows: EncodedBatch, out: Array) -> None:
        """Explain a row by its profile, unless the pooled model flags it with a higher score."""
        device = rows.device
        xp = device.xp
        pooled_scores = device.empty((len(rows),), np.float64)
        super().compute_scores(rows, pooled_scores)
        uses_profile = self._compute_profile_scores(rows, leave_one_out=False) >= pooled_scores
        uses_profile |= self._get_profile_mask(rows) & (pooled_scores <= 0)
        profile_attributions = xp.empty_like(out)
        self.profiles.write_attributions(rows, profile_attributions)
        super().explain(rows, out)
        out[...] = xp.where(uses_profile[:, None], profile_attributions, out)

    def compute_expected_inputs(self, rows: EncodedBatch) -> tuple[Array, Array]:
        xp = rows.device.xp
        has_profile = self._get_profile_mask(rows)[:, None]
        numbers, codes = super().compute_expected_inputs(rows)
        profile_numbers, profile_codes = self.profiles.refine_expected_values(rows, numbers, codes)
        return (
            xp.where(has_profile, profile_numbers, numbers),
            xp.where(has_profile, profile_codes, codes),
        )

    @cached_property
    def _group_thresholds(self) -> np.ndarray:
        return self.thresholds[self.scorer_indices] + self.threshold_offsets

    def _get_profile_mask(self, rows: EncodedBatch) -> Array:
        return self.look_up_by_group(rows, "has_profile", self.has_profile, np.bool_)

    def _compute_profile_scores(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        """Return float64 scores, which are -inf for the rows of a group without a profile."""
        xp = rows.device.xp
        surprisals = xp.max(self.profiles.compute_surprisals(rows, leave_one_out), axis=1)
        scores = (surprisals - self.surprisal_threshold) * self.surprisal_scale
        return xp.where(self._get_profile_mask(rows), scores, -xp.inf)

    def _apply_profile_scores(self, rows: EncodedBatch, out: Array, leave_one_out: bool) -> None:
        """Replace each score in `out` with the row's profile score, where that is larger."""
        xp = rows.device.xp
        scores = self._compute_profile_scores(rows, leave_one_out)
        out[...] = xp.maximum(out, xp.astype(scores, out.dtype))
