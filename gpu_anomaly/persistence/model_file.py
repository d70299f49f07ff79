"""The model file: an .npz of host arrays and one JSON header. docs/model-file.md defines it.

A change to the saved content needs a new version, a migration, and new files in tests/fixtures
with their expected scores. Existing fixtures never change.
"""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gpu_anomaly.persistence.migrations import (
    build_version_2_node,
    build_version_3_node,
    migrate_version_1,
)
from gpu_anomaly.persistence.registry import (
    PICKLED_TRANSIENT_FIELDS,
    TRAINING_STATE_CLASSES,
    UnserializableError,
    create_instance,
    get_format_name,
)
from gpu_anomaly.persistence.serialization import (
    NodeBuilder,
    build_current_version,
    decode_record,
    encode_record,
    pack_tree,
    unpack_tree,
)
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.utils.filesystem import (
    FileKind,
    LocationLike,
    open_for_reading,
    open_for_writing,
    parse_location,
    require_replaceable,
)
from gpu_anomaly.utils.frozen import FrozenState
from gpu_anomaly.utils.s3 import S3Url
from gpu_anomaly.utils.typing import FieldValues

ModelFileTarget = LocationLike | BinaryIO
"""The location of a model file: a path, a URL, or a binary file object."""
_LOCATION_TYPES = (str, os.PathLike, S3Url)

FORMAT_NAME = "gpu_anomaly"
FORMAT_VERSION = 4

# Files are written uncompressed. These limits accept a file that a user recompressed, and reject
# decompression bombs.
_MAX_COMPRESSION_RATIO = 20
_UNCOMPRESSED_ALLOWANCE_BYTES = 64 << 20

_PICKLED_STATE_KEY = "_fitted_state"
# The attributes of a `Detector` that hold its fitted state.
_MODEL_ATTRIBUTE = "_model"
_TRAINING_STATE_ATTRIBUTE = "_training_state"


class ModelFileError(ValueError):
    """A file is not a model that this release can load."""


class ModelFileContents(NamedTuple):
    """The contents of a model file."""

    detector: str
    parameters: FieldValues
    metadata: FieldValues
    model: Model
    training_state: FrozenState | None
    """The state from which `partial_fit` continues."""


def write_model_file(target: ModelFileTarget, contents: ModelFileContents) -> None:
    """Write a model file. A path or URL is replaced atomically."""
    tree, arrays = pack_tree({"model": contents.model, "seen": contents.training_state})
    header = {
        "detector": contents.detector,
        "parameters": contents.parameters,
        "metadata": contents.metadata,
    }
    entries = _build_archive_entries(header | tree, arrays)
    if not isinstance(target, _LOCATION_TYPES):
        np.savez(_require_binary_file(target), **entries)
        return
    location = parse_location(target)
    require_replaceable(location, FileKind.MODEL)
    with open_for_writing(location) as file:
        np.savez(file, **entries)


def read_model_file(path: ModelFileTarget) -> ModelFileContents:
    """Read and validate a model file of any supported version. Raises `ModelFileError`."""
    header, arrays = _read_archive(path)
    with translate_model_file_errors(path):
        header = _unpack_header(header, arrays)
        if not isinstance(header["model"], Model):
            raise ValueError(f"model must be a Model, got {type(header['model']).__name__}")
        if not isinstance(header["metadata"], dict):
            raise ValueError(f"metadata must be a dict, got {type(header['metadata']).__name__}")
        return ModelFileContents(
            header["detector"],
            header["parameters"],
            header["metadata"],
            header["model"],
            header["seen"],
        )


