"""Every container format gives the same table, and unsupported content is identified."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_equal

from gpu_anomaly.io.formats import open_source
from tests.io.helpers import parse_content, parse_table

pytestmark = pytest.mark.usefixtures("small_batches")
COLUMNS = {"a": [1.278, 814.0, -2.125, 999.0] * 10, "b": list(range(40, 0, -1))}
TABLE = pa.table({"site": ["Köln", "Bonn"] * 20} | COLUMNS)
CSV = (
    "site,a,b\n" + "".join("{site},{a},{b}\n".format(**row) for row in TABLE.to_pylist())
).encode()
JSON = "".join(json.dumps(row) + "\n" for row in TABLE.to_pylist())


def write_to_bytes(write, *arguments):
    write(*arguments, file := io.BytesIO())
    return file.getvalue()


def make_zip(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return write_to_bytes(book.save)


ROWS = [TABLE.column_names, *(list(row.values()) for row in TABLE.to_pylist())]
STRING_VIEW_TABLE = TABLE.cast(TABLE.schema.set(0, pa.field("site", pa.string_view())))
CONTAINERS = {
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": pa.compress(CSV, "zstd", asbytes=True),
    "zip": make_zip(**{"d/t.csv": CSV, "README.txt": "", "__MACOSX/d/._t.csv": ""}),
    "zipped parquet": make_zip(t=write_to_bytes(pq.write_table, TABLE)),
    "zipped workbook": make_zip(t=make_workbook(Data=ROWS)),
    "views": write_to_bytes(pq.write_table, STRING_VIEW_TABLE),
    "feather": write_to_bytes(feather.write_feather, TABLE),
    "json lines": JSON.encode("utf-8-sig"),
    "gzipped json lines": gzip.compress(JSON.replace("\n", "\r\n \n").encode("utf-16")),
    "json array": json.dumps(TABLE.to_pylist(), indent=1).encode(),
    "workbook": make_workbook(
        Cover=[["Report"]], Data=[["Title"], [], *ROWS, ["Sum", 18121.53, 820]]
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_format_is_detected_with_any_suffix_and_on_stdin(name, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CONTAINERS[name])))
    for result in (parse_content(CONTAINERS[name], "TABLE.DAT"), parse_table("-")):
        assert_equal(result.numbers, COLUMNS)
        assert result.cells["site"] == TABLE["site"].to_pylist()
        assert result.source.schema.types[0] == pa.string()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "no cells"),
        (b",,\n,,\n", "no cells"),
        (b"\xef\xbb\xbf", "no cells"),
        (make_workbook(Empty=[]), "no cells"),
        (b"%PDF-1.7\n1 0 obj\n", "a PDF"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "image/png"),
        (b"SQLite format 3\0\x10\0\1\1", "sqlite"),
        (b"\n<!DOCTYPE html><title>404, not found</title>", "HTML"),
        (make_zip(a=CSV, b=CSV), "a zip archive that contains a, b"),
        (make_zip(a=CSV)[:-30], "truncated"),
        (gzip.compress(CSV)[:-30], "truncated"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "workbook"),
        (b"ARROW1\0\0", "Feather"),
        (b'{"a": 1}\n{"a": 2,}\n{"a": 3}\n', "line 2"),
        (b'{"a": 1}\n[2]\n', "line 2: not an object"),
        (b"1," * 20_000 + b"1\n", "20,001 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_identifies_unsupported_content(content, message):
    with pytest.raises(ValueError, match=f"in.csv.*{message}"):
        parse_content(content)


def test_sheet_selection_and_row_numbers():
    offset_rows = [
        [],
        [],
        [None, "when", "x"],
        *([None, datetime(2031, 3, d), d / 4] for d in (1, 2, 3)),
    ]
    content = make_workbook(
        First=ROWS, Late=[*offset_rows, [None, datetime(2031, 3, 4), "#DIV/0!"]]
    )
    assert "'First', of First, Late" in parse_content(content).notes
    for sheet in ("Late", "2"):
        result = parse_content(content, sheet=sheet)
        assert_equal(result.numbers, {"x": [0.25, 0.5, 0.75, np.nan]})
        assert (result.positions, result.cells["when"][0][:10]) == ([4, 5, 6, 7], "2031-03-01")
    with pytest.raises(ValueError, match=r"no sheet 'x'\. Its sheets are First, Late"):
        parse_content(content, sheet="x")


def test_json_keys_can_appear_late_nest_and_change_type():
    last_lines = '{"a": "n/a", "in": {"x": 2.5}, "tags": [1], "id": 99999999999999999999}\n{"a": 1'
    result = parse_content(JSON + last_lines)
    assert result.names == ["site", "a", "b", "in.x", "tags", "id"]
    assert result.cells["in.x"][-3:] == [None, 2.5, None]
    assert (result.cells["tags"][-2], result.cells["id"][-2]) == ("[1]", "9" * 20)
    assert "Line 42 is truncated" in result.notes


def test_multiple_files_match_columns_by_name_and_errors_name_the_file():
    Path("day.9.csv").write_text("Title\na,b\n1,2\n3,4.5\n")
    Path("day.10.csv").write_text("b;a\n6;5\n8;7\n")
    result = parse_table("day.*.csv")
    assert_equal(result.numbers, {"a": [1, 3, 5, 7], "b": [2, 4.5, 6, 8]})
    assert [result.source.format_position(position) for position in result.positions[1:3]] == [
        "day.9.csv:4",
        "day.10.csv:2",
    ]
    assert "day.9.csv: Skipped 1 line" in result.notes
    Path("day.10.csv").write_text("a,b\n5,6\n7,oops\n9,10\n")
    with pytest.raises(ValueError, match=r"day\.10\.csv, line 3, column 'b'"):
        parse_table(["day.9.csv", "day.10.csv"])
    Path("day.10.csv").write_text("a,c\n5,6\n")
    with pytest.raises(ValueError, match="only one of them has b, c"):
        open_source("day*")


@pytest.mark.parametrize(
    ("encoding", "header", "cell"),
    [
        ("cp1252", "Ort;T °C", "£12"),
        ("cp1252", "site;amount", "12 €"),
        ("cp1252", "Genève;m³", "12"),
        ("cp1253", "Πόλη;Θερμοκρασία", "12"),
        ("cp932", "場所;温度", "12"),
        ("gbk", "地点;温度", "12"),
        ("cp949", "장소;온도", "12"),
        ("utf-16-le", "a;b", "€12"),
        ("utf-16-be", "a;b", "12"),
        ("utf-8", "a;b", "₹12"),
    ],
)
def test_encoding_is_detected(encoding, header, cell):
    result = parse_content((header + f"\nx;{cell}" * 30).encode(encoding))
    assert result.names == header.split(";")
    assert_equal(result.numbers[result.names[1]], [12] * 30)


def test_pound_sign_is_decoded_as_cp1252():
    shops = ["TESCO STORES", "Card payment", "DD"]
    lines = [f"01/02/2031,{shops[i % 3]},{'-' * (i % 2)}£{i * 1.37:.2f}\n" for i in range(99)]
    result = parse_content(("Date,Payee,Amount\n" + "".join(lines)).encode("cp1252"))
    assert result.cells["Amount"][1] == "-£1.37"


def test_amounts_are_parsed_with_a_wrong_encoding():
    lines = [f"{i},{'-' * (i % 2)}£{i}.25\n" for i in range(99)]
    result = parse_content(("a,b\n" + "".join(lines)).encode("cp1252"), encoding="cp1251")
    assert_equal(result.numbers["b"][:3], [0.25, -1.25, 2.25])


def test_cp1250_needs_explicit_encoding_for_text_but_not_numbers():
    content = ("Prędkość;Ilość" + "\nx;12,5 zł" * 30).encode("cp1250")
    assert_equal(list(parse_content(content).numbers.values()), [[12.5] * 30])
    assert parse_content(content, encoding="cp1250").names == ["Prędkość", "Ilość"]
