"""Small cases of the ways in which fusing compilers have given wrong results."""

import math

import pytest
import torch

from fusecache import CallError
from tests.support import DEVICE, kernel_of

from .support import agrees, call, normal, on_device

INF, NAN = math.inf, math.nan


def test_one_tensor_at_two_alignments():
    x = on_device(torch.arange(36.0))
    assert call(["x: f32[36]"], ["y: f32[28]"], "y = x[4:32] + x[3:31]", x) == list(range(7, 62, 2))


def test_misaligned_input():
    x = torch.ones(2**20 + 1, device=DEVICE)[1:]
    assert torch.equal(kernel_of(["x: f32[n]"], ["y: f32[n]"], "y = x + 1")(x), x + 1)


@pytest.mark.parametrize("extra", ["", "specialize = { d = 3420 }"])
def test_second_half_of_a_row_is_only_8_byte_aligned(extra):
    x = normal(5, 2 * 3420, dtype=torch.bfloat16)
    agrees(["x: bf16[t, 2 * d]"], ["y: bf16[t, d]"], "a, b = x.chunk(2, -1)\ny = F.silu(a) * b", x, extra=extra)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    a, b = (torch.arange(n, device=DEVICE).remainder(251).byte() for n in (65536, 32769))
    y = kernel_of(["a: u8[m, 1]", "b: u8[1, n]"], ["y: u8[m, n]"], "y = a * b")(a[:, None], b[None])
    for rows, result in zip(a.split(8192), y.split(8192)):
        assert torch.equal(result, rows[:, None] * b)


@pytest.mark.parametrize("strides", [(2**30 + 16, 1), (2**31 + 16, 1), (1, 2**27 + 2**24)])
def test_small_view_whose_strides_reach_past_2_to_the_31(strides):
    rows = 2 if strides[0] > 2**31 else 3
    x = torch.empty_strided((rows, 16), strides, dtype=torch.uint8, device=DEVICE)  # few of its pages are touched
    values = torch.arange(rows * 16, dtype=torch.uint8, device=DEVICE).view(rows, 16)
    for row in range(rows):
        for column in range(16):
            x[row, column] = values[row, column]
    total = kernel_of(["x: u8[m, n]"], ["y: i64[m]"], "y = x.sum(1)\nx += 1")(x)
    assert total.tolist() == values.sum(1).tolist()
    assert [[int(x[row, column]) for column in range(16)] for row in range(rows)] == (values + 1).tolist()


@pytest.mark.parametrize("dims", ["a, b, c, d", "3, 4, 0, 5"])
def test_sums_of_an_empty_tensor(dims):
    a, b, c, d = dims.split(", ")
    outputs = [f"y: f32[{a}, {c}, {d}]", f"z: f32[{a}, {b}, {d}]"]
    y, z = kernel_of([f"x: f32[{dims}]"], outputs, "return x.sum(1), x.sum(2)")(torch.ones(3, 4, 0, 5, device=DEVICE))
    assert y.shape == (3, 0, 5)
    assert torch.equal(z.cpu(), torch.zeros(3, 4, 5))


def test_zero_tokens_launch_nothing():
    kernel = kernel_of(["x: bf16[t, h]"], ["y: bf16[t, h]"], "y = F.rms_norm(x, (h,))")
    x = torch.ones(0, 4096, dtype=torch.bfloat16, device=DEVICE)
    assert kernel.launches(x) == []
    assert kernel(x).shape == (0, 4096)


def test_sum_of_an_expanded_tensor():
    assert call(["x: f32[m, n]"], ["y: f32[n]"], "y = x.sum(0)", on_device(1.0).expand(2, 3)) == [2, 2, 2]


@pytest.mark.parametrize("length", [4, 70000])
def test_amax_of_minus_infinity_and_of_nan(length):
    kernel = kernel_of(["x: f32[n]"], ["y: f32[]"], "y = x.amax()")
    assert kernel(on_device([-INF] * length)).item() == -INF
    assert kernel(on_device([1, NAN, 3] + [0] * (length - 4))).isnan()


@pytest.mark.parametrize("length", [1000, 40960, 300000])
def test_softmax_of_a_row_that_starts_with_minus_infinity(length):
    x = normal(2, length)
    x[:, :-9] = -INF
    agrees(["x: f32[m, n]"], ["y: f32[m, n]"], "y = x.softmax(-1)", x)


