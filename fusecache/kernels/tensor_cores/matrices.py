"""Accesses that move as whole lines of 16 bytes: by TMA, or by `cp.async`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusecache.codegen.context import Context, settled
from fusecache.codegen.elements import VECTOR_BYTES
from fusecache.codegen.layout import Layout
from fusecache.core.formula import Formula
from fusecache.ir.expr import ONE, ZERO, Expr, IntLike, lift, magnitude, recombine
from fusecache.ir.graph import Buffer
from fusecache.lower.matrices import strides_along
from fusecache.lower.values import Load, Store, extent_of

from .operands import Operand

_MOST_DIMS = 5
_LARGEST_STRIDE = 2**38  # the driver takes under 2^40 bytes
_LARGEST_EXTENT = 2**31 - 2**20  # coordinates have 32 bits, and a last tile reaches past the end


class Dim(NamedTuple):
    coordinate: Expr
    extent: Expr
    stride: Expr


class Matrix(NamedTuple):
    """An access as a tensor of its own, which ends where the access does. The first dim is contiguous."""

    access: Load | Store
    start: Expr
    dims: list[Dim]
    guards: tuple[Formula, ...]

    @property
    def corner(self) -> Expr:
        """Where the first two coordinates are 0."""
        return sum((dim.coordinate * dim.stride for dim in self.dims[2:]), self.start)

    def tensor_map(self, context: Context, box: Sequence[IntLike]) -> str:
        """The box has one element along the dims that `box` leaves out."""
        size = self.access.buffer.dtype.size
        sizes = tuple(dim.extent.formula() for dim in self.dims)
        strides = tuple((dim.stride * size).formula() for dim in self.dims[1:])
        whole_box = (*(lift(side).formula() for side in box), *[1] * (len(sizes) - len(box)))
        return context.tensor_map(self.access.buffer, (self.start * size).formula(), sizes, strides, whole_box)


def _with_one_pitch(buffer: Buffer) -> tuple[list[Expr], list[Formula]]:
    """As `Layout.strides`, for a tensor whose rows are all the same distance apart."""
    strides, guards = Layout.STRIDED.strides(buffer)
    for dim in () if buffer.workspace else reversed(range(len(strides) - 2)):
        assumed = strides[dim + 1] * buffer.shape[dim + 1]
        guards.append(("eq", strides[dim].formula(), assumed.formula()))
        strides[dim] = assumed
    return strides, guards


def as_matrix(access: Load | Store, inner: Expr, outer: Expr, aligned: bool = True) -> Matrix | None:
    """None if it can never be one. Rows that stand for several dims need those to be evenly spaced."""
    buffer = access.buffer
    if any(variable.source for index in access.index for variable in index.variables):
        return None
    for strides_of, merges in ((Layout.STRIDED.strides, False), (_with_one_pitch, True), (Layout.DENSE.strides, True)):
        strides, guards = strides_of(buffer)
        offset = sum((index * stride for index, stride in zip(access.index, strides)), ZERO)
        offset = recombine(offset) if merges else offset
        if (own := strides_along(offset, inner, outer)) is not None:
            break
    else:
        return None
    elements = VECTOR_BYTES // buffer.dtype.size if aligned else 1
    others = (offset - inner * own[0] - outer * own[1]).by_varying_part()
    start = others.pop((), ZERO)
    dims = [Dim(inner, extent_of(inner), ONE), Dim(outer, extent_of(outer), own[1])]
    if own[1] == 0 and extent_of(outer) == 1:
        dims[1] = dims[1]._replace(stride=lift(elements))
    dims += [Dim(lift(atom), magnitude(lift(atom)), stride) for (atom,), stride in others.items()]
    guards += [("eq", own[0].formula(), 1), ("eq", (start % elements).formula(), 0), len(dims) <= _MOST_DIMS]
    guards += [("le", dim.extent.formula(), _LARGEST_EXTENT) for dim in dims]
    for stride in (dim.stride for dim in dims[1:]):
        guards += [("eq", (stride % elements).formula(), 0), ("gt", stride.formula(), 0)]
        guards.append(("le", stride.formula(), _LARGEST_STRIDE))
    if aligned and not buffer.workspace:
        guards.append(("eq", f"{buffer.name}.address", 0))
    return None if (needs := settled(guards)) is None else Matrix(access, start, dims, needs)


def operand_matrix(context: Context, operand: Operand) -> Matrix | None:
    """Of a plain operand. The kernel takes on its guards, or can never run if there is none."""
    load, sides = operand.load, (operand.outer, operand.k)
    matrix = as_matrix(load, *(sides if operand.is_transposed else sides[::-1])) if load else None
    context.require(*(matrix.guards if matrix else [False]))
    return matrix
