"""Checks that the kernel named by `backward` fits the kernel that names it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fusecache.core.dtypes import DTYPES, DType
from fusecache.core.errors import did_you_mean
from fusecache.core.gradients import GRADIENT
from fusecache.ir.definition import combinations

from ..arguments import Argument
from .kernel import KernelSpec


def with_backwards(names: Iterable[str], kernels: Mapping[str, KernelSpec]) -> set[str]:
    """The named kernels, and those that their gradients need, each checked."""
    found, pending = set[str](), sorted(names)
    while pending:
        kernel = kernels[pending.pop()]
        if kernel.name not in found:
            found.add(kernel.name)
            if (name := kernel.backward) is not None and not kernel.derives:
                if name not in kernels:
                    hint = did_you_mean(name, kernels) or "pass the file that defines it too"
                    hint = f"write {name.lower()} without quotes" if name.lower() in ("true", "false") else hint
                    raise kernel.error(("backward",), f"there is no kernel '{name}'", hint)
                _check(kernel, kernels[name])
                pending.append(name)
    return found


def _check(forward: KernelSpec, backward: KernelSpec) -> None:
    offered = {argument.name: argument for argument in (*forward.inputs, *forward.outputs)}
    offered |= {GRADIENT + output.name: output for output in forward.returned}
    wanted = {GRADIENT + argument.name: argument for argument in forward.inputs if argument.kind == "tensor"}
    pairs = []
    for argument in backward.inputs:
        if argument.name in offered:
            pairs.append((offered[argument.name], argument))
            if offered[argument.name].optional and not argument.optional:
                raise argument.snippet.error(0, f"'{argument.name}' is optional in {forward.name}", "add `= None`")
        elif not argument.has_default and not (argument.kind == "size" and argument.name in forward.size_names):
            hint = f"it has {', '.join(offered)}"  # the nearest name to `dy` would be `y`, and not `grad_y`
            raise argument.snippet.error(0, f"{forward.name} has no '{argument.name}' to pass to its backward", hint)
    for output in backward.returned:
        if output.name not in wanted:
            hint = did_you_mean(output.name, wanted) or f"the gradients are {', '.join(wanted)}"
            raise output.snippet.error(0, f"'{output.name}' is not the gradient of an input of {forward.name}", hint)
        pairs.append((wanted[output.name], output))
    if not any(GRADIENT + output.name == argument.name for output in forward.returned for argument in backward.inputs):
        hint = f"give it the input {GRADIENT}{forward.returned[0].name}" if forward.returned else ""
        raise forward.error(("backward",), f"{backward.name} takes the gradient of no output of this kernel", hint)
    if any(case.program.updates for case in backward.cases):
        raise forward.error(("backward",), f"{backward.name} writes in place, which a backward kernel must not")
    for ours, theirs in pairs:
        has_other_rank = len(ours.dims) != len(theirs.dims) and not ours.leading and not theirs.leading
        if ours.kind != theirs.kind or has_other_rank:
            raise theirs.snippet.error(0, f"'{theirs.name}' must match {forward.name}'s '{ours.name}: {ours.text}'")
    _check_dtypes(forward, backward, [pair for pair in pairs if pair[0].kind == "tensor"])


def _check_dtypes(forward: KernelSpec, backward: KernelSpec, pairs: list[tuple[Argument, Argument]]) -> None:
    """Every combination of the forward's dtypes needs one of the backward's. Autograd casts the gradients itself."""
    for types in combinations(forward.types):
        chosen: dict[str, DType] = {}
        for ours, theirs in pairs:
            dtype = types.get(ours.dtype) or DTYPES[ours.dtype]
            allowed = backward.types.get(theirs.dtype) or [DTYPES[theirs.dtype]]
            if theirs in backward.inputs and (dtype not in allowed or chosen.setdefault(theirs.dtype, dtype) != dtype):
                message = (
                    f"{forward.name} may pass '{theirs.name}' as {dtype}, and {backward.name} is not built for that"
                )
                raise theirs.snippet.error(0, message, "give both kernels the same `types`")
