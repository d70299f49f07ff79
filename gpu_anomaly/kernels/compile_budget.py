"""Select the portable or the fused Numba kernel for each job on the CPU.

A fused kernel takes about 0.3 s to load, and seconds to compile on first use. So the portable
kernel runs until its cumulative cost in the process is comparable. Costs are estimated, never
measured, so the selection is deterministic.

Only bulk jobs count towards that cost, and only they load a kernel. Any other call may be
latency-sensitive, so it uses a fused kernel only if a bulk job has already compiled it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import local

from gpu_anomaly.kernels.specs import (
    ImputationSpec,
    KernelSpec,
    MixtureSpec,
    NeighborsSpec,
    ScoreDecreaseSpec,
    WhiteningSpec,
)
from gpu_anomaly.utils.typing import Array

NUMBA_LOAD_NS = 5e8
"""The cumulative portable time of one kernel that justifies loading Numba."""
_KERNEL_LOAD_NS = 5e7  # The same threshold, once Numba is loaded.
_INITIAL_ALLOWANCE_NS = 5e6
_MIN_CALL_NS = 2.5e5  # The minimum that one call deducts from an allowance.
# A job below both limits may be a latency-sensitive request.
_MIN_BULK_ROWS = 4096
_MIN_BULK_NS = 1e8


class _JobProgress(local):
    total_batches = 1.0
    """The size of this thread's job, in multiples of its current batch."""
    projected_ns: defaultdict[Hashable, float] | None = None
    """`_portable_ns_by_key` at the start of the job, plus this batch's work scaled to the whole
    job."""


_job_progress = _JobProgress()
_portable_ns_by_key: defaultdict[Hashable, float] = defaultdict(float)
_fused_keys: set[Hashable] = set()
REMAINING_PARTITIONS = ContextVar("remaining_partitions", default=1.0)
"""The number of partitions of a file that remain to be scored, including the current one."""


@contextmanager
def track_remaining_partitions(n_partitions: float) -> Iterator[None]:
    """Base the kernel selection on all `n_partitions` remaining partitions of a file."""
    token = REMAINING_PARTITIONS.set(max(n_partitions, 1))
    try:
        yield
    finally:
        REMAINING_PARTITIONS.reset(token)


def wrap_job[T](n_rows: int, function: Callable[[Array, slice], T]) -> Callable[[Array, slice], T]:
    """Wrap `function` so that all batches of a job select the same backend, in any thread order."""
    spent_at_start = _portable_ns_by_key.copy()

    def run_batch(batch: Array, row_slice: slice) -> T:
        previous = (_job_progress.total_batches, _job_progress.projected_ns)
        _job_progress.total_batches = n_rows / (row_slice.stop - row_slice.start)
        _job_progress.projected_ns = spent_at_start.copy()
        try:
            return function(batch, row_slice)
        finally:
            _job_progress.total_batches, _job_progress.projected_ns = previous

    return run_batch


def is_bulk_job(n_rows: int, portable_ns: float = 0) -> bool:
    """Return whether the current batch, with this size and portable time, is part of a bulk job."""
    n_batches = _job_progress.total_batches
    return n_rows * n_batches >= _MIN_BULK_ROWS or portable_ns * n_batches >= _MIN_BULK_NS


class CompileBudget:
    """Decides when to switch the kernel identified by `key` to its fused implementation.

    Each instance first spends an allowance on the portable kernel, whatever the process has loaded.
    So copies of a model, and repeated fits, give bit-identical results on small inputs.
    """

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.allowance_ns = _INITIAL_ALLOWANCE_NS

    def should_fuse(self, portable_ns: float, bulk: bool = True, is_compiled: bool = False) -> bool:
        """Record a batch that takes `portable_ns`, and return whether to run the fused kernel.

        `bulk` is whether the batch is part of a bulk job. `is_compiled` is whether the fused kernel
        can run it without compiling.
        """
        if max(portable_ns * _job_progress.total_batches, _MIN_CALL_NS) <= self.allowance_ns:
            self.allowance_ns -= max(portable_ns, _MIN_CALL_NS)
            return False
        if not bulk:
            return is_compiled
        if self.key in _fused_keys:
            return True
        projected_ns = _job_progress.projected_ns
        if projected_ns is None:
            projected_ns = _portable_ns_by_key.copy()
        projected_ns[self.key] += portable_ns * _job_progress.total_batches
        if projected_ns[self.key] >= (_KERNEL_LOAD_NS if _fused_keys else NUMBA_LOAD_NS):
            _fused_keys.add(self.key)
            return True
        _portable_ns_by_key[self.key] += portable_ns
        return False


def estimate_portable_row_ns(spec: KernelSpec) -> float:
    """Estimate the portable kernel's time per row, in nanoseconds."""
    if isinstance(spec, MixtureSpec | ImputationSpec | ScoreDecreaseSpec):
        return _estimate_mixture_row_ns(spec)
    n_columns = len(spec.scaling.shift)
    if isinstance(spec, WhiteningSpec):
        return 25 + n_columns * (2 + n_columns / 30 * (spec.matrix is not None))
    if isinstance(spec, NeighborsSpec):
        return 300 + len(spec.sites) * (3 + n_columns / 25)
    return 100 + len(spec.radii) * (2 + len(spec.columns))


def _estimate_mixture_row_ns(spec: MixtureSpec | ImputationSpec | ScoreDecreaseSpec) -> float:
    mixtures = spec if isinstance(spec, MixtureSpec) else spec.mixtures
    n_numeric = len(mixtures.numeric_features)
    n_categories = len(mixtures.level_starts)
    n_outputs = len(mixtures.category_indices) if isinstance(spec, ScoreDecreaseSpec) else n_numeric
    product_ns = n_numeric / 25 if len(mixtures.component_counts) == 1 else 2 * n_numeric
    component_ns = 10 + n_outputs * (1 + n_categories + product_ns) + n_categories**2
    return 30 + mixtures.max_components * component_ns * (
        2 if isinstance(spec, ImputationSpec) else 1
    )
