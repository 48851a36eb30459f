import pytest
import torch

from . import attention, programs
from .rules import RULES
from .trial import trial


@pytest.mark.parametrize("seed", range(40))
def test_kernel_agrees_with_pytorch(seed):
    report, _ = trial(seed)
    assert not report, report


def test_reference_agrees_with_pytorch_and_leaves_little_open():
    reports, counts = zip(*(trial(seed, "reference") for seed in range(1000, 1200)))
    assert not any(reports), next(filter(None, reports))
    assert sum(one["free"] for one in counts) < 0.03 * sum(one["tensors"] for one in counts)


def test_every_rule_can_apply():
    stuck = [name for name, rule in RULES.items() if not any(programs.start(n).attempt(rule, name) for n in range(300))]
    assert not stuck


def test_a_seed_gives_one_program():
    first, second = programs.draw(7), programs.draw(7)
    assert first[:3] == second[:3]
    torch.testing.assert_close(first.values, second.values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(4))
def test_attention_agrees_with_pytorch(seed):
    assert attention.problem_with(seed) == ""
