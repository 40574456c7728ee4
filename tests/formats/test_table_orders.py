import itertools
import json

import numpy as np
import pyagrum as gum
import pytest

import distbp
from distbp import InputError, Model, read_model
from distbp.cli.main import main


def joint(model):
    operands = [part for f in range(model.n_factors) for part in (model.table(f), model.scope(f).tolist())]
    return np.einsum(*operands, range(model.n_variables))


def written_by_pgmpy(path, model, **options):
    """pgmpy numbers the variables by their number of states and then by name, so these must not fall."""
    from pgmpy import models
    from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
    from pgmpy.readwrite import UAIWriter

    network = models.DiscreteBayesianNetwork() if model.bayesian else models.DiscreteMarkovNetwork()
    network.add_nodes_from(map(str, range(model.n_variables)))
    for f in range(model.n_factors):
        scope, table = [*map(str, model.scope(f))], model.table(f)
        if model.bayesian:
            network.add_edges_from((parent, scope[-1]) for parent in scope[:-1])
            columns = table.reshape(-1, table.shape[-1]).T
            network.add_cpds(TabularCPD(scope[-1], len(columns), columns, scope[:-1], table.shape[:-1]))
        else:
            network.add_edges_from(itertools.combinations(scope, 2))
            network.add_factors(DiscreteFactor(scope, table.shape, table))
    UAIWriter(network, **options).write(str(path))
    return path


def written_by_pyagrum(path, model):
    network = gum.BayesNet() if model.bayesian else gum.MarkovRandomField()
    for v, count in enumerate(model.cardinalities.tolist()):
        network.add(f"v{v}", count)
    for f in range(model.n_factors):
        scope = [f"v{v}" for v in model.scope(f)]
        if model.bayesian:
            network.addArcs([(parent, scope[-1]) for parent in scope[:-1]])
        tensor = network.cpt(scope[-1]) if model.bayesian else network.addFactor(scope)
        for states in np.ndindex(model.table(f).shape):
            tensor[dict(zip(scope, states, strict=True))] = float(model.table(f)[states])
    (gum.saveBN if model.bayesian else gum.saveMRF)(network, str(path))
    return path


def random_model(seed, bayesian):
    rng = np.random.default_rng(seed)
    counts, order = np.sort(rng.integers(2, 3 + seed % 3, 5)), rng.permutation(5)
    scopes = [[*rng.permutation(order[:k])[:3], order[k]] for k in range(5)]
    tables = [rng.dirichlet(np.ones(counts[scope[-1]]), counts[scope[:-1]].tolist()) for scope in scopes]
    return Model(counts, zip(scopes, tables, strict=True), bayesian=bayesian)


@pytest.mark.parametrize("bayesian", [True, False])
@pytest.mark.parametrize(("order", "write"), [("pgmpy", written_by_pgmpy), ("pyagrum", written_by_pyagrum)])
def test_files_of_the_libraries_are_refused_until_their_order_is_stated(tmp_path, order, write, bayesian):
    for seed in range(12):
        model = random_model(seed, bayesian)
        path = write(tmp_path / "m.uai", model)
        assert joint(read_model(path, table_order=order)) == pytest.approx(joint(model), rel=1e-4)
        if order == "pgmpy" and not bayesian:
            assert joint(read_model(path)) == pytest.approx(joint(model))
            continue
        with pytest.raises(InputError, match=f"table_order='{order}'.*--table-order {order}"):
            read_model(path)


@pytest.mark.parametrize("decimals", [1, 2, 4])
def test_rounding_does_not_hide_pgmpy(tmp_path, decimals):
    for seed in range(12):
        with pytest.raises(InputError, match="pgmpy"):
            read_model(written_by_pgmpy(tmp_path / "m.uai", random_model(seed, True), round_values=decimals))


def test_pgmpy_tables_that_sum_to_one_in_both_orders(tmp_path):
    shift = [np.roll([0.7, 0.2, 0.1], k) for k in range(3)]
    model = Model([3, 3], [([0], [0.5, 0.3, 0.2]), ([0, 1], shift)], bayesian=True)
    with pytest.raises(InputError, match="pgmpy"):
        read_model(written_by_pgmpy(tmp_path / "m.uai", model))
    distbp.write_model(tmp_path / "m.uai", model)
    assert joint(read_model(tmp_path / "m.uai")) == pytest.approx(joint(model))


@pytest.mark.parametrize("write", [written_by_pgmpy, written_by_pyagrum])
def test_no_order_is_needed_where_it_changes_nothing(tmp_path, write):
    model = Model([2, 2], [([0], [0.9, 0.1]), ([0, 1], [[0.8, 0.2], [0.2, 0.8]])], bayesian=True)
    assert joint(read_model(write(tmp_path / "m.uai", model))) == pytest.approx(joint(model))


@pytest.mark.parametrize("table", ["0.9 0.1 0.2 0.8", "0.5 0.1 0.0 0.0", "2.0 1.0 0.5 3.0"])
@pytest.mark.parametrize("comment", ["", " # a family"])
def test_standard_files_open_as_they_are(tmp_path, table, comment):
    path = tmp_path / "m.uai"
    path.write_text(f"BAYES\n2\n2 2\n2\n1 0{comment}\n2 0 1{comment}\n\n2\n0.9 0.1\n4\n{table}\n")
    assert read_model(path).table(1).ravel().tolist() == [*map(float, table.split())]


def test_public_files_are_standard(data):
    paths = [*data.glob("networks/dialects/*.uai"), *data.glob("networks/uai2006/*.uai")]
    assert paths
    for path in paths:
        assert np.array_equal(read_model(path).values, read_model(path, table_order="standard").values)


def test_an_order_that_cannot_apply_is_refused(tmp_path):
    distbp.write_model(tmp_path / "m.uai", random_model(0, False))
    for name, order, cause in [
        ("m.uai", "pyagrum", "in a comment"),
        ("m.uai", "fortran", "table_order"),
        ("m.bif", "pgmpy", r"only to a \.uai"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_model(tmp_path / name, table_order=order)


def test_the_commands_take_the_order(tmp_path, capsys):
    model = Model([2, 2], [([0], [0.9, 0.1]), ([0, 1], [[0.8, 0.2], [0.3, 0.7]])], bayesian=True)
    path = str(written_by_pgmpy(tmp_path / "m.uai", model))
    for command in ("map", "diagnose", "marginals"):
        assert main([command, path]) != 0
        assert "--table-order pgmpy" in " ".join(capsys.readouterr().err.split())
        assert main([command, path, "--table-order", "pgmpy"]) == 0
    for order, expected in (("pgmpy", 0.75), ("standard", 0.74 / 1.08)):
        capsys.readouterr()
        assert main(["marginals", path, "--table-order", order, "--query", "1", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["marginals"]["1"]["0"] == pytest.approx(expected)
