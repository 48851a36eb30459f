"""Integers that are a few bits of a loaded word, as packed weights are, and what can be known about small integers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from fusecache.core.dtypes import BOOL
from fusecache.ir.graph import integer_range

from .values import Compute, Literal, Load, Position, Value, simplified

_EXACT_UP_TO = {"round_bf16": 256, "round_f16": 2048}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    "maximum": max,
    "minimum": min,
    "cast": int,
}


class BitField(NamedTuple):
    load: Load
    shift: int
    width: int
    is_signed: bool


def constant_of(value: Value) -> int | None:
    is_whole = isinstance(value, Literal) and float(value.value).is_integer()
    return int(value.value) if isinstance(value, Literal) and is_whole else None


def folded(value: Value) -> Value:
    """Works out integers whose operands are all constants, as the shift of one element of a packed word is."""
    if isinstance(value, Position) and (position := value.index[0].constant) is not None:
        return Literal(value.dtype, (), position)
    if not isinstance(value, Compute) or value.op not in _ON_INTEGERS or value.dtype.is_float:
        return simplified(value)
    if not all(isinstance(arg, Literal) and not arg.dtype.is_float for arg in value.args):
        return simplified(value)
    result, (low, high) = _ON_INTEGERS[value.op](*map(constant_of, value.args)), integer_range(value.dtype)
    if value.dtype == BOOL:
        return Literal(BOOL, (), bool(result))
    return Literal(value.dtype, (), result) if low <= result <= high else value


@functools.lru_cache(maxsize=1 << 12)
def bit_field(value: Value) -> BitField | None:
    if value.dtype.kind != "int":
        return None
    bits, is_signed = 8 * value.dtype.size, integer_range(value.dtype)[0] < 0
    if isinstance(value, Load):
        return BitField(value, 0, bits, is_signed)
    if not isinstance(value, Compute):
        return None
    args = sorted(value.args, key=lambda arg: isinstance(arg, Literal)) if value.op == "bitwise_and" else value.args
    if value.op not in ("cast", "bitwise_and", "bitwise_right_shift") or not (field := bit_field(args[0])):
        return None
    if value.op == "cast":
        if field.width >= bits:
            return field._replace(width=bits, is_signed=is_signed)
        return field if is_signed or not field.is_signed else None
    if (number := constant_of(args[1])) is None or number < 0:
        return None
    if value.op == "bitwise_right_shift":
        return field._replace(shift=field.shift + number, width=field.width - number) if number < field.width else None
    is_mask = number > 0 and number & (number + 1) == 0
    if not is_mask or (field.is_signed and number.bit_length() > field.width):
        return None
    return field._replace(width=min(field.width, number.bit_length()), is_signed=False)


@functools.lru_cache(maxsize=1 << 12)
def whole_range(value: Value) -> tuple[int, int] | None:
    """The least and the greatest, if it is always a whole number. A float counts only where it is exact."""
    if (number := constant_of(value)) is not None:
        return number, number
    limits = (-(1 << 24), 1 << 24) if value.dtype.is_float else integer_range(value.dtype)
    found = _from_operands(value) if isinstance(value, Compute) else None
    if found and limits[0] <= found[0] and found[1] <= limits[1]:
        return found
    return None if value.dtype.is_float else limits


def _from_operands(value: Compute) -> tuple[int, int] | None:
    if value.op not in ("where", "cast", "add", "sub", "bitwise_and", "bitwise_right_shift", *_EXACT_UP_TO):
        return None
    ranges = [one for arg in value.args[value.op == "where" :] if (one := whole_range(arg))]
    if len(ranges) < len(value.args) - (value.op == "where"):
        return None
    (low, high), (other_low, other_high) = ranges[0], ranges[-1]
    if value.op in _EXACT_UP_TO:
        return (low, high) if max(-low, high) <= _EXACT_UP_TO[value.op] else None
    if value.op == "add":
        return low + other_low, high + other_high
    if value.op == "sub":
        return low - other_high, high - other_low
    if value.op == "bitwise_and":
        return min(((0, one[1]) for one in ranges if one[0] >= 0), default=None)
    if value.op == "bitwise_right_shift":
        return (0, high >> min(other_low, 64)) if min(low, other_low) >= 0 else None
    return min(low, other_low), max(high, other_high)
