"""Products in which all threads of a block load a tile, and then all multiply it."""

from __future__ import annotations

from fusecache.ir.expr import Expr, product
from fusecache.lower.nests import Nest
from fusecache.lower.values import extent_of, variable_of
from fusecache.schedule import Schedule
from fusecache.schedule.products import fma, mma
from fusecache.schedule.products.common import Operand, depth_of, narrow_dtype, operands, tile_counts

from ..loops.common import Block
from ..scope import Scope, literal
from .epilogue import Epilogue, Fragments
from .matrices import operand_matrix

_BAND_ROWS = 2048  # tiles go down bands of this height, so that those in progress share operands in the L2 cache


def open_tile(
    scope: Scope, nest: Nest, number: str, counts: tuple[Expr, ...], height: int, width: int, below: str = ""
) -> None:
    """Defines `batch`, and the tile's first row `m0` and column `n0`."""
    context, type = scope.context, scope.context.index_type
    down, across = context.size(counts[1], "tiles_down"), context.size(counts[2], "tiles_across")
    for extent in (product(counts), *nest.shape):
        context.require_narrow(extent)
    place = scope.declare("auto", "place", f"fc::place_of<{_BAND_ROWS // height}, {type}>({number}, {down}, {across})")
    scope.emit(
        f"const {type} batch = {place}.batch, m0 = {place}.row * {height}{below}, n0 = {place}.column * {width};"
    )
    scope.axes[variable_of(nest.dots[0].index[0])] = "batch"


def tiled(scope: Scope, nest: Nest, schedule: Schedule, block: Block) -> Expr:
    context, counts = scope.context, tile_counts(nest, schedule.height, schedule.width)
    open_tile(scope, nest, block.number, counts, schedule.height, schedule.width)
    everything, (down, across) = operands(nest, schedule.turned), mma.warps(schedule)
    is_scalar = schedule.scheduler == fma.NAME
    dtype = nest.dots[0].dtype if is_scalar else narrow_dtype(nest)
    assert dtype is not None
    settings = [dtype.name, schedule.height, schedule.width, len(nest.dots)]
    settings += [everything[0].is_transposed, everything[1].is_transposed, down, across]
    settings += [] if is_scalar else [mma.stages(nest, schedule)]
    scope.emit(f"fc::{'Scalar' if is_scalar else 'Tensor'}Tile<{', '.join(map(str, settings)).lower()}> tile;")
    blocks, width = schedule.height // down // 16, schedule.width // across
    scope.emit(f"{nest.dots[0].dtype.name} sums[{blocks}][{width * len(nest.dots) // 2}] = {{}};")
    depth = context.size(depth_of(nest), "depth")
    header = f"tile.multiply<{context.index_type}>(sums, {depth}, [&](int stage, {context.index_type} k0)"
    with scope.block(header, Scope(context, scope)) as loads:
        for number, operand in enumerate(everything):
            first = "n0" if number else "m0"
            if schedule.vector > 1:
                _copy(loads, number, operand, first)
            else:
                _read(loads, number, operand, first, as_value=is_scalar)
    scope.lines[-1] += ");"
    row, column = "m0 + tile.warp_row()", "n0 + tile.warp_column()"
    Epilogue(scope, nest, Fragments(row, column, blocks, 16, width), not schedule.peel and not is_scalar).write()
    return product(counts)


def _copy(scope: Scope, number: int, operand: Operand, first: str) -> None:
    context = scope.context
    if matrix := operand_matrix(context, *operand):
        corner = scope.address(operand.load, matrix.corner)
        sizes = [context.size(extent_of(axis), "extent") for axis in (operand.across, operand.depth)]
        pitch = context.size(matrix.dims[1].stride, "pitch", "i64")
        scope.emit(f"tile.copy<{number}>(stage, {corner}, {pitch}, {first}, {sizes[0]}, k0, {sizes[1]});")


def _read(scope: Scope, number: int, operand: Operand, first: str, as_value: bool) -> None:
    """Gives the tile each element's value, or else its address. Addresses make `mma` faster, and `fma` slower."""
    context, load, name = scope.context, operand.load, variable_of(operand.across).name
    inner = Scope(context, scope, {variable_of(operand.across): name, variable_of(operand.depth): "k"})
    with scope.block(f"tile.fill<{number}>([&](int line, int step)", inner):
        inner.emit(f"const {context.index_type} {name} = {first} + line, k = k0 + step;")
        ends = [context.size(extent_of(axis), "extent") for axis in (operand.across, operand.depth)]
        address = inner.address(load)
        element = f"fc::load({address}) : {literal(0, load.dtype).text}" if as_value else f"{address} : nullptr"
        inner.emit(f"return {name} < {ends[0]} && k < {ends[1]} ? {element};")
    scope.lines[-1] += ");"
