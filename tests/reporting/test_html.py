"""The content of a table's HTML report."""

import base64
import re
from collections import Counter
from functools import reduce
from html import unescape

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_anomaly import GaussianDetector, TableDetector, report
from gpu_anomaly.io import read_table, score_table
from gpu_anomaly.results import context_columns
from gpu_anomaly.results.summary import ScoringSummary

UNSAFE_NAME = "<b>shop</b> & $x^$"
TIME_FORMATTERS = {
    "day first": lambda times: times.dt.strftime("%d/%m/%Y %H:%M"),
    "epoch": lambda times: times.astype("datetime64[s]").astype(int),
}


def make_sales(n_rows, seed):
    random = np.random.default_rng(seed)
    minutes = np.sort(random.integers(20 * 24 * 60, size=n_rows))
    return pd.DataFrame(
        {
            "order_id": np.arange(n_rows) + 70_000,
            "time": pd.Timestamp("2025-03-01") + pd.to_timedelta(minutes, "min"),
            "shop": random.choice(["north", "south", UNSAFE_NAME], n_rows),
            "amount": random.normal(50, 5, n_rows),
            "weight": random.normal(9, 1, n_rows),
        }
    )


def fit_model(train):
    return TableDetector(GaussianDetector(), by="shop").fit(train)


@pytest.fixture(scope="module")
def model():
    return fit_model(make_sales(1500, 0))


@pytest.fixture
def new_sales():
    frame = make_sales(900, 1)
    frame.loc[400, ["shop", "amount"]] = UNSAFE_NAME, 900
    frame.loc[500:520, "weight"] = 20
    return frame


def parse_table(heading, html):
    table = html.split(f"<h2>{heading}</h2>")[1].split("</table>")[0]
    rows = (re.findall("<t[dh][^>]*>(.*?)</t[dh]>", row) for row in table.split("<tr>")[1:])
    return [list(map(unescape, row)) for row in rows]


def get_flag_counts(summary):
    distribution = summary.aggregate.flag_distribution
    days = distribution.by_date.rebin(86_400)
    dates = pd.to_datetime(days.bin_starts, unit="s")
    return distribution.by_key[0].counts, dict(zip(dates, days.counts, strict=True))


def compute_expected_counts(model, frame):
    flagged = frame[model.predict(frame) == 1]
    return Counter(flagged["shop"]), Counter(flagged["time"].dt.floor("D"))


def test_page_identifies_top_rows_and_counts_flags(model, new_sales):
    html = report(model, new_sales).html
    header, top_row, *_ = parse_table("Highest-scoring rows", html)
    assert header == ["#", "order_id", "shop", "time", "row", "reasons"]
    assert top_row[:5] == ["1", "70400", UNSAFE_NAME, str(new_sales["time"][400]), "400"]
    assert top_row[5].startswith("amount = 900 ")
    flagged = model.annotate(new_sales).query("is_anomaly == 1")
    for heading, column in (("Flags by reason", "anomaly_top_feature"), ("Flags by shop", "shop")):
        table_rows = parse_table(heading, html)[1:]
        assert {label: int(count) for label, count, _ in table_rows} == Counter(flagged[column])
    by_day = re.search('alt="Flags by day" src="[^,]*,([^"]*)', html)[1]
    assert "09 Mar" in base64.b64decode(by_day).decode()
    assert "<b>" not in html
    assert "threshold" not in html


def test_inferred_keys_appear_in_page(rng):
    frame = make_sales(3000, 0).drop(columns="shop")
    customers = rng.integers(100, size=len(frame))
    frame["customer"] = [f"c{number}" for number in customers]
    frame["amount"] += 3 * customers
    train, new_sales = frame[:2500], frame[2500:].copy()
    new_sales.loc[new_sales["customer"] == "c1", "amount"] = 300  # typical for other customers
    html = report(TableDetector().fit(train), new_sales).html
    header, top_row, *_ = parse_table("Highest-scoring rows", html)
    assert header[:4] == ["#", "order_id", "customer", "time"]
    assert top_row[2] == "c1"
    count = str(sum(new_sales["customer"] == "c1"))
    assert parse_table("Flags by customer", html)[1][:2] == ["c1", count]


def test_flag_counts_match_pandas_for_dask_and_file_input(model, new_sales, tmp_path):
    shuffled = new_sales.sample(frac=1, random_state=0, ignore_index=True)
    shuffled.to_csv(tmp_path / "test.csv", index=False)
    for summary in (
        ScoringSummary.from_table(model, dd.from_pandas(shuffled, npartitions=5)),
        score_table(model, read_table(tmp_path / "test.csv")),
    ):
        assert get_flag_counts(summary) == compute_expected_counts(model, new_sales)
        assert summary.format_top_row_context()[0] == [
            "70400",
            UNSAFE_NAME,
            str(new_sales["time"][400]),
        ]


@pytest.mark.parametrize("time_format", ["day first", "epoch"])
def test_dates_are_parsed_with_fitted_format(new_sales, time_format):
    def format_times(frame):
        return frame.assign(time=TIME_FORMATTERS[time_format](frame["time"]))

    model = fit_model(format_times(make_sales(1500, 0)))
    early = new_sales[:500]  # all days are at most 12, so the field order must come from the fit
    flagged = early[model.predict(format_times(early)) == 1]
    summary = ScoringSummary.from_table(model, format_times(early))
    assert get_flag_counts(summary)[1] == Counter(flagged["time"].dt.floor("D"))
    assert re.match("2025-03-|../03/2025", summary.format_top_row_context()[0][-1])


def test_missing_ids_and_invalid_dates_are_tolerated(model, new_sales):
    summary = ScoringSummary.from_table(model, new_sales.drop(columns="order_id"))
    assert summary.context_columns.names == ("shop", "time")
    invalid_dates = new_sales.assign(time=new_sales["time"].astype(str))
    invalid_dates.loc[[400, 500], "time"] = "1970-01-01", "soon"
    assert "2 more have no date in this period" in report(model, invalid_dates).html


@given(st.lists(st.lists(st.integers(0, 30).map(lambda n: str(n * n // 99)))))
def test_key_counts_have_bounded_size_and_error(partitions):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context_columns, "MAX_COUNTED_KEY_VALUES", 3)
        counts = (context_columns.KeyFlagCounts(Counter(keys)) for keys in partitions)
        merged = reduce(
            context_columns.KeyFlagCounts.merge, counts, context_columns.KeyFlagCounts(Counter())
        )
    exact = sum(map(Counter, partitions), Counter())
    assert len(merged.counts) <= 3
    assert merged.max_error <= exact.total() / 4
    assert all(0 <= count - merged.counts[key] <= merged.max_error for key, count in exact.items())


def test_date_counts_are_bounded_and_independent_of_partitioning(rng):
    seconds = rng.uniform(0, 3e8, 30_000)
    unpartitioned = context_columns.FlagTimeHistogram.from_seconds(seconds)
    histograms = map(context_columns.FlagTimeHistogram.from_seconds, np.split(seconds, 10))
    merged = reduce(context_columns.FlagTimeHistogram.merge, histograms)
    assert unpartitioned.bin_width == merged.bin_width == 86_400
    assert unpartitioned.counts.tolist() == merged.counts.tolist()
    assert unpartitioned.counts.tolist() == list(
        dict(sorted(Counter(seconds // 86_400).items())).values()
    )
