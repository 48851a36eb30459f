"""Finds the writes to a cache that can be made before the attention which reads it.

Writes to inputs otherwise come last, and whoever reads their result reads a copy of the whole input.
"""

from __future__ import annotations

from collections import Counter

from fusecache.core.dtypes import DTYPES
from fusecache.ir import graph
from fusecache.ir.attention import Attention
from fusecache.ir.dag import map_leaves, postorder
from fusecache.ir.graph import Elementwise, Input, Node
from fusecache.ir.program import Program, Write


def with_early_writes(program: Program) -> tuple[Program, frozenset[str]]:
    """In the new program the named inputs stand for what they hold after their one write. Nothing reads them before."""
    nodes = postorder(program.roots())
    attended = set(postorder(one for node in nodes if isinstance(node, Attention) for one in node.operands[1:]))
    uses = Counter([*program.roots(), *(arg for node in nodes for arg in node.args)])
    writes = Counter(write.buffer for write in program.updates)
    inputs: dict[Node, Input] = {}
    for write in program.updates:
        before = Input(write.value.dtype, write.buffer.shape, (), write.buffer)
        after = _after(write, before)
        if writes[write.buffer] == 1 == uses[before] and after in attended and before in after.args:
            inputs[after] = before
    if not inputs:
        return program, frozenset()
    done: dict[Node, Node] = {}
    for node in nodes:
        done[node] = inputs.get(node) or _unrounded(node.mapped(lambda old: done.get(old, old)))
    outputs, updates = map_leaves((program.outputs, program.updates), lambda old: done.get(old, old))
    return program._replace(outputs=outputs, updates=updates), frozenset(one.buffer.name for one in inputs.values())


def _after(write: Write, before: Input) -> Node:
    """As the front end builds it."""
    if write.lens.inverse is None:
        return graph.Scatter(before.dtype, before.shape, (before, *write.operands), write.lens.forward, write.combine)
    return graph.choose(write.lens.inside, graph.view(write.value, before.shape, write.lens.inverse), before)


def _unrounded(node: Node) -> Node:
    """What is now read from memory needs no rounding to the dtype of that."""
    if isinstance(node, Elementwise) and node.op in ("round_f16", "round_bf16"):
        return graph.rounded(node.args[0], DTYPES[node.op.removeprefix("round_")]).named(node.label)
    return node
