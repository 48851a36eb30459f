"""Rewrites a reduction as two ordinary ones: partial results, and then their total.

The order is fixed by the sizes, so no float atomics are needed and the bits repeat. A sum that waits for a maximum or
a mean of the same elements is taken around each part's own, and corrected in the total, so that both need one pass
over memory. online.py has the identities.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusecache.core.dtypes import BOOL, F32, I32
from fusecache.ir import graph
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ZERO, Expr, Shape, ceil_div, delinearize, product
from fusecache.ir.graph import Elementwise, Node, Reduce, elementwise
from fusecache.ir.lens import coordinates

from .pull import is_along_rows, reduced_dims

_LOWEST_ORDERED = -0x7F800001  # -inf, as `to_ordered` gives it


class Parts(NamedTuple):
    """A reduction's elements, arranged for two steps."""

    shape: Shape
    first: tuple[int, ...]  # the dims that the first step reduces
    then: tuple[int, ...]  # the dims of its result that the second does
    arrange: Callable[[Node], Node] = lambda operand: operand
    inside: tuple[Expr, ...] = ()  # none is negative, but in the padding of the last part
    left: Expr | None = None  # if that is padded: the elements from the start of a part on, in the result's dims

    def padded(self, arranged: Node, fill: bool | int | float) -> Node:
        return graph.choose(self.inside, arranged, graph.constant(fill, arranged.dtype))

    def partial(self, monoid: str, operand: Node) -> Node:
        fill = graph.identity_of(monoid, operand.dtype)
        return graph.reduce(monoid, self.first, self.padded(self.arrange(operand), fill))


def in_chunks(node: Reduce, chunk: Expr, keeps_innermost: bool = False) -> Parts:
    """Runs of so many elements. The parts come in the order of memory.

    With `keeps_innermost` the runs go down the other dims, and the dim that lies along memory waits for the total.
    """
    source, dims = node.args[0].shape, reduced_dims(node)
    dims, waiting = (dims[:-1], dims[-1:]) if keeps_innermost else (dims, ())
    kept = [*(dim for dim in range(len(source)) if dim not in node.dims), *waiting]
    extent, sizes = product(source[dim] for dim in dims), [source[dim] for dim in kept]
    at = len(kept) if is_along_rows(node) and not waiting else 0
    shape = (*sizes[:at], ceil_div(extent, chunk), chunk, *sizes[at:])
    own = coordinates(shape)
    position = own[at] * chunk + own[at + 1]
    places = dict(zip(dims, delinearize(position, [source[dim] for dim in dims])))
    places |= zip(kept, own[:at] + own[at + 2 :])
    index = [places[dim] for dim in range(len(source))]
    inside, left = (extent - 1 - position,), extent - own[at] * chunk
    then = (at, len(kept)) if waiting else (at,)
    return Parts(shape, (at + 1,), then, lambda operand: graph.view(operand, shape, index), inside, left)


def by_dims(node: Reduce, count: int) -> Parts:
    """The last `count` reduced dims, and then the others."""
    return Parts(node.args[0].shape, node.dims[-count:], node.dims[:-count])


def in_two_steps(node: Reduce, parts: Parts) -> Node:
    if node.monoid.startswith("arg"):
        fills = [graph.identity_of(node.monoid, node.args[0].dtype), graph.identity_of("min", node.dtype)]
        operands = [parts.padded(parts.arrange(arg), fill) for arg, fill in zip(node.args, fills)]
        extremes = graph.reduce(node.monoid.removeprefix("arg"), parts.first, operands[0])
        return graph.reduce(node.monoid, parts.then, extremes, graph.reduce(node.monoid, parts.first, *operands))
    partial = parts.partial(node.monoid, node.args[0])
    if node.monoid not in ("max", "min") or node.dtype != F32 or node.shape:
        return graph.reduce(node.monoid, parts.then, partial)

    # A maximum is the same in any order, so integer atomics can take the place of a launch.
    def signed(value: Node) -> Node:
        return elementwise("neg", value) if node.monoid == "min" else value

    ordered = elementwise("to_ordered", signed(partial), dtype=I32)
    peak = graph.Scatter(I32, (), (graph.constant(_LOWEST_ORDERED, I32), ordered), (), "maximum")
    return signed(elementwise("from_ordered", peak, dtype=F32))


