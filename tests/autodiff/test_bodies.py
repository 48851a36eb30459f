"""The gradients of bodies as models have them, through generated code."""

import pytest
import torch
from torch.testing import assert_close

from fusecache.autodiff.pointwise import RULES
from fusecache.frontend import parse_specs
from fusecache.verify.pytorch.gradients import compare_with_autograd

from ..fuzz.trial import trial
from ..operators.gradients import outcomes
from ..support import spec_text
from .support import assert_as_accurate, derived, drawn, gradients, in_pytorch

SIZES = {"b": 2, "s": 24, "h": 64, "f": 72, "n": 37}
X, Y = "x: bf16[b, s, h]", "y: bf16[b, s, h]"
INDEX = torch.randint(37, (2, 24), generator=torch.Generator().manual_seed(0))
BODIES = {
    "a layer norm": ([X, "w: bf16[h]", "c: bf16[h]"], Y, "y = F.layer_norm(x + 3, (h,), w, c)"),
    "a gated MLP": (
        [X, "g: bf16[h]", "w1: bf16[f, h]", "w3: bf16[f, h]", "w2: bf16[h, f]"],
        Y,
        """
        normed = F.rms_norm(x, (h,), g, 1e-6) / 8
        y = x + F.linear(F.silu(F.linear(normed, w1)) * F.linear(normed, w3), w2)
        """,
    ),
    "a weight that is used twice": ([X, "w: bf16[h, h]"], Y, "y = F.linear(F.linear(x / 8, w).tanh(), w)"),
    "rotary": (
        [X, "cos: bf16[s, h]", "sin: bf16[s, h]"],
        Y,
        "y = x * cos + torch.cat((-x[..., h // 2 :], x[..., : h // 2]), -1) * sin",
    ),
    "a tied embedding and its loss": (
        ["table: bf16[n, h]", "ids: i64[b, s]"],
        "y: bf16[]",
        """
        logits = F.linear(F.embedding(ids, table, padding_idx=3) / 64, table)
        y = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=5)
        """,
    ),
    "a convolution and a pool": (
        ["x: f32[b, 8, 9, 11]", "w: f32[16, 8, 3, 3]", "c: f32[16]"],
        "y: f32[b, 16, 3, 3]",
        "y = F.max_pool2d(F.conv2d(x, w, c, stride=2, padding=1).relu(), 3, 2, 1)",
    ),
    "a convolution on tensor cores": (
        ["x: bf16[b, 16, 6, 8]", "w: bf16[32, 16, 3, 3]"],
        "y: bf16[b, 32, 6, 8]",
        "y = F.conv2d(x, w, padding=1)",
    ),
    "a causal filter": (
        ["x: f32[b, h, s]", "w: f32[h, 1, 4]"],
        "y: f32[b, h, s]",
        "y = F.silu(F.conv1d(x, w, padding=3, groups=h)[..., :s])",
    ),
    "routing": (
        ["x: f32[s, h]", "w: f32[n, h]"],
        "y: f32[s, 4]",
        "top = F.linear(x / 8, w).softmax(-1).topk(4).values\ny = top / top.sum(-1, keepdim=True)",
    ),
    "sorts and scans": (["x: f32[s, n]"], "y: f32[s, n]", "y = x.sort(0).values.sigmoid().cumprod(1).cumsum(0)"),
    "the maximum of a product": (
        ["x: f32[s, h]", "w: f32[n, h]"],
        "y: f32[s, n]",
        "p = F.linear(x, w) * 0.3 + x[:, :1]\ny = torch.where(p == p.amax(0), p, 0) + p.amax(1, keepdim=True)",
    ),
    "causal attention with shared heads": (
        ["q: bf16[b, 4, s, h]", "k: bf16[b, 2, s, h]", "v: bf16[b, 2, s, h]"],
        "y: bf16[b, 4, s, h]",
        "y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)",
    ),
    "attention with a learnt bias": (
        ["q: f32[b, 2, s, 8]", "k: f32[b, 2, n, 8]", "bias: f32[2, s, n]"],
        "y: f32[b, 2, s, 8]",
        "y = F.scaled_dot_product_attention(q, k, k, bias)",
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_gradients_are_as_accurate_as_pytorchs(name):
    inputs, output, compute = BODIES[name]
    values = [INDEX if "i64" in one else drawn(one, SIZES) for one in inputs]
    assert_as_accurate(derived(inputs, [output], compute).k, in_pytorch(inputs, compute, SIZES), values)


def test_a_grouped_product():
    inputs, ends = ["x: bf16[s, h]", "w: bf16[4, h, f]", "ends: i32[4]"], [7, 7, 16, 22]

    def in_a_loop(x, w, _):
        parts = [x[start:end] @ one for start, end, one in zip([0, *ends], ends, w)]
        return torch.cat([*parts, x.new_zeros(2, 72)])

    kernel = derived(inputs, ["y: bf16[s, f]"], "y = F.grouped_mm(x, w, offs=ends)").k
    assert_as_accurate(kernel, in_a_loop, [*(drawn(one, SIZES) for one in inputs[:2]), torch.tensor(ends).int()])


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_product_with_groups_along_k(dtype):
    inputs, ends = [f"a: {dtype}[f, s]", f"c: {dtype}[f, h]", "ends: i32[4]"], [7, 7, 66, 70]

    def in_a_loop(a, c, _):
        return torch.stack([a[start:end].T @ c[start:end] for start, end in zip([0, *ends], ends)])

    kernel = derived(inputs, [f"y: {dtype}[4, s, h]"], "y = F.grouped_mm(a.T, c, offs=ends)").k
    assert_as_accurate(kernel, in_a_loop, [*(drawn(one, SIZES) for one in inputs[:2]), torch.tensor(ends).int()])


@pytest.mark.parametrize("form", ["", ", reverse=True", ", exclusive=True, init=(1.0, 0.0)"])
def test_a_scan_with_the_users_operator(form):
    def in_a_loop(a, x):
        states, order = [x[:, 0] * 0], range(37)[:: -1 if "reverse" in form else 1]
        for step in order:
            states.append(states[-1] * a[:, step].sigmoid() + x[:, step])
        return torch.stack(states[:-1] if "exclusive" in form else states[1:], 1)[:, order]

    inputs = ["a: f32[s, n]", "x: f32[s, n]"]
    compute = f"_, y = associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a.sigmoid(), x), 1{form})"
    assert_as_accurate(derived(inputs, ["y: f32[s, n]"], compute).k, in_a_loop, [drawn(one, SIZES) for one in inputs])


def test_a_score_function_passes_gradients_to_the_tensors_that_it_reads():
    inputs = ["q: f32[b, 2, s, 8]", "k: f32[b, 2, n, 8]", "slopes: f32[2]"]
    compute = """
    def capped(score, batch, head, row, key):
        return torch.tanh(score) * 3 + slopes[head] * (key - row) / 16

    mask = create_block_mask(lambda batch, head, row, key: key < row, None, None, s, n)
    out, lse = flex_attention(q, k, k, capped, mask, return_lse=True)
    y = out[:, :, 1:] * lse[:, :, 1:, None]
    """

    def written_out(q, k, slopes):
        gaps = torch.arange(37) - torch.arange(1, 24)[:, None]
        scores = (q[:, :, 1:] @ k.mT / 8**0.5).tanh() * 3 + slopes[:, None, None] * gaps / 16
        scores = scores.masked_fill(gaps >= 0, -torch.inf)
        return scores.softmax(-1) @ k * scores.logsumexp(-1, keepdim=True)

    kernel = derived(inputs, ["y: f32[b, 2, s - 1, 8]"], compute).k
    assert_as_accurate(kernel, written_out, [drawn(one, SIZES) for one in inputs])


def test_the_choices_of_the_forward_pass_hold_although_its_product_is_saved_in_16_bits():
    """All these logits round to one bf16 number."""
    compute = (
        "p = F.linear(x, w)\ny = p.topk(1).values + torch.where(p == p.amax(1, keepdim=True), p * p, 0).sum(1, True)"
    )
    kernel = derived(["x: bf16[s, h]", "w: bf16[n, h]"], ["y: bf16[s, 1]"], compute).k
    x, w = torch.ones(1, 64).bfloat16(), torch.ones(8, 64).bfloat16()
    w[5, 0] += 2**-5
    assert gradients(kernel, [x, w])[1].abs().sum(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    "compute",
    [
        "y = x + (x.round() - x).detach()",
        "y = x * x.data",
        "with torch.no_grad():\n    top, first = x.amax(0), x[0]\ny = x * top * first",
        "with torch.no_grad():\n    y = x * x\ny += x",
        "y = x * 2\nwith torch.no_grad():\n    y.clamp_(min=0)\n    y[1:] = x[:-1]\ny = y * y",
        "@torch.no_grad()\ndef squared(t):\n    return t * t\ny = x * squared(x)",
        "y = x * 1\nalias = y.detach()\ny[0] = 5\ny = y * alias",
        "y = x.relu() + x.clamp(0, 1) * 2 + torch.maximum(x, x * 0) * 4 + x.abs() * 8 + F.hardtanh(x) * 16",
        "y = x * 0 + x.amax() + x.max(0).values * 2 + x[2:4].norm() * 4",
        "y = x + torch.linalg.vector_norm(x, -0.5)",
        "y = F.softplus(x * 100) + F.elu(x * 100)",
        "y = F.softshrink(x).abs().sqrt()",
        "y = F.hardswish(x * 4 + 0.5).sqrt() + x.relu().sqrt()",
    ],
)
def test_detaching_ties_and_kinks(compute):
    inputs, x = ["x: f32[6]"], torch.tensor([1.0, -1, 0, 0, 1, 0.25])
    expected = gradients(in_pytorch(inputs, compute, {}), [x], "cpu")
    assert_close(gradients(derived(inputs, ["y: f32[6]"], compute).k, [x]), expected, rtol=1e-6, atol=1e-6)


def test_check_finds_a_wrong_rule(monkeypatch):
    def verdict():
        (spec,) = parse_specs(spec_text(["x: bf16[n]"], ["y: bf16[n]"], "y = x.sin()", "backward = true"))
        return compare_with_autograd(spec, spec.derived[-1]).verdict

    assert verdict() == "ok"
    monkeypatch.setitem(RULES, "sin", (lambda g, y, x: g * y,))
    assert verdict() == "WRONG"


_WITH_RULES_OF_THEIR_OWN = """
    clamp cummax frexp index_fill lgamma linalg.vector_norm logcumsumexp median prod roll scatter_reduce.amax
    std unfold xlogy cdist nn.functional.binary_cross_entropy nn.functional.embedding nn.functional.embedding_bag
    nn.functional.gaussian_nll_loss nn.functional.grid_sample nn.functional.logsigmoid nn.functional.max_pool2d
    nn.functional.conv_transpose2d nn.functional.pad.reflect
"""


@pytest.mark.parametrize("name", _WITH_RULES_OF_THEIR_OWN.split())
def test_samples_of_the_operator_database(name):
    found = list(outcomes(name, 6))
    assert not [one for one in found if one.verdict == "WRONG"] and any(one.verdict == "right" for one in found)


@pytest.mark.parametrize("seed", range(8))
def test_fuzzed_programs(seed):
    assert trial(seed, gradients=True)[0] == ""
