"""Which values of one pass over a resident row stay in registers for the later passes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusecache.codegen.sweep import Sweep
from fusecache.core.dtypes import I64
from fusecache.ir.dag import postorder
from fusecache.ir.ops import OPS
from fusecache.lower.values import Compute, Load, Position, Random, Reduction, Store, Value


def worth_keeping(sweep: Sweep, reductions: Iterable[Reduction], later: Sequence[Value]) -> list[Value]:
    """Those that took a costly op or arithmetic on positions, or that take the place of larger operands."""

    def is_ready(value: Value) -> bool:
        return value in sweep.held or sweep.chunks.axis not in value.axes

    def operands(values: Sequence[Value]) -> set[Value]:
        return {one for one in postorder(values, is_ready) if one in sweep.held and sweep.chunks.axis in one.axes}

    def needed_beside(kept: set[Value]) -> list[Value]:
        return postorder(later, lambda value: value in kept or (is_ready(value) and not isinstance(value, Store)))

    costly, smaller = set[Value](), set[Value]()
    for value in postorder([arg for reduction in reductions for arg in reduction.args], is_ready):
        if is_ready(value):
            continue
        is_costly = isinstance(value, (Random, Position)) or (isinstance(value, Compute) and OPS[value.op].costly)
        if is_costly or not costly.isdisjoint(value.inputs()):
            costly.add(value)
        elif len(own := operands([value])) > 2 and sum(map(_bytes, own)) > value.dtype.size:
            smaller.add(value)
    needed = needed_beside(kept := costly | smaller)
    if not operands([value for value in needed if value in smaller]).isdisjoint(needed):
        needed = needed_beside(kept := costly)
    return [value for value in needed if value in kept and value.dtype != I64 and not sweep.elements.is_uniform(value)]


def _bytes(value: Value) -> int:
    return value.buffer.dtype.size if isinstance(value, Load) else value.dtype.size
