"""Explain a row's score in terms of the user's columns and keys."""

from dataclasses import replace
from math import floor, log10

import numpy as np

from gpu_anomaly.algorithms.base import find_scorer
from gpu_anomaly.algorithms.conditional.key_distributions import (
    ConditionalDistribution,
    ConditionalMean,
)
from gpu_anomaly.algorithms.conditional.key_scorer import KeyedScorer, iter_key_surprisals
from gpu_anomaly.execution.batching import OutputSpec
from gpu_anomaly.pipeline.guided_fit import locate_similar_cases
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema, match_model_to_table
from gpu_anomaly.preprocessing.columns import WEEKDAY, CategoricalColumn, ColumnSpec, NumericColumn
from gpu_anomaly.preprocessing.encoded import NO_CODE, EncodedBatch
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.hashing import NO_KEY
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.preprocessing.time_order import DAY
from gpu_anomaly.utils.devices import resolve_local_device, to_host
from gpu_anomaly.utils.typing import Array, TableLike
from gpu_anomaly.utils.validation import is_dask

# Above this many nats, a reason gives the expected value for the key and not for the whole table.
_MIN_REPORTED_KEY_SURPRISAL = 4.0
_TIME_OF_DAY_RESOLUTION = 900  # seconds, to which an expected time is rounded

_MAX_REASONS = 3
# The attribution of a deviation of about 3.5 sigma, which is reported even in an unflagged row.
_REPORTED_ATTRIBUTION = 12.0
# The distance of an outlier from the median, in interquartile ranges: about Tukey's outer fence.
_OUTLIER_IQR_MULTIPLE = 3.5
# Any column of a violated correlation may be the cause. So a runner-up is reported too, if it has
# these fractions of the top column's attribution and of its range-normalized residual.
_RUNNER_UP_ATTRIBUTION_RATIO = 0.8
_RUNNER_UP_RESIDUAL_RATIO = 0.25


def _describe_expected_for_keys(
    model: Model, partition: EncodedBatch, column_index: int
) -> np.ndarray:
    """Describe each host row's expected value in a column, given the key it deviates from most.

    `column_index` counts the used columns. Returns an object array with one string per row, which
    is empty if the row's surprisal is low under all of its keys.
    """
    schema = get_schema(model)
    scorer = find_scorer(model.scorer, KeyedScorer)
    descriptions = np.full(len(partition), "", object)
    if scorer is None:
        return descriptions
    max_surprisals = np.full(len(partition), _MIN_REPORTED_KEY_SURPRISAL)
    links = iter_key_surprisals(scorer.keys, partition, scorer.in_sample)
    for key, distribution, surprisals in links:
        if distribution.source.attribution_index != schema.input_slices[column_index].start:
            continue
        indices = np.flatnonzero(surprisals > max_surprisals)
        max_surprisals[indices] = surprisals[indices]
        rows = partition.take(indices)
        hashes, slots = key.look_up_rows(rows)
        expected = distribution.compute_expected_values(rows, hashes, slots, scorer.in_sample)
        key_label = f"this {schema.names[schema.key_indices[key.column_index]]}"
        descriptions[indices] = _format_key_expectations(
            schema.used_columns[column_index], distribution, rows, expected.tolist(), key_label
        )
    return descriptions


def _format_key_expectations(
    column: ColumnSpec,
    distribution: ConditionalDistribution,
    rows: EncodedBatch,
    expected: list[float],
    key_label: str,
) -> list[str]:
    if isinstance(column, NumericColumn):
        observed = column.inverse_transform(distribution.source.read_column(rows)).tolist()
        pairs = zip(expected, observed, strict=True)
        return [f"{key_label}: about {_round_key_mean(column, *pair):,.12g}" for pair in pairs]
    if isinstance(distribution, ConditionalMean):
        return [f"{key_label}: about {_format_time_of_day(seconds)}" for seconds in expected]
    prefix = "a weekday " if distribution.source.aspect == WEEKDAY.name else ""
    return [f"{prefix}{'seldom' if count else 'never'} seen for {key_label}" for count in expected]


