"""What a kernel family and its schedulers provide. The rest of the compiler knows them only through this."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from fusecache.codegen.layout import Layout
from fusecache.codegen.loops import ThreadBlock
from fusecache.codegen.scope import Scope
from fusecache.core.chips import Chip
from fusecache.core.formula import Formula
from fusecache.ir.expr import ONE, Expr, lift
from fusecache.ir.graph import Node
from fusecache.lower.nests import Nest
from fusecache.lower.pieces import Piece
from fusecache.lower.segments import Scratch, Segment

from .schedule import Option, Schedule

S = TypeVar("S", bound=Schedule)


class Target(NamedTuple):
    chip: Chip
    batch_invariant: bool = False  # each row's bits must depend on that row alone
    foreach: bool = False  # functions get twins that take several calls in one launch


class Launch(NamedTuple):
    """A launch but for its grid, which `Scheduler.emit` gives."""

    width: Expr
    height: Expr
    most_threads: int  # that a block can have, at any sizes
    cluster: Expr = ONE
    shared_bytes: Expr | None = None  # of dynamic shared memory

    @classmethod
    def of(cls, threads: int) -> Launch:
        return cls(lift(threads), ONE, threads)


class TunedRange(NamedTuple):
    """How far from the sizes that it was tuned at a schedule can be trusted."""

    lengths: Sequence[Expr]  # the sizes that decide the best schedule. Beyond a factor of 2, heuristics take over.
    shares_between_points: bool = True  # whether two tuned points, however far apart, divide all sizes between them
    settles_from: float = math.inf  # a length from which the best schedule no longer changes


class Scheduler(ABC, Generic[S]):
    """One way to map a segment's loops to threads. Only the abstract methods must be written."""

    schedule_type: ClassVar[type[Schedule]]
    version: ClassVar[int] = 1  # raised when a change makes old tuning records misleading
    in_fingerprint: ClassVar[bool] = True  # False if it joined its family later, and the others' records still hold
    headers: ClassVar[tuple[str, ...]] = ()  # beyond fusecache.cuh

    may_compile_in_haste: ClassVar[bool] = False  # NVRTC's fast mode does for its seldom-run general code
    needs_sm_90a: ClassVar[bool] = False
    awaits_previous_kernel: ClassVar[bool] = False  # under `pdl`, `emit` places the wait itself
    needs_aligned_operands: ClassVar[bool] = False  # a further variant copies those that are not
    pins_must_hold: ClassVar[bool] = False  # no other form of the kernel stands in where pinned knobs conflict

    def __init__(self, segment: Segment, target: Target) -> None:
        self.segment, self.nest, self.target, self.chip = segment, segment.nests[0], target, target.chip

    @property
    def name(self) -> str:
        return self.schedule_type.scheduler

    def refusal(self) -> str:
        """Why it cannot run this segment, which its family has accepted, or "" if it can."""
        return ""

    @abstractmethod
    def defaults(self, peel: bool) -> list[Option]:
        """What to use without tuning, in the order to try. With `peel`, for rows of any length and alignment."""

    @abstractmethod
    def candidates(self, sizes: Mapping[str, int], peel: bool) -> list[S]:
        """What the tuner should time at these sizes."""

    def fallback(self) -> Schedule:
        """A schedule that is right at any size and alignment. The last scheduler of a family must have one."""
        raise NotImplementedError

    def needs(self, schedule: S) -> list[Formula]:
        """The conditions on sizes under which the schedule is correct."""
        return []

    def objection(self, schedule: S) -> str:
        """Why these knobs can never hold together, or "" if they can."""
        return ""

    @abstractmethod
    def launch(self, schedule: S) -> Launch: ...

    @abstractmethod
    def emit(self, scope: Scope, nest: Nest, schedule: S, block: ThreadBlock) -> Expr:
        """Writes the code of one of the segment's nests into `scope`, and returns how many blocks that takes."""

    # The rest refines how the planner and the tuner treat its schedules.

    def gains_from_pdl(self) -> bool:
        """Whether an untuned schedule should start while the kernel before it ends."""
        return True

    def peelable_lengths(self) -> list[Expr]:
        """The lengths that must be whole vectors unless it peels. None of them if it cannot peel this segment."""
        return []

    def lighter(self, schedule: S, sizes: Mapping[str, int]) -> S | None:
        """A form of a tuned schedule that needs more of the sizes, and is faster at these. It is tried first."""
        return None

    def for_short_rows(self) -> list[tuple[Option, Layout]]:
        """What to try after its defaults, where the sizes are not whole vectors."""
        return []

    def merges_last_dims(self) -> bool:
        """Whether contiguous tensors get code of their own, in which a vector runs on from one row into the next."""
        return False

    def pinned(self, schedule: S, pins: Mapping[str, Any]) -> S:
        return schedule.with_knobs(**pins)

    def objection_to_pins(self, defaults: Sequence[S]) -> str:
        """Why a spec's pins are of no use here, given what they make of the defaults."""
        return self.objection(defaults[0])

    def tuned_range(self) -> TunedRange:
        return TunedRange([length for nest in self.segment.nests for length in nest.lengths])

    def runs_any_call(self) -> bool:
        """False if the segment's form has no general code, so that another variant must follow."""
        return True

    def wants_strided_code(self, has_peeled_code: bool) -> bool:
        """Whether code for any strides with 32-bit indices is worth compiling before that with 64-bit ones."""
        return not has_peeled_code

    def general_schedule(self, unroll: int) -> Schedule:
        """The fallback for 64-bit indices, which are slow to compile if unrolled much more than this."""
        return self.fallback()

    def for_transposed_operands(self) -> list[tuple[S, frozenset[str]]]:
        """Schedules for calls that pass transposed views, each with the names of those tensors."""
        return []

    def reads_in_place(self, sizes: Mapping[str, int]) -> bool:
        """Whether contiguous operands of these sizes need no aligned copy."""
        return True

    def cannot_copy_operands(self) -> Formula:
        """When a call must get the general code rather than aligned copies."""
        return False


class Family(ABC):
    """The schedulers of one kind of loop."""

    refusal: ClassVar[str]  # completes "the segment ..." for one that it does not accept
    schedulers: ClassVar[tuple[type[Scheduler[Any]], ...]]  # in the order to try

    @abstractmethod
    def accepts(self, nest: Nest) -> bool:
        """Whether a segment that starts with this nest is of this family, if no earlier one has taken it."""

    def place(self, piece: Piece, origins: Mapping[Expr, Node], stored: Collection[Node]) -> Nest | None:
        """The nest of a piece that uses this family's own kind of value, or None to leave it to rows and columns.

        It raises `MustStore` for the nodes that cannot be fused. `origins` has the node behind each bound axis.
        """
        return None

    def scratch(self, nest: Nest) -> Scratch:
        return Scratch()

    def shares_launch(self, host: Nest, other: Nest) -> bool:
        """For a host that would run alone: whether the other nest can take further blocks of its launch."""
        return False

    def choose(self, usable: list[Scheduler[Any]], pins: Mapping[str, Any]) -> list[Scheduler[Any]]:
        """The schedulers that get code, out of those that do not refuse. The last gives the general code."""
        first = next((one for one in usable if one.name == pins.get("scheduler")), None)
        return list(dict.fromkeys([first, usable[-1]])) if first else usable

    def pinnable(self, usable: list[Scheduler[Any]], chosen: list[Scheduler[Any]]) -> list[Scheduler[Any]]:
        """Those whose name and knobs a spec may pin."""
        return chosen
