"""A program under construction. PyTorch runs each statement on zeros, which gives its dtype or rules it out."""

import math
import random
import re
from typing import NamedTuple

import torch

from fusecache.core.formula import evaluate
from fusecache.ir.expr import ONE, Expr, lift, size

from . import oracle
from .oracle import DTYPE_NAMES, DTYPES, Shadow

LEAD = "lead"  # the size that `...` stands for
MOST_ELEMENTS = 1_200_000
KINDS = {
    "float": ["f32"] * 4 + ["bf16"] * 3 + ["f16"] * 2 + ["f64"],
    "int": ["i64", "i64", "i32", "i32", "i16", "i8", "u8"],
    "bool": ["bool"],
}
KINDS["bits"] = KINDS["int"] + KINDS["bool"] * 2
KINDS["number"] = KINDS["float"] * 2 + KINDS["int"]
KINDS["plain"] = KINDS["number"] + KINDS["bool"] * 2
KINDS["any"] = KINDS["plain"] + ["f8e4m3", "f8e5m2"]
# Some dtype must round each of these, or cannot hold it.
_AWKWARD_FLOATS = [0.9, -0.7, 1e-9, -1e4, 1e5, -1e9]
_AWKWARD_INTEGERS = [128, 256, 257, -129, 2049, 40000, 2**31, 2**40]


class Rejected(Exception):
    """This statement does not fit here, so another is tried."""


def need(condition):
    if not condition:
        raise Rejected


class Variable(NamedTuple):
    name: str
    shape: tuple
    dtype: str
    repeats: bool = False  # it is an expanded view, and so cannot be written

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    @property
    def kind(self):
        return "float" if DTYPES[self.dtype].is_floating_point else "bool" if self.dtype == "bool" else "int"


class Input(NamedTuple):
    name: str
    declaration: str
    value: object = None  # of a number or a flag
    tensor: Variable | None = None
    limit: Expr | None = None  # for an index, the size of the dim that it is for
    strays: bool = False  # whether some of its indices are out of range
    data: str = ""  # "bits" for words of packed fields, and "ends" for the offsets of groups


