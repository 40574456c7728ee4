"""The Bayesian Interchange Format, as bnlearn, pgmpy, aGrUM and JavaBayes write it."""

import math
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from distbp.discrete.model.network import Model
from distbp.errors import suggestion
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted, read_whole
from distbp.formats.network import DraftNetwork
from distbp.formats.numbers import spelled, to_floats

# Rows that `default` fills cost memory but no text.
MAX_DEFAULT_ENTRIES = 1 << 26

# Punctuation inside quotes hides as surrogates, which no decoded text holds, so that plain splitting works.
_HIDE = {ord(mark): 0xD800 + ord(mark) for mark in " \t{}();,|"}
_SHOW = {hidden: mark for mark, hidden in _HIDE.items()}
_QUOTE_OR_COMMENT = re.compile(
    r'"[^"]*+"?|/(?<!:/)/.*|/\*[\s\S]*?(?:\*/|\Z)|[#%](?<!\S.)(?:\s|(?<![^\n].)).*'
)
_BLOCK = re.compile(r"(?i)\s*+(network|variable|probability)\b([^{};]*+)\{")
_PROPERTY = re.compile(r"(?i)(?:^|(?<=[;}]))\s*+property\s[^;]*+;")
_TYPE = re.compile(r"(?i)\s*+type\s++discrete\s*+\[\s*+(\d{1,9})\s*+\]\s*+\{([^{}]*+)\}[\s;]*+")
_FAMILY = re.compile(r"\s*+\(([^|]*)(?:\|([^|]*))?\)\s*+")
# As a state's name: (0,1], [0.5, Inf) or [0;1[.
_INTERVAL = re.compile(r"(?i)[][(] ?(?:[-+.\de]++|[-+]?inf) ?[,;] ?(?:[-+.\de]++|[-+]?inf) ?[][)]")
_KEYWORD = re.compile(r"(?i)\s*+(table|default|property)\b")


def read_bif(path: PathLike) -> Model:
    network = DraftNetwork(path)
    blocks = list(_blocks(path, _without_comments(path, read_whole(path))))
    for keyword, line, head, _, body in blocks:
        if keyword == "variable":
            network.declare(line, _shown(head), _states(network, line, body))
    allowance = MAX_DEFAULT_ENTRIES + sum(len(block[-1]) for block in blocks)
    for keyword, line, head, body_line, body in blocks:
        if keyword == "probability":
            child, *parents = _family(network, line, head)
            shape = network.shape(line, child, parents)
            allowance -= math.prod(shape)
            if allowance < 0:
                cause = f"is far larger than the file; 'default' may fill {MAX_DEFAULT_ENTRIES:,} entries"
                raise network.fault(line, f"the table of {child!r} {cause}")
            network.define(
                line, child, parents, _Statements(network, child, parents, shape).read(body_line, body)
            )
    return network.model()


def _without_comments(path: PathLike, text: str) -> str:
    """Drop comments and quotation marks, keeping every line in its place."""

    def replace(found: re.Match[str]) -> str:
        piece = found[0]
        opened = piece[0] == '"' and (len(piece) < 2 or piece[-1] != '"')
        if opened or (piece.startswith("/*") and not piece.endswith("*/")):
            what = "quotation" if opened else "comment"
            raise fault(path, text.count("\n", 0, found.start()) + 1, f"this {what} is never closed")
        return f" {piece[1:-1].translate(_HIDE)} " if piece[0] == '"' else " " + "\n" * piece.count("\n")

    return _QUOTE_OR_COMMENT.sub(replace, text) if any(mark in text for mark in '"/#%') else text


