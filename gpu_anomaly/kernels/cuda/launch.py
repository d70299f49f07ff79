"""Compile and launch CUDA kernels.

A raw kernel checks neither the type nor the number of its arguments and ignores strides, so every
scalar must have an explicit NumPy type and every array must be C-contiguous.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar

import numpy as np

from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType
from gpu_anomaly.utils.validation import NonFiniteError

OPTIONS = ("--std=c++17",)

# As in common.cuh and distances.cuh.
THREADS = 128
LOADS = 8
MAX_UNROLLED_COLUMNS = 32
PANEL_SIZE = 32

MAX_BLOCKS = 8192
"""Enough to fill any GPU. Blocks stride over the remaining rows."""

C_TYPES: dict[Any, str] = {np.float32: "float", np.float64: "double", np.int8: "signed char"}

type Argument = Array | np.generic
"""A C-contiguous array on the kernel's GPU, or a NumPy scalar of exactly the parameter's type."""


@cache
def read_source(file_name: str) -> str:
    """Return a source file with its headers inlined, so that CuPy's cache key covers them."""
    source = files(__package__).joinpath(file_name).read_text()
    return re.sub(r'#include "(.+)"', lambda match: read_source(match[1]), source)


@cache
def _compile_kernel(device: CudaDevice, source: str, name: str) -> Callable[..., None]:
    module = device.cupy.RawModule(code=source, options=OPTIONS, name_expressions=[name])
    return module.get_function(name)


def format_kernel_name(template: str, *arguments: type | int | bool) -> str:
    """Return the C++ name of a template instance, such as `score_gaussian<float, 3, true>`."""
    words = (C_TYPES[a] if isinstance(a, type) else str(a).lower() for a in arguments)
    return f"{template}<{', '.join(words)}>"


def count_blocks(thread_count: int) -> int:
    return -(-thread_count // THREADS)


def count_striding_blocks(item_count: int) -> int:
    """Return the grid size of a kernel whose threads stride over `item_count` items."""
    return min(count_blocks(item_count), MAX_BLOCKS)


def pad_columns(table: np.ndarray, multiple: int) -> np.ndarray:
    """Pad the last axis with zeros to a multiple of `multiple`."""
    return np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, -table.shape[-1] % multiple)])


def split_into_panels(table: np.ndarray, padding: float) -> np.ndarray:
    """Return (n_panels, n_columns, PANEL_SIZE), with the last panel filled by `padding`."""
    extra = np.full((-len(table) % PANEL_SIZE, table.shape[1]), padding)
    return np.concatenate([table, extra]).reshape(-1, PANEL_SIZE, table.shape[1]).swapaxes(1, 2)


class CudaKernel:
    """Base class of a model's kernels on one GPU, for rows of one dtype."""

    SOURCE_FILE: ClassVar[str]

    def __init__(self, device: CudaDevice, dtype: FloatType) -> None:
        self.device = device
        self.dtype = np.dtype(dtype).type

    def launch(self, name: str, block_count: int, *arguments: Argument) -> None:
        """Launch a kernel, compiling it on first use. An empty launch is skipped."""
        if block_count:
            kernel = _compile_kernel(self.device, read_source(self.SOURCE_FILE), name)
            kernel((block_count,), (THREADS,), arguments)

    def launch_on_rows(
        self, name: str, rows: Array, *arguments: Argument, rows_per_thread: int = 1
    ) -> None:
        """Launch a kernel that strides over its first two parameters, `rows` and their count."""
        row_count = rows.shape[0]
        block_count = count_striding_blocks(-(-row_count // rows_per_thread))
        self.launch(name, block_count, rows, np.int64(row_count), *arguments)

    def allocate_counters(self, count: int = 1) -> Array:
        """Return int32 zeros."""
        return self.device.xp.zeros(count, dtype=self.device.xp.int32, device=self.device.xp_device)

    @contextmanager
    def check_finite(self) -> Iterator[Array]:
        """Yield a flag that kernels set on NaN or infinity. Reading it waits for the GPU."""
        non_finite = self.allocate_counters()
        yield non_finite
        if self.device.get(non_finite)[0]:
            raise NonFiniteError


class CudaScoreKernel(CudaKernel):
    """A kernel whose output dtype selects scores or int8 labels."""

    def compute_scores(self, rows: Array, out: Array) -> None:
        with self.check_finite() as non_finite:
            self.write_output(rows, non_finite, self.dtype, 0.0, out)

    def compute_labels(self, rows: Array, out: Array, threshold: float) -> None:
        with self.check_finite() as non_finite:
            self.write_output(rows, non_finite, np.int8, threshold, out)

    def write_output(
        self, rows: Array, non_finite: Array, out_dtype: type, threshold: float, out: Array
    ) -> None:
        raise NotImplementedError
