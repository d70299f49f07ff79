"""Detect the number format of a column, and parse its cells as numbers.

A cell's value depends only on the cell and its column's number format. The patterns are valid in
both Python's `re` and Arrow's RE2.

Like its delimiter, the number format is a property of each file, because the next export may use
another locale. In-memory frames are always parsed with the model's number formats.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.preprocessing.arrow_types import is_numeric_type, is_string_type
from gpu_anomaly.preprocessing.missing_tokens import MISSING_TOKENS
from gpu_anomaly.utils.frozen import FrozenState

SPACE_CHARACTERS = " \u00a0\u202f\u2009"
MINUS_CHARACTERS = "-\u2212\u2013"
_GROUPING_CHARACTERS = SPACE_CHARACTERS + "'\u2019"
_CURRENCY_CHARACTERS = "$¢£¤¥\u20a0-\u20bf\uffe5"
_OPTIONAL_SYMBOL_PATTERN = f"[{SPACE_CHARACTERS}]*[{_CURRENCY_CHARACTERS}%]?[{SPACE_CHARACTERS}]*"

_CAST_PROBE_SIZE = 256  # a failing cast is slow, so this many cells are tried first
_NO_INVALID_OFFSETS = np.zeros(0, int)
_AMBIGUOUS_COMMA_PATTERN = "^[^0-9.,]*[0-9]{1,3},[0-9]{3}[^0-9.,]*$"

CellErrorFactory = Callable[[int, str, str], ValueError]
"""Builds an error that locates a cell, from a row offset, a column name and a message."""

_DECIMAL_MARK_SAMPLE_SIZE = 2000
_UNIT_SAMPLE_SIZE = 100
# Fraction of that sample that must share a unit. Cells with another unit are then invalid.
_MIN_UNIT_FRACTION = 0.9
# Number of cells that must require the other mark to override the model's for ambiguous cells.
_MIN_VOTES_TO_OVERRIDE = 3
# More cells such as 1.278, with no other fractions, suggest a thousands separator.
_MAX_AMBIGUOUS_CELLS = 4
# Maps equivalent numbers to one template. 0 is kept, because a leading 0 rules out thousands.
_DIGIT_NORMALIZATION = str.maketrans("23456789", "1" * 8)
_AMBIGUOUS_MARK = ""
_CONVENTIONAL_SENTINEL = -999  # assumed in any column, because a fit finds sentinels after parsing


def _build_number_pattern(decimal: str, thousands: str) -> str:
    group = f"[{thousands}{_GROUPING_CHARACTERS}]"
    integer = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    mantissa = f"(?:{integer}(?:[{decimal}][0-9]+|[.]?)|[{decimal}][0-9]+)"
    body = f"{mantissa}(?:(?:[eE][-+]?|D[-+])[0-9]+)?"
    symbol = _OPTIONAL_SYMBOL_PATTERN
    sign = f"[{MINUS_CHARACTERS}+]"
    amount = f"{symbol}{body}{symbol}"
    signed = f"{sign}?{amount}|{symbol}{sign}{body}{symbol}|{amount}[{MINUS_CHARACTERS}]{symbol}"
    return f'^(?:{signed}|{symbol}[(]{amount}[)]{symbol}|{amount}[CD][Rr]|="{sign}?{amount}")$'


NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
"""The number pattern for each decimal mark. It accepts digit grouping, a currency symbol or %,
a sign, parentheses, CR or DR, and the ="..." formula that prevents spreadsheet conversion."""
ANY_NUMBER_PATTERN = f"{NUMBER_PATTERNS['.']}|{NUMBER_PATTERNS[',']}"
NEGATIVE_PATTERN = f"^[^0-9]*[{MINUS_CHARACTERS}(]|[{MINUS_CHARACTERS}][^0-9]*$|D[Rr]$"
DECORATION_PATTERN = f"^[^0-9.,]+|[^0-9]+$|[{_GROUPING_CHARACTERS}]"

CREDIT_PATTERN = "C[Rr]$"
DEBIT_PATTERN = "D[Rr]$"
CURRENCY_PATTERN = f"[{_CURRENCY_CHARACTERS}]"
INFINITY_PATTERN = "(?i)^[-+]?(?:inf|infinity|∞)$"

_ISO_CURRENCY_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN"
_UNIT_PREFIX_PATTERN = _ISO_CURRENCY_CODES + r"|'|[^\0-\x7f]|[A-Z]{1,2}[$]|(?:kr|Rs)[.]?"
# A single letter without a space is rarely a unit: 10k, 5G and 12B are not 10, 5 and 12.
_UNIT_SUFFIX_PATTERN = (
    r"'|(?:\s+[^\W\d]|\s*(?:°|[^\W\d]{2}|[^\W\d]/|[^\0-\x7f]|[VWAgs]))[\w/°·^]{0,8}[.]?"
)
_AFFIXED_NUMBER_REGEX = re.compile(
    rf"(?:[{MINUS_CHARACTERS}]?({_UNIT_PREFIX_PATTERN}))?\s*(.*?[0-9][).]?)((?:{_UNIT_SUFFIX_PATTERN})?)"
)
_ANY_NUMBER_REGEX = re.compile(ANY_NUMBER_PATTERN)


def is_number_text(cell: str) -> bool:
    return len(cell) < 400 and _ANY_NUMBER_REGEX.match(cell.strip()) is not None


@lru_cache(4096)
def find_decimal_marks(cell: str) -> str:
    """Return the decimal marks under which `cell` is a valid number: "", ".", "," or ".,"."""
    return "".join(
        mark for mark in ".," if len(cell) < 400 and re.match(NUMBER_PATTERNS[mark], cell.strip())
    )


def find_affixes(cell: str) -> tuple[str, str] | None:
    """Return the prefix and suffix of a number (USD 12, 3.99 bar, '1'), or None if invalid."""
    if is_number_text(cell):
        return "", ""
    match = _AFFIXED_NUMBER_REGEX.fullmatch(cell.strip()) if len(cell) < 60 else None
    return (match[1] or "", match[3].strip()) if match and is_number_text(match[2]) else None


class ParsedNumbers(NamedTuple):
    values: np.ndarray
    """float64 of shape (n_rows,), with NaN for missing and invalid cells."""
    invalid_offsets: np.ndarray
    """The offsets of the cells that are neither numbers nor missing."""


@dataclass(frozen=True, kw_only=True)
class NumberFormat(FrozenState):
    """The text format of a numeric column: decimal mark, unit, currencies and credit sign."""

    decimal_mark: str = "."
    """The decimal mark."""
    mark_confirmed: bool = False
    """Whether the data or the user confirmed the mark. If not, 1,234 is ambiguous and invalid."""
    prefix: str = ""
    suffix: str = ""
    """The unit before and after the number. It is optional in each cell."""
    currency_symbols: str = ""
    """The currency symbols seen in training. If empty, any symbol is accepted."""
    credit_sign: int = 0
    """The sign of an amount marked CR, or 0 if the column had neither CR nor DR."""
    is_fitted: bool = True
    """False if the model stores no format, as for a matrix. It is inferred if parsing fails."""

    def check_consistency(self) -> None:
        if self.decimal_mark not in (".", ","):
            raise ValueError(f"the decimal mark must be '.' or ',', got {self.decimal_mark!r}")

    def parse(self, cells: pa.Array, missing: tuple[str, ...] = ()) -> ParsedNumbers:
        """Parse `cells`. Durations become seconds, and the tokens in `missing` become NaN."""
        data_type = cells.type
        if pa.types.is_dictionary(data_type):
            return self.parse(cells.dictionary_decode(), missing)
        if is_string_type(data_type):
            return self._parse_strings(cells.cast(pa.string()), missing)
        if pa.types.is_duration(data_type):
            seconds = cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
            return ParsedNumbers(seconds, _NO_INVALID_OFFSETS)
        if is_numeric_type(data_type):
            return ParsedNumbers(to_float64_array(cells), _NO_INVALID_OFFSETS)
        return ParsedNumbers(
            np.full(len(cells), np.nan), np.flatnonzero(to_numpy_mask(cells.is_valid()))
        )

    def describe_parse_error(self, cell: object) -> str:
        """Return the error message for a cell that `parse` reported as invalid."""
        text = str(cell)[:60]
        affixes = find_affixes(text)
        cell_unit = "".join(affixes or ()) or "".join(re.findall(CURRENCY_PATTERN, text))
        column_unit = self.prefix + self.suffix or self.currency_symbols
        if (
            affixes
            and cell_unit
            and column_unit
            and cell_unit not in column_unit.split()
            and cell_unit != column_unit
        ):
            return (
                f"{text!r} is in {cell_unit}, but the column is in {column_unit}. Convert it first."
            )
        message = f"{text!r} is not a finite number"
        if is_number_text(text) and ("." in text or "," in text):
            message += (
                f" with the decimal mark {self.decimal_mark!r} that the column uses (--decimal)"
            )
        return (
            f"{message}. Correct it, pass --missing={text.strip()!r} if it denotes a missing "
            "value, or fit without the column (--exclude)."
        )

    def strip_unit(self, cells: pa.Array) -> pa.Array:
        """Remove the unit from whitespace-trimmed strings."""
        if not self.prefix + self.suffix:
            return cells
        sign = f"([{MINUS_CHARACTERS}]?)"
        space = f"[{SPACE_CHARACTERS}]*"
        number = "(.*[0-9][).]?)"
        prefix, suffix = re.escape(self.prefix), re.escape(self.suffix)
        pattern = f"^{sign}{prefix}{space}{number}{space}{suffix}$"
        return pc.replace_substring_regex(cells, pattern, r"\1\2")

    def _parse_strings(self, cells: pa.Array, missing: tuple[str, ...]) -> ParsedNumbers:
        if (values := self._try_direct_cast(cells, missing)) is not None:
            return ParsedNumbers(values, _NO_INVALID_OFFSETS)
        cells = self.strip_unit(nullify_missing_tokens(pc.utf8_trim_whitespace(cells), missing))
        valid = self._match_valid(cells)
        numbers = pc.if_else(valid, cells, None)
        digits = pc.replace_substring_regex(numbers, DECORATION_PATTERN, "")
        digits = pc.replace_substring(digits, "D", "E")  # Fortran's exponent
        thousands_separator = "," if self.decimal_mark == "." else "."
        values = self._cast_to_float(pc.replace_substring(digits, thousands_separator, ""))
        invalid = to_numpy_mask(pc.invert(valid))
        if invalid.any():
            infinite = to_numpy_mask(pc.match_substring_regex(cells, INFINITY_PATTERN))
            values = np.where(infinite, np.inf, values)
            invalid = invalid & ~infinite
        negative = to_numpy_mask(pc.match_substring_regex(cells, NEGATIVE_PATTERN))
        if self.credit_sign <= 0 and may_contain_characters(cells, "C"):
            negative = negative | to_numpy_mask(pc.match_substring_regex(cells, CREDIT_PATTERN))
        values = np.where(negative, -values, values)
        percent = to_numpy_mask(pc.match_substring(cells, "%"))
        return ParsedNumbers(np.where(percent, values / 100, values), np.flatnonzero(invalid))

    def _try_direct_cast(self, cells: pa.Array, missing: tuple[str, ...]) -> np.ndarray | None:
        """Fast path for unformatted numbers and missing values. Returns None if it fails."""
        if self.decimal_mark == "," and may_contain_characters(cells, "."):
            return None
        for has_missing in (False, True):
            with suppress(pa.ArrowInvalid):
                if len(cells) > _CAST_PROBE_SIZE:
                    probe = cells[:_CAST_PROBE_SIZE]
                    self._cast_to_float(
                        nullify_missing_tokens(probe, missing) if has_missing else probe
                    )
                return self._cast_to_float(
                    nullify_missing_tokens(cells, missing) if has_missing else cells
                )
        return None

    def _match_valid(self, cells: pa.Array) -> pa.Array:
        ambiguous_patterns = []
        if not self.mark_confirmed and self.decimal_mark == ".":
            ambiguous_patterns.append(_AMBIGUOUS_COMMA_PATTERN)
        if not self.credit_sign:  # CR is then negative, so the sign of DR is ambiguous
            ambiguous_patterns.append(DEBIT_PATTERN)
        valid = pc.match_substring_regex(cells, NUMBER_PATTERNS[self.decimal_mark])
        if ambiguous_patterns:
            valid = pc.and_not(valid, pc.match_substring_regex(cells, "|".join(ambiguous_patterns)))
        if self.currency_symbols:
            has_currency = pc.match_substring_regex(cells, CURRENCY_PATTERN)
            has_known_currency = pc.match_substring_regex(cells, f"[{self.currency_symbols}]")
            valid = pc.and_not(valid, pc.and_not(has_currency, has_known_currency))
        return valid

    def _cast_to_float(self, cells: pa.Array) -> np.ndarray:
        return to_float64_array(
            cells if self.decimal_mark == "." else pc.replace_substring(cells, ",", ".")
        )


def may_contain_characters(cells: pa.Array, characters: str) -> bool:
    """Search the string buffer for any of the ASCII `characters`. False positives are possible."""
    _, offsets, data = cells.buffers()
    if data is None or not len(cells):
        return False
    boundaries = np.frombuffer(offsets, np.int32 if cells.type == pa.string() else np.int64)
    text = data[boundaries[cells.offset] : boundaries[cells.offset + len(cells)]].to_pybytes()
    return any(byte in text for byte in characters.encode())


def to_numpy_mask(flags: pa.Array) -> np.ndarray:
    """Convert an Arrow boolean array to NumPy, with False for null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def nullify_missing_tokens(cells: pa.Array, missing: tuple[str, ...]) -> pa.Array:
    """Replace the built-in missing-value tokens and those in `missing` with null."""
    is_missing = pc.is_in(cells, _build_missing_token_array(missing))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


