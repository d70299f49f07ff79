"""CPU and CUDA devices: array namespaces, transfers, device selection and per-device caches."""

import re
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpu_anomaly.utils import forks
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.typing import Array, DType, Namespace


class GpuCosts(NamedTuple):
    """The GPU overheads that device="auto" assumes, in nanoseconds."""

    startup_ns: float
    """Paid once per process: importing CuPy, creating a context and compiling kernels."""
    per_call_ns: float
    per_byte_ns: float


# Conservative estimates. Startup is mostly compilation, which CuPy caches on disk.
# `python -m bench.gpu` measures them, and prints a replacement for this line.
COSTS = GpuCosts(startup_ns=1.1e10, per_call_ns=5e6, per_byte_ns=0.125)

# Only CuPy's memory pool raises MemoryError. cuBLAS fails to initialize when memory is exhausted.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)"
)


class NoGpuError(RuntimeError):
    """A GPU was requested, but none is usable."""


class Device:
    """An array API namespace together with one of its devices.

    Parameters
    ----------
    xp : module
        The array API namespace.
    xp_device : hashable
        The namespace's own device object, as passed to ``xp.empty(..., device=)``.
    name : str
        The display name, such as "cpu" or "cuda:0".
    """

    memory_budget = 8 << 20
    """Maximum size of one batch of rows, or of one matrix tile, in bytes."""

    def __init__(self, xp: Namespace, xp_device: Hashable, name: str) -> None:
        self.xp = xp
        self.xp_device = xp_device
        self.name = name

    def get_dtype(self, dtype: DTypeLike) -> DType:
        """Return this namespace's equivalent of a NumPy `dtype`."""
        return getattr(self.xp, np.dtype(dtype).name)

    def put(self, values: ArrayLike | Array, dtype: DTypeLike | None = None) -> Array:
        """Transfer host `values` to this device, as a C-contiguous array."""
        return self.xp.asarray(np.ascontiguousarray(values, dtype=dtype), device=self.xp_device)

    def upload(self, rows: np.ndarray, dtype: DTypeLike) -> Array:
        """Transfer `rows` like `put`, optimized for a sequence of 2-D batches."""
        return self.put(rows, dtype)

    def get(self, array: Array) -> np.ndarray:
        """Transfer `array` from this device to the host."""
        return np.from_dlpack(array, device="cpu")

    def get_into(self, array: Array, out: np.ndarray) -> None:
        """Copy `array` into the host array `out`, which has the same shape and dtype."""
        out[...] = self.get(array)

    def cast(self, array: Array, dtype: DTypeLike) -> Array:
        """Return `array`, which is on this device, in `dtype` and the kernels' memory layout.

        It is copied only if necessary.
        """
        return self.xp.astype(array, self.get_dtype(dtype), copy=False)

    def can_skip_cast(self, array: Array, dtype: DTypeLike) -> bool:
        """Return whether `cast` is known not to copy `array`."""
        return False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.xp.empty(shape, dtype=self.get_dtype(dtype), device=self.xp_device)

    def take(self, array: Array, indices: np.ndarray) -> Array:
        """Return the rows of `array`, which is on this device, at the host `indices`."""
        with self.activate():
            return self.xp.take(array, self.put(indices), axis=0)

    def activate(self) -> AbstractContextManager[None]:
        """Return a context in which this is the calling thread's current device."""
        return nullcontext()

    def use_thread_stream(self) -> AbstractContextManager[None]:
        """Activate the device on a per-thread stream, so that copies and kernels can overlap."""
        return self.activate()

    def synchronize(self) -> None:
        """Wait for this thread's queued work, so that other threads can read its results."""


class CpuDevice(Device):
    """NumPy arrays in host memory."""

    def put(self, values: ArrayLike | Array, dtype: DTypeLike | None = None) -> Array:
        return np.ascontiguousarray(values, dtype=dtype)

    def get(self, array: Array) -> np.ndarray:
        return array

    def cast(self, array: Array, dtype: DTypeLike) -> Array:
        return np.ascontiguousarray(array, dtype=dtype)

    def can_skip_cast(self, array: Array, dtype: DTypeLike) -> bool:
        return isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.c_contiguous

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.empty(shape, dtype)

    def take(self, array: Array, indices: np.ndarray) -> Array:
        return array[indices]  # np.take would first copy all of a strided array


