"""The emulator finishes asynchronous work as late as it may, so a kernel that lacks a wait gives a wrong result."""

import pytest

from fusecache.codegen.layout import Layout
from fusecache.compiler.planning.dispatch import forced
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.core.errors import FusecacheError
from fusecache.frontend import parse_specs
from fusecache.kernels import headers
from fusecache.kernels.pins import read_schedule
from fusecache.verify.in_memory import in_memory
from fusecache.verify.trial import Trial
from tests.support import spec_text

WGMMA = {"scheduler": "wgmma", "tile_m": 64, "tile_n": 256, "stages": 2}
MMA = {"scheduler": "mma", "tile_m": 64, "tile_n": 64, "vector": 8, "stages": 3}
WAITS = {
    "for cp.async": (MMA, "mma.cuh", "cp_async_wait_group<Stages - 2>();"),
    "for TMA's loads": (WGMMA, "wgmma.cuh", "    mbarrier_wait(full(stage), phase);\n"),
    "for a free stage": (WGMMA, "wgmma.cuh", "mbarrier_wait(empty(stage), phase ^ 1);"),
    "for wgmma, before a stage is reused": (WGMMA, "wgmma.cuh", "wgmma_wait_group<1>();"),
    "for wgmma, before the epilogue": (WGMMA, "wgmma.cuh", "\n    wgmma_wait_group<0>();"),
    "for TMA's stores": (WGMMA, "wgmma.cuh", "tma_store_wait<1>();"),
}


def problem_with(schedule):
    (spec,) = parse_specs(spec_text(["x: f16[m, k]", "w: f16[n, k]"], ["y: f16[m, n]"], "y = x @ w.T"))
    case = plan_kernel(spec).cases[0]
    variant = next(one for one in case.variants if not one.strategy.is_shortcut)
    (step,) = variant.steps
    choice = step.generate(step.scheduling.option(read_schedule(schedule)), Layout.ROWS)
    kernel = in_memory([forced(spec, case, variant, [choice])], None).k
    try:
        return Trial(spec, case.case, {"m": 64, "k": 384, "n": 256}, "cpu").mismatch(kernel)
    except FusecacheError as error:
        assert "cannot build" not in str(error)
        return str(error)


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_that_is_removed_shows(wait, monkeypatch):
    schedule, header, line = WAITS[wait]
    assert problem_with(schedule) == ""
    files = headers()
    assert files[header].count(line) == 1
    spoiled = files | {header: files[header].replace(line, ";")}
    monkeypatch.setattr("fusecache.verify.in_memory.headers", lambda: spoiled)
    assert problem_with(schedule)
