"""Launch plans: every decision that depends only on a call's dtypes, layouts, sizes and flags, made once.

Running a plan only checks addresses for overlap, allocates, fills in pointers and numbers, and launches.
"""

from __future__ import annotations

import itertools
import marshal
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.errors import BundleError, CallError
from ...core.formula import MULTIPROCESSORS, all_hold, check, convert_number, evaluate
from ..bundle.recipes import Choice, Parameters, Recipes, TensorMapRecipe
from ..cuda.interface import TENSOR_MAP_WORDS, Driver, Geometry, TensorMapLayout
from ..interop.frameworks import ALIGNMENT, Allocation, Framework
from .binding import Binding
from .overlap import byte_span, overlaps_itself, same_layout, share_memory
from .slowness import why_slow
from .usage import Kind, Usage

MAX_GRID = 2**31 - 1
_MAX_ELEMENTS = 2**59  # so that their bytes can be counted in 63 bits

# Where a tensor or a buffer of the workspace lies: the slot that has its address, and an offset from that in bytes.
Place = tuple[int, int]


class Launch(NamedTuple):
    function: Any
    geometry: Geometry
    prepared: Any  # the two above, as the driver wants them
    parameters: Parameters
    values: list[Any]  # of the parameters, with zeros for pointers, tensor maps and numbers
    pointers: list[tuple[int, Place]]  # each with its position in `values`
    tensor_maps: list[tuple[int, Place, TensorMapLayout]]
    label: str
    twin: Sequence[int]  # for `foreach`: the number of a function that takes several calls, and how many. Or empty.


class Fill(NamedTuple):
    offset: int  # into the workspace
    word: int
    words: int


class NeedsCopy(Exception):
    """`out=` is an input that the kernel still needs once it writes. The C path leaves such a call to Python."""


