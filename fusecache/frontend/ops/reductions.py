"""Reductions over any set of dims."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusecache.core.dtypes import BOOL, I64, U8, DType
from fusecache.ir import graph
from fusecache.ir.expr import ONE, Expr, linearize, product
from fusecache.ir.lens import coordinates
from fusecache.ir.printer import bracketed

from .. import trace
from ..derivatives import constant, constant_where, with_gradient_of
from ..numbers import Number, arithmetic, plain
from ..source import Problem
from ..tensor import Operand, Tensor, apply, broadcast_shapes, describe, normalize_dim
from .pointwise import apply_converted, floating, isinf, need_float, power, retyped, square, to, where
from .registry import Dims, Fields, Sizes, flattened, register
from .views import reshaped, shape_from

op = register("Reductions")


def dims_of(input: Tensor, dim: Dims | None) -> tuple[int, ...]:
    """The dims to reduce. None and () both mean all of them."""
    given = flattened([dim]) if dim is not None and dim != () else range(input.rank)
    dims = sorted(normalize_dim(one, input.rank) for one in given)
    if len(set(dims)) != len(dims):
        raise Problem("a dim appears twice in this list")
    return tuple(dims) if input.rank else ()


def count_of(input: Tensor, dims: Sequence[int]) -> int | Expr:
    return plain(product(input.shape[dim] for dim in dims))


def reduced(monoid: str, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    dims = dims_of(input, dim)
    operands = [input.node]
    if monoid.startswith("arg"):
        own = coordinates(input.shape)
        operands.append(graph.iota(input.shape, linearize([own[d] for d in dims], [input.shape[d] for d in dims])))
    result = Tensor.of(graph.reduce(monoid, dims, *operands), I64 if operands[1:] else input.dtype)
    if not keepdim:
        return result
    return reshaped(result, tuple(ONE if d in dims else size for d, size in enumerate(input.shape)))


def _accumulated(monoid: str, input: Tensor, dim: Dims | None, keep: bool, dtype: DType | None) -> Tensor:
    input = to(input, dtype=dtype)
    result = reduced(monoid, input if input.dtype.is_float else retyped(input, I64), dim, keep)
    return result if dtype is None else retyped(result, dtype)


@op("sum")
def total(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _accumulated("sum", input, dim, keepdim, dtype)


@op()
def sum_to_size(input: Tensor, *size: Sizes) -> Tensor:
    shape = shape_from(*size)
    if len(shape) > input.rank or broadcast_shapes(input.shape, shape) != input.shape:
        raise Problem(f"{bracketed(shape)} does not broadcast to {bracketed(input.shape)}")
    added = input.rank - len(shape)
    dims = tuple(d for d in range(input.rank) if d < added or (shape[d - added] == 1 and input.shape[d] != 1))
    if not dims:
        return input
    sums = total(input, dims, keepdim=True)
    return reshaped(sums, sums.shape[added:])


@op()
def prod(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _accumulated("prod", input, dim, keepdim, dtype)


@op()
def mean(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    input = to(input, dtype=dtype)
    need_float("mean", input)
    return total(input, dim, keepdim) / count_of(input, dims_of(input, dim))


@op()
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    return total(retyped(input, BOOL), dim)


def extreme(monoid: str, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    for one in dims_of(input, dim):
        trace.require_at_most(1, input.shape[one], f"an empty dim has no {monoid.removeprefix('arg')}imum")
    return reduced(monoid, input, dim, keepdim)


def first_extreme(monoid: str, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    """As a stand-in, it gives all of the gradient to the first of equal elements."""
    dims, own = dims_of(input, dim), coordinates(input.shape)
    positions = graph.iota(input.shape, linearize([own[d] for d in dims], [input.shape[d] for d in dims]))
    is_first = apply("eq", Tensor.of(positions), reduced(f"arg{monoid}", input, dim, keepdim=True))
    return total(where(is_first, input, 0), dim, keepdim)


def _register_extreme(name: str) -> None:
    def values(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
        return extreme(name, input, dim, keepdim)

    def position(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return extreme(f"arg{name}", input, dim, keepdim)

    def overloaded(
        input: Operand, dim: Operand | None = None, keepdim: bool = False, *, other: Tensor | None = None
    ) -> Operand | Fields:
        """PyTorch's three meanings, and Python's own on two numbers."""
        second = dim if other is None else other
        if isinstance(second, Tensor):
            return apply_converted(f"{name}imum", input, second)
        if not isinstance(input, Tensor):
            if second is None:
                raise Problem(f"{name} of one number needs a second")
            return arithmetic(name, input, second)
        if second is None:
            return values(input)
        if type(second) is not int:
            raise Problem(f"{name} takes a dim or a tensor, and got {describe(second)}", "use clamp to bound a tensor")
        best = with_gradient_of(values(input, second, keepdim), lambda: first_extreme(name, input, second, keepdim))
        return Fields.of(values=best, indices=position(input, second, keepdim))

    op(f"a{name}")(values)
    op(f"arg{name}")(position)
    op(name)(overloaded)


_register_extreme("max")
_register_extreme("min")


@op()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Fields:
    return Fields.of(min=extreme("min", input, dim, keepdim), max=extreme("max", input, dim, keepdim))


def _register_logical(name: str, monoid: str) -> None:
    def logical(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
        truth = retyped(input, BOOL)
        # Unlike the others, these reduce nothing when given no dims.
        result = truth if dim == () else reduced(monoid, truth, dim, keepdim)
        return retyped(result, U8 if input.dtype == U8 else BOOL)

    op(name)(logical)


_register_logical("any", "max")
_register_logical("all", "min")


def variance(input: Tensor, dim: Dims | None, correction: Number, keepdim: bool) -> Tensor:
    """In two passes, since the one-pass form E[x^2] - E[x]^2 loses its digits to cancellation."""
    deviation = input - constant(mean(input, dim, keepdim=True))  # the deviations sum to 0
    degrees_of_freedom = arithmetic("max", arithmetic("sub", count_of(input, dims_of(input, dim)), correction), 0)
    return total(deviation * deviation, dim, keepdim) / degrees_of_freedom


def _constant_at_zero(value: Tensor) -> Tensor:
    """A root's slope is infinite there, and PyTorch takes the subgradient 0."""
    return constant_where(value, lambda: apply("eq", value, 0))


