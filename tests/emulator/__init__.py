"""A fake CuPy that runs the real CUDA kernels, through the real launch code, on the CPU.

Its device arrays are array-api-strict arrays, so mixing them with NumPy arrays raises an error. As
in CUDA, each thread has a current device, and selecting or using a device creates a context on it.

It has two devices, which can be made unavailable or run out of memory. It rejects implicit host
copies and operations on the wrong device, and counts launches, waits and copies.
"""

import ctypes
import hashlib
import os
import struct
import subprocess
import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

EMULATOR_DIRECTORY = Path(__file__).parent
_LAUNCH_LOCK = threading.Lock()  # the emulator keeps its state in globals


def compile_kernel(build_directory, source, name, header, *flags):
    """Return the path of the binary of the kernel instance `name`, compiling it if it is absent.

    The binary is renamed into `build_directory` atomically, so processes can share the directory.
    """
    digest = hashlib.sha256(repr((source, name, header, flags)).encode()).hexdigest()
    binary_path = build_directory / digest[:20]
    if not binary_path.exists():
        source_path = binary_path.with_suffix(f".{os.getpid()}.cu")
        staged_path = source_path.with_suffix(".tmp")
        source_path.write_text(source)
        defines = [f'-DSOURCE="{source_path}"', f"-DKERNEL={name}"]
        command = ["g++", "-std=c++20", "-pthread", *flags, *defines, "-include", header]
        command += ["-x", "c++", "bridge.h", "-o", staged_path]
        subprocess.run(command, cwd=EMULATOR_DIRECTORY, check=True)
        staged_path.replace(binary_path)
    return binary_path


