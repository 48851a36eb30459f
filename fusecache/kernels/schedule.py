"""Schedules: the knobs of one scheduler, with their values."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from fusecache.core.formula import Formula

V = TypeVar("V")

VECTORS = (1, 2, 4, 8, 16)
UNROLLS = tuple(range(1, 17))
THREADS = (32, 64, 128, 256, 512, 1024)
CLUSTERS = (1, 2, 4, 8, 16)
STAGES = tuple(range(2, 17))
TILE_ROWS, TILE_COLUMNS = (8, 16, 64, 128, 256), (16, 32, 64, 96, 128, 192, 256)
# They change no loop, so the tuner tries them on its leaders alone.
COMMON_KNOBS = ("pdl", "evict")
# How tuning records spell some knobs. Specs may use either name.
STORED_NAMES = {"pdl": "overlap", "tile_m": "height", "tile_n": "width", "threads_down": "depth"}


def knob(default: V, values: tuple[Any, ...] = (False, True), is_optional: bool = False) -> V:
    """A field that specs may pin, and that tuning records keep. They leave out an optional one at its default."""
    return dataclasses.field(default=default, metadata={"values": values, "is_optional": is_optional})


@dataclass(frozen=True, kw_only=True)
class Schedule:
    scheduler: ClassVar[str]  # its name in specs and records
    pdl: bool = knob(False)  # programmatic dependent launch: it may start while the kernel before it ends
    evict: bool = knob(False)  # what is streamed leaves the caches first

    @classmethod
    @functools.cache
    def knobs(cls) -> dict[str, tuple[Any, ...]]:
        """Each with its legal values, in the order in which they are shown."""
        in_order = sorted(
            dataclasses.fields(cls), key=lambda field: (field.name != "vector", field.name in COMMON_KNOBS)
        )
        return {field.name: field.metadata["values"] for field in in_order if field.metadata}

    def with_knobs(self, **values: Any) -> Self:
        """Passes over the knobs that this scheduler lacks."""
        return dataclasses.replace(self, **{name: value for name, value in values.items() if name in self.knobs()})

    def stored(self) -> dict[str, Any]:
        """As a tuning record has it."""
        optional = (field for field in dataclasses.fields(self) if field.metadata.get("is_optional"))
        unset = {field.name for field in optional if getattr(self, field.name) == field.default}
        knobs = {STORED_NAMES.get(name, name): getattr(self, name) for name in self.knobs() if name not in unset}
        return {"scheduler": self.scheduler, **knobs}

    def __str__(self) -> str:
        """As in `row vector=8 unroll=2 threads=128 resident`. What is switched off is left out."""
        words = [self.scheduler]
        for name in self.knobs():
            value = getattr(self, name)
            if value is True:
                words.append(name)
            elif value and (name, value) not in (("cluster", 1), ("split", 1)):
                words.append(f"{name}={value}")
        return " ".join(words)


@dataclass(frozen=True)
class VectorSchedule(Schedule):
    """The knobs that most schedulers start with."""

    vector: int = knob(1, VECTORS)  # neighbouring elements that a thread takes together
    unroll: int = knob(1, UNROLLS)  # vectors that a thread has in flight
    threads: int = knob(256, THREADS)  # in a block


class Option(NamedTuple):
    """A schedule, and the sizes that it is for."""

    schedule: Schedule
    suits: tuple[Formula, ...] = ()  # where it is the one to choose
    needs: tuple[Formula, ...] = ()  # where it is correct
    is_rare: bool = False  # not worth compiling where the peeled options can stand in
