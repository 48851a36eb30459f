"""Rules for matrix products, each with a random epilogue."""

import math

from .builder import need
from .rules import GROUPS, RULES, rule

_DTYPES = ["bf16"] * 4 + ["f16"] * 3 + ["f32", "f64"]
# Mostly whole vectors, which the fast paths need, on each side of a tile's edge.
_SIDES = [8, 16, 24, 56, 64, 72, 120, 136, 200, 264, 1, 3, 67]
_EPILOGUES = ["unary", "activation", "binary", "arithmetic", "arithmetic", "ternary", "cast", "write", "view", "slice"]
_MOST_TERMS = 8_000_000  # the emulator takes a second for these


def _matrix(b, shape, dtype):
    """A variable of the shape, or the transpose of one."""
    if len(shape) < 2 or b.chance(0.5):
        return b.shaped(shape, dtype).name
    return f"{b.shaped((*shape[:-2], shape[-1], shape[-2]), dtype)}.mT"


def _left(b, rank):
    """Its text, shape and dtype."""
    if b.chance(0.35):
        x = b.tensor("float", rank=1)
        need(rank in (None, x.rank))
        x = b.as_kind(x, b.pick(_DTYPES)) if b.chance(0.5) else x
        return x.name, x.shape, x.dtype
    depth = b.pick([520, 1096]) if b.chance(0.15) else b.pick(_SIDES)
    sizes = [b.pick([1, 2, 3]), b.pick([2, 3]), b.pick(_SIDES), depth][-(rank or b.pick([1, 2, 2, 2, 3, 3, 4])) :]
    shape, dtype = tuple(map(b.new_dim, sizes)), b.pick(_DTYPES)
    return _matrix(b, shape, dtype), shape, dtype


@rule("product", "matmul mm bmm mv linear addmm baddbmm gated")
def product(b, name):
    left, shape, dtype = _left(b, {"mm": 2, "mv": 2, "addmm": 2, "bmm": 3, "baddbmm": 3}.get(name))
    is_vector = name == "mv" or (name == "matmul" and b.chance(0.1))
    columns = () if is_vector else (b.new_dim(b.pick(_SIDES)),)
    need(math.prod(b.concrete((*shape, *columns))) < _MOST_TERMS)
    is_batched = name.endswith("bmm") or (name in ("matmul", "gated") and columns and b.chance(0.5))
    right, result = (*(shape[:-2] if is_batched else ()), shape[-1], *columns), (*shape[:-1], *columns)
    if name == "linear":
        bias = f", {b.shaped(columns, dtype)}" if b.chance(0.6) else ""
        text = f"F.linear({left}, {_matrix(b, right[::-1], dtype)}{bias})"
    elif name == "gated":
        text = f"F.silu({left} @ {_matrix(b, right, dtype)}) * ({left} @ {_matrix(b, right, dtype)})"
    elif "add" in name:
        factors = b.pick(["", ", beta=0.5, alpha=-2", ", beta=0"])
        text = f"torch.{name}({b.shaped(result, dtype, broadcasts=True)}, {left}, {_matrix(b, right, dtype)}{factors})"
    else:
        other = _matrix(b, right, dtype)
        text = f"{left} @ {other}" if name == "matmul" and b.chance(0.7) else b.call(name, left, other)
    b.let(text, result)
    epilogue(b)


def epilogue(b):
    for _ in range(b.between(0, 3)):
        after = b.pick(GROUPS[b.pick(_EPILOGUES)])
        b.attempt(RULES[after], after)
