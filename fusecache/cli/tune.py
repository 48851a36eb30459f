"""`fusecache tune`."""

from __future__ import annotations

import contextlib
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from fusecache.compiler import pipeline
from fusecache.compiler.planning.records import Record, RecordStore
from fusecache.compiler.planning.sizes import show_sizes
from fusecache.compiler.planning.used_sizes import FILE, keep_used_sizes
from fusecache.compiler.toolchain import settings
from fusecache.compiler.toolchain.nvrtc import nvrtc
from fusecache.compiler.toolchain.ray_cluster import RayCluster, connect
from fusecache.core.arch import Arch
from fusecache.core.errors import DeviceError, FusecacheError
from fusecache.tuning import tuner
from fusecache.tuning.gpus import Fleet, local_fleet
from fusecache.tuning.ray_workers import cluster_fleet
from fusecache.tuning.usage import most_used

from . import common
from .common import need_gpu, note, parse_archs, print_json, print_table, progress_bar


def tune_missing(
    specs: list[Path],
    only: Sequence[str],
    jobs: int | None,
    budget: float = math.inf,
    again: bool = False,
    prune: bool = False,
    *,
    archs: Sequence[Arch] = (),
    every_arch: bool = True,
    cluster: RayCluster | None = None,
    inference: bool = False,
) -> list[tuner.Tuned]:
    """Tunes for each kind of GPU that there is, or for those of `archs`. With `every_arch`, none may lack a GPU."""
    kernels, are_all = pipeline.read_kernels(specs, only), pipeline.covers_tuning_folder(specs, only)
    if inference:
        kernels, are_all = [kernel for kernel in kernels if not kernel.is_derived], False
    if prune and not are_all:
        raise click.UsageError("--prune needs the whole folder of specs and no --only, since kernels share records")
    if cluster is None:
        need_gpu("tune")
    fleet = _wanted(cluster_fleet(cluster, note) if cluster else local_fleet(), archs, every_arch)
    deadline, results = time.monotonic() + budget, list[tuner.Tuned]()
    for arch, workers in sorted(fleet.items()):
        records = RecordStore(pipeline.tuning_folder(specs), arch)
        plans = list(pipeline.plan_kernels(kernels, RecordStore(None, arch)))
        if tasks := tuner.missing_tasks(plans, records, again):
            running = tuner.tune(
                tasks, records, arch.chip, jobs=jobs, budget=deadline - time.monotonic(), worker=workers
            )
            with _some_cache(), progress_bar() as bar, contextlib.closing(running):
                for tuned in bar.track(running, total=len(tasks), description=f"tuning {arch.chip}"):
                    results.append(tuned)
                    for problem in tuned.problems:
                        note(problem)
        unused = dict.fromkeys(records.outdone() if are_all else (), "outdone by another of its point")
        for path, state in (unused | dict.fromkeys(pipeline.stale_records(records, plans, are_all), "stale")).items():
            if prune:
                path.unlink(missing_ok=True)
            note(f"removed {path}, which was {state}" if prune else f"{path} is {state}: --prune removes it")
    return results


def _wanted(fleet: Fleet, archs: Sequence[Arch], every_arch: bool) -> Fleet:
    asked = {Arch(arch.major, arch.minor) for arch in archs}
    chips = [chip for chip in fleet if (chip in asked if asked else chip.chip in nvrtc().chips)]
    if not chips or (every_arch and len(chips) < len(asked)):
        lacking = " or ".join(chip.chip for chip in sorted(asked - set(chips))) or "one that fusecache builds for"
        present = ", ".join(chip.chip for chip in sorted(fleet))
        raise DeviceError(f"tuning needs a GPU that is {lacking}, and there is only {present}")
    for chip in chips:
        nvrtc().check(chip)
    return {chip: fleet[chip] for chip in chips}