def _blocks(
    path: PathLike, text: str, line: int = 1, outer: bool = True
) -> Iterator[tuple[str, int, str, int, str]]:
    """Yield each block's keyword, line and head, and its body's line and text."""
    at = 0
    while block := _BLOCK.match(text, at):
        line += text.count("\n", at, block.start(1))
        close = text.find("}", block.end())
        scanned, depth = block.end(), 0
        while close >= 0 and (depth := depth + text.count("{", scanned, close)):
            scanned, close, depth = close, text.find("}", close + 1), depth - 1
        if close < 0:
            raise fault(path, line, f"this {block[1]} block is never closed; is the file cut short?")
        keyword, body_line, body = block[1].lower(), line + block[2].count("\n"), text[block.end() : close]
        if keyword == "network" and outer:
            body = _PROPERTY.sub(lambda found: "\n" * found[0].count("\n"), body)
            yield from _blocks(path, body, body_line, outer=False) if "{" in body else ()
        else:
            yield keyword, line, block[2], body_line, body
        line, at = line + text.count("\n", block.start(1), close), close + 1
        at += text.startswith(";", at)
    if rest := text[at:].lstrip():
        line += text.count("\n", at, len(text) - len(rest))
        found = quoted(_shown(rest.partition("\n")[0]))
        raise fault(path, line, f"expected a network, variable or probability block, found {found}")


def _shown(name: str) -> str:
    return name.strip() if name.isascii() else name.strip().translate(_SHOW)


def _hidden(found: re.Match[str]) -> str:
    return found[0].translate(_HIDE)


def _names(text: str, count: int) -> list[str]:
    """Split a list of `count` names at its commas if it has enough, since names may then hold spaces."""
    names = text.split(",")
    return [_shown(name) for name in (names if len(names) == count else text.replace(",", " ").split())]


def _states(network: DraftNetwork, line: int, body: str) -> list[str]:
    declared = _TYPE.fullmatch(_PROPERTY.sub("", body))
    if not declared:
        raise network.fault(
            line, "expected 'type discrete [ n ] { state, ... };' and properties in this variable"
        )
    states = _names(_INTERVAL.sub(_hidden, declared[2]), int(declared[1]))
    if len(states) != int(declared[1]):
        raise network.fault(line, f"this variable declares {declared[1]} states but lists {len(states)}")
    return states


def _family(network: DraftNetwork, line: int, head: str) -> list[str]:
    found = _FAMILY.fullmatch(head)
    names: list[str] = []
    for item in [*found[1].split(","), *(found[2] or "").split(",")] if found else []:
        names += [_shown(item)] if _shown(item) in network.states else map(_shown, item.split())
    if not found or not names or (found[2] and _shown(found[1]) != names[0]):
        raise network.fault(line, f"expected '( child | parent, ... )', found {quoted(_shown(head))}")
    return names