def replay_launch(build_directory, launch, sanitizers):
    """Run a recorded launch on real threads under sanitizers."""
    flags = ("-O0", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    program = compile_kernel(build_directory, launch.source, launch.name, "emu_threads.h", *flags)
    message = struct.pack("3Q", launch.grid, launch.block, len(launch.arguments))
    message += b"".join(struct.pack("Q", len(a)) + a for a in launch.arguments)
    return subprocess.run([program], input=message, capture_output=True, timeout=120)


def install_emulator(monkeypatch, build_directory):
    """Replace CuPy with a `FakeCupy`, reset the library's GPU state, and return the fake."""
    from gpu_anomaly.utils import devices

    cupy = FakeCupy(build_directory)
    cupy.patch_array_class(monkeypatch)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(devices, "_get_gpu_index", cupy.get_device_index)
    monkeypatch.setattr(devices, "_diagnose_cupy", lambda: None)
    monkeypatch.setattr(devices, "_initialized_gpus", {})
    monkeypatch.setattr(devices, "_missed_savings_ns", 0.0)
    return cupy


class FakeCupy:
    ndarray = type("ndarray", (), {})
    __version__ = "emulated"

    def __init__(self, build_directory):
        import array_api_strict as xp

        self.xp, self.build_directory = xp, build_directory
        self.devices = [xp.Device("device2"), xp.Device("device1")]
        self.local, self.lock = threading.local(), threading.RLock()
        self.launches, self.uploads = [], []
        self.counts = Counter()
        """Launches (array operations included), waits, and copies to and from the host."""
        self.allocated_bytes = 0
        self.contexts, self.unavailable_devices = set(), set()
        self.max_allocation_bytes = self.capacity = np.inf
        self.out_of_memory_error = MemoryError
        self.allocation_sizes, self.free_pinned_buffers, self.pinned_buffer_count = {}, [], 0
        self.cuda = SimpleNamespace(
            Device=self._use_device,
            Stream=SimpleNamespace(ptds=nullcontext()),
            get_current_stream=lambda: SimpleNamespace(synchronize=self._synchronize),
            alloc_pinned_memory=self._allocate_pinned,
            driver=SimpleNamespace(ctxGetCurrent=lambda: hasattr(self.local, "index")),
            runtime=SimpleNamespace(
                driverGetVersion=lambda: 13000,
                getDevice=self._get_current_device,
                setDevice=self._set_device,
                getDeviceCount=lambda: len(self.devices),
                getDeviceProperties=lambda index: {"name": b"Emulator", "totalGlobalMem": 2**30},
                deviceSynchronize=self._synchronize,
            ),
        )

    def _get_current_device(self):
        return getattr(self.local, "index", 0)

    def _set_device(self, index):
        self.contexts.add(index)
        if index in self.unavailable_devices:
            raise RuntimeError("cudaErrorDevicesUnavailable: busy or unavailable")
        self.local.index = index

    @contextmanager
    def _use_device(self, index):
        previous_index = self._get_current_device()
        self._set_device(index)
        try:
            yield
        finally:
            self._set_device(previous_index)

    def _count_operations(self, *kinds):
        self._set_device(self._get_current_device())
        with self.lock:
            self.counts.update(kinds)

    def _synchronize(self):
        self._count_operations("waits")
        self.local.copying = False

    def patch_array_class(self, monkeypatch):
        """Count array operations, and restrict them to the current device and its capacity."""
        array = type(self.xp.empty(0))
        new = array._new

        def create_array(cls, values, /, device):
            owns_memory = (
                values.ndim and values.base is None and id(values) not in self.allocation_sizes
            )
            if device in self.devices and owns_memory:
                assert device == self.devices[self._get_current_device()], (
                    "not on the current device"
                )
                self._allocate(values)
                self._count_operations("launches")
            return new(values, device=device)

        def count_calls(name, kind, predicate=lambda *arguments: True):
            method = getattr(array, name)

            def wrapper(target, *arguments):
                if target.device in self.devices and predicate(*arguments):
                    self._get_buffer(target)
                    self._count_operations(kind)
                return method(target, *arguments)

            monkeypatch.setattr(array, name, wrapper)

        monkeypatch.setattr(array, "_new", classmethod(create_array))
        for name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"):
            count_calls(name, "launches")
        for name in ("__bool__", "__float__", "__int__"):
            count_calls(name, "waits")
        count_calls("__getitem__", "waits", lambda key: getattr(key, "dtype", 0) is self.xp.bool)
        for name in ("nonzero", "unique_values", "unique_counts", "unique_inverse", "unique_all"):
            monkeypatch.setattr(
                self.xp, name, partial(self._call_with_data_dependent_shape, getattr(self.xp, name))
            )
        monkeypatch.setattr(array, "flags", property(lambda a: a._array.flags), raising=False)
        monkeypatch.setattr(array, "set", lambda a, values: self._upload(a, values), raising=False)

    def _call_with_data_dependent_shape(self, function, array):
        if array.device in self.devices:
            self._count_operations("waits")
        return function(array)

    def _allocate(self, values):
        with self.lock:
            free_bytes = self.capacity - sum(self.allocation_sizes.copy().values())
            if values.nbytes > max(min(self.max_allocation_bytes, free_bytes), 0):
                self.counts["failed_allocations"] += 1
                raise self.out_of_memory_error()
            self.allocation_sizes[id(values)] = values.nbytes
            self.allocated_bytes += values.nbytes
        weakref.finalize(values, self.allocation_sizes.pop, id(values))

    def get_device_index(self, array):
        device = array.device if hasattr(array, "_array") else None
        return self.devices.index(device) if device in self.devices else None

    def _wrap_allocation(self, values, *kinds):
        self._count_operations(*kinds)
        self._allocate(values)
        return self.xp.asarray(values, device=self.devices[self._get_current_device()])

    def _get_buffer(self, array):
        assert self.get_device_index(array) == self._get_current_device(), (
            "not on the current device"
        )
        return array._array

    def arange(self, n):
        return self._wrap_allocation(np.arange(n))._array

    def empty(self, shape, dtype=float):
        return self._wrap_allocation(np.full(shape, 99, dtype))

    def cov(self, array, **options):
        return self._wrap_allocation(np.cov(self._get_buffer(array), **options))

    def asarray(self, values):
        if hasattr(values, "__cuda_array_interface__"):  # its pointer is an emulated array
            return values.__cuda_array_interface__["data"][0]
        array = self._wrap_allocation(np.array(values), "copies")
        self.uploads.append(values.shape)
        return array

    def _allocate_pinned(self, size):
        """Return a buffer that, as in CuPy, returns to the pool when its last view is freed."""
        with self.lock:
            self.pinned_buffer_count += not self.free_pinned_buffers
            del self.free_pinned_buffers[-1:]
        memory = (ctypes.c_char * size)()
        weakref.finalize(memory, self._release_pinned)
        self.local.pinned = ctypes.addressof(memory)
        return memory

    def _release_pinned(self):
        self.free_pinned_buffers.append(None)
        self.counts["early_releases"] += getattr(self.local, "copying", False)

    def _upload(self, array, values):
        target = self._get_buffer(array)
        assert (target.dtype, target.shape) == (values.dtype, values.shape)
        assert values.flags.c_contiguous and values.ctypes.data == self.local.pinned
        target[...], self.local.copying = values, True
        self.uploads.append(values.shape)
        self._count_operations("copies")

    def asnumpy(self, array, out=None):
        values = self._get_buffer(array)
        self._count_operations("copies", "waits")
        if out is None:
            return values.copy()
        assert (out.dtype, out.shape, out.flags.c_contiguous) == (values.dtype, values.shape, True)
        out[...] = values
        return out

    def ascontiguousarray(self, array, dtype):
        values = np.ascontiguousarray(self._get_buffer(array), dtype)
        return array if values is array._array else self._wrap_allocation(values, "launches")

    def RawModule(self, code, options, name_expressions):
        def get_function(name):
            assert name in name_expressions
            with _LAUNCH_LOCK:
                flags = ("-O1", "-shared", "-fPIC", "-fno-gnu-unique", "-fcf-protection=none")
                path = compile_kernel(self.build_directory, code, name, "emu_fibres.h", *flags)
                library = ctypes.CDLL(path)
            library.get_signature.restype = ctypes.c_char_p
            signature = library.get_signature().decode().split()
            return partial(self._launch, code, name, library, signature)

        return SimpleNamespace(get_function=get_function)

    def _launch(self, source, name, library, signature, grid, block, arguments):
        assert grid[0] > 0, "grid[0] must be positive: CUDA rejects an empty launch"
        buffers, argument_types = [], []
        for argument in arguments:
            is_scalar = isinstance(argument, np.generic)
            buffer = np.array(argument) if is_scalar else self._get_buffer(argument)
            assert buffer.flags.c_contiguous, "raw kernel arguments must be C-contiguous"
            buffers.append(buffer)
            argument_types.append("*" * (not is_scalar) + buffer.dtype.str[1:])
        assert argument_types == signature, (
            f"wrong arguments for {name}: expected {signature}, got {argument_types}"
        )
        self._count_operations("launches")
        self.launches.append(
            SimpleNamespace(
                source=source,
                name=name,
                grid=grid[0],
                block=block[0],
                device=self._get_current_device(),
                arguments=[buffer.tobytes() for buffer in buffers],
            )
        )
        addresses = (ctypes.c_void_p * len(buffers))(*(b.ctypes.data for b in buffers))
        with _LAUNCH_LOCK:
            library.run_kernel(grid[0], block[0], addresses)
