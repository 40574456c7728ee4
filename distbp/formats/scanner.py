"""A compiled scanner for large texts of numbers. It leaves to Python the words it is not sure of."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partitioners._core.jit import kernel

_MAX_EXPONENT = 270
_MAX_DIGITS = 19
_ONE = np.uint64(1)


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


@kernel(inline=True, fastmath=False, internal=True)
def _halves(x: float) -> tuple[float, float]:
    spread = 134217729.0 * x
    high = spread - (spread - x)
    return high, x - high


@kernel(inline=True, fastmath=False, internal=True)
def _scaled(digits: Any, high: float, low: float) -> float:
    # digits * (high + low) = p + e to 100 bits (Dekker's product). If every value within the error of
    # p + e rounds alike, that is the correctly rounded number; otherwise NaN.
    a = float(digits)
    p = a * high
    (a1, a2), (b1, b2) = _halves(a), _halves(high)
    e = (((a1 * b1 - p) + a1 * b2 + a2 * b1) + a2 * b2) + (a * low + np.int64(digits - np.uint64(a)) * high)
    below, above = p + (e - p * 2.0**-95), p + (e + p * 2.0**-95)
    return below if below == above else np.nan


@kernel(inline=True, allocates=False, internal=True)
def _digits(codes: Any, at: Any, value: Any) -> tuple[Any, Any]:
    while 48 <= codes[at] <= 57:
        value = np.uint64(10) * value + np.uint64(codes[at] & 15)
        at += _ONE
    return at, value


@kernel(inline=True, allocates=False, fastmath=False, internal=True)
def _magnitude(codes: Any, start: Any, powers: Any) -> tuple[Any, float]:
    at, digits = _digits(codes, start, np.uint64(0))
    length, exponent = np.int64(at - start), np.int64(0)
    if codes[at] <= 32 and 0 < length < 16:
        return at, float(np.int64(digits))
    if codes[at] == 46:
        point = at
        at, digits = _digits(codes, at + _ONE, digits)
        exponent = 1 - np.int64(at - point)
        length -= exponent
    sure = length > 0
    while length > _MAX_DIGITS and (codes[start] == 48 or codes[start] == 46):
        length -= codes[start] == 48
        start += _ONE
    if codes[at] | 33 == 101:  # one of E, e, D, d
        sign = codes[at + _ONE]
        first = at + _ONE + np.uint64(sign == 45 or sign == 43)
        at, power = _digits(codes, first, np.uint64(0))
        sure &= 0 < np.int64(at - first) < 5
        exponent += -np.int64(power) if sign == 45 else np.int64(power)
    if not sure or length > _MAX_DIGITS or abs(exponent) > _MAX_EXPONENT:
        return at, np.nan
    return at, _scaled(digits, powers[exponent + _MAX_EXPONENT, 0], powers[exponent + _MAX_EXPONENT, 1])


@kernel(allocates=False, fastmath=False)
def _scan(codes: Any, powers: Any, values: Any, ends: Any, declined: Any) -> Any:
    # The text ends in a line break, which stops every inner loop.
    at = count = line = left = np.uint64(0)
    while at < np.uint64(len(codes)):
        start, code = at, codes[at]
        if code > 32 or not (code == 32 or 9 <= code <= 13):
            at, value = _magnitude(codes, at + np.uint64(code == 45 or code == 43), powers)
            while not (codes[at] == 32 or 9 <= codes[at] <= 13):
                at, value = at + _ONE, np.nan
            if value != value:
                declined[left, 0], declined[left, 1], declined[left, 2] = count, start, at
                left += _ONE
            values[count] = -value if code == 45 else value
            count += _ONE
        if codes[at] == 10:
            ends[line] = count
            line += _ONE
        at += _ONE
    return left
