"""A kernel as the back end sees it, whatever it was written in."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from fusecache.core.dtypes import DType
from fusecache.core.errors import SpecError
from fusecache.core.formula import LEADING, Formula, evaluate, names_in

from .expr import Shape, size
from .program import Program, Requirement

V = TypeVar("V")


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """An input or a result."""

    name: str
    kind: str  # "tensor", "float", "int", "size" or "flag"
    text: str  # its type as the user wrote it, for messages
    dtype: str = ""  # a dtype's own name, or a type variable
    dims: Shape = ()
    has_default: bool = False
    default: Any = None

    @property
    def leading(self) -> bool:
        return self.dims[:1] == (size(LEADING),)

    @property
    def optional(self) -> bool:
        return self.kind == "tensor" and self.has_default

    def size_names(self) -> list[str]:
        if self.kind == "size":
            return [self.name]
        return [variable.name for dim in self.dims for variable in sorted(dim.variables)]


class Case(NamedTuple):
    """The kernel for one choice of dtypes and flags."""

    types: dict[str, DType]
    flags: dict[str, bool]  # for an optional tensor, whether it is there
    size_names: list[str]
    solve: list[tuple[str, str, Formula]]  # each dim, the tensor that gives it, and how
    program: Program
    samples: dict[str, Program]

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in (*self.types.items(), *self.flags.items()))

    def broken_by(self, sizes: Mapping[str, int], with_samples: bool = False) -> Requirement | None:
        """The first requirement that `sizes`, which may be only some of them, are enough to break."""
        programs = [self.program, *(self.samples.values() if with_samples else ())]
        for requirement in (requirement for program in programs for requirement in program.requires):
            if names_in(requirement.test) <= sizes.keys() and not evaluate(requirement.test, sizes):
                return requirement
        return None


class KernelDefinition(ABC):
    name: str
    doc: str
    signature: str
    types: dict[str, list[DType]]
    inputs: Sequence[Declaration]
    outputs: Sequence[Declaration]  # the last of them are `saved`
    saved: Sequence[Declaration]
    backward: str | None  # the name of the kernel that computes the gradients
    training: str | None = None  # the kernel that runs in this one's place where autograd records a call
    foreach = False  # a call may then bring a list for each argument
    is_derived = False  # only autograd calls such a kernel
    is_derived_backward = False  # a call may then leave any of the outputs out
    donatable: Sequence[str] = ()  # the inputs of a derived backward that only the training forward has seen
    # The gradients that it does not compute, each with the one that it equals.
    same_gradients: Mapping[str, str] = MappingProxyType({})
    size_names: list[str]
    batch_invariant: bool
    pins: Mapping[str, Any]  # the knobs that the user has fixed
    specializations: list[dict[str, int]]
    tune: list[dict[str, list[int]]]
    used_sizes: Sequence[Mapping[str, int]] = ()  # at which it is tuned too, since a service called it so

    @property
    @abstractmethod
    def source(self) -> tuple[str, ...]:
        """The texts from which another process, such as a tuning worker, can read it again."""

    @property
    @abstractmethod
    def formula_hash(self) -> str:
        """Of its spec. Comments, layout and the keys that are only about speed do not count."""

    @property
    @abstractmethod
    def cases(self) -> list[Case]:
        """Made on first use, since a kernel that is in the compile cache needs none."""

    @abstractmethod
    def cache_key(self) -> object | None:
        """All that the kernel is made from, or None if it must be read again by every build."""

    @abstractmethod
    def reads_before_writing(self, case: Case, written: str, read: str) -> bool:
        """Whether the result is the same if the input `read` is the input `written` as if it is a copy of that."""

    @abstractmethod
    def warn(self, text: str) -> None:
        """Shows a warning, in this build and in each later one."""

    @abstractmethod
    def error(self, path: tuple[str | int, ...], message: str, hint: str = "", on_key: bool = False) -> SpecError:
        """An error at the place where the setting `path` was written, such as `("schedule", "unroll")`."""


def combinations(table: Mapping[str, list[V]]) -> list[dict[str, V]]:
    return [dict(zip(table, values)) for values in itertools.product(*table.values())]
