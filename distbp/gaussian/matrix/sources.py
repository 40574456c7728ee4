"""How a matrix gets to its blocks: cut from the caller's memory, or read by the blocks themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import (
    MAX_ENTRIES,
    Matrix,
    Profile,
    canonical,
    check_entries,
    check_matrix,
    check_rows,
    with_null_space,
)
from distbp.gaussian.matrix.layout import Layout, Redistribution, renumbered
from distbp.gaussian.matrix.partitioning import (
    THIN_BOUNDARY,
    Partitioner,
    by_cells,
    by_whole_graph,
    narrowest_cuts,
)
from distbp.gaussian.matrix.readers import (
    RowReader,
    SolutionDraft,
    original_ids,
    read_piece,
    read_pieces,
    reads_rows,
)
from distbp.gaussian.matrix.rows import EPSILON, Rows, Vector, rows_of
from distbp.runtime import shares
from distbp.runtime.block import Block, Step
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.collectives import allreduce
from distbp.runtime.run import Run
from partitioners._core.grouping import group_by

Nodes = slice | NDArray[Any]

# Assumed until the blocks have seen some rows.
_ENTRIES_PER_ROW = 3
_SAMPLE = 1000
# Up to this many entries, a run of one block in this process reads the rows as a whole matrix.
_SMALL = 2e7


class Share(NamedTuple):
    """What a block gets. The driver sees its vectors as they were before `redistribution`."""

    matrix: Matrix
    nodes: Nodes
    """The caller's numbers of the own nodes."""
    b: Vector | None = None
    redistribution: Redistribution | None = None
    digest: int = 0
    """The block's term of the fingerprint, if it read its rows and a checkpoint is wanted."""


class Cutting(NamedTuple):
    """How to partition: by `cut`, if the whole graph is at hand or has at most `whole_up_to` entries.

    There is a block for each of the `speeds`, with a share in proportion.
    """

    partitioner: str
    cut: Partitioner | None
    whole_up_to: float
    seed: int
    speeds: Sequence[float]


class Sample(NamedTuple):
    """Some rows, from which a method estimates its memory for a matrix of this `size`."""

    size: int
    entries: float
    rows: Rows | None = None
    diagonal: Vector | None = None


class Distribution(ABC):
    """The driver's view of a source on `count` blocks."""

    count: int

    @abstractmethod
    def loader(self, k: int) -> Callable[[Block], Step[Share]]:
        """Return the step by which block k gets its share. It can be pickled."""

    @abstractmethod
    def nodes(self, k: int) -> Nodes:
        """Return the caller's numbers of the rows of a vector that block k takes and returns."""

    def assemble(self, pieces: Sequence[Vector]) -> Vector:
        """Put the blocks' parts of a vector in the caller's order."""
        if self.count == 1 and isinstance(self.nodes(0), slice):
            return pieces[0]
        whole = np.empty((sum(map(len, pieces)), *pieces[0].shape[1:]))
        for k, piece in enumerate(pieces):
            whole[self.nodes(k)] = piece
        return whole


class InMemory:
    """A checked matrix in this process, with its own `b` if it was read from rows that have one."""

    def __init__(self, matrix: Matrix, b: Vector | None = None) -> None:
        self.matrix = matrix
        self.b = b
        self.size = matrix.size
        self.entries: float = matrix.nnz
        self.profile: Profile | None = matrix.profile

    def distribution(self, cutting: Cutting) -> "Cutout":
        """Partition the matrix."""
        assert cutting.cut is not None
        count = len(cutting.speeds)
        wanted = count > 1 or cutting.partitioner != "auto"
        assignment = cutting.cut(self.matrix.rows) if wanted else None
        return Cutout(self.matrix, cutting.speeds, assignment if count > 1 else None)

    def fingerprint(self, b: Vector | None) -> str:
        """Return the name of the system in a checkpoint. Stored zeros make no difference to it."""
        b = self.b if b is None else b
        assert b is not None
        rows = (self.matrix.given or self.matrix.local).own
        if not rows.data.all():
            rows = rows_of(canonical(rows, 0, self.size, zeros=False))
        return fingerprint("linear system", *rows, b.ravel())


class Cutout(Distribution):
    """Blocks cut from a `matrix` in memory, which another of its pattern may replace. One is no copy."""

    def __init__(self, matrix: Matrix, speeds: Sequence[float], assignment: NDArray[Any] | None) -> None:
        self.matrix = matrix
        self.count = len(speeds)
        self._members = self._places = None
        if assignment is None:
            self._starts = narrowest_cuts(matrix.rows, shares.starts(matrix.size, speeds))
        else:
            self._starts, members = group_by(assignment, self.count)
            if (np.diff(assignment) < 0).any():
                self._members = members
                self._places = np.empty(matrix.size, np.uint32)
                self._places[self._members] = np.arange(matrix.size)

    def nodes(self, k: int) -> Nodes:
        own = slice(int(self._starts[k]), int(self._starts[k + 1]))
        return own if self._members is None else self._members[own]

    def loader(self, k: int) -> Callable[[Block], Step[Share]]:
        matrix, nodes = self.matrix, self.nodes(k)
        if self.count == 1:
            return partial(_take_whole, matrix)
        whole = (matrix.given or matrix.local).own
        if isinstance(nodes, slice):
            indptr = whole.indptr[nodes.start : nodes.stop + 1]
            entries = slice(indptr[0], indptr[-1])
            rows = Rows.of(indptr - entries.start, whole.indices[entries], whole.data[entries])
        else:
            assert self._places is not None
            rows = renumbered(whole.to_scipy()[nodes], self._places, matrix.size)
        if not (matrix.given or matrix.null_space):
            return partial(_take_checked, [rows], Layout(self._starts, k), matrix.profile, nodes)
        return partial(_take_rows, [rows], Layout(self._starts, k), matrix.profile.rounding, nodes)


