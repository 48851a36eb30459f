"""What the two schedulers on tensor cores share. A block takes a tile of rows, and walks the keys that they may see."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from fusecache.codegen.elements import access_width
from fusecache.codegen.loops import elements_along
from fusecache.codegen.scope import Code, Scope
from fusecache.codegen.sweep import store_element
from fusecache.core.formula import Formula
from fusecache.ir.attention import KEYS_IN_A_CHUNK
from fusecache.ir.expr import Expr, ceil_div, lift, maximum
from fusecache.lower.values import Store, Value, variable_of

from ..schedule import STAGES, TILE_COLUMNS, TILE_ROWS, Schedule, knob
from ..tensor_cores.epilogue import SLAB, Epilogue, Fragments, Sender
from ..tensor_cores.filling import Filler
from ..tensor_cores.operands import LINE_BYTES, Operand
from .problem import AttentionScheduler
from .rows import write_row

PANEL = 64  # elements of a head, in a line of shared memory
_HEADS = (64, 128, 256)
_WIDTHS = (32, 64, 80, 96, 128, 160, 192, 256)
_VECTOR = 8


@dataclass(frozen=True)
class TileSchedule(Schedule):
    tile_m: int = knob(64, TILE_ROWS)  # rows: queries, times the heads that share their keys
    tile_n: int = knob(64, TILE_COLUMNS)  # keys
    stages: int = knob(2, STAGES)  # the most tiles of keys that are in shared memory, or on their way
    head: int = knob(0, (0, *_HEADS))  # the largest head size that it takes, where the build does not know it


T = TypeVar("T", bound=TileSchedule)


class TileScheduler(AttentionScheduler[T]):
    pins_must_hold = True

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        _, row, key, depth, column = self.axes
        return (
            Operand(self.q, row, depth, False),
            Operand(self.k, key, depth, False),
            Operand(self.v, key, column, False),
        )

    def refusal(self) -> str:
        dtypes = {operand.dtype for operand in self.operands}
        if len(dtypes) > 1 or not all(dtype.is_narrow and dtype.size == 2 for dtype in dtypes):
            return "tensor cores need queries, keys and values in f16 or bf16"
        if any((size.constant or 0) > _HEADS[-1] or (size % _VECTOR).constant for size in (self.depth, self.width)):
            return f"tensor cores need head sizes that are multiples of {_VECTOR}, up to {_HEADS[-1]}"
        return "" if all(operand.packing for operand in self.operands) else "an operand cannot be read as vectors"

    @property
    def heads(self) -> tuple[int, ...]:
        """The values of `head` that get code."""
        return _HEADS if self.depth.constant is None or self.width.constant is None else (0,)

    def padded(self, schedule: TileSchedule) -> tuple[int, int]:
        """The depth and the width that it multiplies."""
        depth, width = (size.constant or schedule.head for size in (self.depth, self.width))
        return max(-(-depth // 16) * 16, 16), next(one for one in _WIDTHS if one >= width)

    def staged(self, schedule: TileSchedule) -> Sequence[Operand]:
        """The keys and the values as shared memory has them."""
        return self.operands[1:]

    def panels(self, schedule: TileSchedule) -> tuple[int, int]:
        """The lines of shared memory that a key takes, and a value."""
        depth, width = (-(-size * self.staged(schedule)[0].dtype.size // LINE_BYTES) for size in self.padded(schedule))
        return depth, width

    def query_panels(self, schedule: T) -> int:
        return -(-self.padded(schedule)[0] // PANEL)

    def query_bytes(self, schedule: T) -> int:
        return self.query_panels(schedule) * schedule.tile_m * LINE_BYTES

    def stage_bytes(self, schedule: T) -> int:
        return sum(self.panels(schedule)) * schedule.tile_n * LINE_BYTES

    def needs(self, schedule: T) -> list[Formula]:
        sizes = self.depth, self.width
        fits: list[Formula] = [("le", size.formula(), most) for size, most in zip(sizes, self.padded(schedule))]
        return [*fits, *(("ge", size.formula(), 1) for size in (*sizes, self.keys))]

    def objection(self, schedule: T) -> str:
        if schedule.head not in self.heads:
            return "head must be 64, 128 or 256 where a head size is not fixed, and else 0"
        return "" if KEYS_IN_A_CHUNK % schedule.tile_n == 0 else f"tile_n must divide {KEYS_IN_A_CHUNK}"

    def tile_count(self, schedule: T) -> Expr:
        return self.batches * ceil_div(self.rows, schedule.tile_m)

    def open_tile(self, scope: Scope, schedule: T, number: str) -> tuple[str, str]:
        """Declares `batch` and `m0`, and gives the first and the last row."""
        context, own_bytes = scope.context, self.keys * (self.depth + self.width) * 2
        context.require_narrow(self.tile_count(schedule) * 2 + self.rows)
        groups = maximum(ceil_div(self.batches, maximum(lift(self.chip.l2_bytes // 3) // maximum(own_bytes, 1), 1)), 1)
        sizes = {
            "batches": self.batches,
            "down": ceil_div(self.rows, schedule.tile_m),
            "together": ceil_div(self.batches, groups),
        }
        arguments = ", ".join(context.size(size, name) for name, size in sizes.items())
        scope.emit(f"const fc::Work work = fc::work_of({number}, {arguments});")
        scope.emit(f"const i32 batch = work.batch, m0 = work.tile * {schedule.tile_m};")
        scope.axes[variable_of(self.axes.batch)] = "batch"
        return "m0", f"fc::minimum<i32>(m0 + {schedule.tile_m}, {context.size(self.rows, 'rows')}) - 1"

    def value_filler(self, scope: Scope, schedule: T, threads: int, tiles: str, tile: str) -> Filler:
        """It puts zeros for the keys that no row sees, whose values may be NaN."""
        filler = Filler(scope, self.staged(schedule)[1], f"{tile}.first", schedule.tile_n, threads)
        filler.zero_unless([scope.declare("bool", "shows", f"{tiles}.shows({tile}, {line})") for line in filler.lines])
        return filler

    def write_results(self, scope: Scope, schedule: T, top: str) -> None:
        """From `acc` and `softmax`, for the 16 rows from `top` on."""
        rows, row = scope.context.size(self.rows, "rows"), variable_of(self.axes.row)
        scope.emit("fc::Logsumexp<f32> logsumexp[2];")
        with scope.block("else") as again, scope.block("if (softmax.finish(acc[0], logsumexp))") as sound:
            self._write_epilogue(sound, schedule, top, rows)
            loop = f"for (i32 m = {top}; m < fc::minimum<i32>({top} + 16, {rows}); ++m)"
            with again.block(loop, again.child({row: "m"}), "unroll 1") as one:
                write_row(one, self)

    def _write_epilogue(self, scope: Scope, schedule: T, top: str, rows: str) -> None:
        sums = [value for field, value in self.fields.items() if field == "out"]
        by_row: dict[Value, str] = {
            value: f"logsumexp[half].{field}" for field, value in self.fields.items() if field != "out"
        }
        width = self.padded(schedule)[1]
        if stores := self.stores(by_row=False):
            fragments = Fragments((self.axes.row, self.axes.column), top, "0", 1, 16, width, rows)
            epilogue = Epilogue(scope, stores, sums, fragments, pairs=True)
            epilogue.by_row = by_row
            senders = {
                store: sender for store in stores if width % SLAB == 0 and (sender := self._sender(scope, store))
            }
            epilogue.write(senders)
        half = scope.child({variable_of(self.axes.row): "m"}, f"m < {rows} && threadIdx.x % 4 == 0")
        half.known |= {value: Code(text) for value, text in by_row.items()}
        if stores := self.stores(by_row=True):
            with scope.unrolled("half", 2, half):
                half.emit(f"const i32 m = {top} + half * 8 + threadIdx.x % 32 / 4;")
                for store in stores:
                    store_element(half, store)

    def _sender(self, scope: Scope, store: Store) -> Sender | None:
        """For a plain store of 16 bits, which can go in whole vectors."""
        context, dtype, (_, row, _, _, column) = scope.context, store.buffer.dtype, self.axes
        if len(store.inputs()) > 1 or store.scatters or store.combine or not dtype.is_narrow or dtype.size != 2:
            return None
        elements, offset = elements_along(context, column, _VECTOR), context.offset(store)
        if elements.step(offset) != 1 or access_width(context, store, offset, elements, _VECTOR) != _VECTOR:
            return None

        def send(slab: Scope, values: str, top: str, left: str) -> None:
            header = f"fc::store_by_quads<{dtype.name}>({values}, [&](int down, int across, const u32* words)"
            with slab.block(header, slab.child({variable_of(row): "m", variable_of(column): "n"}), trailer=");") as one:
                one.emit(f"const i32 m = {top} + down, n = {left} + across;")
                is_inside = f"m < {context.size(self.rows, 'rows')} && n < {context.size(self.width, 'columns')}"
                one.emit(f"fc::write<16>({one.address(store)}, words);", is_inside)

        return send
