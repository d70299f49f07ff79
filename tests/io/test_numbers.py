import pickle

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_equal

from gpu_anomaly.preprocessing.number_parsing import NumberFormatDetector


def parse_cells(*cells):
    notation = NumberFormatDetector(pa.record_batch({"x": cells}), ValueError).infer_format("x")
    return pickle.loads(pickle.dumps(notation)).parse(pa.array(cells))


@pytest.mark.parametrize(
    "template",
    [
        *("{} bar", "{}bar", "{} °C", "{}°", "{} m/s", "{} m³/h", "{}\u00a0kW", "{}V", "{}円"),
        *("USD {}", "{} EUR", "R$ {}", "{} zł", "kr. {}", "'{}'", "€ {}", "{} ₽"),
    ],
)
@pytest.mark.parametrize("mark", ".,")
def test_units_and_currencies(template, mark):
    cells = [template.format(number.replace(".", mark)) for number in ("3.99", "-12", "1200.5")]
    assert_equal(parse_cells(*cells, "", "0"), ([3.99, -12, 1200.5, np.nan, 0], []))


def test_sign_before_currency_symbol():
    assert_equal(parse_cells("-R$ 12,50", "R$ 3,00", "R$ -1,25").values, [-12.5, 3, -1.25])


def test_debits_and_credits():
    assert_equal(parse_cells("1,200.50 CR", "3.00 DR", "0.00").values, [1200.5, -3, 0])
    assert_equal(parse_cells("1,200.50 CR", "3.00").values, [-1200.5, 3])


def test_sign_notations():
    cells = (
        "12.5-",
        "\u221212.5",
        "\u201312.5",
        "($12.50)",
        "-$12.5",
        "$-12.5",
        "12.50 €-",
        "-125e-1",
    )
    assert_equal(parse_cells(*cells, "1e-1", "+$1,012.").values, [-12.5] * 8 + [0.1, 1012])


@pytest.mark.parametrize("token", ["?", "#DIV/0!", " #N/A ", "#VALUE!"])
def test_missing_value_tokens(token):
    assert_equal(parse_cells("1.5", token), ([1.5, np.nan], []))


@pytest.mark.parametrize("other", ["1.5", "$1.5"])
def test_infinities(other):
    cells = ("inf", "-Infinity", "1e999", "-∞")
    assert_equal(parse_cells(other, *cells), ([1.5, np.inf, -np.inf, np.inf, -np.inf], []))


@pytest.mark.parametrize(
    ("typical", "mismatched"),
    [("3.5 kW", "3.5 MW"), ("3.5", "3.5 bar"), ("3.5", "10k"), ("3.5", "-3.5-"), ("3.5", "ca. 4")],
)
def test_mismatched_unit_is_not_a_number(typical, mismatched):
    assert list(parse_cells(*[typical] * 20, mismatched).invalid_offsets) == [20]


@pytest.mark.parametrize(
    "cells", [("10k", "5k"), ("4G", "5G"), ("pump 1", "pump 2"), ("1 h", "5 min")]
)
def test_text_with_digits_stays_text(cells):
    assert len(parse_cells(*cells).invalid_offsets) == 2


@pytest.mark.parametrize(("mark", "other"), [(".", "x"), (",", "2,5")])
def test_assumed_decimal_mark_is_ambiguous_with_three_digit_integers(mark, other):
    cells = [f"1{mark}{200 + i}" for i in range(9)]
    assert (
        NumberFormatDetector(pa.record_batch({"x": cells, "y": [other] * 9}), ValueError)
        .parse("x")
        .values[0]
        == 1.2
    )
    with pytest.raises(ValueError, match="decimals or thousands"):
        NumberFormatDetector(
            pa.record_batch({"x": [*cells, "955"], "y": [other] * 10}), ValueError
        ).infer_format("x")
