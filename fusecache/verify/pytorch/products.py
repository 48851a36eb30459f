"""PyTorch's fp8 and grouped products in its ordinary ops. Its own take few dtypes, layouts and devices."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fusecache.ir.graph import SCALE_BLOCK


def _stretched(scale: Tensor, shape: torch.Size) -> Tensor:
    """A scale for each element."""
    if scale.numel() == 1:
        return scale.reshape(())
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, size)
    return scale


def _result(values: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    return values.clamp(-limit, limit).to(dtype)


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    a, b = (one.double() * _stretched(scale, one.shape) for one, scale in ((input, scale_a), (mat2, scale_b)))
    return _result(a @ b if bias is None else a @ b + bias.flatten(), out_dtype or input.dtype)


def grouped_mm(
    mat_a: Tensor, mat_b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    a, b, dtype = mat_a.double(), mat_b.double(), out_dtype or mat_a.dtype
    if offs is None:
        return (a @ b).to(dtype)
    if a.ndim == 3:
        return grouped_mm(b.mT, a.mT, offs, out_dtype=dtype).mT
    ends = offs.clamp(min=0).cummax(0).values.tolist()
    parts = list(map(slice, [0, *ends], ends))
    if b.ndim == 2:
        return torch.stack([a[:, part] @ b[part] for part in parts]).to(dtype)
    rest = a.new_zeros(max(len(a) - ends[-1], 0), b.shape[-1])
    return torch.cat([*(a[part] @ matrix for part, matrix in zip(parts, b)), rest]).to(dtype)


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: None = None,
    scale_result: None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    usual = torch.float64 if input.dtype == torch.float64 else torch.bfloat16
    product = grouped_mm(input.double() * scale_a[..., None], mat2.double() * scale_b[:, None], offs)
    return _result(product, out_dtype or usual)


STAND_INS: dict[str, Callable[..., Tensor]] = {
    "_scaled_mm": scaled_mm,
    "_scaled_grouped_mm": scaled_grouped_mm,
    "grouped_mm": grouped_mm,
    "_grouped_mm": grouped_mm,
}
