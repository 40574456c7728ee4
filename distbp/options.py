"""Checked sets of keyword options."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from distbp.errors import InputError, suggestion


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise an `InputError` unless `value` is one of `choices`."""
    if not (isinstance(value, str) and value in choices):
        raise InputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggestion(value, choices)}"
        )


def check_number(name: str, value: Any, least: float, most: float = math.inf, whole: bool = False) -> None:
    """Raise an `InputError` unless `value` is None or a finite number from `least` to `most`."""
    if value is None:
        return
    kind = Integral if whole else Real
    if (
        isinstance(value, bool)
        or not isinstance(value, kind)
        or not least <= float(value) <= min(most, 1e308)
    ):
        span = f"from {least:g} " + ("up" if most == math.inf else f"to {most:g}")
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}")


def check_flag(name: str, value: Any) -> None:
    """Raise an `InputError` unless `value` is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A subclass lists its options as fields, checks them in `__post_init__`, and is built by `parse`.

    Nothing records which keywords a caller passed, so passing a default cannot change anything.
    """

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Build the options from a caller's keywords, where None stands for the default."""
        known = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in known:
                raise InputError(f"unknown option {name!r}.{suggestion(name, known)}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    @cached_property
    def given(self) -> frozenset[str]:
        """The names of the options that differ from their defaults."""
        values = vars(self)
        return frozenset(
            option.name
            for option in fields(self)
            if (value := values[option.name]) is not option.default
            and not (np.isscalar(value) and value == option.default)
        )

    def reject(self, *names: str, because: str) -> None:
        """Raise an `InputError` if one of the options `names` differs from its default."""
        for name in names:
            if name in self.given:
                raise InputError(f"the option {name} does not apply {because}")
