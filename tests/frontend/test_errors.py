import pickle
import random
import re

import pytest

from fusecache import SpecError
from fusecache.compiler.pipeline import read_kernels
from fusecache.frontend import load_specs, parse_specs
from tests.fuzz.compare import spec_text as example_text
from tests.fuzz.programs import draw
from tests.support import spec_text

from .support import error_in

SPEC = '''\
[kernel.norm]
types = { T = ["bf16", "f16"] }
inputs = ["x: T[tokens, hidden]", "weight: T[hidden]", "eps: float = 1e-6"]
outputs = ["y: T[tokens, hidden]"]
compute = """
y = x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
y = y * weight
"""
specialize = { hidden = [4096] }
'''


def test_an_error_shows_its_place_and_the_fix():
    assert str(error_in(SPEC.replace(", keepdim=True", ""))) == (
        "k.toml:6:7: cannot broadcast [tokens, hidden] with [tokens]\n"
        "    y = x * rsqrt(x.pow(2).mean(-1) + eps)\n"
        "          ^\n"
        "  hint: pass keepdim=True to the reduction, or add a dim with [..., None]"
    )


@pytest.mark.parametrize(
    ("old", "new", "points_at", "says"),
    [
        ("specialize", "specialise", "specialise", "did you mean 'specialize'?"),
        ("outputs", "output", "output =", "did you mean 'outputs'?"),
        ("[kernel.", "[kernels.", "kernels", "did you mean 'kernel'?"),
        ('"bf16"', '"bfloat"', '"bfloat"', "did you mean 'bfloat16'?"),
        ("weight: T", "weight: flaot32", "flaot32", "did you mean 'float32'?"),
        ("eps: float", "eps: f32", "f32", "f32[] for a 0-d tensor"),
        ("rsqrt", "rsqr", "rsqr", "did you mean 'rsqrt'?"),
        ("rsqrt", "torch.rsqr", "rsqr", "did you mean 'rsqrt'?"),
        (".mean", ".meen", "meen", "did you mean 'mean'?"),
        ("keepdim", "keep_dim", "mean", "did you mean 'keepdim'?"),
        ("* weight", "* wieght", "wieght", "did you mean 'weight'?"),
        ("* weight", "* self.gamma", "gamma", "declare 'gamma' in `inputs`"),
        ("hidden = [", "hiden = [", "hiden", "did you mean 'hidden'?"),
        ("y: T[tokens, hidden]", "y: T[tokens, hiden]", "hiden", "did you mean 'hidden'?"),
        ("y: T[tokens, hidden]", "y: T[hidden, tokens]", "y = y *", "is declared [hidden, tokens]"),
        ("y: T", "out: T", "out:", "never assigns the output 'out'"),
        ("y * weight", "y.mode(-1)", "mode", "PyTorch has 'mode'"),
        ("y * weight", "F.ctc_loss(y, weight)", "ctc_loss", "PyTorch has 'ctc_loss'"),
        ("y * weight", "torch.special.zeta(y, 2)", "zeta", "PyTorch has 'zeta'"),
        ("y * weight", "y.as_strided_scatter(y)", "as_strided_scatter", "PyTorch has 'as_strided_scatter'"),
        ("y * weight", "y @ y", "@", "cannot multiply"),
        ("y * weight", "y[y > 0]", "y[y", "use where or masked_fill"),
        ("y * weight", "y if y > 0 and y < 1 else 0", "y > 0", "use & and |"),
        ("y * weight", "y[y.byte()]", "y[y", "as a mask"),
        ("y * weight", "y.sum(2)", "sum", "dim 2 is out of range"),
        ("y * weight", "y * * weight", "* weight", "invalid Python"),
        ("y * weight", "F.dropout(y, 0.1)", "dropout", "random_uniform"),
        ("y = y * weight", "for i in range(hidden): y = y * 2", "range", "must be an integer constant"),
        ("y = y * weight", "for row in y: y = y * 2", "for", "is not known until the call"),
        ("y = y * weight", "while eps > 1: y = y * 2", "while", "settled at build time"),
        ("y = y * weight", "break", "break", "outside a loop"),
        ("y * weight", "sum(v for v in (x, y) if eps > 0)", "sum", "settled at build time"),
        ("y * weight", "sum(a * b for a, b in zip((x, y), (1,), strict=True))", "sum", "different lengths"),
        ("y = y * weight", "g = (sum(g) for _ in (1, 2))\ny = sum(g)", "sum(g) for", "reads itself"),
        ("y = y * weight", "if eps < 0: raise ValueError()", "if eps", "settled at build time"),
        ("y = y * weight", "if x.dtype == f16: raise TypeError('no')", "raise", "raises TypeError('no')"),
        ("y = y * weight", "if hidden == 1: return x", "if hidden", "settled at build time"),
        ("y = y * weight", "with torch.autocast('cuda'): pass", "autocast", "only with enabled=False"),
        ("y = y * weight", "with open('f') as f: pass", "open", "takes only torch.no_grad()"),
        ("y * weight", "y if eps > 0 else [y].pop()", "y if", "cannot write in place"),
        ("y = y * weight", "try: pass\nexcept: pass", "try", "`try` is not supported"),
        ("y = y * weight", "if eps > 0: y = y * 2", "if eps", "settled at build time"),
        ("y = y * weight", "import os", "import", "need no import"),
        ("y = y * weight", "é = 'é' * 0 + wieght", "* 0", "does not apply"),
        ("y * weight", "self.dense(y)", "dense", "pass its weight as an input and use its function, such as F.linear"),
        ("y = y * weight", "def _norm(self, v): return v\ny = self.norm(y)", "norm", "did you mean '_norm'?"),
        ("y * weight", "self.weight(y)", "weight", "F.linear"),
        ("y * weight", "nn.Linear(4, 4)(y)", "Linear", "F.linear"),
        ("y * weight", "y * self.dense.weight", "weight", "self.dense.weight is not supported"),
        ("y * weight", "y * self.gamma.float()", "gamma", "declare 'gamma' in `inputs`"),
        ("y * weight", "y * self.wieght", "wieght", "did you mean 'weight'?"),
        ("y * weight", "y * troch.pi", "troch", "did you mean 'torch'?"),
        ("keepdim=True", "keepdim=true", "true", "Python writes it True"),
        ("eps: float = 1e-6", "eps: bool = false", "false", "write False"),
        ("eps: float", "lambda: float", "lambda", "'lambda' is a keyword of Python"),
        ("weight: T[hidden]", "weight: T[in]", "in]", "call it 'in_'"),
        ("y = y * weight", "lambda = 0.5", "lambda", "'lambda' is a keyword of Python"),
        ("y * weight", "y * self.lambda", "lambda", "'lambda' is a keyword of Python"),
        ("y = y * weight", "<<<<<<< HEAD\ny = y\n=======\ny = -y\n>>>>>>> other", "<<<", "merge conflict marker"),
        ("specialize", "<<<<<<< HEAD\n=======\n>>>>>>> other\nspecialize", "<<<", "merge conflict marker"),
        ("y = y * weight", "@torch.compile\ndef f(v): return v", "compile", "the decorator @torch.compile"),
        ("y = y * weight", "class Norm(nn.Module): pass", "class", "keep the lines of its `forward`"),
        ("y = y * weight", 'def f(v):\n    """Scales."""', "Scales", "between ''' rather than"),
        ("y * weight", "y * weight  # \\sqrt", "qrt", "between ''' rather than"),
        ("inputs =", "inputs\u00a0=", "\u00a0", "no-break space"),
        ("[kernel.", "```toml\n[kernel.", "```", "code fence"),
        ("[4096]", "[0]", "0]", "greater than or equal to 1"),
        ("[4096] }", "[4096 }", "}", "invalid TOML"),
        ('outputs = ["y: T[tokens, hidden]"]', 'outputs = "y"', '"y"', "write outputs = ["),
    ],
)
def test_an_error_points_at_its_cause(old, new, points_at, says):
    text = SPEC.replace(old, new)
    error = error_in(text)
    assert says in str(error)
    assert (error.file, error.source) == ("k.toml", text.split("\n")[error.line - 1])
    assert error.source[error.column - 1 :].startswith(points_at)


