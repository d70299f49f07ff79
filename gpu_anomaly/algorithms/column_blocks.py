"""Split a wide table's columns into independent blocks, and sum the blocks' scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from string import digits
from typing import ClassVar, NamedTuple

import numpy as np

from gpu_anomaly.algorithms.base import MatrixScorer
from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer
from gpu_anomaly.algorithms.mixture.stack import MixtureStack
from gpu_anomaly.algorithms.stack import ScorerStack
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.preprocessing.encoded import (
    EncodedBatch,
    FeatureLayout,
    OrdinalMatrix,
    merge_columns,
    take_columns,
)
from gpu_anomaly.stats.association import compute_associations
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import DEFAULT_COLUMN_PREFIX

MAX_BLOCK_LEVELS = 256
"""Maximum number of category levels in a block. The cost of a fit is cubic in its width."""
_MAX_INLINE_LIST_LENGTH = 16  # a longer numeric list could dominate the other columns
_MAX_INLINE_NUMBERED_COLUMNS = 100  # up to here, their correlations with other columns matter more
_EDGES_PER_CATEGORY = 16  # only the strongest associations determine the blocks

NO_FLOOR = float(np.finfo(np.float64).min)


class InputBlock(NamedTuple):
    """The indices of the input columns in one block, and whether they form a long numeric list."""

    inputs: np.ndarray
    is_list: bool = False


def is_single_block(ordinal: OrdinalMatrix) -> bool:
    """Return whether all columns fit in a single block."""
    return ordinal.level_counts.sum() <= MAX_BLOCK_LEVELS and not _find_long_lists(ordinal)


def _find_long_lists(ordinal: OrdinalMatrix) -> list[np.ndarray]:
    """Return the input indices of each long numeric list that is not the whole table.

    A list is either one column, or a run of numbered columns such as emb_0, emb_1, ...
    """
    columns = ordinal.columns
    if not ordinal.is_table or columns.names is None:
        return []
    names = columns.names[: ordinal.n_numeric]
    in_list_column = ordinal.layout.prescaled_mask[ordinal.layout.numeric_indices]
    stems = [
        name if is_element else name.rstrip(digits)
        for name, is_element in zip(names, in_list_column, strict=True)
    ]
    lists = []
    for stem, run in groupby(range(len(stems)), stems.__getitem__):
        inputs = np.array(list(run))
        is_list_column = in_list_column[inputs[0]]
        max_inline = _MAX_INLINE_LIST_LENGTH if is_list_column else _MAX_INLINE_NUMBERED_COLUMNS
        if max_inline < len(inputs) < columns.count and stem != DEFAULT_COLUMN_PREFIX:
            lists.append(inputs)
    return lists


def split_into_blocks(sample: np.ndarray, ordinal: OrdinalMatrix) -> list[InputBlock]:
    """Split the input columns into blocks.

    Parameters
    ----------
    sample : ndarray of shape (n_rows, n_inputs)
        Ordinal-encoded rows, in random order.
    ordinal : OrdinalMatrix
        Encoding of `sample`.

    Returns
    -------
    list of InputBlock
        The first block has the numeric columns and as many categorical columns as fit. Associated
        categorical columns share a block, and each long list has its own.
    """
    lists = _find_long_lists(ordinal)
    n_numeric = ordinal.n_numeric
    numeric = np.setdiff1d(np.arange(n_numeric), np.concatenate([np.empty(0, int), *lists]))
    assignments = np.zeros(len(ordinal.level_counts), int)
    if ordinal.level_counts.sum() > MAX_BLOCK_LEVELS:
        codes = ordinal.unpack_rows(sample).codes
        associations = compute_associations(sample[:, numeric], codes, ordinal.level_counts)
        assignments = _assign_categories_to_blocks(*associations, ordinal.level_counts)
    n_blocks = assignments.max(initial=0) + 1
    block_inputs = [n_numeric + np.flatnonzero(assignments == block) for block in range(n_blocks)]
    block_inputs[0] = np.append(numeric, block_inputs[0])
    blocks = [InputBlock(inputs) for inputs in block_inputs if len(inputs)]
    return blocks + [InputBlock(inputs, is_list=True) for inputs in lists]


def _assign_categories_to_blocks(
    categorical_associations: np.ndarray, numeric_associations: np.ndarray, level_counts: np.ndarray
) -> np.ndarray:
    """Return the block index of each categorical column.

    Clusters are merged along the strongest associations while they fit in one block, and are then
    packed first-fit. Node 0 represents the numeric columns and has size 0.
    """
    strengths = np.pad(np.triu(categorical_associations), ((1, 0), (1, 0)))
    strengths[0, 1:] = numeric_associations
    sizes = np.append(0, level_counts)
    clusters = np.arange(len(sizes))
    strongest = np.argsort(-strengths, axis=None, kind="stable")[: _EDGES_PER_CATEGORY * len(sizes)]
    for edge in strongest[strengths.flat[strongest] > 0].tolist():
        pair = clusters[list(divmod(edge, len(sizes)))]
        members = (clusters == pair[0]) | (clusters == pair[1])
        if sizes[members].sum() <= MAX_BLOCK_LEVELS:
            clusters[members] = pair.min()
    assignments = np.empty(len(sizes), int)
    block_sizes = np.zeros(len(sizes) + 1, int)
    for cluster in np.unique(clusters):
        size = sizes[clusters == cluster].sum()
        block = np.argmax((block_sizes + size <= MAX_BLOCK_LEVELS) | (block_sizes == 0))
        assignments[clusters == cluster] = block
        block_sizes[block] += size
    return assignments[1:]


@dataclass(frozen=True, eq=False, kw_only=True)
class SumScorer(MatrixScorer):
    """The score is the sum of weight * max(block score, floor) over blocks of features."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "block_indices": ("int64", ("d",)),
        "weights": ("float64", ("b",)),
        "floors": ("float64", ("b",)),
    }

    scorers: tuple[MatrixScorer, ...]
    block_indices: np.ndarray
    """The block index of each feature."""
    weights: np.ndarray
    floors: np.ndarray
    """The minimum score of a vector column's block, so that a typical or missing vector cannot mask
    an anomaly in another block. Other blocks have `NO_FLOOR`, and a weight of 1."""

    def check_consistency(self) -> None:
        if not all(isinstance(scorer, MatrixScorer) for scorer in self.scorers):
            type_names = sorted({type(scorer).__name__ for scorer in self.scorers})
            raise ValueError(f"scorers must hold only MatrixScorer objects, got {type_names}")
        widths = [scorer.n_columns for scorer in self.scorers]
        if len(self.weights) != len(widths):
            raise ValueError(f"weights must have length {len(widths)}, got {len(self.weights)}")
        if (block_sizes := np.bincount(self.block_indices).tolist()) != widths:
            raise ValueError(f"block_indices must give blocks of sizes {widths}, got {block_sizes}")

    @property
    def n_columns(self) -> int:
        return len(self.block_indices)

    @cached_property
    def cost(self) -> RowCost:
        return _sum_block_costs([scorer.cost for scorer in self.scorers], self.n_columns)

    @cached_property
    def supports_float32(self) -> bool:
        return all(scorer.supports_float32 for scorer in self.scorers)

    @cached_property
    def block_features(self) -> list[np.ndarray]:
        """The feature indices of each block."""
        return [np.flatnonzero(self.block_indices == block) for block in range(len(self.scorers))]

    def sum_block_scores(self, score_block: Callable[[int, Array], None], out: Array) -> None:
        """Write the total into `out`. `score_block(block, scores)` writes one block's scores."""
        device = get_device(out)
        xp = device.xp
        total = xp.zeros(out.shape, dtype=xp.float64, device=device.xp_device)
        scores = xp.empty_like(out)
        for block, floor in enumerate(self.floors.tolist()):
            score_block(block, scores)
            total += float(self.weights[block]) * xp.maximum(xp.astype(scores, xp.float64), floor)
        out[...] = xp.astype(total, out.dtype)

    def compute_scores(self, rows: Array, out: Array) -> None:
        def score_block(block: int, scores: Array) -> None:
            self.scorers[block].compute_scores(self._select_block(rows, block), scores)

        self.sum_block_scores(score_block, out)

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        def score_block(block: int, scores: Array) -> None:
            self.scorers[block].compute_loo_scores(self._select_block(rows, block), scores)

        self.sum_block_scores(score_block, out)

    def explain(self, rows: Array, out: Array) -> None:
        xp = get_device(rows).xp
        block_attributions = []
        for block, scorer in enumerate(self.scorers):
            block_rows = self._select_block(rows, block)
            attributions = xp.empty_like(block_rows, dtype=out.dtype)
            if self.is_vector_block(block):
                self.explain_vector_block(block, block_rows, attributions)
            else:
                scorer.explain(block_rows, attributions)
            block_attributions.append(attributions)
        out[...] = merge_columns(block_attributions, self.block_features)

    def is_vector_block(self, block: int) -> bool:
        return bool(self.floors[block] > NO_FLOOR)

    def explain_vector_block(self, block: int, vectors: Array, out: Array) -> None:
        """Attribute to each element twice its vector's weighted score above the floor.

        A missing element gets 0.
        """
        xp = get_device(vectors).xp
        missing = xp.isnan(vectors)
        scores = xp.empty_like(out[:, 0])
        self.scorers[block].compute_scores(xp.where(missing, 0.0, vectors), scores)
        excess = xp.maximum(scores - float(self.floors[block]), 0.0)
        excess = xp.minimum(excess, float(xp.finfo(out.dtype).max) / 2)
        out[...] = xp.where(missing, 0.0, 2 * float(self.weights[block]) * excess[:, None])

    def impute(self, rows: Array) -> tuple[Array, Array]:
        imputed_blocks = []
        block_costs = []
        for block, scorer in enumerate(self.scorers):
            imputed, missing_costs = scorer.impute(self._select_block(rows, block))
            imputed_blocks.append(imputed)
            block_costs.append(missing_costs * float(self.weights[block]))
        features = self.block_features
        return merge_columns(imputed_blocks, features), merge_columns(block_costs, features)

    def _select_block(self, rows: Array, block: int) -> Array:
        return take_columns(rows, self.block_features[block])


