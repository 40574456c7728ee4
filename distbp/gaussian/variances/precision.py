"""What makes a matrix the precision of a proper field."""

from dataclasses import replace
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.gallery.problem import LinearProblem
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.matrix import Matrix
from distbp.gaussian.validation import check_matrix

LEAST_ROUNDINGS = 10
"""A least eigenvalue within this many roundings of the entries leaves no variance a correct digit."""


class SingularError(InputError):
    """The matrix has no inverse, so the field is improper."""

    def __init__(self, evidence: str = "its least eigenvalue is within rounding of zero") -> None:
        super().__init__(
            f"the precision matrix is singular, so some variances are infinite: {evidence}. "
            "Add observations, or a small multiple of the identity"
        )


def check_precision(A: Any) -> Matrix:
    """Check a matrix, or that of a gallery problem."""
    return check_matrix(A.matrix() if isinstance(A, LinearProblem) else A)


def require_proper(matrix: Matrix) -> None:
    """Raise `SingularError` for the singular matrices that validation has already recognised."""
    if matrix.floating is None:
        return
    node = int(np.argmax(matrix.floating >= 0))
    if not matrix.diagonal[node]:
        raise SingularError(f"row {node} is all zero (counting from 0)")
    size = np.count_nonzero(matrix.floating == matrix.floating[node])
    raise SingularError(
        f"the rows of the {size:,} nodes connected to node {node} each sum to zero, as a graph Laplacian's do"
    )


def for_iteration(matrix: Matrix) -> tuple[Matrix, Any]:
    """Return U A U in the range that iterative methods need, and U's diagonal, which may be one number."""
    conditioned = Conditioned(matrix)
    unit = (1.0 if conditioned.scale is None else conditioned.scale) * 2.0 ** (-conditioned.exponent / 2)
    return replace(conditioned.definite, scale=None), unit
