"""Turns a user's function of one score, or of its place, into nodes over all scores. It is PyTorch's `vmap`.

The function is read once, on placeholders with no dims. Each node then gets the dims of the scores in front of its own,
with a size of 1 in those that it does not depend on, so that `bias[b][h]` stays as small as `bias`.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusecache.core.dtypes import I64, DType
from fusecache.ir import graph
from fusecache.ir.attention import Attention, Coordinate, Scores
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ONE, ZERO, Expr, Shape, Var, lift
from fusecache.ir.graph import Choose, Elementwise, Node, Reduce, View
from fusecache.ir.lens import at, coordinates
from fusecache.ir.sinking import flat

from ..source import Problem
from ..tensor import OPERAND_TYPES, Tensor, as_node, describe, shape_of, stretch
from .registry import Callback


def over_scores(name: str, function: Callback, scores: Scores, dtype: DType, takes_score: bool) -> Node:
    """The function's results in `dtype`, in the shape of the scores."""
    own = Scores(scores.dtype, (), ())
    places = [Coordinate(I64, (), (), dim, size) for dim, size in enumerate(scores.shape)]
    result = function(*map(Tensor.of, [own, *places] if takes_score else places))
    if not isinstance(result, OPERAND_TYPES) or shape_of(result):
        raise Problem(f"{name} must return one number, and returns {describe(result)}", "it is called for each score")
    done: dict[Node, Node] = {own: scores}
    for place in places:
        shape = tuple(size if dim == place.dim else ONE for dim, size in enumerate(scores.shape))
        done[place] = graph.iota(shape, coordinates(shape)[place.dim])
    root = as_node(result, dtype)
    for node in postorder([root]):
        if not done.keys().isdisjoint(node.args):
            done[node] = _batched(name, node, done, len(places)).named(node.label)
    whole = flat(stretch(done.get(root, root), scores.shape))
    for node in postorder([whole], _is_attention):
        if not isinstance(node, (Elementwise, Choose)) and scores in postorder(node.args[:1], _is_attention):
            raise Problem(f"{name} may use the score only in elementwise ops, and as an index")
    return stretch(whole, scores.shape)


def _is_attention(node: Node) -> bool:
    return isinstance(node, Attention)


def _batched(name: str, node: Node, done: Mapping[Node, Node], rank: int) -> Node:
    fronts = [done[arg].shape[:rank] for arg in node.args if arg in done]
    front = tuple(next((size for size in sizes if size != 1), ONE) for sizes in zip(*fronts))
    shape = (*front, *node.shape)
    own = coordinates(shape)[rank:]

    def in_front(arg: Node, of: Shape) -> tuple[Expr, ...]:
        sizes = done[arg].shape[:rank] if arg in done else ()
        return tuple(ZERO if size == 1 else place for size, place in zip(sizes, coordinates(of)))

    def whole(arg: Node, of: Shape = shape) -> Node:
        inner = coordinates(of)[rank:] if arg.shape else ()
        return graph.view(done.get(arg, arg), of, (*in_front(arg, of), *inner))

    if isinstance(node, Elementwise):
        return graph.elementwise(node.op, *map(whole, node.args), dtype=node.dtype)
    if isinstance(node, Choose):
        return Choose(node.dtype, shape, tuple(map(whole, node.args)), at(node.conditions, own))
    if isinstance(node, Reduce):
        args = (whole(arg, (*front, *arg.shape)) for arg in node.args)
        return graph.reduce(node.monoid, [rank + dim for dim in node.dims], *args)
    if not isinstance(node, View):
        raise Problem(f"{name} cannot scan, sort, scatter or multiply matrices at a score's place", "do that before it")
    source, *indices = node.args
    index, kept = _with_places_put_in(at(node.index, own), indices, shape)
    return graph.view(done.get(source, source), shape, (*in_front(source, shape), *index), list(map(whole, kept)))


def _with_places_put_in(index: tuple[Expr, ...], indices: list[Node], shape: Shape) -> tuple[list[Expr], list[Node]]:
    """A place that was taken as an index unchecked is known to be in range, and so needs no look-up."""
    looked_up = {one.name: one for expression in index for one in expression.variables if one.name[0] == "#"}
    values, kept = dict[Var, Expr](), list[Node]()
    for number, node in enumerate(indices):
        variable, source = looked_up.get(f"#{number}"), flat(node)
        if isinstance(source, Coordinate):
            value = coordinates(shape)[source.dim]
        else:
            value = lift(Var(f"#{len(kept)}", variable.extent)) if variable else ZERO
            kept.append(node)
        values |= {variable: value} if variable else {}
    return [expression.substitute(values) for expression in index], kept
