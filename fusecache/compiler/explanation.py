"""A plan in words, for `fusecache explain`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fusecache.core.formula import Formula, evaluate
from fusecache.core.gradients import GRADIENT
from fusecache.ir.definition import Case, KernelDefinition
from fusecache.ir.expr import Expr, Shape
from fusecache.ir.graph import Buffer
from fusecache.lower.nests import Nest
from fusecache.lower.traffic import bytes_of, reads_and_writes
from fusecache.lower.values import Load, extent_of, values_of

from .planning.dispatch import dispatched
from .planning.planner import CasePlan, Variant
from .planning.steps import Choice
from .planning.workspace import passed, workspace_of

_LONGEST_SIZE = 32  # in characters
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SYMBOLS = {**_COMPARISONS, "add": "+", "mul": "*", "div": "//", "mod": "%", "all": "and"}


class _Sizes:
    """Shows sizes, with a short name for each that takes a long formula."""

    def __init__(self) -> None:
        self.names: dict[Expr, str] = {}

    def one(self, size: Expr) -> str:
        return str(size) if len(str(size)) <= _LONGEST_SIZE else self.names.setdefault(size, f"s{len(self.names) + 1}")

    def shape(self, shape: Shape) -> str:
        return f"[{', '.join(map(self.one, shape))}]"


def segments(case: CasePlan) -> Iterator[str]:
    """Each variant's launches, and why there are so many."""
    for variant in case.variants:
        sizes = _Sizes()
        yield _heading(variant)
        yield from (f"  first a memset fills `{fill.buffer.name}`" for fill in variant.segmentation.fills)
        for number, segment in enumerate(variant.segmentation.segments, 1):
            for nest in segment.nests:
                reads = _names(load.buffer for load in values_of(nest.stores, Load))
                writes = _names(store.buffer for store in nest.stores)
                yield f"  launch {number}: {_loops(nest, sizes)}; reads {reads}; writes {writes}"
        for buffer, reason in variant.segmentation.workspace.items():
            yield f"  `{buffer.name}: {buffer.dtype}{sizes.shape(buffer.shape)}` goes through memory, because {reason}"
        yield from (f"  {note}" for note in variant.segmentation.notes)
        if sizes.names:
            yield f"  the call's sizes decide {', '.join(sizes.names.values())}: see --size"


def kept(spec: KernelDefinition, case: Case) -> Iterator[str]:
    """What a derived backward needs of the forward call."""
    if spec.is_derived_backward:
        own = (one for one in case.program.inputs if not one.name.startswith(GRADIENT))
        shown = ", ".join(f"`{one.name}: {one.dtype}{_Sizes().shape(one.shape)}`" for one in own)
        yield f"keeps from the forward call: {shown or 'no tensor'}"
        yield from (f"`{name}` is `{source}`, and takes no work" for name, source in spec.same_gradients.items())


def schedules(case: CasePlan) -> Iterator[str]:
    for variant in case.variants:
        yield _heading(variant)
        for number, step in enumerate(variant.steps, 1):
            yield f"  launch {number}, the first that fits:"
            yield from (f"    {_label(choice)}{_condition(choice.suits)}" for choice in step.choices)


def launches(case: CasePlan, names: Mapping[str, int]) -> Iterator[str]:
    """What one call does, in order. `names` are those of its formulas."""
    variant, choices = dispatched(case, names)
    slots, _, is_used = workspace_of(variant.segmentation, variant.steps)
    used = (buffer for buffer in variant.segmentation.workspace if evaluate(is_used.get(buffer.name, True), names))
    workspace = {buffer: bytes_of(buffer, names) for buffer in used}
    yield f"variant: {variant.label}"
    yield f"workspace: {_size(sum(evaluate(size, names) for size in slots.values()))}"
    for fill in variant.segmentation.fills:
        if workspace.get(fill.buffer):
            yield f"first a memset fills `{fill.buffer.name}`, {_size(workspace[fill.buffer])}"
    running = [
        pair for pair in zip(variant.segmentation.segments, choices) if evaluate(pair[1].code.launch["grid"], names)
    ]
    for number, (segment, choice) in enumerate(running, 1):
        launch, (reads, writes) = choice.code.launch, reads_and_writes(segment, names)
        own = {buffer: size for buffer, size in workspace.items() if buffer.name in passed(choice) and size}
        yield f"{number}. {_label(choice)}"
        yield f"   grid:      {_geometry(launch, names)}"
        yield f"   reads:     {_amount(reads)}"
        yield f"   writes:    {_amount(writes)}"
        yield f"   workspace: {_amount(own)}"


def _geometry(launch: Mapping[str, Any], names: Mapping[str, int]) -> str:
    width, height = (evaluate(side, names) for side in launch["block"])
    blocks, cluster, shared = (evaluate(launch.get(key, 0), names) for key in ("grid", "cluster", "shared"))
    parts = [
        f"{blocks} {'block' if blocks == 1 else 'blocks'} of {width if height == 1 else f'{width} x {height}'} threads"
    ]
    if cluster > 1:
        parts.append(f"in clusters of {cluster}")
    if shared:
        parts.append(f"{_size(shared)} of dynamic shared memory")
    return ", ".join(parts)


def _size(count: int) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= pair[1])
    return f"{count / scale:.1f} {unit}" if scale else f"{count} B"


def _amount(moved: Mapping[Buffer, int]) -> str:
    return f"{_size(sum(moved.values()))} ({_names(moved)})" if moved else "none"


def _names(buffers: Iterable[Buffer]) -> str:
    return ", ".join(dict.fromkeys(buffer.name for buffer in buffers)) or "nothing"


def _label(choice: Choice) -> str:
    return f"{choice.code.label} ({'tuned' if choice.tuned else 'heuristic'})"


def _heading(variant: Variant) -> str:
    return variant.label + _condition(variant.strategy.guards)


def _loops(nest: Nest, sizes: _Sizes) -> str:
    shape, rounds = sizes.shape(nest.shape), nest.reduction_rounds()
    work = [" and ".join(f"{one.monoid} of {sizes.one(one.extent)}" for one in together) for together in rounds]
    work += [f"a reduction of each group of {size}" for size in dict.fromkeys(nest.group_sizes)]
    if one := nest.collective:
        work.append(f"{one.method.form} {one.method.kind} of {sizes.one(one.length)}".strip())
    work += [f"a matrix product with K = {sizes.one(extent_of(dot.axis))}" for dot in nest.dots]
    work += [f"attention of length {sizes.one(extent_of(one.binds.key))}" for one in nest.attends[:1]]
    return f"for each of {shape}, {', then '.join(work) or 'pointwise'}"


def _condition(guards: Iterable[Formula]) -> str:
    text = " and ".join(map(_text, guards))
    return f", if {text}" if text else ""


def _text(formula: Formula, inner: bool = False) -> str:
    if isinstance(formula, (str, int, float)):
        return str(formula)
    if formula[0] not in _SYMBOLS:
        return f"{formula[0]}({', '.join(map(_text, formula[1:]))})"
    text = f" {_SYMBOLS[formula[0]]} ".join(_text(operand, formula[0] != "all") for operand in formula[1:])
    return f"({text})" if inner else text
