"""Expand input paths, URLs, directories and glob patterns into the files to read."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from gpu_anomaly.io.byte_streams import InputFile
from gpu_anomaly.io.writers import STDIO_PATH, require_committed
from gpu_anomaly.utils.filesystem import (
    Location,
    LocationLike,
    get_file_size,
    glob_locations,
    list_files,
    parse_location,
)
from gpu_anomaly.utils.s3 import S3Url

InputPaths = LocationLike | Sequence[LocationLike]

AUXILIARY_FILE_PATTERN = (
    r"(?i)(^|/)(_|\.[^./]|(readme|licen[cs]e)(\.txt)?$)|\.(md|pdf|html?|names)$"
)
"""Matches the non-table files that accompany tables in a directory or a zip archive."""
_NATURAL_SORT_DIGITS = 20  # The width of a 64-bit counter.


def parse_locations(paths: InputPaths) -> list[Location]:
    return list(
        map(parse_location, [paths] if isinstance(paths, str | os.PathLike | S3Url) else paths)
    )


def expand_patterns(paths: InputPaths) -> list[Location]:
    """Replace each glob pattern by its matches, since not every shell does so."""
    locations: list[Location] = []
    for path in parse_locations(paths):
        locations += sorted(glob_locations(path), key=_get_natural_sort_key) or [path]
    return list(dict.fromkeys(locations))


def list_input_files(locations: Sequence[Location], encoding: str | None) -> list[InputFile]:
    files = []
    for path in locations:
        if path != STDIO_PATH and path.is_dir():
            files += [InputFile(file, encoding, size) for file, size in _list_table_files(path)]
        elif isinstance(path, S3Url) or (path != STDIO_PATH and path.is_file()):
            files.append(InputFile(path, encoding, get_file_size(path)))
        else:
            files.append(_open_piped_input(path, encoding))
    return files


def _list_table_files(directory: Location) -> list[tuple[Location, int]]:
    sizes = list_files(directory)
    require_committed(directory, sizes)
    depth = len(directory.parts)
    table_files = [
        file
        for file in sizes
        if not re.search(AUXILIARY_FILE_PATTERN, "/".join(file.parts[depth:]))
    ]
    if not table_files:
        raise ValueError(f"The directory {directory} contains no table.")
    return [(file, sizes[file]) for file in sorted(table_files, key=_get_natural_sort_key)]


def _open_piped_input(path: Path, encoding: str | None) -> InputFile:
    file = InputFile(Path("standard input") if path == STDIO_PATH else path, encoding)
    file.origin = None
    if path == STDIO_PATH:
        file.spool(sys.stdin.buffer)
    else:
        with path.open("rb") as stream:
            file.spool(stream)
    return file


def _get_natural_sort_key(path: Location) -> str:
    """Zero-pad the numbers in `path`, so that part.10 sorts after part.9."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(_NATURAL_SORT_DIGITS), str(path))
