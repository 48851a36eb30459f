"""Loops with reductions, and whatever pointwise work fuses with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusecache.lower.carry import parts_of
from fusecache.lower.nests import Nest

from ..family import Family, Scheduler
from .column import ColumnScheduler
from .row import RowScheduler


class Reductions(Family):
    refusal = "has no reduction"
    schedulers = (RowScheduler, ColumnScheduler)

    def accepts(self, nest: Nest) -> bool:
        return bool(nest.reductions)

    def choose(self, usable: list[Scheduler[Any]], pins: Mapping[str, Any]) -> list[Scheduler[Any]]:
        """That which runs along memory, unless the other is pinned. Where both do, the call's sizes decide."""
        by_name, nest = {one.name: one for one in usable}, usable[0].nest
        pinned = pins.get("scheduler")
        if parts_of(nest) is not None:
            return [by_name["row"]]
        if str(pinned) in by_name or "column" not in by_name or not nest.runs_down_columns:
            return [by_name.get(str(pinned), usable[0])]
        either = nest.compares_all_pairs and not usable[0].target.batch_invariant
        return [by_name["column"], by_name["row"]] if either else [by_name["column"]]
