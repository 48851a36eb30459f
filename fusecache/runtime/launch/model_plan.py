"""The launches of a whole model for one set of input layouts, with all its intermediate tensors in one workspace.

Calls that are alike, as those of a model's layers are, share their kernel's plan. So a new size costs a plan for each
distinct kernel, and a look-up for each call.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import DTYPES
from ...core.errors import CallError
from ...core.formula import evaluate
from ..bundle.recipes import Recipes
from ..cuda.interface import Driver
from ..interop.frameworks import ALIGNMENT, Framework, TensorInfo
from . import native
from .binding import Binding
from .overlap import byte_span, overlaps_itself, share_memory
from .plan import Launch, Plan
from .usage import Kind, Usage
from .wiring import ORIGIN, SCRATCH, Callee, Wiring

_NO_SLOT = -1  # of a value whose offset is its whole address
_ALIGNMENT = 256
_COARSEST_STEP = 64 << 20  # bytes between two sizes of workspace


class SharedPlan(NamedTuple):
    """What calls that are alike share."""

    plan: Plan
    steps: list[tuple[Any, list[Any]]]  # as `Plan.with_numbers` gives them
    made: list[tuple[int, TensorInfo, int]]  # for each allocation, its slot, layout and bytes


def plan_call(callee: Callee, given: list[Any], driver: Driver, device: int) -> SharedPlan:
    """`given` has each of the kernel's inputs."""
    name, signature, plan_for = callee
    try:
        scalars = [given[argument.slot] for argument in signature.scalars]
        settled = given + [None] * len(signature.results)
        for argument in signature.scalars:
            settled[argument.slot] = None
        for argument in signature.settings:
            argument.number(given[argument.slot])
        plan = plan_for(driver, device, settled)
        steps = plan.with_numbers(scalars)
    except CallError as error:
        raise CallError(f"in its call of {name}: {error}") from None
    made = [(one.slot, TensorInfo(one.dtype, one.shape, one.strides, device, 0), one.bytes) for one in plan.allocations]
    return SharedPlan(plan, steps, made)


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
        wiring: Wiring,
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
        self.driver, self.device, self._given, self._wiring = driver, device, given, wiring
        self.allocations = binding.allocations
        self.written = binding.case.writes + [one.slot for one in signature.outputs if given[one.slot] is not None]
        self._spans = {one.slot: byte_span(given[one.slot]) for one in binding.tensors}
        for slot in self.written:
            if overlaps_itself(given[slot]):
                raise CallError(f"argument '{signature.arguments[slot].name}' is written, and overlaps itself")
        # Where each of the wiring's values lies: the model's slot that has an address, and an offset from that.
        self._slots, self._offsets = [signature.workspace_slot] * wiring.count, [0] * wiring.count
        self._slots[ORIGIN] = _NO_SLOT
        self._plans: list[SharedPlan] = []
        self._order: list[int] = []  # for each call, which of the plans it has
        outputs = {wiring.results[result]: one.slot for result, one in zip(returned, signature.outputs)}
        self._lay_out(self._place_inputs(binding.names), outputs, binding)
        self._program: bytes | None = None
        kinds = Counter({Kind.of(name, binding): 1})
        for index, count in Counter(self._order).items():
            kinds[self._plans[index].plan.kind] += count
        self._tally = usage.tally(kinds)

    def _place_inputs(self, names: Mapping[str, Any]) -> list[Any]:
        """Gives by number what a plan may know of each value, with None for the calls' results."""
        wiring, slots, offsets = self._wiring, self._slots, self._offsets
        layouts: list[Any] = [None] * wiring.count
        for formula, number in wiring.sizes.values():
            layouts[number] = evaluate(formula, names)
        for name, number in wiring.inputs.items():
            slots[number] = slot = self.signature.input_slots[name]
            layouts[number] = self._given[slot]
        for name, items in wiring.items.items():
            dtype, shape, strides, device, start = self._given[slot := self.signature.input_slots[name]]
            if min(items) < 0 or max(items) >= shape[0]:
                raise ValueError("a model takes an item that its input lacks")
            distance, alike = strides[0] * DTYPES[dtype].size, dict[int, TensorInfo]()
            for item, number in items.items():
                slots[number], offsets[number] = slot, item * distance
                if (misalignment := (start + item * distance) % ALIGNMENT) not in alike:
                    alike[misalignment] = TensorInfo(dtype, shape[1:], strides[1:], device, misalignment)
                layouts[number] = alike[misalignment]
        return layouts

    def _lay_out(self, layouts: list[Any], outputs: Mapping[int, int], binding: Binding) -> None:
        known, workspace, scratch_bytes = dict[Hashable, int](), _Workspace(), 0
        plans, order, offsets = self._plans, self._order, self._offsets
        for callee, fixed, kind, pick_varying, values, last_reads in self._wiring.calls:
            order.append(index := known.setdefault((kind, *pick_varying(layouts)), len(plans)))
            if index == len(plans):
                given = [one.given if one else layouts[number] for one, (number, _) in zip(fixed, values)]
                plans.append(plan_call(callee, given, self.driver, self.device))
            for slot, tensor, size in plans[index].made:
                layouts[number := values[slot][0]] = tensor
                if number == SCRATCH:
                    scratch_bytes = max(scratch_bytes, size)
                elif number in outputs:
                    self._check_output(outputs[number], tensor, binding)
                    self._slots[number] = outputs[number]
                else:
                    offsets[number] = workspace.take(size)
            for number in last_reads:
                workspace.give_back(offsets[number])
        offsets[SCRATCH] = workspace.size
        self.workspace_bytes = _size_class(workspace.size + scratch_bytes)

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
        steps = (step for index in self._order for step in self._plans[index].plan.steps)
        return [step.label for step in steps if isinstance(step, Launch)]

    def launch(self, framework: Framework, addresses: list[int], may_be_native: bool) -> None:
        """`addresses` has that of each of the model's slots."""
        driver, stream = self.driver, framework.stream(self.device)
        self._tally.count[0] += 1
        if may_be_native and native.can_run_models(driver):
            if self._program is None:
                places = self._slots, self._offsets
                self._program = native.program_of(self._plans, self._order, *places, driver.context(self.device))
            native.run_program(self._wiring.table, self._program, addresses, stream, driver)
            return
        starts = [offset + (slot != _NO_SLOT and addresses[slot]) for slot, offset in zip(self._slots, self._offsets)]
        for call, index in zip(self._wiring.calls, self._order):
            launch_call(self._plans[index], [starts[number] + offset for number, offset in call.values], stream)


def launch_call(shared: SharedPlan, addresses: list[int], stream: int) -> None:
    driver = shared.plan.driver
    switched = driver.enter(shared.plan.device)
    try:
        spans = [*shared.plan.spans().items(), *((slot, (0, size)) for slot, _, size in shared.made)]
        driver.expect((addresses[slot] + low, addresses[slot] + high) for slot, (low, high) in spans)
        shared.plan.launch(shared.steps, addresses, stream)
    finally:
        if switched:
            driver.leave()