def _round_key_mean(column: NumericColumn, expected: float, observed: float) -> float:
    """Round to two significant digits of `expected` or of its error, whichever is smaller."""
    magnitude = min(abs(expected) or np.inf, abs(observed - expected) or np.inf, 1e300)
    decimals = 1 - floor(log10(magnitude))
    rounded = round(expected, min(decimals, 0) if column.is_integer else decimals)
    return rounded + 0  # turns -0.0 into 0.0


def _format_time_of_day(seconds: float) -> str:
    minutes = int(round(seconds / _TIME_OF_DAY_RESOLUTION) * _TIME_OF_DAY_RESOLUTION % DAY) // 60
    return f"{minutes // 60:02}:{minutes % 60:02}"


def compute_reasons(model: Model, X: TableLike, device: str) -> list[str] | Array:
    """Return each row's reasons, joined by "; ", as a list. For Dask input, as a lazy array."""
    model, dataset = match_model_to_table(model, X, None, device)
    texts = dataset.map(_join_batch_reasons, OutputSpec(object), model, device)
    return texts if is_dask(texts) else texts.tolist()


def _join_batch_reasons(batch: RawBatch, model: Model, device: str) -> np.ndarray:
    return np.array(
        ["; ".join(texts) for texts in compute_batch_reasons(model, batch, device)], object
    )


def compute_column_attributions(model: Model, batch: EncodedBatch) -> np.ndarray:
    """Return host attributions of shape (n_rows, n_columns). A row's argmax is its top feature."""
    attributions = to_host(model.explain(batch)).astype(np.float64)
    attributions = _prioritize_numeric_outliers(model, batch, attributions)
    out_of_range_mask = _flag_out_of_range_values(get_schema(model), batch, attributions)
    return _prioritize_out_of_range_values(attributions, out_of_range_mask, batch)


def compute_batch_reasons(model: Model, batch: RawBatch, device: str = "cpu") -> list[list[str]]:
    """Describe up to three anomalous values of each row, the most anomalous first.

    Each value is shown with the value that the rest of its row predicts. Once a value is reported
    it is masked, so that it does not distort the predictions for the other columns. Another value
    is reported only if the masked row is still anomalous.
    """
    schema = get_schema(model)
    encoded = schema.encode(batch, device)
    result: list[list[str]] = [[] for _ in range(len(encoded))]
    for offset, case in locate_similar_cases(model, encoded).items():
        result[offset].append(f"like the confirmed case at {case}")
    attributions, needs_reason = _attribute_and_select_rows(model, encoded)
    if not len(offsets := np.flatnonzero(needs_reason)):
        return result

    attributions = to_host(encoded.device.take(attributions, offsets)).astype(np.float64)
    batch = batch.take(offsets, *schema.names)
    selected = schema.encode(batch, resolve_local_device(device, encoded.device))
    selected = replace(selected, numbers=np.asarray(selected.numbers))
    unseen_mask = schema.find_unseen_values(batch)
    attributions = _prioritize_numeric_outliers(model, selected, attributions)
    rows, columns, expected = _select_reported_values(model, selected, attributions, unseen_mask)

    texts = np.empty(len(rows), object)
    # The trailing zeros stand in for the columns that have neither a number nor a code.
    observed = np.hstack([selected.numbers, selected.codes, np.zeros((len(selected), 1))])
    for column_index in np.unique(columns).tolist():
        column = schema.used_columns[column_index]
        entries = np.flatnonzero(columns == column_index)
        is_unseen = unseen_mask[rows[entries], column_index]
        descriptions = np.full(len(entries), column.describe_unseen(), object)
        seen_entries = entries[~is_unseen]
        input_index = min(schema.input_slices[column_index].start, observed.shape[1] - 1)
        descriptions[~is_unseen] = column.describe_expected(
            observed[rows[seen_entries], input_index], expected[seen_entries]
        )
        key_descriptions = _describe_expected_for_keys(
            model, selected.take(rows[entries]), column_index
        )
        descriptions = np.where(
            is_unseen | (key_descriptions == ""), descriptions, key_descriptions
        )
        values = column.format_values(batch.take(rows[entries], column.name), schema.missing)
        texts[entries] = [
            f"{column.name} = {value} ({description})"
            for value, description in zip(values, descriptions, strict=True)
        ]
    for offset, text in zip(offsets[rows].tolist(), texts.tolist(), strict=True):
        if len(result[offset]) < _MAX_REASONS:
            result[offset].append(text)
    return result


