"""PyTorch's own quantised products, for the specs of `specs/quantized_products.toml` that cannot name them as they are.

Each takes a call's tensors, puts them in the layouts that PyTorch wants, and gives the call to time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Call = Callable[[], Tensor]
_GROUP, _INNER_TILES = 128, 8


def _scaled_mm_blocks(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Call:
    by_columns = x_scale.T.contiguous().T
    return functools.partial(torch._scaled_mm, x, weight.T, by_columns, weight_scale.T, out_dtype=torch.bfloat16)


def _int_mm(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Call:
    """The product alone, in i32."""
    return functools.partial(torch._int_mm, x, weight.T)


def _int4pack_mm(x: Tensor, q: Tensor, scale: Tensor) -> Call:
    high_first = (q << 4 | q >> 4).flatten(1)
    packed = torch._convert_weight_to_int4pack(high_first, _INNER_TILES)
    scales_and_zeros = torch.cat([scale, torch.zeros_like(scale)], -1).transpose(0, 1).contiguous()
    return functools.partial(torch._weight_int4pack_mm, x, packed, _GROUP, scales_and_zeros)


BUILTINS: dict[str, Callable[..., Call]] = {
    "scaled_mm_blocks": _scaled_mm_blocks,
    "int_mm": _int_mm,
    "int4pack_mm": _int4pack_mm,
}
