"""Each way of running a loop, at the sizes where it has edges, against the reference."""

import math

import pytest
import torch

from fusecache import SpecError
from fusecache.compiler import pipeline
from fusecache.compiler.planning.dispatch import PLACEMENTS, dispatched, guard_names
from fusecache.compiler.planning.images import in_shared_images
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.compiler.toolchain.nvrtc import nvrtc
from fusecache.core.arch import Arch
from fusecache.frontend import parse_specs
from fusecache.kernels import headers
from fusecache.verify.in_memory import in_memory, pack
from fusecache.verify.trial import Trial
from tests.support import DEVICE, kernel_of, library_of, spec_text

CONTIGUOUS, PADDED, MISALIGNED, STRIDED = PLACEMENTS
BODIES = {
    "softmax": "y = x.softmax(-1)",
    "norm": "y = F.layer_norm(x, (n,), w)",
    "in place": "x += w\ny = x * x.abs().amax(-1, keepdim=True)",
    "pointwise": "y = x * w.flip(0)",
}


def rows_spec(body, pins="", dtype="bf16", extra=""):
    inputs = [f"x: {dtype}[m, n]", f"w: {dtype}[n]"]
    return spec_text(inputs, ["y: f32[m, n]"], BODIES[body], f"schedule = {{ {pins} }}\n{extra}")


def assert_right(text, calls, shows=""):
    (spec,), kernel = parse_specs(text), library_of(text).k
    for sizes, placement in calls:
        trial = Trial(spec, spec.cases[0], dict(zip(spec.size_names, sizes)), DEVICE)
        assert trial.mismatch(kernel, placement) == "", (sizes, placement.name)
        outputs = tuple(trial.new_outputs(placement).values())
        assert shows in kernel.launches(**trial.copy_of_inputs(placement), out=outputs)[0], sizes


@pytest.mark.parametrize("body", ["softmax", "norm", "in place"])
@pytest.mark.parametrize(
    ("pins", "shows"),
    [
        ("staged = true, cluster = 4, threads = 64, unroll = 2, online = true", "staged cluster=4 online"),
        ("resident = true, cluster = 16, threads = 32, unroll = 2, evict = true", "resident cluster=16"),
        ("resident = false, staged = false, cluster = 2, threads = 64, online = true", "64 cluster=2 online"),
    ],
)
def test_a_row_across_a_cluster(body, pins, shows):
    calls = [((3, n), CONTIGUOUS) for n in (8, 1024, 1032, 8192)] + [((3, n), MISALIGNED) for n in (1, 1023, 5001)]
    assert_right(rows_spec(body, pins), calls, shows)


@pytest.mark.parametrize(
    ("body", "dtype"), [("norm", "bf16"), ("softmax", "f64"), ("pointwise", "f8e4m3"), ("in place", "i16")]
)
def test_peeled_rows_at_every_alignment(body, dtype):
    sizes = [(17, n) for n in (1, 7, 15, 17, 67, 257, 1025)]
    assert_right(rows_spec(body, dtype=dtype), [(one, at) for one in sizes for at in (CONTIGUOUS, MISALIGNED)], "peel")


def test_rows_of_no_elements_are_not_read():
    kernel = kernel_of(["x: f32[m, n]"], ["y: f32[m, n]", "z: f32[m]"], "y, z = x * x.sum(-1, keepdim=True), x.sum(-1)")
    assert kernel(torch.ones(12, 8, device=DEVICE)[:, 1:1])[1].tolist() == [0] * 12


def test_halves_of_an_odd_row_keep_their_vectors():
    text = spec_text(["x: bf16[m, 2 * d]"], ["y: bf16[m, d]"], "y = F.silu(x[:, :d]) * x[:, d:]")
    assert_right(text, [((80, 3420), CONTIGUOUS), ((9, 2049), CONTIGUOUS)], "vector=8")


@pytest.mark.parametrize("online", ["true", "false"])
def test_infinities_and_nan_in_a_long_row(online):
    kernel = kernel_of(
        ["x: f32[m, n]"],
        ["y: f32[m, n]", "z: f32[m]"],
        "y, z = x.softmax(-1), x.logsumexp(-1)",
        f"schedule = {{ online = {online} }}",
    )
    x = torch.randn(6, 20_000) - 300
    x[0, :19_000] = x[1] = -math.inf
    x[2, 5], x[3, 19_999], x[4, 7], x[4, 12_000] = math.inf, math.nan, math.inf, -math.inf
    y, z = kernel(x.to(DEVICE))
    torch.testing.assert_close((y.cpu(), z.cpu()), (x.softmax(-1), x.logsumexp(-1)), equal_nan=True)


def test_a_variance_in_one_pass_does_not_cancel():
    kernel = kernel_of(["x: f32[m, n]"], ["y: f32[m]"], "y = x.var(-1)")
    x = (1e4 + 0.1 * torch.randn(3, 30_000)).to(DEVICE)
    assert "online" in kernel.launches(x)[0]
    torch.testing.assert_close(kernel(x).double(), x.double().var(-1), rtol=1e-3, atol=0)


