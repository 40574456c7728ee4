"""Partitioners that ignore the edges: ranges of nodes, and boxes of a grid."""

from math import prod

import numpy as np


def contiguous(nodes: int, blocks: int, weights: np.ndarray | None) -> np.ndarray:
    """Cut the nodes, in order, into `blocks` <= `nodes` ranges of about equal weight, none empty."""
    steps = np.arange(blocks + 1)
    if weights is None:
        bounds = steps * nodes // blocks
    else:
        middles = np.cumsum(weights) - weights / 2
        bounds = np.searchsorted(middles, steps * (weights.sum() / blocks))
        bounds[0], bounds[-1] = 0, nodes
        bounds = np.maximum.accumulate(np.clip(bounds - steps, 0, nodes - blocks)) + steps
    return np.repeat(np.arange(blocks, dtype=np.int32), np.diff(bounds))


def shuffled(nodes: int, blocks: int, weights: np.ndarray | None, seed: int) -> np.ndarray:
    """Deal the nodes at random into blocks of about equal weight."""
    order = np.random.default_rng(seed).permutation(nodes)
    assignment = np.empty(nodes, np.int32)
    assignment[order] = contiguous(nodes, blocks, None if weights is None else weights[order])
    return assignment


def geometric(shape: tuple[int, ...], blocks: int, weights: np.ndarray | None) -> np.ndarray:
    """Cut a grid, numbered in C order, into boxes by halving the longest side again and again."""
    assignment = np.empty(shape, np.int32)
    _fill(assignment, None if weights is None else weights.reshape(shape), 0, blocks)
    return assignment.reshape(-1)


def _fill(box: np.ndarray, weights: np.ndarray | None, first: int, blocks: int) -> None:
    if blocks == 1:
        box[...] = first
        return
    axis = int(np.argmax(box.shape))
    box = np.moveaxis(box, axis, 0)
    layer = prod(box.shape[1:])
    if weights is None:
        loads = np.ones(len(box))
    else:
        weights = np.moveaxis(weights, axis, 0)
        loads = weights.reshape(len(box), layer).sum(axis=1)
    left = blocks // 2
    at = 1 + int(np.argmin(np.abs(np.cumsum(loads)[:-1] - loads.sum() * left / blocks)))
    # Each side needs at least one node for each of its blocks.
    left = max(min(left, at * layer), blocks - (len(box) - at) * layer)
    _fill(box[:at], None if weights is None else weights[:at], first, left)
    _fill(box[at:], None if weights is None else weights[at:], first + left, blocks - left)
