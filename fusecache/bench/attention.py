"""PyTorch's three kernels for attention, on a call whose first three tensors are queries, keys and values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .workloads import AttentionPeers

_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def attention_peer(name: str, kind: AttentionPeers, queries: int, keys: int) -> Callable[[Tensor, Tensor, Tensor], Any]:
    if name == "flex":
        return _flex(kind, queries, keys)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(_BACKENDS[name]):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=kind.causal, enable_gqa=True)

    return call


def _flex(kind: AttentionPeers, queries: int, keys: int) -> Callable[..., Any]:
    """Its block mask is made once, and is not timed."""
    window, cap = kind.window, kind.cap

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window) if window else key <= query

    def capped(score: Tensor, *place: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    mask = create_block_mask(visible, None, None, queries, keys) if kind.causal else None
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=capped if cap else None, block_mask=mask, enable_gqa=True)
