"""A sweep: one thread's share of an axis, as `chunks.number` vectors of `elements.count` elements.

Every scheduler's kernel is made of sweeps. A sweep first issues all its loads, so that they are in flight together
and come before any store that could alias them, and then computes one element at a time from registers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fusecache.core.dtypes import F32
from fusecache.ir.expr import Expr, Var
from fusecache.ir.ops import MONOIDS
from fusecache.lower.online import BATCHED
from fusecache.lower.values import GroupReduction, Load, Position, Random, Reduction, Store, Value, in_waves, values_of

from .context import Context, identifier
from .elements import Elements, access_width
from .layout import Layout
from .scope import Code, Scope, conjunction
from .selections import selections
from .statements import Line, Statement

_LONGEST_INTERLEAVING = 4
_STORES = {"": "store", "add": "atomic_add", "maximum": "atomic_max"}


def accumulator_type(reduction: Reduction | GroupReduction, context: Context) -> str:
    template = BATCHED.get(reduction.monoid) or MONOIDS[reduction.monoid].accumulator
    dtype, position = reduction.args[0].dtype.name, reduction.args[-1]
    counts_up = (
        isinstance(reduction, Reduction) and isinstance(position, Position) and position.index[0] == reduction.axis
    )
    if counts_up and len(reduction.args) > 1:
        return f"fc::First{template.removeprefix('Arg')}<{dtype}, {context.index_type}>"
    return f"fc::{template}<{dtype}>"


class Chunks(NamedTuple):
    """Where a thread's vectors are."""

    axis: Var | None
    number: int
    position: str = "0"  # of vector `u`
    end: str = ""  # the first position out of range, if a vector may start there or later


class Run(NamedTuple):
    """Accesses that together cover consecutive elements: one, or several that interleave."""

    members: list[Load | Store]
    offset: Expr  # of the first element
    width: int  # elements that one instruction may move


class _ChunkScope(Scope):
    sweep: Sweep

    def owns(self, value: Value) -> bool:
        return super().owns(value) or value in self.sweep.held

    def bound(self, value: Value) -> Code | None:
        return self.sweep.held.get(value) or super().bound(value)

    def _is_opaque(self, value: Value) -> bool:
        return isinstance(value, GroupReduction)

    def _define(self, value: Value) -> Code:
        if not isinstance(value, GroupReduction):
            return super()._define(value)
        group = self.context.name(f"{identifier(value.label)}_group" if value.label else "group")
        self.emit(f"{accumulator_type(value, self.context)} {group};")
        with self.sweep.each_element(self) as element:
            element.emit(f"{group}.add({', '.join(element.value(arg).text for arg in value.args)});")
        self.emit(f"fc::reduce_in_warp({group}, {value.size // self.sweep.elements.count});")
        return Code(f"{group}.result()")


class _ElementScope(Scope):
    sweep: Sweep

    @property
    def live(self) -> str:
        return conjunction(self.in_range, "" if self.sweep.elements.aligned else f"({self.sweep.mask()} >> l & 1)")

    def owns(self, value: Value) -> bool:
        return not self.sweep.elements.is_uniform(value)

    def owns_atom(self, atom: object) -> bool:
        return self.sweep.elements.atom_step(atom) != 0  # type: ignore[arg-type]

    def bound(self, value: Value) -> Code | None:
        return self.sweep.held.get(value) or super().bound(value)


