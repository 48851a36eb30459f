"""Activation functions."""

from __future__ import annotations

import math

from fusecache.ir.expr import ONE, Shape, product

from .. import trace
from ..conversion import checked_number
from ..derivatives import constant_where, with_gradient_of, with_slope
from ..numbers import Number, arithmetic
from ..source import Problem
from ..tensor import Tensor, apply, describe
from .pointwise import apply_converted, bounded, clamp, need_float, where
from .registry import one_of, register
from .views import chunk, reshaped

op = register("Activations", in_place=True)


def _like(input: Tensor, number: Number) -> Number:
    """An activation keeps its input's dtype, where arithmetic would promote it."""
    return number if input.dtype.is_float else arithmetic("int", number)


@op()
def relu(input: Tensor) -> Tensor:
    result = clamp(input, 0)
    return with_gradient_of(result, lambda: where(result > 0, input, 0))


@op()
def relu6(input: Tensor) -> Tensor:
    return hardtanh(input, 0, 6)


@op()
def hardtanh(input: Tensor, min_val: Number = -1, max_val: Number = 1) -> Tensor:
    low, high = _like(input, min_val), _like(input, max_val)
    return with_gradient_of(  # unlike clamp, it has no gradient on a bound
        clamp(input, low, high),
        lambda: where(apply_converted("gt", input, low) & apply_converted("lt", input, high), input, 0),
    )


@op()
def leaky_relu(input: Tensor, negative_slope: Number = 0.01) -> Tensor:
    need_float("leaky_relu", input)
    return where(input > 0, input, input * negative_slope)


@op()
def rrelu(input: Tensor, lower: Number = 1 / 8, upper: Number = 1 / 3, training: bool = False) -> Tensor:
    if training:
        raise Problem("rrelu in training needs a seed", "draw the slopes with random_uniform(x.shape, seed, offset)")
    return leaky_relu(input, arithmetic("truediv", arithmetic("add", lower, upper), 2))


@register("Activations")()
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    need_float("prelu", input)
    problem = f"prelu of {describe(input)} needs one weight, or one for each channel, and got {describe(weight)}"
    if weight.rank > 1 or weight.dtype != input.dtype:
        raise Problem(problem)
    shape: Shape = ()
    if product(weight.shape) != 1:
        trace.require_equal(weight.shape[0], input.shape[1] if input.rank > 1 else ONE, problem)
        shape = (weight.shape[0], *(ONE,) * (input.rank - 2))[: input.rank]
    return where(input > 0, input, input * reshaped(weight, shape))


@op()
def threshold(input: Tensor, threshold: Number, value: Number) -> Tensor:
    limit = checked_number(_like(input, threshold), input.dtype)
    return where(apply_converted("le", input, limit), _like(input, value), input)


@op()
def silu(input: Tensor) -> Tensor:
    need_float("silu", input)
    return input * apply("sigmoid", input)


@op()
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    need_float("gelu", input)
    one_of("approximate", approximate, "none", "tanh")
    if approximate == "none":
        erf = apply("erf", input * math.sqrt(0.5))
        return input * 0.5 * (erf + 1)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    slope = 2 * math.sqrt(2 / math.pi)
    cubic = input * input * (0.044715 * slope) + slope
    return input * apply("sigmoid", input * cubic)


@op()
def elu(input: Tensor, alpha: Number = 1.0) -> Tensor:
    need_float("elu", input)
    return where(input > 0, input, apply("expm1", input) * alpha)


@op()
def celu(input: Tensor, alpha: Number = 1.0) -> Tensor:
    need_float("celu", input)
    below = apply("expm1", input / alpha) * alpha
    return where(input > 0, input, below)


@op()
def selu(input: Tensor) -> Tensor:
    return elu(input, 1.6732632423543772) * 1.0507009873554805


@op()
def softplus(input: Tensor, beta: Number = 1.0, threshold: Number = 20.0) -> Tensor:
    need_float("softplus", input)
    scaled = input if beta == 1 else input * beta
    smooth = apply("log1p", apply("exp", scaled))
    return where(scaled > threshold, input, smooth / beta)


@op()
def mish(input: Tensor) -> Tensor:
    return input * apply("tanh", softplus(input))


@op()
def softsign(input: Tensor) -> Tensor:
    return input / (apply("abs", input) + 1)


@op()
def logsigmoid(input: Tensor) -> Tensor:
    need_float("logsigmoid", input)
    tail = apply("exp", -apply("abs", input))
    return with_slope(clamp(input, max=0) - apply("log1p", tail), input, lambda: apply("sigmoid", -input))


@op()
def hardsigmoid(input: Tensor) -> Tensor:
    need_float("hardsigmoid", input)
    return relu6(input + 3) / 6


@op()
def hardswish(input: Tensor) -> Tensor:
    return constant_where(input * hardsigmoid(input), lambda: apply_converted("le", input, -3))


@op()
def hardshrink(input: Tensor, lambd: Number = 0.5) -> Tensor:
    need_float("hardshrink", input)
    return where(apply_converted("le", apply("abs", input), lambd), 0, input)


@op()
def softshrink(input: Tensor, lambd: Number = 0.5) -> Tensor:
    need_float("softshrink", input)
    result = input - bounded(input, arithmetic("neg", lambd), lambd)
    # Where it is flat, the subtraction would turn an infinite gradient into inf - inf. hardshrink has the same slopes.
    return with_gradient_of(result, lambda: hardshrink(input, lambd))


@op()
def tanhshrink(input: Tensor) -> Tensor:
    return input - apply("tanh", input)


@register("Activations")()
def glu(input: Tensor, dim: int = -1) -> Tensor:
    need_float("glu", input)
    halves = chunk(input, 2, dim)
    if len(halves) != 2 or halves[0].shape != halves[1].shape:
        raise Problem("glu needs a dim of even size")
    return halves[0] * apply("sigmoid", halves[1])
