"""Decides what to compile for a kernel.

A case has variants: one for each specialised size and then the dynamic one, each with and without split
reductions. One with a matrix product is followed by one that copies its operands first. A variant has a step for each
segment. A step has choices, from tuned and vectorised down to one with no guards. Choosing for each step alone keeps
the number of compiled functions a sum rather than a product.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fusecache import lower
from fusecache.core.arch import Arch
from fusecache.core.chips import chip_for
from fusecache.core.errors import SpecError
from fusecache.core.formula import Formula, evaluate, names_in
from fusecache.ir.dag import postorder
from fusecache.ir.definition import Case, KernelDefinition
from fusecache.ir.expr import IndexTooLong
from fusecache.ir.program import Program
from fusecache.kernels import FAMILIES
from fusecache.kernels.family import Target
from fusecache.kernels.generate import GeneratedKernel
from fusecache.kernels.pins import PinError, own_name
from fusecache.kernels.schedule import Schedule
from fusecache.kernels.scheduling import Scheduling
from fusecache.lower.pull import WIDEST_WINDOW

from .records import Key, Record, RecordStore, fingerprint
from .sizes import Sizes, show_sizes, specializations, tuning_sizes
from .steps import Choice, Role, Step

_HOPPER = Arch(9, 0)


class Variant(NamedTuple):
    sizes: Sizes
    strategy: lower.Strategy
    segmentation: lower.Segmentation
    steps: list[Step]
    copies_operands_next: bool = False  # the next variant takes the operands that tensor cores cannot read in place

    @property
    def label(self) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in self.sizes.items()) or "any size"
        return ", ".join(filter(None, (sizes, self.strategy.label, "operands copied" if self.strategy.repacks else "")))

    @property
    def needs(self) -> list[Formula]:
        return [("eq", name, value) for name, value in self.sizes.items()]

    @property
    def is_general(self) -> bool:
        """Whether its steps end with code for any call. Specialised sizes and carried sums leave that to another."""
        is_special = self.sizes or self.strategy.is_shortcut
        return not is_special and all(step.scheduling.first.runs_any_call() for step in self.steps)

    def serves(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(guard, sizes) for guard in (*self.needs, *self.strategy.guards))


class CasePlan(NamedTuple):
    case: Case
    variants: list[Variant]
    aliases: list[tuple[str, str]]  # the outputs and inputs that may be one tensor, whichever variant runs


def _aliases(case: Case, variants: list[Variant]) -> list[tuple[str, str]]:
    program = case.program
    written = {write.buffer.name for write in program.updates}

    def allowed(variant: Variant, output: int, input: int) -> bool:
        specialized = variant.strategy.program
        return variant.segmentation.allows_alias(specialized.outputs[output].buffer, specialized.inputs[input])

    return [
        (write.buffer.name, buffer.name)
        for output, write in enumerate(program.outputs)
        for input, buffer in enumerate(program.inputs)
        if buffer.name not in written
        and buffer.dtype.size == write.buffer.dtype.size
        and all(allowed(variant, output, input) for variant in variants)
    ]


class TuningPoint(NamedTuple):
    case: Case
    sizes: Sizes
    variant: Variant
    step: Step
    record: Record | None

    @property
    def key(self) -> Key:
        return Key(self.step.fingerprint, tuple(self.sizes.values()))

    def objection_to(self, winner: Schedule) -> str:
        """Why a call at this point could not run a record's schedule, or "" if it could."""
        scheduling = self.step.scheduling
        if not scheduling.admits(winner):
            return "the tuner would never choose it"
        choices = [choice for choice in self.step.choices if choice.schedule.stored() == winner.stored()]
        if not choices and (option := scheduling.option(winner)):
            choices = self.step.vectorized(option, not self.variant.sizes)
        for choice in choices:
            if all(evaluate(need, self.sizes) for need in choice.needs if names_in(need) <= self.sizes.keys()):
                return ""
        return scheduling[winner].objection(winner) or f"it does not fit {show_sizes(self.sizes)}"


