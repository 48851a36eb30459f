"""Writes the functions that turn a thread's share of both products into the factors of the sums."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusecache.codegen.scope import SUM, Code, Scope, conjunction
from fusecache.core.dtypes import F32
from fusecache.ir.dag import postorder
from fusecache.lower.values import TRUE, AttentionAxes, Load, Score, Value, extent_of, variable_of

from .problem import Side

_MOST_BY_KEY = 4


class Factors:
    def __init__(self, sides: Sequence[Side], visible: Value, axes: AttentionAxes, keys: int) -> None:
        """For tiles of so many keys."""
        self._sides, self._visible, self._axes, self._keys = sides, visible, axes, keys
        self._key, self._roots = variable_of(axes.key), [side.factor for side in sides if side.result]
        self.by_key = self._by_key()

    def _by_key(self) -> list[Value]:
        """What all rows read for each key, such as its logsumexp. It comes through shared memory, with the tile."""

        def is_shared(value: Value) -> bool:
            return variable_of(self._axes.row) not in value.axes and value.dtype == F32 and not value.reached(Score)

        shared = filter(is_shared, postorder(self._roots, is_shared))
        return [one for one in shared if any(self._key in load.axes for load in one.reached(Load))][:_MOST_BY_KEY]

    def _weight(self) -> Value | None:
        """All that the factors take from the first product, if that is one value, as the softmax's weight is."""

        def needs_no_second(value: Value) -> bool:
            return not any(score.of_values for score in value.reached(Score))

        found = [one for one in postorder(self._roots, needs_no_second) if needs_no_second(one) and one.reached(Score)]
        return found[0] if len(found) == 1 and found[0].dtype == F32 else None

    def load_by_key(self, scope: Scope, first: str) -> list[str]:
        """Each of the first threads takes one key."""
        last = scope.context.size(extent_of(self._axes.key) - 1, "last_key")
        key = scope.declare("i32", "own_key", f"fc::minimum<i32>({first} + threadIdx.x % {self._keys}, {last})")
        own = scope.with_axes({self._key: key})
        return [own.named(value).text for value in self.by_key]

    def store_by_key(self, scope: Scope, values: Sequence[str], place: str) -> None:
        for number, value in enumerate(values):
            address = f"{place} + ({number * self._keys} + threadIdx.x % 128) * 4"
            scope.emit(f"fc::write_word({address}, fc::bits_of({value}));", f"threadIdx.x % 128 < {self._keys}")

    def write(self, scope: Scope, top: str) -> None:
        """Declares `weigh`, which runs beside the second product, and `make_factors`, for 16 rows from `top` on."""
        context, weight = scope.context, self._weight()
        context.analyse(self._roots)
        last = context.size(extent_of(self._axes.row) - 1, "last_row")
        places = (f"fc::minimum<i32>({top} + {down} + threadIdx.x % 32 / 4, {last})" for down in (0, 8))
        rows = [scope.with_axes({variable_of(self._axes.row): scope.declare("i32", "own_m", one)}) for one in places]
        slots: dict[Value, str] = {one: f"scores[{n}]" for n, side in enumerate(self._sides) for one in side.scores}
        arguments = f"f32 (&scores)[2][{self._keys // 2}], i32 first, u32 by_key"
        with scope.block(f"const auto weigh = [&]({arguments})", trailer=";") as body:
            if weight and not isinstance(weight, Score):
                with self._each_score(body, rows, [weight], slots) as scores:
                    for one, slot in scores:
                        one.emit(f"scores[0][{slot}] = {one.value(weight).text};")
        with scope.block(f"const auto make_factors = [&]({arguments}, bool is_partial)", trailer=";") as body:
            self._write_factors(body, rows, slots | ({weight: "scores[0]"} if weight else {}))

    def _write_factors(self, scope: Scope, rows: list[Scope], held: dict[Value, str]) -> None:
        """Slopes take the place of the second product, and weights that of the first."""
        factors = {f"scores[{1 - number}]": side.factor for number, side in enumerate(self._sides) if side.result}
        with self._each_score(scope, rows, list(factors.values()), held) as scores:
            for one, slot in scores:
                found = {array: one.declare("f32", "factor", one.value(own).text) for array, own in factors.items()}
                one.emit(", ".join(f"{array}[{slot}] = {name}" for array, name in found.items()) + ";")
        count = scope.context.size(extent_of(self._axes.key), "keys")
        with scope.block("if (is_partial)") as partial, self._each_score(partial, rows, [self._visible], {}) as scores:
            for one, slot in scores:
                is_visible = "" if self._visible == TRUE else one.value(self._visible).within(SUM)
                cleared = " = ".join(f"{array}[{slot}]" for array in factors)
                one.emit(f"{cleared} = 0;", f"!({conjunction(f'place < {count}', is_visible)})")

    @contextmanager
    def _each_score(
        self, scope: Scope, rows: list[Scope], roots: list[Value], held: dict[Value, str]
    ) -> Iterator[list[tuple[Scope, str]]]:
        """For a key and each of the two rows, a scope and the place in the arrays that `held` names."""
        needed = postorder(roots, lambda value: value in held or value in self.by_key)
        reads_keys = any(isinstance(one, Load) and self._key in one.axes and one not in self.by_key for one in needed)
        last = scope.context.size(extent_of(self._axes.key) - 1, "last_key")
        with scope.unrolled("u", self._keys // 8) as pair:
            pair.emit("const i32 line = u * 8 + threadIdx.x % 4 * 2;")
            staged = {}
            for number, value in enumerate(self.by_key):
                if value in needed:
                    pair.emit(f"u32 {(name := scope.context.name('of_keys'))}[2];")
                    pair.emit(f"fc::read_pair({name}, by_key + ({number * self._keys} + line) * 4);")
                    staged[value] = Code(f"fc::as_f32({name}[l])")
            with pair.unrolled("l", 2) as step:
                step.emit("const i32 place = first + line + l;")
                step.emit(f"const i32 key = {f'fc::minimum<i32>(place, {last})' if reads_keys else 'place'};")
                scores = [
                    (row.with_axes({self._key: "key"}, step), f"u * 4 + l + {2 * n}") for n, row in enumerate(rows)
                ]
                for one, slot in scores:
                    one.known |= staged | {value: Code(f"{array}[{slot}]") for value, array in held.items()}
                yield scores
