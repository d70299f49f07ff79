"""Validate output paths before any work starts, so that no write fails late or destroys data."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import pyarrow.parquet as pq

from gpu_anomaly.io.input_paths import InputPaths, expand_patterns
from gpu_anomaly.io.writers import (
    PARQUET_SUFFIXES,
    STDIO_PATH,
    is_result_file,
    require_no_unrelated_tables,
)
from gpu_anomaly.utils.filesystem import (
    FileKind,
    Location,
    LocationLike,
    get_file_size,
    is_within,
    open_for_reading,
    parse_location,
    require_replaceable,
)
from gpu_anomaly.utils.s3 import S3Url

_TABLE_SUFFIXES = (".csv", *PARQUET_SUFFIXES)
_INCIDENT_HEADER_BYTES = 4096


def is_directory_output(output: LocationLike) -> bool:
    """Return whether `output` ends in a slash, or is an existing directory with no table suffix."""
    location = parse_location(output)
    if isinstance(output, str):
        name = output.rpartition("?")[0] if getattr(location, "options", "") else output
        if name.endswith(("/", os.sep)):
            return True
    return location.suffix.lower() not in _TABLE_SUFFIXES and location.is_dir()


def check_output_suffix(output: LocationLike, allow_directory: bool = True) -> None:
    """Check that the name of an output determines its format.

    Parameters
    ----------
    output : str or path-like
        Output path or URL. "-" is the standard output.
    allow_directory : bool, default=True
        Whether a directory of Parquet files is accepted.

    Raises
    ------
    ValueError
        If `output` is neither an accepted directory nor a .csv, .parquet or .pq file.
    """
    path = parse_location(output)
    if allow_directory and is_directory_output(output):
        return
    if path != STDIO_PATH and path.suffix.lower() not in _TABLE_SUFFIXES:
        suffixes = ".csv or .parquet"
        if allow_directory:
            suffixes += ", or in / for a directory"
        raise ValueError(f"The output must end in {suffixes}, got {path}.")


def check_destinations(
    outputs: Sequence[LocationLike | None],
    inputs: Sequence[InputPaths | None],
    *,
    model: LocationLike | None = None,
    report: LocationLike | None = None,
    incidents: LocationLike | None = None,
) -> None:
    """Check that all outputs can be written without losing data.

    Each output must have a writable location, differ from the other outputs, not overlap an input,
    and replace only a file of its own type.

    Parameters
    ----------
    outputs : sequence of str, path-like or None
        Output tables, as files or directories. None entries are ignored.
    inputs : sequence
        Input paths, URLs or glob patterns, or sequences of them. None entries are ignored.
    model, report, incidents : str or path-like, optional
        Output paths of the model file, the HTML report and the incident table.

    Raises
    ------
    ValueError
        If an output fails a check.
    """
    reserved_paths = [
        path for paths in inputs if paths is not None for path in expand_patterns(paths)
    ]
    directories = [
        parse_location(output) for output in outputs if output and is_directory_output(output)
    ]
    for directory in directories:
        _check_output_directory(directory, reserved_paths)
    files = [
        (parse_location(output_path), _get_table_file_kind(parse_location(output_path)))
        for output_path in (*outputs, incidents)
        if output_path
    ]
    files += [(parse_location(model), FileKind.MODEL)] if model else []
    files += [(parse_location(report), FileKind.HTML)] if report else []
    for path, kind in files:
        if path in directories and kind is None:
            continue
        _require_no_overlap(path, reserved_paths)
        if path != STDIO_PATH:
            _check_output_file(path, kind, directories)
            reserved_paths.append(path)
    if incidents and (path := parse_location(incidents)).is_file() and get_file_size(path):
        _require_incident_table(path)


def _get_table_file_kind(path: Location) -> FileKind | None:
    kinds = dict.fromkeys(PARQUET_SUFFIXES, FileKind.PARQUET) | {".csv": FileKind.TEXT}
    return kinds.get(path.suffix.lower())


def _check_output_file(
    path: Location, kind: FileKind | None, directories: Sequence[Location]
) -> None:
    if isinstance(path, S3Url):
        path.require_bucket()
    has_parent = (
        isinstance(path, S3Url) or path.resolve().parent.is_dir() or path.parent in directories
    )
    if path.is_dir() or not has_parent:
        raise ValueError(f"Cannot write {path}: it is a directory, or its parent does not exist.")
    if kind is not None:
        require_replaceable(path, kind)
    if kind in (FileKind.TEXT, FileKind.PARQUET) and any(
        is_within(path, parent) for parent in directories
    ):
        raise ValueError(
            f"{path} would be read as part of the output. Write it to another directory."
        )


def _check_output_directory(directory: Location, inputs: Sequence[Location]) -> None:
    _require_no_overlap(directory, inputs)
    for other in inputs:
        if is_within(other, directory) and (other.is_dir() or is_result_file(other)):
            raise ValueError(
                f"Writing {directory} would overwrite or alter {other}. "
                "Choose another output directory."
            )
    if isinstance(directory, S3Url):
        directory.require_bucket()
    if directory.is_file() or not (
        isinstance(directory, S3Url) or directory.resolve().parent.is_dir()
    ):
        raise ValueError(f"Cannot write {directory}/: it is a file, or its parent does not exist.")
    require_no_unrelated_tables(directory)


def _require_no_overlap(output: Location, reserved_paths: Sequence[Location]) -> None:
    """Raise ValueError if `output` is one of `reserved_paths`, under any name, or is below one."""
    output_stat = _stat_file(output, sys.stdout)
    for other in reserved_paths:
        other_stat = output_stat and _stat_file(other, sys.stdin)
        is_same_file = (
            output_stat
            and other_stat
            and stat.S_ISREG(other_stat.st_mode)
            and os.path.samestat(output_stat, other_stat)
        )
        if is_same_file or (STDIO_PATH not in (output, other) and is_within(output, other)):
            output_name = "the standard output" if output == STDIO_PATH else output
            other_name = "the standard input" if other == STDIO_PATH else other
            raise ValueError(
                f"Writing {output_name} would overwrite or alter {other_name}. "
                "Choose another output path."
            )


def _stat_file(path: Location, stream: TextIO) -> os.stat_result | None:
    """Stat a local `path`. For "-", stat `stream`, which a shell may have redirected to a file."""
    if isinstance(path, Path):
        with suppress(OSError, ValueError, AttributeError):
            return os.fstat(stream.fileno()) if path == STDIO_PATH else path.stat()
    return None


def _require_incident_table(path: Location) -> None:
    """Raise ValueError unless `path` is an incident table.

    The incident and data paths are easy to swap on the command line.
    """
    with open_for_reading(path) as file:
        is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
        names = str(
            pq.read_schema(file).names if is_parquet else file.readline(_INCIDENT_HEADER_BYTES)
        )
    if "peak_score" not in names:
        raise ValueError(
            f"Writing incidents to {path} would overwrite another table. "
            "Choose another output path, or delete that file first."
        )
