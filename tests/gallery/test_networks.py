import numpy as np
import pytest

from distbp import InputError, Model, gallery


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: gallery.random_network(30, 3, 3, seed=seed),
        lambda seed: gallery.random_network(2, 3, seed=seed),
        lambda seed: gallery.grid_network((3, 5), seed=seed),
        lambda seed: gallery.grid_network((1, 5), seed=seed),
        lambda seed: gallery.noisy_or_network(20, 4, seed=seed),
    ],
)
def test_networks_are_seeded_acyclic_and_normalised(build):
    model = build(1)
    scopes = [model.scope(f) for f in range(model.n_factors)]
    assert sorted(scope[-1] for scope in scopes) == list(range(model.n_variables))
    assert all(scope[-1] == scope.max() for scope in scopes)
    assert all(np.allclose(model.table(f).sum(axis=-1), 1) for f in range(model.n_factors))
    assert np.array_equal(model.values, build(1).values)
    assert not np.array_equal(model.values, build(2).values)


def test_noisy_or_causes_act_independently():
    off = gallery.noisy_or_network(10, 3, leak=0.1).table(9)[..., 0] / 0.9
    assert off[1, 1, 1] == pytest.approx(off[1, 0, 0] * off[0, 1, 0] * off[0, 0, 1])


def test_a_code_word_meets_its_checks_and_the_channel_errs_as_it_should():
    model, sent = gallery.coding_network(2000, 4, noise=0.5)
    assert all(model.table(f)[tuple(sent[model.scope(f)])] == 1 for f in range(4000, 6000))
    assert model.table(4000).sum() == 16
    guessed = model.values[:8000].reshape(-1, 2).argmax(axis=1)
    assert (guessed != sent).mean() == pytest.approx(0.1587, abs=0.02)


def test_sampled_evidence_follows_the_network():
    model = Model([2, 2], [([1, 0], [[0, 1], [1, 0]]), ([1], [0.2, 0.8])], bayesian=True)
    samples = np.array([[*gallery.sampled_evidence(model, 2, seed=seed).values()] for seed in range(400)])
    assert (samples.sum(axis=1) == 1).all()
    assert samples[:, 1].mean() == pytest.approx(0.8, abs=0.06)
    with pytest.raises(InputError, match="Bayesian"):
        gallery.sampled_evidence(gallery.ising_grid(2), 1)
