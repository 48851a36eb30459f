"""From a marked program to its gradients, and to the values that pass between its two halves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fusecache.core.dtypes import DType
from fusecache.core.gradients import GRADIENT
from fusecache.ir import graph
from fusecache.ir.dag import map_leaves, postorder
from fusecache.ir.graph import Buffer, Elementwise, Input, Node, Product
from fusecache.ir.program import Program, Write

from .marks import Unmarked
from .reverse import Reverse
from .saving import kept_values
from .views import zeros


def has_gradient(dtype: DType) -> bool:
    """fp8 has too few bits for one, and PyTorch no arithmetic on it."""
    return dtype.is_float and dtype.size > 1


def _read(buffer: Buffer) -> Node:
    return Input(buffer.dtype.computed_as, buffer.shape, (), buffer, label=buffer.name)


class Derived(NamedTuple):
    forward: Program  # without marks
    gradients: list[Write]
    saved: dict[Node, DType]
    outputs: dict[Node, Buffer]  # the values that are read from an output

    def programs(self, buffers: Mapping[Node, Buffer]) -> tuple[Program, Program]:
        """The training forward and the backward, given a buffer for each saved value."""
        kept, done = {**self.outputs, **buffers}, dict[Node, Node]()
        for node in postorder((write.value for write in self.gradients), kept.__contains__):
            done[node] = _read(kept[node]) if node in kept else _rebuilt(node, done)
        gradients = tuple(write._replace(value=done[write.value]) for write in self.gradients)
        read = (node.buffer for node in postorder(write.value for write in gradients) if isinstance(node, Input))
        stores = (Write.whole(buffer, graph.rounded(node, buffer.dtype)) for node, buffer in buffers.items())
        return (
            self.forward._replace(
                outputs=(*self.forward.outputs, *stores), saved=frozenset(one.name for one in buffers.values())
            ),
            self.forward._replace(inputs=tuple(read), outputs=gradients),
        )


def _rebuilt(node: Node, done: Mapping[Node, Node]) -> Node:
    if isinstance(node, Elementwise) and node.op in ("round_f16", "round_bf16"):  # idle on what is saved in 16 bits
        return graph.rounded(done[node.args[0]], graph.exact_dtype(node)).named(node.label)
    return node.mapped(lambda part: done.get(part, part))


def derive(marked: Program, narrow: Mapping[Node, DType], is_deterministic: bool) -> Derived:
    """`narrow` has the values that PyTorch would hold in 16 bits, and that may therefore be saved so."""
    plain = Unmarked()
    forward = marked._replace(
        outputs=map_leaves(marked.outputs, lambda one: plain[one] if isinstance(one, Node) else one)
    )
    seeds = [
        (write.value, _read(write.buffer._replace(name=GRADIENT + write.buffer.name)))
        for write in marked.outputs
        if has_gradient(write.buffer.dtype)
    ]
    leaves = {_read(buffer): buffer for buffer in marked.inputs if has_gradient(buffer.dtype)}
    reverse = Reverse(plain, [node for node in narrow if isinstance(node, Product)], is_deterministic)
    found = reverse.gradients(seeds, leaves.__contains__)
    gradients = [
        Write.whole(
            buffer._replace(name=GRADIENT + buffer.name), graph.rounded(found.get(leaf) or zeros(leaf), buffer.dtype)
        )
        for leaf, buffer in leaves.items()
    ]
    dtypes = {plain[node]: dtype for node, dtype in narrow.items()}
    outputs: dict[Node, Buffer] = {}
    for buffer, value, *_ in forward.outputs:
        outputs[value] = buffer
        if isinstance(value, Elementwise) and value.op == f"round_{dtypes.get(value.args[0])}":
            outputs[value.args[0]] = buffer
    kept = kept_values(
        [write.value for write in gradients],
        [seed for _, seed in seeds],
        forward.roots(),
        {node: buffer.dtype for node, buffer in outputs.items() if buffer.dtype.size > 1 or not buffer.dtype.is_float},
        dtypes,
    )
    saved = {node: one.dtype for node, one in kept.items() if not one.is_output}
    return Derived(forward, gradients, saved, {node: outputs[node] for node in kept if node not in saved})
