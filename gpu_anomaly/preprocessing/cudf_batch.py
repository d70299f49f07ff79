"""A raw batch backed by a cuDF frame, which is encoded on its GPU.

Numeric columns stay on the device. Text and categorical columns are dictionary-encoded there, so
the host parses their distinct values only. Timestamps and lists are read on the host.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpu_anomaly.preprocessing.arrow_types import to_canonical_array
from gpu_anomaly.preprocessing.categories import MISSING_LEVEL, factorize_levels
from gpu_anomaly.preprocessing.frames import ArrowBatch, NumericColumnLike, RawBatch
from gpu_anomaly.preprocessing.hashing import MAX_INTEGER_KEY, NO_KEY, hash_numbers, hash_values
from gpu_anomaly.utils.cudf_frames import (
    convert_to_arrow,
    convert_to_floats,
    convert_to_integers,
    is_numeric_series,
)
from gpu_anomaly.utils.devices import CudaDevice, Device
from gpu_anomaly.utils.typing import Array, CudfSeries, DType


@dataclass(frozen=True)
class CudfBatch(RawBatch):
    """A whole cuDF frame. As for a pandas frame, its numbers are encoded in float64."""

    series_by_name: Mapping[str, CudfSeries]
    gpu_device: CudaDevice
    positions: np.ndarray
    anomaly_mask: np.ndarray | None = None

    @property
    def device(self) -> Device:
        return self.gpu_device

    @property
    def float_dtype(self) -> DType:
        return self.gpu_device.get_dtype(np.float64)

    def get_column(self, name: str) -> pa.Array:
        """Copy the whole column `name` to the host."""
        return to_canonical_array(convert_to_arrow(self.series_by_name[name]))

    def take(self, offsets: np.ndarray, *names: str) -> ArrowBatch:
        """Gather the rows at `offsets` on the device, and copy only those to the host."""
        names = names or tuple(self.series_by_name)
        columns = [
            to_canonical_array(convert_to_arrow(self.series_by_name[n].take(offsets)))
            for n in names
        ]
        anomaly_mask = None if self.anomaly_mask is None else self.anomaly_mask[offsets]
        record_batch = pa.record_batch(columns, names)
        return ArrowBatch(record_batch, self.positions[offsets], self.error_factory, anomaly_mask)

    def parse_numbers(
        self, columns: Sequence[NumericColumnLike], missing: tuple[str, ...]
    ) -> Array:
        """Return a C-contiguous float64 matrix on the device, with NaN for each null."""
        matrix = self.gpu_device.empty((len(self.positions), len(columns)), np.float64)
        with self.gpu_device.activate():
            for index, column in enumerate(columns):
                matrix[:, index] = self._parse_column_on_device(column, missing)
        return matrix

    def factorize_column(self, name: str, missing: tuple[str, ...] = ()) -> tuple[list[str], Array]:
        """Return the levels of column `name`, and on the device each row's index into them."""
        if self._is_nested(name):
            return super().factorize_column(
                name, missing
            )  # raises the ValueError that names the column
        dictionary, indices = self._encode_dictionary(name)
        levels, level_indices = factorize_levels(dictionary, missing)
        return [MISSING_LEVEL, *(levels[index] for index in level_indices.tolist())], indices

    def hash_column(self, name: str, case_sensitive: bool, missing: tuple[str, ...]) -> Array:
        """Return on the device the int64 hashes that `hash_values` gives for column `name`."""
        series, xp = self.series_by_name[name], self.gpu_device.xp
        with self.gpu_device.activate():
            if series.dtype.kind in "iuf" and len(series):
                floats = convert_to_floats(series, np.float64)
                if not xp.any(xp.abs(floats) >= MAX_INTEGER_KEY):  # larger keys are hashed as text
                    # float64 would round integers above 2**53.
                    values = floats if series.dtype.kind == "f" else convert_to_integers(series)
                    return xp.where(xp.isnan(floats), NO_KEY, hash_numbers(values, missing))
            if self._is_nested(name):
                return self.gpu_device.put(super().hash_column(name, case_sensitive, missing))
            dictionary, indices = self._encode_dictionary(name)
            hashes = np.append(NO_KEY, hash_values(dictionary, case_sensitive, missing))
            return xp.take(self.gpu_device.put(hashes, np.int64), indices)

    def _parse_column_on_device(self, column: NumericColumnLike, missing: tuple[str, ...]) -> Array:
        """Return one column as float64 on the device."""
        series = self.series_by_name[column.name]
        if is_numeric_series(series):
            return convert_to_floats(series, np.float64)
        if not self._is_nested(column.name):
            dictionary, indices = self._encode_dictionary(column.name)
            values, invalid_indices = column.number_format.parse(dictionary, missing)
            if not len(invalid_indices):
                lookup_table = self.gpu_device.put(np.append(np.nan, values))
                return self.gpu_device.xp.take(lookup_table, indices)
        # The host path infers another number format, or raises an error that names the row.
        return self.gpu_device.put(self._parse_column_on_host(column, missing))

    def _encode_dictionary(self, name: str) -> tuple[pa.Array, Array]:
        """Return the distinct values on the host, and on the device each row's index into them.

        Indices start at 1, and 0 marks a null.
        """
        series = self.series_by_name[name]
        if series.null_count == len(series):
            return pa.array([], pa.string()), self.gpu_device.put(np.zeros(len(series), np.int64))
        with self.gpu_device.activate():
            codes, distinct_values = series.factorize()
            return to_canonical_array(distinct_values.to_arrow()), codes + 1

    def _is_nested(self, name: str) -> bool:
        """Return whether column `name` holds lists or structs, which are not factorized."""
        dtype = self.series_by_name[name].dtype
        arrow_type = getattr(dtype, "pyarrow_dtype", None)  # of a pandas.ArrowDtype
        if arrow_type is not None:
            return pa.types.is_nested(arrow_type)
        return dtype.name in ("list", "struct")
