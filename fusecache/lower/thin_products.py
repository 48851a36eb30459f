"""Matrix products that would fill almost none of a tile become sums, which fuse with whatever is around them."""

from __future__ import annotations

from fusecache.ir import graph
from fusecache.ir.graph import Node, Product
from fusecache.ir.lens import coordinates

from .pieces import LONGEST_UNROLLED
from .prologues import Gain, prologue_of
from .stages import is_in_memory


def as_sum(node: Node) -> Node:
    """That is where a side is tiny, unless tensor cores can stream the large operand from where it lies."""
    if not isinstance(node, Product) or not node.is_plain or any(0 in arg.shape for arg in node.args):
        return node
    shape = (*node.shape, node.args[0].shape[-1])
    thin_m, thin_n, thin_k = ((side.constant or LONGEST_UNROLLED + 1) <= LONGEST_UNROLLED for side in shape[-3:])
    large = node.args[0] if thin_n else node.args[1]
    is_packed = (prologue := prologue_of(large)) is not None and prologue.gain is Gain.UNPACKS
    is_streamed = (is_in_memory(large) or is_packed) and graph.storage_dtype(large).size == 2
    if not thin_k and (is_streamed or not (thin_m or thin_n)):
        return node
    *batch, m, n, k = coordinates(shape)
    factors = [graph.view(arg, shape, (*batch, side, k)) for arg, side in zip(node.args, (m, n))]
    return graph.reduce("sum", (len(shape) - 1,), graph.elementwise("mul", *factors)).named(node.label)
