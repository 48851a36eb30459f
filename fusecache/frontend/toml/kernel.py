"""One kernel of a spec file, checked, and its cases: one program for each choice of dtypes and flags."""

from __future__ import annotations

import ast
import hashlib
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from fusecache.autodiff import Derived, NoGradient, derive
from fusecache.core.dtypes import DType
from fusecache.core.errors import SpecError, SpecWarning, did_you_mean
from fusecache.core.formula import Formula
from fusecache.ir.dag import postorder
from fusecache.ir.definition import Case, KernelDefinition, combinations
from fusecache.ir.expr import IndexTooLong, never_negative
from fusecache.ir.graph import Node
from fusecache.ir.program import Program, Requirement

from .. import limits
from ..arguments import DTYPE_NAMES, Argument, find_dtype, parse_argument, solve_sizes
from ..body import Setting, read_body, read_sample
from ..calls import NAMESPACE, Kernel, mentioned_names
from ..source import KeyPath, Problem, Snippet, SpecFile
from ..unused import check_assignments_to_inputs, check_functions_are_called
from .derived import BACKWARD, FORWARD, DerivedKernel, derived_kernels
from .escapes import check_escapes
from .keys import KernelTable

V = TypeVar("V")


class KernelSpec(KernelDefinition):
    inputs: list[Argument]
    outputs: list[Argument]
    saved: list[Argument]

    def __init__(self, file: SpecFile, name: str, table: KernelTable) -> None:
        self.file, self.name, self.table = file, name, table
        self.doc, self.derives = table.doc, table.backward is True
        self.backward = name + BACKWARD if self.derives else table.backward if isinstance(table.backward, str) else None
        self.build: Mapping[str, KernelSpec] = {}  # every kernel that is built with this one, by its name in a body
        self.batch_invariant, self.pins = table.batch_invariant, table.schedule
        self.foreach = table.foreach
        self.warnings: dict[str, None] = {}  # once the cases have been read
        if not name.replace("-", "_").isidentifier():
            raise self.error((), f"'{name}' cannot be a kernel's name", "use letters, digits and underscores")
        self.types = {_normal(variable): self._dtypes(variable) for variable in table.types}
        self.inputs = self._arguments("inputs", table.inputs)
        self.saved = self._arguments("saved", table.saved)
        self.returned = self._arguments("outputs", table.outputs)
        # To the compiler a saved tensor is one more output. Only the runtime tells them apart.
        self.outputs = self.returned + self.saved
        if self.saved and self.derives:
            raise self.error(("saved",), "with `backward = true` the compiler chooses what to save", "remove `saved`")
        if self.saved and self.backward is None:
            raise self.error(("saved",), "`saved` is for a backward kernel, and there is none", "add `backward`")
        self.size_names = list(dict.fromkeys(n for argument in self.inputs for n in argument.size_names()))
        self._check_names()
        self.signature = self._signature()
        self._switches = [argument.name for argument in self.inputs if argument.kind == "flag" or argument.optional]
        self.tune, tables = self._size_tables("tune"), self._size_tables("specialize")
        self._check_counts(sum(_count(one) for one in tables if one))
        self.specializations = _distinct(sizes for one in tables if one for sizes in combinations(one))
        self.specializations.sort(key=lambda sizes: (-len(sizes), list(sizes.items())))

    def leave_out_derived_gradients(self) -> None:
        """As if it had no `backward = true`. A written backward is a kernel that programs may call, and so stays."""
        if self.derives:
            self.table, self.derives, self.backward = self.table.model_copy(update={"backward": None}), False, None

    def error(self, path: KeyPath, message: str, hint: str = "", on_key: bool = False) -> SpecError:
        return self.file.error_at(("kernel", self.name, *path), message, hint, on_key)

    def warn(self, text: str) -> None:
        self.warnings[text] = None
        warnings.warn(text, SpecWarning, stacklevel=1)

    def _snippet(self, path: KeyPath, text: str) -> Snippet:
        check_escapes(snippet := Snippet(self.file, ("kernel", self.name, *path), text))
        return snippet

    def cache_key(self) -> object | None:
        if self.warnings:
            return None  # so that the next build warns too
        return [(kernel.name, kernel.table.model_dump()) for kernel in (self, *self._reachable.values())]

    @property
    def source(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(kernel.file.text for kernel in (self, *self._reachable.values())))

    @property
    def formula_hash(self) -> str:
        used = [self]
        for kernel in used:
            used += [one for name in sorted(kernel._unbound_names) if (one := self.build.get(name)) and one not in used]
        parts = [kernel._formula for kernel in used]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @property
    def _unbound_names(self) -> set[str]:
        """Those that can only be of other kernels, or of the language."""
        nodes = [node for statement in self.as_callee.compute.parse() for node in ast.walk(statement)]
        bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        bound |= {node.arg for node in nodes if isinstance(node, ast.arg)} | {
            *self.size_names,
            *(a.name for a in self.inputs),
        }
        called = (node.func for node in nodes if isinstance(node, ast.Call))
        return (self._mentioned - bound) | mentioned_names([ast.Expr(one) for one in called if not _is_method(one)])

    @cached_property
    def _formula(self) -> list[object]:
        arguments = [re.sub(r"#.*|\s", "", one.snippet.text) for one in (*self.inputs, *self.outputs)]
        types = {variable: sorted(dtype.name for dtype in dtypes) for variable, dtypes in self.types.items()}
        nodes = (node for statement in self.as_callee.compute.parse() for node in ast.walk(statement))
        return [arguments, sorted(types.items()), [_own_parts(node) for node in nodes]]

    @cached_property
    def as_callee(self) -> Kernel:
        compute = self._snippet(("compute",), self.table.compute)
        return Kernel(self.name, self.types, self.inputs, self.outputs, len(self.saved), compute, list(self.build))

    @cached_property
    def callees(self) -> dict[str, Kernel]:
        return {name: kernel.as_callee for name, kernel in self._reachable.items()}

    @cached_property
    def _reachable(self) -> dict[str, KernelSpec]:
        """The kernels that the body names, and those that they name. It can call no others."""
        found: dict[str, KernelSpec] = {}
        pending = [self]
        while pending:
            for name in sorted(pending.pop()._mentioned & self.build.keys() - found.keys()):
                found[name] = self.build[name]
                pending.append(found[name])
        return found

    @cached_property
    def _mentioned(self) -> set[str]:
        if self.build.keys().isdisjoint(re.findall(r"\w+", _normal(self.table.compute))):
            return set()  # most bodies, which need not be parsed twice
        try:
            return mentioned_names(Snippet(self.file, (), self.table.compute).parse())
        except SpecError:
            return set()  # reading the body reports it

    def reads_before_writing(self, case: Case, written: str, read: str) -> bool:
        """A kernel reads `b` as it was before the call. In `x *= 2; x += b`, PyTorch would read the doubled values."""
        setting = Setting(self.as_callee, self.callees, case.types, case.flags, case.size_names)
        compute = self.as_callee.compute
        try:
            aliased, copied = (
                read_body(setting, [*ast.parse(line).body, *compute.parse()], self.table.deterministic).program
                for line in (f"{read} = {written}", f"{read} = {written}.clone()")
            )
        except SpecError:
            return False
        return (aliased.outputs, aliased.updates) == (copied.outputs, copied.updates)

    def _signature(self) -> str:
        inputs, outputs = (", ".join(a.snippet.text.strip() for a in group) for group in (self.inputs, self.returned))
        return f"{self.name}({inputs})" + (f" -> ({outputs})" if outputs else "")

    def _dtypes(self, variable: str) -> list[DType]:
        if not variable.isidentifier() or variable in DTYPE_NAMES:
            raise self.error(("types", variable), f"'{variable}' cannot be a type variable", "call it T", on_key=True)
        dtypes = []
        for position, name in enumerate(_listed(self.table.types[variable])):
            try:
                dtypes.append(find_dtype(name))
            except Problem as problem:
                raise self.error(("types", variable, position), problem.message, problem.hint) from None
        return _distinct(dtypes)

    def _arguments(self, key: str, texts: list[str]) -> list[Argument]:
        if len(texts) > limits.ARGUMENTS:
            raise self.error((key,), f"{len(texts)} {key} are over the limit of {limits.ARGUMENTS}")
        return [parse_argument(self._snippet((key, n), text), self.types) for n, text in enumerate(texts)]

    def _check_names(self) -> None:
        taken = dict.fromkeys(self.types, "a type variable")
        for argument in (*self.inputs, *self.outputs):
            if argument.name in taken:
                hint = (
                    "an input that is written in place is not listed in `outputs`" if argument in self.outputs else ""
                )
                raise argument.snippet.error(0, f"'{argument.name}' is already {taken[argument.name]}", hint)
            taken[argument.name] = "an argument"
        declared_sizes = {argument.name for argument in self.inputs if argument.kind == "size"}
        for argument in (*self.inputs, *self.outputs):
            for name in set(argument.size_names()) - declared_sizes & taken.keys():
                hint = f"to pass a dim as an integer, declare `{name}: size`"
                raise argument.snippet.error(0, f"the dim '{name}' has the name of {taken[name]}", hint)
        for output in self.outputs:
            if output.kind != "tensor" or output.has_default:
                raise output.snippet.error(0, "an output must be a tensor, with no default", "f32[] is a 0-d tensor")
        for name in self.table.samples:
            known = [argument.name for argument in self.inputs if argument.kind in ("tensor", "float", "int")]
            if _normal(name) not in known:
                message = f"'{name}' is not a tensor or number among the inputs"
                raise self.error(("samples", name), message, did_you_mean(name, known), on_key=True)

    def _size_tables(self, key: str) -> list[dict[str, list[int]]]:
        given = getattr(self.table, key)
        if isinstance(given, list):
            return [self._size_table((key, position), one) for position, one in enumerate(given)]
        return [self._size_table((key,), given)]

    def _size_table(self, path: KeyPath, table: Mapping[str, list[int] | int]) -> dict[str, list[int]]:
        for name in table:
            if _normal(name) not in self.size_names:
                hint = did_you_mean(name, self.size_names) or f"the dims are {', '.join(self.size_names) or 'fixed'}"
                raise self.error((*path, name), f"'{name}' is not a dim of this kernel", hint, on_key=True)
        return {_normal(name): sorted(set(_listed(table[name]))) for name in sorted(table)}

    def _check_counts(self, specializations: int) -> None:
        variants = _count(self.types) * 2 ** len(self._switches) * (specializations + 1)
        if variants > limits.VARIANTS:
            hint = "that is dtype combinations x 2 for each flag or optional tensor x (specialised sizes + 1)"
            raise self.error((), f"this kernel has {variants} variants, over the limit of {limits.VARIANTS}", hint)
        if (points := sum(map(_count, self.tune)) * max(specializations, 1)) > limits.TUNING_POINTS:
            raise self.error(("tune",), f"{points} sizes to tune are over the limit of {limits.TUNING_POINTS}")

    @cached_property
    def cases(self) -> list[Case]:
        compute = self.as_callee.compute
        statements = compute.parse()
        cases = []
        for types in combinations(dict(sorted(self.types.items()))):
            for flags in combinations({name: [True, False] for name in self._switches}):
                present = [a for a in self.inputs if not a.optional or flags[a.name]]
                solve = solve_sizes(present)
                setting = Setting(self.as_callee, self.callees, types, flags, self._known_sizes(present, solve))
                program, body_warnings, _ = read_body(setting, statements, self.table.deterministic)
                self.warnings |= dict.fromkeys(body_warnings)
                signs = [
                    Requirement(("ge", dim.formula(), 0), f"{dim} >= 0")
                    for dim in (dim for output in self.outputs for dim in output.dims if not never_negative(dim))
                ]
                program = program._replace(requires=(*program.requires, *signs))
                cases.append(Case(types, flags, setting.size_names, solve, program, self._samples(setting, present)))
        check_assignments_to_inputs(compute, statements, {a.name for a in self.inputs if a.kind == "tensor"})
        if not self.outputs and not any(case.program.updates for case in cases):
            check_functions_are_called(compute, statements)
            raise self.error(
                (), "this kernel has no outputs and writes no input", "declare `outputs`, or use `x[...] =`"
            )
        if self.backward is not None and any(case.program.updates for case in cases):
            hint = "return the new value as an output instead"
            raise self.error(("backward",), "a kernel that writes in place cannot have a `backward`", hint)
        for sizes in self.specializations:
            if all(broken := [case.broken_by(sizes) for case in cases]):
                shown = ", ".join(f"{name} = {value}" for name, value in sizes.items())
                raise self.error(("specialize",), f"{shown} can never be called: the kernel needs {broken[0].text}")  # type: ignore[union-attr]
        for text in self.warnings:
            warnings.warn(text, SpecWarning, stacklevel=1)
        return cases

    @cached_property
    def derived(self) -> list[DerivedKernel]:
        """The kernels that `backward = true` adds."""
        if not self.derives:
            return []
        kernels = derived_kernels(self, list(map(self._derive, self.cases)))
        self.training = self.name + FORWARD if kernels[0].saved else None
        return kernels

    def _derive(self, case: Case) -> Derived:
        setting = Setting(self.as_callee, self.callees, case.types, case.flags, case.size_names)
        marked, _, dtypes = read_body(setting, self.as_callee.compute.parse(), self.table.deterministic, derives=True)
        narrow = {node: dtype for node, dtype in dtypes.items() if dtype.is_narrow and dtype.size == 2}
        try:
            return derive(marked._replace(requires=case.program.requires), narrow, self.table.deterministic)
        except NoGradient as error:
            hint, locate = error.hint or "detach() it, or write a `backward` kernel", _place_of(error.node, marked)
            raise locate(error.message, hint) if locate else self.error(("backward",), error.message, hint) from None
        except IndexTooLong as error:
            raise self.error(("backward",), f"in the gradient, {error}", error.hint) from None

    def _known_sizes(self, present: list[Argument], solve: list[tuple[str, str, Formula]]) -> list[str]:
        known = {name for name, _, _ in solve} | {argument.name for argument in present if argument.kind == "size"}
        for argument in (*present, *self.outputs):
            for name in argument.size_names():
                if name not in known:
                    hint = did_you_mean(name, known) or f"use it alone as a dim of an input, or declare `{name}: size`"
                    position = max(argument.snippet.text.find(name, argument.snippet.text.find("[")), 0)
                    raise argument.snippet.error(position, f"no argument gives the size of '{name}'", hint)
        return [name for name in self.size_names if name in known]

    def _samples(self, setting: Setting, present: list[Argument]) -> dict[str, Program]:
        snippets = {_normal(n): self._snippet(("samples", n), str(text)) for n, text in self.table.samples.items()}
        return {a.name: read_sample(setting, a, snippets[a.name]) for a in present if a.name in snippets}


