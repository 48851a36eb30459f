"""Attention's spellings against PyTorch's own ops, and what they refuse."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention, or_masks

from fusecache import CallError
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.frontend import parse_specs
from tests.support import DEVICE, ROOT, kernel_of, spec_text

from .support import error_in, normal

QKV = ["q: f32[b, h, m, d]", "k: f32[b, g, n, d]", "v: f32[b, g, n, e]"]
Y = ["y: f32[b, h, m, e]"]


def operands():
    return normal(2, 4, 5, 3), normal(2, 2, 7, 3), normal(2, 2, 7, 6)


def results(inputs, outputs, compute, *tensors):
    found = kernel_of(inputs, outputs, compute)(*(one.to(DEVICE) for one in tensors))
    return [one.cpu() for one in found] if isinstance(found, tuple) else found.cpu()


@pytest.mark.parametrize(
    "options", ["is_causal=True", "attn_mask=mask > 0, scale=2", "attn_mask=mask.masked_fill(mask < 0, -inf)"]
)
def test_scaled_dot_product_attention(options):
    (q, k, v), mask = operands(), normal(4, 5, 7)
    mask[:, 2] = -1
    call = f"F.scaled_dot_product_attention(q, k, v, {options}, enable_gqa=True)"
    expected = eval(call, {"F": F, "inf": torch.inf, "q": q, "k": k, "v": v, "mask": mask})
    torch.testing.assert_close(results([*QKV, "mask: f32[h, m, n]"], Y, f"y = {call}", q, k, v, mask), expected)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [((5, 3), (7, 3), (7, 6)), ((2, 4, 5, 3), (1, 7, 3), (2, 1, 7, 6)), ((2, 3, 2, 1, 3), (3, 2, 7, 3), (3, 2, 7, 1))],
)
def test_other_ranks_and_broadcasts(q, k, v):
    tensors = [normal(*shape) for shape in (q, k, v)]
    expected = F.scaled_dot_product_attention(*tensors)
    inputs = [f"{name}: f32{list(one.shape)}" for name, one in zip("qkv", tensors)]
    got = results(inputs, [f"y: f32{list(expected.shape)}"], "y = F.scaled_dot_product_attention(q, k, v)", *tensors)
    torch.testing.assert_close(got, expected)


FLEX = """
def score_mod(score, batch, head, query, key):
    return (score * table[head].sum() + bias[head][query][key] + table[head, (key - query) % 3]).tanh() * gain.mean()

def causal(batch, head, query, key):
    return query + 2 >= key

early = and_masks(causal, lambda batch, head, query, key: key < ends.cumsum(0)[batch])
mask = create_block_mask(or_masks(early, lambda batch, head, query, key: key == 6), b, h, m, n, "cpu")
y, lse = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_lse=True)
"""


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_with_functions_that_index_reduce_and_combine():
    tensors = dict(zip("qkv", operands()), bias=normal(4, 5, 7), table=normal(4, 3), gain=normal(9) + 2)
    tensors["ends"] = torch.tensor([2, 3])
    names = {one.__name__: one for one in (and_masks, or_masks, create_block_mask, flex_attention)}
    names |= tensors | {"b": 2, "h": 4, "m": 5, "n": 7}
    exec(FLEX, names)
    inputs = [*QKV, "bias: f32[h, m, n]", "table: f32[h, 3]", "gain: f32[9]", "ends: i64[b]"]
    got = results(inputs, [*Y, "lse: f32[b, h, m]"], FLEX, *tensors.values())
    torch.testing.assert_close(got, [names["y"], names["lse"]])


def test_two_attentions_of_one_shape_keep_their_own_scores():
    compute = """