def parse_sentinels(missing: Sequence[str]) -> tuple[float, ...]:
    """Return the values in `missing` that are numbers, as floats."""
    sentinels = []
    for value in missing:
        with suppress(ValueError):
            sentinels.append(float(value.replace(",", ".")))
    return tuple(sentinels)


@lru_cache(64)
def _build_missing_token_array(missing: tuple[str, ...]) -> pa.Array:
    finite = {token for token in MISSING_TOKENS if not re.match(INFINITY_PATTERN, token)}
    return pa.array(sorted(finite | {value.strip() for value in missing}))


def to_float64_array(cells: pa.Array) -> np.ndarray:
    if cells.type != pa.float64():
        cells = cells.cast(pa.float64(), safe=False)
    return cells.to_numpy(zero_copy_only=False)


class NumberFormatDetector:
    """Infer the `NumberFormat` of each column of `batch`.

    `decimal` sets the decimal mark of all columns. Without it, a column has the mark that its cells
    require. If they are ambiguous, as 1,234 is, the other columns determine it, then the model's
    format. If it is still ambiguous, an error asks for `decimal`.

    `fitted_formats` are the model's formats. Their units and credit signs are kept, so a cell with
    another unit is invalid. `sentinels` are the model's, by column name. They are no evidence of
    the magnitude of a column's values.
    """

    def __init__(
        self,
        batch: pa.RecordBatch,
        build_error: CellErrorFactory,
        missing: tuple[str, ...] = (),
        decimal: str | None = None,
        fitted_formats: Mapping[str, NumberFormat] | None = None,
        sentinels: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ',', got {decimal!r}.")
        self.batch = batch
        self.build_error = build_error
        self.missing = missing
        self.decimal = decimal
        self.fitted_formats = fitted_formats or {}
        self.sentinels = sentinels or {}
        self.ambiguous_columns: list[str] = []
        """The columns with cells such as 1.278 whose point was assumed to be a decimal mark."""
        self._table_votes: dict[str | None, tuple[str | None, int]] = {}
        self._column_analyses: dict[str, tuple[NumberFormat, pa.Array, Counter[str]]] = {}

    def parse(self, name: str) -> ParsedNumbers:
        return self.infer_format(name).parse(self.batch.column(name), self.missing)

    def infer_format(self, name: str) -> NumberFormat:
        fitted = self.fitted_formats.get(name)
        if not is_string_type(self.batch.column(name).type):
            return fitted or NumberFormat(
                decimal_mark=self.decimal or ".", mark_confirmed=bool(self.decimal)
            )
        inferred, cells, votes = self._analyze_column(name)
        mark = self.decimal or self._infer_decimal_mark(name, cells, votes, fitted)
        inferred = replace(inferred, decimal_mark=mark or ".", mark_confirmed=bool(mark))
        inferred = replace(
            inferred,
            credit_sign=(fitted and fitted.credit_sign) or _infer_credit_sign(inferred, cells),
        )
        if fitted and fitted.prefix + fitted.suffix:
            inferred = replace(inferred, prefix=fitted.prefix, suffix=fitted.suffix)
        return replace(inferred, currency_symbols=fitted.currency_symbols) if fitted else inferred

    def _analyze_column(self, name: str) -> tuple[NumberFormat, pa.Array, Counter[str]]:
        """Return a column's unit, its cells without the unit, and their decimal mark votes."""
        if name not in self._column_analyses:
            cells = pc.utf8_trim_whitespace(self.batch.column(name).cast(pa.string()))
            cells = nullify_missing_tokens(cells, self.missing).drop_null()
            unit = _infer_unit(cells)
            numbers = unit.strip_unit(cells)
            self._column_analyses[name] = unit, numbers, _count_decimal_mark_votes(numbers)
        return self._column_analyses[name]

    def _vote_across_columns(self, fitted_mark: str | None) -> tuple[str | None, int]:
        """Return the mark that most columns require, and the number of cells that require it.

        Columns for which the model has a mark other than `fitted_mark` do not vote.
        """
        if fitted_mark not in self._table_votes:
            text_names = [field.name for field in self.batch.schema if is_string_type(field.type)]
            voting_names = [
                name
                for name in text_names
                if name not in self.fitted_formats
                or self.fitted_formats[name].decimal_mark == fitted_mark
            ]
            votes = [self._analyze_column(name)[2] for name in voting_names]
            mark = _get_majority_mark(Counter(map(_get_majority_mark, votes)))
            vote_count = sum(column_votes[mark] for column_votes in votes) if mark else 0
            self._table_votes[fitted_mark] = mark, vote_count
        return self._table_votes[fitted_mark]

    def _infer_decimal_mark(
        self, name: str, cells: pa.Array, votes: Counter[str], fitted: NumberFormat | None
    ) -> str | None:
        min_votes = _MIN_VOTES_TO_OVERRIDE if fitted and votes[_AMBIGUOUS_MARK] else 1
        column_mark = _get_majority_mark(votes)
        if column_mark and (
            votes[column_mark] >= min_votes or (fitted and column_mark == fitted.decimal_mark)
        ):
            return column_mark
        mark, vote_count = self._vote_across_columns(fitted.decimal_mark if fitted else None)
        if vote_count < min_votes:
            mark = fitted.decimal_mark if fitted and fitted.mark_confirmed else None
        if votes[_AMBIGUOUS_MARK] and not mark:
            self._check_unambiguous(name, ",")
            self.ambiguous_columns.append(name)
        # 1.278 is a fraction if the whole column has that format, but next to 814 it may be 1278.
        has_many_ambiguous = votes[_AMBIGUOUS_MARK] > (_MAX_AMBIGUOUS_CELLS if mark else 0)
        if has_many_ambiguous and self._has_three_digit_value(name, cells):
            self._check_unambiguous(name, mark or ".")
        return mark

    def _has_three_digit_value(self, name: str, cells: pa.Array) -> bool:
        """Return whether a cell is a three-digit integer that is not a sentinel."""
        integers = pc.unique(cells.filter(pc.match_substring_regex(cells, "^-?[0-9]{3}$")))
        sentinels = {_CONVENTIONAL_SENTINEL, *self.sentinels.get(name, ())}
        return any(int(cell) not in sentinels for cell in integers.to_pylist())

    def _check_unambiguous(self, name: str, mark: str) -> None:
        cells = self.batch.column(name).cast(pa.string())
        is_ambiguous = to_numpy_mask(pc.match_substring_regex(cells, f"[0-9][{mark}][0-9]{{3}}"))
        if is_ambiguous.any():
            offset = int(is_ambiguous.argmax())
            problem = f"the mark in {cells[offset].as_py()!r} may be for decimals or thousands."
            advice = "Specify the decimal mark with --decimal=, or --decimal=."
            raise self.build_error(offset, name, f"{problem} {advice}")


def _infer_unit(cells: pa.Array) -> NumberFormat:
    """Infer the affixes from the first cells, and the currency symbols from all cells."""
    first_cells = [cell for cell in cells[:_UNIT_SAMPLE_SIZE].to_pylist() if cell != "0"]
    unit_counts = Counter(map(find_affixes, first_cells))
    unit, count = max(unit_counts.items(), key=itemgetter(1), default=(None, 0))
    prefix, suffix = unit if unit and count >= _MIN_UNIT_FRACTION * len(first_cells) else ("", "")
    buffer = cells.buffers()[2]
    decoded = "" if buffer is None or unit is None else buffer.to_pybytes().decode(errors="ignore")
    symbols = (
        () if decoded.isascii() and "$" not in decoded else re.findall(CURRENCY_PATTERN, decoded)
    )
    return NumberFormat(
        prefix=prefix, suffix=suffix, currency_symbols="".join(sorted(set(symbols)))
    )


def _count_decimal_mark_votes(cells: pa.Array) -> Counter[str]:
    """Count the cells that require each mark. Cells valid with both count as `_AMBIGUOUS_MARK`."""
    votes: Counter[str] = Counter()
    if may_contain_characters(cells, ".,"):
        marked = cells.filter(pc.or_(*(pc.match_substring(cells, mark) for mark in ".,")))
        sample = marked[:_DECIMAL_MARK_SAMPLE_SIZE].to_pylist()
        text = "\0".join(sample).translate(_DIGIT_NORMALIZATION)
        for template, count in Counter(text.split("\0")).items():
            if template and (marks := find_decimal_marks(template)):
                votes[marks if len(marks) == 1 else _AMBIGUOUS_MARK] += count
    return votes


def _get_majority_mark(votes: Counter[str] | Counter[str | None]) -> str | None:
    if votes["."] == votes[","]:
        return None
    return "." if votes["."] > votes[","] else ","


def _infer_credit_sign(number_format: NumberFormat, cells: pa.Array) -> int:
    """Return the sign of CR amounts: -1 if other amounts are positive, else 1; 0 without CR/DR."""
    if not may_contain_characters(cells, "Rr"):
        return 0
    is_credit = to_numpy_mask(pc.match_substring_regex(cells, CREDIT_PATTERN))
    if not is_credit.any():
        return int(pc.match_substring_regex(cells, DEBIT_PATTERN).true_count > 0)
    other_values = replace(number_format, credit_sign=1).parse(cells.filter(~is_credit)).values
    return -1 if np.any(other_values > 0) else 1
