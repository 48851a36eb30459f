"""Plans of large calls, by their launches, blocks, bytes and workspace. None of them is run."""

import warnings

import pytest

from fusecache import SpecWarning
from fusecache.compiler import pipeline
from fusecache.compiler.planning.dispatch import dispatched, guard_names
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.compiler.planning.records import RecordStore
from fusecache.compiler.planning.sizes import tuning_sizes
from fusecache.compiler.planning.workspace import workspace_of
from fusecache.core.arch import Arch
from fusecache.core.formula import evaluate
from fusecache.frontend import parse_specs
from fusecache.lower.traffic import bytes_of, reads_and_writes
from tests.support import ROOT, spec_text

FUSIONS = {spec.name: spec for spec in pipeline.load_specs(ROOT / "benchmarks" / "fusions")}


class Call:
    def __init__(self, spec, **sizes):
        self.plan = plan_kernel(spec)
        case = self.plan.cases[0]
        names = guard_names(spec, case.case, sizes or tuning_sizes(spec, case.case)[0])
        variant, self.choices = dispatched(case, names)
        self.blocks = [evaluate(choice.code.launch["grid"], names) for choice in self.choices]
        self.moved = [
            sum(sum(side.values()) for side in reads_and_writes(segment, names))
            for segment in variant.segmentation.segments
        ]
        program = case.case.program
        tensors = [*program.inputs, *(write.buffer for write in (*program.outputs, *program.updates))]
        self.least = sum(bytes_of(tensor, names) for tensor in tensors)
        slots = workspace_of(variant.segmentation, variant.steps).slots
        self.workspace = sum(evaluate(size, names) for size in slots.values())
        self.functions = len({choice.code.source for choice in self.plan.choices()})


def call_of(inputs, outputs, compute, **sizes):
    return Call(*parse_specs(spec_text(inputs, outputs, compute)), **sizes)


# For each: what its heaviest launch runs, its launches, and its traffic as a multiple of its inputs and outputs.
@pytest.mark.parametrize(
    ("name", "schedule", "launches", "traffic"),
    [
        ("cast_and_transpose", "row vector=8", 2, 1),
        ("norm_transposed", "transpose vector=8", 2, 1.5),
        ("stencil5", "tile vector=2", 1, 1),
        ("causal_conv1d", "tile vector=8", 1, 1),
        ("pixel_shuffle", "pointwise vector=4", 1, 1),
        ("nearest_center", "column vector=4", 1, 1),
        ("box_iou", "tile vector=4", 1, 1),
        ("layernorm_channels_first", "column vector=8 unroll=8 threads=256 resident", 1, 1),
        ("softmax_dim0", "pointwise vector=8", 3, 1.5),
        ("sinkhorn_step", "row vector=4", 3, 1.6),
        ("kl_distill", "row vector=8", 1, 1),
        ("topk_logits", "threshold", 2, 1),
        ("channel_sums", "row vector=8", 2, 1),
        ("few_long_rows", "row vector=4", 2, 1),
        ("centre_points", "pointwise vector=2", 3, 1.5),
        ("tall_gram", "wgmma", 3, 1),
        ("gelu_grad_transposed", "column vector=8", 2, 1),
        ("blur3x3", "tile vector=8", 1, 1),
        ("gravity", "column vector=4", 2, 11),
        ("rotary_from_positions", "tile vector=8", 1, 1),
        ("standardize_features", "pointwise vector=4", 3, 1.5),
        ("mean_cross_entropy", "row vector=8", 2, 1),
        ("whiten", "pointwise vector=4", 3, 1.5),
        ("nearest_neighbours", "threshold", 1, 1),
        ("clipped_objective", "row vector=4", 2, 1),
        ("log_depth_loss", "row vector=8 unroll=4 threads=256 pdl; contiguous", 2, 1),
        ("lion_step", "pointwise vector=4", 1, 1),
        ("squeeze", "row vector=8", 1, 1),
        ("resnet_stem", "tile vector=8", 1, 1),
        ("pyramid_merge", "tile vector=4", 1, 1),
        ("timestep_norm", "tile vector=8", 3, 1.5),
        ("multimodal_rotary", "tile vector=8", 1, 1),
        ("lamb_step", "pointwise vector=4", 3, 1.6),
    ],
)
def test_a_fusion_has_its_loop_fills_the_gpu_and_moves_little(name, schedule, launches, traffic):
    call = Call(FUSIONS[name])
    heaviest = call.moved.index(max(call.moved))
    assert call.choices[heaviest].code.label.startswith(schedule)
    assert "peel" not in call.choices[heaviest].code.label
    assert len(call.choices) == launches
    assert sum(call.moved) <= 1.03 * traffic * call.least
    assert call.blocks[heaviest] >= 64
    assert call.workspace <= 10 << 20


