"""What a `Solver` tells of the field whose precision is its matrix."""

import scipy.sparse as sp

from distbp.gaussian.deployment import Deployment
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.variances import forms
from distbp.gaussian.variances.choice import require_room_for_variances
from distbp.gaussian.variances.exact import Factored, Selected, caveat_at, require_room_for_samples
from distbp.gaussian.variances.options import Variances
from distbp.gaussian.variances.proper import load_proper
from distbp.runtime.run import Run

# The blocks' values, their indices on the way here, and the matrix that holds them.
_BYTES_PER_COVARIANCE = 48


class FieldQueries:
    """The answers for one set of values. The inversion is made when it is first needed, and then kept."""

    def __init__(self, deployment: Deployment, run: Run) -> None:
        load_proper(deployment, run)
        self._deployment = deployment
        self._selected: Selected | None = None
        self._definite = False

    def log_det(self, run: Run) -> float:
        """Return log det A."""
        return self._checked(run).log_det()

    def sample(self, count: int, seed: int, run: Run) -> Vector:
        """Return draws of covariance A^-1, one in each row."""
        require_room_for_samples(count, self._deployment.source.size, run)
        require_room_for_variances(self._deployment.source, run)
        return self._checked(run).sample(count, seed)

    def variances(self, covariances: bool, run: Run) -> Variances:
        """Return a result whose arrays are the caller's to change."""
        selected = self._inverted(covariances, run)
        matrix = sp.csr_array(selected.covariances, copy=True) if covariances else None
        return selected._replace(values=selected.values.copy(), covariances=matrix).result(run)

    def trace(self, change: object, run: Run) -> float:
        """Return tr(A^-1 `change`)."""
        rows = forms.checked_change(change, self._deployment.source.size)
        return forms.trace(self._inverted(True, run).covariances, rows)

    def _checked(self, run: Run) -> Factored:
        factor = Factored(self._deployment, run)
        if not self._definite:
            caveat_at(factor.roundings())
            self._definite = True
        return factor

    def _inverted(self, covariances: bool, run: Run) -> Selected:
        if self._selected is None or (covariances and self._selected.covariances is None):
            source = self._deployment.source
            require_room_for_variances(source, run)
            if covariances:
                run.require_memory(_BYTES_PER_COVARIANCE * source.entries, "the covariances", driver=True)
            self._selected = Factored(self._deployment, run).invert(covariances)
            self._definite = True
        return self._selected
