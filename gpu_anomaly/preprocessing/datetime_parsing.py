"""Parse dates and times to seconds since 1970, and validate periods and time zones."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.preprocessing.number_parsing import to_float64_array
from gpu_anomaly.preprocessing.time_order import DAY, HOUR
from gpu_anomaly.utils.typing import Array

TIME_OF_DAY_FORMATS = ("time of day", "hour", "hhmm", "hhmmss")
"""The time-of-day formats. The last three are numeric, and apply only with a date column."""
_UNIX_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_UNIX_EPOCH_EXCEL_SERIAL = 25_569
MONTH_ABBREVIATIONS = (
    "jan",
    "feb",
    "mar",
    "apr",
    "may",
    "jun",
    "jul",
    "aug",
    "sep",
    "oct",
    "nov",
    "dec",
)
_MONTH_PATTERN = f"(?:{'|'.join(MONTH_ABBREVIATIONS)})[a-z]*[.]?"
# A date whose separators contain spaces must have a year from 1900 to 2099.
_SPACED_SEPARATOR_PATTERN = "(?: ?[-/.] | +)"
_DATE_PATTERN = (
    f"(?:19|20)[0-9]{{2}}(?:{_SPACED_SEPARATOR_PATTERN}[0-9]{{1,2}}){{2}}[.]?"
    f"|(?:[0-9]{{1,2}}{_SPACED_SEPARATOR_PATTERN}){{2}}(?:19|20)[0-9]{{2}}"
    "|[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/][0-9]{1,2}[-/](?:[0-9]{2}){1,2}"
    "|[0-9]{1,2}[.] ?[0-9]{1,2}[.] ?[0-9]{4}|[0-9]{2}[.][0-9]{2}[.][0-9]{2}"
    f"|[0-9]{{1,2}}[.]?[-/ ]?{_MONTH_PATTERN}[-/ ,]*(?:[0-9]{{2}}){{1,2}}"
    f"|{_MONTH_PATTERN}[- ]+[0-9]{{1,2}}[-, ]+[0-9]{{4}}"
    f"|[0-9]{{4}}[-/ ]{_MONTH_PATTERN}[-/ ][0-9]{{1,2}}"
    "|[12][0-9]{3}[01][0-9][0-3][0-9]|[12][0-9]{3}-[01][0-9]"
)
# Valid in both Python's `re` and Arrow's RE2. Each group has few distinct values, so the groups
# are parsed separately and summed.
_TIMESTAMP_PATTERN = (
    rf"(?i)^\s*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>{_DATE_PATTERN})"
    r"(?:[ T_,:-]+(?P<clock>[0-9]{1,2}(?:[: ][0-9]{1,2}|[.-][0-9]{2}){1,2}"
    r"|[0-9]{4}(?:[0-9]{2})?)"
    r"(?P<fraction>[.,:][0-9]+)?\s?(?P<meridiem>[ap][.]?m[.]?)?)?"
    r"\s?(?P<zone>z|(?:utc|gmt)?[-+][0-9]{1,2}:?(?:[0-9]{2})?|[a-z]{2,3}t|utc)?\s*$"
)
_TIMESTAMP_REGEX = re.compile(_TIMESTAMP_PATTERN)
_CLOCK_TIME_PATTERN = r"[0-9]{1,2}:[0-9:.]+(?: ?[ap]m)?"
# Rewrites to the standard field order: year last (ctime), time first, and redundant tokens.
_TIMESTAMP_REWRITES = {
    rf"(?i)^(.*[a-z] +[0-9]+) ({_CLOCK_TIME_PATTERN}(?: [a-z]+)?) ([0-9]{{4}})\s*$": r"\1 \3 \2",
    rf"(?i)^\s*({_CLOCK_TIME_PATTERN}),? ({_DATE_PATTERN})\s*$": r"\2 \1",
    r"(?i)^dt#| at | uhr$": " ",
    r"([-+][0-9]{4}) [A-Z]+$": r"\1",
}
SHORT_DATE_PATTERN = re.compile(r"\s*[0-9]{2}([-/.][0-9]{2}){2}(?![0-9])")

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("ms", "millisecond"), 0.001),
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), HOUR),
    **dict.fromkeys(("d", "day"), DAY),
    **dict.fromkeys(("w", "week"), 7 * DAY),
}
_DURATION_NUMBER_PATTERN = r"[0-9]+(?:\.[0-9]+)?"
_DURATION_UNIT_PATTERN = "|".join(sorted(_SECONDS_PER_UNIT, key=len, reverse=True))
_DURATION_TERM_PATTERN = rf"\s*({_DURATION_NUMBER_PATTERN})\s*({_DURATION_UNIT_PATTERN})s?"


def to_seconds_of_week(seconds: np.ndarray) -> np.ndarray:
    """Return the seconds since Monday 00:00. The Unix epoch was a Thursday."""
    return (seconds + 3 * int(DAY)) % (7 * int(DAY))


def decode_time_array(cells: pa.Array) -> pa.Array:
    """Combine chunks, decode a dictionary, and cast any string type to `pa.string()`."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def parse_float_or_nan(value: Any) -> float:
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return np.nan


