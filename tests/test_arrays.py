from fractions import Fraction

import numpy as np
import pytest

from distbp.arrays import as_array
from distbp.errors import InputError


@pytest.mark.parametrize(
    ("given", "kinds", "complaint"),
    [
        ([[1, 2], [3]], "biuf", "rows differ in length"),
        (np.ma.masked_equal([1, 2], 2), "biuf", "masked"),
        ([1j], "biuf", "real numbers, not complex"),
        (["1"], "biufc", "numbers, not <U1"),
        ([1, None], "biuf", "real numbers, not object"),
        (None, "biuf", "not NoneType"),
        ([10**400], "biuf", "too large"),
        ([1.0], "iu", "integers, not float64"),
    ],
)
def test_what_is_no_array_of_numbers_is_refused_by_name(given, kinds, complaint):
    with pytest.raises(InputError, match=f"^costs .*{complaint}"):
        as_array(given, "costs", kinds)


def test_arrays_pass_as_they_are_and_other_numbers_become_floats():
    array = np.ones(3, np.float32)
    assert as_array(array, "b") is array
    assert as_array([Fraction(1, 2), 2**70], "b").tolist() == [0.5, 2.0**70]
    assert as_array([], "scope", "iu").size == 0
