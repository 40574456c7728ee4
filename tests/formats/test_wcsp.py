import pytest

import distbp

TEXT = """mine 3 2 5 {top}
2 2 2
0 7 0
1 0 0 1
0 {big}
2 0 1 {big} 2
0 0 0
1 0 1
2 1 2 0 1
0 0 {top}
{last}
"""


def read(folder, text):
    (folder / "model.wcsp").write_text(text)
    return distbp.read_model(folder / "model.wcsp")


@pytest.mark.parametrize("big", [5, 10**4, 10**12])
@pytest.mark.parametrize("last", ["1 2 0 1 1 {big}", "3 0 1 2 0 2 0 0 1 {big} 1 0 1 {big}"])
@pytest.mark.parametrize("method", ["auto", "join-graph"])
def test_the_energy_is_the_cost(tmp_path, big, last, method):
    model = read(tmp_path, TEXT.format(big=big, top=2**63 - 1, last=last.format(big=big)))
    assert [model.energy(states) for states in ([0, 0, 1], [1, 0, 1], [1, 0, 0])] == [
        7 + 2 * big,
        8 + big,
        float("inf"),
    ]
    result = distbp.most_probable(model, method=method)
    assert (result.energy, result.optimal) == (7 + big, True)
    assert result.history[-1].details["energy"] == pytest.approx(7 + big)


def test_costs_that_no_probability_holds_give_no_marginals(tmp_path):
    model = read(tmp_path, TEXT.format(big=10**4, top=10**5, last="0 0 0"))
    for call in distbp.marginals, lambda model: distbp.write_model(tmp_path / "model.uai", model):
        with pytest.raises(distbp.InputError, match="costs are too large"):
            call(model)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("1 2 0 2 1 3", "ends within the tuples of function 4"),
        ("1 2 0 1 2 3", "line 11: function 4 names a state"),
        ("1 3 0 0", "function 4 names variable 3"),
        ("1 2 0 1 1 -3", "expected a cost"),
        ("3 0 1 2 -1 salldiff var 1", "'salldiff' is no table"),
        ("0 0 0 0", "numbers go on"),
    ],
)
def test_a_fault_is_named(tmp_path, last, cause):
    with pytest.raises(distbp.InputError, match=cause):
        read(tmp_path, TEXT.format(big=5, top=100, last=last))
