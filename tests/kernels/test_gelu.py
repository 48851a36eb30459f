"""The exact GELU takes a shorter formula for `1 + erf(x)` where its result is rounded to a narrow float."""

import pytest
import torch
from torch.nn.functional import gelu

from fusecache.compiler.planning.planner import plan_kernel
from fusecache.frontend import parse_specs
from fusecache.verify.reference import expect
from tests.support import DEVICE, kernel_of, spec_text


def is_short(dtype, compute):
    (spec,) = parse_specs(spec_text(["x: f32[n]"], [f"y: {dtype}[n]"], compute))
    return any("one_plus_erf" in choice.code.source.text for choice in plan_kernel(spec).choices())


def test_it_is_taken_only_where_the_last_bits_cannot_show():
    assert is_short("bf16", "y = F.gelu(x)")
    assert is_short("f16", "y = x * (1 + x.erf())")
    assert not is_short("f16", "y = 1 + x.erf()")
    assert not is_short("f32", "y = F.gelu(x)")
    assert not is_short("bf16", "y = F.gelu(x).floor()")
    assert not is_short("bf16", "y = x * (2 + x.erf())")


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.half)])
def test_every_16_bit_number(name, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    y = kernel_of([f"x: {name}[n]"], [f"y: {name}[n]"], "y = F.gelu(x)")(x.to(DEVICE)).cpu()
    exact = x.double() * torch.special.ndtr(x.double())
    torch.testing.assert_close(y, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-7, equal_nan=True)


def test_it_rounds_as_the_accuracy_rule_allows():
    """The result is stored in f32, so that no tolerance hides a wrong rounding."""
    parts = ["x: f32[n]"], ["y: f32[n]"], "y = F.gelu(x).half()"
    x = torch.randn(2**22, generator=torch.Generator().manual_seed(0))
    y = kernel_of(*parts)(x.to(DEVICE)).cpu()
    (spec,) = parse_specs(spec_text(*parts))
    assert is_short("f32", parts[2])
    assert not expect(spec.cases[0].program, {"x": x, "n": len(x)}, "cpu")["y"].mismatch(y)
    torch.testing.assert_close(y.half(), gelu(x.double()).half())
