"""The schedules of one segment: what its family suggests, bent by the spec's pins and by what the chip has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fusecache.codegen.context import settled
from fusecache.codegen.elements import natural_vector
from fusecache.codegen.layout import Layout
from fusecache.core.formula import Formula, evaluate
from fusecache.lower.segments import Segment

from . import FAMILIES, SCHEDULERS
from .family import Scheduler, Target
from .pins import PinError, own_name, read_knobs
from .schedule import COMMON_KNOBS, Option, Schedule

_SHORTEST_PEELED = 64


class Scheduling:
    def __init__(self, segment: Segment, pins: Mapping[str, Any], target: Target) -> None:
        self.segment, self.pins, self.target = segment, read_knobs(pins), target
        for knob in pins:
            if target.batch_invariant and own_name(knob) not in COMMON_KNOBS:
                raise PinError(
                    knob, f"{knob} cannot be pinned under batch_invariant, which fixes the order of the loops"
                )
        family = next(family for family in FAMILIES if family.accepts(segment.nests[0]))
        self._all = {one.schedule_type.scheduler: one(segment, target) for one in family.schedulers}
        usable = [one for one in self._all.values() if not one.refusal()]
        self.schedulers = family.choose(usable, self.pins)
        self.pinnable = family.pinnable(usable, self.schedulers)
        self.first, self.general = self.schedulers[0], self.schedulers[-1]
        self._lengths = self.general.peelable_lengths()

    def __getitem__(self, schedule: Schedule) -> Scheduler[Any]:
        return self._all[schedule.scheduler]

    def refusal(self, name: str) -> str:
        """Why the scheduler of this name cannot run the segment, or "" if it can."""
        if name in self._all:
            return self._all[name].refusal()
        family = next(family for family in reversed(FAMILIES) if SCHEDULERS[name] in family.schedulers)
        return "" if family.accepts(self.segment.nests[0]) else f"the segment {family.refusal}"

    def _pinned(self, schedule: Schedule) -> Schedule:
        scheduler = self[schedule]
        pinned: Schedule = scheduler.pinned(schedule.with_knobs(pdl=scheduler.gains_from_pdl()), self.pins)
        return pinned

    def objection_to_pins(self) -> str:
        return self.first.objection_to_pins([self._pinned(option.schedule) for option in self.first.defaults(False)])

    def option(self, schedule: Schedule, suits: tuple[Formula, ...] = (), is_rare: bool = False) -> Option | None:
        """The schedule with all that it needs of the sizes, or None if it can never run."""
        if not self.target.chip.has_clusters:
            schedule = schedule.with_knobs(staged=False, cluster=1, pdl=False)
        if schedule.scheduler not in self._all or self[schedule].refusal() or self[schedule].objection(schedule):
            return None
        needs, open_suits = settled(self[schedule].needs(schedule)), settled(suits)
        return None if needs is None or open_suits is None else Option(schedule, open_suits, needs, is_rare)

    def _heuristics(self, peel: bool) -> list[Option]:
        options: list[Option] = []
        for scheduler in [self.general] if peel else self.schedulers:
            for schedule, suits, _, is_rare in scheduler.defaults(peel):
                if (option := self.option(self._pinned(schedule), suits, is_rare)) is not None:
                    options.append(option)
                    if not option.suits + option.needs:
                        return options
        return options

    def _must_peel(self, lengths: Iterable[int | None]) -> bool:
        """Whether a row of one of these lengths, where known, is worth whole vectors and is not made of them."""
        vector = natural_vector(self.segment.nests[0])
        return any(length and length % vector and length >= _SHORTEST_PEELED for length in lengths)

    def defaults(self) -> list[Option]:
        """What to use without tuning on aligned tensors, in the order to try."""
        return self._heuristics(self._must_peel(length.constant for length in self._lengths))

    def peeled(self) -> list[Option]:
        """What to use without tuning on rows of any length and alignment, where the scheduler can peel."""
        return self._heuristics(peel=True) if self._lengths and natural_vector(self.segment.nests[0]) > 1 else []

    def for_short_rows(self, default: Schedule) -> list[tuple[Option, Layout]]:
        wanted = self[default].for_short_rows()
        options = ((self.option(self._pinned(one.schedule), one.suits), layout) for one, layout in wanted)
        return [(option, layout) for option, layout in options if option]

    def for_transposed_operands(self) -> list[Option]:
        options = (self.option(self._pinned(schedule)) for schedule, _ in self.general.for_transposed_operands())
        return list(filter(None, options))

    def candidates(self, sizes: Mapping[str, int]) -> list[Option]:
        """What the tuner times at these sizes. The first is what an untuned build would run."""
        peel = self._must_peel(length.at(sizes) for length in self._lengths)
        schedules = [s for one in ([self.general] if peel else self.schedulers) for s in one.candidates(sizes, peel)]
        options = [*self._heuristics(peel), *filter(None, (self.option(self._pinned(one)) for one in schedules))]
        fitting = dict.fromkeys(option.schedule for option in options if _fits(option, sizes))
        return list(filter(None, map(self.option, fitting)))

    def has_default(self, sizes: Mapping[str, int]) -> bool:
        """Whether the heuristics have a vectorised schedule for these sizes."""
        return any(_fits(option, sizes) for option in (*self.defaults(), *self.peeled()))

    def admits(self, schedule: Schedule) -> bool:
        """Whether the tuner could have chosen it. Another might compute something else, or add in another order."""
        if schedule == self.general.fallback():
            return True  # at sizes that nothing else can run
        if schedule.scheduler not in (scheduler.name for scheduler in self.schedulers):
            return False
        if not (self.target.batch_invariant and self.segment.nests[0].reductions):
            return True
        harmless = dict.fromkeys((*COMMON_KNOBS, "prefetch"), False)  # to the order of additions
        fixed = [*(option.schedule for option in (*self.defaults(), *self.peeled())), self.general.fallback()]
        return schedule.with_knobs(**harmless) in (one.with_knobs(**harmless) for one in fixed)

    def refinements(self, schedule: Schedule) -> list[Option]:
        """The schedule with each common knob that is not pinned flipped."""
        free = (knob for knob in COMMON_KNOBS if knob not in self.pins)
        flipped = (schedule.with_knobs(**{knob: not getattr(schedule, knob)}) for knob in free)
        return [option for option in map(self.option, flipped) if option and option.schedule != schedule]


def _fits(option: Option, sizes: Mapping[str, int]) -> bool:
    return all(evaluate(guard, sizes) for guard in option.suits + option.needs)
