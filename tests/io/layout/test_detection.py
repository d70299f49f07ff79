"""The table is detected regardless of the content above, below and between its rows."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

from tests.io.helpers import parse_content, parse_table

EXPORTS_DIRECTORY = Path(__file__).parents[2] / "fixtures/exports"
X = np.random.default_rng(0).normal([70, 4, 1200], [2, 0.1, 300], (60, 3)).round(2)
SITES = ["North", "South", "Main hall"]
LEADING_CELLS = {
    "": lambda i: "",
    "when,": lambda i: f"2031-03-04 10:{i:02},",
    "site,": lambda i: f"{SITES[i % 3]},",
    "name,": lambda i: f"{chr(65 + i % 26)}{chr(97 + i // 26)}n,",
}
TOTALS = ",".join(f"{total:.2f}" for total in X.sum(axis=0))
MEANS = ",".join(f"{mean:.2f}" for mean in X.mean(axis=0))


def format_rows(leading_column="", row_slice=slice(None)):
    lines = [
        LEADING_CELLS[leading_column](i) + ",".join(f"{v:.2f}" for v in x) + "\n"
        for i, x in enumerate(X)
    ]
    return "".join(lines[row_slice])


@pytest.fixture(params=["one batch", "many"])
def batching(request):
    if request.param == "many":
        request.getfixturevalue("small_batches")


@pytest.mark.parametrize(
    "name", sorted(p.name for p in EXPORTS_DIRECTORY.glob("[a-z]*") if "clean" not in p.name)
)
def test_exports_match_their_clean_versions(name, batching):
    result, expected = (
        parse_table(EXPORTS_DIRECTORY / name),
        parse_table((EXPORTS_DIRECTORY / name).with_suffix(".clean.csv")),
    )
    assert_equal(result.numbers, expected.numbers)
    assert name == "two_row_header.csv" or result.names[: len(expected.names)] == expected.names


# <H> is the header, <R> the rows, <A> and <B> their halves, and _ an empty leading cell.
LAYOUT_TEMPLATES = {
    "units": "<H>_degC,bar,l/min\n<R>",
    "two rows of units": "<H>_[C],[bar],-\n_Avg,,Max\n<R>",
    "units, then a blank": "<H>_degC,bar,l/min\n\n<R>",
    "a logger banner": "_TOA5,4711,CR1000\n<H>_degC,bar,l/min\n<R>",
    "groups": "_Pump,,Valve\n<H><R>",
    "groups that repeat": "_Pump,Pump,Valve\n<H><R>",
    "a padded title": "Report,,_\n<H><R>",
    "settings": "Serial,12345\nInterval,10\n<H><R>",
    "padded settings": "Serial:,12345,_\nInterval:,10,_\n,,_\n<H><R>",
    "long settings": "".join(f"Setting {chr(65 + i)},{i}\n" for i in range(40)) + "\n<H><R>",
    "long comments": "# Gauge 7, at 12.5, 3, 4\n" * 700 + "<H><R>",
    "station coordinates": "724666,DENVER,CO,-7.0,39.7,-104.8,1793\n<H><R>",
    "a small table above": "_lat,lon,height\n_52.5,13.4,38\n\n<H><R>",
    "a bare summary above": f"_{MEANS}\n\n<H><R>",
    "a bare summary, with no blank": f"_{MEANS}\n<H><R>",
    "concatenated under dated titles": "Export of 3 March\n<H><A>Export of 14 March\n<H><B>",
    "totals under a rule": f"<H><R>_---,---,---\n_{TOTALS}\n",
    "a code fence": "```csv\n<H><R>```\n",
    "concatenated": "<H><A><H><B>",
    "concatenated with BOMs": "\ufeffReport\n<H>_C,bar,l\n<A>\ufeffReport\n<H>_C,bar,l\n<B>",
    "concatenated with blanks": "<H><A>\n<H><B>",
    "comments among the rows": "<H><A># restarted\n<B>",
    "a footer": "<H><R>\n(60 rows affected)\nPrinted by Ann, Bo, Cy, Di and Ed, today, here\n",
    "NUL bytes after a power failure": "<H><R>" + "\0" * 5000,
    "totals with no label": f"<H><R>_{TOTALS}\n",
    "totals after a blank": f"<H><R>\n_{TOTALS}",
    "totals, then a footer": f"<H><R>_{TOTALS}\nPrinted today\n",
    "one total": f"<H><R>_,,{X[:, 2].sum():.2f}\n",
    "a total beside averages": f"<H><R>_{MEANS.rsplit(',', 1)[0]},{X[:, 2].sum():.2f}\n",
}


@pytest.mark.parametrize("leading_column", LEADING_CELLS)
@pytest.mark.parametrize("name", LAYOUT_TEMPLATES)
def test_surrounding_content_is_skipped(name, leading_column, monkeypatch):
    monkeypatch.setattr("gpu_anomaly.io.source.BATCH_BYTES", 700)
    substitutions = {
        "<H>": leading_column + "a,b,c\n",
        "<R>": format_rows(leading_column),
        "_": "," * bool(leading_column),
    }
    substitutions |= {
        "<A>": format_rows(leading_column, slice(30)),
        "<B>": format_rows(leading_column, slice(30, None)),
    }
    result = parse_content(
        re.sub("<.>|_", lambda match: substitutions[match[0]], LAYOUT_TEMPLATES[name])
    )
    assert_equal(result.numbers, dict(zip("abc", X.T, strict=True)))
    assert "Skipped" in result.notes or name.startswith("NUL")


@pytest.mark.parametrize("label", ["Summe", "合計", "Total:", ""])
@pytest.mark.parametrize("leading_column", ["when,", "site,"])
def test_totals_in_any_language_are_skipped_with_adjacent_means(leading_column, label, batching):
    for tail in (f"{label},{TOTALS}\nMean,{MEANS}\n", f"Mean,{MEANS}\n{label},{TOTALS}\n"):
        result = parse_content(f"{leading_column}a,b,c\n{format_rows(leading_column)}{tail}")
        assert_equal(result.numbers["c"], X[:, 2])
        assert "2 line(s) with the totals of the rows above: 62, 63" in result.notes


@pytest.mark.parametrize(
    ("content", "row_count"),
    [
        (
            "when,c\n" + "".join(f"2031-03-{i:02},{i}.5\n" for i in range(1, 11)) + "2031-03-11,60",
            11,
        ),
        ("c\n5\n-3\n2\n-1\n3\n", 5),
        ("site,c\nx,0\nx,0\nx,7\nx,0\ny,7\n", 5),
        ("site,a,b,c\n" + format_rows("site,") + "East,1,2,9000000\n", 61),
        ("site,a,b,c\n" + format_rows("site,") + "East,,,\n", 61),
        ("site,a,b,c\nEast,,,\nWest,?,?,1\n" + format_rows("site,"), 62),
        ("East,1.5,2.5,3.5\n" + format_rows("site,"), 61),
        ("0,1,2\n" + format_rows() + "0,1,2\n", 61),
    ],
)
def test_data_rows_are_kept(content, row_count, batching):
    assert len(parse_content(content).positions) == row_count


@pytest.mark.parametrize("leading_column", LEADING_CELLS)
@pytest.mark.parametrize("n_rows_before", [1, 2, 30, 59])
def test_text_row_within_data_is_not_a_header(leading_column, n_rows_before):
    for header in ("", leading_column + "a,b,c\n"):
        text_row = LEADING_CELLS[leading_column](n_rows_before) + "err,err,err\n"
        with pytest.raises(ValueError, match=f"line {n_rows_before + 1 + bool(header)}, .*'err'"):
            parse_content(
                header
                + format_rows(leading_column, slice(n_rows_before))
                + text_row
                + format_rows(leading_column, slice(n_rows_before, None))
            )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n" + "70,25,4,5\n71,5,4,25\n", "2 names, but the rows have 4"),
        ("a,b\n" + "70.25,1,200.5\n71.5,1,300.25\n", "2 names, but the rows have 3"),
        ("name,a\nAnn,pending\nBo,1\nCy,2\nDi,3\n", "line 2, column 'a'"),
        ("land,2019,2021,all\n" + format_rows("name,"), "pass --header"),
    ],
)
def test_ambiguous_layout_is_rejected(content, message):
    with pytest.raises(ValueError, match=message):
        parse_content(content)


def format_total_row(leading_column, label, row_slice=slice(None)):
    return (
        f"{label}," * bool(leading_column)
        + ",".join(f"{v:.2f}" for v in X[row_slice].sum(axis=0))
        + "\n"
    )


@pytest.mark.parametrize("sample_rows", [5000, 25])
@pytest.mark.parametrize("label", ["Subtotal", "Итого", ""])
@pytest.mark.parametrize("leading_column", LEADING_CELLS)
def test_totals_are_skipped_at_any_position(
    leading_column, label, sample_rows, batching, monkeypatch
):
    monkeypatch.setattr("gpu_anomaly.io.layout.grid.SUBTOTAL_SAMPLE_ROWS", sample_rows)
    header, slices = leading_column + "a,b,c\n", [slice(0, 12), slice(12, 40), slice(40, 60)]
    groups, total = (
        [
            format_rows(leading_column, row_slice)
            + format_total_row(leading_column, label, row_slice)
            for row_slice in slices
        ],
        format_total_row(leading_column, label),
    )
    for body, row_count in (
        ("".join(groups), 3),
        ("".join(groups) + total, 4),
        (header.join(groups), 3),
        (total + format_rows(leading_column), 1),
    ):
        result = parse_content(header + body)
        assert_equal(result.numbers, dict(zip("abc", X.T, strict=True)))
        counts = re.findall(r"(\d+) line\(s\) with the totals", result.notes)
        assert sum(map(int, counts)) == row_count


@pytest.mark.parametrize("label", ["Gesamt", ""])
def test_subtotals_of_a_single_column(label):
    groups = X[:, 2].reshape(3, -1)
    parts = ("".join(f"x,{v}\n" for v in g) + f"{label},{g.sum():.2f}\n" for g in groups)
    assert_equal(parse_content("site,c\n" + "".join(parts)).numbers["c"], X[:, 2])


def test_random_rows_are_not_detected_as_subtotals():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        samples = (rng.normal(0, 2, (400, 2)), rng.poisson(1, (400, 2)), rng.pareto(1, (400, 2)))
        values = samples[seed % 3].round(seed % 2)
        dates = rng.choice(["2031-03-04", "2031-03-05", ""], 400)
        lines = [f"{when},{a},{b}\n" for when, (a, b) in zip(dates, values, strict=True)]
        assert len(parse_content("when,a,b\n" + "".join(lines)).positions) == 400


def test_total_can_be_a_category_value():
    rng = np.random.default_rng(0)
    lines = [f"{rng.choice(['Shell', 'Total', 'Esso'])},{rng.integers(1, 4)}\n" for _ in range(90)]
    assert len(parse_content("brand,pumps\n" + "".join(lines)).positions) == 90


def test_mismatched_totals_are_kept_and_reported():
    half = f"{format_rows('site,')}Subtotal,1,2,3\n"
    assert "--skip-lines 62,123." in parse_content(f"site,a,b,c\n{half}{half}").notes


@pytest.mark.parametrize(("outer", "inner"), [";,", ",\t", ",;", "|,"])
def test_table_inside_quoted_field_does_not_determine_delimiter(outer, inner):
    cell = "\n".join(inner.join(row) for row in ["pqrs", "1234", "5678", "9012"])
    lines = [f'{i}{outer}"{cell}"{outer}{i}.5\n' for i in range(20)]
    result = parse_content(outer.join("abc") + "\n" + "".join(lines))
    assert (result.names, result.cells["b"]) == (list("abc"), [cell] * 20)


@pytest.mark.parametrize(
    "content",
    [
        "x,2,3\ny,2.5,3.5\nz,1.5,2.5\n",
        "10,20,30\n4.5,5.5,6.5\n7.1,8.2,9.3\n",
        "1,2\n3.5,4.5\n5.5,6.5\n",
        "A,1.5,2\nB1,2.5,3\nB2,3.5,4\nB3,1,1\n",
        "5 kg,3\n5.5 kg,4\n6.5 kg,5\n7.5 kg,1\n",
        "2031-03-04,1.5\n" + "".join(f"2031-03-04 0{i}:00,{i}.25\n" for i in (1, 2, 3)),
    ],
)
def test_small_table_keeps_its_first_row(content):
    assert len(parse_content(content).positions) == content.count("\n")


def test_preceding_table_is_not_skipped_as_preamble():
    with pytest.raises(ValueError, match="2 names, but the rows have 4"):
        parse_content(
            "when,a\n" + "2031-03-04 09:00,1.5\n" * 20 + "when,a,b,c\n" + format_rows("when,")
        )


@pytest.mark.parametrize("quote", ["", '"'])
def test_truncated_last_line_is_kept_and_reported(quote):
    line = f"{quote}2031-03-04 11:00{quote},-71.25,1.5e3,1250.75,{quote}fine{quote}"
    head = "when,a,b,c,note\n" + format_rows("when,").replace("\n", ",fine\n")
    for length in range(2, line.index("fine") - 1 - len(quote), 3):
        result = parse_content(head + line[:length])
        assert (len(result.positions), result.truncated_lines) == (61, [62])
        assert "Line 62 is truncated" in result.notes


@pytest.mark.parametrize(
    ("content", "names", "row_count"),
    [
        ("date,101,205,307\n" + format_rows("when,"), ["date", "101", "205", "307"], 60),
        (
            "kind,size\n" + "a,big\nb,big\na,small\nb,small\nc,big\nc,small\n" * 5,
            ["kind", "size"],
            30,
        ),
        ("address,kind\n12 Main St,a\n14 Side St,b\n7 Main St,a\n", ["address", "kind"], 3),
        ("a b\n1,5 2,5\n3,5 4,25\n", ["a", "b"], 2),
        ("1,5 2,5\n3,5 4,25\n", ["column_1", "column_2"], 2),
        ("x\n1,5\n2,7\n3,4\n", ["column_1", "x"], 3),
        ("a,b\n1,2\n", ["a", "b"], 1),
        ("1.5,2\n", ["column_1", "column_2"], 1),
        ('a, b\n"Smith, J", "1,234.5"\n"Li, K", "7.5"\n', ["a", "b"], 2),
        ("tags,a\nx;1;y,1.5\nx;2;z,2.5\n", ["tags", "a"], 2),
        ("#YY MM WSPD\n#yr mo m/s\n31 1 2.5\n31 2 3.5\n", ["#YY", "MM", "WSPD"], 2),
        ("when,Pump,,Valve\n,a,b,c\n" + format_rows("when,"), ["when", "a", "b", "c"], 60),
        ("#,a,b,c\n" + format_rows("name,"), ["#", "a", "b", "c"], 60),
        (
            "Device,PX-200\nSerial,12345\ntime,temp\n" + "10:00,1.5\n10:01,2\n10:02,3\n" * 3,
            ["time", "temp"],
            9,
        ),
        ("time,temp\nUTC,°C\n10:00,1.5\n10:01,2\n", ["time", "temp"], 2),
        (
            "Hill\n11.2 340 m rev\n" + "3 4 5.5 6\n3 5 6.5 7\n",
            [f"column_{i}" for i in (1, 2, 3, 4)],
            2,
        ),
        ("who,kind\nAnn,rare\n" + "".join(f"{c}x,a\n" for c in "BCDEFGHI"), ["who", "kind"], 9),
        ("'-dT,b,c\n" + format_rows(), ["-dT", "b", "c"], 60),
    ],
)
def test_column_names_are_detected(content, names, row_count):
    result = parse_content(content)
    assert (result.names, len(result.positions)) == (names, row_count)
