"""A patch is the small rectangle of a product's operand that one thread computes, written out element by element.

Written out, an element's place in the patch is a constant. That settles which half of a byte it takes and how far it
shifts, and shows which elements share a word or a scale.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusecache.core.formula import Formula
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ZERO, Apply, Atom, Expr, Var, apply, ceil_div, lift, linearize

from .bit_fields import constant_of, folded
from .collective import along
from .cost import large_call
from .values import Load, Test, Value, extent_of, looked_up, test, values_of, variable_of

_PROBED = 32  # elements along one side, in which a layout must show


class Patch(NamedTuple):
    row: Expr  # the axis that counts patches along M or N
    column: Expr  # and along K
    elements: list[list[Value]]  # by line, and then along K
    guards: tuple[Formula, ...]  # on the sizes, without which it is wrong


class Packing(NamedTuple):
    """How the tensor that most of an operand's bytes come from lies in memory."""

    load: Load
    is_along_k: bool
    bits: int  # that it has for each of the operand's elements
    depth: int = 1  # where it runs along M or N: the elements of K that share one of its own
    dim: int | None = None  # where no side is contiguous: its dim that K moves along


class _Spreader:
    """Gives each index at each element as one expression that they share, plus a size."""

    def __init__(self, corner: Mapping[Var, Expr], places: Sequence[Mapping[Var, int]]) -> None:
        self._count = len(places)
        self._atoms: dict[Atom, list[Expr]] = {axis: [corner[axis] + one[axis] for one in places] for axis in corner}
        self._done: dict[Value, list[Value]] = {}
        self._indices: dict[Expr, list[Expr]] = {}
        self.guards: dict[Formula, None] = {}

    def value(self, root: Value) -> list[Value]:
        for value in postorder([root]):
            self._done[value] = self._value(value)
        return self._done[root]

    def _value(self, value: Value) -> list[Value]:
        if isinstance(value, Test):
            indices = self._index(value.index[0])
            if not isinstance(test(indices[0]), Test) or not self._share_a_block(indices, None):
                return list(map(test, indices))
            return [test(indices[0])] * self._count
        made: dict[object, Value] = {}

        def at(element: int) -> Value:
            def own(old: Any) -> Any:
                return self._done[old][element] if isinstance(old, Value) else self._index(old)[element]

            if (key := tuple(map(own, (*value.args, *value.expressions())))) not in made:
                made[key] = folded(value.mapped(own))
            return made[key]

        return list(map(at, range(self._count)))

    def _index(self, index: Expr) -> list[Expr]:
        if index not in self._indices:
            totals = [ZERO] * self._count
            for atoms, coefficient in index.by_varying_part().items():
                factors = zip([coefficient] * self._count, *map(self._atom, atoms))
                totals = [total + functools.reduce(Expr.__mul__, one) for total, one in zip(totals, factors)]
            self._indices[index] = totals
        return self._indices[index]

    def _atom(self, atom: Atom) -> list[Expr]:
        if atom not in self._atoms:
            if isinstance(atom, Apply):
                self._atoms[atom] = self._division(atom)
            elif isinstance(atom, Var) and atom.source is not None and atom.extent is not None:
                known = ((one, constant_of(one)) for one in self._done[atom.source])
                self._atoms[atom] = [looked_up(one, atom.extent) if n is None else lift(max(n, 0)) for one, n in known]
            else:
                self._atoms[atom] = [lift(atom)] * self._count
        return self._atoms[atom]

    def _division(self, atom: Apply) -> list[Expr]:
        dividends, divisor = self._index(atom.operands[0]), atom.operands[1]
        first = apply(atom.operator, dividends[0], divisor)
        if divisor.constant is None and self._share_a_block(dividends, divisor):
            return [first + (one - dividends[0]) if atom.operator == "mod" else first for one in dividends]
        return [apply(atom.operator, one, divisor) for one in dividends]

    def _share_a_block(self, indices: Sequence[Expr], divisor: Expr | None) -> bool:
        """Whether guards can keep them within one aligned run, which no multiple of the divisor and no 0 cuts."""
        offsets = [(one - indices[0]).constant for one in indices]
        known = [offset for offset in offsets if offset is not None]
        if len(known) < len(offsets):
            return False
        length = 1 << (max(known) - min(known)).bit_length()
        sizes = [*(indices[0] + min(known)).by_varying_part().values(), *([] if divisor is None else [divisor])]
        rests = [size % length for size in sizes]
        if any(rest.constant for rest in rests):
            return False
        self.guards.update((("eq", rest.formula(), 0), None) for rest in rests if rest != 0)
        return True