def _register_variance(name: str) -> None:
    def var_or_std(
        input: Tensor,
        dim: Dims | bool | None = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Number | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        need_float(name, input)
        if isinstance(dim, bool):
            unbiased = dim
            dim = None
        result = variance(input, dim, int(unbiased) if correction is None else correction, keepdim)
        if name.startswith("std"):
            result = apply("sqrt", _constant_at_zero(result))
        return (result, mean(input, dim, keepdim)) if name.endswith("mean") else result

    op(name)(var_or_std)


for _name in ("var", "std", "var_mean", "std_mean"):
    _register_variance(_name)


def exp_of_negative(input: Tensor) -> Tensor:
    return Tensor.of(graph.elementwise("exp_of_negative", input.node), input.dtype)


@op()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    input = floating(input)
    row_max = constant(reduced("max", input, dim, keepdim=True))
    shift = where(isinf(row_max), 0, row_max)
    logarithm = apply("log", total(exp_of_negative(input - shift), dim, keepdim))
    return logarithm + reshaped(shift, logarithm.shape)


@op()
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    x = to(x, dtype=dtype)
    need_float("norm", x)
    magnitude = apply("abs", x)
    if math.isinf(ord):
        return extreme("max" if ord > 0 else "min", magnitude, dim, keepdim)
    if ord == 0:
        return total(retyped(apply("ne", x, 0), x.dtype), dim, keepdim)
    powers = square(x) if ord == 2 else power(_constant_at_zero(magnitude) if ord < 1 else magnitude, ord)
    assert isinstance(powers, Tensor)
    summed = total(powers, dim, keepdim)
    # Where the norm is 0 it has no slope. Under a negative order, one element of 0 makes it so.
    result = power(constant_where(summed, lambda: apply("eq", summed, 0 if ord > 0 else math.inf)), 1 / ord)
    assert isinstance(result, Tensor)
    return result


@op()
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        raise Problem(f"the norm '{p}' is not supported", "p may be a number, inf or 'fro'")
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)
