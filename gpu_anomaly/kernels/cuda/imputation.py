"""Impute missing values under Gaussian mixtures."""

import numpy as np

from gpu_anomaly.kernels.array_api import mixtures
from gpu_anomaly.kernels.cuda.launch import CudaKernel, count_blocks, format_kernel_name
from gpu_anomaly.kernels.cuda.mixture import MAX_COLUMNS, MixtureTables
from gpu_anomaly.kernels.specs import IMPUTATION_CLIP, ImputationSpec, MixtureBatch
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType

_MAX_MISSING = (2, 16)
"""Missing values in a row that one thread solves for: in registers, and in local memory."""

_MAX_FLOAT32_PRECISION = 256.0
"""Components are compared by a difference of terms as large as their scaled precision, so beyond
this float32 would choose the wrong one."""


class ImputationKernel(CudaKernel):
    """Computes `ImputationSpec`, for fewer than 2^31 rows at a time.

    A thread solves each row with few missing values, and a block each of the others. It waits for
    the GPU only if rows are wide enough for the second kind.
    """

    SOURCE_FILE = "imputation.cu"

    def __init__(self, spec: ImputationSpec, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        self.n_columns = len(spec.mixtures.numeric_features)
        self.needs_blocks = self.n_columns > _MAX_MISSING[1]
        is_well_conditioned = spec.precisions.max() <= _MAX_FLOAT32_PRECISION
        self.compute_dtype = self.dtype if is_well_conditioned else np.float64
        dtypes = {self.compute_dtype, np.float64} if self.needs_blocks else {self.compute_dtype}
        self.tables = {each: MixtureTables(spec.mixtures, device, each) for each in dtypes}
        self.precisions = {each: device.put(spec.precisions, each) for each in dtypes}
        self.scaling = device.put(spec.terms)
        self.limits = (np.float64(IMPUTATION_CLIP), np.float64(np.finfo(dtype).max))

    def impute(self, batch: MixtureBatch) -> tuple[Array, Array]:
        device, d = self.device, self.n_columns
        tables = self.tables[self.compute_dtype]
        imputed = device.empty((len(batch), d), self.dtype)
        missing_scores = device.empty((len(batch),), self.dtype)
        indices = device.empty((len(batch),), np.int32)
        class_sizes = self.allocate_counters(3)
        self.launch_on_rows(
            format_kernel_name("list_incomplete_rows", self.dtype, d),
            *(batch.numbers, *tables.get_group_arguments(batch), self.scaling),
            *(*map(np.int32, _MAX_MISSING), imputed, missing_scores, indices, class_sizes),
        )
        for row_class in range(1 + (d > _MAX_MISSING[0])):
            max_missing = min(_MAX_MISSING[row_class], d)
            shape = (d, tables.strip_width, row_class, max_missing, tables.has_categories)
            self.launch_on_rows(
                format_kernel_name("impute_rows", self.dtype, self.compute_dtype, *shape),
                *(imputed, indices, class_sizes, *tables.get_arguments(batch)),
                *(self.precisions[self.compute_dtype], self.scaling, *self.limits),
            )
        if self.needs_blocks and device.get(class_sizes)[2]:
            self._impute_by_block(batch, imputed)
        return imputed, missing_scores

    def _impute_by_block(self, batch: MixtureBatch, imputed: Array) -> None:
        d, tables = self.n_columns, self.tables[np.float64]
        capacity = (d + 1) ** 2 + d
        block_count = min(
            count_blocks(len(batch)), max(self.device.memory_budget // (8 * capacity), 1)
        )
        self.launch(
            format_kernel_name("impute_rows_by_block", self.dtype, d, tables.strip_width),
            block_count,
            *(imputed, np.int64(len(batch)), *tables.get_arguments(batch)),
            *(self.precisions[np.float64], self.scaling, *self.limits),
            *(self.device.empty((block_count, capacity), np.float64), np.int32(capacity)),
        )


def create_imputation_kernel(
    spec: ImputationSpec, device: CudaDevice, dtype: FloatType
) -> ImputationKernel | mixtures.ImputationKernel:
    if len(spec.mixtures.numeric_features) <= MAX_COLUMNS:
        return ImputationKernel(spec, device, dtype)
    return mixtures.ImputationKernel(spec, device, dtype)
