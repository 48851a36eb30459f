"""What products mean, and what fuses with them."""

import pytest
import torch
import torch.nn.functional as F

from fusecache.core.errors import SpecError
from fusecache.verify.trial import Trial
from tests.support import DEVICE, kernel_of

from .support import ARCH, plan_of, run, whole

SIZES = {"b": 3, "h": 2, "m": 24, "k": 16, "n": 40}
ODD_SIZES = {"b": 3, "h": 3, "m": 23, "k": 77, "n": 41}
FAST = ("stream", "wgmma" if ARCH is None or ARCH.major == 9 else "mma vector=8")

# The inputs, the output, the body, and how many launches that takes.
FORMS = {
    "batched": ("x[b, m, k] w[b, k, n]", "b, m, n", "torch.bmm(x, w)", 1),
    "broadcast": ("x[b, 1, m, k] w[h, k, n]", "b, h, m, n", "x @ w", 1),
    "rows of all batches": ("x[b, m, k] w[n, k] c[n]", "b, m, n", "F.linear(x, w, c)", 1),
    "heads": ("x[b, m, h, k] w[b, n, h, k]", "b, h, m, n", "x.transpose(1, 2) @ w.permute(0, 2, 3, 1) * 0.25", 1),
    "shared heads": ("x[2 * h, m, k] w[h, k, n]", "2 * h, m, n", "x @ w.repeat_interleave(2, 0)", 1),
    "result in heads": ("x[m, k] w[2 * n, k]", "2, m, n", "(x @ w.T).view(m, 2, n).transpose(0, 1)", 1),
    "result transposed": ("x[m, k] w[k, n]", "n, m", "(x @ w).T", 1),
    "result reshaped": ("x[m, k] w[k, n]", "n, m", "(x @ w).view(n, m)", 2),
    "halves": ("x[m, k] w[2 * n, k]", "m, n", "F.glu(x @ w.T)", 1),
    "shared right": ("x[m, k] v[m, k] w[k, n]", "m, n", "(x @ w) * (v @ w)", 1),
    "slices": ("x[m + 3, k + 8] w[k, n]", "m, n", "x[3:, 8:] @ w", 1),
    "sizes of unknown sign": ("x[m, k - 8] w[k - 8, n - 8]", "m, n - 8", "x.relu() @ w", 1),
    "matrix by vector": ("x[m, k] w[k]", "m", "x.mv(w)", 1),
    "vector by matrix": ("x[k] w[b, k, n]", "b, n", "x @ w", 1),
    "two vectors": ("x[k] w[k]", "", "x @ w", 1),
    "addmm": ("c[m, 1] x[m, k] w[k, n]", "m, n", "torch.addmm(c, x, w, beta=0.5, alpha=2)", 1),
    "baddbmm": ("c[n] x[b, m, k] w[b, k, n]", "b, m, n", "torch.baddbmm(c, x, w)", 1),
    "in f32": ("x[m, k] w[k, n]", "m, n", "x.float() @ w.float()", 1),
    "cheap operand": ("x[m, k] w[k, n]", "m, n", "x.relu() @ w", 1),
    "costly operand": ("x[m, k] w[k, n]", "m, n", "x.abs().pow(0).erf().ceil() @ w", 2),
    "flipped operand": ("x[m, k] w[k, n]", "m, n", "x.flip(1) @ w", 2),
    "merged heads": ("x[h, m, k] w[n, h * k]", "m, n", "F.linear(x.transpose(0, 1).reshape(m, h * k), w)", 2),
    "softmax after": ("x[m, k] w[k, n]", "m, n", "(x @ w).softmax(-1)", 2),
    "causal": ("x[m, k] w[k, n]", "m, n", "(x @ w).tril()", 1),
    "row sums beside": ("x[m, k] w[k, n]", "m, n", "(x @ w) * x.sum(1, keepdim=True)", 2),
    "nothing shared": ("x[m, k] w[k, n] u[m, n] v[n, n]", "m, n", "x @ w + u @ v", 2),
    "chain": ("x[m, k] w[k, n] v[n, k]", "m, k", "(x @ w).to(x.dtype) @ v", 2),
}


