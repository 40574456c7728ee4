"""Generated problems. A linear one can build any range of its rows alone, and the same for any split."""

from distbp.gallery.families import (
    FAMILIES,
    aniso2d,
    elastic2d,
    elastic3d,
    jump2d,
    linear_problem,
    matern,
    membrane,
    mesh,
    poisson2d,
    poisson3d,
    powerlaw,
    shuffled2d,
    thinplate,
)
from distbp.gallery.networks import (
    coding_network,
    grid_network,
    ising_grid,
    noisy_or_network,
    random_network,
    sampled_evidence,
)
from distbp.gallery.problem import LinearProblem

__all__ = [
    "FAMILIES",
    "LinearProblem",
    "aniso2d",
    "coding_network",
    "elastic2d",
    "elastic3d",
    "grid_network",
    "ising_grid",
    "jump2d",
    "linear_problem",
    "matern",
    "membrane",
    "mesh",
    "noisy_or_network",
    "poisson2d",
    "poisson3d",
    "powerlaw",
    "random_network",
    "sampled_evidence",
    "shuffled2d",
    "thinplate",
]
