"""Scores and attributions under Gaussian mixtures, each in one launch."""

import numpy as np

from gpu_anomaly.kernels.array_api import mixtures as array_api_mixtures
from gpu_anomaly.kernels.cuda.launch import (
    MAX_UNROLLED_COLUMNS,
    Argument,
    CudaKernel,
    format_kernel_name,
    pad_columns,
)
from gpu_anomaly.kernels.specs import (
    MIN_RELATIVE_LOG_DENSITY,
    MixtureAttribution,
    MixtureBatch,
    MixtureSpec,
)
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType

MAX_COLUMNS = 256
"""Wider rows take the portable kernels, which are cuBLAS products."""


class MixtureTables:
    """The arguments of `MIXTURE_PARAMETERS` in mixture.cuh, on one GPU."""

    def __init__(self, spec: MixtureSpec, device: CudaDevice, dtype: FloatType) -> None:
        self.device = device
        self.n_columns = len(spec.numeric_features)
        self.has_categories = len(spec.level_starts) > 0
        self.strip_width = 4
        """Outputs that a thread accumulates at a time, for each of its rows."""
        if self.n_columns > MAX_UNROLLED_COLUMNS:
            self.strip_width = 16
        elif self.has_categories and self.n_columns > 4:
            self.strip_width = 12 if 8 < self.n_columns <= 12 else 8
        self.placeholder = device.put([0], np.int32)
        self.arrays = (
            device.put(spec.component_starts, np.int32),
            device.put(spec.level_starts, np.int32),
            np.int32(len(spec.level_starts)),
            np.int32(len(spec.indicator_features)),
            self.upload_table(spec.tables.columns, dtype),
            device.put(spec.tables.pairs.T, dtype),
            device.put(spec.offsets, dtype),
        )

    def upload_table(self, table: np.ndarray, dtype: FloatType) -> Array:
        """Upload (terms, components, outputs) as (components, terms, whole strips of outputs)."""
        return self.device.put(pad_columns(table.swapaxes(0, 1), self.strip_width), dtype)

    def get_group_arguments(self, batch: MixtureBatch) -> tuple[Argument, Argument]:
        return self._cast_indices(batch.mixture_indices), np.int32(
            batch.mixture_indices is not None
        )

    def get_arguments(self, batch: MixtureBatch) -> tuple[Argument, ...]:
        return self._cast_indices(batch.codes), *self.get_group_arguments(batch), *self.arrays

    def _cast_indices(self, indices: Array | None) -> Array:
        return self.placeholder if indices is None else self.device.cast(indices, np.int32)


class MixtureKernel(CudaKernel):
    """Computes `MixtureSpec`. It waits for the GPU only if the rows may hold NaN or infinity."""

    SOURCE_FILE = "mixture.cu"

    def __init__(self, spec: MixtureSpec, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        self.tables = MixtureTables(spec, device, dtype)
        self.scaling = device.put(spec.numeric_scaling.build_terms(dtype).swapaxes(0, 1))
        self.ignored_flag = self.allocate_counters()
        self.rows_per_thread = 1
        if not self.tables.has_categories:
            self.rows_per_thread = _choose_rows_per_thread(len(spec.numeric_features), self.dtype)

    def compute_scores(self, batch: MixtureBatch, out: Array) -> None:
        self._write_scores(batch, 0, out)

    def compute_component_scores(self, batch: MixtureBatch, out: Array) -> None:
        self._write_scores(batch, out.shape[1], out)

    def _write_scores(self, batch: MixtureBatch, out_columns: int, out: Array) -> None:
        tables = self.tables
        rows_per_thread = self.rows_per_thread if batch.mixture_indices is None else 1
        shape = (tables.n_columns, tables.strip_width, rows_per_thread, tables.has_categories)

        def launch(non_finite: Array) -> None:
            self.launch_on_rows(
                format_kernel_name("score_mixture", self.dtype, *shape),
                *(batch.numbers, non_finite, *tables.get_arguments(batch)),
                *(self.scaling, self.dtype(MIN_RELATIVE_LOG_DENSITY), np.int32(out_columns), out),
                rows_per_thread=rows_per_thread,
            )

        if batch.skip_finite_check:
            launch(self.ignored_flag)
        else:
            with self.check_finite() as non_finite:
                launch(non_finite)


def _choose_rows_per_thread(n_columns: int, dtype: FloatType) -> int:
    """Return as many rows as fit in registers, or else in a kilobyte of local memory."""
    capacity = 256 if n_columns <= MAX_UNROLLED_COLUMNS else 1024
    row_bytes = n_columns * dtype().itemsize
    return next(count for count in (4, 2, 1) if count * row_bytes <= capacity or count == 1)


class AttributionKernel(CudaKernel):
    """Computes `MixtureAttribution`."""

    SOURCE_FILE = "mixture.cu"

    def __init__(self, spec: MixtureAttribution, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        mixtures, sizes = spec.decrease_spec.mixtures, spec.decrease_spec.column_sizes
        self.tables = tables = MixtureTables(mixtures, device, np.float64)
        shape = (tables.n_columns, tables.strip_width, len(sizes))
        self.name = format_kernel_name("explain_mixture", self.dtype, *shape)
        scaling = mixtures.numeric_scaling
        is_last_axis = np.isin(np.arange(sizes.sum()), np.cumsum(sizes) - 1)
        is_last_axis = pad_columns(is_last_axis, tables.strip_width)
        penalties, penalty_indices = mixtures.distinct_pair_penalties
        self.model = (
            device.put(np.stack([scaling.shift, 1 / scaling.scale], axis=1)),
            tables.upload_table(spec.decrease_spec.table, np.float64),
            np.int32(len(is_last_axis) // tables.strip_width),
            device.put(is_last_axis, np.int32),
            device.put(penalties),
            device.put(penalty_indices, np.int32),
            np.float64(spec.max_scaled),
            np.float64(np.finfo(dtype).max / 4),
        )

    def explain(self, imputed: MixtureBatch, originals: Array, out: Array) -> None:
        arguments = (originals, *self.tables.get_arguments(imputed), *self.model, out)
        self.launch_on_rows(self.name, imputed.numbers, *arguments)


def create_mixture_kernel(
    spec: MixtureSpec, device: CudaDevice, dtype: FloatType
) -> MixtureKernel | array_api_mixtures.MixtureKernel:
    if len(spec.numeric_features) <= MAX_COLUMNS:
        return MixtureKernel(spec, device, dtype)
    return array_api_mixtures.MixtureKernel(spec, device, dtype)


def create_attribution_kernel(
    spec: MixtureAttribution, device: CudaDevice, dtype: FloatType
) -> AttributionKernel | None:
    fits = len(spec.decrease_spec.column_sizes) <= MAX_COLUMNS
    return AttributionKernel(spec, device, dtype) if fits else None
