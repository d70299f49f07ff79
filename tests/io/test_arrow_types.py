"""Each Arrow layout gives the same results as its canonical type, in memory and in a file."""

from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather as feather
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import GaussianDetector, TableDetector
from gpu_anomaly.preprocessing.arrow_types import to_canonical_array
from tests.cli.helpers import read_column, read_output, run_cli
from tests.io.test_formats import make_workbook

N_ROWS = 300
_rng = np.random.default_rng(0)
X = _rng.normal(size=N_ROWS)
INTEGERS = [None, *_rng.integers(1000, 9000, N_ROWS - 1).tolist()]
DECIMALS = [n and Decimal(n) / 100 for n in INTEGERS]
DURATIONS = pa.array([n and timedelta(seconds=n) for n in INTEGERS])
STRINGS = [None, *_rng.choice(["north", "south", "east"], N_ROWS - 1).tolist()]
BYTES = [word and word.encode() for word in STRINGS]
STRING_VIEW = pa.string_view()


def make_array_pair(values, data_type, canonical_type=None):
    return pa.array(values, data_type), pa.array(values, canonical_type)


def make_run_end_pair(values, data_type=None):
    """Return `values` run-end encoded, with run values of `data_type`, and as a plain array."""
    encoded = pc.run_end_encode(pa.array(values))
    run_values = encoded.values.cast(data_type or encoded.values.type)
    return pa.RunEndEncodedArray.from_arrays(encoded.run_ends, run_values), pa.array(values)


ARRAY_PAIRS = {
    "decimal32": make_array_pair(DECIMALS, pa.decimal32(6, 2), pa.decimal128(6, 2)),
    "decimal64": make_array_pair(DECIMALS, pa.decimal64(12, 2), pa.decimal128(12, 2)),
    "binary_view": make_array_pair(BYTES, pa.binary_view()),
    "string_view": make_array_pair(STRINGS, STRING_VIEW),
    "run-end encoded numbers": make_run_end_pair(INTEGERS),
    "run-end encoded text": make_run_end_pair(STRINGS, pa.large_string()),
    "dictionary-encoded durations": (DURATIONS.dictionary_encode(), DURATIONS),
    "dictionary-encoded decimals": (pa.array(DECIMALS).dictionary_encode(), pa.array(DECIMALS)),
    "views in a struct": make_array_pair(
        [{"a": w} for w in STRINGS], pa.struct({"a": STRING_VIEW})
    ),
    "views in a list": make_array_pair([[w] for w in STRINGS], pa.large_list(STRING_VIEW)),
    "views in a list view": make_array_pair(
        [w and [w] for w in STRINGS], pa.list_view(STRING_VIEW)
    ),
    "views in a map": make_array_pair(
        [[("a", w)] for w in STRINGS],
        pa.map_(STRING_VIEW, STRING_VIEW),
        pa.map_(pa.string(), pa.string()),
    ),
}


@pytest.mark.parametrize("name", ARRAY_PAIRS)
def test_layout_scores_match_canonical_type(name):
    variant, canonical = (pa.table({"x": X, "c": cells}) for cells in ARRAY_PAIRS[name])
    assert to_canonical_array(ARRAY_PAIRS[name][0][7:90]).equals(ARRAY_PAIRS[name][1][7:90])
    expected = TableDetector(GaussianDetector()).fit(canonical)
    scores = expected.decision_function(canonical)
    model = TableDetector(GaussianDetector()).fit(variant)
    assert model.columns_ == expected.columns_
    chunked = pa.concat_tables([variant[:100], variant[100:]])
    assert_allclose(model.annotate(chunked)["anomaly_score"], scores)
    assert model.reasons(variant[:3]) == expected.reasons(canonical[:3])

    feather.write_feather(variant, "variant")
    feather.write_feather(canonical, "canonical")
    run_cli("fit", "variant", "-o", "model", "--detector", "gaussian")
    run_cli("score", "model", "variant", "-o", "top.parquet", "--top", 5)
    for file in ("variant", "canonical"):
        run_cli("score", "model", file, "-o", f"{file}.csv")
    assert_allclose(read_column("variant.csv"), scores)
    assert read_output("variant.csv") == read_output("canonical.csv")


def test_run_end_encoded_string_views_are_converted():
    """In memory only, because Arrow 21 crashes when it writes this type."""
    variant, canonical = make_run_end_pair(STRINGS, STRING_VIEW)
    assert to_canonical_array(variant[7:90]).equals(canonical[7:90])


def test_pandas_intervals_remain_categorical():
    frame = pd.DataFrame({"x": X, "band": pd.cut(X[::-1], 4)})
    assert TableDetector(GaussianDetector()).fit(frame).columns_ == ["x", "band"]


def test_workbook_durations_score_like_arrow_durations():
    table = pa.table({"x": X.round(2), "duration": DURATIONS})[1:]
    rows = [list(row.values()) for row in table.to_pylist()]
    Path("book.xlsx").write_bytes(make_workbook(Data=[table.column_names, *rows]))
    run_cli("fit", "book.xlsx", "-o", "model", "--detector", "gaussian")
    run_cli("score", "model", "book.xlsx", "-o", "out.csv")
    model = TableDetector(GaussianDetector()).fit(table)
    assert model.columns_ == ["x", "duration"]
    assert_allclose(read_column("out.csv"), model.decision_function(table))
