"""The thread pool that runs batches, and BLAS thread limits. Kernels release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from gpu_anomaly.utils import forks

_get_threadpool_controller = cache(ThreadpoolController)
_MAX_SERIAL_BLAS_COLUMNS = 256
_BLAS_LOCK = forks.create_fork_safe_lock()
_blas_limits: list[Any] = []


@cache
def get_thread_count() -> int:
    """Return GPU_ANOMALY_THREADS, or else the number of cores available to this process."""
    setting = os.environ.get("GPU_ANOMALY_THREADS")
    if setting is None:
        return int(cpu_count())
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"GPU_ANOMALY_THREADS must be a positive integer, got {setting!r}.")
    return int(setting)


@cache
def _get_thread_pool(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, thread_name_prefix="gpu_anomaly")


def limit_blas_if_small(n_columns: int) -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread if a matrix of order `n_columns` is small."""
    return limit_blas_threads() if n_columns <= _MAX_SERIAL_BLAS_COLUMNS else nullcontext()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, for operations on small matrices.

    BLAS threads busy-wait after each call, which takes cores from this package's thread pool.
    """
    with _BLAS_LOCK:  # the first caller sets the limit, and the last one to exit restores it
        _blas_limits.extend(
            _blas_limits[:1] or [_get_threadpool_controller().limit(limits=1, user_api="blas")]
        )
    try:
        yield
    finally:
        with _BLAS_LOCK:
            if len(_blas_limits) == 1:
                _blas_limits[0].restore_original_limits()
            del _blas_limits[-1:]


def _reset_threads_after_fork() -> None:
    _get_thread_pool.cache_clear()
    while _blas_limits:
        _blas_limits.pop().restore_original_limits()


forks.register_child_callback(_reset_threads_after_fork)


def thread_map[T, R](function: Callable[[T], R], items: Sequence[T], n_threads: int) -> Iterator[R]:
    """Yield `function(item)` in order, on `n_threads` threads, buffering few results."""
    if n_threads == 1 or len(items) <= 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(_get_thread_pool(n_threads).submit(function, item))
            if len(pending) > 4 * n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])
