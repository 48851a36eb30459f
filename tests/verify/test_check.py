"""`fusecache check` finds a mistranslated op, a wrong backward and wrong code, and raises no false alarm."""

import json
import re
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from fusecache.cli import main
from fusecache.frontend import load_specs, parse_specs
from fusecache.frontend.ops import FUNCTIONS
from fusecache.frontend.ops.pointwise import retyped
from fusecache.frontend.tensor import apply
from fusecache.verify.pytorch.gradients import compare_with_autograd
from fusecache.verify.pytorch.meaning import compare_with_pytorch
from tests.support import ROOT, spec_text, spoil_code

LIBRARY = {spec.name: spec for spec in load_specs(ROOT / "specs")}
OWN_OPS = {"linear_recurrence": "associative_scan", "sort_by_magnitude": "sort_by", "sort_pairs": "sort_by"}


def with_pytorch(inputs, output, compute, extra=""):
    (spec,) = parse_specs(spec_text(inputs, [output] if output else [], compute, extra))
    return compare_with_pytorch(spec)


def mistranslate(monkeypatch, name, implementation):
    monkeypatch.setitem(FUNCTIONS, name, FUNCTIONS[name]._replace(implementation=implementation))


def unconverted(name):
    """A comparison in f32, which forgets to round the other operand to the tensor's dtype."""
    return lambda input, other: apply(name, FUNCTIONS["float"].call([input], {}), other)


