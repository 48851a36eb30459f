"""The geometry of the row scheduler: how many threads and blocks a row gets, and what they keep of it.

The number of threads follows from the row's length by a formula that the host evaluates, so one compiled kernel serves
a wide range of lengths with no idle warps.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from fusecache.codegen.elements import fitted_vector, streams
from fusecache.core.chips import MAX_THREADS, WARP
from fusecache.ir.expr import ONE, ZERO, Expr, ceil_div, lift, maximum, minimum, power_of_two_above
from fusecache.lower.carry import CARRIES, parts_of
from fusecache.lower.nests import Nest, col_axis, row_axis
from fusecache.lower.segments import Segment
from fusecache.lower.values import Load, Random, Reduction, values_of

from ..family import Target
from ..schedule import CLUSTERS, VectorSchedule, knob


@dataclass(frozen=True)
class RowSchedule(VectorSchedule):
    """A block has more than `threads` only where one resident row needs them."""

    scheduler = "row"
    resident: bool = knob(False)  # a row stays in registers between its passes, rather than being read again
    staged: bool = knob(False)  # it stays in shared memory instead
    cluster: int = knob(1, CLUSTERS)  # the most blocks that share a row
    online: bool = knob(False)  # a sum that waits for a maximum or a mean takes the same pass as that
    prefetch: bool = knob(False)  # weights are read early, or the next row where column sums are carried
    peel: bool = knob(False)  # rows of any length and alignment, with a partial vector at each end


class RowShape:
    def __init__(self, segment: Segment, target: Target, schedule: RowSchedule) -> None:
        self.nests, self.nest, self.schedule = segment.nests, segment.nests[0], schedule
        self.is_invariant, self._full_wave = target.batch_invariant, target.chip.full_wave
        self._blocks_of_most_threads = target.chip.threads_per_multiprocessor // MAX_THREADS
        self._owns_block = schedule.cluster > 1 or schedule.staged or parts_of(self.nest) is not None

    def is_peeled(self, nest: Nest) -> bool:
        return self.schedule.peel and not nest.group_sizes

    def vector(self, nest: Nest) -> int:
        """The elements in a vector of one nest. A group that is reduced across a warp sets bounds of its own."""
        vector, groups = self.schedule.vector, nest.group_sizes
        fitted = vector if self.is_peeled(nest) or self.is_invariant else fitted_vector(vector, nest.lengths)
        return min(max(fitted, max(groups, default=0) // WARP), math.gcd(*groups) or vector * WARP)

    def vectors(self, nest: Nest, length: Expr) -> Expr:
        """How many a row has. One that is peeled starts anywhere in its first."""
        vector = self.vector(nest)
        return ceil_div(length + vector - 1 if self.is_peeled(nest) and not self.is_invariant else length, vector)

    @functools.cached_property
    def blocks_per_row(self) -> Expr:
        """Enough that a thread has `unroll` vectors, and more where few rows would leave the GPU idle."""
        schedule, nest = self.schedule, self.nest
        if schedule.cluster == 1:
            return ONE
        count, share = self.vectors(nest, longest(nest)), schedule.threads * schedule.unroll
        if schedule.resident:
            wanted = ceil_div(count, share)
        else:
            to_fill = minimum(lift(self._full_wave) // maximum(nest.rows, 1), count // (2 * schedule.threads))
            # Shared memory has room for a little more, which saves doubling the blocks for a few vectors.
            wanted = maximum(ceil_div(count, share + share // 4), to_fill) if schedule.staged else to_fill
        return minimum(power_of_two_above(wanted), schedule.cluster)

    @functools.cached_property
    def width(self) -> Expr:
        """A block's threads for each row: a power of two within a warp, or whole warps."""
        if self.schedule.staged:
            return lift(self.schedule.threads)
        needed, share = lift(WARP if self._owns_block else 1), self.blocks_per_row * self.schedule.unroll
        for nest in self.nests:
            if nest.reductions:
                needed = maximum(needed, ceil_div(self.vectors(nest, longest(nest)), share))
                needed = maximum(needed, max(nest.group_sizes, default=0) // self.vector(nest))
        rounded = minimum(power_of_two_above(needed), ceil_div(needed, WARP) * WARP)
        return rounded if self.schedule.resident else minimum(rounded, self.schedule.threads)

    @property
    def rows_per_block(self) -> Expr:
        threads = min(self.schedule.threads, 256) if self.is_invariant else self.schedule.threads
        return ONE if self._owns_block else maximum(lift(threads) // self.width, 1)

    @property
    def most_threads(self) -> int:
        """The largest block that the kernel may get. A smaller one leaves each thread more registers."""
        schedule, nest = self.schedule, self.nest
        if not schedule.resident or self.is_invariant:
            return schedule.threads
        element_bytes = sum(access.buffer.dtype.size for access in streams(nest) if isinstance(access, Load))
        element_bytes += 4 * len(values_of(nest.stores, Random))
        copies = max(sum(store.combine in CARRIES for store in nest.stores), 2 if schedule.peel else 1)
        registers = max(element_bytes, 2) * self.vector(nest) * schedule.unroll // 4 * copies  # held between passes
        return max(MAX_THREADS if registers <= 16 else 512 if registers <= 48 else 256, schedule.threads)

    @property
    def held_registers(self) -> int:
        """Those in which a thread keeps its share of a resident row, and of the sums that it carries."""
        loads = [access.buffer.dtype.size for access in streams(self.nest) if isinstance(access, Load)]
        sums = [store.dtype.size for store in self.nest.stores if store.combine in CARRIES]
        return sum(loads + sums) * self.vector(self.nest) * self.schedule.unroll // 4

    @property
    def fewest_blocks(self) -> int:
        """Where 32 registers will do, a few more would halve the blocks of 1,024 threads that fit."""
        loads = [access for access in streams(self.nest) if isinstance(access, Load)]
        in_flight = sum(load.buffer.dtype.size for load in loads) * self.schedule.vector * self.schedule.unroll
        is_plain = len(self.nests) == 1 and len(self.nest.reductions) == 2 and not self.schedule.peel
        is_light = is_plain and in_flight <= 64 and all(output.length == 1 for output in self.nest.outputs)
        return self._blocks_of_most_threads if is_light and self.schedule.threads == MAX_THREADS else 0

    def staged_slots(self, length: Expr) -> Expr:
        """The vectors of one load that each of a row's blocks keeps in shared memory."""
        threads = self.schedule.threads
        return ceil_div(self.vectors(self.nest, length), self.blocks_per_row * threads) * threads

    def staged_bytes(self, load: Load, length: Expr) -> Expr:
        return self.staged_slots(length) * max(self.vector(self.nest) * load.buffer.dtype.size, 4)

    @property
    def shared_bytes(self) -> Expr:
        return sum((self.staged_bytes(*one) for one in staged_loads(self.nest).items()), ZERO)

    @property
    def exchange_bytes(self) -> int:
        """At least the static shared memory in which a cluster's warps leave their result of each reduction."""
        if self.schedule.cluster == 1:
            return 0
        warps = self.schedule.cluster * self.most_threads // WARP
        words = sum(4 if len(one.args) > 1 else max(one.dtype.size // 4, 1) for one in self.nest.reductions)
        return 4 * warps * words * (2 if self.schedule.online else 1) * (1 if parts_of(self.nest) is None else 2)


def longest(nest: Nest) -> Expr:
    return functools.reduce(maximum, nest.lengths)


def staged_loads(nest: Nest) -> dict[Load, Expr]:
    """What the first round of reductions reads and no other row does, each with the length of its axis."""
    return {
        load: reduction.extent
        for reduction in nest.reduction_rounds()[0]
        for load in values_of(reduction.args, Load)
        if load.axes
        == (row_axis(nest.rows) + col_axis(reduction.extent)).variables
        - nest.rows.variables
        - reduction.extent.variables
        and not values_of([load], Reduction)
        and not any(source.axes for source in load.inputs())
    }
