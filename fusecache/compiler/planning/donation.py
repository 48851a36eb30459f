"""Which buffers of a derived backward can lie in the saved tensors that they are computed from.

A loss's gradient then takes the place of the logits, rather than as much memory again. The code stays the same: only
its pointers differ.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from fusecache.codegen.layout import Layout
from fusecache.core.formula import Formula
from fusecache.core.gradients import DONATES
from fusecache.lower.values import Load, values_of

from .planner import Variant


class Donation(NamedTuple):
    places: dict[str, str]  # for a buffer of the workspace, the saved tensor that takes its place
    guards: list[Formula]


NO_DONATION = Donation({}, [])


def donation_of(variant: Variant, saved: Collection[str]) -> Donation:
    segmentation, found = variant.segmentation, Donation({}, [("gt", DONATES, 0)])
    matrices = (one for one in variant.strategy.program.inputs if sum(size != 1 for size in one.shape) > 1)
    free = [one for one in matrices if one.name in saved]
    filled = {fill.buffer for fill in segmentation.fills}
    for store in (store for one in segmentation.segments for nest in one.nests for store in nest.stores):
        buffer, sources = store.buffer, {load.buffer for load in values_of([store], Load)}
        if not buffer.workspace or buffer in filled or buffer.name in found.places:
            continue
        alike = (one for one in free if one in sources and (one.dtype, one.shape) == (buffer.dtype, buffer.shape))
        if tensor := next((one for one in alike if segmentation.allows_alias(buffer, one)), None):
            free.remove(tensor)
            found.places[buffer.name] = tensor.name
            found.guards.extend([*Layout.DENSE.strides(tensor)[1], ("eq", f"{tensor.name}.address", 0)])
    return found if found.places else NO_DONATION
