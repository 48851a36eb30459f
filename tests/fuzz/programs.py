"""Draws a whole program, and the data to call it with, from a seed."""

import math
from typing import NamedTuple

import torch

# These add the rules.
from . import algorithms, convolutions, elementwise, movement, products, prologues, reductions  # noqa: F401
from .builder import KINDS, LEAD, MOST_ELEMENTS, Builder, listed, spelled
from .oracle import DTYPES, rounded
from .rules import GROUPS, RULES

_WEIGHTS = {"unary": 7, "activation": 3, "binary": 7, "arithmetic": 8, "ternary": 4, "cast": 4, "creation": 4}
_WEIGHTS |= {"flag": 1, "slice": 6, "reshape": 5, "view": 5, "transpose": 4, "join": 7, "gather": 5, "write": 9}
_WEIGHTS |= {"scatter": 5, "reduction": 7, "sum": 8, "normalization": 4, "scan": 4, "sort": 3, "count": 2}
_WEIGHTS |= {"product": 5, "prologue": 4}
_STRUCTURAL = ["slice", "reshape", "view", "transpose", "join", "gather", "write", "scatter", "reduction", "sum"]
_STRUCTURAL += ["normalization", "scan", "sort", "count", "product", "prologue"]
_SMALL = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 11, 12, 13, 16]
_ROWS = [16, 24, 32, 64, 96, 128, 256, 384, 512, 1024, 2048, 4096, 31, 97, 130, 257, 1031]
_LONG = [5120, 8192, 12289, 16384, 33000, 40960, 65536, 70001, 270336]
_SIDES = [16, 32, 37, 48, 64, 72, 128, 131, 520]


