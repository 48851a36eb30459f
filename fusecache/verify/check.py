"""Runs every piece of a kernel's compiled code against the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fusecache.compiler.planning.dispatch import (
    CONTIGUOUS,
    PLACEMENTS,
    Placement,
    chosen,
    dispatched,
    forced,
    guard_names,
    hold,
    shape_at,
)
from fusecache.compiler.planning.images import in_shared_images
from fusecache.compiler.planning.planner import CasePlan, KernelPlan, Variant
from fusecache.compiler.planning.sizes import Sizes, draw_sizes, largest_tensor, show_sizes
from fusecache.compiler.planning.steps import Choice, Step
from fusecache.compiler.toolchain.nvrtc import default_jobs
from fusecache.core.arch import Arch
from fusecache.core.errors import DeviceError
from fusecache.ir.dag import postorder
from fusecache.ir.definition import KernelDefinition
from fusecache.ir.graph import Constant, HostNumber

from .in_memory import in_memory
from .trial import Trial

# Primes, sizes just past a warp's or a block's reach, and such sizes that are still whole vectors.
_ODD = (1, 2, 3, 5, 7, 13, 31, 33, 67, 127, 257, 1031, 2053, 4099, 10007, 40009)
_WHOLE = (8, 16, 48, 80, 144, 272, 528, 1040, 2064, 4112, 8208, 20016, 40016, 70000)
_POOLS = (_ODD, _WHOLE, (*_ODD[:6], *_WHOLE), (*_ODD[:5], *_WHOLE[:3]), (1, 1, 2, 65536, 131072))
_FEW_THREADS = 1 << 15
_QUICK_ELEMENTS = 1 << 13

# Takes the work in hand, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


class Call(NamedTuple):
    sizes: Sizes
    placement: Placement
    names: dict[str, int]
    elements: int
    on_constants: bool = False  # whether the inputs hold the body's constants


class Checked(NamedTuple):
    kernel: str
    functions: int  # the pieces of compiled code that ran
    calls: int
    failures: list[str]
    unreached: list[str]  # pieces for which no call was found
    left_out: int = 0  # pieces that a quick check did not try


class _Run(NamedTuple):
    case: int
    call: Call
    plan: KernelPlan
    label: str


def check_kernel(plan: KernelPlan, arch: Arch | None, jobs: int | None, exact: bool, progress: Progress) -> Checked:
    """On the GPU, or emulated if `arch` is None."""
    plan = in_shared_images(plan) if arch else plan
    runs: list[_Run] = []
    reached, unreached = 0, list[str]()
    for number, case in enumerate(plan.cases):
        for variant in case.variants:
            calls = _calls(plan.spec, case, variant, limit=1 << (21 if arch and not exact else 17))
            for step in variant.steps:
                for choice in step.choices:
                    label = "; ".join(filter(None, (case.case.label, variant.label, choice.code.label)))
                    found = list(_calls_that_reach(variant, step, choice, calls))
                    if found and _has_constants(case):
                        smallest, choices = min(found, key=lambda pair: pair[0].elements)
                        found.append((smallest._replace(on_constants=True), choices))
                    runs += [_Run(number, call, forced(plan.spec, case, variant, c), label) for call, c in found]
                    reached += bool(found)
                    if not found:
                        unreached.append(label)
    return Checked(plan.spec.name, reached, len(runs), _failures(plan, runs, arch, jobs, exact, progress), unreached)


def check_quickly(plan: KernelPlan, arch: Arch | None, jobs: int | None, exact: bool, progress: Progress) -> Checked:
    """Runs only the code that one small call on contiguous tensors gets, with the first dtypes and default flags."""
    defaults = {argument.name: argument.default for argument in plan.spec.inputs if argument.kind == "flag"}
    number, case = max(enumerate(plan.cases), key=lambda pair: len(pair[1].case.flags.items() & defaults.items()))
    total = len(list(plan.choices()))
    calls = [
        call for call in _calls(plan.spec, case, case.variants[0], _QUICK_ELEMENTS) if call.placement is CONTIGUOUS
    ]
    if not calls:
        return Checked(plan.spec.name, 0, 0, [], ["any of its code"], total)
    # Rows of whole vectors get the code that real calls do, and a dim of 1 hides faults.
    call = max(calls, key=lambda c: (min(c.sizes.values(), default=2) > 1, _has_whole_rows(case, c), c.elements))
    variant, choices = dispatched(case, call.names)
    label = "; ".join(filter(None, (case.case.label, variant.label, *(choice.code.label for choice in choices))))
    only = forced(plan.spec, case, variant, choices)
    planted = [call._replace(on_constants=True)] if _has_constants(case) else []
    runs = [_Run(number, one, only, label) for one in (call, *planted)]
    failures = _failures(plan, runs, arch, jobs, exact, progress)
    return Checked(plan.spec.name, len(choices), len(runs), failures, [], total - len(choices))


def _has_constants(plan: CasePlan) -> bool:
    return any(isinstance(node, (Constant, HostNumber)) for node in postorder(plan.case.program.roots()))


def _has_whole_rows(plan: CasePlan, call: Call) -> bool:
    program = plan.case.program
    buffers = (*program.inputs, *(write.buffer for write in program.outputs))
    return all(shape_at(one, call.sizes)[-1] % 8 == 0 for one in buffers if one.shape and one.shape[-1].variables)


def _calls(spec: KernelDefinition, plan: CasePlan, variant: Variant, limit: int) -> list[Call]:
    """Calls with about `limit` elements at most, the largest first."""
    case = plan.case
    draws = [sizes for seed, pool in enumerate(_POOLS) for sizes in draw_sizes(case, variant.sizes, pool, 60, seed)]
    counted = {tuple(sizes.items()): largest_tensor(case, sizes) for sizes in draws}
    limit = max(limit, 4 * min(counted.values(), default=0))
    # A split or carried reduction shows its faults only at the sizes that it is for.
    served = [count for sizes, count in counted.items() if variant.serves(dict(sizes))]
    limit = max(limit, min(min(served, default=0), 16 * limit))
    return [
        Call(dict(sizes), placement, guard_names(spec, case, dict(sizes), placement), count)
        for sizes, count in sorted(counted.items(), key=lambda item: -item[1])
        for placement in (*PLACEMENTS, *_transposed(variant))
        if count <= limit
    ]


def _transposed(variant: Variant) -> Iterator[Placement]:
    """What reaches the code for the transposed operands of matrix products."""
    for step in variant.steps:
        for _, tensors in step.scheduling.general.for_transposed_operands():
            yield Placement("transposed", transposed=tensors)


def _calls_that_reach(
    variant: Variant, step: Step, choice: Choice, calls: Sequence[Call]
) -> Iterator[tuple[Call, list[Choice]]]:
    """A few calls that the choice is right for, far apart, each with the choices of all steps."""
    fitting = [call for call in calls if _fits(choice, call)]
    fitting = [call for call in fitting if all(_any_fitting(other, call) for other in variant.steps)]
    if not fitting:
        return
    # Tensors that earlier choices cannot take are what this one is for.
    natural = [call for call in fitting if chosen(step, call.names) is choice] or fitting
    picks = [
        max(natural, key=lambda call: (variant.serves(call.sizes), call.elements)),
        max(reversed(fitting), key=lambda call: list(call.sizes.values())[::-1]),
        fitting[len(fitting) * 7 // 8],
    ]
    for position, call in enumerate(picks):
        others = [choice if other is step else _any_fitting(other, call) for other in variant.steps]
        if call not in picks[:position]:
            yield call, list(filter(None, others))


def _any_fitting(step: Step, call: Call) -> Choice | None:
    return next((c for c in (chosen(step, call.names), *step.choices) if c and _fits(c, call)), None)


def _fits(choice: Choice, call: Call) -> bool:
    """Not if it is right but absurd, as code for long rows is on very many short ones."""
    launch = choice.code.launch
    threads = ("mul", launch["grid"], *launch["block"])
    return hold((*choice.needs, ("le", threads, max(call.elements, _FEW_THREADS))), call.names)


def _failures(
    plan: KernelPlan, runs: list[_Run], arch: Arch | None, jobs: int | None, exact: bool, progress: Progress
) -> list[str]:
    def inputs_of(run: _Run) -> tuple[int, list[int], bool]:
        return run.case, list(run.call.sizes.values()), run.call.on_constants

    runs = sorted(runs, key=inputs_of)
    distinct = {run.label: number for number, run in enumerate(runs)}.values()
    progress("compiling", 0, len(distinct))
    library = in_memory({f"run{number}": run.plan for number, run in enumerate(runs)}, arch, jobs)
    kernels = [library[f"run{number}"] for number in range(len(runs))]
    if arch is None:  # loading is where the emulator compiles
        with ThreadPoolExecutor(jobs or default_jobs()) as pool:
            for done, _ in enumerate(pool.map(lambda number: kernels[number].preload(0), distinct), 1):
                progress("compiling", done, len(distinct))
    failures = []
    for done, (run, kernel) in enumerate(zip(runs, kernels)):
        progress("running", done, len(runs))
        case, call = plan.cases[run.case].case, run.call
        if not done or inputs_of(run) != inputs_of(runs[done - 1]):
            trial = Trial(plan.spec, case, call.sizes, "cuda" if arch else "cpu", exact and arch is not None)
            if call.on_constants:
                trial.plant_constants()
        where = f"{run.label}, on {call.placement.name} tensors with {show_sizes(call.sizes)}"
        if call.on_constants:
            where += ", holding the body's constants"
        try:
            problem = trial.mismatch(kernel, call.placement)
        except (DeviceError, RuntimeError) as error:
            problem = str(error).splitlines()[0]
            if arch:  # after a fault, the GPU answers nothing more in this process
                raise DeviceError(f"{plan.spec.name}: {where}: {problem}") from None
        if problem:
            failures.append(f"{where}: {problem}")
    return failures