def listed(items):
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def spelled(dtype):
    return str(DTYPES[dtype])


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sizes = {}
        self.inputs, self.variables, self.lines = [], [], []
        self.used = []
        self.overflows = []  # programs that PyTorch refuses, for a number that an integer dtype cannot hold
        self.numbers = []  # of the body, for data to sit on
        self.static_share = self.pick([0, 0, 0.3, 0.3, 1])
        self._scope = oracle.new_scope()

    def pick(self, items):
        items = list(items)
        need(items)
        return items[int(self.random.random() * len(items))]

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        need(low <= high)
        return low + int(self.random.random() * (high - low + 1))

    def shuffled(self, items):
        return sorted(items, key=lambda item: self.random.random())

    def attempt(self, rule, *args):
        """Applies a rule, and undoes it if it is rejected."""
        lists = (self.inputs, self.variables, self.lines, self.used)
        lengths, sizes = [len(items) for items in lists], dict(self.sizes)
        try:
            rule(self, *args)
        except Rejected:
            for items, length in zip(lists, lengths):
                del items[length:]
            self.sizes = sizes
            return False
        return True

    def value(self, dim):
        return evaluate(lift(dim).formula(), self.sizes)

    def concrete(self, shape):
        return tuple(map(self.value, shape))

    def new_dim(self, value, name=None):
        """A dim of this size: a literal, a name, or an expression that the call must solve."""
        if name is None and self.chance(self.static_share):
            return lift(value)
        factor, offset = (1, 0) if name else self.pick([(1, 0)] * 6 + [(2, 0), (4, 0), (8, 0), (1, 1), (3, 2)])
        if value < offset or (value - offset) % factor:
            factor, offset = 1, 0
        name = name or f"n{len(self.sizes)}"
        self._scope[name] = self.sizes[name] = (value - offset) // factor
        return size(name) * factor + offset

    def count(self, *values):
        """A small size for the body to use: a literal, or an argument."""
        value = self.pick(values)
        return self.new_size(value) if self.chance(0.2) else lift(value)

    def new_size(self, value):
        name = f"n{len(self.sizes)}"
        self.inputs.append(Input(name, f"{name}: size", value))
        return self.new_dim(value, name)

    def declared(self, shape):
        """The dims as `inputs` and `outputs` write them, or None if the leading dims are not in front."""
        dims = ["..." if n == 0 and dim == size(LEAD) else str(dim) for n, dim in enumerate(shape)]
        return None if any(LEAD in dim for dim in dims) else f"[{', '.join(dims)}]"

    def new_input(self, shape, dtype, limit=None, strays=False):
        shape, name = tuple(map(lift, shape)), f"x{len(self.inputs)}"
        need(self.declared(shape) and math.prod(self.concrete(shape)) <= MOST_ELEMENTS)
        variable = Variable(name, shape, dtype)
        self._scope[name] = Shadow(torch.zeros(self.concrete(shape)), DTYPES[dtype], is_input=True)
        self._scope[name].storage = oracle.rounded(self._scope[name].storage, DTYPES[dtype])
        self.inputs.append(Input(name, f"{name}: {dtype}{self.declared(shape)}", None, variable, limit, strays))
        self.variables.append(variable)
        self.used.append(name)
        return variable

    def new_scalar(self, kind, value):
        name = f"s{len(self.inputs)}"
        self._scope[name] = value
        self.inputs.append(Input(name, f"{name}: {kind}", value))
        return name

    def do(self, text):
        try:
            exec(text, self._scope)
        except (RuntimeError, IndexError, ValueError, TypeError, OverflowError, ZeroDivisionError) as error:
            if re.search("converted to type (u?int|unsigned char|signed char|short|long)", str(error)):
                self.overflows.append((list(self.inputs), dict(self.sizes), [*self.lines, text]))
            raise Rejected from error
        self.lines.append(text)

    def let(self, text, *shapes, repeats=False):
        """Assigns the results of `text`, one for each shape, and returns the last."""
        shapes = [tuple(map(lift, shape)) for shape in shapes]
        need(all(len(shape) <= 6 and math.prod(self.concrete(shape)) <= MOST_ELEMENTS for shape in shapes))
        names = [f"v{len(self.variables) + n}" for n in range(len(shapes))]
        self.do(f"{', '.join(names)} = {text}")
        for name, shape in zip(names, shapes):
            result = self._scope[name]
            assert result.shape == self.concrete(shape), f"the generator has {text} as {shape}, not {result.shape}"
            self.variables.append(Variable(name, shape, DTYPE_NAMES[result.dtype], repeats))
        return self.variables[-1]

    def as_kind(self, variable, kind):
        """`kind` is a key of KINDS, or a dtype."""
        self.used.append(variable.name)
        dtypes = KINDS.get(kind, [kind])
        if variable.dtype in dtypes:
            return variable
        dtype = self.pick(dtypes)
        result = self.let(f"{self.fitting(variable, dtype)}.to({spelled(dtype)})", variable.shape)
        self.used.append(result.name)
        return result

    def fitting(self, variable, dtype):
        """Text for the variable that casts to `dtype` with a meaning, which few floats lack."""
        if variable.kind != "float" or dtype not in KINDS["int"] or self.chance(0.1):
            return variable.name
        return f"({variable}.float() * 9).nan_to_num().clamp({0 if dtype == 'u8' else -100}, 100)"

    def tensor(self, kind="plain", rank=0, writable=False):
        """A variable of at least this rank, most often the newest, so that ops chain."""
        found = [one for one in self.variables if one.rank >= rank and not (writable and one.repeats)]
        if writable:
            found = [one for one in found if one.dtype in KINDS[kind]]
            visible = [one for one in found if self._scope[one.name].is_input]
            return self.pick(visible if visible and self.chance(0.65) else found)
        return self.as_kind(self.pick(found[-1:] if self.chance(0.65) else found), kind)

    def shaped(self, shape, kind, broadcasts=False):
        """A variable of this shape, or with `broadcasts` of one that stretches to it."""

        def fits(other):
            if not broadcasts or other.rank > len(shape):
                return other.shape == tuple(shape)
            return all(a in (ONE, b) for a, b in zip(other.shape[::-1], shape[::-1]))

        found = [one for one in self.variables if fits(one)]
        if found and self.chance(0.65):
            fresh = [one for one in found if one.name not in self.used]
            return self.as_kind(self.pick(fresh or found), kind)
        if broadcasts and self.chance(0.5):
            shape = [ONE if self.chance(0.3) else dim for dim in shape[self.between(0, len(shape)) :]]
        return self.new_input(shape, self.pick(KINDS.get(kind, [kind])))

    def partner(self, variable, kind):
        same = variable.dtype in KINDS.get(kind, ()) and self.chance(0.3)
        return self.shaped(variable.shape, variable.dtype if same else kind, broadcasts=True)

    def index(self, shape, dim, strays=True):
        """Indices into a dim."""
        limit = self.value(dim)
        if limit and self.chance(0.25):
            return self.let(f"{self.shaped(shape, 'i64')} % {lift(dim).grouped()}", shape)
        need(limit or strays)
        dtype = "i32" if strays and self.chance(0.3) else "i64"
        index = self.new_input(shape, dtype, lift(dim), strays and self.chance(0.5))
        if not strays:
            self.variables.pop()  # nothing may write what must stay in range
        return index

    def number(self, kind="number"):
        """Text for a Python number: a literal, an argument, or arithmetic on them."""
        if kind == "bool":
            return self.pick(["True", "False"])
        is_float = kind == "float" or (kind in ("number", "plain") and self.chance(0.6))
        value = self.pick([0.5, -1.5, 2.0, 0.1, -0.3, 3.0, 1e-3, 0.0] if is_float else [0, 1, 2, 3, 5, 7, -1, -3, 300])
        if self.chance(0.15):
            value = self.pick(_AWKWARD_FLOATS if is_float else _AWKWARD_INTEGERS)
        self.numbers.append(value)
        if self.sizes and self.chance(0.08):
            return self.pick(["{}", "{}", "(-{})", "(1 - {})"]).format(self.pick(self.sizes))
        if not self.chance(0.25):
            return f"({value})" if value < 0 else str(value)
        name = self.new_scalar("float" if is_float else "int", value)
        forms = ["(1 - {})", "({} ** 2)", "max({}, 0.25)"] if is_float else ["({} // 2)", "({} % 3)"]
        forms += ["math.exp({})"] * (is_float and abs(value) < 9)
        return self.pick(forms).format(name) if self.chance(0.3) else name

    def option(self, *values):
        """One of these numbers, as a literal or as an argument."""
        self.numbers.append(value := self.pick(values))
        return self.new_scalar(type(value).__name__, value) if self.chance(0.4) else value

    def dim(self, variable):
        """One of its dims, and a way to write that."""
        need(variable.rank)
        dim = variable.rank - 1 if self.chance(0.35) else self.between(0, variable.rank - 1)
        return dim, dim - variable.rank * self.chance(0.5)

    def call(self, name, first, *rest):
        """One of the ways in which PyTorch spells the op."""
        rest = [str(item) for item in rest if item != ""]
        forms = [f"{first}.{name}({', '.join(rest)})"] * 2 * hasattr(torch.Tensor, name)
        prefixes = ["torch."] * hasattr(torch, name) + ["F."] * hasattr(torch.nn.functional, name)
        prefixes += [""] * (bool(prefixes) and name not in ("min", "max", "abs", *oracle.CASTS))
        if name in oracle.CASTS or name in ("type", "contiguous"):
            prefixes = []
        forms += [f"{prefix}{name}({', '.join([str(first), *rest])})" for prefix in prefixes]
        return self.pick(forms or [f"torch.special.{name}({first})"])