@functools.lru_cache(maxsize=256)
def patch_of(value: Value, outer: Expr, k: Expr, lines: int, width: int) -> Patch:
    row, column = along("patch_row", ceil_div(extent_of(outer), lines)), along("patch_k", ceil_div(extent_of(k), width))
    axes = variable_of(outer), variable_of(k)
    places = [dict(zip(axes, place)) for place in itertools.product(range(lines), range(width))]
    spreader = _Spreader(dict(zip(axes, (row * lines, column * width))), places)
    elements = spreader.value(value)
    whole = (("eq", (extent_of(side) % count).formula(), 0) for side, count in ((outer, lines), (k, width)))
    by_line = [elements[first : first + width] for first in range(0, len(elements), width)]
    return Patch(row, column, by_line, (*whole, *spreader.guards))


@functools.lru_cache(maxsize=256)
def packing_of(value: Value, outer: Expr, k: Expr) -> Packing | None:
    """None if the operand cannot be read as vectors."""
    both = {variable_of(outer), variable_of(k)}
    streams = [load for load in values_of([value], Load) if load.axes >= both and not is_table(load, both)]
    sizes = large_call(*(load.buffer.shape for load in streams))
    if not streams:
        return None
    load = max(streams, key=lambda one: sizes.count(one.buffer.shape) * one.buffer.dtype.size)
    bits, down, across = (
        8 * load.buffer.dtype.size,
        _reached(load, outer, k, _PROBED, 1),
        _reached(load, outer, k, 1, 8),
    )
    positions = functools.partial(linearize, shape=load.buffer.shape)
    if count := _run(list(map(positions, _reached(load, outer, k, 1, _PROBED)))):
        return Packing(load, True, bits * count // _PROBED)
    is_shifted = variable_of(k) in load.index[-1].variables  # as by a convolution's taps, which spoils the alignment
    if not is_shifted and (count := _run(list(map(positions, down)))):
        depth = 8 // math.gcd(len(across), 8)
        return Packing(load, False, max(bits * count // _PROBED // depth, 1), depth)
    moving = [dim for dim, indices in enumerate(zip(*across)) if len(set(indices)) > 1]
    if len(moving) == 1 and _run([index[moving[0]] for index in across]) == 8:
        return Packing(load, True, bits, dim=moving[0])
    return None


def is_table(load: Load, sides: set[Var]) -> bool:
    """Whether each element looks up a place of its own."""
    return any(variable.source and variable.source.axes >= sides for one in load.index for variable in one.variables)


def _reached(load: Load, outer: Expr, k: Expr, lines: int, width: int) -> list[tuple[Expr, ...]]:
    bare = Load(load.dtype, (), load.index, load.buffer)
    elements = itertools.chain(*patch_of(bare, outer, k, lines, width).elements)
    return list(dict.fromkeys(one.index for one in elements if isinstance(one, Load)))


def _run(positions: Sequence[Expr]) -> int:
    """How many they are, if they make runs of 4 or more neighbours, or one shorter run. Else 0."""
    starts = {position - position.terms.get((), 0) for position in positions}
    own = set(positions)
    runs = sum(position - 1 not in own for position in own)
    return len(own) if len(own) > 1 and (runs == 1 or (runs == len(starts) and len(own) >= 4 * runs)) else 0