def _parse_yyyymmdd(values: np.ndarray) -> np.ndarray:
    """Convert numbers of the form yyyymmdd[hhmm[ss]] to seconds, with NaN if invalid."""
    digits = np.where((values >= 19e6) & (values < 22e12) & (values % 1 == 0), values, 0)
    digits = np.select([digits < 1e8, digits < 1e12], [digits * 1e6, digits * 100], digits)
    days, time_digits = np.divmod(digits, 1e6)
    unique_days, indices = np.unique(days, return_inverse=True)
    midnights = np.array(
        [
            _parse_date_text(f"{day:08.0f}", False) if 19e6 < day < 22e6 else np.nan
            for day in unique_days
        ]
    )
    return midnights[indices] + _parse_hhmmss(time_digits)


def _parse_hhmmss(digits: Array) -> np.ndarray:
    hours, minutes, seconds = digits // 1e4, digits // 100 % 100, digits % 100
    valid = (digits >= 0) & (digits <= 24e4) & (minutes < 60) & (seconds < 60)
    return np.where(valid, hours * HOUR + minutes * 60 + seconds, np.nan)


NUMERIC_DATE_FORMATS: dict[str, Callable[[Array], Array]] = {
    "yyyymmdd": _parse_yyyymmdd,
    "epoch seconds": lambda values: values,
    "epoch milliseconds": lambda values: values / 1e3,
    "epoch microseconds": lambda values: values / 1e6,
    "epoch nanoseconds": lambda values: values / 1e9,
    "Excel serial": lambda values: np.round((values - _UNIX_EPOCH_EXCEL_SERIAL) * DAY, 3),
}
NUMERIC_TIME_PARSERS = NUMERIC_DATE_FORMATS | {
    "count": lambda values: values,
    "hour": lambda values: values * HOUR,
}
NUMERIC_TIME_PARSERS |= {
    "hhmm": lambda values: _parse_hhmmss(values * 100),
    "hhmmss": _parse_hhmmss,
}
# A later file may use another epoch unit, so the unit is inferred from each value's magnitude.
NUMERIC_TIME_PARSERS |= {
    time_format: lambda values: values / 1e3 ** sum(values > size for size in (1e11, 1e14, 1e17))
    for time_format in NUMERIC_DATE_FORMATS
    if time_format.startswith("epoch")
}


@lru_cache(4096)
def _parse_date_text(text: str, day_first: bool) -> float:
    """Return the date's midnight in seconds since the epoch, or NaN if the date is invalid."""
    fields = re.findall("[0-9]+", text)
    if month_match := re.search("[a-z]{3}", text.lower()):
        fields = fields if len(fields[0]) == 4 else fields[::-1]
        fields.insert(1, str(MONTH_ABBREVIATIONS.index(month_match[0]) + 1))
    elif len(fields) == 1:
        fields = [text[:4], text[4:6], text[6:]]
    elif len(fields) == 3 and len(fields[0]) < 4:
        fields = fields[::-1] if day_first else [fields[2], fields[0], fields[1]]
    try:
        year, month, day = [*map(int, fields), 1][:3]
        year += 0 if year > 99 else 1900 if year > 68 else 2000
        return (date(year, month, day).toordinal() - _UNIX_EPOCH_ORDINAL) * DAY
    except ValueError:
        return np.nan


def _parse_clock_time(text: str) -> float:
    hours, minutes, seconds = [*map(int, re.findall("[0-9]{1,2}", text)), 0, 0, 0][:3]
    valid = hours <= 24 and minutes < 60 and seconds <= 60
    return hours * HOUR + minutes * 60 + seconds if valid else np.nan


