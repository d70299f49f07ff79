"""Untidy files give the same scores as the clean table, or an error with the location."""

import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import GaussianDetector, load
from gpu_anomaly.preprocessing import number_parsing
from tests.cli.helpers import read_column, read_output, run_cli, write_table
from tests.helpers import make_gaussian_rows

pytestmark = pytest.mark.usefixtures("small_batches")
X = np.round(make_gaussian_rows(200) * [1, 5000, 10], 2)
EXPECTED_SCORES = GaussianDetector(trim=0.25).fit(X).left_out_scores(X)
GAUSSIAN_OPTIONS = ("--detector", "gaussian")


def make_text(delimiter=",", format_number="{:.2f}".format, header="a,b,c", prefix="", suffix=""):
    rows = [
        prefix.format(i=i + 1) + delimiter.join(map(format_number, x)) + suffix
        for i, x in enumerate(X)
    ]
    return "\n".join([header.replace(",", delimiter)] * bool(header) + rows) + "\n"


def format_european(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def replace_line(number, line, content=None):
    lines = (content or make_text()).split("\n")
    return "\n".join([*lines[: number - 1], line, *lines[number:]])


NAMED_LAYOUTS = {
    "plain": make_text(),
    "no final newline": make_text().rstrip(),
    "crlf": make_text().replace("\n", "\r\n"),
    "cr": make_text().replace("\n", "\r"),
    "tabs": make_text("\t"),
    "pipes": make_text("|"),
    "aligned with spaces": make_text(" ", "{:12.2f}".format),
    "space after commas": make_text(", "),
    "decimal commas": make_text(";", lambda value: f"{value:.2f}".replace(".", ",")),
    "format_european thousands": make_text(";", format_european),
    "quoted thousands": make_text(format_number='"{:,.2f}"'.format),
    "spaced thousands": make_text(";", lambda value: format_european(value).replace(".", "\u00a0")),
    "currency and brackets": make_text(
        format_number=lambda value: f'"${value:,.2f}"' if value >= 0 else f'"({-value:,.2f})"'
    ),
    "accounting": make_text(
        format_number=lambda value: f'" ${value:,.2f} "' if value >= 0 else f'" $({-value:,.2f})"'
    ),
    "comments with the table's field count": "# Station: X\n# lat, lon, elev\n" + make_text(),
    "two-row header": "Pump,Pump,Valve\n" + make_text(),
    "ctrl-z": make_text() + "\x1a",
    "newest first": "id,a,b,c\n"
    + re.sub(r"(?m)^(\d+)#", lambda m: f"{900 - int(m[1])},", make_text(header="", prefix="{i}#")),
    "formulas": make_text(format_number='="{:.2f}"'.format),
    "credits and debits": make_text(
        format_number=lambda value: f"{abs(value):.2f} {'DR' if value < 0 else 'CR'}"
    ),
    "debits marked": make_text(
        format_number=lambda value: f"{abs(value):.2f}{' Dr' * int(value < 0)}"
    ),
    "credits marked": make_text(
        format_number=lambda value: f"{abs(value):.2f}{'CR' * int(value < 0)}"
    ),
    "typographic minus": make_text().replace("-", "\u2212"),
    "exponents": make_text(format_number="{:.8E}".format),
    "title": "Pump report\nExported, with care\n\n" + make_text(),
    "padded title": "Pump report;;\nRows:;200;\n;;\n" + make_text(";"),
    "separator hint": "sep=;\n" + make_text(";"),
    "blank rows": make_text().replace("\n", "\n\n,,\n   \n"),
    "empty columns": make_text(header=",a,b,c,,", prefix=",", suffix=",,"),
    "rows end in a delimiter": make_text(suffix=","),
    "header ends in a delimiter": make_text(header="a,b,c,"),
    "r export": make_text(header='"a","b","c"', prefix='"{i}",'),
    "pandas index": make_text(header=",a,b,c", prefix="{i},"),
    "numpy header": make_text(header="# a,b,c"),
    "line breaks in cells": make_text(header="a,b,c,note", suffix=',"one\ntwo, ""three"""'),
    "inch marks": make_text(header="a,b,c,size", suffix=',5" pipe'),
}
UNNAMED_LAYOUTS = {
    "no header": make_text(header=""),
    "no header, decimal commas": make_text(";", format_european, header=""),
    "no header, with a title": "Pump report\n" + make_text(header=""),
    "no header, with a text column": make_text(header="", prefix="pump {i},"),
    "numbered columns": make_text(header="0,1,2"),
    "wavelengths": make_text(header="sample,kind,400,410,420", prefix="s{i},oil,"),
    "repeated names": make_text(header="a,a,a"),
}


@pytest.mark.parametrize("name", NAMED_LAYOUTS | UNNAMED_LAYOUTS)
def test_layout_variants_give_same_scores(name):
    Path("in.txt").write_bytes((NAMED_LAYOUTS | UNNAMED_LAYOUTS)[name].encode())
    result = run_cli("detect", "in.txt", "-o", "out.csv", *GAUSSIAN_OPTIONS)
    assert_allclose(read_column("out.csv"), EXPECTED_SCORES)
    assert name in UNNAMED_LAYOUTS or re.search(r"Using . column\(s\): a, b, c\b", result.out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Zürich € “µ”", "naïve café"])
def test_encoding_is_detected_from_last_row(encoding, word):
    content = make_text(header="a,b,c,city", suffix=",x").rstrip()[:-1] + word + "\n"
    Path("in.csv").write_bytes(content.encode(encoding))
    run_cli("detect", "in.csv", "-o", "out.csv")
    assert_allclose(read_column("out.csv", "a"), X[:, 0])
    assert read_output("out.csv")[-1]["city"] == word


def test_binary_formats_give_same_scores():
    table = pa.table(dict(zip("abc", X.T, strict=True)))
    np.save("rows.npy", np.asfortranarray(X.astype(">f8")))
    np.save("records.npy", np.rec.fromarrays(X.T, names="a,b,c"))
    Path("rows.csv.gz").write_bytes(gzip.compress(make_text().encode()))
    pq.write_table(table.append_column("tags", pa.array([[1, 2]] * 200)), "rows.parquet")
    for index in range(20):  # file 10 must sort after file 9
        Path(f"dataset/site=s{index // 12}").mkdir(parents=True, exist_ok=True)
        pq.write_table(
            table.slice(10 * index, 10), f"dataset/site=s{index // 12}/part.{index}.parquet"
        )
    for name in ("rows.npy", "records.npy", "rows.csv.gz", "rows.parquet", "dataset"):
        run_cli(
            "detect",
            name,
            "-o",
            "out.csv",
            *GAUSSIAN_OPTIONS,
            *["--exclude=site"] * (name == "dataset"),
        )
        assert_allclose(read_column("out.csv"), EXPECTED_SCORES)
    assert read_output("out.csv")[-1]["site"] == "s1"


@pytest.mark.parametrize(
    "format_number", ["{:.2f}".format, lambda value: f"{value:.2f}".replace(".", ",")]
)
def test_single_column_file_is_parsed(format_number):
    Path("in.csv").write_text("\n".join(["value", *map(format_number, X[:, 0])]))
    run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS)
    assert_allclose(load("model").mean_, [X[:, 0].mean()])


@pytest.mark.parametrize(("delimiter", "value"), [(",", "2.6"), (";", "2,6")])
def test_fraction_in_last_row_is_not_rounded(delimiter, value):
    Path("in.csv").write_text(
        f"a{delimiter}b\n" + f"3{delimiter}x\n" * 999 + f"{value}{delimiter}x"
    )
    run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS)
    assert_allclose(load("model").mean_, [(2997 + 2.6) / 1000])