@contextlib.contextmanager
def _some_cache() -> Iterator[None]:
    """Candidates pass between processes through the cache, so --no-cache gets one that does not last."""
    with contextlib.ExitStack() as stack:
        if not settings.current().use_cache:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fusecache-")))
            stack.enter_context(settings.using(settings.current()._replace(cache_dir=folder, use_cache=True)))
        yield


def _real_archs(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> list[Arch]:
    archs = parse_archs(context, parameter, words) if words else []
    real = [arch for arch in archs if not arch.virtual]  # of 9.0+PTX, the cubins are tuned
    if virtual := next((arch for arch in archs if arch._replace(virtual=False) not in real), None):
        raise click.BadParameter(f"{virtual} is never tuned, since PTX runs on many chips")
    return real


@click.command()
@common.specs_argument
@click.option(
    "--arch",
    "archs",
    multiple=True,
    callback=_real_archs,
    metavar="ARCH",
    help="Use only GPUs of this kind. May be repeated, or be a list.",
)
@click.option(
    "--budget",
    type=click.FloatRange(0),
    default=math.inf,
    metavar="SECONDS",
    help="Start nothing new after this long. A later run goes on.",
)
@click.option(
    "--usage",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="From now on, also tune at the commonest sizes in this JSON of `kernels.usage()`. May be repeated.",
)
@click.option(
    "--top", type=click.IntRange(1, 32), default=4, show_default=True, help="How many sizes of a kernel --usage takes."
)
@click.option("--again", is_flag=True, help="Also measure what has a record.")
@click.option("--prune", is_flag=True, help="Delete the records that no kernel of the folder uses.")
@common.only_option
@common.jobs_option
@common.toolchain_options
@common.ray_option
@common.json_option
def tune(
    specs: list[Path],
    archs: list[Arch],
    budget: float,
    usage: tuple[Path, ...],
    top: int,
    again: bool,
    prune: bool,
    only: tuple[str, ...],
    jobs: int | None,
    ray: str | None,
    as_json: bool,
) -> None:
    """Measure schedules on every GPU, and write a record of the best for each size that has none."""
    with connect(ray) as cluster:
        if usage:
            _take_usage(specs, only, usage, top, needs_gpu=cluster is None)
        results = tune_missing(specs, only, jobs, budget, again, prune, archs=archs, cluster=cluster)
    done = sorted(
        ((t.record, t) for t in results if t.record), key=lambda pair: (pair[0].kernel, pair[1].chip, pair[0].sizes)
    )
    if as_json:
        print_json([{**record.model_dump(), "arch": tuned.chip, "candidates": tuned.timed} for record, tuned in done])
    elif done:
        headers = ("kernel", "arch", "sizes", "default us", "tuned us", "schedule")
        print_table(headers, (_row(record, tuned) for record, tuned in done))
    if waiting := sum(not tuned.record and not tuned.problems for tuned in results):
        note(f"the budget ran out with {waiting} points to go: run `fusecache tune` again to go on")
    if not results:
        note("every point has a record already")
    if any(tuned.problems and not tuned.record for tuned in results):
        sys.exit(1)


def _take_usage(specs: list[Path], only: Sequence[str], files: Sequence[Path], top: int, needs_gpu: bool) -> None:
    if not (sizes := most_used(files, pipeline.read_kernels(specs, only), top)):
        raise FusecacheError(
            f"{', '.join(map(str, files))}: there is no call of these kernels, at sizes that they take"
        )
    if needs_gpu:
        need_gpu("tune")
    keep_used_sizes(folder := pipeline.tuning_folder(specs), sizes)
    note(f"wrote the sizes of {len(sizes)} kernels to {folder / FILE}: commit it with the records")


def _row(record: Record, tuned: tuner.Tuned) -> tuple[object, ...]:
    sizes = show_sizes(tuned.task.point.sizes)
    return record.kernel, tuned.chip, sizes, record.default_microseconds, record.microseconds, str(record.winner)
