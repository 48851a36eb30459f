"""Copies of the operands of matrix products, in rows that start at multiples of 16 bytes.

Tensor cores are fed in pieces of that size. A product reads each element many times, so where an operand's rows
start elsewhere, copying it first is many times faster than reading it an element at a time.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from fusecache.core.dtypes import F8E5M2, DType
from fusecache.ir import graph
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ZERO, Shape, ceil_div
from fusecache.ir.graph import Node
from fusecache.ir.lens import coordinates
from fusecache.ir.program import Program

ALIGNED_BYTES = 16
ALIGNED_ELEMENTS = 8  # of 16 bits


class Repacked(NamedTuple):
    copy: Node  # to be stored
    operand: Node  # as a view of that


def products_of(program: Program) -> list[graph.Product]:
    return [node for node in postorder(program.roots()) if isinstance(node, graph.Product)]


def repacked_operands(program: Program, but: Collection[Node]) -> dict[Node, Repacked]:
    """For each operand that tensor cores can take. Storing one of f8e5m2 would saturate its infinities."""
    operands = (arg for node in products_of(program) if _is_narrow(node) for arg in node.operands)
    grouped = grouped_operands(program)
    return {
        arg: _repacked(arg, may_transpose=arg not in grouped and graph.exact_dtype(arg).size > 1)
        for arg in operands
        if arg not in but and graph.exact_dtype(arg) != F8E5M2
    }


def grouped_operands(program: Program) -> set[Node]:
    """Those whose rows are cut into groups. A group starts at any row, so their vectors must run along K."""
    return {node.operands[0] for node in products_of(program) if node.ends is not None}


def with_aligned_rows(shape: Shape, dtype: DType) -> Shape:
    elements = ALIGNED_BYTES // dtype.size
    return (*shape[:-1], ceil_div(shape[-1], elements) * elements)


def _is_narrow(node: graph.Product) -> bool:
    left, right = map(graph.storage_dtype, node.operands)
    return node.is_fp8 or (left == right and left.size <= 2)


def is_transposed(operand: Node) -> bool:
    """Whether its source is contiguous along M or N, rather than along K."""
    innermost = next((dims for dims in reversed(_source_of(operand)[1]) if dims), frozenset())
    return len(operand.shape) - 2 in innermost and len(operand.shape) - 1 not in innermost


def _repacked(operand: Node, may_transpose: bool) -> Repacked:
    """The copy leaves out the batch dims that are broadcast, and with `may_transpose` runs as its source does.

    Otherwise it is contiguous along K, which is the only way that tensor cores take bytes or the rows of groups.
    """
    source, movers = _source_of(operand)
    outer, k = len(operand.shape) - 2, len(operand.shape) - 1
    matrix = [k, outer] if is_transposed(operand) and may_transpose else [outer, k]
    order = [*(dim for dim in range(outer) if any(dim in dims for dims in movers)), *matrix]
    shape = tuple(operand.shape[dim] for dim in order)
    if shape == source.shape and not isinstance(source, graph.Input) and is_transposed(operand) == (matrix[0] == k):
        return Repacked(source, operand)  # it is stored anyway
    places = dict(zip(order, coordinates(shape)))
    index = tuple(places.get(dim, ZERO) for dim in range(len(operand.shape)))
    copy = graph.View(operand.dtype, shape, (operand,), index)
    copy.named(source.buffer.name if isinstance(source, graph.Input) else source.label)
    return Repacked(copy, graph.view(copy, operand.shape, [coordinates(operand.shape)[dim] for dim in order]))


def _source_of(operand: Node) -> tuple[Node, list[frozenset[int]]]:
    """What the operand is a view of, and for each dim of that the operand's dims which move along it."""
    node = operand
    movers = [frozenset([dim] if size != 1 else []) for dim, size in enumerate(operand.shape)]
    while isinstance(node, graph.View) and len(node.args) == 1:
        own = {place.atom: dims for place, dims in zip(coordinates(node.shape), movers)}
        movers = [frozenset().union(*(own.get(one, ()) for one in index.variables)) for index in node.index]
        node = node.args[0]
    return node, movers