class Example(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    compute: str
    values: dict  # the call's arguments, with tensors contiguous and on the CPU
    extra: str = ""  # other keys of the spec
    is_valid: bool = True  # else its sizes are not those that the program was drawn for


def _first_shape(b):
    def small(low, high):
        return [b.pick(_SMALL) for _ in range(b.between(low, high))]

    kind = b.pick(["small"] * 6 + ["rows"] * 7 + ["sides"] * 3 + ["long", "long", "tall", "empty"])
    if kind in ("small", "empty"):
        sizes = b.shuffled(small(1 - b.chance(0.1), 4 - (kind == "empty")) + [0] * (kind == "empty"))
    elif kind == "sides" and b.chance(0.1):
        sizes = [b.pick([4224, 4231]), b.pick([256, 264])]
    elif kind == "rows":
        sizes = [*small(0, 2), b.pick(_ROWS)]
    elif kind == "sides":
        sizes = b.shuffled([b.pick(_SIDES[:-1]), b.pick(_SIDES), *[b.pick([1, 2, 3])] * b.chance(0.4)])
    else:
        sizes = (
            [*[b.pick([1, 2])] * b.chance(0.6), b.pick(_LONG)] if kind == "long" else [b.pick(_LONG[:3]), *small(1, 1)]
        )
    shape = []
    for value in sizes:
        same = [dim for dim in shape if b.value(dim) == value and str(dim) != LEAD]
        is_leading = not shape and b.chance(0.15)
        shape.append(same[0] if same and b.chance(0.5) else b.new_dim(value, LEAD if is_leading else None))
    return shape


def start(seed):
    b = Builder(seed)
    b.new_input(_first_shape(b), b.pick(KINDS["any"] + KINDS["float"] * 2))
    if LEAD in b.sizes:
        b.lines.append(f"{LEAD} = x0.shape[0]")
    return b


def _apply_one_of(b, groups):
    for _ in range(20):
        name = b.pick(GROUPS[b.pick(groups)])
        if b.attempt(RULES[name], name):
            break


def build(seed, most_steps=99, group=None):
    """With `most_steps` the program stops early, which is the way to shrink it. With `group` it is one rule of that."""
    b = start(seed)
    if group:
        _apply_one_of(b, [group])
        return b
    # A few kinds of op, each many times, meet in ways that an even mix seldom reaches.
    chosen = _WEIGHTS if b.chance(0.5) else ["arithmetic", *b.shuffled(_STRUCTURAL)[: b.between(2, 5)]]
    sizes = b.concrete(b.variables[0].shape)
    if sizes[-1:] >= (_LONG[0],) and b.chance(0.6):
        name = b.pick([*GROUPS["normalization"], "softmax", "logsumexp", "var", "groups"])
        b.attempt(RULES[name], name)
    elif math.prod(sizes) > 2**20 and b.chance(0.8):
        b.attempt(RULES["both_ways"], "both_ways")
    groups = [group for group in chosen for _ in range(_WEIGHTS[group])]
    for _ in range(min(b.pick([1, 2, 3, 4, 4, 5, 6, 6, 8, 12]), most_steps)):
        _apply_one_of(b, groups)
    return b


def _outputs(b):
    made = [one for one in b.variables if one.name[0] == "v"]
    chosen = [one for one in made if one.name not in b.used or b.chance(0.1)][-4:] or made[-1:] or b.variables[:1]
    outputs = []
    if made:
        dtypes = listed([spelled(one.dtype) for one in made])
        b.lines.append(f"assert {listed([f'{one}.dtype' for one in made])} == {dtypes}")
    for number, variable in enumerate(chosen):
        text, shape = variable.name, variable.shape
        if not b.declared(shape):
            dims = [n for n, dim in enumerate(shape) if LEAD in str(dim)]
            text, shape = f"{text}.float().sum({listed(dims)})", [dim for dim in shape if LEAD not in str(dim)]
        dtype = variable.dtype if text == variable.name else "f32"
        if b.chance(0.2):
            dtype = b.pick([*KINDS["float"], "f8e4m3", "f8e5m2"] if DTYPES[dtype].is_floating_point else KINDS["plain"])
        b.lines.append(f"y{number} = {text}")
        outputs.append(f"y{number}: {dtype}{b.declared(shape)}")
    return outputs


def _data(b, input, generator):
    shape, dtype = b.concrete(input.tensor.shape), DTYPES[input.tensor.dtype]
    count = math.prod(shape)

    def integers(low, high):
        return torch.randint(low, high, (count,), generator=generator)

    if input.limit is not None:
        limit = b.value(input.limit)
        values = integers(0, max(limit, 1))
        if count <= limit and b.chance(0.7):
            values = torch.randperm(limit, generator=generator)[:count]
        if input.data == "ends" and count:
            values = values.sort().values
            values[-1] = limit - 1 if b.chance(0.7) else values[-1]
        rare = [-1, -2, -limit, -limit - 1, limit, 2**31 - 1, 2**32 + 1] * input.strays
    elif input.data == "bits":
        values, rare = integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1), []
    elif dtype.is_floating_point:
        # Sums of integers, since what `randn` gives depends on the CPU.
        values = (integers(-(2**40), 2**40) + integers(-(2**40), 2**40)).double() / 2**39
        values = values.mul(2).round() / 2 if b.chance(0.15) else values * b.pick([1, 1, 1, 1, 0.05, 8])
        if count and b.chance(0.04):
            values[b.pick([0, count // 3]) : b.between(0, count)] = -math.inf  # as a mask leaves them
        rare = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e-40, 3e4, -1e30] * b.chance(0.2)
    elif dtype == torch.bool:
        values, rare = integers(0, 10) < b.pick([5, 5, 1, 9]), []
    else:
        values = integers(-9 * dtype.is_signed, 10) if b.chance(0.7) else integers(-120, 120)
        rare = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 2**24 + 1] * b.chance(0.15)
    if input.limit is None and dtype != torch.bool and b.chance(0.5):
        rare += b.numbers  # where a comparison turns
    for _ in range(min(count // 4 + 1, 12) if rare and count else 0):
        values[b.between(0, count - 1)] = b.pick(rare)
    return (rounded(values, dtype) if dtype == DTYPES["f8e4m3"] else values).to(dtype).view(shape)


def _values(b):
    generator = torch.Generator().manual_seed(b.between(0, 2**31))
    values = {one.name: one.value if one.tensor is None else _data(b, one, generator) for one in b.inputs}
    return {name: b.sizes.get(name, value) for name, value in values.items()}


def _resized(b, example):
    """The same program at sizes chosen blindly. The compiler must refuse those at which it would go wrong."""
    sizes = b.sizes
    for _ in range(6):
        b.sizes = {n: b.pick([0, 1, 1, 2, 3, 4, 8, v + 1, v // 2]) if b.chance(0.5) else v for n, v in sizes.items()}
        shapes = [b.concrete(variable.shape) for variable in (*b.variables, *(i.tensor for i in b.inputs if i.tensor))]
        if all(min(shape, default=0) >= 0 and math.prod(shape) <= MOST_ELEMENTS for shape in shapes):
            yield example._replace(values=_values(b), is_valid=False)


def calls(seed, most_steps=99, group=None):
    """Examples of one program. The first that is not refused is to be run, and the last must not be refused."""
    b = build(seed, most_steps, group)
    outputs = _outputs(b)
    fixed = [f"{name} = {value}" for name, value in b.sizes.items() if value and name != LEAD and b.chance(0.6)]
    extra = f"specialize = {{ {', '.join(fixed)} }}" if fixed and b.chance(0.2) else ""
    extra += "\nbatch_invariant = true" * b.chance(0.04)
    example = Example([one.declaration for one in b.inputs], outputs, "\n".join(b.lines), _values(b), extra)
    if b.sizes and b.chance(0.25):
        yield from _resized(b, example)
    yield example


def overflowing(seed, group=None):
    """The statements that were tried and left out for a number that does not fit, each after the program before it."""
    b = build(seed, group=group)
    for inputs, sizes, lines in b.overflows:
        b.inputs, b.sizes = inputs, sizes
        target = lines[-1].partition(" = ")[0].partition("[")[0].partition(".")[0].split()[0]
        compute = "\n".join([*lines, f"y = {target}.float().sum()"])
        yield Example([one.declaration for one in b.inputs], ["y: f32[]"], compute, _values(b))


def draw(seed):
    return list(calls(seed))[-1]
