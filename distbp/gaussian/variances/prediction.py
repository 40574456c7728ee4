"""The variances of linear functions of a field.

Many short rows are read off the selected inverse, after zeros have joined each row's nodes in the pattern.
A row takes a solve instead if it is long, if its terms cancel, or if that is cheaper for all.
"""

import numpy as np
import scipy.sparse as sp

from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.variances.field import Field
from distbp.gaussian.variances.forms import quadratic_forms

_FEWEST_FOR_INVERSION = 64
# For each entry of the prior, a solve takes about as long as this many operations of factoring and inverting.
_SOLVE_FLOPS = 40
_REMEDY = "take the rows' products with samples from variances='estimate'"


def predicted_variances(rows: sp.csr_array, field: Field) -> Vector:
    """Return the variance of each row's product with the `field`."""
    prior, rows = field.problem.prior, field.problem.constraints.on_free(rows)
    lengths, values = np.diff(rows.indptr).astype(float), np.zeros(rows.shape[0])
    pending = lengths > 0
    short = np.flatnonzero(pending & (lengths**2 <= max(prior.size, 100)))
    pairs, flops = rows[short], _SOLVE_FLOPS * len(short) * (prior.nnz + prior.size)
    if len(short) >= _FEWEST_FOR_INVERSION and field.factorise(_REMEDY, pairs, flops):
        assert field.factor
        forms, terms = quadratic_forms(field.factor.invert(covariances=True).covariances, pairs)
        values[short] = forms + field.kriging.change_in(pairs)
        pending[short] = field.kriging.cancelled(values[short], terms)
    else:
        field.factorise(_REMEDY)
    values[pending] = field.kriging.variances_of(rows[pending])
    return values
