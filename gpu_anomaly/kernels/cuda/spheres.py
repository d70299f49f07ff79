"""Sphere margins: through the lookup grid in few columns, and otherwise by a scan."""

import numpy as np

from gpu_anomaly.kernels.cuda.launch import (
    PANEL_SIZE,
    CudaScoreKernel,
    format_kernel_name,
    pad_columns,
    split_into_panels,
)
from gpu_anomaly.kernels.specs import SpheresSpec
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType

_MAX_GRID_COLUMNS = 4  # in more, a cell lists nearly every sphere
_SCAN_COLUMNS = 16  # of a point, held in registers at a time


class SpheresKernel(CudaScoreKernel):
    """Computes `SpheresSpec`."""

    SOURCE_FILE = "spheres.cu"

    def __init__(self, spec: SpheresSpec, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        n_axes = len(spec.columns)
        self.shape = [len(spec.scaling.shift), n_axes]
        if n_axes <= _MAX_GRID_COLUMNS:
            self.template = "score_sphere_grid"
            grid = spec.get_grid()
            axes = np.concatenate([spec.columns, grid.shape, [0]])
            tables = [
                *map(
                    device.put,
                    (spec.build_table(dtype), grid.bounds, grid.starts, grid.sphere_indices),
                )
            ]
        else:
            self.template = "score_sphere_scan"
            width = min(n_axes, _SCAN_COLUMNS)
            self.shape.append(width)
            axes = spec.columns
            centers = split_into_panels(pad_columns(spec.centers, width), 0)
            centers = centers.reshape(len(centers), -1, width, PANEL_SIZE)
            radii = split_into_panels(spec.radii[:, None], -np.inf)
            radii = radii[:, None].repeat(centers.shape[1], 1)
            tables = [device.put(np.concatenate([centers, radii], 2), dtype), np.int32(len(radii))]
        box = (self.dtype(-spec.padding), self.dtype(1 + spec.padding))
        self.model = (
            device.put(spec.build_terms(dtype)),
            device.put(axes, np.int32),
            *box,
            *tables,
        )

    def write_output(
        self, rows: Array, non_finite: Array, out_dtype: type, threshold: float, out: Array
    ) -> None:
        name = format_kernel_name(self.template, self.dtype, *self.shape, out_dtype)
        self.launch_on_rows(name, rows, non_finite, *self.model, self.dtype(threshold), out)
