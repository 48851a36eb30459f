"""Checks a `backward`, written or derived, against autograd's gradient of the forward body.

Both run in float64 and round no tensor, so that a small term that is missing cannot hide in rounding error.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusecache.compiler.planning.sizes import Sizes
from fusecache.core import formula
from fusecache.core.gradients import GRADIENT
from fusecache.frontend import KernelSpec
from fusecache.ir.definition import Case, KernelDefinition
from fusecache.ir.graph import Elementwise, Node

from ..reference import evaluate
from ..reference.rule import DEFAULT_TOLERANCES
from ..samples import constants, draw_inputs, with_planted, with_sentinels
from .differences import Rounding
from .meaning import Comparison, on_small_calls, show_difference
from .walk import NotComparable, Walk

# A difference counts only at this many times autograd's own error, of which one sample may be far too small.
_ABOVE_NOISE = 2**16


def compare_with_autograd(forward: KernelSpec, backward: KernelDefinition) -> Comparison:
    def compare(case: Case, sizes: Sizes) -> str:
        inputs = draw_inputs(forward, case, sizes, "cpu")
        for argument in forward.inputs:  # a default such as `scale = 1.0` would hide a factor that is missing
            if argument.kind == "float" and argument.name not in case.samples:
                inputs[argument.name] = 0.75 * inputs[argument.name] or 0.25
        # Both sides of a constant, as of a clamp's limit. On the constant itself there is no derivative.
        near = [n * side for n in constants(case, sizes | inputs) if 0 < abs(n) <= 100 for side in (0.875, 1.125)]
        for draw in (inputs, with_planted(case, inputs, near)):
            if problem := difference(forward, case, backward, sizes | draw):
                return problem
        for draw in with_sentinels(forward, case, inputs):
            with contextlib.suppress(NotComparable):
                if problem := difference(forward, case, backward, sizes | draw):
                    return problem
        return ""

    return on_small_calls(forward, compare)


def difference(forward: KernelSpec, case: Case, backward: KernelDefinition, values: dict[str, Any]) -> str:
    generator = torch.Generator().manual_seed(1)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=torch.float64)

    floats = [buffer.name for buffer in case.program.inputs if buffer.dtype.is_float]
    for name in floats:  # 16-bit values often tie, and at a tie there is no derivative either
        values[name] = (values[name].double() * (1 - noise(values[name]).abs() / 4096)).requires_grad_()
    with torch.enable_grad():
        rounding = Rounding.NEVER if isinstance(backward, KernelSpec) else Rounding.NUMBERS
        results = Walk(forward, case, values, rounding).results()
        outputs = {output.name: results[output.name] for output in forward.outputs}
        taken = {argument.name for argument in backward.inputs}
        seeds = {name: noise(output) for name, output in outputs.items() if GRADIENT + name in taken}
        loss = sum(((outputs[name] * seed).sum() for name, seed in seeds.items()), torch.zeros((), requires_grad=True))
        try:
            loss.backward(retain_graph=True)  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            raise NotComparable(f"autograd refuses it: {str(error).splitlines()[0]}") from None
    known = values | outputs | {GRADIENT + name: seed for name, seed in seeds.items()}
    if isinstance(backward, KernelSpec):
        other, arguments = _backward_call(case, backward, known)
        with torch.no_grad():
            gradients = Walk(backward, other, arguments, Rounding.NEVER).results()
    else:
        other = backward.cases[forward.cases.index(case)]
        gradients = derived_gradients(forward, forward.cases.index(case), known)
    same = (one._replace(name=GRADIENT + one.name) for one in case.program.inputs)
    buffers = [write.buffer for write in other.program.outputs]
    for buffer in buffers + [one for one in same if one.name in backward.same_gradients]:
        if (name := buffer.name.removeprefix(GRADIENT)) not in floats:
            continue
        theirs = torch.zeros_like(values[name]) if values[name].grad is None else values[name].grad
        if gradients[buffer.name].numel() != theirs.numel():
            return f"{backward.name}'s '{buffer.name}' does not have the shape of '{name}'"
        ours = gradients[buffer.name].reshape(theirs.shape).double()
        # For 16 bits too: the only error here is that of a constant written with few digits.
        relative, absolute = DEFAULT_TOLERANCES["f16" if buffer.dtype.is_narrow else "f32"]
        wrong = ~ours.isclose(theirs, relative, absolute) & theirs.isfinite()
        if wrong.any():
            wrong &= ~((ours - theirs).abs() <= _ABOVE_NOISE * (_rounded_otherwise(loss, values[name]) - theirs).abs())
        if wrong.any():
            shown = show_difference(wrong, ours, theirs, "autograd")
            return f"{backward.name}'s '{buffer.name}' differs from autograd {shown}"
        if theirs.numel() and not theirs.isfinite().any():
            raise NotComparable(f"autograd gives no finite gradient for '{name}' on these inputs: add `samples`")
    return ""


def _rounded_otherwise(loss: Tensor, leaf: Tensor) -> Tensor:
    """Autograd's gradient again. Where large terms cancel, as for `x / x`, it is only rounding error, and changes."""
    seed = torch.full_like(loss, math.pi)  # a power of two would round the same way
    (scaled,) = torch.autograd.grad(loss, leaf, seed, retain_graph=True, materialize_grads=True)
    return scaled / math.pi


def derived_gradients(spec: KernelSpec, case: int, values: Mapping[str, Any]) -> dict[str, Tensor]:
    """The references of its derived kernels, without their roundings. `values` has the gradients of its outputs too."""

    def exact(node: Node) -> Node:
        return node.args[0] if isinstance(node, Elementwise) and node.op.startswith("round_") else node

    known, results = dict(values), dict[str, Tensor]()
    for kernel in spec.derived if spec.training else [spec, *spec.derived]:
        found = evaluate(kernel.cases[case].program.rewritten(exact), known, "cpu")
        known |= (results := {name: result.value for name, result in found.items()})
    same = spec.derived[-1].same_gradients
    return results | {name: known[source] for name, source in same.items() if source in known}


def _backward_call(forward: Case, backward: KernelSpec, known: Mapping[str, Any]) -> tuple[Case, dict[str, Any]]:
    """The case and the arguments that the runtime would call the backward kernel with."""
    values = {argument.name: known.get(argument.name, argument.default) for argument in backward.inputs}
    flags = {name: value if isinstance(value, bool) else value is not None for name, value in values.items()}
    buffers = (*forward.program.inputs, *(write.buffer for write in forward.program.outputs))
    dtypes = {prefix + buffer.name: buffer.dtype for buffer in buffers for prefix in ("", GRADIENT)}

    def fit(case: Case) -> tuple[bool, int]:
        matches = sum(dtypes.get(buffer.name) == buffer.dtype for buffer in case.program.inputs)
        return case.flags.items() <= flags.items(), matches

    case = max(backward.cases, key=fit)
    for buffer in case.program.inputs:
        tensor = values[buffer.name].detach()
        if buffer.leading:
            tensor = tensor.reshape(-1, *tensor.shape[tensor.ndim - len(buffer.shape) + 1 :])
        elif tensor.ndim != len(buffer.shape):
            raise NotComparable(f"{backward.name} takes '{buffer.name}' with another number of dims")
        values |= {buffer.name: tensor, **{f"{buffer.name}.size{dim}": n for dim, n in enumerate(tensor.shape)}}
    for name, _, size in case.solve:
        values[name] = formula.evaluate(size, values)
    if broken := case.broken_by({name: values[name] for name in case.size_names}):
        raise NotComparable(f"{backward.name} needs {broken.text}")
    return case, values
