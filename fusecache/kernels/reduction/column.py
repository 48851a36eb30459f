"""Reductions across the contiguous axis: a warp spans neighbouring results, and a block's warps share each.

A column that takes several passes stays in registers between them if it fits (`resident`). Where the lanes' loads
do not change along the columns, as when all pairs of two inputs are compared, a thread takes whole columns.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fusecache.codegen.elements import merges_last_dims, natural_vector, streams
from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.core.chips import WARP
from fusecache.core.formula import Formula, all_hold
from fusecache.ir.expr import Expr, ceil_div, lift, maximum, minimum, power_of_two_above
from fusecache.lower.nests import Nest, row_axis

from ..family import Launch, Scheduler
from ..schedule import Option, Schedule
from ..tile.transpose import emit_beside
from .column_code import ColumnSchedule, ColumnWriter
from .passes import PLAIN_TERMS

_NARROWEST = 16  # threads across the results, where there are enough of those
_NARROWEST_RESIDENT = 4
_FEWEST_BLOCKS = 64
_THREADS_TO_FILL = 1 << 17


class ColumnScheduler(Scheduler[ColumnSchedule]):
    schedule_type = ColumnSchedule
    may_compile_in_haste = True

    def refusal(self) -> str:
        return "the segment reduces groups within rows" if any(nest.group_sizes for nest in self.segment.nests) else ""

    @property
    def _longest(self) -> Expr:
        return functools.reduce(maximum, self.nest.lengths)

    @property
    def _may_stay(self) -> bool:
        """Whether it would gain from being resident."""
        has_passes = len(self.nest.reduction_rounds()) > 1 or any(output.length != 1 for output in self.nest.outputs)
        return has_passes and not self.target.batch_invariant and not self.nest.compares_all_pairs

    def defaults(self, peel: bool) -> list[Option]:
        vector = natural_vector(self.nest)
        if self.target.batch_invariant:
            return [Option(ColumnSchedule(vector, 4, 256))]
        if self.nest.compares_all_pairs:
            return [
                Option(
                    ColumnSchedule(4, 4 if len(self.nest.reductions) == 1 else 8, 128),
                    (("ge", self.nest.rows.formula(), 4096),),
                )
            ]
        if all(access.buffer.workspace for access in streams(self.nest)):
            narrow = ColumnSchedule(max(vector // 2, 1), 4, 512)  # few partial results need more threads each
            return [*([Option(replace(narrow, unroll=8, resident=True))] if self._may_stay else []), Option(narrow)]
        options = [Option(ColumnSchedule(vector, 4, 256))]
        if self._may_stay:
            # Each round ends with an exchange for each element of the vector, so many rounds want a narrow one.
            is_busy = len(self.nest.reductions) > 2 and vector > 4
            short = ColumnSchedule(*((vector // 2, 16) if is_busy else (vector, 8)), 256, resident=True)
            options[:0] = [Option(short, (("le", self._longest.formula(), 256),)), Option(replace(short, threads=512))]
        return [*self._for_ragged_rows(vector), *options]

    def _for_ragged_rows(self, vector: int) -> list[Option]:
        """For rows that are not whole vectors. What these leave, the general code takes."""
        length = self.nest.shape[-1]
        is_ragged = ("ne", (length % vector).formula(), 0)
        if self._may_stay:
            return [Option(ColumnSchedule(1, 16, 512, resident=True), (is_ragged,))]
        has_pairs = ("eq", (length % 2).formula(), 0)
        return [Option(ColumnSchedule(2, 4, 256), (is_ragged, has_pairs))] if vector > 4 else []

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[ColumnSchedule]:
        if self.target.batch_invariant:
            return []
        vector = natural_vector(self.nest)
        shapes = ((vector, 2), (vector, 4), (vector, 8), (max(vector // 2, 1), 4), (max(vector // 2, 1), 8))
        found = [ColumnSchedule(*shape, threads) for shape in shapes for threads in (128, 256, 512, 1024)]
        if self._may_stay:
            kept = itertools.product((vector, max(vector // 2, 1)), (4, 8, 16), (128, 256, 512))
            found += [ColumnSchedule(*shape, resident=True) for shape in kept]
        return found

    def fallback(self) -> Schedule:
        return ColumnSchedule(1, 4, 256)

    def needs(self, schedule: ColumnSchedule) -> list[Formula]:
        if schedule.is_short:
            return [("le", self._longest.formula(), (self.launch(schedule).height * PLAIN_TERMS).formula())]
        most = schedule.threads // _NARROWEST_RESIDENT * schedule.unroll
        return [("le", self._longest.formula(), most)] if schedule.resident else []

    def lighter(self, schedule: ColumnSchedule, sizes: Mapping[str, int]) -> ColumnSchedule | None:
        short = replace(schedule, is_short=True)
        has_sums = any(one.monoid == "sum" and one.dtype.is_float for one in self.nest.reductions)
        is_open = not (self._longest.constant or schedule.resident or self.target.batch_invariant)
        return short if has_sums and is_open and all_hold(self.needs(short), sizes) else None

    def merges_last_dims(self) -> bool:
        return merges_last_dims(self.nest.stores, row_axis(self.nest.rows))

    def pinned(self, schedule: ColumnSchedule, pins: Mapping[str, Any]) -> ColumnSchedule:
        """A spec that pins `resident` for its rows does not mean the launch that totals their partial results."""
        schedule = schedule.with_knobs(**pins)
        return schedule if self._may_stay else replace(schedule, resident=False)

    def launch(self, schedule: ColumnSchedule) -> Launch:
        """Threads across the results, and down the reduced axis."""
        threads = lift(schedule.threads)
        if schedule.resident:
            needed = maximum(ceil_div(self._longest, schedule.unroll), 1)
            width = maximum(threads // power_of_two_above(needed), 1)
            lines = maximum(lift(WARP) // width, 1)  # in a warp
            return Launch(width, ceil_div(needed, lines) * lines, schedule.threads)
        down = power_of_two_above(ceil_div(self._longest, 2 * schedule.unroll))
        if down != 1:  # `minimum` would hide a constant 1, for which the code needs no loop and no shared memory
            down = minimum(down, self._deepest(schedule))
        return Launch(threads // down, down, schedule.threads)

    def _deepest(self, schedule: ColumnSchedule) -> Expr:
        vectors, threads = maximum(self.nest.rows // schedule.vector, 1), lift(schedule.threads)
        if self.target.batch_invariant:
            return threads // _NARROWEST
        if self.nest.compares_all_pairs:
            return minimum(power_of_two_above(lift(_THREADS_TO_FILL) // vectors), threads // WARP)
        in_a_line = ceil_div(self.nest.shape[-1], schedule.vector) if self.nest.shape else lift(1)
        width = minimum(in_a_line, maximum(vectors // _FEWEST_BLOCKS, 2))
        narrowest = _NARROWEST * (4 if schedule.vector == 1 else 2 if schedule.vector == 2 else 1)
        return threads // minimum(power_of_two_above(width), min(narrowest, schedule.threads))

    def emit(self, scope: Scope, nest: Nest, schedule: ColumnSchedule, block: ThreadBlock) -> Expr:
        if not nest.reductions:
            return emit_beside(scope, nest, schedule, block, peel=False)
        return ColumnWriter(scope, nest, block, schedule, self.target.batch_invariant).write()
