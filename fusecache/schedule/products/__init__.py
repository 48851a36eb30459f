"""The schedulers of matrix products. Each gives a block one tile of the result at a time."""

from __future__ import annotations

from fusecache.lower.segments import Segment

from ..base import Schedule, Scheduler, Target
from . import fma, mma, wgmma
from .common import are_aligned, has_expanded_operand, turnable

__all__ = ["SCHEDULERS", "are_aligned", "fallback", "has_expanded_operand", "name_for", "turnable"]

SCHEDULERS: tuple[Scheduler, ...] = (wgmma, mma, fma)


def name_for(segment: Segment, target: Target, pinned: object = None) -> str:
    """The pinned scheduler if the target can run it, and else the fastest that it can."""
    # Under `ordered`, aligned and other operands must meet the same instructions.
    usable = {wgmma: target.has_wgmma and not target.ordered, mma: target.has_mma, fma: True}
    names = [one.NAME for one in SCHEDULERS if usable[one] and not one.refusal(segment)]  # type: ignore[index]
    return str(pinned) if pinned in names else names[0]


def fallback(segment: Segment, name: str) -> Schedule:
    """A schedule that is right at any size and alignment, and that adds in the order of `name` unless that is wgmma."""
    return fma.fallback(segment) if name == fma.NAME else mma.fallback(segment)
