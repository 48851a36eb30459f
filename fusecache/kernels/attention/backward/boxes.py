"""The side that a backward kernel walks, as boxes for TMA.

Under grouped-query attention the queries are walked with the heads of a group side by side. A tile of them is then a
box of three dims: a panel of the head, the group's heads, and so many queries.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fusecache.codegen.scope import Scope
from fusecache.ir.expr import ONE, Expr, axis, divisions, lift, maximum, minimum
from fusecache.lower.values import Load, extent_of, variable_of

from ...tensor_cores.matrices import Matrix, as_matrix
from ...tensor_cores.operands import Operand
from ..tiles import PANEL


class Boxes(NamedTuple):
    matrix: Matrix  # with its dims in the order of the box's
    group: Expr

    def load(self, scope: Scope, lines: int, places: list[str], full: str) -> None:
        """Starts the lines from `tile.first` on, with a panel for each place. `group` must divide `lines`."""
        context, (matrix, group) = scope.context, self
        context.require(*matrix.guards)
        box, corner = [lift(lines)], ["tile.first"]
        if group != 1:
            box = [minimum(group, lines), maximum(lift(lines) // group, 1)]
            corner = ["0", f"tile.first / {context.size(group, 'group')}"]
        corner += [scope.index(dim.coordinate).text for dim in matrix.dims[1 + len(box) :]]
        tensor_map = matrix.tensor_map(context, (PANEL, *box))
        for panel, place in enumerate(places):
            scope.emit(f"fc::tma_load<1>({place}, {full}, {tensor_map}, {panel * PANEL}, {', '.join(corner)});")


def boxes_of(operand: Operand) -> Boxes | None:
    """None if it has no such form, as where it is read at indices."""
    load, walked = operand.value, operand.outer
    if not isinstance(load, Load) or load.args:
        return None
    if operand.load:
        matrix = as_matrix(load, operand.k, walked)
        return matrix and Boxes(matrix, ONE)
    groups = {atom.operands[1] for one in load.index for atom in divisions(one) if atom.operands[0] == walked}
    if len(groups) != 1:
        return None
    (group,) = groups
    member, query = axis("member", group), axis("query", extent_of(walked) // group)
    index = tuple(one.substitute({variable_of(walked): query * group + member}) for one in load.index)
    matrix = as_matrix(replace(load, index=index), operand.k, member)
    if matrix is None:
        return None
    others = sorted(matrix.dims[2:], key=lambda dim: dim.coordinate != query)
    moving = [dim.coordinate for dim in others if not dim.coordinate.variables.isdisjoint({member.atom, query.atom})]
    return Boxes(matrix._replace(dims=matrix.dims[:2] + others), group) if moving == [query] else None
