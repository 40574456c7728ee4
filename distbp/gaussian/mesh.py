"""Matern fields on a triangle mesh, by finite elements.

See Lindgren, Rue and Lindstrom (2011), "An explicit link between Gaussian fields and Gaussian Markov random
fields: the stochastic partial differential equation approach".
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.spatial import Delaunay, KDTree, QhullError

from distbp.errors import InputError
from distbp.gaussian.matrix.checks import finite, real_array
from distbp.gaussian.matrix.rows import Vector

# A triangle lower than this share of its longest side has no area, and a point no further outside is on it.
_FLAT = 1e-9
_PAIRS_AT_ONCE = 2**18


class Mesh:
    """Triangles in the plane, which carry a field that is linear on each.

    Parameters
    ----------
    points : array_like, nodes x 2
        The nodes' positions.
    triangles : array_like of int, triangles x 3, optional
        The nodes of each triangle. By default, those of the Delaunay triangulation.

    Attributes
    ----------
    points, triangles : numpy.ndarray
    mass : numpy.ndarray
        The area that each node stands for, so that ``mass @ x`` is the integral of the field.
    stiffness : scipy.sparse.csr_array
        G, for which x'Gx is the integral of the squared gradient.

    Examples
    --------
    >>> mesh = Mesh([[0, 0], [1, 0], [0, 1], [1, 1]], [[0, 1, 2], [1, 3, 2]])
    >>> mesh.projector([[0.25, 0.5]]).toarray()
    array([[0.25, 0.25, 0.5 , 0.  ]])
    >>> mesh.precision(correlation_range=2, variance=1).shape
    (4, 4)
    """

    def __init__(self, points: Any, triangles: Any = None) -> None:
        self.points = _positions(points, "points").copy()
        size = len(self.points)
        self.triangles = _delaunay(self.points) if triangles is None else _checked(triangles, size)
        sides, areas = _sides(self.points, self.triangles)
        for k in np.flatnonzero(areas == 0)[:1]:
            raise InputError(f"triangle {k} has no area: its nodes {self.triangles[k]} lie on a line")
        self.mass = np.bincount(self.triangles.ravel(), areas.repeat(3) / 3, size)
        for node in np.flatnonzero(self.mass == 0)[:1]:
            raise InputError(f"node {node} is in no triangle; leave out repeated and unused points")
        elements = np.einsum("tid,tjd->tij", sides, sides) / (4 * areas[:, None, None])
        places = self.triangles.repeat(3, axis=1).ravel(), np.tile(self.triangles, 3).ravel()
        self.stiffness = sp.csr_array((elements.ravel(), places), (size, size))

    def precision(self, correlation_range: float, variance: float = 1.0) -> sp.csr_array:
        """Return the precision of the nodes' values in a Matern field of smoothness 1.

        Its correlation falls to 0.14 at `correlation_range`. The `variance` is that far from the boundary,
        where it doubles. All these matrices store the same entries, among them those of H'H for a projector.
        """
        return self._combined(correlation_range, variance, (1, 2, 1))

    def precision_derivative(self, correlation_range: float, variance: float = 1.0) -> sp.csr_array:
        """Return the derivative of `precision` by the logarithm of `correlation_range`.

        That by the logarithm of `variance` is minus the precision itself.
        """
        return self._combined(correlation_range, variance, (-2, 0, 2))

    def _combined(self, correlation_range: float, variance: float, counts: tuple[int, ...]) -> sp.csr_array:
        for name, value in (("correlation_range", correlation_range), ("variance", variance)):
            if np.ndim(value) or not 0 < real_array(value, name) < math.inf:
                raise InputError(f"{name} must be a positive number, not {value!r}")
        kappa_squared, (pattern, terms) = 8 / correlation_range**2, self._terms
        weights = np.array([kappa_squared, 1, 1 / kappa_squared]) * counts / (4 * math.pi * variance)
        # A product by BLAS may round two mirror images differently.
        data = np.einsum("t,te->e", weights, terms)
        return sp.csr_array((data, pattern.indices.copy(), pattern.indptr.copy()), pattern.shape)

    @cached_property
    def _terms(self) -> tuple[sp.csr_array, Vector]:
        """The pattern of nodes at most two sides apart, and on it the mass C, G and G C^-1 G."""
        G = self.stiffness
        linked = sp.csr_array((np.ones(G.nnz), G.indices, G.indptr))
        pattern = (linked @ linked).sorted_indices()
        C = sp.diags_array(self.mass, format="csr")
        terms = (sp.csr_array(term + term.T) for term in (C, G, G @ C.power(-1) @ G))
        places = pattern.tocoo().coords
        return pattern, np.array([term[places] / 2 for term in terms])

    def projector(self, locations: Any) -> sp.csr_array:
        """Return H, for which H x is the field at each of the `locations`, an array of two columns."""
        locations = _positions(locations, "locations")
        weights, nodes = np.empty((len(locations), 3)), np.empty((len(locations), 3), np.int32)
        for first in range(0, len(locations), _PAIRS_AT_ONCE):
            self._locate(
                locations, np.arange(first, min(first + _PAIRS_AT_ONCE, len(nodes))), weights, nodes, 1
            )
        starts = np.arange(0, nodes.size + 1, 3, dtype=np.int32)
        H = sp.csr_array((weights.ravel(), nodes.ravel(), starts), (len(nodes), len(self.points)))
        H.sort_indices()
        H.eliminate_zeros()
        return H

    @cached_property
    def _centres(self) -> KDTree:
        return KDTree(self.points[self.triangles].mean(axis=1))

    def _locate(self, locations: Vector, wanted: Any, weights: Vector, nodes: Any, count: int) -> None:
        """Look in the `count` triangles with the nearest centres, and in more for what is not found."""
        candidates = self.triangles[self._centres.query(locations[wanted], count)[1].reshape(-1, count)]
        x, y = np.moveaxis(self.points[candidates] - locations[wanted, None, None], -1, 0)
        shares = np.roll(x, 1, -1) * np.roll(y, 2, -1) - np.roll(x, 2, -1) * np.roll(y, 1, -1)
        shares /= shares.sum(axis=-1, keepdims=True)
        best = np.arange(len(wanted)), shares.min(axis=-1).argmax(axis=1)
        inside = np.where(shares[best] > _FLAT, shares[best], 0.0)
        weights[wanted], nodes[wanted] = inside / inside.sum(axis=1, keepdims=True), candidates[best]
        missed = wanted[shares[best].min(axis=1) < -_FLAT]
        if len(missed) and count == len(self.triangles):
            raise InputError(f"locations[{missed[0]}] = {locations[missed[0]]} lies outside the mesh")
        count = min(8 * count, len(self.triangles))
        step = max(1, _PAIRS_AT_ONCE // count)
        for first in range(0, len(missed), step):
            self._locate(locations, missed[first : first + step], weights, nodes, count)


def _positions(values: Any, name: str) -> Vector:
    array = real_array(values, name)
    if sp.issparse(array) or array.ndim != 2 or array.shape[1] != 2:
        raise InputError(f"{name} must be an array with the two columns x and y, but has shape {array.shape}")
    return finite(array.astype(np.float64, copy=False), name)


def _checked(triangles: Any, size: int) -> np.ndarray:
    array = real_array(triangles, "triangles")
    if array.ndim != 2 or array.shape[1] != 3 or array.dtype.kind not in "iu" or not len(array):
        raise InputError(
            f"triangles must be rows of three node numbers, not {array.dtype} of shape {array.shape}"
        )
    for node in array[(array < 0) | (array >= size)][:1]:
        raise InputError(f"a triangle has the node {node}, but nodes run from 0 to {size - 1}")
    return array.astype(np.int32)


def _delaunay(points: Vector) -> np.ndarray:
    try:
        # Far from the origin, as on a national grid, Qhull would take near points for one.
        triangles = Delaunay(points - points[:1]).simplices
    except (QhullError, ValueError):
        raise InputError("a mesh needs at least three points that do not lie on one line") from None
    # Points along a straight boundary leave slivers.
    return triangles[_sides(points, triangles)[1] > 0]


def _sides(points: Vector, triangles: np.ndarray) -> tuple[Vector, Vector]:
    """Return the side opposite each corner, and each triangle's area, which is zero if it is flat."""
    corners = points[triangles]
    sides = np.roll(corners, 1, axis=1) - np.roll(corners, 2, axis=1)
    doubled = np.abs(sides[:, 0, 0] * sides[:, 1, 1] - sides[:, 0, 1] * sides[:, 1, 0])
    return sides, np.where(doubled > _FLAT * (sides**2).sum(axis=2).max(axis=1), doubled / 2, 0.0)
