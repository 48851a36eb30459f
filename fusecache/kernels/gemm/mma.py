"""Products on the tensor cores of sm_80 and later: `cp.async` fills a ring of stages, and warps use `mma.sync`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.core.chips import WARP
from fusecache.core.formula import Formula
from fusecache.ir.expr import Expr, lift
from fusecache.lower.nests import Nest

from ..family import Launch
from ..schedule import STAGES, VECTORS, Option, Schedule, knob
from .tiled_code import copy_operand, emit_tiled, gather_operand, tile_type, warps
from .tiles import TensorCoreScheduler, TileSchedule

_SHARED_BYTES = 96 << 10  # which every such chip gives a block
_ALIGNMENT_BYTES = 1 << 10


@dataclass(frozen=True, kw_only=True)
class MmaSchedule(TileSchedule):
    scheduler = "mma"
    vector: int = knob(1, VECTORS)  # 8, or 1 to read operands of any strides and alignment an element at a time
    stages: int = knob(2, STAGES)  # the most slices of K that are in shared memory, or on their way
    peel: bool = knob(False)  # the epilogue takes any N and alignment


class MmaScheduler(TensorCoreScheduler[MmaSchedule]):
    schedule_type, headers = MmaSchedule, ("mma.cuh",)

    def _stages(self, schedule: MmaSchedule) -> int:
        return 1 if schedule.vector == 1 else max(min(schedule.stages, _SHARED_BYTES // self.stage_bytes(schedule)), 2)

    def _tile(self, tile_m: int, columns: int, peel: bool, stages: int = 8) -> MmaSchedule:
        tile_m = max(tile_m, 64) if self.operands()[0].is_transposed else tile_m
        return MmaSchedule(tile_m, self.tile_n_for(columns), vector=8, stages=stages, peel=peel)

    def defaults(self, peel: bool) -> list[Option]:
        large = self._tile(64 if self.dot.scales else 128, 128, peel)
        few_rows = [] if peel else [Option(self._tile(16, 32, peel), (("le", self.m.formula(), 32),))]
        return [*few_rows, Option(large, self.has_tiles(large, 64)), Option(self._tile(64, 64, peel, stages=4))]

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[MmaSchedule]:
        tiles_m = (16, 64) if self.m.at(sizes) <= 64 else (64, 128, 256)
        shapes = itertools.product(tiles_m, (32, 64, 128, 256), (3, 8))
        found = [self._tile(tile_m, columns, peel, stages) for tile_m, columns, stages in shapes]
        return list({replace(one, stages=self._stages(one)): one for one in found}.values())

    def fallback(self) -> Schedule:
        """It runs with one stage, but a tuning record can name no fewer than two."""
        return MmaSchedule(64, 128 // self.products, vector=1, stages=2, peel=True)

    def for_transposed_operands(self) -> list[tuple[MmaSchedule, frozenset[str]]]:
        return self.with_transposed_operands(MmaSchedule(128, 128 // self.products, vector=8, stages=8))

    def needs(self, schedule: MmaSchedule) -> list[Formula]:
        return super().needs(schedule) if schedule.vector > 1 else [("ge", self.k.formula(), 1)]

    def objection(self, schedule: MmaSchedule) -> str:
        down, across = warps(schedule)
        if schedule.vector not in (1, 8):
            return "mma takes a vector of 1 or 8"
        if schedule.tile_m // down * self.columns(schedule) // across * (2 if self.dot.scales else 1) > 64 * 64:
            return "the tile's accumulators would not fit in the registers"
        if 2 * self.stage_bytes(schedule) > _SHARED_BYTES:
            return "two stages of the tile would not fit in shared memory"
        return super().objection(schedule)

    def launch(self, schedule: MmaSchedule) -> Launch:
        shared_bytes = self._stages(schedule) * self.stage_bytes(schedule) + _ALIGNMENT_BYTES
        return Launch.of(WARP * math.prod(warps(schedule)))._replace(shared_bytes=lift(shared_bytes))

    def emit(self, scope: Scope, nest: Nest, schedule: MmaSchedule, block: ThreadBlock) -> Expr:
        fill = copy_operand if schedule.vector > 1 else gather_operand
        tile = tile_type("TensorTile", self, schedule, self.dtypes, self._stages(schedule))
        return emit_tiled(scope, self.for_nest(nest), schedule, block, tile, fill, pairs=not schedule.peel)
