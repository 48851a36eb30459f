"""The faults that the fuzzer has found, each shrunk."""

import math

import pytest
import torch

from tests.frontend.support import agrees, normal

INDEX = torch.tensor([2, 0, 1])
CASES = {
    "groups of n + 1": (["x: f32[n + 1]"], ["y: f32[n + 1]"], "y = x.view(-1, 4).softmax(1).flatten() + x", normal(8)),
    "groups of a product": (["x: f32[m, n]"], ["y: f32[m * n]"], "y = x.view(-1, 4).flip(1).flatten()", normal(2, 6)),
    "groups of 2 * n": (["x: f32[2 * n]"], ["y: f32[2 * n]"], "y = x.view(2 * n // 4, 4).flatten()", normal(4)),
    "groups of a product of which a later line halves a factor": (
        ["x: f32[m, n]"],
        ["y: f32[m * n // 16, 16]", "z: f32[m, n // 2, 2]"],
        "y = x.view(-1, 16)\nz = x.view(m, -1, 2)",
        normal(4, 12),
    ),
    "-1 beside n // 2": (["x: f32[n]"], ["y: f32[n // 2, 2]"], "y = x.reshape(n // 2, -1)", normal(6)),
    "-1 beside n // 3": (["x: f32[m, n]"], ["y: f32[m, n // 3, 3]"], "y = x.view(-1, n // 3, 3)", normal(2, 6)),
    "-1 beside m + 1": (["x: f32[m + 1, n]"], ["y: f32[m + 1, 2, n // 2]"], "y = x.view(m + 1, 2, -1)", normal(2, 6)),
    "-1 of n + 1": (["x: f32[m, n + 1]"], ["y: f32[m, (n + 1) // 3, 3]"], "y = x.view(m, -1, 3)", normal(2, 6)),
    "odd elements of an empty dim": (["x: f32[m, n]"], [], "x[:, ::2] += x[:, 1::2]", normal(2, 0)),
    "a reduction of a constant": (["x: f32[m, n]"], ["y: f32[n]"], "x.fill_(1.5)\ny = x.prod(0)", normal(16, 13)),
    "eight indices": (
        ["x: i8[a, b, c, d, e]"],
        ["y: i8[e, d, c, b, a]"],
        "y = x.permute(4, 3, 2, 1, 0)",
        normal(2, 3, 2, 3, 2).mul(20).char(),
    ),
    "the sine of an overflow": (["x: f32[n]"], ["y: f32[n]"], "y = (x * x).sin()", torch.tensor([1e30] + [1.0] * 40)),
    "no elements in long dims": (["x: f32[m, n]"], ["y: f32[m, n, n]"], "y = torch.diag_embed(x)", normal(0, 300000)),
    "a size of 0 beside no size": (["x: f32[0]"], ["y: f32[]"], "y = x.logsumexp(0)", normal(0)),
    "bools": (["x: bool[n]"], ["y: i32[n]"], "y = torch.add(x.sign(), x, alpha=5)", normal(9) > 0),
    "addcmul of integers": (["x: i64[n]"], ["y: i64[n]"], "y = x.addcmul(x, x, value=1.5)", INDEX),
    "a search for repeated values": (
        ["x: f32[n]", "edges: f32[m]"],
        ["y: i64[2 * n]"],
        "y = torch.searchsorted(edges, x.repeat_interleave(2))",
        normal(9),
        torch.tensor([-1.0, 0.0, 1.0]),
    ),
    "a count of nothing, flattened": (
        ["x: i8[4, 2, 0]"],
        ["y: i64[16]"],
        "y = torch.bincount(x.flatten(), minlength=16)",
        torch.zeros(4, 2, 0, dtype=torch.int8),
    ),
    "activations of integers": (["x: i64[n]"], ["y: f32[n]"], "y = F.hardtanh(x - 1, -0.5, 2.0)", INDEX),
    "a masked write beside an fp8 infinity": (
        ["x: f8e5m2[n]", "mask: bool[n]"],
        [],
        "x[mask] = 1.0",
        torch.tensor([math.inf, 2, 3]).to(torch.float8_e5m2),
        INDEX == 0,
    ),
    "a vector at an odd offset after an even stride": (
        ["x: i64[m, 8, 2]"],
        ["y: i64[m, 10, 5]"],
        "y = F.pad(x, (3, 0, 2, 0))",
        normal(2, 8, 2).mul(9).long(),
    ),
    "addcdiv of integers by a 0-d float": (
        ["x: bf16[n]", "i: i64[n]", "d: f16[]"],
        ["y: f32[n]"],
        "z = x.addcdiv(i, d)\nassert z.dtype == x.dtype\ny = z",
        torch.tensor([1.0, 2, 3]).bfloat16(),
        INDEX,
        torch.tensor(2.0).half(),
    ),
    "a write at a listed negative index": (["x: f32[n]"], [], "x[[0, -1]] = 7.0", normal(4)),
    "no smoothing beside a masked class": (
        ["x: f32[n, n]", "target: i64[n]", "smoothing: float"],
        ["y: f32[]"],
        "y = F.cross_entropy(x, target, label_smoothing=smoothing)",
        normal(3, 3).fill_diagonal_(-math.inf),
        INDEX,
        0.0,
    ),
    "probabilities of no classes": (
        ["x: f32[m, n]"],
        ["each: f32[m]", "y: f32[]"],
        "each = F.cross_entropy(x, x, reduction='none', label_smoothing=0.1)\ny = F.cross_entropy(x, x)",
        normal(3, 0),
    ),
    "the sign of a sum over no probabilities": (
        ["x: f32[m, n]"],
        ["y: f32[]"],
        "y = 1 / F.cross_entropy(x, x, reduction='sum')",
        normal(0, 3),
    ),
    "an integer apart from an index": (
        ["x: f32[n, n, n]", "i: i64[n]", "s: int"],
        ["y: f32[n, n]"],
        "y = x[s, :, i]",
        normal(3, 3, 3),
        INDEX,
        1,
    ),
    "a view at a negative integer": (
        ["x: bf16[m, n]", "s: int"],
        ["y: f32[n]"],
        "y = x[s]\ny += 0.01\nx *= 2\nx[s, 0] = 5",
        normal(3, 4, dtype=torch.bfloat16),
        -1,
    ),
    "an empty slice whose declared length is never positive": (
        ["x: f32[3 * n + 2]"],
        ["y: f32[(3 * n) // 2 - 3 * n]"],
        "y = x[-1 : (3 * n) // 2 + 1]",
        normal(2),
    ),
    "a product that reads some elements of its operand twice": (
        ["x: bf16[4, 4, n]", "w: bf16[16, 2, 4, 4]"],
        ["y: bf16[16, 4, n]"],
        "y = conv2d(x, w, padding='same', dilation=(2, 1), groups=2)",
        normal(4, 4, 4, dtype=torch.bfloat16),
        normal(16, 2, 4, 4, dtype=torch.bfloat16),
    ),
    "a size that an empty dim leaves open": (
        ["x: f32[m, (n + 1) * k]", "k: size"],
        ["y: f32[m]"],
        "y = x.sum(1) + 1",
        normal(3, 0),
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_found(name):
    agrees(*CASES[name])


@pytest.mark.parametrize(("length", "vector"), [(0, 4), (5, 1)])
def test_peeling_what_has_no_whole_vector(length, vector):
    pins = f"schedule = {{ peel = true, vector = {vector} }}"
    agrees(["x: f32[m, n]"], ["y: f32[m, n]"], "y = x + 1", normal(11, length), extra=pins)
