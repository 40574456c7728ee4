"""The call of METIS, which holds the GIL and cannot be stopped. As a script, it serves a process that can be.

The script reads its arguments from a pipe and answers on another. It loads no NumPy, to start quickly.
"""

import ctypes
import os
import pickle
import signal
import sys
from typing import Any

import pymetis

_PR_SET_PDEATHSIG = 1


def part_graph(arrays: list[Any], blocks: int, recursive: bool, options: dict[str, int]) -> Any:
    """Return each node's block. `arrays` are the CSR structure and the weights of nodes and of edges."""
    indptr, indices, node_weights, edge_weights = arrays
    _, assignment = pymetis.part_graph(
        blocks,
        pymetis.CSRAdjacency(indptr, indices),
        vweights=node_weights,
        eweights=edge_weights,
        recursive=recursive,
        options=pymetis.Options(**options),
    )
    return assignment


def dissection_ranks(arrays: list[Any], options: dict[str, int]) -> Any:
    """Return each node's place in a nested dissection. `arrays` are the CSR structure."""
    return pymetis.nested_dissection(pymetis.CSRAdjacency(*arrays), options=pymetis.Options(**options))[1]


if __name__ == "__main__":
    # The parent decides what Ctrl-C means, and its death ends this process too.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # METIS prints its complaints
        name, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[name](*arguments), answer)
