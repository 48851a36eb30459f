"""Views as index maps.

Index expressions refer to a tensor's own coordinates by the placeholders that `coordinates` makes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .expr import ONE, ZERO, Expr, Shape, Var, axis, delinearize, linearize, never_negative


@functools.lru_cache(maxsize=1 << 10)
def coordinates(shape: Shape, prefix: str = "@") -> tuple[Expr, ...]:
    return tuple(axis(f"{prefix}{dim}", extent) for dim, extent in enumerate(shape))


def at(expressions: Sequence[Expr], index: Sequence[Expr], looked_up: Sequence[Expr] = ()) -> tuple[Expr, ...]:
    """Fills in the placeholders: `@n` with `index[n]`, and `#n`, an index read from a tensor, with `looked_up[n]`.

    Without `looked_up`, those stay.
    """
    values: dict[Var, Expr] = {}
    for expression in expressions:
        for variable in expression.variables:
            if variable.name[0] == "@" or (variable.name[0] == "#" and looked_up):
                values[variable] = (index if variable.name[0] == "@" else looked_up)[int(variable.name[1:])]
    return tuple(expression.substitute(values) for expression in expressions)


class Lens(NamedTuple):
    """A view of a base tensor, both ways: reading needs `forward`, and writing needs the rest too."""

    shape: Shape
    forward: tuple[Expr, ...]  # the base's index, from the view's
    inverse: tuple[Expr, ...] | None  # the view's index, from the base's; None if elements repeat
    inside: tuple[Expr, ...] = ()  # none is negative at the base's elements that the view has

    def then(self, outer: Lens) -> Lens:
        """The view `outer` of this view."""
        forward = at(self.forward, outer.forward)
        if self.inverse is None or outer.inverse is None:
            return Lens(outer.shape, forward, None)
        return Lens(outer.shape, forward, at(outer.inverse, self.inverse), self.inside + at(outer.inside, self.inverse))


def identity(shape: Shape) -> Lens:
    return Lens(shape, coordinates(shape), coordinates(shape))


def permute(base: Shape, order: Sequence[int]) -> Lens:
    shape = tuple(base[dim] for dim in order)
    own, theirs = coordinates(shape), coordinates(base)
    return Lens(shape, tuple(own[order.index(dim)] for dim in range(len(base))), tuple(theirs[dim] for dim in order))


def reshape(base: Shape, shape: Shape) -> Lens:
    return Lens(shape, _relinearize(shape, base), _relinearize(base, shape))


def _relinearize(source: Shape, target: Shape) -> tuple[Expr, ...]:
    return delinearize(linearize(coordinates(source), source), target)


def narrow(base: Shape, dim: int, start: Expr, length: Expr, step: Expr = ONE) -> Lens:
    shape = _with(base, dim, length)
    offset = coordinates(base)[dim] - start
    forward = _with(coordinates(shape), dim, start + step * coordinates(shape)[dim])
    inside = (offset, step * (length - 1) - offset, -(offset % step))
    return Lens(shape, forward, _with(coordinates(base), dim, offset // step), inside)


def diagonal(base: Shape, rows: int, columns: int, offset: int, length: Expr) -> Lens:
    """The elements whose index in the dim `columns` is `offset` more than in `rows`, along a new last dim."""
    others = [dim for dim in range(len(base)) if dim not in (rows, columns)]
    shape = (*(base[dim] for dim in others), length)
    own, theirs, first_row = coordinates(shape), coordinates(base), max(-offset, 0)
    forward = dict(zip(others, own)) | {rows: own[-1] + first_row, columns: own[-1] + first_row + offset}
    gap = theirs[columns] - theirs[rows] - offset
    inverse = (*(theirs[dim] for dim in others), theirs[rows] - first_row)
    return Lens(shape, tuple(forward[dim] for dim in range(len(base))), inverse, (gap, -gap))


def windows(base: Shape, dim: int, length: Expr, step: Expr) -> Lens:
    """`dim` counts windows that start `step` apart, and a new last dim runs along each."""
    count = (base[dim] - length) // step + 1
    shape = (*_with(base, dim, count), length)
    own, position = coordinates(shape), coordinates(base)[dim]
    forward = _with(own[:-1], dim, own[dim] * step + own[-1])
    if not never_negative(step - length):
        return Lens(shape, forward, None)
    inverse = (*_with(coordinates(base), dim, position // step), position % step)
    return Lens(shape, forward, inverse, (count * step - 1 - position, length - 1 - position % step))


def broadcast(base: Shape, shape: Shape) -> Lens:
    """`base`, with dims added in front and its dims of one stretched, as `shape`."""
    added = len(shape) - len(base)
    forward = tuple(ZERO if size == 1 else own for size, own in zip(base, coordinates(shape)[added:]))
    repeats = shape != (ONE,) * added + base
    return Lens(shape, forward, None if repeats else (ZERO,) * added + coordinates(base))


def _with(items: tuple[Expr, ...], position: int, item: Expr) -> tuple[Expr, ...]:
    return (*items[:position], item, *items[position + 1 :])
