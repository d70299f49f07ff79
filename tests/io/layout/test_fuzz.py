"""Any file yields a table or a descriptive error, and written tables round-trip."""

import csv
import io
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from gpu_anomaly.io.formats import open_source
from gpu_anomaly.preprocessing import number_parsing
from gpu_anomaly.preprocessing.number_parsing import NumberFormatDetector
from tests.io.helpers import parse_content

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("small_batches")]
fuzz_settings = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TOKENS = [
    *"0159.,;|\t \"'\n\r#-+e%$(){}[]:?\0\x1a\x1f\ufeff\u00a0é²",
    "12.5",
    "a,b\n",
    "1,2\n",
    "Total",
    " bar",
]
fragments = st.lists(st.sampled_from(TOKENS), max_size=12).map("".join)


def assert_parses_or_raises_value_error(content):
    try:
        result = parse_content(content)
    except ValueError as error:
        assert type(error) is ValueError
        assert str(error).startswith("in.csv")
    else:
        assert result.positions == sorted(set(result.positions))


@fuzz_settings
@given(st.lists(st.tuples(fragments, st.integers(1, 30)), max_size=6))
def test_arbitrary_text_parses_or_raises(repetitions):
    assert_parses_or_raises_value_error("".join(text * count for text, count in repetitions))


@fuzz_settings
@given(st.sampled_from(["a,b,c\n" + "x,1.5,2\n" * 20, '{"a":1,"b":"x"}\n' * 9]), st.data())
def test_corrupted_file_parses_or_raises(content, data):
    content = content.encode()
    for _ in range(data.draw(st.integers(1, 3))):
        offset = data.draw(st.integers(0, len(content)))
        fragment = data.draw(st.binary(max_size=4) | fragments.map(str.encode))
        content = (
            content[:offset]
            + fragment
            + content[offset + data.draw(st.sampled_from([0, 3, 999])) :]
        )
    assert_parses_or_raises_value_error(content)


@fuzz_settings
@given(
    st.lists(
        st.tuples(fragments, st.floats(-1e9, 1e9), st.integers(0, 99)), min_size=5, max_size=40
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example(  # The second row is labelled, and its quantity equals the sum of the rows before it.
    [("", 9.5, 3), (" Total Fitness ", 20.25, 3), *[("", 7.5 + i, 40 - i) for i in range(6)]],
    ";",
    csv.QUOTE_MINIMAL,
)
def test_csv_module_output_round_trips(rows, delimiter, quoting):
    rows = [
        [f"2031-03-{i + 1:02}", f"n{text}n", repr(x), str(n)] for i, (text, x, n) in enumerate(rows)
    ]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [list("abcd"), *rows]
    )
    result = parse_content(file.getvalue().replace("\0", "").encode())
    assert result.names == list("abcd")
    assert list(map(list, zip(*result.cells.values(), strict=True))) == [
        [cell.replace("\0", "") for cell in row] for row in rows
    ]


@fuzz_settings
@given(st.lists(fragments, min_size=1, max_size=5), st.sampled_from(".,"))
def test_number_parser_agrees_with_float(cells, mark):
    values, invalid_indices = NumberFormatDetector(
        pa.record_batch({"x": cells}), ValueError, decimal=mark
    ).parse("x")
    for i, (cell, value) in enumerate(zip(cells, values, strict=True)):
        assert (
            np.isnan(value)
            if i in invalid_indices
            else not np.isfinite(value) or number_parsing.find_affixes(cell)
        )
        if mark == "." and cell.isascii() and "\x1f" not in cell:
            with suppress(ValueError):
                assert value == float(cell) or np.isinf(float(cell))


WORDS = ["North", "South", "Oslo", "ok", "fail", "Main hall", "tcp", "udp", "4+", "none"]
NUMBER_GENERATORS = [
    lambda rng, i: f"{rng.gauss(0, 5):.2f}",
    lambda rng, i: str(rng.randint(-3, 3)),
]
CELL_GENERATORS = [
    *NUMBER_GENERATORS,
    lambda rng, i: str(i + 1),
    lambda rng, i: str(2**i),
    lambda rng, i: f"{i % 28 + 1} Jan 2031",
    lambda rng, i: WORDS[min(int(rng.expovariate(0.4)), 9)],
    lambda rng, i: " ".join(rng.sample(WORDS, 3)),
    lambda rng, i: rng.choice(["", "1.5", "NA"]),
    lambda rng, i: rng.choice(["", "", "", "late, again", "see #4"]),
    lambda rng, i: "",
]


def test_clean_table_has_no_skipped_rows():
    for rng in map(random.Random, range(150)):
        generators = [
            rng.choice(NUMBER_GENERATORS),
            *rng.choices(CELL_GENERATORS, k=rng.choice([1, 2, 5])),
        ]
        rng.shuffle(generators)
        names = ["time", "air temp", "amount (EUR)", "b", "x5", "Kind"][: len(generators)]
        rows = [
            [generate(rng, i) for generate in generators] for i in range(rng.choice([5, 12, 40]))
        ]
        csv.writer(file := io.StringIO(), delimiter=rng.choice(",;\t")).writerows([names, *rows])
        Path("in.csv").write_text(file.getvalue(), newline="")
        source = open_source("in.csv")
        assert (source.names, sum(len(batch.cells) for batch in source.iter_batches())) == (
            names,
            len(rows),
        )
