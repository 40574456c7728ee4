from decimal import Decimal

import numpy as np
import pytest

from distbp import InputError
from distbp.formats import numbers
from distbp.formats.numbers import number_lines, parse_numbers
from distbp.formats.scanner import scan


@pytest.fixture(params=["plain", "compiled"], autouse=True)
def either_parser(request, monkeypatch):
    monkeypatch.setattr(numbers, "SCANNER_FROM", 0 if request.param == "compiled" else 1 << 60)


def any_floats(count):
    values = np.random.default_rng(0).integers(0, 2**64, count, np.uint64).view(np.float64)
    return values[np.isfinite(values)]


@pytest.mark.parametrize("style", ["{!r}", "{:.16e}", "{:.18E}", "{:.25g}", "{:.5g}", "{:+.12f}"])
def test_every_digit_is_rounded_as_python_does(style):
    values = np.concatenate([any_floats(10_000), np.random.default_rng(1).normal(size=10_000)])
    words = [style.format(value) for value in values.tolist()]
    assert parse_numbers(" ".join(words), "f").values.tolist() == [float(word) for word in words]


def test_numbers_halfway_between_floats():
    values = np.random.default_rng(2).uniform(1, 2, 2000) * 2.0 ** np.arange(40, 60).repeat(100)
    words = [str((Decimal(x) + Decimal(np.nextafter(x, np.inf))) / 2) for x in values.tolist()]
    words += ["9007199254740993", "9007199254740993.00000000000001", "1e23", "5e-324", "0e999", "1e-99999999"]
    assert parse_numbers("\n".join(words), "f").values.tolist() == [float(word) for word in words]


def test_the_scanner_converts_ordinary_numbers_itself():
    assert len(scan(number_lines(np.random.default_rng(3).normal(size=5000)))[2]) == 0


def test_spellings_comments_and_lines():
    found = parse_numbers("4.5D+02\t.5 # 9\n\n% 8\n-3. +1d0 7.4e-005", "f", first_line=10)
    assert found.values.tolist() == [450, 0.5, -3, 1, 7.4e-5]
    assert [found.line(k) for k in range(5)] == [10, 10, 13, 13, 13]


@pytest.mark.parametrize(
    "word",
    ["4,5", "1_0", "0x10", "1e", "1e+", "e5", ".", "-", "1.2.3", "1-2", "nan", "inf", "1e999", "٣", "2x"],
)
def test_what_is_no_number_is_named_with_its_line(word):
    with pytest.raises(InputError) as caught:
        parse_numbers(f"1 2\n\n3 {word} 4\nworse", "f")
    assert str(caught.value).startswith(f"f, line 3: {word!r} is not a finite number")


@pytest.mark.parametrize("count", [100, 60_000])
def test_written_numbers_read_back_bit_for_bit(count):
    values = any_floats(count)
    assert parse_numbers(number_lines(values).decode(), "f").values.tobytes() == values.tobytes()
