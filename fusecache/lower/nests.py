"""Nests: stores that share one iteration space, in a form with just two axes.

`row` runs over the independent pieces of work. Within a row, each reduction and each store that is longer than one
element sweeps a `col` axis of its own length. Pieces that are put into this form share every value that they have
in common, simply because equal values are one node. That is all there is to fusion.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fusecache.core.chips import H100
from fusecache.ir.dag import postorder
from fusecache.ir.expr import (
    ONE,
    Apply,
    Expr,
    Shape,
    Var,
    axis,
    delinearize,
    never_negative,
    product,
)
from fusecache.ir.graph import Node

from .collective import Collective
from .cost import CLEAR_GAIN, Sizes, Threads, Work, large_call, step_of, work_of
from .pieces import Piece
from .tiling import Tiling, best_tiling
from .values import (
    Attend,
    Dot,
    GroupReduction,
    Load,
    MustStore,
    Reduction,
    Store,
    Value,
    extent_of,
    in_waves,
    simplified,
    substitute,
    values_of,
    variable_of,
)

# A group must fit the lanes of one warp.
GROUP_SIZES = (8, 16, 32, 64, 128, 256)
_VECTOR = 8  # elements, as the cost estimate takes it


def row_axis(rows: Expr) -> Expr:
    return axis("row", rows)


def col_axis(length: Expr) -> Expr:
    return axis("col", length)


def walks_along(position: Expr, variable: Var) -> bool:
    """Whether `position` mostly grows by one when `variable` does."""
    return any(
        coefficient == 1
        and (
            atoms[0] == variable
            or (
                isinstance(atoms[0], Apply)
                and atoms[0].operator == "mod"
                and walks_along(atoms[0].operands[0], variable)
            )
        )
        for atoms, coefficient in position.by_varying_part().items()
        if atoms
    )


class Output(NamedTuple):
    store: Store
    length: Expr = ONE  # of its col axis; 1 for a store that each row makes once
    every: int = 1  # it happens at the columns that are multiples of this


class Nest(NamedTuple):
    shape: Shape  # what the rows stand for
    outputs: tuple[Output, ...]

    @property
    def rows(self) -> Expr:
        return product(self.shape)

    @property
    def stores(self) -> list[Store]:
        return [output.store for output in self.outputs]

    @property
    def reductions(self) -> list[Reduction]:
        return values_of(self.stores, Reduction)

    @property
    def collective(self) -> Collective | None:
        """The scan, sort, count or search that the stores come from."""
        return next(iter(values_of(self.stores[:1], Collective)), None)

    @property
    def dots(self) -> list[Dot]:
        """The matrix products that the stores are the epilogue of. Its axes are then theirs, rather than `row`."""
        return values_of(self.stores, Dot)

    @property
    def attends(self) -> list[Attend]:
        """The fields of the attention that the stores are the epilogue of. Its axes are then that one's."""
        return values_of(self.stores, Attend)

    @property
    def runs_alone(self) -> bool:
        return bool(self.collective or self.dots or self.attends)

    def reduction_rounds(self) -> list[list[Reduction]]:
        """The reductions, in rounds that each need only the results of earlier ones."""
        return in_waves(self.stores, lambda value: isinstance(value, Reduction))  # type: ignore[return-value]

    @property
    def lengths(self) -> list[Expr]:
        """The lengths of the col axes."""
        swept = [*(reduction.extent for reduction in self.reductions), *(output.length for output in self.outputs)]
        return [length for length in dict.fromkeys(swept) if length != 1]

    @property
    def group_sizes(self) -> list[int]:
        return [group.size for group in values_of(self.stores, GroupReduction)]

    @property
    def sizes(self) -> Sizes:
        """Those at which its plans are compared."""
        return large_call(self.shape, *((*self.shape, length) for length in self.lengths))

    @property
    def runs_down_columns(self) -> bool:
        """Whether a warp's lanes should take neighbouring rows, rather than share one."""
        if self.rows == 1 or self.group_sizes or not self.reductions or self.runs_alone:
            return False
        return self.compares_all_pairs or _sweeps(self, down=True) < CLEAR_GAIN * _sweeps(self, down=False)

    @property
    def compares_all_pairs(self) -> bool:
        """Whether the rows have loads of their own, and all read the same along their reductions."""
        if self.rows == 1 or any(output.length != 1 for output in self.outputs):
            return False
        row, cols = variable_of(row_axis(self.rows)), {variable_of(one.axis) for one in self.reductions}
        loads = values_of([arg for reduction in self.reductions for arg in reduction.args], Load)
        own = [load for load in loads if step_of(load, row, self.sizes)]
        return bool(own) and all(load.axes.isdisjoint(cols) for load in own)

    @property
    def tiling(self) -> Tiling | None:
        """Where a loop without reductions is clearly faster in tiles."""
        if self.lengths or self.runs_alone:
            return None
        return best_tiling(self.shape, tuple(self.stores), row_axis(self.rows)).tiling

    @property
    def microseconds(self) -> float:
        """As the best of the loops that can run it."""
        if self.lengths:
            return _sweeps(self, self.runs_down_columns)
        return best_tiling(self.shape, tuple(self.stores), row_axis(self.rows)).microseconds

    def by_last_dim(self) -> list[Store]:
        """The stores of a nest without reductions, with `col` running along its last dim and `row` over the others."""
        if self.rows == 1:
            return self.stores
        position = row_axis(product(self.shape[:-1])) * self.shape[-1] + col_axis(self.shape[-1])
        return substitute(self.stores, {variable_of(row_axis(self.rows)): position})

    def varying_reads(self) -> set[object]:
        """The loads and reductions that are worth sharing: not those that every row has in common.

        The loads of a short innermost dim count as one, since they share their sectors.
        """
        row = row_axis(self.rows).atom
        reads = (value for value in postorder(self.stores) if isinstance(value, (Load, Reduction)))
        return {_line_of(value) for value in reads if row is None or row in value.axes}


