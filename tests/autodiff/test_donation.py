"""A derived backward writes over the saved tensors, where that is their last use."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fusecache import CallError

from ..support import DEVICE
from .support import assert_as_accurate, derived, drawn, gradients

INPUTS = ["x: bf16[tokens, h]", "w: bf16[vocab, h]", "target: i64[tokens]"]
VALUES = [*(drawn(one, {"tokens": 40, "h": 32, "vocab": 72}) / 2 for one in INPUTS[:2]), torch.arange(40)]


def loss(x, w, target):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), target)


@pytest.fixture(scope="module")
def kernels():
    return derived(INPUTS, ["y: f32[]"], "y = F.cross_entropy(F.linear(x, w).bfloat16().float(), target)")


def overwrites_the_logits(function, **options):
    x, w, target = (one.to(DEVICE).detach() for one in VALUES)
    y = function(x.requires_grad_(), w.requires_grad_(), target)
    logits = next(one for one in y.grad_fn.saved_tensors if one.shape == (40, 72))
    before = logits.clone()
    y.backward(**options)
    return not torch.equal(logits, before)


def test_the_gradient_takes_the_place_of_the_logits(kernels):
    for _ in range(3):  # repeat calls take another path
        assert overwrites_the_logits(kernels.k)
        assert_as_accurate(kernels.k, loss, VALUES)


def test_it_then_has_no_room_in_the_workspace(kernels):
    variants = kernels.k_train_backward.declared.case(()).described["variants"]
    assert "vocab" not in str(variants[0]["workspace"]) and "vocab" in str(variants[1]["workspace"])


def test_a_graph_that_is_retained_gives_the_same_gradients_again(kernels):
    assert not overwrites_the_logits(kernels.k, retain_graph=True)
    x, w, target = (one.to(DEVICE).detach() for one in VALUES)
    y = kernels.k(x.requires_grad_(), w.requires_grad_(), target)
    assert_close(torch.autograd.grad(y, (x, w), retain_graph=True), torch.autograd.grad(y, (x, w)), atol=0, rtol=0)


def test_an_op_writes_no_input(kernels):
    assert not overwrites_the_logits(kernels.register_torch_ops("donating", only="k").k)


def test_a_saved_tensor_that_a_hook_lays_out_otherwise_is_left_alone(kernels):
    def by_columns(tensor):
        return tensor.mT.contiguous().mT if tensor.shape == (40, 72) else tensor

    with torch.autograd.graph.saved_tensors_hooks(by_columns, lambda tensor: tensor):
        found = gradients(kernels.k, VALUES)
    assert_close(found, gradients(kernels.k, VALUES))


def test_a_second_try_after_an_interruption_is_refused(kernels):
    def interrupt(*_):
        handle.remove()
        raise TimeoutError

    x, w, target = (one.to(DEVICE).detach() for one in VALUES)
    y = kernels.k(x.requires_grad_(), w, target)
    handle = y.grad_fn.register_hook(interrupt)
    with pytest.raises(TimeoutError):
        y.backward()
    with pytest.raises(CallError, match="overwrote"):
        y.backward()
