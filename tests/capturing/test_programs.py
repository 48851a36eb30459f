"""Programs of `torch.export` that are not from transformers."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import fusecache
from fusecache import CallError, CaptureError
from fusecache.frontend import load_all

from ..cli.support import run
from ..support import DEVICE
from .support import library_in, served

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Tower(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.shift = nn.Buffer(torch.arange(8.0), persistent=False)

    def forward(self, x):
        return self.blocks(x * self.shift) + self.shift


def tower(depth):
    return export(module := Tower(depth), (torch.randn(3, 8),), dynamic_shapes=({0: Dim("rows", max=50)},)), module


def assert_alike(module, ours, *inputs):
    """Also in what they write."""
    copies = [one.clone().to(DEVICE) for one in inputs]
    results = ours(*copies)
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    results = list(results) if isinstance(results, tuple) else [] if results is None else [results]
    torch.testing.assert_close([*results, *copies], [*expected, *inputs], check_device=False, atol=1e-4, rtol=1e-4)


def test_a_repeated_block_is_written_once_with_its_modules_names(tmp_path):
    assert (
        fusecache.capture(tower(4)[0], "tower", tmp_path).read_text()
        == (Path(__file__).parent / "tower.toml").read_text()
    )


def test_a_saved_program_goes_through_the_commands_and_runs_at_any_size_that_it_allows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, module = tower(2)
    torch.export.save(program, "tower.pt2")
    assert run("capture tower.pt2 --name tower").stdout == "wrote specs/tower.toml\n"
    assert Path("specs/tower.toml").read_bytes() == fusecache.capture(program, "tower", "direct").read_bytes()
    ours = library_in(Path("specs")).tower.bind(copy.deepcopy(module).to(DEVICE).state_dict())
    for rows in (1, 2, 50):
        assert_alike(module, ours, torch.randn(rows, 8))
    with pytest.raises(CallError, match="expected batch <= 50"):
        ours(torch.randn(51, 8, device=DEVICE))


def test_a_deep_model_has_the_kernels_of_a_shallow_one(tmp_path):
    deep, shallow = (load_all(fusecache.capture(tower(n)[0], "tower", tmp_path / str(n))) for n in (126, 2))
    assert [kernel.table for kernel in deep.kernels] == [kernel.table for kernel in shallow.kernels]
    assert len(deep.models[0].body.weights) == 126 * 6


def test_edits_are_not_overwritten_unasked(tmp_path):
    program = tower(2)[0]
    path = fusecache.capture(program, "tower", tmp_path)
    assert fusecache.capture(program, "tower", tmp_path) == path
    path.write_text(edited := path.read_text() + "# tuned by hand\n")
    with pytest.raises(CaptureError, match="tower.toml exists"):
        fusecache.capture(program, "tower", tmp_path)
    assert path.read_text() == edited
    assert fusecache.capture(program, "tower", tmp_path, overwrite=True).read_text() != edited


def test_all_lacking_ops_are_named_in_one_error_with_their_modules(tmp_path):
    parts = {"solver": Function(lambda _, x: torch.linalg.inv(x)), "finder": Function(lambda _, x: x.nonzero())}
    module = Function(lambda self, x: (self.solver(F.logsigmoid(x)), self.finder(x), torch.rand_like(x)), **parts)
    with pytest.raises(CaptureError) as refusal:
        fusecache.capture(export(module, (torch.randn(3, 3),)), "model", tmp_path)
    lines = str(refusal.value).splitlines()
    assert [(line.split()[0], line.rpartition(", in ")[2]) for line in lines[1:]] == [
        ("linalg_inv", "solver"),
        ("nonzero", "finder"),
        ("rand_like", "the model's own forward"),
    ]
    assert not list(tmp_path.iterdir())


def test_a_model_in_training_mode_is_told_so(tmp_path):
    program = export(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout()), (torch.randn(3, 3),))
    with pytest.raises(CaptureError, match=r"call \.eval\(\)"):
        fusecache.capture(program, "model", tmp_path)


def _swaps(_, x, y):
    before = x.clone()
    x.copy_(y.T)
    y.copy_(before.T)
    return before, y[1], before


def _writes_at_negative_indices(_, x, index):
    y = x.clone()
    y[:, index] = -x[:, :2]
    x[index] = 7.0
    return y, x.index_fill(1, index, 0.5)


def _differently_spelled(_, x, grid, index):
    return (
        x.unfold(2, 3, 1),
        F.adaptive_max_pool2d(x, 2),
        F.grid_sample(x, grid, padding_mode="border", align_corners=False),
        F.embedding_bag(index, x[0, 0], mode="max"),
        torch.cdist(x[0], x[1], compute_mode="use_mm_for_euclid_dist") ** 2,
        x[0, 0, 0, 0].index_fill(0, index[0, :1], 2.0),
    )


def _counts(self, x):
    self.seen += x.sum(0)
    return x * self.seen


ODD_NAME = "it's {a} ''' # \u00e9"
CASES = {
    "inputs that are swapped, and returned twice": (Function(_swaps), [torch.randn(4, 4), torch.randn(4, 4)]),
    "negative indices": (Function(_writes_at_negative_indices), [torch.randn(4, 4), torch.tensor([-1, 1])]),
    "a buffer that changes": (Function(_counts, seen=nn.Buffer(torch.ones(4))), [torch.randn(3, 4)]),
    "an op that is decomposed": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), [torch.randn(2, 3, 8)]),
    "ops whose ATen forms differ from their functions": (
        Function(_differently_spelled),
        [torch.randn(2, 3, 5, 5), torch.rand(2, 4, 3, 2) * 3 - 1.5, torch.tensor([[0, 4], [2, 2]])],
    ),
    "results that need no op": (
        Function(lambda self, x: (x, self.w, self.w * 2), w=nn.Parameter(torch.randn(3))),
        [torch.randn(2)],
    ),
    "names that are not identifiers": (
        Function(lambda self, x: self.parts[ODD_NAME](x), parts=nn.ModuleDict({ODD_NAME: nn.Linear(4, 2)})),
        [torch.randn(3, 4)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_program_means_what_it_does_in_pytorch(case, tmp_path):
    module, inputs = copy.deepcopy(CASES[case])
    program = export(module.eval(), tuple(one.clone() for one in inputs))
    ours = served(program, copy.deepcopy(module.state_dict()), tmp_path)
    for _ in range(2):
        assert_alike(module, ours, *inputs)


def test_a_branch_on_a_size_is_checked_at_each_call(tmp_path):
    module = Function(lambda _, x: x + 1 if x.shape[0] % 4 == 0 and x.shape[0] != 1000 else x - 1)
    ours = served(export(module, (torch.randn(8),), dynamic_shapes={"args": ({0: Dim.AUTO},)}), {}, tmp_path)
    assert_alike(module, ours, torch.randn(12))
    for size in (6, 1000):
        with pytest.raises(CallError, match=f"got batch = {size}"):
            ours(torch.randn(size, device=DEVICE))


def test_work_on_weights_is_done_when_they_are_bound_unless_it_makes_them_larger(tmp_path):
    def forward(self, x):
        unpacked = torch.stack([self.packed & 15, self.packed >> 4], -1).flatten(1).to(x.dtype)
        return F.linear(F.linear(x, F.normalize(self.weight)), unpacked)

    module = Function(forward, weight=nn.Parameter(torch.randn(8, 8)), packed=nn.Buffer(torch.ones(8, 4).byte()))
    (model,) = load_all(fusecache.capture(export(module, (torch.randn(3, 8),)), "model", tmp_path)).models
    prepared, *others = model.body.calls
    assert [one.key for one in prepared.arguments] == ["weight"]
    assert all(call.arguments[0].kind != "weight" for call in others) and others[-1].arguments[-1].key == "packed"


@pytest.mark.parametrize(
    "line, message",
    [
        ("capture --name m", "either a file"),
        ("capture a.pt2 --name m --dtype f16", "are for --transformers"),
        ("capture a.pt2 --name ../m", "cannot be a model's name"),
        ("capture missing.pt2 --name m", "cannot read missing.pt2"),
        ("capture org/model --name m", "cannot read org/model: No such file or directory. For a checkpoint"),
        ("capture config.json --name m", "config.json is not a file from torch.export.save"),
        ("capture --transformers . --name m", "cannot read the config of ."),
    ],
)
def test_a_wrong_command_says_why_and_a_checkpoints_code_is_never_run(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    Path("mine.py").write_text("open('ran', 'w')")
    assert message in run(line, status=1 if message.startswith(("cannot read", "config")) else 2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "mine.py"]
