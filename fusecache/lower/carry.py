"""Reduces down the columns in the launch that reduces along the rows, so that a norm's backward reads its inputs once.

Each group of threads takes every `parts`-th row, and carries its columns' results in registers from one row to the
next. In the graph that is a scatter of row r onto row `r % parts`. A small second launch totals the parts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusecache.core.chips import H100
from fusecache.core.formula import Formula
from fusecache.ir import graph, lens
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ZERO, Expr, Shape, lift, linearize, maximum, minimum, power_of_two_above, product
from fusecache.ir.graph import Node, Reduce
from fusecache.ir.program import Program

from .nests import Nest, col_axis, row_axis
from .parts import as_shifted, waits_for_its_shift
from .pull import is_unrolled

# The `combine` of such a scatter: a sum, a maximum, or a sum of exponentials relative to that maximum.
CARRY, CARRY_MAX, CARRY_EXP_SUM = CARRIES = ("carry", "carry_max", "carry_exp_sum")
CARRIED_ROWS = 64  # longer runs of plain additions would break the accuracy rule where the terms are alike
_SHORTEST, _LONGEST_NARROW, _LONGEST_IN_A_BLOCK = 256, 8192, 16384
_LARGE_CLUSTERS = 60
_LONGEST = 65536  # a cluster has registers for such a row. Where a chip has none, dispatch passes this by


class Carried(NamedTuple):
    program: Program
    guards: tuple[Formula, ...]
    finishing: frozenset[Node]


def _parts_of_narrow_rows(length: Expr) -> Expr:
    """Two blocks on each multiprocessor. Shorter rows make smaller blocks, so more of them fit."""
    return minimum(maximum(lift(4096) // power_of_two_above(length), 1), 8) * (2 * H100.multiprocessors)


def _parts_of_wide_rows(length: Expr, sums: int) -> Expr:
    """About as many as run at once, since further parts only add partial sums.

    On an H100 that is 132 up to a length of 16,384, where a row has one block. Several sums then take clusters of two
    blocks up to 32,768, and get 66. All other rows take larger clusters, of which 60 measured faster than 66.
    """
    blocks = maximum(power_of_two_above(length), _LONGEST_IN_A_BLOCK) // _LONGEST_IN_A_BLOCK
    return maximum(lift(H100.multiprocessors) // (blocks if sums > 1 else blocks * blocks), _LARGE_CLUSTERS)


def carried(program: Program) -> Iterator[Carried]:
    """A form for narrow rows and one for wide ones, if all reductions are of one shape's rows or of its columns."""
    reductions = [node for node in postorder(program.roots()) if isinstance(node, Reduce) and not is_unrolled(node)]
    if len(shapes := {node.args[0].shape for node in reductions}) != 1:
        return
    (shape,) = shapes
    last = len(shape) - 1
    along_rows = [node for node in reductions if node.dims == (last,)]
    terms = {node: _terms(node) for node in reductions if node.dims == tuple(range(last)) and node.dtype.is_float}
    down_columns = {node: found for node, found in terms.items() if found}
    if not along_rows or not down_columns or len(along_rows) + len(down_columns) < len(reductions):
        return
    carried_terms = (elements for _, elements in down_columns.values())
    if not down_columns.keys().isdisjoint(postorder([*(node.args[0] for node in along_rows), *carried_terms])):
        return
    rows, length = product(shape[:-1]).formula(), shape[-1].formula()
    for shortest, longest, parts in (
        (_SHORTEST, _LONGEST_NARROW, _parts_of_narrow_rows(shape[-1])),
        (_LONGEST_NARROW + 1, _LONGEST, _parts_of_wide_rows(shape[-1], len(down_columns))),
    ):
        guards: list[Formula] = [
            ("ge", rows, (parts * 2).formula()),
            ("ge", length, shortest),
            ("le", length, longest),
            ("eq", ("mod", length, 8), 0),
        ]
        if any(combine == CARRY_EXP_SUM for combine, _ in down_columns.values()):
            guards.append(("le", rows, (parts * CARRIED_ROWS).formula()))
        rewritten, finishing = _in_parts(program, down_columns, shape, parts)
        yield Carried(rewritten, tuple(guards), finishing)


def _in_parts(
    program: Program, down_columns: dict[Reduce, tuple[str, Node]], shape: Shape, parts: Expr
) -> tuple[Program, frozenset[Node]]:
    last, finishing = len(shape) - 1, set[Node]()

    def change(node: Node) -> Node:
        if not isinstance(node, Reduce) or node.dims != tuple(range(last)) or node.args[0].shape != shape:
            return node
        shifted = as_shifted(node)
        if node in down_columns or shifted is None:
            partial = _partial(*down_columns[node], shape, parts) if node in down_columns else None
        else:  # its shift has been rewritten already
            peaks, sums = (_partial(combine, shifted.elements, shape, parts) for combine in (CARRY_MAX, CARRY_EXP_SUM))
            shift = graph.view(shifted.shift, peaks.shape, [ZERO] * last + [lens.coordinates(peaks.shape)[1]])
            partial = graph.elementwise(
                "mul", sums, graph.elementwise(shifted.op, graph.elementwise("sub", peaks, shift))
            )
        if partial is None:
            return node
        finishing.add(total := graph.reduce(node.monoid, (0,), partial).named(node.label))
        return total

    return program.rewritten(change), frozenset(finishing)


def _terms(node: Reduce) -> tuple[str, Node] | None:
    """How a reduction can be carried, and what it then takes from each row."""
    shifted = as_shifted(node)
    if shifted and shifted.op != "mul" and shifted.shift.shape and waits_for_its_shift(node):
        return CARRY_EXP_SUM, shifted.elements
    return {"sum": (CARRY, node.args[0]), "max": (CARRY_MAX, node.args[0])}.get(node.monoid)


def _partial(combine: str, terms: Node, shape: Shape, parts: Expr) -> Node:
    own = lens.coordinates(shape)
    zeros = graph.through(graph.constant(0, terms.dtype), lens.broadcast((), (parts, shape[-1])))
    return graph.Scatter(
        terms.dtype, zeros.shape, (zeros, terms), (linearize(own[:-1], shape[:-1]) % parts, own[-1]), combine
    )


def parts_of(nest: Nest) -> Expr | None:
    """How many groups of threads share the nest's rows, if it carries sums."""
    return next((store.buffer.shape[0] for store in nest.stores if store.combine in CARRIES), None)


def is_carried_properly(nest: Nest) -> bool:
    """Whether lowering left each carried sum as a sweep of whole rows, the only form that code can be written for."""
    return all(
        nest.reductions
        and every == 1
        and len(store.args) == 1
        and length == store.buffer.shape[1]
        and store.index == (row_axis(nest.rows) % store.buffer.shape[0], col_axis(length))
        for store, length, every in nest.outputs
        if store.combine in CARRIES
    )
