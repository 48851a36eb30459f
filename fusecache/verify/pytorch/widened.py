"""A tensor that reports one dtype and holds its floats in float64, as a kernel holds `bf16` in `f32`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Wide:
    values: Tensor
    dtype: torch.dtype  # what PyTorch would say
    is_input: bool = False  # or a view of one


def declared(item: Any) -> Any:
    """An op's argument as plain PyTorch has it."""
    return rounded(item.values.detach(), item.dtype).to(item.dtype) if isinstance(item, Wide) else item


def values_of(item: Any) -> Any:
    """An op's argument for a run in float64."""
    if isinstance(item, torch.dtype):
        return wide_dtype(item)
    return item.values if isinstance(item, Wide) else item


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype), copy=True)


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy with the values that memory of `dtype` would hold. fp8 saturates, and a gradient passes unchanged."""
    result = tensor.to(wide_dtype(dtype), copy=True)
    if dtype.is_floating_point:
        limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
        with torch.no_grad():
            result.copy_(result.clamp(-limit, limit).to(dtype))
    return result


def mapped(change: Callable[[Any], Any], item: Any) -> Any:
    """Changes each leaf of an op's arguments or results."""
    if isinstance(item, dict):
        return {key: mapped(change, value) for key, value in item.items()}
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(mapped(change, value) for value in item)
    if isinstance(item, (tuple, list)) and not isinstance(item, torch.Size):
        return type(item)([mapped(change, value) for value in item])
    return change(item)


def leaves(item: Any) -> list[Any]:
    if isinstance(item, (dict, tuple, list)):
        return [leaf for value in (item.values() if isinstance(item, dict) else item) for leaf in leaves(value)]
    return [item]
