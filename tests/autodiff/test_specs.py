"""What `backward = true` plans, shows and refuses."""

import json
from pathlib import Path

import pytest

import fusecache
from fusecache import FusecacheError, SpecError
from fusecache.compiler.planning.dispatch import dispatched, guard_names
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.frontend import load_specs, parse_specs, with_derived
from fusecache.ir.expr import LONGEST_INDEX
from fusecache.runtime.bundle.reader import Bundle

from ..cli.support import run
from ..support import ROOT, spec_text

X, Y = "x: bf16[m, n]", "y: bf16[m, n]"


def spec_of(inputs, outputs, compute, extra=""):
    return parse_specs(spec_text(inputs, outputs, compute, f"backward = true\n{extra}"), "k.toml")[0]


def variant_at(kernel, **sizes):
    (case,) = plan_kernel(kernel).cases
    return dispatched(case, guard_names(kernel, case.case, sizes))[0]


@pytest.mark.parametrize(
    "inputs, compute, kept",
    [
        ([X], "y = x * 2 + 1", []),
        ([X], "y = F.gelu(x)", ["x: bf16[m, n]"]),
        ([X], "y = x.softmax(1)", ["y: bf16[m, n]"]),
        ([X], "y = x.float().tanh()", ["x: bf16[m, n]"]),  # PyTorch has that result in f32, and `y` is rounded
        ([X], "y = F.rms_norm(x, (n,))", ["x: bf16[m, n]", "saved: f32[m, 1]"]),
        ([X], "y = x * x.square().mean(1, True).rsqrt()", ["x: bf16[m, n]", "saved: f32[m, 1]"]),
        ([X, "w: bf16[n, n]"], "y = F.gelu(x @ w)", ["x: bf16[m, n]", "w: bf16[n, n]", "saved: bf16[m, n]"]),
        ([X, "q: u8[n, n]"], "y = x @ (q & 15).to(x.dtype)", ["q: u8[n, n]"]),
    ],
)
def test_what_is_kept_for_the_backward_pass(inputs, compute, kept):
    backward = spec_of(inputs, [Y], compute).derived[-1]
    tensors = [one for one in backward.inputs if one.kind == "tensor" and one.name != "grad_y"]
    assert [f"{one.name.split('_')[0]}: {one.text}" for one in tensors] == kept


def test_a_shared_weights_gradient_is_one_product_and_an_operand_is_saved_where_it_is_stored():
    inputs = ["x: bf16[b, s, h]", "up: bf16[f, h]", "down: bf16[h, f]"]
    forward, backward = spec_of(inputs, ["y: bf16[b, s, h]"], "y = F.linear(F.gelu(F.linear(x, up)), down)").derived
    plans = [variant_at(one, b=32, s=4096, h=4096, f=4096).segmentation for one in (forward, backward)]
    assert [len(plan.segments) for plan in plans] == [2, 4]
    assert [[f"{one.dtype}{list(one.shape)}" for one in plan.workspace] for plan in plans] == [[], ["bf16[b, s, f]"]]


def test_a_products_gradients_stay_on_tensor_cores_when_its_result_is_widened():
    backward = spec_of([X, "w: bf16[n, n]"], [Y], "y = (x @ w).float().log_softmax(1)").derived[-1]
    schedulers = [step.scheduling.first.name for step in variant_at(backward, m=4096, n=4096).steps]
    assert "fma" not in schedulers and len(schedulers) == 3


@pytest.mark.parametrize("compute", ["x.T.flip(0).roll(3, 1).T", "x[:, :1].expand(m, n)", "x.repeat(1, 2)[:, ::2]"])
def test_a_views_gradient_needs_no_atomics(compute):
    backward = spec_of([X], [Y], f"y = {compute}", "deterministic = true").derived[-1]
    assert not variant_at(backward, m=4096, n=4096).segmentation.fills


def test_asking_for_gradients_changes_no_forward_pass():
    for spec in load_specs(ROOT / "specs"):
        if spec.outputs and not any(case.program.updates for case in spec.cases) and "fp8" not in spec.name:
            forward = spec._derive(spec.cases[0]).forward
            assert forward == spec.cases[0].program, spec.name


