"""Finds the values whose last bit can show in a result. The others may take the hardware's faster approximations."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fusecache.core.dtypes import F32
from fusecache.ir.dag import postorder
from fusecache.ir.ops import OPS
from fusecache.lower.values import Compute, Literal, Reduction, Store, Value

# They are inexact themselves, and have no edge of their domain that an operand's last bit could cross.
_SMOOTH_OPS = frozenset(("exp", "exp2", "exp_of_negative", "sigmoid", "tanh", "erf"))


class Precision:
    def __init__(self) -> None:
        self._deciding: set[Value] = set()  # a comparison or a rounding to an integer depends on them
        self._showing: set[Value] = set()  # they reach a wide result through exact steps alone
        self._not_factors: set[Value] = set()  # something other than a multiplication reads them

    def analyse(self, roots: Iterable[Value]) -> None:
        for value in reversed(postorder(roots)):
            op = value.op if isinstance(value, Compute) else ""
            if op != "mul":
                self._not_factors.update(value.args)
            if op.startswith("round_"):
                continue  # a narrow float hides two ulps of f32
            if value in self._deciding or _decides(value):
                self._deciding.update(value.args)
            if isinstance(value, Store):
                shows = not value.buffer.dtype.is_narrow
            else:
                is_sum = isinstance(value, Reduction) and value.monoid == "exp_sum"
                shows = value in self._showing and op not in _SMOOTH_OPS and not is_sum
            if shows:
                self._showing.update(value.args)

    def may_approximate(self, value: Value) -> bool:
        return value.dtype == F32 and value not in self._deciding and value not in self._showing

    def is_only_a_factor(self, value: Value) -> bool:
        """The accuracy rule allows a multiplication twice the error that it makes, so its factor may err more."""
        return value not in self._not_factors


def _decides(value: Value) -> bool:
    tests_for_infinity = any(isinstance(arg, Literal) and math.isinf(arg.value) for arg in value.args)
    return isinstance(value, Compute) and OPS[value.op].steps and not tests_for_infinity
