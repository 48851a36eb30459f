"""Rules for convolutions, each with a random epilogue."""

import math

from fusecache.ir.expr import ONE

from .builder import listed, need
from .products import epilogue
from .rules import rule

_DTYPES = ["bf16"] * 3 + ["f16"] * 2 + ["f32", "f32", "f64"]
_SIDES = {1: [1, 7, 16, 40, 131], 2: [1, 4, 7, 8, 16], 3: [2, 3, 5]}
_MOST_TERMS = 2_000_000


def _input(b, dims):
    """A variable, its groups, and the channels of each."""
    if b.chance(0.4):
        x = b.tensor("float", rank=dims + 1)
        need(x.rank <= dims + 2 and all(b.concrete(x.shape[-dims - 1 :])))
        channels = x.shape[-dims - 1]
        return (x, channels, ONE) if b.chance(0.5) else (x, ONE, channels)
    groups = b.new_dim(b.pick([2, 3, 8])) if b.chance(0.5) else ONE
    channels = ONE if b.chance(0.3) else b.count(2, 3, 8, 16)
    batch = [b.new_dim(b.pick([1, 2, 3]))] if b.chance(0.8) else []
    sides = [b.new_dim(b.pick(_SIDES[dims])) for _ in range(dims)]
    return b.new_input((*batch, groups * channels, *sides), b.pick(_DTYPES)), groups, channels


def _sliding(b, sides, taps, strides, dilations):
    """The options' text, and the result's sides."""
    if all(stride == 1 for stride in strides) and b.chance(0.4):
        return "padding='same'", sides
    margins = [b.count(0, 0, 1, 2) for _ in sides]
    spare = [
        side + 2 * margin - gap * (count - 1) - 1 for side, margin, gap, count in zip(sides, margins, dilations, taps)
    ]
    need(min(b.concrete(spare)) >= 0)
    lengths = [room // step + 1 if step.variables else (room + step) // step for room, step in zip(spare, strides)]
    return f"padding={listed(margins)}", lengths


def _spreading(b, sides, taps, strides, dilations):
    crops = [b.count(0, 0, 1, 2) for _ in sides]
    extras = [b.between(0, max(b.value(stride), gap) - 1) for stride, gap in zip(strides, dilations)]
    lengths = [
        (side - 1) * stride + gap * (count - 1) + 1 + extra - 2 * crop
        for side, stride, gap, count, extra, crop in zip(sides, strides, dilations, taps, extras, crops)
    ]
    need(min(b.concrete(lengths)) >= 1)
    return f"padding={listed(crops)}, output_padding={listed(extras)}", lengths


@rule("product", "conv conv_transpose")
def convolution(b, name):
    dims, is_transposed = b.pick([1, 1, 2, 2, 2, 3]), name == "conv_transpose"
    x, groups, channels = _input(b, dims)
    results, taps = b.count(1, 1, 2, 8, 24), [b.count(1, 2, 3, 3, 4) for _ in range(dims)]
    strides = taps if b.chance(0.15) else [b.count(1, 1, 2, 2, 3) for _ in taps]
    dilations = [b.pick([1, 1, 1, 2]) for _ in taps]
    options, sides = (_spreading if is_transposed else _sliding)(b, x.shape[-dims:], taps, strides, dilations)
    shape = (*x.shape[: -dims - 1], groups * results, *sides)
    need(math.prod(b.concrete((*shape, channels, *taps))) < _MOST_TERMS)
    if is_transposed:  # an infinite weight would meet zeros that PyTorch does not have
        weight = f"{b.shaped((groups * channels, results, *taps), x.dtype)}.nan_to_num(0.5, 2, -2)"
    else:
        weight = b.shaped((groups * results, channels, *taps), x.dtype)
    bias = b.shaped((groups * results,), x.dtype) if b.chance(0.5) else ""
    options += f", stride={listed(strides)}, dilation={listed(dilations)}, groups={groups}"
    b.let(b.call(f"{name}{dims}d", x, weight, bias, options), shape)
    epilogue(b)
