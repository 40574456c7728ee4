"""Readers and writers. The format follows the extension, and a further ``.gz`` compresses any text format."""

from importlib import import_module
from typing import Any

# Loaded on first use: reading a discrete model should not pay for importing SciPy.
_HOMES = {
    "read_evidence": "evidence",
    "read_matrix": "matrices",
    "read_model": "models",
    "read_partition": "vectors",
    "read_vector": "vectors",
    "write_assignment": "answers",
    "write_evidence": "evidence",
    "write_marginals": "answers",
    "write_matrix": "matrices",
    "write_model": "models",
    "write_vector": "vectors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
