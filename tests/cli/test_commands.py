import json
import os
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

from gpu_anomaly import (
    GaussianDetector,
    NearestSelf,
    TableDetector,
    VorNSA,
    detect,
    evaluate,
    load,
    split_one_class,
)
from tests.cli.helpers import read_column, read_output, run_cli, write_table
from tests.detectors.test_tables import make_pump_table
from tests.helpers import make_gaussian_rows, make_labelled_rows

pytestmark = pytest.mark.usefixtures("small_batches")
X, Y = make_labelled_rows(400)
TRAIN = make_gaussian_rows(400)


def write_rows(path, rows, **extra_columns):
    return write_table(path, **dict(zip("abc", rows.T, strict=True)), **extra_columns)


@pytest.fixture
def model():
    run_cli("fit", write_rows("train.csv", TRAIN), "-o", "model", "--detector=gaussian")
    write_rows("data.csv", X, y=Y)
    return load("model")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--detector=gaussian"], GaussianDetector()),
        (["--detector=diagonal", "--trim=0.1"], GaussianDetector(covariance="diagonal", trim=0.1)),
        (["--detector=nearest", "--n-neighbors=2"], NearestSelf(n_neighbors=2)),
        (["--detector=vornsa", "--bounds=-20,20"], VorNSA(bounds=(-20, 20))),
    ],
)
@pytest.mark.parametrize("in_memory", [True, False])
def test_fit_and_score_match_python_api(options, expected, in_memory, monkeypatch):
    monkeypatch.setattr("gpu_anomaly.execution.dataset.IN_MEMORY_BYTES", 1e9 * in_memory)
    run_cli("fit", write_rows("train.csv", X, y=Y), "-o", "model", "--label", "y", *options)
    write_table("data.csv", c=TRAIN[:, 2], other=["x"] * 400, a=TRAIN[:, 0] * 2, b=TRAIN[:, 1])
    run_cli("score", "model", "data.csv", "-o", "out.csv")
    rows = TRAIN * [2, 1, 1]
    flags = expected.fit(X, Y).predict(rows)
    assert_allclose(read_column("out.csv"), expected.decision_function(rows), atol=1e-9)
    assert_array_equal(read_column("out.csv", "is_anomaly"), flags)
    top_features = np.where(flags, np.array(list("abc"))[expected.explain(rows).argmax(axis=1)], "")
    assert [row["anomaly_top_feature"] for row in read_output("out.csv")] == top_features.tolist()


@pytest.mark.parametrize(
    ("name", "expected"), [("gaussian", GaussianDetector(trim=0.25)), ("nearest", NearestSelf())]
)
def test_detect_matches_fit_predict_and_prints_reasons(name, expected):
    rows = TRAIN.copy()
    rows[77, 2] = 25
    result = run_cli(
        "detect", write_rows("in.csv", rows), "-o", "out.csv", "--share=0.05", "--detector", name
    )
    flags = expected.set_params(false_alarm_rate=0.05).fit_predict(rows)
    assert_array_equal(read_column("out.csv", "is_anomaly"), flags)
    assert "top 5% of rows" in result.out
    assert abs(float(re.search(r"c = 25 \(expected about (.*?)\)", result.out)[1])) < 3
    assert read_output("out.csv")[77]["anomaly_top_feature"] == "c"


def test_defaults_match_python_api():
    make_pump_table(1500, 0, 0.02).to_csv("train.csv", index=False)
    train = pd.read_csv("train.csv")
    run_cli("fit", "train.csv", "-o", "model", "--by", "site")
    run_cli("score", "model", "train.csv", "-o", "scored.csv")
    run_cli("detect", "train.csv", "-o", "ranked.csv")
    model = TableDetector(by="site").fit(train)
    for name, expected in (("scored.csv", model.annotate(train)), ("ranked.csv", detect(train))):
        pd.testing.assert_frame_equal(pd.read_csv(name), expected, check_dtype=False)


