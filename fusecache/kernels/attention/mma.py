"""Attention with `mma.sync`. All threads load a tile of keys, through any prologue, and then all multiply it.

With 16 rows it is the kernel for decoding on every chip, whose time is that of reading the cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.core.chips import WARP
from fusecache.ir.expr import Expr, lift
from fusecache.lower.nests import Nest

from ..family import Launch
from ..schedule import COMMON_KNOBS, Option
from ..tensor_cores.filling import Filler
from ..tensor_cores.operands import Operand, Route
from .raw_cache import raw_cache, write_widen
from .scores import write_modify
from .tiles import TileSchedule, TileScheduler

_LEAST_SHARED_BYTES = 98 << 10  # every such chip gives a block 99 KB, of which this leaves 1 for static memory
_ALIGNMENT_BYTES = 1 << 10


@dataclass(frozen=True)
class MmaSchedule(TileSchedule):
    scheduler = "attend_mma"


class MmaScheduler(TileScheduler[MmaSchedule]):
    schedule_type, headers = MmaSchedule, ("attend_mma.cuh",)

    def staged(self, schedule: TileSchedule) -> Sequence[Operand]:
        """With more rows, several warps would each widen the same keys."""
        own = super().staged(schedule)
        return (schedule.tile_m == 16 and raw_cache(own, self.axes.batch)) or own

    def _computes(self, schedule: MmaSchedule) -> bool:
        return any(operand.route is Route.COMPUTED for operand in self.staged(schedule))

    def _room(self, schedule: MmaSchedule) -> int:
        """For so many stages."""
        free = max(self.chip.staging_bytes, _LEAST_SHARED_BYTES) - _ALIGNMENT_BYTES - self.query_bytes(schedule)
        return free // self.stage_bytes(schedule)

    def _stages(self, schedule: MmaSchedule) -> int:
        """What is computed waits in registers instead."""
        return 2 if self._computes(schedule) else min(schedule.stages, self._room(schedule))

    def _tile(self, tile_m: int, head: int) -> MmaSchedule:
        is_wide = sum(self.panels(TileSchedule(tile_m, head=head))) > 4
        return MmaSchedule(tile_m, 32 if is_wide else 64, 3 if tile_m == 16 else 2, head)

    def defaults(self, peel: bool) -> list[Option]:
        few = [Option(self._tile(16, head), (("le", self.rows.formula(), 16),)) for head in self.heads]
        return [*few, *(Option(self._tile(64, head)) for head in self.heads)]

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[MmaSchedule]:
        head = next((one for one in self.heads if one >= max(self.depth.at(sizes), self.width.at(sizes))), 0)
        tiles_m = (16,) if self.rows.at(sizes) <= 16 else (64,) if self.chip.has_wgmma else (64, 128)
        found = [MmaSchedule(*knobs, head) for knobs in itertools.product(tiles_m, (32, 64), (2, 3, 4))]
        return list(dict.fromkeys(replace(one, stages=self._stages(one)) for one in found if not self.objection(one)))

    def objection(self, schedule: MmaSchedule) -> str:
        if schedule.tile_m not in (16, 64, 128) or schedule.tile_n not in (32, 64):
            return "attend_mma takes a tile_m of 16, 64 or 128, and a tile_n of 32 or 64"
        return super().objection(schedule) or ("two stages would not fit in shared memory" * (self._room(schedule) < 2))

    def pinned(self, schedule: MmaSchedule, pins: Mapping[str, Any]) -> MmaSchedule:
        """Knobs that only `attend_wgmma` can take must not leave few rows to the general code."""
        own = schedule.with_knobs(**pins)
        common = schedule.with_knobs(**{knob: pins[knob] for knob in COMMON_KNOBS if knob in pins})
        is_for_wgmma = pins.get("scheduler") == "attend_wgmma" or (self.objection(own) and "scheduler" not in pins)
        return common if is_for_wgmma else own

    def _threads(self, schedule: MmaSchedule) -> int:
        return WARP * (schedule.tile_n if schedule.tile_m == 16 else schedule.tile_m) // 16

    def launch(self, schedule: MmaSchedule) -> Launch:
        warps, threads = schedule.tile_n // 16, self._threads(schedule)
        gathered = (warps - 1) * WARP * (2 * self.padded(schedule)[1] + 16) if schedule.tile_m == 16 else 0
        stages = max(self._stages(schedule) * self.stage_bytes(schedule), gathered)
        return Launch.of(threads)._replace(shared_bytes=lift(self.query_bytes(schedule) + stages + _ALIGNMENT_BYTES))

    def emit(self, scope: Scope, nest: Nest, schedule: MmaSchedule, block: ThreadBlock) -> Expr:
        depth, width = self.padded(schedule)
        staged, tile = self.staged(schedule), (schedule.tile_m, schedule.tile_n, self._stages(schedule))
        shape = (self.operands[0].dtype, staged[0].dtype, depth, width, *tile, int(self._computes(schedule)))
        scope.emit(f"fc::MmaAttention<{', '.join(map(str, shape))}> pipe;")
        rows = self.open_tile(scope, schedule, block.number)
        self._fill_queries(scope, schedule)
        tiles, top = (
            self.key_tiles(scope, schedule.tile_n, rows),
            scope.declare("i32", "warp_row", "m0 + pipe.warp_row()"),
        )
        write_modify(scope, self, top, 16 if schedule.tile_m == 16 else schedule.tile_n)
        widens = [write_widen(scope, *pair) for pair in zip(self.operands[1:], staged) if pair[0] != pair[1]]
        if widens and width <= 128:  # widening takes many instructions, which further warps hide
            scope.context.fewest_blocks = 4
        scope.emit(f"f32 acc[1][{width // 2}] = {{}};")
        with scope.block(f"while (pipe.advance({tiles}.next()))", pragma="unroll 1") as turn:
            self._fill_keys(scope, turn, schedule, tiles)
            turn.emit(f"pipe.attend({', '.join(['acc[0]', 'softmax', 'modify', *widens])});")
        scope.emit("return;", f"!pipe.gather(acc[0], softmax) || {top} >= {scope.context.size(self.rows, 'rows')}")
        self.write_results(scope, schedule, top)
        return self.tile_count(schedule)

    def _fill_queries(self, scope: Scope, schedule: MmaSchedule) -> None:
        with scope.block("") as own:
            filler = Filler(own, self.operands[0], "m0", schedule.tile_m, self._threads(schedule))
            for panel in map(str, range(self.query_panels(schedule))):
                if filler.is_computed:
                    filler.patches.fetch(own, filler.column(panel), registers := filler.patches.registers(own))
                    filler.write(own, panel, f"pipe.query_lines({panel})", registers)
                else:
                    filler.copy(own, panel, f"pipe.query_lines({panel})")

    def _fill_keys(self, scope: Scope, turn: Scope, schedule: MmaSchedule, tiles: str) -> None:
        """And values. The look-ups of all lines, such as their pages, come ahead of the first copy."""
        threads, (depth, width) = self._threads(schedule), self.panels(schedule)
        panels = [(0, panel) for panel in range(depth)] + [(1, panel) for panel in range(width)]
        with turn.block("if (pipe.to_fill().exists)") as lines, lines.block("") as filling:
            fillers = [
                Filler(lines, self.staged(schedule)[0], "pipe.to_fill().first", schedule.tile_n, threads),
                self.value_filler(lines, schedule, threads, tiles, "pipe.to_fill()"),
            ]
            ahead = {one: fillers[one[0]].patches.registers(scope) for one in panels if fillers[one[0]].is_computed}
            for number, (side, panel) in enumerate(panels):
                if (side, panel) in ahead:
                    fillers[side].write(filling, str(panel), f"pipe.lines_to_fill({number})", ahead[side, panel])
                else:
                    fillers[side].copy(filling, str(panel), f"pipe.lines_to_fill({number})")
        if ahead:
            with turn.block("if (pipe.to_fetch().exists)") as lines, lines.block("") as fetching:
                fillers = [
                    Filler(lines, one, "pipe.to_fetch().first", schedule.tile_n, threads) for one in self.operands[1:]
                ]
                for (side, panel), registers in ahead.items():
                    fillers[side].patches.fetch(fetching, fillers[side].column(str(panel)), registers, ", fc::kPastL1")
