"""Where a variant's buffers lie. A buffer takes the place of one that no later launch reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusecache.core.formula import Formula, names_in
from fusecache.ir.expr import Expr, product
from fusecache.ir.graph import Buffer
from fusecache.lower import Segmentation
from fusecache.lower.values import Load, values_of

from .steps import Choice, Step


class Workspace(NamedTuple):
    slots: dict[str, Formula]  # the bytes of each, under the name of its first buffer
    slot_of: dict[str, str]  # by the names of the buffers
    is_used: dict[str, Formula]  # for scratch that only some of a step's choices need


@dataclass
class _Slot:
    name: str
    buffers: list[Buffer]
    first_step: int
    last_step: int


def _bytes(buffer: Buffer) -> Expr:
    return product(buffer.shape) * buffer.dtype.size


def passed(choice: Choice) -> set[str]:
    """The names of the tensors and buffers that a launch gets."""
    return {one[1] for one in choice.code.launch["parameters"] if one[0] in ("pointer", "tensor_map")}


def workspace_of(
    segmentation: Segmentation,
    steps: Sequence[Step],
    is_needed: Mapping[str, Formula] | None = None,
    elsewhere: Container[str] = (),
) -> Workspace:
    """`is_needed` is for the buffers of launches that a call may skip. Those `elsewhere` take no room."""
    first = {fill.buffer.name: -1 for fill in segmentation.fills}  # the steps between which each buffer lives
    last: dict[str, int] = {}
    is_used: dict[str, Formula] = {}
    for number, (segment, step) in enumerate(zip(segmentation.segments, steps)):
        stores = [store for nest in segment.nests for store in nest.stores]
        accessed = {store.buffer.name for store in stores} | {load.buffer.name for load in values_of(stores, Load)}
        scratch = {buffer.name for buffer in segment.scratch}
        is_used |= {name: _is_used(name, step.choices) for name in scratch}
        for name in accessed | scratch:
            first.setdefault(name, number)
            last[name] = number
    for name, needed in (is_needed or {}).items():
        is_used[name] = ("all", needed, is_used.get(name, True))
    buffers = (one for one in segmentation.workspace if one.name not in elsewhere)
    lives = [_Slot(one.name, [one], first[one.name], last[one.name]) for one in buffers]

    def follows_alike(slot: _Slot, life: _Slot) -> bool:
        old, new = slot.buffers[-1], life.buffers[0]
        if slot.last_step == life.first_step > first[old.name]:
            return _overwrites(segmentation, new, old)
        return slot.last_step < life.first_step and _bytes(old) == _bytes(new)

    # Buffers of one size share first, since it is not known here which of two other sizes is the larger.
    slots = _merged(_merged(lives, follows_alike), lambda slot, life: slot.last_step < life.first_step)

    def size_of(slot: _Slot) -> Formula:
        sizes = list(dict.fromkeys(where_used(is_used, one, _bytes(one).formula()) for one in slot.buffers))
        return ("max", *sizes) if len(sizes) > 1 else sizes[0]

    slot_of = {buffer.name: slot.name for slot in slots for buffer in slot.buffers}
    return Workspace({slot.name: size_of(slot) for slot in slots}, slot_of, is_used)


def _merged(lives: Sequence[_Slot], follows: Callable[[_Slot, _Slot], bool]) -> list[_Slot]:
    slots: list[_Slot] = []
    for life in sorted(lives, key=lambda life: life.first_step):
        if slot := max((slot for slot in slots if follows(slot, life)), key=lambda slot: slot.last_step, default=None):
            slot.buffers += life.buffers
            slot.last_step = life.last_step
        else:
            slots.append(life)
    return slots


def where_used(is_used: dict[str, Formula], buffer: Buffer, amount: Formula) -> Formula:
    condition = is_used.get(buffer.name, True)
    return amount if condition is True else ("if", condition, amount, 0) if condition else 0


def _overwrites(segmentation: Segmentation, new: Buffer, old: Buffer) -> bool:
    """Whether the launch that reads `old` last may write `new` over it, as each layer does to a residual stream."""
    is_scratch = any({new, old} & set(segment.scratch) for segment in segmentation.segments)
    return (new.shape, new.dtype) == (old.shape, old.dtype) and not is_scratch and segmentation.allows_alias(new, old)


def _is_used(name: str, choices: Sequence[Choice]) -> Formula:
    """Whether the choice that a call gets needs the buffer. With a negative stride, guards alone do not tell."""
    if all(name in passed(choice) for choice in choices):
        return True
    used: Formula = True
    for choice in reversed(choices):
        needs = name in passed(choice)
        used = needs if not choice.guards else used if used is needs else ("if", ("all", *choice.guards), needs, used)
    strides = sorted(one for one in names_in(used) if ".stride" in one)
    return ("any", used, *(("lt", stride, 0) for stride in strides)) if strides else used
