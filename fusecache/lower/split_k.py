"""Splits the K of a matrix product over the grid, where its result has too few tiles to occupy the GPU.

K is cut into equal parts that become a batch. Unless those can be whole steps, the rest is a product of its own. A
reduction adds them up in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusecache.core.chips import H100
from fusecache.core.formula import LEADING, Formula, names_in
from fusecache.ir import graph
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Expr, ceil_div, lift, maximum, power_of_two_above, product
from fusecache.ir.graph import Node, Product
from fusecache.ir.lens import coordinates
from fusecache.ir.program import Program

from .prologues import prologue_of
from .repack import ALIGNED_ELEMENTS, is_transposed

_TILE = 64
_CLUSTER = 8  # so many blocks can share a tile's K with no split over the grid
_SHORTEST_K = 1 << 15  # below this, the further launches cost more than the idle multiprocessors


class SplitK(NamedTuple):
    label: str
    guards: tuple[Formula, ...]
    program: Program
    finishing: frozenset[Node]


def split_k(program: Program) -> Iterator[SplitK]:
    """Only for a program with one product. A result with `...` is a layer's, whose K is a round number."""
    products = [node for node in postorder(program.roots()) if isinstance(node, Product)]
    if len(products) != 1 or 0 in (whole := products[0]).shape or not whole.is_plain:
        return
    if any(map(prologue_of, whole.operands)):
        return
    k, tiles = whole.args[0].shape[-1], _tiles(whole, _TILE, _TILE).formula()
    if not any(map(is_transposed, whole.operands)) and graph.storage_dtype(whole.args[0]).size == 2:
        count = power_of_two_above(lift(H100.multiprocessors) // maximum(_tiles(whole, 128, 160), 1) // 2 + 1)
        rows = whole.shape[-2].formula()
        guards = (
            ("ge", k.formula(), _SHORTEST_K // 4),
            ("eq", (k % (count * _TILE)).formula(), 0),
            ("gt", rows, 16),
            ("any", ("gt", rows, 128), ("ge", k.formula(), _SHORTEST_K // 2)),
            ("le", tiles, H100.multiprocessors * 3 // 4),
        )
        yield _split(program, guards, count, k // count, has_rest=False)
    if LEADING not in names_in(product(whole.shape).formula()):
        count = maximum(lift(H100.multiprocessors) // maximum(_tiles(whole, _TILE, _TILE), 1), 2)
        unit = 1 if all(map(is_transposed, whole.args)) else ALIGNED_ELEMENTS
        is_starved = ("lt", tiles, H100.full_wave * 3 // 4 // _CLUSTER)
        chunk = maximum(k - 1, 0) // (count * unit) * unit  # each part starts aligned, and the rest is never empty
        yield _split(program, (("ge", k.formula(), _SHORTEST_K), is_starved), count, chunk, has_rest=True)


def _tiles(node: Product, height: int, width: int) -> Expr:
    return product((*node.shape[:-2], ceil_div(node.shape[-2], height), ceil_div(node.shape[-1], width)))


def _split(program: Program, guards: tuple[Formula, ...], count: Expr, chunk: Expr, has_rest: bool) -> SplitK:
    finishing: set[Node] = set()

    def change(node: Node) -> Node:
        if not isinstance(node, Product):
            return node
        parts, rests = [], []
        for arg in node.args:
            own = coordinates(shape := (count, *arg.shape[:-1], chunk))
            parts.append(graph.view(arg, shape, (*own[1:-1], own[0] * chunk + own[-1])))
            own = coordinates(shape := (*arg.shape[:-1], arg.shape[-1] - count * chunk))
            rests.append(graph.view(arg, shape, (*own[:-1], count * chunk + own[-1])))
        finishing.add(total := graph.reduce("sum", (0,), Product(node.dtype, (count, *node.shape), tuple(parts))))
        whole = graph.elementwise("add", total, Product(node.dtype, node.shape, tuple(rests))) if has_rest else total
        return whole.named(node.label)

    label = "K split over the grid" if has_rest else "K split evenly over the grid"
    return SplitK(label, guards, program.rewritten(change), frozenset(finishing))