@pytest.mark.parametrize(
    ("value", "says"),
    [
        ("getattr(y, 'T')", "Python's 'getattr' is not supported"),
        ("super().forward(y)", "Python's 'super' is not supported"),
        ("module.training", "module.training is not supported"),
        ("self.config.eps", "self.config.eps is not supported"),
        ("y.imag", "PyTorch has 'imag'"),
        ("y.requires_grad", "PyTorch has 'requires_grad'"),
        ("torch.is_grad_enabled()", "PyTorch has 'is_grad_enabled'"),
        ("np.exp(y)", "'np' is not supported"),
        ("module", "unknown name 'module'"),
    ],
)
def test_what_is_not_supported_is_not_called_a_misspelling(value, says):
    error = error_in(SPEC.replace("y * weight", value))
    assert says in error.message and "did you mean" not in error.hint


@pytest.mark.parametrize(
    ("outputs", "body", "call"),
    [
        (
            ["y: f32[n]"],
            "def forward(self, x):\n    return self._norm(x)\ndef _norm(self, x): return x",
            "self.forward",
        ),
        (["y: f32[n]"], "def double(x):\n    y = x * 2", "double"),
        ([], "def forward(x):\n    x += 1", "forward"),
    ],
)
def test_a_pasted_function_that_is_never_called_is_named(outputs, body, call):
    error = error_in(spec_text(["x: f32[n]"], outputs, body))
    assert "is defined and never called" in error.message and f"`return {call}(x)`" in error.hint


