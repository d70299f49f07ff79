"""Format variants give the same rows and scores as the equivalent plain table."""

import io
import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_equal

from gpu_anomaly import GaussianDetector, Monitor, TableDetector, load
from gpu_anomaly.inference.datetimes import infer_time_format, is_day_first
from gpu_anomaly.io import read_table, watch_lines
from gpu_anomaly.preprocessing import datetime_parsing
from tests.cli.helpers import read_column, read_output, run_cli
from tests.io.helpers import parse_content
from tests.io.test_formats import make_workbook

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/twins"
ROWS = [(i, 0.5 + i * i % 7) for i in range(30)]
NUMBERS = {"a": [a for a, _ in ROWS], "b": [b for _, b in ROWS]}
RECORDS = [{"a": a, "b": b} for a, b in ROWS]


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize("name", ["flows.log", "gap_dash.csv", "wrapped.json", "date_spaces.csv"])
def test_variant_scores_match_clean_file(name):
    (clean_path,) = FIXTURE_DIRECTORY.glob(f"{Path(name).stem}.clean.*")
    for model, path in (("variant", FIXTURE_DIRECTORY / name), ("clean", clean_path)):
        run_cli("fit", path, "-o", model)
        run_cli("score", model, path, "-o", f"{model}.csv")
    assert type(load("variant")) is type(load("clean"))
    assert_allclose(read_column("variant.csv"), read_column("clean.csv"))
    assert_allclose(
        load("variant").decision_function(read_table(FIXTURE_DIRECTORY / name)),
        read_column("clean.csv"),
    )


@pytest.mark.parametrize(
    ("heading", "delimiter"),
    [
        ("#path\tconn\n#fields\ta\tb\n#types\tcount\tdouble\n", "\t"),
        ("#Software: Some Server\n#Version: 1.0\n#Fields: a b\n", " "),
        ("%columns,a,b\n", ","),
        ("#Vars;a;b\n#Units;m;s\n", ";"),
    ],
)
def test_header_with_marker_prefix_is_detected(heading, delimiter):
    rows = "".join(f"{a}{delimiter}{b}\n" for a, b in ROWS)
    assert_equal(parse_content(heading + rows).numbers, NUMBERS)
    doubled = {name: values * 2 for name, values in NUMBERS.items()}
    assert_equal(parse_content(2 * (heading + rows)).numbers, doubled)


@pytest.mark.parametrize("token", ["undefined", "None", "NaT", "nil", "-", "--", "\u2014"])
def test_missing_value_tokens(token):
    result = parse_content("a,b\n" + "".join(f"{a},{b if a % 9 else token}\n" for a, b in ROWS))
    assert_equal(result.numbers["b"], [b if a % 9 else np.nan for a, b in ROWS])


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        {"data": RECORDS},
        {"count": 30, "errors": [], "links": [{"next": None}], "page": {"items": RECORDS}},
        {"results": [{"id": 0, "series": RECORDS}]},
    ],
)
def test_json_records_nested_in_an_object(document, indent):
    assert_equal(parse_content(json.dumps(document, indent=indent), "in.txt").numbers, NUMBERS)


def test_ambiguous_json_arrays_are_rejected():
    with pytest.raises(ValueError, match="several arrays of objects: old, new"):
        parse_content(json.dumps({"old": RECORDS, "new": RECORDS[:9]}))
    order = json.dumps({"total": 9, "items": RECORDS})
    assert parse_content(order, "in.jsonl").names == parse_content(f"{order}\n{order}").names
    assert parse_content(order, "in.jsonl").names == ["total", "items"]


@pytest.mark.parametrize(
    "template",
    [
        "{t:%d %m %Y %H:%M:%S}",
        "{t:%m %d %Y %H:%M:%S}",
        "{t:%Y %m %d %H %M %S}",
        "{t.year}. {t.month}. {t.day}. {t:%H:%M:%S}",
        "{t:%d / %m / %Y %H:%M:%S}",
        "{t:%H:%M:%S %d/%m/%Y}",
        "{t.year}-{t.month}-{t.day} {t.hour}:{t.minute}:{t.second}",
    ],
)
def test_dates_with_spaces_and_unpadded_times(template):
    timestamps = [datetime(2031, 3, 3) + timedelta(seconds=1861 * i) for i in range(200)]
    cells = pa.array([template.format(t=t) for t in timestamps])
    expected = [(t - datetime(1970, 1, 1)).total_seconds() for t in timestamps]
    assert infer_time_format("x", cells) == "stamp"
    day_first = is_day_first("x", cells)
    assert_equal(datetime_parsing.parse_times(cells, "stamp", day_first)[0], expected)
    assert (
        datetime_parsing.parse_time_scalar(cells[7].as_py(), "stamp", day_first)[0] == expected[7]
    )


def test_non_breaking_space_equals_space(rng):
    frame = pd.DataFrame({"x": rng.normal(size=200), "shop": ["West End", "Soho"] * 100})
    model = TableDetector(GaussianDetector()).fit(frame)
    frame.replace("West End", "West\u00a0End").to_csv("in.csv", index=False)
    assert_allclose(model.decision_function(read_table("in.csv")), model.decision_function(frame))


def test_ambiguous_time_of_day_requires_a_time_column_name():
    cells = pa.array([f"{i // 6}:{i % 6}" for i in range(60)])
    assert (infer_time_format("time", cells), infer_time_format("result", cells)) == (
        "time of day",
        None,
    )
    assert datetime_parsing.parse_times(cells, "time of day")[0][7] == 3660


def test_workbook_durations_are_read_as_seconds():
    rows = [[a, timedelta(hours=a, seconds=b)] for a, b in ROWS]
    result = parse_content(make_workbook(Data=[["a", "duration"], *rows]))
    assert_allclose(result.numbers["duration"], [3600 * a + b for a, b in ROWS])


@pytest.mark.parametrize("header", ["Temp °C;Größe", "T °F;Ålder", "Temp °C;µg/m³"])
def test_degree_sign_is_not_detected_as_korean(header):
    assert parse_content((header + "\n1,5;12" * 30).encode("cp1252")).names == header.split(";")
    lines = [header, *(f"{a};{b}" for a, b in ROWS)]
    Path("in.csv").write_bytes("\n".join(lines).encode("cp1252"))
    run_cli("detect", "in.csv", "-o", "out.csv", "--detector", "gaussian")
    assert list(read_output("out.csv")[0])[:2] == header.split(";")


@pytest.mark.parametrize("log_format", ["nested", "marked"])
def test_watch_parses_lines_like_read_table(log_format, rng):
    timestamps = pd.date_range("2031-01-01", periods=900, freq="min").astype(str)
    values = rng.normal(size=900) + 9 * (np.arange(900) // 20 == 40)
    if log_format == "nested":
        heading = []
        pairs = zip(timestamps, values, strict=True)
        lines = [json.dumps({"time": t, "pump": {"flow": v}, "tags": []}) for t, v in pairs]
    else:
        heading = ["#path\tpump", "#fields\ttime\tflow", "#types\ttime\tdouble"]
        lines = [f"{t}\t{v}" for t, v in zip(timestamps, values, strict=True)]
    Path("old").write_text("\n".join(heading + lines[:600]))
    Path("new").write_text("\n".join(heading + lines[600:]))
    model = Monitor().fit(read_table("old"))
    (expected,) = model.incidents(read_table("new")).to_pylist()
    events = watch_lines(model, io.BytesIO(Path("new").read_bytes()), pytest.fail)
    closed = json.loads(list(events)[-1])
    assert (closed["start"], closed["rows"]) == (expected["start"].isoformat(), expected["rows"])
