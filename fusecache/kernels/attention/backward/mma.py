"""With `mma.sync`. All threads copy a tile of keys, and then all multiply it."""

from __future__ import annotations

from dataclasses import dataclass

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.ir.expr import Expr, lift
from fusecache.lower.nests import Nest

from ...family import Launch
from ..tiles import TileSchedule
from .tiles import THREADS, BackwardScheduler

_TILE_M, _STAGES = 64, 2
_LEAST_SHARED_BYTES = 99 << 10  # which every such chip gives a block
_ALIGNMENT_BYTES = 1 << 10


@dataclass(frozen=True)
class MmaSchedule(TileSchedule):
    scheduler = "backward_mma"


class MmaScheduler(BackwardScheduler[MmaSchedule]):
    schedule_type, headers = MmaSchedule, ("backward_mma.cuh",)

    def choices(self, head: int) -> list[MmaSchedule]:
        """Two blocks of the smaller tile share a multiprocessor, where heads are large."""
        is_large = sum(self.panels(TileSchedule(head=head))) > 2
        return [MmaSchedule(_TILE_M, tile_n, _STAGES, head) for tile_n in ((32, 64, 16) if is_large else (64, 32))]

    def _shared_bytes(self, schedule: MmaSchedule) -> int:
        return self.query_bytes(schedule) + _STAGES * self.stage_bytes(schedule) + _ALIGNMENT_BYTES

    def objection(self, schedule: MmaSchedule) -> str:
        if (schedule.tile_m, schedule.stages) != (_TILE_M, _STAGES):
            return "backward_mma takes a tile_m of 64, and two stages"
        too_large = self._shared_bytes(schedule) > max(self.chip.staging_bytes, _LEAST_SHARED_BYTES)
        return super().objection(schedule) or "the stages would not fit in shared memory" * too_large

    def launch(self, schedule: MmaSchedule) -> Launch:
        return Launch.of(THREADS)._replace(shared_bytes=lift(self._shared_bytes(schedule)))

    def emit(self, scope: Scope, nest: Nest, schedule: MmaSchedule, block: ThreadBlock) -> Expr:
        scope.emit(f"fc::MmaBackward<{self.shape(schedule, _STAGES)}> pipe;")
        rows = self.open_tile(scope, schedule, block.number)
        self.fill_rows(scope, schedule)
        self.write_fill(scope, schedule, tiles := self.key_tiles(scope, schedule.tile_n, rows))
        top = self.open_sums(scope, schedule)
        scope.emit(f"pipe.run(sums, {tiles}, fill, weigh, make_factors);")
        self.write_results(scope, schedule, top)
        return self.tile_count(schedule)