def test_additions_at_indices_are_vectors_and_go_strip_by_strip():
    first = Call(FUSIONS["scatter_messages"]).choices[0].code
    assert "strip=32" in first.label and "fc::atomic_add<4>" in first.function.body


def test_rows_that_are_gathered_and_summed_are_read_as_vectors():
    inputs = ["y: bf16[r, d]", "place: i64[t, k]"]
    (choice,) = call_of(inputs, ["o: bf16[t, d]"], "o = y[place].sum(1)", r=65536, t=8192, k=8, d=2048).choices
    assert choice.code.label.startswith("column") and not choice.code.scalar_accesses


def test_what_follows_a_scan_is_stored_in_its_place_where_that_saves_reads():
    call = Call(FUSIONS["render_rays"])
    assert sum(call.moved) == call.least + 2 * call.workspace


def stack(layers):
    inputs = ["x: bf16[t, d]", f"g: bf16[{layers}, d]", f"up: bf16[{layers}, i, d]", f"down: bf16[{layers}, d, i]"]
    layer = "h = h + F.linear(F.gelu(F.linear(F.rms_norm(h, (d,), g[n]), up[n])), down[n])"
    return call_of(inputs, ["h: bf16[t, d]"], f"h = x\nfor n in range({layers}):\n    {layer}", t=8192, d=2048, i=8192)


def test_a_stack_of_layers_is_linear_and_has_the_workspace_and_functions_of_a_few():
    two, four, eight = map(stack, (2, 4, 8))
    assert len(eight.choices) == 3 * 8
    assert sum(eight.moved) - sum(four.moved) == 2 * (sum(four.moved) - sum(two.moved))
    assert eight.workspace == two.workspace == 8192 * (4 * 2048 + 2 * 2048 + 2 * 8192)
    assert eight.functions == four.functions


def test_a_chain_of_reductions_does_not_compute_its_whole_past_in_each_launch():
    compute = "y = x\nfor i in range(24):\n    y = y / y.sum(i % 2, keepdim=True)"
    call = call_of(["x: f32[4096, 4096]"], ["y: f32[4096, 4096]"], compute)
    assert max(choice.code.function.body.count("partial") for choice in call.choices) < 80
    assert call.workspace < 3 * 4096 * 4096 * 4


@pytest.mark.parametrize("readout", ["(state * c[:, None]).sum(-1)", "(state @ c[..., None]).squeeze(-1)"])
def test_a_state_is_updated_and_read_out_in_one_launch(readout):
    inputs = ["state: f32[b, p, n]", "decay: f32[b]", "x: f32[b, p]", "B: f32[b, n]", "c: f32[b, n]"]
    compute = f"state.copy_(state * decay[:, None, None] + x[..., None] * B[:, None])\ny = {readout}"
    call = call_of(inputs, ["y: f32[b, p]"], compute, b=5120, p=64, n=128)
    assert (len(call.choices), call.workspace) == (1, 0)


@pytest.mark.parametrize("columns", [1, 8])
def test_gathered_weights_are_read_where_they_lie(columns):
    inputs, output = ["w: bf16[e, n, k]", "ids: i64[t]", f"x: bf16[t, k, {columns}]"], f"y: bf16[t, n, {columns}]"
    assert call_of(inputs, [output], "y = w[ids] @ x", e=8, n=14336, k=4096, t=512).workspace == 0


def warnings_of(inputs, outputs, compute, extra=""):
    specs = parse_specs(spec_text(inputs, outputs, "", extra).replace('compute = ""', f"compute = '''\n{compute}'''"))
    with warnings.catch_warnings(record=True, action="always", category=SpecWarning) as caught:
        list(pipeline.plan_kernels(specs, RecordStore(None, Arch(9, 0))))
    assert (specs[0].cache_key() is None) == bool(caught), "each build must warn"
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("extra", "amount"),
    [("", "can be far more"), ("tune = { e = [8], n = [14336], k = [4096], t = [512], r = [8] }", "60 GB at e=8")],
)
def test_a_large_store_is_warned_of_at_its_line(extra, amount):
    inputs = ["w: bf16[e, n, k]", "ids: i64[t]", "x: bf16[t, k, r]"]
    (warning,) = warnings_of(inputs, ["y: bf16[t, n, r]"], "doubled = 2 * x\ny = w[ids].softmax(-1) @ doubled", extra)
    assert ":6:" in warning and "bf16[t, n, k]" in warning and amount in warning


def test_stored_scores_are_warned_of_and_fused_ones_or_a_layer_are_not():
    assert warnings_of(["q: f32[s, d]"], ["y: f32[s, d]"], "y = (q @ q.T).softmax(-1) @ q")
    assert not warnings_of(["q: f16[s, d]"], ["y: f16[s, d]"], "y = (q @ q.T).softmax(-1) @ q")
    assert not warnings_of(["x: f16[t, d]", "w: f16[i, d]"], ["y: f16[t, d]"], "y = (x @ w.T).relu() @ w")
