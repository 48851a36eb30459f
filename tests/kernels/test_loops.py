"""Tiles, columns, splits and selection, each in every schedule that fits, against the reference."""

import random

import pytest
import torch

from fusecache import SpecWarning
from fusecache.compiler import pipeline
from fusecache.compiler.planning.dispatch import CONTIGUOUS, PLACEMENTS, dispatched, forced, guard_names, hold
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.compiler.toolchain.compiler import Compiler
from fusecache.core.arch import Arch
from fusecache.frontend import parse_specs
from fusecache.kernels import headers
from fusecache.kernels.reduction.column_code import ColumnSchedule
from fusecache.verify.in_memory import in_memory
from fusecache.verify.trial import Trial
from tests.kernels.support import awkward, pinned, sorts_like_pytorch
from tests.support import DEVICE, ROOT, kernel_of, spec_text

FUSIONS = {spec.name: spec for spec in pipeline.load_specs(ROOT / "benchmarks" / "fusions")}
ARCH = pipeline.native_arch() if DEVICE == "cuda" else None
PADDED = PLACEMENTS[1]


def assert_right(spec, sizes, shows, variant="", spoil=None):
    """Runs the variant with its first choices that are correct at these sizes, and then with other candidates."""
    case = plan_kernel(spec, **({"arch": ARCH} if ARCH else {})).cases[0]
    chosen = next(one for one in case.variants if one.strategy.label == variant)
    trial, generator, labels = Trial(spec, case.case, sizes, DEVICE), random.Random(0), set()
    if spoil:
        spoil(trial.inputs)
    for turn, placement in enumerate([CONTIGUOUS, PADDED, *[CONTIGUOUS] * (6 if ARCH else 1)]):
        names, choices = guard_names(spec, case.case, sizes, placement), []
        for step in chosen.steps:
            options = step.scheduling.candidates(sizes) if turn > 1 else []
            others = step.vectorized(generator.choice(options), True) if options else []
            own = sorted(step.choices, key=lambda one: shows not in one.code.label)
            choices.append(next((one for one in (*others, *own) if hold(one.needs, names)), None))
        if all(choices):
            labels |= {choice.code.label for choice in choices}
            kernel = in_memory([forced(spec, case, chosen, choices)], ARCH)[spec.name]
            assert trial.mismatch(kernel, placement) == "", [choice.code.label for choice in choices]
    assert any(shows in label for label in labels), labels


SPLIT = "split over the grid"


