"""Encoders from raw batches to arrays. Each handles all columns of one type, on any device."""

from collections.abc import Sequence
from functools import cached_property
from math import isfinite
from typing import NamedTuple

import numpy as np

from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.table_specs import NumberEncoding
from gpu_anomaly.preprocessing.columns import (
    UNSEEN_CODE,
    CategoricalColumn,
    ColumnSpec,
    ConstantColumn,
    DatetimeColumn,
    GroupColumn,
    KeyColumn,
    NumericColumn,
    ScalarColumn,
    compute_asinh_feature,
    compute_constant_column_tolerance,
)
from gpu_anomaly.preprocessing.encoded import NO_CODE
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.number_parsing import parse_sentinels
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import DeviceCache, get_device
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import get_float_dtype, is_float32


class EncodedBlock(NamedTuple):
    """Encoded columns, as arrays of shape (n_rows, n_columns). An all-False mask may be None."""

    values: Array
    missing_mask: Array | None = None
    """A boolean mask, or the number of missing values per row with shape (n_rows, 1)."""
    unseen_mask: Array | None = None
    """The values that did not occur in training."""


class NumericEncoder:
    """Encodes numeric columns.

    Sentinels and infinities become NaN, and heavy-tailed columns get an asinh transform.
    """

    def __init__(self, columns: Sequence[ScalarColumn], missing: tuple[str, ...]) -> None:
        self.columns = columns
        self.missing = missing
        sentinels = [
            add_float32_sentinels((*column.sentinels, *parse_sentinels(missing)))
            for column in columns
        ]
        self.sentinels = np.full((max(map(len, sentinels)), len(columns)), np.nan)
        for index, column_sentinels in enumerate(sentinels):
            self.sentinels[: len(column_sentinels), index] = column_sentinels
        self.is_infinity_unseen = np.array([not column.infinity_is_missing for column in columns])
        constants = [c.constant if isinstance(c, ConstantColumn) else np.nan for c in columns]
        self.constants = None if np.isnan(constants).all() else np.array(constants)
        asinh_scales = np.array(
            [c.asinh_scale if isinstance(c, NumericColumn) else 0 for c in columns], float
        )
        medians = np.array([c.median if isinstance(c, NumericColumn) else 0 for c in columns])
        self.asinh_indices = np.flatnonzero(asinh_scales)
        self.asinh_scales = asinh_scales[self.asinh_indices]
        self.medians = medians[self.asinh_indices]
        self.cache = DeviceCache()
        # Indices into the input columns followed by the transformed columns.
        self.output_order = np.arange(len(columns))
        self.output_order[self.asinh_indices] = len(columns) + np.arange(len(self.asinh_indices))

    def encode_batch(self, batch: RawBatch) -> EncodedBlock:
        """Parse and encode this encoder's columns of `batch`, on the batch's device."""
        values = batch.parse_numbers(self.columns, self.missing)
        device, dtype = get_device(values), get_float_dtype(values)
        if kernel := get_kernel(NumberEncoding, device, dtype, self._build_spec, self.cache):
            return EncodedBlock(*kernel.encode(values))
        if not isinstance(values, ColumnarArray):
            return self._encode_values(values)
        # Encoding column by column avoids copying the many columns that need no change.
        tasks = list(zip(self._column_encoders, values.columns, strict=True))
        blocks = batch.map_columns(lambda task: task[0]._encode_values(task[1][:, None]), tasks)
        return EncodedBlock(
            ColumnarArray([block.values[:, 0] for block in blocks], np.float64),
            _stack_column_masks([block.missing_mask for block in blocks]),
            _stack_column_masks([block.unseen_mask for block in blocks]),
        )

    def _build_spec(self) -> NumberEncoding:
        medians, asinh_scales = np.zeros((2, len(self.columns)))
        medians[self.asinh_indices] = self.medians
        asinh_scales[self.asinh_indices] = self.asinh_scales
        constants = np.full(len(self.columns), np.nan) if self.constants is None else self.constants
        return NumberEncoding(
            sentinels=self.sentinels,
            is_infinity_unseen=self.is_infinity_unseen,
            constants=constants,
            tolerances=compute_constant_column_tolerance(constants),
            medians=medians,
            asinh_scales=asinh_scales,
        )

    @cached_property
    def _column_encoders(self) -> list["NumericEncoder"]:
        return [NumericEncoder([column], self.missing) for column in self.columns]

    def _encode_values(self, values: Array) -> EncodedBlock:
        """Encode parsed `values`, of shape (n_rows, n_columns), with the array API."""
        device = get_device(values)
        xp = device.xp
        missing_mask = unseen_mask = None
        dtype = np.float32 if is_float32(values) else np.float64
        with np.errstate(over="ignore", invalid="ignore"):
            for sentinels in self.sentinels:
                values = xp.where(values == device.put(sentinels, dtype), xp.nan, values)
            if not isfinite(float(xp.sum(values))):
                missing_mask = xp.isnan(values)
                if xp.any(is_infinite := xp.isinf(values)):
                    unseen_mask = is_infinite & device.put(self.is_infinity_unseen)
                    missing_mask = missing_mask | (is_infinite & ~unseen_mask)
                    values = xp.where(is_infinite, xp.nan, values)
            if self.constants is not None:
                deviations = xp.abs(values - device.put(self.constants, dtype))
                is_changed = deviations > device.put(
                    compute_constant_column_tolerance(self.constants), dtype
                )
                unseen_mask = is_changed if unseen_mask is None else unseen_mask | is_changed
        if len(self.asinh_indices):
            values = self._apply_asinh(values, dtype)
        has_unseen = unseen_mask is not None and xp.any(unseen_mask)
        return EncodedBlock(values, missing_mask, unseen_mask if has_unseen else None)

    def _apply_asinh(self, values: Array, dtype: type) -> Array:
        device = get_device(values)
        xp = device.xp
        medians = device.put(self.medians, dtype)
        scales = device.put(self.asinh_scales, dtype)
        if len(self.asinh_indices) == len(self.columns):
            return compute_asinh_feature(values, medians, scales, xp)
        transformed = compute_asinh_feature(
            xp.take(values, device.put(self.asinh_indices), axis=1), medians, scales, xp
        )
        combined = xp.concat([values, transformed], axis=1)
        return xp.take(combined, device.put(self.output_order), axis=1)


