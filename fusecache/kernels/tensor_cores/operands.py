"""An operand of a product: the dtype that tensor cores would take it in, and the way that it reaches them."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

from fusecache.core.dtypes import DTYPES, DType
from fusecache.ir.expr import Expr
from fusecache.lower.matrices import is_matrix
from fusecache.lower.patches import Packing, Patch, packing_of, patch_of
from fusecache.lower.tables import with_tables
from fusecache.lower.values import Compute, Literal, Load, Value

LINE_BYTES = 128  # of K, that a stage has of each row
_VECTOR_BITS = 128


class Route(enum.Enum):
    PLAIN = enum.auto()  # a matrix in memory
    COPIED = enum.auto()  # vectors of memory that each have an address of their own, as gathered rows do
    COMPUTED = enum.auto()  # through registers


class Selected(NamedTuple):
    """A load where all the conditions hold, and otherwise 0 or NaN."""

    load: Load
    conditions: tuple[Value, ...] = ()
    fill: float = 0


def exact_dtype(value: Value) -> DType:
    """The dtype that the value was read from or rounded to."""
    if isinstance(value, Load):
        return value.buffer.dtype
    if isinstance(value, Compute) and value.op == "where" and _is_fill(value.args[2]):
        return exact_dtype(value.args[1])
    return DTYPES.get(value.op.removeprefix("round_"), value.dtype) if isinstance(value, Compute) else value.dtype


def _is_fill(value: Value) -> bool:
    return isinstance(value, Literal) and repr(float(value.value)) in ("0.0", "nan")


def selected(value: Value) -> Selected | None:
    if isinstance(value, Load):
        return Selected(value)
    if not isinstance(value, Compute):
        return None
    if value.op.startswith("round_"):
        is_idle = exact_dtype(value.args[0]) == exact_dtype(value) and value.op != "round_f8e5m2"  # that one saturates
        return selected(value.args[0]) if is_idle else None
    if value.op != "where" or not (inner := selected(value.args[1])):
        return None
    fill = value.args[2]
    if not (isinstance(fill, Literal) and _is_fill(fill)):
        return None
    if inner.conditions and math.isnan(inner.fill) != math.isnan(fill.value):
        return None
    return Selected(inner.load, (value.args[0], *inner.conditions), fill.value)


class Operand(NamedTuple):
    value: Value
    outer: Expr  # the axis `m` or `n`
    k: Expr
    is_transposed: bool  # a plain one that is contiguous along `outer`

    @property
    def dtype(self) -> DType:
        return exact_dtype(self.value)

    @property
    def load(self) -> Load | None:
        """That of a plain operand."""
        return self.value if isinstance(self.value, Load) and is_matrix(self.value, self.outer, self.k) else None

    @property
    def packing(self) -> Packing | None:
        if self.load:
            return Packing(self.load, not self.is_transposed, 8 * self.dtype.size)
        return packing_of(self.value, self.outer, self.k)

    @property
    def route(self) -> Route:
        return _route(self)

    def patch(self, lines: int, width: int) -> Patch:
        return patch_of(_with_tables(self.value), self.outer, self.k, lines, width)

    def patch_shape(self, least_width: int, most_lines: int) -> tuple[int, int]:
        """The lines and the elements of K with which a thread's widest load is of 16 bytes, or as near as may be."""
        packing = self.packing
        assert packing is not None
        elements = 1 << (_VECTOR_BITS // packing.bits).bit_length() - 1  # `bits` is an average, and may be 6 or 12
        if packing.is_along_k:
            return 1, min(max(elements, least_width), 32)
        lines = elements // packing.depth
        return min(max(lines, 2), most_lines), max(packing.depth, least_width)

    @property
    def form(self) -> object:
        """What decides the geometry of a launch."""
        packing = self.packing
        return self.dtype, self.route, self.is_transposed, packing and packing[1:]


_with_tables = functools.lru_cache(maxsize=64)(with_tables)


@functools.lru_cache(maxsize=256)
def _route(operand: Operand) -> Route:
    if operand.load:
        return Route.PLAIN
    packing, bits = operand.packing, 8 * operand.dtype.size
    if not (packing and packing.is_along_k and packing.bits == bits and selected(operand.value)):
        return Route.COMPUTED
    (line,) = operand.patch(1, _VECTOR_BITS // bits).elements
    conditions = {one and (one.conditions, one.load.args) for one in map(selected, line)}
    return Route.COPIED if len(conditions) == 1 and None not in conditions else Route.COMPUTED
