"""Threads that share an object get the serial answers, and a result stays as it was returned."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from enumeration import ising

import distbp
from distbp import Inference, InputError


def in_threads(job, count):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(job, range(count)))


@pytest.mark.parametrize("options", [{}, {"method": "ijgp", "ibound": 4, "blocks": 2, "maxiter": 4}], ids=str)
def test_threads_share_an_inference(options):
    with Inference(ising(11, 11), joint=[0, 1], **options) as inference:

        def ask(k):
            return inference.marginals({k % 20: k % 2})

        serial = [(r.probabilities.copy(), r.joint(0, 1).copy(), r.log_z) for r in map(ask, range(40))]
        for result, (probabilities, joint, log_z) in zip(in_threads(ask, 40), serial, strict=True):
            np.testing.assert_array_equal(result.probabilities, probabilities)
            np.testing.assert_array_equal(result.joint(0, 1), joint)
            assert result.log_z == log_z


def test_closing_waits_for_the_call_in_progress():
    model = ising(11, 11)
    inference, expected = Inference(model), distbp.marginals(model).log_z

    def ask(k):
        try:
            return inference.close() if k == 10 else inference.marginals().log_z
        except InputError as error:
            return str(error)

    answers = in_threads(ask, 30)
    assert answers[-1] == "this Inference is closed"
    assert all(answer in (None, answers[-1], pytest.approx(expected)) for answer in answers)


def test_a_callback_that_asks_its_own_inference_is_refused():
    inference = Inference(ising(3, 3), callback=lambda _: inference.marginals())
    with pytest.raises(InputError, match="callback"):
        inference.marginals()


def test_threads_share_models_graphs_and_results():
    def make():
        model = ising(7, 7)
        pairwise = distbp.grid_model(np.random.default_rng(0).random((9, 9, 3)), distbp.Potts(0.4))
        return model, pairwise, distbp.join_graph(model, 3), distbp.marginals(model)

    def use(k, model, pairwise, graph, result):
        return (
            distbp.marginals(model, {k: 0}).log_z,
            distbp.most_probable(model, {k: 0}, ibound=3, maxiter=2).energy,
            distbp.most_probable(pairwise, {k: 1}, maxiter=5).energy,
            (graph.clusters, graph.edges, graph.external_width, graph.is_valid()),
            result[k].tolist(),
        )

    shared = make()
    assert in_threads(lambda k: use(k, *shared), 6) == [use(k, *make()) for k in range(6)]