def test_column_sums_share_the_launch_of_the_rows():
    body = "r = x * x.pow(2).mean(-1, keepdim=True)\ny, s, t = r + g, (r * g).sum(0), g.sum(0)"
    text = spec_text(["x: bf16[m, n]", "g: bf16[m, n]"], ["y: bf16[m, n]", "s: f32[n]", "t: f32[n]"], body)
    assert_right(text, [((4225, 264), PADDED)], "resident")
    assert_right(text + "schedule = { prefetch = true }", [((4225, 264), CONTIGUOUS)], "resident prefetch")
    x = torch.zeros(4225, 264, dtype=torch.bfloat16, device=DEVICE)
    assert len(library_of(text).k.launches(x, x)) == 2


def test_sums_that_cannot_be_carried_take_the_other_way():
    text = spec_text(["x: f32[m, n]"], ["s: f32[n]"], "s = (x * x.amax(-1, keepdim=True)).sum(0)")
    assert_right(text, [((4225, 256), STRIDED), ((3, 256), CONTIGUOUS)])


@pytest.mark.parametrize(
    "pins", ["threads = 32, depth = 64", "threads = 512, depth = 4, downward = true", "vector = 2"]
)
def test_transposing_blocks_of_any_shape(pins):
    text = spec_text(["a: f16[m, n]"], ["c: f16[n, m]"], "c = a.T + 1", f"schedule = {{ {pins} }}")
    assert_right(text, [((136, 1048), CONTIGUOUS), ((264, 16), PADDED)], "transpose")


@pytest.mark.parametrize("body", ["softmax", "norm"])
@pytest.mark.parametrize("length", [40, 1000, 2049, 8200])
def test_a_batch_invariant_row_has_the_same_bits_alone_among_many_and_anywhere_in_memory(body, length):
    kernel = library_of(rows_spec(body, dtype="f32", extra="batch_invariant = true\nspecialize = { n = 1000 }")).k
    x, w = torch.randn(256 if length < 2000 else 9, length, device=DEVICE), torch.randn(length, device=DEVICE)
    shifted = torch.cat([w[:1], x[5]])[None, 1:]
    placed = [x[5:6], shifted, x[5:6].repeat_interleave(2, dim=1)[:, ::2], x[5].expand(3, -1)]
    assert len({kernel.launches(one, w)[0] for one in placed}) > 1
    among_many = kernel(x, w)[5]
    assert all(kernel(one, w)[-1].equal(among_many) for one in placed)


def test_a_batch_invariant_reduction_is_never_split():
    extra = "batch_invariant = true"
    for compute, shape in (("y = x.sum(-1)", (70, 300_000)), ("y = x.reshape(m, -1, 8).sum(1)[:, 0]", (70, 16_000))):
        kernel = kernel_of(["x: f32[m, n]"], ["y: f32[m]"], compute, extra)
        x = torch.randn(shape[1], device=DEVICE).expand(shape if DEVICE == "cuda" else (2, shape[1]))
        assert len(kernel.launches(x[:1])) == 1
        assert kernel(x)[-1].equal(kernel(x[:1])[0])


@pytest.mark.parametrize(
    ("pins", "extra", "message"),
    [
        ("thread = 128", "", "did you mean 'threads'"),
        ("threads = 100", "", "threads cannot be 100"),
        ("scheduler = 'pointwise'", "", "the segment has a reduction"),
        ("depth = 8", "", "has no knob 'depth'"),
        ("resident = true, staged = true", "", "either resident or staged"),
        ("unroll = 4", "batch_invariant = true", "fixes the order"),
    ],
)
def test_an_illegal_pin_is_refused_with_its_reason(pins, extra, message):
    with pytest.raises(SpecError, match=message) as refusal:
        plan_kernel(parse_specs(rows_spec("softmax", pins, extra=extra))[0])
    assert refusal.value.source.startswith("schedule")


