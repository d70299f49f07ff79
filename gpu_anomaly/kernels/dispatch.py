"""Kernel protocols, and `get_kernel`, which selects the implementation of a kernel.

Each backend has a `KERNELS` table from spec types to factories. The portable backend is written
against the array API, and the Numba and CUDA backends are fused. The array API code of a spec that
the portable table lacks is with the class that builds the spec.

The kernels of the protocols below accept C-contiguous rows of their own dtype, raise
`NonFiniteError` on NaN or infinity, and return +inf on overflow. On the CPU, a `ScoreKernel` also
accepts a `ColumnarArray`.

The array API code supports the whole library, and a fused kernel is kept only if it measures at
least twice as fast. No kernel materializes a full (n_rows, n_spheres) matrix. Tests set
GPU_ANOMALY_KERNELS=fused, because their small inputs would never select a fused kernel.
"""

import os
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any, Protocol

import numpy as np

from gpu_anomaly.kernels.array_api import mixtures, primitives
from gpu_anomaly.kernels.compile_budget import (
    CompileBudget,
    estimate_portable_row_ns,
    is_bulk_job,
)
from gpu_anomaly.kernels.specs import (
    KernelSpec,
    MixtureBatch,
)
from gpu_anomaly.utils import forks
from gpu_anomaly.utils.devices import CPU, CudaDevice, Device, DeviceCache
from gpu_anomaly.utils.typing import Array

_PORTABLE_KERNELS: Mapping[type, Callable[..., object]] = {**primitives.KERNELS, **mixtures.KERNELS}


class ScoreKernel(Protocol):
    """Writes one value per row into `out`, which is on the same device as `rows`."""

    def compute_scores(self, rows: Array, out: Array) -> None: ...

    def compute_labels(self, rows: Array, out: Array, threshold: float) -> None:
        """Write int8 labels: 1 where the score exceeds `threshold`, and otherwise 0."""


class QueryKernel(Protocol):
    def query(self, rows: Array, k: int) -> tuple[Array, Array]:
        """Return the ascending distances to each row's `k` nearest sites, and their indices.

        Both have shape (n_rows, k). The indices are int64.
        """


class MixtureKernel(Protocol):
    def compute_scores(self, batch: MixtureBatch, out: Array) -> None: ...

    def compute_component_scores(self, batch: MixtureBatch, out: Array) -> None:
        """Write scores of shape (n_rows, max_components), padded with +inf."""


class ImputationKernel(Protocol):
    def impute(self, batch: MixtureBatch) -> tuple[Array, Array]:
        """Return an imputed copy of `batch.numbers`, and each row's total missing-value cost."""


class ScoreDecreaseKernel(Protocol):
    def compute_decreases(self, batch: MixtureBatch, excess: Array, out: Array) -> None:
        """Write float64 score decreases of shape (n_rows, n_columns).

        `batch.numbers` is already scaled. `excess` is each component's score minus the row's
        minimum, with shape (n_rows, max_components).
        """


def get_backend(device: Device) -> str:
    """Return the kernel backend for `device`: "numba", "cuda", "portable" or "portable+numba".

    The last is the default on the CPU, and selects one of the two for each job.
    """
    setting = os.environ.get("GPU_ANOMALY_KERNELS") or "auto"
    if setting not in ("auto", "fused", "portable"):
        raise ValueError(
            f'GPU_ANOMALY_KERNELS must be "auto", "fused" or "portable", got {setting!r}.'
        )
    if setting == "portable":
        return "portable"
    if device is CPU:
        return "numba" if setting == "fused" else "portable+numba"
    return "cuda" if isinstance(device, CudaDevice) else "portable"


