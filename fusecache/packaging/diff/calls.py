"""Looks for a call that the old kernel takes, and that the new one refuses or answers in another form.

Dims may be renamed, generalised or rewritten without harm, so declarations cannot be compared as text. Instead the
runtime's own matching runs on many calls, with sizes around every number that either version mentions. What it finds
is a real call to show.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusecache.core.errors import CallError
from fusecache.core.formula import LEADING, evaluate, names_in
from fusecache.core.gradients import GRADIENT
from fusecache.runtime.bundle.reader import Bundle
from fusecache.runtime.bundle.recipes import Recipes
from fusecache.runtime.bundle.sizes import Sizes
from fusecache.runtime.interop.frameworks import TensorInfo

_DRAWS = 4000  # at most, for each case
_ENOUGH_CALLS = 300
_SMALL = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12)
_LEADING_SHAPES = ((3,), (), (2, 5), (1,), (0,), (2, 3, 4))


class Interface:
    """All that a caller can see of one kernel."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        arch = bundle.archs[0]  # every architecture has the same arguments and cases
        description = bundle.description(name, arch)
        self.recipes = Recipes(description)
        self.signature = signature = self.recipes.signature
        self.cases = [{key: value for key, value in case.items() if key != "variants"} for case in description["cases"]]
        # Where this is equal, so are the calls that the kernel takes.
        self.declaration = [
            *(description.get(key) or None for key in ("types", "inputs", "outputs", "saved")),
            self.cases,
        ]
        backward = bundle.description(signature.backward, arch) if signature.backward else {}
        names = {*(gradient["name"] for gradient in backward.get("outputs", ())), *backward.get("same_gradients", ())}
        self.differentiable = {argument.name for argument in signature.inputs if GRADIENT + argument.name in names}


def broken_calls(old: Interface, new: Interface) -> list[str]:
    """At most one fault for each of the old kernel's cases. The inputs of `new` must start with those of `old`."""
    numbers = {abs(number) for one in (old, new) for number in _numbers_in(_formulas(one))} | {1 << 20}
    near = {size for n in numbers for size in (n - 1, n, n + 1, 2 * n, 3 * n, n * n, n << 10, 3 * n << 20) if size > 0}
    faults: dict[str, str] = {}
    for case in old.cases:
        if fault := _first_fault(old, new, case, sorted(near)):
            faults.setdefault(*fault)
    return [reason + example for reason, example in faults.items()]


def _first_fault(old: Interface, new: Interface, case: Mapping[str, Any], near: list[int]) -> tuple[str, str] | None:
    """A reason, and the call that shows it."""
    signature, draw, taken = old.signature, random.Random(0), 0
    dims = {name for argument in signature.inputs for dim in argument.dims for name in names_in(dim)}
    dims |= {argument.name for argument in signature.inputs if argument.kind == "size"}
    named = {variable: case["types"][variable] for variable in signature.free_types()}
    # A call may leave out a type variable that has its first dtype.
    needed = {variable: dtype for variable, dtype in named.items() if dtype != signature.types[variable][0]}
    for attempt in range(_DRAWS):
        # Plain sizes come first, since they make the clearest example.
        pools = [_SMALL[2:]] if attempt < 8 else [_SMALL, near]
        sizes = {dim: draw.choice(draw.choice(pools)) for dim in sorted(dims)}
        given = _call(old, case, sizes, _LEADING_SHAPES[attempt % len(_LEADING_SHAPES)])
        chosen = draw.choice((needed, named))
        try:
            before = Sizes(old.recipes, [*given, *[None] * len(signature.results)], chosen)
        except CallError:
            continue
        if any(size < 0 for value in given if isinstance(value, TensorInfo) for size in value.shape):
            continue
        if fault := _fault(old, before, new, given, chosen):
            reason, needs_example = fault
            return reason, f", for ({_shown(old, given, chosen)})" if needs_example else ""
        if (taken := taken + 1) == _ENOUGH_CALLS:
            break
    return None if taken else ("its arguments changed, and no sizes were found to try them with", "")


def _call(old: Interface, case: Mapping[str, Any], sizes: dict[str, int], leading: tuple[int, ...]) -> list[Any]:
    given: list[Any] = []
    for argument in old.signature.inputs:
        if not argument.is_tensor:
            given.append(case["flags"][argument.name] if argument.kind == "flag" else sizes.get(argument.name, 0))
        elif case["flags"].get(argument.name, True):
            shape = [size for dim in argument.dims for size in (leading if dim == LEADING else [evaluate(dim, sizes)])]
            given.append(TensorInfo(case["types"].get(argument.dtype, argument.dtype), tuple(shape), (), 0, 0))
        else:
            given.append(None)
    return given


def _fault(
    old: Interface, before: Sizes, new: Interface, given: list[Any], chosen: Mapping[str, str]
) -> tuple[str, bool] | None:
    """A reason, and whether it needs the call beside it."""
    try:
        after = Sizes(new.recipes, [*given, *new.signature.defaults[len(given) : -1]], chosen)
    except CallError as error:
        return f"a call is now refused: {error}", not str(error).startswith("argument")
    results = list(zip(old.signature.results, new.signature.results))
    for was, now in results:
        forms = [_form(sizes.dtype_of(one), sizes.shape_of(one)) for sizes, one in ((before, was), (after, now))]
        if forms[0] != forms[1]:
            return f"output '{was.name}': {forms[0]} -> {forms[1]}", True
    for argument, value in zip(old.signature.inputs, given):
        is_written = argument.slot in after.case.writes
        if value is not None and is_written != (argument.slot in before.case.writes):
            return f"argument '{argument.name}' is {'now' if is_written else 'no longer'} written in place", False
        for was, now in results:
            if (was.slot, argument.slot) in before.case.aliases and (now.slot, argument.slot) not in after.case.aliases:
                return f"output '{was.name}' can no longer be written over '{argument.name}' with out=", False
    return None


def _formulas(kernel: Interface) -> list[Any]:
    dims = [argument.dims for argument in kernel.signature.arguments]
    return [dims, *(requirement["test"] for case in kernel.cases for requirement in case["requires"])]


def _numbers_in(formula: Any) -> Iterator[int]:
    if type(formula) is int:
        yield formula
    elif isinstance(formula, list):
        for part in formula:
            yield from _numbers_in(part)


def _form(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _shown(old: Interface, given: list[Any], chosen: Mapping[str, str]) -> str:
    parts = [
        f"{argument.name}: {_form(value.dtype, value.shape)}" if argument.is_tensor else f"{argument.name}={value}"
        for argument, value in zip(old.signature.inputs, given)
        if value is not None and argument.kind not in ("float", "int")
    ]
    return ", ".join([*parts, *(f"{variable}={dtype}" for variable, dtype in chosen.items())])
