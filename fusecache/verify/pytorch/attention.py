"""PyTorch's attention ops in its ordinary ops. Its own compile, need a GPU, or let a hidden NaN show."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Function = Callable[..., Any]


class Aux(NamedTuple):
    lse: Any = False


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, enable_gqa: bool, modify: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The result and the logsumexp. `modify` gives -inf for what is hidden."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    if enable_gqa:
        k, v = (one.repeat_interleave(q.shape[-3] // one.shape[-3], -3) for one in (k, v))
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    scores = modify(q.to(wide) @ k.to(wide).mT * scale).to(wide)
    is_hidden = scores == -math.inf
    weights = scores.masked_fill(is_hidden.all(-1, keepdim=True), 0).softmax(-1).masked_fill(is_hidden, 0)
    sees_no_number = (~is_hidden).to(wide) @ (~v.isfinite()).to(wide) > 0
    out = (weights @ v.to(wide).nan_to_num(0.0, 0.0, 0.0)).masked_fill(sees_no_number, math.nan)
    return out.to(dtype), scores.logsumexp(-1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    def masked(scores: Tensor) -> Tensor:
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.where(attn_mask, -math.inf)
        elif attn_mask is not None:
            scores = (scores + attn_mask).where(attn_mask != -math.inf, -math.inf)
        return scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf) if is_causal else scores

    return _attend(query, key, value, scale, enable_gqa, masked)[0]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: Function | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Aux | None = None,
) -> Any:
    """The functions get all places at once, as tensors that broadcast."""

    def modified(scores: Tensor) -> Tensor:
        sizes = enumerate(scores.shape)
        places = [torch.arange(size, device=scores.device).view(-1, *[1] * (3 - dim)) for dim, size in sizes]
        result = torch.as_tensor(score_mod(scores, *places) if score_mod else scores).expand(scores.shape)
        return (
            result.where(torch.as_tensor(block_mask(*places)).bool().expand(scores.shape), -math.inf)
            if block_mask
            else result
        )

    out, lse = _attend(query, key, value, scale, enable_gqa, modified)
    return (out, Aux(lse)) if return_aux else (out, lse) if return_lse else out


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Aux | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    out = query.new_zeros(*query.shape[:2], value.shape[-1])
    lse = query.new_full(query.shape[1::-1], -math.inf, dtype=torch.promote_types(query.dtype, torch.float32))
    for number, (start, end) in enumerate(zip(cu_seq_q.tolist(), cu_seq_q[1:].tolist())):
        if block_table is not None:
            k, v = (one[block_table[number]].flatten(0, 1) for one in (key, value))
        else:
            assert cu_seq_k is not None
            k, v = (one[int(cu_seq_k[number]) : int(cu_seq_k[number + 1])] for one in (key, value))
        length = len(k) if seqused_k is None else int(seqused_k[number])
        modify = functools.partial(_within_window, *window_size, length - (end - start))
        q, k, v = (one.transpose(0, 1) for one in (query[start:end], k[:length], v[:length]))
        own, lse[:, start:end] = _attend(q, k, v, scale, enable_gqa, modify)
        out[start:end] = own.transpose(0, 1)
    return (out, lse) if return_aux and return_aux.lse else out


def _within_window(left: int, right: int, diagonal: int, scores: Tensor) -> Tensor:
    visible = torch.ones_like(scores, dtype=torch.bool)
    visible = visible.triu(diagonal - left) if left >= 0 else visible
    return scores.where(visible.tril(diagonal + right) if right >= 0 else visible, -math.inf)


def _combined(combine: Function, identity: bool, *mask_mods: Function) -> Function:
    return lambda *places: functools.reduce(combine, (one(*places) for one in mask_mods), identity)


# They only pass on functions and flags.
HELPERS: dict[str, Function] = {
    "create_block_mask": lambda mask_mod, *sizes, **options: mask_mod,
    "and_masks": functools.partial(_combined, lambda a, b: a & b, True),
    "or_masks": functools.partial(_combined, lambda a, b: a | b, False),
    "AuxRequest": Aux,
}
ATTENTION: dict[str, Function] = {
    one.__name__: one for one in (scaled_dot_product_attention, flex_attention, varlen_attn)
}