def _attribute_and_select_rows(model: Model, batch: EncodedBatch) -> tuple[Array, np.ndarray]:
    """Return attributions on the batch's device, and a host mask of the rows that need a reason."""
    attributions = model.explain(batch)
    device = batch.device
    with device.activate():
        column_mask = device.put(_build_non_categorical_mask(model))
        max_attributions = to_host(device.xp.max(attributions * column_mask, axis=1))
    scores = to_host(model.compute_scores(batch))
    is_flagged = scores > np.float64(model.calibration.threshold)
    is_flagged[list(locate_similar_cases(model, batch))] = (
        False  # a similar case is a sufficient reason
    )
    needs_reason = (is_flagged | (max_attributions > _REPORTED_ATTRIBUTION)) & ~np.isnan(scores)
    return attributions, needs_reason


def _build_non_categorical_mask(model: Model) -> np.ndarray:
    """Return float32 1 for each used column that is not categorical, and 0 for the others.

    Most rows have an unlikely level in some column, so that alone does not call for a reason.
    """
    columns = get_schema(model).used_columns
    return np.array([not isinstance(column, CategoricalColumn) for column in columns], np.float32)


def _prioritize_numeric_outliers(
    model: Model, batch: EncodedBatch, attributions: np.ndarray
) -> np.ndarray:
    """Recompute, in place, the host `attributions` of some rows with their categories masked.

    This applies to a row whose top column is categorical, which has a numeric outlier, and which is
    still flagged without its categories. Such a row is far from the training data, where every
    level appears unlikely.
    """
    schema = get_schema(model)
    categorical_indices = [index for index, _ in schema.coded_columns]
    is_top_categorical = np.isin(attributions.argmax(axis=1), categorical_indices)
    if batch.unseen_column is not None:
        is_top_categorical &= to_host(batch.unseen_column) < 0
    if not (len(rows := np.flatnonzero(is_top_categorical)) and batch.numbers.shape[1]):
        return attributions
    if not len(rows := rows[_flag_rows_with_outliers(schema, batch.take(rows))]):
        return attributions
    masked = batch.take(rows)
    with masked.device.activate():
        xp = masked.device.xp
        missing_counts = xp.zeros_like(masked.codes[:, 0])
        masked = replace(
            masked, codes=xp.full_like(masked.codes, NO_CODE), missing_counts=missing_counts
        )
    is_flagged = to_host(model.compute_scores(masked)) > np.float64(model.calibration.threshold)
    if is_flagged.any():
        flagged_batch = masked.take(np.flatnonzero(is_flagged))
        attributions[rows[is_flagged]] = to_host(model.explain(flagged_batch))
    return attributions


def _flag_rows_with_outliers(schema: TableSchema, batch: EncodedBatch) -> np.ndarray:
    """Mark the rows with a number over `_OUTLIER_IQR_MULTIPLE` IQRs from its column's median."""
    numbers = batch.to_host().numbers
    has_outlier = np.zeros(len(batch), bool)
    for index, column in schema.get_columns_of_type(NumericColumn).items():
        values = column.inverse_transform(numbers[:, schema.input_slices[index].start])
        has_outlier |= np.abs(values - column.median) > _OUTLIER_IQR_MULTIPLE * column.iqr
    return has_outlier


