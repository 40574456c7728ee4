"""A block reads its range of rows, and checks it together with its neighbours."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import Indices, Rows, Vector, read_only
from distbp.gaussian.methods.multigrid.ranges import Numbering, links_of, rows_of
from distbp.gaussian.scan import mixed
from distbp.gaussian.sharded.sources import Source, read_pieces
from distbp.gaussian.system import InconsistentError
from distbp.gaussian.validation import MAX_ENTRIES, AsymmetricError, IndefiniteError, check_matrix
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import alltoall
from partitioners._core.jit import kernel

_ASYMMETRY = 1e-11


def load(
    block: Block, source: Source, numbering: Numbering, digest: bool
) -> Step[tuple[BlockMatrix, Vector, int]]:
    """Return the checked block of a range of rows, its b, and if asked for, its term of the fingerprint."""
    pieces, b, term, entries = [], np.empty(numbering.size), 0, 0
    for start, rows, part in read_pieces(source, numbering.own):
        first = start - numbering.own.start
        b[first : first + len(part)] = part
        rows = _with_empty_rows_filled(rows, part, start)
        pieces.append(rows_of(rows))
        if (entries := entries + rows.nnz) > MAX_ENTRIES:
            raise InputError(f"a block has more than {MAX_ENTRIES:,} entries; use more blocks")
        if digest:
            term += _term(pieces[-1], part, start)
    matrix = _checked_inside(numbering.block(pieces), numbering.own.start)
    return (yield from _checked_across(block, matrix, numbering)), b, term


def whole_term(source: Source) -> int:
    """Return the sum of the terms that `load` gives, however the rows are cut."""
    pieces = read_pieces(source, slice(0, source.n))
    return sum(_term(rows_of(_with_empty_rows_filled(rows, b, at)), b, at) for at, rows, b in pieces)


def _term(rows: Rows, b: Vector, start: int) -> int:
    data, values = (read_only(v, np.float64).view(np.uint64) for v in (rows.data, b))
    return int(_digest(rows.indptr, rows.indices, data, values, start))


def _with_empty_rows_filled(rows: sp.csr_array, b: Vector, start: int) -> sp.csr_array:
    """Give each all-zero row a unit diagonal, so that its unknown comes out as zero."""
    empty = np.flatnonzero(rows.indptr[1:] == rows.indptr[:-1])
    for i in empty[b[empty] != 0][:1]:
        raise InconsistentError(
            f"row {start + i} is all zero, but b[{start + i}] = {b[i]:.6g} (counting from 0)"
        )
    if not len(empty):
        return rows
    return rows + sp.csr_array((np.ones(len(empty)), (empty, start + empty)), shape=rows.shape)


def _checked_inside(matrix: BlockMatrix, start: int) -> BlockMatrix:
    for i in np.flatnonzero(matrix.diagonal <= 0)[:1]:
        entry = f"A[{start + i}, {start + i}] = {matrix.diagonal[i]:.15g}"
        raise IndefiniteError(
            f"it has the diagonal entry {entry} (counting from 0)", "indefinite or negative"
        )
    try:
        return replace(matrix, own=check_matrix(matrix.own.to_scipy()).rows)
    except InputError as error:
        if not start:
            raise
        raise InputError(f"{error}; add {start} to these row and column numbers") from None


def _checked_across(block: Block, matrix: BlockMatrix, numbering: Numbering) -> Step[BlockMatrix]:
    """Compare each link to another block with its mirror image, and return the block with their means."""
    nodes, ghosts, data = links_of(matrix)
    ids, start, shape = matrix.halo.ghosts[ghosts], numbering.own.start, (matrix.size, numbering.total)
    owners = numbering.owner(ids)
    outgoing = {}
    for neighbour in matrix.halo.neighbours:
        k = np.flatnonzero(owners == neighbour)
        outgoing[neighbour] = ids[k], nodes[k] + np.uint32(start), data[k], matrix.diagonal[nodes[k]]
    incoming = yield from alltoall(block, outgoing)
    if not (outgoing or incoming):
        return matrix
    nothing = ids[:0], ids[:0], data[:0], data[:0]
    rows, columns, mirrored, diagonals = map(np.concatenate, zip(nothing, *incoming.values(), strict=True))
    rows -= np.uint32(start)
    # Each block judges the links that it was sent, for which it knows both diagonal entries.
    own = sp.csr_array((data, (nodes, ids)), shape=shape)[rows, columns] if len(rows) else mirrored
    tolerance = _ASYMMETRY * np.sqrt(diagonals) * np.sqrt(matrix.diagonal[rows])
    for k in np.flatnonzero(np.abs(own - mirrored) > tolerance)[:1]:
        i, j = start + rows[k], columns[k]
        raise AsymmetricError(
            f"the matrix is not symmetric: A[{i}, {j}] = {own[k]:.15g} but A[{j}, {i}] = {mirrored[k]:.15g} "
            "(counting from 0)"
        )
    if len(rows) == len(nodes) and np.array_equal(own, mirrored):
        return matrix
    both: Any = (np.concatenate(pair) for pair in ((nodes, rows), (ids, columns), (data / 2, mirrored / 2)))
    return numbering.linked(matrix.own, matrix.diagonal, *both)


@kernel
def _digest(indptr: Indices, indices: Indices, data: Any, b: Any, start: int) -> Any:
    # The sum modulo 2^64 of a hash of each entry and its place, which is the same however the rows are cut.
    total = np.uint64(0)
    for i in range(len(b)):
        row = np.uint64(start + i + 1) << np.uint64(32)
        total += mixed(mixed(~row) ^ b[i])
        for k in range(indptr[i], indptr[i + 1]):
            total += mixed(mixed(row | np.uint64(indices[k])) ^ data[k])
    return total
