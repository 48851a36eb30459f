"""`fusecache build`."""

from __future__ import annotations

from pathlib import Path

import click

from fusecache.compiler import pipeline
from fusecache.compiler.toolchain.ray_cluster import connect
from fusecache.compiler.toolchain.writer import check_version
from fusecache.core.arch import Arch
from fusecache.core.errors import FusecacheError

from . import common
from .common import need_gpu, note, print_json, print_table, progress_bar
from .common import parse_archs as parse_archs
from .tune import tune_missing


def _version(context: click.Context, parameter: click.Parameter, version: str | None) -> str | None:
    if version is not None:
        with common.bad_parameter():
            check_version(version)
    return version


@click.command()
@common.specs_argument
@click.option(
    "--arch",
    "archs",
    multiple=True,
    default=["native"],
    callback=parse_archs,
    metavar="ARCH",
    help="Such as 90_real, sm_90, 9.0+PTX, 100f_real, 80_virtual or native, the default. May be repeated, or a list.",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False), default="dist/kernels.fcb", show_default=True)
@click.option("--version", callback=_version, help="Stamp the bundle with this, such as 1.4.0 or a commit's hash.")
@click.option("--tune", is_flag=True, help="First tune what has no record, for each architecture that has a GPU here.")
@click.option("--require-tuned", is_flag=True, help="Fail if anything has no record.")
@click.option("--inference", is_flag=True, help="Leave out the gradients that `backward = true` derives.")
@common.only_option
@common.jobs_option
@common.toolchain_options
@common.ray_option
@common.json_option
def build(
    specs: list[Path],
    archs: list[Arch],
    output: str,
    version: str | None,
    tune: bool,
    require_tuned: bool,
    inference: bool,
    only: tuple[str, ...],
    jobs: int | None,
    ray: str | None,
    as_json: bool,
) -> None:
    """Compile specs into a bundle. Needs no GPU."""
    real = [arch for arch in archs if not arch.virtual]
    if tune and not real:
        raise click.UsageError("--tune needs a real architecture, since PTX is never tuned")
    if tune:
        pipeline.protect_sources(output, specs)  # now, rather than after an hour of tuning
    if tune and ray is None:
        need_gpu("build --tune")
    with connect(ray) as cluster:
        results = []
        if tune:
            results = tune_missing(
                specs, only, jobs, archs=real, every_arch=False, cluster=cluster, inference=inference
            )
        if not all(tuned.record for tuned in results):
            raise FusecacheError("tuning failed, so nothing was built")
        with progress_bar() as bar:
            task = bar.add_task("compiling", total=None)
            built = pipeline.build(
                specs,
                map(str, archs),
                output,
                only=only,
                require_tuned=require_tuned,
                jobs=jobs,
                on_compiled=lambda: bar.advance(task),
                version=version,
                remote=cluster,
                inference=inference,
            )
    for path in built.stale_records:
        note(f"{path} is stale and was not used: `fusecache tune --prune` replaces it")
    if as_json:
        print_json({"path": str(built.path), "kernels": [summary._asdict() for summary in built.kernels]})
        return
    rows = ((k.kernel, k.arch, k.cubins, _source_of_schedules(k.tuned_points, k.points)) for k in built.kernels)
    print_table(("kernel", "arch", "cubins", "schedules"), rows)
    click.echo(f"wrote {built.path} ({built.size / 1e6:.1f} MB)")


def _source_of_schedules(tuned: int, points: int) -> str:
    if not tuned:
        return "heuristics"
    return "tuned" if tuned == points else f"tuned at {tuned} of {points} points, heuristics elsewhere"
