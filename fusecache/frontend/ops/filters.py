"""The sums of a convolution: one matrix product of the input's windows, or a stencil where it is depthwise.

The input is `[batch, channels, ...]`, and the weight `[results, channels of a group, taps...]`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusecache.ir import graph
from fusecache.ir.expr import ZERO, Expr, lift, never_negative, product
from fusecache.ir.lens import coordinates

from ..tensor import Tensor, as_node
from .products import matmul
from .reductions import total
from .views import permute, reshaped, transpose
from .windows import Windows, gathered

_UNROLLED = 49  # taps of a stencil: 7 x 7


class Slide(NamedTuple):
    """How a filter moves along one dim."""

    positions: Expr
    stride: Expr
    dilation: Expr
    before: Expr  # zeros in front of the dim. A negative number skips elements.
    after: Expr

    def windows(self, size: Expr, taps: Expr) -> Windows:
        def inside(_: Expr, position: Expr) -> list[Expr]:
            sides = ((self.before, position), (self.after, size - 1 - position))
            return [condition for margin, condition in sides if not never_negative(-margin)]

        return Windows(self.positions, taps, lambda n: n * self.stride - self.before, inside, self.dilation)

    def cuts_patches(self, taps: Expr) -> bool:
        return self.before == self.after == 0 and (taps == 1 or (taps == self.stride and self.dilation == 1))


def filtered(input: Tensor, weight: Tensor, slides: Sequence[Slide], groups: Expr) -> Tensor:
    """`[batch, results, positions...]`."""
    taps = weight.shape[2:]
    windows = gathered(input, list(map(Slide.windows, slides, input.shape[2:], taps)), 0)
    is_short = (product(taps).constant or _UNROLLED + 1) <= _UNROLLED
    # Many long filters of a single channel, as in a spectrogram, are work for tensor cores.
    is_bank = groups == 1 and weight.shape[0] != 1 and not is_short
    if weight.shape[1] == 1 and not is_bank:
        return _depthwise(windows, weight, is_short)
    return _as_product(windows, weight, groups, all(map(Slide.cuts_patches, slides, taps)))


def _depthwise(windows: Tensor, weight: Tensor, unrolls: bool) -> Tensor:
    """Each result reads one channel. `windows` is `[batch, channels, positions..., taps...]`."""
    (results, _, *taps), rank = weight.shape, weight.rank
    shape = (windows.shape[0], results, *windows.shape[2 : rank if unrolls else None])
    sample, result, *rest = coordinates(shape)
    place = (sample, result // (results // windows.shape[1]), *rest[: len(taps)])

    def term(tap: Sequence[Expr]) -> Tensor:
        element = Tensor.of(graph.view(windows.node, shape, (*place, *tap)), windows.dtype)
        return element * Tensor.of(graph.view(weight.node, shape, (result, ZERO, *tap)), weight.dtype)

    if not unrolls:
        return total(term(rest[len(taps) :]), tuple(range(rank, len(shape))))
    every_tap = itertools.product(*(map(lift, range(count.at({}))) for count in taps))
    # As in PyTorch, the sum starts at 0.0, so that it is never -0.0.
    return sum(map(term, every_tap), Tensor.of(as_node(0, windows.dtype), windows.dtype))


def _as_product(windows: Tensor, weight: Tensor, groups: Expr, are_patches: bool) -> Tensor:
    """M is the batch and the positions, N a group's results, and K the taps and then a group's channels.

    With the channels innermost, each tap is a plain matrix of the shifted input. Patches keep the weight's own order.
    """
    dims, batch = weight.rank - 2, windows.shape[0]
    positions, (channels, *taps), results = windows.shape[2:-dims], weight.shape[1:], weight.shape[0] // groups
    stack, k = () if groups == 1 else (groups,), channels * product(taps)

    def along_k(channel_dim: int, first_tap: int) -> tuple[int, ...]:
        tap_dims = range(first_tap, first_tap + dims)
        return (channel_dim, *tap_dims) if are_patches else (*tap_dims, channel_dim)

    grouped = reshaped(windows, (batch, groups, channels, *positions, *taps))
    rows = permute(grouped, 1, 0, *range(3, 3 + dims), *along_k(2, 3 + dims))
    left = reshaped(rows, (*stack, batch * product(positions), k))
    right = reshaped(permute(weight, 0, *along_k(1, 2)), (*stack, results, k))
    sums = reshaped(matmul(left, transpose(right, -1, -2)), (groups, batch, *positions, results))
    return reshaped(permute(sums, 1, 0, -1, *range(2, 2 + dims)), (batch, weight.shape[0], *positions))