class CudaDevice(Device):
    """CuPy arrays on one CUDA device."""

    memory_budget = 128 << 20

    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.cupy = cupy
        self.index = index
        with self.activate():
            probe = cupy.empty(0)
        super().__init__(compat.array_namespace(probe), compat.device(probe), f"cuda:{index}")

    def put(self, values: ArrayLike | Array, dtype: DTypeLike | None = None) -> Array:
        with self.activate():
            return self.cupy.asarray(np.ascontiguousarray(values, dtype=dtype))

    def upload(self, rows: np.ndarray, dtype: DTypeLike) -> Array:
        """Transfer `rows` through a pinned buffer from CuPy's pool.

        The host makes one plain copy. The GPU transposes column-major data and widens the dtype.
        """
        is_column_major = abs(rows.strides[0]) < abs(rows.strides[1])
        source = rows.T if is_column_major else rows
        casts_on_device = rows.dtype.isnative and rows.itemsize <= np.dtype(dtype).itemsize
        transfer_dtype = rows.dtype if casts_on_device else np.dtype(dtype)
        with self.activate():
            memory = self.cupy.cuda.alloc_pinned_memory(source.size * transfer_dtype.itemsize)
            pinned = np.frombuffer(memory, transfer_dtype, source.size).reshape(source.shape)
            pinned[...] = source
            uploaded = self.cupy.empty(source.shape, transfer_dtype)
            uploaded.set(pinned)
            self.synchronize()  # before the pool reuses the buffer for another thread
            return self.cast(uploaded.T if is_column_major else uploaded, dtype)

    def get(self, array: Array) -> np.ndarray:
        with self.activate():
            return self.cupy.asnumpy(array)

    def get_into(self, array: Array, out: np.ndarray) -> None:
        with self.activate():
            self.cupy.asnumpy(array, out=out)

    def cast(self, array: Array, dtype: DTypeLike) -> Array:
        with self.activate():
            return self.cupy.ascontiguousarray(array, dtype=dtype)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        with self.activate():
            return self.cupy.empty(shape, dtype)

    def can_skip_cast(self, array: Array, dtype: DTypeLike) -> bool:
        return bool(array.dtype == self.get_dtype(dtype) and array.flags.c_contiguous)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current device, and convert out-of-memory errors to MemoryError.

        Selecting a device creates a context on it. So, unlike `with cupy.cuda.Device`, this does
        not restore a previous device that was current only by default.
        """
        cuda = self.cupy.cuda
        previous_index = cuda.runtime.getDevice()
        should_restore = previous_index != self.index and (
            previous_index in _initialized_gpus or cuda.driver.ctxGetCurrent()
        )
        try:
            cuda.runtime.setDevice(self.index)
            yield
        except RuntimeError as error:
            if _OUT_OF_MEMORY_PATTERN.search(str(error)):
                raise MemoryError(f"GPU {self.index} is out of memory: {error}") from error
            raise
        finally:
            if should_restore:
                cuda.runtime.setDevice(previous_index)

    @contextmanager
    def use_thread_stream(self) -> Iterator[None]:
        with self.activate(), self.cupy.cuda.Stream.ptds:
            yield

    def synchronize(self) -> None:
        with self.activate():
            self.cupy.cuda.get_current_stream().synchronize()


# NumPy is used directly, because array-api-compat's wrapper imports all of NumPy's submodules.
CPU = CpuDevice(np, "cpu", "cpu")

_initialized_gpus: dict[int, CudaDevice] = {}
_missed_savings_ns = 0.0
"""The time that an initialized GPU would have saved device="auto" so far."""


@cache
def _diagnose_cupy() -> str | None:
    """Return the reason why this process can never use a GPU, or None."""
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            return "CuPy is not installed (install the cuda12 or cuda13 extra)"
        return f"CuPy failed to import: {error}"
    if not cupy.cuda.runtime.driverGetVersion():
        return "no NVIDIA driver was found"
    return None


def diagnose_gpu(index: int | None = None) -> str | None:
    """Initialize GPU `index`, by default the current one. Return why that failed, or None.

    No other GPU is initialized. Failures are not cached, since a GPU's memory may be freed later.
    """
    if problem := _diagnose_cupy():
        return problem
    cupy = sys.modules["cupy"]
    try:
        index = cupy.cuda.runtime.getDevice() if index is None else index
        if index not in _initialized_gpus:
            if index >= (gpu_count := cupy.cuda.runtime.getDeviceCount()):
                return f"there is no GPU {index}: only {gpu_count} GPU(s) exist"
            device = CudaDevice(cupy, index)
            with device.activate():
                cupy.arange(2).sum().item()  # requires a context and the runtime compiler
            _initialized_gpus.setdefault(index, device)
    except Exception as error:  # CuPy's initialization errors share no base class
        return f"CUDA failed to start on GPU {index or 0}: {error}"
    return None


def get_gpu(index: int | None = None) -> CudaDevice:
    """Return GPU `index`, or raise `NoGpuError`.

    The default is this thread's current GPU. On a dask-cuda worker, that is the worker's own.
    """
    if problem := diagnose_gpu(index):
        raise NoGpuError(f'A CUDA GPU was requested, but {problem}. Use device="cpu" or "auto".')
    if index is None:
        index = sys.modules["cupy"].cuda.runtime.getDevice()
    return _initialized_gpus[index]


def _get_gpu_index(array: Array) -> int | None:
    return array.device.id if compat.is_cupy_array(array) else None


def get_device(array: Array) -> Device:
    """Return the device that holds an in-memory `array`."""
    if isinstance(array, (np.ndarray, ColumnarArray)):
        return CPU
    if (index := _get_gpu_index(array)) is not None:
        if index not in _initialized_gpus:
            _initialized_gpus.setdefault(index, CudaDevice(sys.modules["cupy"], index))
        return _initialized_gpus[index]
    return _get_generic_device(compat.array_namespace(array), compat.device(array))


@cache
def _get_generic_device(xp: Namespace, xp_device: Hashable) -> Device:
    return Device(xp, xp_device, f"{xp.__name__}:{xp_device}")


def to_host(array: Array) -> np.ndarray:
    """Return an in-memory `array` as a NumPy array. A host array is not copied."""
    return get_device(array).get(array)


def move_to_device(array: Array, device: Device) -> Array:
    """Return `array` if it is on `device`, and otherwise a copy on `device`."""
    return array if get_device(array) is device else device.put(to_host(array))


def check_device(device: object) -> None:
    """Raise ValueError unless `device` is a valid value of the `device` parameter."""
    if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device)):
        raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", got {device!r}.')


def resolve_local_device(requested_device: str, source_device: Device) -> str:
    """Return the `device` parameter for rows that were copied from `source_device`.

    If the source is a GPU, "auto" and "cuda" resolve to that GPU.
    """
    if requested_device in ("auto", "cuda") and isinstance(source_device, CudaDevice):
        return source_device.name
    return requested_device


def _should_use_gpu(saved_ns: float) -> bool:
    """Return whether to use a GPU for a job on which it would save `saved_ns`.

    A GPU is initialized once the savings, summed over all jobs so far, reach its startup cost.
    """
    global _missed_savings_ns
    if saved_ns <= 0 or _initialized_gpus:
        return saved_ns > 0
    _missed_savings_ns += saved_ns
    if _missed_savings_ns < COSTS.startup_ns:
        return False
    _missed_savings_ns = 0.0
    return True


def select_device(
    requested_device: str, source_device: Device, cpu_ns: float = 0, n_bytes: int = 0
) -> Device:
    """Select the device on which a job runs.

    Parameters
    ----------
    requested_device : str
        "auto", "cpu", "cuda" or "cuda:N".
    source_device : Device
        The device that holds the job's rows.
    cpu_ns : float
        The job's estimated duration on the CPU, in nanoseconds.
    n_bytes : int
        The size of the rows.
    """
    if requested_device == "auto":
        saved_ns = cpu_ns - COSTS.per_call_ns - n_bytes * COSTS.per_byte_ns
        prefers_gpu = source_device is CPU and _should_use_gpu(saved_ns)
        return get_gpu() if prefers_gpu and diagnose_gpu() is None else source_device
    if requested_device == "cpu":
        return CPU
    check_device(requested_device)
    if requested_device == "cuda":
        return source_device if isinstance(source_device, CudaDevice) else get_gpu()
    return get_gpu(int(requested_device.removeprefix("cuda:")))


class DeviceCache:
    """Values by key and device. Each is built once, even under concurrent access."""

    def __init__(self) -> None:
        self._values: dict[tuple[Hashable, Device], Any] = {}
        self._lock = forks.create_fork_safe_lock()

    def get[T](self, key: Hashable, device: Device, build: Callable[[], T]) -> T:
        """Return the value for `key` on `device`, calling `build()` on a cache miss.

        The device is synchronized first, so any thread can use the value on any stream.
        """
        try:
            return self._values[key, device]
        except KeyError:
            pass
        with self._lock:
            if (key, device) not in self._values:
                value = build()
                device.synchronize()
                self._values[key, device] = value
        return self._values[key, device]
