"""Which values each call of a bound model reads and makes. It is the same for all sizes, so `bind` works it out once.

Each value that depends on the model's inputs has a number, and a `ModelPlan` gives each number a layout and a place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ...core.formula import Formula
from ..bundle.calls import Operand, Stage
from ..bundle.signature import Signature
from ..cuda.interface import Driver
from . import native
from .plan import Plan, picker

# The first two numbers: address 0, from which a weight's address is an offset, and the kernels' own workspace.
ORIGIN, SCRATCH = 0, 1


class Fixed(NamedTuple):
    """An argument that `bind` has settled."""

    given: Any  # a `TensorInfo`, a number or None
    address: int = 0


class Callee(NamedTuple):
    name: str
    signature: Signature
    plan_for: Callable[[Driver, int, list[Any]], Plan]


class Call(NamedTuple):
    """A call that depends on the model's inputs."""

    callee: Callee
    fixed: list[Fixed | None]  # for each input of the kernel
    kind: int  # the same for calls whose kernels and `fixed` are alike but for addresses
    pick_varying: Callable[[list[Any]], Sequence[Any]]  # takes the other inputs from a list that is by number
    values: list[tuple[int, int]]  # for each of the kernel's slots, a value's number and an offset from its address
    last_reads: list[int]  # the values that no later call needs


class Wiring:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.count = 2  # of values
        # The number of each value, by where it comes from.
        self.inputs: dict[str, int] = {}
        self.items: dict[str, dict[int, int]] = {}  # along an input's first dim
        self.sizes: dict[str, tuple[Formula, int]] = {}  # by the formula's text, since a list is no key
        self.results: dict[int, int] = {}
        self._kinds: dict[Hashable, int] = {}

    def add(self, callee: Callee, operands: Sequence[Operand], fixed: list[Fixed | None], stage: Stage) -> None:
        values = [(ORIGIN, one.address) if one else (self._number(operand), 0) for operand, one in zip(operands, fixed)]
        varying = [number for number, _ in values if number != ORIGIN]
        made = [self._new_number() for _ in callee.signature.results]
        self.results.update(zip(stage.results, made))
        saved = made[len(stage.results) :]  # for a backward pass, which a model does not have
        values += [(number, 0) for number in (*made, SCRATCH)]
        # As text, since -0.0 == 0.0.
        kind = self._kinds.setdefault((callee.name, repr([one and one.given for one in fixed])), len(self._kinds))
        last_reads = saved + [self.results[result] for result in stage.last_reads]
        self.calls.append(Call(callee, fixed, kind, picker(varying), values, last_reads))

    @functools.cached_property
    def table(self) -> bytes:
        """For the C launch path, once every call has been added."""
        return native.table_of([call.values for call in self.calls])

    def _new_number(self) -> int:
        self.count += 1
        return self.count - 1

    def _number(self, operand: Operand) -> int:
        if operand.kind == "result":
            return self.results[operand.key]
        if operand.kind == "size":
            if (text := repr(operand.key)) not in self.sizes:
                self.sizes[text] = operand.key, self._new_number()
            return self.sizes[text][1]
        known: dict[Any, int] = self.inputs if operand.item is None else self.items.setdefault(operand.key, {})
        if (key := operand.key if operand.item is None else operand.item) not in known:
            known[key] = self._new_number()
        return known[key]
