"""The knobs and the code of the column scheduler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from fusecache.codegen.elements import fitted_vector
from fusecache.codegen.invariants import hoisted
from fusecache.codegen.loops import ThreadBlock, elements_along, times
from fusecache.codegen.scope import Code, Scope
from fusecache.codegen.sweep import Chunks, Sweep
from fusecache.ir.expr import ONE, Expr, never_negative
from fusecache.lower.nests import Nest, col_axis
from fusecache.lower.values import Load, Reduction, Value, values_of, variable_of

from ..schedule import VectorSchedule, knob
from .passes import PLAIN_TERMS, Passes


@dataclass(frozen=True)
class ColumnSchedule(VectorSchedule):
    scheduler = "column"
    resident: bool = knob(False, is_optional=True)
    # No knob: a thread has so few terms that its sums need no compensation, which saves a third of its registers.
    is_short: bool = False

    def __str__(self) -> str:
        return super().__str__() + (" short" if self.is_short else "")


class ColumnWriter(Passes):
    def __init__(self, scope: Scope, nest: Nest, block: ThreadBlock, schedule: ColumnSchedule, invariant: bool) -> None:
        super().__init__(scope, nest, block)
        self._schedule, self._is_resident, self._is_invariant = schedule, schedule.resident, invariant
        self._vector = fitted_vector(schedule.vector, [nest.rows, *nest.shape[-1:]])
        self._elements = elements_along(self.context, self.row, self._vector)
        self._of_columns: dict[Value, Code] = {}  # the results, and whatever else does not change along a column
        self._resident: dict[Expr, Sweep] = {}

    def write(self) -> Expr:
        scope, block, vector = self.scope, self.block, self._vector
        position = times(f"{times(block.number, self.context.size(block.width, 'width'))} + threadIdx.x", vector)
        blocks = self.start(position, block.width * vector)
        if self._is_resident:
            self._fetch_columns()
        for reductions in self.nest.reduction_rounds():
            totals = self.accumulators(reductions, f"[{vector}]")
            for length in dict.fromkeys(reduction.extent for reduction in reductions):
                self._accumulate(length, {one: name for one, name in totals.items() if one.extent == length})
            for reduction, name in totals.items():
                if block.height != 1:
                    scope.emit(f"fc::reduce_down_block<{self._schedule.threads}>({name});")
                if self._elements.is_uniform(reduction):
                    scope.known[reduction] = Code(f"{name}[0].result()")
                else:
                    self._of_columns[reduction] = Code(f"{name}[l].result()")
        for length in self.nest.lengths:
            if stores := self.stores(length):
                with self._sweep(length, list(stores)) as sweep:
                    sweep.store(stores)
        if stores := self.stores(ONE):
            Sweep(scope, Chunks(None, 1), self._elements, self._of_columns).store(stores, "threadIdx.y == 0")
        return blocks

    def _fetch_columns(self) -> None:
        for length in self.nest.lengths:
            col, down = variable_of(col_axis(length)), self.context.size(self.block.height, "down")
            chunks = Chunks(
                col, self._schedule.unroll, f"u * {down} + threadIdx.y", self.context.size(length, "length")
            )
            self._resident[length] = Sweep(self.scope, chunks, self._elements)
            loads = (load for load in values_of(self.nest.stores, Load) if {col, self.row.atom} <= load.axes)
            self._resident[length].fetch([load for load in loads if not load.reached(Reduction)])

    @contextmanager
    def _sweep(self, length: Expr, roots: Sequence[Value], is_rest: bool | None = None) -> Iterator[Sweep]:
        self._of_columns |= hoisted(self.scope, roots, variable_of(col_axis(length)), self._elements, self._of_columns)
        down, unroll = self.block.height, self._schedule.unroll
        loop: AbstractContextManager[Sweep]
        if self._is_resident:
            loop = nullcontext(self._resident[length])
        elif is_rest is None:
            loop = self.streamed(length, self._elements, "threadIdx.y", down, 1, unroll)
        else:
            loop = self.stretch(length, self._elements, down, unroll, is_rest)
        with loop as sweep:
            sweep.held.update(self._of_columns)
            yield sweep

    def _accumulate(self, length: Expr, totals: dict[Reduction, str]) -> None:
        is_short = never_negative(self.block.height * PLAIN_TERMS - length) and not self._is_invariant
        excesses = self.excesses(
            () if is_short or self._schedule.is_short or self._is_resident else totals, f"[{self._vector}]"
        )
        operands = [arg for reduction in totals for arg in reduction.args]
        is_arithmetic = self.nest.compares_all_pairs and self._vector > 1 and not self._is_invariant
        has_two_stretches = is_arithmetic and not self._is_resident  # a resident sweep always covers the whole column
        for is_rest in (False, True) if has_two_stretches else (None,):
            with self._sweep(length, operands, is_rest) as sweep:
                parts = self.parts(sweep.outer, excesses, f"[{self._vector}]")
                sweep.accumulate({reduction: f"{name}[l]" for reduction, name in (totals | parts).items()})
                for reduction, part in parts.items():
                    with sweep.outer.unrolled("l", self._vector) as loop:
                        loop.emit(f"fc::add_compensated({totals[reduction]}[l], {excesses[reduction]}[l], {part}[l]);")
