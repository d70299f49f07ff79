"""64-bit hashes of key values, so that a model does not need to store the values.

All spellings that normalize to one categorical level have the same hash. Model files hold these
hashes, so the hash functions must never change.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.preprocessing.arrow_types import is_string_type, to_string_array
from gpu_anomaly.preprocessing.missing_tokens import MISSING_LEVEL_TOKENS
from gpu_anomaly.preprocessing.number_parsing import parse_sentinels, to_numpy_mask
from gpu_anomaly.stats.sampling import hash_splitmix64
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array

NO_KEY = 0
"""The hash of a missing value."""

MAX_INTEGER_KEY = 1e18
"""Numbers of this magnitude or more may overflow int64, and are hashed as text."""

_INTEGER_PATTERN_TEMPLATE = r"^-?{}[0-9]{{0,17}}([.,]0*)?$|^0$"
_VALID_KEY_TOKENS = {"NA"}  # not treated as missing: it is also a region and a country code


def hash_numbers(values: Array, missing: tuple[str, ...]) -> Array:
    """Hash integers or floats to int64, on any device. A fractional part is truncated.

    NaN, the sentinels in `missing` and magnitudes of `MAX_INTEGER_KEY` or more give `NO_KEY`.
    """
    xp = get_device(values).xp
    is_valid = xp.abs(xp.astype(values, xp.float64)) < MAX_INTEGER_KEY
    for sentinel in parse_sentinels(missing):
        is_valid = is_valid & (xp.astype(values, xp.float64) != sentinel)
    hashes = hash_splitmix64(xp.astype(xp.where(is_valid, values, xp.zeros_like(values)), xp.int64))
    # One round of SplitMix64 is invertible and would reveal the key. The sum of two rounds is not.
    return xp.where(is_valid, hashes + hash_splitmix64(hashes), NO_KEY)


def hash_values(values: pa.Array, case_sensitive: bool, missing: tuple[str, ...]) -> np.ndarray:
    """Hash an Arrow array to int64, with `NO_KEY` for a missing value.

    Unless `case_sensitive`, "a1" and "A1" have the same hash, and so have "007" and "7".
    """
    data_type = values.type
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        extremes = pc.min_max(values).as_py().values()
        if all(abs(extreme or 0) < MAX_INTEGER_KEY for extreme in extremes):
            hashes = hash_numbers(values.fill_null(0).to_numpy(), missing)
            if values.null_count:
                return np.where(to_numpy_mask(values.is_valid()), hashes, NO_KEY)
            return hashes
    if not (is_string_type(data_type) or pa.types.is_dictionary(data_type)):
        values = to_string_array(values)
    encoded = pc.dictionary_encode(values)
    hashes = np.append(
        _hash_strings(to_string_array(encoded.dictionary), case_sensitive, missing), NO_KEY
    )
    return hashes[encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()]


def _hash_strings(texts: pa.Array, case_sensitive: bool, missing: tuple[str, ...]) -> np.ndarray:
    """Normalize and hash `texts`. A string that spells an integer gets that integer's hash."""
    texts = pc.utf8_trim_whitespace(texts.fill_null(""))
    tokens = pa.array(
        [*(MISSING_LEVEL_TOKENS - _VALID_KEY_TOKENS), *(token.strip() for token in missing)]
    )
    is_missing = to_numpy_mask(pc.is_in(texts, tokens))
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        # NFD, because Arrow releases differ in whether they can compose accents (NFC).
        texts = pc.utf8_normalize(pc.replace_substring(texts, "\u00a0", " "), "NFD")
    hashes = _hash_bytes(texts if case_sensitive else pc.utf8_lower(texts))
    integer_pattern = _INTEGER_PATTERN_TEMPLATE.format("[1-9]" if case_sensitive else "[0-9]")
    is_integer = to_numpy_mask(pc.match_substring_regex(texts, integer_pattern))
    if is_integer.any():
        digits = pc.replace_substring_regex(texts.filter(is_integer), "[.,].*", "")
        hashes[is_integer] = hash_numbers(digits.cast(pa.int64()).to_numpy(), missing)
    return np.where(is_missing, NO_KEY, hashes)


def _hash_bytes(texts: pa.Array) -> np.ndarray:
    """For each string, hash the sum of the hashes of its (byte index, byte) pairs."""
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[texts.offset :][: len(texts) + 1]
    offsets = offsets.astype(np.int64)
    byte_values = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    byte_indices = np.arange(offsets[0], offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    prefix_sums = np.append(0, np.cumsum(hash_splitmix64(byte_indices << 8 | byte_values)))
    return hash_splitmix64(np.diff(prefix_sums[offsets - offsets[0]]))
