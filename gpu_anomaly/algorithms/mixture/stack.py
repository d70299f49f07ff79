"""Apply mixtures to encoded rows, with kernels that read category codes and group indices."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import isnan

import numpy as np

from gpu_anomaly.algorithms.base import write_squares
from gpu_anomaly.algorithms.mixture.scorer import MixtureComponents, MixtureScorer, get_batch_dtype
from gpu_anomaly.algorithms.stack import ScorerStack
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.kernels.array_api.mixtures import gather_rows
from gpu_anomaly.kernels.array_api.primitives import clamp, iter_slices
from gpu_anomaly.kernels.specs import MixtureBatch
from gpu_anomaly.preprocessing.encoded import EncodedBatch, FeatureLayout
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import CPU, get_device
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import is_float32

_MAX_IMPUTATION_ERROR = 1e-4  # in standard deviations
_BATCH_ROWS_PER_GROUP = 16  # Amortizes reading each group's tables.
_MAX_GROUPED_BATCH_ROWS = 2**17

ComponentFunction = Callable[[MixtureComponents, MixtureBatch, Array], Array]
"""Maps (components, batch, codes) to one result per row. The batch may have missing values."""


class MixtureStack(ScorerStack):
    """The stack of one or more `MixtureScorer` objects.

    A missing category is imputed as fractional indicators, which no code can represent. Only such
    rows are one-hot encoded, and the kernels then treat their indicators as numeric features.
    """

    accepts_columnar = True

    def __init__(self, scorers: Sequence[MixtureScorer], layout: FeatureLayout) -> None:
        super().__init__(scorers, layout)
        self.mixtures = scorers
        self.coded_components = MixtureComponents(
            scorers, layout.category_indices, layout.prescaled_mask
        )

    @staticmethod
    def supports_layout(scorers: Sequence[MixtureScorer], layout: FeatureLayout) -> bool:
        """Return whether `scorers` treat exactly the indicators of `layout` as indicators.

        A fit may have mistaken a binary vector column for one-hot indicators.
        """
        scorer_categories = np.array([scorer.category_indices for scorer in scorers])
        is_indicator = layout.category_indices >= 0
        all_equal = (scorer_categories == scorer_categories[0]).all()
        if not (all_equal and np.array_equal(scorer_categories[0] >= 0, is_indicator)):
            return False
        categories = np.unique(scorer_categories[0, is_indicator], return_inverse=True)[1]
        expected = np.repeat(np.arange(len(layout.level_counts)), layout.level_counts)
        layout_categories = layout.category_indices[is_indicator]
        return np.array_equal(categories, expected) and np.array_equal(layout_categories, expected)

    @cached_property
    def one_hot_components(self) -> MixtureComponents:
        """The same components as `coded_components`, for one-hot encoded rows."""
        if not len(self.layout.level_counts):
            return self.coded_components
        no_categories = np.full(len(self.layout.category_indices), -1)
        return MixtureComponents(self.mixtures, no_categories, self.layout.prescaled_mask)

    @cached_property
    def cost(self) -> RowCost:
        spec = self.coded_components.spec
        d = len(spec.numeric_features)
        n_categories = len(spec.level_starts)
        component_ns = 1 + d * (n_categories + d / 2) / 25 + n_categories**2 / 20
        cpu_ns = 10 + d + spec.component_counts.mean() * component_ns
        grouped_rows = min(
            _BATCH_ROWS_PER_GROUP * len(spec.component_counts), _MAX_GROUPED_BATCH_ROWS
        )
        return RowCost(float(cpu_ns), 32 + 8 * d, max(grouped_rows, min(2**20 // (d + 1), 2**11)))

    def compute_scores(self, rows: EncodedBatch, scorer_indices: Array | None, out: Array) -> None:
        device = rows.device
        uncoded_indices = self._find_uncoded_rows(rows)
        use_float32 = (
            is_float32(rows.numbers) and self.coded_components.spec.scaling.supports_float32
        )
        dtype = np.float32 if use_float32 else np.float64
        if uncoded_indices is None and device.can_skip_cast(out, dtype):
            self._write_scores(
                self.coded_components, self._build_batch(rows, scorer_indices, dtype), out
            )
            return
        scores = self._apply(self._score_batch, rows, scorer_indices, dtype, uncoded_indices)
        out[...] = device.xp.astype(scores, out.dtype, copy=False)

    def compute_loo_scores(
        self, rows: EncodedBatch, scorer_indices: Array | None, out: Array
    ) -> None:
        scores = self._apply_in_float64(self._score_batch_loo, rows, scorer_indices)
        out[...] = rows.device.xp.astype(scores, out.dtype, copy=False)

    def predict_components(self, rows: EncodedBatch, scorer_indices: Array | None = None) -> Array:
        """Return the int64 index of each row's most likely component, within its mixture.

        It is conditional on the observed values, and is the component that imputes the others.
        """
        return self._apply_in_float64(self._predict_batch_components, rows, scorer_indices)

    def explain(self, rows: EncodedBatch, scorer_indices: Array | None, out: Array) -> None:
        kernel = self.coded_components.get_attribution_kernel(out)
        if kernel is None or self._needs_float64_imputation(rows):
            self._explain_unfused(rows, scorer_indices, out)
            return
        batch = self._build_batch(rows, scorer_indices, kernel.dtype)
        kernel.explain(_impute_batch(self.coded_components, batch)[0], batch.numbers, out)
        if (indices := self._find_uncoded_rows(rows)) is not None:
            subset = EncodedBatch(
                gather_rows(rows.numbers, indices), gather_rows(rows.codes, indices)
            )
            subset_scorers = (
                None if scorer_indices is None else gather_rows(scorer_indices, indices)
            )
            attributions = rows.device.empty((len(subset), out.shape[1]), kernel.dtype)
            self._explain_unfused(subset, subset_scorers, attributions)
            out[rows.device.xp.any(rows.codes < 0, axis=1)] = attributions

    def _needs_float64_imputation(self, rows: EncodedBatch) -> bool:
        """Return whether the float32 rounding of imputed values would show in other columns."""
        return (
            not rows.is_complete
            and is_float32(rows.numbers)
            and self.coded_components.imputation_spec.float32_error > _MAX_IMPUTATION_ERROR
        )

    def _explain_unfused(
        self, rows: EncodedBatch, scorer_indices: Array | None, out: Array
    ) -> None:
        xp = rows.device.xp
        missing = xp.concat([xp.isnan(rows.numbers[: len(rows), :]), rows.codes < 0], axis=1)
        decreases = self._apply_in_float64(self._compute_batch_decreases, rows, scorer_indices)
        write_squares(xp.sqrt(2 * xp.where(missing, 0.0, decreases)), out)

    def compute_expected_inputs(
        self, rows: EncodedBatch, scorer_indices: Array | None
    ) -> tuple[Array, Array]:
        xp = rows.device.xp
        n_numeric = len(self.layout.numeric_indices)
        inputs = self._apply_in_float64(self._impute_inputs, rows, scorer_indices)
        max_value = float(xp.finfo(rows.numbers.dtype).max)
        numbers = xp.astype(clamp(inputs[:, :n_numeric], -max_value, max_value), rows.numbers.dtype)
        return numbers, xp.astype(inputs[:, n_numeric:], xp.int32)

    def _write_scores(self, components: MixtureComponents, batch: MixtureBatch, out: Array) -> None:
        batch, missing_costs = _impute_batch(components, batch)
        components.compute_scores(batch, out)
        if missing_costs is not None:
            out += missing_costs

    def _score_batch(
        self, components: MixtureComponents, batch: MixtureBatch, codes: Array
    ) -> Array:
        device = get_device(codes)
        scores = device.empty((len(batch),), get_batch_dtype(batch))
        self._write_scores(components, batch, scores)
        if components is not self.coded_components:
            penalties = self._sum_pair_penalties(codes, batch.mixture_indices)
            if penalties is not None:
                scores += device.xp.astype(penalties, scores.dtype)
        return scores

    def _score_batch_loo(
        self, components: MixtureComponents, batch: MixtureBatch, codes: Array
    ) -> Array:
        batch, missing_costs = _impute_batch(components, batch)
        scores = components.score_components(batch)
        penalties = self._sum_pair_penalties(codes, batch.mixture_indices)
        if penalties is not None and components is self.coded_components:
            scores -= penalties[:, None]
        excluded = self.one_hot_components.outlier_component_mask
        scores = components.compute_loo_scores(scores, batch, excluded)
        return sum((term for term in (penalties, missing_costs) if term is not None), scores)

    def _predict_batch_components(
        self, components: MixtureComponents, batch: MixtureBatch, codes: Array
    ) -> Array:
        return components.predict_components(_impute_batch(components, batch)[0])

    def _compute_batch_decreases(
        self, components: MixtureComponents, batch: MixtureBatch, codes: Array
    ) -> Array:
        batch = _impute_batch(components, batch)[0]
        row_major = MixtureBatch(batch.numbers[: len(batch), :], batch.codes, batch.mixture_indices)
        decreases = components.compute_decreases(row_major)
        if self._has_pair_penalties:
            n_numeric = len(self.layout.numeric_indices)
            decreases[:, n_numeric:] += self._compute_pair_penalties(codes, batch.mixture_indices)
        return decreases

    def _impute_inputs(
        self, components: MixtureComponents, batch: MixtureBatch, codes: Array
    ) -> Array:
        """Return the imputed numbers followed by the imputed codes, as one float64 matrix."""
        device = get_device(codes)
        xp = device.xp
        imputed = _impute_batch(components, batch)[0].numbers[: len(batch), :]
        if components is not self.coded_components:
            levels = [xp.argmax(imputed[:, span], axis=1) for span in self.layout.indicator_slices]
            codes = xp.stack(levels, axis=1)
            imputed = xp.take(imputed, device.put(self.layout.numeric_indices), axis=1)
        return xp.concat([imputed, xp.astype(codes, xp.float64)], axis=1)

    def _build_batch(
        self, rows: EncodedBatch, scorer_indices: Array | None, dtype: type
    ) -> MixtureBatch:
        numbers = rows.numbers
        if not (isinstance(numbers, ColumnarArray) and numbers.has_contiguous_columns(dtype)):
            numbers = rows.device.cast(numbers, dtype)
        return MixtureBatch(
            numbers,
            rows.codes,
            scorer_indices,
            skip_finite_check=True,
            is_complete=rows.is_complete,
        )

    def _find_uncoded_rows(self, rows: EncodedBatch) -> Array | None:
        """Return the indices of the rows with a missing code, or None if there are none.

        On a GPU, this is the only synchronization per batch.
        """
        codes = rows.codes
        xp = rows.device.xp
        if rows.is_complete or not codes.size or (rows.device is CPU and codes.min() >= 0):
            return None
        indices = xp.nonzero(xp.any(codes < 0, axis=1))[0]
        return indices if indices.shape[0] else None

    def _apply_in_float64(
        self, function: ComponentFunction, rows: EncodedBatch, scorer_indices: Array | None
    ) -> Array:
        uncoded_indices = self._find_uncoded_rows(rows)
        return self._apply(function, rows, scorer_indices, np.float64, uncoded_indices)

    def _apply(
        self,
        function: ComponentFunction,
        rows: EncodedBatch,
        scorer_indices: Array | None,
        dtype: type,
        uncoded_indices: Array | None,
    ) -> Array:
        """Apply `function` to the codes, and to one-hot encodings for rows at `uncoded_indices`."""
        device = rows.device
        xp = device.xp
        batch = self._build_batch(rows, scorer_indices, dtype)
        if uncoded_indices is None:
            return function(self.coded_components, batch, rows.codes)

        numbers = batch.numbers[: len(rows), :]
        n_uncoded = uncoded_indices.shape[0]
        uncoded_results = []
        for chunk in iter_slices(
            n_uncoded, device.memory_budget // (8 * len(self.layout.category_indices))
        ):
            indices = uncoded_indices[chunk]
            subset = EncodedBatch(gather_rows(numbers, indices), gather_rows(rows.codes, indices))
            subset_scorers = (
                None if scorer_indices is None else gather_rows(scorer_indices, indices)
            )
            one_hot = MixtureBatch(
                self.layout.expand_codes(subset), None, subset_scorers, skip_finite_check=True
            )
            uncoded_results.append(function(self.one_hot_components, one_hot, subset.codes))
        if n_uncoded == len(rows):
            return xp.concat(uncoded_results)

        results = function(self.coded_components, batch, rows.codes)
        is_uncoded = xp.any(rows.codes < 0, axis=1)
        result_indices = xp.maximum(xp.cumulative_sum(xp.astype(is_uncoded, xp.int64)) - 1, 0)
        if results.ndim > 1:
            is_uncoded = is_uncoded[:, None]
        return xp.where(
            is_uncoded, gather_rows(xp.concat(uncoded_results), result_indices), results
        )

    @cached_property
    def _has_pair_penalties(self) -> bool:
        return len(self.coded_components.spec.distinct_pair_penalties[0]) > 1

    def _compute_pair_penalties(self, codes: Array, scorer_indices: Array | None) -> Array:
        """Return each level's total penalty with the row's other levels, in the shape of `codes`.

        A missing code has no penalty.
        """
        device = get_device(codes)
        xp = device.xp
        spec = self.coded_components.spec
        n_levels = len(spec.indicator_features)
        tables, mixture_tables = spec.distinct_pair_penalties
        arrays = (tables.ravel(), mixture_tables, spec.level_starts)
        flat_tables, table_indices, level_starts = self.coded_components.cache.get(
            "pair_penalties", device, lambda: [*map(device.put, arrays)]
        )
        levels = xp.maximum(codes, 0) + level_starts
        observed = xp.astype(codes >= 0, xp.float64)
        if scorer_indices is None:
            table_indices = table_indices[:1]
        else:
            table_indices = gather_rows(table_indices, scorer_indices)
        row_starts = (table_indices[:, None] * n_levels + levels) * n_levels
        penalties = xp.zeros_like(observed)
        for other in range(codes.shape[1]):
            flat_indices = row_starts + levels[:, other, None]
            penalties += gather_rows(flat_tables, flat_indices) * observed[:, other, None]
        return penalties * observed

    def _sum_pair_penalties(self, codes: Array, scorer_indices: Array | None) -> Array | None:
        if not self._has_pair_penalties:
            return None
        penalties = self._compute_pair_penalties(codes, scorer_indices)
        return get_device(codes).xp.sum(penalties, axis=1) / 2


def _impute_batch(
    components: MixtureComponents, batch: MixtureBatch
) -> tuple[MixtureBatch, Array | None]:
    """Return the imputed `batch`, and each row's missing-value cost, or None if none is missing.

    A GPU batch is not tested for NaN first, since that would synchronize the device.
    """
    numbers = batch.numbers
    if batch.is_complete or not numbers.shape[1]:
        return batch, None
    if get_device(numbers) is CPU:
        columns = numbers.columns if isinstance(numbers, ColumnarArray) else [numbers]
        if not any(isnan(column.min(initial=0)) for column in columns):
            return batch, None
    numbers, missing_costs = components.impute(batch)
    return MixtureBatch(
        numbers, batch.codes, batch.mixture_indices, skip_finite_check=True
    ), missing_costs
