"""Integer expressions for sizes and indices: polynomials over variables and floor divisions.

Every expression is kept in one canonical form, so equal text means equal value and views cancel by plain
arithmetic. An axis carries its own extent. That makes range facts part of the expression, and every
simplification here holds wherever the axes are in range and no divisor is zero.
"""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from fusecache.core.errors import FusecacheError
from fusecache.core.formula import OPERATORS, Formula, evaluate

# Nested divisions repeat their operands, so an index can grow exponentially with the views that it goes through.
LONGEST_INDEX = 128_000_000  # characters. The gradient of a conv_transpose3d with named taps has had 94 million


class IndexTooLong(FusecacheError):
    hint = "write a convolution's strides, paddings, groups and taps as numbers, or split the kernel"

    def __str__(self) -> str:
        return f"an index would be over the limit of {LONGEST_INDEX} characters, written out"


class Atom:
    """A factor of a term. Atoms are equal when their keys are."""

    __slots__ = ("key", "text", "variables", "varies")
    key: str
    text: str
    variables: frozenset[Var]
    varies: bool  # between the threads of a launch

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.text


class Var(Atom):
    """A size, known to the host and not negative, or with an `extent` an index in `[0, extent)`.

    A size with a `definition` is computed from others. An index with a `source` is the value of that node.
    """

    __slots__ = ("definition", "extent", "name", "source")

    def __init__(
        self, name: str, extent: Expr | None = None, definition: Expr | None = None, source: Any = None
    ) -> None:
        self.name, self.extent, self.definition, self.source = name, extent, definition, source
        self.text = name
        self.key = name if extent is None else f"{name}<{extent.key}>"
        self.variables = frozenset((self,))
        self.varies = extent is not None


class Apply(Atom):
    """One of the runtime's integer operators: div, mod, min, max, and a few that only the host evaluates."""

    __slots__ = ("operands", "operator")

    def __init__(self, operator: str, *operands: Expr) -> None:
        self.operator, self.operands = operator, operands
        self.key = f"{operator}({','.join(operand.key for operand in operands)})"
        if operator in ("div", "mod"):
            self.text = f"({operands[0].grouped()} {'//' if operator == 'div' else '%'} {operands[1].grouped()})"
        else:
            self.text = f"{operator}({', '.join(map(str, operands))})"
        self.variables = frozenset().union(*(operand.variables for operand in operands))
        self.varies = any(operand.varies for operand in operands)


Monomial: TypeAlias = tuple[Atom, ...]
IntLike: TypeAlias = "Expr | int"
_NO_VARIABLES: frozenset[Var] = frozenset()
_KEY = attrgetter("key")


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """Highest degree first: long division needs an order that multiplication preserves."""
    return -len(monomial), [atom.key for atom in monomial]


