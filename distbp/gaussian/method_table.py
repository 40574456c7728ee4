"""The table of linear methods. A method is imported on first use, so a run loads only its own kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from distbp.gaussian.methods.base import Method


class Listing(NamedTuple):
    """Where a method's class is, and which of `SolveOptions.demands` it `takes`.

    A `direct` method costs much once and little for each solve, and can tell how much beforehand.
    """

    module: str
    title: str
    takes: frozenset[str] = frozenset()
    direct: bool = False
    asynchronous: str | None = None
    """The method that stands in for this one under `async`."""


_SWEEPS = frozenset({"damping", "async"})

# `auto` iterates with the first method that takes all that the options demand, and keeps the first such
# direct one standing by.
METHODS = {
    "multilevel": Listing("multigrid.method", "Multigrid", frozenset({"c"}), asynchronous="async-multilevel"),
    "async-multilevel": Listing("schwarz.method", "Schwarz", frozenset({"c", "async"})),
    "exact": Listing("cholesky.method", "Cholesky", direct=True),
    "min-sum": Listing("relaxation.method", "MinSum", _SWEEPS | {"c", "any c", "sweep"}),
    "jacobi": Listing("relaxation.method", "Jacobi", _SWEEPS),
    "gauss-seidel": Listing("relaxation.method", "GaussSeidel", _SWEEPS),
}


def method_class(name: str) -> "type[Method]":
    """Return the class of the method `name`."""
    listing = METHODS[name]
    return getattr(import_module(f"{__package__}.methods.{listing.module}"), listing.title)


def first_taking(demands: frozenset[str], direct: bool) -> str | None:
    """Return the name of the first direct, or iterative, method that meets all `demands`."""
    names = (name for name, listing in METHODS.items() if listing.direct == direct)
    return next((name for name in names if demands <= METHODS[name].takes), None)
