"""The code of the row scheduler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fusecache.codegen.context import identifier
from fusecache.codegen.layout import Layout
from fusecache.codegen.loops import ThreadBlock, elements_along, peeled_head, times
from fusecache.codegen.scope import Code, Scope
from fusecache.codegen.sweep import Chunks, Sweep, accumulator_type, store_element
from fusecache.core.chips import WARP
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ONE, ZERO, Expr, axis, ceil_div, minimum, never_negative
from fusecache.lower.carry import CARRIED_ROWS, CARRIES, CARRY, CARRY_EXP_SUM, parts_of
from fusecache.lower.nests import Nest, col_axis
from fusecache.lower.online import BATCHED, in_fewer_passes
from fusecache.lower.values import Load, Reduction, Store, Value, values_of, variable_of

from .keeping import worth_keeping
from .passes import PLAIN_TERMS, Passes
from .row_shape import RowShape, staged_loads

_STAGED_UNROLL = 2  # shared memory answers quickly, so few vectors need to be in flight
# Longer runs of plain additions would break the accuracy rule where the terms are alike.
_TURNS_IN_A_LEVEL = 16


class RowWriter(Passes):
    def __init__(self, scope: Scope, nest: Nest, shape: RowShape, block: ThreadBlock) -> None:
        self.schedule, self._shape = shape.schedule, shape
        super().__init__(scope, in_fewer_passes(nest) if self.schedule.online else nest, block, self.schedule.staged)
        if self.schedule.online:
            self.context.analyse(self.nest.stores)
        self._staged_loads = staged_loads(nest) if self.schedule.staged else {}
        self._vector, self._peeled = shape.vector(nest), shape.is_peeled(nest)
        self._thread, self._threads = "threadIdx.x", block.width * block.cluster  # within the row
        self._rounds = [_without_known_peaks(reductions) for reductions in self.nest.reduction_rounds()]
        self._heads: dict[Expr, str] = {}
        self._resident: dict[Expr, Sweep] = {}
        self._staged: dict[Value, str] = {}
        self._exchanges: dict[Reduction, str] = {}
        self._slots: defaultdict[object, int] = defaultdict(self.context.shared_slot)
        self._carried: dict[Store, str] = {}
        self._outermost = scope

    def write(self) -> Expr:
        block = self.block
        if (parts := parts_of(self.nest)) is not None:
            self._write_carrying(parts)
            return parts * block.cluster
        number = times(block.number, self.context.size(block.height, "rows_per_block"))
        if block.cluster != 1:
            number = self._join_cluster()
        blocks = self.start(number if block.height == 1 else f"{number} + threadIdx.y", block.height)
        self._write_row()
        return blocks * block.cluster

    def _write_row(self) -> None:
        nest = self.nest
        if self._peeled and not self._shape.is_invariant and self.context.layout is not Layout.GENERAL:
            self._heads = {
                length: peeled_head(self.scope, nest.stores, col_axis(length), self._vector) for length in nest.lengths
            }
        if self.schedule.resident:
            self._fetch_early()
        if self._staged_loads:
            self._stage()
        if self._carried and self.schedule.prefetch:
            self._prefetch_next_row()
        early = self._early_stores()
        for position, reductions in enumerate(self._rounds):
            later = [
                *(arg for others in self._rounds[position + 1 :] for reduction in others for arg in reduction.args),
                *nest.stores,
            ]
            accumulators = self.accumulators(reductions)
            for length in dict.fromkeys(reduction.extent for reduction in reductions):
                together = {reduction: name for reduction, name in accumulators.items() if reduction.extent == length}
                if self.schedule.resident:
                    with self._sweep(length) as sweep:
                        is_few = sweep.chunks.number * self._vector <= PLAIN_TERMS
                        sweep.accumulate(together, worth_keeping(sweep, together, later), is_few)
                else:
                    self._accumulate_in_loop(length, together)
            if early and not position:
                self._store_sweeps(early)
            self._reduce(accumulators, position)
        self._store_sweeps([store for store in nest.stores if store not in early])
        for store in self.stores(ONE):
            for source in store.inputs():
                self.scope.value(source)  # every load comes before the first of these stores
        for store in self.stores(ONE):
            store_element(self.scope, store, f"{self._thread} == 0")

    def _accumulate_in_loop(self, length: Expr, accumulators: dict[Reduction, str]) -> None:
        """A row that is streamed may have any length, so no thread may add its terms one by one."""
        excesses = self.excesses(accumulators)
        # An online sum rescales its total, which Kahan summation cannot follow. It goes in two levels instead.
        is_long = not self.schedule.staged and not never_negative(self._threads * _TURNS_IN_A_LEVEL - length)
        levels = self.parts(
            self.scope, [reduction for reduction in accumulators if reduction.monoid in BATCHED and is_long]
        )
        if levels:
            self.scope.emit(f"u32 {(turns := self.context.name('turns'))} = 0;")
            self.context.fewest_blocks = self._shape.fewest_blocks
        with self._sweep(length) as sweep:
            loop = sweep.outer
            parts = self.parts(loop, excesses)
            sweep.accumulate(accumulators | parts | levels)
            for reduction, part in parts.items():
                loop.emit(f"fc::add_compensated({accumulators[reduction]}, {excesses[reduction]}, {part});")
            if levels:
                with loop.block(f"if (++{turns} % {_TURNS_IN_A_LEVEL} == 0)") as flush:
                    for reduction, level in levels.items():
                        flush.emit(f"{accumulators[reduction]}.merge({level});")
                        flush.emit(f"{level} = {{}};")
        for reduction, level in levels.items():
            self.scope.emit(f"{accumulators[reduction]}.merge({level});")

    def _store_sweeps(self, wanted: list[Store]) -> None:
        for length in self.nest.lengths:
            if stores := {store: every for store, every in self.stores(length).items() if store in wanted}:
                with self._sweep(length) as sweep:
                    sweep.store(stores, into=self._carried)

    def _early_stores(self) -> list[Store]:
        """Writes in place that need no reduction, of elements that only this thread reads, and has read already."""
        loads = values_of(self.nest.stores, Load)

        def is_early(store: Store, length: Expr) -> bool:
            readers = [load for load in loads if load.buffer == store.buffer]
            is_own = len(readers) == 1 and readers[0].index == store.index and readers[0] in self._resident[length].held
            is_alone = sum(other.buffer == store.buffer for other in self.nest.stores) == 1
            return is_own and is_alone and not store.scatters and not values_of([store], Reduction)

        return [store for store, length, _ in self.nest.outputs if length in self._resident and is_early(store, length)]

    def _prefetch_next_row(self) -> None:
        """The threads meet for each row, so without this nothing would be in flight for much of the time."""
        context, parts = self.context, parts_of(self.nest)
        assert parts is not None
        following = f"row + {context.size(parts, 'parts')}"
        ahead = self.scope.child({variable_of(self.row): f"({following})"})
        with self.scope.block(f"if ({following} < {context.size(self.nest.rows, 'rows')})", ahead):
            for length, sweep in self._resident.items():
                loads = [load for load in sweep.held if isinstance(load, Load) and not load.inputs()]
                streams = [load for load in loads if load.axes == {self.row.atom, col_axis(length).atom}]
                with Sweep(ahead, sweep.chunks, sweep.elements).each_chunk() as chunk:
                    for load in streams:
                        chunk.emit(f"fc::prefetch({chunk.address(load)});", chunk.live)

    def _write_carrying(self, parts: Expr) -> None:
        """A block takes every `parts`-th row. It adds its columns' sums to the workspace after each batch of rows."""
        context, outer, type = self.context, self.scope, self.context.index_type
        end, step = context.size(self.nest.rows, "rows"), context.size(parts, "parts")
        part = axis("part", parts)
        number = self.block.number
        if self.block.cluster != 1:
            number = outer.declare(type, "part", self._join_cluster(copies=2))
            outer.emit("fc::cluster_wait();", f"{context.size(self.block.cluster, 'blocks_per_row')} > 1")
        outer.axes[variable_of(part)] = number
        carried = [store for store in self.nest.stores if store.combine in CARRIES]
        weighed = {store.value for store in carried if store.combine == CARRY_EXP_SUM}
        registers: dict[Value, str] = {}

        def owner(store: Store) -> Value:
            """A maximum shares the accumulator of its sum of exponentials. Storing a plain sum clears its own."""
            return store if store.combine == CARRY else store.value

        for store in carried:
            key, dtype = owner(store), store.dtype.name
            if is_first := key not in registers:
                kind = "Sum" if store.combine == CARRY else "ExpSum" if store.value in weighed else "Max"
                registers[key] = context.name(f"{identifier(store.buffer.name)}_acc")
                outer.emit(f"fc::{kind}<{dtype}> {registers[key]}[{self.schedule.unroll}][{self._vector}];")
            self._carried[store] = f"{registers[key]}[u][l].add" if is_first else ""

        def flush(scope: Scope, stores: list[Store], is_first: str) -> None:
            for store in stores:
                inner, name = self._resident[store.buffer.shape[1]], registers[owner(store)]
                with Sweep(scope, inner.chunks, inner.elements).each_chunk() as chunk:
                    arguments = f"{chunk.address(replace(store, index=(part, store.index[1])))}, {name}[u]"
                    if store.combine == CARRY:
                        chunk.emit(f"fc::flush({arguments}, {is_first});", chunk.live)
                    else:
                        is_peak = store.combine != CARRY_EXP_SUM and store.value in weighed
                        chunk.emit(f"fc::store_{'peaks' if is_peak else 'results'}({arguments});", chunk.live)

        outer.emit("u32 taken = 0;")
        header = f"for ({type} row = {number}; row < {end}; row += {step})"
        with outer.block(header, outer.child({variable_of(self.row): "row"})) as self.scope:
            self._write_row()
            if len(self._rounds) % 2:
                self.scope.emit("fc::barrier();")  # the next row posts its partial results in the same place
            if sums := [store for store in carried if store.combine == CARRY]:
                with self.scope.block(f"if (++taken % {CARRIED_ROWS} == 0)") as batch_end:
                    flush(batch_end, sums, f"taken == {CARRIED_ROWS}")
            else:
                self.scope.emit("++taken;")
        flush(outer, carried, f"taken < {CARRIED_ROWS}")

    def _join_cluster(self, copies: int = 1) -> str:
        """Opens so many exchanges for each reduction, and returns the row."""
        scope, context, block, type = self.scope, self.context, self.block, self.context.index_type
        blocks, width = context.size(block.cluster, "blocks_per_row"), context.size(block.width, "width")
        self._thread = scope.declare(type, "thread", f"({block.number} & ({blocks} - 1)) * {width} + threadIdx.x")
        most = self.schedule.cluster * context.most_threads // WARP
        for reduction in (reduction for reductions in self._rounds for reduction in reductions):
            self._exchanges[reduction] = name = context.name("exchange")
            template = f"{context.shared_slot()}, {accumulator_type(reduction, self.context)}, {most}, {copies}"
            scope.emit(f"auto* const {name} = fc::open_exchange<{template}>({blocks});")
        scope.emit("fc::cluster_arrive();", f"{blocks} > 1")
        return f"fc::quotient<{type}>({block.number}, {blocks})"

    @contextmanager
    def _sweep(self, length: Expr, unroll: int = 0) -> Iterator[Sweep]:
        context, col, head = self.context, col_axis(length), self._heads.get(length, "")
        if length in self._resident:
            yield self._resident[length]
            return
        elements = elements_along(context, col, self._vector, self._peeled)
        if not self.schedule.resident:
            unroll = unroll or (_STAGED_UNROLL if self.schedule.staged else self.schedule.unroll)
            with self.streamed(length, elements, self._thread, self._threads, self._vector, unroll, head) as sweep:
                sweep.staged = self._staged
                yield sweep
            return
        needed = ceil_div(self._shape.vectors(self.nest, length), self._threads)
        count = minimum(needed, self.schedule.unroll).constant or self.schedule.unroll
        position = times(f"u * {context.size(self._threads, 'width')} + {self._thread}", self._vector)
        is_whole = length == self._threads * self._vector * count and not self._peeled
        end = "" if is_whole else context.size(length, "length")
        self._resident[length] = Sweep(
            self.scope, Chunks(variable_of(col), count, position + (head and f" - {head}"), end), elements
        )
        yield self._resident[length]

    def _stage(self) -> None:
        """Copies the row to shared memory. A thread reads back only what it copied, so this needs no barrier."""
        context, offset = self.context, ZERO
        slots: dict[Load, str] = {}
        for load, length in self._staged_loads.items():
            type = f"fc::Pack<{load.buffer.dtype.name}, {self._vector}>"
            name = context.name(f"{identifier(load.buffer.name)}_staged")
            self.scope.emit(
                f"auto* const {name} = fc::dynamic_shared<{type}>({context.size(offset, 'offset')}) + threadIdx.x;"
            )
            slots[load] = f"{name}[(turn + u) * {self.schedule.threads}]"
            offset += self._shape.staged_bytes(load, length)
        for length in dict.fromkeys(self._staged_loads.values()):
            with self._sweep(length, unroll=1 if self._peeled else 4) as sweep:
                copied = sweep.stage({load: slot for load, slot in slots.items() if self._staged_loads[load] == length})
            self._staged.update(copied)
        self.scope.emit("fc::cp_async_wait_all();")

    def _fetch_early(self) -> None:
        """Starts the loads of later passes now, so that their latency hides behind the first reduction."""
        for length in self.nest.lengths:
            col = variable_of(col_axis(length))
            with self._sweep(length) as sweep:
                sweep.fetch_selections([one.args[0] for one in self._rounds[0] if one.extent == length])
                needed = postorder(self.nest.stores, sweep.held.__contains__)
                loads = [
                    load
                    for load in needed
                    if isinstance(load, Load)
                    and col in load.axes
                    and ((self.schedule.prefetch and not self._carried) or self.row == 0 or self.row.atom in load.axes)
                    and not values_of([load], Reduction)
                ]
                sweep.fetch(loads)
        for load in values_of(self.nest.stores, Load) if self.schedule.prefetch else ():
            if load.axes == {self.row.atom} and not load.inputs():  # one number for each row, as a backward reads
                self.scope.value(load)

    def _reduce(self, accumulators: dict[Reduction, str], round: int) -> None:
        scope, width, cluster = self.scope, self.block.width, self.block.cluster
        threads = self.context.size(width, "width")
        for name in accumulators.values():
            scope.emit(f"fc::reduce_in_warp({name}, {threads});")
        if cluster != 1:
            blocks = self.context.size(cluster, "blocks_per_row")
            with scope.block("" if cluster.constant else f"if ({blocks} > 1)") as across:
                if not round and not self._carried:
                    across.emit("fc::cluster_wait();")
                turn = " + taken % 2" * bool(self._carried)
                calls = [f"{name}, {self._exchanges[one]}{turn}, {blocks}" for one, name in accumulators.items()]
                receive = "reduce_and_reopen({}, taken)" if self._carried else "reduce_received({})"
                for function in ("broadcast({})", receive):
                    for arguments in calls:
                        across.emit(f"fc::{function.format(arguments)};")
        if not never_negative(WARP - width) and not (cluster != 1 and cluster.constant):
            test = "" if width.constant else f"if ({threads} > 32)"
            with scope.block(test if cluster == 1 else f"else {test}".strip()) as across:
                shared = {name: self.context.name("partials") for name in accumulators.values()}
                for number, ((reduction, name), partials) in enumerate(zip(accumulators.items(), shared.values())):
                    # The barrier of the round between them lets every other round use the same place.
                    slot = self._slots[round % 2, number, accumulator_type(reduction, self.context)]
                    place = f"fc::posting_place<{slot}, {accumulator_type(reduction, self.context)}>()"
                    if self._carried:
                        self._outermost.emit(f"auto* const {partials} = fc::kept_in_register({place});")
                    else:
                        across.emit(f"auto* const {partials} = {place};")
                    across.emit(f"fc::post({name}, {partials});")
                across.emit("fc::barrier();")
                for name, partials in shared.items():
                    across.emit(f"fc::reduce_posted({name}, {partials}, {threads});")
        for reduction, name in accumulators.items():
            stem = f"{identifier(reduction.label or reduction.monoid)}_"
            scope.known[reduction] = Code(scope.declare(reduction.dtype.name, stem, f"{name}.result()"))
            if reduction.monoid == "exp_sum":
                scope.known.setdefault(_peak_of(reduction), Code(f"{name}.peak"))


def _peak_of(reduction: Reduction) -> Reduction:
    return Reduction(reduction.dtype, reduction.args, "max", reduction.axis)


def _without_known_peaks(reductions: Sequence[Reduction]) -> list[Reduction]:
    """A running sum of exponentials has the maximum already."""
    known = {_peak_of(reduction) for reduction in reductions if reduction.monoid == "exp_sum"}
    return [reduction for reduction in reductions if reduction not in known]
