"""Apply matrix scorers to encoded rows, which have category codes, missing values and groups."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from gpu_anomaly.algorithms.base import MatrixScorer
from gpu_anomaly.algorithms.imputation.features import impute_features
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.preprocessing.encoded import EncodedBatch, FeatureLayout
from gpu_anomaly.utils.typing import Array

# Every batch calls every group's scorer, so grouped batches are large.
_GROUPED_BATCH_ROWS = 2**18
_GROUPED_BATCH_BYTES = 256 << 20


class ScorerStack:
    """Matrix scorers of the same features, applied to one batch on its device.

    In each method, `scorer_indices` is the int32 index of each row's scorer, or None for the first.

    This class supports any algorithm: it one-hot encodes the codes, and runs each scorer on its own
    rows. An algorithm whose kernel handles codes and missing values directly has a subclass.
    """

    accepts_columnar = False
    """Whether `compute_scores` accepts a `ColumnarArray` as the batch's `numbers`."""

    def __init__(self, scorers: Sequence[MatrixScorer], layout: FeatureLayout) -> None:
        self.scorers = scorers
        self.layout = layout

    @cached_property
    def cost(self) -> RowCost:
        cost = self.scorers[0].cost
        n_features = len(self.layout.category_indices)
        scratch_bytes = cost.scratch_bytes + 24 * n_features
        if len(self.scorers) == 1:
            return RowCost(cost.cpu_ns + n_features, scratch_bytes, cost.min_rows)
        min_rows = min(_GROUPED_BATCH_ROWS, _GROUPED_BATCH_BYTES // scratch_bytes)
        return RowCost(cost.cpu_ns + 50, scratch_bytes, min_rows)

    def compute_scores(self, rows: EncodedBatch, scorer_indices: Array | None, out: Array) -> None:
        """Write scores. A missing value is imputed, and adds an observed value's mean cost."""
        self._score_imputed(rows, scorer_indices, out, leave_one_out=False)

    def compute_loo_scores(
        self, rows: EncodedBatch, scorer_indices: Array | None, out: Array
    ) -> None:
        self._score_imputed(rows, scorer_indices, out, leave_one_out=True)

    def explain(self, rows: EncodedBatch, scorer_indices: Array | None, out: Array) -> None:
        """Write attributions for `numbers`, and then for `codes`. A missing value gets 0."""
        device = rows.device
        xp = device.xp
        layout = self.layout

        def explain_features(scorer: MatrixScorer, features: Array) -> Array:
            attributions = xp.empty_like(features)
            scorer.explain(impute_features(scorer, features, self.layout)[0], attributions)
            return xp.where(xp.isnan(features), xp.zeros_like(attributions), attributions)

        attributions = self._apply_per_scorer(explain_features, rows, scorer_indices)
        out[:, : len(layout.numeric_indices)] = xp.take(
            attributions, device.put(layout.numeric_indices), axis=1
        )
        for column, indicator_slice in enumerate(
            layout.indicator_slices, len(layout.numeric_indices)
        ):
            out[:, column] = xp.max(attributions[:, indicator_slice], axis=1)

    def compute_expected_inputs(
        self, rows: EncodedBatch, scorer_indices: Array | None
    ) -> tuple[Array, Array]:
        """Return `numbers` and `codes`, with missing values imputed from the rest of each row."""
        device = rows.device
        xp = device.xp

        def compute_expected(scorer: MatrixScorer, features: Array) -> Array:
            return scorer.compute_expected_values(features)

        imputed = self._apply_per_scorer(compute_expected, rows, scorer_indices)
        codes = xp.empty_like(rows.codes)
        for column, indicator_slice in enumerate(self.layout.indicator_slices):
            codes[:, column] = xp.astype(xp.argmax(imputed[:, indicator_slice], axis=1), xp.int32)
        return xp.take(imputed, device.put(self.layout.numeric_indices), axis=1), codes

    def _score_imputed(
        self, rows: EncodedBatch, scorer_indices: Array | None, out: Array, leave_one_out: bool
    ) -> None:
        xp = rows.device.xp

        def score_features(scorer: MatrixScorer, features: Array) -> Array:
            imputed, missing_costs = impute_features(scorer, features, self.layout)
            scores = xp.empty_like(features[:, 0])
            write_scores = scorer.compute_loo_scores if leave_one_out else scorer.compute_scores
            write_scores(imputed, scores)
            return scores + missing_costs

        out[...] = self._apply_per_scorer(score_features, rows, scorer_indices)

    def _apply_per_scorer(
        self,
        function: Callable[[MatrixScorer, Array], Array],
        rows: EncodedBatch,
        scorer_indices: Array | None,
    ) -> Array:
        """Call `function(scorer, features)` on each scorer's rows. Results are in row order."""
        device = rows.device
        features = self.layout.expand_codes(rows)
        if scorer_indices is None:
            return function(self.scorers[0], features)
        host_indices = device.get(scorer_indices)
        order = np.argsort(host_indices, kind="stable")
        features = device.take(features, order)
        results = [
            function(self.scorers[index], features[row_slice, :])
            for index, row_slice in iter_value_runs(host_indices[order])
        ]
        return device.take(device.xp.concat(results), np.argsort(order))


def iter_value_runs(sorted_values: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Yield each distinct value of `sorted_values`, with the slice that it occupies."""
    values, starts = np.unique(sorted_values, return_index=True)
    stops = [*starts[1:].tolist(), len(sorted_values)][: len(starts)]
    return zip(values.tolist(), map(slice, starts.tolist(), stops), strict=True)
