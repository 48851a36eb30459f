"""What the two schedulers on tensor cores share."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from fusecache.codegen.scope import Scope
from fusecache.ir.expr import Expr, ceil_div, maximum

from ...schedule import Option
from ...tensor_cores.filling import Filler
from ...tensor_cores.operands import LINE_BYTES, Operand, Route
from ..tiles import WIDTHS, T, TileSchedule, TileScheduler
from .factors import Factors
from .problem import Side, sides_of
from .rows import write_row

THREADS = 128  # that fill shared memory
_MOST_REGISTERS = 192  # of a thread, for its sums and its share of both products
_FEWEST_TOGETHER = 32


class BackwardScheduler(TileScheduler[T]):
    def choices(self, head: int) -> list[T]:
        """For heads up to this size, the best first."""
        raise NotImplementedError

    @functools.cached_property
    def sides(self) -> list[Side]:
        return sides_of(self.nest)

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return (*super().operands, Operand(self.sides[1].kept, self.axes.row, self.axes.column, False))

    def factors(self, schedule: T) -> Factors:
        return Factors(self.sides, self.visible, self.axes, schedule.tile_n)

    def refusal(self) -> str:
        if reason := super().refusal():
            return reason
        return "an operand has to be computed" * any(one.route is Route.COMPUTED for one in self.operands)

    def padded(self, schedule: TileSchedule) -> tuple[int, int]:
        depth, width = super().padded(schedule)
        return next(one for one in WIDTHS if one >= depth), width

    def query_panels(self, schedule: T) -> int:
        return sum(self.panels(schedule))

    def stage_bytes(self, schedule: T) -> int:
        return schedule.tile_n * (sum(self.panels(schedule)) * LINE_BYTES + 4 * len(self.factors(schedule).by_key))

    def objection(self, schedule: T) -> str:
        sums = sum(width // 2 for width, side in zip(self.padded(schedule), self.sides) if side.result)
        fits = sums + schedule.tile_n <= _MOST_REGISTERS
        return super().objection(schedule) if fits else "the tile would not fit in the registers"

    def defaults(self, peel: bool) -> list[Option]:
        usable = ([one for one in self.choices(head) if not self.objection(one)] for head in self.heads)
        return [Option(own[0]) for own in usable if own]

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[T]:
        head = next((one for one in self.heads if one >= max(self.depth.at(sizes), self.width.at(sizes))), 0)
        return [one for one in self.choices(head) if not self.objection(one)]

    @property
    def _walks_queries(self) -> bool:
        return "q" not in self.fields

    def batches_together(self) -> Expr:
        """Tiles of keys are few and long. They share the blocks evenly only if many are sorted by their work."""
        return maximum(super().batches_together(), _FEWEST_TOGETHER if self._walks_queries else 1)

    def tile_of(self, rank: str, schedule: T, scope: Scope) -> str:
        last = ceil_div(self.rows, schedule.tile_m) - 1
        return f"({scope.context.size(last, 'last_tile')} - {rank})" if self._walks_queries else rank

    def shape(self, schedule: T, stages: int) -> str:
        """An `fc::BackwardShape`."""
        sizes = (*self.padded(schedule), schedule.tile_m, schedule.tile_n, stages, len(self.factors(schedule).by_key))
        uses = (self.sides[1].scores, *(side.result for side in self.sides))
        parts = (self.operands[0].dtype, *sizes, *(str(bool(one)).lower() for one in uses))
        return f"fc::BackwardShape<{', '.join(map(str, parts))}>"

    def _panels_of(self, schedule: T, side: int) -> list[tuple[int, int]]:
        """Each by its number in the operand, and in shared memory."""
        counts = self.panels(schedule)
        is_read = not side or self.sides[side].scores or self.sides[side].result
        return [(panel, side * counts[0] + panel) for panel in range(counts[side] if is_read else 0)]

    def fill_rows(self, scope: Scope, schedule: T) -> None:
        for side in range(2 if self.sides[1].scores else 1):
            with scope.block("") as own:
                filler = Filler(own, self.operands[3 * side], "m0", schedule.tile_m, THREADS)
                for panel, place in self._panels_of(schedule, side):
                    filler.copy(own, str(panel), f"pipe.row_lines({place})")

    def write_fill(self, scope: Scope, schedule: T, tiles: str) -> None:
        """Declares `fill`, which puts a tile of keys into a stage."""
        factors = self.factors(schedule)
        with scope.block("const auto fill = [&](const fc::KeyTile<i32>& tile, int stage)", trailer=";") as fill:
            by_key = factors.load_by_key(fill, "tile.first") if factors.by_key else []
            self.load_keys(fill, schedule, tiles)
            factors.store_by_key(fill, by_key, "pipe.by_key(stage)")

    def load_keys(self, scope: Scope, schedule: T, tiles: str) -> None:
        """Starts both sides of `tile` on their way to `stage`."""
        for number, side in enumerate(self.sides):
            with scope.block("") as own:
                if side.result:
                    filler = self.value_filler(own, schedule, THREADS, tiles, "tile", number)
                else:
                    filler = Filler(own, self.operands[1 + number], "tile.first", schedule.tile_n, THREADS)
                for panel, place in self._panels_of(schedule, number):
                    filler.copy(own, str(panel), f"pipe.key_lines(stage, {place})")

    def open_sums(self, scope: Scope, schedule: T) -> str:
        """Declares `sums`, `weigh` and `make_factors`, and gives the warp's first row."""
        top = scope.declare("i32", "warp_row", "m0 + threadIdx.x / 32 * 16")
        self.factors(schedule).write(scope, top)
        scope.emit("decltype(pipe)::Sums sums = {};")
        return top

    def write_results(self, scope: Scope, schedule: T, top: str) -> None:
        """A hidden key's NaN may have met a factor of 0. The general code then does the warp's queries again."""
        rows = scope.context.size(self.rows, "rows")
        if self._walks_queries:
            self._write_sums(scope, schedule, top, rows)
            return
        with scope.block("else") as sound, scope.block("if (fc::ballot(fc::times_zero(sums.first[0]) != 0))") as again:
            with self.rows_again(again, top, rows) as one:
                write_row(one, self)
            self._write_sums(sound, schedule, top, rows)

    def _write_sums(self, scope: Scope, schedule: T, top: str, rows: str) -> None:
        for side, name, width in zip(self.sides, ("first", "second"), self.padded(schedule)):
            if side.result:
                with scope.block(f"if ({top} < {rows})") as own:
                    own.emit(f"auto& acc = sums.{name};")
                    self.write_sums(own, side.stores, [side.result], (side.axis, width), top, {})