x = torch.nn.attention.flex_attention.flex_attention(q, q, q, lambda s, *_: s * 2)
y = flex_attention(x, x, q, lambda s, a, b, i, j: s + x[a, b, i, 0] * j)"""
    q = normal(1, 2, 5, 4)
    x = (q @ q.mT).softmax(-1) @ q
    expected = (x @ x.mT / 2 + x[..., :1] * torch.arange(5)).softmax(-1) @ q
    torch.testing.assert_close(results(["q: f32[b, h, m, d]"], ["y: f32[b, h, m, d]"], compute, q), expected)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 1)])
@pytest.mark.parametrize("is_paged", [False, True])
def test_varlen_attn_aligns_each_sequences_last_query_with_its_last_key(window, is_paged):
    q, k, v = normal(9, 2, 4), normal(12, 1, 4), normal(12, 1, 4, seed=1)
    q_starts, k_starts, used = torch.tensor([0, 2, 2, 7]), torch.tensor([0, 4, 8, 12]), torch.tensor([4, 1, 3])
    expected = torch.zeros(9, 2, 4)
    for start, end, first, count in zip(q_starts, q_starts[1:], k_starts, used):
        distance = torch.arange(count) - (torch.arange(start, end) - end + count)[:, None]
        mask = ((distance >= -window[0]) | (window[0] < 0)) & ((distance <= window[1]) | (window[1] < 0))
        own = (one.transpose(0, 1) for one in (q[start:end], k[first : first + count], v[first : first + count]))
        expected[start:end] = F.scaled_dot_product_attention(*own, mask).transpose(0, 1)
    pages = "k.view(6, 2, 1, 4), v.view(6, 2, 1, 4), q_starts, None, 5, 4, block_table=arange(6).view(3, 2)"
    arguments = f"{pages if is_paged else 'k, v, q_starts, k_starts, 5, 4'}, seqused_k=used, window_size={window}"
    compute = f"y, lse = varlen_attn(q, {arguments}, enable_gqa=True, return_aux=AuxRequest(lse=True))"
    inputs = [
        "q: f32[t, 2, 4]",
        "k: f32[12, 1, 4]",
        "v: f32[12, 1, 4]",
        "q_starts: i64[4]",
        "k_starts: i64[4]",
        "used: i64[3]",
    ]
    y, lse = results(inputs, ["y: f32[t, 2, 4]", "lse: f32[2, t]"], compute, q, k, v, q_starts, k_starts, used)
    torch.testing.assert_close(y, expected)
    assert torch.equal(-torch.inf == lse.T, (expected == 0).all(-1))


def test_bad_offsets_stay_inside_the_tensors():
    inputs, compute = ["q: f32[t, 1, 4]", "starts: i32[n + 1]"], "y = varlen_attn(q, q, q, starts, starts, t, t)"
    starts = torch.tensor([-5, 2**31 - 1, 3, -(2**31), 100], dtype=torch.int32)
    assert results(inputs, ["y: f32[t, 1, 4]"], compute, normal(9, 1, 4), starts).isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("F.scaled_dot_product_attention(q, k, v)", "the numbers of heads differ.*pass enable_gqa=True"),
        ("F.scaled_dot_product_attention(q, k.half(), v, enable_gqa=True)", "got f32, f16, f32"),
        ("F.scaled_dot_product_attention(q, q, q, dropout_p=0.1)", "dropout is not supported"),
        ("F.scaled_dot_product_attention(q, q, q, torch.ones(m, m).int())", "attn_mask must be bool"),
        ("F.scaled_dot_product_attention(q, q, q, torch.ones(2, b, h, m, m))", "does not fit scores of"),
        ("flex_attention(q[0], q[0], q[0])", r"\[batch, heads, length, size\]"),
        ("flex_attention(q, q, q, block_mask=q > 0)", "must come from create_block_mask"),
        ("flex_attention(q, q, q, block_mask=create_block_mask(lambda *at: True, b, h, m + 1, m))", "is for m \\+ 1"),
        ("flex_attention(q, q, q, lambda s, *at: s + q[0, 0, 0])", "must return one number"),
        ("flex_attention(q, q, q, lambda s, *at: (s + q[0, 0, 0]).sum())", "only in elementwise ops"),
        ("flex_attention(q, q, q, lambda s, a, *at: s + q[a, 0, 0].cumsum(0)[0])", "cannot scan"),
        ("flex_attention(q, q, q, lambda s: s)", "do not match the function's"),
        ("varlen_attn(q[0], q[0], q[0], torch.zeros(3), None, m, m)", "cu_seq_q must be integers"),
    ],
)
def test_refusals(call, message):
    assert re.search(f"(?s){message}", str(error_in(spec_text(QKV, Y, f"y = {call}"))))


def test_heads_that_do_not_divide_are_refused_by_the_call():
    kernel = kernel_of(QKV, Y, "y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)")
    q, k, v = (one.to(DEVICE) for one in operands())
    with pytest.raises(CallError, match="h % g == 0"):
        kernel(q[:, :3], k, v)


def test_the_manuals_example_is_one_launch():
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/attention.md").read_text(encoding="utf-8"), re.DOTALL)
    (variant,) = plan_kernel(*parse_specs(example)).cases[0].variants
    assert len(variant.steps) == 1 and not variant.segmentation.workspace


@pytest.mark.parametrize(("keys", "size", "expected"), [(0, 8, 0.0), (3, 0, 1.0)])
def test_sizes_that_are_declared_as_0(keys, size, expected):
    shapes = {"q": (1, 1, 4, size), "k": (1, 1, keys, size), "v": (1, 1, keys, 8)}
    inputs, compute = [f"{n}: bf16{list(s)}" for n, s in shapes.items()], "y = F.scaled_dot_product_attention(q, k, v)"
    y = results(inputs, ["y: f32[1, 1, 4, 8]"], compute, *(torch.ones(shape).bfloat16() for shape in shapes.values()))
    torch.testing.assert_close(y, torch.full_like(y, expected))


def test_a_window_that_is_an_argument_has_no_limit_where_it_is_negative():
    compute = "y = varlen_attn(q * 0, q, q, starts, starts, t, t, window_size=(left, 0))"
    kernel = kernel_of(["q: f32[t, 1, 1]", "starts: i32[2]", "left: int"], ["y: f32[t, 1, 1]"], compute)
    q, starts = torch.arange(4.0, device=DEVICE).view(4, 1, 1), torch.tensor([0, 4], device=DEVICE).int()
    got = torch.stack([kernel(q, starts, left).flatten() for left in (-1, 0, 1)]).cpu()
    torch.testing.assert_close(got, torch.tensor([[0, 0.5, 1, 1.5], [0, 1, 2, 3], [0, 0.5, 1.5, 2.5]]))