def add_float32_sentinels(sentinels: Sequence[float]) -> list[float]:
    """Return the sorted union of `sentinels` and their values after rounding to float32."""
    with np.errstate(over="ignore"):
        return sorted({*sentinels, *np.array(sentinels, np.float32).tolist()})


def _stack_column_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Stack masks of shape (n_rows, 1), where None is all False. Return None if all are None."""
    present_masks = [mask for mask in masks if mask is not None]
    if not present_masks:
        return None
    all_false = np.zeros(len(present_masks[0]), bool)
    return np.array([all_false if mask is None else mask[:, 0] for mask in masks]).T


class CategoricalEncoder:
    """Encodes categorical columns as int32 codes."""

    def __init__(self, columns: Sequence[CategoricalColumn], missing: tuple[str, ...]) -> None:
        self.columns = columns
        self.missing = missing
        self.missing_codes = np.array([column.missing_code for column in columns], np.int32)
        # A column that was always missing in training does not add to a row's missing count.
        self.counted_mask = np.array([not column.is_always_missing for column in columns])

    def encode_batch(self, batch: RawBatch) -> EncodedBlock:
        """Encode this encoder's columns of `batch`, on the batch's device."""
        return self.build_block(batch.encode_levels(self.columns, self.missing))

    def build_block(self, codes: Array) -> EncodedBlock:
        """Derive the masks and final codes from the output of `RawBatch.encode_levels`."""
        device = get_device(codes)
        xp = device.xp
        min_code = int(xp.min(codes)) if codes.shape[0] else 0
        if min_code >= 0:
            return EncodedBlock(codes)
        missing_mask = codes == NO_CODE
        unseen_mask = codes == UNSEEN_CODE if min_code == UNSEEN_CODE else None
        codes = xp.where(missing_mask, device.put(self.missing_codes), xp.maximum(codes, NO_CODE))
        if not self.counted_mask.all():
            missing_mask = missing_mask & device.put(self.counted_mask)
        return EncodedBlock(codes, missing_mask, unseen_mask)


class KeyEncoder:
    """Encodes keys as hashes and timestamps as times of week, which give the calendar features."""

    def __init__(self, columns: Sequence[ColumnSpec], missing: tuple[str, ...]) -> None:
        self.columns = columns
        self.missing = missing
        self.indexed_features = [
            (index, feature)
            for index, column in enumerate(columns)
            if isinstance(column, DatetimeColumn)
            for feature in column.calendar_features
        ]
        features = [feature for _, feature in self.indexed_features]
        self.calendar_encoder = CategoricalEncoder(features, ())

    def encode_keys(self, batch: RawBatch) -> Array:
        """Return int64 values of shape (n_rows, n_keys), on the batch's device."""

        def encode_column(column: ColumnSpec) -> Array:
            if isinstance(column, DatetimeColumn):
                return batch.device.put(column.encode_time_of_week(batch, self.missing))
            return batch.hash_column(
                column.name, isinstance(column, KeyColumn) and column.case_sensitive, self.missing
            )

        return batch.device.xp.stack(batch.map_columns(encode_column, self.columns), axis=1)

    def encode_calendar_features(self, keys: Array) -> EncodedBlock:
        """Derive the codes of the calendar features from the output of `encode_keys`.

        A missing timestamp counts as one missing value, however many features it has.
        """
        device = get_device(keys)
        codes = [feature.encode_times(keys[:, index]) for index, feature in self.indexed_features]
        block = self.calendar_encoder.build_block(device.xp.stack(codes, axis=1))
        if block.missing_mask is None:
            return block
        is_first_feature = np.diff([index for index, _ in self.indexed_features], prepend=-1) > 0
        return block._replace(missing_mask=block.missing_mask & device.put(is_first_feature))


