"""Products on Hopper: a producer thread fills a ring of stages by TMA, and one or two consumer warpgroups multiply.

Blocks are persistent, so the loads of a tile overlap the epilogue of the one before. Two consumers either share a
tile, or with `pingpong` take one each and the tensor cores in turn, which hides the epilogue too. A `cluster` of two
blocks shares its right operand. With `split`, a cluster instead shares one tile's K, and adds up in a fixed order.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.core.formula import Formula
from fusecache.ir.expr import ONE, ZERO, Expr, ceil_div, lift, maximum, minimum, product
from fusecache.ir.graph import SCALE_BLOCK
from fusecache.lower.nests import Nest

from ..family import Launch
from ..schedule import COMMON_KNOBS, Option, Schedule
from ..tensor_cores.operands import Route
from .mma import MmaScheduler
from .scales import has_blocks_of_columns
from .tiles import TensorCoreScheduler
from .wgmma_code import PipelineWriter
from .wgmma_shape import WgmmaSchedule, WgmmaShape

_FEWEST_SPARE_REGISTERS = 24
_SHORT_K = 2048  # on an H100, hiding the epilogue paid at a K of 1,024, and a larger tile at 4,096
_STREAMING = WgmmaSchedule(64, 64, stages=16)


class WgmmaScheduler(TensorCoreScheduler[WgmmaSchedule]):
    schedule_type, headers = WgmmaSchedule, ("wgmma.cuh",)
    needs_sm_90a = awaits_previous_kernel = True

    def _tile(self, tile_m: int, columns: int, peel: bool) -> WgmmaSchedule:
        return WgmmaSchedule(tile_m, self.tile_n_for(columns), stages=8, peel=peel)

    @property
    def _can_fit(self) -> bool:
        return self.is_usual and self.products == 1 and not any(one.is_transposed for one in self.operands())

    def tile_sides(self, schedule: WgmmaSchedule) -> tuple[Expr, Expr]:
        """A fitted tile is the least with as few rows of tiles, and as few waves, as the full one.

        Its height counts too, since TMA takes twice as long over a row past the end as over one that it reads.
        """
        if not schedule.fitted:
            return super().tile_sides(schedule)
        nests, room = self.segment.nests, self.chip.multiprocessors - len(self.segment.nests) + 1
        down = maximum(ceil_div(self.m, schedule.tile_m), 1)
        rows, n = maximum(self.batches * down, 1), sum((nest.shape[2] for nest in nests), ZERO)
        waves = ceil_div(rows * (ceil_div(n, schedule.tile_n) + len(nests) - 1), room)
        across = maximum(waves * room // rows - len(nests) + 1, 1)
        sides = (ceil_div(self.m, down * 16), 1, schedule.tile_m), (ceil_div(n, across * 16), 2, schedule.tile_n)
        height, width = (minimum(maximum(wanted, least), most // 16) * 16 for wanted, least, most in sides)
        return height, width

    def _fitted(self, tile_m: int) -> WgmmaSchedule:
        """Each width has a main loop of its own, which is slow to compile, so the short tile has half as many."""
        return WgmmaSchedule(tile_m, 2 * tile_m, stages=16, fitted=True)

    def _for_rows_along_k(self, pingpong: WgmmaSchedule, large: WgmmaSchedule) -> list[Option]:
        """Fixed tiles where they are many and waste little. A split only where even the least tiles are too few."""
        rows, k, room = self.m.formula(), self.k.formula(), self.chip.multiprocessors
        columns = self.batches * sum((nest.shape[2] for nest in self.segment.nests), ZERO)

        def fills(schedule: WgmmaSchedule, fifteenths: int) -> Formula:
            waves = ceil_div(product(self.tile_counts(schedule, 2)), room // 2)
            covered = waves * room * schedule.tile_m * schedule.tile_n
            return "ge", (self.m * columns * 15).formula(), (covered * fifteenths).formula()

        least = replace(self._tile(64, 32, False), split=2)
        tiles = product(self.tile_counts(least)).formula()
        is_narrow = ("le", (ceil_div(self.m, 128) * columns).formula(), 48 * room)
        is_one_wave = ("le", product(self.tile_counts(_STREAMING)).formula(), room)
        is_full = ("ge", (self.m * columns * 15).formula(), 14 * room * _STREAMING.tile_m * _STREAMING.tile_n)
        has_short_k = ("le", k, _SHORT_K), ("gt", rows, 128)
        return [
            Option(pingpong, (*has_short_k, *self.has_tiles(pingpong, 4 * room), fills(pingpong, 13))),
            Option(large, (fills(large, 14),)),
            Option(replace(self._tile(64, 64, False), split=8), (("le", tiles, room // 4), ("ge", k, 2 * _SHORT_K))),
            Option(least, (("le", tiles, room // 2), ("ge", k, _SHORT_K))),
            Option(_STREAMING, (is_one_wave, is_full)),
            Option(self._fitted(64), (("any", ("le", rows, 64), is_narrow),)),
            Option(self._fitted(128)),
        ]

    def refusal(self) -> str:
        if not all(has_blocks_of_columns(dot) for nest in self.segment.nests for dot in nest.dots if dot.scales):
            return "wgmma needs a scale for each block of 128 columns, not for each column"
        return super().refusal()

    def _for_unusual_operands(self, peel: bool) -> list[Option]:
        """The side that is computed is the shorter, so that each of its elements serves more results."""
        right = self.routes[1]
        medium, small = self._tile(128, 128, peel), replace(self._tile(64, 128, peel), stages=16)
        wide, tall = replace(self._tile(128, 256, peel), cluster=2), self._tile(256, 128, peel)
        large = wide if right is Route.PLAIN else tall
        if self.is_grouped:
            is_full = ("ge", self.m.formula(), (self.batches * 48).formula())
            return [Option(medium)] if peel else [Option(large, (is_full,)), Option(small)]
        few = replace(self._tile(64, 64, peel), split=8)
        if peel:
            return [Option(medium, self.has_tiles(medium, 48)), Option(few)]
        return [
            Option(large, (("gt", self.m.formula(), 128), *self.has_tiles(large, 100))),
            Option(medium, self.has_tiles(medium, 64)),
            Option(small, (("ge", product(self.tile_counts(small)).formula(), 96),)),
            Option(few),
        ]

    def defaults(self, peel: bool) -> list[Option]:
        if not self.is_usual:
            return self._for_unusual_operands(peel)
        large, medium = replace(self._tile(128, 256, peel), cluster=2), self._tile(128, 128, peel)
        anywhere = [Option(medium, self.has_tiles(medium, 48)), Option(replace(self._tile(64, 64, peel), split=8))]
        rows, is_gated = self.m.formula(), self.products == 2 and not self.operands()[1].is_transposed
        pingpong = replace(medium, cluster=2, pingpong=True, tile_n=96 if is_gated and not peel else medium.tile_n)
        has_waves = (("gt", rows, 128), *self.has_tiles(pingpong, 400))
        if peel:  # whose epilogue is worth hiding at any K
            return [Option(pingpong, has_waves), *anywhere]
        if self._can_fit:
            return self._for_rows_along_k(pingpong, large)
        # With at most 64 rows a product is limited by reading its weights, so it gets narrow tiles and a deep pipeline.
        tiles, full_wave = product(self.tile_counts(_STREAMING)).formula(), self.chip.full_wave
        is_one_wave = ("all", ("ge", tiles, full_wave * 3 // 4), ("le", tiles, full_wave))
        # A tile_n of 96 has no whole slabs, so results are stored pair by pair: for three, 1.46x as slow on an H100.
        stores_little = pingpong.tile_n != 96 or len(self.nest.stores) == 1
        return [
            *[Option(pingpong, (("le", self.k.formula(), _SHORT_K), *has_waves))] * stores_little,
            Option(large, (("gt", rows, 128), *self.has_tiles(large, 100))),
            Option(_STREAMING, (("any", ("le", rows, 64), is_one_wave), ("ge", tiles, 48))),
            *anywhere,
        ]

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[WgmmaSchedule]:
        rows, full_wave, found = self.m.at(sizes), self.chip.full_wave, list[WgmmaSchedule]()
        for tile_m, columns in itertools.product((64, 128, 256), (32, 64, 128, 192, 256)):
            plain = self._tile(tile_m, columns, peel)
            tiles = product(self.tile_counts(plain)).at(sizes)
            is_half_empty = tile_m > 64 and rows <= tile_m // 2
            is_needlessly_small = tiles > 8 * full_wave and rows > 64 and tile_m * columns < 128 * 128
            if is_half_empty or is_needlessly_small:
                continue
            if rows <= 64 or tiles < full_wave:
                pipelines = ((4, 1), (6, 1), (16, 1), (8, 2), (8, 8))
                found += [replace(plain, stages=stages, split=split) for stages, split in pipelines]
            for cluster, pingpong in itertools.product((1, 2), (False, True)) if rows > 64 else ():
                if (cluster == 1 or rows > tile_m) and (not pingpong or tiles > full_wave):
                    found.append(replace(plain, cluster=cluster, pingpong=pingpong))
        fitted = [self._fitted(64), self._fitted(128)] if self._can_fit and not peel else []
        return [*{replace(one, stages=WgmmaShape(self, one).stages): one for one in found}.values(), *fitted]

    def fallback(self) -> Schedule:
        return MmaScheduler(self.segment, self.target).fallback()

    def for_transposed_operands(self) -> list[tuple[WgmmaSchedule, frozenset[str]]]:
        """One tile for all sizes, since these operands are the less usual."""
        return self.with_transposed_operands(WgmmaSchedule(128, max(128 // self.products, 64), stages=8))

    def objection(self, schedule: WgmmaSchedule) -> str:
        shape, columns = WgmmaShape(self, schedule), self.columns(schedule)
        if schedule.tile_m < 64 or schedule.cluster > 2:
            return "wgmma takes a tile_m from 64, and a cluster of 1 or 2"
        if columns > 256 or shape.accumulators > 192 or shape.spare_registers < _FEWEST_SPARE_REGISTERS:
            return "the tile's accumulators would not fit in the registers"
        is_plain = schedule.cluster * schedule.split == 1 and not (schedule.pingpong or any(schedule.transposed))
        if schedule.fitted and not (self._can_fit and is_plain and schedule.tile_m <= 128):
            return "a fitted tile is for one product of matrices that run along K, with no cluster, split or pingpong"
        if schedule.cluster > 1 and self.routes[1] is not Route.PLAIN:
            return "a cluster shares only a right operand that is a plain matrix"
        if (self.is_grouped and schedule.split > 1) or (schedule.pingpong and (self.is_grouped or shape.piece)):
            return "groups go with no split, and neither groups nor fp8 with pingpong"
        if self.dot.band and (schedule.split > 1 or schedule.pingpong or schedule.fitted):
            return "groups along K go with no split, pingpong or fitted tile"
        if shape.piece and (shape.piece % 32 or (self.dot.scales and SCALE_BLOCK % shape.piece)):
            return "for fp8 a tile_n must be 32, 64, 128 or 256, or without block scales 96 or 192"
        if schedule.split > 1 and (schedule.cluster > 1 or schedule.pingpong):
            return "a split goes with neither a cluster nor pingpong"
        if schedule.split > 1 and 4 * schedule.tile_m * columns > shape.ring_bytes:
            return "the accumulators of a split would not fit in its stages"
        return super().objection(schedule)

    def pinned(self, schedule: WgmmaSchedule, pins: Mapping[str, Any]) -> WgmmaSchedule:
        keeps_fitting = pins.keys() <= {"scheduler", *COMMON_KNOBS}
        if schedule.fitted and not keeps_fitting:
            schedule = replace(schedule, tile_n=schedule.tile_m, fitted=False)
        schedule = schedule.with_knobs(**pins)
        return replace(schedule, split=1) if "split" not in pins and self.objection(schedule) else schedule

    def launch(self, schedule: WgmmaSchedule) -> Launch:
        shape = WgmmaShape(self, schedule)
        return Launch(
            lift(shape.threads), ONE, shape.threads, shape.splits * schedule.cluster, lift(shape.shared_bytes)
        )

    def emit(self, scope: Scope, nest: Nest, schedule: WgmmaSchedule, block: ThreadBlock) -> Expr:
        shape, own = WgmmaShape(self, schedule), self.for_nest(nest)
        PipelineWriter(scope, shape, own).write(block.number)
        return shape.clusters(own) * block.cluster
