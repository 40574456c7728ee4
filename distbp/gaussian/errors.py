"""The ways in which a matrix can fail to be symmetric positive definite, and a way to warn."""

import sys
import warnings

from distbp.errors import InputError

NEGATIVE = -1e-9
"""Below this, v'Av / v'Dv is negative by more than rounding."""


class AsymmetricError(InputError):
    """The matrix differs from its transpose by more than rounding."""


class IndefiniteError(InputError):
    """The matrix has a negative eigenvalue. `evidence` says how that was found."""

    def __init__(self, evidence: str, kind: str = "indefinite") -> None:
        super().__init__(f"the matrix is {kind}, not positive definite: {evidence}")
        self.evidence = evidence
        self.kind = kind


class InconsistentError(InputError):
    """The matrix is singular and b is not in its range."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"the matrix is singular and the system is inconsistent: {evidence}")


class SingularError(InputError):
    """The matrix has no inverse, so the field is improper."""

    def __init__(self, evidence: str = "its least eigenvalue is within rounding of zero") -> None:
        super().__init__(
            f"the precision matrix is singular, so some variances are infinite: {evidence}. "
            "The field is improper; add observations, or constraints such as a zero sum on each island"
        )


def warn(message: str) -> None:
    """Give a `RuntimeWarning` at the line that called distbp."""
    level = 2
    while sys._getframe(level - 1).f_globals.get("__name__", "").partition(".")[0] == "distbp":
        level += 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
