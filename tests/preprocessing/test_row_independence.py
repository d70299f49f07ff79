"""A row's result depends only on the model and the row, not on its batch or input type."""

import json
import tempfile
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, MixtureDetector, Monitor, TableDetector, load
from gpu_anomaly.io import read_table, score_table

CELL_EXAMPLES = {
    "amount": ["115.00", "114.00", "15.00 CR", "14.00 CR", "1,115.50", "$112", "", "inf"],
    "pressure": ["5,00 bar", "5,1 bar", "4,900 bar", "1.500 bar", "5", "NA"],
    "count": ["3", "4", "1.500", "-999", "1e2", ""],
    "crew": ["day", "night", " Day", "guest", "", "null"],
}


def make_ledger(n_rows, random):
    amounts = [f"{value:,.2f}" for value in random.normal(114, 400, n_rows).round(2)]
    return pd.DataFrame(
        {
            "when": pd.date_range("2024-01-01", periods=n_rows, freq="min").astype(str),
            "amount": [f"{amount[1:]} CR" if amount[0] == "-" else amount for amount in amounts],
            "pressure": [
                f"{value:.2f} bar".replace(".", ",") for value in random.normal(5, 0.1, n_rows)
            ],
            "count": np.where(random.random(n_rows) < 0.05, -999, random.poisson(30, n_rows)),
            "crew": random.choice(["day", "night"], n_rows),
        }
    )


@pytest.fixture(scope="module")
def training_frame():
    return make_ledger(600, np.random.default_rng(0))


@pytest.fixture(scope="module")
def model(training_frame):
    return TableDetector(MixtureDetector(3)).fit(training_frame)


@pytest.fixture(scope="module")
def monitor(training_frame):
    return Monitor().fit(training_frame)


def build_rows_strategy(max_rows):
    row = st.fixed_dictionaries(
        {name: st.sampled_from(cells) for name, cells in CELL_EXAMPLES.items()}
    )
    return st.lists(row, min_size=2, max_size=max_rows)


def split_into_partitions(frame, split_index):
    return dd.from_map(
        lambda row_slice: frame[row_slice],
        [slice(split_index), slice(split_index, None)],
        meta=frame[:0],
    )


def score_via_files(model, frame):
    with tempfile.TemporaryDirectory() as directory:
        frame.to_csv(csv := Path(directory, "rows.csv"), index=False)
        frame.to_parquet(parquet := Path(directory, "rows.parquet"))
        for path in (csv, parquet):
            score_table(
                model, read_table(path, header=True), output_path := Path(directory, "out.parquet")
            )
            yield pd.read_parquet(output_path)["anomaly_score"]


@given(build_rows_strategy(20), st.integers(1, 19))
def test_row_score_is_independent_of_batch_and_container(model, rows, split_index):
    frame = pd.DataFrame(rows)
    single_row_scores = np.concatenate([model.decision_function(row) for row in rows])
    with dask.config.set(scheduler="synchronous"):
        all_scores = [
            model.decision_function(rows),
            model.decision_function(frame),
            model.decision_function(frame[::-1])[::-1],
            model.decision_function(frame.astype("category")),
            model.decision_function(pl.DataFrame(rows)),
            model.decision_function(split_into_partitions(frame, split_index)).compute(),
            model.decision_function(pd.concat([frame] * 2100))[: len(rows)],
            *score_via_files(model, frame),
        ]
    for scores in all_scores:
        assert_allclose(scores, single_row_scores, rtol=1e-9)


@settings(max_examples=10)
@given(build_rows_strategy(40), st.integers(1, 39))
def test_streaming_scores_equal_batch_scores(monitor, rows, split_index):
    times = pd.date_range("2024-01-02", periods=len(rows), freq="min").astype(str)
    frame = pd.DataFrame(rows).assign(when=times)
    watcher = monitor.watch()
    streaming_scores = np.concatenate(
        [watcher.update(row).scores for row in frame.to_dict("records")]
    )
    with dask.config.set(scheduler="synchronous"):
        dask_scores = monitor.decision_function(split_into_partitions(frame, split_index)).compute()
    for scores in (monitor.decision_function(frame), dask_scores, *score_via_files(monitor, frame)):
        assert_allclose(scores, streaming_scores, rtol=1e-6)


