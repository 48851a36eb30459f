"""Arithmetic as data. A bundle holds no code for the host, so guards, grids and parameters are small trees.

A formula is a number, a name to look up, or `[operator, operand, ...]`.
"""

from __future__ import annotations

import functools
import importlib
import math
import operator
import struct
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .dtypes import DTYPES
from .errors import too_new

Formula: TypeAlias = "bool | int | float | str | Sequence[Any]"

# Two names that formulas use beside those of a spec: the product of the leading dims, and the size of the GPU.
LEADING, MULTIPROCESSORS = "...", "gpu.multiprocessors"
# Halfway from the largest f32 to 2^128: a double from here on rounds to infinity.
F32_OVERFLOW = 2.0**128 - 2.0**103
_MAX_PARTS = 20_000  # of one formula; with the limit on constants, this bounds the size of any value
_MAX_DEPTH = 300  # evaluating recurses
_WORTH_SHARING = 300  # characters of a formula's repr


def _shift(divisor: int) -> int:
    return (divisor - 1).bit_length() if divisor > 0 else 0


def _magic(divisor: int) -> int:
    """The m for which `(umulhi(n, m) + n) >> _shift(divisor)` is `n // divisor` for all n below 2^31."""
    return (((1 << _shift(divisor)) - divisor) << 32) // divisor + 1 if divisor > 0 else 0


def _power(base: float, exponent: float) -> float:
    if isinstance(base, int) and isinstance(exponent, int):
        if exponent < 0:
            raise ValueError("an integer to a negative integer power")
        return wrap_int(pow(base, exponent, 1 << 64))
    return math.pow(base, exponent)


