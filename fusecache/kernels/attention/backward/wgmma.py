"""On Hopper. backward_wgmma.cuh has how its warpgroups wait for each other."""

from __future__ import annotations

from dataclasses import dataclass

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope, conjunction
from fusecache.ir.expr import ZERO, Expr, lift
from fusecache.lower.nests import Nest

from ...family import Launch
from ...tensor_cores.operands import LINE_BYTES
from ..tiles import TileSchedule
from .boxes import boxes_of
from .tiles import THREADS, BackwardScheduler

_TILE_M = 128
_SHARED_BYTES = 227 << 10
_OTHER_BYTES = 2 << 10  # mbarriers, and the room to align


@dataclass(frozen=True)
class WgmmaSchedule(TileSchedule):
    scheduler = "backward_wgmma"


class WgmmaScheduler(BackwardScheduler[WgmmaSchedule]):
    schedule_type, headers = WgmmaSchedule, ("backward_wgmma.cuh",)
    needs_sm_90a = awaits_previous_kernel = True

    def choices(self, head: int) -> list[WgmmaSchedule]:
        return [WgmmaSchedule(_TILE_M, tile_n, stages, head) for tile_n in (128, 64, 32) for stages in (4, 3, 2)]

    def _shared_bytes(self, schedule: WgmmaSchedule) -> int:
        return self.query_bytes(schedule) + schedule.stages * self.stage_bytes(schedule) + _OTHER_BYTES

    def objection(self, schedule: WgmmaSchedule) -> str:
        if schedule.tile_m != _TILE_M or schedule.tile_n < 32:
            return "backward_wgmma takes a tile_m of 128, and a tile_n of 32, 64 or 128"
        too_large = self._shared_bytes(schedule) > _SHARED_BYTES
        return super().objection(schedule) or "the stages would not fit in shared memory" * too_large

    def launch(self, schedule: WgmmaSchedule) -> Launch:
        return Launch.of(3 * THREADS)._replace(shared_bytes=lift(self._shared_bytes(schedule)))

    def load_keys(self, scope: Scope, schedule: WgmmaSchedule, tiles: str) -> None:
        """TMA takes the tiles that are visible whole. It cannot put zeros for a hidden line, which may be NaN."""
        keys, values = map(boxes_of, self.operands[1:3])
        if not (keys and values):
            scope.emit("pipe.expect(0);")
            super().load_keys(scope, schedule, tiles)
            return
        lines, context = schedule.tile_n, scope.context
        rest = sum((lift(lines) % group for group in {keys.group, values.group}), ZERO)
        by_tma = conjunction("!tile.is_partial", "" if rest == 0 else f"{context.size(rest, 'rest')} == 0")
        places = [[f"pipe.key_lines(stage, {at})" for _, at in self._panels_of(schedule, side)] for side in (0, 1)]
        scope.emit(f"pipe.expect({by_tma} ? {sum(map(len, places)) * lines * LINE_BYTES} : 0);")
        with scope.block("else if (pipe.is_producer_thread())") as whole, scope.block(f"if (!({by_tma}))") as partial:
            super().load_keys(partial, schedule, tiles)
            for boxes, panels in zip((keys, values), places):
                boxes.load(whole, lines, panels, "pipe.keys.full(stage)")

    def emit(self, scope: Scope, nest: Nest, schedule: WgmmaSchedule, block: ThreadBlock) -> Expr:
        scope.emit(f"fc::WgmmaBackward<{self.shape(schedule, schedule.stages)}> pipe;")
        with self.warpgroups(scope, schedule, block) as (producer, rows, consumer):
            producer.emit("pipe.rows.await_empty();")
            self.fill_rows(producer, schedule)
            producer.emit("pipe.publish_rows();")
            self.write_fill(producer, schedule, tiles := self.key_tiles(producer, schedule.tile_n, rows))
            producer.emit(f"pipe.feed({tiles}, fill);")
            top = self.open_sums(consumer, schedule)
            consumer.emit("pipe.run(sums, weigh, make_factors);")
            self.write_results(consumer, schedule, top)
        return self.blocks(schedule)
