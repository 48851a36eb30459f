"""Runs a program's graph node by node. This is the definition of each kind of node."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusecache.core import formula
from fusecache.core.formula import convert_number
from fusecache.ir import graph
from fusecache.ir.algorithms import Algorithm
from fusecache.ir.attention import Attention, Scores
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Apply, Atom, Expr, Shape, Var, lift
from fusecache.ir.graph import Buffer, Node
from fusecache.ir.lens import coordinates, identity
from fusecache.ir.program import Program, Write
from fusecache.ir.sinking import spread, sunk

from .algorithms import algorithm
from .attention import Values
from .bounds import Bounded, held_as, select, with_rounding_error
from .elementwise import elementwise
from .philox import uniform
from .products import matmul
from .reductions import reduce, scatter
from .rule import Expected

_MOST_SCORES = 1 << 25


def expect(program: Program, values: Mapping[str, Any], device: torch.device | str) -> dict[str, Expected]:
    """What each output, and each input that is written, must hold after a call.

    `values` has the call's tensors, numbers and sizes by name. No tensor is changed.
    """
    buffers = {write.buffer.name: write.buffer for write in (*program.outputs, *program.updates)}
    return {
        name: Expected.of(result, buffers[name].dtype) for name, result in evaluate(program, values, device).items()
    }


def evaluate(
    program: Program, values: Mapping[str, Any], device: torch.device | str, generator: torch.Generator | None = None
) -> dict[str, Bounded]:
    with torch.no_grad():
        return _Evaluator(values, torch.device(device), generator).run(program)


class _Evaluator:
    def __init__(self, values: Mapping[str, Any], device: torch.device, generator: torch.Generator | None) -> None:
        self._values, self._device, self._generator = values, device, generator

    def run(self, program: Program) -> dict[str, Bounded]:
        done = self._evaluated(program.roots(), {})
        results: dict[str, Bounded] = {}
        for write in (*program.outputs, *program.updates):
            results[write.buffer.name] = self._write(write, results, [done[node] for node in write.operands])
        return results

    def _evaluated(self, roots: Sequence[Node], known: Mapping[Node, Bounded]) -> dict[Node, Bounded]:
        def sources(node: Node) -> Sequence[Node]:
            return () if node in known else node.sources if isinstance(node, Attention) else node.args

        order = postorder(roots, inputs=sources)
        uses = Counter([*roots, *(arg for node in order for arg in sources(node))])
        done: dict[Node, Bounded] = {}
        for node in order:
            shape = self._shape(node.shape)
            result = known.get(node) or self._node(node, shape, [done[arg] for arg in sources(node)])
            done[node] = result.map(functools.partial(torch.broadcast_to, size=shape))
            for arg in sources(node):
                uses[arg] -= 1
                if not uses[arg]:
                    del done[arg]  # three float64 tensors for each node would soon fill a GPU
        return done

    def _attention(self, node: Attention, shape: tuple[int, ...], known: Mapping[Node, Bounded]) -> Bounded:
        """A few batches and queries at a time, since all scores would not fit in memory."""
        q, k, v = (known[operand] for operand in node.operands)
        if 0 in shape:
            return Bounded.exact(q.value.new_zeros(shape))
        batches = _slices(shape[0], _MOST_SCORES // max(k.value[0].numel(), 1)) if len(shape) > 3 else [slice(None)]
        parts = []
        for batch in batches:
            own_q, own_k, own_v = (one.map(operator.itemgetter(batch)) for one in (q, k, v))
            values, rows = Values(own_v, graph.storage_dtype(node.args[2])), []
            for few in _slices(shape[-2], _MOST_SCORES // max(own_q.value[..., 0, 0].numel() * k.value.shape[-2], 1)):
                some = own_q.map(operator.itemgetter((..., few, slice(None))))
                score, visible = self._scores(node, some, own_k, batch.start or 0, few.start, known)
                result = values.attend(score, visible, node.field)
                rows.append(result.map(operator.methodcaller("reshape", *some.value.shape[:-1], shape[-1])))
            parts.append(_joined(rows, -2))
        return _joined(parts, 0)

    def _scores(
        self, node: Attention, q: Bounded, k: Bounded, batch: int, row: int, known: Mapping[Node, Bounded]
    ) -> list[Bounded]:
        """Score and visible from this batch and row on. The rows of heads that share their keys come together."""
        sizes = (*q.value.shape[:-1], k.value.shape[-2])
        grouped = (*k.value.shape[:-2], sizes[-2] * self._size(node.group))
        own = coordinates(shape := tuple(map(lift, sizes)))
        scores, index = Scores(node.dtype, shape, ()), (own[0] + batch, *own[1:-2], own[-2] + row, own[-1])
        functions = [spread(sunk(arg, shape, index, {node.scores: scores}), shape) for arg in node.args[3:]]
        product = graph.Product(node.dtype, shape, node.operands[:2])
        dots = matmul(product, q.map(operator.methodcaller("reshape", *grouped, q.value.shape[-1])), k)
        done = self._evaluated(functions, {**known, scores: dots.map(operator.methodcaller("reshape", sizes))})
        return [done[one].map(operator.methodcaller("reshape", *grouped, sizes[-1])) for one in functions]

    def _size(self, size: Expr) -> int:
        return int(formula.evaluate(size.formula(), self._values))

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self._size, shape))

    def _number(self, value: Any, node: Node) -> Bounded:
        number = Bounded.exact(torch.tensor(value, dtype=held_as(node.dtype), device=self._device))
        return with_rounding_error(number, 1, node.dtype, only_inexact=True) if node.dtype.is_float else number

    def _read(self, buffer: Buffer) -> Bounded:
        return Bounded.exact(
            self._values[buffer.name].reshape(self._shape(buffer.shape)).to(held_as(buffer.dtype), copy=True)
        )

    def _node(self, node: Node, shape: tuple[int, ...], args: list[Bounded]) -> Bounded:
        match node:
            case graph.Input():
                return self._read(node.buffer)
            case graph.Constant():
                return self._number(node.value, node)
            case graph.HostNumber():
                return self._number(convert_number(formula.evaluate(node.formula, self._values), node.dtype.name), node)
            case graph.Iota():
                return Bounded.exact(self._index(node.value, shape))
            case graph.Elementwise():
                return elementwise(node, args)
            case graph.View():
                return self._view(node, shape, args[0], args[1:])
            case graph.Choose():
                tests = (self._index(condition, shape) >= 0 for condition in node.conditions)
                return select(functools.reduce(torch.logical_and, tests), args[0], args[1])
            case graph.Reduce():
                return reduce(node, args)
            case graph.Product():
                return matmul(node, *args)
            case Attention():
                return self._attention(node, shape, dict(zip(node.sources, args)))
            case Algorithm():
                return algorithm(node, args, shape, lambda number: self._node(number, (), []))
            case graph.Scatter():
                return self._scatter(args[0], node.index, args[1], args[2:], node.combine, node)
            case graph.Uniform():
                numbers = uniform(math.prod(shape), int(args[0].value), int(args[1].value), self._device)
                return Bounded.exact(numbers.view(shape)).freed(args[0].uncertain() | args[1].uncertain())
        assert isinstance(node, graph.Draw)
        drawn = getattr(torch, node.kind)(
            *shape[:1] if node.kind == "randperm" else [shape], generator=self._generator, device=self._device
        )
        return Bounded.exact(drawn.to(held_as(node.dtype)))

    def _index(self, index: Expr, shape: Sequence[int], looked_up: Sequence[Bounded] = ()) -> Tensor:
        """The index at each element of `shape`, with a size of 1 in the dims that it does not change along."""

        def value_of(atom: Atom) -> Tensor:
            if isinstance(atom, Apply):
                dividend = self._index(atom.operands[0], shape, looked_up)
                divisor = max(self._size(atom.operands[1]), 1)
                return dividend // divisor if atom.operator == "div" else dividend % divisor
            assert isinstance(atom, Var)
            number = int(atom.name[1:])
            if atom.name[0] == "#":
                return looked_up[number].value
            return torch.arange(shape[number], device=self._device).view(-1, *[1] * (len(shape) - number - 1))

        total = torch.zeros([1] * len(shape), dtype=torch.int64, device=self._device)
        if 0 in shape:
            return total  # its other dims may be too long to go through
        for atoms, coefficient in index.by_varying_part().items():
            total = total + math.prod(map(value_of, atoms), start=self._size(coefficient))
        return total

    def _view(self, node: graph.View, shape: tuple[int, ...], source: Bounded, indices: list[Bounded]) -> Bounded:
        missing = Bounded.exact(source.value.new_full((), graph.missing_value(node.dtype)))
        if not source.value.numel() or 0 in shape:
            return missing
        # Only an element that is not chosen, or whose index is negative, can be out of range.
        place = [self._index(one, shape, indices).clamp(0, n - 1) for one, n in zip(node.index, source.value.shape)]
        result = source.map(lambda tensor: tensor[tuple(place)])
        for index in indices:
            result = select(index.value >= 0, result, missing)
        for index in indices:
            result = result.freed(index.uncertain())
        return result

    def _scatter(
        self, base: Bounded, index: Sequence[Expr], source: Bounded, indices: list[Bounded], combine: str, node: Node
    ) -> Bounded:
        shape, target = source.value.shape, base.value.shape
        position = torch.zeros(shape, dtype=torch.int64, device=self._device)
        for one, size in zip(index, target):
            position = position * size + self._index(one, shape, indices)
        kept = functools.reduce(torch.logical_and, (one.value >= 0 for one in indices), torch.ones_like(position) > 0)
        flat = scatter(base.map(torch.flatten), position[kept], source.map(lambda t: t[kept]), combine, node.dtype)
        for looked_up in indices:
            flat = flat.freed(looked_up.uncertain().any())
        return flat.map(lambda tensor: tensor.reshape(target))

    def _write(self, write: Write, results: Mapping[str, Bounded], operands: list[Bounded]) -> Bounded:
        if write.lens == identity(write.buffer.shape):
            return operands[0]
        before = results.get(write.buffer.name) or self._read(write.buffer)
        return self._scatter(before, write.lens.forward, operands[0], operands[1:], write.combine, write.value)


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + max(step, 1)) for start in range(0, length, max(step, 1))]


def _joined(parts: Sequence[Bounded], dim: int) -> Bounded:
    return Bounded(*(torch.cat(each, dim) for each in zip(*parts)))
