"""The scales that a product of fp8 operands has for each block of K."""

from __future__ import annotations

from fusecache.codegen.scope import Scope
from fusecache.ir.expr import Expr, ceil_div, lift
from fusecache.ir.graph import SCALE_BLOCK
from fusecache.lower.collective import along
from fusecache.lower.values import Dot, Load, extent_of, substitute, values_of, variable_of


def scale_at(scope: Scope, dot: Dot, side: int, line: str, k: str) -> str:
    """Of the left or the right operand. A line past the end takes the last one's."""
    context, scale, outer = scope.context, dot.scales[side], dot.index[1 + side]
    context.strided.update((load.buffer, None) for load in values_of([scale], Load))
    last = context.size(extent_of(outer) - 1, "last")
    own = scope.declare(context.index_type, "line", f"fc::minimum<{context.index_type}>({line}, {last})")
    return scope.with_axes({variable_of(outer): own, variable_of(dot.axis): f"({k})"}).value(scale).text


def has_blocks_of_columns(dot: Dot) -> bool:
    """Whether each aligned run of `SCALE_BLOCK` columns shares its scale."""
    n: Expr = dot.index[2]
    block, within = along("block", ceil_div(extent_of(n), SCALE_BLOCK)), along("within", lift(SCALE_BLOCK))
    (scale,) = substitute(dot.scales[1:], {variable_of(n): block * SCALE_BLOCK + within})
    return variable_of(within) not in scale.axes
