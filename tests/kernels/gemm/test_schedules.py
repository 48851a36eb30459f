"""Each way to tile a product, on sizes that leave every edge ragged."""

import itertools

import pytest
import torch

from fusecache.compiler.planning.dispatch import PLACEMENTS, Placement, dispatched, forced, guard_names, shape_at
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.compiler.planning.records import RecordStore
from fusecache.core.arch import Arch
from fusecache.core.errors import SpecError
from fusecache.frontend import parse_specs
from fusecache.kernels.gemm.tiles import TileSchedule
from fusecache.kernels.pins import read_schedule
from fusecache.verify.in_memory import in_memory
from fusecache.verify.trial import Trial
from tests.support import DEVICE, kernel_of, spec_text

from .support import ARCH, plan_of, run, run_each, whole

on_hopper = pytest.mark.skipif(ARCH is not None and ARCH.major != 9, reason="needs sm_90")

ODD = {"m": 67, "k": 77, "n": 131}
LAYOUTS = {
    "nt": (["a: {T}[m, k]", "b: {T}[n, k]"], "a @ b.T"),
    "nn": (["a: {T}[m, k]", "b: {T}[k, n]"], "a @ b"),
    "tn": (["a: {T}[k, m]", "b: {T}[k, n]"], "a.T @ b"),
    "tt": (["a: {T}[k, m]", "b: {T}[n, k]"], "a.T @ b.T"),
    "gated": (["a: {T}[m, k]", "b: {T}[n, k]", "c: {T}[n, k]"], "(a @ b.T).sigmoid() * (a @ c.T)"),
    "gated nn": (["a: {T}[m, k]", "b: {T}[k, 2 * n]"], "(a @ b)[:, :n] - 2 * (a @ b)[:, n:]"),
}


def product(layout, dtype="bf16", result=None):
    inputs, text = LAYOUTS[layout]
    inputs = [*(one.format(T=dtype) for one in inputs), "bias: f16[n]", "scale: f32[m]"]
    # Neither term is 0 where a tile is padded with zeros.
    return plan_of(inputs, [f"y: {result or dtype}[m, n]"], f"y = ({text}) * scale[:, None] + bias.cos()")


def tile(scheduler, tile_m, tile_n, **knobs):
    return read_schedule({"scheduler": scheduler, "tile_m": tile_m, "tile_n": tile_n, "vector": 8, **knobs})


def wgmma(tile_m, tile_n, **knobs):
    return tile("wgmma", tile_m, tile_n, **{"stages": 3, **knobs})