@pytest.fixture
def check(tmp_path):
    def run(text, options, status):
        (tmp_path / "k.toml").write_text(text)
        result = CliRunner().invoke(main, ["check", str(tmp_path), *options.split()], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.mark.parametrize("name", LIBRARY)
def test_the_library_means_what_pytorch_does(name):
    reasons = [f"PyTorch has no {OWN_OPS[name]} like ours"] if name in OWN_OPS else []
    assert compare_with_pytorch(LIBRARY[name]) == ([], reasons)


@pytest.mark.parametrize(
    ("op", "inputs", "output", "compute"),
    [
        ("gt", ["x: bf16[n]"], "y: i64[]", "y = (x > -1e4).sum()"),
        ("eq", ["x: bf16[n]"], "y: bool[n]", "y = x == 0.1"),
        ("ge", ["x: bf16[n]", "p: float = 0.9"], "y: bool[n]", "y = x >= p"),
        ("eq", ["x: f16[n]", "p: float = 0.9"], "y: f16[n]", "y = x.masked_fill(x.eq(1 - p), 5).softmax(0)"),
    ],
)
def test_a_number_that_is_not_rounded_to_the_tensors_dtype_is_found(monkeypatch, op, inputs, output, compute):
    assert with_pytorch(inputs, output, compute) == ([], [])
    mistranslate(monkeypatch, op, unconverted(op))
    (failure,) = with_pytorch(inputs, output, compute).failures
    assert "'y' differs from PyTorch" in failure


@pytest.mark.parametrize(
    ("op", "wrong", "dtype", "compute"),
    [
        ("lt", lambda a, b: apply("le", a, b), "f32", "y = x < 0.375"),
        ("lt", lambda a, b: apply("le", a, b), "i32", "y = x < 12345"),
        ("remainder", lambda a, b: apply("fmod", a, b), "i32", "y = x % 7"),
        ("gelu", lambda x: FUNCTIONS["silu"].call([x], {}), "bf16", "y = F.gelu(x)"),
        ("to", lambda x, dtype: retyped(x, dtype), "f32", "y = x.to(bf16)"),
    ],
)
def test_a_mistranslated_op_is_found(monkeypatch, op, wrong, dtype, compute):
    assert with_pytorch([f"x: {dtype}[n]"], "y: f32[n]", compute) == ([], [])
    mistranslate(monkeypatch, op, wrong)
    assert with_pytorch([f"x: {dtype}[n]"], "y: f32[n]", compute).verdict == "WRONG"


def test_a_write_that_is_lost_is_found(monkeypatch):
    mistranslate(monkeypatch, "zero_", lambda input: input)
    (failure,) = with_pytorch(["x: f32[n]"], "y: f32[n]", "y = x + 1\nx.zero_()").failures
    assert "PyTorch writes to 'x'" in failure


@pytest.mark.parametrize(
    ("inputs", "output", "compute"),
    [
        (["x: bf16[n]"], "y: f32[n]", "y = (x + 256) - 256"),
        (["x: bf16[m, n]", "p: float = 0.5"], "y: i64[m]", "y = (x * 3 + 0.1 > p).sum(1) + (x / 10 == 0.1).sum(1)"),
        (["x: bf16[n]"], "y: f8e4m3[n]", "y = x * 1000"),
        (["x: f16[m, n]"], "y: f16[m, n]", "y = x / x.relu().amax(1, keepdim=True).clamp(min=1e-10)"),
        (["x: u8[m, 64]"], "y: i64[m, 9]", "y = (x % 3).topk(9).indices + (x % 2).argsort(descending=True)[:, :9]"),
        (["x: bf16[m, n]"], "y: bf16[m, n]", "y = F.rms_norm(x * 0.001, (n,)) * rsqrt(n) + (x / 0).nan_to_num()"),
        (["x: bf16[n]"], "y: bf16[n]", "y = x.silu().clamp(float('-inf'), 0.3).softmax(0, float)"),
        (["x: f32[n]"], "", "x[1:] = x[:-1]\nF.relu(x, inplace=True)\nx.data.mul_(2)"),
        (["x: f32[n]", "seed: int"], "y: f32[n]", "y = x if random_uniform(x.shape, seed) > 0.3 else 0"),
    ],
)
def test_a_documented_difference_raises_no_alarm(inputs, output, compute):
    assert with_pytorch(inputs, output, compute) == ([], [])


@pytest.mark.parametrize(
    ("compute", "sample", "reason"),
    [
        ("x[...] = x[i]", "n", "PyTorch refuses it: index"),
        ("x[i] = 1", "-1", "negative index"),
        ("x.index_fill_(0, i, 1)", "-1", "negative index"),
        ("x.T.flatten()[0] = 1", "0", "reshape copies"),
        ("x[0] = reduce(torch.add, x, 0, 0)", "0", "no reduce"),
    ],
)
def test_a_body_that_cannot_be_compared_says_why(compute, sample, reason):
    result = with_pytorch(["x: f32[n, 3]", "i: i64[n]"], "", compute, f"samples = {{ i = '{sample}' }}")
    assert result.verdict == "not compared" and reason in result.not_compared[0]


def pair(forward, backward, numbers=(), dtype="bf16"):
    x, y, grad_x, grad_y = (f"{name}: {dtype}[m, n]" for name in ("x", "y", "grad_x", "grad_y"))
    first = spec_text([x, *numbers], [y], forward, 'backward = "k_backward"')
    return f"{first}\n{spec_text([grad_y, x, y, *numbers], [grad_x], backward, name='k_backward')}"


@pytest.mark.parametrize("name", ["rmsnorm", "layernorm", "softmax", "silu_and_mul", "cross_entropy"])
def test_the_librarys_gradients_are_autograds(name):
    assert compare_with_autograd(LIBRARY[name], LIBRARY[f"{name}_backward"]) == ([], [])


@pytest.mark.parametrize(
    ("file", "name", "right", "wrong"),
    [
        ("norms", "layernorm", "scaled - scaled.mean(-1, keepdim=True)", "scaled"),
        ("norms", "layernorm", "centred.square().mean(-1, keepdim=True)", "x.var(-1, keepdim=True)"),
        ("norms", "rmsnorm", "(grad_y * x * rstd).sum(0)", "(grad_y * x).sum(0)"),
        ("activations", "silu_and_mul", "gate * (1 - s)", "gate * (1.01 - s)"),
        ("training", "cross_entropy", "where(target[:, None] == ignore_index, 0, grad)", "grad"),
    ],
)
def test_a_slip_in_a_library_gradient_is_found(file, name, right, wrong):
    text = (ROOT / "specs" / f"{file}.toml").read_text().replace(right, wrong)
    specs = {spec.name: spec for spec in parse_specs(text)}
    assert "differs from autograd" in compare_with_autograd(specs[name], specs[f"{name}_backward"]).failures[0]


@pytest.mark.parametrize(
    ("forward", "right", "wrong"),
    [
        ("y = x * x", "2 * x * grad_y", "-7 * grad_y"),
        ("y = x * scale", "grad_y * scale", "grad_y"),
        ("y = x.clamp(-1, 30)", "grad_y * (x > -1) * (x < 30)", "grad_y * (x > -1)"),
        ("y = x + (x.round() - x).detach()", "grad_y", "grad_y * 0"),
        ("y = x.exp()\ny *= x", "grad_y * (y + x.exp())", "grad_y * y"),
        ("y = x - x.amax(1, True)", "grad_y - (y == 0) * grad_y.sum(1, True)", "grad_y"),
    ],
)
def test_a_backward_is_held_to_autograd(forward, right, wrong):
    for gradient, verdict in ((right, "ok"), (wrong, "WRONG")):
        specs = parse_specs(pair(forward, f"grad_x = {gradient}", ["scale: float = 1.0"]))
        assert compare_with_autograd(*specs).verdict == verdict


@pytest.mark.parametrize(
    "compute", ["y = where(x > 0, x, -0.3) * x", "y = x.clone()\ny[0] = 0.3\ny = y * x", "y = x / x * 2**40"]
)
def test_neither_a_rounded_constant_nor_autograds_own_error_makes_a_derived_gradient_wrong(compute):
    (spec,) = parse_specs(spec_text(["x: bf16[m, n]"], ["y: bf16[m, n]"], compute, "backward = true"))
    assert compare_with_autograd(spec, spec.derived[-1]) == ([], [])


def test_a_backward_gets_saved_tensors_sizes_and_optional_tensors():
    x, y, grad_x, grad_y = (f"{name}: f32[..., n]" for name in ("x", "y", "grad_x", "grad_y"))
    weight, total = "w: f32[n] = None", "total: f32[..., 1]"
    body = "total = x.mean(-1, True)\ny = x * total * (1 if w is None else w)"
    gradient = "g = grad_y if w is None else grad_y * w\ngrad_x = g * total + (g * x).sum(-1, True) / n"
    forward = spec_text([x, weight], [y], body, f'backward = "b"\nsaved = ["{total}"]')
    backward = spec_text([grad_y, x, total, "n: size", weight], [grad_x], gradient, name="b")
    assert compare_with_autograd(*parse_specs(f"{forward}\n{backward}")) == ([], [])


def test_the_command_fails_on_a_wrong_backward(check):
    result = check(pair("y = x * x", "grad_x = -7 * grad_y"), "--quick --only k --json", 1)
    forward, backward = json.loads(result.stdout)["kernels"]
    assert (forward["pytorch"], forward["autograd"], backward["autograd"]) == ("ok", "WRONG", None)
    assert "'grad_x' differs from autograd" in forward["failures"][0] and forward["failures"][0] in result.stderr


def test_the_command_fails_on_a_mistranslation(check, monkeypatch):
    mistranslate(monkeypatch, "eq", unconverted("eq"))
    result = check(spec_text(["x: bf16[n]"], ["y: bool[n]"], "y = x == 0.1"), "--quick", 1)
    assert re.search(r"WRONG +ok", result.stdout) and "differs from PyTorch" in result.stderr


def test_quick_says_what_it_left_out_and_what_it_could_not_compare(check):
    text = spec_text(["x: T[n]"], ["y: T[n]"], "y = associative_scan(torch.add, x, 0)", 'types.T = ["f32", "f16"]')
    result = check(text, "--quick --json", 0)
    (kernel,) = json.loads(result.stdout)["kernels"]
    assert kernel["functions"] == 1 and kernel["left_out"] > 1 and kernel["pytorch"] == "not compared"
    assert f"left out {kernel['left_out']} compiled functions" in result.stderr
    assert "k: not compared with PyTorch: PyTorch has no associative_scan" in result.stderr


@pytest.mark.parametrize("options", ["--quick", ""])
def test_code_that_is_wrong_only_on_a_constant_is_found(check, monkeypatch, options):
    spoil_code(monkeypatch, "0.375f", "0.37500003f")
    result = check(spec_text(["x: f32[n]"], ["y: bool[n]"], "y = x >= 0.375"), f"{options} --json", 1)
    (kernel,) = json.loads(result.stdout)["kernels"]
    assert len(kernel["failures"]) == kernel["functions"]
    assert all("holding the body's constants" in failure for failure in kernel["failures"])


def test_progress_shows_when_stderr_is_no_terminal(check, monkeypatch):
    monkeypatch.setattr("fusecache.cli.check._SECONDS_BETWEEN_LINES", 0)
    result = check(spec_text(["x: f32[n]"], ["y: f32[n]"], "y = -x"), "", 0)
    for work in ("comparing with PyTorch", r"compiling, 0 of \d+", r"running, 2 of \d+"):
        assert re.search(rf"^\[1/1\] k: {work}$", result.stderr, re.MULTILINE)
    assert "[1/1]" not in result.stdout


def test_the_readmes_emulate_example_runs_on_its_spec(tmp_path, monkeypatch):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("specs").mkdir()
    Path("specs/norm.toml").write_text(next(text for language, text in blocks if language == "toml"))
    names = {}
    exec(next(text for _, text in blocks if "fusecache.emulate" in text), names)
    torch.testing.assert_close(names["y"], torch.nn.functional.rms_norm(names["residual"], (64,), eps=1e-6))
