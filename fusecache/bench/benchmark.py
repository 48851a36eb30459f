"""Times workloads beside the memory floor and PyTorch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusecache.compiler.planning.dispatch import dispatched, forced, guard_names, hold
from fusecache.compiler.planning.images import in_shared_images
from fusecache.compiler.planning.planner import KernelPlan, plan_kernel
from fusecache.compiler.planning.records import RecordStore
from fusecache.compiler.planning.sizes import show_sizes
from fusecache.compiler.planning.steps import Choice, Step
from fusecache.core.errors import FusecacheError
from fusecache.runtime import Library
from fusecache.verify.in_memory import in_memory
from fusecache.verify.samples import make_equal
from fusecache.verify.trial import Trial

from . import cuda_compute
from .floor import Floor
from .peers import modes_for, time_attention, time_builtin, time_cublaslt, time_peer
from .timing import Rotation, interleaved
from .traffic import traffic
from .workloads import Workload

_ROUNDS = 7
_SETTLING_SECONDS = 0.5


class Benchmark:
    def __init__(self, workloads: Sequence[Workload], records: RecordStore, jobs: int | None = None) -> None:
        """Compiles, for each workload, the code that a bundle would run for it."""
        self._workloads = workloads
        specs = {workload.spec.name: workload.spec for workload in workloads}
        plans = {
            name: (in_shared_images(plan_kernel(spec, records)), in_shared_images(plan_kernel(spec, arch=records.arch)))
            for name, spec in specs.items()
        }
        self._plans = [_builds(workload, *plans[workload.spec.name]) for workload in workloads]
        named = {
            f"{build}{number}": plan for number, builds in enumerate(self._plans) for build, plan in builds.items()
        }
        self._library: Library = in_memory(named, records.arch, jobs)

    def rows(self, floor: Floor, eager: bool, modes: Sequence[str]) -> Iterator[dict[str, Any]]:
        for number, workload in enumerate(self._workloads):
            yield self._row(number, workload, floor, [*[None] * eager, *modes])
            _make_room()

    def _row(self, number: int, workload: Workload, floor: Floor, peers: Sequence[str | None]) -> dict[str, Any]:
        spec, sizes, case = workload.spec, workload.sizes, workload.spec.cases[workload.case]
        trial = Trial(spec, case, sizes, "cuda")
        make_equal(trial.inputs, workload.equal)
        for name, value in workload.fill.items():
            trial.inputs[name].fill_(value)
        kernels = {build: self._library[f"{build}{number}"] for build in self._plans[number]}
        for kernel in kernels.values():
            if problem := trial.mismatch(kernel):
                raise FusecacheError(f"{spec.name} gives a wrong result at {show_sizes(sizes)}, in {problem}")
        counterpart = workload.cuda_compute if peers and cuda_compute.is_installed() else None
        if not counterpart and not workload.cublaslt:
            del trial.expected
        _make_room()  # the reference may have taken most of the memory
        rotation = Rotation(trial, workload.cold)
        times = interleaved([rotation.replay(kernel) for kernel in kernels.values()], _ROUNDS)
        choices, moved = list(self._plans[number]["fusecache"].choices()), traffic(case, sizes)
        row: dict[str, Any] = {
            "kernel": spec.name,
            "case": case.label,
            "sizes": sizes,
            "equal": workload.equal,
            "group": workload.group,
            "schedules": [str(choice.schedule) for choice in choices],
            "tuned": any(choice.tuned for choice in choices),
            "bytes_read": moved.read,
            "bytes_written": moved.written,
            "floor": None if rotation.is_small else round(floor.microseconds(moved), 2),
            "target": workload.target,
            **{build: round(statistics.median(rounds), 2) for build, rounds in zip(kernels, times)},
            "eager": None,
            "compile": None,
            "cuda_compute": None,
            "cublaslt": round(time_cublaslt(trial, rotation, _ROUNDS), 2) if peers and workload.cublaslt else None,
            "builtin": None,
            "problems": [],
        }
        if peers and workload.builtin:
            try:
                row["builtin"] = round(time_builtin(workload.builtin, rotation, _ROUNDS), 2)
            except (RuntimeError, TypeError, ValueError) as error:
                row["problems"].append(f"{workload.builtin} cannot run {spec.name}: {str(error).strip()[:200]!r}")
        for name in workload.attention.peers if peers and workload.attention else ():
            try:
                assert workload.attention is not None
                row[name] = round(time_attention(name, workload.attention, rotation, _ROUNDS), 2)
            except Exception as error:  # a back end may refuse the sizes, and flex compiles as it runs
                row["problems"].append(f"{name} cannot run {spec.name}: {str(error).strip()[:200]!r}")
        if counterpart:
            try:
                row["cuda_compute"] = round(cuda_compute.time_counterpart(counterpart, trial, rotation, _ROUNDS), 2)
            except Exception as error:  # it compiles as it runs, with whatever toolkit it finds
                row["problems"].append(f"cuda.compute cannot run {spec.name}: {str(error).strip()[:200]!r}")
        for mode in modes_for(workload, peers):
            key = "compile" if mode else "eager"
            try:
                row[key] = min(round(time_peer(spec, trial, rotation, mode, _ROUNDS), 2), row[key] or float("inf"))
            except Exception as error:  # PyTorch lacks some ops for some dtypes, and may fail in any way
                row["problems"].append(f"PyTorch cannot run {spec.name} ({mode or key}): {str(error).strip()[:200]!r}")
        return row


def _make_room() -> None:
    """Only when it is needed: for a moment after much memory has been freed, kernels measure up to a fifth slower."""
    free, total = torch.cuda.mem_get_info()
    if free < total // 2:
        torch.cuda.empty_cache()
        time.sleep(_SETTLING_SECONDS)


def _builds(workload: Workload, tuned: KernelPlan, untuned: KernelPlan) -> dict[str, KernelPlan]:
    names = guard_names(workload.spec, workload.spec.cases[workload.case], workload.sizes)
    builds = {}
    for build, plan in {"fusecache": tuned, "untuned": untuned}.items():
        case = plan.cases[workload.case]
        variant, choices = dispatched(case, names)
        builds[build] = forced(workload.spec, case, variant, choices)
        if plan is tuned:
            plain = [
                _without_overlap(step, choice, not variant.sizes, names) for step, choice in zip(variant.steps, choices)
            ]
            builds["no_overlap"] = forced(workload.spec, case, variant, plain)
    return builds


def _without_overlap(step: Step, choice: Choice, is_dynamic: bool, names: dict[str, int]) -> Choice:
    option = step.scheduling.option(choice.schedule.with_knobs(pdl=False))
    others = step.vectorized(option, is_dynamic) if option and choice.schedule.pdl else []
    return next((other for other in others if hold(other.needs, names)), choice)
