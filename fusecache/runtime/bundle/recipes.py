"""A kernel's description for one architecture, parsed and checked a part at a time, as calls need it.

A kernel has a case for each combination of dtypes and flags. A case has variants, a variant has steps, and a step has
choices, each of which is a launch, a fill or a skip. docs/formats.md describes the JSON.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ...core.dispatch import dispatch
from ...core.dtypes import DTYPES
from ...core.errors import BundleError, too_new
from ...core.formula import Formula, all_hold, check, evaluate, with_shared_parts
from ..cuda.interface import MAX_MAP_DIMS, TENSOR_MAP_WORDS, Geometry
from .signature import Signature

CODES = {"bool": "?", "u8": "B", "i8": "b", "i16": "h", "i32": "i", "u32": "I", "i64": "q", "f32": "f", "f64": "d"}
MAX_PARAMETER_BYTES = 32764  # the driver's limit
MAX_LEADING_DIMS = 8  # that a kernel can walk, after neighbours have been merged
_WORKSPACE_ALIGNMENT = 256


class TensorMapRecipe(NamedTuple):
    position: int
    tensor: str
    element_bytes: int
    rank: int
    formulas: list[Formula]  # its start in bytes from the tensor's address, its box, its sizes and its strides


class Parameters:
    """A launch's parameters as one list of values, which `layout` packs.

    Each kind of parameter has a list here of its positions among those values, and a loop in `Plan` that fills them.
    """

    def __init__(self, described: list[Any]) -> None:
        # Filled once for each plan.
        self.sizes: list[tuple[int, Formula]] = []
        self.leading: list[tuple[int, str]] = []
        # Filled whenever the call's `float` and `int` arguments change.
        self.numbers: list[tuple[int, str, Formula]] = []
        # Filled on every call.
        self.pointers: list[tuple[int, str]] = []
        self.tensor_maps: list[TensorMapRecipe] = []
        self.codes: list[str] = []  # for `struct`, one for each value
        if len(described) > MAX_PARAMETER_BYTES // 8:
            raise ValueError("a launch has too many parameters")
        self._positions = []
        self._byte_offsets: dict[int, int] = {}
        for kind, *details in described:
            self._positions.append(len(self.codes))
            self.codes += self._add(kind, details, len(self.codes))
        self.layout = struct.Struct("".join(self.codes))
        if self.layout.size > MAX_PARAMETER_BYTES:
            raise ValueError("a launch has too many parameters")
        # Only the cubin knows where it wants a tensor map, so such a launch passes its parameters one by one.
        self.offsets = self.starts() if self.tensor_maps else []

    def starts(self) -> list[int]:
        """The byte at which each parameter starts."""
        return [self.byte_offset(position) for position in self._positions]

    def byte_offset(self, position: int) -> int:
        if position not in self._byte_offsets:
            end = struct.calcsize("".join(self.codes[: position + 1]))
            self._byte_offsets[position] = end - struct.calcsize(self.codes[position])
        return self._byte_offsets[position]

    def _add(self, kind: str, details: list[Any], position: int) -> str:
        """Lists one parameter under its kind, and gives the codes of its values."""
        if kind == "pointer":
            self.pointers.append((position, details[0]))
            return "Q"
        if kind == "leading":
            self.leading.append((position, details[0]))
            return "q" * (1 + 2 * MAX_LEADING_DIMS)
        if kind == "tensor_map":
            name, dtype, start, sizes, strides, box = details
            if not 1 <= len(sizes) == len(box) == len(strides) + 1 <= MAX_MAP_DIMS:
                raise ValueError("a tensor map has no proper rank")
            formulas = _checked([start, *box, *sizes, *strides])
            self.tensor_maps.append(TensorMapRecipe(position, name, DTYPES[dtype].size, len(box), formulas))
            return "Q" * TENSOR_MAP_WORDS
        if kind not in ("size", "number"):
            raise too_new("parameter", kind)
        dtype, formula = details
        if dtype not in CODES:
            raise too_new("parameter", dtype)
        if kind == "size":
            self.sizes.append((position, _of_sizes(formula)))
        else:
            self.numbers.append((position, dtype, check(formula)))
        return CODES[dtype]


class Choice:
    """One way to run a step."""

    def __init__(self, described: Mapping[str, Any]) -> None:
        self.described, self.kind = described, described["kind"]
        if self.kind not in ("launch", "fill", "skip"):
            raise too_new("step", self.kind)

    @cached_property
    def guards(self) -> list[Formula]:
        return _checked(self.described["guards"])

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.described["parameters"])

    @cached_property
    def _geometry(self) -> list[Formula]:
        launch = self.described
        block_x, block_y = launch["block"]
        return _checked([launch["grid"], block_x, block_y, launch.get("shared", 0), launch.get("cluster", 1)])

    def geometry(self, names: Mapping[str, Any]) -> Geometry:
        sizes = [evaluate(formula, names) for formula in self._geometry]
        return Geometry._make((*sizes, bool(self.described.get("overlap"))))


class Variant:
    def __init__(self, described: Mapping[str, Any]) -> None:
        self._described, self.label = described, str(described["label"])
        self.guards = _checked(described["guards"])
        self._buffers = [(name, _of_sizes(size)) for name, size in described["workspace"]]

    @cached_property
    def steps(self) -> list[list[Choice]]:
        return [[Choice(choice) for choice in step] for step in self._described["steps"]]

    def workspace(self, names: Mapping[str, Any]) -> tuple[dict[str, int], int]:
        """Where each buffer starts in the workspace, and the workspace's size, in bytes."""
        offsets, end = {}, 0
        for name, formula in self._buffers:
            if (size := evaluate(formula, names)) < 0:
                raise ValueError("a buffer has a negative size")
            offsets[name] = end
            end += size + -size % _WORKSPACE_ALIGNMENT
        return offsets, end