def declared(inputs):
    return [f"{one.replace('[', ': f16[')}]" for one in inputs.removesuffix("]").split("] ")]


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    inputs, output, body, launches = FORMS[form]
    plan = plan_of(declared(inputs), [f"y: f32[{output}]"], f"y = {body}")
    case = plan.cases[0].case
    sizes = {name: SIZES[name] for name in case.size_names}
    labels = run(plan, sizes)
    assert len(labels) == launches
    assert sum(label.startswith(FAST) for label in labels) == 1 + (form in ("nothing shared", "chain"))
    # The reference is held to PyTorch, and the kernel to the reference.
    trial = Trial(plan.spec, case, sizes, DEVICE)
    wide = {name: tensor.double() for name, tensor in trial.inputs.items()}
    text = body.replace(".to(x.dtype)", ".half().double()").replace(".float()", "")
    wanted = eval(text, {"torch": torch, "F": F, **sizes, **wide})
    torch.testing.assert_close(trial.expected["y"].value, wanted.float().double())


@pytest.mark.parametrize("form", FORMS)
def test_forms_stay_on_tensor_cores_at_odd_sizes(form):
    inputs, output, body, _ = FORMS[form]
    plan = plan_of(declared(inputs), [f"y: f16[{output}]"], f"y = {body}")
    labels = run(plan, {name: ODD_SIZES[name] for name in plan.cases[0].case.size_names})
    assert sum(label.startswith(FAST) for label in labels) == 1 + (form in ("nothing shared", "chain"))


@pytest.mark.parametrize(
    ("inputs", "output", "body"),
    [("x[h, 1, k] w[k, n]", "h, 1, n", "x.flip(0) @ w"), ("x[k] w[b, k, 1]", "b, 1", "x @ w.flip(0)")],
)
def test_flipped_batches_of_one_row_or_column(inputs, output, body):
    plan = plan_of(declared(inputs), [f"y: f32[{output}]"], f"y = {body}")
    assert len(run(plan, {name: SIZES[name] for name in plan.cases[0].case.size_names})) == 2


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("depth", [17, 16])
def test_a_stride_of_unknown_sign_may_run_backwards(dtype, depth):
    plan = plan_of([f"x: {dtype}[m, k - 1]", f"w: {dtype}[n, k - 1]"], ["y: f32[m, n]"], "y = x.flip(0) @ w.flip(0).T")
    run(plan, {"m": 24, "k": depth, "n": 40})


