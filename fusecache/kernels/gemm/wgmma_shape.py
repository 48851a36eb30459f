"""The geometry of a `wgmma` kernel: its warpgroups, its stages and its grid."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from fusecache.core.formula import MULTIPROCESSORS
from fusecache.ir.expr import ONE, Expr, ceil_div, lift, maximum, minimum, power_of_two_above, product, size
from fusecache.lower.values import Test, values_of

from ..schedule import CLUSTERS, STAGES, knob
from ..tensor_cores.operands import LINE_BYTES, Route
from .tiles import TensorCoreScheduler, TileSchedule

_SHARED_BYTES = 227 << 10
_HALF_OF_SHARED_BYTES = 113 << 10  # clusters of a split fill the GPU only where two blocks share a multiprocessor
_STAGING_BYTES = 16 << 10  # of a warpgroup's results, on their way out
_OTHER_BYTES = 2 << 10  # mbarriers, and the room to align
_FEWEST_STEPS = 4  # of a block in a split


@dataclass(frozen=True, kw_only=True)
class WgmmaSchedule(TileSchedule):
    scheduler = "wgmma"
    stages: int = knob(2, STAGES)  # the most slices of K that are in shared memory, or on their way
    cluster: int = knob(1, CLUSTERS)  # 2 blocks along M share the loads of their right operand
    split: int = knob(1, (1, 2, 4, 8))  # the most blocks that share a tile's K
    pingpong: bool = knob(False)  # two warpgroups have a tile each, and take turns on the tensor cores
    peel: bool = knob(False)  # the epilogue takes any N and alignment
    fitted: bool = knob(False, is_optional=True)  # the tile shrinks to what fills whole waves at the call's sizes


class WgmmaShape:
    def __init__(self, gemm: TensorCoreScheduler[WgmmaSchedule], schedule: WgmmaSchedule) -> None:
        self.gemm, self.schedule = gemm, schedule
        self.consumers = 2 if schedule.pingpong or schedule.tile_m > 64 else 1  # the warpgroups that multiply
        # Registers pass between whole warpgroups, so where two consumers need more, the producer is a whole one too.
        self.has_fillers = gemm.routes != (Route.PLAIN, Route.PLAIN)  # the producer's whole warpgroup has work
        self.threads = 384 if self.consumers == 2 else 256 if self.has_fillers else 160
        is_busy = Route.COMPUTED in gemm.routes or values_of(gemm.dot.operands, Test)
        self.producer_registers = 104 if is_busy else 56 if self.has_fillers else 40
        self.row_blocks = schedule.tile_m // 64 // (1 if schedule.pingpong else self.consumers)  # of 64, in a consumer
        self.accumulators = self.row_blocks * gemm.columns(schedule) // 2  # in a thread
        # An fp8 product multiplies its columns piece by piece, each into further accumulators.
        self.piece = schedule.tile_n // (2 if schedule.tile_n > 128 else 1) if gemm.dot.is_fp8 else 0
        self.spare_registers = (504 - self.producer_registers) // 2 - self.accumulators - self.piece // 2
        fixed_bytes = self.consumers * _STAGING_BYTES + _OTHER_BYTES
        room = (_HALF_OF_SHARED_BYTES if schedule.split > 1 else _SHARED_BYTES) - fixed_bytes
        self.stages = max(min(schedule.stages, room // gemm.stage_bytes(schedule)), 2)
        self.ring_bytes = self.stages * gemm.stage_bytes(schedule)
        self.ring_bytes = room // 1024 * 1024 if schedule.fitted else self.ring_bytes
        self.shared_bytes = self.ring_bytes + fixed_bytes

    @property
    def fitted_stages(self) -> Expr:
        if not self.schedule.fitted:
            return lift(self.stages)
        height, width = self.gemm.tile_sides(self.schedule)
        return minimum(lift(self.ring_bytes // LINE_BYTES) // (height + width), self.schedule.stages)

    @functools.cached_property
    def tiles(self) -> Expr:
        """A cluster's tiles count as one."""
        return product(self.gemm.tile_counts(self.schedule, self.schedule.cluster))

    @functools.cached_property
    def splits(self) -> Expr:
        """The blocks that share a tile: enough to fill the GPU, as long as each has a few steps."""
        if self.schedule.split == 1:
            return ONE
        wanted = ceil_div(lift(self.gemm.chip.full_wave), maximum(self.tiles, 1))
        possible = self.gemm.k // (2 * _FEWEST_STEPS * self.gemm.tile_k)
        return minimum(power_of_two_above(minimum(wanted, possible)), self.schedule.split)

    def clusters(self, part: TensorCoreScheduler[WgmmaSchedule]) -> Expr:
        """For one of the nests. Persistent ones are as few as need no further wave, and so share more operands."""
        tiles = product(part.tile_counts(self.schedule, self.schedule.cluster))
        room = size(MULTIPROCESSORS) // self.schedule.cluster - (len(self.gemm.segment.nests) - 1)
        if self.gemm.is_grouped:
            return minimum(tiles, maximum(room, 1))
        return tiles if self.schedule.split > 1 else ceil_div(tiles, maximum(ceil_div(self.tiles, maximum(room, 1)), 1))