class Expr:
    __slots__ = ("key", "terms", "variables", "varies")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        kept = [(monomial, factor) for monomial, factor in terms.items() if factor]
        self.terms = dict(sorted(kept, key=lambda term: _rank(term[0])) if len(kept) > 1 else kept)
        # Plain loops, since most of a build's time in Python is spent here.
        keys, length, variables, varies = [], 0, _NO_VARIABLES, False
        for monomial, factor in self.terms.items():
            key = str(factor)
            for atom in monomial:
                key = f"{key}*{atom.key}"
                if not atom.variables <= variables:
                    variables = variables | atom.variables if variables else atom.variables
                varies = varies or atom.varies
            keys.append(key)
            if (length := length + len(key)) > LONGEST_INDEX:
                raise IndexTooLong
        self.key: str = "+".join(keys)
        self.variables: frozenset[Var] = variables
        self.varies: bool = varies

    def atoms(self) -> list[Atom]:
        return [atom for monomial in self.terms for atom in monomial]

    @property
    def constant(self) -> int | None:
        """The value, if it is known now."""
        return None if self.variables else self.terms.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is just one."""
        atoms = self.atoms()
        return atoms[0] if len(atoms) == 1 and self.terms == {(atoms[0],): 1} else None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: IntLike) -> Expr:
        other = lift(other)
        if not self.terms or not other.terms:
            return self if self.terms else other
        terms = dict(self.terms)
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Expr(terms)

    def __mul__(self, other: IntLike) -> Expr:
        other = lift(other)
        if "1" in (self.key, other.key):
            return other if self.key == "1" else self
        return Expr(_multiplied(self.terms, other.terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: IntLike) -> Expr:
        terms = dict(self.terms)
        for monomial, factor in lift(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) - factor
        return Expr(terms)

    def __rsub__(self, other: IntLike) -> Expr:
        return -self + other

    def __floordiv__(self, other: IntLike) -> Expr:
        return _divmod(self, lift(other))[0]

    def __mod__(self, other: IntLike) -> Expr:
        return _divmod(self, lift(other))[1]

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [atom.text for atom in monomial]
            parts.append(("- " if factor < 0 else "+ ") + " * ".join(factors))
        text = " ".join(parts) or "0"
        return "-" + text[2:] if text[0] == "-" else text.removeprefix("+ ")

    def grouped(self) -> str:
        return str(self) if self.atom or self.constant is not None else f"({self})"

    def formula(self) -> Formula:
        """This size as the runtime evaluates it."""
        terms = []
        for monomial, factor in self.terms.items():
            factors = [factor] * (factor != 1 or not monomial) + [_atom_formula(atom) for atom in monomial]
            terms.append(factors[0] if len(factors) == 1 else ("mul", *factors))
        return ("add", *terms) if len(terms) > 1 else terms[0] if terms else 0

    def at(self, sizes: Mapping[str, int]) -> int:
        return int(evaluate(self.formula(), sizes))

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        """Replaces variables, all at once and also inside extents, and simplifies."""
        return _substitute(self, values, {})

    def by_varying_part(self) -> dict[Monomial, Expr]:
        """The terms grouped by the factors that differ between threads, each with a coefficient that does not."""
        groups: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, factor in self.terms.items():
            varying = tuple(atom for atom in monomial if atom.varies)
            groups.setdefault(varying, {})[tuple(atom for atom in monomial if not atom.varies)] = factor
        return {varying: Expr(terms) for varying, terms in groups.items()}


ZERO = Expr({})
ONE = Expr({(): 1})
Shape: TypeAlias = tuple[Expr, ...]


def lift(value: IntLike | Atom) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, Apply) and not value.variables:  # `Expr.constant` counts on this
        return lift(OPERATORS[value.operator](*(operand.constant for operand in value.operands)))
    return Expr({(value,): 1}) if isinstance(value, Atom) else _constant(int(value))


@functools.lru_cache(maxsize=1 << 10)
def _constant(value: int) -> Expr:
    return Expr({(): value})


def size(name: str) -> Expr:
    return lift(Var(name))


def axis(name: str, extent: Expr, source: Any = None) -> Expr:
    return ZERO if extent == 1 else lift(Var(name, extent, source=source))


def product(factors: Iterable[IntLike]) -> Expr:
    return functools.reduce(lambda a, b: a * b, factors, ONE)


def ceil_div(a: Expr, b: IntLike) -> Expr:
    return (a + b - 1) // b


def minimum(a: IntLike, b: IntLike) -> Expr:
    a, b = lift(a), lift(b)
    return a if never_negative(b - a) else b if never_negative(a - b) else lift(Apply("min", a, b))


def maximum(a: IntLike, b: IntLike) -> Expr:
    a, b = lift(a), lift(b)
    return b if never_negative(b - a) else a if never_negative(a - b) else lift(Apply("max", a, b))


def apply(operator: str, *operands: Expr) -> Expr:
    if operator in ("div", "mod"):
        return _divmod(*operands)[operator == "mod"]
    if operator in ("min", "max"):
        return (minimum if operator == "min" else maximum)(*operands)
    return lift(Apply(operator, *operands))


def power_of_two_above(value: Expr) -> Expr:
    return apply("pow2ceil", maximum(value, 1))


def linearize(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    position = ZERO
    for coordinate, extent in zip(index, shape):
        position = position * extent + coordinate
    return recombine(position)


def delinearize(position: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The index of the element at a row-major `position`, which must be in range."""
    index = []
    outermost = next((dim for dim, extent in enumerate(shape) if extent != 1), 0)
    for dim, extent in enumerate(shape):
        quotient = position // product(shape[dim + 1 :])
        index.append(ZERO if extent == 1 else quotient if dim == outermost else quotient % extent)
    return tuple(index)


def _atom_formula(atom: Atom) -> Formula:
    if isinstance(atom, Apply):
        return (atom.operator, *(operand.formula() for operand in atom.operands))
    assert isinstance(atom, Var) and not atom.varies, f"{atom} is not known to the host"
    return atom.name if atom.definition is None else atom.definition.formula()