def test_fdr_option_matches_discoveries(model):
    assert (
        "calibrate"
        in run_cli("score", "model", "data.csv", "-o", "o.csv", "--fdr=0.1", fails=True).err
    )
    for n_rows in (1000, 99):
        run_cli(
            "calibrate",
            "model",
            write_rows("n.csv", make_gaussian_rows(n_rows, seed=5)),
            "-o",
            f"model{n_rows}",
        )
    run_cli("score", "model1000", "data.csv", "-o", "out.csv", "--fdr=0.1")
    assert_array_equal(read_column("out.csv", "is_anomaly"), load("model1000").discoveries(X, 0.1))
    assert read_column("out.csv", "is_anomaly").sum() > 20
    warning = run_cli("score", "model99", "data.csv", "-o", "out.csv", "--fdr=0.01").err
    assert "99 calibration rows are too few" in warning


def test_plan_is_printed_and_saved(rng):
    extra_columns = {
        "id": np.arange(400) * 3,
        "zip": [f"{code:05}" for code in rng.integers(0, 20_000, 400)],
        "flag": Y * 1.0,
        "day": ["2024-01-31"] * 400,
        "rare": np.where(np.arange(400) % 20, "", "2.5"),
        "gone": TRAIN[:, 0],
        "count": 50 + np.arange(400) // 2,
        "late": [""] * 150 + TRAIN[150:, 1].tolist()[::-1],
    }
    fit_result = run_cli(
        "fit",
        write_rows("in.csv", TRAIN, **extra_columns),
        "-o",
        "m",
        "--exclude=gone",
        "--missing=-9",
    )
    for stdout in (fit_result.out, run_cli("info", "m").out):
        assert "Using 7 column(s): a, b, c, flag, rare, count, late\n" in stdout
        assert "Categories: flag\n" in stdout
        for line in ("id, zip: an id", "day: a date", "gone: excluded"):
            assert f"Skipped {line}" in stdout
        assert "Missing-value codes: -9" in stdout
    run_cli("fit", "in.csv", "-o", "m", "--columns", "flag,a", "--columns", "4")
    assert list(load("m").feature_names_in_) == ["flag", "a", "id"]


@pytest.mark.parametrize(("code", "options"), [(-200, []), (-7.5, ["--missing=-7.5"])])
def test_missing_values_are_scored_and_sentinels_are_saved(code, options):
    rows = TRAIN.copy()
    rows[:20, 1] = code
    assert run_cli("fit", write_rows("in.csv", rows), "-o", "model", *options).err == ""
    Path("new.csv").write_text(f"a,b,c\n0,{code:.1f},0\n0,0,0\n,0,40\n0,0,NA\nNA,,\n")
    stdout = run_cli("score", "model", "new.csv", "-o", "o.csv").out
    assert "4 scored (3 with missing values), 1 not scored" in stdout
    assert [list(row.values())[-3:] for row in read_output("o.csv")] == [
        ["0", "partial", ""],
        ["0", "ok", ""],
        ["1", "partial", "c"],
        ["0", "partial", ""],
        ["", "missing", ""],
    ]
    frame = pd.read_csv("new.csv")
    assert_allclose(read_column("o.csv"), load("model").decision_function(frame))
    assert_allclose(read_column("o.csv"), load("model").decision_function(frame.to_numpy()))
    for content in ("a,b,c\nNA,,\n", "a,b,c\n"):
        Path("new.csv").write_text(content)
        assert (
            "0 scored" in run_cli("score", "model", "new.csv", "-o", "o.csv", "--report=r.html").out
        )