def _line_of(value: Load | Reduction) -> object:
    is_short = isinstance(value, Load) and value.index and value.buffer.shape[-1].constant in (2, 3, 4)
    return (value.buffer, value.index[:-1]) if isinstance(value, Load) and is_short else value


@functools.lru_cache(maxsize=1 << 10)
def _sweeps(nest: Nest, down: bool) -> float:
    """The time of a nest with reductions, if the lanes of a warp run down its rows or else along each."""
    return min(_work(nest, lanes).microseconds for lanes in _lane_axes(nest, down))


def _lane_axes(nest: Nest, down: bool) -> list[Var]:
    return [variable_of(one) for one in ([row_axis(nest.rows)] if down else map(col_axis, nest.lengths))]


def _work(nest: Nest, lanes: Var) -> Work:
    rows = frozenset([variable_of(row_axis(nest.rows))] if nest.rows != 1 else [])
    return work_of(nest.stores, Threads(rows, lanes, {lanes: _VECTOR}), nest.sizes)


def nest_of(piece: Piece, origins: Mapping[Expr, Node], finishing: Collection[Node], stored: Collection[Node]) -> Nest:
    """`finishing` are the reductions that combine the partial results of a split one. `stored` ones must stay."""
    own = {variable_of(one) for one in piece.axes}
    reductions = values_of([piece.store], Reduction)
    if not reductions:
        return Nest(_extents(piece.axes), (Output(_placed(piece, {}, piece.axes, ())),))
    nested: dict[Node, str] = {
        origins[reduction.axis]: "another reduction runs across its results"
        for reduction in reductions
        if reduction.axes - own
    }
    if nested:
        raise MustStore(nested)
    # The reduction with the most results is the one that would cost most to store.
    finest = max((reduction.axes for reduction in reductions), key=len)
    coarse = [reduction for reduction in reductions if reduction.axes != finest]
    group = (
        _group_size(piece, [reduction for reduction in reductions if reduction.axes == finest], coarse) if coarse else 0
    )
    if coarse and not group:
        raise MustStore(
            {origins[reduction.axis]: "the other reductions here run over other dims" for reduction in coarse}
        )
    row_reductions = coarse or reductions
    outer = tuple(one for one in piece.axes if one.atom in row_reductions[0].axes)
    inner = tuple(one for one in piece.axes if one not in outer)
    wasteful: dict[Node, str] = {
        origins[reduction.axis]: reason
        for reduction in row_reductions
        if origins[reduction.axis] not in stored
        and (reason := _waste(reduction, origins[reduction.axis], outer, inner, finishing))
    }
    if wasteful:
        raise MustStore(wasteful)
    binders = {variable_of(reduction.axis): col_axis(reduction.extent) for reduction in row_reductions}
    if not group:
        nest = Nest(_extents(outer), (Output(_placed(piece, binders, outer, inner), product(_extents(inner))),))
        free = [origins[one.axis] for one in reductions if origins[one.axis] not in stored]
        if inner and outer and free and _two_launches(nest) < CLEAR_GAIN * nest.microseconds:
            raise MustStore(dict.fromkeys(free, "its results are used in a loop that runs across its own"))
        return nest
    groups = tuple(one for one in inner if one.atom in finest)
    members = tuple(one for one in inner if one not in groups)
    return Nest(_extents(outer), (_grouped(piece, binders, outer, groups, members, group),))


