"""The launches of a whole model for one set of input layouts, with all its intermediate tensors in one workspace.

Calls that are alike, as those of a model's layers are, share their kernel's plan. So a new size costs a plan for each
distinct kernel, and a look-up for each call.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import DTYPES
from ...core.errors import CallError
from ...core.formula import evaluate
from ..bundle.calls import Operand
from ..bundle.recipes import Recipes
from ..bundle.signature import Signature
from ..cuda.interface import Driver
from ..interop.frameworks import ALIGNMENT, Framework, TensorInfo
from . import native
from .binding import Binding
from .overlap import byte_span, overlaps_itself, share_memory
from .plan import Launch, Place, Plan
from .usage import Kind, Usage

FIXED = -1  # as the slot of a `Place` whose offset is the whole address
NOWHERE = FIXED, 0
_ALIGNMENT = 256
_COARSEST_STEP = 64 << 20  # bytes between two sizes of workspace


class Placed(NamedTuple):
    """An argument of a kernel."""

    given: Any  # a `TensorInfo`, a number or None
    place: Place  # by the model's slots


class Call(NamedTuple):
    """A call that depends on the model's inputs."""

    name: str
    signature: Signature
    plan_for: Callable[[Driver, int, list[Any]], Plan]
    fixed: list[Placed]  # for each input of the kernel, what `bind` has settled
    places: list[Place]  # theirs, and NOWHERE for the kernel's other slots
    kind: int  # the same for calls whose kernels and `fixed` are alike but for addresses
    varying: list[tuple[int, Operand]]  # the other inputs, by slot
    results: range  # the numbers of its outputs
    last_reads: list[int]  # the results that no later call needs


class Step(NamedTuple):
    """What calls that are alike share."""

    plan: Plan
    launches: list[tuple[Any, list[Any]]]  # as `Plan.with_numbers` gives them
    made: list[tuple[int, TensorInfo, int]]  # for each allocation, its slot, layout and bytes


def plan_step(call: Call, given: list[Any], driver: Driver, device: int) -> Step:
    """`given` has each of the kernel's inputs."""
    try:
        scalars = [given[argument.slot] for argument in call.signature.scalars]
        settled = [None if one.kind in ("float", "int") else given[one.slot] for one in call.signature.inputs]
        for argument in call.signature.settings:
            argument.number(given[argument.slot])
        plan = call.plan_for(driver, device, settled + [None] * len(call.signature.results))
        launches = plan.with_numbers(scalars)
    except CallError as error:
        raise CallError(f"in its call of {call.name}: {error}") from None
    made = [(one.slot, TensorInfo(one.dtype, one.shape, one.strides, device, 0), one.bytes) for one in plan.allocations]
    return Step(plan, launches, made)


def _size_class(size: int) -> int:
    """With exact sizes, each longer prompt would make the allocator ask the driver for memory, and keep the old."""
    return size + -size % min(1 << max(size - 1, 0).bit_length(), _COARSEST_STEP)


class _Workspace:
    """Gives a new tensor the smallest place that is free and large enough."""

    def __init__(self) -> None:
        self.size = 0
        self._sizes: dict[int, int] = {}  # by offset
        self._free: list[tuple[int, int]] = []  # sizes and offsets, in order

    def take(self, size: int) -> int:
        if (best := bisect.bisect_left(self._free, (size, 0))) < len(self._free):
            return self._free.pop(best)[1]
        offset, self._sizes[self.size] = self.size, size + _ALIGNMENT - size % _ALIGNMENT
        self.size += self._sizes[offset]
        return offset

    def give_back(self, offset: int) -> None:
        bisect.insort(self._free, (self._sizes[offset], offset))


