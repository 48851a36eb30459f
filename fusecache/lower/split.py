"""The ways to run a program's reductions: each whole, or split over the grid where it has too few results.

Whether splitting pays depends on the call's sizes, so a kernel gets a variant each way, with guards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from fusecache.core.formula import Formula, evaluate, names_in
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Expr, axis, ceil_div, delinearize, divisions, lift, linearize, maximum, minimum, product
from fusecache.ir.graph import Node, Reduce
from fusecache.ir.lens import coordinates
from fusecache.ir.program import Program
from fusecache.ir.written_out import as_attention

from .carry import carried
from .cost import blocks_to_saturate
from .early_writes import with_early_writes
from .parts import Parts, as_shifted, by_dims, in_chunks, in_two_steps, shifted_in_two_steps, waits_for_its_shift
from .pieces import LONGEST_UNROLLED
from .prologues import where_prologues_save_passes
from .pull import Puller, is_along_rows, is_unrolled, reduced_dims, reduced_extent
from .split_k import split_k
from .split_keys import split_keys
from .thin_products import as_sum
from .values import Load, MustStore, values_of

_VECTOR = 8
_ROW_CHUNK = 16384
_SHORT_RUN = 64  # elements
_COLUMN_THREADS = 1 << 18  # enough to fill a large GPU once
# The chunks of a reduction that takes two passes over each, and so keeps it in registers.
_RESIDENT_ROW, _RESIDENT_COLUMN = 4096, 256
LONGEST_RESIDENT_COLUMN = 1024
# With a block for each row, so many keep memory busy, and a last wave that is not full costs little.
_ENOUGH_ROWS = 4 * blocks_to_saturate(16 << 10)

FUSED_ATTENTION = "attention fused"

Kind = tuple[Expr, Expr, bool]


class Strategy(NamedTuple):
    label: str
    guards: tuple[Formula, ...]
    program: Program
    finishing: frozenset[Node]  # the reductions that total partial results
    is_rare: bool = False  # only for a few rows of enormous length
    repacks: bool = False  # matrix products read aligned copies of their operands
    is_shortcut: bool = False  # it has code for aligned tensors alone, and leaves the others to a later strategy
    serves_many_sizes: bool = False  # of a shortcut: it needs code for more than one kind of size
    written_first: frozenset[str] = frozenset()  # the inputs that are read only after their write
    saves_passes: bool = False  # products compute even the operands that are as large as what they are made from
    carries: bool = False  # a loop over rows carries sums down the columns, which the last launch totals


def strategies(program: Program, ordered: bool = False, keeps_products: bool = False) -> list[Strategy]:
    """The ways to run a program's reductions, in the order to try them. The last has no guards.

    With `ordered` there is one, since each adds in an order of its own. `keeps_products` is for a spec that pins knobs.
    """
    if ordered:
        program, written_first = _prepared(program, keeps_products)
        return [Strategy("", (), program, frozenset(), written_first=written_first)]
    fused = program if keeps_products else program.rewritten(lambda node: as_attention(node) or node)
    own = _of_program(program, keeps_products)
    if fused.roots() != program.roots():  # what tensor cores cannot read in place still runs as it was written
        usual = (one for one in _of_program(fused, False) if not one.is_rare)
        own[:0] = (_as_shortcut(one, FUSED_ATTENTION) for one in usual)
    return [
        one for strategy in own for one in (*_with_keys_split(strategy), strategy) if all(map(_may_hold, one.guards))
    ]


def _prepared(program: Program, keeps_products: bool) -> tuple[Program, frozenset[str]]:
    program = program if keeps_products else program.rewritten(as_sum)
    return with_early_writes(program.rewritten(functools.partial(_by_rows, swept=_swept_by_rows(program))))


def _of_program(program: Program, keeps_products: bool) -> list[Strategy]:
    program, written_first = _prepared(program, keeps_products)
    found = (*_for_special_sizes(program, keeps_products), *_for_any_size(program))
    return [one._replace(written_first=written_first) for one in found]


def _as_shortcut(strategy: Strategy, label: str) -> Strategy:
    label = ", ".join(filter(None, (label, strategy.label)))
    return strategy._replace(label=label, is_shortcut=True, serves_many_sizes=True)


def _with_keys_split(strategy: Strategy) -> Iterator[Strategy]:
    if not strategy.finishing and (split := split_keys(strategy.program)):
        program, guards = split
        yield _as_shortcut(strategy, "keys split over the grid")._replace(
            program=program, guards=(*guards, *strategy.guards)
        )


def _may_hold(guard: Formula) -> bool:
    return bool(names_in(guard) or evaluate(guard, {}))


def _for_special_sizes(program: Program, keeps_products: bool) -> Iterator[Strategy]:
    for fused in carried(program):
        yield Strategy("column sums carried along", fused.guards, fused.program, fused.finishing, carries=True)
    starved = _starved(program)
    whole = tuple(("not", test) for test in dict.fromkeys(starved.values()))
    if not keeps_products and (short := where_prologues_save_passes(program)):
        label = "operands computed in the product"
        yield _as_shortcut(Strategy("", (*short, *whole), program, frozenset(), saves_passes=True), label)
    if broken := _with_broken_runs(program):
        guards = [guard for node in broken for guard in _suits_columns(node)]
        guards += [("not", test) for node, test in starved.items() if node not in broken]
        split = _split(program, set(map(_kind, broken)), _down_columns)
        yield Strategy("outer dims first", tuple(dict.fromkeys(guards)), *split)
    runs = {_kind(node): count for node in starved if (count := _innermost_run(node))}
    if runs and len(runs) == len(set(map(_kind, starved))):
        guards = [guard for node in starved for guard in (starved[node], *_suits_dims(node, runs[_kind(node)]))]
        split = _split(program, runs, lambda node: by_dims(node, min(runs[_kind(node)], len(node.dims))))
        yield Strategy("innermost dims first", tuple(dict.fromkeys(guards)), *split)
    for long in () if keeps_products else split_k(program):
        yield Strategy(long.label, (*long.guards, *whole), long.program, long.finishing, is_shortcut=True)


def _for_any_size(program: Program) -> Iterator[Strategy]:
    starved = _starved(program)
    twice = {_kind(node) for node in starved if waits_for_its_shift(node)}
    # Splitting a row costs its kernel a further pass over memory, so rows are split only when they must be.
    rows = [node for node in starved if is_along_rows(node) and product(node.shape) != 1]
    options, is_first = [("", list(starved)), ("split over the grid", rows), ("rows split over the grid", [])], True
    for position, (label, whole) in enumerate(options):
        tests = list(dict.fromkeys(starved[node] for node in whole))
        if (position and whole == options[position - 1][1]) or not all(map(names_in, tests)):
            continue
        kinds = {_kind(node) for node in starved if node not in whole}
        split = _split(program, kinds, lambda node: in_chunks(node, _chunk(node, _kind(node) in twice)))
        yield Strategy(label, tuple(("not", test) for test in tests), *split, is_rare=position == 2 and not is_first)
        is_first = False


def _kind(node: Reduce) -> Kind:
    """What a reduction keeps while its operands are rewritten."""
    return product(node.shape), reduced_extent(node), is_along_rows(node)


def _starved(program: Program) -> dict[Reduce, Formula]:
    """For each reduction that may have too few results to keep the GPU busy, the sizes at which it does."""
    nodes = postorder(program.roots())
    reductions = [node for node in nodes if isinstance(node, Reduce) and not is_unrolled(node)]
    twice = {_kind(node) for node in reductions if waits_for_its_shift(node)}
    again = _read_again(nodes)
    tests = {node: _is_starved(_kind(node), _kind(node) in again, _kind(node) in twice) for node in reductions}
    return {node: test for node, test in tests.items() if _may_hold(test)}


def _read_again(nodes: list[Node]) -> set[Kind]:
    """The kinds of reduction whose results meet their elements once more."""
    behind: dict[Node, frozenset[Kind]] = {}
    found: set[Kind] = set()
    for node in nodes:
        if isinstance(node, Reduce) and not is_unrolled(node):
            behind[node] = frozenset([_kind(node)])
            continue
        behind[node] = frozenset[Kind]().union(*(behind[arg] for arg in node.args))
        found |= {kind for kind in behind[node] if kind[0] * kind[1] == product(node.shape)}
    return found


def _is_starved(kind: Kind, is_read_again: bool, has_two_rounds: bool) -> Formula:
    results, extent, along_rows = kind

    def when(longer_than: int, fewer_than: int | None) -> Formula:
        tests = [("gt", extent.formula(), longer_than)]
        if fewer_than is not None:
            tests.append(("lt", results.formula(), fewer_than))
        open_tests = [test for test in tests if names_in(test) or not evaluate(test, {})]
        return False if not all(map(names_in, open_tests)) else ("all", *open_tests)

    if results == 1:
        return when(1 << 15, 2)
    if along_rows:  # a cluster can keep a long row between its passes, which a split cannot
        return when(1 << 18, 64 if is_read_again else _ENOUGH_ROWS)
    few = when(512, 1 << 16)
    return ("any", few, when(LONGEST_RESIDENT_COLUMN, None)) if has_two_rounds else few


def _chunk(node: Reduce, has_two_rounds: bool) -> Expr:
    results, extent, along_rows = _kind(node)
    has_short_lines = not along_rows and (node.args[0].shape[-1].constant or _VECTOR) <= LONGEST_UNROLLED
    if has_two_rounds:
        return lift(_RESIDENT_ROW if along_rows or has_short_lines else _RESIDENT_COLUMN)
    if along_rows:
        return lift(_ROW_CHUNK)
    most_parts = minimum(ceil_div(lift(_COLUMN_THREADS), maximum(results, 1)), 1024)
    chunk = maximum(ceil_div(extent, most_parts), 64)
    return ceil_div(chunk, _VECTOR) * _VECTOR if has_short_lines else chunk  # those are read along the chunk


def _split(
    program: Program, kinds: Collection[Kind], parts_of: Callable[[Reduce], Parts]
) -> tuple[Program, frozenset[Node]]:
    totals: dict[Node, Node] = {}

    def change(node: Node) -> Node:
        if not isinstance(node, Reduce) or is_unrolled(node) or _kind(node) not in kinds:
            return node
        shifted = as_shifted(node)
        if shifted and _comes_from(shifted.shift, shifted.first_reduction(node.dims), totals):
            totals[node] = shifted_in_two_steps(node, parts_of(node), shifted)
        else:
            totals[node] = in_two_steps(node, parts_of(node))
        return totals[node].named(node.label)

    return (program.rewritten(change) if kinds else program), frozenset(totals.values())


def _comes_from(shift: Node, reduction: Node, totals: Mapping[Node, Node]) -> bool:
    return reduction in totals and totals[reduction] in postorder([shift])


def _with_broken_runs(program: Program) -> list[Reduce]:
    """The reductions that take one dim along memory and others that are apart from it, and any of the same kind."""
    reductions = [node for node in postorder(program.roots()) if isinstance(node, Reduce) and not is_unrolled(node)]
    kinds = {_kind(node) for node in reductions if reduced_dims(node) != node.dims or _innermost_run(node) == 1}
    return [node for node in reductions if _kind(node) in kinds]


def _suits_columns(node: Reduce) -> list[Formula]:
    """Runs that are too short to read on their own, in a call large enough to pay for a further launch."""
    *outer, run = (node.args[0].shape[dim] for dim in reduced_dims(node))
    elements = product(node.args[0].shape).formula()
    return [("lt", run.formula(), _SHORT_RUN), ("ge", product(outer).formula(), 64), ("ge", elements, 1 << 20)]


def _down_columns(node: Reduce) -> Parts:
    return in_chunks(node, lift(_RESIDENT_COLUMN), keeps_innermost=True)


def _innermost_run(node: Reduce) -> int:
    """How many of the last reduced dims are one run of memory, or 0 if all or none are."""
    shape = node.args[0].shape
    if reduced_dims(node) != node.dims:
        return 0
    for count in reversed(range(1, len(node.dims) + 1)):
        if node.dims[-count] == len(shape) - count and (count == 1 or _is_one_run(node.args[0], count)):
            outer = product(shape[dim] for dim in node.dims[:-count])
            return count if outer != 1 and product(shape[-count:]) != 1 else 0
    return 0


def _is_one_run(operand: Node, count: int) -> bool:
    run = axis("run", product(operand.shape[-count:]))
    place = (*coordinates(operand.shape, "i")[:-count], *delinearize(run, operand.shape[-count:]))
    try:
        loads = values_of([Puller({}, {}).pull(operand, place)], Load)
    except MustStore:
        return True
    whole = [load for load in loads if sum(run.atom in index.variables for index in load.index) >= count]
    return not any(divisions(linearize(load.index, load.buffer.shape)) for load in whole)


def _suits_dims(node: Reduce, count: int) -> list[Formula]:
    """The first step must have rows that are many and not tiny, and the second few enough for one block."""
    shape = node.args[0].shape
    inner, outer = (product(shape[dim] for dim in dims) for dims in (node.dims[-count:], node.dims[:-count]))
    rows = (outer * product(node.shape)).formula()
    guards: list[Formula] = [("ge", inner.formula(), _SHORT_RUN), ("ge", rows, _ENOUGH_ROWS)]
    guards.append(("le", outer.formula(), 1 << 15))
    if node.dims[0] == len(shape) - len(node.dims):  # chunks do as well on rows of whole vectors
        guards.append(("ne", (shape[-1] % _VECTOR).formula(), 0))
    return guards


def _swept_by_rows(program: Program) -> set[Node]:
    """The tensors whose rows are reduced, each on its own."""
    reductions = (node for node in postorder(program.roots()) if isinstance(node, Reduce) and not is_unrolled(node))
    rows = (node for node in reductions if node.dims == (len(node.args[0].shape) - 1,))
    return {one for node in rows for one in postorder(node.args) if not one.args and one.shape == node.args[0].shape}


def _by_rows(node: Node, swept: Collection[Node]) -> Node:
    """Reduces each row first where the rows have reductions of their own, which can then share a launch."""
    if not isinstance(node, Reduce) or is_unrolled(node):
        return node
    shape = node.args[0].shape
    if len(node.dims) < 2 or len(shape) - 1 not in node.dims:
        return node
    upstream = list(postorder(node.args))
    reductions = (one for one in upstream if isinstance(one, Reduce) and not is_unrolled(one))
    follows_rows = any(product(other.shape) == product(shape[:-1]) for other in reductions)
    if not follows_rows and not any(one in swept and one.shape == shape for one in upstream):
        return node
    return in_two_steps(node, by_dims(node, 1)).named(node.label)