class Plan:
    def __init__(
        self,
        recipes: Recipes,
        given: Sequence[Any],
        chosen: Mapping[str, str],
        device: int,
        driver: Driver,
        load: Callable[[str, str], Any],
        name: str,
        usage: Usage,
    ) -> None:
        """`given` and `chosen` are as for `Binding`. `load` gives the driver's handle for a function of an image."""
        binding = Binding(recipes, given, chosen)
        self.signature = signature = recipes.signature
        self.device, self.driver, self.names = device, driver, binding.names
        self.names[MULTIPROCESSORS] = driver.multiprocessors(device)
        self._given, self._aliases, self._functions, self._load = given, binding.case.aliases, recipes.functions, load
        self.written = binding.case.writes + [arg.slot for arg in signature.results if given[arg.slot] is not None]
        self.tensor_slots = [argument.slot for argument in binding.tensors]  # of those that the call brings
        self.pairs = self._pairs() if self.written else []
        self._written_of = picker(self.written)
        self._safe_distances: dict[int, int] = {}  # for each pair, the last one that passed `check_pair`
        # Guards on the width of indices take strides to be positive, as PyTorch's are. With a negative stride, they
        # must hold for its magnitude too.
        self._magnitudes = {name: abs(n) for name, n in self.names.items()} if binding.has_negative_stride else None
        self._depends_on_context = False
        variant, choices = binding.case.choose(self.names, self._can_run)
        self._buffer_offsets, workspace_bytes = variant.workspace(self.names)
        self.allocations = binding.allocations
        if workspace_bytes:
            self.allocations.append(Allocation(signature.workspace_slot, (workspace_bytes,), (1,), "u8", False))
        for _, shape, strides, _, _ in self.allocations:
            if shape and min(shape) < 0:
                raise ValueError("an output has a negative size")
            if shape and shape[0] * strides[0] > _MAX_ELEMENTS:
                raise CallError(f"the sizes are too large: they need a tensor of shape {list(shape)}")
        self.steps: list[Launch | Fill] = []
        for choice in (one for one in choices if one.kind != "skip"):
            step = self._fill(choice.described) if choice.kind == "fill" else self._launch(choice, binding)
            if step is not None:  # an empty tensor needs none
                self.steps.append(step)
        self._last_numbers: tuple[bytes | None, list[tuple[Any, list[Any]]]] = (None, [])
        self.kind = Kind.of(name, binding, why_slow(variant, choices, self.names))
        self.tally = usage.tally({self.kind: 1})
        self.is_repeated = False  # set by the C launch path when it first sees the plan

    def function(self, number: int) -> Any:
        return self._load(*self._functions[number])

    def _can_run(self, choice: Choice) -> bool:
        if self._magnitudes is not None and not all_hold(choice.guards, self._magnitudes):
            return False
        if choice.described.get("cluster", 1) == 1:
            return True
        geometry = choice.geometry(self.names)
        if geometry.cluster <= 1 or not geometry.grid:
            return True
        self._depends_on_context = True
        return self.driver.cluster_fits(self.function(choice.described["image"]), self.device, geometry)

    def _place(self, name: str, start: int = 0) -> Place:
        if name in self._buffer_offsets:
            return self.signature.workspace_slot, self._buffer_offsets[name] + start
        return self.signature.by_name[name].slot, start

    def _fill(self, described: Mapping[str, Any]) -> Fill | None:
        words = evaluate(check(described["words"]), self.names)
        return Fill(self._buffer_offsets[described["buffer"]], described["word"], words) if words else None

    def _launch(self, choice: Choice, binding: Binding) -> Launch | None:
        geometry, parameters = choice.geometry(self.names), choice.parameters
        if not geometry.grid:
            return None
        if (grid := geometry.grid) > MAX_GRID:
            raise CallError(f"the tensors are too large: they need {grid} blocks, and a launch has {MAX_GRID}")
        values: list[Any] = [0] * len(parameters.codes)
        for position, formula in parameters.sizes:
            values[position] = evaluate(formula, self.names)
        for position, name in parameters.leading:
            words = binding.leading_dims(name)
            values[position : position + len(words)] = words
        parameters.layout.pack(*values)  # fails here, rather than between two launches
        pointers = [(position, self._place(name)) for position, name in parameters.pointers]
        maps = list(map(self._tensor_map, parameters.tensor_maps))
        function = self.function(choice.described["image"])
        prepared = self.driver.prepare(function, self.device, geometry, parameters.offsets)
        label, twin = str(choice.described["label"]), choice.described.get("foreach", ())
        return Launch(function, geometry, prepared, parameters, values, pointers, maps, label, twin)

    def _tensor_map(self, recipe: TensorMapRecipe) -> tuple[int, Place, TensorMapLayout]:
        position, tensor, element_bytes, rank, formulas = recipe
        start, *numbers = map(evaluate, formulas, itertools.repeat(self.names))
        box, sizes, strides = tuple(numbers[:rank]), tuple(numbers[rank : 2 * rank]), tuple(numbers[2 * rank :])
        if min(numbers) <= 0 or max(numbers) >= 2**40 or max(box) > 256:
            raise ValueError("a tensor map has no proper layout")
        return position, self._place(tensor, start), TensorMapLayout(element_bytes, sizes, strides, box)

    def spans(self) -> dict[int, tuple[int, int]]:
        """By slot, the bytes of each tensor that the call brings, from its address."""
        return {slot: byte_span(self._given[slot]) for slot in self.tensor_slots}

    def _pairs(self) -> list[tuple[int, int, int, int, int]]:
        """Each written tensor paired with every other tensor of the call.

        A pair is its index, both slots, and the bounds between which the distance of their addresses makes their byte
        spans meet. Only such a distance needs `check_pair`.
        """
        spans = self.spans()
        pairs: list[tuple[int, int, int, int, int]] = []
        for slot in self.written:
            if overlaps_itself(self._given[slot]):
                raise CallError(
                    f"argument '{self.signature.arguments[slot].name}': expected a tensor that can be written, got "
                    f"one whose elements share memory (strides {self._given[slot].strides})"
                )
            low, high = spans.pop(slot)
            for other, (other_low, other_high) in spans.items():
                pairs.append((len(pairs), slot, other, low - other_high, high - other_low))
        return pairs

    def check_pair(self, pair: int, distance: int) -> None:
        """Refuses the call if a pair's tensors, `distance` bytes apart, share memory that they must not."""
        if self._safe_distances.get(pair) == distance:
            return
        slot, other = self.pairs[pair][1:3]
        written, read = self._given[slot], self._given[other]
        if share_memory(written, read, distance):
            name, other_name = self.signature.arguments[slot].name, self.signature.arguments[other].name
            if distance or not same_layout(written, read):
                raise CallError(
                    f"argument '{name}' is written, and partly overlaps '{other_name}'; pass separate tensors"
                )
            if (slot, other) not in self._aliases:
                if self.signature.arguments[slot] in self.signature.results and other not in self.written:
                    raise NeedsCopy
                raise CallError(
                    f"argument '{name}' is the same tensor as '{other_name}', which this kernel still needs after it "
                    "starts to write; pass separate tensors"
                )
        self._safe_distances[pair] = distance

    def with_numbers(self, scalars: Sequence[Any]) -> list[tuple[Any, list[Any]]]:
        """Each step, with the values of its parameters given the call's `float` and `int` arguments."""
        numbers = {argument.name: argument.number(value) for argument, value in zip(self.signature.scalars, scalars)}
        names, filled = {**self.names, **numbers}, []
        try:
            for step in self.steps:
                values = []
                if isinstance(step, Launch):
                    values = step.values.copy()
                    for position, dtype, formula in step.parameters.numbers:
                        values[position] = convert_number(evaluate(formula, names), dtype)
                filled.append((step, values))
        except (ArithmeticError, ValueError) as error:
            shown = ", ".join(f"{name} = {value}" for name, value in numbers.items()) or "these sizes"
            raise CallError(f"the kernel's arithmetic on numbers fails for {shown}: {error}") from None
        except (LookupError, TypeError, RecursionError) as error:
            raise BundleError(f"the bundle is damaged: a formula cannot be evaluated ({error!r:.100})") from None
        return filled

    def run(
        self, framework: Framework, values: list[Any], addresses: list[int], scalars: list[Any], is_repeat: bool = False
    ) -> bool:
        """Puts what it allocates into `values`. Whatever can refuse the call comes before the first launch.

        False, with nothing done, for a repeat that comes in another context than the plan was made for.
        """
        driver, device = self.driver, self.device
        stream, is_current = framework.stream(device), driver.is_current(device)
        # A stream of another context matters only to a plan that asked its own context about clusters.
        may_be_elsewhere = not is_current or (stream and self._depends_on_context)
        if is_repeat and may_be_elsewhere and driver.for_stream(device, stream) is not driver:
            return False
        overwritten: tuple[int, ...] = ()
        for pair, slot, other, low, high in self.pairs:
            if low < addresses[other] - addresses[slot] < high:
                try:
                    self.check_pair(pair, addresses[other] - addresses[slot])
                except NeedsCopy:
                    overwritten += (other,)
        # Compared as bytes, because -0.0 == 0.0.
        key = marshal.dumps(scalars, 2) if scalars else b""
        known, steps = self._last_numbers
        if key != known:
            steps = self.with_numbers(scalars)
            self._last_numbers = (key, steps)
        for allocation in self.allocations:
            values[allocation.slot], addresses[allocation.slot] = framework.empty(allocation, device)
        switched = not is_current and driver.enter(device)
        try:
            if overwritten:
                copies = [self._copy(framework, slot, addresses, stream) for slot in sorted(overwritten)]  # noqa: F841 - kept alive
            self.launch(steps, addresses, stream)
        finally:
            if switched:
                driver.leave()
        self.tally.count[0] += 1
        if self.written:
            framework.mark_written(self._written_of(values))
        return True

    def launch(self, steps: list[tuple[Any, list[Any]]], addresses: list[int], stream: int) -> None:
        """`steps` is what `with_numbers` gave. The plan's context must be current."""
        driver = self.driver
        for step, with_numbers in steps:
            if type(step) is Fill:
                driver.fill(addresses[-1] + step.offset, step.word, step.words, stream)
                continue
            parameters = with_numbers.copy()
            for position, (slot, offset) in step.pointers:
                parameters[position] = addresses[slot] + offset
            for position, (slot, offset), layout in step.tensor_maps:
                words = driver.encode_map(addresses[slot] + offset, layout)
                parameters[position : position + TENSOR_MAP_WORDS] = words
            driver.launch(step.prepared, stream, step.parameters.layout.pack(*parameters))

    def _copy(self, framework: Framework, slot: int, addresses: list[int], stream: int) -> Any:
        """Has the launches read a copy of an input, with the same strides and alignment."""
        low, high = byte_span(self._given[slot])
        memory, start = framework.empty(Allocation(slot, (high - low + ALIGNMENT,), (1,), "u8", False), self.device)
        start += (addresses[slot] + low - start) % ALIGNMENT
        self.driver.copy(start, addresses[slot] + low, high - low, stream)
        addresses[slot] = start - low
        return memory


def picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Like `operator.itemgetter(*slots)`, but it gives a sequence even for one slot or none."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
