"""Finds keys and values that can stay fp8 until they meet the tensor cores, and so need half the shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from fusecache.codegen.scope import Code, Scope
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Expr
from fusecache.lower.values import Compute, Value

from ..tensor_cores.operands import Operand, Route, selected


def raw_cache(operands: Sequence[Operand], batch: Expr) -> list[Operand]:
    """Their fp8 elements, if each operand is a function of one of those and of what a whole batch shares. Else none."""

    def is_shared(value: Value) -> bool:
        return value.axes <= batch.variables

    def is_leaf(value: Value) -> bool:
        return is_shared(value) or not isinstance(value, Compute) or bool(selected(value))

    found = []
    for operand in operands:
        leaves = [one for one in postorder([operand.value], is_leaf) if is_leaf(one) and not is_shared(one)]
        raw = operand._replace(value=leaves[0]) if len(leaves) == 1 else operand
        if not (raw.dtype.is_float and raw.dtype.size == 1 and raw.route is not Route.COMPUTED):
            return []
        found.append(raw)
    return found if len({one.dtype for one in found}) == 1 else []


def write_widen(scope: Scope, operand: Operand, raw: Operand) -> str:
    """Declares the function from an element to the operand, and gives its name. Its caller does the rounding."""
    name, value = scope.context.name("widen"), operand.value
    if isinstance(value, Compute) and value.op == f"round_{operand.dtype.name}":
        value = value.args[0]
    inner = scope.child(dict.fromkeys(raw.value.axes - scope.axes.keys(), ""))
    inner.known[raw.value] = Code("element")
    with scope.block(f"const auto {name} = [&](f32 element)", inner, trailer=";"):
        inner.emit(f"return {inner.value(value).text};")
    return name
