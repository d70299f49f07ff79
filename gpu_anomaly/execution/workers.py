"""Run tasks on the workers of a Dask cluster."""

import ctypes
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from gpu_anomaly.utils.warnings import capture_warnings, warn

if TYPE_CHECKING:
    from distributed import Client, Future

_IN_FLIGHT_TASKS_PER_THREAD = 3  # so that a slow task leaves no thread idle
_NANNY_TRIM_THRESHOLD = "65536"  # Dask's default. Any other value was set by the user, and is kept.
# Parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MMAP_THRESHOLD_BYTES = 32 << 20  # the maximum of glibc's dynamic threshold


def get_current_client() -> "Client | None":
    """Return Dask's default client or None, without importing `distributed`."""
    distributed = sys.modules.get("distributed")
    if distributed is not None:
        with suppress(ValueError):
            return distributed.default_client()
    return None


@cache
def restore_malloc_thresholds() -> None:
    """Restore glibc's own malloc thresholds, in a worker that a Dask nanny started.

    The nanny configures glibc to release freed memory immediately. Every batch's temporaries are
    then mapped and zeroed again, which can double a job's time.
    """
    has_nanny_default = os.environ.get("MALLOC_TRIM_THRESHOLD_") == _NANNY_TRIM_THRESHOLD
    if has_nanny_default and sys.platform == "linux":
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES)


@dataclass(frozen=True)
class _OpaquePayload:
    """Hides a value that may hold credentials. Dask traverses arguments, and logs failed tasks'."""

    content: Any = field(repr=False)


@dataclass(frozen=True)
class _TaskResult:
    """A task's value, warnings and input error.

    The error is raised on the client, so that Dask does not log invalid input as a task failure.
    """

    value: Any = field(repr=False)
    warnings: list[UserWarning]
    error: Exception | None = None

    def unwrap(self, issued_warnings: set[str]) -> Any:
        """Issue and record warnings not in `issued_warnings`. Return the value, or raise."""
        for warning in self.warnings:
            if str(warning) not in issued_warnings:
                issued_warnings.add(str(warning))
                warn(warning)
        if self.error is not None:
            raise self.error
        return self.value

    def get_persisted_value(self) -> Any:
        """Return the first element of the value, without issuing the warnings again."""
        return self.unwrap(set(map(str, self.warnings)))[0]


class WorkerPool:
    """Runs functions on the workers of `client`.

    Arguments are embedded in tasks. Unlike scattered data, they survive the loss of a worker.
    """

    def __init__(self, client: "Client") -> None:
        self.client = client
        self._issued_warnings: set[str] = set()

    @property
    def n_threads(self) -> int:
        """The total number of worker threads, and at least 1."""
        return max(sum(self.client.nthreads().values()), 1)

    def check_all_workers(self, predicate: Callable[[], bool]) -> bool:
        """Return whether `predicate()` is true on every worker."""
        payload = _OpaquePayload(pickle.dumps(predicate))
        return all(self.client.run(_evaluate_predicate, payload).values())

    def map[T, R](self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Yield `function(task)` in order, with a bounded number of tasks in flight.

        A task may be a future from `persist`.
        """
        for future in self._submit_tasks(function, tasks):
            yield future.result().unwrap(self._issued_warnings)

    def persist[T, R](
        self, function: Callable[[T], tuple[object, R]], tasks: Iterable[T]
    ) -> Iterator[tuple["Future", R]]:
        """Like `map`, for a function that returns a pair, whose first element stays on its worker.

        Yields a future for the first element, and the value of the second.
        """
        for future in self._submit_tasks(function, tasks):
            # It has priority over queued tasks, because the next submission waits for its result.
            metadata = self.client.submit(_drop_persisted_value, future, pure=False, priority=1)
            yield future, metadata.result().unwrap(self._issued_warnings)

    def _submit_tasks[T](
        self, function: Callable[[T], object], tasks: Iterable[T]
    ) -> Iterator["Future"]:
        import cloudpickle
        from distributed import Future

        pickled_function = _OpaquePayload(cloudpickle.dumps(function))
        function_future = self.client.submit(_unpickle_payload, pickled_function, pure=False)
        max_in_flight = _IN_FLIGHT_TASKS_PER_THREAD * self.n_threads
        pending: deque[Future] = deque()
        for task in tasks:
            argument = task if isinstance(task, Future) else _OpaquePayload(pickle.dumps(task))
            pending.append(
                self.client.submit(_run_anomaly_task, function_future, argument, pure=False)
            )
            if len(pending) >= max_in_flight:
                yield pending.popleft()
        while pending:
            yield pending.popleft()


def _unpickle_payload(payload: _OpaquePayload) -> _OpaquePayload:
    return _OpaquePayload(pickle.loads(payload.content))


def _evaluate_predicate(predicate: _OpaquePayload) -> bool:
    with suppress(ValueError, OSError):
        return pickle.loads(predicate.content)()
    return False


def _run_anomaly_task(function: _OpaquePayload, task: _OpaquePayload | _TaskResult) -> _TaskResult:
    restore_malloc_thresholds()
    with capture_warnings() as warnings:
        try:
            if isinstance(task, _OpaquePayload):
                argument = pickle.loads(task.content)
            else:
                argument = task.get_persisted_value()
            return _TaskResult(function.content(argument), warnings)
        except (ValueError, OSError) as error:
            return _TaskResult(None, warnings, error.with_traceback(None))


def _drop_persisted_value(result: _TaskResult) -> _TaskResult:
    return replace(result, value=result.value and result.value[1])
