"""`kernel.foreach` does what a loop of calls would."""

import copy

import pytest
import torch
from torch.testing import assert_close

from fusecache import CallError

from ..support import DEVICE, ROOT, kernel_of, library_of

SHAPES = [(3,), (), (0, 4), (129, 65), (2, 3, 8), (70_001,), (1024,)]


def tensors(shapes=SHAPES):
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


@pytest.fixture(scope="module")
def axpy():
    inputs = ["y: f32[...]", "x: f32[...]", "scale: f32[] = None", "alpha: float = 1.0"]
    return kernel_of(inputs, [], "y += alpha * (x if scale is None else x * scale)", "foreach = true")


@pytest.fixture(scope="module")
def moments():
    outputs = ["doubled: f32[...]", "total: f32[]"]
    return kernel_of(["x: f32[...]"], outputs, "doubled, total = x * 2, x.sum()", "foreach = true\nbackward = true")


@pytest.fixture
def launches(monkeypatch, axpy):
    made, driver = [], type(axpy.backend.driver)
    launch = driver.launch
    monkeypatch.setattr(driver, "launch", lambda *arguments: (made.append(1), launch(*arguments)))
    return made


def test_any_sizes_strides_and_numbers(axpy):
    ys, xs, scale = tensors(), tensors(), torch.tensor(3.0, device=DEVICE)
    ys += [torch.randn(9, 7, device=DEVICE).T, torch.randn(101, device=DEVICE)[1:]]
    xs += tensors([(7, 9), (100,)])
    for alphas in ([0.5] * 9, [0.5] * 9, list(range(9))):  # repeat calls take another path
        expected = [y + alpha * (x * 3) for y, x, alpha in zip(ys, xs, alphas)]
        assert axpy.foreach(ys, xs, scale, alpha=alphas) is None
        assert_close(ys, expected)
        xs = [x.clone() for x in xs]


def test_a_long_list_takes_few_launches(axpy, launches):
    ys, xs = (tensors([(8 * (n % 5 + 1),) for n in range(300)]) for _ in range(2))
    expected, versions = [y + x for y, x in zip(ys, xs)], [y._version for y in ys]
    axpy.foreach(ys, xs)
    assert_close(ys, expected)
    assert len(launches) <= 4 and all(y._version > before for y, before in zip(ys, versions))


def test_outputs_come_in_lists_with_the_bits_of_single_calls(moments):
    xs = tensors([*SHAPES, (300_000,), (200_000,)])
    expected = tuple(map(list, zip(*map(moments, xs))))
    assert_close(moments.foreach(xs), expected, rtol=0, atol=0)
    totals = torch.empty(len(xs), device=DEVICE)
    moments.foreach(xs, out=(None, totals.unbind()))
    assert torch.equal(totals, torch.stack(expected[1]))
    assert moments.foreach([]) == ([], [])


def test_calls_that_depend_on_each_other_run_in_turn(axpy):
    a, b, c = tensors([(5000,)] * 3)
    expected = a + b + c, c + (a + b + c)
    axpy.foreach([a, a, c], [b, c, a])
    assert_close((a, c), expected)
    memory = torch.ones(5001, device=DEVICE)
    axpy.foreach([memory[:5000], memory[1:]], torch.ones(5000, device=DEVICE))
    assert memory[[0, 1, 4999, 5000]].tolist() == [2, 3, 3, 2]


def test_gradients_flow(moments):
    xs = [x.requires_grad_() for x in tensors([(4,), (2, 3)])]
    doubled, totals = moments.foreach(xs)
    (doubled[0].sum() + totals[1] * 5).backward()
    assert [x.grad.unique().tolist() for x in xs] == [[2], [5]]


def test_a_bad_item_is_named_and_nothing_is_written(axpy):
    ys = [torch.zeros(4, device=DEVICE) for _ in range(3)]
    with pytest.raises(CallError, match="k: in item 2 of the lists: argument 'x'"):
        axpy.foreach(ys, tensors([(4,), (4,), (5,)]))
    with pytest.raises(CallError, match="lists of one length, got 3 for 'y', 2 for 'x'"):
        axpy.foreach(ys, ys[:2])
    with pytest.raises(CallError, match="got no list"):
        axpy.foreach(*ys[:2])
    assert not torch.stack(ys).any()
    with pytest.raises(CallError, match="foreach = true"):
        kernel_of(["x: f32[n]"], [], "x += 1").foreach(ys)


def test_clipping_and_adamw_are_pytorchs():
    text = (ROOT / "specs/optimizers.toml").read_text()
    adamw, square, clip = (library_of(text, name)[name] for name in ("adamw", "squared_norm", "clip_by_global_norm"))
    ours = tensors()
    theirs = [one.requires_grad_() for one in copy.deepcopy(ours)]
    optimizer, moments = torch.optim.AdamW(theirs), [list(map(torch.zeros_like, ours)) for _ in range(2)]
    step, lr = torch.zeros((), device=DEVICE), torch.zeros((), device=DEVICE)
    for rate in (0.1, 0.05, 0.2):
        grads = tensors()
        for parameter, grad in zip(theirs, grads):
            parameter.grad = grad.clone()
        torch.nn.utils.clip_grad_norm_(theirs, 2.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        clip.foreach(grads, torch.stack(square.foreach(grads)).sum(), 2.0)
        adamw.foreach(ours, grads, *moments, step.add_(1), lr.fill_(rate))
        assert_close(grads, [one.grad for one in theirs])
        assert_close(ours, theirs)


@pytest.mark.gpu
def test_a_cuda_graph_sees_a_tensor_change(axpy):
    ys, xs, scale = tensors(), tensors(), torch.zeros((), device=DEVICE)
    axpy.foreach(ys, xs, scale)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        axpy.foreach(ys, xs, scale)
    expected = [y + 2 * x for y, x in zip(ys, xs)]
    scale.fill_(2)
    graph.replay()
    assert_close(ys, expected)


def test_lists_that_come_again_are_not_planned_again(axpy, monkeypatch):
    monkeypatch.setattr(axpy.pytorch, "plain_types", (torch.Tensor,))  # which the emulator otherwise does without
    monkeypatch.setattr("fusecache.runtime.foreach.LOW_ADDRESS", 1)
    ys, xs, scale = tensors([(3,), (70,)]), tensors([(3,), (70,)]), torch.tensor(3.0, device=DEVICE)
    axpy.foreach(ys, xs, scale)
    monkeypatch.setattr(type(axpy), "find_plan", None)
    expected = [y + x * 3 for y, x in zip(ys, xs)]
    axpy.foreach(ys, [x.clone() for x in xs], scale)
    assert_close(ys, expected)
