"""Choices between loads, as a `cat` makes. Where a whole vector comes from one tensor, they share their registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusecache.ir.dag import postorder
from fusecache.lower.values import Compute, Load, Test, Value

from .elements import Elements

# Each load, with the tests on the way to it and what they must give.
Alternatives: TypeAlias = list[tuple[Load, tuple[tuple[Value, bool], ...]]]


def selections(
    roots: Sequence[Value], elements: Elements, is_ready: Callable[[Value], bool]
) -> dict[Value, Alternatives]:
    """The outermost values that only choose between loads of one dtype."""
    found: dict[Value, Alternatives] = {}

    def ends(value: Value) -> bool:
        if is_ready(value):
            return True
        if isinstance(value, Compute) and (own := _alternatives(value)) and _is_plain(own, elements, is_ready):
            found[value] = own
        return value in found

    if elements.aligned and elements.axis is not None:
        postorder(roots, ends)
    return found


def _alternatives(value: Value, depth: int = 8) -> Alternatives:
    if isinstance(value, Load):
        return [(value, ())]
    if not depth or not isinstance(value, Compute) or value.op != "where" or not isinstance(value.args[0], Test):
        return []
    sides = [_alternatives(arg, depth - 1) for arg in value.args[1:]]
    ways = zip(sides, (True, False))
    return (
        [(load, ((value.args[0], holds), *path)) for side, holds in ways for load, path in side] if all(sides) else []
    )


def _is_plain(alternatives: Alternatives, elements: Elements, is_ready: Callable[[Value], bool]) -> bool:
    loads = [load for load, _ in alternatives]
    if any(is_ready(load) or len(load.reached(Load)) > 1 or elements.is_uniform(load) for load in loads):
        return False
    tests = (test for _, path in alternatives for test, _ in path)
    return len({load.buffer.dtype for load in loads}) == 1 and all(map(elements.is_uniform, tests))
