"""A fault-tolerant disk cache for compiled kernels: any cache error leads to recompilation.

Numba's own cache raises on a corrupt file or a read-only disk. It also detects changes only in a
kernel's own source file, not in the functions inlined into it. Numba has no public API for
replacing its cache, so pyproject.toml sets an upper bound on its version.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys


@cache
def _hash_package_sources() -> bytes:
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in paths)).digest()


class _ValidatedCacheFile(IndexDataCacheFile):
    """Stores the source stamp and the key in each data file, and validates them on load.

    The index is written first, so after a failed write or a race between processes it can point to
    the code of another function version.
    """

    def save(self, key: Hashable, data: object) -> None:
        super().save(key, (self._source_stamp, key, data))

    def load(self, key: Hashable) -> object:
        entry = super().load(key)
        return entry[2] if entry and entry[:2] == (self._source_stamp, key) else None

    def _load_index(self) -> dict[Hashable, str]:
        with suppress(Exception):  # Unpickling a corrupt file can raise any exception.
            return super()._load_index()
        return {}


class _FaultTolerantCache(FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = _hash_package_sources(), self._impl.locator.get_source_stamp()
        self._cache_file = _ValidatedCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Hashable, target_context: BaseContext) -> CompileResult | None:
        """Load compiled code after initializing only Numba's runtime.

        The base class first imports the whole compiler and SciPy, which takes longer than many
        jobs.
        """
        with suppress(Exception):
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Hashable, data: CompileResult) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def enable_disk_cache(dispatcher: Dispatcher) -> Dispatcher:
    """Cache a Numba function on disk until its source file or any in this directory changes."""
    with suppress(RuntimeError):  # No cache directory is writable.
        dispatcher._cache = _FaultTolerantCache(dispatcher.py_func)  # type: ignore[attr-defined]
    return dispatcher
