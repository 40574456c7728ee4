"""Generated problems. A linear one can build any range of its rows alone, and the same for any split."""

from distbp.gallery.families import (
    FAMILIES,
    aniso2d,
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
from distbp.gallery.problem import LinearProblem

__all__ = [
    "FAMILIES",
    "LinearProblem",
    "aniso2d",
    "jump2d",
    "linear_problem",
    "matern",
    "membrane",
    "mesh",
    "poisson2d",
    "poisson3d",
    "powerlaw",
    "shuffled2d",
    "thinplate",
]