class ModelPlan:
    def __init__(
        self,
        recipes: Recipes,
        calls: Sequence[Call],
        returned: Sequence[int],
        given: Sequence[Any],
        driver: Driver,
        device: int,
        name: str,
        usage: Usage,
    ) -> None:
        """`given` is as for `Binding`."""
        binding = Binding(recipes, given, {})
        self.signature = signature = recipes.signature
        self.driver, self.device, self._given, self._names = driver, device, given, binding.names
        self.allocations = binding.allocations
        self.written = binding.case.writes + [one.slot for one in signature.outputs if given[one.slot] is not None]
        self._spans = {one.slot: byte_span(given[one.slot]) for one in binding.tensors}
        for slot in self.written:
            if overlaps_itself(given[slot]):
                raise CallError(f"argument '{signature.arguments[slot].name}' is written, and overlaps itself")
        self.calls: list[tuple[Step, list[Place]]] = []  # with a place for each of the kernel's slots
        self._lay_out(calls, {number: one.slot for number, one in zip(returned, signature.outputs)}, binding)
        self._program: bytes | None = None
        self._tally = usage.tally({Kind.of(name, binding): 1, **Counter(step.plan.kind for step, _ in self.calls)})

    def _lay_out(self, calls: Sequence[Call], outputs: Mapping[int, int], binding: Binding) -> None:
        shared, workspace, in_workspace = dict[Hashable, Step](), _Workspace(), self.signature.workspace_slot
        results: dict[int, Placed] = {}
        scratch: list[list[Place]] = []  # the places of the calls that have a workspace of their own
        scratch_bytes = 0
        for call in calls:
            places = call.places.copy()
            varying = []
            for slot, operand in call.varying:
                given, places[slot] = results[operand.key] if operand.kind == "result" else self._input(operand)
                varying.append(given)
            if (step := shared.get(key := (call.kind, *varying))) is None:
                inputs = [one.given for one in call.fixed]
                for (slot, _), given in zip(call.varying, varying):
                    inputs[slot] = given
                step = shared[key] = plan_step(call, inputs, self.driver, self.device)
            first, unread = call.results.start - call.signature.first_result, []
            for slot, tensor, size in step.made:
                if slot == call.signature.workspace_slot:
                    scratch.append(places)
                    scratch_bytes = max(scratch_bytes, size)
                elif first + slot not in call.results:  # saved for a backward pass, which a model does not have
                    places[slot] = in_workspace, workspace.take(size)
                    unread.append(places[slot][1])
                else:
                    if first + slot in outputs:
                        self._check_output(outputs[first + slot], tensor, binding)
                        places[slot] = outputs[first + slot], 0
                    else:
                        places[slot] = in_workspace, workspace.take(size)
                    results[first + slot] = Placed(tensor, places[slot])
            for number in call.last_reads:
                unread.append(results[number].place[1])
            for offset in unread:
                workspace.give_back(offset)
            self.calls.append((step, places))
        for places in scratch:
            places[-1] = in_workspace, workspace.size
        self.workspace_bytes = _size_class(workspace.size + scratch_bytes)

    def _input(self, operand: Operand) -> tuple[Any, Place]:
        if operand.kind == "size":
            return evaluate(operand.key, self._names), NOWHERE
        tensor = self._given[slot := self.signature.input_slots[operand.key]]
        if operand.item is None:
            return tensor, (slot, 0)
        dtype, shape, strides, device, misalignment = tensor
        if not 0 <= operand.item < shape[0]:
            raise ValueError("a model takes an item that its input lacks")
        offset = operand.item * strides[0] * DTYPES[dtype].size
        return TensorInfo(dtype, shape[1:], strides[1:], device, (misalignment + offset) % ALIGNMENT), (slot, offset)

    def _check_output(self, slot: int, made: TensorInfo, binding: Binding) -> None:
        output, given = self.signature.arguments[slot], self._given[slot]
        if (made.dtype, made.shape) != (output.dtype, binding.shape_of(output)):
            got = f"{made.dtype}{list(made.shape)}"
            raise CallError(f"the output '{output.name}' is declared as {output.text}, and its kernel gives {got}")
        if given is not None and 0 not in made.shape:
            steps = zip(made.shape, made.strides, given.strides)
            if given.misalignment or any(size > 1 and ours != theirs for size, ours, theirs in steps):
                raise CallError(f"argument '{output.name}': expected a contiguous tensor at a multiple of 16 bytes")

    def check_overlap(self, addresses: Sequence[int]) -> None:
        for slot in self.written:
            low, high = self._spans[slot]
            for other, (other_low, other_high) in self._spans.items():
                distance = addresses[other] - addresses[slot]
                is_near = other != slot and low - other_high < distance < high - other_low
                if is_near and share_memory(self._given[slot], self._given[other], distance):
                    name, other_name = (self.signature.arguments[one].name for one in (slot, other))
                    raise CallError(f"argument '{name}' is written, and overlaps '{other_name}'; pass separate tensors")

    def labels(self) -> list[str]:
        return [one.label for step, _ in self.calls for one in step.plan.steps if isinstance(one, Launch)]

    def launch(self, framework: Framework, addresses: list[int], may_be_native: bool) -> None:
        """`addresses` has that of each of the model's slots."""
        driver, stream = self.driver, framework.stream(self.device)
        self._tally.count[0] += 1
        if may_be_native and native.can_run_models(driver):
            if self._program is None:
                self._program = native.program_of(self.calls, driver, self.device)
            native.run_program(self._program, addresses, stream, driver)
            return
        for step, places in self.calls:
            launch_step(step, [offset + (slot != FIXED and addresses[slot]) for slot, offset in places], stream)


def launch_step(step: Step, addresses: list[int], stream: int) -> None:
    driver = step.plan.driver
    switched = driver.enter(step.plan.device)
    try:
        spans = [*step.plan.spans().items(), *((slot, (0, size)) for slot, _, size in step.made)]
        driver.expect((addresses[slot] + low, addresses[slot] + high) for slot, (low, high) in spans)
        step.plan.launch(step.launches, addresses, stream)
    finally:
        if switched:
            driver.leave()