class KernelPlan(NamedTuple):
    spec: KernelDefinition
    cases: list[CasePlan]
    points: list[TuningPoint]

    def choices(self) -> Iterator[Choice]:
        for case in self.cases:
            yield from (choice for variant in case.variants for step in variant.steps for choice in step.choices)

    def untuned(self) -> list[TuningPoint]:
        return list({point.key: point for point in self.points if point.record is None}.values())


def plan_kernel(spec: KernelDefinition, records: RecordStore | None = None, arch: Arch = _HOPPER) -> KernelPlan:
    """Plans for the architecture of `records`. Without those it is `arch`, and no sizes to tune at are worked out."""
    target = Target(chip_for(records.arch if records else arch), spec.batch_invariant, spec.foreach)
    try:
        return _plan(spec, records, target)
    except IndexTooLong as error:
        raise spec.error(("compute",), f"in {spec.name}, {error}", error.hint) from None


def _plan(spec: KernelDefinition, records: RecordStore | None, target: Target) -> KernelPlan:
    plan = KernelPlan(spec, [], [])
    for case in spec.cases:
        try:
            variants = [
                one for sizes in (*specializations(spec, case), {}) for one in _variants(spec, case, sizes, target)
            ]
        except PinError as error:
            raise spec.error(("schedule", error.knob), error.message, error.hint) from None
        points = list(_points(spec, case, variants, records)) if records else []
        for variant in variants:
            splits_rows_next = variants[-1].strategy.is_rare and variant is not variants[-1]
            role = Role(
                variant.sizes,
                variant.is_general,
                variant.strategy.is_rare,
                splits_rows_next,
                variant.copies_operands_next,
                variant.strategy.is_shortcut,
                variant.strategy.serves_many_sizes,
            )
            for step in variant.steps:
                own = [point for point in points if point.step is step]
                step.add_choices(role, [(point.sizes, point.record.winner if point.record else None) for point in own])
        for point in points:
            if records and point.record and (reason := point.objection_to(point.record.winner)):
                raise records.unusable(point.record, f"its schedule cannot run {spec.name}: {reason}")
        plan.cases.append(CasePlan(case, variants, _aliases(case, variants)))
        plan.points.extend(points)
    _check_pins(plan)
    _share_functions(plan)
    return plan


def _share_functions(plan: KernelPlan) -> None:
    """Launches that do the same to other tensors, as the layers of a model do, run the first one's function."""
    firsts: dict[object, GeneratedKernel] = {}
    for step in (step for case in plan.cases for variant in case.variants for step in variant.steps):
        for position, choice in enumerate(step.choices):
            first = firsts.setdefault((choice.code.function.without_names(), choice.code.source.flags), choice.code)
            code = choice.code._replace(function=first.function, source=first.source)
            step.choices[position] = choice._replace(code=code)


def _variants(spec: KernelDefinition, case: Case, sizes: Sizes, target: Target) -> Iterator[Variant]:
    for strategy in lower.strategies(case.program.specialized(sizes), target.batch_invariant, bool(spec.pins)):
        if sizes and strategy.is_rare:
            continue  # the dynamic variant takes it
        if not (variant := _variant(spec, case, sizes, target, strategy)):
            continue
        may_repack = not (sizes or strategy.is_rare or strategy.is_shortcut or target.batch_invariant)
        is_wanted = may_repack and any(step.scheduling.first.needs_aligned_operands for step in variant.steps)
        if is_wanted and (repacked := _variant(spec, case, sizes, target, strategy._replace(repacks=True))):
            yield from (variant._replace(copies_operands_next=True), repacked)
        else:
            yield variant


