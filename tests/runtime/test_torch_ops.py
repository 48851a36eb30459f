import io
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fusecache import CallError, FusecacheError
from tests.support import DEVICE, library_of, spec_text

from .support import new_namespace, open_kernels, rand, run_python, warm

# On the CPU, Inductor would spend half a minute in the C++ compiler. It is tested where there is a GPU.
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


@pytest.fixture(scope="module")
def ops():
    return open_kernels("c").register_torch_ops(new_namespace())


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("add", lambda: (rand(2, 3, 8), rand(2, 3, 8)), {}),
        ("affine", lambda: (rand(8, 4).T, 3.0, rand(8), True, 0.5), {}),
        ("affine", lambda: (rand(4, 8),), {}),
        ("accumulate", lambda: (rand(4, 8), rand(4, 8), 2), {}),
        ("bump_both", lambda: (rand(4, 8), rand(4, 4)), {}),
        ("count_up", lambda: (5,), {"T": torch.int64}),
        ("norm", lambda: (rand(3, 16, requires_grad=True), rand(16, requires_grad=True)), {}),
        ("moments", lambda: (rand(3, 8, requires_grad=True), rand(3)), {}),
    ],
)
def test_opcheck(ops, name, arguments, options):
    assert set(torch.library.opcheck(getattr(ops, name).default, arguments(), options).values()) == {"SUCCESS"}


def test_schemas_declare_writes_and_defaults(ops):
    assert str(ops.accumulate.default._schema).endswith("(Tensor(a0!) total, Tensor x, SymInt step=1) -> Tensor")
    x = rand(4, 8)
    assert torch.equal(ops.affine(x, negate=True), x * -2)


def test_compiles_once_for_all_sizes_with_no_graph_break(ops):
    def step(total, x, weight):
        ops.accumulate(total, ops.norm(x, weight), 2)
        return ops.affine(total) + ops.count_up(x.shape[1], x.shape[0])

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=BACKEND)
    for number, (rows, n) in enumerate([(3, 16), (5, 24), (17, 8)]):
        total, x, weight = rand(rows, n), rand(rows, n), rand(n)
        expected = total + F.rms_norm(x, (n,), weight, 1e-6) / 2
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(compiled(total, x, weight), 2 * expected + torch.arange(n, device=DEVICE) + rows)
        assert_close(total, expected)


def test_compiled_writes_to_views_of_one_buffer(ops):
    def step(x):
        qkv = x * 0
        ops.bump_both(qkv[:, :8], qkv[:, 8:16])
        return qkv

    qkv = torch.compile(step, fullgraph=True, backend=BACKEND)(rand(4, 24))
    assert qkv.tolist() == [[1] * 8 + [2] * 8 + [0] * 8] * 4


def test_compiled_gradients(ops):
    x, weight = rand(2, 3, 16, requires_grad=True), rand(16, requires_grad=True)
    loss = torch.compile(lambda x, w: ops.norm(x, w, 0.5).sin().sum(), fullgraph=True, dynamic=True, backend=BACKEND)
    expected = torch.autograd.grad(F.rms_norm(x, (16,), weight, 0.5).sin().sum(), (x, weight))
    assert_close(torch.autograd.grad(loss(x, weight), (x, weight)), expected)


def test_export_with_a_dynamic_batch(ops):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(rand(16))

        def forward(self, x):
            return ops.norm(x, self.weight)

    model, file = Model(), io.BytesIO()
    torch.export.save(torch.export.export(model, (rand(4, 16),), dynamic_shapes=[{0: torch.export.Dim("b")}]), file)
    program = torch.export.load(file)
    assert ops.norm.default in [node.target for node in program.graph.nodes]
    x = rand(9, 16)
    assert_close(program.module()(x), F.rms_norm(x, (16,), model.weight, 1e-6))


def test_ops_refuse_what_calls_refuse(ops):
    with pytest.raises(CallError, match="^add: argument 'a' requires a gradient"):
        ops.add(rand(8, requires_grad=True), rand(8))
    for device in (DEVICE, "meta"):
        with pytest.raises(CallError, match="^add: argument 'b': expected"):
            ops.add(torch.ones(8, device=device), torch.ones(9, device=device))


def test_torch_func_is_sent_from_an_op_to_the_kernel(ops):
    with pytest.raises(CallError, match="call the kernel itself"):
        torch.func.grad(lambda x: ops.norm(x, rand(8)).sum())(rand(3, 8))


def test_torch_compile_does_not_serve_an_earlier_bundle_from_its_disk_cache(tmp_path):
    def gradient_with(taken, formula):
        text = spec_text(["x: f32[n]"], ["y: f32[n]"], "y = x.exp()", 'backward = "back"\n')
        text += spec_text(["grad_y: f32[n]", f"{taken}: f32[n]"], ["grad_x: f32[n]"], formula, name="back")
        code = f"""
import threading, torch
from tests.support import DEVICE, library_of
registering = threading.Thread(target=library_of({text!r}).register_torch_ops, args=["rebuilt"])
registering.start()
registering.join()
x = torch.ones(8, device=DEVICE, requires_grad=True)
torch.compile(lambda x: torch.ops.rebuilt.k(x), fullgraph=True)(x).backward(torch.ones_like(x))
print(x.grad[0].item())
"""
        return float(run_python(code, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}))

    assert gradient_with("x", "return grad_y * x.exp()") == pytest.approx(math.e)
    assert gradient_with("y", "return grad_y * y") == pytest.approx(math.e)


