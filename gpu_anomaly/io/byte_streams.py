"""Access to the bytes and text of an input file, with decompression and encoding detection."""

import codecs
import copy
import io
import lzma
import shutil
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any, TextIO

import pyarrow as pa

from gpu_anomaly.utils.files import DiskFullError, create_scratch_directory
from gpu_anomaly.utils.filesystem import Location
from gpu_anomaly.utils.s3 import ObjectStoreError, S3Url

Decompressor = Callable[[Any], Any]
"""Wraps a compressed binary stream in a stream of its decompressed contents."""

_MAX_LINE_MEGABYTES = 16
MAX_LINE_LENGTH = _MAX_LINE_MEGABYTES << 20
"""Limits memory use on a file without line terminators, which is rejected."""
_FILE_HEAD_BYTES = 4096  # One page, which contains the signature of any format.
_NUL_SEARCH_BYTES = 100  # UTF-16 and binary files have a NUL byte within this prefix.
_ENCODING_SAMPLE_BYTES = 1 << 18  # chardet reads no more than this.
_READ_BUFFER_BYTES = 1 << 20  # For an object store, each buffer refill is one request.
_DECOMPRESSION_ERRORS = (
    EOFError,
    OSError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
)
# Unicode and the Windows code pages. cp1250 is excluded because chardet often selects it for
# Western files, which turns £ into Ł. Korean uses EUC-KR rather than its superset cp949, which
# decodes °C as a syllable.
_CANDIDATE_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (*range(1251, 1257), 932)),
    *("euc_kr", "gb18030", "big5hkscs"),
)


class EncodingRevisedError(Exception):
    """A file with an ASCII prefix is not UTF-8. The encoding is corrected, so retry the read."""