def _select_reported_values(
    model: Model, batch: EncodedBatch, attributions: np.ndarray, unseen_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Greedily select the values to report in a host `batch` of anomalous rows.

    Returns the row indices, column indices and expected values, each of shape (n_reported,). Within
    a row, the most anomalous value comes first. `attributions` is overwritten.
    """
    schema = get_schema(model)
    # Unseen and out-of-range values are always reported. They are masked first, because they make
    # every column that depends on them appear anomalous.
    is_reported = unseen_mask | _flag_out_of_range_values(schema, batch, attributions)
    rows, columns = np.nonzero(is_reported)
    order = np.argsort(-np.where(unseen_mask, np.inf, attributions)[rows, columns], kind="stable")
    rows, columns = rows[order], columns[order]
    masked = _mask_values(
        schema, replace(batch, unseen_column=None, missing_counts=None), rows, columns
    )
    selections = [(rows, columns, _predict_masked_values(model, masked, rows, columns))]
    active_rows = np.arange(len(batch))
    changed_rows = np.flatnonzero(is_reported.any(axis=1))
    for _ in range(_MAX_REASONS):
        if len(changed_rows):
            attributions[changed_rows], needs_reason = _attribute_and_select_rows(
                model, masked.take(changed_rows)
            )
            active_rows = np.setdiff1d(active_rows, changed_rows[~needs_reason], assume_unique=True)
        remaining = np.where(is_reported[active_rows], 0, attributions[active_rows])
        is_below_limit = is_reported[active_rows].sum(axis=1) < _MAX_REASONS
        can_report = is_below_limit & (remaining.max(axis=1, initial=0) > 0)
        if not len(active_rows := active_rows[can_report]):
            break
        remaining = remaining[can_report]
        rows, columns, expected = _select_top_values(model, masked, active_rows, remaining)
        selections.append((rows, columns, expected))
        is_reported[rows, columns] = True
        masked = _mask_values(schema, masked, active_rows, remaining.argmax(axis=1))
        changed_rows = active_rows
    rows, columns, expected = map(np.concatenate, zip(*selections, strict=True))
    return rows, columns, expected


def _select_top_values(
    model: Model, batch: EncodedBatch, active_rows: np.ndarray, attributions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select the top column of each of `active_rows`, followed by any comparable runners-up.

    `attributions` has shape (n_active, n_columns). The result is as for `_select_reported_values`.
    """
    schema = get_schema(model)
    top_columns = np.argsort(-attributions, axis=1, kind="stable")[:, :_MAX_REASONS]
    top_attributions = np.take_along_axis(attributions, top_columns, axis=1)
    is_candidate = top_attributions >= _RUNNER_UP_ATTRIBUTION_RATIO * top_attributions[:, :1]
    active_indices, ranks = np.nonzero(is_candidate)
    rows, columns = active_rows[active_indices], top_columns[active_indices, ranks]
    expected = _predict_masked_values(model, batch, rows, columns)
    range_widths = np.full(schema.n_columns, np.nan)
    for index, (_, low, high) in _compute_training_ranges(schema).items():
        range_widths[index] = high - low or np.nan
    n_numeric = batch.numbers.shape[1]
    input_indices = np.minimum([inputs.start for inputs in schema.input_slices], n_numeric - 1)
    observed = batch.numbers[rows, input_indices[columns]] if n_numeric else expected
    residuals = np.abs(observed - expected) / range_widths[columns]
    # The comparison is negated so that NaN, from a column without a range, keeps the candidate.
    keep = ~(residuals < _RUNNER_UP_RESIDUAL_RATIO * residuals[ranks == 0][active_indices])
    return rows[keep], columns[keep], expected[keep]


def _predict_masked_values(
    model: Model, batch: EncodedBatch, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Predict the encoded number or code at each (row, column) pair from the rest of its row."""
    schema = get_schema(model)
    scorer = model.scorer
    pair_indices = np.arange(len(rows))
    input_indices = np.array([inputs.start for inputs in schema.input_slices])[columns]

    def process_batch(masked_batch: EncodedBatch, out: Array) -> None:
        numbers, codes = scorer.compute_expected_inputs(masked_batch)  # type: ignore[attr-defined]
        out[:, : numbers.shape[1]] = numbers
        if codes.shape[1]:
            out[:, numbers.shape[1] :] = masked_batch.device.xp.astype(codes, out.dtype)

    n_inputs = schema.layout.n_inputs
    masked = _mask_values(schema, batch.take(rows), pair_indices, columns)
    predicted = masked.map_batches(
        process_batch, np.float64, OutputSpec(np.float64, (n_inputs,)), scorer.cost
    )
    return predicted[pair_indices, np.minimum(input_indices, n_inputs - 1)]


def _mask_values(
    schema: TableSchema, batch: EncodedBatch, rows: np.ndarray, columns: np.ndarray
) -> EncodedBatch:
    """Copy the host `batch`, and set the value at each (row, column) pair to missing."""
    numbers = batch.numbers.copy()
    codes = batch.codes.copy()
    keys = None if batch.keys is None else batch.keys.copy()
    n_numeric = numbers.shape[1]
    for column_index in np.unique(columns).tolist():
        inputs = schema.input_slices[column_index]
        column_rows = rows[columns == column_index]
        if inputs.stop <= n_numeric:
            numbers[column_rows, inputs] = np.nan
        else:
            codes[column_rows, inputs.start - n_numeric : inputs.stop - n_numeric] = NO_CODE
        if keys is not None and column_index in schema.key_indices:
            keys[column_rows, schema.key_indices.index(column_index)] = NO_KEY
    return replace(batch, numbers=numbers, codes=codes, keys=keys)


def _compute_training_ranges(schema: TableSchema) -> dict[int, tuple[int, float, float]]:
    """Map each numeric column's index to its input index and its encoded central 99% interval."""
    return {
        index: (
            schema.input_slices[index].start,
            *column.transform(np.array([column.low, column.high])),
        )
        for index, column in schema.get_columns_of_type(NumericColumn).items()
    }


def _flag_out_of_range_values(
    schema: TableSchema, batch: EncodedBatch, attributions: np.ndarray
) -> np.ndarray:
    """Mark the numbers that are farther from the midpoint of their training range than its width.

    The result is a host array of shape (n_rows, n_columns).
    """
    mask = np.zeros(attributions.shape, bool)
    if not (ranges := _compute_training_ranges(schema)):
        return mask
    device = batch.device
    column_indices = list(ranges)
    input_indices, low, high = map(np.array, zip(*ranges.values(), strict=True))
    with device.activate(), np.errstate(over="ignore"):
        values = device.xp.take(
            device.cast(batch.numbers[:, :], np.float64), device.put(input_indices), axis=1
        )
        mask[:, column_indices] = device.get(
            device.xp.abs(values - device.put((low + high) / 2)) > device.put(high - low)
        )
    # A nearly constant column has a range of zero width, so it also needs a large attribution.
    nearly_constant = np.array(column_indices)[low == high]
    min_attributions = attributions.max(axis=1, keepdims=True) / 4
    mask[:, nearly_constant] &= attributions[:, nearly_constant] >= min_attributions
    return mask


def _prioritize_out_of_range_values(
    attributions: np.ndarray, out_of_range_mask: np.ndarray, batch: EncodedBatch
) -> np.ndarray:
    """In rows with out-of-range numbers and no unseen value, attribute only to those numbers."""
    is_unchanged = ~out_of_range_mask.any(axis=1)
    if batch.unseen_column is not None:
        is_unchanged |= to_host(batch.unseen_column) >= 0
    return np.where(
        np.expand_dims(is_unchanged, 1), attributions, out_of_range_mask * (1 + attributions)
    )