def _take_whole(matrix: Matrix, block: Block) -> Step[Share]:
    yield from ()
    return Share(matrix, slice(0, matrix.size))


def _take_checked(
    pieces: list[Rows], layout: Layout, profile: Profile, nodes: Nodes, block: Block
) -> Step[Share]:
    yield from ()
    return Share(Matrix(layout.block(pieces), profile, None, None), nodes)


def _take_rows(
    pieces: list[Rows], layout: Layout, rounding: float, nodes: Nodes, block: Block
) -> Step[Share]:
    return Share((yield from check_rows(block, pieces, layout, rounding, minors=False, zeros=True)), nodes)


class Streamed:
    """Rows that the blocks read. `profile` is known once they have, and until then `entries` is a guess."""

    def __init__(self, reader: RowReader, zeros: bool, digested: bool = False) -> None:
        self.reader = reader
        self.zeros = zeros
        self.digested = digested
        self.size = reader.n
        self.entries: float = (reader.entries_per_row or _ENTRIES_PER_ROW) * reader.n
        self.profile: Profile | None = None
        self.renumbered: bool = getattr(reader, "renumbered", False)

    def distribution(self, cutting: Cutting) -> "Ranges":
        """Give each block a range of rows to read."""
        return Ranges(self, cutting)

    def ids(self) -> Nodes:
        """Return the caller's numbers of all rows."""
        ids = original_ids(self.reader, slice(0, self.size))
        return slice(None) if ids is None else ids

    def check_ids(self) -> None:
        """Refuse numbers that would put the entries of a whole vector in the wrong places."""
        if self.renumbered:
            self.reader.check_ids()  # type: ignore[attr-defined]

    def whole(self, run: Run, minors: bool = True) -> InMemory:
        """Read all rows into this process, in the caller's numbering."""
        what = f"this problem of {self.size:,} unknowns, as one matrix,"
        run.require_memory(24 * self.entries + 32 * self.size, what, driver=True)
        everything = slice(0, self.size)
        pieces, b, rounding, _ = _read(self.reader, everything, digested=False)
        if len(pieces) > 1:
            pieces = [rows_of(sp.vstack([rows.to_scipy(self.size) for rows in pieces], format="csr"))]
        ids = original_ids(self.reader, everything)
        if ids is not None:
            self.check_ids()
            places = np.argsort(ids)
            rows = canonical(pieces.pop(), 0, self.size, self.zeros)[places]
            pieces, b = [renumbered(rows, ids.astype(np.uint32), self.size)], b[places]
        step = check_rows(ALONE, pieces, Layout((0, self.size), 0), rounding, minors, self.zeros)
        return InMemory(alone(step), b)


class Ranges(Distribution):
    """Blocks that read a range of rows each, and then redistribute them if the ranges make poor blocks."""

    def __init__(self, source: Streamed, cutting: Cutting) -> None:
        self.count = len(cutting.speeds)
        self.renumbered = source.renumbered
        self.states_entries = bool(source.reader.entries_per_row)
        self._source = source
        starts = getattr(source.reader, "starts", ())
        cut_already = len(starts) == self.count + 1 and np.diff(starts).all()
        self.starts: list[int] = (
            list(starts) if cut_already else shares.starts(source.size, cutting.speeds).tolist()
        )
        if cut_already and source.renumbered and cutting.partitioner == "auto":
            cutting = cutting._replace(partitioner="contiguous")
        self._cutting = cutting

    def nodes(self, k: int) -> Nodes:
        own = slice(self.starts[k], self.starts[k + 1])
        ids = original_ids(self._source.reader, own)
        return own if ids is None else ids

    def loader(self, k: int) -> Callable[[Block], Step[Share]]:
        cutting = self._cutting._replace(cut=None) if k else self._cutting
        return partial(_read_share, self._source, Layout(self.starts, k), cutting)

    def writer(self, draft: SolutionDraft, k: int) -> Callable[[Vector], None]:
        """Return what writes the rows of block k to `draft`."""
        return partial(_write, draft, self._source.reader, Layout(self.starts, k).own, k)

    def sampler(self, k: int) -> Callable[[], tuple[Sample, float]]:
        """Return what reads a few rows of block k, and estimates the bytes that moving all rows takes."""
        return partial(_sample, self._source.reader, Layout(self.starts, k), self._cutting.partitioner)


Source = InMemory | Streamed


