"""Runs one schedule of a product against the reference."""

from fusecache.codegen.layout import Layout
from fusecache.compiler import pipeline
from fusecache.compiler.planning.dispatch import CONTIGUOUS, dispatched, forced, guard_names, hold
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.frontend import parse_specs
from fusecache.kernels.schedule import Schedule
from fusecache.verify.in_memory import in_memory
from fusecache.verify.trial import Trial
from tests.support import DEVICE, spec_text

ARCH = pipeline.native_arch() if DEVICE == "cuda" else None


def plan_of(inputs, outputs, compute, extra=""):
    (spec,) = parse_specs(spec_text(inputs, outputs, compute, extra))
    return plan_kernel(spec, **({"arch": ARCH} if ARCH else {}))


def whole(case):
    """The first variant that does not split K over the grid."""
    return next(variant for variant in case.variants if not variant.strategy.is_shortcut)


def run(plan, sizes, placement=CONTIGUOUS, schedule: Schedule | None = None):
    """Checks the call, and gives the label of each launch. `schedule` is for a kernel of one launch."""
    case = plan.cases[0]
    names = guard_names(plan.spec, case.case, sizes, placement)
    variant, choices = dispatched(case, names)
    if schedule:
        (step,) = variant.steps
        option = step.scheduling.option(schedule)
        choices = [step.generate(option, Layout.ROWS)]
        assert hold(choices[0].needs, names)
    kernel = in_memory([forced(plan.spec, case, variant, choices)], ARCH)[plan.spec.name]
    assert Trial(plan.spec, case.case, sizes, DEVICE).mismatch(kernel, placement) == ""
    return [choice.code.label for choice in choices]


def run_each(plan, sizes, schedules):
    """Checks each schedule of a kernel of one launch."""
    case = plan.cases[0]
    variant, _ = dispatched(case, guard_names(plan.spec, case.case, sizes))
    (step,) = variant.steps
    choices = [step.generate(step.scheduling.option(schedule), Layout.ROWS) for schedule in schedules]
    plans = {choice.code.label: forced(plan.spec, case, variant, [choice]) for choice in choices}
    kernels, trial = in_memory(plans, ARCH), Trial(plan.spec, case.case, sizes, DEVICE)
    assert {label: problem for label in plans if (problem := trial.mismatch(kernels[label]))} == {}
