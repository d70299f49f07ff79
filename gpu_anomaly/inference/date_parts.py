"""Find the columns that repeat a part of the date, such as the year or the month."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpu_anomaly.inference.column_names import tokenize_name
from gpu_anomaly.inference.profiling import ColumnProfile
from gpu_anomaly.preprocessing.categories import MISSING_LEVEL
from gpu_anomaly.preprocessing.columns import SkippedColumn
from gpu_anomaly.preprocessing.datetime_parsing import MONTH_ABBREVIATIONS, parse_times
from gpu_anomaly.preprocessing.time_order import DAY

_DATE_PART_RANGES = {
    **dict.fromkeys(("year", "yr", "yyyy"), (1900, 2100)),
    **dict.fromkeys(("month", "mnth", "mon", "mo"), (1, 12)),
    "quarter": (1, 4),
    **dict.fromkeys(("period", "ym", "yyyymm"), (190001, 210012)),
    "week": (1, 53),
    "day": (1, 366),
}
"""The inclusive range of valid values for each name token that denotes a date part."""
_MIN_DATE_PART_AGREEMENT = 0.99  # fraction of rows in which a column must equal a date part


def build_date_part_columns(names: Iterable[str]) -> dict[str, SkippedColumn]:
    return {name: SkippedColumn(name=name, why="part of the date") for name in names}


def find_date_parts_by_name(
    profiles: Sequence[ColumnProfile], dates: Sequence[ColumnProfile]
) -> list[str]:
    """Return the names of date-part columns, such as year and month.

    They occur together, have long constant runs, or are determined by one of `dates`. A single
    column with none of these properties, such as a car's model year, is a measurement.
    """
    candidates = [profile for profile in profiles if _is_date_part_candidate(profile)]
    if len({_get_date_part_token(profile) for profile in candidates}) > 1:
        return [profile.name for profile in candidates]
    return [
        profile.name
        for profile in candidates
        if _has_long_runs(profile) or any(_is_determined_by_date(profile, date) for date in dates)
    ]


def _get_date_part_token(profile: ColumnProfile) -> str | None:
    """Return the date part in the name: "month" for order_month, and "day" for day_of_month."""
    tokens = tokenize_name(profile.name)
    if {"per", "since", "a"} & set(tokens) or not tokens:
        return None
    token = tokens[tokens.index("of") - 1] if "of" in tokens else tokens[-1]
    is_date_part = token in _DATE_PART_RANGES and (token == "week" or "week" not in tokens)
    return token if is_date_part else None


def _is_date_part_candidate(profile: ColumnProfile) -> bool:
    if not (token := _get_date_part_token(profile)):
        return False
    if profile.n_distinct > 1 and profile.has_contiguous_values and _has_long_runs(profile):
        return True  # in any format, such as 2031Q2 or 203106
    if not profile.is_numeric:
        prefixes = {level[:3].lower() for level in profile.counts} - {MISSING_LEVEL}
        return prefixes <= set(MONTH_ABBREVIATIONS)
    min_valid, max_valid = _DATE_PART_RANGES[token]
    values = profile.finite_values
    return profile.is_integer and min_valid <= values.min() <= values.max() <= max_valid


def _has_long_runs(profile: ColumnProfile) -> bool:
    """Return whether the value changes in under 10% of the rows. Shuffled, it changes in most."""
    return int(np.count_nonzero(np.diff(profile.value_codes))) < len(profile.value_codes) / 10


def _is_determined_by_date(profile: ColumnProfile, date: ColumnProfile) -> bool:
    """Return whether the column is constant within each day of `date`."""
    days = parse_times(date.cells, date.time_format or "count")[0] // DAY
    is_valid = ~np.isnan(days)
    pairs = np.unique([days[is_valid], profile.value_codes[is_valid]], axis=1)
    return pairs.shape[1] == len(np.unique(days[is_valid])) < is_valid.sum()


def find_date_parts_by_value(seconds: np.ndarray, columns: Mapping[str, np.ndarray]) -> list[str]:
    """Return the names of the `columns` that equal a part of the date in `seconds`."""
    rows = np.flatnonzero(np.abs(seconds) < DAY * 1e5)
    if not len(rows):
        return []
    timestamps = seconds[rows].astype("datetime64[s]")
    days, months, years = (timestamps.astype(f"datetime64[{unit}]") for unit in "DMY")
    year = years.astype(int) + 1970
    month = (months - years).astype(int) + 1
    quarter = (month + 2) // 3
    day_of_month = (days - months).astype(int) + 1
    day_of_year = (days - years).astype(int) + 1
    date_parts = [year, 100 * year + month]
    date_parts += [part for part in (month, quarter, day_of_month, day_of_year) if np.ptp(part)]
    return [
        name
        for name, values in columns.items()
        if any(np.mean(values[rows] == part) >= _MIN_DATE_PART_AGREEMENT for part in date_parts)
    ]