class Sweep:
    def __init__(self, outer: Scope, chunks: Chunks, elements: Elements, held: dict[Value, Code] | None = None) -> None:
        """`held` has the values that are in registers, as text in `u` and `l`. Sweeps of one axis may share it."""
        self.outer, self.chunks, self.elements = outer, chunks, elements
        self.context = outer.context
        self.held = {} if held is None else held
        self.crosswise: Elements | None = None  # set where a thread's chunks are neighbours too
        self.crosswise_hint = ""  # the last template argument of loads that run that way
        self.skips = True  # whether a vector out of range branches past its arithmetic, or only past its accesses
        self.read_at = "u"  # the index at which later code reads the vectors that this sweep loads
        self.staged: Mapping[Value, str] = {}  # where shared memory has vector `u` of a load
        self._mask_declaration: list[Statement] = []

    @contextmanager
    def each_chunk(self, roots: Sequence[Value] = (), only: str = "") -> Iterator[Scope]:
        """Computing `roots` is skipped for vectors out of range, unless the whole warp must take part."""
        axis, count, position, end = self.chunks
        name = axis.name if axis else ""
        scope = _ChunkScope(self.context, self.outer, {axis: name}, conjunction(end and f"{name} < {end}", only))
        scope.sweep = self
        with self.outer.unrolled("u", count, scope):
            if axis:
                scope.emit(f"const {self.context.index_type} {name} = {position};")
            if roots and self.skips and scope.live and not values_of(roots, GroupReduction, into_reductions=False):
                scope.emit(f"if (!({scope.live})) continue;")
                scope.in_range = ""
            self._mask_declaration = scope.later()
            yield scope

    @contextmanager
    def each_element(self, chunk: Scope) -> Iterator[Scope]:
        axis = self.elements.axis
        scope = _ElementScope(self.context, chunk, {axis: f"({axis.name} + l)" if axis else ""})
        scope.sweep = self
        with chunk.unrolled("l", self.elements.count, scope):
            yield scope

    def _is_ready(self, value: Value) -> bool:
        own = {self.chunks.axis, self.elements.axis}
        return value in self.held or isinstance(value, Reduction) or own.isdisjoint(value.axes)

    def fetch_selections(self, roots: Sequence[Value]) -> None:
        for value, alternatives in selections(roots, self.elements, self._is_ready).items():
            runs = [run for load, _ in alternatives for run in self._runs([load])]
            if len(runs) < len(alternatives) or any(load in self.staged for load, _ in alternatives):
                continue
            first, count = alternatives[0][0], self.elements.count
            name = self._registers(f"fc::Pack<{first.buffer.dtype.name}, {count}>", first, f"[{self.chunks.number}]")
            with self.each_chunk() as chunk:
                for (load, path), run in zip(alternatives, runs):
                    tests = (f"{'' if holds else '!'}({chunk.value(test).text})" for test, holds in path)
                    line = f"{name}[u] = fc::load<{count}, {run.width}>({chunk.address(load, run.offset)});"
                    chunk.emit(line, conjunction(chunk.condition(load.args), *tests))
            self.held[value] = Code(f"{name}[{self.read_at}][l]")

    def fetch(self, roots: Sequence[Value]) -> None:
        """Brings the loads that `roots` need into registers."""
        self.fetch_selections(roots)
        for wave in in_waves(roots, lambda value: isinstance(value, (Load, Random)), self._is_ready):
            loads = [value for value in wave if isinstance(value, Load)]
            for load in filter(self._runs_crosswise, loads):
                self._fetch_crosswise(load)
            loads = [load for load in loads if load not in self.held]
            runs = self._runs(loads)
            singles = [load for load in loads if not any(load in run.members for run in runs)]
            randoms = [value for value in wave if isinstance(value, Random) and self._is_whole_counters(value)]
            if runs or singles or randoms:
                arrived: dict[Value, Code] = {}
                afterwards: list[str] = []
                with self.each_chunk() as chunk:
                    for run in runs:
                        arrived |= self._fetch_run(chunk, run, afterwards)
                    arrived |= {load: self._fetch_elements(chunk, load) for load in singles}
                    arrived |= {random: self._fetch_random(chunk, random) for random in randoms}
                for line in afterwards:
                    self.outer.emit(line)
                self.held.update(arrived)

    def stage(self, slots: Mapping[Load, str]) -> dict[Value, str]:
        """Starts copying each load that is made of plain vectors to its slot, and returns those."""
        runs = [run for load in slots for run in self._runs([load])]
        with self.each_chunk() as chunk:
            for (load,), offset, width in runs:
                assert isinstance(load, Load)
                if self.elements.aligned:
                    line = f"fc::stage<{width}>({slots[load]}, {chunk.address(load, offset)});"
                else:
                    line = f"fc::stage_peeled({slots[load]}, {self._peeled_source(chunk, load, offset)});"
                chunk.emit(line, chunk.condition(load.args))
        return {load: slot for load, slot in slots.items() if any(load in run.members for run in runs)}

    def mask(self) -> str:
        """Which elements of the present peeled vector are in the row. It is declared once it is asked for."""
        assert self.elements.axis is not None
        mask = f"fc::mask_of<{self.elements.count}>({self.elements.axis.name}, {self.chunks.end})"
        self._mask_declaration[:] = [Line(f"const u32 inside = {mask};")]
        return "inside"

    def _mask_argument(self) -> str:
        return "" if self.elements.aligned else f", {self.mask()}"

    def _peeled_source(self, chunk: Scope, load: Load | Store, offset: Expr) -> str:
        tensor = f"{self.context.pointer(load.buffer)}, {self.context.span(load.buffer)}"
        return f"{tensor}, {chunk.index(offset, wide=True).text}, {self.mask()}"

    def _registers(self, type: str, value: Value, extent: str) -> str:
        stem = value.buffer.name if isinstance(value, Load) else value.label
        name = self.context.name(f"{identifier(stem)}_in")
        self.outer.emit(f"{type} {name}{extent} = {{}};")
        return name

    def _fetch_run(self, chunk: Scope, run: Run, afterwards: list[str]) -> dict[Value, Code]:
        """`afterwards` takes what must wait until all the loads have been issued."""
        first, stride = run.members[0], len(run.members)
        count = stride * self.elements.count
        name = self._registers(f"fc::Pack<{first.buffer.dtype.name}, {count}>", first, f"[{self.chunks.number}]")
        if first in self.staged:
            line = f"{name}[u] = {self.staged[first]};"
        elif self.elements.aligned:
            template = f"{count}, {run.width}{self.context.cache_hint(first)}"
            line = f"{name}[u] = fc::load<{template}>({chunk.address(first, run.offset)});"
        else:
            dtype = first.buffer.dtype
            width = "" if self.context.is_stream(first) else f", {max(4 // dtype.size, 1)}"
            window = self._registers(f"fc::Window<{dtype.name}, {count}{width}>", first, f"[{self.chunks.number}]")
            line = f"{window}[u].load({self._peeled_source(chunk, first, run.offset)});"
            afterwards.append(f"fc::unwrap({name}, {window});")
        chunk.emit(line, chunk.condition(first.args))
        return {member: Code(f"{name}[{self.read_at}][{_slot(stride, n)}]") for n, member in enumerate(run.members)}

    def _fetch_elements(self, chunk: Scope, load: Load) -> Code:
        # A pack of one keeps the raw bits: converting them here would wait for the load.
        type = f"fc::Pack<{load.buffer.dtype.name}, 1>"
        if self.elements.is_uniform(load):
            name = self._registers(type, load, f"[{self.chunks.number}]")
            chunk.emit(f"{name}[u] = fc::load<1, 1>({chunk.address(load)});", chunk.condition(load.args))
            return Code(f"{name}[{self.read_at}][0]")
        self.context.scalar_accesses += 1
        name = self._registers(type, load, f"[{self.chunks.number}][{self.elements.count}]")
        with self.each_element(chunk) as element:
            element.emit(f"{name}[u][l] = fc::load<1, 1>({element.address(load)});", element.condition(load.args))
        return Code(f"{name}[{self.read_at}][l][0]")

    def _is_whole_counters(self, random: Random) -> bool:
        """Philox gives four numbers at a time."""
        elements = self.elements
        return (
            elements.count >= 4
            and elements.step(random.index[0]) == 1
            and elements.require_multiples([*random.index], 4)
        )

    def _fetch_random(self, chunk: Scope, random: Random) -> Code:
        name = self._registers("f32", random, f"[{self.chunks.number}][{self.elements.count}]")
        seed, offset = (chunk.value(arg).text for arg in random.args)
        chunk.emit(f"fc::uniform({name}[u], {seed}, {offset}, {chunk.index(random.index[0], wide=True).text});")
        return Code(f"{name}[u][l]")

    def _runs_crosswise(self, access: Load | Store) -> bool:
        """Whether it is contiguous from chunk to chunk, so that it can move as vectors that run that way."""
        if self.crosswise is None or self.crosswise.axis is None or self.elements.axis is None:
            return False
        if isinstance(access, Store):
            is_plain = len(access.inputs()) == 1 and not access.combine
        else:
            is_plain = not self.elements.is_uniform(access) and not any(source.axes for source in access.inputs())
        return is_plain and self.crosswise.step(self.context.offset(access)) == 1

    @contextmanager
    def _each_crosswise_vector(self, access: Load | Store) -> Iterator[tuple[Scope, int]]:
        down, axis = self.crosswise, self.elements.axis
        assert down is not None and down.axis is not None and axis is not None
        width = access_width(self.context, access, self.context.offset(access), down, down.count)
        scope = self.outer.child({axis: f"({axis.name} + l)", down.axis: f"{down.axis.name}0"})
        with self.outer.unrolled("l", self.elements.count, scope):
            yield scope, width

    def _fetch_crosswise(self, load: Load) -> None:
        assert self.crosswise is not None
        count = self.crosswise.count
        name = self._registers(f"fc::Pack<{load.buffer.dtype.name}, {count}>", load, f"[{self.elements.count}]")
        with self._each_crosswise_vector(load) as (element, width):
            line = f"{name}[l] = fc::load<{count}, {width}{self.crosswise_hint}>({element.address(load)});"
            element.emit(line, element.condition(load.args))
        self.held[load] = Code(f"{name}[l][u]")

    def _runs(self, accesses: Sequence[Load | Store]) -> list[Run]:
        places: dict[tuple[object, Expr, int], dict[int, Load | Store]] = {}
        for access in accesses:
            guards = access.args[isinstance(access, Store) :]
            offset = self.context.offset(access)
            step = None if self.context.layout is Layout.GENERAL else self.elements.step(offset)
            stride = (step and step.constant) or 0
            has_words = self.elements.count * access.buffer.dtype.size >= 4
            if not 0 < stride <= (_LONGEST_INTERLEAVING if self.elements.aligned else has_words):
                continue
            if isinstance(access, Store) and access.combine and not self._adds_vectors(access):
                continue
            if all(map(self.elements.is_uniform, guards)):
                shift = offset.terms.get((), 0)
                kind = (access.buffer, guards, isinstance(access, Store) and access.combine)
                places.setdefault((kind, offset - shift, stride), {})[shift] = access
        runs = []
        for (_, base, stride), members in places.items():
            for shift in sorted(members):
                if all(shift + n in members for n in range(stride)):
                    group = [members.pop(shift + n) for n in range(stride)]
                    width = access_width(
                        self.context, group[0], base + shift, self.elements, stride * self.elements.count
                    )
                    runs.append(Run(group, base + shift, width))
        return runs

    def _adds_vectors(self, store: Store) -> bool:
        return store.combine == "add" and store.buffer.dtype == F32 and self.elements.aligned

    def compute(self, values: Sequence[Value]) -> dict[Value, Code]:
        """For a sweep of one vector: has the values in registers, for the sweeps that run across its axis."""
        self.fetch(values)
        names = {value: self._registers(value.dtype.name, value, f"[{self.elements.count}]") for value in values}
        with self.each_chunk() as chunk, self.each_element(chunk) as element:
            for value, name in names.items():
                element.emit(f"{name}[l] = {element.value(value).text};")
        return {value: Code(f"{name}[l]") for value, name in names.items()}

    def accumulate(
        self, accumulators: Mapping[Reduction, str], keep: Sequence[Value] = (), is_few: bool = False
    ) -> None:
        """Adds each element to its accumulator, and holds on to the values `keep`.

        `is_few` says that these are all of the thread's terms, and that it may add them one by one.
        """
        operands = [arg for reduction in accumulators for arg in reduction.args]
        self.fetch(operands)
        extent = f"[{self.chunks.number}][{self.elements.count}]"
        kept = {value: self._registers(value.dtype.name, value, extent) + "[u][l]" for value in keep}
        with self.each_chunk(operands) as chunk:
            batches = {
                reduction: self.context.name("batch") for reduction in accumulators if reduction.monoid in BATCHED
            }
            for reduction, batch in batches.items():
                chunk.emit(f"{reduction.dtype.name} {batch}[{self.elements.count}];")
            with self.each_element(chunk) as element:
                for reduction, accumulator in accumulators.items():
                    term = ", ".join(element.value(arg).text for arg in reduction.args)
                    if reduction in batches:
                        element.emit(f"{batches[reduction]}[l] = {term};")
                    else:
                        element.emit(f"{accumulator}.add({term});", element.live)
                for value, name in kept.items():
                    element.emit(f"{name} = {element.value(value).text};")
            for reduction, batch in batches.items():
                add = "add<true>" if is_few and self.elements.aligned and reduction.monoid == "exp_sum" else "add"
                chunk.emit(f"{accumulators[reduction]}.{add}({batch}{self._mask_argument()});", chunk.live)
        self.held.update((value, Code(name)) for value, name in kept.items())

    def store(self, stores: Mapping[Store, int], only: str = "", into: Mapping[Store, str] | None = None) -> None:
        """Makes each store at every so many elements, in the threads where `only` holds.

        A store in `into` goes to that function of an accumulator instead, or for "" nowhere.
        """
        into = into or {}
        self.fetch(list(stores))
        each = [store for store, every in stores.items() if every == 1]
        runs = self._runs([store for store in each if store not in into])
        singles = [store for store in each if store not in into and not any(store in run.members for run in runs)]
        crosswise = {store: self._registers_for(store) for store in singles if self._runs_crosswise(store)}
        with self.each_chunk(list(stores), only) as chunk:
            slots: dict[Value, str] = {store: f"{name}[l][u]" for store, name in crosswise.items()}
            finish: list[Callable[[], None]] = []
            for run in runs:
                first, stride = run.members[0], len(run.members)
                name = self.context.name(f"{identifier(first.buffer.name)}_out")
                chunk.emit(f"{first.dtype.name} {name}[{stride * self.elements.count}];")
                slots |= {member: f"{name}[{_slot(stride, n)}]" for n, member in enumerate(run.members)}
                line = (
                    f"fc::{self._store_call(run)}({chunk.address(first, run.offset)}, {name}{self._mask_argument()});"
                )
                finish.append(functools.partial(chunk.emit, line, chunk.condition(first.args[1:])))
            with self.each_element(chunk) as element:
                for store in each:
                    if store in slots:
                        element.emit(f"{slots[store]} = {element.value(store.value).text};")
                    elif store in into:
                        if into[store]:
                            line = f"{into[store]}({element.value(store.value).text});"
                            element.emit(line, element.live if self.skips else "")
                    else:
                        self.context.scalar_accesses += 1
                        store_element(element, store)
            for emit in finish:
                emit()
            for store, every in stores.items():
                if every > 1:
                    store_element(chunk, store, f"col % {every} == 0")
        for store, name in crosswise.items():
            with self._each_crosswise_vector(store) as (element, width):
                element.emit(f"fc::store<{width}>({element.address(store)}, {name}[l]);", element.live)

    def _registers_for(self, store: Store) -> str:
        assert self.crosswise is not None
        name = self.context.name(f"{identifier(store.buffer.name)}_out")
        self.outer.emit(f"{store.dtype.name} {name}[{self.elements.count}][{self.crosswise.count}];")
        return name

    def _store_call(self, run: Run) -> str:
        first = run.members[0]
        if isinstance(first, Store) and first.combine:
            return f"atomic_add<{run.width}>"
        return f"store<{run.width}{self.context.cache_hint(first)}>" if self.elements.aligned else "store_peeled"


def store_element(scope: Scope, store: Store, only: str = "") -> None:
    line = f"fc::{_STORES[store.combine]}({scope.address(store)}, {scope.value(store.value).text});"
    scope.emit(line, conjunction(scope.condition(store.args[1:]), only))


def _slot(stride: int, position: int) -> str:
    return "l" if stride == 1 else f"{stride} * l + {position}"
