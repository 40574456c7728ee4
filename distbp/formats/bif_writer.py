"""Writing BIF with labelled rows, the form on which its readers agree."""

import graphlib
import re
from itertools import product

import numpy as np

from distbp.discrete.model.network import Model
from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import writing
from distbp.formats.numbers import number_rows

_NEEDS_QUOTES = re.compile(r"[\s{}();,|#%]|/[/*]")


def write_bif(path: PathLike, model: Model) -> None:
    factors = _factor_of_each_variable(path, model)
    names = [_spelled(path, model.name(v)) for v in range(model.n_variables)]
    states = [[_spelled(path, state) for state in model.state_names(v)] for v in range(model.n_variables)]
    with writing(path) as stream:
        stream.write(b"network unnamed {\n}\n")
        for name, labels in zip(names, states, strict=True):
            kind = f"type discrete [ {len(labels)} ] {{ {', '.join(labels)} }}"
            stream.write(f"variable {name} {{\n  {kind};\n}}\n".encode())
        for child, factor in enumerate(factors):
            parents, table = model.scope(factor).tolist()[:-1], model.table(factor)
            width = table.shape[-1]
            rows = number_rows(table, np.arange(width, table.size + 1, width), ",").decode().splitlines()
            heads = (
                f"({', '.join(row)})" if row else "table" for row in product(*(states[v] for v in parents))
            )
            body = "".join(
                f"  {head} {row.replace(',', ', ')};\n" for head, row in zip(heads, rows, strict=True)
            )
            given = " | " * bool(parents) + ", ".join(names[v] for v in parents)
            stream.write(f"probability ( {names[child]}{given} ) {{\n{body}}}\n".encode())


def _factor_of_each_variable(path: PathLike, model: Model) -> list[int]:
    scopes = [model.scope(f).tolist() for f in range(model.n_factors)]
    factors = {scope[-1]: f for f, scope in enumerate(scopes) if scope}
    refusal = InputError(
        f"{path}: BIF holds a Bayesian network, with one table for each variable and no cycle; write this "
        "model as .uai"
    )
    if not (model.bayesian and len(factors) == len(scopes) == model.n_variables):
        raise refusal
    try:
        graphlib.TopologicalSorter({scope[-1]: scope[:-1] for scope in scopes}).prepare()
    except graphlib.CycleError:
        raise refusal from None
    return [factors[v] for v in range(model.n_variables)]


def _spelled(path: PathLike, name: str) -> str:
    if not name or '"' in name or name != name.strip() or not name.isprintable():
        raise InputError(f"{path}: BIF cannot hold the name {name!r}; rename it, or write .uai")
    return f'"{name}"' if _NEEDS_QUOTES.search(name) else name
