"""The choices of one launch, from tuned and vectorised code down to code with no guards."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusecache.codegen.context import settled
from fusecache.codegen.layout import Layout
from fusecache.core.formula import Formula, check, names_in
from fusecache.kernels.family import TunedRange
from fusecache.kernels.generate import GeneratedKernel, generate
from fusecache.kernels.schedule import Option, Schedule
from fusecache.kernels.scheduling import Scheduling
from fusecache.lower.values import Load, values_of

Sizes = Mapping[str, int]


class Choice(NamedTuple):
    schedule: Schedule
    code: GeneratedKernel
    needs: tuple[Formula, ...]  # without these it is wrong
    suits: tuple[Formula, ...] = ()  # without these a later choice is faster
    tuned: bool = False

    @property
    def guards(self) -> tuple[Formula, ...]:
        return self.suits + self.needs


class Role(NamedTuple):
    """What the step's variant is for, which decides how much code it gets."""

    sizes: Sizes  # those that the variant is specialised for
    is_general: bool  # it ends with code for any call
    is_rare: bool  # it runs only for a few rows of enormous length
    splits_rows_next: bool  # a later variant takes the rows that are too long for a cluster
    copies_operands_next: bool  # the next variant takes the operands that tensor cores cannot read in place
    is_shortcut: bool  # a later variant takes the tensors that are not aligned
    serves_many_sizes: bool = True  # of a shortcut: or else its last default suits all of them