@pytest.mark.parametrize(
    ("name", "sizes", "shows", "variant"),
    [
        ("stencil5", {"m": 21, "n": 70}, "tile vector=2", ""),
        ("stencil5", {"m": 3, "n": 37}, "tile vector=1", ""),
        ("blur3x3", {"b": 2, "h": 7, "w": 24}, "tile vector=8", ""),
        ("causal_conv1d", {"b": 2, "c": 5, "s": 8}, "tile vector=8", ""),
        ("resnet_stem", {"b": 2, "c": 3, "h": 5, "w": 8}, "tile vector=8", ""),
        ("pyramid_merge", {"b": 2, "c": 2, "h": 5, "w": 8}, "tile vector=4", ""),
        ("box_iou", {"n": 19, "m": 36}, "tile vector=4", ""),
        ("rotary_from_positions", {"t": 3, "h": 7}, "tile vector=8", ""),
        ("centre_points", {"n": 1000}, "pointwise vector=2", SPLIT),
        ("normalize_image", {"b": 2, "h": 6, "w": 12}, "contiguous", ""),
        ("cast_and_transpose", {"m": 136, "n": 264}, "row vector=8", SPLIT),
        ("gelu_grad_transposed", {"t": 200, "d": 136}, "column vector=8", SPLIT),
        ("nearest_center", {"n": 300, "k": 37}, "column vector=4", ""),
        ("gravity", {"n": 200}, "column vector=4", SPLIT),
        ("layernorm_channels_first", {"b": 2, "c": 150, "p": 40}, "resident", ""),
        ("segmentation_argmax", {"b": 2, "c": 300, "p": 24}, "resident", ""),
        ("softmax_dim0", {"m": 700, "n": 40}, "resident", SPLIT),
        ("standardize_features", {"n": 515, "d": 12}, "resident", SPLIT),
        ("whiten", {"n": 9000}, "resident", SPLIT),
        ("batch_statistics", {"b": 3, "c": 2, "h": 6, "w": 12}, "row", "innermost dims first"),
        ("sinkhorn_step", {"m": 40, "n": 256}, "resident", "column sums carried along"),
        ("patch_merging", {"b": 2, "h": 2, "w": 3, "c": 24}, "resident", ""),
        ("alibi_softmax", {"b": 2, "h": 3, "s": 40}, "resident", ""),
        ("render_rays", {"r": 5, "s": 24}, "scan", ""),
        ("scatter_messages", {"n": 9, "d": 96, "e": 50}, "strip=32", ""),
        ("unpatchify", {"b": 2, "h": 3, "w": 24, "c": 16}, "packed", ""),
        ("triangle_gates", {"n": 8, "c": 88}, "packed", ""),
        ("attentive_pooling", {"b": 2, "c": 3, "t": 300}, "row vector=4", ""),
        ("sparse_terms", {"b": 2, "t": 9, "v": 70}, "column vector=2", ""),
        ("video_rms_norm", {"b": 2, "c": 20, "t": 1, "h": 3, "w": 7}, "column vector=1 unroll=16", ""),
        ("wavenet_gate", {"b": 2, "c": 3, "t": 101}, "pointwise vector=1 unroll=8", ""),
        ("edge_features", {"n": 9, "e": 30, "k": 50}, "any row length", ""),
        ("pairwise_sigmoid_loss", {"n": 200}, "row vector=8", SPLIT),
        ("timestep_norm", {"b": 2, "p": 300, "c": 8}, "resident", "outer dims first"),
        ("timestep_norm", {"b": 1, "p": 70, "c": 5}, "row", "outer dims first"),
        ("timestep_norm", {"b": 2, "p": 9, "c": 8}, "row", ""),
        ("bert_embeddings", {"b": 2, "s": 5, "v": 9, "d": 640}, "unroll=3", ""),
        ("multimodal_rotary", {"t": 3, "h": 7}, "tile vector=8", ""),
        ("late_interaction", {"b": 2, "q": 5, "d": 44}, "row vector=4", ""),
        ("log_depth_loss", {"b": 8, "h": 70, "w": 37}, "contiguous", SPLIT),
        ("clipped_objective", {"b": 5, "t": 300}, "row vector=4", ""),
        ("tall_gram", {"t": 700, "m": 64, "n": 64}, "column", "K split over the grid"),
    ],
    ids=lambda value: value if isinstance(value, str) and value in FUSIONS else "",
)
def test_a_fusion_is_right_in_its_own_loop(name, sizes, shows, variant):
    assert_right(FUSIONS[name], sizes, shows, variant)


@pytest.mark.parametrize(
    ("sizes", "shows"),
    [
        ((2, 24, 4, 6), "threads_down=16 prefetch pdl; contiguous, any row length"),
        ((2, 24, 7, 11), "ragged down"),
        ((2, 67, 4, 8), "ragged across"),
    ],
)
def test_a_transposition_of_sides_that_are_not_whole_vectors(sizes, shows):
    assert_right(FUSIONS["to_channels_last"], dict(zip("bchw", sizes)), shows)


@pytest.mark.parametrize(("side", "shows"), [(7, "any row length"), (6, "pointwise vector=4")])
def test_short_rows_of_any_length(side, shows):
    (spec,) = parse_specs(
        spec_text(["x: f16[b, c, h, h]", "s: f16[c]"], ["y: f16[b, c, h, h]"], "y = x * s[:, None, None]")
    )
    assert_right(spec, {"b": 4, "c": 6, "h": side}, shows)


def test_the_statistics_of_channels_with_short_runs_go_down_columns():
    (spec,) = parse_specs(spec_text(["x: f32[b, c, t]"], ["y: f32[b, c, t]"], "y = x / x.std((0, 2), keepdim=True)"))
    assert_right(spec, {"b": 70, "c": 8, "t": 7}, "column", "outer dims first")


