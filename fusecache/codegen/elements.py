"""How indices change across the neighbouring elements that one thread takes, which decides the width of each access.

What cannot be proved from constants alone is asked of the call instead: a stride that must be a multiple of 8
becomes a guard of the kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from fusecache.core.formula import Formula
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ONE, ZERO, Apply, Atom, Expr, Var, divisions, linearize, long_division
from fusecache.lower.cost import neighbourhoods, step_of
from fusecache.lower.nests import Nest
from fusecache.lower.values import Compute, GroupReduction, Indexed, Load, Store, Test, Value, values_of

from .context import Context

VECTOR_BYTES = 16  # the widest access


class Elements:
    """`count` consecutive values of `axis`, starting at a multiple of `count`."""

    def __init__(self, axis: Var | None, count: int, guards: dict[Formula, None] | None, aligned: bool = True) -> None:
        """Without `guards` to add to, only what is certain counts. Unless `aligned`, they start anywhere."""
        self.axis, self.count, self._guards = axis if count > 1 else None, count, guards
        self.aligned = aligned or self.axis is None
        self.guards_indices = True  # whether a call must have sizes at which a vector lies within one row
        self._uniform: dict[Value, bool] = {}

    def step(self, index: Expr) -> Expr | None:
        """How much `index` grows from one element to the next, or None if that is not the same for all."""
        total = ZERO
        for atoms, coefficient in index.by_varying_part().items():
            if atoms:
                step = self.atom_step(atoms[0])
                if step is None:
                    return None
                total += coefficient * step
        return total

    def atom_step(self, atom: Atom) -> Expr | None:
        if isinstance(atom, Var):
            if atom.source is not None:
                return ZERO if self.is_uniform(atom.source) else None
            return ONE if atom == self.axis else ZERO
        assert isinstance(atom, Apply)
        dividend, divisor = atom.operands
        step = self.step(dividend)
        if step == 1 and self._stays_within([dividend, divisor]):
            return ONE if atom.operator == "mod" else ZERO
        return ZERO if step == 0 else None

    def _stays_within(self, indices: list[Expr]) -> bool:
        asked = self if self.guards_indices else Elements(self.axis, self.count, None, self.aligned)
        asked._uniform = self._uniform
        return asked.require_multiples(indices, self.count)

    def require_multiples(self, indices: list[Expr], factor: int) -> bool:
        """Makes sure that in the first element each index is a multiple of `factor`. False if that cannot be."""
        if not self.aligned:
            return factor == 1
        rests = [
            coefficient % (factor // math.gcd(factor, self.count if atoms and self.atom_step(atoms[0]) == 1 else 1))
            for index in indices
            for atoms, coefficient in index.by_varying_part().items()
        ]
        if self._guards is None:
            return all(rest == 0 for rest in rests)
        if any(rest.constant or self._is_off_the_end(rest) for rest in rests):
            return False
        self._guards.update((("eq", rest.formula(), 0), None) for rest in rests if rest != 0)
        return True

    def _is_off_the_end(self, rest: Expr) -> bool:
        """Whether it is as `(n - 1) % 8` for an axis of n elements, which is itself made of whole vectors."""
        if self.axis is None or self.axis.extent is None or not isinstance(rest.atom, Apply):
            return False
        if rest.atom.operator != "mod" or not (factor := rest.atom.operands[1].constant) or self.count % factor:
            return False
        return bool((long_division(rest.atom.operands[0], self.axis.extent)[1] % factor).constant)

    def is_uniform(self, value: Value) -> bool:
        """Whether the value is the same in all elements."""
        if self.axis not in value.axes:
            return True
        for source in postorder([value], stop=lambda v: v in self._uniform or self.axis not in v.axes):
            if source not in self._uniform:
                self._uniform[source] = self.axis not in source.axes or self._decide(source)
        return self._uniform[value]

    def _decide(self, value: Value) -> bool:
        if isinstance(value, GroupReduction):
            return True
        if isinstance(value, Test):
            step = self.step(value.index[0])
            return step == 0 or (step in (1, -1) and self._stays_within([value.index[0] + (step == -1)]))
        if not isinstance(value, (Compute, Indexed)) or not all(self._uniform[arg] for arg in value.args):
            return False
        # Asked first with no consequence, since a value that varies anyway is worth no guard.
        trial = Elements(self.axis, self.count, None if self._guards is None else {}, self.aligned)
        trial._uniform, trial.guards_indices = self._uniform, self.guards_indices
        return all(elements.step(index) == 0 for elements in (trial, self) for index in value.expressions())


def access_width(context: Context, access: Load | Store, offset: Expr, elements: Elements, count: int) -> int:
    """How many of `count` elements from `offset` on one instruction can move. The kernel takes on its guards."""
    buffer = access.buffer
    width = min(count & -count, VECTOR_BYTES // buffer.dtype.size)
    while not elements.require_multiples([offset], width):
        width //= 2
    if width > 1 and not buffer.workspace:
        context.require(("eq", ("mod", f"{buffer.name}.address", width * buffer.dtype.size), 0))
    return width


@functools.lru_cache(maxsize=256)
def streams(nest: Nest) -> list[Load | Store]:
    """The accesses that move the most data: those that change along the most axes."""
    stores = nest.stores if nest.reductions else nest.by_last_dim()
    accesses: list[Load | Store] = [*values_of(stores, Load), *stores]
    most = max(len(access.axes) for access in accesses)
    return [access for access in accesses if len(access.axes) == most]


def natural_vector(nest: Nest) -> int:
    """Enough elements for 16 bytes of the narrowest tensor, but no more than 32 bytes of the widest."""
    sizes = [access.buffer.dtype.size for access in streams(nest)]
    narrowest = min(sizes) if max(sizes) == 1 else max(min(sizes), 2)
    return min(VECTOR_BYTES // narrowest, 2 * VECTOR_BYTES // max(sizes))


def store_vector(nest: Nest) -> int:
    """The natural vector, or less where a thread's stores are all wide, interleave or are atomic.

    Where each lane writes more than 16 bytes in a row, an instruction fills only parts of its sectors.
    """
    vector = natural_vector(nest)
    if vector > 4 and all(store.buffer.dtype.size * vector > VECTOR_BYTES for store in nest.stores):
        vector //= 2
    for group in neighbourhoods(nest.stores):
        first = group[0]
        assert isinstance(first, Store)
        step = step_of(first, min(first.axes, default=None), nest.sizes)
        is_interleaved = 1 < step <= len(group)
        width = first.buffer.dtype.size * (step if is_interleaved else 1)
        while (is_interleaved or first.combine) and vector > 2 and vector * width > VECTOR_BYTES:
            vector //= 2
    return vector


def fitted_vector(vector: int, lengths: list[Expr]) -> int:
    """`vector`, or less where a length is sure not to be a multiple of it."""
    while any((length % vector).constant for length in lengths):
        vector //= 2
    return vector


def merges_last_dims(stores: Sequence[Store], axis: Expr) -> bool:
    """Whether the axis runs over several dims of some tensor, and no access to contiguous ones tells its last apart."""
    accesses: list[Load | Store] = [*values_of(stores, Load), *stores]
    lasts = {
        atom.operands[1]
        for access in accesses
        for index in access.index[-1:]
        for atom in divisions(index)
        if atom.operator == "mod" and axis.variables <= atom.operands[0].variables
    }
    positions = (linearize(access.index, access.buffer.shape) for access in accesses)
    return bool(lasts - {atom.operands[1] for position in positions for atom in divisions(position)})
