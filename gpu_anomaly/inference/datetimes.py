"""Infer whether a column holds dates or times, and in which format."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.inference.column_names import is_hour_name, tokenize_name
from gpu_anomaly.preprocessing.arrow_types import is_real_number_type
from gpu_anomaly.preprocessing.datetime_parsing import (
    NUMERIC_DATE_FORMATS,
    NUMERIC_TIME_PARSERS,
    SHORT_DATE_PATTERN,
    decode_time_array,
    parse_float_or_nan,
    parse_times,
    parse_timestamp,
)
from gpu_anomaly.preprocessing.missing_tokens import MISSING_TOKENS
from gpu_anomaly.preprocessing.time_order import DAY

_TIME_FORMAT_SAMPLE_SIZE = 300
_MIN_NUMERIC_DATE = 20_000  # the year 1954 as an Excel serial date
_TIME_OF_DAY_PATTERN = re.compile(
    r"(?i)\s*([01]?[0-9]|2[0-4])(:[0-5][0-9]|(:[0-5]?[0-9]){2})([.,][0-9]+)?\s?([ap]m)?\s*"
)
# Ambiguous: 3:1 can also be the score of a match.
_UNPADDED_TIME_PATTERN = re.compile(r"\s*([01]?[0-9]|2[0-4]):[0-5]?[0-9]\s*")
_DOTTED_TIME_PATTERN = re.compile(r"\s*([01]?[0-9]|2[0-4])([.][0-5][0-9]){2}\s*")
_TIME_NAME_TOKENS = {
    *("t", "ts", "dt", "time", "timestamp", "stamp", "date", "datetime", "day", "epoch", "unix"),
    *("unixtime", "utc", "at", "when", "created", "updated", "zeit", "zeitstempel", "uhrzeit"),
    *("datum", "fecha", "hora", "heure", "horodatage", "tijd", "tid"),
}
_TIME_UNIT_TOKENS = {"s", "sec", "secs", "seconds", "ms", "millis", "us", "ns", "min", "h", "local"}
_DURATION_NAME_TOKENS = {
    *("elapsed", "duration", "delta", "diff", "total", "avg", "mean", "response", "wait", "cpu"),
    *("since", "per", "idle", "spent", "amount", "count", "bytes"),
}


def is_time_name(name: str) -> bool:
    """Return whether `name` denotes only a time: true for "Time (s)", false for "lap_time"."""
    tokens = set(tokenize_name(name))
    return bool(tokens & _TIME_NAME_TOKENS) and tokens <= _TIME_NAME_TOKENS | _TIME_UNIT_TOKENS


def infer_time_format(
    name: str,
    cells: pa.Array,
    *,
    is_declared: bool = False,
    allow_numeric_time_of_day: bool = False,
) -> str | None:
    """Infer the time format of a column of a table or a log.

    Parameters
    ----------
    name : str
    cells : pyarrow.Array
    is_declared : bool, default=False
        Whether the user declared it a time column, so that a date needs no evidence from `name`.
    allow_numeric_time_of_day : bool, default=False
        Whether to detect "hhmm", "hhmmss" and "hour", which a log adds to a date column.

    Returns
    -------
    str or None
        A format of `parse_times`, or None if the column holds neither dates nor times.
    """
    time_format = _infer_standalone_format("time" if is_declared else name, cells)
    if time_format is None and allow_numeric_time_of_day:
        return _infer_numeric_time_of_day_format(name, cells)
    return time_format


def _infer_standalone_format(name: str, cells: pa.Array) -> str | None:
    """Return "stamp", "yy-mm-dd", "time of day", a key of `NUMERIC_DATE_FORMATS`, or None."""
    cells = decode_time_array(cells).drop_null()
    data_type = cells.type
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return "stamp"
    if pa.types.is_time(data_type):
        return "time of day"
    stride = len(cells) // _TIME_FORMAT_SAMPLE_SIZE + 1
    if is_real_number_type(data_type):
        numbers = cells.to_numpy(zero_copy_only=False)[::stride].astype(np.float64)
        return _infer_numeric_date_format(name, numbers[np.isfinite(numbers)])
    if data_type != pa.string():
        return None
    texts = [text for text in cells[::stride].to_pylist() if text.strip() not in MISSING_TOKENS]
    numbers = np.array([parse_float_or_nan(text) for text in texts])
    if np.isfinite(numbers).sum() > len(texts) / 2:
        return _infer_numeric_date_format(name, numbers[np.isfinite(numbers)])

    def holds_for_most(predicate: Callable[[str], object]) -> bool:
        return sum(bool(predicate(text)) for text in texts) > 0.9 * len(texts)

    if not set(tokenize_name(name)) & _DURATION_NAME_TOKENS and (
        holds_for_most(_TIME_OF_DAY_PATTERN.fullmatch)
        or (is_time_name(name) and holds_for_most(_UNPADDED_TIME_PATTERN.fullmatch))
        or (holds_for_most(_DOTTED_TIME_PATTERN.fullmatch) and not holds_for_most(_is_timestamp))
    ):
        return "time of day"
    if holds_for_most(SHORT_DATE_PATTERN.match) and _is_year_first(cells):
        return "yy-mm-dd"
    return "stamp" if holds_for_most(_is_timestamp) else None


def _is_year_first(cells: pa.Array) -> bool:
    """Return whether dates such as 25-03-04 start with the year.

    That interpretation must parse more cells than each alternative, or parse as many with a
    shorter time range and comparably regular intervals.
    """
    year_first = parse_times(cells, "yy-mm-dd")[0]
    for alternative in (parse_times(cells, "stamp", day_first)[0] for day_first in (False, True)):
        if extra_failures := np.isnan(year_first).sum() - np.isnan(alternative).sum():
            if extra_failures > 0:
                return False
        elif _compute_time_range(year_first) >= _compute_time_range(
            alternative
        ) or _compute_irregularity(year_first) > 3 * _compute_irregularity(alternative):
            return False
    return bool(np.isnan(year_first).mean() < 0.1)


def _compute_time_range(seconds: np.ndarray) -> float:
    return float(np.fmax.reduce(seconds) - np.fmin.reduce(seconds))


def _compute_irregularity(seconds: np.ndarray) -> float:
    """Return the ratio of the longest to the median interval between distinct times."""
    intervals = np.diff(np.unique(seconds[~np.isnan(seconds)]))
    return float(np.max(intervals) / np.median(intervals)) if len(intervals) else 1.0


def _is_timestamp(text: str) -> bool:
    return not all(np.isnan(parse_timestamp(text, day_first)[0]) for day_first in (False, True))


def _infer_numeric_time_of_day_format(name: str, cells: pa.Array) -> str | None:
    """Return "hhmm", "hhmmss" or "hour" for times such as 930, 93000 or 9, else None."""
    if (
        is_time_name(name)
        and np.fmax.reduce(numbers := parse_times(cells, "count")[0], initial=0) > 100
    ):
        for time_format in ("hhmm", "hhmmss"):
            if (np.isnan(NUMERIC_TIME_PARSERS[time_format](numbers)) == np.isnan(numbers)).all():
                return time_format
    return "hour" if is_hour_name(name) else None


def _infer_numeric_date_format(name: str, values: np.ndarray) -> str | None:
    if not len(values) or values.min() < _MIN_NUMERIC_DATE:
        return None
    tokens = set(tokenize_name(name))
    if tokens & _DURATION_NAME_TOKENS:
        return None
    has_time_token = bool(tokens & _TIME_NAME_TOKENS)
    has_date_name = is_time_name(name) or bool(tokens & {"date", "datetime", "timestamp", "datum"})
    steps = np.diff(values)
    is_monotonic = np.count_nonzero(steps) >= 10 and bool((steps >= 0).all() or (steps <= 0).all())
    for time_format, to_seconds in NUMERIC_DATE_FORMATS.items():
        with np.errstate(all="ignore"):
            years = 1970 + to_seconds(values) / (365.25 * DAY)
        if time_format == "yyyymmdd":  # serial numbers and amounts include invalid dates
            matches = (has_time_token or np.ptp(years) > 0.1) and (years > 1900).all()
            matches = matches and (has_time_token or len(np.unique(values)) >= 10)
        elif time_format == "Excel serial":
            matches = has_date_name and ((years > 1955) & (years < 2080)).all()
        else:
            min_year, max_year = (1980, 2100) if has_time_token else (2005, 2040)
            in_range = (years > min_year) & (years < max_year)
            matches = (has_time_token or is_monotonic) and in_range.all()
        if matches:
            return time_format
    return None


def is_day_first(name: str, cells: pa.Array, time_of_day: np.ndarray | float = 0) -> bool:
    """Return whether dates such as 03/04/2024 start with the day.

    The order that parses more cells is chosen, or else the one with much more regular intervals.
    `time_of_day` holds seconds to add to each date. Raises ValueError if the order is ambiguous.
    """
    if decode_time_array(cells).type != pa.string():
        return False
    candidates = [
        parse_times(cells, "stamp", day_first)[0] + time_of_day for day_first in (False, True)
    ]
    failure_counts = [np.isnan(seconds).sum() for seconds in candidates]
    if failure_counts[0] != failure_counts[1]:
        return bool(failure_counts[1] < failure_counts[0])
    matches = pc.extract_regex(
        decode_time_array(cells),
        r"^(?:\D*|.*:\d+\D*\s)(?P<date>[0-9]{1,2}[-/. ]+[0-9]{1,2}[-/. ]+[0-9]+)",
    )
    ambiguous = matches.flatten()[0].drop_null()
    if not len(ambiguous) or "." in ambiguous[0].as_py():
        return bool(len(ambiguous))  # dot-separated dates are day-first by convention
    irregularities = [_compute_irregularity(seconds) for seconds in candidates]
    if max(irregularities) > 3 * min(irregularities):
        return bool(irregularities[1] < irregularities[0])
    raise ValueError(
        f"The dates in {name!r}, such as {ambiguous[0].as_py()}, may have the day or the month "
        "first. Pass day_first=True or False (--day-first or --month-first)."
    )
