"""Restating a `take`, so that scattered indices do not make a piece each."""

import math

import numpy as np

from xbuf._core.dtypes import Array
from xbuf._core.layout import Layout, row_major
from xbuf._core.nest import Nest, whole
from xbuf._lazy.nodes import Computed, Node, Strided, Take
from xbuf._lazy.pieces import is_scattered, picks, source_step


def take(node: Node, axis: int, indices: Array) -> Node:
    """Return a `take`, joined with any that it follows. The later axis goes outside, to be done last."""
    if isinstance(node, Strided) and isinstance(node.child, Take) and (order := _transposition(node)):
        inner = take(node.child, order[axis], indices)
        return Strided(inner, Layout(inner.shape).transpose(order))
    if isinstance(node, Take) and node.axis == axis:
        return take(node.child, axis, node.indices[indices])
    if isinstance(node, Take) and node.axis > axis:
        return take(take(node.child, axis, indices), node.axis, node.indices)
    taken = Take(node, axis, indices)
    if taken.size and is_scattered(taken) and node.shape[axis] <= Computed.block_limit:
        # A table would pick among neighbours in the source one element at a time.
        taken.gathers = source_step(node, whole(node.shape), axis) <= node.dtype.itemsize
    return taken


def _transposition(node: Strided) -> list[int] | None:
    """Return the child's axis for each of a node's, if it only reorders them."""
    theirs = list(zip(node.child.shape, row_major(node.child.shape), strict=True))
    mine = list(zip(node.shape, node.layout.strides, strict=True))
    if node.layout.offset or sorted(mine) != sorted(set(theirs)) or len(mine) != len(theirs):
        return None
    return [theirs.index(axis) for axis in mine]


def picking(node: Take, each: Nest, indices: Array) -> Take:
    """Return what a copy from `picks` reads for other indices, with an axis for them and one for each loop."""
    length, unit = node.child.shape[node.axis], math.prod(node.shape[node.axis + 1 :])
    counts, steps = [n for n, _, _ in each.loops], [step for _, step, _ in each.loops]
    return Take(Strided(node.child, Layout((length, *counts), (unit, *steps), each.src)), 0, indices)


def in_order(node: Take, nest: Nest, value: Node) -> tuple[Node, Nest, Node]:
    """Restate a claim on a scattered `take` as one on slices.

    Sorted, the indices of a permutation are one stretch. So the claim is made on that, and it is the
    values that are picked out of order, as a load would pick them.
    """
    if picked := picks(node, nest):
        indices, moving, each = picked
        order = np.argsort(indices)
        target = picking(node, each, indices[order])
        if not is_scattered(target):
            loops = (*moving.loops, *each.loops)
            layout = Layout([n for n, _, _ in loops], [dst for _, _, dst in loops], moving.dst)
            rows = Strided(Strided(value, layout), Layout(target.shape))
            return target, Nest.of_box(target.shape, whole(target.shape)), Take(rows, 0, order, node.gathers)
    return node.sliced, nest, value
