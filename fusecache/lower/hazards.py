"""Whether a store can change what another thread has yet to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusecache.ir.expr import Expr, Var, bound, never_negative
from fusecache.ir.graph import Buffer

from .nests import Nest, Output, row_axis
from .values import Load, Reduction, Value, values_of


class Read(NamedTuple):
    load: Load
    nest: Nest
    output: Output  # the store that needs it
    in_reduction: bool  # it is done before the row's threads meet, and so before any store of that row


def reads_in(nest: Nest) -> Iterator[Read]:
    for output in nest.outputs:
        reductions: Sequence[Value] = values_of([output.store], Reduction)
        yield from (Read(load, nest, output, True) for load in values_of(reductions, Load))
        yield from (Read(load, nest, output, False) for load in values_of([output.store], Load, into_reductions=False))


def clashes(read: Read, nest: Nest, output: Output) -> bool:
    """Whether `read` may see what `output` stores, were both in one buffer and one launch."""
    load, store = read.load, output.store
    if not comparable(load.buffer, store.buffer):
        return True
    if disjoint(load.index, store.index):
        return False
    if nest is not read.nest or store.scatters or load in values_of([*nest.dots, *nest.attends], Load):
        return True
    if nest.attends and load.axes != store.axes:
        return True
    if read.in_reduction:
        row = row_axis(nest.rows).atom
        return not all(_same_row(a, b, row) for a, b in zip(load.index, store.index))  # type: ignore[arg-type]
    return load.index != store.index or read.output.length != output.length or output.every != 1


def comparable(a: Buffer, b: Buffer) -> bool:
    return (len(a.shape), a.leading) == (len(b.shape), b.leading)


def disjoint(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    """Whether two indices never meet, whatever values their axes take, each on its own."""
    return any(
        _apart(x, y) or any(_apart(x % modulus, y % modulus) for modulus in _strides(x, y)) for x, y in zip(a, b)
    )


def _apart(a: Expr, b: Expr) -> bool:
    for low, high in ((a, b), (b, a)):
        end, start = bound(low, upper=True), bound(high, upper=False)
        if end is not None and start is not None and never_negative(start - end - 1):
            return True
    return False


def _strides(*indices: Expr) -> list[Expr]:
    coefficients = [c for index in indices for varying, c in index.by_varying_part().items() if varying]
    return [
        coefficient for coefficient in dict.fromkeys(coefficients) if coefficient != 1 and never_negative(coefficient)
    ]


def _same_row(loaded: Expr, stored: Expr, row: Var | None) -> bool:
    """Whether all that `stored` tells about its row, `loaded` tells alike."""
    if row not in stored.variables:
        return True
    pairs = [(loaded, stored)]
    pairs += [(loaded // m, stored // m) for m in _strides(stored) if row not in (stored % m).variables]
    return any(a == b and {variable for variable in b.variables if variable.varies} == {row} for a, b in pairs)