def with_special_columns(inputs):
    """Whole parts of a column are masked, and others hold an infinity, a NaN or a large offset."""
    x = inputs["x"]
    x[:300, 0], x[:, 1], x[400, 2], x[5, 3] = -torch.inf, -torch.inf, torch.inf, torch.nan
    x[:, 4] += 1000


@pytest.mark.parametrize("compute", ["x.softmax(0)", "x - x.logsumexp(0)", "x / x.std(0)"])
def test_a_shifted_sum_in_parts_keeps_infinities_and_digits(compute):
    (spec,) = parse_specs(spec_text(["x: f32[m, n]"], ["y: f32[m, n]"], f"y = {compute}"))
    assert_right(spec, {"m": 600, "n": 8}, "resident", SPLIT, with_special_columns)


def test_a_column_that_one_thread_covers_has_no_exchange():
    (spec,) = parse_specs(spec_text(["x: bf16[m, 8, n]"], ["y: bf16[m, n]"], "y = x.sum(1)"))
    case = plan_kernel(spec).cases[0]
    (step,) = dispatched(case, guard_names(spec, case.case, {"m": 4096, "n": 4096}))[0].steps
    for unroll, exchanges in ((8, False), (2, True)):
        choice = step.vectorized(step.scheduling.option(ColumnSchedule(4, unroll, 512)), True)[0]
        assert ("reduce_down_block" in choice.code.source.text) == exchanges


def test_a_resident_column_adds_each_pair_once():
    inputs, compute = ["x: f32[n]", "centres: f32[16]"], "y = (x[None] - centres[:, None]).abs().sum(0)"
    (spec,) = parse_specs(spec_text(inputs, ["y: f32[n]"], compute))
    case = plan_kernel(spec, **({"arch": ARCH} if ARCH else {})).cases[0]
    variant, _ = dispatched(case, guard_names(spec, case.case, {"n": 4096}))
    (step,) = variant.steps
    choices = step.vectorized(step.scheduling.option(ColumnSchedule(4, 8, 128, resident=True)), True)[:1]
    kernel = in_memory([forced(spec, case, variant, choices)], ARCH)[spec.name]
    x, centres = torch.arange(4096.0, device=DEVICE), torch.arange(16.0, device=DEVICE)
    assert kernel(x, centres).equal((x[None] - centres[:, None]).abs().sum(0))


def test_a_residual_stream_is_right_in_the_workspace_that_it_reuses():
    layers = "h = x\nfor n in range(4):\n    h = h + F.linear(F.rms_norm(h, (d,)), w[n]).tanh()"
    (spec,) = parse_specs(spec_text(["x: f32[t, d]", "w: f32[4, d, d]"], ["h: f32[t, d]"], layers))
    x, w = torch.randn(70, 24, device=DEVICE), torch.randn(4, 24, 24, device=DEVICE) / 5
    h = x.double()
    for weight in w.double():
        h = h + (torch.nn.functional.rms_norm(h, (24,), eps=2**-23) @ weight.T).tanh()
    kernel = in_memory([plan_kernel(spec, **({"arch": ARCH} if ARCH else {}))], ARCH).k
    torch.testing.assert_close(kernel(x, w), h.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_topk_of_long_rows_is_stable_in_any_order(dtype):
    name = {torch.float32: "f32", torch.float64: "f64"}[dtype]
    outputs, pins = [f"v: {name}[m, k]", "i: i64[m, k]"], pinned(scheduler="threshold", threads=64, unroll=4)
    kernel = kernel_of([f"x: {name}[m, n]", "k: size"], outputs, "v, i = x.topk(k)", pins)
    rising = torch.arange(5000, dtype=dtype)
    # In the last row a few threads own all the large items, so more are found than fit.
    rows = torch.stack([awkward(5000, dtype=dtype), rising, -rising, rising * 0, rising + 1e4 * (rising % 64 < 31)])
    for x in (rows, rows[:, :1030].contiguous()):
        for k in (1, 7, 32):
            assert "threshold" in kernel.launches(x.to(DEVICE), k)[0]
            assert sorts_like_pytorch(kernel, x, descending=True, k=k)


def test_the_position_of_an_extreme_is_the_first_also_among_infinities_and_nans():
    kernel = kernel_of(["x: f32[m, n]"], ["a: i64[m]", "b: i64[m]"], "a, b = x.argmax(1), x.argmin(1)")
    x = awkward(6, 2000)
    x[0], x[1], x[2] = -torch.inf, torch.inf, x[2].nan_to_num(0.0)
    assert [one.tolist() for one in kernel(x.to(DEVICE))] == [x.argmax(1).tolist(), x.argmin(1).tolist()]


def test_a_division_of_what_is_often_zero_has_the_bits_of_any_other():
    kernel = kernel_of(["a: f32[m]", "b: f32[n]"], ["y: f32[m, n]"], "y = where(a != 7, a, 0)[:, None] / b")
    values = torch.tensor([0.0, -0.0, 1e-44, -1e-38, 3.0, -3e38, torch.inf, torch.nan])
    result, expected = kernel(values.to(DEVICE), values.to(DEVICE)).cpu(), values[:, None] / values
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.signbit() & ~result.isnan(), expected.signbit() & ~expected.isnan())


