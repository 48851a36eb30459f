"""Attention on Hopper, for more than 64 rows. attend_wgmma.cuh has how its warpgroups wait for each other."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.ir.expr import Expr, lift
from fusecache.lower.nests import Nest
from fusecache.lower.split_keys import FEW_ROWS

from ..family import Launch
from ..schedule import Option
from ..tensor_cores.filling import Filler
from ..tensor_cores.matrices import operand_matrix
from ..tensor_cores.operands import Route
from .scores import write_modify
from .tiles import PANEL, TileSchedule, TileScheduler

_TILE_M = _WARPGROUP = 128
_SHARED_BYTES = 227 << 10
_OTHER_BYTES = 3 << 10  # mbarriers, and the room to align
_MOST_REGISTERS = 176  # of a consumer's thread, for sums, scores and weights


@dataclass(frozen=True)
class WgmmaSchedule(TileSchedule):
    scheduler = "attend_wgmma"


class WgmmaScheduler(TileScheduler[WgmmaSchedule]):
    schedule_type, headers = WgmmaSchedule, ("attend_wgmma.cuh",)
    needs_sm_90a = awaits_previous_kernel = True

    def refusal(self) -> str:
        if reason := super().refusal():
            return reason
        computes = any(operand.route is Route.COMPUTED for operand in self.operands)
        return "attend_wgmma takes no operand that has to be computed" if computes else ""

    @property
    def _copies(self) -> bool:
        return any(operand.route is Route.COPIED for operand in self.operands[1:])

    def _slots(self, schedule: WgmmaSchedule) -> tuple[int, int]:
        """For tiles of queries, and of keys. With two for queries, a tile's are there when the one before ends."""
        room, queries, stage = _SHARED_BYTES - _OTHER_BYTES, self.query_bytes(schedule), self.stage_bytes(schedule)
        stages = min(schedule.stages, (room - queries) // stage)
        return min((room - stages * stage) // queries, 2), stages

    def _tile(self, head: int) -> WgmmaSchedule:
        """A tile of small heads takes less time than a load from memory, so more of them must be on their way."""
        is_small = sum(self.panels(TileSchedule(head=head))) == 2
        large = WgmmaSchedule(_TILE_M, 128, 4 if is_small else 2, head)
        return replace(large, tile_n=64) if self.objection(large) else large

    def defaults(self, peel: bool) -> list[Option]:
        return [Option(self._tile(head), (("gt", self.rows.formula(), FEW_ROWS),)) for head in self.heads]

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[WgmmaSchedule]:
        head = next((one for one in self.heads if one >= max(self.depth.at(sizes), self.width.at(sizes))), 0)
        found = [WgmmaSchedule(_TILE_M, *knobs, head) for knobs in itertools.product((64, 128), (2, 3, 4))]
        usable = [one for one in found if self.rows.at(sizes) > FEW_ROWS // 2 and not self.objection(one)]
        return list(dict.fromkeys(replace(one, stages=self._slots(one)[1]) for one in usable))

    def objection(self, schedule: WgmmaSchedule) -> str:
        if schedule.tile_m != _TILE_M or schedule.tile_n not in (64, 128):
            return "attend_wgmma takes a tile_m of 128, and a tile_n of 64 or 128"
        if self.padded(schedule)[1] // 2 + schedule.tile_n * 3 // 4 > _MOST_REGISTERS:
            return "the tile would not fit in the registers"
        return super().objection(schedule) or (
            "two stages would not fit in shared memory" * (self._slots(schedule)[1] < 2)
        )

    def launch(self, schedule: WgmmaSchedule) -> Launch:
        slots, stages = self._slots(schedule)
        shared_bytes = slots * self.query_bytes(schedule) + stages * self.stage_bytes(schedule) + _OTHER_BYTES
        return Launch.of(3 * _WARPGROUP)._replace(shared_bytes=lift(shared_bytes))

    def emit(self, scope: Scope, nest: Nest, schedule: WgmmaSchedule, block: ThreadBlock) -> Expr:
        slots, stages = self._slots(schedule)
        shape = (self.operands[0].dtype, *self.padded(schedule), schedule.tile_n, stages, slots, self._copies)
        scope.emit(f"fc::WgmmaAttention<{', '.join(map(str, shape)).lower()}> pipe;")
        with self.warpgroups(scope, schedule, block) as (producer, rows, consumer):
            self._produce(producer, schedule, rows)
            self._consume(consumer, schedule)
        return self.blocks(schedule)

    def _produce(self, scope: Scope, schedule: WgmmaSchedule, rows: tuple[str, str]) -> None:
        scope.emit("pipe.queries.await_empty();")
        with scope.block("") as own:
            filler = Filler(own, self.operands[0], "m0", _TILE_M, _WARPGROUP)
            for panel in range(self.panels(schedule)[0]):
                filler.copy(own, str(panel), f"pipe.query_lines({panel})")
        scope.emit("pipe.publish_queries();")
        scope.emit("continue;", "!pipe.loads_keys()")
        tiles = self.key_tiles(scope, schedule.tile_n, rows)
        for name, operand, panels in zip(("key", "value"), self.operands[1:], self.panels(schedule)):
            with scope.block(
                f"const auto load_{name}s = [&](const fc::KeyTile<i32>& tile, u32 full)", trailer=";"
            ) as load:
                places = [f"pipe.{name}_lines({panel})" for panel in range(panels)]
                if self._copies:
                    self._copy(load, schedule, tiles if name == "value" else None, places)
                elif matrix := operand_matrix(scope.context, operand):
                    tensor_map = matrix.tensor_map(scope.context, (PANEL, lift(schedule.tile_n)))
                    batch = "".join(f", {load.index(dim.coordinate).text}" for dim in matrix.dims[2:])
                    for panel, place in enumerate(places):
                        load.emit(f"fc::tma_load<1>({place}, full, {tensor_map}, {panel * PANEL}, tile.first{batch});")
        scope.emit(f"pipe.feed({tiles}, load_keys, load_values);")

    def _copy(self, scope: Scope, schedule: WgmmaSchedule, tiles: str | None, places: list[str]) -> None:
        """The values, given the `tiles`, and else the keys."""
        if tiles:
            filler = self.value_filler(scope, schedule, _WARPGROUP, tiles, "tile")
        else:
            filler = Filler(scope, self.operands[1], "tile.first", schedule.tile_n, _WARPGROUP)
        with scope.block("") as copying:
            for panel, place in enumerate(places):
                filler.copy(copying, str(panel), place)

    def _consume(self, scope: Scope, schedule: WgmmaSchedule) -> None:
        top = scope.declare("i32", "warp_row", "m0 + pipe.warp_row()")
        write_modify(scope, self, top, schedule.tile_n)
        scope.emit(f"f32 acc[1][{self.padded(schedule)[1] // 2}] = {{}};")
        scope.emit("pipe.attend(acc[0], softmax, modify);")
        scope.emit("continue;", f"{top} >= {scope.context.size(self.rows, 'rows')}")
        self.write_results(scope, schedule, top)
