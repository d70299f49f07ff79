"""Fused CUDA kernels. Each module launches the kernels of the .cu file of the same name."""

from collections.abc import Callable

from gpu_anomaly.kernels.array_api.mixtures import ScoreDecreaseKernel
from gpu_anomaly.kernels.cuda.encoding import EncodingKernel
from gpu_anomaly.kernels.cuda.gaussian import WhiteningKernel
from gpu_anomaly.kernels.cuda.guided import create_guidance_kernel
from gpu_anomaly.kernels.cuda.imputation import create_imputation_kernel
from gpu_anomaly.kernels.cuda.keys import KeyKernel
from gpu_anomaly.kernels.cuda.mixture import create_attribution_kernel, create_mixture_kernel
from gpu_anomaly.kernels.cuda.neighbors import NeighborsKernel
from gpu_anomaly.kernels.cuda.spheres import SpheresKernel
from gpu_anomaly.kernels.specs import (
    ImputationSpec,
    MixtureAttribution,
    MixtureSpec,
    NeighborsSpec,
    ScoreDecreaseSpec,
    SpheresSpec,
    WhiteningSpec,
)
from gpu_anomaly.kernels.table_specs import GuidedCorrection, KeyLinks, NumberEncoding

KERNELS: dict[type, Callable[..., object]] = {
    WhiteningSpec: WhiteningKernel,
    SpheresSpec: SpheresKernel,
    NeighborsSpec: NeighborsKernel,
    MixtureSpec: create_mixture_kernel,
    ImputationSpec: create_imputation_kernel,
    ScoreDecreaseSpec: ScoreDecreaseKernel,
    MixtureAttribution: create_attribution_kernel,
    NumberEncoding: EncodingKernel,
    GuidedCorrection: create_guidance_kernel,
    KeyLinks: KeyKernel,
}
