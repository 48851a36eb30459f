"""Convolutions in one to three dims: their arguments and shapes. `filters.py` and `phases.py` have the arithmetic."""

from __future__ import annotations

from fusecache.ir import graph
from fusecache.ir.expr import ONE, ZERO, Expr, Shape, lift, maximum
from fusecache.ir.printer import bracketed

from .. import trace
from ..source import Problem
from ..tensor import Tensor, describe
from .filters import Slide, filtered
from .phases import Spread, spread_out
from .pointwise import clone
from .registry import Size, Sizes, one_of, register
from .views import reshaped
from .windows import per_dim

op = register("Convolutions")


def _misfit(input: Tensor, weight: Tensor) -> str:
    return f"cannot convolve {bracketed(input.shape)} with a weight of the shape {bracketed(weight.shape)}"


def _check(dims: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: Expr, is_transposed: bool) -> None:
    """Checks the dtypes, the ranks and the channels."""
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != input.dtype:
            raise Problem(f"the input is {input.dtype} and the {name} is {other.dtype}", "cast one of them")
    if not input.dtype.is_float or input.dtype.size == 1:
        raise Problem(f"a convolution needs f16, bf16, f32 or f64, and got {input.dtype}", "cast its operands first")
    misfit, layout = _misfit(input, weight), "in, out / groups" if is_transposed else "out, in / groups"
    if input.rank - dims not in (1, 2) or weight.rank != dims + 2:
        raise Problem(
            f"{misfit}: the input needs {dims + 1} or {dims + 2} dims, and the weight {dims + 2}",
            f"they are [batch, in, ...] or [in, ...], and [{layout}, ...]",
        )
    trace.require_at_most(1, groups, f"groups must be at least 1, and is {groups}")
    channels, wanted = input.shape[-dims - 1], weight.shape[0] if is_transposed else groups * weight.shape[1]
    trace.require_equal(channels, wanted, f"{misfit}: with groups={groups} it takes {wanted} channels, not {channels}")
    trace.divide(weight.shape[0], groups, f"{misfit}: {weight.shape[0]} channels do not make {groups} equal groups")
    for size in (*input.shape[-dims:], *weight.shape):
        trace.require_at_most(1, size, f"{misfit}: only the batch may be empty")
    if bias is not None:
        results = groups * weight.shape[1] if is_transposed else weight.shape[0]
        problem = f"a weight of the shape {bracketed(weight.shape)} needs a bias of [{results}], not {describe(bias)}"
        if bias.rank != 1:
            raise Problem(problem)
        trace.require_equal(bias.shape[0], results, problem)


def _operands(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both rounded, and the input with a batch. A computed input is then stored as it is, rather than as windows."""
    input, weight = (Tensor.of(graph.rounded(one.node, one.dtype), one.dtype) for one in (input, weight))
    return (input if input.rank == weight.rank else reshaped(input, (ONE, *input.shape))), weight


def _finished(sums: Tensor, bias: Tensor | None, rank: int) -> Tensor:
    if bias is not None:
        sums = sums + reshaped(bias, (sums.shape[1], *(ONE,) * (sums.rank - 2)))
    return clone(reshaped(sums, sums.shape[-rank:]))


def _margins(padding: Sizes | str, reaches: Shape, strides: Shape) -> list[tuple[Expr, Expr]]:
    """The zeros before and after each dim. A window's last tap lies its reach after its first."""
    if not isinstance(padding, str):
        return [(margin, margin) for margin in per_dim("padding", padding, len(reaches), 0)]
    one_of("padding", padding, "valid", "same")
    if padding == "valid":
        return [(ZERO, ZERO)] * len(reaches)
    for stride in strides:
        trace.require_equal(stride, ONE, f"padding='same' needs a stride of 1, and got {stride}")
    return [(reach // 2, reach - reach // 2) for reach in reaches]


def _positions(last_start: Expr, stride: Expr) -> Expr:
    """With a named stride, a declared dim matches one spelling only, so this is that of PyTorch's documentation."""
    return last_start // stride + 1 if stride.variables else (last_start + stride) // stride


def _register(dims: int) -> None:
    @op(f"conv{dims}d")
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: Size = 1,
    ) -> Tensor:
        _check(dims, input, weight, bias, lift(groups), is_transposed=False)
        strides, dilations = per_dim("stride", stride, dims, 1), per_dim("dilation", dilation, dims, 1)
        reaches = tuple(gap * (taps - 1) for gap, taps in zip(dilations, weight.shape[2:]))
        margins, slides = _margins(padding, reaches, strides), []
        for size, reach, step, gap, (before, after) in zip(input.shape[-dims:], reaches, strides, dilations, margins):
            padded = before + size + after
            problem = f"{_misfit(input, weight)}: a window of {reach + 1} does not fit in a padded dim of {padded}"
            trace.require_at_most(reach + 1, padded, problem)
            slides.append(Slide(_positions(padded - reach - 1, step), step, gap, before, after))
        return _finished(filtered(*_operands(input, weight), slides, lift(groups)), bias, input.rank)

    @op(f"conv_transpose{dims}d")
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: Size = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        _check(dims, input, weight, bias, lift(groups), is_transposed=True)
        strides, dilations = per_dim("stride", stride, dims, 1), per_dim("dilation", dilation, dims, 1)
        crops, extras = per_dim("padding", padding, dims, 0), per_dim("output_padding", output_padding, dims, 0)
        sizes, spreads = input.shape[-dims:], []
        for size, taps, step, gap, crop, extra in zip(sizes, weight.shape[2:], strides, dilations, crops, extras):
            problem = f"output_padding must be less than the stride or the dilation, and is {extra}"
            trace.require_at_most(extra + 1, maximum(step, gap), problem)
            length = (size - 1) * step + gap * (taps - 1) + 1 + extra - 2 * crop
            trace.require_at_most(1, length, f"{_misfit(input, weight)}: a padding of {crop} leaves a dim of {length}")
            spreads.append(Spread(length, step, gap, crop))
        return _finished(spread_out(*_operands(input, weight), spreads, lift(groups)), bias, input.rank)


for _dims in (1, 2, 3):
    _register(_dims)
