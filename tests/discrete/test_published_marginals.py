"""Answers computed by other programs."""

import math
from pathlib import Path

import numpy as np
import pytest

import distbp
from distbp.discrete.joingraph import budget

BNLEARN = "alarm andes asia child diabetes hailfinder insurance link munin pathfinder water"
NETWORKS = [
    *(f"bnlearn/{name}.bif" for name in BNLEARN.split()),
    *(f"uai2006/cpcs{name}.uai" for name in ("54", "360b", "422b")),
    *(f"uai2014/{name}.uai" for name in ("Grids_14", "Pedigree_11", "Promedus_24", "relational_3")),
]


@pytest.mark.parametrize("name", NETWORKS)
def test_public_answers_are_matched(data, name):
    path = data / "networks" / name
    result = distbp.marginals(distbp.read_model(path), distbp.read_evidence(f"{path}.evid"))
    published = np.array(Path(f"{path}.MAR").read_text().split()[2:], float)
    assert result.exact
    np.testing.assert_allclose(np.concatenate([[len(p), *p] for p in result]), published, atol=2e-6)
    log10_z = float(Path(f"{path}.PR").read_text().split()[-1])
    assert result.log_z / math.log(10) == pytest.approx(log10_z, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", ["Grids_12", "Grids_17", "ObjectDetection_35", "Promedus_17", "linkage_14"])
@pytest.mark.parametrize("memory_limit", [None, 1e7])
def test_the_diagnosis_foretells_auto(data, monkeypatch, name, memory_limit):
    monkeypatch.setattr(budget, "SECONDS", 0.2)
    path = data / "networks" / "uai2014" / f"{name}.uai"
    problem = distbp.read_model(path), distbp.read_evidence(f"{path}.evid")
    found = distbp.diagnose(*problem, memory_limit=memory_limit)
    result = distbp.marginals(*problem, memory_limit=memory_limit, maxiter=1000)  # without sampling
    assert (found.method, found.ibound) == (result.method, result.ibound)


@pytest.mark.parametrize("seed", range(4))
def test_pyagrum_agrees_on_networks_too_large_to_enumerate(seed):
    pyagrum = pytest.importorskip("pyagrum")
    random, network, factors = np.random.default_rng(seed), pyagrum.BayesNet(), []
    states = random.choice([2, 2, 3, 5], 36).tolist()
    for child, count in enumerate(states):
        parents = random.permutation(child)[:2].tolist()
        network.add(f"v{child}", count)
        for parent in reversed(parents):
            network.addArc(parent, child)
        table = random.dirichlet(np.ones(count), [states[v] for v in parents])
        network.cpt(child).fillWith(table.ravel().tolist())
        factors.append(([*parents, child], table))
    evidence = {35: 1, 20: 0}
    engine = pyagrum.LazyPropagation(network)
    engine.setEvidence(evidence)
    result = distbp.marginals(distbp.Model(states, factors), evidence)
    expected = np.concatenate([engine.posterior(v).toarray() for v in range(36)])
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-12)
    assert math.exp(result.log_z) == pytest.approx(engine.evidenceProbability())
