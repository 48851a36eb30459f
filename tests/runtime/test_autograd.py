import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.func import grad
from torch.testing import assert_close

from fusecache import CallError, SpecError
from fusecache.compiler import pipeline
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.verify.in_memory import in_memory
from tests.support import DEVICE, spec_text

from .support import ROOT, rand, warm


def gradients(function, *inputs):
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    upstream = torch.linspace(-1, 1, y.numel(), device=DEVICE).half().view(y.shape).to(y.dtype)
    return torch.autograd.grad(y, [x for x in inputs if x.requires_grad], upstream)


def test_gradients_through_a_saved_tensor(kernels):
    x, weight = rand(2, 3, 16), rand(16)
    with torch.no_grad():
        warm(kernels.norm, x, weight, 0.5)
    expected = gradients(lambda x, w: F.rms_norm(x, (16,), w, 0.5), x, weight)
    for _ in range(3):
        assert_close(gradients(lambda x, w: kernels.norm(x, w, eps=0.5), x, weight), expected)


def test_saved_tensors_are_returned_only_on_request(kernels):
    x, weight = rand(3, 16), rand(16)
    y, rstd = kernels.norm.with_saved(x, weight)
    assert torch.equal(kernels.norm(x, weight), y)
    assert_close(rstd, torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


LIBRARY = {
    "rmsnorm": (lambda x, w: F.rms_norm(x, (64,), w, 1e-6), [(5, 64), (64,)]),
    "layernorm": (lambda x, w, b: F.layer_norm(x, (64,), w, b), [(5, 64), (64,), (64,)]),
    "softmax": (lambda x: x.softmax(-1), [(5, 64)]),
    "silu_and_mul": (lambda x: F.silu(x[:, :32]) * x[:, 32:], [(5, 64)]),
    "cross_entropy": (lambda x, target: F.cross_entropy(x, target, reduction="none"), [(5, 64)]),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_the_library_against_pytorch(name):
    specs = pipeline.read_kernels(ROOT / "specs", [name])
    assert [spec.name for spec in specs] == [name, f"{name}_backward"]
    for spec in specs:  # one dtype and no special sizes, to be quick
        spec.types, spec.specializations = {"T": [dtype for dtype in spec.types["T"] if dtype.name == "f16"]}, []
        del spec.cases
    kernels = in_memory(list(map(plan_kernel, specs)), pipeline.native_arch() if DEVICE == "cuda" else None)
    reference, shapes = LIBRARY[name]
    torch.manual_seed(0)
    inputs = [rand(*shape).half() for shape in shapes]
    inputs += [torch.tensor([3, -100, 0, 63, 7], device=DEVICE)] * (name == "cross_entropy")
    expected = gradients(reference, *(x.double() if x.is_floating_point() else x for x in inputs))
    actual = gradients(kernels[name], *inputs)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == torch.float16
        assert (ours - theirs).norm() < torch.finfo(torch.float16).eps * theirs.norm()


def test_an_unused_output_has_a_gradient_of_zeros(kernels):
    x = rand(3, 8, requires_grad=True)
    total, twice, largest = kernels.moments(x, rand(3))
    assert not largest.requires_grad
    assert torch.equal(torch.autograd.grad(total.sum(), x, retain_graph=True)[0], torch.ones_like(x))
    assert torch.equal(torch.autograd.grad(twice.sum() + total.sum(), x)[0], torch.full_like(x, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x: k.add(x, x), "add: argument 'a' requires a gradient, and this kernel's spec has no `backward`"),
        (lambda k, x: k.accumulate(rand(3, 8), x), "a kernel that writes in place has none"),
        (lambda k, x: k.norm(x, rand(8), out=rand(3, 8)), "a call with `out=` has none"),
        (lambda k, x: k.norm(rand(3, 8), rand(8), out=x), "a call with `out=` has none"),
        (lambda k, x: k.moments(rand(3, 8), x[:, 0]), "moments_backward has no output 'grad_shift'"),
    ],
)
def test_a_graph_is_never_cut(kernels, call, message):
    x = torch.nn.Parameter(rand(3, 8))
    with torch.no_grad():
        warm(call, kernels, x)
    with pytest.raises(CallError, match=message):
        call(kernels, x)


def test_a_gradient_of_zeros_without_memory(kernels):
    x = rand(3, 8, requires_grad=True)
    torch.sgn(kernels.norm(x, rand(8))).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_torch_func_gives_gradients(kernels):
    x, weight, shift = rand(3, 16), torch.nn.Parameter(rand(16)), rand(3)
    ours, theirs = (lambda x, w: kernels.norm(x, w, 0.5)), (lambda x, w: F.rms_norm(x, (16,), w, 0.5))
    for _ in range(4):
        assert_close(*(torch.func.grad(lambda *a, f=f: f(*a).sin().sum(), (0, 1))(x, weight) for f in (ours, theirs)))
        assert_close(*(torch.func.vjp(lambda x, f=f: f(x, weight), x)[1](x) for f in (ours, theirs)))
    # `add` has no backward, and needs none here.
    gradient = torch.func.grad(lambda x, shift: kernels.moments(x, kernels.add(shift, shift))[1].sum())(x, shift)
    assert torch.equal(gradient, torch.full_like(x, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x: grad(lambda x: k.add(x, x).sum())(x), "has no `backward`"),
        (lambda k, x: grad(lambda x: grad(lambda x: k.norm(x, rand(8)).sum())(x).sum())(x), "has no `backward`"),
        (lambda k, x: grad(lambda x: k.accumulate(rand(3, 8), x.detach()).sum())(x), "neither write in place"),
        (lambda k, x: torch.func.jacrev(lambda x: k.norm(x, rand(8)))(x), "no rule for vmap"),
    ],
)
def test_what_torch_func_cannot_do(kernels, call, message):
    with pytest.raises(CallError, match=message):
        call(kernels, rand(3, 8))


