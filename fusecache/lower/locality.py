"""The order of blocks that lets the L2 cache serve a tensor's second reader."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from fusecache.ir.graph import Buffer

from .nests import Nest
from .values import Load, Store, values_of


def share_an_input(nests: Sequence[Nest]) -> bool:
    """Whether two of a launch's loops read all of one tensor."""
    if len(nests) == 1 or nests[0].runs_alone:
        return False
    streams = [_streams(nest, values_of(nest.stores, Load)) for nest in nests]
    return any(a & b for a, b in itertools.combinations(streams, 2))


def run_backwards(launches: Sequence[Sequence[Nest]]) -> list[bool]:
    """For each launch. One turns round where it reads an input again that the last reader went through forwards."""
    directions, forwards = [], set[Buffer]()
    for nests in launches:
        streams = (buffer for nest in nests for buffer in _streams(nest, values_of(nest.stores, Load)))
        inputs = {buffer for buffer in streams if not buffer.workspace}
        directions.append(bool(inputs & forwards) and not nests[0].runs_alone)
        if inputs:
            forwards = set() if directions[-1] else inputs
    return directions


def _streams(nest: Nest, accesses: Iterable[Load | Store]) -> set[Buffer]:
    """The tensors of which the loop takes each element about once."""
    sizes = nest.sizes
    volume = sizes.count(nest.shape) * max((sizes.count([length]) for length in nest.lengths), default=1)
    return {
        access.buffer
        for access in accesses
        if sizes.iterations(access.axes) == volume and volume <= 2 * sizes.count(access.buffer.shape) <= 8 * volume
    }
