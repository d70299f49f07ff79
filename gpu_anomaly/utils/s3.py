"""S3 object access through Arrow's file system and its credential chain."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Self
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow import fs

# A secret key may contain unescaped / and @, and an object key may contain the glob wildcard ?. A
# bucket name never contains a colon.
_S3_URL_PATTERN = re.compile(
    r"(?:(?P<credentials>[^/:]*(?::[^@]*)?(?:@[^/@]*)*)@)?(?P<key>.*?)(?:\?(?P<options>\w+=.*))?",
    re.DOTALL,
)
_UPLOAD_CHUNK_BYTES = 40 << 20  # Bytes in flight, sent as concurrent parts of a multipart upload.
_BUCKET_NAME_PATTERN = re.compile(r"[\w.-]+", re.ASCII)
_ACCESS_DENIED_MESSAGE = (
    "access was denied. Check the credentials and their permissions. An instance role is "
    "used only with AWS_EC2_METADATA_DISABLED=false"
)
_S3_ERROR_CAUSES = {
    "NO_SUCH_BUCKET|Bucket '.*' not found": "its bucket does not exist",
    "NETWORK_CONNECTION|REQUEST_TIMEOUT": "the connection to the store failed or was dropped",
    "ACCESS_DENIED|ACCESS_KEY|SIGNATURE|TOKEN|status 40[13]": _ACCESS_DENIED_MESSAGE,
}


class ObjectStoreError(OSError):
    """An object store is unreachable or a request to it failed."""


@dataclass(frozen=True)
class S3Url:
    """An S3 URL with a subset of the `Path` interface. `str` and `repr` omit the credentials."""

    key: PurePosixPath
    """Bucket name followed by the object key."""
    credentials: str = field(default="", repr=False, compare=False)
    options: str = field(default="", repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the text that follows ``s3://``."""
        match = _S3_URL_PATTERN.fullmatch(text)
        if match is None or not _BUCKET_NAME_PATTERN.fullmatch(match["key"].partition("/")[0]):
            raise ValueError("An S3 URL must start with a bucket name, as in s3://bucket/key.")
        fields = (match["credentials"] or "").split(":", 1)
        credentials = ":".join(quote(unquote(value), safe="") for value in fields)
        return cls(PurePosixPath(match["key"]), credentials, match["options"] or "")

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return self.key.parts

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.parent) if self.parts[1:] else self

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self._get_file_info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self._get_file_info().is_file

    def is_dir(self) -> bool:
        return self._get_file_info().type.name == "Directory"

    def get_size(self) -> int:
        if not (info := self._get_file_info()).is_file:
            self.require_bucket()
            raise FileNotFoundError(f"{self} does not exist.")
        return info.size

    def require_bucket(self) -> None:
        if not replace(self, key=PurePosixPath(self.parts[0])).exists():
            raise ObjectStoreError(f"Cannot use {self}: its bucket does not exist.")

    def list_files(self) -> dict[Self, int]:
        """Return the size in bytes of every object under this prefix."""
        from pyarrow import fs

        with self._open_filesystem("list") as filesystem:
            selector = fs.FileSelector(str(self.key), recursive=True, allow_not_found=True)
            infos = [info for info in filesystem.get_file_info(selector) if info.is_file]
        return {replace(self, key=PurePosixPath(info.path)): info.size for info in infos}

    @contextmanager
    def open_input_file(self) -> Iterator["pa.NativeFile"]:
        with self._open_filesystem("read") as filesystem:
            try:
                file = filesystem.open_input_file(str(self.key))
            except FileNotFoundError:
                self.get_size()  # Raises an error that names the missing bucket or object.
                raise
            with file:
                yield file

    def upload(self, file: Path) -> None:
        """Upload the local `file`. The object becomes visible only when it is complete.

        Arrow commits the bytes written so far whenever a stream is closed, even on
        KeyboardInterrupt. The upload therefore runs on a separate thread, which receives no
        signals. Arrow's `copy_files` is not used because it ignores errors on close.
        """
        with ThreadPoolExecutor(1) as executor:
            executor.submit(self._upload, file).result()

    def _upload(self, file: Path) -> None:
        with (
            file.open("rb") as local,
            self._open_filesystem("write") as filesystem,
            filesystem.open_output_stream(str(self.key), compression=None) as remote,
        ):
            while chunk := local.read(_UPLOAD_CHUNK_BYTES):
                remote.flush()  # Waits for the previous chunk.
                remote.write(chunk)

    def replace(self, target: "S3Url") -> None:
        with self._open_filesystem("move") as filesystem:
            filesystem.move(str(self.key), str(target.key))

    def unlink(self, missing_ok: bool = False) -> None:
        with self._open_filesystem("delete") as filesystem:
            if not missing_ok or self.is_file():
                filesystem.delete_file(str(self.key))

    def remove_tree(self) -> None:
        with self._open_filesystem("delete") as filesystem:
            if self.is_dir():
                filesystem.delete_dir(str(self.key))

    def _get_file_info(self) -> "fs.FileInfo":
        with self._open_filesystem("access") as filesystem:
            return filesystem.get_file_info(str(self.key))

    @contextmanager
    def _open_filesystem(self, operation: str) -> Iterator["fs.FileSystem"]:
        """Yield the Arrow file system, and convert its AWS errors to `ObjectStoreError`."""
        credentials = f"{self.credentials}@" if self.credentials else ""
        root = f"s3://{credentials}{self.parts[0]}?{self.options}".rstrip("?")
        try:
            filesystem = _get_s3_filesystem(root, os.getpid(), _get_aws_environment())
        except (OSError, ValueError) as error:
            raise self._make_error(operation, error) from None
        try:
            yield filesystem
        except OSError as error:
            if isinstance(error, ObjectStoreError) or "AWS Error" not in str(error):
                raise
            raise self._make_error(operation, error) from None

    def _make_error(self, operation: str, error: Exception) -> ObjectStoreError:
        """Build an error that states the cause, with the URL and the credentials redacted."""
        message = re.sub(r"s3://.*", "the URL", str(error), flags=re.DOTALL)
        for secret in filter(None, self.credentials.split(":")):
            message = message.replace(secret, "...").replace(unquote(secret), "...")
        causes = (
            cause for pattern, cause in _S3_ERROR_CAUSES.items() if re.search(pattern, message)
        )
        detail = message.rpartition("AWS Error ")[2]
        return ObjectStoreError(
            f"Cannot {operation} {self}: {next(causes, 'request failed')} ({detail})."
        )


def _get_aws_environment() -> tuple[tuple[str, str], ...]:
    # By default the AWS SDK queries the instance metadata service for a region and credentials.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))


@cache
def _get_s3_filesystem(
    root: str, process_id: int, environment: tuple[tuple[str, str], ...]
) -> "fs.FileSystem":
    """Create the file system, cached per process and per value of the AWS_* variables.

    `process_id` and `environment` are only cache keys: Arrow reads the variables at creation.
    """
    from pyarrow import fs

    return fs.FileSystem.from_uri(root)[0]