class SumStack(ScorerStack):
    """The stack of one `SumScorer`. Each block has its own stack, so codes are not expanded."""

    def __init__(self, scorer: SumScorer, layout: FeatureLayout) -> None:
        super().__init__([scorer], layout)
        self.sum_scorer = scorer
        ordinal = OrdinalMatrix.from_layout(layout)
        self.block_inputs = [
            np.unique(ordinal.input_indices[features]) for features in scorer.block_features
        ]
        block_layouts = [ordinal.select_inputs(inputs).layout for inputs in self.block_inputs]
        expected_sizes = [len(block_layout.category_indices) for block_layout in block_layouts]
        block_sizes = [len(features) for features in scorer.block_features]
        if block_sizes != expected_sizes:
            raise ValueError(
                "blocks must not split a category's indicators: "
                f"expected sizes {expected_sizes}, got {block_sizes}"
            )
        self.stacks = [
            build_stack([block_scorer], block_layout)
            for block_scorer, block_layout in zip(scorer.scorers, block_layouts, strict=True)
        ]

    @cached_property
    def cost(self) -> RowCost:
        return _sum_block_costs([stack.cost for stack in self.stacks], self.layout.n_inputs)

    def compute_scores(self, rows: EncodedBatch, scorer_indices: Array | None, out: Array) -> None:
        def score_block(block: int, scores: Array) -> None:
            self.stacks[block].compute_scores(self._select_block(rows, block), None, scores)

        self.sum_scorer.sum_block_scores(score_block, out)

    def compute_loo_scores(
        self, rows: EncodedBatch, scorer_indices: Array | None, out: Array
    ) -> None:
        def score_block(block: int, scores: Array) -> None:
            self.stacks[block].compute_loo_scores(self._select_block(rows, block), None, scores)

        self.sum_scorer.sum_block_scores(score_block, out)

    def explain(self, rows: EncodedBatch, scorer_indices: Array | None, out: Array) -> None:
        device = rows.device
        block_attributions = []
        for block, (stack, block_rows) in enumerate(self._iter_blocks(rows)):
            shape = (len(rows), stack.layout.n_inputs)
            attributions = device.xp.empty(shape, dtype=out.dtype, device=device.xp_device)
            if self.sum_scorer.is_vector_block(block) and stack.layout.prescaled_mask.all():
                self.sum_scorer.explain_vector_block(block, block_rows.numbers, attributions)
            else:  # This includes a vector stored as separate columns, which are explained singly.
                stack.explain(block_rows, None, attributions)
                attributions *= float(self.sum_scorer.weights[block])
            block_attributions.append(attributions)
        out[...] = merge_columns(block_attributions, self.block_inputs)

    def compute_expected_inputs(
        self, rows: EncodedBatch, scorer_indices: Array | None
    ) -> tuple[Array, Array]:
        n_numeric = len(self.layout.numeric_indices)
        results = [
            stack.compute_expected_inputs(batch, None) for stack, batch in self._iter_blocks(rows)
        ]
        numeric_inputs = [inputs[inputs < n_numeric] for inputs in self.block_inputs]
        code_inputs = [inputs[inputs >= n_numeric] for inputs in self.block_inputs]
        return (
            merge_columns([numbers for numbers, _ in results], numeric_inputs),
            merge_columns([codes for _, codes in results], code_inputs),
        )

    def _iter_blocks(self, rows: EncodedBatch) -> Iterator[tuple[ScorerStack, EncodedBatch]]:
        for block, stack in enumerate(self.stacks):
            yield stack, self._select_block(rows, block)

    def _select_block(self, rows: EncodedBatch, block: int) -> EncodedBatch:
        inputs = self.block_inputs[block]
        n_numeric = len(self.layout.numeric_indices)
        numbers = take_columns(rows.numbers, inputs[inputs < n_numeric])
        codes = take_columns(rows.codes, inputs[inputs >= n_numeric] - n_numeric)
        return replace(rows, numbers=numbers, codes=codes)


def _sum_block_costs(costs: Sequence[RowCost], n_columns: int) -> RowCost:
    cpu_ns, scratch_bytes, min_rows = np.array(costs).T
    return RowCost(
        float(cpu_ns.sum()), int(scratch_bytes.max()) + 16 * n_columns, int(min_rows.min())
    )


def build_stack(scorers: Sequence[MatrixScorer], layout: FeatureLayout) -> ScorerStack:
    """Return the most specialized `ScorerStack` that supports `scorers`."""
    # Imported here, because the subclasses import the base class.

    if len(scorers) == 1 and isinstance(scorers[0], SumScorer):
        return SumStack(scorers[0], layout)
    mixtures = [scorer for scorer in scorers if isinstance(scorer, MixtureScorer)]
    if len(mixtures) == len(scorers) and MixtureStack.supports_layout(mixtures, layout):
        return MixtureStack(mixtures, layout)
    return ScorerStack(scorers, layout)