def _place_of(node: Node, program: Program) -> Callable[[str, str], SpecError] | None:
    """A part of a composite op has no place of its own, and so gets that of the first value that it leads to."""
    reached = {node}
    for one in postorder(program.roots()):
        if one in reached or not reached.isdisjoint(one.args):
            if one.locate:
                return one.locate
            reached.add(one)
    return None


def _normal(name: str) -> str:
    """A name as Python's parser would read it."""
    return unicodedata.normalize("NFKC", name)


def _listed(value: list[V] | V) -> list[V]:
    return value if isinstance(value, list) else [value]


def _distinct(items: Iterable[V]) -> list[V]:
    return list({repr(item): item for item in items}.values())


def _count(table: Mapping[str, list[Any]]) -> int:
    return math.prod(len(values) for values in table.values())


def _own_parts(node: ast.AST) -> list[str]:
    """Its kind, and its fields without what is beneath them. Empty ones are left out, since new Pythons add some."""

    def shown(value: object) -> str:
        return (
            f"[{','.join(map(shown, value))}]"
            if isinstance(value, list)
            else "."
            if isinstance(value, ast.AST)
            else repr(value)
        )

    fields = ((name, value) for name, value in ast.iter_fields(node) if value is not None and value != [])
    return [type(node).__name__, *(f"{name}={shown(value)}" for name, value in fields)]


def _is_method(function: ast.expr) -> bool:
    return isinstance(function, ast.Attribute) and ast.unparse(function.value) != NAMESPACE
