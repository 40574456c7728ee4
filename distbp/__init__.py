"""Distributed message passing for sparse linear systems, Gaussian fields and discrete graphical models."""

import logging
from importlib import import_module
from typing import Any

from distbp.errors import ClusterError, InputError, Interrupted, NotConvergedError

__version__ = "0.1.0"

# Names load on first use, so that a program pays only for the imports of the solvers it calls.
_HOMES = {
    "solve": "gaussian.solver",
    "Solver": "gaussian.solver",
    "SolveResult": "gaussian.result",
    "RowSource": "gaussian.sharded.sources",
    "ShardedVector": "formats.shards",
    "write_shards": "formats.shards",
    "diagnose": "diagnosis",
    "variances": "gaussian.uncertainty.variances",
    "Variances": "gaussian.uncertainty.options",
    "posterior": "gaussian.uncertainty.posterior",
    "Posterior": "gaussian.uncertainty.posterior",
    "MatrixDiagnosis": "gaussian.diagnosis",
    "Cluster": "runtime.cluster",
    "Delays": "runtime.delays",
    "Inference": "discrete.inference",
    "Marginals": "discrete.sum_product.result",
    "marginals": "discrete.inference",
    "JoinGraph": "discrete.join_graph",
    "join_graph": "discrete.join_graph",
    "Model": "discrete.model",
    "Index": "discrete.names",
    "most_probable": "discrete.labelling.solver",
    "Labelling": "discrete.labelling.result",
    "grid_model": "discrete.labelling.pairwise",
    "graph_model": "discrete.labelling.pairwise",
    "PairwiseModel": "discrete.labelling.pairwise",
    "Potts": "discrete.labelling.terms",
    "TruncatedLinear": "discrete.labelling.terms",
    "TruncatedQuadratic": "discrete.labelling.terms",
    "Table": "discrete.labelling.terms",
    "read_evidence": "formats",
    "read_matrix": "formats",
    "read_model": "formats",
    "read_partition": "formats",
    "read_vector": "formats",
    "write_evidence": "formats",
    "write_assignment": "formats",
    "write_marginals": "formats",
    "write_matrix": "formats",
    "write_model": "formats",
    "write_vector": "formats",
    "as_model": "discrete.adapters",
    "gaussian_field": "gaussian.graph_fields",
    "laplacian": "gaussian.graph_fields",
}
_MODULES = ("covers", "gallery", "plots")

__all__ = ["ClusterError", "InputError", "Interrupted", "NotConvergedError", *_HOMES]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
