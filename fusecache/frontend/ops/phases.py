"""A transposed convolution as ordinary ones, by sub-pixel phases.

Along a dim of stride s, position `q * s + r` of the result is the sum over j of `input[q - j] * weight[r + j * s]`. So
each *phase* r is a convolution with every s-th tap. Phases become channels of one result, which a view interleaves.

Where s does not divide the number of taps, the first phases have one tap more than the others. Each kind then gets a
convolution of its own: padding the weight with zeros would waste products, and make NaN of an infinity in the input.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusecache.ir import graph
from fusecache.ir.expr import ONE, ZERO, Expr, Shape, linearize, product
from fusecache.ir.lens import coordinates

from ..tensor import Tensor, as_node, stretch
from .filters import Slide, filtered
from .views import reshaped


class Spread(NamedTuple):
    """How the input spreads along one dim of the result."""

    length: Expr  # of the result
    stride: Expr
    dilation: Expr
    crop: Expr  # positions that are dropped from the front


class _Phases(NamedTuple):
    """Consecutive phases of one dim that have equally many taps."""

    first: Expr
    number: Expr
    taps: Expr

    def place(self, position: Expr, spread: Spread) -> Expr:
        """Which of them a position of the result has."""
        return (position + spread.crop) % spread.stride - self.first


def spread_out(input: Tensor, weight: Tensor, spreads: Sequence[Spread], groups: Expr) -> Tensor:
    """`[batch, results, ...]`, of `[batch, channels, ...]` and the weight `[channels, results of a group, taps...]`."""
    spreads = list(spreads)
    for dim, (spread, taps) in enumerate(zip(spreads, weight.shape[2:])):
        has_phases = spread.dilation == 1 and (taps % spread.stride).constant is not None
        if spread.stride != 1 and not has_phases:
            input, spreads[dim] = _with_zeros_between(input, 2 + dim, spread.stride), spread._replace(stride=ONE)
    shape = (input.shape[0], groups * weight.shape[1], *(spread.length for spread in spreads))
    result = stretch(as_node(0, input.dtype), shape)
    for chosen in itertools.product(*map(_kinds_of_phase, spreads, weight.shape[2:])):
        conditions = []
        for at, spread, phases in zip(coordinates(shape)[2:], spreads, chosen):
            if phases.number != spread.stride:
                conditions += [phases.place(at, spread), phases.number - 1 - phases.place(at, spread)]
        result = graph.choose(conditions, _interleaved(input, weight, spreads, chosen, groups, shape), result)
    return Tensor.of(result, input.dtype)


def _kinds_of_phase(spread: Spread, taps: Expr) -> list[_Phases]:
    """Without the phases that no tap reaches, as where the stride is longer than the kernel."""
    each, longer = taps // spread.stride, taps % spread.stride
    kinds = (_Phases(ZERO, longer, each + 1), _Phases(longer, spread.stride - longer, each))
    return [phases for phases in kinds if phases.number != 0 and phases.taps != 0]


def _with_zeros_between(input: Tensor, dim: int, stride: Expr) -> Tensor:
    shape = tuple((size - 1) * stride + 1 if d == dim else size for d, size in enumerate(input.shape))
    own = coordinates(shape)
    elements = graph.view(input.node, shape, [at // stride if d == dim else at for d, at in enumerate(own)])
    return Tensor.of(graph.choose([-(own[dim] % stride)], elements, as_node(0, input.dtype)), input.dtype)


def _interleaved(
    input: Tensor, weight: Tensor, spreads: Sequence[Spread], chosen: Sequence[_Phases], groups: Expr, shape: Shape
) -> graph.Node:
    """A view in the result's shape, which is in range at the positions of the chosen phases."""
    slides = []
    for size, (length, stride, dilation, crop), phases in zip(input.shape[2:], spreads, chosen):
        first, last = crop // stride, (crop + length - 1) // stride
        slides.append(Slide(last + 1 - first, ONE, dilation, dilation * (phases.taps - 1) - first, last + 1 - size))
    sums = filtered(input, _filters(weight, spreads, chosen, groups), slides, groups)
    sample, result, *own = coordinates(shape)
    within = map(_Phases.place, chosen, own, spreads)
    channel = linearize([result, *within], [shape[1], *(phases.number for phases in chosen)])
    positions = [(at + one.crop % one.stride) // one.stride for at, one in zip(own, spreads)]
    return graph.view(sums.node, shape, (sample, channel, *positions))


def _filters(weight: Tensor, spreads: Sequence[Spread], chosen: Sequence[_Phases], groups: Expr) -> Tensor:
    """An ordinary convolution's weight, with a filter for each result and phase. The taps run backwards."""
    channels, numbers, taps = weight.shape[0] // groups, [one.number for one in chosen], [one.taps for one in chosen]
    shape = (groups, weight.shape[1], *numbers, channels, *taps)
    group, result, *own = coordinates(shape)
    within, channel, steps = own[: len(chosen)], own[len(chosen)], own[len(chosen) + 1 :]
    places = [
        phases.first + phase + (phases.taps - 1 - step) * spread.stride
        for phases, spread, phase, step in zip(chosen, spreads, within, steps)
    ]
    filters = Tensor.of(graph.view(weight.node, shape, (group * channels + channel, result, *places)), weight.dtype)
    return reshaped(filters, (product([groups, weight.shape[1], *numbers]), channels, *taps))
