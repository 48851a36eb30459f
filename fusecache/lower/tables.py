"""Look-ups by a few bits, as 4-bit codes need. Each lane of a warp works out one entry, and a shuffle reads it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusecache.core.chips import WARP
from fusecache.core.dtypes import F32, I64
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Var, lift

from .bit_fields import whole_range
from .collective import along
from .values import Compute, Lookup, Position, Value, looked_up

LANE = along("lane", lift(WARP))


def with_tables(root: Value) -> Value:
    keys: dict[Value, Value | None] = {}  # the one small integer that each value is a function of
    done: dict[Value, Value] = {}

    def tabulated(value: Value) -> Value:
        key = keys[value]
        if key is None or value.dtype != F32 or not any(map(_looks_up, postorder([value], key.__eq__))):
            return done[value]
        entries = 1 << (whole_range(key) or (0, 0))[1].bit_length()
        own = Compute(key.dtype, (Position(I64, (), (LANE % entries,)),), "cast")
        return Lookup(F32, (replaced(value, {key: own}), done[key]))

    for value in postorder([root]):
        inputs = [one for one in value.inputs() if one.axes]
        found = {keys[one] for one in inputs}
        if len(found) == 1 and None not in found and all(one.source for one in _varying(value)):
            keys[value], done[value] = found.pop(), _with_inputs(value, done)
            continue
        done[value] = _with_inputs(value, {one: tabulated(one) for one in inputs})
        low, high = whole_range(value) or (-1, 0)
        keys[value] = value if value.axes and value.dtype.kind == "int" and low >= 0 and high < WARP else None
    return tabulated(root)


def _varying(value: Value) -> list[Var]:
    return [variable for index in value.expressions() for variable in index.variables if variable.varies]


def _looks_up(value: Value) -> bool:
    return any(variable.source for variable in _varying(value))


def _with_inputs(value: Value, changed: Mapping[Value, Value]) -> Value:
    def own(old: Any) -> Any:
        if isinstance(old, Value):
            return changed.get(old, old)
        moved = {one: looked_up(changed[one.source], one.extent) for one in old.variables if one.source in changed}
        return old.substitute(moved) if moved else old

    return value.mapped(own)


def replaced(root: Value, changed: Mapping[Value, Value]) -> Value:
    done = dict(changed)
    for value in postorder([root], changed.__contains__):
        if value not in done:
            done[value] = _with_inputs(value, done)
    return done[root]