@pytest.mark.parametrize("arch", [Arch(7, 5), Arch(8, 0)])
def test_older_chips_get_no_schedule_that_needs_a_newer_one(arch):
    (spec,) = parse_specs(rows_spec("softmax", "staged = true, cluster = 8, overlap = true"))
    plan = plan_kernel(spec, arch=arch)
    assert all(c.schedule == c.schedule.with_knobs(staged=False, pdl=False, cluster=1) for c in plan.choices())
    kernel = in_memory([plan], pipeline.native_arch() if DEVICE == "cuda" else None).k
    assert Trial(spec, spec.cases[0], {"m": 2, "n": 40_000}, DEVICE).mismatch(kernel) == ""


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 4096), (4, 65536), (3000, 1024)])
def test_overlapping_launches_in_a_chain_see_all_that_the_last_one_wrote(shape):
    """Each kernel reads what other blocks of the one before it wrote, and overwrites what they read."""
    compute = "z = x.flip(0, 1)\ny = (z * 3 + z.amax(-1, keepdim=True) + z.sum(-1, keepdim=True)) % 1009"
    rows = kernel_of(["x: i32[m, n]"], ["y: i32[m, n]"], compute)
    shift = kernel_of(["x: i32[m, n]"], ["y: i32[m, n]"], "y = x.roll(1, 0) + 1")
    a, b = (torch.randint(1009, shape, dtype=torch.int32, device="cuda") for _ in range(2))
    assert "pdl" in rows.launches(a)[0] and "pdl" in shift.launches(a)[0]
    expected = a.long()
    for _ in range(200):
        z = expected.flip(0, 1)
        expected = ((z * 3 + z.amax(-1, keepdim=True) + z.sum(-1, keepdim=True)) % 1009).roll(1, 0) + 1

    def chain():
        for _ in range(50):
            shift(rows(a, out=b), out=a)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    for _ in range(3):
        graph.replay()
    assert a.long().equal(expected)


def test_a_launch_that_overlaps_waits_before_any_load_and_has_none_that_could_be_moved():
    (spec,) = parse_specs(rows_spec("norm", extra="specialize = { n = 1024 }"))
    ptx = nvrtc().compile(next(plan_kernel(spec).choices()).code.source, headers(), Arch(9, 0), "PTX").decode()
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global") and "ld.global.nc" not in ptx


def test_many_rounds_of_reductions_fit_in_shared_memory():
    pick = "i = v.argmax(-1, keepdim=True)\nv = where(arange(n) == i, -inf, v)\n"
    text = spec_text(["x: f32[m, n]"], ["y: i64[m, 1]"], f"v = x\n{pick * 12}y = i", "specialize = { n = 4096 }")
    step = plan_kernel(parse_specs(text)[0]).cases[0].variants[0].steps[0]
    assert step.choices and all(nvrtc().compile(c.code.source, headers(), Arch(9, 0)) for c in step.choices)
    x = torch.randn(2, 4096, device=DEVICE)
    assert in_memory([plan_kernel(parse_specs(text)[0])], None).k(x.cpu()).equal(x.topk(12)[1][:, -1:].cpu())


def test_every_thread_of_a_row_has_the_same_variance():
    kernel = kernel_of(
        ["x: f32[m, n]"], ["y: f32[m, n]"], "y = x.var(-1, keepdim=True) + 0 * x", "schedule = { online = true }"
    )
    y = kernel(torch.randn(16, 8192, device=DEVICE) + 3)
    assert y.equal(y[:, :1].expand_as(y))


def test_pins_that_cannot_run_a_specialised_size_are_refused():
    text = rows_spec("softmax", "resident = true, cluster = 1", "f32", "specialize = { n = 65536 }")
    with pytest.raises(SpecError, match="cannot run n=65536"):
        plan_kernel(parse_specs(text)[0])


def test_a_scheduler_that_would_be_ignored_is_refused():
    (spec,) = parse_specs(
        spec_text(["x: f32[n]"], ["y: f32[n]"], "y = x.cumsum(0)", "schedule.scheduler = 'pointwise'")
    )
    with pytest.raises(SpecError, match="needs the scan scheduler"):
        plan_kernel(spec)


def test_a_long_batch_invariant_column_of_like_terms_does_not_drift():
    text = spec_text(["x: f32[m, n]"], ["y: f32[n]"], "y = x.sum(0)", "batch_invariant = true")
    assert pack([plan_kernel(parse_specs(text)[0])], Arch(9, 0))
    x = torch.full((200_000, 16), 0.1, device=DEVICE)
    torch.testing.assert_close(library_of(text).k(x), x.double().sum(0).float())


def test_a_row_too_long_for_a_cluster_is_split_over_the_grid():
    (spec,) = parse_specs(spec_text(["x: f32[m, n]"], ["y: f32[m, n]"], "y = x / x.sum(-1, keepdim=True)"))
    (case,) = plan_kernel(spec).cases
    for length, launches in ((300_001, 1), (500_000, 3), (500_001, 3)):
        assert len(dispatched(case, guard_names(spec, case.case, {"m": 100, "n": length}))[1]) == launches


def test_shared_images_hold_every_untuned_function_once():
    (spec,) = parse_specs(spec_text(["x: f16[m, n]"], ["y: f16[m, n]"], "y = x.softmax(-1)"))
    plan = plan_kernel(spec)
    apart, shared = ([choice.code for choice in one.choices()] for one in (plan, in_shared_images(plan)))
    assert len({(code.source, code.function) for code in shared}) == len({code.source for code in apart})
    assert len({code.source for code in shared}) <= len(apart) / 4
    for alone, code in zip(apart, shared):
        own = alone.source.text.partition("k_kernel(")[2]
        assert f" {code.function.name}({own}" in code.source.text and code.launch == alone.launch
        assert code.source.flags == alone.source.flags
