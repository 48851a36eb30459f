"""Merges nests that depend on each other in no way, so that what they have in common is read and computed once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from fusecache.ir.expr import Expr, delinearize, exact_quotient, linearize

from .cost import CLEAR_GAIN
from .nests import Nest, Output, col_axis, row_axis
from .values import substitute, variable_of

_MOST_PERMUTED_DIMS = 4


def fuse(nests: Sequence[Nest]) -> list[Nest]:
    fused: list[Nest] = []
    for nest in sorted(nests, key=lambda nest: (not nest.reductions, len(nest.dots) < 2)):  # the best hosts first
        for position, host in enumerate(fused):
            if (outputs := _outputs_within(nest, host)) is not None:
                fused[position] = host._replace(outputs=host.outputs + outputs)
                break
        else:
            fused.append(nest)
    return fused


def _outputs_within(guest: Nest, host: Nest) -> tuple[Output, ...] | None:
    if host.attends or guest.attends:
        works = [{one.work for one in nest.attends} for nest in (host, guest)]
        return guest.outputs if works[0] == works[1] else None
    if host.dots or guest.dots:
        fewer, more = sorted((set(host.dots), set(guest.dots)), key=len)
        return guest.outputs if fewer and fewer <= more else None
    if (made := host.collective) or guest.collective:
        other = guest.collective
        return guest.outputs if made and other and (made.work, host.shape) == (other.work, guest.shape) else None
    reads = host.varying_reads()
    for placed in _placements(guest, host):
        if reads & placed.varying_reads() and _gains(guest, host, host._replace(outputs=host.outputs + placed.outputs)):
            return placed.outputs
    return guest.outputs if guest.shape == host.shape and not host.reductions else None


def _placements(guest: Nest, host: Nest) -> Iterator[Nest]:
    """The guest in the host's axes, in each way that it fits."""

    def at(position: Expr, length: Expr) -> Nest:
        stores = substitute(guest.stores, {variable_of(row_axis(guest.rows)): position})
        return Nest(host.shape, tuple(Output(store, length) for store in stores))

    row = row_axis(host.rows)
    if guest.rows == host.rows:
        yield guest
    if guest.reductions:
        return
    if (length := exact_quotient(guest.rows, host.rows)) is not None and length in host.lengths:
        yield at(row * length + col_axis(length), length)
        yield at(col_axis(length) * host.rows + row, length)
    if not host.reductions and 1 < len(host.shape) == len(guest.shape) <= _MOST_PERMUTED_DIMS:
        index = delinearize(row, host.shape)
        for order in itertools.permutations(range(len(index))):
            if tuple(host.shape[dim] for dim in order) == guest.shape:
                yield at(linearize([index[dim] for dim in order], guest.shape), guest.outputs[0].length)


def _gains(guest: Nest, host: Nest, both: Nest) -> bool:
    """Not where the host's loop runs across the guest's accesses, and wastes most of each sector."""
    return CLEAR_GAIN * both.microseconds <= host.microseconds + guest.microseconds
