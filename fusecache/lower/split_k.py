"""Splits the K of a matrix product over the grid, where its result has too few tiles to occupy the GPU.

K is cut into equal parts that become a batch, and a rest that is a product of its own. A reduction adds them up in
a fixed order.
"""

from __future__ import annotations

from typing import NamedTuple

from fusecache.core.chips import H100
from fusecache.core.formula import LEADING, Formula, names_in
from fusecache.ir import graph
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Expr, ceil_div, lift, maximum, product
from fusecache.ir.graph import Node, Product
from fusecache.ir.lens import coordinates
from fusecache.ir.program import Program

from .prologues import prologue_of
from .repack import ALIGNED_ELEMENTS, is_transposed

_TILE = 64
_CLUSTER = 8  # so many blocks can share a tile's K with no split over the grid
_SHORTEST_K = 1 << 15  # below this, the further launches cost more than the idle multiprocessors


class SplitK(NamedTuple):
    program: Program
    guards: tuple[Formula, ...]
    finishing: frozenset[Node]


def split_k(program: Program) -> SplitK | None:
    """None unless the program has one product. One with `...` in its result is a layer, whose K is never so long."""
    products = [node for node in postorder(program.roots()) if isinstance(node, Product)]
    if len(products) != 1 or 0 in products[0].shape or LEADING in names_in(product(products[0].shape).formula()):
        return None
    if not products[0].is_plain or any(map(prologue_of, products[0].operands)):
        return None
    finishing: set[Node] = set()

    def change(node: Node) -> Node:
        if not isinstance(node, Product):
            return node
        parts, rest = _in_parts(node)
        finishing.add(total := graph.reduce("sum", (0,), parts))
        return graph.elementwise("add", total, rest).named(node.label)

    guards = (
        ("ge", products[0].args[0].shape[-1].formula(), _SHORTEST_K),
        ("lt", (_tiles(products[0]) * _CLUSTER).formula(), H100.full_wave * 3 // 4),
    )
    rewritten = program.rewritten(change)
    return SplitK(rewritten, guards, frozenset(finishing))


def _tiles(node: Product) -> Expr:
    return product((*node.shape[:-2], *(ceil_div(side, _TILE) for side in node.shape[-2:])))


def _in_parts(node: Product) -> tuple[Node, Node]:
    """Each part starts at an aligned element, and the rest is never empty."""
    k, count = node.args[0].shape[-1], maximum(lift(H100.multiprocessors) // maximum(_tiles(node), 1), 2)
    unit = 1 if all(map(is_transposed, node.args)) else ALIGNED_ELEMENTS
    chunk = maximum(k - 1, 0) // (count * unit) * unit
    parts, rests = [], []
    for arg in node.args:
        own = coordinates(shape := (count, *arg.shape[:-1], chunk))
        parts.append(graph.view(arg, shape, (*own[1:-1], own[0] * chunk + own[-1])))
        own = coordinates(shape := (*arg.shape[:-1], k - count * chunk))
        rests.append(graph.view(arg, shape, (*own[:-1], count * chunk + own[-1])))
    return Product(node.dtype, (count, *node.shape), tuple(parts)), Product(node.dtype, node.shape, tuple(rests))
