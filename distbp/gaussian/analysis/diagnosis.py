"""What can be said of a matrix before a run."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distbp.gaussian.analysis.walks import Walks, diagnose_walks
from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.driver import Driver
from distbp.gaussian.errors import AsymmetricError, IndefiniteError
from distbp.gaussian.matrix import spectrum
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import Matrix
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import InMemory, whole_of
from distbp.gaussian.method_table import METHODS
from distbp.gaussian.options import SolveOptions
from distbp.resources import format_bytes
from distbp.results import Result
from distbp.runtime.block import Block, Step
from distbp.runtime.run import Run

# An elimination of a few seconds is the most that definiteness is worth.
_ELIMINATION_FLOPS = 6e10
_ELIMINATION_ENTRIES = 8_000_000


@dataclass(frozen=True, repr=False, eq=False)
class MatrixDiagnosis(Result):
    """What `distbp.diagnose` found out about a matrix. None means undecided, or not applicable.

    ``print(diagnosis)`` says it in words.

    Attributes
    ----------
    symmetric, positive_definite, singular, walk_summable : bool or None
    spectral_radius : float or None
        Of ``|R|``, where ``R = I - D^-1/2 A D^-1/2``. This estimate is a lower bound, and
        `spectral_radius_bound` an upper one.
    scaling : numpy.ndarray or None
        For a walk-summable matrix, a positive s that makes ``diag(s) A diag(s)`` diagonally dominant.
    plain_is_safe : bool or None
        Whether min-sum with c = 1 is certain to converge, under any blocks and schedule.
    c, damping : float or None
        A safe edge weight, and the damping that keeps it stable under parallel sweeps or on many blocks.
    method : str or None
        The method with which ``method="auto"`` would start, and `memory` its estimated peak in bytes.
    evidence : str
        Why the matrix is or is not symmetric positive definite.
    """

    symmetric: bool
    positive_definite: bool | None = None
    singular: bool | None = None
    walk_summable: bool | None = None
    spectral_radius: float | None = None
    spectral_radius_bound: float | None = None
    scaling: Vector | None = None
    plain_is_safe: bool | None = None
    c: float | None = None
    damping: float | None = None
    method: str | None = None
    memory: int | None = None
    evidence: str = ""

    def summary(self) -> dict[str, str]:
        """Return a label and a few plain words for each finding."""
        if not self.symmetric:
            return {"symmetric": f"no: {self.evidence}", "auto would": self._choice()}
        words = {
            "symmetric": "yes",
            "positive definite": f"{_word(self.positive_definite)}: {self.evidence}",
            "walk-summable": _word(self.walk_summable) + self._radius(),
            "c = 1 is safe": _word(self.plain_is_safe),
        }
        if self.c is not None:
            damped = f", with damping {self.damping:.3g} for parallel sweeps or many blocks"
            words["safe c"] = f"{self.c:.4g}{damped if self.damping else ''}"
        return words | {"auto would": self._choice()}

    def _choice(self) -> str:
        if self.method is None or self.memory is None:
            return "refuse it"
        fallback = ", and switch to exact if it is slow" * (not METHODS[self.method].direct)
        return f"take {self.method}, in about {format_bytes(self.memory)}{fallback}"

    def _radius(self) -> str:
        lower, upper = self.spectral_radius, self.spectral_radius_bound
        if lower is None or upper is None:
            return ""
        if self.walk_summable is None:
            return f": the spectral radius of |R| lies between {_near_one(lower)} and {_near_one(upper)}"
        return f": the spectral radius of |R| is about {_near_one(lower)}"

    def __str__(self) -> str:
        return "\n".join(f"{label:<18} {text}" for label, text in self.summary().items())


def diagnose_matrix(A: Any, **options: Any) -> MatrixDiagnosis:
    """Diagnose `A`; see `distbp.diagnose`."""
    settings = SolveOptions.parse(options)
    settings.reject(*sorted(settings.given - {"memory_limit", "seed"}), because="to a diagnosis")
    settings = replace(settings, workers=0)
    with Run(settings) as run:
        return _diagnose(A, settings, run)


def _diagnose(A: Any, options: SolveOptions, run: Run) -> MatrixDiagnosis:
    try:
        matrix = whole_of(A, run, dirichlet=True)
    except AsymmetricError as error:
        return MatrixDiagnosis(False, evidence=str(error).partition(": ")[2])
    except IndefiniteError as error:
        try:
            return _indefinite(error, diagnose_walks(whole_of(A, run, minors=False, dirichlet=True)))
        except IndefiniteError:
            return _indefinite(error, None)  # Without a positive diagonal there is no R.
    if matrix.profile.dirichlet:
        evidence = f"{matrix.profile.dirichlet} (counting from 0), but only Dirichlet rows make it so"
        return MatrixDiagnosis(False, evidence=evidence, **_first_method(matrix, options, run))
    walks = diagnose_walks(matrix)
    try:
        found = _safe_settings(matrix, walks) | _definiteness(matrix, walks, options, run)
    except IndefiniteError as error:
        return _indefinite(error, walks)
    return MatrixDiagnosis(
        symmetric=True,
        walk_summable=walks.summable,
        spectral_radius=walks.lower,
        spectral_radius_bound=walks.upper,
        scaling=walks.scaling,
        plain_is_safe=walks.summable,
        **found,
        **_first_method(matrix, options, run),
    )


def _indefinite(error: IndefiniteError, walks: Walks | None) -> MatrixDiagnosis:
    return MatrixDiagnosis(
        symmetric=True,
        positive_definite=False,
        walk_summable=False,
        spectral_radius=None if walks is None else walks.lower,
        spectral_radius_bound=None if walks is None else walks.upper,
        plain_is_safe=False,
        evidence=error.evidence,
    )


def _safe_settings(matrix: Matrix, walks: Walks) -> dict[str, Any]:
    if walks.summable:
        return {"c": 1.0, "damping": 0.0}
    R = alone(spectrum.correlations(ALONE, matrix.local))
    return {"c": alone(spectrum.safe_weight(ALONE, R)), "damping": alone(spectrum.safe_damping(ALONE, R))}


def _definiteness(matrix: Matrix, walks: Walks, options: SolveOptions, run: Run) -> dict[str, Any]:
    if walks.summable:
        return {"positive_definite": True, "singular": False, "evidence": "every walk-summable matrix is"}
    roundings = _roundings_from_singular(matrix, options, run)
    floating = matrix.null_space.labels.max() + 1 if matrix.null_space else 0
    if floating:
        evidence = f"it is singular, as all rows sum to zero in {floating:,} of its connected components"
    elif roundings == 0:
        evidence = "float64 cannot tell it from a singular matrix"
    elif roundings is None:
        return {
            "evidence": "no direction of negative curvature was found, and elimination would take too long"
        }
    else:
        return {"positive_definite": True, "singular": False, "evidence": "its Cholesky factor exists"}
    return {"positive_definite": False, "singular": True, "evidence": evidence}


def _roundings_from_singular(matrix: Matrix, options: SolveOptions, run: Run) -> float | None:
    if matrix.nnz > _ELIMINATION_ENTRIES:
        return None
    with closing(Deployment("exact", InMemory(matrix), options)) as factor:
        if factor.analyse(run, _ELIMINATION_FLOPS).flops > _ELIMINATION_FLOPS or not factor.fits(run):
            return None
        return factor.run(_roundings, lambda _: None, run)[0]


def _roundings(block: Block, _: None) -> Step[float]:
    method = yield from resident(block).ready(block)
    return (yield from method.roundings_from_singular(block))


def _first_method(matrix: Matrix, options: SolveOptions, run: Run) -> dict[str, Any]:
    with closing(Driver(InMemory(matrix), options)) as driver:
        chosen = driver.decide(run)
        return {"method": chosen.name, "memory": int(chosen.memory())}


def _word(finding: bool | None) -> str:
    return "undecided" if finding is None else "yes" if finding else "no"


def _near_one(radius: float) -> str:
    """Show enough digits to tell the radius from 1."""
    gap = max(abs(1 - radius), 1e-16)
    return f"{radius:.{int(np.clip(2 - np.floor(np.log10(gap)), 4, 15))}g}"
