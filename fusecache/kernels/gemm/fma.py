"""Products without tensor cores: of f32 or f64, or on a chip before sm_80. Operands may have any strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.core.chips import WARP
from fusecache.ir.expr import Expr, lift
from fusecache.lower.nests import Nest

from ..family import Launch
from ..schedule import Option, Schedule
from .tiled_code import emit_tiled, gather_operand, tile_type, warps
from .tiles import TileSchedule, TileScheduler

_TILE_K, _PADDING = 32, 2  # as in fc::ScalarTile


@dataclass(frozen=True)
class FmaSchedule(TileSchedule):
    """Its tile is fixed."""

    scheduler = "fma"
    tile_m: int = 64
    tile_n: int = 64


class FmaScheduler(TileScheduler[FmaSchedule]):
    schedule_type, headers = FmaSchedule, ("fma.cuh",)

    def defaults(self, peel: bool) -> list[Option]:
        return [Option(FmaSchedule())]

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[FmaSchedule]:
        return []

    def fallback(self) -> Schedule:
        return FmaSchedule()

    def launch(self, schedule: FmaSchedule) -> Launch:
        shared_bytes = _TILE_K * (schedule.tile_m + self.columns(schedule) + _PADDING) * self.nest.dots[0].dtype.size
        return Launch.of(WARP * math.prod(warps(schedule)))._replace(shared_bytes=lift(shared_bytes))

    def emit(self, scope: Scope, nest: Nest, schedule: FmaSchedule, block: ThreadBlock) -> Expr:
        tile = tile_type("ScalarTile", self, schedule, [self.dot.dtype])
        fill = functools.partial(gather_operand, as_value=True)
        return emit_tiled(scope, self.for_nest(nest), schedule, block, tile, fill, pairs=False)