def _substitute(value: Expr, values: Mapping[Var, Expr], done: dict[Atom, Expr]) -> Expr:
    """`done` has the atoms met so far: nested divisions repeat them many times over."""
    if not value.variables:
        return value
    total: dict[Monomial, int] = {}
    for monomial, factor in value.terms.items():
        terms: Mapping[Monomial, int] = {(): factor}
        for atom in monomial:
            if atom not in done:
                done[atom] = _substitute_atom(atom, values, done)
            terms = _multiplied(terms, done[atom].terms)
        for term, coefficient in terms.items():
            total[term] = total.get(term, 0) + coefficient
    return recombine(Expr(total))


def _multiplied(a: Mapping[Monomial, int], b: Mapping[Monomial, int]) -> dict[Monomial, int]:
    terms: dict[Monomial, int] = {}
    for right, right_factor in b.items():
        for left, left_factor in a.items():
            monomial = tuple(sorted(left + right, key=_KEY))
            terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
    return terms


def _substitute_atom(atom: Atom, values: Mapping[Var, Expr], done: dict[Atom, Expr]) -> Expr:
    if isinstance(atom, Apply):
        operands = tuple(_substitute(operand, values, done) for operand in atom.operands)
        return lift(atom) if operands == atom.operands else apply(atom.operator, *operands)
    assert isinstance(atom, Var)
    if atom in values:
        return values[atom]
    if atom.extent is not None and not atom.extent.variables.isdisjoint(values):
        return axis(atom.name, _substitute(atom.extent, values, done), atom.source)
    return lift(atom)


def long_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """A quotient and a rest with `a == quotient * b + rest`, where no term of the rest is a multiple of b's first."""
    if not b.terms:
        return ZERO, a
    lead, lead_factor = next(iter(b.terms.items()))
    quotient, rest = dict[Monomial, int](), dict(a.terms)
    # A step changes only terms that rank after its own, so each term is visited once.
    waiting = [(_rank(monomial), monomial) for monomial in rest]
    while waiting:
        _, monomial = heapq.heappop(waiting)
        left = _without(monomial, lead)
        if left is None or not rest[monomial] or rest[monomial] % lead_factor:
            continue
        quotient[left] = rest[monomial] // lead_factor
        for term, factor in _multiplied({left: quotient[left]}, b.terms).items():
            if term not in rest:
                heapq.heappush(waiting, (_rank(term), term))
            rest[term] = rest.get(term, 0) - factor
    return (Expr(quotient), Expr(rest)) if quotient else (ZERO, a)


def exact_quotient(a: Expr, b: Expr) -> Expr | None:
    quotient, rest = long_division(a, b)
    return quotient if rest == 0 and b != 0 else None


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


