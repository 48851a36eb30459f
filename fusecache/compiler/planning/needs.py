"""Which launches of a derived backward a call can skip, given the gradients that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusecache.core.formula import Formula
from fusecache.core.gradients import NEEDS
from fusecache.lower import Segmentation
from fusecache.lower.values import Load, values_of


def any_needed(outputs: Iterable[str]) -> Formula:
    tests = [("gt", NEEDS + name, 0) for name in sorted(set(outputs))]
    return ("any", *tests) if len(tests) > 1 else tests[0] if tests else False


class Needs:
    def __init__(self, segmentation: Segmentation, outputs: Sequence[str]) -> None:
        read = {name: {name} for name in outputs}  # for each buffer, the outputs that depend on it
        self.of_launches: list[set[str]] = []
        self.of_buffers: dict[str, set[str]] = {}  # it must exist if any of these is needed
        for segment in reversed(segmentation.segments):
            stores = [store for nest in segment.nests for store in nest.stores]
            served = {name for store in stores for name in read.get(store.buffer.name, ())}
            loaded = {load.buffer.name for load in values_of(stores, Load)}
            for name in loaded:
                read.setdefault(name, set()).update(served)
            for name in loaded | {one.name for one in (*segment.scratch, *(store.buffer for store in stores))}:
                self.of_buffers.setdefault(name, set()).update(served)
            self.of_launches.insert(0, served)