def test_output_preserves_cells_and_escapes_formulas(model):
    notes = [
        "=1+1",
        "+x",
        "-2+3",
        "@SUM(A1)",
        "\t=1",
        " =1",
        "-5",
        "+1.5e3",
        "-1,5",
        'a "b",\nc',
        "007",
    ]
    rows = [[f"{value:.3f}" for value in row] for row in X[: len(notes)]]
    write_rows("in.csv", np.array(rows), **{"=name": notes, "anomaly_score": notes})
    run_cli("score", "model", "in.csv", "-o", "out.csv")
    written = read_output("out.csv")
    assert [[row[name] for name in "abc"] for row in written] == rows
    for name in ("'=name", "anomaly_score_2"):
        assert [row[name] for row in written] == ["'" + note for note in notes[:6]] + notes[6:]
    run_cli("score", "model", "in.csv", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["=name"].to_pylist() == notes


@pytest.mark.parametrize("top", [7, 150, 1000])
def test_top_writes_highest_scoring_rows(model, top):
    run_cli("score", "model", "data.csv", "-o", "out.csv", "--top", top)
    order = np.argsort(-model.decision_function(X))[:top]
    assert_array_equal(read_column("out.csv", "a"), X[order, 0])


def test_calibrate_adds_p_values(model):
    normal = make_gaussian_rows(300, seed=5)
    run_cli(
        "calibrate", "model", write_rows("n.csv", normal), "-o", "model2", "--false-alarm-rate=0.05"
    )
    run_cli("score", "model2", "data.csv", "-o", "out.csv")
    model.set_params(false_alarm_rate=0.05).calibrate(normal)
    assert_allclose(read_column("out.csv", "anomaly_p_value"), model.p_value(X))
    assert_array_equal(read_column("out.csv", "is_anomaly"), model.predict(X))


@pytest.mark.parametrize("names", [("0.0", "1.0"), ("FALSE", "True"), ("ok", "fraud"), ("1", "2")])
def test_validation_and_evaluate_match_python_api(model, names):
    write_rows("data.csv", X, y=np.array(names)[Y])
    options = ["--label", "y"] + ["--anomaly-label", names[1]] * (names[0] in ("ok", "1"))
    run_cli(
        "fit",
        "train.csv",
        "-o",
        "tuned",
        "--validation",
        "data.csv",
        "--detector=gaussian",
        *options,
    )
    assert load("tuned").threshold_ == pytest.approx(model.tune_threshold(X, Y).threshold_)
    metrics = json.loads(run_cli("evaluate", "tuned", "data.csv", "--label", "y", "--json").out)
    assert metrics.pop("roc_auc") == pytest.approx(roc_auc_score(Y, model.decision_function(X)))
    assert metrics == evaluate(Y, model.predict(X)).as_dict() | {"rows": 400, "missing": 0}


def test_compare_evaluates_applicable_detectors():
    metrics = json.loads(
        run_cli("compare", write_rows("in.csv", X, y=Y), "--label=y", "--json").out
    )
    assert list(metrics) == ["mixture", "gaussian", "diagonal", "vornsa", "nearest", "guided"]
    train, X_val, y_val, X_test, y_test = split_one_class(X, Y)
    flags = NearestSelf().fit(train).tune_threshold(X_val, y_val).predict(X_test)
    assert metrics["nearest"]["f1"] == evaluate(y_test, flags).f1
    wide = write_table(
        "wide.csv",
        **{f"x{index}": values for index, values in enumerate(make_labelled_rows(400, 12)[0].T)},
        y=Y,
    )
    assert "Skipped vornsa: VorNSA is limited to 8" in run_cli("compare", wide, "--label=y").out


def test_drift_warning_names_only_shifted_columns(model):
    assert (
        run_cli(
            "score", "model", write_rows("in.csv", make_gaussian_rows(400, seed=5)), "-o", "out.csv"
        ).err
        == ""
    )
    warning = run_cli(
        "score", "model", write_rows("in.csv", TRAIN + np.array([0, 9, 0])), "-o", "out.csv"
    ).err
    assert "far more than the model's rate" in warning
    assert "shifted: b (" in warning
    assert "; a (" not in warning


def test_score_accepts_model_without_column_names(model):
    NearestSelf().fit(TRAIN).save("python")
    assert "--columns" in run_cli("score", "python", "data.csv", "-o", "out.csv", fails=True).err
    run_cli("score", "python", "data.csv", "-o", "out.csv", "--columns", "a,b,c")
    assert_allclose(read_column("out.csv"), load("python").decision_function(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score model data.csv -o data.csv", "would overwrite"),
        ("score model data.csv -o link.csv", "would overwrite"),
        ("score model data.csv -o o.csv --report model", "would overwrite"),
        ("score model data.csv -o o.csv --report o.csv", "would overwrite"),
        ("calibrate model data.csv -o model", "would overwrite"),
        ("score model data.csv -o o.xlsx", "must end in .csv or .parquet"),
        ("score model data.csv -o nowhere/o.csv", "does not exist"),
        ("score data.csv data.csv -o o.csv", "not a gpu_anomaly model"),
        ("score model other.csv -o o.csv", "lacks the model's column(s) c"),
        ("score model data.csv -o o.csv --device tpu", "device must be"),
        ("fit data.csv -o m --label kind", "no column 'kind'"),
        ("fit other.csv -o m --label kind", "line 2, column 'kind': the label 'x' is not 0 or 1"),
        ("fit other.csv -o m --label kind --anomaly-label z", "contains x, y"),
        ("fit data.csv -o m --validation train.csv", "needs --label"),
        ("fit data.csv -o m --self-radius 0.1", "--self-radius does not apply"),
        ("fit data.csv -o m --false-alarm-rate 5", "false_alarm_rate must"),
        ("detect data.csv -o o.csv --detector vornsa", "cannot rank one table"),
        ("evaluate model data.csv --label a", "as a feature"),
    ],
)
def test_invalid_usage_prints_one_error_and_modifies_no_file(model, arguments, message):
    write_table("other.csv", a=X[:, 0], b=X[:, 1], kind=["x", "y"] * 200)
    Path("link.csv").symlink_to("data.csv")
    files_before = {path: path.read_bytes() for path in Path().iterdir()}
    error = run_cli(*arguments.split(), fails=True).err
    assert message in error
    assert (error[:7], error.count("\n")) == ("Error: ", 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == files_before


INTERRUPTED_SCRIPT = """
import os, resource, signal, sys
from gpu_anomaly.cli import app
from gpu_anomaly.results import summary
def interrupt(*arguments, original=summary.SummaryAggregate.from_partition):
    if sys.argv[1] == "disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    else:
        os.kill(os.getpid(), int(sys.argv[1]))
    return original(*arguments)
signal.signal(signal.SIGINT, signal.default_int_handler)
summary.SummaryAggregate.from_partition = interrupt
app.main(sys.argv[2:])
"""


@pytest.mark.parametrize("cause", [signal.SIGINT.value, signal.SIGTERM.value, "disk"])
def test_interruption_preserves_existing_output(model, cause):
    Path("out.csv").write_text("old")
    files_before = set(os.listdir())
    arguments = [str(cause), "score", "model", "data.csv", "-o", "out.csv"]
    result = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_SCRIPT, *arguments], capture_output=True
    )
    assert result.returncode != 0
    assert b"Traceback" not in result.stderr
    assert (set(os.listdir()), Path("out.csv").read_text()) == (files_before, "old")


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "gpu_anomaly", "score", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--top" in result.stdout
    assert "numpy" not in result.stderr