@pytest.mark.parametrize(
    "inputs, compute, extra, message, line",
    [
        ([X, "i: i64[m]"], "x = x * 2\ny = x[i]", "deterministic = true", "in no fixed order", "x[i]"),
        (
            ["x: bf16[m, 16 * k]", "s: f32[]"],
            "q = x.to(f8e4m3)\nz = torch._scaled_mm(q, q.T, s, s, out_dtype=bf16)\ny = z[:, :1].expand(m, 4)",
            "",
            "fp8 has no gradient",
            "_scaled_mm",
        ),
        ([X], "y = x * 1\ny.detach().mul_(2)", "", "a write to a detached tensor", "mul_"),
        ([X], "x += 1\ny = x", "", "writes in place", "true"),
        (["x: i64[m, n]"], "y = x", "", "no input in f16", "true"),
        ([X, "grad_y: float"], "y = x * grad_y", "", "needs the name 'grad_y'", "true"),
        ([X], "y = r = x", 'saved = ["r: bf16[m, n]"]', "chooses what to save", '["r:'),
    ],
)
def test_an_error_names_its_place(inputs, compute, extra, message, line):
    output = "y: bf16[m, 4]" if "scaled" in compute else Y
    text = spec_text(inputs, [output], compute, f"backward = true\n{extra}")
    with pytest.raises(SpecError, match=message) as refusal:
        with_derived(parse_specs(text))
    assert text.splitlines()[refusal.value.line - 1][refusal.value.column - 1 :].startswith(line)


def test_the_commands_take_the_derived_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = spec_text([X, "w: bf16[n]"], [Y], "y = F.rms_norm(x, (n,), w)", "backward = true\ntune = { m = 8, n = 64 }")
    Path("k.toml").write_text(text)
    shown = " ".join(run("explain k.toml --only k_train_backward --size m=9").stdout.split())
    assert "keeps from the forward call: `x: bf16[m, n]`, `w: bf16[n]`, `saved_0: f32[m, 1]`" in shown
    checked = json.loads(run("check k.toml --quick --json").stdout)["kernels"]
    assert [(one["kernel"], one["autograd"], one["failures"]) for one in checked] == [
        ("k", "ok", []),
        ("k_train_forward", None, []),
        ("k_train_backward", None, []),
    ]
    run("build k.toml --arch 90_real -o old.fcb")
    Path("k.toml").write_text(text.replace("F.rms_norm(x, (n,), w)", "x * w"))
    run("build k.toml --arch 90_real -o new.fcb")
    assert "k_train_forward" in run("diff old.fcb new.fcb").stdout  # no caller breaks
    Path("k.toml").write_text(f"{text}\n{spec_text([X], [Y], 'y = x', name='k_train_backward')}")
    assert "the gradients of k need this name" in run("build k.toml --arch 90_real", status=1).stderr


def test_a_build_for_inference_leaves_out_the_derived_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.toml").write_text(spec_text([X], [Y], "y = x * x.square().mean(-1, True).rsqrt()", "backward = true"))
    for flag, names in (("", 3), ("--inference", 1), ("", 3)):  # the compile cache must keep the two apart
        run(f"build k.toml --arch 90_real -o k.fcb {flag}")
        bundle = Bundle.open("k.fcb")
        assert len(bundle.kernels) == names
        assert bundle.description("k", bundle.archs[0])["backward"] == ("" if flag else "k_train_backward")
    refusal = run("export-c k.fcb --name k --only k_train_backward", status=1).stderr
    assert "a C library does not have" in refusal
    with pytest.raises(FusecacheError, match="k_train_backward is for derived gradients"):
        fusecache.build("k.toml", "90_real", "k.fcb", only=["k_train_backward"], inference=True)


@pytest.mark.parametrize("limit, where", [(2_000_000, "the gradient"), (LONGEST_INDEX, "k_train_backward")])
def test_an_index_that_grows_without_bound_is_refused(limit, where, monkeypatch):
    """The lower limit is passed while deriving, and the real one while planning."""
    monkeypatch.setattr("fusecache.ir.expr.LONGEST_INDEX", limit)
    inputs = ["x: f32[b, c, h, w]", "k: f32[c, o, 3, 3]", "s: size"]
    spec = spec_of(inputs, ["y: f32[b, o, (h - 1) * s + 3, (w - 1) * s + 3]"], "y = F.conv_transpose2d(x, k, stride=s)")
    with pytest.raises(SpecError, match=f"(?s)in {where}, an index would be over the limit.*as numbers"):
        plan_kernel(spec.derived[-1])
