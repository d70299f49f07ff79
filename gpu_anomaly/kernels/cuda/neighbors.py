"""Exact nearest neighbors: by a direct scan, or from candidates that a cuBLAS product selects."""

import os
from functools import cached_property

import numpy as np

from gpu_anomaly.kernels.array_api.primitives import iter_slices
from gpu_anomaly.kernels.cuda.gaussian import ProductKernels
from gpu_anomaly.kernels.cuda.launch import (
    THREADS,
    CudaKernel,
    count_blocks,
    format_kernel_name,
    split_into_panels,
)
from gpu_anomaly.kernels.specs import NeighborsSpec
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType

_MIN_SCAN_BLOCKS = 1024  # with fewer blocks of queries than this, the sites are split too
_MIN_SITES_IN_SPLIT = 512
_SITES_IN_PRODUCT = 2**14  # so that a tile has queries enough to fill a GPU
_MAX_SCAN_NEIGHBORS = 32  # which fit in registers
_MAX_SCAN_ROW_BYTES = 256  # a block's rows of this size fit in shared memory


class NeighborsKernel(CudaKernel):
    """Computes `NeighborsSpec`. It scans while a row and its neighbors fit on the chip."""

    SOURCE_FILE = "neighbors.cu"

    def __init__(self, spec: NeighborsSpec, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        self.spec = spec
        self.n_sites, self.n_columns = spec.sites.shape
        self.can_scan = self.n_columns * self.dtype().itemsize <= _MAX_SCAN_ROW_BYTES
        if self.can_scan:
            self.scaling = device.put(spec.scaling.build_terms(dtype))
            self.panels = device.put(split_into_panels(spec.sites, np.inf), dtype)
        else:
            self._product_search  # noqa: B018  (built now, while the caller holds its lock)

    @cached_property
    def _product_search(self) -> "_ProductSearch":
        search = _ProductSearch(self.spec, self.device, self.dtype)
        self.device.synchronize()
        return search

    def query(self, rows: Array, k: int) -> tuple[Array, Array]:
        scans = self.can_scan and k <= _MAX_SCAN_NEIGHBORS
        search = self._scan if scans else self._product_search.search
        distances = self.device.empty((rows.shape[0], k), self.dtype)
        indices = self.device.empty((rows.shape[0], k), np.int64)
        if rows.shape[0]:
            with self.check_finite() as non_finite:
                search(rows, non_finite, distances, indices)
        return distances, indices

    def _scan(self, rows: Array, non_finite: Array, distances: Array, indices: Array) -> None:
        row_count, k = distances.shape
        block_count = count_blocks(row_count)
        splits = max(1, min(_MIN_SCAN_BLOCKS // block_count, self.n_sites // _MIN_SITES_IN_SPLIT))
        partial_results = (
            np.int32(splits),
            self.device.empty((splits, k, row_count), self.dtype),
            self.device.empty((splits, k, row_count), np.int32),
        )
        self.launch(
            format_kernel_name("scan_neighbors", self.dtype, self.n_columns, k),
            block_count * splits,
            *(rows, np.int64(row_count), non_finite),
            *(self.scaling, self.panels, np.int32(self.panels.shape[0]), *partial_results),
        )
        merge = format_kernel_name("merge_neighbors", self.dtype, k)
        self.launch(merge, block_count, np.int64(row_count), *partial_results, distances, indices)


class _ProductSearch(CudaKernel):
    """Excludes sites by a matrix product, and computes direct distances to all that remain."""

    SOURCE_FILE = "neighbors.cu"

    def __init__(self, spec: NeighborsSpec, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        self.products = ProductKernels(spec.scaling, device, dtype)
        sites = spec.sites.astype(dtype)
        self.sites = device.put(sites)
        self.half_norms = device.put(np.einsum("ij,ij->i", sites, sites, dtype=float) / 2, dtype)
        # Twice the worst rounding of d products summed in any order, and of the steps after it.
        self.relative_error = (sites.shape[1] + 8) * float(np.finfo(dtype).eps)
        if self.dtype is np.float32 and int(os.environ.get("CUPY_TF32", "0")) > 0:
            self.relative_error += 2**-8  # cuBLAS then keeps 10 bits of each factor

    def search(self, rows: Array, non_finite: Array, distances: Array, indices: Array) -> None:
        k = distances.shape[1]
        n_sites, n_columns = self.sites.shape
        capacity = max(THREADS, 1 << (2 * k - 1).bit_length())
        name = format_kernel_name("refine_neighbors", self.dtype, capacity)
        tiles = self.products.iter_scaled_tiles(rows, non_finite, min(n_sites, _SITES_IN_PRODUCT))
        for span, points in tiles:
            half_norms = self.device.empty((points.shape[0],), self.dtype)
            self.products.write_half_norms(points, self.dtype, 0, 0, half_norms)
            for sites in iter_slices(n_sites, _SITES_IN_PRODUCT):
                self.launch(
                    name,
                    points.shape[0],
                    *(points, half_norms, np.int32(n_columns), self.sites, self.half_norms),
                    *(np.int32(sites.start), np.int32(sites.stop - sites.start)),
                    *(points @ self.sites[sites, :].T, self.dtype(self.relative_error)),
                    *(np.int32(k), distances[span, :], indices[span, :]),
                )
