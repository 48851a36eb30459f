"""Passes gradients back through a graph, from its results to its leaves."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from fusecache.core.dtypes import DType
from fusecache.ir import graph
from fusecache.ir.algorithms import Algorithm, Formal
from fusecache.ir.attention import Attention
from fusecache.ir.dag import postorder
from fusecache.ir.expr import Expr, axis, divisions
from fusecache.ir.graph import Choose, Elementwise, Node, Product, Reduce, Scatter, View
from fusecache.ir.lens import coordinates
from fusecache.ir.sinking import spread

from . import attention, products, reductions, scans, views
from .marks import NoGradient, Unmarked, is_mark
from .pointwise import RULES
from .preimage import preimage
from .values import Value, added, where
from .views import Read


class Term(NamedTuple):
    """A part of a node's gradient: `value` where the tests and conditions hold, and elsewhere 0.

    They are applied as late as possible. A branch that is not taken then adds nothing, even if its slope is infinite.
    """

    value: Node
    tests: tuple[Node, ...] = ()
    conditions: tuple[Expr, ...] = ()  # those of a `Choose`, outside which the node may be out of range
    is_product: bool = False  # it is the result of a product that nothing else reads

    def tested(self) -> Node:
        tests = map(Value, self.tests)
        return where(functools.reduce(operator.and_, tests), Value(self.value), 0).node if self.tests else self.value

    def whole(self) -> Node:
        return views.masked(self.tested(), self.conditions)


Flow = Iterator[tuple[Node, Term]]


class Reverse:
    def __init__(self, plain: Unmarked, narrow_products: Collection[Node], is_deterministic: bool) -> None:
        """PyTorch would multiply the other products in f32, even if their operands come from 16 bits."""
        self._plain, self._narrow, self._is_deterministic = plain, set(narrow_products), is_deterministic
        self._written_out: dict[Node, Node] = {}
        self._of_logsumexp: dict[Node, Node] = {}  # by the attention's main node
        self._active: set[Node] = set()

    def gradients(self, seeds: Sequence[tuple[Node, Node]], is_leaf: Callable[[Node], bool]) -> dict[Node, Node]:
        """From pairs of a result and its gradient, to the gradients of the leaves that get one."""
        order = postorder((result for result, _ in seeds), inputs=self._sources)
        for node in order:
            if is_leaf(node) or not self._active.isdisjoint(self._sources(node)):
                self._active.add(node)
        waiting: collections.defaultdict[Node, list[Term]] = collections.defaultdict(list)
        for result, gradient in seeds:
            waiting[result].append(Term(gradient))
        found = {}
        for node in reversed(order):
            if node not in self._active or not (terms := waiting.pop(node, None)):
                continue
            if is_leaf(node):
                found[node] = _total(terms)
            for source, term in () if is_leaf(node) else self._flow(node, terms):
                if term.value.shape != source.shape:  # an operand with no dims
                    term = Term(views.total(term.whole(), 0))
                waiting[source].append(term)
        return found

    def _sources(self, node: Node) -> Sequence[Node]:
        """The nodes that its gradient goes to."""
        if not node.dtype.is_float:
            return ()
        if isinstance(node, Attention):
            if node == node.main and node not in self._written_out:
                self._written_out[node] = attention.written_out(node)
            return (*node.operands, self._written_out[node]) if node == node.main else (node.main,)
        if isinstance(node, Algorithm) and node.method.kind == "sort":
            return (node.args[node.field],)
        if isinstance(node, Elementwise) and node.op in RULES:
            return [arg for arg, rule in zip(node.args, RULES[node.op]) if rule]
        return node.args[1:] if is_mark(node) else [arg for arg in node.args if arg.dtype.is_float]

    def _flow(self, node: Node, terms: list[Term]) -> Flow:
        if isinstance(node, View):
            for own in ([term for term in terms if not term.is_product], *([t] for t in terms if t.is_product)):
                yield from self._of_view(node, _total(own), own[0].is_product) if own else ()
        elif isinstance(node, (Elementwise, Choose)):
            for term in _merged(terms, keeps_products=_only_moves(node)):
                yield from self._of_choice(node, term) if isinstance(node, Choose) else self._of_elementwise(node, term)
        elif isinstance(node, Attention):
            yield from self._of_attention(node, terms)
        elif isinstance(node, Reduce):
            plain = self._plain[node]
            assert isinstance(plain, Reduce)
            yield node.args[0], Term(reductions.operand_gradient(plain, _total(terms)))
        elif isinstance(node, Product):
            yield from self._of_product(node, _total(terms))
        elif isinstance(node, Scatter):
            yield from self._of_scatter(node, _total(terms))
        else:
            assert isinstance(node, Algorithm)
            yield from (self._of_sort if node.method.kind == "sort" else self._of_scan)(node, _total(terms))

    def _of_elementwise(self, node: Elementwise, term: Term) -> Flow:
        if _only_moves(node):
            yield node.args[-1], term
        elif node.op == "cast":
            yield node.args[0], term._replace(value=graph.cast(term.value, node.args[0].dtype))
        elif node.op == "where":
            test = Value(self._plain[node.args[0]])
            for arg, own in zip(node.args[1:], (test, ~test)):
                yield arg, term._replace(tests=tuple(dict.fromkeys((*term.tests, own.node))))
        elif node.op not in RULES:
            raise NoGradient(node, "this has no gradient")
        else:
            values = [Value(one) for one in (term.value, *self._plain.of((node, *node.args)))]
            if node.op == "mul" and node.args[0] == node.args[1]:
                yield node.args[0], term._replace(value=(values[0] * 2 * values[2]).node)
                return
            for arg, rule in zip(node.args, RULES[node.op]):
                if rule and arg in self._active:
                    yield arg, term._replace(value=rule(*values).node)

    def _of_choice(self, node: Choose, term: Term) -> Flow:
        yield node.args[0], term._replace(conditions=tuple(dict.fromkeys((*term.conditions, *node.conditions))))
        for position, failed in enumerate(node.conditions if node.args[1] in self._active else ()):
            conditions = (*term.conditions, *node.conditions[:position], -1 - failed)
            yield node.args[1], term._replace(conditions=conditions, is_product=False)

    def _of_view(self, node: View, gradient: Node, is_product: bool) -> Flow:
        base, indices = node.args[0], self._plain.of(node.args[1:])
        if is_product and not indices and (found := preimage(node.index, node.shape, base.shape)):
            terms, rank = views.gathered(gradient, base.shape, found), len(base.shape)
            if joined := products.as_one_product(terms, rank) if found.summed else terms:
                yield base, Term(joined, is_product=True)
                return
        # One tap of a stencil is a shifted tensor, although the windows that it is taken from overlap.
        source, index, conditions = views.through_views(Read(node, coordinates(node.shape)))
        if source not in (node, base) and not any(map(divisions, index)):
            found = preimage(index, node.shape, source.shape)
            if found and not found.summed:
                yield source, Term(views.gathered(views.masked(gradient, conditions), source.shape, found))
                return
        if collected := views.without_atomics(gradient, base.shape, node.index, indices):
            yield base, Term(collected)
        elif self._is_deterministic:
            message = "the gradient of this read adds floats at its indices, in no fixed order"
            raise NoGradient(node, message, "leave out `deterministic`, or detach() the tensor that is read")
        else:
            yield base, Term(views.scattered(gradient, base, node.index, indices, "add"))

    def _of_product(self, node: Product, gradient: Node) -> Flow:
        if node.is_fp8:
            raise NoGradient(node, "a product in fp8 has no gradient, in PyTorch either")
        plain = self._plain[node]
        assert isinstance(plain, Product)
        dtype: DType = graph.storage_dtype(plain.args[0]) if node in self._narrow else node.dtype
        for side, operand in enumerate(node.operands):
            if operand in self._active:
                yield operand, Term(products.operand_gradient(plain, side, gradient, dtype), is_product=True)

    def _of_attention(self, node: Attention, terms: list[Term]) -> Flow:
        if node != node.main:  # one backward pass serves both fields
            self._of_logsumexp[node.main] = _total(terms)
            yield node.main, Term(views.zeros(node))
            return
        plain, ones = self._plain[node], spread(graph.constant(1, node.dtype), node.scores.shape)
        assert isinstance(plain, Attention)
        if 0 in node.shape:
            return
        backward = attention.Backward(plain, _total(terms), self._of_logsumexp.get(node))
        slopes = Reverse(self._plain, (), False).gradients([(node.args[3], ones)], node.scores.__eq__)
        for place, gradient in backward.of_operands(slopes.get(node.scores)).items():
            yield node.args[place], Term(gradient)
        gradient, is_visible = backward.of_written_out()
        yield self._written_out[node], Term(gradient, (is_visible,))

    def _of_scatter(self, node: Scatter, gradient: Node) -> Flow:
        (before, value), indices = node.args[:2], self._plain.of(node.args[2:])
        written = tuple((Value(index) >= 0).node for index in indices)
        yield value, Term(graph.view(gradient, value.shape, node.index, indices), written)
        if node.combine:
            yield before, Term(gradient)
        else:
            yield (
                before,
                Term(Scatter(node.dtype, node.shape, (gradient, views.zeros(value), *indices), node.index, "")),
            )

    def _of_sort(self, node: Algorithm, gradient: Node) -> Flow:
        plain, items = self._plain[node], node.args[node.field]
        assert isinstance(plain, Algorithm)
        positions = graph.iota(items.shape, coordinates(items.shape)[-1])
        args = plain.args if positions in plain.args else (*plain.args, positions)
        order = Algorithm(positions.dtype, node.shape, args, plain.method, args.index(positions))
        index = (*coordinates(node.shape)[:-1], axis("#0", node.length))
        collected = views.without_atomics(gradient, items.shape, index, [order])
        yield items, Term(collected or views.scattered(gradient, items, index, [order], ""))

    def _of_scan(self, node: Algorithm, gradient: Node) -> Flow:
        plain, jacobian = self._plain[node], []
        assert isinstance(plain, Algorithm)
        for result in node.method.operator.results:
            seeds = [(result, graph.constant(1, result.dtype))] if result.dtype.is_float else []
            slopes = Reverse(self._plain, (), False).gradients(seeds, lambda one: isinstance(one, Formal))
            jacobian.append({formal: slope for formal, slope in slopes.items() if isinstance(formal, Formal)})
        for field, own in scans.field_gradients(plain, gradient, jacobian).items():
            yield node.args[field], Term(own)


def _only_moves(node: Node) -> bool:
    return isinstance(node, Choose) or is_mark(node) or (isinstance(node, Elementwise) and node.op.startswith("round_"))


def _sum(parts: Sequence[Node]) -> Node:
    return added(map(Value, parts)).node


def _total(terms: Sequence[Term]) -> Node:
    return _sum(views.joined([term.whole() for term in _merged(terms)]))


def _merged(terms: Sequence[Term], keeps_products: bool = False) -> list[Term]:
    """One for each set of conditions."""
    merged, groups = list[Term](), dict[tuple[Expr, ...], list[Term]]()
    for term in terms:
        (merged if keeps_products and term.is_product else groups.setdefault(term.conditions, [])).append(term)
    for conditions, group in groups.items():
        shared = tuple(test for test in group[0].tests if all(test in term.tests for term in group))
        parts = [term._replace(tests=tuple(t for t in term.tests if t not in shared)).tested() for term in group]
        merged.append(Term(_sum(views.joined(parts)), shared, conditions))
    return merged