def test_a_tensor_starts_to_need_a_gradient(kernels):
    x = rand(3, 8)
    warm(kernels.add, x, x.clone())
    with pytest.raises(CallError, match="argument 'b' requires a gradient"):
        kernels.add(x, x.clone().requires_grad_())


def test_second_derivatives_are_refused(kernels):
    x = rand(3, 8, requires_grad=True)
    with pytest.raises(CallError, match="create_graph=True"):
        torch.autograd.grad(kernels.norm(x, rand(8)).sum(), x, create_graph=True)
    with pytest.raises(CallError, match="^moments_backward: .* requires a gradient"):
        torch.autograd.grad(kernels.moments(x, rand(3))[1].pow(2).sum(), x, create_graph=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tangents_are_refused(kernels):
    x = rand(8)
    warm(kernels.add, x, x)
    with forward_ad.dual_level():
        warm(kernels.add, x, x)
        with pytest.raises(CallError, match="forward-mode"):
            kernels.add(forward_ad.make_dual(x, rand(8)), x)


def test_writes_bump_the_version(kernels):
    total, x, out = rand(3, 8), rand(3, 8), rand(3, 8)
    for calls in range(1, 6):
        kernels.accumulate(total, x, out=out)
        assert (total._version, x._version, out._version) == (calls, 0, calls)
    loss = (torch.nn.Parameter(x) * total).sum()
    kernels.accumulate(total, x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_and_parameters(kernels):
    weight = torch.nn.Parameter(rand(3, 8))
    with torch.inference_mode():
        total = torch.zeros_like(weight)
        for _ in range(4):
            before = kernels.accumulate(total, weight)
        assert before.is_inference() and not before.requires_grad
        assert_close(total, 4 * weight)


FORWARD = spec_text(["x: f32[n]", "b: f32[n] = None"], ["y: f32[n]"], "y = 2 * x", 'backward = "back"\n')


def backward(inputs, outputs=("grad_x: f32[n]",), compute="return 2 * grad_y"):
    return FORWARD + spec_text(inputs, list(outputs), compute, name="back")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORWARD, "there is no kernel 'back'"),
        (FORWARD.replace('"back"', '"true"'), "write true without quotes"),
        (backward(["dy: f32[n]"]), "it has .*grad_y"),
        (backward(["grad_y: f32[n]", "z: f32[n]"]), "k has no 'z' to pass to its backward"),
        (backward(["grad_y: f32[n]"], ["grad_z: f32[n]"]), "'grad_z' is not the gradient of an input"),
        (backward(["grad_y: f16[n]"]), "may pass 'grad_y' as f32"),
        (backward(["grad_y: f32[n]", "x: float"]), "'x' must match"),
        (backward(["grad_y: f32[n]", "b: f32[n]"]), "'b' is optional"),
        (backward(["x: f32[n]"], compute="return x"), "takes the gradient of no output"),
        (backward(["grad_y: f32[n]"], compute="grad_y += 1\nreturn grad_y"), "back writes in place"),
        (backward(["grad_y: f32[n]"]).replace("y = 2 * x", "x += 1\\ny = x"), "writes in place cannot have"),
        (spec_text(["x: f32[n]"], ["y: f32[n]"], "y = s = x", 'saved = ["s: f32[n]"]'), "there is none"),
    ],
)
def test_a_backward_that_does_not_fit(tmp_path, text, message):
    (tmp_path / "k.toml").write_text(text)
    with pytest.raises(SpecError, match=message) as caught:
        pipeline.read_kernels(tmp_path)
    assert caught.value.line > 0
