"""Date and time parsing for common log formats, checked against the standard library."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_anomaly.inference import datetimes
from gpu_anomaly.preprocessing import datetime_parsing

TIMESTAMPS = [datetime(2024, 3, 9, 22) + timedelta(minutes=97 * i) for i in range(120)]
FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y/%m/%d %H:%M",
    "%d/%m/%Y %H.%M.%S",
    "%d.%m.%Y %H:%M:%S,%f",
    "%d.%m.%y %H:%M",
    "%m/%d/%y %I:%M %p",
    "%m-%d-%Y %I:%M:%S%p",
    "%d-%b-%Y %H:%M:%S",
    "%B %d, %Y %H:%M",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%d/%b/%Y:%H:%M:%S +0000",
    "%Y%m%d_%H%M%S",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M",
]


def to_epoch_seconds(timestamps):
    return np.array([timestamp.replace(tzinfo=UTC).timestamp() for timestamp in timestamps])


def parse_array_and_scalars(cells, time_format, day_first=False):
    array_result = np.array(datetime_parsing.parse_times(cells, time_format, day_first))
    scalar_results = [
        datetime_parsing.parse_time_scalar(value, time_format, day_first)
        for value in cells.to_pylist()
    ]
    np.testing.assert_allclose(np.transpose(scalar_results), array_result, rtol=0, atol=1e-6)
    return array_result


@pytest.mark.parametrize("pattern", FORMATS)
def test_text_formats_are_inferred_and_parsed(pattern):
    cells = pa.array([timestamp.strftime(pattern) for timestamp in TIMESTAMPS] + [None, ""])
    time_format = datetimes.infer_time_format("x", cells[:-2]) or datetimes.infer_time_format(
        "time", cells
    )
    local_seconds, _ = parse_array_and_scalars(
        cells, time_format, datetimes.is_day_first("x", cells)
    )
    np.testing.assert_array_equal(local_seconds, [*to_epoch_seconds(TIMESTAMPS), np.nan, np.nan])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.datetimes(datetime(1970, 1, 1), datetime(2068, 1, 1)), st.sampled_from(FORMATS[:-2]))
def test_parsing_matches_strptime(timestamp, pattern):
    text = timestamp.strftime(pattern)
    local_seconds, _ = parse_array_and_scalars(pa.array([text]), "stamp", pattern.startswith("%d"))
    assert local_seconds[0] == pytest.approx(
        to_epoch_seconds([datetime.strptime(text, pattern)])[0], abs=1e-6
    )


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("name", "scale", "offset"),
    [
        ("ts", 1, 0),
        ("x", 1, 0),
        ("createdAt", 1e3, 0),
        ("time", 1e9, 0),
        ("Date", 1 / 86400, 25569),
    ],
)
def test_numeric_timestamps_are_inferred_and_parsed(name, scale, offset, as_text):
    values = to_epoch_seconds(TIMESTAMPS) * scale + offset
    cells = pa.array([f"{value:.9f}" for value in values] if as_text else values)
    local_seconds, _ = parse_array_and_scalars(cells, datetimes.infer_time_format(name, cells))
    np.testing.assert_allclose(local_seconds, to_epoch_seconds(TIMESTAMPS), rtol=0, atol=1e-3)


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kolkata"])
def test_utc_offsets_across_dst_transition(zone):
    local = [timestamp.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)) for timestamp in TIMESTAMPS]
    for cells in (
        local,
        [timestamp.isoformat() for timestamp in local],
        [f"{timestamp:%F %T %z}" for timestamp in local],
    ):
        local_seconds, offset = parse_array_and_scalars(pa.array(cells), "stamp")
        np.testing.assert_array_equal(local_seconds, to_epoch_seconds(local))
        np.testing.assert_array_equal(local_seconds - offset, to_epoch_seconds(TIMESTAMPS))


@pytest.mark.parametrize(
    "cells", [["18.00.00", "00.30.00"], ["6:00 PM", "12:30 am"], [time(18), time(0, 30)]]
)
def test_times_of_day_are_inferred_and_parsed(cells):
    assert datetimes.infer_time_format("x", pa.array(cells)) == "time of day"
    assert parse_array_and_scalars(pa.array(cells), "time of day")[0].tolist() == [64800, 1800]


def test_dates_are_inferred_and_parsed():
    days = [date(2024, 1, 1) + timedelta(i) for i in range(60)]
    for cells in (
        days,
        [int(f"{day:%Y%m%d}") for day in days],
        [f"{day:%d.%m.%y}" for day in days],
    ):
        time_format = datetimes.infer_time_format("x", pa.array(cells))
        local_seconds, _ = parse_array_and_scalars(pa.array(cells), time_format, day_first=True)
        np.testing.assert_array_equal(local_seconds, 1704067200 + 86400 * np.arange(60))


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("salary", RNG.integers(30_000, 60_000, 200)),
        ("response_time", RNG.integers(30_000, 60_000, 200)),
        ("lap_time", RNG.integers(30_000, 60_000, 200)),
        ("Time", RNG.integers(0, 172_000, 200)),
        ("bytes_in", RNG.integers(1.6e9, 1.7e9, 200)),
        ("revenue", RNG.integers(1.6e9, 1.7e9, 200)),
        ("price", RNG.integers(20_100_000, 20_240_000, 200)),
        ("order", np.arange(20_240_101, 20_240_121)),
        ("duration", ["01:30", "02:10"]),
        ("version", ["1.2.3", "1.10.2"]),
        ("address", ["10.0.0.1", "10.1.12.13"]),
        ("month", ["may", "march"]),
        ("date", [None, ""]),
        ("time", [True, False]),
        ("time", [timedelta(1)]),
        ("time", [np.nan, np.inf]),
    ],
)
def test_non_time_columns_have_no_time_format(name, cells):
    assert not datetimes.infer_time_format(name, pa.array(cells))


def test_day_first_is_inferred_or_reported_as_ambiguous():
    for pattern, expected in (("%d/%m/%Y %H:%M", True), ("%m/%d/%Y %H:%M", False)):
        texts = [
            timestamp.strftime(pattern) for timestamp in TIMESTAMPS[:30]
        ]  # all before the 13th
        assert datetimes.is_day_first("when", pa.array(texts)) is expected
        with pytest.raises(ValueError, match=r"'when'.*day or the month"):
            datetimes.is_day_first("when", pa.array(texts[2:12]))
