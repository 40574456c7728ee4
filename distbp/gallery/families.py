"""The named families of linear systems.

A size is a grid's shape, as a tuple or as text such as ``"300x200"``, or the length of all its sides.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

from distbp.errors import InputError, suggestion
from distbp.gallery.elasticity import elastic_rows, positions
from distbp.gallery.grids import dirichlet_rows, jump_rows, observed_rows, power_rows, shuffled_rows
from distbp.gallery.irregular import mesh_rows, powerlaw_rows
from distbp.gallery.problem import LinearProblem
from distbp.gallery.sizes import Shape, Size, checked_seed, grid_shape


def poisson2d(size: Size, seed: int = 0) -> LinearProblem:
    """The 5-point Laplacian with a Dirichlet boundary.

    Examples
    --------
    >>> poisson2d((1, 3)).matrix().toarray().tolist()
    [[4.0, -1.0, 0.0], [-1.0, 4.0, -1.0], [0.0, -1.0, 4.0]]
    """
    return _on_grid("poisson2d", grid_shape(size, 2), seed, 5, dirichlet_rows, (1.0, 1.0))


def poisson3d(size: Size, seed: int = 0) -> LinearProblem:
    """The 7-point Laplacian with a Dirichlet boundary."""
    return _on_grid("poisson3d", grid_shape(size, 3), seed, 7, dirichlet_rows, (1.0, 1.0, 1.0))


def aniso2d(size: Size, seed: int = 0) -> LinearProblem:
    """`poisson2d` with the coupling between grid rows scaled by 1e-3."""
    return _on_grid("aniso2d", grid_shape(size, 2), seed, 5, dirichlet_rows, (1e-3, 1.0))


def jump2d(size: Size, seed: int = 0) -> LinearProblem:
    """Diffusion on 10 x 10 patches with coefficients 10^U(-3, 3), harmonic means and one side grounded."""
    return _on_grid("jump2d", grid_shape(size, 2), seed, 5, jump_rows, seed)


def membrane(size: Size, seed: int = 0) -> LinearProblem:
    """A first-order Gaussian field: the grid's graph Laplacian plus 1 at a random 5% of the nodes."""
    return _on_grid("membrane", grid_shape(size, 2), seed, 5, observed_rows, 1, seed)


def thinplate(size: Size, seed: int = 0) -> LinearProblem:
    """A second-order Gaussian field: `membrane` with the Laplacian squared. It is not walk-summable."""
    return _on_grid("thinplate", grid_shape(size, 2), seed, 13, observed_rows, 2, seed)


def mesh(size: Size, seed: int = 0) -> LinearProblem:
    """Linear finite elements on the Delaunay triangulation of one random point in each cell of a grid."""
    return _on_grid("mesh", grid_shape(size, 2), seed, 7, mesh_rows, seed)


def shuffled2d(size: Size, seed: int = 0) -> LinearProblem:
    """`poisson2d` with its nodes numbered at random."""
    shape = grid_shape(size, 2)
    build = partial(shuffled_rows, shape, seed)
    return LinearProblem("shuffled2d", math.prod(shape), None, checked_seed(seed), 5, build)


def powerlaw(size: Size, seed: int = 0) -> LinearProblem:
    """The Laplacian plus 0.01 I of a graph with hubs: `size` nodes, or a shape's product, 4 edges each."""
    n = math.prod(grid_shape(size))
    return LinearProblem("powerlaw", n, None, checked_seed(seed), 9, partial(powerlaw_rows, n, seed))


def elastic2d(size: Size, seed: int = 0) -> LinearProblem:
    """Plane strain on a grid of cells, with two unknowns a node, clamped at the start of the first axis."""
    return _body("elastic2d", grid_shape(size, 2), seed, 13)


def elastic3d(size: Size, seed: int = 0) -> LinearProblem:
    """`elastic2d` with trilinear elements, and three unknowns a node."""
    return _body("elastic3d", grid_shape(size, 3), seed, 51)


def matern(
    size: Size, seed: int = 0, *, correlation_range: float = 10.0, variance: float = 1.0, alpha: int = 2
) -> LinearProblem:
    """The precision tau^2 (kappa^2 I + L)^alpha of a Matern field on a grid of one to three dimensions.

    Parameters
    ----------
    size
        The grid's shape; one number is the side of a square.
    correlation_range
        The distance, in cells, at which the correlation has fallen to about 0.14.
    variance
        The marginal variance far from the boundary. It doubles at an edge, which reflects.
    alpha
        The order, 1 to 4. The smoothness is ``alpha - dimensions / 2``, which must be positive.

    Examples
    --------
    >>> prior = matern((40, 60), correlation_range=8, variance=4).matrix()
    >>> prior.shape
    (2400, 2400)
    """
    shape = grid_shape(size, 2 if isinstance(size, Integral) or str(size).isdecimal() else None)
    if len(shape) > 3 or alpha not in range(len(shape) // 2 + 1, 5):
        raise InputError(
            "a Matern field needs 1 to 3 dimensions and a whole alpha up to 4, above half their number, "
            f"not {len(shape)} dimensions and alpha={alpha}"
        )
    if not (0 < correlation_range < math.inf and 0 < variance < math.inf):
        raise InputError(f"{correlation_range=} and {variance=} must be positive")
    nu = alpha - len(shape) / 2
    kappa2 = 8 * nu / correlation_range**2
    tau2 = math.gamma(nu) / (math.gamma(alpha) * (4 * math.pi) ** (len(shape) / 2) * kappa2**nu * variance)
    width = sum(2**k * math.comb(len(shape), k) * math.comb(int(alpha), k) for k in range(4))
    return _on_grid("matern", shape, seed, width, power_rows, int(alpha), kappa2, tau2)


FAMILIES: dict[str, Callable[..., LinearProblem]] = {
    family.__name__: family
    for family in (
        poisson2d, poisson3d, aniso2d, jump2d, membrane, thinplate, powerlaw, mesh, shuffled2d, matern,
        elastic2d, elastic3d,
    )
}  # fmt: skip


def linear_problem(name: str, size: Size, seed: int = 0) -> LinearProblem:
    """Return the member of a family given by name.

    Examples
    --------
    >>> linear_problem("membrane", "10000x10000")
    LinearProblem(name='membrane', n=100000000, grid=(10000, 10000), seed=0)
    """
    if name not in FAMILIES:
        raise InputError(
            f"there is no problem {name!r}.{suggestion(name, FAMILIES)} Choose from {', '.join(FAMILIES)}."
        )
    return FAMILIES[name](size, seed)


def _body(name: str, cells: Shape, seed: int, width: int) -> LinearProblem:
    shape = (cells[0], *(side + 1 for side in cells[1:]))
    (n,) = grid_shape(len(shape) * math.prod(shape), 1)
    build, coordinates = partial(elastic_rows, shape), partial(positions, shape)
    return LinearProblem(name, n, None, checked_seed(seed), width, build, len(shape), coordinates)


def _on_grid(
    name: str, shape: Shape, seed: int, width: int, rows: Callable[..., Any], *settings: Any
) -> LinearProblem:
    build = partial(rows, shape, *settings)
    return LinearProblem(name, math.prod(shape), shape, checked_seed(seed), width, build)
