"""`fusecache bench`."""

from __future__ import annotations

import contextlib
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from fusecache.bench import workloads
from fusecache.bench.report.results import show_equal
from fusecache.compiler import pipeline
from fusecache.compiler.planning.records import RecordStore
from fusecache.compiler.planning.sizes import show_sizes
from fusecache.compiler.toolchain.nvrtc import default_jobs, nvrtc
from fusecache.core import __version__

from . import common
from .common import need_gpu, note, print_json, print_table, progress_bar

# For each value of --peers: whether to time eager PyTorch, and how many of torch.compile's modes.
_PEERS = {"none": (False, 0), "eager": (True, 0), "compile": (True, 1), "all": (True, 2)}


@click.command()
@common.specs_argument
@common.size_option
@click.option(
    "--workloads",
    "paths",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A TOML file of kernels and sizes to time. May be repeated.",
)
@click.option(
    "--peers",
    type=click.Choice(list(_PEERS)),
    default="all",
    show_default=True,
    help="compile adds torch.compile to eager PyTorch and cuda.compute, and all its max-autotune mode too.",
)
@common.only_option
@common.jobs_option
@common.toolchain_options
@common.json_option
def bench(
    specs: list[Path],
    sizes: dict[str, int],
    paths: tuple[Path, ...],
    peers: str,
    only: tuple[str, ...],
    jobs: int | None,
    as_json: bool,
) -> None:
    """Time kernels beside the memory floor and PyTorch, by default at the sizes that they are tuned at."""
    if paths and sizes:
        raise click.UsageError("--size and --workloads exclude each other")
    kernels = [kernel for kernel in pipeline.read_kernels(specs, only) if not only or kernel.name in only]
    listed = [workload for path in paths for workload in workloads.from_file(path, kernels, only)]
    chosen = listed if paths else list(workloads.from_specs(kernels, sizes))
    gpu, arch = need_gpu("bench"), pipeline.native_arch()
    import torch

    from fusecache.bench.benchmark import Benchmark
    from fusecache.bench.floor import measure_floor
    from fusecache.bench.peers import COMPILE_MODES, compile_ahead

    eager, modes = _PEERS[peers][0], COMPILE_MODES[: _PEERS[peers][1]]
    with progress_bar() as bar:
        task = bar.add_task("compiling", total=len(chosen))
        with ThreadPoolExecutor(1) as beside:
            beside.submit(compile_ahead, chosen, modes, jobs or default_jobs())
            benchmark = Benchmark(chosen, RecordStore(pipeline.tuning_folder(specs), arch), jobs)
        floor, rows = measure_floor(arch), []
        with contextlib.suppress(KeyboardInterrupt):  # what was measured is still shown
            for row in benchmark.rows(floor, eager, modes):
                rows.append(row)
                bar.update(task, advance=1, description="timing")
                for problem in row["problems"]:
                    note(problem)
    versions = {"fusecache": __version__, "torch": torch.__version__, "nvrtc": nvrtc().version}
    if as_json:
        print_json({"gpu": gpu, **versions, "floor": floor._asdict(), "rows": rows})
    else:
        _print_rows(rows, f"Microseconds for one call on {gpu}. The floor is {floor}.")
    if len(rows) < len(chosen):
        raise click.Abort


def _print_rows(rows: list[dict[str, Any]], legend: str) -> None:
    columns = {
        "kernel": [row["kernel"] for row in rows],
        "sizes": [show_sizes(row["sizes"]) + show_equal(row["equal"]) for row in rows],
        "floor": [row["floor"] for row in rows],
        "fusecache": [row["fusecache"] for row in rows],
        "of floor": [row["floor"] and f"{row['floor'] / row['fusecache']:.0%}" for row in rows],
        "untuned": [row["untuned"] for row in rows],
        "eager": [row["eager"] for row in rows],
        "torch.compile": [row["compile"] for row in rows],
        "speed-up": [row["compile"] and f"{row['compile'] / row['fusecache']:.2f}x" for row in rows],
    }
    optional = {
        "cuda.compute": [row["cuda_compute"] for row in rows],
        "cuBLASLt": [row["cublaslt"] for row in rows],
        "built-in": [row["builtin"] for row in rows],
        **{name: [row.get(name) for row in rows] for name in ("flash", "cudnn", "flex")},
        "target": [_verdict(row) for row in rows],
    }
    columns |= {header: cells for header, cells in optional.items() if any(cells)}
    print_table(list(columns), zip(*columns.values()))
    click.echo(legend)
    for group in dict.fromkeys(row["group"] for row in rows):
        if ratios := [row["compile"] / row["fusecache"] for row in rows if row["compile"] and row["group"] == group]:
            mean = statistics.geometric_mean(ratios)
            click.echo(
                f"The geometric mean of the speed-ups over torch.compile is {mean:.2f}x{group and f' for {group}'}."
            )


def _verdict(row: dict[str, Any]) -> str:
    return f"{row['target']:g} {'met' if row['fusecache'] <= row['target'] else 'MISSED'}" if row["target"] else ""
