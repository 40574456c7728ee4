"""A source's checkpoint is of one of two kinds: that of the blocks, or of the whole system on the driver."""

from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.matrix import Vector
from distbp.gaussian.sharded.loading import whole_term
from distbp.gaussian.sharded.sources import Source, original_ids
from distbp.gaussian.solver import system_fingerprint
from distbp.gaussian.system import System
from distbp.gaussian.validation import check_matrix, check_vectors
from distbp.runtime.checkpoint import Snapshot, fingerprint


def shards_fingerprint(term: int, b: Vector | None) -> str:
    """Return the name of a source in the blocks' checkpoint, from the sum of their terms and a given b."""
    return fingerprint("shards", term % 2**64, b)


def read_own(path: Any, problem: str) -> Snapshot | None:
    """Return the snapshot in a file, or None if that is not a checkpoint of `problem`."""
    try:
        return Snapshot.read(path, problem)
    except InputError:
        return None


def bring_to_driver(path: Any, source: Source, given_b: Vector | None, A: Any, b: Any) -> None:
    """If the blocks wrote the checkpoint, rewrite it as one of the whole system A x = b."""
    saved = read_own(path, shards_fingerprint(whole_term(source), given_b))
    if saved is None:
        return
    matrix, x, b = check_matrix(A), np.empty(source.n), check_vectors(b, source.n, "b").ravel()
    x[original_ids(source, slice(0, source.n))] = saved.arrays["x"]
    system = System(Conditioned(matrix), b, 0.0, 0.0)
    _, start, _ = system.for_method(system.conditioned.definite, system.from_caller(x), 1.0)
    assert start is not None
    Snapshot(saved.iteration, {"x": start}).write(path, system_fingerprint(matrix, b)())