class InputFile:
    """A file that is read through zero or more `decompressors`. `path` is its name in messages.

    It is pickled without its contents, so that a worker reads the file itself.
    """

    def __init__(self, path: Location, encoding: str | None, size: int = 0) -> None:
        self.path = path
        self.origin: Location | None = path.resolve()
        """Resolved location. None for a piped stream, which only this process can read."""
        self.size = size
        self.byte_range: tuple[int, int] | None = None
        """Byte offsets (start, stop) to read. None for the whole file."""
        self.requested_encoding = encoding
        self.decompressors: list[Decompressor] = []
        self._encoding = encoding
        self._is_encoding_provisional = False
        self._head: tuple[int, bytes] | None = None
        self._spooled_copy: tuple[int, Path] | None = None
        """Number of decompressors already applied to a temporary copy, and its path."""
        self._get_progress: Callable[[], float] | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_head": None, "_spooled_copy": None, "_get_progress": None}

    def spool(self, stream: IO[bytes]) -> Path:
        """Copy `stream` to a seekable temporary file, which serves all later reads."""
        with ExitStack() as stack:
            spool_path = stack.enter_context(create_scratch_directory()) / "table"
            with spool_path.open("wb") as file:
                shutil.copyfileobj(stream, file)
            weakref.finalize(self, stack.pop_all().close)
        self._spooled_copy = len(self.decompressors), spool_path
        return spool_path

    def read_head(self) -> bytes:
        if self._head is None or self._head[0] != len(self.decompressors):
            with self.open_binary(_FILE_HEAD_BYTES) as stream:
                self._head = len(self.decompressors), stream.read(_FILE_HEAD_BYTES)
        return self._head[1]

    def get_local_path(self) -> Path:
        """Return the path of a local file with the decompressed contents, spooling if needed."""
        location, decompressors = self._get_location_and_decompressors()
        if isinstance(location, Path) and not decompressors:
            return location
        with self.open_binary() as stream:
            return self.spool(stream)

    def _get_location_and_decompressors(self) -> tuple[Location, list[Decompressor]]:
        if self._spooled_copy is not None:
            return self._spooled_copy[1], self.decompressors[self._spooled_copy[0] :]
        assert self.origin is not None
        return self.origin, self.decompressors

    @contextmanager
    def open_seekable(self) -> Iterator[pa.NativeFile]:
        """Open the decompressed contents for random access, which allows partial reads."""
        location, decompressors = self._get_location_and_decompressors()
        with _open_native_file(self.get_local_path() if decompressors else location) as file:
            yield file

    @contextmanager
    def open_binary(self, buffer_size: int = _READ_BUFFER_BYTES) -> Iterator[IO[bytes]]:
        location, decompressors = self._get_location_and_decompressors()
        try:
            with _open_native_file(location) as file, ExitStack() as stack:
                start, stop = self.byte_range or (0, file.size())
                raw = file.get_stream(start, stop - start) if self.byte_range else file
                self._get_progress = lambda: (
                    1 if file.closed or self.byte_range else file.tell() / max(stop, 1)
                )
                stream: IO[bytes] = io.BufferedReader(raw, buffer_size)
                for decompressor in decompressors:
                    stream = stack.enter_context(decompressor(stream))
                yield stream
        except _DECOMPRESSION_ERRORS as error:
            if not decompressors or isinstance(error, DiskFullError | ObjectStoreError):
                raise
            raise ValueError(f"{self.path} is corrupt or truncated: {error}") from None

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        encoding = self.encoding
        try:
            codec_name = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            with self.open_binary() as stream:
                yield io.TextIOWrapper(stream, codec_name, newline="")
        except (UnicodeError, LookupError) as error:
            if self._is_encoding_provisional and isinstance(error, UnicodeError):
                self.set_encoding(self._detect_encoding(scan_all=True) or encoding)
                raise EncodingRevisedError from None
            raise ValueError(
                f"{self.path} cannot be read as {encoding} ({error}). Pass --encoding."
            ) from None

    def compute_fingerprint(self) -> tuple[int, int]:
        """Return the size and a CRC-32 of the first and last pages, to compare across hosts."""
        assert self.origin is not None
        with _open_native_file(self.origin) as file:
            size = file.size()
            length = min(_FILE_HEAD_BYTES, size)
            edge_blocks = (file.read_at(length, offset) for offset in (0, size - length))
            return size, zlib.crc32(b"".join(edge_blocks))

    def slice_lines(self, start: int, stop: int) -> "InputFile":
        """Return a view of the lines that begin in the byte range [`start`, `stop`)."""
        sliced = copy.copy(self)
        with self.open_binary(_FILE_HEAD_BYTES) as stream:

            def find_line_start(offset: int) -> int:
                stream.seek(max(offset - 1, 0))
                if offset and len(stream.readline(MAX_LINE_LENGTH)) == MAX_LINE_LENGTH:
                    raise ValueError(
                        f"{self.path} has a line longer than the limit of {_MAX_LINE_MEGABYTES} MB."
                    )
                return stream.tell()

            sliced.byte_range = find_line_start(start), find_line_start(stop)
        return sliced

    def read_line(self, text: TextIO) -> str:
        if len(line := text.readline(MAX_LINE_LENGTH)) == MAX_LINE_LENGTH:
            raise ValueError(
                f"{self.path} has a line longer than the limit of {_MAX_LINE_MEGABYTES} MB."
            )
        return line

    @property
    def progress(self) -> float:
        """Fraction of the file that the most recently opened stream has read."""
        return self._get_progress() if self._get_progress else 0

    @property
    def encoding(self) -> str:
        """Encoding detected from the first non-ASCII lines. UTF-8 is assumed until one is read."""
        if self._encoding is None:
            detected = self._detect_encoding(scan_all=False)
            self._encoding = detected or "utf-8"
            self._is_encoding_provisional = detected is None
        return self._encoding

    def set_encoding(self, encoding: str) -> None:
        self._encoding = encoding
        self._is_encoding_provisional = False

    def _detect_encoding(self, scan_all: bool) -> str | None:
        """Detect the encoding of the first chunk, or with `scan_all` of the first non-ASCII chunk.

        Return None if the text examined is pure ASCII.
        """
        with self.open_binary() as stream:
            chunks = iter(
                lambda: stream.read(_ENCODING_SAMPLE_BYTES) + stream.readline(MAX_LINE_LENGTH), b""
            )
            sample = next(chunks, b"")
            if b"\0" not in sample[:_NUL_SEARCH_BYTES].rstrip(b"\0"):
                searched_chunks = chain([sample], chunks if scan_all else ())
                non_ascii_chunk = next(
                    (chunk for chunk in searched_chunks if not chunk.isascii()), b""
                )
                sample = b"\n".join(
                    line for line in non_ascii_chunk.splitlines() if not line.isascii()
                )
        if not sample:
            return None
        import chardet

        detection = chardet.detect(
            sample, include_encodings=_CANDIDATE_ENCODINGS, compat_names=False
        )
        if detection["encoding"] is None:
            raise ValueError(
                f"{self.path} has the MIME type {detection['mime_type']}, not delimited text. "
                "Export the table as CSV, or pass --encoding."
            )
        return detection["encoding"]

    def get_notes(self) -> list[str]:
        if self.requested_encoding or self.encoding.startswith("utf"):
            return []
        return [f"Read as {self.encoding}. If the text looks wrong, pass --encoding."]


def retry_on_encoding_change[T](read: Callable[[], T]) -> T:
    """Call `read`, and call it once more if it raises `EncodingRevisedError`."""
    with suppress(EncodingRevisedError):
        return read()
    return read()


def _open_native_file(location: Location) -> AbstractContextManager[pa.NativeFile]:
    return location.open_input_file() if isinstance(location, S3Url) else pa.OSFile(str(location))
