"""Some accesses are contiguous along another axis than the others.

Each thread takes a square tile of `vector` by `vector` elements. It moves each tensor's part as vectors along that
tensor's own axis, so the transposition happens in registers, with no shared memory and no barrier. A block covers a
rectangle of such tiles.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusecache.codegen.elements import fitted_vector, natural_vector
from fusecache.codegen.layout import Layout
from fusecache.codegen.loops import ThreadBlock, elements_along, quotient, times
from fusecache.codegen.scope import Scope
from fusecache.codegen.statements import Line
from fusecache.codegen.sweep import Chunks, Sweep
from fusecache.core.chips import WARP
from fusecache.ir.expr import Expr, ceil_div, maximum
from fusecache.lower.cost import step_of
from fusecache.lower.nests import Nest
from fusecache.lower.tiling import Tiling
from fusecache.lower.values import Load, extent_of, values_of, variable_of

from ..family import Launch, Scheduler
from ..pointwise import emit_pointwise
from ..schedule import THREADS, VECTORS, Option, Schedule, VectorSchedule, knob

_SHORTEST_SIDE = 16
_RAGGED_RUNS = 2  # of a warp


class _Side(NamedTuple):
    name: str
    extent: Expr
    vector: int
    threads: int

    @property
    def blocks(self) -> Expr:
        return ceil_div(self.extent, self.threads * self.vector)


@dataclass(frozen=True)
class TransposeSchedule(Schedule):
    scheduler = "transpose"
    vector: int = knob(1, VECTORS)  # the side of a thread's tile
    threads: int = knob(256, THREADS)
    threads_down: int = knob(16, (4, 8, 16, 32, 64))  # along the axis that the block does not store along
    downward: bool = knob(False)  # neighbouring lanes and blocks run along that axis too
    prefetch: bool = knob(False)  # a load brings the rest of its line into the L2 cache
    # No knob: the side, if any, whose length is not whole vectors. Lanes run along it, with an element each.
    ragged: str = ""
    is_packed: bool = False  # no knob: a block takes consecutive tiles, since a rectangle would be mostly empty

    def __str__(self) -> str:
        return super().__str__() + (self.ragged and f" ragged {self.ragged}") + (" packed" if self.is_packed else "")


def transposing(nest: Nest) -> Tiling | None:
    tiling = nest.tiling
    return tiling if tiling and tiling.is_transposing else None


def _widest(nest: Nest) -> int:
    return min(natural_vector(nest), 8)


class TransposeScheduler(Scheduler[TransposeSchedule]):
    schedule_type = TransposeSchedule
    may_compile_in_haste = True

    def refusal(self) -> str:
        return "" if transposing(self.nest) else "the segment does not read along one axis and write along another"

    def defaults(self, peel: bool) -> list[Option]:
        tiling = transposing(self.nest)
        assert tiling is not None
        plain = TransposeSchedule(_widest(self.nest), prefetch=True)
        height, width = extent_of(tiling.down), extent_of(tiling.across)
        suits = tuple(("ge", side.formula(), _SHORTEST_SIDE) for side in (height, width))
        reach = plain.vector * plain.threads_down
        covered = ceil_div(height, reach) * ceil_div(width, reach) * reach**2
        is_sparse = ("gt", covered.formula(), (2 * height * width).formula())
        return [Option(replace(plain, is_packed=True), (*suits, is_sparse)), Option(plain, suits)]

    def for_short_rows(self) -> list[tuple[Option, Layout]]:
        plain, suits, _, _ = self.defaults(peel=False)[-1]
        ragged = (TransposeSchedule(_widest(self.nest), ragged=side) for side in ("across", "down"))
        return [(Option(one, suits), Layout.FLAT) for one in (plain, *ragged)]

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[TransposeSchedule]:
        widest = _widest(self.nest)
        return [
            TransposeSchedule(vector, threads, threads_down, downward, prefetch)
            for vector in ((widest,) if widest > 4 else (widest, widest // 2))
            for threads, threads_down in ((128, 8), (128, 16), (256, 8), (256, 16), (256, 32), (512, 16), (512, 32))
            for downward in (False, True)
            for prefetch in (False, True)
        ]

    def launch(self, schedule: TransposeSchedule) -> Launch:
        return Launch.of(schedule.threads)

    def emit(self, scope: Scope, nest: Nest, schedule: TransposeSchedule, block: ThreadBlock) -> Expr:
        if tiling := transposing(nest):
            if schedule.ragged:
                return _emit_ragged(scope, tiling, schedule, block.number)
            if schedule.is_packed:
                return _emit_packed(scope, tiling, schedule, block.number)
            return _emit(scope, tiling, schedule, block.number, "threadIdx.x")
        return emit_pointwise(scope, nest, VectorSchedule(natural_vector(nest)), block, peel=False)


def emit_beside(scope: Scope, nest: Nest, schedule: VectorSchedule, block: ThreadBlock, peel: bool) -> Expr:
    """A nest without reductions in the launch of one with them, whose blocks may have any number of warps."""
    tiling, context = transposing(nest), scope.context
    if tiling is None or peel or schedule.vector == 1 or context.layout is Layout.GENERAL:
        # With less in flight than the reduction has, so that it does not set the registers of the whole launch.
        lighter = VectorSchedule(min(schedule.vector, natural_vector(nest)), min(schedule.unroll, 2))
        return emit_pointwise(scope, nest, lighter, block, peel)
    # It walks through its largest input in order, as the reduction does, so that one finds it in the L2 cache.
    loads = values_of(tiling.stores, Load)
    largest = max(loads, key=lambda load: len(load.axes) * load.buffer.dtype.size, default=None)
    downward = largest is not None and step_of(largest, variable_of(tiling.down), nest.sizes) == 1
    own = TransposeSchedule(_widest(nest), downward=downward)
    warps, type = own.threads // WARP, context.index_type
    number = f"{times(block.number, context.size(block.threads // WARP, 'warps'))} + {block.thread} / {WARP}"
    warp = scope.declare(type, "warp_in_grid", number)
    thread = scope.declare(type, "thread", f"{warp} % {warps} * {WARP} + {block.thread} % {WARP}")
    rectangle = scope.declare(type, "rectangle", f"{warp} / {warps}")
    end = scope.later()
    rectangles = _emit(scope, tiling, own, rectangle, thread)
    end.append(Line("return;", f"{rectangle} >= {context.size(rectangles, 'rectangles')}"))
    return ceil_div(rectangles * warps, block.threads // WARP)


def _emit(scope: Scope, tiling: Tiling, schedule: TransposeSchedule, number: str, thread: str) -> Expr:
    context = scope.context
    context.analyse(tiling.stores)
    type, height, width = context.index_type, extent_of(tiling.down), extent_of(tiling.across)
    tall, wide = (fitted_vector(schedule.vector, [side]) for side in (height, width))
    threads_down = min(
        max(schedule.threads_down, 8 if schedule.downward else 4),
        schedule.threads // (4 if schedule.downward else 8),
    )
    down = _Side("down", height, tall, threads_down)
    across = _Side("across", width, wide, schedule.threads // threads_down)
    fast, slow = (down, across) if schedule.downward else (across, down)
    counts = [context.size(side.blocks, f"blocks_{side.name}") for side in (fast, slow)]
    band = scope.declare(type, "band", f"fc::quotient<{type}>({number}, {counts[0]})")
    warp = scope.declare(type, "warp", f"{thread} / 32")
    scope.emit(f"const {type} outer = fc::quotient<{type}>({band}, {counts[1]});")
    # A warp covers 8 x 4 tiles, so that it reads and writes whole 32-byte sectors and mostly whole lines.
    warps = slow.threads // 4
    places = {
        fast: f"({number} - {band} * {counts[0]}) * {fast.threads} + {warp} / {warps} * 8 + {thread} % 8",
        slow: f"({band} - outer * {counts[1]}) * {slow.threads} + {warp} % {warps} * 4 + {thread} / 8 % 4",
    }
    scope.emit(f"const {type} down0 = {times(places[down], tall)};")
    scope.emit(f"const {type} across = {times(places[across], wide)};")
    scope.emit("return;", f"down0 >= {context.size(height, 'height')} || across >= {context.size(width, 'width')}")
    _move_tile(scope, tiling, schedule)
    return extent_of(tiling.outer) * down.blocks * across.blocks


def _emit_packed(scope: Scope, tiling: Tiling, schedule: TransposeSchedule, number: str) -> Expr:
    """Threads run down a band of 4 to 7 tiles, then across it, then on to the next band."""
    context, type = scope.context, scope.context.index_type
    context.analyse(tiling.stores)
    height, width = extent_of(tiling.down), extent_of(tiling.across)
    tall, wide = (fitted_vector(schedule.vector, [side]) for side in (height, width))
    bands, columns = maximum(height // tall // 4, 1), ceil_div(width, wide)
    in_band = ceil_div(ceil_div(height, tall), bands)
    threads = extent_of(tiling.outer) * bands * columns * in_band
    thread = scope.declare(type, "thread", f"{times(number, schedule.threads)} + threadIdx.x")
    scope.emit("return;", f"{thread} >= {context.size(threads, 'count')}")
    column = scope.declare(type, "column", quotient(scope, thread, in_band))
    band = scope.declare(type, "band", quotient(scope, column, columns))
    scope.emit(f"const {type} outer = {quotient(scope, band, bands)};")
    first = f"({band} - outer * {context.size(bands, 'bands')} - {column}) * {context.size(in_band, 'in_band')}"
    scope.emit(f"const {type} down0 = ({first} + {thread}) * {tall};")
    scope.emit(f"const {type} across = ({column} - {band} * {context.size(columns, 'columns')}) * {wide};")
    scope.emit("return;", f"down0 >= {context.size(height, 'height')}")
    _move_tile(scope, tiling, schedule)
    return ceil_div(threads, schedule.threads)


def _move_tile(scope: Scope, tiling: Tiling, schedule: TransposeSchedule) -> None:
    """The tile at `outer`, `down0` and `across`."""
    tall, wide = (fitted_vector(schedule.vector, [extent_of(side)]) for side in (tiling.down, tiling.across))
    scope.axes |= {variable_of(index): variable_of(index).name for index in (tiling.outer, tiling.across) if index != 0}
    chunks = Chunks(variable_of(tiling.down), tall, "down0 + u")
    sweep = Sweep(scope, chunks, elements_along(scope.context, tiling.across, wide))
    sweep.crosswise = elements_along(scope.context, tiling.down, tall)
    sweep.crosswise_hint = ", fc::kWithNeighbours" if schedule.prefetch else ""
    sweep.store(dict.fromkeys(tiling.stores, 1))


def _emit_ragged(scope: Scope, tiling: Tiling, schedule: TransposeSchedule, number: str) -> Expr:
    """Accesses along the ragged side are single elements, which a warp's lanes make into one run."""
    context, type = scope.context, scope.context.index_type
    context.analyse(tiling.stores)
    ragged, whole = (tiling.across, tiling.down) if schedule.ragged == "across" else (tiling.down, tiling.across)
    vector, warps = fitted_vector(schedule.vector, [extent_of(whole)]), schedule.threads // WARP
    counts = ceil_div(extent_of(ragged), _RAGGED_RUNS * WARP), ceil_div(extent_of(whole), warps * vector)
    along, bands = (context.size(count, "blocks") for count in counts)
    band = scope.declare(type, "band", f"fc::quotient<{type}>({number}, {along})")
    scope.emit(f"const {type} outer = fc::quotient<{type}>({band}, {bands});")
    first = scope.declare(
        type, "first", f"({number} - {band} * {along}) * {_RAGGED_RUNS * WARP} + threadIdx.x % {WARP}"
    )
    name = variable_of(whole).name
    scope.emit(f"const {type} {name} = (({band} - outer * {bands}) * {warps} + threadIdx.x / {WARP}) * {vector};")
    scope.emit("return;", f"{name} >= {context.size(extent_of(whole), 'length')}")
    scope.axes |= {variable_of(index): variable_of(index).name for index in (tiling.outer, whole) if index != 0}
    chunks = Chunks(
        variable_of(ragged), _RAGGED_RUNS, f"{first} + u * {WARP}", context.size(extent_of(ragged), "length")
    )
    Sweep(scope, chunks, elements_along(context, whole, vector)).store(dict.fromkeys(tiling.stores, 1))
    return extent_of(tiling.outer) * counts[0] * counts[1]
