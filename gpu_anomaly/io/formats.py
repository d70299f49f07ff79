"""Open a table. Its signature determines the format, as does a Parquet or JSON file suffix."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Collection, Sequence
from functools import partial
from math import ceil
from typing import IO

import pyarrow as pa

from gpu_anomaly.execution.workers import WorkerPool
from gpu_anomaly.io.byte_streams import Decompressor, InputFile
from gpu_anomaly.io.input_paths import (
    AUXILIARY_FILE_PATTERN,
    InputPaths,
    expand_patterns,
    list_input_files,
    parse_locations,
)
from gpu_anomaly.io.layout import find_table
from gpu_anomaly.io.multifile import (
    MultiFileSource,
    find_fixed_hive_keys,
    parse_hive_keys,
    require_matching_columns,
)
from gpu_anomaly.io.partitioning import are_files_shared, require_unchanged_file
from gpu_anomaly.io.readers import FeatherSource, JsonSource, NpySource, ParquetSource
from gpu_anomaly.io.source import TableSource
from gpu_anomaly.utils.filesystem import Location
from gpu_anomaly.utils.formatting import format_list

_MAX_FILES_PER_OPEN_TASK = 32  # Opening a single file is too little work for a task.
# For example a gzip in a zip. Bounded because an archive can contain itself.
_MAX_COMPRESSION_DEPTH = 3
_JSON_PREFIX_LENGTH = 100  # Characters within which the first key must start.
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")  # Non-empty and empty archives.
_UNSUPPORTED_FORMATS = {
    rb"(?i)\W*<(!doctype|html|table|\?xml)": "HTML or XML",
    rb"%PDF": "a PDF",
    rb"version https://git-lfs": "a Git LFS pointer",
}


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(pa.CompressedInputStream(stream, "zstd"))


def _open_zip_member(name: str, stream: IO[bytes]) -> IO[bytes]:
    return zipfile.ZipFile(stream).open(name)


_DECOMPRESSORS: dict[bytes, Decompressor] = {
    b"\x1f\x8b": gzip.open,
    b"BZh.1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\\x28\xb5/\xfd": _open_zstd,
}


def open_source(
    paths: InputPaths,
    *,
    header: bool | None = None,
    encoding: str | None = None,
    skip_lines: str | None = None,
    sheet: str | None = None,
    optional: Collection[str] = (),
    workers: WorkerPool | None = None,
) -> TableSource:
    """Open files, directories and glob patterns as one table.

    Parameters
    ----------
    paths : str, path-like or a sequence of them
        "-" is the standard input.
    header, encoding, skip_lines, sheet
        See `read_table`.
    optional : collection of str
        Columns, such as a label, that only some of the files need to have.
    workers : WorkerPool, optional
        If the workers can access the files, they open them and the source's `is_shared` is True.

    Returns
    -------
    TableSource
    """
    locations = expand_patterns(paths)
    files = list_input_files(locations, encoding)
    opener = partial(_open_file_source, header=header, skip_lines=skip_lines, sheet=sheet)
    is_shared = workers is not None and are_files_shared(files, workers)
    if workers is not None and is_shared:
        files_per_task = min(ceil(len(files) / workers.n_threads), _MAX_FILES_PER_OPEN_TASK)
        tasks = (
            files[start : start + files_per_task] for start in range(0, len(files), files_per_task)
        )
        sources = [
            file_source
            for opened_sources in workers.map(partial(_open_file_sources, opener), tasks)
            for file_source in opened_sources
        ]
    else:
        sources = list(map(opener, files))
    require_matching_columns(sources, optional)
    source = _combine_sources(sources, locations, paths)
    source.files = locations
    source.is_shared = is_shared
    return source


def _combine_sources(
    sources: Sequence[TableSource], locations: Sequence[Location], paths: InputPaths
) -> TableSource:
    """Return one source for all files, including the Hive key columns of their directories."""
    first = sources[0]
    hive_keys = [parse_hive_keys(file_source.file.path) for file_source in sources]
    is_single_file = len(sources) == 1 and first.file.path == locations[0]
    is_typed = first.has_header and not first.has_detected_layout
    if is_single_file and not (hive_keys[0] and is_typed):
        return first
    fixed_key_names = find_fixed_hive_keys(parse_locations(paths))
    if not first.has_header:  # Columns are matched by position.
        hive_keys = [
            {k: v for k, v in keys.items() if k not in fixed_key_names} for keys in hive_keys
        ]
    if len(sources) == 1 and not hive_keys[0]:
        return first
    name = locations[0]
    if len(locations) > 1:
        name = name.parent / f"{name.name} and {len(locations) - 1} more"
    return MultiFileSource(name, sources, hive_keys, fixed_key_names)


def _open_file_sources(
    opener: "partial[TableSource]", files: Sequence[InputFile]
) -> list[TableSource]:
    for file in files:
        require_unchanged_file(file)
    return list(map(opener, files))


def _open_file_source(
    file: InputFile, header: bool | None, skip_lines: str | None, sheet: str | None
) -> TableSource:
    """Add any decompressors to `file`, and select the reader by the decompressed signature."""
    for _ in range(_MAX_COMPRESSION_DEPTH):
        head = file.read_head()
        file.decompressors += [
            decompressor
            for signature, decompressor in _DECOMPRESSORS.items()
            if re.match(signature, head)
        ]
        if head.startswith(_XLS_SIGNATURE) or (
            head.startswith(_ZIP_SIGNATURES) and _is_workbook(file)
        ):
            return find_table(
                file, is_workbook=True, header=header, skip_lines=skip_lines, sheet=sheet
            )
    head = file.read_head()
    suffix = file.path.suffix.lower()
    if sheet is not None:
        raise ValueError(f"--sheet requires a workbook, but {file.path} is not one.")
    if head.startswith(b"PAR1\x15") or suffix in (".parquet", ".pq"):
        return ParquetSource(file)
    if head.startswith(b"ARROW1"):
        return FeatherSource(file)
    if head.startswith(b"\x93NUMPY"):
        return NpySource(file)
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, head):
            raise ValueError(
                f"{file.path} is {description}, not delimited text. Export the table as CSV."
            )
    with file.open_text() as text:
        prefix = text.read(_JSON_PREFIX_LENGTH)
    if re.match(r'\s*(\[\s*)?{\s*"', prefix) or suffix in (".json", ".jsonl", ".ndjson"):
        return JsonSource(file)
    return find_table(file, is_workbook=False, header=header, skip_lines=skip_lines)


def _is_workbook(file: InputFile) -> bool:
    """Return whether a zip archive is a workbook.

    Any other archive must contain exactly one table, and `file` is updated to read that member.
    """
    try:
        with zipfile.ZipFile(file.get_local_path()) as archive:
            names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
            is_encrypted = any(entry.flag_bits & 1 for entry in archive.infolist())
    except zipfile.BadZipFile:
        raise ValueError(
            f"{file.path} is a corrupt or truncated workbook or zip archive."
        ) from None
    if "content.xml" in names or any(name.startswith("xl/") for name in names):
        return True
    tables = [name for name in names if not re.search(AUXILIARY_FILE_PATTERN, name)]
    if len(tables) != 1 or is_encrypted:
        problem = (
            "is password-protected"
            if is_encrypted
            else f"contains {format_list(names, 5) or 'no files'}"
        )
        raise ValueError(f"{file.path} is a zip archive that {problem}. Extract the table first.")
    file.decompressors.append(partial(_open_zip_member, tables[0]))
    return False