def test_report_is_self_contained_and_escapes_input():
    unsafe_name = '<script>x</script> $\\bad{$ [red] \x1b[2J "'
    write_table("<b>.csv", **{unsafe_name: X[:, 0], "圧力": X[:, 1]}, y=Y)
    result = run_cli("detect", "<b>.csv", "-o", "out.csv", "--label=y", "--report", "report.html")
    assert "[red]" in result.out
    assert "\x1b" not in result.out
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(Path("report.html").read_text("utf-8"))
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    images = {attributes["alt"]: attributes["src"] for tag, attributes in tags if tag == "img"}
    assert len(images) == 4
    assert all(source.startswith("data:image/svg+xml") for source in images.values())


def test_info_lists_devices(emulator):
    assert "GPU cuda:1: Emulator" in run_cli("info").out


def test_device_all_starts_cluster_on_loopback(model, emulator, monkeypatch):
    def create_cluster(**options):
        raise RuntimeError(options)

    monkeypatch.setitem(
        sys.modules, "dask_cuda", type("dask_cuda", (), {"LocalCUDACluster": create_cluster})
    )
    error = run_cli("score", "model", "data.csv", "-o", "o.csv", "--device=all", fails=True).err
    assert "{'host': '127.0.0.1', 'dashboard_address': '127.0.0.1:0'}" in error


def test_demo_writes_image_and_report():
    stdout = run_cli("demo").out
    assert "10,000,000 rows through Dask" in stdout
    assert "rows per second" in stdout
    assert "Incident 4" in Path("demo.html").read_text()
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")