def test_formatted_text_scores_as_its_numeric_value(model):
    text = {"amount": "15.00 CR", "pressure": "1.500 bar", "count": "1.500", "crew": "Day "}
    numeric = {"amount": -15, "pressure": 1500, "count": 1.5, "crew": "day"}
    assert model.decision_function(text) == model.decision_function(numeric)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("count", "1,5", "'1,5' is not a finite number with the decimal mark '.'"),
        ("count", "1_0", "'1_0' is not a finite number"),
        ("pressure", "5,00 psi", "is in psi, but the column is in bar"),
    ],
)
def test_number_format_error_names_column_and_cell(
    model, monitor, training_frame, column, cell, message
):
    frame = training_frame[:12].astype(str).assign(count="1.500")
    frame.loc[11, column] = cell
    row = frame.iloc[11].to_dict()
    for call in (
        lambda: model.predict(frame),
        lambda: model.predict(row),
        lambda: monitor.watch().update(row),
        lambda: list(score_via_files(model, frame)),
    ):
        with pytest.raises(ValueError, match=f"{column}.*{message}"):
            call()


def test_unseen_currency_is_rejected(rng):
    model = TableDetector().fit(
        pd.DataFrame({"fee": [f"${value:.2f}" for value in rng.random(200)]})
    )
    assert model.predict([{"fee": "$0.50"}, {"fee": "0.50"}]).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"is in €, but the column is in \$"):
        model.predict({"fee": "€0.50"})


def test_decimal_mark_is_inferred_per_file(rng, tmp_path):
    frame = pd.DataFrame(rng.normal(2, 0.1, (300, 2)), columns=["a", "b"]).round(3)
    model = TableDetector().fit(frame)
    frame.to_csv(tmp_path / "de.csv", sep=";", decimal=",", index=False)
    assert_allclose(
        model.decision_function(read_table(tmp_path / "de.csv")), model.decision_function(frame)
    )


@pytest.mark.parametrize("sentinel", [-999, -200])
def test_sentinel_does_not_make_decimal_mark_ambiguous(rng, sentinel):
    counts = np.where(rng.random(300) < 0.05, sentinel, rng.poisson(30, 300))
    model = TableDetector().fit(pd.DataFrame({"count": counts}))
    frame = pd.DataFrame({"count": [str(sentinel), "4", "1.500", "NA "]})
    for scores in score_via_files(model, frame):
        assert_allclose(scores, model.decision_function(frame))
    with pytest.raises(ValueError, match="decimals or thousands"):
        list(score_via_files(model, frame.replace("4", "814")))


def test_column_names_match_consistently_across_inputs(model, monitor, training_frame):
    frame = training_frame[:50]
    renamed = frame.rename(columns={"amount": " AMOUNT", "crew": "Crew"})
    assert_array_equal(model.decision_function(renamed), model.decision_function(frame))
    assert_allclose(next(score_via_files(model, renamed)), model.decision_function(frame))
    assert_allclose(
        monitor.watch().update(renamed.to_dict("records")).scores, monitor.decision_function(frame)
    )


def test_mapping_is_scored_as_one_row(model, training_frame, tmp_path):
    row = json.loads(training_frame.iloc[0].to_json()) | {"crew": "guest"}
    model.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert loaded.predict(row).tolist() == [1]
    assert loaded.reasons(row) == ["crew = guest (never seen)"]
    assert loaded.explain(row).shape == (1, 4)
    result = loaded.annotate(row)
    assert result.items() >= row.items()
    assert (result["is_anomaly"], result["anomaly_top_feature"]) == (1, "crew")
    assert loaded.annotate([row, row]) == [result, result]
    with pytest.raises(ValueError, match=r"lacks the model's column\(s\) crew"):
        loaded.predict({name: row[name] for name in ("amount", "pressure", "count")})


def test_fit_accepts_list_of_mappings(model, training_frame):
    refitted = TableDetector(MixtureDetector(3)).fit(training_frame.to_dict("records"))
    assert_array_equal(
        refitted.decision_function(training_frame), model.decision_function(training_frame)
    )


@pytest.mark.parametrize("detector", ["auto", GaussianDetector()])
def test_array_scores_keep_device_and_float32(xp, rng, detector):
    X = np.c_[rng.normal(size=(900, 2)), rng.lognormal(0, 3, 900), np.full(900, 7)]
    X = np.c_[X, rng.random(900) < 0.3, rng.integers(0, 2, 900)].astype(np.float32)
    X[::40, 0] = np.nan
    model = TableDetector(detector, by=5).fit(xp.put(X[:800]))
    X[801, 3], X[802, 4], X[803, 5] = 8, 2, 9
    expected = model.decision_function(pd.DataFrame(X[800:]).astype(float))
    scores = xp.get(model.decision_function(xp.put(X[800:])))
    assert scores.dtype == np.float32
    assert_allclose(scores, expected, rtol=1e-3, atol=1e-3)
    assert xp.get(model.predict(xp.put(X[800:])))[1:3].tolist() == [1, 1]
    assert xp.get(model.explain(xp.put(X[800:])))[1:3].argmax(axis=1).tolist() == [3, 4]
