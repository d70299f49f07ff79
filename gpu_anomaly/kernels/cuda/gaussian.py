"""Gaussian scores: in one kernel, or around a cuBLAS product if a full matrix is wide."""

from collections.abc import Iterator

import numpy as np

from gpu_anomaly.kernels.array_api.primitives import iter_slices
from gpu_anomaly.kernels.cuda.launch import (
    LOADS,
    MAX_UNROLLED_COLUMNS,
    CudaKernel,
    CudaScoreKernel,
    count_blocks,
    format_kernel_name,
)
from gpu_anomaly.kernels.specs import Scaling, WhiteningSpec
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType


class ProductKernels(CudaKernel):
    """The fused steps before and after a matrix product."""

    SOURCE_FILE = "gaussian.cu"

    def __init__(self, scaling: Scaling, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        self.n_columns = len(scaling.shift)
        self.scaling = device.put(scaling.build_terms(dtype))
        self.identity = device.put(np.repeat([[0], [1], [0]], self.n_columns, axis=1), dtype)
        self.ignored_flag = self.allocate_counters()  # overflow after scaling is not bad input

    def iter_scaled_tiles(
        self, rows: Array, non_finite: Array, product_width: int
    ) -> Iterator[tuple[slice, Array]]:
        """Yield scaled tiles whose product of `product_width` columns fits the device's budget."""
        d = self.n_columns
        tile_height = self.device.memory_budget // (max(product_width, d) * self.dtype().itemsize)
        for span in iter_slices(rows.shape[0], tile_height):
            row_count = span.stop - span.start
            points = self.device.empty((row_count, d), self.dtype)
            self.launch(
                format_kernel_name("scale_rows", self.dtype),
                count_blocks(-(-row_count // LOADS) * d),
                *(rows[span, :], np.uint32(row_count), non_finite),
                *(self.scaling, np.uint32(d), points),
            )
            yield span, points

    def write_half_norms(
        self, rows: Array, out_dtype: type, offset: float, threshold: float, out: Array
    ) -> None:
        """Write `offset` plus half of each row's squared norm, or its label under `threshold`."""
        name = format_kernel_name("score_gaussian", self.dtype, self.n_columns, False, out_dtype)
        model = (self.identity, self.identity, self.dtype(offset), self.dtype(threshold))
        self.launch_on_rows(name, rows, self.ignored_flag, *model, out)


class WhiteningKernel(CudaScoreKernel):
    """Computes `WhiteningSpec`."""

    SOURCE_FILE = "gaussian.cu"

    def __init__(self, spec: WhiteningSpec, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        self.spec = spec
        self.n_columns = len(spec.scaling.shift)
        self.products = None
        if spec.matrix is not None and self.n_columns > MAX_UNROLLED_COLUMNS:
            self.matrix = device.put(spec.matrix.T, dtype)
            self.products = ProductKernels(spec.scaling, device, dtype)
        else:
            self.scaling = device.put(spec.scaling.build_terms(dtype))
            self.matrix = self.scaling if spec.matrix is None else device.put(spec.matrix, dtype)

    def write_output(
        self, rows: Array, non_finite: Array, out_dtype: type, threshold: float, out: Array
    ) -> None:
        offset = self.spec.offset
        if self.products is not None:
            for span, points in self.products.iter_scaled_tiles(rows, non_finite, self.n_columns):
                whitened = points @ self.matrix
                self.products.write_half_norms(whitened, out_dtype, offset, threshold, out[span])
            return
        is_full = self.spec.matrix is not None
        name = format_kernel_name("score_gaussian", self.dtype, self.n_columns, is_full, out_dtype)
        model = (self.scaling, self.matrix, self.dtype(offset), self.dtype(threshold))
        self.launch_on_rows(name, rows, non_finite, *model, out)
