"""The code of a thread's patches of one operand: their loads, and then what is computed from those.

A patch past the end of M, N or K reads the last one instead, so no load needs a test of its own. What comes of the
former is never stored, and the latter is set to 0.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusecache.codegen.context import identifier
from fusecache.codegen.elements import Elements, access_width
from fusecache.codegen.scope import LOOSE, Code, Scope, conjunction
from fusecache.ir.dag import postorder
from fusecache.ir.expr import ZERO, Expr, lift, never_negative, product
from fusecache.lower.tables import LANE
from fusecache.lower.values import Load, Test, Value, extent_of, values_of, variable_of

from .operands import Operand, selected
from .pairs import Bits, Words


class _Run(NamedTuple):
    """Loads of neighbouring elements."""

    members: list[Load]
    offset: Expr  # of the first
    width: int  # elements that one instruction moves


Registers = list[dict[int, str]]  # for each patch, the name of each run by its number


class Patches:
    def __init__(self, scope: Scope, operand: Operand, shape: tuple[int, int], rows: Sequence[str]) -> None:
        """`rows` has each one's place along M or N, counted in patches. What stays the same along K goes in `scope`."""
        self._context, self._operand, self._patch = scope.context, operand, operand.patch(*shape)
        context, patch, packing = self._context, self._patch, operand.packing
        assert packing is not None
        self._main, self._elements = packing.load.buffer, [one for line in patch.elements for one in line]
        if packing.dim is not None:
            context.strided[self._main] = packing.dim
        context.require(*patch.guards)
        context.analyse(self._elements)
        scope.axes[variable_of(LANE)] = "(threadIdx.x % 32)"
        self._rows = [scope.with_axes({variable_of(patch.row): self._within(scope, patch.row, row)}) for row in rows]
        self._runs = self._find_runs()

    def _within(self, scope: Scope, axis: Expr, place: str) -> str:
        last = self._context.size(extent_of(axis) - 1, "last")
        return scope.declare("i32", variable_of(axis).name, f"fc::minimum<i32>({place}, {last})")

    def _at(self, scope: Scope, column: str, may_end: bool = True) -> list[Scope]:
        """A scope for each patch, at this place along K."""
        axis = self._patch.column
        name = self._within(scope, axis, column) if may_end else scope.declare("i32", variable_of(axis).name, column)
        return [row.with_axes({variable_of(axis): name}, within=scope) for row in self._rows]

    def _find_runs(self) -> list[_Run]:
        """Of the loads that move along K, but for those that must wait for another such load."""
        context, column = self._context, variable_of(self._patch.column)
        waiting: set[Value] = set()
        places: defaultdict[object, dict[int, Load]] = defaultdict(dict)
        for value in postorder(self._elements):
            if not waiting.isdisjoint(value.inputs()):
                waiting.add(value)
            elif isinstance(value, Load) and column in value.axes and value.buffer.dtype.size < 8:
                waiting.add(value)
                offset = context.offset(value)
                shift = offset.terms.get((), 0)
                places[value.buffer, value.args, offset - shift][shift] = value
        runs, elements = [], Elements(None, 1, context.guards)
        for members in places.values():
            while members:
                first = min(members)
                count = next(n for n in range(len(members) + 1) if first + n not in members)
                run = [members.pop(first + n) for n in range(1 << count.bit_length() - 1)]
                offset = context.offset(run[0])
                runs.append(_Run(run, offset, access_width(context, run[0], offset, elements, len(run))))
        return runs

    def registers(self, scope: Scope, copied: Registers | None = None) -> Registers:
        """Declares room for the loads of one place along K. Patches share a run that is the same for all."""
        names: Registers = [{} for _ in self._rows]
        for number, run in enumerate(self._runs):
            buffer, is_shared = run.members[0].buffer, variable_of(self._patch.row) not in run.members[0].axes
            for row, own in enumerate(names):
                own[number] = (
                    names[0][number] if row and is_shared else scope.context.name(f"{identifier(buffer.name)}_in")
                )
                if not (row and is_shared):
                    initial = copied[row][number] if copied else "{}"
                    scope.emit(f"fc::Pack<{buffer.dtype.name}, {len(run.members)}> {own[number]} = {initial};")
        return names

    def fetch(self, scope: Scope, column: str, registers: Registers, hint: str = "", may_end: bool = True) -> None:
        """`hint` is for the caches, about the tensor that most bytes come from."""
        done = set()
        for inner, names in zip(self._at(scope, column, may_end), registers):
            for number, (members, offset, width) in enumerate(self._runs):
                if names[number] not in done:
                    done.add(names[number])
                    template = f"{len(members)}, {width}{hint if members[0].buffer == self._main else ''}"
                    line = f"{names[number]} = fc::load<{template}>({inner.address(members[0], offset)});"
                    inner.emit(line, inner.condition(members[0].args))

    def prefetch(self, scope: Scope, column: str) -> None:
        """Into the L2 cache. It leaves out whatever is read at indices, or only on a condition."""
        for inner in self._at(scope, column):
            for members, offset, _ in self._runs:
                if members[0].buffer == self._main and not members[0].inputs():
                    inner.emit(f"fc::prefetch({inner.address(members[0], offset)});")

    def words(self, scope: Scope, column: str, registers: Registers, may_end: bool) -> Iterator[list[str]]:
        """Those of each line in turn. `may_end` says that the column may lie past the end of K."""
        each = 4 // self._operand.dtype.size
        is_inside = self._is_inside(scope, column) if may_end else ""
        for inner, names in zip(self._at(scope, column, may_end), registers):
            held = {}
            for number, run in enumerate(self._runs):
                for position, load in enumerate(run.members):
                    inner.known[load] = Code(f"{names[number]}[{position}]")
                    word, shift = divmod(8 * position * load.buffer.dtype.size, 32)
                    held[load] = Bits(f"{names[number]}.words[{word}]", shift)
            words = Words(inner, self._operand.dtype, held)
            for line in self._patch.elements:
                found = [words.of(line[first : first + each]) for first in range(0, len(line), each)]
                yield [f"{is_inside} ? {word} : 0u" for word in found] if is_inside else found

    def _is_inside(self, scope: Scope, column: str) -> str:
        return scope.declare("bool", "inside", f"{column} < {self._context.size(extent_of(self._patch.column), 'end')}")

    def copy(
        self, scope: Scope, column: str, places: Sequence[str], conditions: Sequence[str], wanted: Sequence[str]
    ) -> None:
        """Starts copying patches that are each one vector of memory to shared memory, with 0 for those not `wanted`."""
        context, source, has_column = self._context, selected(self._elements[0]), self._is_inside(scope, column)
        assert source is not None
        context.require(len(self._runs) > 0 and any(run.width == len(self._elements) for run in self._runs))
        own, moving = self._apart(context.offset(source.load))
        scopes = zip(self._rows, self._at(scope, column))
        for (row, inner), place, condition, is_wanted in zip(scopes, places, conditions, wanted):
            is_inside = conjunction(has_column, is_wanted)
            start = row.declare("auto", "start", row.address(source.load, own))
            for test in values_of(source.conditions, Test):
                inner.known[test] = self._tested(inner, test)
            is_there, address = inner.condition(source.conditions), f"{start} + ({inner.index(moving, wide=True).text})"
            if math.isnan(source.fill):
                inner.emit(f"fc::cp_async_or_nans({place}, {address}, {is_inside} ? 16 : 0, !({is_there}));", condition)
            else:
                inner.emit(
                    f"fc::cp_async_zfill({place}, {address}, {conjunction(is_inside, is_there)} ? 16 : 0);", condition
                )

    def _apart(self, index: Expr) -> tuple[Expr, Expr]:
        """The part that is a row's own, and the rest. A row then keeps one register for it, not one for each term."""
        column, own = variable_of(self._patch.column), ZERO
        for atoms, coefficient in index.by_varying_part().items():
            variables = [variable for atom in atoms for variable in atom.variables]
            if atoms and not any(column in (one.source.axes if one.source else [one]) for one in variables):
                own += coefficient * product(map(lift, atoms))
        return own, index - own

    def _tested(self, scope: Scope, test: Test) -> Code:
        own, rest = self._apart(test.index[0])
        sign, comparison = (-1, "<=") if never_negative(-own) else (1, ">=")
        return Code(f"{scope.index(own * sign).text} {comparison} {scope.index(rest * -sign).text}", LOOSE)
