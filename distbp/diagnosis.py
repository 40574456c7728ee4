"""One entry point for the diagnosis of matrices and of discrete models."""

from typing import Any

from distbp.errors import InputError


def diagnose(problem: Any, evidence: Any = None, **options: Any) -> Any:
    """Say, before a run, how hard a matrix or a discrete model is. Print the result to read it in words.

    Parameters
    ----------
    problem : sparse matrix, array_like, source of rows or model
        For a matrix: whether it is symmetric, positive definite and walk-summable, which c is safe, and what
        ``method="auto"`` would do. What cannot be decided in seconds is None, never a guess. For a model: the
        induced width, and the memory and work at each i-bound.
    evidence : mapping, optional
        A model's observations, as for `marginals`.
    memory_limit : float, optional
        The bytes that the run would be allowed.
    seed : int, optional

    Returns
    -------
    MatrixDiagnosis or ModelDiagnosis

    Examples
    --------
    >>> d = diagnose([[1, 0.6, 0.6], [0.6, 1, 0.6], [0.6, 0.6, 1]])
    >>> d.positive_definite, d.walk_summable, round(d.spectral_radius, 6), round(d.c, 2)
    (True, False, 1.2, 2.88)
    """
    if _is_model(problem):
        from distbp.discrete.diagnosis import diagnose_model

        return diagnose_model(problem, evidence, **options)
    if evidence is not None:
        raise InputError("evidence applies to a discrete model, not to a matrix")
    from distbp.gaussian.analysis.diagnosis import diagnose_matrix
    from distbp.linear import opened

    return diagnose_matrix(opened(problem), **options)


def _is_model(problem: Any) -> bool:
    """Go by the class's home, so that a matrix never pays for importing the discrete side."""
    homes = ("distbp.discrete.", "pgmpy.", "pyagrum.")
    return any(f"{kind.__module__}.".lower().startswith(homes) for kind in type(problem).__mro__)
