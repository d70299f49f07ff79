"""Fused Numba kernels. Each call runs on one thread and releases the GIL.

All kernel modules are imported here, so that a fork waits for a single import.

The kernels use the explicit vectors of `simd`, and run on a thread pool. Numba's `parallel=True`
can abort the process under Dask's threads, and `fastmath=True` would remove the NaN checks.
"""

from collections.abc import Callable

from gpu_anomaly.kernels.host_specs import (
    AsinhSpec,
    MomentsSpec,
    RbfSumSpec,
    ResidualTailsSpec,
    SubsampleDistancesSpec,
    ViewScoresSpec,
)
from gpu_anomaly.kernels.numba.asinh_transform import NumbaAsinhKernel
from gpu_anomaly.kernels.numba.imputation import NumbaImputationKernel
from gpu_anomaly.kernels.numba.mixture_attributions import NumbaScoreDecreaseKernel
from gpu_anomaly.kernels.numba.mixtures import build_numba_mixture_kernel
from gpu_anomaly.kernels.numba.moments import compute_moments
from gpu_anomaly.kernels.numba.neighbors import NumbaNeighborsKernel
from gpu_anomaly.kernels.numba.rbf_sum import NumbaRbfSumKernel
from gpu_anomaly.kernels.numba.residuals import NumbaResidualTailsKernel
from gpu_anomaly.kernels.numba.spheres import NumbaSpheresKernel
from gpu_anomaly.kernels.numba.subsample_distances import NumbaSubsampleDistancesKernel
from gpu_anomaly.kernels.numba.whitening import NumbaWhiteningKernel
from gpu_anomaly.kernels.numba.windows import compute_view_scores
from gpu_anomaly.kernels.specs import (
    ImputationSpec,
    MixtureSpec,
    NeighborsSpec,
    ScoreDecreaseSpec,
    SpheresSpec,
    WhiteningSpec,
)

KERNELS: dict[type, Callable[..., object]] = {
    WhiteningSpec: NumbaWhiteningKernel,
    SpheresSpec: NumbaSpheresKernel,
    NeighborsSpec: NumbaNeighborsKernel,
    MixtureSpec: build_numba_mixture_kernel,
    ImputationSpec: NumbaImputationKernel,
    ScoreDecreaseSpec: NumbaScoreDecreaseKernel,
    AsinhSpec: NumbaAsinhKernel,
    RbfSumSpec: NumbaRbfSumKernel,
    ResidualTailsSpec: NumbaResidualTailsKernel,
    SubsampleDistancesSpec: NumbaSubsampleDistancesKernel,
    MomentsSpec: lambda spec, device, dtype: compute_moments,
    ViewScoresSpec: lambda spec, device, dtype: compute_view_scores,
}
