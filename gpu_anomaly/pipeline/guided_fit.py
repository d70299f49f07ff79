"""Add guidance from reviewed rows to a table's model, and match rows to confirmed cases."""

from dataclasses import replace
from functools import partial
from operator import or_

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.guided.corrections import NO_CASE
from gpu_anomaly.algorithms.guided.fitting import fit_guidance
from gpu_anomaly.algorithms.guided.scorer import (
    GuidedTableScorer,
    compute_guidance_features,
    find_guidance,
)
from gpu_anomaly.algorithms.table_scorers import EncodedScorer
from gpu_anomaly.calibration.thresholds import Calibration
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.inputs import ReviewedDataset
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.frames import RawBatch, get_header
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.utils.devices import to_host


def fit_table_guidance(
    reviews: ReviewedDataset[RawBatch],
    schema: TableSchema,
    seed: int,
    unguided_fit: FitResult,
    calibration: Calibration,
    dataset: PartitionedDataset[EncodedBatch],
    max_missing: int,
) -> FitResult | None:
    """Add guidance from `reviews` to the fit of a table.

    `dataset` is `reviews.table`, already encoded. Rows with more than `max_missing` missing values
    are ignored. Returns None if the labels would change no score.
    """
    cleared = (
        None if reviews.labelled_normal is None else schema.encode_dataset(reviews.labelled_normal)
    )
    fit = fit_guidance(
        ReviewedDataset(dataset, cleared),
        unguided_fit,
        calibration.flag_rate,
        seed,
        threshold=calibration.threshold,
        layout=schema.layout,
        max_missing=max_missing,
    )
    if fit is None or not get_header(reviews.dataset).is_file:
        return fit
    scorer = fit.scorer
    assert isinstance(scorer, GuidedTableScorer)
    if (case_model := scorer.guidance.case_model) is None:
        return fit
    locations = reviews.dataset.reduce(
        partial(_format_row_locations, case_model.case_row_indices), or_
    )
    case_locations = tuple(
        locations[row_index] for row_index in case_model.case_row_indices.tolist()
    )
    guidance = replace(
        scorer.guidance, case_model=replace(case_model, case_locations=case_locations)
    )
    return replace(fit, scorer=replace(scorer, guidance=guidance))


def _format_row_locations(row_indices: np.ndarray, batch: RawBatch) -> dict[int, str]:
    """Map each of the `row_indices` that lies in `batch` to its file and line."""
    start = batch.start or 0
    is_in_batch = (row_indices >= start) & (row_indices < start + len(batch.positions))
    return {
        index: batch.format_location(index - start) for index in row_indices[is_in_batch].tolist()
    }


def locate_similar_cases(model: Model, partition: EncodedBatch) -> dict[int, str]:
    """Map the index of each flagged row that is similar to the cases to the nearest's location."""
    guidance = find_guidance(model.scorer)
    if guidance is None or guidance.case_model is None:
        return {}
    scores = to_host(model.compute_scores(partition))
    flagged_indices = np.flatnonzero(scores > np.float64(model.calibration.threshold))
    if not len(flagged_indices):
        return {}
    flagged = partition.take(flagged_indices)
    assert isinstance(model.scorer, EncodedScorer)
    with flagged.device.activate():
        features = compute_guidance_features(model.scorer, get_schema(model).layout, flagged)
    case_indices = to_host(guidance.find_similar_cases(flagged.to_matrix(features)))
    pairs = zip(flagged_indices.tolist(), case_indices.tolist(), strict=True)
    return {
        row_index: guidance.case_model.format_case_location(case_index)
        for row_index, case_index in pairs
        if case_index != NO_CASE
    }
