"""Build models of tables from a schema and a scorer, and prepare their input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_anomaly.algorithms.guided.scorer import unwrap_guided_scorer
from gpu_anomaly.algorithms.imputation.features import impute_features
from gpu_anomaly.algorithms.table_scorers import EncodedScorer, MissingValueScorer, TableScorer
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.preprocessing.columns import NumericColumn
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.frames import generate_column_names
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.utils.typing import LabelsLike, TableLike

MIN_PRESENT_FRACTION = 0.25
"""To be scored, a row needs this fraction of the number of values in a typical row."""

_CENTRAL_99_Z_SCORES = (-2.576, 0, 2.576)  # the 0.5th, 50th and 99.5th normal percentiles


def compute_max_missing(
    schema: TableSchema, min_present_fraction: float = MIN_PRESENT_FRACTION
) -> int:
    """Return the largest number of missing values that a scored row may have.

    Such a row has a value in at least `min_present_fraction` of the columns, and in at least one.
    """
    n_columns = max(schema.n_counted_columns, 1)
    return int(np.sum(1 - np.arange(n_columns) / n_columns >= min_present_fraction)) - 1


def build_table_scorer(schema: TableSchema, scorer: EncodedScorer, max_missing: int) -> TableScorer:
    """Wrap `scorer` in the outermost scorer of a table, which explains in the schema's columns."""
    input_bounds = np.array([[inputs.start, inputs.stop] for inputs in schema.input_slices])
    return TableScorer(scorer=scorer, attribution_ranges=input_bounds, max_missing=max_missing)


def to_table_model(model: Any) -> Model:
    """Convert a fitted detector or a `Model` to a model with a `TableSchema`."""
    model = getattr(model, "model_", model)
    if isinstance(model.schema, TableSchema):
        return model
    names = model.schema.names or generate_column_names(model.schema.n_columns)
    scorer: Any = unwrap_guided_scorer(model.scorer)
    training_rows = getattr(scorer, "rows", None)
    percentiles = (
        scorer.shift + np.outer(_CENTRAL_99_Z_SCORES, scorer.scale)
        if training_rows is None
        else np.quantile(training_rows, [0.005, 0.5, 0.995], axis=0)
    )
    columns = build_numeric_columns(names, percentiles.tolist())
    return wrap_matrix_model(
        TableSchema(columns=columns, has_names=bool(model.schema.names)), model
    )


def wrap_matrix_model(schema: TableSchema, model: Model) -> Model:
    """Give a matrix `model` a `schema` whose used columns are all numeric and untransformed."""
    inner_scorer = MissingValueScorer(layout=schema.layout, scorer=model.scorer)
    inner_scorer.check_consistency()
    scorer = build_table_scorer(schema, inner_scorer, compute_max_missing(schema))
    return Model(schema=schema, scorer=scorer, calibration=model.calibration)


def build_numeric_columns(
    names: Sequence[str], percentiles: list[list[float]]
) -> tuple[NumericColumn, ...]:
    """Build untransformed numeric columns.

    `percentiles` has shape (3, n_columns), and holds the 0.5th, 50th and 99.5th percentiles.
    """
    return tuple(
        NumericColumn(name=name, low=low, median=median, high=high)
        for name, low, median, high in zip(names, *percentiles, strict=True)
    )


def get_schema(model: Model) -> TableSchema:
    """Return the schema of `model`. Raises ValueError if it is not a `TableSchema`."""
    if not isinstance(model.schema, TableSchema):
        raise ValueError(f"schema must be a TableSchema, got {type(model.schema).__name__}")
    return model.schema


def match_model_to_table(
    model: Model, X: TableLike, y: LabelsLike, device: str
) -> tuple[Model, PartitionedDataset[Any]]:
    """Return `model` with its schema matched to `X`, and `X` as a dataset of raw batches."""
    schema, dataset = get_schema(model).open_raw_dataset(X, y, device)
    return (model if schema is model.schema else replace(model, schema=schema)), dataset


def impute_batch_features(model: Model, batch: EncodedBatch) -> MatrixPartition:
    """One-hot encode `batch` and impute its missing values, as input for a matrix detector.

    Rows with too many missing values to be scored are marked as not normal.
    """
    outer_scorer = model.scorer
    assert isinstance(outer_scorer, TableScorer)
    inner_scorer = outer_scorer.feature_scorer
    assert isinstance(inner_scorer, MissingValueScorer)
    with batch.device.activate(), np.errstate(over="ignore", invalid="ignore"):
        layout = inner_scorer.layout
        features, _ = impute_features(
            inner_scorer.stack.scorers[0], layout.expand_codes(batch), layout
        )
    masked_batch = mask_sparse_rows(outer_scorer.max_missing, batch)
    return masked_batch.to_matrix(features, get_schema(model).features.names)


def mask_sparse_rows(max_missing: int, batch: EncodedBatch) -> EncodedBatch:
    """Mark the rows with more than `max_missing` missing values as not normal."""
    if batch.missing_counts is None:
        return batch
    normal_mask = batch.device.get(batch.missing_counts) <= max_missing
    normal_mask &= True if batch.normal_mask is None else batch.normal_mask
    return replace(batch, normal_mask=None if normal_mask.all() else normal_mask)
