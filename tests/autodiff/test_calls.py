"""Derived gradients through each way of calling a kernel."""

import itertools
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fusecache import CallError

from ..support import DEVICE
from .support import derived, drawn, gradients, in_pytorch

INPUTS = ["x: f32[..., h]", "w: f32[n, h]", "gain: f32[n]"]
VALUES = [drawn(one, {}) for one in ("x: f32[2, 3, 16]", "w: f32[8, 16]", "gain: f32[8]")]


def layer(x, w, gain):
    return F.rms_norm(F.linear(x, w), (8,), gain, 0.5)


@pytest.fixture(scope="module")
def kernels():
    return derived(INPUTS, ["y: f32[..., n]"], "y = F.rms_norm(F.linear(x, w), (n,), gain, 0.5)")


@pytest.fixture(scope="module")
def op(kernels):
    return kernels.register_torch_ops("derived", only="k").k


def assert_right(function, frozen=()):
    for _ in range(3):  # repeat calls take another path
        assert_close(
            gradients(function, VALUES, frozen=frozen), gradients(layer, VALUES, "cpu", frozen), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("frozen", [(), (0,), (1,), (1, 2), (0, 1)])
def test_plain_calls_and_ops(kernels, op, frozen):
    assert_right(kernels.k, frozen)
    assert_right(op, frozen)


@pytest.mark.parametrize("frozen", [(), (1, 2)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(op, frozen, dynamic):
    torch.compiler.reset()
    assert_right(
        torch.compile(lambda *values: op(*values), backend="aot_eager", fullgraph=True, dynamic=dynamic), frozen
    )


def test_activation_checkpointing(kernels):
    assert_right(lambda *values: checkpoint(kernels.k, *values, use_reentrant=False))
    leaves = [one.clone().to(DEVICE).requires_grad_() for one in VALUES]
    checkpoint(kernels.k, *leaves, use_reentrant=True).sum().backward()
    assert_close(
        [one.grad for one in leaves], list(torch.autograd.grad(layer(*leaves).sum(), leaves)), atol=1e-4, rtol=0
    )


def test_torch_func(kernels):
    x, *rest = (one.to(DEVICE) for one in VALUES)
    ours, theirs = (torch.func.grad(lambda x, f=f: f(x, *rest).sin().sum())(x) for f in (kernels.k, layer))
    assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_a_cuda_graph(kernels):
    leaves = [one.cuda().requires_grad_() for one in VALUES]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.autograd.grad(kernels.k(*leaves).sum(), leaves)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = torch.autograd.grad(kernels.k(*leaves).sum(), leaves)
    leaves[0].data.normal_()
    graph.replay()
    assert_close(found, torch.autograd.grad(layer(*leaves).sum(), leaves), atol=1e-4, rtol=0)


def test_a_call_without_gradients_saves_nothing(kernels):
    assert not kernels.k.signature.saved and kernels.k_train_forward.signature.saved


def test_a_gradient_that_is_not_needed_takes_no_launch_and_no_memory(kernels):
    backward, values = kernels.k_train_backward, dict(zip(("x", "w", "gain"), (one.to(DEVICE) for one in VALUES)))
    results = kernels.k_train_forward.with_saved(**values)
    known = values | dict(zip((one.name for one in kernels.k_train_forward.signature.results), results))
    given = {name: one for name, one in (known | {"grad_y": known["y"]}).items() if name in backward.signature.by_name}
    assert len(backward.launches(**given, needs_grad_w=0)) == len(backward.launches(**given)) - 1
    assert [one.shape for one in backward(**given, needs_grad_w=0)] == [(2, 3, 16), (0,), (8,)]


@pytest.mark.parametrize(
    ("compute", "same"),
    [
        ("y = (a + b).sin()", {"grad_b": "grad_a"}),
        ("y = a + b.sin()", {"grad_a": "grad_y"}),
        ("y = a + b", {"grad_a": "grad_y", "grad_b": "grad_y"}),
        ("y = a + b.T", {"grad_a": "grad_y"}),
    ],
)
def test_a_gradient_that_equals_another_is_not_written_again(compute, same):
    inputs = ["a: f32[n, n]", "b: f32[n, n]"]
    kernels, values = derived(inputs, ["y: f32[n, n]"], compute), [drawn(one, {"n": 5}) for one in inputs]
    assert kernels.k_train_backward.signature.same_gradients == same
    assert len(kernels.k_train_backward.signature.outputs) == 1
    op = kernels.register_torch_ops(f"same{zlib.crc32(compute.encode())}", only="k").k
    for function, frozen in itertools.product((kernels.k, op), [(), (0,), (1,)]):
        expected = gradients(in_pytorch(inputs, compute, {}), values, "cpu", frozen)
        assert_close(gradients(function, values, frozen=frozen), expected, atol=1e-5, rtol=0)


def test_a_dtype_without_gradients_gets_none_from_another_case():
    compute, extra = "y = a.float() + b", 'types = { T = ["f32", "f8e4m3"] }'
    kernels = derived(["a: T[n]", "b: f32[n]"], ["y: f32[n]"], compute, extra)
    assert kernels.k_train_backward.signature.same_gradients == {"grad_b": "grad_y"}


def test_a_second_derivative_is_refused(kernels):
    leaves = [one.clone().to(DEVICE).requires_grad_() for one in VALUES]
    with pytest.raises(CallError, match="create_graph"):
        torch.autograd.grad(kernels.k(*leaves).sum(), leaves, create_graph=True)


def test_a_second_derivative_is_refused_where_nothing_is_saved():
    softmax = derived(["x: f32[m, n]"], ["y: f32[m, n]"], "y = x.softmax(-1)").k
    x = torch.randn(2, 8, device=DEVICE, requires_grad=True)
    with pytest.raises(CallError, match="no gradient of its own"):
        torch.autograd.grad(softmax(x).square().sum(), x, create_graph=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_case_saves_its_own_values(dtype):
    inputs = ["x: T[m, n]", "w: T[n, n]", "bias: T[n] = None", "centred: bool = False", "scale: float = 1.0"]
    compute = "p = F.linear(x, w, bias) * scale\ny = (p.log_softmax(0) if centred else p).sin()"
    kernel = derived(inputs, ["y: T[m, n]"], compute, 'types = { T = ["f16", "f32"] }').k

    def function(x, w, bias, centred, scale):
        p = F.linear(x.double(), w.double(), bias if bias is None else bias.double()) * scale
        return (p.log_softmax(0) if centred else p).sin()

    x, w, bias = (drawn(one, {}).to(dtype) for one in ("x: f32[5, 8]", "w: f32[8, 8]", "bias: f32[8]"))
    for values in ((x, w, None, False, 0.25), (x, w, bias, True, 0.5)):
        assert_close(
            gradients(kernel, values), gradients(function, values, "cpu"), atol=100 * torch.finfo(dtype).eps, rtol=0
        )


@pytest.mark.parametrize("shape", [(2, 3, 7), (0, 7), (4, 0)])
def test_an_input_that_is_not_kept_still_gives_its_gradient_a_shape(shape):
    kernels = derived(
        ["x: f32[..., n]"], ["y: f32[...]", "odd: f32[..., n // 2]"], "y, odd = x.sum(-1), x[..., 1::2] * 3"
    )
    assert "x" not in kernels.k_train_backward.signature.by_name
    x = torch.randn(shape)
    assert_close(gradients(lambda x: kernels.k(x)[0], [x]), gradients(lambda x: x.sum(-1), [x], "cpu"))
    assert_close(gradients(lambda x: kernels.k(x)[1], [x]), gradients(lambda x: x[..., 1::2] * 3, [x], "cpu"))


@pytest.mark.parametrize(
    "compute, scale",
    [
        ("y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12) * w", 0),
        ("y = x / (x.pow(2).sum(-1, keepdim=True).sqrt() + 1e-6) * w", 1e4),
    ],
    ids=["a row of zeros", "a long row"],
)
def test_a_statistic_beyond_the_range_of_f16_is_saved_whole(compute, scale):
    inputs = ["x: f16[m, n]", "w: f16[n]"]
    x, w = (drawn(one, {"m": 4, "n": 64}) for one in inputs)
    x[3] *= scale
    kernel, exact = derived(inputs, ["y: f16[m, n]"], compute).k, in_pytorch(inputs, compute, {})
    ours, theirs = gradients(kernel, [x, w], frozen=[0]), gradients(exact, [x.double(), w.double()], "cpu", [0])
    assert_close(ours, theirs, rtol=2e-3, atol=2e-3)
