"""The two kernels that `backward = true` adds to a build: a forward that also saves values, and the backward."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from fusecache.autodiff import Derived, has_gradient
from fusecache.core.dtypes import DTYPES, DType
from fusecache.core.errors import SpecError
from fusecache.core.formula import LEADING
from fusecache.core.gradients import DONATES, GRADIENT
from fusecache.ir.definition import Case, Declaration, KernelDefinition
from fusecache.ir.expr import Shape
from fusecache.ir.graph import Buffer, Input, Node
from fusecache.ir.printer import bracketed
from fusecache.ir.program import Program
from fusecache.ir.verify import verify

from .. import limits
from ..arguments import solve_sizes

FORWARD, BACKWARD = "_train_forward", "_train_backward"


class DerivedKernel(KernelDefinition):
    is_derived = True

    def __init__(
        self,
        origin: KernelDefinition,
        suffix: str,
        inputs: Sequence[Declaration],
        returned: Sequence[Declaration],
        saved: Sequence[Declaration],
        cases: list[Case],
    ) -> None:
        self.origin, self.name, self._cases = origin, origin.name + suffix, cases
        self.inputs, self.outputs, self.saved = inputs, [*returned, *saved], saved
        self.types, self.tune, self.specializations = origin.types, origin.tune, origin.specializations
        self.size_names = origin.size_names
        taken, given = (", ".join(f"{one.name}: {one.text}" for one in group) for group in (inputs, returned))
        self.signature = f"{self.name}({taken}) -> ({given})"
        self.is_derived_backward = suffix == BACKWARD
        if self.is_derived_backward:
            self.doc, self.backward, self.pins = f"The gradients of {origin.name}, derived from its body.", None, {}
        else:
            self.doc, self.backward = f"{origin.name}, with the values that its gradients need.", origin.backward
            self.pins = origin.pins
        # A weight's gradient is a sum over the batch, so the backward could not keep that promise.
        self.batch_invariant = origin.batch_invariant and not self.is_derived_backward

    @property
    def source(self) -> tuple[str, ...]:
        return self.origin.source

    @property
    def cases(self) -> list[Case]:
        return self._cases

    @property
    def formula_hash(self) -> str:
        return self.origin.formula_hash

    def cache_key(self) -> object | None:
        return (key := self.origin.cache_key()) and [self.name, key]

    def reads_before_writing(self, case: Case, written: str, read: str) -> bool:
        return False  # neither kernel writes an input

    def warn(self, text: str) -> None:
        self.origin.warn(text)

    def error(self, path: tuple[str | int, ...], message: str, hint: str = "", on_key: bool = False) -> SpecError:
        return self.origin.error(path, message, hint, on_key)


def derived_kernels(spec: KernelDefinition, derived: Sequence[Derived]) -> list[DerivedKernel]:
    """`derived` has an item for each case. Where nothing is saved, the kernel is its own training forward."""
    differentiable = [_gradients_of(spec, group) for group in (spec.inputs, spec.outputs)]
    for own, what in zip(differentiable, ("input", "output")):
        if not own:
            raise spec.error(("backward",), f"this kernel has no {what} in f16, bf16, f32 or f64, and so no gradient")
    slots = _Slots(spec)
    forwards, backwards = zip(*(one.programs(slots.buffers(case, one.saved)) for case, one in zip(spec.cases, derived)))
    saved = list(slots.declared.values())
    if len(saved) > limits.ARGUMENTS:
        raise spec.error(
            ("backward",), f"{len(saved)} values to save are over the limit of {limits.ARGUMENTS}", "split it"
        )
    same = _same_gradients(spec.cases, backwards)
    # A kernel needs an output, though a call may then have no need of the kernel.
    computed = [one for one in differentiable[0] if one.name not in same] or differentiable[0][:1]
    kept = {one.name for one in computed}
    programs = [one._replace(outputs=tuple(w for w in one.outputs if w.buffer.name in kept)) for one in backwards]
    inputs = _backward_inputs(spec, differentiable[1], saved, programs)
    names = collections.Counter(
        one.name for one in dict.fromkeys((*spec.inputs, *spec.outputs, *inputs, *differentiable[0]))
    )
    names[DONATES] += 1
    if taken := [name for name, count in names.items() if count > 1]:
        raise spec.error(
            ("backward",), f"the backward needs the name '{taken[0]}', which this kernel has", "rename that"
        )
    cases = [_backward_case(spec, case, program, inputs) for case, program in zip(spec.cases, programs)]
    backward = DerivedKernel(spec, BACKWARD, inputs, computed, [], cases)
    backward.donatable, backward.same_gradients = [one.name for one in saved], same
    cases = [case._replace(program=_in_order(program, saved)) for case, program in zip(spec.cases, forwards)]
    return [DerivedKernel(spec, FORWARD, spec.inputs, spec.outputs, saved, cases), backward] if saved else [backward]


def _gradients_of(spec: KernelDefinition, arguments: Sequence[Declaration]) -> list[Declaration]:
    return [
        Declaration(name=GRADIENT + one.name, kind="tensor", text=one.text, dtype=one.dtype, dims=one.dims)
        for one in arguments
        if one.kind == "tensor" and any(map(has_gradient, spec.types.get(one.dtype) or [DTYPES[one.dtype]]))
    ]


def _same_gradients(cases: Sequence[Case], backwards: Sequence[Program]) -> dict[str, str]:
    """The gradients that equal a seed or an earlier gradient in every case, as those of a sum's terms do."""
    sources = collections.defaultdict[str, set[str]](set)
    for case, program in zip(cases, backwards):
        for name in (GRADIENT + one.name for one in case.program.inputs if not has_gradient(one.dtype)):
            sources[name].add(name)
        firsts: dict[object, str] = {}
        for buffer, value, *_ in program.outputs:
            layout, name = buffer._replace(name=""), buffer.name
            if isinstance(value, Input) and value.buffer._replace(name="") == layout:
                name = value.buffer.name  # a seed, since every gradient depends on one
            sources[buffer.name].add(firsts.setdefault((value, layout), name))
    return {name: min(own) for name, own in sources.items() if len(own) == 1 and name not in own}


