"""What the operator database leaves out of convolutions: named sizes, rounding, infinities, errors and launches."""

import math

import pytest
import torch

from fusecache import CallError
from fusecache.frontend import parse_specs
from fusecache.ir.dag import postorder
from fusecache.ir.graph import Product
from fusecache.verify.pytorch.eager import traced
from fusecache.verify.pytorch.meaning import compare_with_pytorch
from tests.lower.test_plans import call_of
from tests.support import kernel_of, spec_text

from .support import agrees, error_in, normal, on_device, program_of

# For each call: the dims of x, of k and of the result, and the shapes of x and k.
CALLS = {
    "conv2d(x, k, None, 2, 1)": (
        "b, c, h, w",
        "n, c, 3, 3",
        "b, n, (h + 1) // 2, (w + 1) // 2",
        (2, 8, 7, 6),
        (8, 8, 3, 3),
    ),
    "conv2d(x, k, stride=2)": ("c, h, w", "n, c, 2, 2", "n, h // 2, w // 2", (3, 7, 8), (8, 3, 2, 2)),
    "conv1d(x, k, padding='same', dilation=3)": ("b, c, s", "n, c, t", "b, n, s", (2, 3, 9), (5, 3, 4)),
    "conv1d(x, k, groups=c // 4)": ("b, c, s", "c, 4, 3", "b, c, s - 2", (2, 12, 9), (12, 4, 3)),
    "conv3d(x, k, padding='valid', groups=2)": (
        "b, 4, d, 3, 4",
        "6, 2, 2, 3, 1",
        "b, 6, d - 1, 1, 4",
        (2, 4, 5, 3, 4),
        (6, 2, 2, 3, 1),
    ),
    "conv2d(x, k, padding=3, groups=c)": ("b, c, h, w", "c, 1, 7, 7", "b, c, h, w", (2, 3, 5, 8), (3, 1, 7, 7)),
    "conv1d(x, k, stride=2, groups=c)": ("b, c, s", "n, 1, 3", "b, n, (s - 1) // 2", (2, 3, 10), (6, 1, 3)),
    "conv1d(x, k, groups=c)": ("b, c, s", "c, 1, t", "b, c, s - t + 1", (2, 3, 70), (3, 1, 55)),
    "conv_transpose2d(x, k, None, 2, 1)": (
        "b, c, h, w",
        "c, n, 4, 4",
        "b, n, 2 * h, 2 * w",
        (2, 8, 3, 4),
        (8, 3, 4, 4),
    ),
    "conv_transpose2d(x, k, None, 2, 1, 1, c)": (
        "b, c, h, w",
        "c, 1, 3, 3",
        "b, c, 2 * h, 2 * w",
        (2, 3, 5, 4),
        (3, 1, 3, 3),
    ),
    "conv_transpose1d(x, k, stride=3, groups=2)": ("b, 6, s", "6, n, 5", "b, 2 * n, 3 * s + 2", (2, 6, 7), (6, 4, 5)),
    "conv_transpose1d(x, k, stride=3)": ("c, s", "c, n, 2", "n, 3 * s - 1", (5, 7), (5, 4, 2)),
    "conv_transpose1d(x, k, stride=2)": ("b, c, s", "c, n, t", "b, n, 2 * s + t - 2", (2, 5, 7), (5, 4, 3)),
    "conv_transpose1d(x, k, stride=2, dilation=3)": ("b, c, s", "c, n, 2", "b, n, 2 * s + 2", (2, 5, 7), (5, 4, 2)),
}


def declarations(call, dtype="bf16"):
    x, k, y, *_ = CALLS[call]
    return [f"x: {dtype}[{x}]", f"k: {dtype}[{k}]"], [f"y: f32[{y}]"]


@pytest.mark.parametrize("call", CALLS)
def test_named_sizes_with_an_infinity_that_reaches_only_its_own_results(call):
    x, k = (normal(*shape, dtype=torch.bfloat16) for shape in CALLS[call][3:])
    x.view(-1)[x.shape[-1] + 2] = math.inf
    agrees(*declarations(call), f"y = F.{call}", x, k)


@pytest.mark.parametrize(
    "call", ["conv1d(x, k, b)", "conv1d(x, k[:, :1], b, groups=4)", "conv_transpose1d(x, k, bias=b)"]
)
def test_check_rounds_the_operands_but_not_the_bias(call):
    inputs = ["x: bf16[n, 4, s]", "k: bf16[4, 4, 1]", "b: bf16[4]"]
    (spec,) = parse_specs(spec_text(inputs, ["y: f32[n, 4, s]"], f"x, k, b = x / 3, k / 3, b / 3\ny = torch.{call}"))
    assert compare_with_pytorch(spec) == ([], [])