def get_kernel[Spec](
    spec_type: type[Spec],
    device: Device,
    dtype: type = np.float64,
    build_spec: Callable[[], Spec] | None = None,
    cache: DeviceCache | None = None,
    *,
    portable_ns: float | None = None,
    n_rows: int | None = None,
) -> Any:
    """Return the kernel for `spec_type`, or None if the caller must run its own array API code.

    The result is None if the backend has no such kernel, or if the job is too small to amortize
    loading it. It is never None for a spec type that the portable backend implements.

    Parameters
    ----------
    spec_type : type
        The key in the backends' `KERNELS` tables.
    device : Device
    dtype : {numpy.float32, numpy.float64}, default=numpy.float64
        The device and dtype of the kernel's input.
    build_spec : callable, optional
        Returns the spec. It is called only to build a kernel. Omit it if the spec has no fields.
    cache : DeviceCache, optional
        Stores the kernel. One cache holds at most one spec of each type.
    portable_ns : float, optional
        The estimated duration of the caller's array API code on this batch. Without it, the CPU
        always runs that code.
    n_rows : int, optional
        The size of the batch. If given, a small call never triggers compilation.
    """
    has_portable_kernel = spec_type in _PORTABLE_KERNELS
    if device is CPU and portable_ns is None and not has_portable_kernel:
        return None
    backend = get_backend(device)
    if backend == "portable+numba" and portable_ns is not None:
        is_bulk = n_rows is None or is_bulk_job(n_rows, portable_ns)
        should_fuse = CompileBudget((spec_type, dtype)).should_fuse(portable_ns, is_bulk)
        backend = "numba" if should_fuse else "portable"
    if backend == "portable" and not has_portable_kernel:
        return None
    build = partial(_build_kernel, backend, spec_type, build_spec or spec_type, device, dtype)
    return build() if cache is None else cache.get((spec_type, backend, dtype), device, build)


def _build_kernel(
    backend: str, spec_type: type, build_spec: Callable[[], Any], device: Device, dtype: type
) -> Any:
    """Construct the kernel for `spec_type` in `backend`, or return None if it has none."""
    if backend == "portable+numba":
        return AdaptiveKernel(build_spec(), dtype)
    factory = _load_kernel_table(backend).get(spec_type)
    return None if factory is None else factory(build_spec(), device, dtype)


def _load_kernel_table(backend: str) -> Mapping[type, Callable[..., object]]:
    """Return the `KERNELS` of `backend`. The imports are lazy, because importing Numba is slow."""
    if backend == "numba":
        from gpu_anomaly.kernels import numba

        return numba.KERNELS
    if backend == "cuda":
        from gpu_anomaly.kernels import cuda

        return cuda.KERNELS
    return _PORTABLE_KERNELS


class AdaptiveKernel:
    """Dispatches each call to the portable or the fused kernel, and builds each on first use."""

    def __init__(self, spec: KernelSpec, dtype: type) -> None:
        self.spec = spec
        self.dtype = dtype
        self.row_ns = estimate_portable_row_ns(spec)
        self.compile_budget = CompileBudget((type(spec), dtype))
        self.implementations: dict[bool, Any] = {}
        """The kernels built so far, keyed by whether they are fused."""
        self.lock = forks.create_fork_safe_lock()
        self.compiled_input_types: set[type] = set()
        """The input types for which the fused kernel is fully compiled."""

    def compute_scores(self, rows: np.ndarray | MixtureBatch, out: np.ndarray) -> None:
        self._dispatch(rows, lambda kernel: kernel.compute_scores(rows, out))

    def compute_labels(self, rows: np.ndarray, out: np.ndarray, threshold: float) -> None:
        self._dispatch(rows, lambda kernel: kernel.compute_labels(rows, out, threshold))

    def query(self, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        return self._dispatch(rows, lambda kernel: kernel.query(rows, k))

    def compute_component_scores(self, batch: MixtureBatch, out: np.ndarray) -> None:
        self._dispatch(batch, lambda kernel: kernel.compute_component_scores(batch, out))

    def impute(self, batch: MixtureBatch) -> tuple[np.ndarray, np.ndarray]:
        return self._dispatch(batch, lambda kernel: kernel.impute(batch))

    def compute_decreases(self, batch: MixtureBatch, excess: np.ndarray, out: np.ndarray) -> None:
        self._dispatch(batch, lambda kernel: kernel.compute_decreases(batch, excess, out))

    def _dispatch[T](self, rows: Sized, call: Callable[[Any], T]) -> T:
        """Select a kernel for `rows`, and return `call(kernel)`."""
        portable_ns = len(rows) * self.row_ns
        use_fused = self.compile_budget.should_fuse(
            portable_ns,
            is_bulk_job(len(rows), portable_ns),
            type(rows) in self.compiled_input_types,
        )
        if use_fused not in self.implementations:
            with self.lock:
                if use_fused not in self.implementations:
                    backend = "numba" if use_fused else "portable"
                    factory = _load_kernel_table(backend)[type(self.spec)]
                    self.implementations[use_fused] = factory(self.spec, CPU, self.dtype)
        kernel = self.implementations[use_fused]
        result = call(kernel)
        if use_fused and getattr(kernel, "is_ready", True):
            self.compiled_input_types.add(type(rows))
        return result