@functools.lru_cache(maxsize=1 << 16)
def _divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    if b == 0:
        return ZERO, ZERO
    if a.constant is not None and b.constant is not None:
        return lift(a.constant // b.constant), lift(a.constant % b.constant)
    quotient, rest = long_division(a, b)
    if rest == 0:
        return quotient, ZERO
    # Device code divides unsigned, so the dividend that stays must not turn negative.
    if not never_negative(rest):
        quotient, rest = ZERO, a
    elif never_negative(b - 1 - rest):
        return quotient, rest
    inner = rest.atom
    if isinstance(inner, Apply) and inner.varies:
        if inner.operator == "div":
            return quotient + inner.operands[0] // (inner.operands[1] * b), lift(Apply("mod", rest, b))
        if inner.operator == "mod" and (ratio := exact_quotient(inner.operands[1], b)) is not None:
            return quotient + inner.operands[0] // b % ratio, inner.operands[0] % b
    for unit in _common_factors(rest, b):
        coarse, fine = long_division(rest, unit)
        if never_negative(fine) and never_negative(unit - 1 - fine):
            coarse_quotient, coarse_rest = _divmod(coarse, b // unit)
            return quotient + coarse_quotient, coarse_rest * unit + fine
    return quotient + lift(Apply("div", rest, b)), lift(Apply("mod", rest, b))


def _common_factors(a: Expr, b: Expr) -> list[Expr]:
    """Factors above 1 that b shares with the coefficient of one of a's indices, or with all of a size."""
    if not a.varies:
        return [lift(common)] if (common := math.gcd(*a.terms.values(), *b.terms.values())) > 1 else []
    factors = []
    for varying, coefficient in a.by_varying_part().items():
        if varying and coefficient != 1 and coefficient != b:
            if all(factor > 0 for factor in coefficient.terms.values()) and exact_quotient(b, coefficient) is not None:
                factors.append(coefficient)
            elif (common := math.gcd(*coefficient.terms.values(), *b.terms.values())) > 1:
                factors.append(lift(common))
    return factors


def recombine(value: Expr) -> Expr:
    """Turns `b * (a // b) + a % b` back into `a`, which is how contiguous dims merge."""
    while (divisions := _count_divisions(value)) > 1:
        for varying, coefficient in value.by_varying_part().items():
            if len(varying) == 1 and isinstance(atom := varying[0], Apply) and atom.operator == "mod":
                a, b = atom.operands
                merged = value + coefficient * (a - a // b * b - lift(atom))
                if _count_divisions(merged) < divisions:
                    value = merged
                    break
        else:
            break
    return value


def _count_divisions(value: Expr) -> int:
    return sum(
        {atom: atom.key.count("(") for atom in value.atoms() if atom.varies and isinstance(atom, Apply)}.values()
    )


@functools.lru_cache(maxsize=1 << 16)
def never_negative(value: Expr) -> bool:
    """Whether `value >= 0` is certain. False means that no proof was found."""
    lowest = bound(value, upper=False)
    if lowest is None:
        return False
    if all(factor > 0 and all(map(_atom_never_negative, atoms)) for atoms, factor in lowest.terms.items()):
        return True
    for atoms, factor in lowest.terms.items():
        if len(atoms) == 1 and isinstance(atoms[0], Apply):
            limits = _limits(atoms[0], upper=factor < 0)
            if any(never_negative(lowest + (limit - lift(atoms[0])) * factor) for limit in limits):
                return True
    return False


def _atom_never_negative(atom: Atom) -> bool:
    if not isinstance(atom, Apply):
        return True
    signs = [never_negative(operand) for operand in atom.operands]
    return any(signs) if atom.operator == "max" else signs[1] if atom.operator == "mod" else all(signs)


def _limits(atom: Apply, upper: bool) -> list[Expr]:
    """Simpler sizes that `atom` never exceeds, or never falls below."""
    if atom.operator == ("min" if upper else "max"):
        return list(atom.operands)
    if upper and atom.operator in ("div", "mod") and all(map(never_negative, atom.operands)):
        return [atom.operands[0]]
    return []


@functools.lru_cache(maxsize=1 << 16)
def bound(value: Expr, upper: bool) -> Expr | None:
    """A size that `value` never exceeds, or never falls below, over all its axes. None if there is no simple one."""
    if not value.varies:
        return value
    total = ZERO
    for varying, coefficient in value.by_varying_part().items():
        if not varying:
            total += coefficient
            continue
        rising = never_negative(coefficient)
        if len(varying) > 1 or not (rising or never_negative(-coefficient)):
            return None
        end = _atom_bound(varying[0], upper == rising)
        if end is None:
            return None
        total += coefficient * end
    return total


def _atom_bound(atom: Atom, upper: bool) -> Expr | None:
    if isinstance(atom, Var):
        assert atom.extent is not None
        return atom.extent - 1 if upper else ZERO
    assert isinstance(atom, Apply)
    a, b = atom.operands
    if atom.operator == "mod":
        return b - 1 if upper else ZERO
    if atom.operator != "div" or (end := bound(a, upper)) is None:
        return None
    whole = exact_quotient(end + 1, b) if upper else None
    return end // b if whole is None else whole - 1


def magnitude(value: Expr) -> Expr:
    """A size that no partial sum of `value` exceeds in absolute value."""
    total = ZERO
    for varying, coefficient in value.by_varying_part().items():
        term = Expr({atoms: abs(factor) for atoms, factor in coefficient.terms.items()})
        for atom in varying:
            if isinstance(atom, Apply):
                a, b = atom.operands
                term *= b if atom.operator == "mod" else magnitude(a) // b + 1
            else:
                assert isinstance(atom, Var) and atom.extent is not None
                term *= atom.extent
        total += term
    return total


def divisions(value: Expr) -> list[Apply]:
    """Every div and mod in `value` that differs between threads, innermost first."""
    found: list[Apply] = []
    for atom in value.atoms():
        if isinstance(atom, Apply) and atom.varies:
            found += [*divisions(atom.operands[0]), atom]
    return found
