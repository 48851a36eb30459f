"""Reductions along the contiguous axis: a group of threads owns a row, and short rows share a block.

Between its passes a row waits in registers (`resident`), in shared memory (`staged`), or nowhere, and is then read
again. With `cluster`, a row's group spans several blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusecache.codegen.elements import merges_last_dims, natural_vector, streams
from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.core.formula import Formula
from fusecache.ir.expr import Expr
from fusecache.ir.ops import OPS
from fusecache.lower.carry import CARRIES, parts_of
from fusecache.lower.cost import WIDEST_HALO, blocks_to_saturate, neighbourhoods, spread_along
from fusecache.lower.nests import Nest, col_axis, row_axis
from fusecache.lower.online import has_online_form, in_fewer_passes
from fusecache.lower.segments import Segment
from fusecache.lower.values import Compute, Load, values_of, variable_of

from ..family import Launch, Scheduler, Target
from ..schedule import Option, Schedule
from ..tile.transpose import emit_beside
from .row_code import RowWriter
from .row_shape import RowSchedule, RowShape, longest, staged_loads

_MOST_EXCHANGE_BYTES = 32 << 10  # of the 48 KiB that a kernel may declare
_FEW_LOADS = 4
_MOST_HELD_REGISTERS = 192  # of a thread's 255


class RowScheduler(Scheduler[RowSchedule]):
    schedule_type, headers = RowSchedule, ("online.cuh", "cluster.cuh")
    may_compile_in_haste = True

    def __init__(self, segment: Segment, target: Target) -> None:
        super().__init__(segment, target)
        self._carries = parts_of(self.nest) is not None
        self._may_span_blocks = self.chip.has_clusters and len(segment.nests) == 1

    def _shape(self, schedule: RowSchedule) -> RowShape:
        return RowShape(self.segment, self.target, schedule)

    def defaults(self, peel: bool) -> list[Option]:
        nest, plain = self.nest, RowSchedule(natural_vector(self.nest), peel=peel)
        if self.target.batch_invariant:
            # One width and one order of additions for each length, wherever the row is kept.
            fixed = replace(plain, unroll=2, threads=512)
            return [Option(fixed)] if peel else [Option(replace(fixed, resident=True)), Option(fixed)]
        if self._carries:
            return list(map(Option, self._carrying(plain)))

        def up_to(vectors: int) -> tuple[Formula, ...]:
            return (("le", longest(nest).formula(), vectors * plain.vector),)

        online, has_weights, options = has_online_form(nest), _has_weights(nest), []
        streamed = replace(plain, unroll=2 if peel else 4, threads=256, online=online)
        has_halves = ("eq", (longest(nest) % 8).formula(), 4)
        if _has_one_pass(nest):
            if peel and plain.vector <= 4:  # in a short row, single wide elements cost less than two partial vectors
                options.append(Option(RowSchedule(1, 8, 256, online=online), up_to(512)))
            if peel and plain.vector == 8 and len(self.segment.nests) == 1:
                options.append(Option(RowSchedule(4, 4, 256, online=online), (has_halves, *up_to(256))))
            if online and not peel:
                options.append(Option(replace(streamed, online=False, resident=True), up_to(256)))
            if self._may_span_blocks and not peel and not self._totals_parts():
                few = ("lt", nest.rows.formula(), self._enough_blocks(streamed.threads))
                is_long = ("ge", longest(nest).formula(), 4096 * plain.vector)
                options.append(Option(replace(streamed, threads=1024, cluster=8), (few, is_long)))
            return [*options, Option(streamed)]
        resident = replace(plain, unroll=4, threads=128, resident=True, prefetch=has_weights and not peel)
        if not peel:
            if len(_swept_loads(nest)) > _FEW_LOADS:  # instructions then count, and one warp needs fewer than two
                has_three = ("gt", longest(nest).formula(), 64 * plain.vector)
                options.append(Option(replace(resident, unroll=3), (has_three, *up_to(96))))
            options.append(Option(replace(resident, unroll=2), up_to(512)))
        elif len(self.segment.nests) == 1:
            if plain.vector == 8:
                options.append(Option(replace(resident, vector=4, peel=False), (has_halves, *up_to(256))))
            # Peeled vectors take many registers and compile slowly, so a thread has fewer if it reads several tensors.
            unroll = 3 if sum(isinstance(access, Load) for access in streams(nest)) == 1 else 2
            options.append(Option(replace(resident, unroll=unroll), up_to(768)))
        streamed = replace(streamed, threads=1024, unroll=1) if peel else replace(streamed, threads=512)
        exchange_bytes = self._shape(replace(resident, cluster=8, online=online)).exchange_bytes
        if not self._may_span_blocks or not staged_loads(nest) or exchange_bytes > _MOST_EXCHANGE_BYTES:
            return [*options, Option(streamed)] if peel else [*options, Option(resident), Option(streamed)]
        # On an H100 registers reach the memory floor and shared memory 95% of it, so staging is for what does not fit.
        if not peel:
            options.append(Option(replace(resident, threads=256, cluster=8, online=online), up_to(8192)))
        # Several blocks must fit on a multiprocessor, so that one's loads overlap another's arithmetic.
        has_narrow_pair = len(staged_loads(nest)) > 1 and plain.vector > 4
        threads = (512 if has_weights and not peel else 256) // (2 if has_narrow_pair else 1)
        cluster = 8 if peel or exchange_bytes > _MOST_EXCHANGE_BYTES // 2 else 16
        staged = replace(plain, unroll=8, threads=threads, staged=True, cluster=cluster, online=online)
        # The larger cluster is for smaller blocks. Few of them fit on a GPU if each fills a multiprocessor.
        suits = tuple(self.needs(replace(staged, cluster=8))) if cluster > 8 else ()
        return [*options, Option(staged, suits), Option(streamed, is_rare=True)]

    def _carrying(self, plain: RowSchedule) -> list[RowSchedule]:
        """From the schedule for the shortest rows to that for the longest."""
        unroll = 2 if plain.vector == 4 else 1  # eight elements of 32 bits or fewer
        narrow = replace(plain, unroll=unroll, threads=128, resident=True, prefetch=True, evict=True)
        wide = replace(narrow, unroll=2 * unroll)
        spread = replace(wide, threads=256, cluster=8 if self._may_span_blocks else 1)
        if sum(store.combine in CARRIES for store in self.nest.stores) == 1:
            return [narrow, wide, spread] if self._may_span_blocks else [narrow, wide]
        # Several sums leave few threads on a multiprocessor. Each must then have much of the row on its way.
        largest = (replace(spread, unroll=count) for count in (8, 6, 4))
        spread = next((one for one in largest if self._shape(one).held_registers <= _MOST_HELD_REGISTERS), spread)
        return [narrow, wide, replace(narrow, unroll=3 * unroll), spread]

    def gains_from_pdl(self) -> bool:
        """Blocks that carry sums all run to the end. Started early, they crowd the multiprocessors that free first."""
        return not self._carries

    def _enough_blocks(self, threads: int) -> int:
        """To keep memory busy, or for costly terms to fill every multiprocessor."""
        terms = values_of(in_fewer_passes(self.nest).reductions, Compute)
        if any(OPS[term.op].costly and len(term.axes) > 1 for term in terms):
            return self.chip.multiprocessors * self.chip.threads_per_multiprocessor // threads
        return 2 * blocks_to_saturate(threads * 64)

    def _totals_parts(self) -> bool:
        return all(access.buffer.workspace for access in streams(self.nest))

    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[RowSchedule]:
        if self.target.batch_invariant:
            first = self.defaults(peel)[0].schedule
            assert isinstance(first, RowSchedule)
            return [replace(first, prefetch=True)]
        plain = RowSchedule(natural_vector(self.nest), peel=peel, evict=self._carries)
        count = self._shape(plain).vectors(self.nest, longest(self.nest)).at(sizes)
        found: dict[object, RowSchedule] = {}
        for schedule in self._all_candidates(plain, self.nest.rows.at(sizes), count):
            shape = self._shape(schedule)
            width, height, blocks = (one.at(sizes) for one in (shape.width, shape.rows_per_block, shape.blocks_per_row))
            if schedule.resident and schedule.unroll > 1 and 3 * width * blocks * schedule.unroll > 4 * count:
                continue  # over a quarter of its threads would idle
            code = replace(schedule, threads=0, cluster=0, unroll=0 if schedule.staged else schedule.unroll)
            found.setdefault((code, width, height, blocks), schedule)
        return list(found.values())

    def _all_candidates(self, plain: RowSchedule, rows: int, count: int) -> Iterator[RowSchedule]:
        """For `rows` rows of `count` vectors."""
        online, has_one_pass, is_few = (
            has_online_form(self.nest),
            _has_one_pass(self.nest),
            rows < self.chip.full_wave // 2,
        )
        prefetches = (False, True) if _has_weights(self.nest) or self._carries else (False,)
        for unroll, threads, prefetch in itertools.product((1, 2, 3, 4, 6, 8), (128, 256), prefetches):
            yield replace(plain, unroll=unroll, threads=threads, resident=True, prefetch=prefetch)
        if self._carries:
            for unroll, threads in itertools.product((2, 3, 4, 6, 8), (256, 512)):
                if self._may_span_blocks and count > 512:
                    yield replace(plain, unroll=unroll, threads=threads, resident=True, prefetch=True, cluster=8)
            return
        cluster = 8 if self._may_span_blocks and is_few else 1
        for unroll, threads in itertools.product((2, 4), (256, 512, 1024)):
            if has_one_pass or (count >= 1024 and (unroll, threads) == (4, 1024)):
                yield replace(plain, unroll=unroll, threads=threads, online=online, cluster=cluster)
        if not self._may_span_blocks:
            return
        spread = replace(plain, resident=True, cluster=16, online=online, prefetch=prefetches[-1])
        if is_few and 256 <= count <= 2048:
            yield from (replace(spread, unroll=1, threads=threads) for threads in (64, 128, 256))
        if count > 1024 and not has_one_pass:
            for unroll, threads in ((8, 128), (16, 128), (8, 256), (16, 256), (4, 512), (8, 512)):
                yield replace(plain, unroll=unroll, threads=threads, staged=True, cluster=16, online=online)
        if count > 1024:
            for unroll, threads in ((2, 256), (4, 128), (4, 256), (4, 512), (8, 128), (8, 256)):
                for is_online in (online, online and has_one_pass):
                    yield replace(spread, unroll=unroll, threads=threads, online=is_online)

    def fallback(self) -> Schedule:
        return self.general_schedule(unroll=8)

    def general_schedule(self, unroll: int) -> Schedule:
        return self.defaults(peel=True)[-1].schedule if self.target.batch_invariant else RowSchedule(1, unroll, 256)

    def needs(self, schedule: RowSchedule) -> list[Formula]:
        shape, tests = self._shape(schedule), list[Formula]()
        if schedule.online:
            tests += [("ge", length.formula(), 1) for nest in self.segment.nests for length in nest.lengths]
        if schedule.resident:
            tests.append(("le", shape.width.formula(), shape.most_threads))
        if schedule.staged:
            tests.append(("le", shape.shared_bytes.formula(), self.chip.staging_bytes - shape.exchange_bytes))
        return [*tests, shape.exchange_bytes <= _MOST_EXCHANGE_BYTES]

    def objection(self, schedule: RowSchedule) -> str:
        if schedule.resident and schedule.staged:
            return "a row is either resident or staged"
        if (schedule.staged or schedule.cluster > 1) and len(self.segment.nests) > 1:
            return "staging and clusters need a segment with a single loop"
        if self._carries and (not schedule.resident or schedule.peel):
            return "sums that are carried from row to row need a resident row that is not peeled"
        return ""

    def pinned(self, schedule: RowSchedule, pins: Mapping[str, Any]) -> RowSchedule:
        if pins.get("resident") or pins.get("staged"):
            schedule = replace(schedule, resident=False, staged=False)
        return schedule.with_knobs(**pins)

    def objection_to_pins(self, defaults: Sequence[RowSchedule]) -> str:
        return "" if self._carries else self.objection(defaults[0])

    def runs_any_call(self) -> bool:
        return not self._carries

    def merges_last_dims(self) -> bool:
        return any(merges_last_dims(self.nest.stores, col_axis(length)) for length in self.nest.lengths)

    def peelable_lengths(self) -> list[Expr]:
        nests = [nest for nest in self.segment.nests if nest.reductions]
        if any(nest.group_sizes or parts_of(nest) is not None for nest in nests):
            return []
        if any(_has_wide_neighbours(nest) for nest in nests) and not self.target.batch_invariant:
            return []
        return [length for nest in nests for length in nest.lengths]

    def launch(self, schedule: RowSchedule) -> Launch:
        shape = self._shape(schedule)
        most_threads = (shape.width * shape.rows_per_block).constant or shape.most_threads
        shared_bytes = shape.shared_bytes if schedule.staged else None
        return Launch(shape.width, shape.rows_per_block, most_threads, shape.blocks_per_row, shared_bytes)

    def emit(self, scope: Scope, nest: Nest, schedule: RowSchedule, block: ThreadBlock) -> Expr:
        if not nest.reductions:
            return emit_beside(scope, nest, schedule, block, schedule.peel)
        return RowWriter(scope, nest, self._shape(schedule), block).write()


def _has_one_pass(nest: Nest) -> bool:
    nest = in_fewer_passes(nest)
    return all(output.length == 1 for output in nest.outputs) and len(nest.reduction_rounds()) == 1


def _has_wide_neighbours(nest: Nest) -> bool:
    """Shifted loads would each need a peeled window. Where elements have 4 bytes, single ones are faster."""
    groups = [group for group in neighbourhoods(values_of(nest.stores, Load)) if group[0].buffer.dtype.size >= 4]
    cols = [variable_of(col_axis(length)) for length in nest.lengths]
    return any(0 < spread_along(group, col) <= WIDEST_HALO for group in groups for col in cols)


def _swept_loads(nest: Nest) -> list[Load]:
    swept = {col_axis(length).atom for length in nest.lengths}
    return [load for load in values_of(nest.stores, Load) if not swept.isdisjoint(load.axes)]


def _has_weights(nest: Nest) -> bool:
    """Whether it reads rows of something much smaller than its main input, as weights are."""
    return any(row_axis(nest.rows).atom not in load.axes or load.inputs() for load in _swept_loads(nest))