@contextmanager
def translate_model_file_errors(path: ModelFileTarget) -> Iterator[None]:
    """Re-raise the errors that invalid contents cause as a `ModelFileError` that names `path`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        message = f"{_describe_target(path)} is a damaged model file: {cause}."
        raise ModelFileError(message) from error


def encode_detector_state(state: FieldValues) -> FieldValues:
    """Replace the fitted attributes in a detector's pickle state with bytes in the model format.

    The state of an unfitted detector is returned unchanged, and so is one with a model that the
    format cannot represent, such as a user-defined scorer.
    """
    if _MODEL_ATTRIBUTE not in state:
        return state
    encoded = dict(state)
    model = encoded.pop(_MODEL_ATTRIBUTE)
    training_state = encoded.pop(_TRAINING_STATE_ATTRIBUTE, None)
    try:
        encoded[_PICKLED_STATE_KEY] = _dump_fitted_state(model, training_state)
    except UnserializableError:
        return state
    return encoded


def decode_detector_state(state: FieldValues) -> FieldValues:
    """Invert `encode_detector_state`."""
    if _PICKLED_STATE_KEY not in state:
        return state
    decoded = dict(state)
    model, training_state = _load_fitted_state(decoded.pop(_PICKLED_STATE_KEY))
    return decoded | {_MODEL_ATTRIBUTE: model, _TRAINING_STATE_ATTRIBUTE: training_state}


def _dump_fitted_state(model: Model, training_state: FrozenState | None) -> bytes:
    """Serialize the trees of a model file, and the transient fields of `training_state`."""
    header, arrays = pack_tree({"model": model, "seen": training_state})
    array_names: dict[int, str] = {}

    def store_array(array: np.ndarray) -> str:
        name = array_names.setdefault(id(array), f"transient.{len(array_names)}")
        arrays[name] = array
        return name

    header["transient"] = {
        name: encode_record(getattr(training_state, attribute), store_array)
        for name, attribute in _get_pickled_transient_fields(training_state).items()
    }
    buffer = io.BytesIO()
    np.savez(buffer, **_build_archive_entries(header, arrays))
    return buffer.getvalue()


def _load_fitted_state(content: bytes) -> tuple[Model, FrozenState | None]:
    """Invert `_dump_fitted_state`. A pickle is trusted, so its values are not validated."""
    header, arrays = _read_archive(io.BytesIO(content))
    header = _unpack_header(header, arrays, create_instance)
    training_state = header["seen"]
    transient = {
        attribute: decode_record(
            header["transient"][name], arrays.__getitem__, TRAINING_STATE_CLASSES
        )
        for name, attribute in _get_pickled_transient_fields(training_state).items()
    }
    return header["model"], replace(training_state, **transient) if transient else training_state


def _get_pickled_transient_fields(training_state: FrozenState | None) -> dict[str, str]:
    if training_state is None:
        return {}
    entry = PICKLED_TRANSIENT_FIELDS.get(get_format_name(training_state))
    return entry.fields if entry else {}


def _unpack_header(
    header: FieldValues,
    arrays: dict[str, np.ndarray],
    build_node: NodeBuilder = build_current_version,
) -> FieldValues:
    """Return `header` with objects under "model" and "seen".

    Versions 1 and 2, which no pickle holds, are always validated and ignore `build_node`.
    """
    match header["version"]:
        case 1:
            return migrate_version_1(header, arrays)
        case 2:
            build_node = build_version_2_node
        case 3:
            build_node = partial(build_version_3_node, build_node=build_node)
    return header | unpack_tree(_get_model_tree(header), arrays, build_node)


def _get_model_tree(header: FieldValues) -> FieldValues:
    return {"model": header["model"], "seen": header["seen"]}


def _build_archive_entries(header: FieldValues, arrays: dict[str, np.ndarray]) -> FieldValues:
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **header}
    return {"header": np.array(json.dumps(header, default=_convert_to_json)), **arrays}


def _convert_to_json(value: object) -> object:
    """Convert a NumPy scalar or an array-like to Python scalars and lists."""
    array = np.asarray(value)
    if array.dtype.kind not in "biufU":
        raise UnserializableError(f"{value!r} cannot be saved: it is not JSON serializable.")
    return array.tolist()


def _describe_target(target: ModelFileTarget) -> str:
    """Return a name for error messages. A file object's name may hold credentials, so omit it."""
    return str(parse_location(target)) if isinstance(target, _LOCATION_TYPES) else "The file"


def _require_binary_file(file: BinaryIO) -> BinaryIO:
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") or hasattr(file, "write")):
        raise TypeError(
            f"path must be a path, a URL or a file open in binary mode, got {type(file).__name__}."
        )
    return file


def _open_seekable(target: ModelFileTarget) -> BinaryIO:
    if not isinstance(target, _LOCATION_TYPES):
        return io.BytesIO(_require_binary_file(target).read())
    if isinstance(location := parse_location(target), Path):
        return location.open("rb")
    with open_for_reading(location) as file:
        return io.BytesIO(file.read())


def _read_archive(path: ModelFileTarget) -> tuple[FieldValues, dict[str, np.ndarray]]:
    """Return the parsed header and the arrays by name."""
    error_prefix = f"{_describe_target(path)} is not a gpu_anomaly model file"
    with _open_seekable(path) as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                assert archive.zip is not None
                size = sum(member.file_size for member in archive.zip.infolist())
                file_size = file.seek(0, os.SEEK_END)
                max_size = _UNCOMPRESSED_ALLOWANCE_BYTES + _MAX_COMPRESSION_RATIO * file_size
                if size > max_size:
                    raise ValueError(
                        f"uncompressed size must be at most {max_size:,} bytes, got {size:,}"
                    )
                header = json.loads(str(archive["header"]))
                if not isinstance(header, dict) or header.get("format") != FORMAT_NAME:
                    raise ValueError(f"header must be an object with format {FORMAT_NAME!r}")
                is_supported = header.get("version") in range(1, FORMAT_VERSION + 1)
                names = [name for name in archive.files if is_supported and name != "header"]
                arrays = {name: np.asarray(archive[name]) for name in names}
        except KeyError:
            raise ModelFileError(f"{error_prefix}: it has no header.") from None
        except (
            ValueError,
            EOFError,
            OSError,
            RuntimeError,
            MemoryError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ModelFileError(f"{error_prefix}, or is truncated or damaged: {error}") from error
    if not is_supported:
        raise ModelFileError(
            f"{_describe_target(path)} has format version {header.get('version')}, but this "
            f"release reads up to {FORMAT_VERSION}. If it was saved by a newer release, upgrade "
            "gpu_anomaly."
        )
    return header, arrays
