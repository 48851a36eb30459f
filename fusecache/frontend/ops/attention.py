"""`scaled_dot_product_attention` and `flex_attention`. Queries, keys and values are rounded to their dtype."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from fusecache.core.dtypes import BOOL, F32
from fusecache.ir import graph
from fusecache.ir.attention import Attention, Scores, attention
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ONE, ZERO, lift, maximum
from fusecache.ir.graph import Node
from fusecache.ir.lens import coordinates
from fusecache.ir.printer import bracketed

from .. import trace
from ..numbers import Number, arithmetic, plain
from ..source import Problem
from ..tensor import Tensor, apply, as_node, broadcast_shapes, describe, stretch
from .registry import Callback, Fields, Size, register
from .score_functions import over_scores
from .views import reshaped, unsqueeze

op = register("Attention")


class BlockMask(NamedTuple):
    mask_mod: Callback
    queries: Size
    keys: Size


class Operands:
    """Queries, keys and values with the same batch dims, and at least one dim of heads."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
        given, self.dtype = (query, key, value), query.dtype
        shapes = f"queries {bracketed(query.shape)}, keys {bracketed(key.shape)} and values {bracketed(value.shape)}"
        if any(one.dtype != self.dtype for one in given) or not self.dtype.is_float or self.dtype.size == 1:
            dtypes = ", ".join(str(one.dtype) for one in given)
            hint = "cast them, as with .to(query.dtype): an fp8 cache is still read where it lies"
            raise Problem(f"attention needs all three in f16, bf16, f32 or f64, and got {dtypes}", hint)
        if min(one.rank for one in given) < 2 + enable_gqa:
            raise Problem(f"attention cannot take {shapes}", "each is [..., heads, length, size]")
        trace.require_equal(query.shape[-1], key.shape[-1], f"the head sizes differ in {shapes}")
        trace.require_equal(key.shape[-2], value.shape[-2], f"the numbers of keys and values differ in {shapes}")
        self._has_heads = max(one.rank for one in given) > 2
        q, k, v = (one if one.rank > 2 else unsqueeze(one, 0) for one in given)
        shared, self.group = broadcast_shapes(k.shape[:-2], v.shape[:-2]), ONE
        if enable_gqa:
            problem = f"the queries' heads are no multiple of the keys' in {shapes}"
            self.group = trace.divide(q.shape[-3], shared[-1], problem)
            batch = broadcast_shapes(q.shape[:-3], shared[:-1])
            fronts = [(*batch, q.shape[-3]), *[(*batch, shared[-1])] * 2]
        elif ONE not in (q.shape[-3], shared[-1]) and not trace.same_size(q.shape[-3], shared[-1]):
            raise Problem(f"the numbers of heads differ in {shapes}", "pass enable_gqa=True")
        else:
            fronts = [broadcast_shapes(q.shape[:-2], shared)] * 3
        self._nodes = [
            stretch(graph.rounded(one.node, self.dtype), (*front, *one.shape[-2:]))
            for one, front in zip((q, k, v), fronts)
        ]
        self.scores = Scores(self.dtype.computed_as, (*self._nodes[0].shape[:-1], k.shape[-2]), ())

    def scaled(self, scale: Number | None) -> Tensor:
        if scale is None:
            scale = arithmetic("truediv", 1.0, arithmetic("sqrt", plain(maximum(self._nodes[0].shape[-1], 1))))
        return Tensor.of(self.scores) * scale

    def places(self, dim: int) -> Tensor:
        return Tensor.of(graph.iota(self.scores.shape, coordinates(self.scores.shape)[dim]))

    def attend(self, score: Node, visible: Node | None) -> Attention:
        q, k, v = self._nodes
        visible = visible and stretch(visible, self.scores.shape)
        return attention(q, k, v, score, visible, self.group)

    def out(self, node: Attention) -> Tensor:
        result = Tensor.of(node, self.dtype)
        return result if self._has_heads else Tensor.of(reshaped(result, node.shape[1:]).node, self.dtype)


def logsumexp_of(node: Attention) -> Tensor:
    trace.require_at_most(1, node.shape[-1], "attention gives a logsumexp only where the values have a column")
    shape = node.shape[:-1]
    return Tensor.of(graph.view(node.sibling("lse"), shape, (*coordinates(shape), ZERO)))