def test_the_benchmark_runs_pytorchs_convolution():
    call = "conv2d(x, k, padding=3, groups=c)"
    (spec,) = parse_specs(spec_text(*declarations(call, "f32"), f"y = F.{call}"))
    x, k = (normal(*shape) for shape in CALLS[call][3:])
    (y,) = traced(spec, spec.cases[0], dict(zip("bchw", x.shape)), {"x": x, "k": k})(x, k)
    torch.testing.assert_close(y, torch.conv2d(x, k, padding=3, groups=3))


@pytest.mark.parametrize(("taps", "ks"), [(2, [8]), (4, [32]), (3, [8, 16, 16, 32])])
def test_a_transposed_convolution_multiplies_by_no_inserted_zero(taps, ks):
    inputs = ["x: bf16[b, 8, h, w]", f"k: bf16[8, n, {taps}, {taps}]"]
    outputs = [f"y: bf16[b, n, 2 * h + {taps - 2}, 2 * w + {taps - 2}]"]
    nodes = postorder(program_of(inputs, outputs, "y = F.conv_transpose2d(x, k, stride=2)").roots())
    assert sorted(node.args[0].shape[-1].constant for node in nodes if isinstance(node, Product)) == ks


@pytest.mark.parametrize(
    ("taps", "call", "schedule"),
    [
        ("3, 3", "F.conv2d(x, k, bias, padding=1, groups=c)", "tile"),
        ("7, 7", "F.conv2d(x, k, bias, padding=3, groups=c)", "tile"),
        ("1, 4", "F.conv2d(F.pad(x, (3, 0)), k, bias, groups=c)", "tile"),
        ("1, 4", "F.conv2d(x, k, bias, padding=(0, 3), groups=c)[..., :w]", "tile"),
        ("1, 31", "F.conv2d(x, k, bias, padding='same', groups=c)", ("tile", "pointwise")),
        ("31, 31", "F.conv2d(x, k, bias, padding='same', groups=c)", ("row", "column")),
    ],
)
def test_a_depthwise_convolution_is_one_launch(taps, call, schedule):
    inputs = ["x: bf16[b, c, h, w]", f"k: bf16[c, 1, {taps}]", "bias: bf16[c]"]
    plan = call_of(inputs, ["y: bf16[b, c, h, w]"], f"y = silu({call})", b=32, c=96, h=64, w=64)
    (choice,) = plan.choices
    assert choice.code.label.startswith(schedule) and plan.workspace == 0


@pytest.mark.parametrize(
    ("call", "says"),
    [
        ("conv1d(x, k)", "[2, 6, 5, 5] with a weight of the shape [4, 6, 3, 3]: the input needs 2 or 3 dims"),
        ("conv2d(x, k, groups=2)", "[2, 6, 5, 5] with a weight of the shape [4, 6, 3, 3]: with groups=2 it takes 12"),
        ("conv_transpose2d(x, k)", "[4, 6, 3, 3]: with groups=1 it takes 4 channels, not 6"),
        ("conv2d(x, k[:, :2], groups=3)", "4 channels do not make 3 equal groups"),
        ("conv2d(x, k, dilation=3)", "[4, 6, 3, 3]: a window of 7 does not fit in a padded dim of 5"),
        ("conv2d(x, k[:0])", "only the batch may be empty"),
        ("conv2d(x, k, x[0, :, 0, 0])", "needs a bias of [4], not a tensor f32[6]"),
        ("conv2d(x, k, k)", "needs a bias of [4]"),
        ("conv2d(x, k.half())", "the input is f32 and the weight is f16"),
        ("conv2d(x.int(), k.int())", "needs f16, bf16, f32 or f64"),
        ("conv2d(x, k, groups=0)", "groups must be at least 1"),
        ("conv2d(x, k, stride=(1, 1, 1))", "stride must be one size or 2"),
        ("conv2d(x, k, padding=-1)", "padding must be at least 0"),
        ("conv2d(x, k, padding='full')", "one of 'valid', 'same'"),
        ("conv2d(x, k, stride=2, padding='same')", "needs a stride of 1"),
        ("conv_transpose2d(x[:, :4], k, stride=2, output_padding=2)", "less than the stride or the dilation"),
        ("conv_transpose2d(x[:, :4], k, padding=4)", "a padding of 4 leaves a dim of -1"),
    ],
)
def test_errors(call, says):
    assert says in str(error_in(spec_text(["x: f32[2, 6, 5, 5]", "k: f32[4, 6, 3, 3]"], ["y: f32[]"], f"y = F.{call}")))


def test_named_sizes_are_checked_at_the_call():
    kernel = kernel_of(["x: f32[b, c, s]", "k: f32[n, 1, 3]"], ["y: f32[b, n, s - 2]"], "y = F.conv1d(x, k, groups=c)")
    assert kernel(on_device(normal(0, 2, 5)), on_device(normal(4, 1, 3))).shape == (0, 4, 3)
    for x, k in (((1, 2, 2), (2, 1, 3)), ((1, 2, 5), (3, 1, 3)), ((1, 0, 5), (2, 1, 3))):
        with pytest.raises(CallError):
            kernel(on_device(normal(*x)), on_device(normal(*k)))
