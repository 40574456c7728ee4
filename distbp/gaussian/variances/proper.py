"""The refusal of a precision matrix whose rows already show that the field is improper."""

import numpy as np

from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.errors import SingularError
from distbp.gaussian.matrix.null_space import NullSpace
from distbp.gaussian.matrix.rows import Vector
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.run import Run


def load_proper(deployment: Deployment, run: Run) -> None:
    """Load the matrix, and raise `SingularError` if it has a `NullSpace`."""
    deployment.load(run)
    profile = deployment.source.profile
    if profile:
        profile.require_symmetric()
    if profile and profile.floats:
        deployment.run(_refuse, lambda _: None, run)


def _refuse(block: Block, _: None) -> Step[None]:
    operator = resident(block).operator
    assert operator.null_space
    return refuse_floating(block, operator.null_space, operator.symmetric.diagonal, operator.ids)


def refuse_floating(block: Block, space: NullSpace, diagonal: Vector, ids: np.ndarray) -> Step[None]:
    """Raise `SingularError` on the block that owns the first floating node."""
    _, sizes = yield from space.sums(block, np.empty((len(ids), 0)))
    node = yield from allreduce(block, ids[space.labels >= 0].min(initial=np.iinfo(np.int32).max), min)
    for i in np.flatnonzero(ids == node):
        if not diagonal[i]:
            raise SingularError(f"row {node} is all zero (counting from 0)")
        raise SingularError(
            f"the rows of the {sizes[space.labels[i], 0]:,.0f} nodes connected to node {node} each sum to "
            "zero, as a graph Laplacian's do"
        )