def wrap_int(value: int, bits: int = 64) -> int:
    """`value` as a two's-complement integer."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def _round_float(value: float, fraction_bits: int, lowest_exponent: int, largest: float) -> float:
    """The nearest number of a narrow float format, with ties to even. As in PyTorch, it is rounded to f32 first."""
    if not abs(value) < F32_OVERFLOW:
        return value * math.inf
    (single,) = struct.unpack("f", struct.pack("f", value))
    spacing = 2.0 ** (max(math.frexp(single)[1] - 1, lowest_exponent) - fraction_bits)
    nearest = round(abs(single) / spacing) * spacing
    return math.copysign(nearest if nearest <= largest else math.inf, single)


def _round_float_in_range(value: float, *format: Any) -> float:
    nearest = _round_float(value, *format)
    return nearest if 0 < abs(nearest) < math.inf else value


def _in_range(value: float, lowest: int, highest: int) -> float:
    if not lowest <= value <= highest:
        raise ValueError(f"{value} does not fit in the tensor's dtype, whose largest value is {highest}")
    return value


OPERATORS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms[1:], terms[0]),
    "mul": lambda *factors: math.prod(factors),
    # Sizes divide by zero only where a tensor is empty and the result is unused.
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else a,
    "pow2ceil": lambda size: 1 << _shift(size),
    "magic": _magic,
    "shift": _shift,
    "all": lambda *tests: all(tests),
    "any": lambda *tests: any(tests),
    "not": operator.not_,
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    "int": int,
    "bool": bool,
    "round": lambda number: round(number),
    "round_float": _round_float,
    "round_float_in_range": _round_float_in_range,
    "in_range": _in_range,
    "pow": _power,
    "remainder": operator.mod,
    "lshift": lambda a, b: wrap_int(a << min(b, 64)),
    "and": operator.and_,
    "or": operator.or_,
    "inf": lambda: math.inf,
    "nan": lambda: math.nan,
    **{
        name: getattr(operator, name)
        for name in ("sub", "neg", "truediv", "floordiv", "xor", "invert", "rshift", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{
        name: getattr(math, name)
        for name in ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "erf")
    },
    "floor": math.floor,
    "ceil": math.ceil,
}
_OF_TWO_OPERANDS = OPERATORS | {"add": operator.add, "mul": operator.mul}


def check(formula: Formula) -> Formula:
    """Returns a formula from a bundle, once it is known to be safe to evaluate."""
    pending, parts = [(formula, 0)], 0
    while pending:
        part, depth = pending.pop()
        parts += 1
        if parts > _MAX_PARTS or depth > _MAX_DEPTH:
            raise ValueError("a formula is too long or too deep")
        if isinstance(part, (list, tuple)):
            if part[0] not in OPERATORS and part[0] != "if":
                raise too_new("operator", part[0])
            pending += [(operand, depth + 1) for operand in part[1:]]
        elif not isinstance(part, (str, float)) and abs(part) > 2**128:  # type: ignore[arg-type]
            raise ValueError("a formula has a number that is too large")
    return formula


class _Shared(list[Any]):
    """A long part of formulas, which remembers its last value."""

    def __init__(self, parts: list[Any]) -> None:
        super().__init__(parts)
        self._plain = parts  # which `evaluate` walks, where it would call this
        self.names: set[str] = set().union(*(one.names if type(one) is _Shared else names_in(one) for one in parts[1:]))
        self._last: tuple[Any, Any] = (None, None)

    def __call__(self, names: Mapping[str, Any]) -> Any:
        given, last = list(map(names.get, self.names)), self._last
        if given != last[0]:
            self._last = last = given, evaluate(self._plain, names)
        return last[1]


_shared: weakref.WeakValueDictionary[str, _Shared] = weakref.WeakValueDictionary()


def with_shared_parts(formula: Formula) -> Formula:
    """The same formula of integers, with each long part evaluated once. A fitted tile repeats some by the hundred."""
    if not isinstance(formula, (list, tuple)) or len(text := repr(formula)) < _WORTH_SHARING:
        return formula
    if (known := _shared.get(text)) is None:
        known = _shared[text] = _Shared([formula[0], *map(with_shared_parts, formula[1:])])
    return known


def walk(formula: Formula, names: Mapping[str, Any]) -> Any:
    """The formula's value. `evaluate` is this, or the same in C where that is built."""
    if isinstance(formula, str):
        return names[formula]
    if type(formula) is _Shared:
        return formula(names)
    if isinstance(formula, (int, float)):
        return formula
    if len(formula) == 3:  # the usual case, kept quick because every call with a new shape evaluates dozens
        left, right = formula[1], formula[2]
        left = names[left] if type(left) is str else walk(left, names)
        right = right if type(right) is int else walk(right, names)
        return _OF_TWO_OPERANDS[formula[0]](left, right)
    if formula[0] == "if":
        return walk(formula[2] if walk(formula[1], names) else formula[3], names)
    return OPERATORS[formula[0]](*[walk(operand, names) for operand in formula[1:]])


def _fastest_walk() -> Callable[[Formula, Mapping[str, Any]], Any]:
    try:
        return functools.partial(importlib.import_module("._formula", __package__).walk, OPERATORS)
    except (ImportError, AttributeError):  # the second from an extension that another version left
        return walk


evaluate = _fastest_walk()


def all_hold(guards: Iterable[Formula], names: Mapping[str, Any]) -> bool:
    for guard in guards:  # noqa: SIM110 - for a few guards, a generator costs more than they do
        if not evaluate(guard, names):
            return False
    return True


def names_in(formula: Formula) -> set[str]:
    if isinstance(formula, str):
        return {formula}
    if isinstance(formula, (int, float)):
        return set()
    return {name for operand in formula[1:] for name in names_in(operand)}


def convert_number(value: Any, dtype: str) -> Any:
    """A Python number as a C cast to `dtype` would leave it, short of rounding."""
    if dtype == "bool":
        return bool(value)
    if DTYPES[dtype].is_float:
        return math.copysign(math.inf, value) if dtype == "f32" and abs(value) >= F32_OVERFLOW else float(value)
    return int(value) % 256 if dtype == "u8" else wrap_int(int(value), 8 * DTYPES[dtype].size)
