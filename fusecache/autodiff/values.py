"""Arithmetic on nodes with Python's operators, for writing derivatives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TypeAlias

from fusecache.core.dtypes import BOOL
from fusecache.ir import graph
from fusecache.ir.graph import Constant, Node
from fusecache.ir.ops import OPS


def _operator(op: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: apply(op, other, self) if is_reflected else apply(op, self, other)


class Value:
    """Operands have one dtype, and one shape or no dims."""

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __sub__, __mul__, __truediv__ = _operator("add"), _operator("sub"), _operator("mul"), _operator("div")
    __radd__, __rsub__, __rmul__ = _operator("add", True), _operator("sub", True), _operator("mul", True)
    __lt__, __gt__, __ge__ = _operator("lt"), _operator("gt"), _operator("ge")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    equals = _operator("eq")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("logical_not", self)


Operand: TypeAlias = Value | float


def is_constant(node: Node, number: float) -> bool:
    return isinstance(node, Constant) and node.value == number


def _nodes(*operands: Operand) -> list[Node]:
    dtype = next(one.node.dtype for one in operands if isinstance(one, Value))
    return [one.node if isinstance(one, Value) else graph.constant(one, dtype) for one in operands]


def apply(op: str, *operands: Operand) -> Value:
    args = _nodes(*operands)
    if op == "mul" and any(is_constant(arg, 1) for arg in args):
        return Value(args[is_constant(args[0], 1)])
    return Value(graph.elementwise(op, *args, dtype=BOOL if OPS[op].typing == "test" else None))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return Value(graph.elementwise("where", condition.node, *_nodes(a, b)))


def added(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)