class GroupEncoder:
    """Encodes the grouping columns as one group index per row.

    The columns are combined one at a time: each (index so far, level code) pair is looked up among
    the pairs that occurred in training.
    """

    def __init__(self, columns: Sequence[GroupColumn], missing: tuple[str, ...]) -> None:
        self.columns = columns
        self.missing = missing
        self.known_pairs: list[np.ndarray] = []
        indices, *later_codes = ([c.level_encoder(level) for level in c.groups] for c in columns)
        for column, codes in zip(columns[1:], later_codes, strict=True):
            pairs = np.array(indices, np.int64) * len(column.levels) + codes
            unique_pairs, inverse = np.unique(pairs, return_inverse=True)
            # The trailing maximum keeps every result of searchsorted in range.
            self.known_pairs.append(np.append(unique_pairs, np.iinfo(np.int64).max))
            indices = inverse.tolist()

    def encode_groups(self, batch: RawBatch) -> Array:
        """Return int32 group indices of shape (n_rows,), negative for an unseen group."""
        device = batch.device
        xp = device.xp
        codes = batch.encode_levels(self.columns, self.missing)
        indices = codes[:, 0]
        for column_index, host_pairs in enumerate(self.known_pairs, 1):
            known_pairs = device.put(host_pairs)
            column_codes = codes[:, column_index]
            n_levels = len(self.columns[column_index].levels)
            pairs = xp.astype(indices, xp.int64) * n_levels + column_codes
            matches = xp.searchsorted(known_pairs, pairs)
            is_known = xp.take(known_pairs, matches) == pairs
            is_known = is_known & (column_codes >= 0) & (indices >= 0)
            indices = xp.where(is_known, xp.astype(matches, xp.int32), NO_CODE)
        return indices
