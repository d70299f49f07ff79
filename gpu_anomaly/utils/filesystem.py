"""File operations on local paths and URLs, and overwrite protection by file signature."""

import glob
import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from gpu_anomaly.utils.files import atomic_write, create_scratch_directory
from gpu_anomaly.utils.s3 import S3Url

Location = Path | S3Url
LocationLike = str | os.PathLike[str] | S3Url
"""A path or URL as passed by the user, before parsing."""

# "s3:/" is accepted because Path collapses "//" to "/".
_URL_SCHEME_PATTERN = re.compile(r"(?is)(s3(?=:/)|[a-z][a-z0-9+.-]+(?=://))://?(.*)")
_REMOTE_BUFFER_BYTES = 4 << 20  # Each buffer refill is one request.

_SIGNATURE_BYTES = 512


def parse_location(path: LocationLike) -> Location:
    """Parse a path, a file:// URL or an s3:// URL. Other schemes raise ValueError."""
    if isinstance(path, S3Url):
        return path
    match = _URL_SCHEME_PATTERN.fullmatch(os.fspath(path))
    if match is None:
        return Path(path)
    scheme = match[1].lower()
    if scheme == "s3":
        return S3Url.parse(match[2])
    if scheme == "file":
        return Path(re.sub("^localhost(?=/)|^/(?=[A-Za-z]:)", "", unquote(match[2])))
    raise ValueError(
        f"{scheme}:// URLs are not supported: expected s3:// or file://. For another S3-compatible "
        "store, set AWS_ENDPOINT_URL to its address. Otherwise, download the file first."
    )


def get_file_size(file: Location) -> int:
    return file.get_size() if isinstance(file, S3Url) else file.stat().st_size


def list_files(directory: Location) -> dict[Location, int]:
    """Return the size in bytes of every file under `directory`, recursively."""
    if isinstance(directory, S3Url):
        return dict(directory.list_files().items())
    return {path: get_file_size(path) for path in directory.rglob("*") if path.is_file()}


def is_within(inner: Location, outer: Location) -> bool:
    """Return whether `inner` equals `outer` or is below it, after resolving symbolic links."""
    parts = outer.resolve().parts
    return type(inner) is type(outer) and inner.resolve().parts[: len(parts)] == parts


def glob_locations(pattern: Location) -> list[Location]:
    """Return the matches of a glob pattern, or [] if it has no wildcard or exists literally."""
    if not glob.has_magic(str(pattern)) or pattern.exists():
        return []
    if isinstance(pattern, Path):
        return list(map(Path, glob.glob(str(pattern), recursive=True)))
    base = pattern
    while glob.has_magic(str(base)):
        base = base.parent
    matches: dict[Location, None] = {}
    for url in base.list_files():
        while url != base and not _match_path_segments(url.parts, pattern.parts):
            url = url.parent
        if url != base:
            matches[url] = None
    return list(matches)


def _match_path_segments(segments: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not segments or not pattern:
        return not segments and set(pattern) <= {"**"}
    if pattern[0] == "**":
        return _match_path_segments(segments, pattern[1:]) or _match_path_segments(
            segments[1:], pattern
        )
    return fnmatchcase(segments[0], pattern[0]) and _match_path_segments(segments[1:], pattern[1:])


@contextmanager
def open_for_reading(file: Location, buffer_size: int = _REMOTE_BUFFER_BYTES) -> Iterator[BinaryIO]:
    """Open a local file or an S3 object for binary reading. `buffer_size` applies to S3 only."""
    if isinstance(file, S3Url):
        with file.open_input_file() as remote:
            yield io.BufferedReader(remote, buffer_size)
    else:
        with file.open("rb") as local:
            yield local


def read_head(file: Location, size: int) -> bytes:
    with open_for_reading(file, size) as stream:
        return stream.read(size)


@contextmanager
def open_for_writing(file: Location) -> Iterator[BinaryIO]:
    """Yield a local binary file that replaces `file` if the block exits without an exception."""
    if isinstance(file, Path):
        with atomic_write(file) as stream:
            yield stream
        return
    with create_scratch_directory() as directory:
        with (directory / "upload").open("wb") as stream:
            yield stream
        file.upload(directory / "upload")


@contextmanager
def create_new_file(file: Location) -> Iterator[BinaryIO]:
    """Create `file` without a temporary sibling. Use it for paths that have no readers yet."""
    if isinstance(file, S3Url):
        with open_for_writing(file) as stream:
            yield stream
        return
    with file.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def make_directory(directory: Location) -> None:
    """Create a local directory. An object store has only key prefixes, so it needs none."""
    if isinstance(directory, Path):
        directory.mkdir(parents=True, exist_ok=True)


def remove_directory(directory: Location) -> None:
    if isinstance(directory, S3Url):
        directory.remove_tree()
    else:
        shutil.rmtree(directory, ignore_errors=True)


class FileKind(Enum):
    """File types as (description, signature regex). The first matching member applies."""

    MODEL = "a model", rb"PK\x03\x04.{26}header\.npy"
    PARQUET = "a Parquet table", rb"PAR1"
    HTML = "an HTML document", rb"(?i:\W*<(!doctype html|html))"
    JSON = "JSON", rb'(\xef\xbb\xbf)?\s*(\[\s*)?{\s*"'
    ARCHIVE = "a workbook or an archive", rb"PK[\x03\x05]|\xd0\xcf\x11|\x1f\x8b|BZh|\xfd7z|\(\xb5/"
    BINARY = "binary data", rb"%PDF|(?!\xff\xfe|\xfe\xff).*[\0-\x08]"
    TEXT = "text", rb""

    @property
    def description(self) -> str:
        return self.value[0]


def require_replaceable(path: Location, kind: FileKind) -> None:
    """Raise ValueError if `path` is a non-empty file whose type is not `kind`."""
    if not path.is_file():
        return
    head = read_head(path, _SIGNATURE_BYTES)
    existing_kind = next(
        candidate for candidate in FileKind if re.match(candidate.value[1], head, re.DOTALL)
    )
    if head and existing_kind is not kind:
        raise ValueError(
            f"Writing {kind.description} to {path} would overwrite {existing_kind.description}. "
            "Choose another output path, or delete that file first."
        )
