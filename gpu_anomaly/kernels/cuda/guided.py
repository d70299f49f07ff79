"""Correct unguided scores by what reviewed rows taught, in one launch."""

import numpy as np

from gpu_anomaly.kernels.cuda.launch import CudaKernel, format_kernel_name, pad_columns
from gpu_anomaly.kernels.table_specs import GuidedCorrection
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType

_MAX_FEATURES = 256  # wider rows take the portable path, which is a cuBLAS product
_STRIP_WIDTH = 4

_MAX_FLOAT32_WEIGHT = 256.0
"""Of the norm of the RBF weights. Their terms cancel, so beyond this float32 loses the log odds."""


class GuidanceKernel(CudaKernel):
    """Computes `GuidedCorrection`."""

    SOURCE_FILE = "guided.cu"

    def __init__(self, spec: GuidedCorrection, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        similarity, suppression = spec.similarity, spec.suppression
        is_well_conditioned = np.linalg.norm(similarity.weights) <= _MAX_FLOAT32_WEIGHT
        compute_dtype = self.dtype if is_well_conditioned else np.float64

        def upload_points(points: np.ndarray) -> Array:
            return device.put(pad_columns(points, _STRIP_WIDTH), compute_dtype)

        scaling = np.array([spec.scaling.shift, 1 / spec.scaling.scale, spec.feature_factors])
        scaling = pad_columns(scaling, _STRIP_WIDTH)
        self.name = format_kernel_name(
            "apply_guidance", self.dtype, compute_dtype, scaling.shape[1]
        )
        parameters = [  # as `GuidanceParameters` in guided.cu
            *(spec.score_median, spec.score_step, spec.max_deviation, spec.max_scaled),
            *(similarity.intercept, 1 / similarity.width, similarity.min_exponent),
            *(similarity.deviation_slope, similarity.deviation_cap),
            *(similarity.log_odds_offset, similarity.deviation_offset),
            *(similarity.breakpoint, similarity.damping, suppression.score),
        ]
        pieces = (similarity.log_odds_pieces, similarity.deviation_pieces)
        limits = np.column_stack([suppression.radii, suppression.max_deviations])
        self.model = (
            np.int32(len(spec.sources)),
            device.put(spec.sources, np.int32),
            device.put(scaling),
            device.put(parameters, np.float64),
            upload_points(similarity.centers),
            device.put(similarity.weights, compute_dtype),
            np.int32(len(similarity.weights)),
            upload_points(similarity.slopes),
            device.put(np.vstack(pieces), compute_dtype),
            *(np.int32(len(each)) for each in pieces),
            upload_points(suppression.points),
            device.put(limits, compute_dtype),
            np.int32(len(limits)),
        )
        self.no_codes = device.empty((0, 0), np.int32)
        self.no_evidence = device.empty((0, 0), np.float64)

    def correct_scores(
        self, scores: Array, numbers: Array, codes: Array | None, evidence: Array | None
    ) -> None:
        """Update `scores` in place. `evidence` is float64 of shape (n_columns, n_rows)."""
        codes = self.no_codes if codes is None else self.device.cast(codes, np.int32)
        self.launch_on_rows(
            self.name,
            *(self.device.cast(numbers, self.dtype), np.int32(numbers.shape[1])),
            *(codes, np.int32(codes.shape[1])),
            *(self.no_evidence if evidence is None else evidence, *self.model, scores),
        )


def create_guidance_kernel(
    spec: GuidedCorrection, device: CudaDevice, dtype: FloatType
) -> GuidanceKernel | None:
    return GuidanceKernel(spec, device, dtype) if len(spec.sources) <= _MAX_FEATURES else None