@pytest.mark.parametrize(
    "compute",
    ["y = x * x.mean(1, keepdim=True)\nz = y.sum(0)", "y = F.layer_norm(x, (n,))\nz = y.logsumexp(0)"],
    ids=["one round", "two rounds and a maximum"],
)
def test_a_cluster_carries_the_sums_of_wide_rows(compute):
    """Each cluster takes five or six rows, and so comes round to both phases of both exchanges."""
    (spec,) = parse_specs(spec_text(["x: f32[m, n]"], ["y: f32[m, n]", "z: f32[n]"], compute))
    assert_right(spec, {"m": 1330, "n": 4104}, "cluster=8", "column sums carried along")


@pytest.mark.parametrize(("rows", "width"), [(270, 8200), (140, 16392), (125, 32776)])
def test_wide_rows_are_carried_in_fewer_parts(rows, width):
    compute = "y = x / x.abs().amax(1, keepdim=True)\nz = y.sum(0)"
    (spec,) = parse_specs(spec_text(["x: bf16[m, n]"], ["y: bf16[m, n]", "z: f32[n]"], compute))
    assert_right(spec, {"m": rows, "n": width}, "resident", "column sums carried along")


def test_a_cluster_that_carries_sums_stays_within_its_shared_memory():
    variances = " + ".join(f"(x + {number}).var(1, keepdim=True)" for number in range(2, 9))
    compute = f"y = x * ({variances})\nz = y.sum(0)"
    text = spec_text(["x: f32[m, n]"], ["y: f32[m, n]", "z: f32[n]"], compute, pinned(online=True))
    case, compiler = plan_kernel(*parse_specs(text)).cases[0], Compiler(Arch(9, 0), headers())
    step = next(one for one in case.variants if one.strategy.carries).steps[0]
    assert compiler.compile(step.choices[-1].code.source).startswith(b"\x7fELF")


def test_two_carried_sums_of_one_value_are_both_stored():
    compute = "a = (x * w.exp()).sum(0)\nb = (x * w[None].exp()).sum(0)\nr = x.sum(1)"
    (spec,) = parse_specs(spec_text(["x: f32[m, n]", "w: f32[n]"], ["a: f32[n]", "b: f32[n]", "r: f32[m]"], compute))
    assert_right(spec, {"m": 40, "n": 256}, "resident", "column sums carried along")


@pytest.mark.parametrize(
    ("output", "compute", "pins"),
    [("m", "x.sum((1, 2))", {"scheduler": "row", "resident": True}), ("m, 3, 3", "x.mT * 1", {"threads_down": 8})],
)
def test_a_pin_for_a_loop_that_is_unrolled_still_builds(output, compute, pins):
    with pytest.warns(SpecWarning, match="has no effect"):
        kernel = kernel_of(["x: f32[m, 3, 3]"], [f"y: f32[{output}]"], f"y = {compute}", pinned(**pins))
    x = torch.arange(72.0, device=DEVICE).view(8, 3, 3)
    assert torch.equal(kernel(x), eval(compute))
