"""Fork safety. A child process inherits held locks, but not the threads that would release them."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from threading import RLock
from weakref import WeakSet


class ForkSafeLock:
    """A re-entrant lock that is reset in a forked child.

    A fork can occur while it is held, so the state that it guards must be updated atomically.
    """

    def __init__(self) -> None:
        self.rlock = RLock()

    def __enter__(self) -> None:
        self.rlock.acquire()

    def __exit__(self, *_: object) -> None:
        self.rlock.release()


_fork_safe_locks: WeakSet[ForkSafeLock] = WeakSet()
_pending_releases: list[Callable[[], None]] = []
"""During a fork, the callback that releases Numba's compiler lock."""


def create_fork_safe_lock() -> ForkSafeLock:
    """Create a lock that is unlocked in every forked child."""
    lock = ForkSafeLock()
    _fork_safe_locks.add(lock)
    return lock


def register_child_callback(callback: Callable[[], None]) -> None:
    """Call `callback` in the child after each fork, on platforms that support forking."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def _prepare_for_fork() -> None:
    """Wait for imports and compilations in other threads, which a child could not complete.

    Numba's compiler lock is private, which is one reason why pyproject.toml bounds its version.
    """
    for name in list(sys.modules):
        if name.partition(".")[0] == "gpu_anomaly":
            import_module(name)
    if compiler := sys.modules.get("numba.core.compiler_lock"):
        compiler.global_compiler_lock.acquire()
        _pending_releases.append(compiler.global_compiler_lock.release)


def _release_compiler_lock() -> None:
    if _pending_releases:
        release = _pending_releases.pop()
        release()


def _reset_locks_in_child() -> None:
    _release_compiler_lock()  # the forking thread still owns it
    for lock in list(_fork_safe_locks):
        lock.rlock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_for_fork,
        after_in_parent=_release_compiler_lock,
        after_in_child=_reset_locks_in_child,
    )
