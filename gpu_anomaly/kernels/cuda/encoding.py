"""Encode a table's numeric columns in one pass."""

import numpy as np

from gpu_anomaly.kernels.cuda.launch import (
    LOADS,
    CudaKernel,
    count_blocks,
    count_striding_blocks,
    format_kernel_name,
)
from gpu_anomaly.kernels.table_specs import NumberEncoding
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType

# Bits of the kernel's flags, as in encoding.cu.
_HAS_MISSING = 1
_HAS_INFINITY = 2
_HAS_UNSEEN = 4


class EncodingKernel(CudaKernel):
    """Computes `NumberEncoding`. Rows that need no change are not copied."""

    SOURCE_FILE = "encoding.cu"

    def __init__(self, spec: NumberEncoding, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        terms = [spec.medians, spec.asinh_scales, spec.constants, spec.tolerances]
        with np.errstate(over="ignore"):
            parameters = np.vstack([*terms, spec.is_infinity_unseen, spec.sentinels]).astype(dtype)
        self.model = (
            np.int32(len(spec.medians)),
            device.put(parameters),
            np.int32(len(spec.sentinels)),
            np.finfo(dtype).max,
        )
        self.changes_values = bool(len(spec.sentinels) or spec.asinh_scales.any())

    def encode(self, rows: Array) -> tuple[Array, Array | None, Array | None]:
        """Return the values, the int32 missing counts (n_rows, 1), and the mask of unseen values.

        The counts are None if every value is finite, and the mask if nothing is unseen.
        """
        rows = self.device.cast(rows, self.dtype)
        values, missing_counts, unseen, flags = self._run_pass(rows, self.changes_values, False)
        copies = self.changes_values or bool(flags & _HAS_INFINITY)
        if flags & _HAS_UNSEEN or copies != self.changes_values:
            del values, missing_counts
            values, missing_counts, unseen, _ = self._run_pass(
                rows, copies, flags & _HAS_UNSEEN > 0
            )
        return (
            values,
            missing_counts[:, None] if flags & (_HAS_MISSING | _HAS_INFINITY) else None,
            unseen != 0 if flags & _HAS_UNSEEN else None,
        )

    def _run_pass(
        self, rows: Array, writes_values: bool, writes_unseen: bool
    ) -> tuple[Array, Array, Array, int]:
        row_count, column_count = rows.shape
        values = self.device.empty(rows.shape, self.dtype) if writes_values else rows
        unseen = self.device.empty(rows.shape if writes_unseen else (0,), np.int8)
        missing_counts = self.allocate_counters(row_count)
        flags = self.allocate_counters()
        block_count = count_striding_blocks(-(-row_count // LOADS) * column_count)
        self.launch(
            format_kernel_name("encode_numbers", self.dtype),
            max(block_count, count_blocks(column_count)),
            *(rows, np.int64(row_count), *self.model, missing_counts, flags),
            *(np.int32(writes_values), values, np.int32(writes_unseen), unseen),
        )
        return values, missing_counts, unseen, int(self.device.get(flags)[0])