def _variant(
    spec: KernelDefinition, case: Case, sizes: Sizes, target: Target, strategy: lower.Strategy
) -> Variant | None:
    segmentation = lower.segment(strategy, FAMILIES)
    if not segmentation.can_be_written:
        return None
    schedulings = [Scheduling(segment, spec.pins, target) for segment in segmentation.segments]
    steps = [Step(spec.name, one, fingerprint(one, case.program.sizes)) for one in schedulings]
    return Variant(sizes, strategy, segmentation, steps)


def _points(spec: KernelDefinition, case: Case, variants: list[Variant], records: RecordStore) -> Iterator[TuningPoint]:
    for sizes in tuning_sizes(spec, case):
        # As the runtime does, this passes over a variant that has no code for the sizes.
        serving = [variant for variant in variants if variant.serves(sizes)]
        if not all(step.scheduling.first.reads_in_place(sizes) for step in serving[0].steps):
            serving = [variant for variant in serving if variant.strategy.repacks] or serving
        variant = next(v for v in serving if v.is_general or all(s.scheduling.has_default(sizes) for s in v.steps))
        for step in variant.steps:
            point = TuningPoint(case, sizes, variant, step, None)
            if (record := records.get(point.key)) and not step.scheduling.admits(record.winner):
                raise records.unusable(record, f"its schedule cannot run {spec.name}")
            yield point._replace(record=record)


def _check_pins(plan: KernelPlan) -> None:
    spec = plan.spec
    own = [variant for case in plan.cases for variant in case.variants if not variant.strategy.repacks]
    usual = [variant for variant in own if not variant.strategy.is_rare]
    schedulings = [step.scheduling for variant in own for step in variant.steps]
    if not spec.pins or not schedulings:
        return
    try:
        _check_names_of_pins(spec, usual, schedulings)
    except SpecError as error:
        if not any(_has_short_dims(case.program) for case in spec.cases):
            raise
        spec.warn(f"{error}\n  the pin has no effect, since dims this short are unrolled")
    # A kernel has several forms of its reductions, and the pins need to hold in only one.
    reducing = [one.objection_to_pins() for one in schedulings if one.segment.nests[0].reductions]
    strict = [one.objection_to_pins() for one in schedulings if one.first.pins_must_hold]
    if objection := next(filter(None, reducing + strict if all(reducing) else strict), ""):
        raise spec.error(("schedule",), f"these knobs cannot hold together: {objection}")
    for variant in usual:
        if variant.sizes and any(not step.choices and step.scheduling.first.runs_any_call() for step in variant.steps):
            message = (
                f"these knobs cannot run {variant.label}: a row would not fit in a block's threads or shared memory"
            )
            raise spec.error(("schedule",), message, "pin fewer knobs, or a larger unroll or cluster")


def _check_names_of_pins(spec: KernelDefinition, usual: list[Variant], schedulings: list[Scheduling]) -> None:
    used = {scheduler.name: scheduler for scheduling in schedulings for scheduler in scheduling.pinnable}
    for knob, value in spec.pins.items():
        if knob == "scheduler":
            refusals = [step.scheduling.refusal(value) for variant in usual for step in variant.steps]
            if refusals and all(refusals):
                raise spec.error(("schedule", knob), f"the {value} scheduler cannot run this kernel: {refusals[0]}")
            if value not in used:
                raise spec.error(
                    ("schedule", knob), f"this kernel needs the {' or '.join(used)} scheduler, not {value}"
                )
        elif not any(own_name(knob) in scheduler.schedule_type.knobs() for scheduler in used.values()):
            message = f"the {' and '.join(used)} scheduler has no knob '{knob}'"
            raise spec.error(("schedule", knob), message, on_key=True)


def _has_short_dims(program: Program) -> bool:
    """Whether a reduction or a transposition that the spec's author sees may have no loop of its own."""
    nodes = (node for node in postorder(program.roots()) if len(node.shape) > 1)
    return any(1 < (size.constant or 0) <= WIDEST_WINDOW for node in nodes for size in node.shape)