def test_every_broken_kernel_of_every_file_is_reported_at_once(tmp_path):
    def kernel(name, body="y = x", dtype="f32", extra=""):
        return spec_text([f"x: {dtype}[n]"], ["y: f32[n]"], body, extra, name) + "\n"

    def places(only=()):
        with pytest.raises(SpecError) as caught:
            read_kernels(tmp_path, only)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
        return re.findall(r"^\S*/(\w)\.toml:(\d+):", str(caught.value), re.MULTILINE), caught.value

    (tmp_path / "a.toml").write_text(kernel("p", "y = z") + kernel("fine") + kernel("q", "y = x.meen()"))
    found, error = places()
    assert found == [("a", "4"), ("a", "14")] and (error.line, error.message) == (4, "unknown name 'z'")
    assert str(error).endswith("\n2 errors")
    (tmp_path / "b.toml").write_text(kernel("r", dtype="f33") + kernel("s", extra="tuen = 1") + kernel("fine"))
    (tmp_path / "c.toml").write_text("[kernel.t")
    (tmp_path / "d.toml").write_text(kernel("u", extra='backward = "t"'))  # not missing, but broken
    declarations = [("b", "2"), ("b", "10"), ("b", "11"), ("c", "1")]
    assert places()[0] == [("a", "4"), ("a", "14"), *declarations]
    assert places(["q", "t"])[0] == [("a", "14"), *declarations]


def test_a_duplicate_kernel_names_both_files(tmp_path):
    for name in ("first.toml", "second.toml"):
        (tmp_path / name).write_text(SPEC)
    with pytest.raises(SpecError, match=r"second\.toml:1:\d+: kernel 'norm' is already defined at .*first\.toml:1"):
        load_specs(tmp_path)


def test_a_body_is_never_executed(tmp_path):
    error = error_in(SPEC.replace("y * weight", f"open('{tmp_path}/made', 'w')"))
    assert "'open' is not supported" in error.message
    assert not (tmp_path / "made").exists()


_WORD = re.compile(r"[\w.]+|'\w*'|\S")
_STRAYS = ["None", "True", "...", "()", "[]", "0", "-1", "1.5", "1e999", "2**62", "'a'", "x0", "x0.shape", "x0.dtype"]
_STRAYS += ["n0", "torch", "f32", "(0, 0)", "[x0]", "abs", "-n0", "nan", "x0.max(0)", "(lambda: 1)", "x0[0]", "n0 / 2"]


def damaged(seed):
    """A valid spec with a slip or two in it."""
    choices = random.Random(seed)
    text = example_text(draw(seed // 8)._replace(extra=""))
    text = re.sub(r"assert .*\n", "", text)
    for _ in range(choices.choice([1, 1, 2])):
        words = list(_WORD.finditer(text, text.index("compute") + 13 if choices.random() < 0.9 else 0, len(text) - 3))
        word = choices.choice([word for word in words if word[0][0].isalnum()] if choices.random() < 0.9 else words)
        text = (
            text[: word.start()] + choices.choice([*_STRAYS, "", *(one[0] for one in words[:20])]) + text[word.end() :]
        )
    return text


@pytest.mark.filterwarnings("ignore::fusecache.SpecWarning")
def test_a_damaged_spec_gives_a_spec_error_or_builds():
    refused = 0
    for seed in range(400):
        try:
            parse_specs(damaged(seed))[0].cases  # noqa: B018
        except SpecError as error:
            assert error.line and error.message, damaged(seed)
            refused += 1
    assert refused > 200
