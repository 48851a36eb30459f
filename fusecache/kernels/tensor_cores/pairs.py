"""Turns a patch's elements into the words that tensor cores take.

Where the steps of an element are exact in 16 bits but for the last, two elements take each step together. The result
has the same bits as one that is computed in f32 and then rounded, for under half the instructions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusecache.codegen.scope import Scope
from fusecache.core.dtypes import BF16, F32, DType
from fusecache.ir.graph import integer_range
from fusecache.lower.bit_fields import BitField, bit_field, whole_range
from fusecache.lower.tables import replaced
from fusecache.lower.values import Compute, Literal, Load, Value

_PAIRED_OPS = ("add", "sub", "mul")


class Bits(NamedTuple):
    """Where a load is held."""

    word: str
    shift: int


class Words:
    def __init__(self, scope: Scope, dtype: DType, held: Mapping[Load, Bits]) -> None:
        self._scope, self._dtype, self._held = scope, dtype, held
        self._bias = 128 if dtype == BF16 else 1024  # from which on its numbers are 1 apart, up to twice that
        self._known: dict[tuple[Value, Value], str] = {}

    def of(self, elements: Sequence[Value]) -> str:
        """For as many elements as a word has."""
        places = [
            self._held.get(one) if isinstance(one, Load) and one.buffer.dtype == self._dtype else None
            for one in elements
        ]
        if places[0] and places == [Bits(places[0].word, 32 // len(elements) * n) for n in range(len(elements))]:
            return places[0].word
        if len(elements) == 2:
            return self._rounded(*elements)
        return f"fc::word_of_bytes<{self._dtype.name}>({', '.join(self._scope.value(one).text for one in elements)})"

    def _rounded(self, a: Value, b: Value) -> str:
        while all(_op(one) == f"round_{self._dtype.name}" for one in (a, b)):
            a, b = a.args[0], b.args[0]
        if (a, b) not in self._known:
            text = self._paired(a, b)
            text = (
                text
                or f"fc::to_narrow_pair<{self._dtype.name}>({self._scope.value(a).text}, {self._scope.value(b).text})"
            )
            self._known[a, b] = self._scope.declare("u32", "pair", text)
        return self._known[a, b]

    def _paired(self, a: Value, b: Value) -> str:
        type = self._dtype.name
        if (
            isinstance(a, Load)
            and isinstance(b, Load)
            and a.buffer.dtype == b.buffer.dtype
            and {a, b} <= self._held.keys()
        ):
            (low, low_bit), (high, high_bit), source = self._held[a], self._held[b], a.buffer.dtype
            if source == self._dtype:
                return f"fc::pair_of<{low_bit // 8}, {high_bit // 8}>({low}, {high})"
            if source.is_narrow and source.size == 1:
                return f"fc::widened_pair<{type}, {source.name}, {low_bit // 8}, {high_bit // 8}>({low}, {high})"
        if text := self._from_fields(a, b):
            return text
        if _op(a) != _op(b) or a == b:
            return ""
        if _op(a) in _PAIRED_OPS and a.dtype == F32 and all(map(self._is_exact, (*a.args, *b.args))):
            return f"fc::pair_{_op(a)}<{type}>({', '.join(map(self._rounded, a.args, b.args))})"
        if _op(a) == "where" and a.args[0] == b.args[0]:
            return (
                f"{self._scope.value(a.args[0]).within(0)} ? {' : '.join(map(self._rounded, a.args[1:], b.args[1:]))}"
            )
        return ""

    def _is_exact(self, value: Value) -> bool:
        if isinstance(value, Literal):
            return _fits(value.value, self._bias)
        if isinstance(value, Load):
            return value.buffer.dtype == self._dtype or (value.buffer.dtype.is_narrow and value.buffer.dtype.size == 1)
        if _op(value) == "where":
            return all(map(self._is_exact, value.args[1:]))
        return _op(value) == f"round_{self._dtype.name}" or self._is_small(whole_range(value))

    def _is_small(self, limits: tuple[int, int] | None) -> bool:
        return limits is not None and max(-limits[0], limits[1]) <= 2 * self._bias

    def _from_fields(self, a: Value, b: Value) -> str:
        """For whole numbers that are a few bits plus something, such as a zero point: (bias + bits) - (bias - that)."""
        terms = [self._field_term(one) for one in (a, b)]
        fields = [field for term in terms if term is not None and (field := bit_field(term))]
        if len(fields) < 2 or fields[0].width != fields[1].width or a == b:
            return ""
        bias = Literal(F32, (), float(self._bias))
        rests = [replaced(one, {term: Literal(term.dtype, (), 0)}) for one, term in zip((a, b), terms) if term]
        offsets = [Compute(F32, (bias, rest), "sub") for rest in rests]
        if not all(self._is_small(whole_range(one)) for one in (a, b, *offsets)):
            return ""
        places = [self._held[field.load] for field in fields]
        bits = ", ".join(str(place.shift + field.shift) for place, field in zip(places, fields))
        biased = f"fc::biased_pair<{self._dtype.name}, {fields[0].width}, {bits}>({places[0].word}, {places[1].word})"
        both = ", ".join(self._scope.value(one).text for one in offsets)
        return f"fc::pair_sub<{self._dtype.name}>({biased}, fc::to_narrow_pair<{self._dtype.name}>({both}))"

    def _field_term(self, value: Value) -> Value | None:
        """The bits that the value is a sum of, if they are its first term and appear in no other."""
        others: list[Value] = []
        while not self._is_usable(bit_field(value)):
            if _op(value) not in ("add", "sub", "cast", "round_bf16", "round_f16") or not _keeps_its_value(value):
                return None
            others += value.args[1:]
            value = value.args[0]
        return None if any(value in one.reached(Value) for one in others) else value

    def _is_usable(self, field: BitField | None) -> bool:
        if field is None or field.is_signed or field.load not in self._held or 1 << field.width > self._bias:
            return False
        return (self._held[field.load].shift + field.shift) // 8 * 8 + field.width <= 32


def _op(value: Value) -> str:
    return value.op if isinstance(value, Compute) else ""


def _keeps_its_value(value: Value) -> bool:
    """Whether this step surely neither wraps around nor rounds."""
    limits = whole_range(value)
    return limits is not None and (value.dtype.is_float or limits != integer_range(value.dtype))


def _fits(number: float, bias: int) -> bool:
    """Whether it is a float of no more digits than the 16-bit one of this bias has, and far from its limits."""
    return number == 0 or (2**-14 <= abs(number) < 2**15 and (math.frexp(number)[0] * 2 * bias).is_integer())
