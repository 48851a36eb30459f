"""What the two schedulers on tensor cores share. A block takes a tile of rows, and walks the keys that they may see."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Code, Scope
from fusecache.codegen.sweep import store_element
from fusecache.core.formula import MULTIPROCESSORS, Formula
from fusecache.ir.attention import KEYS_IN_A_CHUNK
from fusecache.ir.expr import Expr, ceil_div, lift, maximum, minimum, size
from fusecache.lower.values import Store, Value, variable_of

from ..schedule import STAGES, TILE_COLUMNS, TILE_ROWS, Schedule, knob
from ..tensor_cores.epilogue import SLAB, Epilogue, Fragments
from ..tensor_cores.filling import Filler
from ..tensor_cores.operands import LINE_BYTES, Operand
from .problem import AttentionScheduler
from .rows import write_row

PANEL = 64  # elements of a head, in a line of shared memory
_HEADS = (64, 128, 256)
WIDTHS = (32, 64, 80, 96, 128, 160, 192, 256)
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
    def operands(self) -> tuple[Operand, ...]:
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
        return max(-(-depth // 16) * 16, 16), next(one for one in WIDTHS if one >= width)

    def staged(self, schedule: TileSchedule) -> Sequence[Operand]:
        """The keys and the values as shared memory has them."""
        return self.operands[1:3]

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

    def batches_together(self) -> Expr:
        """The most whose tiles take turns. Their keys and values stay in the L2 cache."""
        own_bytes = self.keys * (self.depth + self.width) * 2
        return maximum(lift(self.chip.l2_bytes // 3) // maximum(own_bytes, 1), 1)

    def tile_of(self, rank: str, schedule: T, scope: Scope) -> str:
        """The tile of rows that has this rank, from the least work under a causal mask to the most."""
        return rank

    def open_tile(self, scope: Scope, schedule: T, number: str) -> tuple[str, str]:
        """Declares `batch` and `m0`, and gives the first and the last row."""
        context = scope.context
        context.require_narrow(self.tile_count(schedule) * 2 + self.rows)
        groups = maximum(ceil_div(self.batches, self.batches_together()), 1)
        sizes = {
            "batches": self.batches,
            "down": ceil_div(self.rows, schedule.tile_m),
            "together": ceil_div(self.batches, groups),
        }
        arguments = ", ".join(context.size(size, name) for name, size in sizes.items())
        scope.emit(f"const fc::Work work = fc::work_of({number}, {arguments});")
        scope.emit(
            f"const i32 batch = work.batch, m0 = {self.tile_of('work.tile', schedule, scope)} * {schedule.tile_m};"
        )
        scope.axes[variable_of(self.axes.batch)] = "batch"
        return "m0", f"fc::minimum<i32>(m0 + {schedule.tile_m}, {context.size(self.rows, 'rows')}) - 1"

    def blocks(self, schedule: T) -> Expr:
        """Where they are persistent."""
        return minimum(self.tile_count(schedule), size(MULTIPROCESSORS))

    @contextmanager
    def each_tile(self, scope: Scope, schedule: T, block: ThreadBlock) -> Iterator[tuple[Scope, tuple[str, str]]]:
        """The loop of a persistent block, with what `open_tile` gives."""
        count = scope.context.size(self.tile_count(schedule), "count")
        number = f"fc::number_in(wave, {block.number}, {scope.context.size(self.blocks(schedule), 'blocks')})"
        with scope.block(f"for (i32 wave = 0; {number} < {count}; ++wave)", pragma="unroll 1") as tile:
            yield tile, self.open_tile(tile, schedule, number)

    @contextmanager
    def warpgroups(
        self, scope: Scope, schedule: T, block: ThreadBlock
    ) -> Iterator[tuple[Scope, tuple[str, str], Scope]]:
        """On Hopper, once `pipe` is declared: the producer's loop over tiles, its rows, and the consumers' loop."""
        scope.context.fewest_blocks = 1  # or registers cannot pass between warps
        if schedule.pdl:
            scope.emit("fc::grid_dependency_sync();")
        # The inner block is added first, and both after what they leave to this scope.
        with scope.block("else") as consumer, scope.block("if (pipe.is_producer())") as producer:
            producer.emit("pipe.start_producer();")
            consumer.emit("pipe.start_consumer();")
            with (
                self.each_tile(producer, schedule, block) as produced,
                self.each_tile(consumer, schedule, block) as own,
            ):
                yield *produced, own[0]
            producer.emit("fc::cp_async_wait_all();")

    def rows_again(self, scope: Scope, top: str, rows: str) -> AbstractContextManager[Scope]:
        """A loop over the warp's 16 rows, for the general code."""
        loop = f"for (i32 m = {top}; m < fc::minimum<i32>({top} + 16, {rows}); ++m)"
        return scope.block(loop, scope.child({variable_of(self.axes.row): "m"}), "unroll 1")

    def value_filler(self, scope: Scope, schedule: T, threads: int, tiles: str, tile: str, side: int = 1) -> Filler:
        """It puts zeros for the keys that no row sees, whose values may be NaN. Side 0 is the keys themselves."""
        filler = Filler(scope, self.staged(schedule)[side], f"{tile}.first", schedule.tile_n, threads)
        filler.zero_unless([scope.declare("bool", "shows", f"{tiles}.shows({tile}, {line})") for line in filler.lines])
        return filler

    def write_results(self, scope: Scope, schedule: T, top: str) -> None:
        """From `acc` and `softmax`, for the 16 rows from `top` on."""
        rows = scope.context.size(self.rows, "rows")
        scope.emit("fc::Logsumexp<f32> logsumexp[2];")
        with scope.block("else") as again, scope.block("if (softmax.finish(acc[0], logsumexp))") as sound:
            self._write_epilogue(sound, schedule, top, rows)
            with self.rows_again(again, top, rows) as one:
                write_row(one, self)

    def _write_epilogue(self, scope: Scope, schedule: T, top: str, rows: str) -> None:
        sums = [value for field, value in self.fields.items() if field == "out"]
        by_row: dict[Value, str] = {
            value: f"logsumexp[half].{field}" for field, value in self.fields.items() if field != "out"
        }
        if stores := self.stores(by_row=False):
            self.write_sums(scope, stores, sums, (self.axes.column, self.padded(schedule)[1]), top, by_row)
        half = scope.child({variable_of(self.axes.row): "m"}, f"m < {rows} && threadIdx.x % 4 == 0")
        half.known |= {value: Code(text) for value, text in by_row.items()}
        if stores := self.stores(by_row=True):
            with scope.unrolled("half", 2, half):
                half.emit(f"const i32 m = {top} + half * 8 + threadIdx.x % 32 / 4;")
                for store in stores:
                    store_element(half, store)

    def write_sums(
        self,
        scope: Scope,
        stores: list[Store],
        sums: Sequence[Value],
        columns: tuple[Expr, int],
        top: str,
        by_row: dict[Value, str],
    ) -> None:
        """From `acc`. `columns` is the axis along its rows, and how many it holds of each."""
        (column, width), rows = columns, scope.context.size(self.rows, "rows")
        epilogue = Epilogue(scope, stores, sums, Fragments((self.axes.row, column), top, "0", 1, 16, width, rows), True)
        epilogue.by_row = by_row
        senders = ((store, epilogue.by_quads(store)) for store in stores if width % SLAB == 0)
        epilogue.write({store: sender for store, sender in senders if sender})