def _parse_second_fraction(text: str) -> float:
    return float("0." + text[1:])


def _parse_meridiem(text: str) -> float:
    return {"a": 0.0, "p": DAY / 2}.get(text[:1].lower(), np.nan)


def _parse_utc_offset(text: str) -> float:
    """Return the UTC offset in seconds. NaN if absent or an ambiguous abbreviation such as CST."""
    if match := re.search("([-+])([0-9]{1,2}?):?([0-9]{2})?$", text):
        sign, hours, minutes = match.groups("0")
        return float(f"{sign}1") * (int(hours) * HOUR + int(minutes) * 60)
    return 0.0 if text.lower() in ("z", "utc", "gmt") else np.nan


def parse_timestamp(text: str, day_first: bool) -> tuple[float, float]:
    """Return the local seconds since the epoch and the UTC offset of `text`, or NaN for each."""
    if not (match := _TIMESTAMP_REGEX.match(text)):
        for pattern, replacement in _TIMESTAMP_REWRITES.items():
            text = re.sub(pattern, replacement, text[:100])
        if not (match := _TIMESTAMP_REGEX.match(text)):
            return np.nan, np.nan
    day, clock_time, fraction, meridiem, zone = match.groups("")
    seconds = (
        _parse_clock_time(clock_time) % (DAY / 2) + _parse_meridiem(meridiem)
        if meridiem
        else _parse_clock_time(clock_time)
    )
    return _parse_date_text(day, day_first) + seconds + _parse_second_fraction(
        fraction
    ), _parse_utc_offset(zone)


def _map_unique_cells(cells: pa.Array, function: Callable[[Any], float]) -> np.ndarray:
    """Apply `function` once per distinct cell and broadcast the results. Null gives NaN."""
    encoded = cells.dictionary_encode()
    results = np.array([*map(function, encoded.dictionary.to_pylist()), np.nan])
    return results[encoded.indices.fill_null(-1).to_numpy()]


def _to_epoch_seconds(timestamps: pa.Array) -> np.ndarray:
    microseconds = timestamps.cast(
        pa.timestamp("us", getattr(timestamps.type, "tz", None)), safe=False
    )
    return to_float64_array(microseconds.cast(pa.int64())) / 1e6