@op()
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Number | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise Problem("attention with dropout is not supported", "pass dropout_p=0.0")
    operands = Operands(query, key, value, enable_gqa)
    score, shape = operands.scaled(scale), operands.scores.shape
    masks = [operands.places(-2) >= operands.places(-1)] if is_causal else []
    if attn_mask is not None:
        if attn_mask.dtype not in (BOOL, F32, operands.dtype):
            raise Problem(f"attn_mask must be bool, f32 or {operands.dtype}, and is {attn_mask.dtype}")
        if broadcast_shapes(shape, attn_mask.shape) != shape:
            raise Problem(f"a mask of {bracketed(attn_mask.shape)} does not fit scores of {bracketed(shape)}")
        if attn_mask.dtype == BOOL:
            masks.append(attn_mask)
        else:
            score += attn_mask
    visible = functools.reduce(Tensor.__and__, masks).node if masks else None
    return operands.out(operands.attend(score.node, visible))


@op()
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callback | None = None,
    block_mask: Any = None,
    scale: Number | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if {query.rank, key.rank, value.rank} != {4}:
        got = ", ".join(bracketed(one.shape) for one in (query, key, value))
        raise Problem(f"flex_attention needs tensors of [batch, heads, length, size], and got {got}")
    operands = Operands(query, key, value, enable_gqa)
    scores, score, visible = operands.scores, operands.scaled(scale).node, None
    if score_mod is not None:
        modified = over_scores("score_mod", score_mod, scores, scores.dtype, takes_score=True)
        score = _applied(modified, scores, score, approximates=operands.dtype.is_narrow)
    if block_mask is not None:
        if not isinstance(block_mask, BlockMask):
            raise Problem(f"block_mask must come from create_block_mask, and is {describe(block_mask)}")
        made = f"the block mask is for {block_mask.queries} queries and {block_mask.keys} keys"
        for wanted, size in zip(block_mask[1:], scores.shape[-2:]):
            trace.require_equal(lift(wanted), size, f"{made}, and the scores are {bracketed(scores.shape)}")
        visible = over_scores("mask_mod", block_mask.mask_mod, scores, BOOL, takes_score=False)
    node = operands.attend(score, visible)
    if return_aux is not None:
        return operands.out(node), Fields.of(lse=logsumexp_of(node) if asks_for_lse(return_aux) else None)
    return (operands.out(node), logsumexp_of(node)) if return_lse else operands.out(node)


def _applied(function: Node, scores: Scores, scaled: Node, approximates: bool) -> Node:
    """With `approximates`, a tanh of the score is the hardware's, whose error is that of a rounding to f16."""
    done: dict[Node, Node] = {scores: scaled}
    for node in postorder([function], lambda node: isinstance(node, Attention)):
        if not isinstance(node, Attention) and not done.keys().isdisjoint(node.args):
            own = node.mapped(lambda old: done.get(old, old) if isinstance(old, Node) else old)
            is_tanh = isinstance(own, graph.Elementwise) and own.op == "tanh" and own.dtype == F32
            done[node] = graph.elementwise("tanh_approx", *own.args) if is_tanh and approximates else own
    return done.get(function, function)


@op()
def create_block_mask(
    mask_mod: Callback,
    B: Size | None,
    H: Size | None,
    Q_LEN: Size,
    KV_LEN: Size,
    device: Any = None,
    BLOCK_SIZE: Any = 128,
    _compile: bool = False,
) -> BlockMask:
    return BlockMask(mask_mod, Q_LEN, KV_LEN)


def _combined(name: str, identity: bool, mask_mods: tuple[Callback, ...], *places: Tensor) -> Tensor:
    start = Tensor.of(as_node(identity, BOOL))
    return functools.reduce(lambda mask, one: apply(name, mask, one(*places)), mask_mods, start)


@op()
def and_masks(*mask_mods: Callback) -> Callback:
    return functools.partial(_combined, "logical_and", True, mask_mods)


@op()
def or_masks(*mask_mods: Callback) -> Callback:
    return functools.partial(_combined, "logical_or", False, mask_mods)


@op("AuxRequest")
def aux_request(lse: bool = False) -> Fields:
    return Fields.of(lse=lse)


def asks_for_lse(request: Any) -> bool:
    if not isinstance(request, Fields) or request.names != ("lse",):
        raise Problem(f"return_aux must be an AuxRequest, and is {describe(request)}")
    return bool(request.named("lse"))
