"""Chooses which values the forward pass saves, and which the backward pass computes again.

Starting from saving nothing, it keeps each change of one value that makes the estimate of both passes' time smaller.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fusecache.core.chips import H100
from fusecache.core.dtypes import BOOL, DType
from fusecache.ir import graph
from fusecache.ir.algorithms import Algorithm
from fusecache.ir.attention import Attention
from fusecache.ir.dag import postorder
from fusecache.ir.graph import Choose, Elementwise, Input, Node, Product, Reduce, Scatter, View
from fusecache.ir.ops import OPS
from fusecache.lower.cost import RANDOM_INSTRUCTIONS, instructions_of, large_call

from .views import is_in_range

_PASSES = 3
_FOR_EACH_TENSOR = 0.01  # microseconds: enough to settle a tie
_REDUCTION_INSTRUCTIONS = 4  # for each element, with the wait for its result
_ALGORITHM_PASSES = 4
_HIDDEN_ARITHMETIC = 0.25  # the share of a fusion's instructions that memory does not hide


class Kept(NamedTuple):
    dtype: DType
    is_output: bool  # and so in memory anyway


def kept_values(
    gradients: Sequence[Node],
    seeds: Collection[Node],
    results: Sequence[Node],
    outputs: Mapping[Node, DType],
    dtypes: Mapping[Node, DType],
) -> dict[Node, Kept]:
    """`outputs` has the values that can be read from an output, and `dtypes` those that PyTorch holds in 16 bits."""
    choice = _Choice(gradients, seeds, results, outputs, dtypes)
    kept: set[Node] = set()
    best, needed = choice.cost(kept)
    for _ in range(_PASSES):
        before = best
        for node in (node for node in choice.order if node in choice.candidates):
            if node in needed and (trial := choice.cost(kept ^ {node}))[0] < best:
                best, needed = trial
                kept = (kept ^ {node}) & needed
        if best == before:
            break
    return {node: choice.candidates[node] for node in choice.order if node in kept}


def _reads(node: Node) -> Sequence[Node]:
    return node.sources if isinstance(node, Attention) else node.args


class _Choice:
    def __init__(
        self,
        gradients: Sequence[Node],
        seeds: Collection[Node],
        results: Sequence[Node],
        outputs: Mapping[Node, DType],
        dtypes: Mapping[Node, DType],
    ) -> None:
        self._gradients, self.order = gradients, postorder(gradients, inputs=_reads)
        self._forward = set(postorder(results, inputs=_reads))
        self._sizes = large_call(*{node.shape for node in self._forward})
        self._late, derived = set(seeds), set[Node]()  # from a gradient, and from more than pointwise work on inputs
        for node in self.order:
            if not self._late.isdisjoint(_reads(node)):
                self._late.add(node)
            if isinstance(node, (Reduce, Product, Attention, Algorithm)) or not derived.isdisjoint(node.args):
                derived.add(node)
        self._stored_anyway = _operands(self._forward) & derived
        self._stored_for_gradients = _operands(self.order) & derived
        largest = max(self._sizes.count(node.shape) for node in self._forward)
        partial, statistics = _defined_in_part(self.order), self._statistics()
        dtypes = {node: dtype for node, dtype in dtypes.items() if node not in statistics}
        self.candidates = {
            node: Kept(outputs.get(node) or dtypes.get(node) or graph.storage_dtype(node), node in outputs)
            for node in self.order
            if node.args and node not in self._late and node not in partial
            if node in outputs or (not isinstance(node, View) and self._sizes.count(node.shape) <= largest)
            if any(isinstance(one, Input) for one in postorder([node], derived.__contains__)) or node in derived
        }
        self._own_costs = {node: 0.0 if node in self._late else self._computing(node) for node in self.order}

    def _statistics(self) -> set[Node]:
        """Reductions, and what follows from them at their size. They are small, and often beyond the range of f16."""
        found, count = set[Node](), self._sizes.count
        for node in self.order:
            sources = [arg for arg in node.args if arg in found] if isinstance(node, (Elementwise, View)) else []
            if isinstance(node, Reduce) or any(count(node.shape) <= count(one.shape) for one in sources):
                found.add(node)
        return found

    def _moving(self, node: Node, dtype: DType) -> float:
        return self._sizes.count(node.shape) * dtype.size / H100.memory_rate

    def _computing(self, node: Node) -> float:
        count = self._sizes.count
        through_memory = 2 * self._moving(node, graph.storage_dtype(node))
        if isinstance(node, Input):
            return self._moving(node, node.buffer.dtype)
        if isinstance(node, (Product, Attention)):
            terms = count(node.args[3].shape) * 2 if isinstance(node, Attention) else count(node.shape)
            is_narrow = graph.storage_dtype(node.args[0]).size == 2
            rate = H100.tensor_core_rate if is_narrow else H100.instruction_rate
            return terms * count(node.args[0].shape[-1:]) / rate + through_memory
        if isinstance(node, (Algorithm, Scatter)):
            return _ALGORITHM_PASSES * self._moving(node.args[0], node.dtype)
        if isinstance(node, Reduce):
            return count(node.args[0].shape) * _REDUCTION_INSTRUCTIONS / H100.instruction_rate
        each = instructions_of(node.op, node.dtype) if isinstance(node, Elementwise) else 0
        each += RANDOM_INSTRUCTIONS if isinstance(node, graph.Uniform) else 0
        arithmetic = count(node.shape) * each * _HIDDEN_ARITHMETIC / H100.instruction_rate
        return arithmetic + (through_memory if node in self._stored_for_gradients else 0)

    def _keeping(self, node: Node) -> float:
        dtype, is_output = self.candidates[node]
        passes = 1 if is_output or node in self._stored_anyway else 2
        extra = 0 if node in self._forward else self._own_costs[node]
        return passes * self._moving(node, dtype) + extra + (0 if is_output else _FOR_EACH_TENSOR)

    def cost(self, kept: Collection[Node]) -> tuple[float, set[Node]]:
        """With the values that the backward pass then reads or computes."""
        needed = postorder(self._gradients, kept.__contains__, _reads)
        total, read, rounded = 0.0, set[Node](), set[Node]()
        for node in needed:
            if node in kept:
                total += self._keeping(node)
                is_exact = self.candidates[node].dtype in (node.dtype, graph.exact_dtype(node))
                read.update([node] if node.dtype.is_float else [])
                rounded.update([] if is_exact else [node])
                continue
            total += self._own_costs[node]
            for changed, is_strict in ((read, False), (rounded, True)):
                if not changed.isdisjoint(node.args):
                    if node in self._forward and _decides(node, is_strict):
                        return math.inf, set(needed)
                    changed.update([node] if node.dtype.is_float else [])
        return total, set(needed)


def _decides(node: Node, is_strict: bool) -> bool:
    """Whether the backward pass could decide otherwise than the forward one, if an operand came from memory.

    A comparison of two tensors may hinge on the last bit, as `x == x.max()` does. Strictly, after a rounding, so may
    any order and any step, but for a comparison with one number, which PyTorch makes after that rounding too.
    """
    if isinstance(node, Elementwise) and node.dtype == BOOL:
        return len(node.args) > 1 and all(arg.shape == node.shape for arg in node.args)
    if isinstance(node, Elementwise):
        return is_strict and OPS[node.op].steps and (node.op != "cast" or not node.dtype.is_float)
    is_order = isinstance(node, Algorithm) and node.method.kind != "scan"
    return is_strict and (is_order or (isinstance(node, (Reduce, Algorithm)) and not node.dtype.is_float))


def _operands(nodes: Collection[Node]) -> set[Node]:
    """The values that tensor cores read from memory."""
    found = set()
    for node in (one for user in nodes if isinstance(user, (Product, Attention)) for one in user.operands):
        while isinstance(node, View):
            node = node.args[0]
        found.add(node)
    return found


def _defined_in_part(nodes: Sequence[Node]) -> set[Node]:
    """Those that may read out of range wherever a `Choose` does not take them."""
    found: set[Node] = set()
    chosen = [arg for node in nodes if isinstance(node, Choose) for arg in node.args]
    for node in postorder(chosen, lambda one: not isinstance(one, Elementwise)):
        if isinstance(node, View) or (isinstance(node, Elementwise) and not found.isdisjoint(node.args)):
            found.update([node] if not isinstance(node, View) or not is_in_range(node) else [])
    return found