@on_hopper
@pytest.mark.parametrize(
    ("layout", "dtype", "schedule"),
    [
        ("nt", "bf16", wgmma(128, 256, cluster=2)),
        ("nn", "f16", wgmma(128, 128, cluster=2)),
        ("tn", "bf16", wgmma(256, 128)),
        ("tt", "f16", wgmma(64, 32)),
        ("nt", "f16", wgmma(128, 192, pingpong=True, stages=2)),
        ("tn", "bf16", wgmma(64, 64, pingpong=True, cluster=2)),
        ("nt", "bf16", wgmma(128, 96)),
        ("gated", "bf16", wgmma(128, 96, cluster=2)),
        ("gated nn", "f16", wgmma(64, 128, pingpong=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wgmma(layout, dtype, schedule):
    run(product(layout, dtype), {"m": 328, "k": 264, "n": 264}, schedule=schedule)


def test_a_long_k_is_split_evenly_in_a_layer_too():
    plan = plan_of(
        ["x: bf16[..., k]", "w: bf16[n, k]", "bias: bf16[n]"], ["y: bf16[..., n]"], "y = F.linear(x, w, bias)"
    )
    assert len(run(plan, {"...": 17, "k": 16384, "n": 40})) == 2


@on_hopper
@pytest.mark.parametrize(("layout", "tile_m", "k"), [("nt", 64, 4104), ("gated", 128, 1096)])
def test_a_split_adds_up_the_whole_k(layout, tile_m, k):
    plan = product(layout, result="f32")
    run(plan, {"m": 17, "k": k, "n": 40}, schedule=wgmma(tile_m, 32, split=8))


@pytest.mark.parametrize(
    ("layout", "tile_m", "tile_n", "stages"),
    [("nt", 128, 128, 3), ("nn", 16, 64, 4), ("tn", 64, 64, 2), ("tt", 256, 32, 2), ("gated", 16, 32, 8)],
)
def test_mma(layout, tile_m, tile_n, stages):
    schedule = tile("mma", tile_m, tile_n, stages=stages)
    run(product(layout, "f16" if stages == 2 else "bf16"), {"m": 136, "k": 200, "n": 136}, schedule=schedule)


@pytest.mark.parametrize("name", [pytest.param("wgmma", marks=on_hopper), "mma"])
@pytest.mark.parametrize("layout", ["nt", "gated"])
def test_every_tile_that_can_be_pinned(name, layout):
    plan = product(layout)
    scheduling = plan.cases[0].variants[0].steps[0].scheduling
    tiles = itertools.product(TileSchedule.knobs()["tile_m"], TileSchedule.knobs()["tile_n"])
    schedules = list(filter(scheduling.option, (tile(name, *sides, stages=2) for sides in tiles)))
    assert len(schedules) >= 9
    run_each(plan, {"m": 264, "k": 72, "n": 264}, schedules)


@pytest.mark.parametrize("name", ["wgmma", "mma"])
def test_odd_sizes_in_padded_rows_stay_on_the_fast_path(name):
    if name == "wgmma" and ARCH is not None and ARCH.major != 9:
        pytest.skip("needs sm_90")
    schedule = tile(name, 64, 64, peel=True)
    run(product("nt"), ODD, Placement("padded", padding=3), schedule)


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])
def test_any_strides_and_sizes(dtype):
    plan = product("gated" if dtype == "f64" else "tn", dtype)
    for sizes in (ODD, {"m": 1, "k": 1, "n": 1}, {"m": 3, "k": 0, "n": 5}):
        for placement in PLACEMENTS[2:]:
            fast = "wgmma" if ARCH is None or ARCH.major == 9 else "mma vector=8"
            has_contiguous_rows = placement.step == 1 or sizes["n"] == 1
            multiply = fast if sizes["k"] and has_contiguous_rows else "mma vector=1"
            wanted = ["pointwise", multiply] if dtype == "bf16" else ["fma"]
            labels = run(plan, sizes, placement)
            assert len(labels) == len(wanted) and all(map(str.startswith, labels, wanted)), (sizes, placement, labels)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_general_code_reads_any_operands_in_place(layout):
    plan = product(layout)
    case = plan.cases[0]
    general = forced(plan.spec, case, whole(case), whole(case).steps[0].choices[-1:])
    kernel, trial = in_memory([general], ARCH).k, Trial(plan.spec, case.case, ODD, DEVICE)
    assert [trial.mismatch(kernel, placement) for placement in PLACEMENTS] == [""] * len(PLACEMENTS)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt", "gated"])
def test_misaligned_operands_are_copied_as_they_lie(layout):
    plan = product(layout)
    copy, multiply = run(plan, ODD, PLACEMENTS[2])
    assert copy.startswith("pointwise vector=8") and "vector=1" not in multiply


def test_a_batch_that_the_spec_broadcasts_is_copied_once():
    plan = plan_of(["x: f16[b, 1, m, k]", "w: f16[h, k, n]"], ["y: f16[b, h, m, n]"], "y = x @ w")
    sizes = {"b": 3, "h": 5, **ODD}
    copies = plan.cases[0].variants[-1].segmentation.workspace
    assert [shape_at(copy, sizes) for copy in copies] == [(3, 67, 80), (5, 77, 136)]


def test_an_operand_that_the_call_expands_is_not_copied():
    kernel = kernel_of(["x: f16[b, m, k]", "w: f16[b, k, n]"], ["y: f16[b, m, n]"], "y = x @ w")
    x, w = (torch.randint(-2, 3, shape, device=DEVICE).half() for shape in ((3, 5, 7), (7, 9)))
    assert len(kernel.launches(x, w.expand(3, 7, 9))) == 1
    assert torch.equal(kernel(x, w.expand(3, 7, 9)).float(), x.float() @ w.float())


@pytest.mark.parametrize("extra", ["", "specialize = { k = [77] }"])
def test_an_odd_k_is_tuned_as_it_runs(extra):
    inputs, tune = ["a: f16[m, k]", "b: f16[n, k]"], "tune = { m = [64], k = [77, 80], n = [64] }"
    (spec,) = parse_specs(spec_text(inputs, ["y: f16[m, n]"], "y = a @ b.T", f"{tune}\n{extra}"))
    plan = plan_kernel(spec, RecordStore(None, Arch(9, 0)))
    assert sorted(point.sizes["k"] for point in plan.points) == [77, 77, 80]
    for point in plan.points:
        assert point.variant is dispatched(plan.cases[0], guard_names(plan.spec, point.case, point.sizes))[0]


@on_hopper
@pytest.mark.parametrize("layout", ["nt", "gated"])
def test_rows_of_any_alignment_leave_through_shared_memory(layout):
    schedule = wgmma(128, 64, cluster=2, pingpong=True, peel=True)
    run(product(layout), {"m": 267, "k": 72, "n": 163}, schedule=schedule)


@on_hopper
def test_a_result_whose_batches_are_apart_stays_on_tensor_cores():
    kernel = kernel_of(["x: f16[b, m, k]", "w: f16[n, k]"], ["y: f16[b, m, n]"], "y = x @ w.T")
    x, w = (torch.randint(-2, 3, shape, device=DEVICE).half() for shape in ((2, 70, 8), (3001, 8)))
    out = torch.zeros(2, 71, 3001, dtype=torch.half, device=DEVICE)
    (launch,) = kernel.launches(x, w, out=out[:, :70])
    assert "wgmma" in str(launch)
    assert torch.equal(kernel(x, w, out=out[:, :70]).float(), x.float() @ w.float().T) and not out[:, 70].any()


@on_hopper
@pytest.mark.parametrize("names", ["a", "b", "ab"])
def test_transposed_views_stay_on_tensor_cores(names):
    (label,) = run(product("nt"), {"m": 72, "k": 80, "n": 136}, Placement("transposed", transposed=frozenset(names)))
    assert label.startswith("wgmma") and label.count("transposed") == len(names)


@on_hopper
def test_an_odd_width_of_the_result_alone_stays_on_tensor_cores():
    (label,) = run(product("nt"), {"m": 25, "k": 64, "n": 257})
    assert label.startswith("wgmma") and "peel" in label


def planned(schedule, arch="90", extra=""):
    text = spec_text(["a: f16[m, k]", "b: f16[k, n]"], ["y: f16[m, n]"], "y = a @ b", f"schedule = {schedule}\n{extra}")
    return plan_kernel(parse_specs(text)[0], arch=Arch.parse(arch))


@pytest.mark.parametrize(
    ("arch", "schedulers"),
    [("75", {"fma"}), ("80", {"mma"}), ("90", {"wgmma", "mma"}), ("90_virtual", {"mma"}), ("120", {"mma"})],
)
def test_each_chip_gets_what_it_has_whatever_is_pinned(arch, schedulers):
    plan = planned("{ scheduler = 'wgmma', pingpong = false }", arch)
    copies = {"pointwise"} if "mma" in schedulers else set()
    assert {choice.schedule.scheduler for choice in plan.choices()} == schedulers | copies


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("{ height = 256, width = 256 }", "would not fit in the registers"),
        ("{ width = 96 }", "multiple of 64"),
        ("{ split = 2, cluster = 2 }", "neither a cluster nor pingpong"),
        ("{ scheduler = 'row' }", "cannot run this kernel"),
        ("{ resident = true }", "no knob 'resident'"),
    ],
)
def test_impossible_pins_are_refused(schedule, message):
    with pytest.raises(SpecError, match=message):
        planned(schedule)


