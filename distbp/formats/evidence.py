"""Evidence files: UAI's, with or without a leading sample count, and JSON by name."""

from collections.abc import Mapping
from typing import Any

from distbp.discrete.model.evidence import resolve_evidence
from distbp.discrete.model.names import Index
from distbp.discrete.model.network import Model
from distbp.errors import InputError
from distbp.formats.extensions import PathLike, extension
from distbp.formats.files import read_whole, write_text
from distbp.formats.json_files import read_json, write_json
from distbp.formats.numbers import Numbers, parse_numbers


def read_evidence(path: PathLike, model: Model | None = None) -> dict[Any, Any]:
    """Read UAI evidence as ``{variable index: state index}``, or a ``.json`` object of names and states.

    UAI's numbers come as `Index`, so they stay indices where names are numbers. Given the `model`,
    a variable or state that it lacks is reported with its place in the file.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_evidence(f"{folder}/case.evid", {3: 1, 0: 2})
    ...     read_evidence(f"{folder}/case.evid")
    {3: 1, 0: 2}
    """
    if extension(path) == ".json":
        return _read_named(path, model)
    numbers = parse_numbers(read_whole(path), path)
    words = numbers.whole(slice(None), "a count or an index").tolist()
    evidence: dict[int, int] = {}
    for at in range(_first_pair(numbers, words), len(words), 2):
        variable, state = map(Index, words[at : at + 2])
        if evidence.setdefault(variable, state) != state:
            raise numbers.fault(
                at, f"variable {variable} is observed as both {evidence[variable]} and {state}"
            )
        try:
            if model is not None:
                model.state_index(variable, state)
        except InputError as error:
            raise numbers.fault(at, str(error)) from None
    return evidence


def read_query(path: PathLike, model: Model) -> list[Index]:
    """Read a UAI query file: a count, and then the indices of as many variables."""
    numbers = parse_numbers(read_whole(path), path)
    words = numbers.whole(slice(None), "a count or an index").tolist()
    if not words or words[0] != len(words) - 1:
        raise InputError(f"{path} must hold a count, and then as many variables")
    for at in (at for at in range(1, len(words)) if words[at] >= model.n_variables):
        raise numbers.fault(at, f"the variables are 0 to {model.n_variables - 1}, not {words[at]}")
    return [*map(Index, words[1:])]


def write_evidence(path: PathLike, evidence: Mapping[Any, Any]) -> None:
    """Write evidence in UAI's format, which holds indices only, or as ``.json``."""
    if extension(path) == ".json":
        write_json(path, _spelled(evidence))
        return
    words = [word for pair in evidence.items() for word in pair]
    if not all(
        hasattr(word, "__index__") and not isinstance(word, bool) and str(word).isdecimal() for word in words
    ):
        raise InputError(f"{path}: UAI evidence holds indices only; write names and likelihoods to .json")
    write_text(path, " ".join(map(str, [len(evidence), *words])) + "\n")


def _spelled(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {_spelled(key): _spelled(value) for key, value in part.items()}
    return f"#{part}" if isinstance(part, Index) else part


def _first_pair(numbers: Numbers, words: list[int]) -> int:
    if not words:
        raise InputError(f"{numbers.path} is empty; a file without observations holds the count 0")
    # A count and its pairs make an odd number of words, so an even number starts with a sample count.
    first = 1 if len(words) % 2 else 2
    if (first == 1 or words[0] == 1) and 2 * words[first - 1] == len(words) - first:
        return first
    samples, at = 0, 1
    while at < len(words):
        samples, at = samples + 1, at + 1 + 2 * words[at]
    if samples == words[0] and at == len(words):
        raise numbers.fault(0, f"this file holds {samples} samples; give one at a time")
    skipped = words[0] == 1 and first == 2
    declared, given = words[skipped], len(words) - 1 - skipped
    cause = f"{declared} observations need {2 * declared} numbers (variable, state), but {given} follow"
    raise numbers.fault(0, cause)


def _read_named(path: PathLike, model: Model | None) -> dict[Any, Any]:
    evidence = read_json(path)
    if not isinstance(evidence, dict):
        raise InputError(f"{path} must hold one object that maps variables to states")
    try:
        if model is not None:
            resolve_evidence(model, evidence)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return evidence
