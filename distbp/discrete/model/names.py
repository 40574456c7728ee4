"""The one rule by which a key picks a variable of a model, or a state of a variable."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distbp.errors import InputError, suggestion

_NUMBER = re.compile(r"([-+]?[0-9]{1,99})|[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INDEX = re.compile(r"(#?)([0-9]{1,18})")


class Index(int):
    """An integer that is the index of a variable or a state, even where names are numbers.

    In text, such as JSON or a command line, the same is written ``#1``.

    Examples
    --------
    >>> import distbp
    >>> model = distbp.Model({"grade": ["1", "2", "3"]}, [])
    >>> [model.state_index("grade", key) for key in ("1", Index(1), "#1", 3)]
    [0, 1, 1, 2]
    """

    __slots__ = ()


class Names:
    """The `count` variables or states (`kind`) of an `owner`, with their names if they have any."""

    def __init__(self, names: Sequence[str], count: int, owner: str, kind: str) -> None:
        self._names = names
        self._count = count
        self._owner = owner
        self._kind = kind
        self._by_name = {name: at for at, name in enumerate(names)}

    def find(self, key: Any) -> Index:
        """Return what `key` picks. Text is a name; a number is a name or an index, and refused if both."""
        if isinstance(key, bool | np.bool_):
            # As an index, True would pick "False" from the states ("True", "False").
            spelled = (name for name in self._names if name.casefold() == str(key).casefold())
            key = next(spelled, str(key)) if self._names else int(key)
        if isinstance(key, str):
            return self._of_text(key)
        if isinstance(key, Index):
            return self._of_index(key)
        if isinstance(key, int | np.integer):
            return self._of_integer(int(key))
        # By its spelling, since a float32 of 0.1 does not equal 0.1.
        if isinstance(key, float | np.floating) and len(named := self._numbered(str(key))) == 1:
            return Index(named[0])
        raise InputError(f"a {self._kind} of {self._owner} is given by name or by index, not as {key!r}")

    @cached_property
    def _by_number(self) -> dict[float | None, list[int]]:
        found: dict[float | None, list[int]] = {}
        for at, name in enumerate(self._names):
            if (number := _number(name)) is not None:
                found.setdefault(number, []).append(at)
        return found

    def _numbered(self, text: str) -> list[int]:
        return self._by_number.get(_number(text), [])

    def _of_text(self, text: str) -> Index:
        if text in self._by_name:
            return Index(self._by_name[text])
        if len(named := self._numbered(text)) == 1:
            return Index(named[0])
        digits = _INDEX.fullmatch(text)
        # Bare digits stand for an index only where they cannot be a mistyped name.
        if digits and (digits[1] or not self._by_number):
            return self._of_index(int(digits[2]))
        if not self._names:
            hint = f" Give an index from 0 to {self._count - 1}."
        else:
            hint = suggestion(text, self._by_name)
            hint += f" Its {self._kind}s are {', '.join(self._names)}." if self._count <= 12 else ""
            hint += f" An index is written '#{text}'." if digits and int(text) < self._count else ""
        raise InputError(f"{self._owner} has no {self._kind} {text!r}.{hint}")

    def _of_integer(self, number: int) -> Index:
        named = self._by_number.get(number)
        if not named:
            return self._of_index(number)
        is_index = 0 <= number < self._count
        if len({*named, number} if is_index else named) == 1:
            return Index(named[0])
        names = " or ".join(repr(self._names[at]) for at in named)
        other = f", or '#{number}' for the one at that index, {self._names[number]!r}" if is_index else ""
        raise InputError(
            f"{number} is ambiguous as a {self._kind} of {self._owner}: give the name as text, {names}{other}"
        )

    def _of_index(self, index: int) -> Index:
        if not 0 <= index < self._count:
            raise InputError(
                f"{self._owner} has no {self._kind} {index}; the indices run from 0 to {self._count - 1}"
            )
        return Index(index)


def _number(text: str) -> float | None:
    found = _NUMBER.fullmatch(text)
    if not found:
        return None
    return int(text) if found[1] else float(text)