def test_a_pin_is_refused_if_one_product_of_several_cannot_take_it():
    inputs, body = ["a: f16[m, k]", "b: f16[n, k]", "c: f16[n, k]"], "y = (a @ b.T).to(a.dtype) @ c"
    with pytest.raises(SpecError, match="multiple of 64"):
        plan_of(inputs, ["y: f16[m, k]"], body, "schedule = { width = 96 }")


@on_hopper
@pytest.mark.parametrize("pin", ["cluster = 2", "pingpong = true"])
def test_a_default_split_gives_way_to_a_pin(pin):
    (label,) = run(planned(f"{{ {pin} }}"), {"m": 24, "k": 16, "n": 40})
    assert label.startswith("wgmma") and pin.split()[0] in label


@on_hopper
def test_evenly_padded_rows_of_several_batches_stay_on_the_fast_path():
    plan = plan_of(["x: f16[b, m, k]", "w: f16[n, k]"], ["y: f16[b, m, n]"], "y = x @ w.T")
    (label,) = run(plan, {"b": 3, "m": 24, "k": 16, "n": 40}, Placement("padded", padding=8))
    assert label.startswith("wgmma")


@on_hopper
def test_the_padding_after_a_ragged_row_is_left_alone():
    (label,) = run(product("nt"), {"m": 67, "k": 74, "n": 130}, Placement("padded", padding=6))
    assert label.startswith("wgmma")
