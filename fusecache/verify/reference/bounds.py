"""Interval arithmetic: each value with the range that correct code in the kernel's precision could give for it.

Each operation passes on its operands' ranges, and adds its own rounding. An op that jumps, such as a comparison or a
cast, allows either result exactly where its operand's range spans the jump.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusecache.core.dtypes import DTYPES, F32, DType
from fusecache.ir.graph import integer_range

F32_MAX = torch.finfo(torch.float32).max
F32_TINY = 2.0**-126


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def held_as(dtype: DType) -> torch.dtype:
    return torch.float64 if dtype.is_float else torch_dtype(dtype)


def epsilon(dtype: DType) -> float:
    """The largest relative size of one unit in the last place. For f64 it covers the reference's own error too."""
    return 2.0**-23 if dtype == F32 else 2.0**-51


class Bounded(NamedTuple):
    """Bounds of NaN mean that it must be NaN. Bounds of minus and plus infinity allow anything, NaN too."""

    value: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def exact(cls, value: Tensor) -> Bounded:
        return cls(value, value, value)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    def map(self, change: Callable[[Tensor], Tensor]) -> Bounded:
        """Applies something that keeps order, or only moves elements."""
        return Bounded.exact(change(self.value)) if self.is_exact else Bounded(*map(change, self))

    def uncertain(self) -> Tensor:
        return self.low < self.high

    def unbounded(self) -> Tensor:
        if not self.value.is_floating_point():
            return torch.zeros_like(self.value, dtype=torch.bool)
        return (self.low == -math.inf) & (self.high == math.inf)

    def straddles_zero(self) -> Tensor:
        return (self.low <= 0) & (self.high >= 0) & self.uncertain()

    def freed(self, where: Tensor) -> Bounded:
        """With anything allowed at these elements."""
        if not where.any():
            return self
        dtype = next(dtype for dtype in DTYPES.values() if torch_dtype(dtype) == self.value.dtype)
        lowest, highest = (-math.inf, math.inf) if dtype.is_float else integer_range(dtype)
        value, low, high, where = torch.broadcast_tensors(*self, where)  # type: ignore[no-untyped-call]
        return Bounded(value, low.masked_fill(where, lowest), high.masked_fill(where, highest))


def hull(value: Tensor, others: Sequence[Tensor]) -> Bounded:
    """The range of all the tensors. Where only some of them are NaN, anything is allowed."""
    if not others:
        return Bounded.exact(value)
    low, high = (functools.reduce(pick, others, value) for pick in (torch.minimum, torch.maximum))
    if value.is_floating_point() and (zero := (low == 0) & (high == 0)).any():  # `minimum` does not order -0.0 and 0.0
        signs = [one.signbit() for one in (value, *others)]
        low = low.masked_fill(zero & functools.reduce(torch.logical_or, signs), -0.0)
        high = high.masked_fill(zero & ~functools.reduce(torch.logical_and, signs), 0.0)
    result = Bounded(value.expand(low.shape), low, high)
    if not value.is_floating_point() or not (some := low.isnan()).any():
        return result
    return result.freed(some & ~functools.reduce(torch.logical_and, map(torch.isnan, others), value.isnan()))


def select(condition: Tensor, a: Bounded, b: Bounded) -> Bounded:
    if a.is_exact and b.is_exact:
        return Bounded.exact(torch.where(condition, a.value, b.value))
    return Bounded(*(torch.where(condition, x, y) for x, y in zip(a, b)))


def with_either_zero(extreme: Bounded, candidates: Tensor) -> Bounded:
    """The largest or smallest of 0.0 and -0.0 is either one, in PyTorch too. `candidates` lie along the last dim."""
    zeros, negative = candidates == 0, candidates.signbit()
    tied = (extreme.low == 0) & (extreme.high == 0) & (zeros & negative).any(-1) & (zeros & ~negative).any(-1)
    if not tied.any():
        return extreme
    return Bounded(extreme.value, extreme.low.masked_fill(tied, -0.0), extreme.high.masked_fill(tied, 0.0))


def with_rounding_error(
    x: Bounded, ulps: float, dtype: DType, only_inexact: bool = False, flushes: bool = False
) -> Bounded:
    """`x` after a rounding error, which never changes a sign. With `only_inexact`, what fits in f32 has none."""
    relative = ulps * epsilon(dtype)
    absolute = ulps * 2.0**-1070 if dtype != F32 else F32_TINY if flushes else ulps * 2.0**-149

    def moved(bound: Tensor, direction: int) -> Tensor:
        size = bound.abs()
        shifted = (size + (size * relative + absolute) * bound.sign() * direction).clamp_(min=0).copysign_(bound)
        if dtype == F32:
            shifted.masked_fill_(shifted * direction > F32_MAX, direction * math.inf)
        return torch.where(bound.float() == bound if only_inexact else bound.isinf(), bound, shifted)

    return Bounded(x.value, moved(x.low, -1), moved(x.high, 1))


def round_to(x: Tensor, dtype: DType) -> Tensor:
    """What memory of a float dtype would hold. fp8 saturates."""
    stored = torch_dtype(dtype)
    if dtype.size == 1:
        x = x.clamp(-torch.finfo(stored).max, torch.finfo(stored).max)
    return (x.float() if dtype.is_narrow else x).to(stored).double()


def radius_of(x: Bounded) -> Tensor:
    """How far from its value each element may be."""
    return (x.high - x.value).fmax(x.value - x.low).where(x.uncertain(), 0.0).nan_to_num_(math.inf, math.inf)
