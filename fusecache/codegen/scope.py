"""Blocks of C++ that turn values and indices into statements, each in the outermost block where it can be."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from fusecache.core.dtypes import BOOL, F32, F64, I64, DType
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Apply, Atom, Expr, Var, lift, never_negative
from fusecache.ir.ops import OPS
from fusecache.lower.values import Compute, Literal, Load, Lookup, Parameter, Position, Random, Store, Test, Value

from .context import Context, identifier
from .statements import Block, Later, Line, Statement

ATOM, UNARY, PRODUCT, SUM, LOOSE = range(5)
_PRECEDENCE = {"*": PRODUCT, "/": PRODUCT, "+": SUM, "-": SUM}
_LONGEST_INLINE = 48


class Code(NamedTuple):
    text: str
    precedence: int = ATOM

    def within(self, precedence: int) -> str:
        """The text, as an operand of something that binds so tightly."""
        return self.text if self.precedence <= precedence else f"({self.text})"


def literal(value: bool | int | float, dtype: DType) -> Code:
    if dtype == BOOL:
        return Code("true" if value else "false")
    if not dtype.is_float:
        return Code(f"{dtype.name}({value})" if value > -(2**63) else "fc::lowest<i64>()")
    if math.isnan(value):
        return Code(f"fc::not_a_number<{dtype.name}>()")
    if math.isinf(value):
        return Code(f"fc::{'highest' if value > 0 else 'lowest'}<{dtype.name}>()")
    text = repr(float(value))
    if dtype == F32:
        single = struct.pack("f", value)
        shortest = next(
            t for digits in range(1, 10) if _is_single(t := f"{struct.unpack('f', single)[0]:.{digits}g}", single)
        )
        text = repr(float(shortest)) + "f"
    return Code(text, UNARY if text[0] == "-" else ATOM)


def _is_single(text: str, single: bytes) -> bool:
    return abs(float(text)) < 3.4028235677973366e38 and struct.pack("f", float(text)) == single


def _as_index(value: Value, depth: int = 4) -> Expr | None:
    """A sum or difference of a few positions and small numbers, as masks and biases are made from."""
    if value.dtype != I64 or not depth:
        return None
    if isinstance(value, Literal):
        return lift(int(value.value)) if abs(value.value) < 1 << 20 else None
    if isinstance(value, Position):
        (index,) = value.index
        return index if all(abs(coefficient) < 1 << 20 for coefficient in index.terms.values()) else None
    if isinstance(value, Compute) and value.op in ("add", "sub"):
        a, b = (_as_index(arg, depth - 1) for arg in value.args)
        return None if a is None or b is None else a + b if value.op == "add" else a - b
    return None


def _is_often_zero(value: Value, depth: int = 3) -> bool:
    """Whether it comes from a clamp, a ReLU or a mask."""
    if not isinstance(value, Compute) or not depth:
        return False
    if value.op in ("maximum", "minimum", "where"):
        return any(isinstance(arg, Literal) and arg.value == 0 for arg in value.args)
    if value.op == "cast":
        return value.args[0].dtype == BOOL
    return value.op == "mul" and any(_is_often_zero(arg, depth - 1) for arg in value.args)


def _is_a_fraction(value: Value) -> bool:
    """Whether it is `exp(-abs(x))`, as in `logsigmoid` and `logaddexp`, and so between 0 and 1."""
    for ops in (("exp", "exp2"), ("neg",), ("abs",)):
        if not (isinstance(value, Compute) and value.op in ops):
            return False
        value = value.args[0]
    return True


def _erf_beside_one(value: Compute) -> Value | None:
    """The `erf(x)` of `1 + erf(x)`, as in GELU."""
    for erf, one in (value.args, value.args[::-1]) if value.op == "add" else ():
        if isinstance(erf, Compute) and erf.op == "erf" and isinstance(one, Literal) and one.value == 1:
            return erf
    return None


def conjunction(*conditions: str) -> str:
    return " && ".join(dict.fromkeys(condition for condition in conditions if condition))


class Scope:
    """A block that gives values to some axes. What depends on none of them is left to the block around it."""

    def __init__(
        self,
        context: Context,
        parent: Scope | None = None,
        axes: Mapping[Var | None, str] | None = None,
        live: str = "",
    ) -> None:
        self.context, self.parent = context, parent
        self.axes = {variable: name for variable, name in (axes or {}).items() if variable is not None}
        self.in_range = conjunction(parent.live if parent else "", live)
        self.statements: list[Statement] = []
        self.known: dict[Value, Code] = {}
        self._atoms: dict[Atom, str] = {}

    @property
    def live(self) -> str:
        """Whether this thread's values of the axes are in range, or "" if they always are."""
        return self.in_range

    def child(self, axes: Mapping[Var | None, str] | None = None, live: str = "") -> Scope:
        return Scope(self.context, self, axes, live)

    def with_axes(self, axes: Mapping[Var | None, str], within: Scope | None = None) -> Scope:
        """A child with no braces of its own. Its statements go straight into this block, or into `within`."""
        child = self.child(axes)
        child.statements = (within or self).statements
        return child

    def emit(self, text: str, condition: str = "") -> None:
        self.statements.append(Line(text, condition))

    def later(self) -> list[Statement]:
        """What is added to this list goes here."""
        self.statements.append(place := Later([]))
        return place.body

    @contextmanager
    def block(self, header: str, inner: Scope | None = None, pragma: str = "", trailer: str = "") -> Iterator[Scope]:
        """Adds `inner`, or else a new child, once it is complete, and so after whatever it has left to this block."""
        yield (inner := inner or self.child())
        self.statements.append(Block(header, inner.statements, pragma, trailer))

    @contextmanager
    def unrolled(self, counter: str, count: int, inner: Scope | None = None) -> Iterator[Scope]:
        """A loop with a constant count, which is left out if its body stays empty."""
        yield (inner := inner or self.child())
        if inner.statements:
            header = f"for (int {counter} = 0; {counter} < {count}; ++{counter})"
            self.statements.append(Block(header, inner.statements, "unroll"))

    def declare(self, type: str, stem: str, text: str) -> str:
        name = self.context.name(stem)
        self.emit(f"const {type} {name} = {text};")
        return name

    def owns(self, value: Value) -> bool:
        return self.parent is None or not value.axes.isdisjoint(self.axes)

    def owns_atom(self, atom: Atom) -> bool:
        mine = (
            variable in self.axes if variable.source is None else self.owns(variable.source)
            for variable in atom.variables
        )
        return self.parent is None or any(mine)

    def bound(self, value: Value) -> Code | None:
        """The value, if it needs no computing here."""
        return self.known.get(value)

    def value(self, root: Value) -> Code:
        for value in postorder(
            [root], stop=lambda v: not self.owns(v) or self.bound(v) is not None or self._is_opaque(v)
        ):
            if not self.owns(value):
                assert self.parent is not None
                self.known[value] = self.parent.named(value)
            elif self.bound(value) is None:
                self.known[value] = self._define(value)
        code = self.bound(root)
        assert code is not None
        return code

    def named(self, value: Value) -> Code:
        code = self.value(value)
        if code.precedence > UNARY or (isinstance(value, Compute) and code.text.endswith(")")):
            code = self.known[value] = Code(self.declare(value.dtype.name, self._stem(value), code.text))
        return code

    def _is_opaque(self, value: Value) -> bool:
        """Whether `_define` makes the value's operands itself."""
        return False

    def _stem(self, value: Value) -> str:
        return f"{identifier(value.label)}_" if value.label else "t"

    def _define(self, value: Value) -> Code:
        if isinstance(value, Literal):
            return literal(value.value, value.dtype)
        if isinstance(value, Parameter):
            return Code(self.context.number(value))
        code = self._expression(value)
        is_simple = not value.label and self.context.uses[value] <= 1 and len(code.text) <= _LONGEST_INLINE
        if is_simple and not isinstance(value, (Load, Lookup)):
            return code
        return Code(self.declare(value.dtype.name, self._stem(value), code.text))

    def _expression(self, value: Value) -> Code:
        args = [self.value(arg) for arg in value.args]
        if isinstance(value, Position):
            return Code(f"i64({self.index(value.index[0], wide=True).text})")
        if isinstance(value, Test):
            return Code(f"{self.index(value.index[0]).text} >= 0", LOOSE)
        if isinstance(value, Random):
            return Code(f"fc::uniform({args[0].text}, {args[1].text}, {self.index(value.index[0], wide=True).text})")
        if isinstance(value, Lookup):
            return Code(f"fc::look_up({args[0].text}, {args[1].text})")
        if isinstance(value, Load):
            load, condition = f"fc::load({self.address(value)})", self.condition(value.args)
            return Code(f"{condition} ? {load} : {literal(0, value.dtype).text}", LOOSE) if condition else Code(load)
        assert isinstance(value, Compute), f"{value!r} is used before it is computed"
        return self._operation(value, args)

    def _operation(self, value: Compute, args: list[Code]) -> Code:
        op, operand = OPS[value.op], value.args[-1].dtype
        precision = self.context.precision
        erf = _erf_beside_one(value) if precision.may_approximate(value) and precision.is_only_a_factor(value) else None
        if erf and self.context.uses[erf] == 1 and (argument := self.bound(erf.args[0])):
            return Code(f"fc::one_plus_erf({argument.text})")
        indices = [_as_index(arg) for arg in value.args] if op.typing == "test" or value.op == "cast" else [None]
        known = [index for index in indices if index is not None]
        if len(known) == len(indices) and value.op != "signbit" and any(index.varies for index in known):
            args = [self.index(index) for index in known]  # in 32 bits, which is much faster
        template = op.cuda if operand.is_float else op.cuda_int or op.cuda
        if value.op in ("div", "reciprocal") and self.context.precision.may_approximate(value):
            template = "fc::divide_approx({0}, {1})" if value.op == "div" else "fc::divide_approx(1.0f, {0})"
        elif value.op == "div" and operand == F32 and _is_often_zero(value.args[0]):
            template = "fc::divide_sparse({0}, {1})"
        elif value.op == "log1p" and operand == F32 and _is_a_fraction(value.args[0]):
            template = "fc::log1p_of_fraction({0})"
        if template == "{0}":
            return args[0]
        if template.startswith(("fc::", "{type}")) or template.split("{")[0].isidentifier():
            precedence, bare = ATOM, not template.startswith("{type}")
            texts = [arg.text if bare else arg.within(ATOM) for arg in args]
        else:
            precedence = _PRECEDENCE.get(template.split(" ")[1], LOOSE) if " " in template else UNARY
            # Floats do not associate, so a right operand of the same precedence keeps its parentheses.
            texts = [
                arg.within(precedence - (n > 0 or len(args) == 1 or precedence == LOOSE)) for n, arg in enumerate(args)
            ]
        return Code(template.format(*texts, f="" if operand == F64 else "f", type=value.dtype.name), precedence)

    def condition(self, guards: tuple[Value, ...]) -> str:
        """Whether an access with these guards may happen."""
        return conjunction(self.live, *(self.value(guard).within(SUM) for guard in guards))

    def address(self, access: Load | Store, offset: Expr | None = None) -> str:
        parts = [self.context.pointer(access.buffer)]
        if self.context.has_strided_leading_dims(access):
            parts.append(f"{self.context.leading_dims(access.buffer)}.offset({self.index(access.index[0]).text})")
        offset = self.context.offset(access) if offset is None else offset
        if offset != 0:
            parts.append(self.index(offset, self.context.has_wide_offsets).within(PRODUCT))
        return " + ".join(parts)

    def index(self, index: Expr, wide: bool = False) -> Code:
        """In the kernel's index type, or if `wide` in 64 bits."""
        context = self.context
        widen = wide and context.index_type != "i64"
        if not wide:
            context.require_narrow(index)
        terms: list[str] = []
        for atoms, coefficient in sorted(index.by_varying_part().items(), key=lambda item: (not item[0], item[1] == 1)):
            negative = coefficient != 0 and never_negative(-coefficient)
            coefficient = -coefficient if negative else coefficient
            if not atoms:
                text = context.size(coefficient, "offset", "i64" if wide else "")
            else:
                text = self._atom(atoms[0])
                if widen and (coefficient != 1 or (not terms and len(index.terms) > 1)):
                    text = f"i64({text})"
                text += "" if coefficient == 1 else f" * {context.size(coefficient, 'stride')}"
            terms.append(("- " if negative else "+ ") + text)
        text = " ".join(terms).removeprefix("+ ") or "0"
        return Code(text, ATOM if text.isidentifier() else PRODUCT if len(terms) == 1 and text[0] != "-" else SUM)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var) and atom in self.axes:
            return self.axes[atom]
        if not self.owns_atom(atom):
            assert self.parent is not None
            return self.parent._atom(atom)
        if atom not in self._atoms:
            self._atoms[atom] = self.declare(self.context.index_type, "i", self._atom_text(atom))
        return self._atoms[atom]

    def _atom_text(self, atom: Atom) -> str:
        context = self.context
        if isinstance(atom, Var):
            assert atom.source is not None and atom.extent is not None, f"{atom.key} has no value here"
            context.require_narrow(atom.extent)
            return f"{context.index_type}({self.value(atom.source).text})"
        assert isinstance(atom, Apply)
        context.divisions += 1
        dividend, divisor = atom.operands
        whole = self.index(dividend)
        if atom.operator == "mod" and divisor.constant is None:
            return f"{whole.text} - {self._atom(Apply('div', dividend, divisor))} * {context.size(divisor)}"
        if divisor.constant is None and context.index_type == "i32":
            context.require_narrow(divisor)
            return f"fc::quotient({whole.text}, {context.divisor(divisor)})"
        function = "modulo" if atom.operator == "mod" else "quotient"
        return f"fc::{function}<{context.index_type}>({whole.text}, {context.size(divisor)})"