class _Statements:
    """Collects the statements of one probability block."""

    def __init__(self, network: DraftNetwork, child: str, parents: list[str], shape: list[int]) -> None:
        self.network, self.child, self.parents, self.shape = network, child, parents, shape
        self.codes = [{state: s for s, state in enumerate(network.states[name])} for name in parents]
        self.rows: dict[int, None] = {}
        self.whole: dict[str, NDArray[np.float64]] = {}

    def read(self, first_line: int, body: str) -> NDArray[np.float64]:
        """Return the table with a row per state of the parents."""
        if (table := self._regular(body)) is not None:
            return table
        intervals = [re.escape(state) for codes in self.codes for state in codes if _INTERVAL.search(state)]
        if intervals:
            body = re.sub("|".join(sorted(intervals, key=len, reverse=True)), _hidden, body)
        line, texts = first_line, []
        for statement in body.split(";"):
            label, closed, values = statement.rpartition(")")
            before, opened, label = label.partition("(")
            if opened and closed and not before.strip():
                self._add_row(line + before.count("\n"), label, values)
                texts.append("\n" * (before.count("\n") + label.count("\n")) + values)
            else:
                if statement.strip():
                    self._add_statement(line, statement)
                texts.append("\n" * statement.count("\n"))
            line += statement.count("\n")
        shape = [len(self.rows), self.shape[-1]]
        given = self.network.probabilities(first_line, " ".join(texts), self.child, shape).reshape(shape)
        return self._filled(first_line, given)

    def _regular(self, body: str) -> NDArray[np.float64] | None:
        """Read in bulk a block that is one faultless row per state of the parents, as large ones are."""
        rows, parents = math.prod(self.shape[:-1]), len(self.parents)
        words = body.replace(",", " ").replace("(", " ( ").replace(")", " ) ").replace(";", " ; ").split()
        width = parents + self.shape[-1] + 3
        marks = {0: "(", parents + 1: ")", width - 1: ";"}
        if len(words) != rows * width or any(words[k::width].count(mark) < rows for k, mark in marks.items()):
            return None
        order = [0] * rows
        try:
            for k, codes in enumerate(self.codes):
                order = [
                    row * len(codes) + codes[s] for row, s in zip(order, words[k + 1 :: width], strict=True)
                ]
        except KeyError:
            return None
        columns = " ".join([" ".join(words[k::width]) for k in range(parents + 2, width - 1)])
        values = to_floats(spelled(columns.encode(errors="replace")))
        if len(set(order)) < rows or not (values.min() >= 0 and values.max() < np.inf):
            return None
        table = np.empty((rows, self.shape[-1]))
        table[order] = values.reshape(-1, rows).T
        return table

    def _add_row(self, line: int, label: str, values: str) -> None:
        states, row = _names(label, len(self.parents)), 0
        if len(states) != len(self.parents):
            raise self.network.fault(
                line, f"this row names {len(states)} states for {len(self.parents)} parents"
            )
        for parent, codes, state in zip(self.parents, self.codes, states, strict=True):
            if state not in codes:
                raise self.network.fault(
                    line, f"{parent!r} has no state {quoted(state)}.{suggestion(state, codes)}"
                )
            row = row * len(codes) + codes[state]
        if row in self.rows:
            raise self.network.fault(
                line, f"the row {quoted(', '.join(states))} of {self.child!r} is given twice"
            )
        if len(values.replace(",", " ").split()) != self.shape[-1]:
            self.network.probabilities(line, values, self.child, self.shape[-1:])
        self.rows[row] = None

    def _add_statement(self, line: int, statement: str) -> None:
        line += statement.count("\n", 0, len(statement) - len(statement.lstrip()))
        found = _KEYWORD.match(statement)
        if not found:
            raise self.network.fault(
                line, f"expected a row, 'table' or 'default', found {quoted(_shown(statement))}"
            )
        keyword = found[1].lower()
        if keyword in self.whole:
            raise self.network.fault(line, f"{self.child!r} has a second '{keyword}'")
        if keyword != "property":
            shape = self.shape if keyword == "table" else self.shape[-1:]
            self.whole[keyword] = self.network.probabilities(
                line, statement[found.end() :], self.child, shape
            )

    def _filled(self, line: int, given: NDArray[np.float64]) -> NDArray[np.float64]:
        table = np.empty((math.prod(self.shape[:-1]), self.shape[-1]))
        if "table" in self.whole:
            # In a `table` the child runs slowest.
            values = self.whole["table"]
            table[:] = values.reshape(table.shape[::-1]).T
            if len(table) > 1 and _normalised(values.reshape(table.shape)) and not _normalised(table):
                cause = "sums to 1 only if the child runs fastest, but in BIF it runs slowest; label the rows"
                raise self.network.fault(line, f"the table of {self.child!r} {cause}")
        elif "default" in self.whole:
            table[:] = self.whole["default"]
        elif len(self.rows) < len(table):
            row = next(row for row in range(len(table)) if row not in self.rows)
            states: list[str] = []
            for codes in reversed(self.codes):
                row, s = divmod(row, len(codes))
                states.insert(0, list(codes)[s])
            raise self.network.fault(
                line, f"{self.child!r} has no probabilities for {quoted(', '.join(states))}"
            )
        table[list(self.rows)] = given
        return table


def _normalised(table: NDArray[np.float64]) -> bool:
    return bool(np.abs(table.sum(axis=1) - 1).max() < 1e-3)
