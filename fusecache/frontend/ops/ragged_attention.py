"""`varlen_attn`, as attention over all tokens with a mask that keeps each sequence to itself.

So it needs no kernel of its own, and bad offsets can only hide keys. Tiles that the mask empties are skipped.
"""

from __future__ import annotations

from typing import Any

from fusecache.core.dtypes import I64
from fusecache.ir import graph
from fusecache.ir.expr import Expr
from fusecache.ir.lens import coordinates
from fusecache.ir.printer import bracketed

from .. import trace
from ..numbers import NUMBER_TYPES, Number, arithmetic, kind_of, plain
from ..source import Problem
from ..tensor import Tensor, apply, describe
from .attention import Operands, asks_for_lse, logsumexp_of, op
from .counting import searchsorted
from .indexing import lookup
from .pointwise import retyped, where
from .views import flatten, transpose, unsqueeze


def _count_up(length: Expr) -> Tensor:
    return Tensor.of(graph.iota((length,), coordinates((length,))[0]))


def _at(table: Tensor, index: Tensor) -> Tensor:
    return lookup(table, {0: index}).read(table)


def _check_integers(name: str, tensor: Tensor, length: Expr, rank: int = 1) -> None:
    problem = f"{name} must be integers with {rank} dim(s), the first of {length}, and is {describe(tensor)}"
    if tensor.dtype.kind != "int" or tensor.rank != rank:
        raise Problem(problem)
    trace.require_equal(tensor.shape[0], length, problem)


@op()
def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: Number,
    max_k: Number,
    *,
    return_aux: Any = None,
    scale: Number | None = None,
    window_size: Any = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    if (query.rank, key.rank, value.rank) != (3, *[3 + (block_table is not None)] * 2) or cu_seq_q.rank != 1:
        got = ", ".join(bracketed(one.shape) for one in (query, key, value, cu_seq_q))
        hint = "they are [tokens, heads, size], or with block_table [pages, page, heads, size], and [sequences + 1]"
        raise Problem(f"varlen_attn cannot take {got}", hint)
    reaches = window_size if isinstance(window_size, tuple) else ()
    if [isinstance(one, NUMBER_TYPES) and kind_of(one) for one in reaches] != ["int", "int"]:
        raise Problem(f"window_size must be two integers, left and right, and is {describe(window_size)}")
    trace.require_at_most(1, cu_seq_q.shape[0], "cu_seq_q must start with a 0")
    count, token = cu_seq_q.shape[0] - 1, _count_up(query.shape[0])
    _check_integers("cu_seq_q", cu_seq_q, count + 1)
    for name, given, size in (("cu_seq_k", cu_seq_k, count + 1), ("seqused_k", seqused_k, count)):
        if given is not None:
            _check_integers(name, given, size)
    sequence = searchsorted(retyped(cu_seq_q, I64), token, right=True) - 1
    masks = []
    if block_table is not None:
        if seqused_k is None:
            raise Problem("block_table needs seqused_k")
        _check_integers("block_table", block_table, count, rank=2)
        room = block_table.shape[1] * key.shape[1]
        key, value = (flatten(_at(one, block_table), 0, 2) for one in (key, value))
        start, length = sequence * plain(room), retyped(_at(seqused_k, sequence), I64)
        end = start + apply("minimum", length, plain(room))
        # The rows' own ranges say as much, but not which tiles lie in the gaps between them.
        masks.append(flatten(_count_up(room) < unsqueeze(seqused_k, 1)))
    elif cu_seq_k is None:
        raise Problem("varlen_attn needs cu_seq_k, or block_table and seqused_k")
    else:
        start, limit = (retyped(_at(cu_seq_k, sequence + step), I64) for step in (0, 1))
        length = limit - start if seqused_k is None else retyped(_at(seqused_k, sequence), I64)
        end = apply("minimum", start + length, limit)
    # The last query of a sequence stands at its last key.
    own = start + length + token - _at(cu_seq_q, sequence + 1)
    left, right = window_size
    start = _within("maximum", start, own - left, left)
    end = _within("minimum", end, own + right + 1, right)
    end = where((sequence >= 0) & (sequence < plain(count)), end, 0)
    q, k, v = (transpose(one, 0, 1) for one in (query, key, value))
    operands = Operands(q, k, v, enable_gqa)
    visible = (operands.places(-1) >= unsqueeze(start, 1)) & (operands.places(-1) < unsqueeze(end, 1))
    for mask in masks:
        visible &= mask
    node = operands.attend(operands.scaled(scale).node, visible.node)
    out = Tensor.of(transpose(operands.out(node), 0, 1).node, query.dtype)
    return (out, logsumexp_of(node)) if return_aux is not None and asks_for_lse(return_aux) else out


def _within(op: str, bound: Tensor, window: Tensor, reach: Number) -> Tensor:
    """A negative reach has no limit."""
    is_open, limited = arithmetic("lt", reach, 0), apply(op, bound, window)
    return (bound if is_open else limited) if isinstance(is_open, bool) else where(is_open, bound, limited)
