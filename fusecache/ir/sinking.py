"""Moves a view down through elementwise work, to the tensors that are read. Patterns then show at the top."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from . import graph
from .expr import Expr, Shape
from .graph import Choose, Elementwise, Iota, Node, View
from .lens import at, coordinates

Place: TypeAlias = tuple[Node, tuple[Expr, ...]]


def sunk(root: Node, shape: Shape, index: Sequence[Expr], leaves: Mapping[Node, Node] | None = None) -> Node:
    """The value of `graph.view(root, shape, index)`, or one with no dims if it is the same everywhere.

    `leaves` has what takes the place of some nodes, at whatever index they are read.
    """
    done: dict[Place, Node] = {}
    pending = [first := _place(root, index)]
    while pending:  # a chain of ops may be longer than Python's stack
        node, own = pending[-1]
        places = _places_read(node, own)
        if missing := [place for place in places if place not in done]:
            pending += missing
        elif leaves and node in leaves:
            done[pending.pop()] = leaves[node]
        else:
            done[pending.pop()] = _rebuilt(node, shape, own, [done[place] for place in places]).named(node.label)
    return done[first]


def flat(node: Node) -> Node:
    return sunk(node, node.shape, coordinates(node.shape))


def spread(node: Node, shape: Shape) -> Node:
    """A node that has this shape or no dims, with this shape."""
    return node if node.shape else graph.view(node, shape, ())


def _place(node: Node, index: Sequence[Expr]) -> Place:
    return node, tuple(index) if node.shape else ()


def _places_read(node: Node, index: tuple[Expr, ...]) -> list[Place]:
    if not node.shape:
        return []
    if isinstance(node, View) and len(node.args) == 1:
        return [_place(node.args[0], at(node.index, index))]
    own = node.args[1:] if isinstance(node, View) else node.args if isinstance(node, (Elementwise, Choose)) else ()
    return [_place(arg, index) for arg in own]


def _rebuilt(node: Node, shape: Shape, index: tuple[Expr, ...], args: list[Node]) -> Node:
    if not node.shape:
        return node
    if isinstance(node, Elementwise):
        return graph.elementwise(node.op, *args, dtype=node.dtype)
    if isinstance(node, Choose):
        return graph.choose(at(node.conditions, index), spread(args[0], shape), args[1])
    if isinstance(node, Iota):
        return graph.iota(shape, *at([node.value], index))
    if isinstance(node, View) and len(node.args) > 1:
        return graph.view(node.args[0], shape, at(node.index, index), [spread(arg, shape) for arg in args])
    return args[0] if isinstance(node, View) else graph.view(node, shape, index)