class Shifted(NamedTuple):
    """A sum of `op(elements - shift)`, where the shift is the same for all of a result's elements."""

    op: str  # an exponential, or "mul" for the square
    elements: Node
    shift: Node

    def first_reduction(self, dims: tuple[int, ...]) -> Node:
        """What the shift must come from, for the sum to be taken in parts."""
        return graph.reduce("sum" if self.op == "mul" else "max", dims, self.elements)


def as_shifted(node: Reduce) -> Shifted | None:
    term = node.args[0]
    if node.monoid != "sum" or not node.dtype.is_float or not isinstance(term, Elementwise):
        return None
    difference = term.args[0]
    is_known = term.op in ("exp", "exp_of_negative") or (term.op == "mul" and term.args[1] == difference)
    if not is_known or not isinstance(difference, Elementwise) or difference.op != "sub":
        return None
    elements, shift = difference.args
    reduced = {coordinates(term.shape)[dim].atom for dim in node.dims}
    is_view = isinstance(shift, graph.View) and len(shift.args) == 1
    moves = {variable for index in shift.index for variable in index.variables} if is_view else reduced  # type: ignore[attr-defined]
    if elements.shape != term.shape or (shift.shape and moves & reduced):
        return None
    return Shifted(term.op, elements, shift)


def waits_for_its_shift(node: Reduce) -> bool:
    shifted = as_shifted(node)
    return shifted is not None and shifted.first_reduction(node.dims) in postorder([shifted.shift])


def shifted_in_two_steps(node: Reduce, parts: Parts, shifted: Shifted) -> Node:
    def number(value: float) -> Node:
        return graph.constant(value, node.dtype)

    def for_each_element(partial: Node) -> Node:
        own = coordinates(parts.shape)
        return graph.view(partial, parts.shape, [own[dim] for dim in range(len(own)) if dim not in parts.first])

    elements = parts.arrange(shifted.elements)
    if shifted.op == "mul":
        totals = parts.partial("sum", shifted.elements)
        count = _count(parts, totals)
        centre = elementwise("div", totals, count)
        deviation = elementwise("sub", parts.padded(elements, 0), for_each_element(centre))
        if parts.inside:  # by `where`, since under `padded` the centre would be read only inside
            everywhere = graph.view(graph.constant(True, BOOL), parts.shape, ())
            deviation = elementwise("where", parts.padded(everywhere, False), deviation, number(0))
        squares = graph.reduce("sum", parts.first, elementwise("mul", deviation, deviation))
        gap = elementwise("sub", centre, _for_each_part(node, parts, shifted.shift, totals.shape))
        term = elementwise("add", squares, elementwise("mul", count, elementwise("mul", gap, gap)))
    else:
        peaks = parts.partial("max", shifted.elements)
        is_infinite = elementwise("eq", elementwise("abs", peaks), number(float("inf")), dtype=BOOL)
        shift = for_each_element(elementwise("where", is_infinite, number(0), peaks))
        weights = elementwise(shifted.op, elementwise("sub", parts.padded(elements, float("-inf")), shift))
        gap = elementwise("sub", peaks, _for_each_part(node, parts, shifted.shift, peaks.shape))
        term = elementwise("mul", graph.reduce("sum", parts.first, weights), elementwise(shifted.op, gap))
    return graph.reduce("sum", parts.then, term)


def _count(parts: Parts, partial: Node) -> Node:
    """How many elements each part has."""
    count: Node = graph.iota((), product(parts.shape[dim] for dim in parts.first))
    if parts.left is not None:
        count = elementwise("minimum", count, graph.iota(partial.shape, parts.left))
    return graph.cast(count, partial.dtype)


def _for_each_part(node: Reduce, parts: Parts, shift: Node, shape: Shape) -> Node:
    if not shift.shape:
        return shift
    kept = (one for dim, one in enumerate(coordinates(shape)) if dim not in parts.then)
    return graph.view(shift, shape, [ZERO if dim in node.dims else next(kept) for dim in range(len(shift.shape))])
