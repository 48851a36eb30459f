"""Products of fp8 and int8 operands."""

from __future__ import annotations

from fusecache.core.dtypes import BF16, F16, F32, I8, I32, DType
from fusecache.ir import graph
from fusecache.ir.expr import ONE, ZERO, Expr, ceil_div
from fusecache.ir.graph import SCALE_BLOCK, Node
from fusecache.ir.lens import coordinates
from fusecache.ir.printer import bracketed

from .. import trace
from ..source import Problem
from ..tensor import Tensor, describe
from .pointwise import retyped, to
from .products import inner_sizes_agree
from .registry import register
from .views import flatten, transpose

op = register("Matrix products")


def _matrices(name: str, input: Tensor, mat2: Tensor) -> tuple[Tensor, Tensor]:
    """Both with K last."""
    if (input.rank, mat2.rank) != (2, 2):
        got = f"{bracketed(input.shape)} and {bracketed(mat2.shape)}"
        raise Problem(f"{name} needs tensors of 2 dims, and got {got}", "flatten the leading dims first")
    inner_sizes_agree(input, mat2)
    return input, transpose(mat2, 0, 1)


@op("_int_mm")
def int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    if (input.dtype, mat2.dtype) != (I8, I8):
        raise Problem(f"_int_mm needs two tensors of i8, and got {describe(input)} and {describe(mat2)}")
    left, right = _matrices("_int_mm", input, mat2)
    return Tensor.of(graph.Product(I32, (left.shape[0], right.shape[0]), (left.node, right.node)))


def fp8_operand(name: str, operand: Tensor) -> Node:
    if not (operand.dtype.is_float and operand.dtype.size == 1):
        raise Problem(f"{name} needs operands in fp8, and got {describe(operand)}", "cast it with .to(f8e4m3)")
    is_exact = graph.exact_dtype(operand.node) == operand.dtype
    return operand.node if is_exact else graph.rounded(operand.node, operand.dtype)


def check_scales(name: str, scale_a: Tensor, scale_b: Tensor, scale_result: Tensor | None) -> None:
    if (scale_a.dtype, scale_b.dtype) != (F32, F32):
        raise Problem(f"{name} needs scales in f32, and got {describe(scale_a)} and {describe(scale_b)}")
    if scale_result is not None:
        raise Problem(f"{name} takes no scale_result", "ask for f32, and scale and cast the result yourself")


def _scale(name: str, scale: Tensor, operand: Tensor, is_right: bool) -> Node:
    """As `[side, blocks of K]`, or with a last dim of 1. `operand` has K last."""
    side, k = operand.shape
    if all(size == 1 for size in scale.shape):
        return graph.view(scale.node, (side, ONE), [ZERO] * scale.rank)
    order = -1 if is_right else 1
    forms = [(side, ONE), (side, ceil_div(k, SCALE_BLOCK)), (ceil_div(side, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK))]
    shapes = " or ".join(dict.fromkeys(bracketed(one[::order]) for one in forms))
    problem = (
        f"_scaled_mm: {name} of the shape {bracketed(scale.shape)} does not fit an operand of the shape "
        f"{bracketed(operand.shape[::order])}. It must be one number, or {shapes}"
    )
    if scale.rank != 2:
        raise Problem(problem)
    lines, blocks = scale.shape[::order]
    if blocks != 1:
        _count_blocks(blocks, k, problem)
    line, block = coordinates((side, blocks))
    if not trace.same_size(lines, side):
        if blocks == 1:  # only where one block is all of K
            trace.require_at_most(k, SCALE_BLOCK, problem)
        _count_blocks(lines, side, problem)
        line //= SCALE_BLOCK
    return graph.view(scale.node, (side, blocks), (line, block)[::order])


def _count_blocks(count: Expr, size: Expr, problem: str) -> None:
    if count != ceil_div(size, SCALE_BLOCK) and trace.same_size(count, size // SCALE_BLOCK):
        trace.require_equal(size % SCALE_BLOCK, ZERO, problem)
    else:
        trace.require_equal(count, ceil_div(size, SCALE_BLOCK), problem)


@op("_scaled_mm")
def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: DType | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`use_fast_accum` allows less accuracy, and so may be ignored."""
    left, right = _matrices("_scaled_mm", input, mat2)
    operands = fp8_operand("_scaled_mm", left), fp8_operand("_scaled_mm", right)
    check_scales("_scaled_mm", scale_a, scale_b, scale_result)
    scales = _scale("scale_a", scale_a, left, False), _scale("scale_b", scale_b, right, True)
    result = Tensor.of(graph.Product(F32, (left.shape[0], right.shape[0]), (*operands, *scales), is_fp8=True))
    if bias is not None:
        problem = f"_scaled_mm: a bias of {describe(bias)} does not fit a result of the shape {bracketed(result.shape)}"
        if bias.dtype not in (F16, BF16, F32):
            raise Problem(problem, "it must be f16, bf16 or f32")
        trace.require_equal(flatten(bias).shape[0], result.shape[1], problem)
        result = result + flatten(bias)
    return with_dtype("_scaled_mm", result, out_dtype or input.dtype)


def with_dtype(name: str, result: Tensor, dtype: DType) -> Tensor:
    if not dtype.is_float or dtype.size == 8:
        raise Problem(f"{name} cannot give {dtype}", "out_dtype must be f32, f16, bf16 or fp8")
    return to(result, dtype) if dtype.size == 1 else retyped(result, dtype)