def test_an_op_bumps_the_version(ops):
    total = rand(4, 8)
    ops.accumulate(total, rand(4, 8))
    assert total._version == 1


def test_namespaces():
    kernels, namespace = open_kernels("python"), new_namespace()
    ops = kernels.register_torch_ops(namespace, only=["norm"])
    assert hasattr(ops, "norm_backward") and not hasattr(ops, "add")
    assert hasattr(kernels.register_torch_ops(namespace), "add")
    with pytest.raises(FusecacheError, match="another kernel already"):
        open_kernels("python").register_torch_ops(namespace)
    with pytest.raises(FusecacheError, match="cannot be a namespace"):
        kernels.register_torch_ops("my lib")


def test_a_plain_call_under_compile_is_a_graph_break_with_the_right_result(kernels):
    compiled = torch.compile(lambda x: kernels.add(x * 2, x) + 1, backend="eager")
    for _ in range(5):
        x = rand(8)
        assert torch.equal(compiled(x), x * 2 + x + 1)


def test_a_plain_call_compiles_while_another_thread_imports(kernels):
    done, names = threading.Event(), []

    def keep_importing():
        while not done.wait(1e-4):
            names.append(f"imported_meanwhile_{len(names)}")
            sys.modules[names[-1]] = math

    torch.compiler.reset()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_importing)
        try:
            result = torch.compile(lambda x: kernels.add(x * 2, x), backend="eager")(x := rand(8))
        finally:
            done.set()
    for name in names:
        del sys.modules[name]
    assert torch.equal(result, x * 2 + x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda f, x: make_fx(f)(x), lambda f, x: make_fx(f, pre_dispatch=True)(x)]
)
def test_a_tracer_never_misses_a_call(kernels, ops, trace):
    x, other = rand(8), rand(8)
    warm(kernels.flip, x)
    with pytest.raises(CallError, match="register_torch_ops"):
        trace(lambda x: kernels.flip(x), x)
    assert torch.equal(trace(lambda x: ops.flip(x), x)(other), other.flip(0))


ODD_KERNELS = """
[kernel.odd-names]
inputs = ["größe: f32[n]", "low: float = -inf", "out: f32[n]", "stream: int = -3", "total: f32[n] = None"]
outputs = ["y: f32[n]"]
compute = '''
y = größe.clamp(min=low) + out + stream
if total is not None:
    total += y
'''

[kernel.cube]
types = { T = ["f32", "f64"] }
inputs = ["x: T[n]", "bias: T[n] = None"]
outputs = ["y: T[n]"]
compute = "y = x * x * x + (bias if bias is not None else 0)"
backward = "cube_backward"

[kernel.cube_backward]
types = { T = ["f32", "f64"] }
inputs = ["grad_y: T[n]", "x: T[n]"]
outputs = ["grad_x: T[n]", "grad_bias: T[n]"]
compute = "return 3 * x * x * grad_y, grad_y"
backward = "cube_second"

[kernel.cube_second]
types = { T = ["f32", "f64"] }
inputs = ["grad_grad_x: T[n]", "grad_grad_bias: T[n]", "grad_y: T[n]", "x: T[n]"]
outputs = ["grad_grad_y: T[n]", "grad_x: T[n]"]
compute = "return 3 * x * x * grad_grad_x + grad_grad_bias, 6 * x * grad_y * grad_grad_x"
"""


@pytest.fixture(scope="module")
def odd():
    kernels = library_of(ODD_KERNELS)
    return kernels, kernels.register_torch_ops(new_namespace())


def test_names_and_defaults_that_a_schema_cannot_spell(odd):
    kernels, ops = odd
    x, other, total = rand(8), rand(8), torch.zeros_like(rand(8))
    assert_close(kernels["odd-names"](x, out=other, stream=1), x + other + 1)
    assert_close(ops.odd_names(x, None, other), x + other - 3)
    assert_close(ops.odd_names(x, 0.0, other, total=total), x.relu() + other - 3)
    assert_close(total, x.relu() + other - 3)
    assert set(torch.library.opcheck(ops.odd_names.default, (x, 0.0, other, 2, total)).values()) == {"SUCCESS"}


def test_first_and_second_derivatives_against_finite_differences(odd):
    x, bias = (rand(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    for source in odd:
        for inputs in ((x,), (x, bias)):
            assert torch.autograd.gradcheck(source.cube, inputs) and torch.autograd.gradgradcheck(source.cube, inputs)


def test_second_derivatives_with_torch_func(odd):
    x = rand(3, dtype=torch.float64)
    assert_close(torch.func.grad(lambda x: torch.func.grad(lambda x: odd[0].cube(x).sum())(x).sum())(x), 6 * x)


def test_export_refuses_a_plain_call(kernels):
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernels.flip(x)

    warm(Model(), rand(8))
    with pytest.raises(CallError, match="register_torch_ops"):
        torch.export.export(Model(), (rand(8),), strict=False)