class _Slots:
    """The saved tensors of all cases. A case uses those that have the dtypes and shapes of its values."""

    def __init__(self, spec: KernelDefinition) -> None:
        self._taken = {*spec.types, *spec.size_names, *(one.name for one in (*spec.inputs, *spec.outputs))}
        self.declared: dict[tuple[str, Shape, int], Declaration] = {}

    def buffers(self, case: Case, values: Mapping[Node, DType]) -> dict[Node, Buffer]:
        found, counts = {}, collections.Counter[tuple[str, Shape]]()
        for node, dtype in values.items():
            variable = next((name for name, own in case.types.items() if own == dtype and own.is_narrow), dtype.name)
            counts[variable, node.shape] += 1
            if (key := (variable, node.shape, counts[variable, node.shape])) not in self.declared:
                name = f"saved_{node.label or len(self.declared)}"
                while name in self._taken:
                    name += "_"
                self._taken.add(name)
                text = variable + bracketed(node.shape)
                self.declared[key] = Declaration(name=name, kind="tensor", text=text, dtype=variable, dims=node.shape)
            found[node] = Buffer(self.declared[key].name, dtype, node.shape, self.declared[key].leading)
        return found


def _in_order(program: Program, saved: Sequence[Declaration]) -> Program:
    places = {one.name: place for place, one in enumerate(saved)}
    verify(program)
    return program._replace(outputs=tuple(sorted(program.outputs, key=lambda one: places.get(one.buffer.name, -1))))


def _backward_inputs(
    spec: KernelDefinition, seeds: Sequence[Declaration], saved: Sequence[Declaration], programs: Sequence[Program]
) -> list[Declaration]:
    """Autograd keeps each of these tensors alive, so one that is not read is left out."""
    read = {buffer.name for program in programs for buffer in program.inputs}
    tensors = [*seeds, *(one for one in (*spec.inputs, *spec.outputs, *saved) if one.name in read or one.optional)]
    certain = [one for one in tensors if not one.optional and _is_always_used(spec, one, seeds, saved)]
    if not any(one.leading for one in certain):
        certain += [one for one in spec.inputs if one.leading and not one.optional][:1]
    numbers = [one for one in spec.inputs if one.kind != "tensor"]
    known = {LEADING, *(one.name for one in numbers), *(str(dim) for one in certain for dim in one.dims)}
    needed = dict.fromkeys(name for one in spec.inputs if not one.optional for name in one.size_names())
    sizes = [Declaration(name=name, kind="size", text="size") for name in needed if name not in known]
    return [*dict.fromkeys((*tensors, *certain)), *sizes, *numbers]


def _is_always_used(
    spec: KernelDefinition, one: Declaration, seeds: Sequence[Declaration], saved: Sequence[Declaration]
) -> bool:
    return one not in saved and (one not in seeds or all(map(has_gradient, spec.types.get(one.dtype, ()))))


def _backward_case(spec: KernelDefinition, case: Case, program: Program, inputs: Sequence[Declaration]) -> Case:
    own = {buffer.name: buffer for buffer in (*case.program.inputs, *(write.buffer for write in case.program.outputs))}
    seeds = {GRADIENT + one.buffer.name: one.buffer for one in case.program.outputs if has_gradient(one.buffer.dtype)}
    declared = own | {name: buffer._replace(name=name) for name, buffer in seeds.items()}
    buffers = {buffer.name: buffer for buffer in program.inputs} | declared
    program = program._replace(inputs=tuple(buffers[one.name] for one in inputs if one.name in buffers))
    verify(program)
    solve = solve_sizes([one for one in inputs if one.kind == "size" or one.name in declared])
    samples = {name: sample for name, sample in case.samples.items() if any(one.name == name for one in inputs)}
    return case._replace(solve=solve, program=program, samples=samples)
