"""Recognises `softmax(f(q @ k.mT), -1) @ v` in 16 bits, for any elementwise f."""

from __future__ import annotations

import functools
import math

from fusecache.core.dtypes import BOOL

from . import graph
from .attention import Scores, attention
from .dag import postorder
from .expr import ONE, Expr, Shape
from .graph import Elementwise, Node, Product, Reduce, View
from .lens import coordinates, reshape
from .sinking import flat, sunk


@functools.lru_cache(maxsize=256)
def as_attention(node: Node) -> Node | None:
    """The same value from an `Attention`. As in the softmax, a row with nothing to see is NaN."""
    if not _is_narrow_product(node) or 0 in node.shape or not _is_exponential(node.args[0]):
        return None
    shape = node.args[0].shape
    score = _softmax_operand(flat(node.args[0]))
    leaves = postorder([score], lambda one: not isinstance(one, Elementwise)) if score else []
    products = [one for one in leaves if one.shape == shape and _is_narrow_product(_source(one))]
    if score is None or len(products) != 1 or not (factors := _factors(products[0])):
        return None
    own = coordinates(node.args[1].shape[:-2] + node.args[1].shape[:-3:-1])
    v = graph.view(node.args[1], (*shape[:-2], shape[-1], node.shape[-1]), (*own[:-2], own[-1], own[-2]))
    if len({graph.storage_dtype(one) for one in (*factors, v)}) > 1 or 0 in factors[0].shape:
        return None
    q, k, v = map(_with_heads, (*factors, v))
    scores = Scores(node.dtype, (*q.shape[:-1], shape[-1]), ())
    function, read = (sunk(one, scores.shape, coordinates(scores.shape)[-len(shape) :]) for one in (score, *products))
    function = _replaced(function, read, scores)
    if _source(products[0]) in postorder([function]):  # it is reduced too, and so stored anyway
        return None
    out = attention(q, k, v, function)
    is_empty = graph.elementwise("eq", out.sibling("lse"), graph.constant(-math.inf, node.dtype), dtype=BOOL)
    result = graph.elementwise("where", is_empty, graph.constant(math.nan, node.dtype), out)
    return graph.through(result, reshape(out.shape, node.shape)).named(node.label)


def _is_narrow_product(node: Node) -> bool:
    dtypes = {graph.storage_dtype(arg) for arg in node.args} if isinstance(node, Product) and node.is_plain else set()
    return len(dtypes) == 1 and dtypes.pop().size == 2


def _source(node: Node) -> Node:
    return node.args[0] if isinstance(node, View) and len(node.args) == 1 else node


def _is_op(node: Node, *ops: str) -> bool:
    return isinstance(node, Elementwise) and node.op in ops


def _is_exponential(node: Node) -> bool:
    """A quick test, which spares most products the rest."""
    while _is_op(node, "round_f16", "round_bf16", "mul") or _source(node) is not node:
        node = node.args[0]
    return _is_op(node, "exp_of_negative")


def _softmax_operand(node: Node) -> Node | None:
    while _is_op(node, "round_f16", "round_bf16"):
        node = node.args[0]
    if not (_is_op(node, "mul") and _is_op(node.args[0], "exp_of_negative") and _is_op(node.args[1], "reciprocal")):
        return None
    weights, total = node.args[0], node.args[1].args[0]
    if not _is_op(shifted := weights.args[0], "sub"):
        return None
    score, top = shifted.args
    if not (_reduces_rows(total, "sum", weights) and _reduces_rows(top, "max", score)):
        return None
    is_shifted_twice = _is_op(score, "sub") and _reduces_rows(score.args[1], "max", score.args[0])
    return score.args[0] if is_shifted_twice else score


def _reduces_rows(node: Node, monoid: str, operand: Node) -> bool:
    """Whether it has that reduction of each of the operand's rows, all along the row."""
    if not isinstance(node, View) or not isinstance(reduction := _source(node), Reduce) or not operand.shape:
        return False
    whole, key = reduction.args[0], coordinates(operand.shape)[-1]
    if (reduction.monoid, reduction.dims, whole.shape[-1]) != (monoid, (len(node.index),), operand.shape[-1]):
        return False
    return not _uses(node.index, key) and sunk(whole, operand.shape, (*node.index, key)) == operand


def _uses(index: tuple[Expr, ...], *axes: Expr) -> bool:
    return any(axis.atom in one.variables for one in index for axis in axes)


def _factors(scores: Node) -> list[Node] | None:
    """The queries and keys of a view that has a product's matrices whole."""
    own = coordinates(scores.shape)
    product, index = _source(scores), scores.index if isinstance(scores, View) else own
    if product.shape[-2:] != scores.shape[-2:] or index[-2:] != own[-2:] or _uses(index[:-2], *own[-2:]):
        return None
    shapes = [(*scores.shape[:-2], *arg.shape[-2:]) for arg in product.args]
    return [graph.view(arg, shape, (*index[:-2], *coordinates(shape)[-2:])) for arg, shape in zip(product.args, shapes)]


def _with_heads(node: Node) -> Node:
    shape: Shape = node.shape if len(node.shape) > 2 else (ONE, *node.shape)
    return graph.view(node, shape, coordinates(shape)[-len(node.shape) :])


def _replaced(root: Node, old: Node, new: Node) -> Node:
    """Through elementwise ops alone."""
    done = {old: new}
    for node in postorder([root], lambda one: not isinstance(one, Elementwise)):
        if isinstance(node, Elementwise):
            done[node] = graph.elementwise(node.op, *(done.get(arg, arg) for arg in node.args), dtype=node.dtype)
    return done.get(root, root)