def parse_times(
    cells: pa.Array, time_format: str, day_first: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Parse a column of dates or times.

    Parameters
    ----------
    cells : pyarrow.Array of shape (n_rows,)
        Strings, numbers or Arrow temporal values. Temporal values ignore `time_format`.
    time_format : str
        "stamp", "yy-mm-dd", "time of day" or a key of `NUMERIC_TIME_PARSERS`. "count" is any number
        that increases with time, and "hour" is the hour of the day.
    day_first : bool, default=False
        Whether 03/04/2024 is 3 April.

    Returns
    -------
    local_seconds : ndarray of shape (n_rows,)
        Wall-clock seconds since the epoch, with NaN for missing and invalid cells.
    utc_offsets : ndarray of shape (n_rows,)
        Seconds ahead of UTC, with NaN where the offset is unknown.
    """
    cells = decode_time_array(cells)
    data_type, all_nan = cells.type, np.full(len(cells), np.nan)
    if pa.types.is_timestamp(data_type) and data_type.tz:
        local_seconds = _to_epoch_seconds(pc.local_timestamp(cells))
        return local_seconds, np.round(local_seconds - _to_epoch_seconds(cells))
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return _to_epoch_seconds(cells), all_nan
    if pa.types.is_time(data_type):
        return to_float64_array(cells.cast(pa.time64("ns")).cast(pa.int64())) / 1e9, all_nan
    if pa.types.is_duration(data_type):
        return to_float64_array(cells.cast(pa.duration("ns")).cast(pa.int64())) / 1e9, all_nan
    if time_format in NUMERIC_TIME_PARSERS:
        try:
            numbers = to_float64_array(cells)
        except pa.ArrowInvalid:
            numbers = _map_unique_cells(cells, parse_float_or_nan)
        if data_type != pa.string() or not np.isnan(numbers).all():
            return NUMERIC_TIME_PARSERS[time_format](numbers), all_nan
    if data_type != pa.string():
        return all_nan, all_nan
    if time_format == "time of day":
        cells = pc.binary_join_element_wise("1970-01-01", cells, " ")
    if time_format == "yy-mm-dd":
        cells = pc.replace_substring_regex(cells, r"^\s*([0-9]{2}[-/.])", r"20\1")
    with suppress(pa.ArrowInvalid):  # fast path: ISO 8601 without a time zone
        return _to_epoch_seconds(cells.cast(pa.timestamp("us"))), all_nan
    if (fields := pc.extract_regex(cells, _TIMESTAMP_PATTERN)).null_count > cells.null_count:
        for pattern, replacement in _TIMESTAMP_REWRITES.items():
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        fields = pc.extract_regex(cells, _TIMESTAMP_PATTERN)
    day, clock_time, fraction, meridiem, zone = fields.flatten()
    seconds, meridiem_offsets = (
        _map_unique_cells(clock_time, _parse_clock_time),
        _map_unique_cells(meridiem, _parse_meridiem),
    )
    seconds = np.where(np.isnan(meridiem_offsets), seconds, seconds % (DAY / 2) + meridiem_offsets)
    days = _map_unique_cells(day, lambda text: _parse_date_text(text, day_first))
    return days + seconds + _map_unique_cells(fraction, _parse_second_fraction), _map_unique_cells(
        zone, _parse_utc_offset
    )


def parse_time_scalar(value: Any, time_format: str, day_first: bool = False) -> tuple[float, float]:
    """Apply `parse_times` to one Python value, without the overhead of building an array."""
    if time_format == "yy-mm-dd":
        time_format = "stamp"
        value = f"20{value.strip()}" if SHORT_DATE_PATTERN.match(str(value)) else value
    if isinstance(value, str) and (
        time_format in ("stamp", "time of day") or np.isnan(parse_float_or_nan(value))
    ):
        return parse_timestamp(
            f"1970-01-01 {value}" if time_format == "time of day" else value, day_first
        )
    if isinstance(value, datetime) and value == value:
        utc_offset = value.utcoffset()
        local_seconds = (
            value.toordinal() - _UNIX_EPOCH_ORDINAL
        ) * DAY + _get_seconds_since_midnight(value.time())
        return local_seconds, np.nan if utc_offset is None else utc_offset.total_seconds()
    if isinstance(value, str | int | float) and time_format not in (
        "stamp",
        "time of day",
        "yyyymmdd",
    ):
        return float(NUMERIC_TIME_PARSERS[time_format](parse_float_or_nan(value))), np.nan
    seconds, utc_offsets = parse_times(pa.array([value], from_pandas=True), time_format, day_first)
    return float(seconds[0]), float(utc_offsets[0])


def _get_seconds_since_midnight(clock_time: time) -> float:
    return (
        clock_time.hour * HOUR
        + clock_time.minute * 60
        + clock_time.second
        + clock_time.microsecond / 1e6
    )


class Period(NamedTuple):
    """A seasonal period in rows or in seconds. If both are 0, periods are inferred from data."""

    rows: float = 0.0
    seconds: float = 0.0


def parse_period(value: object) -> Period | None:
    """Parse "auto", a row count or a duration. None, which disables seasonality, returns None."""
    if value is None:
        return None
    period = Period()
    if isinstance(value, timedelta | np.timedelta64):
        period = Period(seconds=np.timedelta64(value, "us") / np.timedelta64(1, "s"))
    elif isinstance(value, Real):
        period = Period(rows=float(value))
    elif value == "auto":
        return period
    elif isinstance(value, str) and re.fullmatch(_DURATION_NUMBER_PATTERN, value):
        period = Period(rows=float(value))
    elif (
        isinstance(value, str)
        and "M" not in value
        and re.fullmatch(f"(?i)({_DURATION_TERM_PATTERN})+", value)
    ):
        terms = re.findall(_DURATION_TERM_PATTERN, value.lower())
        period = Period(
            seconds=sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms)
        )
    if not (2 <= period.rows < np.inf or period.seconds > 0):
        raise ValueError(
            'period must be "auto", None, a row count of at least 2, or a duration such as '
            f'"250min", got {value!r}.'
        )
    return period


def check_time_zone(time_zone: object) -> None:
    try:
        if not (isinstance(time_zone, str) and time_zone):
            raise pa.ArrowInvalid
        pc.local_timestamp(pa.array([0], pa.timestamp("s", time_zone)))
    except pa.ArrowInvalid:
        raise ValueError(
            f'time_zone must be a zone name such as "Europe/Berlin", got {time_zone!r}.'
        ) from None
