"""Attention, with the user's score function and mask inlined, and a fused epilogue."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from fusecache.ir.expr import Expr
from fusecache.ir.graph import Node
from fusecache.lower.nests import Nest
from fusecache.lower.pieces import Piece

from ..family import Family, Scheduler
from .mma import MmaScheduler
from .placement import attention_nest
from .rows import RowsScheduler
from .wgmma import WgmmaScheduler


class Attention(Family):
    refusal = "has no attention"
    schedulers = (WgmmaScheduler, MmaScheduler, RowsScheduler)

    def accepts(self, nest: Nest) -> bool:
        return bool(nest.attends)

    def place(self, piece: Piece, origins: Mapping[Expr, Node], stored: Collection[Node]) -> Nest | None:
        return attention_nest(piece, origins)

    def choose(self, usable: list[Scheduler[Any]], pins: Mapping[str, Any]) -> list[Scheduler[Any]]:
        """Under `batch_invariant`, aligned and other operands must meet the same instructions."""
        chip, batch_invariant = usable[0].target
        has = {"attend_wgmma": chip.has_wgmma, "attend_mma": chip.has_mma}
        available = [one for one in usable[:-1] if has[one.name] and not batch_invariant]
        chosen = [*available, usable[-1]]
        return chosen if pins.get("scheduler") == "attend_wgmma" else super().choose(chosen, pins)

    def pinnable(self, usable: list[Scheduler[Any]], chosen: list[Scheduler[Any]]) -> list[Scheduler[Any]]:
        return usable  # a pin may be meant for another chip
