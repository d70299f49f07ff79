"""Atomic file writes, and temporary paths that a later process removes after a crash."""

import errno
import os
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# A network file system may not share locks between hosts, so the prefix identifies the host and
# each host removes only its own stale paths.
_TEMPORARY_PREFIX = f".gpu-anomaly-{zlib.crc32(platform.node().encode()):08x}-"


class DiskFullError(OSError):
    """A write failed because the disk or quota is full. The message names the directory."""


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that atomically replaces `path` on success.

    If the block raises, the temporary file is deleted and `path` is unchanged.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its parent directory does not exist.")
    with _create_temporary_path(
        target.parent, lambda new_path: new_path.touch(exist_ok=False), ""
    ) as temporary_path:
        with temporary_path.open("wb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a private subdirectory of the system's temporary directory, and delete it on exit."""
    parent = Path(tempfile.gettempdir())
    advice = ", or set TMPDIR to a directory with more free space"
    with _create_temporary_path(
        parent, lambda new_path: new_path.mkdir(0o700), advice
    ) as directory:
        yield directory


@contextmanager
def _create_temporary_path(
    parent: Path, create: Callable[[Path], None], advice: str
) -> Iterator[Path]:
    """Yield a new path in `parent`, locked while in use and deleted on exit.

    An unlocked temporary path belongs to a killed process, so any such path is removed first.
    `advice` is appended to the message of a `DiskFullError`.
    """
    with suppress(OSError):
        for stale_path in (
            *parent.glob(f"{_TEMPORARY_PREFIX}*"),
            *Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*"),
        ):
            with suppress(OSError), _lock_path(stale_path, blocking=False):
                _remove_path(stale_path)
    with ExitStack() as stack:
        try:
            while True:  # Retry if another process removes the path before it is locked.
                path = parent / f"{_TEMPORARY_PREFIX}{os.urandom(8).hex()}.tmp"
                stack.callback(_remove_path, path)
                create(path)
                # Without lock support, stale paths are never removed either.
                with suppress(OSError):
                    stack.enter_context(_lock_path(path, blocking=True))
                if path.exists():
                    break
            yield path
        except OSError as error:
            # NumPy reports a short write with this text and no errno.
            is_short_write = "requested and" in str(error)
            if is_short_write or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DiskFullError(
                    f"The disk that holds {parent} is full, or a quota is exceeded. "
                    f"Free some space on it{advice}."
                ) from error
            raise


@contextmanager
def _lock_path(path: Path, blocking: bool) -> Iterator[None]:
    if sys.platform == "win32":
        raise OSError("Windows has no flock.")
    import fcntl

    descriptor = os.open(path, (os.O_RDONLY if path.is_dir() else os.O_RDWR) | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
