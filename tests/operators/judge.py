"""Classes one sample as right, WRONG or refused."""

import functools
import traceback
import types
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusecache import BundleError, CallError, SpecError
from fusecache.core.formula import evaluate
from fusecache.frontend import body, parse_specs
from fusecache.frontend.tensor import Tensor
from fusecache.verify.pytorch.differences import with_our_rules
from fusecache.verify.pytorch.meaning import difference
from fusecache.verify.pytorch.walk import NotComparable
from fusecache.verify.reference import expect
from fusecache.verify.reference.rule import DEFAULT_TOLERANCES

from ..fuzz import kernels
from .database import TORCH_DTYPES
from .specs import Spec, Unwritable

RIGHT, WRONG, REFUSED, SKIPPED = "right", "WRONG", "refused", "skipped"
STAGES = ("reference", "check", "emulator", "gpu")
_BREAK_TIES = ("argsort", "kthvalue", "sort", "topk")
_TOLERANCES = {TORCH_DTYPES[name]: pair for name, pair in DEFAULT_TOLERANCES.items()}
_USUAL_SCHEDULES = types.SimpleNamespace(random=lambda: 0.8)  # with this draw, the fuzzer changes nothing in a plan


class Outcome(NamedTuple):
    verdict: str
    message: str = ""
    sample: str = ""


class Mismatch(Exception):
    pass


def judge(entry, sample, stage="reference", named=False):
    return judge_all(entry, [sample], stage, named)[0]


def judge_all(entry, samples, stage="reference", named=False):
    """On a GPU, each trial pauses where it needs code, and the code of all is compiled at once."""
    trials, outcomes = dict(enumerate(_trial(entry, sample, stage, named) for sample in samples)), {}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        while trials:
            if stage == "gpu":
                kernels.compile_together()
            for n, trial in list(trials.items()):
                try:
                    next(trial)
                except StopIteration as end:
                    outcomes[n] = end.value
                    del trials[n]
    return [outcomes[n] for n in range(len(samples))]


def _trial(entry, sample, stage, named):
    try:
        results = _pytorch(entry, sample)
    except Exception as error:
        return Outcome(SKIPPED, f"PyTorch raises {type(error).__name__}")
    if any(isinstance(result, torch.Tensor) and result.is_cuda for result in results):
        return Outcome(SKIPPED, "it moves its operand to another device")
    if not results or not all(isinstance(result, torch.Tensor) for result in results):
        return Outcome(REFUSED, "it gives no tensor")
    spec = None
    try:
        spec = Spec(entry, sample, results, named)
        yield from _compare(entry, sample, spec, results, stage)
    except Unwritable as error:
        return Outcome(REFUSED, str(error), str(spec or ""))
    except (SpecError, CallError) as error:
        return Outcome(REFUSED, getattr(error, "message", str(error)), str(spec))
    except Exception as error:
        return Outcome(WRONG, str(error) if type(error) is Mismatch else traceback.format_exc(limit=-3), str(spec))
    return Outcome(RIGHT)


def _pytorch(entry, sample, dtype_for=lambda dtype: dtype):
    given = tree_map_only(torch.dtype, dtype_for, ((sample.input, *sample.args), sample.kwargs))
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype_for(tensor.dtype), copy=True), given)
    # PyTorch leaves the order of ties open, and docs/language.md fixes it.
    function = with_our_rules(entry.name, entry.op, args, kwargs) if entry.name in _BREAK_TIES else entry.op
    return tree_leaves(function(*args, **kwargs))


def _in_float64(entry, sample, results):
    """PyTorch's results without its own rounding errors, where it can give them."""
    try:
        exact = _pytorch(entry, sample, lambda dtype: torch.float64 if dtype.is_floating_point else dtype)
    except Exception:
        return results
    return [one.to(result.dtype) if one.shape == result.shape else result for one, result in zip(exact, results)]


class _Read(Exception):
    """Carries a result out of the front end."""


@functools.lru_cache(maxsize=64)
def _result_of(text):
    """What the call gives. An output is converted to its declared dtype, which would hide a wrong one."""

    def stop(setting, interpreter, statements):
        raise _Read(interpreter.run(statements).value)

    try:
        with mock.patch.object(body, "_outputs", stop):
            parse_specs(text)[0].cases  # noqa: B018
    except _Read as read:
        return read.args[0]


def _kernel(spec, results):
    """The kernel with the shapes that the front end finds, once those and the dtypes are known to be PyTorch's."""
    result = _result_of(spec.text())
    ours = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(one, Tensor) for one in ours):
        raise Unwritable("it gives a number here, and a tensor in PyTorch")
    dtypes = [TORCH_DTYPES[one.dtype.name] for one in ours]
    if dtypes != (theirs := [result.dtype for result in results]):
        raise Mismatch(f"the dtypes are {dtypes}, and in PyTorch {theirs}")
    return _parsed(spec.text([one.shape for one in ours]))


@functools.lru_cache(maxsize=64)
def _parsed(text):
    return parse_specs(text)[0]


def _compare(entry, sample, spec, results, stage):
    kernel = _kernel(spec, results)
    (case,) = kernel.cases
    if broken := case.broken_by(spec.sizes):
        raise CallError(f"the call breaks a condition: {broken.text}")
    for write, result in zip(case.program.outputs, results):
        shape = [evaluate(size.formula(), spec.sizes) for size in write.buffer.shape]
        if shape != list(result.shape):
            raise Mismatch(f"'{write.buffer.name}' has the shape {shape}, and in PyTorch {list(result.shape)}")
    expected = expect(case.program, spec.sizes | spec.tensors, "cpu")
    for n, (name, result) in enumerate(zip(spec.outputs, results)):
        if (wrong := expected[name].wrong(result)).any():
            wrong &= expected[name].wrong(_in_float64(entry, sample, results)[n])
            _fail_at(wrong, name, expected[name].value, result, "the reference")
    if stage == "check":
        _check(kernel, spec)
    if stage in ("emulator", "gpu"):
        for name, got, result in zip(spec.outputs, (yield from _run(kernel, spec)), results):
            rtol, atol = _TOLERANCES.get(result.dtype, (0, 0))
            close = torch.isclose(got.double(), result.double(), rtol, atol, equal_nan=True) if rtol else got == result
            _fail_at(expected[name].wrong(got) & ~close, name, got, result, "the kernel")


def _check(kernel, spec):
    """`fusecache check` must not report a right kernel as wrong."""
    try:
        if problem := difference(kernel, kernel.cases[0], spec.sizes | spec.tensors):
            raise Mismatch(f"`check` says: {problem}")
    except NotComparable as error:
        raise Unwritable(f"`check` cannot compare it: {error}") from None


def _fail_at(wrong, name, ours, theirs, source):
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{int(wrong.sum())} of {wrong.numel()} elements of '{name}' are wrong; at {list(first)} {source} gives "
            f"{ours[first].item():.9g}, and PyTorch {theirs[first].item():.9g}"
        )


def _placed(tensor):
    """A copy with the same strides, where kernels run."""
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(kernels.device(), copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _run(kernel, spec):
    arguments = {name: _placed(tensor) for name, tensor in spec.tensors.items()}
    plans = kernels.plans(kernel, 0, spec.sizes, _USUAL_SCHEDULES)
    plan = next(plans)
    built = kernels.kernel_of(plan)
    while True:
        try:
            return [one.cpu() for one in tree_leaves(built(**arguments))]
        except kernels.NotCompiled:
            yield
        except BundleError as error:
            if "no variant" not in str(error) or (plan := next(plans, None)) is None:
                raise
            built = kernels.kernel_of(plan)