def _two_launches(nest: Nest) -> float:
    """The time if a nest's reductions are stored. Each launch can then run along memory, or in tiles."""
    loads = values_of(nest.reductions, Load)
    read = sum(nest.sizes.iterations(load.axes) * load.buffer.dtype.size for load in loads)
    memory, _, instructions = _work(nest, _lane_axes(nest, nest.runs_down_columns)[0])
    return Work(read).microseconds + H100.launch_microseconds + Work(memory, memory, instructions).microseconds


def _extents(axes: Sequence[Expr]) -> Shape:
    return tuple(map(extent_of, axes))


def _spread(axes: Sequence[Expr], position: Expr) -> dict[Var, Expr]:
    return dict(zip(map(variable_of, axes), delinearize(position, _extents(axes))))


def _placed(piece: Piece, binders: Mapping[Var, Expr], outer: Sequence[Expr], inner: Sequence[Expr]) -> Store:
    row, col = row_axis(product(_extents(outer))), col_axis(product(_extents(inner)))
    return substitute([piece.store], {**binders, **_spread(outer, row), **_spread(inner, col)})[0]


def _degree(size: Expr) -> int:
    return max(map(len, size.terms), default=0)


def _waste(
    reduction: Reduction, origin: Node, outer: Sequence[Expr], inner: Sequence[Expr], finishing: Collection[Node]
) -> str:
    """Why computing this reduction within the piece would be slow, or "" if it would not."""
    rows, length = product(_extents(outer)), product(_extents(inner))
    results = product(origin.shape)
    if not never_negative(results - rows) and not (results.variables and _degree(rows) <= _degree(results)):
        return "each of its results is used in several rows"
    if not inner:
        return ""
    if origin in finishing:
        return "it is split over the grid, and its result is then used by all blocks"
    if not never_negative(reduction.extent * 4 + 1024 - length) and (
        not outer or _degree(length) > max(_degree(reduction.extent), 1)
    ):
        return "its result is used by far more elements than it reduces"
    return ""


def _group_size(piece: Piece, fine: list[Reduction], coarse: list[Reduction]) -> int:
    """The size of the groups, if the fine reductions run over groups within the rows of the coarse ones. Else 0."""
    size, finest, rows = fine[0].extent, fine[0].axes, coarse[0].axes
    members = product(extent_of(one) for one in piece.axes if one.atom not in finest)
    length = size * product(extent_of(one) for one in piece.axes if one.atom in finest - rows)
    fits = size.constant in GROUP_SIZES and members in (size, 1) and rows < finest
    regular = all(reduction.extent == size for reduction in fine) and all(
        f.axes == rows and f.extent == length for f in coarse
    )
    return size.constant or 0 if fits and regular else 0


def _grouped(
    piece: Piece,
    binders: Mapping[Var, Expr],
    outer: Sequence[Expr],
    groups: Sequence[Expr],
    members: Sequence[Expr],
    size: int,
) -> Output:
    length = product(_extents(groups)) * size
    col = col_axis(length)
    places = {**binders, **_spread(outer, row_axis(product(_extents(outer))))}
    places |= {**_spread(groups, col // size), **_spread(members, col % size)}
    places |= {
        variable_of(f.axis): col % size for f in values_of([piece.store], Reduction) if f.axis.atom not in binders
    }

    def regroup(value: Value) -> Value:
        if isinstance(value, Reduction) and value.axis != col:
            return GroupReduction(value.dtype, value.args, value.monoid, size, label=value.label)
        return simplified(value)

    return Output(substitute([piece.store], places, regroup)[0], length, 1 if members else size)
