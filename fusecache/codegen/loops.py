"""What the loops of all schedulers use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusecache.ir.expr import ONE, ZERO, Expr
from fusecache.lower.values import Load, Store, extent_of, values_of, variable_of

from .context import Context
from .elements import Elements
from .layout import Layout
from .scope import Scope


class ThreadBlock(NamedTuple):
    """The threads of a block, and its number among those of one nest."""

    width: Expr
    height: Expr
    number: str
    cluster: Expr = ONE  # blocks that work on one row

    @property
    def threads(self) -> Expr:
        return self.width * self.height

    @property
    def thread(self) -> str:
        return "threadIdx.x" if self.height == 1 else "(threadIdx.y * blockDim.x + threadIdx.x)"


def elements_along(context: Context, index: Expr, count: int, peeled: bool = False) -> Elements:
    """Unless it is peeled, the axis must be a whole number of vectors."""
    guards = None if context.layout is Layout.GENERAL else context.guards
    elements = Elements(None if index == 0 else variable_of(index), count, guards, aligned=not peeled)
    elements.guards_indices = context.layout is not Layout.FLAT
    context.require_narrow(extent_of(index))
    if not peeled and not elements.require_multiples([extent_of(index)], count):
        context.guards[False] = None
    return elements


def times(text: str, factor: object) -> str:
    return text if str(factor) == "1" else f"({text}) * {factor}" if "+" in text else f"{text} * {factor}"


def quotient(scope: Scope, dividend: str, divisor: Expr) -> str:
    if divisor.constant is None:
        return f"fc::quotient({dividend}, {scope.context.divisor(divisor)})"
    return f"fc::quotient<i32>({dividend}, {divisor})"


def end_of(context: Context, extent: Expr, reach: Expr, stem: str) -> str:
    """What to test positions against, or "" if `extent` is a whole number of `reach`."""
    return "" if extent % reach == 0 else context.size(extent, stem)


def peeled_head(scope: Scope, stores: Sequence[Store], col: Expr, vector: int) -> str:
    """How far before the row its first vector starts, so that its main access is aligned. "" for not at all.

    A store comes first, since a load at another alignment can still be made of whole vectors.
    """
    accesses: list[Load | Store] = [*stores, *values_of(stores, Load)]
    for access in sorted(accesses, key=lambda access: -len(access.axes)):
        start = scope.context.offset(access) - col
        if variable_of(col) not in start.variables and not any(variable.source for variable in start.variables):
            address = scope.address(access, start.substitute({variable_of(col): ZERO}))
            return scope.declare(scope.context.index_type, "head", f"fc::misalignment<{vector}>({address})")
    return ""