@pytest.mark.parametrize("line", [2, 3, 199])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1.5,oops,2.5", "column 'b': 'oops' is not a finite number"),
        ('1.5,"2,5",3.5', "column 'b': '2,5' is not a finite number with the decimal mark '.'"),
        ("1.5,2.5", "column 'c': the row has 2 cell"),
        ("1.5,2.5,3.5,4.5", "column 'c': the row has 4 cell"),
        ('1.5,2.5,"3.5', "quote is not closed"),
    ],
)
def test_parse_errors_name_line_and_column(line, row, message):
    Path("good.csv").write_text(make_text())
    Path("bad.csv").write_text(replace_line(line, row))
    run_cli("fit", "good.csv", "-o", "model", *GAUSSIAN_OPTIONS)
    for command in (["detect"], ["score", "model"]):
        error = run_cli(*command, "bad.csv", "-o", "out.csv", fails=True).err
        assert re.fullmatch(rf"Error: bad.csv, line {line}[,:] .*{re.escape(message)}.*\n", error)
    assert sorted(path.name for path in Path().iterdir()) == ["bad.csv", "good.csv", "model"]


def test_line_numbers_include_titles_blank_lines_and_line_breaks():
    content = "Title\n\n" + make_text(header="a,b,c,note", suffix=',"one\ntwo"\n') + "1,oops,2,x\n"
    Path("in.csv").write_text(content)
    assert "line 604, column 'b'" in run_cli("detect", "in.csv", "-o", "out.csv", fails=True).err


