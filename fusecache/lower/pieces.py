"""A piece is one store over its own axes. This module makes the pieces of a write as simple as they can be."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fusecache.ir import lens
from fusecache.ir.algorithms import Algorithm
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Apply, Expr, Var, axis, divisions, exact_quotient, lift, linearize, never_negative
from fusecache.ir.graph import Buffer, Node
from fusecache.ir.program import Write

from .collective import collectives_in
from .cost import WIDEST_HALO, neighbourhoods, spread_along
from .matrices import runs_along, strides_along
from .pull import Puller, fill_in
from .values import (
    Attend,
    Compute,
    Dot,
    Indexed,
    Load,
    Reduction,
    Store,
    Test,
    extent_of,
    substitute,
    values_of,
    variable_of,
)

_MAX_PIECES = 16
LONGEST_UNROLLED = 4
_LONG_AXIS = 32
_VECTOR = 8  # elements
_NARROW_BYTES = 64


class Piece(NamedTuple):
    axes: tuple[Expr, ...]  # none has an extent of 1
    store: Store

    def divisible_axes(self) -> list[Expr]:
        """A row of a scan's or a sort's results must stay one axis."""
        rows = [one.index[0].variables for one in collectives_in([self.store])]
        return [one for one in self.axes if not any(one.atom in variables for variables in rows)]

    def replaced(self, old: Expr, new: tuple[Expr, ...], value: Expr) -> Piece:
        """This piece with the axes `new` in place of `old`, which becomes `value`."""
        position = self.axes.index(old)
        axes = (*self.axes[:position], *(one for one in new if one != 0), *self.axes[position + 1 :])
        return Piece(axes, substitute([self.store], {variable_of(old): value})[0])


def pieces_of(
    write: Write,
    number: int,
    stored: Mapping[Node, Buffer],
    operands: Mapping[Node, Node],
    prologues: Collection[Node],
) -> tuple[list[Piece], dict[Expr, Node]]:
    """The pieces of a write, and for each axis that a reduction binds the reduction that it came from."""
    puller = Puller(stored, operands, prologues)
    place = lens.coordinates(write.lens.shape, "i")
    is_own = stored.get(write.value) == write.buffer
    value = puller.pull(write.value, place, from_memory=not is_own)
    keeps_axes = is_own and isinstance(write.value, Algorithm)  # it needs its rows whole, and has no other way out
    index, guards = fill_in(write.lens.forward, place, [puller.pull(node, place) for node in write.indices])
    if isinstance(value, Compute) and value.op == f"round_{write.buffer.dtype.name}":
        value = value.args[0].named(value.label)  # storing rounds
    args = (value, *(guard.holds for guard in guards))
    store = Store(value.dtype, args, index, write.buffer, write.combine, write.lens.inverse is None, number)
    pending, done = [Piece(tuple(one for one in place if one != 0), store)], list[Piece]()
    while pending:
        piece = pending.pop(0)
        if any(extent_of(one) == 0 for one in piece.axes):
            continue
        may_cut = len(pending) + len(done) + 1 < _MAX_PIECES
        room = _MAX_PIECES - len(pending) - len(done)
        simpler = not keeps_axes and (_split_axis(piece) or _unrolled(piece, room) or (may_cut and _cut_in_two(piece)))
        if simpler:
            pending[:0] = simpler
        else:
            done.append(piece)
    return done, puller.origins


def _split_axis(piece: Piece) -> list[Piece]:
    """Where a reshape divides an axis evenly, iterating over both parts makes the division go away."""
    atoms: list[Apply] = [
        atom for value in values_of([piece.store], Indexed) for index in value.index for atom in divisions(index)
    ]
    for atom in atoms:
        whole, divisor = atom.operands
        if whole in piece.divisible_axes() and (count := exact_quotient(extent_of(whole), divisor)) is not None:
            name = variable_of(whole).name
            outer, inner = axis(f"{name}o", count), axis(f"{name}i", divisor)
            return [piece.replaced(whole, (outer, inner), outer * divisor + inner)]
    return []


def _unrolled(piece: Piece, room: int) -> list[Piece]:
    """A piece for each step of a short innermost dim, as that of points or pixels.

    The pieces fuse again, and their accesses interleave as whole vectors. Where all tensors have the dim alike, it
    merges with its neighbour anyway.
    """
    if len(piece.axes) < 2 or _is_an_epilogue(piece):
        return []
    if collectives_in([piece.store]):
        return []
    accesses: list[Load | Store] = [*values_of([piece.store], Load), piece.store]
    for one in reversed(piece.axes):
        count = extent_of(one).constant or 0
        if not 1 < count <= min(LONGEST_UNROLLED, room):
            continue
        is_innermost = any(_ends_with(access, one) for access in accesses)
        is_apart = one != piece.axes[-1] or not _merges(piece.store, piece.axes[-2], one)
        if (is_innermost and is_apart) or _is_a_phase(one, accesses):
            return [piece.replaced(one, (), lift(step)) for step in range(count)]
    return []


def _is_an_epilogue(piece: Piece) -> bool:
    return bool(piece.store.reached(Dot) or piece.store.reached(Attend))


def _ends_with(access: Load | Store, one: Expr) -> bool:
    """Whether the access is contiguous along the axis, and runs along another too."""
    return len(access.axes) > 1 and runs_along(access, one)


def _is_a_phase(one: Expr, accesses: list[Load | Store]) -> bool:
    """Whether an index divides it alone, as an upsampling's does. Each step then has a constant shift."""
    divided = (atom for access in accesses for index in access.index for atom in divisions(index))
    return any(atom.operands[0].variables == {one.atom} for atom in divided)


