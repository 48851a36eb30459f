"""python -m tests.operators.gradients [NAME ...]: compares the derived gradients of samples with autograd's, in f64.

Each sample is also tried with its values rounded to halves, which puts many on ties and kinks, and with named dims.
A third try has infinite gradients, which must not pass where PyTorch stops them, as `relu` does below 0.
"""

import argparse
import copy
import sys
import traceback
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusecache import CallError, SpecError
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.frontend import parse_specs
from fusecache.verify.pytorch.differences import with_our_rules
from fusecache.verify.pytorch.gradients import derived_gradients

from . import database
from .judge import _BREAK_TIES, REFUSED, RIGHT, SKIPPED, WRONG, Outcome, _kernel, _result_of
from .specs import Spec, Unwritable
from .sweep import _samples, countable

_POLE = 1e20  # a larger gradient stands for an infinite one, which may be anything
# These multiply a gradient by zeros that PyTorch skips, so an infinite one becomes NaN there. The manual says so.
_SPREAD_INFINITIES = ("cumprod", "cummax", "cummin", "conv1d", "conv2d")


def _leaves(sample, on_ties):
    def leaf(tensor):
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        return ((tensor * 2).round() / 2 if on_ties else tensor).detach().clone().requires_grad_()

    own = copy.copy(sample)
    own.input, own.args, own.kwargs = tree_map_only(torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs))
    return own


def _autograd(entry, sample, scale):
    """The results, a gradient for each, and those of the inputs in their `grad`."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    function = with_our_rules(entry.name, entry.op, args, kwargs) if entry.name in _BREAK_TIES else entry.op
    results = tree_leaves(function(*args, **kwargs))
    seeds = [torch.randn_like(one) * scale if one.is_floating_point() else None for one in results]
    pairs = [(one, seed) for one, seed in zip(results, seeds) if one.requires_grad]
    if pairs:
        torch.autograd.backward(*zip(*pairs))
    return results, seeds


def judge(entry, sample, on_ties=False, named=False, plans=False, scale=1):
    if entry.name.endswith("embedding_bag") and sample.kwargs.get("scale_grad_by_freq"):
        return Outcome(SKIPPED)  # on a CPU, PyTorch divides some rows by the counts of others
    try:
        results, seeds = _autograd(entry, sample := _leaves(sample, on_ties), scale)
        spec = Spec(entry, sample, results, named)
        _kernel(spec, results)
    except (Unwritable, SpecError, RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError):
        return Outcome(SKIPPED)  # by PyTorch, or by the language even without gradients
    if not any(one is not None for one in seeds) or not any(one.requires_grad for one in spec.tensors.values()):
        return Outcome(SKIPPED)
    ours = _result_of(spec.text())
    (kernel,) = parse_specs(
        spec.text([one.shape for one in (ours if isinstance(ours, tuple) else [ours])]) + "backward = true"
    )
    try:
        if kernel.cases[0].broken_by(spec.sizes):
            return Outcome(SKIPPED)
        for derived in kernel.derived if plans else ():
            plan_kernel(derived)
        gradients = {f"grad_{name}": seed for name, seed in zip(spec.outputs, seeds)}
        found = derived_gradients(kernel, 0, spec.sizes | spec.tensors | gradients)
    except (SpecError, CallError) as error:
        return Outcome(REFUSED, error.message, str(spec))
    except Exception:
        return Outcome(WRONG, traceback.format_exc(limit=-3), str(spec))
    for name, tensor in spec.tensors.items():
        if tensor.requires_grad:
            ours, theirs = (
                found[f"grad_{name}"],
                torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense(),
            )
            tolerance = 1e-6 if {one.dtype for one in (tensor, *results)} <= {torch.float64, torch.int64} else 2e-2
            if (wrong := ~ours.isclose(theirs.double(), tolerance, tolerance) & (theirs.abs() < _POLE)).any():
                first = tuple(wrong.nonzero()[0].tolist())
                shown = f"at {name}{list(first)} = {tensor[first]:.6g} it is {ours[first]:.6g}, not {theirs[first]:.6g}"
                return Outcome(WRONG, f"{int(wrong.sum())} of {wrong.numel()} are wrong; {shown}", str(spec))
    return Outcome(RIGHT)


def outcomes(name, most, plans=False):
    entry = database.entries()[name]
    if entry.supports_autograd and database.has_dtype(entry, "f64"):
        with warnings.catch_warnings(action="ignore"):
            for number, sample in enumerate(_samples(name, "f64", most)):
                yield judge(entry, sample)
                yield judge(entry, sample, on_ties=True, named=number % 2, plans=plans and number < 2)
                if not name.endswith(_SPREAD_INFINITIES):
                    yield judge(entry, sample, on_ties=True, scale=torch.inf)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.operators.gradients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--slice", type=int, metavar="N", help="samples to try of each entry")
    parser.add_argument("--plan", action="store_true", help="also plan the derived kernels of two samples of each")
    options, totals, entries = parser.parse_args(), Counter(), Counter()
    for name in countable():
        if not options.names or {name, name.removeprefix("nn.functional.")} & {*options.names}:
            found = [one for one in outcomes(name, options.slice, options.plan) if one.verdict != SKIPPED]
            totals.update(one.verdict for one in found)
            entries.update([all(one.verdict == RIGHT for one in found)] if found else [])
            for one in {one.verdict: one for one in reversed(found) if one.verdict != RIGHT}.values():
                print(f"{one.verdict} {name}: {one.sample}\n      {one.message}", flush=True)
    print(f"{entries[True]} of {entries.total()} entries are right in all samples. Samples: {dict(totals)}")
    return bool(totals[WRONG])


if __name__ == "__main__":
    sys.exit(main())
