"""No code may touch a wgmma's accumulators while it is in flight. The emulator cannot see that, but ptxas can."""

import pytest

from fusecache.codegen.layout import Layout
from fusecache.compiler.toolchain.nvrtc import Nvrtc, nvrtc
from fusecache.core.arch import Arch
from fusecache.kernels import headers
from fusecache.kernels.gemm.wgmma_shape import WgmmaSchedule

from .support import ARCH, plan_of, run, whole

INPUTS = ["x: bf16[m, k]", "w: bf16[n, k]", "z: f32[m, n]"]
TALL = WgmmaSchedule(256, 32, stages=8, split=2, pdl=True)
SPLIT = WgmmaSchedule(64, 64, stages=8, split=8)


@pytest.fixture
def logs(monkeypatch):
    """Of each attempt to compile."""
    found, attempt = [], Nvrtc._attempt

    def noting(*arguments):
        image, log = attempt(*arguments)
        found.append(log)
        return image, log

    monkeypatch.setattr(Nvrtc, "_attempt", noting)
    return found


def source_of(dtype, compute, schedule):
    (step,) = whole(plan_of(INPUTS, [f"y: {dtype}[m, n]"], compute).cases[0]).steps
    return step.generate(step.scheduling.option(schedule), Layout.ROWS).code.source


def with_one_array():
    """Headers in which the main loop works on the array whose bits a split then takes."""
    files = headers()
    own = "Sum running[Blocks][Count];\n    const u32 previous"
    handing = "finish_steps<Count>(running, previous);\n    hand_over(running, acc);"
    assert own in files["wgmma.cuh"] and handing in files["wgmma.cuh"]
    spoiled = files["wgmma.cuh"].replace(own, "auto& running = acc;\n    const u32 previous")
    return files | {"wgmma.cuh": spoiled.replace(handing, "finish_steps<Count>(running, previous);")}


@pytest.mark.parametrize(
    ("dtype", "compute", "schedule"),
    [
        ("bf16", "y = x @ w.T + z", TALL),
        ("bf16", "y = x @ w.T", SPLIT),
        ("f32", "y = x @ w.T", SPLIT.with_knobs(peel=True)),
    ],
)
def test_an_epilogue_that_takes_the_bits_leaves_the_main_loop_alone(dtype, compute, schedule, logs):
    nvrtc().compile(source_of(dtype, compute, schedule), headers(), Arch(9, 0))
    assert len(logs) == 1 and "GMMA" not in logs[0]


def test_code_that_touches_them_is_compiled_again_to_wait_for_each_wgmma(logs):
    nvrtc().compile(source_of("bf16", "y = x @ w.T + z", TALL), with_one_array(), Arch(9, 0))
    assert ["C7517" in log for log in logs] == [True, False]


@pytest.mark.gpu
@pytest.mark.skipif(ARCH is None or ARCH.chip != "sm_90", reason="wgmma is Hopper's")
@pytest.mark.parametrize("files", [headers, with_one_array])
@pytest.mark.parametrize("k", [120, 2048])
def test_both_forms_are_right(files, k, monkeypatch):
    monkeypatch.setattr("fusecache.verify.in_memory.headers", files)
    run(plan_of(INPUTS, ["y: bf16[m, n]"], "y = x @ w.T + z"), {"m": 264, "k": k, "n": 120}, schedule=TALL)
