"""No reductions: each thread takes `unroll` vectors, a block's width apart, so that every access is coalesced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusecache.codegen.elements import fitted_vector, merges_last_dims, natural_vector, store_vector, streams
from fusecache.codegen.layout import Layout
from fusecache.codegen.loops import ThreadBlock, elements_along, end_of, peeled_head, times
from fusecache.codegen.scope import Scope
from fusecache.codegen.sweep import Chunks, Sweep
from fusecache.core.formula import Formula
from fusecache.ir.expr import ZERO, Expr, ceil_div, delinearize, lift, minimum, product
from fusecache.ir.graph import Buffer
from fusecache.lower.nests import Nest, Output, col_axis, row_axis
from fusecache.lower.values import substitute, variable_of

from ..family import Family, Launch, Scheduler
from ..schedule import Option, Schedule, VectorSchedule, knob

_SMALL = 1 << 18  # elements
_SHORT_ROW = 64
STRIPS = (0, 8, 16, 32, 64)
_STRIP_BYTES = 128  # on an H100, half or twice as many took a quarter longer


@dataclass(frozen=True)
class PointwiseSchedule(VectorSchedule):
    scheduler = "pointwise"
    peel: bool = knob(False)  # rows of any length and alignment, with a partial vector at each end
    strip: int = knob(0, STRIPS, is_optional=True)  # so many columns of all rows, and then the next so many


class PointwiseScheduler(Scheduler[PointwiseSchedule]):
    schedule_type = PointwiseSchedule
    may_compile_in_haste = True

    def defaults(self, peel: bool) -> list[Option]:
        vector, unroll = store_vector(self.nest), 2 if len(streams(self.nest)) <= 2 else 1
        if peel:  # single elements of 32 bits reach the memory floor, and need no shifting
            shape = (1, 8) if natural_vector(self.nest) <= 4 else (natural_vector(self.nest), unroll)
            return [Option(PointwiseSchedule(*shape, 128, peel=True))]
        # A small launch ends with its slowest thread, so each should do little.
        is_small = ("le", sum((nest.rows for nest in self.segment.nests), ZERO).formula(), _SMALL)
        small = [Option(PointwiseSchedule(vector // 2, 1, 128), (is_small,))] if vector > 4 else []
        plain = PointwiseSchedule(vector, unroll, 256)
        return [*small, *self._in_strips(plain), Option(plain)]

    def _in_strips(self, plain: PointwiseSchedule) -> list[Option]:
        """Where rows are added to several times each, and only a strip of them fits in the L2 cache."""
        if (target := self._added_rows()) is None:
            return []
        strip, rows, length = _STRIP_BYTES // target.dtype.size, product(target.shape[:-1]), self.nest.shape[-1]
        suits = (
            ("gt", (product(target.shape) * target.dtype.size).formula(), self.chip.l2_bytes // 2),
            ("le", (rows * _STRIP_BYTES).formula(), self.chip.l2_bytes * 2 // 3),
            ("ge", product(self.nest.shape[:-1]).formula(), (rows * 2).formula()),
            ("gt", length.formula(), strip),
        )
        return [Option(replace(plain, strip=strip), suits)]

    def _added_rows(self) -> Buffer | None:
        """The tensor to whose rows the segment adds whole rows at indices, if it does."""
        if len(self.segment.nests) > 1 or len(self.nest.shape) < 2:
            return None
        col = col_axis(self.nest.shape[-1])
        added = (store for store in self.nest.by_last_dim() if store.combine and store.index[-1:] == (col,))
        return next((store.buffer for store in added if len(store.index) > 1 and col != 0), None)

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[PointwiseSchedule]:
        vector = natural_vector(self.nest)
        shapes = [(vector, 1), (vector, 2), (vector, 4), (max(vector // 2, 1), 1)]
        found = [PointwiseSchedule(*shape, threads, peel) for shape in shapes for threads in (128, 256, 512)]
        if not peel and self._added_rows():
            vector = store_vector(self.nest)
            found += [PointwiseSchedule(vector, unroll, strip=strip) for strip in STRIPS[1:] for unroll in (1, 2, 4)]
        return found

    def needs(self, schedule: PointwiseSchedule) -> list[Formula]:
        return [("eq", (self.nest.shape[-1] % schedule.strip).formula(), 0)] if schedule.strip else []

    def objection(self, schedule: PointwiseSchedule) -> str:
        if schedule.strip and (schedule.peel or schedule.strip % schedule.vector or not self._added_rows()):
            return "strips are for rows that are added at indices, and hold whole vectors"
        return ""

    def fallback(self) -> Schedule:
        return PointwiseSchedule(1, 4, 256)

    def general_schedule(self, unroll: int) -> Schedule:
        return self.fallback() if self.target.batch_invariant else PointwiseSchedule(1, unroll, 256)

    def wants_strided_code(self, has_peeled_code: bool) -> bool:
        return True

    def for_short_rows(self) -> list[tuple[Option, Layout]]:
        """Peeling leaves most of a short row's lanes idle."""
        if len(self.nest.shape) < 2 or (self.nest.shape[-1].constant or 0) >= _SHORT_ROW:
            return []
        vector, is_short = store_vector(self.nest), (("lt", self.nest.shape[-1].formula(), _SHORT_ROW),)
        halved = [(Option(PointwiseSchedule(vector // 2, 1, 128), is_short), Layout.ROWS)] if vector > 4 else []
        return [*halved, (Option(PointwiseSchedule(vector, 1, 256), is_short), Layout.FLAT)]

    def merges_last_dims(self) -> bool:
        return any(merges_last_dims(nest.stores, row_axis(nest.rows)) for nest in self.segment.nests)

    def peelable_lengths(self) -> list[Expr]:
        return [nest.shape[-1] for nest in self.segment.nests if nest.shape]

    def launch(self, schedule: PointwiseSchedule) -> Launch:
        return Launch.of(schedule.threads)

    def emit(self, scope: Scope, nest: Nest, schedule: PointwiseSchedule, block: ThreadBlock) -> Expr:
        if schedule.strip:
            return _in_strips(scope, nest, schedule, block)
        return emit_pointwise(scope, nest, schedule, block, schedule.peel)


class Pointwise(Family):
    refusal = "has a reduction"
    schedulers = (PointwiseScheduler,)

    def accepts(self, nest: Nest) -> bool:
        return not nest.reductions


def emit_pointwise(scope: Scope, nest: Nest, schedule: VectorSchedule, block: ThreadBlock, peel: bool) -> Expr:
    """Also for a nest without reductions that shares the launch of one with them."""
    context, index = scope.context, row_axis(nest.rows)
    if context.layout is Layout.GENERAL:
        vector = 1
    elif peel and index != 0 and nest.shape[-1] != 1:
        return _peeled(scope, nest, schedule, block)
    else:
        vector = fitted_vector(schedule.vector, [nest.rows, *(() if context.layout.is_dense else nest.shape[-1:])])
    unroll = 1 if nest.rows == 1 else schedule.unroll
    threads = context.size(block.threads, "threads")
    reach = block.threads * unroll * vector
    first = scope.declare(
        context.index_type, "first", f"{times(times(block.number, threads), unroll)} + {block.thread}"
    )
    position, end = times(f"{first} + u * {threads}", vector), end_of(context, nest.rows, reach, "count")
    if index == 0:
        scope.emit("return;", f"{first} > 0")
    chunks = Chunks(None, 1) if index == 0 else Chunks(variable_of(index), unroll, position, end)
    Sweep(scope, chunks, elements_along(context, index, vector)).store(dict.fromkeys(nest.stores, 1))
    return ceil_div(nest.rows, reach)


def _in_strips(scope: Scope, nest: Nest, schedule: PointwiseSchedule, block: ThreadBlock) -> Expr:
    rows, length, strip = product(nest.shape[:-1]), nest.shape[-1], schedule.strip
    shape = (length // strip, rows, lift(strip))
    number, row, within = delinearize(row_axis(product(shape)), shape)
    places = {variable_of(col_axis(length)): number * strip + within}
    stores = substitute(nest.by_last_dim(), places | ({} if rows == 1 else {variable_of(row_axis(rows)): row}))
    scope.context.analyse(stores)
    return emit_pointwise(scope, Nest(shape, tuple(map(Output, stores))), schedule, block, peel=False)


def _peeled(scope: Scope, nest: Nest, schedule: VectorSchedule, block: ThreadBlock) -> Expr:
    """Row by row, since each has an alignment of its own. Threads run on from one row into the next."""
    context, type, vector = scope.context, scope.context.index_type, schedule.vector
    rows, length = product(nest.shape[:-1]), nest.shape[-1]
    row, col = row_axis(rows), col_axis(length)
    stores = nest.by_last_dim()
    context.analyse(stores)
    width = ceil_div(length + vector - 1, vector * schedule.unroll)
    thread = scope.declare(
        type, "thread", f"{times(block.number, context.size(block.threads, 'threads'))} + {block.thread}"
    )
    scope.emit("return;", f"{thread} >= {context.size(rows * width, 'count')}")
    across = context.size(width, "width")
    if row != 0:
        scope.emit(
            f"const {type} row = fc::quotient({thread}, {context.divisor(width) if width.variables else across});"
        )
        scope.axes[variable_of(row)] = "row"
        thread = scope.declare(type, "place", f"{thread} - row * {across}")
    head = peeled_head(scope, stores, col, vector)
    position = times(f"u * {across} + {thread}", vector) + (head and f" - {head}")
    chunks = Chunks(variable_of(col), schedule.unroll, position, context.size(length, "length"))
    Sweep(scope, chunks, elements_along(context, col, vector, peeled=True)).store(dict.fromkeys(stores, 1))
    return ceil_div(rows * width, block.threads) * minimum(length, 1)