def source_of(A: Any, run: Run, zeros: bool = False, copy: bool = False) -> Source:
    """Return the source that `A` is. With `zeros`, stored zeros stay in its pattern."""
    if not reads_rows(A):
        return InMemory(check_matrix(A, copy=copy, zeros=zeros, dirichlet=True))
    # A checkpoint must be of one kind whatever the number of blocks.
    source = Streamed(A, zeros, digested=run.options.checkpoint is not None)
    if source.digested or source.entries > _SMALL or run.options.placement(nodes=source.size) != (0, 1):
        return source
    return source.whole(run)


def whole_of(A: Any, run: Run, **settings: bool) -> Matrix:
    """Return a matrix, or all the rows of a reader, in this process; `settings` as for `check_matrix`."""
    if reads_rows(A):
        matrix = Streamed(A, settings.get("zeros", False)).whole(run, settings.get("minors", True)).matrix
        if not settings.get("dirichlet"):
            matrix.profile.require_symmetric()
        return matrix
    return check_matrix(A, **settings)


def _read(reader: RowReader, rows: slice, digested: bool) -> tuple[list[Rows], Vector, float, int]:
    """Return the pieces of a range of rows, its b, the epsilon of its type, and its digest."""
    pieces, b = [], np.empty(rows.stop - rows.start)
    rounding, digest, entries = EPSILON, 0, 0
    for piece in read_pieces(reader, rows):
        b[piece.start - rows.start :][: len(piece.b)] = piece.b
        pieces.append(piece.rows)
        rounding = max(rounding, piece.rounding)
        digest += piece.digest(reader.n) if digested else 0
        entries += len(piece.rows.data)
        if entries > MAX_ENTRIES:
            raise InputError(f"a block has more than {MAX_ENTRIES:,} entries; use more blocks")
    return pieces, b, rounding, digest


def _read_share(source: Streamed, layout: Layout, cutting: Cutting, block: Block) -> Step[Share]:
    pieces, b, rounding, digest = _read(source.reader, layout.own, source.digested)
    rounding = yield from allreduce(block, rounding, max)
    matrix, anchored = yield from check_entries(
        block, pieces, layout, rounding, minors=True, zeros=source.zeros
    )
    ids = original_ids(source.reader, layout.own)
    destinations = yield from _destinations(block, matrix, layout, ids, cutting)
    if destinations is None or not (yield from allreduce(block, bool((destinations != block.index).any()))):
        matrix = yield from with_null_space(block, matrix, anchored)
        return Share(matrix, layout.own if ids is None else ids, b, None, digest)
    redistribution = yield from Redistribution.to(block, destinations)
    ids = yield from redistribution.forth(block, matrix.local.ids if ids is None else ids)
    b = yield from redistribution.forth(block, b)
    moving = redistribution.move_rows(block, matrix.given or matrix.local)
    del matrix, anchored, destinations
    pieces, layout = yield from moving
    share = yield from _take_rows(pieces, layout, rounding, ids, block)
    return Share(share.matrix, ids, b, redistribution, digest)


def _destinations(
    block: Block, matrix: Matrix, layout: Layout, ids: NDArray[Any] | None, cutting: Cutting
) -> Step[NDArray[Any] | None]:
    """Return the block that each row should go to, or None if they all stay."""
    name = cutting.partitioner
    if name == "contiguous" or (block.count == 1 and name in ("auto", "metis")):
        return None
    if name not in ("auto", "metis") or matrix.profile.entries <= cutting.whole_up_to:
        return (yield from by_whole_graph(block, matrix.local, layout, ids, cutting.cut))
    boundary = yield from allreduce(block, len(matrix.local.boundary))
    if name == "auto" and boundary <= THIN_BOUNDARY * layout.total:
        return None
    return (yield from by_cells(block, matrix.local, layout, cutting.seed, cutting.speeds))


def _write(draft: SolutionDraft, reader: RowReader, rows: slice, shard: int, x: Vector) -> None:
    draft.write(shard, x, original_ids(reader, rows))


def _sample(reader: RowReader, layout: Layout, partitioner: str) -> tuple[Sample, float]:
    start = layout.own.start + max(0, layout.size - _SAMPLE) // 2
    piece = read_piece(reader, start, min(start + _SAMPLE, layout.own.stop))
    rows = canonical(piece.rows, start, layout.total, zeros=False)
    entries = (reader.entries_per_row or rows.nnz / rows.shape[0]) * layout.total
    foreign = (rows.indices < layout.own.start) | (rows.indices >= layout.own.stop)
    boundary = len(np.unique(rows_of(rows).entry_rows()[foreign])) / rows.shape[0]
    stay = partitioner == "contiguous" or (partitioner == "auto" and boundary <= THIN_BOUNDARY)
    copies = 0 if stay or layout.size == layout.total else 3 + 8 * boundary
    sample = Sample(layout.total, entries, rows_of(rows), rows.diagonal(start))
    return sample, copies * row_bytes(layout.total, entries)


def row_bytes(size: int, entries: float) -> float:
    """Return the memory of one copy of a matrix, with its diagonal."""
    return 12 * entries + 12 * size
