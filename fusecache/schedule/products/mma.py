"""Products on the tensor cores of sm_80 and later: `cp.async` fills a ring of stages, and warps use `mma.sync`.

With `vector = 1` the operands are read an element at a time instead, so they may have any strides and alignment.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from fusecache.lower.nests import Nest
from fusecache.lower.segments import Segment

from ..base import Option, Schedule, Target, value_at
from . import common
from .common import columns, stage_bytes

NAME = "mma"
VERSION = 1
KNOBS: tuple[str, ...] = ("vector", "height", "width", "stages", "peel")

_SHARED_BYTES = 96 << 10  # which every such chip gives a block
_ALIGNMENT_BYTES = 1 << 10

refusal, needs, lengths = common.unless_narrow, common.has_depth, common.row_lengths


def warps(schedule: Schedule) -> tuple[int, int]:
    """Down a tile, and across it. Each takes a multiple of 16 columns."""
    down = max(schedule.height // 64, 2) if schedule.height > 16 else 1
    return down, math.gcd(4 if down == 1 or schedule.width > 128 else 2, schedule.width // 16)


def stages(nest: Nest, schedule: Schedule) -> int:
    return 1 if schedule.vector == 1 else max(min(schedule.stages, _SHARED_BYTES // stage_bytes(nest, schedule)), 2)


def shared_bytes(nest: Nest, schedule: Schedule) -> int:
    return stages(nest, schedule) * stage_bytes(nest, schedule) + _ALIGNMENT_BYTES


def objection(segment: Segment, schedule: Schedule) -> str:
    nest, (down, across) = segment.nests[0], warps(schedule)
    if schedule.vector not in (1, 8):
        return "mma takes a vector of 1 or 8"
    if schedule.height // down * columns(nest, schedule) // across > 64 * 64:
        return "the tile's sums would not fit in the registers"
    if 2 * stage_bytes(nest, schedule) > _SHARED_BYTES:
        return "two stages of the tile would not fit in shared memory"
    return common.narrow_side(nest, schedule)


def _tile(nest: Nest, height: int, across: int, peel: bool) -> Schedule:
    height = max(height, 64 * common.operands(nest)[0].is_transposed)
    width = max(across // len(nest.dots), common.narrowest(nest))
    return Schedule(NAME, 8, height=height, width=width, stages=8, peel=peel)


def defaults(segment: Segment, target: Target, peel: bool) -> list[Option]:
    nest = segment.nests[0]
    large, few = _tile(nest, 128, 128, peel), ("le", nest.shape[1].formula(), 32)
    small = [] if peel else [Option(_tile(nest, 16, 32, peel), (few,))]
    return [
        *small,
        Option(large, common.has_tiles(nest, large, 64)),
        Option(_tile(nest, 64, 64, peel)._replace(stages=4)),
    ]


def for_turned(segment: Segment) -> Schedule:
    return fallback(segment)._replace(vector=8, height=128, stages=8, peel=False)


def fallback(segment: Segment) -> Schedule:
    """It runs with one stage, but a tuning record can name no fewer than two."""
    return Schedule(NAME, 1, height=64, width=128 // len(segment.nests[0].dots), stages=2, peel=True)


def candidates(segment: Segment, target: Target, sizes: Mapping[str, int], peel: bool) -> list[Schedule]:
    nest = segment.nests[0]
    heights = (16, 64) if value_at(nest.shape[1], sizes) <= 64 else (64, 128, 256)
    found = [
        _tile(nest, height, across, peel)._replace(stages=count)
        for height, across, count in itertools.product(heights, (32, 64, 128, 256), (3, 8))
    ]
    return list({one._replace(stages=stages(nest, one)): one for one in found}.values())