@dataclass
class Step:
    kernel: str
    scheduling: Scheduling
    fingerprint: str
    choices: list[Choice] = field(default_factory=list)

    def generate(self, option: Option, layout: Layout, in_haste: bool = False) -> Choice | None:
        code = generate(self.kernel, self.scheduling[option.schedule], option.schedule, layout, in_haste)
        try:
            for formula in () if layout is Layout.GENERAL else (*code.guards, code.launch["grid"]):
                check(formula)
        except ValueError:  # too long for the runtime, as for many loops of unrelated sizes in one launch
            return None
        needs = settled((*option.needs, *code.guards))
        return None if needs is None else Choice(option.schedule, code, needs, option.suits)

    def vectorized(self, option: Option, is_dynamic: bool) -> list[Choice]:
        """The option for free outer strides, after one for contiguous tensors where that makes better code."""
        rows = self.generate(option, Layout.ROWS)
        is_peeled = option.schedule.with_knobs(peel=False) != option.schedule
        if not rows:
            return [] if is_peeled else list(filter(None, [self.generate(option, Layout.DENSE)]))
        may_flatten = is_dynamic and rows.code.divisions and self.scheduling[option.schedule].merges_last_dims()
        if is_peeled and not (may_flatten and rows.code.scalar_accesses):
            return [rows]
        dense = self.generate(option, Layout.DENSE) if rows.code.scalar_accesses or may_flatten else None
        if dense and (
            dense.code.scalar_accesses < rows.code.scalar_accesses
            or (may_flatten and dense.code.divisions < rows.code.divisions)
        ):
            return [dense, rows]
        return [rows]

    def add_choices(self, role: Role, points: Sequence[tuple[Sizes, Schedule | None]]) -> None:
        """`points` has the sizes that the step is to be tuned at, each with its record's schedule if it has one."""
        scheduling, is_dynamic = self.scheduling, not role.sizes
        tuned, covers_all_sizes = self._tuned(role, points)
        peeled = scheduling.peeled() if is_dynamic and not (role.is_rare or role.is_shortcut) else []
        defaults = [] if covers_all_sizes else [one for one in scheduling.defaults() if not (one.is_rare and peeled)]
        general_suits: tuple[Formula, ...] = ()
        if role.splits_rows_next and len(peeled) > 1 and peeled[-1].is_rare:
            peeled, general_suits = peeled[:-1], peeled[-2].needs
        if role.copies_operands_next and scheduling.first.needs_aligned_operands:
            general_suits = (scheduling.first.cannot_copy_operands(),)
        if role.is_shortcut:
            untuned = defaults if role.serves_many_sizes else defaults[-1:]
        elif not role.is_rare:
            untuned = [*defaults, *peeled, *(scheduling.for_transposed_operands() if is_dynamic else [])]
        elif self._only_totals():
            untuned = []  # they are small, so where they are seldom run their general code will do
        else:
            untuned = defaults[-1:]
        lasts = {option.schedule.scheduler: option for option in defaults} if peeled else {}
        for option in dict.fromkeys((*tuned, *untuned)):
            self.choices += [choice._replace(tuned=option in tuned) for choice in self.vectorized(option, is_dynamic)]
            if option in lasts.values():
                self._add_code_for_short_rows(option.schedule)
        # Totals of parts that lie apart gain nothing from vectors, so their number must not bar the shortcut.
        reads_singly = role.is_shortcut and self._only_totals() and all(c.code.scalar_accesses for c in self.choices)
        if (role.is_general or reads_singly) and all(general_suits):
            self._add_general_code(role, general_suits, has_peeled_code=bool(peeled))

    def _add_code_for_short_rows(self, default: Schedule) -> None:
        for option, layout in self.scheduling.for_short_rows(default):
            made = self.vectorized(option, True) if layout is Layout.ROWS else [self.generate(option, layout)]
            for choice in filter(None, made):
                earlier = (one for one in self.choices if not one.suits or one.suits == choice.suits)
                if not any(set(one.needs) <= set(choice.needs) for one in earlier):
                    self.choices.append(choice)

    def _tuned(self, role: Role, points: Sequence[tuple[Sizes, Schedule | None]]) -> tuple[list[Option], bool]:
        """The options from tuning records, and whether they leave no sizes to the heuristics."""
        tuned_range, all_sizes = self.scheduling.first.tuned_range(), [sizes for sizes, _ in points]
        winners = [(winner, _nearest(sizes, all_sizes, role.sizes, tuned_range)) for sizes, winner in points if winner]
        leaves_gaps = not tuned_range.shares_between_points and any(suits for _, suits in winners)
        may_cover = bool(role.sizes) and not leaves_gaps and len(winners) == len(points) > 0
        if may_cover and len({winner for winner, _ in winners}) == 1:
            winners = [(winners[0][0], ())]
        tuned = [option for winner, suits in winners if (option := self.scheduling.option(winner, suits))]
        lighter = [
            option
            for one in tuned
            for sizes, winner in points
            if winner == one.schedule and (form := self.scheduling[winner].lighter(winner, sizes))
            if (option := self.scheduling.option(form, one.suits))
        ]
        return [*lighter, *tuned], may_cover and len(tuned) == len(points) and not any(option.needs for option in tuned)

    def _add_general_code(self, role: Role, suits: tuple[Formula, ...], has_peeled_code: bool) -> None:
        scheduler, only_totals = self.scheduling.general, self._only_totals()
        schedules = {Layout.GENERAL: scheduler.general_schedule(unroll=1 if role.is_rare and not only_totals else 2)}
        if not role.is_rare and not only_totals and scheduler.wants_strided_code(has_peeled_code):
            schedules = {Layout.STRIDED: scheduler.fallback(), **schedules}
        choices = (self.generate(Option(one, suits), layout, role.is_rare) for layout, one in schedules.items())
        self.choices += filter(None, choices)
        assert not self.choices[-1].needs, f"the general code has guards: {self.choices[-1].needs}"

    def _only_totals(self) -> bool:
        """Whether it reduces partial results from the workspace, and stores no more than the totals."""
        nests = self.scheduling.segment.nests
        is_short = all(nest.reductions and all(output.length == 1 for output in nest.outputs) for nest in nests)
        return is_short and all(load.buffer.workspace for nest in nests for load in values_of(nest.reductions, Load))


def _nearest(point: Sizes, points: Sequence[Sizes], fixed: Sizes, tuned_range: TunedRange) -> tuple[Formula, ...]:
    """The sizes that are nearer to this point than to another on a logarithmic scale, taking the last dim first."""
    deciding = {name for length in tuned_range.lengths for name in names_in(length.formula())}
    guards: list[Formula] = []
    for name, value in reversed(list(point.items())):
        if name in fixed:
            continue
        below = [other[name] for other in points if other[name] < value]
        above = [other[name] for other in points if other[name] > value]
        if name in deciding and not tuned_range.shares_between_points:
            below = [size for size in below if 4 * size >= value]
            above = [size for size in above if size <= 4 * value]
        if below or name in deciding:
            guards.append(("gt", name, math.isqrt(max(below) * value) if below else value // 2))
        if above or (name in deciding and value < tuned_range.settles_from):
            guards.append(("le", name, math.isqrt(min(above) * value) if above else value * 2))
        points = [other for other in points if other[name] == value]
    return tuple(guards)
