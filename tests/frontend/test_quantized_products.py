"""Quantised and grouped products, against results that are worked out in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from fusecache import CallError, SpecError
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.frontend import parse_specs
from tests.kernels.support import integers
from tests.support import DEVICE, ROOT, kernel_of, library_of, spec_text

from .support import agrees, normal, program_of

FP8 = torch.float8_e4m3fn


def from_library(file, name):
    return library_of((ROOT / "specs" / f"{file}.toml").read_text(), name)[name]


def packed(fields, dim, order=range(8)):
    """Eight fields of four bits in each i32, the first of `order` lowest."""
    runs = fields.unflatten(dim, (-1, 8)).long()
    return sum(runs.select(dim + 1, field) << 4 * place for place, field in enumerate(order)).int()


def assert_is_product(y, x, weight):
    """The operands are small multiples of a power of two, so the sum is exact."""
    assert y.equal((x.double() @ weight.double()).to(y.dtype))


def stores_no_weight(inputs, output, compute):
    case = plan_kernel(*parse_specs(spec_text(inputs, [output], compute))).cases[0]
    stored = (buffer for variant in case.variants for buffer in variant.segmentation.workspace)
    return {buffer.name.split(".")[0] for buffer in stored} <= {"x"}


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_checkpoint_layouts(layout, rows):
    q, zeros, scales = integers(0, 16, 256, 64), integers(1, 16, 2, 64), integers(1, 5, 2, 64).half() / 8
    x, interleaved = integers(-3, 4, rows, 256).half(), (0, 2, 4, 6, 1, 3, 5, 7)
    words = (packed(q, 0), packed(zeros - 1, 1))
    words = words if layout == "gptq" else (packed(q, 1, interleaved), packed(zeros, 1, interleaved))
    y = from_library("quantized_products", f"linear_{layout}")(x, *words, scales)
    assert_is_product(y, x, (q - zeros.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0))


@pytest.mark.parametrize("rows", [1, 70])
def test_gptq_with_reordered_activations(rows):
    inputs = ["x: f16[m, 8 * r]", "words: i32[r, n]", "scales: f16[g, n]", "g_idx: i32[8 * r]"]
    compute = "shifts = arange(0, 32, 4, dtype=torch.int32)[:, None]\n"
    compute += "y = x @ ((((words[:, None] >> shifts) & 15).flatten(0, 1) - 8) * scales[g_idx])"
    q, scales, groups = integers(0, 16, 256, 64), integers(1, 5, 4, 64).half() / 8, integers(0, 4, 256).int()
    x = integers(-3, 4, rows, 256).half()
    y = kernel_of(inputs, ["y: f32[m, n]"], compute)(x, packed(q, 0), scales, groups)
    assert_is_product(y, x, (q - 8) * scales[groups])
    assert stores_no_weight(inputs, "y: f32[m, n]", compute)


@pytest.mark.parametrize("rows", [1, 70])
def test_a_table_of_levels_as_nf4_has(rows):
    inputs = ["x: bf16[m, 64 * g]", "q: u8[n, g, 32]", "levels: f32[16]", "largest: f32[n, g, 1]"]
    compute = "codes = torch.stack([q >> 4, q & 15], -1).flatten(-2)\n"
    compute += "y = F.linear(x, (levels[codes.long()] * largest).flatten(1).bfloat16())"
    codes, levels, largest = integers(0, 16, 40, 3, 64), integers(-16, 17, 16) / 16, integers(1, 5, 40, 3, 1) / 4
    x, q = integers(-3, 4, rows, 192).bfloat16(), (codes[..., ::2] << 4 | codes[..., 1::2]).byte()
    y = kernel_of(inputs, ["y: f32[m, n]"], compute)(x, q, levels, largest)
    assert_is_product(y, x, (levels[codes] * largest).flatten(1).T)
    assert stores_no_weight(inputs, "y: f32[m, n]", compute)


def test_mxfp4():
    codes, exponents, x = integers(0, 16, 24, 4, 32), integers(125, 130, 24, 4, 1), integers(-3, 4, 3, 128).bfloat16()
    sign, power, fraction = codes >> 3, codes >> 1 & 3, codes & 1
    values = (1 - 2 * sign) * torch.where(power == 0, fraction / 2, (1 + fraction / 2) * 2.0 ** (power - 1))
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
    y = from_library("quantized_products", "linear_mxfp4")(x, blocks, exponents.byte())
    assert_is_product(y, x, (values * 2.0 ** (exponents - 127)).flatten(1).T)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_long_sum_of_fp8_terms_that_are_alike_keeps_its_small_ones(rows):
    """Tensor cores alone would drop every term once the sum is 2^13 times as large."""
    inputs = ["x: f8e4m3[m, k]", "w: f8e4m3[n, k]", "one: f32[]"]
    kernel = kernel_of(inputs, ["y: f32[m, n]"], "y = torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32)")
    x, w = (torch.full((count, 32768), 1.125, device=DEVICE).to(FP8) for count in (rows, 16))
    assert kernel(x, w, torch.ones((), device=DEVICE)).unique().tolist() == [32768 * 1.125**2]


def test_integer_products_are_exact_beyond_the_bits_of_f32():
    kernel = kernel_of(["x: i8[m, k]", "w: i8[n, k]"], ["y: i32[m, n]"], "y = torch._int_mm(x, w.T)")
    x, w = (integers(100, 128, count, 4112, dtype=torch.int8) for count in (20, 24))
    assert kernel(x, w).cpu().equal(x.cpu().int() @ w.cpu().int().T)


@pytest.mark.parametrize("tokens", [1, 37])
def test_a_mixture_of_experts_is_a_loop_over_its_tokens(tokens):
    x, logits = normal(tokens, 32).bfloat16(), normal(tokens, 6)
    logits[:, 2] = -99  # an expert that gets nothing
    gate, up, down = ((normal(6, *shape, seed=n) / 6).bfloat16() for n, shape in enumerate([(48, 32)] * 2 + [(32, 48)]))
    y = from_library("experts", "moe_block")(*(one.to(DEVICE) for one in (x, logits, gate, up, down)), 2)
    wanted = torch.zeros(tokens, 32)
    for token, (row, best, chosen) in enumerate(zip(x.float(), *logits.topk(2))):
        for weight, expert in zip(best.softmax(0), chosen):
            wanted[token] += (
                weight * down[expert].float() @ (F.silu(gate[expert].float() @ row) * (up[expert].float() @ row))
            )
    torch.testing.assert_close(y.cpu().float(), wanted, rtol=0.02, atol=0.02)


def test_a_group_may_repeat_one_column():
    inputs = ["x: bf16[m, 16]", "w: bf16[g, 1, 16]", "ends: i32[g]"]
    x, w, ends = normal(24, 16).bfloat16(), normal(2, 1, 16).bfloat16(), torch.tensor([5, 24], dtype=torch.int32)
    agrees(inputs, ["y: f32[m, 13]"], "y = F.grouped_mm(x, w.expand(g, 13, 16).mT, offs=ends)", x, w, ends)


@pytest.mark.gpu
def test_groups_change_between_replays_of_a_graph():
    kernel, graph = from_library("experts", "grouped_linear"), torch.cuda.CUDAGraph()
    x, w, ends = integers(-2, 3, 300, 64).bfloat16(), integers(-2, 3, 3, 40, 64).bfloat16(), integers(0, 1, 3).int()
    y = kernel(x, w, ends)
    with torch.cuda.graph(graph):
        kernel(x, w, ends, out=y)
    for sizes in ([100, 0, 200], [1, 298, 1]):
        ends.copy_(torch.tensor(sizes).cumsum(0))
        graph.replay()
        assert y.equal(torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(sizes), w)]))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ("f32[3, 1]", r"scale_a of the shape \[3, 1\] does not fit an operand of the shape \[8, 256\]"),
        ("f16[8, 1]", "in f32"),
    ],
)
def test_scales_that_do_not_fit_are_refused_by_the_build(scale, message):
    inputs = ["x: f8e4m3[8, 256]", "w: f8e4m3[16, 256]", f"a: {scale}", "b: f32[1, 16]"]
    with pytest.raises(SpecError, match=message):
        program_of(inputs, ["y: bf16[8, 16]"], "y = torch._scaled_mm(x, w.T, a, b, out_dtype=torch.bfloat16)")


def test_scales_that_do_not_fit_are_refused_by_the_call():
    x, w = (torch.zeros(count, 256, device=DEVICE).to(FP8) for count in (8, 300))
    scales = (torch.ones(shape, device=DEVICE) for shape in ((8, 2), (2, 2)))
    with pytest.raises(CallError, match=r"(?s)weight_scale.*300.*\[2, 2\]"):
        from_library("quantized_products", "linear_fp8_blocks")(x, w, *scales)
