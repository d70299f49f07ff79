"""Scorers that wrap another scorer and correct its scores with guidance from reviewed rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import MAX_SCALED_VALUE, MatrixScorer, Scorer, find_scorer
from gpu_anomaly.algorithms.guided.corrections import ConfirmedCaseModel, FalseAlarmSuppression
from gpu_anomaly.algorithms.guided.similarity import SimilaritySpace
from gpu_anomaly.algorithms.table_scorers import EncodedScorer, ScorerWrapper
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.table_specs import GuidedCorrection, SimilarityTerms, SuppressionTerms
from gpu_anomaly.preprocessing.encoded import EncodedBatch, FeatureLayout
from gpu_anomaly.preprocessing.schema import Schema
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import get_float_dtype

_MAX_DEVIATION_SCORE = 1000.0  # exceeds the asinh of any finite score
_GUIDANCE_BATCH_VALUES = 2**17  # amortizes about 50 array calls per batch, and fits in the cache


@dataclass(frozen=True, eq=False, kw_only=True)
class Guidance(FrozenState):
    """Computes a row's guided score from its features and its unguided score."""

    ARRAYS: ClassVar[ArraySpecs] = {"score_median": ("float64", ()), "score_step": ("float64", ())}

    space: SimilaritySpace
    score_median: float
    """Median unguided score of the normal rows."""
    score_step: float
    """Distance from that median to their 90th percentile."""
    case_model: ConfirmedCaseModel | None = None
    """None if no anomaly was confirmed. Scores then stay on the unguided scale."""
    suppression: FalseAlarmSuppression | None = None

    def check_consistency(self) -> None:
        if not isinstance(self.space, SimilaritySpace):
            raise ValueError(f"space must be a SimilaritySpace, got {type(self.space).__name__}")
        if not isinstance(self.case_model, ConfirmedCaseModel | None):
            raise ValueError(
                "case_model must be a ConfirmedCaseModel or None, got "
                f"{type(self.case_model).__name__}"
            )
        if not isinstance(self.suppression, FalseAlarmSuppression | None):
            raise ValueError(
                "suppression must be a FalseAlarmSuppression or None, "
                f"got {type(self.suppression).__name__}"
            )
        if not self.score_step > 0:
            raise ValueError(f"score_step must be positive, got {self.score_step}")
        feature_counts = {self.space.n_columns}
        if self.case_model is not None:
            feature_counts.add(self.case_model.case_neighbors.n_columns)
        if self.suppression is not None:
            feature_counts.add(self.suppression.false_alarms.n_columns)
        if len(feature_counts) > 1:
            raise ValueError(
                "space, case_model and suppression must have the same number of features, "
                f"got {sorted(feature_counts)}"
            )

    @property
    def cost(self) -> RowCost:
        n_features = self.space.n_columns
        ns = (
            60
            + 6 * n_features
            + (0 if self.case_model is None else self.case_model.similarity.cost.cpu_ns)
        )
        return RowCost(ns, 100 + 48 * n_features, _GUIDANCE_BATCH_VALUES // (n_features + 4))

    def compute_deviation_scores(self, unguided_scores: Array) -> Array:
        """Map unguided scores to a light-tailed scale that is comparable across algorithms."""
        xp = get_device(unguided_scores).xp
        steps = (xp.astype(unguided_scores, xp.float64) - self.score_median) / self.score_step
        return xp.minimum(xp.asinh(steps), _MAX_DEVIATION_SCORE)

    def compute_scores(self, points: Array, unguided_scores: Array) -> Array:
        """Return the float64 guided scores of points in `space`."""
        xp = get_device(points).xp
        deviation_scores = self.compute_deviation_scores(unguided_scores)
        if self.case_model is None:
            scores = xp.astype(unguided_scores, xp.float64)
        else:
            scores = self.case_model.compute_scores(points, deviation_scores)
        if self.suppression is None:
            return scores
        return self.suppression.suppress_scores(scores, points, deviation_scores)

    def build_spec(self, sources: np.ndarray) -> GuidedCorrection:
        """Describe `compute_scores` for a fused kernel that reads each feature from `sources`."""
        no_points = np.empty((0, len(sources)))
        no_values = np.empty(0)
        no_pieces = np.empty((0, 3))
        similarity = SimilarityTerms(no_points, no_values, no_values, no_pieces, no_pieces)
        if self.case_model is not None:
            similarity = self.case_model.build_kernel_terms()
        suppression = SuppressionTerms(no_points, no_values, no_values)
        if self.suppression is not None:
            suppression = SuppressionTerms(
                self.suppression.false_alarms.rows,
                self.suppression.radii,
                self.suppression.max_deviations,
                self.suppression.suppressed_score,
            )
        return GuidedCorrection(
            sources=sources,
            scaling=self.space.scaling,
            max_scaled=MAX_SCALED_VALUE,
            feature_factors=1 / self.space.standard_deviations,
            score_median=self.score_median,
            score_step=self.score_step,
            max_deviation=_MAX_DEVIATION_SCORE,
            similarity=similarity,
            suppression=suppression,
        )

    def find_similar_cases(self, features: MatrixPartition) -> Array:
        """Return each row's nearest case, or `NO_CASE` if it is not similar to the cases."""
        return features.map_batches(
            self._write_similar_cases, np.float64, OutputSpec(np.int64), self.cost
        )

    def _write_similar_cases(self, rows: Array, out: Array) -> None:
        assert self.case_model is not None
        out[...] = self.case_model.find_similar_cases(self.space.to_points(rows))


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseGuidedScorer(Scorer):
    """Base class of the guided scorers for matrices and for tables."""

    scorer: Scorer
    guidance: Guidance

    def _compute_features(self, rows: Array, leave_one_out: bool) -> Array:
        """Return the batch as input for `SimilaritySpace.to_points`."""
        return rows

    def _get_kernel_inputs(
        self, rows: Array, leave_one_out: bool
    ) -> tuple[Array, Array | None, Array | None]:
        """Return the numbers, codes and evidence from which a fused kernel reads the features."""
        return rows, None, None

    def _locate_features(self) -> np.ndarray:
        """Return `GuidedCorrection.sources`."""
        return np.column_stack([np.arange(self.n_features), np.zeros(self.n_features, int)])

    def _build_spec(self) -> GuidedCorrection:
        return self.guidance.build_spec(self._locate_features())

    @property
    def n_features(self) -> int:
        return self.n_columns

    def check_consistency(self) -> None:
        if not isinstance(self.scorer, Scorer):
            raise ValueError(f"scorer must be a Scorer, got {type(self.scorer).__name__}")
        if not isinstance(self.guidance, Guidance):
            raise ValueError(f"guidance must be a Guidance, got {type(self.guidance).__name__}")
        if self.guidance.space.n_columns != self.n_features:
            raise ValueError(
                f"guidance must have the {self.n_features} features of its scorer, "
                f"got {self.guidance.space.n_columns}"
            )

    def check_schema(self, schema: Schema) -> None:
        self.scorer.check_schema(schema)

    @property
    def n_columns(self) -> int:
        return self.scorer.n_columns

    @property
    def n_attributions(self) -> int:
        return self.scorer.n_attributions

    @property
    def supports_float32(self) -> bool:
        return self.scorer.supports_float32

    @cached_property
    def cost(self) -> RowCost:
        inner = self.scorer.cost
        correction = self.guidance.cost
        min_rows = max(inner.min_rows, correction.min_rows)
        return RowCost(
            inner.cpu_ns + correction.cpu_ns,
            inner.scratch_bytes + correction.scratch_bytes,
            min_rows,
        )

    def compute_scores(self, rows: Array, out: Array) -> None:
        self.scorer.compute_scores(rows, out)
        self._correct_scores(rows, out, leave_one_out=False)

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        """Leave each row out of the unguided score only. Its label still affects the correction."""
        self.scorer.compute_loo_scores(rows, out)
        self._correct_scores(rows, out, leave_one_out=True)

    def explain(self, rows: Array, out: Array) -> None:
        self.scorer.explain(rows, out)

    def _correct_scores(self, rows: Array, out: Array, leave_one_out: bool) -> None:
        """Replace the unguided scores in `out` with guided scores."""
        device, dtype = get_device(out), get_float_dtype(out)
        kernel = get_kernel(GuidedCorrection, device, dtype, self._build_spec, self.device_cache)
        if kernel is not None:
            kernel.correct_scores(out, *self._get_kernel_inputs(rows, leave_one_out))
            return
        features = self._compute_features(rows, leave_one_out)
        scores = self.guidance.compute_scores(self.guidance.space.to_points(features), out)
        out[...] = device.xp.astype(scores, out.dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class GuidedScorer(BaseGuidedScorer, MatrixScorer):
    """Applies guidance to a scorer for matrices."""

    scorer: MatrixScorer

    def impute(self, rows: Array) -> tuple[Array, Array]:
        imputed, score_offsets = self.scorer.impute(rows)
        # The offsets are on the unguided scale, which a case model replaces.
        return imputed, score_offsets if self.guidance.case_model is None else 0 * score_offsets

    def compute_expected_values(self, rows: Array) -> Array:
        return self.scorer.compute_expected_values(rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class GuidedTableScorer(BaseGuidedScorer, ScorerWrapper):
    """Applies guidance to a table's scorer, after its missing values, groups and keys.

    A case that was confirmed in one group therefore applies to all groups.
    """

    scorer: EncodedScorer
    layout: FeatureLayout

    def check_consistency(self) -> None:
        super().check_consistency()
        if not isinstance(self.scorer, EncodedScorer):
            raise ValueError(f"scorer must be a table scorer, got {type(self.scorer).__name__}")
        if not isinstance(self.layout, FeatureLayout):
            raise ValueError(f"layout must be a FeatureLayout, got {type(self.layout).__name__}")
        if len(self.layout.category_indices) != self.n_columns:
            raise ValueError(
                f"layout must have the {self.n_columns} features of its scorer, "
                f"got {len(self.layout.category_indices)}"
            )

    @property
    def n_features(self) -> int:
        return self.n_columns + self.n_evidence

    def _compute_features(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        return compute_guidance_features(self.scorer, self.layout, rows, leave_one_out)

    def _get_kernel_inputs(
        self, rows: EncodedBatch, leave_one_out: bool
    ) -> tuple[Array, Array, Array]:
        return rows.numbers, rows.codes, self.scorer.compute_evidence(rows, leave_one_out)

    def _locate_features(self) -> np.ndarray:
        layout = self.layout
        sources = np.zeros((self.n_features, 2), int)
        sources[layout.numeric_indices, 0] = np.arange(len(layout.numeric_indices))
        for column, span in enumerate(layout.indicator_slices, len(layout.numeric_indices)):
            sources[span, 0] = column
            sources[span, 1] = np.arange(span.stop - span.start)
        sources[self.n_columns :, 0] = layout.n_inputs + np.arange(self.n_evidence)
        return sources


def compute_guidance_features(
    scorer: EncodedScorer, layout: FeatureLayout, rows: EncodedBatch, leave_one_out: bool = False
) -> Array:
    """Return the table's features, followed by one surprisal per conditional distribution."""
    features = layout.expand_codes(rows)
    if not scorer.n_evidence:
        return features
    xp = rows.device.xp
    evidence = scorer.compute_evidence(rows, leave_one_out).T
    return xp.concat([features, xp.astype(evidence, features.dtype)], axis=1)


def find_guidance(scorer: Scorer) -> Guidance | None:
    """Return the guidance of `scorer` or of a scorer that it wraps, or None if there is none."""
    guided = find_scorer(scorer, BaseGuidedScorer)
    return None if guided is None else guided.guidance


def unwrap_guided_scorer(scorer: Scorer) -> Scorer:
    """Return the scorer that a guided scorer wraps. Any other scorer is returned unchanged."""
    return scorer.scorer if isinstance(scorer, BaseGuidedScorer) else scorer


def get_confirmed_indices(scorer: Scorer) -> np.ndarray:
    """Return the sorted indices, in the training data, of the cases that `scorer` stores."""
    guidance = find_guidance(scorer)
    if guidance is None or guidance.case_model is None:
        return np.empty(0, np.int64)
    return np.sort(guidance.case_model.case_row_indices)
