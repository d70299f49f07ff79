"""Category levels: canonical strings that are equal across file formats and frame libraries."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.preprocessing.arrow_types import to_string_array
from gpu_anomaly.preprocessing.missing_tokens import (
    MISSING_LEVEL_TOKENS,
)
from gpu_anomaly.utils.devices import CPU, get_device
from gpu_anomaly.utils.typing import Array

MISSING_LEVEL = ""
_BOOLEAN_LEVELS = {"true": "1", "false": "0"}
_INTEGER_LEVEL_PATTERN = re.compile(r"[+]?(-?(?:0|[1-9][0-9]*))(?:[.,]0*)?")
_DECIMAL_LEVEL_PATTERN = re.compile(
    r"[-+]?[0-9]{1,30}(?:[.,][0-9]*)?"
)  # excludes 1e5, often an identifier


def to_level(value: object) -> str:
    """Return the level of `value`. Text is stripped, and 1, 1.0, "1,0" and true all give "1"."""
    if isinstance(value, str):
        return _text_to_level(value)
    if value is None or value != value:
        return MISSING_LEVEL
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.7g}"  # float32 precision
    return _text_to_level(str(value))


@lru_cache(4096)
def _text_to_level(text: str) -> str:
    text = text.strip()
    if integer_match := _INTEGER_LEVEL_PATTERN.fullmatch(text):
        return integer_match[1]
    return _BOOLEAN_LEVELS.get(text.lower()) or normalize("NFC", text)  # macOS writes NFD


def is_missing_token(level: str) -> bool:
    return level in MISSING_LEVEL_TOKENS


def normalize_level(level: str) -> str:
    """Normalize case, whitespace and number format: a1 equals A1, and 1.10 equals 1.1."""
    if not _DECIMAL_LEVEL_PATTERN.fullmatch(level):
        return " ".join(level.casefold().split())  # also replaces no-break spaces
    if level.lstrip("+-").isdecimal():
        return str(int(level))
    return to_level(float(level.replace(",", ".")))


class LevelEncoder:
    """Map a level to its integer code.

    A level that is not in `codes` matches after `normalize_level`, unless several levels of `codes`
    have the same normalized form.
    """

    def __init__(self, codes: Mapping[str, int], missing_code: int, unseen_code: int) -> None:
        self.codes = {MISSING_LEVEL: missing_code, **codes}
        self.unseen_code = unseen_code
        variant_counts = Counter(map(normalize_level, codes))
        self.normalized_codes = {
            key: code
            for level, code in codes.items()
            if variant_counts[key := normalize_level(level)] == 1
        }

    def __call__(self, level: str) -> int:
        if level in self.codes:
            return self.codes[level]
        if is_missing_token(level):
            return self.codes[MISSING_LEVEL]
        return self.normalized_codes.get(normalize_level(level), self.unseen_code)


def to_levels(values: Collection[object], missing: tuple[str, ...] = ()) -> list[str]:
    """Return the level of each value, with the empty string for the values in `missing`."""
    levels = list(map(to_level, values))
    if not missing:
        return levels
    missing_levels = _normalize_missing_values(missing)
    return [
        MISSING_LEVEL if normalize_level(level) in missing_levels else level for level in levels
    ]


@lru_cache(64)
def _normalize_missing_values(missing: tuple[str, ...]) -> set[str]:
    return {normalize_level(to_level(value)) for value in missing}


def factorize_levels(
    cells: pa.Array, missing: tuple[str, ...] = ()
) -> tuple[list[str], np.ndarray]:
    """Return a list of levels, possibly with duplicates, and each cell's int32 index into it."""
    if pa.types.is_null(cells.type):
        return [MISSING_LEVEL], np.zeros(len(cells), np.int32)
    if isinstance(cells.type, pa.BaseExtensionType):
        cells = to_string_array(cells)
    encoded = pc.dictionary_encode(cells)
    levels = to_levels(encoded.dictionary.to_pylist(), missing)
    indices = encoded.indices.cast(pa.int32())
    if indices.null_count:
        indices = indices.fill_null(len(levels))
    return [*levels, MISSING_LEVEL], indices.to_numpy()


def count_level_occurrences(levels: list[str], indices: Array) -> Counter[str]:
    """Count the occurrences of each level in `indices`, on the device that holds them."""
    device = get_device(indices)
    if device is CPU:
        index_counts = np.bincount(indices)
        unique_indices = np.arange(len(index_counts))
    else:
        unique_indices, index_counts = map(device.get, device.xp.unique_counts(indices))
    counts: Counter[str] = Counter()
    for index, count in zip(unique_indices.tolist(), index_counts.tolist(), strict=True):
        counts[levels[index]] += count
    return +counts
