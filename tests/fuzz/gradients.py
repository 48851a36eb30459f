"""Derives an example's gradients. Their reference must agree with autograd, and both kernels with their references."""

import contextlib
from collections import Counter

import torch

from fusecache import SpecError
from fusecache.frontend import parse_specs
from fusecache.verify.pytorch.gradients import difference
from fusecache.verify.pytorch.walk import NotComparable
from fusecache.verify.reference import expect

from .compare import Mismatch, _case_number, _sizes, compare_call, spec_text
from .oracle import DTYPES

_RIGHTLY_REFUSED = ("no gradient", "over the limit")


def with_backward(example):
    """A kernel with gradients writes no input, so this one writes copies."""
    (spec,) = parse_specs(spec_text(example))
    written = sorted({write.buffer.name for case in spec.cases for write in case.program.updates})
    compute = "".join(f"{name} = {name}.clone()\n" for name in written) + example.compute
    return example._replace(compute=compute, extra=f"{example.extra}\nbackward = true")


def compare_gradients(example, random, stage="run"):
    try:
        return _compare(example, random, stage)
    except SpecError as error:
        if any(reason in error.message for reason in _RIGHTLY_REFUSED):
            return Counter(refused=1)
        raise


def _compare(example, random, stage):
    (spec,) = parse_specs(spec_text(example))
    values = {a.name: example.values.get(a.name, a.default) for a in spec.inputs}
    case = spec.cases[number := _case_number(spec, values)]
    derived, sizes = spec.derived, _sizes(spec, case, values)
    counts, generator = Counter(), torch.Generator().manual_seed(random.getrandbits(32))
    tame = sizes | {name: _tame(one) for name, one in values.items()}
    with contextlib.suppress(NotComparable):
        if any(result.value.isnan().any() for result in expect(case.program, tame, "cpu").values()):
            raise NotComparable("an index may be out of range, which PyTorch's take_along_dim wraps")
        if problem := difference(spec, case, derived[-1], tame):
            raise Mismatch(problem)
        counts.update(["compared with autograd"])
    known, forward = sizes | values, (derived[0] if spec.training else spec).cases[number].program
    for name, expected in expect(forward, known, "cpu").items():
        dtype = next(DTYPES[write.buffer.dtype.name] for write in forward.outputs if write.buffer.name == name)
        known[name] = expected.value.to(dtype)
        known[f"grad_{name}"] = torch.randn(expected.value.shape, generator=generator).to(dtype)
    for kernel in derived:
        own = {one.name: known.get(one.name, torch.empty(0)) for one in kernel.inputs}
        counts += compare_call(kernel, number, own, sizes, random, stage, lambda *_: Counter())
    return counts


def _tame(value):
    """Around NaN and infinity a gradient may be anything."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double().nan_to_num(0.75, 1.25, -1.25).clamp(-64, 64).to(value.dtype) if is_float else value
