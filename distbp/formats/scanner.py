"""A compiled scanner for large texts of numbers. It leaves to Python the words it is not sure of."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partitioners.jit import kernel

_MAX_EXPONENT = 270
_MAX_DIGITS = 18


def _power_of_ten(exponent: int) -> tuple[float, float]:
    """Return two floats whose sum is 10^exponent to 106 bits."""
    top, bottom = 10 ** max(exponent, 0), 10 ** max(-exponent, 0)
    high_top, high_bottom = (top / bottom).as_integer_ratio()
    return top / bottom, (top * high_bottom - high_top * bottom) / (bottom * high_bottom)


_POWERS = np.array([_power_of_ten(e) for e in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)])


def scan(data: bytes) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Return the values, their count at each line's end, and (index, start, stop) of the words declined."""
    codes = np.frombuffer(data + b"\n", np.uint8)
    # Room for the worst case. Pages that are never written cost nothing.
    values, declined = np.empty(len(codes) // 2), np.empty((len(codes) // 2, 3), np.int64)
    ends = np.empty(np.count_nonzero(codes == 10), np.int64)
    left = _scan(codes, _POWERS, values, ends, declined)
    return values[: ends[-1]], ends, declined[:left]


@kernel(inline=True, fastmath=False)
def _halves(x: float) -> tuple[float, float]:
    spread = 134217729.0 * x
    high = spread - (spread - x)
    return high, x - high


@kernel(inline=True, fastmath=False)
def _scaled(digits: int, cut: bool, high: float, low: float) -> float:
    # digits * (high + low) = p + e to 100 bits (Dekker's product). If every value within the error of
    # p + e rounds alike, that is the correctly rounded number; otherwise NaN.
    a = float(digits)
    p = a * high
    (a1, a2), (b1, b2) = _halves(a), _halves(high)
    e = (((a1 * b1 - p) + a1 * b2 + a2 * b1) + a2 * b2) + (a * low + float(digits - np.int64(a)) * high)
    error = p * 2.0**-95
    below, above = p + (e - error), p + (e + error + (high if cut else 0.0))
    return below if below == above else np.nan


@kernel(fastmath=False)
def _scan(codes: Any, powers: Any, values: Any, ends: Any, declined: Any) -> int:
    # The text ends in a line break, which stops every inner loop.
    at, one = np.uint64(0), np.uint64(1)
    count = line = left = 0
    while at < len(codes):
        code = codes[at]
        if code == 32 or 9 <= code <= 13:
            if code == 10:
                ends[line] = count
                line += 1
            at += one
            continue
        start, negative = at, code == 45
        if negative or code == 43:
            at += one
        digits, exponent, seen, fraction, cut = 0, 0, False, 0, False
        while True:
            code = codes[at]
            if 48 <= code <= 57:
                seen = True
                if digits < 4 * 10 ** (_MAX_DIGITS - 1):
                    digits = 10 * digits + (code - 48)
                    exponent -= fraction
                else:
                    cut |= code != 48
                    exponent += 1 - fraction
            elif code == 46 and not fraction:
                fraction = 1
            else:
                break
            at += one
        if code | 33 == 101:  # one of E, e, D, d
            at += one
            sign, power = -1 if codes[at] == 45 else 1, 0
            if codes[at] == 45 or codes[at] == 43:
                at += one
            seen &= 48 <= codes[at] <= 57
            while 48 <= codes[at] <= 57 and power < 10_000:
                power = 10 * power + (codes[at] - 48)
                at += one
            exponent += sign * power
        while not (codes[at] == 32 or 9 <= codes[at] <= 13):
            seen = False
            at += one
        if not seen or abs(exponent) > _MAX_EXPONENT:
            value = np.nan
        elif exponent == 0 and not cut:
            value = float(digits)
        else:
            value = _scaled(
                digits, cut, powers[exponent + _MAX_EXPONENT, 0], powers[exponent + _MAX_EXPONENT, 1]
            )
        if value != value:
            declined[left, 0], declined[left, 1], declined[left, 2] = count, start, at
            left += 1
        values[count] = -value if negative else value
        count += 1
    return left