class Case:
    """The kernel for one combination of dtypes and flags."""

    def __init__(self, described: Mapping[str, Any], signature: Signature) -> None:
        self.described = described
        slots = {name: argument.slot for name, argument in signature.by_name.items()}
        self.solve = [(dim, source, check(formula)) for dim, source, formula in described["solve"]]
        self.origins = {dim: source for dim, source, _ in self.solve}
        self.requires = [(check(one["test"]), one["text"]) for one in described["requires"]]
        self.writes = sorted({slots[name] for name in described["writes"]})
        self.unused = {slots[name]: check(test) for name, test in described.get("unused", {}).items()}
        self.aliases = {(slots[output], slots[input]) for output, input in described["aliases"]}

    @cached_property
    def _variants(self) -> list[Variant]:
        return [Variant(variant) for variant in self.described["variants"]]

    def choose(self, names: Mapping[str, Any], can_run: Callable[[Choice], bool]) -> tuple[Variant, list[Choice]]:
        """The first variant whose guards hold and that has a choice for each step that holds and can run."""
        if found := dispatch(
            self._variants,
            lambda variant: all_hold(variant.guards, names),
            lambda variant: variant.steps,
            lambda choice: all_hold(choice.guards, names) and can_run(choice),
        ):
            return found
        raise BundleError("the bundle has no variant for these arguments")


class Recipes:
    def __init__(self, description: Mapping[str, Any]) -> None:
        self.signature = signature = Signature(description)
        self.images = [str(image) for image in description["images"]]
        # In format 1 each image has one function, and all have one name.
        names = description["functions"] if "functions" in description else [description["function"]] * len(self.images)
        self.functions = list(zip(self.images, map(str, names), strict=True))
        # With the dtypes, these select a case: the flags, and whether each optional tensor is there.
        self.switches = [argument for argument in signature.inputs if argument.kind == "flag" or argument.optional]
        self._described = {
            (*(case["types"][name] for name in signature.types), *(case["flags"][a.name] for a in self.switches)): case
            for case in description["cases"]
        }
        self._cases: dict[tuple[Any, ...], Case] = {}
        self.written = {signature.input_slots[name] for case in description["cases"] for name in case["writes"]}

    def case(self, key: tuple[Any, ...]) -> Case:
        """The case for the dtypes of the type variables, followed by the values of the switches."""
        if key not in self._cases:
            self._cases[key] = Case(self._described[key], self.signature)
        return self._cases[key]


def _of_sizes(formula: Formula) -> Formula:
    return with_shared_parts(check(formula))


def _checked(formulas: list[Formula]) -> list[Formula]:
    return list(map(_of_sizes, formulas))