def _merges(store: Store, outer: Expr, inner: Expr) -> bool:
    """Whether the two axes only ever appear as one position."""
    for value in values_of([store], Indexed):
        position = linearize(value.index, value.buffer.shape) if isinstance(value, (Load, Store)) else value.index[0]
        strides = strides_along(position, outer, inner)
        if strides is None or strides[0] != strides[1] * extent_of(inner):
            return False
    return True


def _cut_in_two(piece: Piece) -> list[Piece]:
    """Where a `cat` or a pad tests an axis against a bound, each side of the bound needs no test."""
    groups = neighbourhoods(values_of([piece.store], Load))
    long_axes = [variable_of(one) for one in piece.axes if (extent_of(one).constant or _LONG_AXIS) >= _LONG_AXIS]
    if any(0 < spread_along(group, one) <= WIDEST_HALO for group in groups for one in long_axes):
        return []  # a stencil's windows are aligned only if its borders stay with it
    for whole, cuts in _cuts(piece).items():
        if not _has_narrow_sections(piece, whole, cuts):
            name, cut = variable_of(whole).name, cuts[0]
            low, high = axis(name, cut), axis(name, extent_of(whole) - cut)
            return [piece.replaced(whole, (low,), low), piece.replaced(whole, (high,), high + cut)]
    return []


def _cuts(piece: Piece) -> dict[Expr, list[Expr]]:
    """The bounds that each axis is tested against."""
    found: dict[Expr, list[Expr]] = {}
    beside_products = postorder([piece.store], lambda value: isinstance(value, (Dot, Attend)))
    for test in (value for value in beside_products if isinstance(value, Test)):
        terms = test.index[0].by_varying_part()
        offset = terms.pop((), lift(0))
        if len(terms) != 1:
            continue
        ((atoms, sign),) = terms.items()
        if isinstance(atoms[0], Var) and (whole := lift(atoms[0])) in piece.divisible_axes() and sign in (1, -1):
            if any(one.extent == extent_of(whole) and one.reached(Test) for one in piece.store.reached(Reduction)):
                continue  # uncut, the store shares its loads with the reduction of the same `cat`
            cut = -offset if sign == 1 else offset + 1
            rest = extent_of(whole) - cut
            if never_negative(cut) and never_negative(rest) and cut != 0 and rest != 0:
                found.setdefault(whole, []).append(cut)
    return found


def _has_narrow_sections(piece: Piece, whole: Expr, cuts: list[Expr]) -> bool:
    """Whether it has several, of whole vectors. Apart, they would each use a fraction of their cache lines."""
    bounds = sorted({one.constant or -1 for one in (*cuts, extent_of(whole))})
    if len(bounds) < 3 or any(bound % _VECTOR for bound in bounds) or _is_an_epilogue(piece):
        return False
    narrowest = min(end - start for start, end in zip([0, *bounds], bounds))
    return runs_along(piece.store, whole) and narrowest * piece.store.buffer.dtype.size < _NARROW_BYTES