def test_ambiguous_comma_requires_decimal_option():
    Path("in.csv").write_text(
        "a;b\n" + "".join(f"{i % 7};1,{200 + i * 37 % 99}\n" for i in range(200))
    )
    assert "--decimal" in run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS, fails=True).err
    for mark, expected_mean in ((",", 1.25), (".", 1250)):
        run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS, "--decimal", mark)
        assert load("model").mean_[1] == pytest.approx(expected_mean, rel=0.01)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", b"", "empty"),
        ("in.csv", b"a,b\n", "no rows"),
        ("in.csv", b"a,b\nx,y\nz,w\n", r"no usable column in in.csv: a \(free text"),
        ("in.xlsx", b"PK\3\4....", "workbook"),
        ("in.csv", bytes(range(128)) * 9, "not delimited text"),
        ("in.parquet", b"PAR1 truncated", "Parquet"),
        ("in.npy", b"\x93NUMPY", r"\.npy"),
        ("absent.csv", None, "No such file or directory: absent.csv"),
    ],
)
def test_unusable_files_raise_errors(name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    assert re.search(message, run_cli("detect", name, "-o", "out.csv", fails=True).err)


def test_ambiguous_point_requires_decimal_option_which_is_saved():
    values = [800 + i * 37 % 500 for i in range(200)]
    Path("in.csv").write_text(
        "a;b\n" + "".join(f";{format_european(value)[:-3]}\n" for value in values)
    )
    assert "--decimal" in run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS, fails=True).err
    run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS, "--decimal", ",", "--exclude=a")
    Path("later.csv").write_text("a;b\nx;1.100\nx;9.100\n")
    run_cli("score", "model", "later.csv", "-o", "out.csv")
    assert_allclose(read_column("out.csv"), load("model").decision_function([[1100], [9100]]))


def test_decimal_mark_inference_calls_are_bounded(monkeypatch):
    calls, original = [], number_parsing._count_decimal_mark_votes
    monkeypatch.setattr(
        number_parsing,
        "_count_decimal_mark_votes",
        lambda cells: calls.append(1) or original(cells),
    )
    np.savetxt("in.csv", make_gaussian_rows(200, 40) + 50, "%.3f", ",")
    run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS)
    assert len(calls) <= 6 * 40


def test_unbalanced_quotes_raise_instead_of_merging_rows():
    lines = make_text("\t", header="a,b,c,note", suffix="\tfine").split("\n")
    for number in (50, 120):
        lines[number - 1] = lines[number - 1].replace("fine", '"')
    Path("in.tsv").write_text("\n".join(lines))
    error = run_cli("detect", "in.tsv", "-o", "out.csv", fails=True).err
    assert "line 50: a quote opens here and runs to line 120" in error


def test_skip_lines_option():
    content = (
        make_text(header="name,a,b,c\n,V,bar,rpm", prefix="pump,") + "Total,1,2,3\nPrinted today\n"
    )
    Path("in.csv").write_text(content)
    command = ("detect", "in.csv", "-o", "out.csv", *GAUSSIAN_OPTIONS, "--skip-lines")
    assert "--skip-lines 203." in run_cli(*command, "2,204").out
    assert "line numbers" in run_cli(*command, "9-2", fails=True).err
    run_cli(*command, "2,203-204")
    assert_allclose(read_column("out.csv"), EXPECTED_SCORES)


def test_metadata_above_two_column_table_is_skipped():
    rows = "".join(f"10:{i // 60:02}:{i % 60:02},{x}\n" for i, x in enumerate(X[:, 0]))
    Path("in.csv").write_text("Device,PX-200\nSerial,12345\nInterval,10\n\ntime,temp\n" + rows)
    run_cli("detect", "in.csv", "-o", "out.csv")
    assert_allclose(read_column("out.csv", "temp"), X[:, 0])


@pytest.mark.parametrize(
    ("header", "is_header"), [("0,1,2", 1), ("2019,2020,2021", 1), ("5,6,7", 0)]
)
def test_numeric_header_detection_over_integer_rows(header, is_header):
    Path("in.csv").write_text(make_text(format_number="{:.0f}".format, header=header))
    result = run_cli("detect", "in.csv", "-o", "out.csv")
    assert len(read_output("out.csv")) == 201 - is_header
    assert ("--header" in result.err) != is_header


@pytest.mark.parametrize("normal", ["ok", ""])
def test_multiple_anomaly_labels_are_case_insensitive(normal):
    kinds = ["dos", "Probe", "PROBE"] + [normal] * 197
    write_table("in.csv", a=X[:, 0], kind=kinds)
    labels = ("--label", "kind", "--anomaly-label", "dos", "--anomaly-label", "probe")
    run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS, *labels)
    assert_allclose(load("model").mean_, [X[3:, 0].mean()])
    write_table("in.csv", a=X[:, 0], kind=[*kinds[:-2], "ok", ""])
    assert (
        "the label is missing"
        in run_cli("fit", "in.csv", "-o", "model", *GAUSSIAN_OPTIONS, *labels, fails=True).err
    )


def test_pandas_index_is_not_a_feature_and_cell_values_are_preserved():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, pd.Index(np.arange(200) * 37 % 211, name="customer"), list("abc"))
    for index, site in enumerate(["007", "012"]):
        Path(f"dataset/site={site}").mkdir(parents=True)
        rows = frame[100 * index : 100 * index + 100].assign(wait=pd.Timedelta(seconds=35))
        rows.to_parquet(f"dataset/site={site}/part.parquet")
    run_cli("detect", "dataset", "-o", "out.csv", "--exclude", "site", *GAUSSIAN_OPTIONS)
    assert_allclose(read_column("out.csv"), EXPECTED_SCORES)
    first = read_output("out.csv")[0]
    assert (first["site"], first["wait"][-7:]) == ("007", "0:00:35")
