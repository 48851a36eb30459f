"""A thread takes one vector from each of `unroll` neighbouring lines.

The lines share the loads of a stencil, and whatever depends on only one of the two axes is computed once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from fusecache.codegen.elements import fitted_vector, natural_vector, store_vector
from fusecache.codegen.invariants import hoisted
from fusecache.codegen.loops import ThreadBlock, elements_along, quotient, times
from fusecache.codegen.scope import Scope
from fusecache.codegen.sweep import Chunks, Sweep
from fusecache.codegen.windows import fetch_windows
from fusecache.ir.expr import Expr, Var, ceil_div
from fusecache.lower.cost import looks_up_along, neighbourhoods
from fusecache.lower.nests import Nest
from fusecache.lower.segments import Segment
from fusecache.lower.tiling import Tiling
from fusecache.lower.values import Load, extent_of, values_of, variable_of

from ..family import Launch, Scheduler, Target
from ..pointwise import emit_pointwise
from ..schedule import Option, VectorSchedule

_FEWEST_THREADS = 1 << 15  # a smaller launch ends sooner if each thread has less to do
_BYTES_IN_FLIGHT, _MOST_RESULTS = 64, 64  # for each thread


@dataclass(frozen=True)
class LinesSchedule(VectorSchedule):
    scheduler = "tile"


class TileScheduler(Scheduler[LinesSchedule]):
    schedule_type = LinesSchedule

    def __init__(self, segment: Segment, target: Target) -> None:
        super().__init__(segment, target)
        tiling = self.nest.tiling
        assert tiling is not None
        self._tiling = tiling

    def refusal(self) -> str:
        return "the segment transposes" if self._tiling.is_transposing else ""

    def defaults(self, peel: bool) -> list[Option]:
        """Rows that are not whole vectors are taken an element at a time, if elements are wide enough for that."""
        widest = store_vector(self.nest)
        options = []
        if self._resamples():
            widest = 2  # its loads go an element at a time, so neighbouring lanes should be close
        fitting = math.gcd(widest, extent_of(self._tiling.across).terms.get((), 0))  # an input of n gives n - 2
        for vector in dict.fromkeys((fitting, 1) if widest <= 4 else (fitting,)):
            schedule = LinesSchedule(vector, self._lines(vector), 128)
            is_whole = ("eq", (extent_of(self._tiling.across) % vector).formula(), 0)
            is_large = ("ge", self.nest.rows.formula(), _FEWEST_THREADS * vector * (schedule.unroll - 1))
            options.append(Option(schedule, (is_whole, is_large)))
        return options

    def _resamples(self) -> bool:
        across = self._tiling.across.atom
        loads = (load for load in values_of(self._tiling.stores, Load) if load.index)
        return isinstance(across, Var) and any(
            looks_up_along(load.index[-1], across, self.nest.sizes) for load in loads
        )

    def _lines(self, vector: int) -> int:
        if self._tiling.down == 0:
            return 1
        sides = {variable_of(side) for side in (self._tiling.down, self._tiling.across) if side != 0}
        firsts = (group[0] for group in neighbourhoods(values_of(self._tiling.stores, Load)))
        line_bytes = vector * sum(load.buffer.dtype.size for load in firsts if load.axes >= sides)
        lines = 8 if line_bytes * 8 <= _BYTES_IN_FLIGHT or self._resamples() else 4
        return max(min(lines, _MOST_RESULTS // (vector * len(self._tiling.stores))), 1)

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[LinesSchedule]:
        widest = natural_vector(self.nest)
        vectors, lines = dict.fromkeys((widest, max(widest // 2, 1), 1)), (2, 4, 8, 16)
        shapes = itertools.product(vectors, (1,) if self._tiling.down == 0 else lines, (128, 256))
        return [LinesSchedule(*shape) for shape in shapes if shape[0] * shape[1] <= 64]

    def launch(self, schedule: LinesSchedule) -> Launch:
        return Launch.of(schedule.threads)

    def emit(self, scope: Scope, nest: Nest, schedule: LinesSchedule, block: ThreadBlock) -> Expr:
        if (tiling := nest.tiling) and not tiling.is_transposing:
            return _emit(scope, tiling, schedule, block)
        return emit_pointwise(scope, nest, schedule, block, peel=False)


def _emit(scope: Scope, tiling: Tiling, schedule: LinesSchedule, block: ThreadBlock) -> Expr:
    context, type = scope.context, scope.context.index_type
    context.analyse(tiling.stores)
    context.has_wide_offsets = False  # tiles have many addresses, and a tensor too large for this has the plain loop
    height, width = extent_of(tiling.down), extent_of(tiling.across)
    vector, lines = fitted_vector(schedule.vector, [width]), 1 if tiling.down == 0 else schedule.unroll
    vectors, bands = ceil_div(width, vector), ceil_div(height, lines)
    threads = extent_of(tiling.outer) * bands * vectors
    thread = scope.declare(type, "thread", f"{times(block.number, schedule.threads)} + threadIdx.x")
    scope.emit("return;", f"{thread} >= {context.size(threads, 'count')}")
    band = scope.declare(type, "band", quotient(scope, thread, vectors))
    scope.emit(f"const {type} outer = {quotient(scope, band, bands)};")
    scope.emit(f"const {type} down0 = ({band} - outer * {context.size(bands, 'bands')}) * {lines};")
    scope.emit(f"const {type} across = ({thread} - {band} * {context.size(vectors, 'vectors')}) * {vector};")
    scope.axes |= {variable_of(index): variable_of(index).name for index in (tiling.outer, tiling.across) if index != 0}
    elements = elements_along(context, tiling.across, vector)
    if tiling.down == 0:
        sweep = Sweep(scope, Chunks(None, 1), elements)
        fetch_windows(sweep, values_of(tiling.stores, Load), tiling.down, tiling.across)
    else:
        down, end = variable_of(tiling.down), "" if height % lines == 0 else context.size(height, "height")
        sweep = Sweep(scope, Chunks(down, lines, "down0 + u", end), elements)
        fetch_windows(sweep, values_of(tiling.stores, Load), tiling.down, tiling.across)
        sweep.held |= hoisted(scope, tiling.stores, down, elements, sweep.held)
    sweep.skips = False  # so that the compiler finds what the lines have in common
    sweep.store(dict.fromkeys(tiling.stores, 1))
    return ceil_div(threads, schedule.threads)
