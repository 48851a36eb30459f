"""Matrix products. Each operand is rounded to its dtype, which is what tensor cores take."""

from __future__ import annotations

from fusecache.core.dtypes import I8
from fusecache.ir import graph
from fusecache.ir.printer import bracketed

from .. import trace
from ..numbers import Number, arithmetic
from ..source import Problem
from ..tensor import Tensor, broadcast_shapes, describe, stretch
from .pointwise import add, retyped, to, where
from .reductions import total
from .registry import register
from .views import flatten, reshaped, transpose, unsqueeze

op = register("Matrix products")


def multiplicable(input: Tensor, other: Tensor) -> None:
    """Refuses dtypes that have no matrix product."""
    dtype, operands = input.dtype, f"{describe(input)} by {describe(other)}"
    if other.dtype != dtype:
        raise Problem(f"cannot multiply {operands}: their dtypes differ", f"cast one, as with .to({dtype})")
    if not dtype.is_float or dtype.size == 1:
        own = " or use torch._scaled_mm" if dtype.is_float else " or use torch._int_mm" if dtype == I8 else ""
        raise Problem(
            f"a matrix product needs f16, bf16, f32 or f64, and got {dtype}", f"cast both operands first{own}"
        )


def inner_sizes_agree(input: Tensor, other: Tensor) -> None:
    left, right = input.shape[-1], other.shape[-2:][0]
    if not trace.same_size(left, right):
        raise Problem(
            f"cannot multiply {bracketed(input.shape)} by {bracketed(other.shape)}: "
            f"the inner sizes are {left} and {right}",
            "a weight of the shape [out, in] needs .T, or F.linear",
        )


@op()
def matmul(input: Tensor, other: Tensor) -> Tensor:
    dtype, operands = input.dtype, f"{describe(input)} by {describe(other)}"
    if not input.rank or not other.rank:
        raise Problem(f"cannot multiply {operands}: each needs at least one dim", "use * for a single number")
    multiplicable(input, other)
    left, right = (Tensor.of(graph.rounded(one.node, dtype), dtype) for one in (input, other))
    left = left if left.rank > 1 else unsqueeze(left, 0)
    right = transpose(right, -1, -2) if right.rank > 1 else unsqueeze(right, 0)
    inner_sizes_agree(input, other)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    args = tuple(stretch(one.node, (*batch, *one.shape[-2:])) for one in (left, right))
    result = Tensor.of(graph.Product(dtype.computed_as, (*batch, left.shape[-2], right.shape[-2]), args), dtype)
    sides = [one.shape[-2] for one, given in ((left, input), (right, other)) if given.rank > 1]
    return result if len(sides) == 2 else Tensor.of(reshaped(result, (*batch, *sides)).node, dtype)


def _of_ranks(name: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> Tensor:
    if (a.rank, b.rank) != ranks:
        got = f"{bracketed(a.shape)} and {bracketed(b.shape)}"
        raise Problem(f"{name} needs tensors of {ranks[0]} and {ranks[1]} dims, and got {got}", "@ takes any")
    if a.rank == 3 and not trace.same_size(a.shape[0], b.shape[0]):
        raise Problem(f"{name} needs batches of one size, and got {a.shape[0]} and {b.shape[0]}", "@ broadcasts")
    return matmul(a, b)


@op()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_ranks("mm", input, mat2, (2, 2))


@op()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_ranks("bmm", input, mat2, (3, 3))


@op()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return _of_ranks("mv", input, vec, (2, 1))


def scaled_sum(product: Tensor, term: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    if term.dtype != product.dtype:
        raise Problem(f"cannot add {describe(term)} to a product in {product.dtype}", "cast it, or add it with +")
    if broadcast_shapes(product.shape, term.shape) != product.shape:
        raise Problem(f"cannot add {bracketed(term.shape)} to a product of the shape {bracketed(product.shape)}")
    scaled = product if alpha == 1 else _times(product, alpha)
    if isinstance(beta, (int, float)):
        return retyped(add(scaled, term, alpha=beta), product.dtype) if beta else scaled
    return scaled + _times(term, beta)


def _times(input: Tensor, factor: Number) -> Tensor:
    """As in BLAS, a factor of 0 means that the tensor is not read, so that a NaN in it does not show."""
    if factor == 0:
        input = Tensor.of(stretch(graph.constant(0, input.node.dtype), input.shape), input.dtype)
    scaled = input * factor
    return scaled if isinstance(factor, (int, float)) else where(arithmetic("bool", factor), scaled, 0)


@op()
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.rank not in (1, 2):
        raise Problem(f"linear needs a weight of the shape [out, in], and got {bracketed(weight.shape)}")
    product = matmul(input, transpose(weight, 0, -1))
    return product if bias is None else scaled_sum(product, bias)


@op()
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    problem = f"bilinear cannot take {describe(input1)} and {describe(input2)} with {describe(weight)}"
    if weight.rank != 3 or not input1.rank or input1.rank != input2.rank:
        raise Problem(problem, "they are [..., a], [..., b] and [out, a, b]")
    for one, wanted in zip(input1.shape, (*input2.shape[:-1], weight.shape[1])):
        trace.require_equal(one, wanted, problem)
    multiplicable(input1, weight)
    partial = reshaped(linear(input2, flatten(weight, 0, 1)), (*input2.shape[:-1], *weight.shape[:2]))
    product = total(partial * unsqueeze(to(input1, input1.dtype), -2), -1)
    return product if bias is None else scaled_sum(product, bias)


@op()
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return scaled_sum(_of_ranks("addmm", mat1, mat2, (2, 2)), input, beta, alpha)


@op()
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return scaled_sum(_of_ranks("baddbmm", batch1, batch2, (3, 3)), input, beta, alpha)


@op()
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return scaled_sum(_of_ranks("addmv", mat, vec, (2, 1)), input, beta, alpha)


@op()
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    _of_ranks("addbmm", batch1, batch2, (3, 3))
    # The sum over the batch is one product with a longer K.
    return scaled_sum(matmul(flatten(transpose(batch1, 0, 1), 1), flatten(batch2, 0, 1)), input, beta, alpha)