def test_variance_with_too_large_a_correction():
    assert call(["x: f32[n]"], ["y: f32[]"], "y = x.var(correction=4)", on_device([1.0, 2.0, 3.0])) == INF


@pytest.mark.parametrize("length", [4096, 100000])
def test_variance_of_small_noise_on_a_large_mean(length):
    x = 1e4 + normal(2, length) * 0.5
    y = kernel_of(["x: f32[m, n]"], ["y: f32[m]"], "y = x.var(-1)")(on_device(x))
    torch.testing.assert_close(y.cpu().double(), x.double().var(-1), rtol=1e-3, atol=0)


def test_0d_input_is_written_once_and_read_by_all():
    a, c = on_device(torch.arange(2.0**22)), on_device(1.0)
    y = kernel_of(["a: f32[n]", "c: f32[]"], ["y: f32[n]"], "c += 1\ny = a + a * c")(a, c)
    assert torch.equal(y, 3 * a)
    assert c.item() == 2


def test_in_place_rotary_on_views_of_one_buffer():
    compute = """
def rotate(x):
    a, b = x.chunk(2, -1)
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
rotate(q)
rotate(k)
"""
    inputs = ["q: f32[t, hq, 2 * d]", "k: f32[t, hk, 2 * d]", "cos: f32[t, 1, d]", "sin: f32[t, 1, d]"]
    before, cos, sin = normal(5, 8, 32), normal(5, 1, 16), normal(5, 1, 16, seed=1)
    qkv = on_device(before)
    kernel_of(inputs, [], compute)(qkv[:, :4], qkv[:, 4:6], on_device(cos), on_device(sin))
    a, b = before[:, :6].chunk(2, -1)
    torch.testing.assert_close(qkv[:, :6].cpu(), torch.cat([a * cos - b * sin, b * cos + a * sin], -1))
    assert torch.equal(qkv[:, 6:].cpu(), before[:, 6:])


def test_overlapping_and_expanded_targets_are_refused_after_a_good_call():
    kernel = kernel_of(["x: f32[n]", "total: f32[n]"], ["y: f32[n]"], "total += x\ny = x * 2")
    memory = on_device(torch.arange(256.0))
    x, total, y = memory[:64], memory[64:128], memory[128:192]
    kernel(x, total, out=y)
    before = memory.clone()
    for arguments, out in [
        ((x, total), memory[32:96]),
        ((x, memory[4:68]), y),
        ((x, total), y[:1].expand(64)),
        ((x, total[:1].expand(64)), y),
    ]:
        with pytest.raises(CallError):
            kernel(*arguments, out=out)
    assert torch.equal(memory, before)
    assert kernel(x, total, out=x).tolist() == list(range(0, 128, 2))


def test_out_can_be_an_input_that_other_threads_read():
    x = on_device(torch.arange(4096.0))
    kernel_of(["x: f32[n]"], ["y: f32[n]"], "y = x.flip(0)")(x, out=x)
    assert x.tolist() == list(range(4095, -1, -1))


def test_arithmetic_on_numbers_is_in_double():
    inputs = ["x: f32[n]", "beta2: float", "step: int"]
    y = call(
        inputs, ["y: f32[n]", "z: f32[n]"], "return x * (1 - beta2), x * (1 - beta2**step)", on_device([1.0]), 0.999, 3
    )
    assert y == [torch.tensor([1 - 0.999]).tolist(), torch.tensor([1 - 0.999**3]).tolist()]


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_keep_their_relative_accuracy_near_zeros_and_far_out(name):
    zeros = torch.arange(1, 400_000, 97, dtype=torch.float64) * math.pi / 2
    x = torch.cat([zeros.float(), -zeros.float(), normal(999), torch.tensor([-0.0, 1e-30, 2.0**19, 1e9, 3e38])])
    y = kernel_of(["x: f32[n]"], ["y: f32[n]"], f"y = x.{name}()")(x.to(DEVICE)).cpu()
    wanted = getattr(x.double(), name)()
    torch.testing.assert_close(y.double(), wanted, rtol=2 * 2.0**-23, atol=0)
    assert y.signbit().equal(wanted.signbit())