def test_an_operand_is_rounded_to_its_dtype():
    kernel = kernel_of(["x: bf16[m, k]", "w: bf16[k, n]"], ["y: f32[m, n]"], "y = (x + 2**-10) @ w")
    x, w = (torch.ones(8, 8, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    assert kernel(x, w).unique().tolist() == [8]


def test_the_rule_sees_one_missing_term_of_many():
    plan = plan_of(["x: bf16[m, k]", "w: bf16[k, n]"], ["y: bf16[m, n]"], "y = x @ w")
    trial = Trial(plan.spec, plan.cases[0].case, {"m": 8, "k": 4096, "n": 8}, "cpu")
    x, w = (tensor.float() for tensor in trial.inputs.values())
    assert trial.expected["y"].mismatch((x @ w).bfloat16()) == ""
    assert trial.expected["y"].mismatch((x[:, 1:] @ w[1:]).bfloat16())


def test_what_lies_past_a_slice_does_not_show():
    kernel = kernel_of(["x: bf16[m, k + 8]", "w: bf16[n, k + 8]"], ["y: bf16[m, n]"], "y = x[:, :k] @ w[:, :k].T")
    x = torch.ones(8, 32, dtype=torch.bfloat16, device=DEVICE)
    x[:, 24:] = torch.nan
    assert kernel(x, x).unique().tolist() == [24]


def test_a_residual_may_be_written_in_place_and_so_may_an_operand():
    kernel = kernel_of(["x: f16[m, n]", "w: f16[n, n]", "r: f16[m, n]"], ["y: f16[m, n]"], "y = r + x @ w")
    x, w, r = (torch.randint(-3, 4, (72, 72), device=DEVICE).half() for _ in range(3))
    wanted = r.float() + x.float() @ w.float()
    assert torch.equal(kernel(x, w, r, out=r).float(), wanted)
    wanted = (r.float() + x.float() @ w.float()).half()
    assert torch.equal(kernel(x, w, r, out=x), wanted)


@pytest.mark.parametrize("size", [200, 201])
def test_an_operand_that_the_body_overwrites_is_read_first(size):
    kernel = kernel_of(["x: f16[m, n]", "w: f16[n, n]"], [], "x += x @ w")
    x, w = (torch.randint(-2, 3, (size, size), device=DEVICE).half() for _ in range(2))
    wanted = x.float() + x.float() @ w.float()
    kernel(x, w)
    assert torch.equal(x.float(), wanted)


def test_several_results_and_fp8_share_the_launch():
    inputs = ["x: bf16[m, k]", "w: bf16[n, k]", "scale: f32[]", "table: f32[9, n]", "row: i32[m]"]
    outputs = ["h: bf16[m, n]", "q: f8e4m3[m, n]", "z: f16[m, n]"]
    plan = plan_of(inputs, outputs, "h = x @ w.T\nq = h * scale\nz = h.relu() + table[row]")
    assert len(run(plan, {"m": 72, "k": 32, "n": 136})) == 1


def test_both_gated_products_can_be_kept_for_the_backward_pass():
    inputs, outputs = ["x: f16[m, k]", "v: f16[n, k]", "w: f16[n, k]"], [f"{name}: f16[m, n]" for name in "guy"]
    plan = plan_of(inputs, outputs, "g = x @ v.T\nu = x @ w.T\ny = F.silu(g) * u")
    assert len(run(plan, {"m": 24, "k": 16, "n": 40})) == 1


def test_an_operand_that_all_batches_share_is_copied_once():
    plan = plan_of(["x: f16[b, m, k]", "w: f16[k, n]"], ["y: f16[b, m, n]"], "y = x @ w.flip(0)")
    run(plan, {"b": 3, "m": 24, "k": 16, "n": 40})
    (copy,) = whole(plan.cases[0]).segmentation.workspace
    assert sorted(map(str, copy.shape)) == ["k", "n"]


def test_batch_invariant_rows_have_the_same_bits_anywhere():
    kernel = kernel_of(["x: bf16[m, k]", "w: bf16[n, k]"], ["y: f32[m, n]"], "y = x @ w.T", "batch_invariant = true")
    x, w = (torch.randn(rows, 1032, device=DEVICE).bfloat16() for rows in (2000 if ARCH else 40, 1024 if ARCH else 8))
    misaligned = torch.cat([x.new_zeros(1), x[7]])[1:].view(1, -1)
    assert torch.equal(kernel(x, w)[7:8], kernel(x[7:8], w))
    assert torch.equal(kernel(x, w)[7:8], kernel(misaligned, w))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x @ x", "the inner sizes are k and m"),
        ("x @ w.float()", "their dtypes differ"),
        ("x.int() @ w.int()", "needs f16, bf16, f32 or f64"),
        ("x @ w.sum()", "at least one dim"),
        ("x @ 2", "must be a tensor"),
        ("torch.bmm(x, w)", "3 and 3 dims"),
        ("F.linear(x, w.T, x)", "cannot broadcast"),
    ],
)
def test_errors(body, message):
    with pytest.raises(SpecError, match=message):
        plan_of(["x: f16[m, k]", "w: f16[k, n]"], ["y: f16[m, n]"], f"y = {body}")
