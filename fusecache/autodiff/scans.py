"""The gradient of a scan, for any operator.

With `y[i] = f(y[i - 1], x[i])`, the whole gradient of `y[i]` is its own plus that of `y[i + 1]` times f's Jacobian.
That is a linear recurrence from the end, and so a scan itself, of affine maps.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from fusecache.ir import graph
from fusecache.ir.algorithms import Algorithm, Formal, Method, Operator
from fusecache.ir.expr import Expr
from fusecache.ir.graph import Elementwise, Node
from fusecache.ir.lens import coordinates
from fusecache.ir.sinking import spread

from .marks import NoGradient
from .values import Value, added, is_constant
from .views import Read, masked, zeros

_MOST_FIELDS = 8
# For each field of the operator's result, its derivative by each formal that it depends on.
Jacobian = Sequence[Mapping[Formal, Node]]
Entries = dict[tuple[int, int], Node]


def field_gradients(node: Algorithm, gradient: Node, jacobian: Jacobian) -> dict[int, Node]:
    """Those of the operands, from that of the field `node`."""
    shape = node.args[0].shape
    *rows, position = coordinates(shape)

    def shifted(items: Node, by: int) -> Node:
        inside = position + by if by < 0 else shape[-1] - 1 - by - position
        return Read(items, (*rows, position + by), (inside,)).node(shape)

    if node.method.form == "exclusive":
        gradient = shifted(gradient, 1)
    elif node.method.form == "total":
        gradient = Read(gradient, (*rows, position * 0), (position + 1 - shape[-1],)).node(shape)
    inclusive = node.method._replace(form="inclusive")
    before = [shifted(Algorithm(arg.dtype, shape, node.args, inclusive, n), -1) for n, arg in enumerate(node.args)]
    slopes = [{formal: _filled(slope, (before, node.args)) for formal, slope in row.items()} for row in jacobian]
    entries: Entries = {}
    reached = [node.field]
    for result in reached:
        for formal, slope in slopes[result].items():
            if not formal.side:
                reached += [formal.field] if formal.field not in reached else []
                entries[formal.field, result] = shifted(slope, 1) if slope.shape else slope
    if len({node.args[field].dtype for field in reached}) > 1:
        raise NoGradient(node, "a scan that mixes f32 and f64 has no gradient", "cast its items to one dtype")
    own = {field: gradient if field == node.field else zeros(gradient) for field in reached}
    whole = _from_the_end(node, entries, own)
    found: dict[int, Node] = {}
    for field, arg in enumerate(node.args):
        formal = Formal(arg.dtype, (), (), 1, field)
        terms = [Value(whole[n]) * Value(slopes[n][formal]) for n in reached if formal in slopes[n]]
        if terms or field in reached:
            later = graph.cast(added(terms).node, arg.dtype) if terms else zeros(arg)
            found[field] = _first_and_later(whole.get(field), later, position)
    return found


def _first_and_later(first: Node | None, later: Node, position: Expr) -> Node:
    """The first result is the first item itself."""
    if first is None:
        return masked(later, [position - 1])
    return first if first == later else graph.choose([-position], first, later)


def _filled(slope: Node, items: Sequence[Sequence[Node]]) -> Node:
    def filled(node: Node) -> Node:
        if isinstance(node, Formal):
            return items[node.side][node.field]
        return graph.elementwise(node.op, *node.args, dtype=node.dtype) if isinstance(node, Elementwise) else node

    result: Node = graph.rewrite([slope], filled)(slope)
    return result


def _from_the_end(node: Node, entries: Entries, own: Mapping[int, Node]) -> dict[int, Node]:
    """Solves `whole[i] = own[i] + entries[i] @ whole[i + 1]`."""
    shape = next(iter(own.values())).shape
    *rows, position = coordinates(shape)
    is_sum = all(row == column and is_constant(slope, 1) for (row, column), slope in entries.items())
    places = [] if is_sum else list(entries)
    for row, middle in places:  # products of such matrices fill further places
        places += {(row, column): 0 for other, column in places if other == middle and (row, column) not in places}
    keys: list[object] = [*own, *places]
    if len(keys) > _MOST_FIELDS:
        message = f"this scan's gradient is a scan of {len(keys)} fields, over the limit of {_MOST_FIELDS}"
        raise NoGradient(node, message, "write a `backward` kernel")

    def formal(side: int) -> Callable[[object], Value]:
        return lambda key: Value(Formal(node.dtype, (), (), side, keys.index(key)))

    inner, outer = formal(0), formal(1)
    if is_sum:
        results = [inner(row) + outer(row) if (row, row) in entries else outer(row) for row in own]
    else:
        results = [added([*(outer((row, n)) * inner(n) for n in own if (row, n) in places), outer(row)]) for row in own]
        results += [
            added(
                [outer((row, n)) * inner((n, column)) for n in own if {(row, n), (n, column)} <= {*places}]
                or [outer((row, column)) * 0]
            )
            for row, column in places
        ]

    def flipped(items: Node) -> Node:
        return graph.view(spread(items, shape), shape, (*rows, shape[-1] - 1 - position))

    nothing = graph.constant(0, node.dtype)
    args = tuple(map(flipped, (*own.values(), *(entries.get(place, nothing) for place in places))))
    method = Method("scan", "inclusive", Operator(tuple(result.node for result in results)))
    return {field: flipped(Algorithm(node.dtype, shape, args, method, n)) for n, field in enumerate(own)}
