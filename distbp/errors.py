"""The exceptions that distbp raises, each with its command-line exit code."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class InputError(ValueError):
    """A file, matrix, model, evidence or option is wrong. The message names the cause and the place."""

    exit_code = 2

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses word their message in `__init__`, which must not run again on the finished message.
        return _revived, (type(self), self.args), vars(self)


def _revived(kind: type[InputError], args: tuple[Any, ...]) -> InputError:
    return kind.__new__(kind, *args)


class NotConvergedError(RuntimeError):
    """A solver diverged or ran out of budget. ``result`` holds the best iterate."""

    exit_code = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ClusterError(RuntimeError):
    """Ray cannot be reached, cannot place the actors, or lost more than can be recovered."""

    exit_code = 4


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run. ``result`` holds the best state so far."""

    exit_code = 130

    def __init__(self, result: Any = None) -> None:
        super().__init__("interrupted")
        self.result = result


def suggestion(word: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to `word`, or nothing if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = get_close_matches(str(word).casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
