"""From flags to inputs: a generated problem, and evidence."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import distbp
from distbp.errors import InputError

if TYPE_CHECKING:
    from distbp.discrete.model.network import Model
    from distbp.gallery import LinearProblem


def generated(
    path: str | None, problem: str | None, size: str | None, seed: int | None
) -> "LinearProblem | None":
    """Return the problem that ``--problem`` and ``--size`` name, or None if there is a file instead."""
    if (path is None) == (problem is None):
        raise InputError("give either a file, or --problem NAME --size SHAPE")
    if (problem is None) != (size is None):
        raise InputError("--problem and --size go together, as in --problem membrane --size 1000x1000")
    if problem is None or size is None:
        return None
    from distbp.gallery import linear_problem

    return linear_problem(problem, size, seed or 0)


def whole_matrix(path: str | None, recipe: "LinearProblem | None") -> Any:
    """Return the matrix of the problem that `generated` gave, or else the one in the file."""
    return recipe.matrix() if recipe else distbp.read_matrix(str(path))


def matrix_or_source(path: str | None, recipe: "LinearProblem | None") -> tuple[Any, int, str]:
    """Return the problem, the folder of shards or the file's matrix, its unknowns, and its size in words."""
    from distbp.linear import opened

    source = recipe or opened(path)
    if source is not path:
        return source, source.n, f"{source.n:,} unknowns"
    A = whole_matrix(path, None)
    return A, A.shape[0], f"{A.shape[0]:,} unknowns, {A.nnz:,} entries"


def node_files(flags: dict[str, Any]) -> dict[str, str]:
    """Take the files that describe the nodes out of `flags`, by the name of their option."""
    return {
        name: path for name in ("coordinates", "near_null_space") if (path := flags.pop(name)) is not None
    }


def gathered_evidence(model: "Model", path: str | None, observations: Sequence[str]) -> dict[int, Any]:
    """Return the evidence of ``-e`` and ``--observe`` together, by index."""
    from distbp.formats.evidence import read_evidence

    from_file = {} if path is None else read_evidence(path, model)
    evidence: dict[int, Any] = {}
    for variable, state in [*from_file.items(), *(_observation(model, text) for text in observations)]:
        v = model.index(variable)
        value = state if isinstance(state, list | dict) else model.state_index(v, state)
        if evidence.setdefault(v, value) != value:
            raise InputError(f"variable {model.name(v)!r} is observed twice, in different states")
    return evidence


def _observation(model: "Model", text: str) -> tuple[str, str]:
    # A name or a state may itself hold the sign, as in age=>=65.
    splits = [(text[:at].strip(), text[at + 1 :].strip()) for at, sign in enumerate(text) if sign == "="]
    if not splits:
        raise InputError(f"--observe takes VARIABLE=STATE, not {text!r}")
    return next((split for split in splits if split[0] in (model.names or ())), splits[0])


def parsed_shape(text: str | None) -> tuple[int, ...] | None:
    """Return the shape that ``--grid`` gives."""
    try:
        return None if text is None else tuple(int(side) for side in text.lower().split("x"))
    except ValueError:
        raise InputError(f"--grid takes a shape such as 300x200, not {text!r}") from None
