"""The two roles of a `wgmma` kernel's threads. fc::Pipeline has how they wait for each other."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from fusecache.ir.expr import Expr, ceil_div, product
from fusecache.lower.matrices import runs_along
from fusecache.lower.nests import Nest
from fusecache.lower.repack import ALIGNED_ELEMENTS
from fusecache.lower.values import Store
from fusecache.schedule import Schedule
from fusecache.schedule.products import wgmma
from fusecache.schedule.products.common import DEPTH, depth_of, narrow_dtype, operands

from ..loops.common import Block
from ..scope import Scope
from .epilogue import SLAB, Epilogue, Fragments, Sender
from .matrices import Matrix, as_matrix, operand_matrix
from .tiled import open_tile

_REGISTERS_FOR_DATA = 176  # of the 232 of a thread that multiplies
_WARP_ROWS = 16


def pipelined(scope: Scope, nest: Nest, schedule: Schedule, block: Block) -> Expr:
    context, dtype = scope.context, narrow_dtype(nest)
    left, right = operands(nest, schedule.turned)[:2]
    assert dtype is not None
    context.fewest_blocks = 1 if wgmma.warpgroups(schedule) == 2 else 0  # or registers cannot pass between warps
    settings = [dtype.name, schedule.height, schedule.width, len(nest.dots), left.is_transposed, right.is_transposed]
    settings += [wgmma.stages(nest, schedule), schedule.cluster, schedule.pingpong]
    steps, splits = context.size(ceil_div(depth_of(nest), DEPTH), "steps"), wgmma.splits(nest, schedule)
    template = ", ".join(map(str, settings)).lower()
    start = len(scope.lines)
    scope.emit(f"fc::Pipeline<{template}> pipe({steps}, {context.size(splits, 'splits')});")
    if schedule.overlap:
        scope.emit("fc::await_previous_kernel();")
    # The inner block is added first, and both after what they leave to this scope.
    with (
        scope.block("else", Scope(context, scope)) as multiplier,
        scope.block("if (pipe.is_loader())", Scope(context, scope)) as loader,
    ):
        _load(loader, nest, schedule)
        _multiply(multiplier, nest, schedule)
    maps = [parameter.name for parameter in context.parameters.values() if parameter.description[0] == "tensor_map"]
    scope.lines[start:start] = [f"if (threadIdx.x == 32) fc::prefetch_map({name});" for name in maps]
    return wgmma.clusters(nest, schedule) * block.cluster


@contextmanager
def _each_tile(scope: Scope, nest: Nest, schedule: Schedule, first: str, turns: int = 1) -> Iterator[Scope]:
    context, counts = scope.context, wgmma.tile_counts(nest, schedule)
    end, step = (
        context.size(product(counts), "tiles"),
        context.size(wgmma.clusters(nest, schedule) * turns, "tile_step"),
    )
    with scope.block(f"for (i32 tile = {first}; tile < {end}; tile += {step})", Scope(context, scope)) as inner:
        below = f" + pipe.rank() * {schedule.height}" * (schedule.cluster > 1)
        open_tile(inner, nest, "tile", counts, schedule.height * schedule.cluster, schedule.width, below)
        yield inner


def _coordinates(scope: Scope, matrix: Matrix) -> str:
    return "".join(f", {scope.index(dim.coordinate).text}" for dim in matrix.dims[2:])


def _load(scope: Scope, nest: Nest, schedule: Schedule) -> None:
    context = scope.context
    scope.emit("pipe.start_loading();")
    with (
        scope.block("if (pipe.is_first_loader())", Scope(context, scope)) as one,
        _each_tile(one, nest, schedule, "pipe.first_tile()") as tile,
        tile.block("for (int step = pipe.first_step; step < pipe.end_step; ++step)", Scope(context, tile)) as step,
    ):
        step.emit("pipe.reserve_stage();")
        for number, operand in enumerate(operands(nest, schedule.turned)):
            if matrix := operand_matrix(context, *operand):
                sharers, side = (schedule.cluster, schedule.width) if number else (1, schedule.height)
                box = (DEPTH, (DEPTH if operand.is_transposed else side) // sharers)
                call, first = (f"load_right<{number - 1}>", "n0") if number else ("load_left", "m0")
                step.emit(f"pipe.{call}({matrix.tensor_map(context, box)}, {first}, step{_coordinates(tile, matrix)});")
        step.emit("pipe.advance();")
    scope.emit("pipe.finish_loading();")


def _multiply(scope: Scope, nest: Nest, schedule: Schedule) -> None:
    context, blocks = scope.context, wgmma.row_blocks(schedule)
    scope.emit("pipe.start_multiplying();")
    first = "pipe.first_tile()"
    if schedule.pingpong:
        first += f" + pipe.warpgroup() * {context.size(wgmma.clusters(nest, schedule), 'tile_step')}"
    with _each_tile(scope, nest, schedule, first, 1 + schedule.pingpong) as tile:
        top = tile.declare("i32", "warp_row", "m0 + pipe.warp_row()")
        epilogue = Epilogue(tile, nest, Fragments(top, "n0", blocks, 64, schedule.width), not schedule.peel)
        epilogue.fetch_early(_REGISTERS_FOR_DATA - wgmma.sums(nest, schedule))
        tile.emit(f"f32 sums[{blocks}][{wgmma.sums(nest, schedule) // blocks}];")
        tile.emit("pipe.multiply(sums);")
        has_rows = f"{top} < {context.size(nest.shape[1], 'rows')}"
        if wgmma.splits(nest, schedule) != 1:
            has_rows = f"pipe.gather(sums, {has_rows})"
        tile.emit("continue;", f"!({has_rows})")
        epilogue.write(_senders(tile, nest, schedule))
    scope.emit("pipe.finish_multiplying();")


def _senders(scope: Scope, nest: Nest, schedule: Schedule) -> dict[Store, Sender]:
    """Each plain store of 16 bits goes through shared memory, to the copy engine unless the schedule peels."""
    context, (_, m, n) = scope.context, nest.dots[0].index

    def send(matrix: Matrix, slab: Scope, values: str, row: str, column: str) -> None:
        arguments = f"{matrix.tensor_map(context, (SLAB, _WARP_ROWS))}, {values}, {column}, {row}"
        slab.emit(f"pipe.store<{matrix.access.buffer.dtype.name}>({arguments}{_coordinates(scope, matrix)});")

    def send_rows(matrix: Matrix, slab: Scope, values: str, row: str, column: str) -> None:
        corner = scope.address(matrix.access, matrix.corner)
        pitch, rows, columns = context.size(matrix.dims[1].stride, "pitch", "i64"), *map(context.size, nest.shape[1:])
        place = f"{corner} + {row} * {pitch} + {column}, {pitch}"
        slab.emit(f"pipe.store_rows({place}, {values}, {rows} - {row}, {columns} - {column});")

    senders: dict[Store, Sender] = {}
    takes_any_rows = schedule.peel and schedule.height == 64  # a sender needs them evenly spaced
    for store in () if takes_any_rows or schedule.width % SLAB else nest.stores:
        is_plain = len(store.args) == 1 and not store.scatters and not store.combine
        is_narrow = store.buffer.dtype.is_narrow and store.buffer.dtype.size == 2
        if is_plain and is_narrow and runs_along(store, n) and (matrix := as_matrix(store, n, m, not schedule.peel)):
            context.guards.update(dict.fromkeys(matrix.guards))
            if not schedule.peel:  # on an H100 the copy engine does not stop at an edge that lies within 16 bytes
                context.guards[("eq", (nest.shape[2] % ALIGNED_ELEMENTS).formula(), 0)] = None
            senders[store] = functools.partial(send_rows if schedule.peel else send, matrix)
    return senders
