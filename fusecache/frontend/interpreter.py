"""Reads a body statement by statement and builds the graph. The text is never executed."""

from __future__ import annotations

import ast
import functools
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fusecache.core.errors import SpecError
from fusecache.core.formula import names_in
from fusecache.ir.expr import Expr, Var, lift

from . import containers, idioms, limits, names, operators, trace, unknown
from .functions import LocalFunction, Scope
from .numbers import NUMBER_TYPES, Scalar, arithmetic, checked_constant, kind_of
from .ops import creation, indexing, masks, views
from .source import Problem, Snippet
from .tensor import OPERAND_TYPES, Tensor, describe


@dataclass(frozen=True)
class Returned:
    value: Any
    node: ast.Return


Jump = Returned | ast.Break | ast.Continue | None  # how a block of statements ended
_END = object()
_CLASSES: dict[str, type] = {one.__name__: one for one in (bool, int, float, str, tuple, list, dict)}


class Shortcut(NamedTuple):
    """`if n == 1: return x`, for a size `n`. It is accepted if the lines after it would give the same view of `x`."""

    sizes: dict[Var, Expr]
    value: Any
    writes: int  # so far
    refusal: SpecError


class Interpreter:
    """Runs inside `trace.recording`. The overrides in verify/pytorch walk a body with PyTorch's tensors instead."""

    def __init__(self, snippet: Snippet, arguments: dict[str, Any]) -> None:
        self.snippet, self.arguments = snippet, arguments
        self.scope: Scope = ChainMap(dict(arguments))
        self.assignments: dict[str, ast.AST] = {}  # where each top-level name was last assigned
        self.warnings: list[str] = []
        self._nesting = self._steps = 0
        self._shortcuts: list[Shortcut] = []

    @contextmanager
    def step(self) -> Iterator[None]:
        """Counts a piece of work against the limits."""
        self._nesting += 1
        self._steps += 1
        try:
            if self._nesting > limits.NESTING:
                raise Problem(
                    f"this nests deeper than the limit of {limits.NESTING}", "functions cannot recurse forever"
                )
            if self._steps > limits.STEPS:
                raise Problem(
                    f"this kernel has more than the limit of {limits.STEPS} expressions",
                    "loops are unrolled, and calls are inlined",
                )
            yield
        finally:
            self._nesting -= 1

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """Gives the problems raised inside the position of `node`."""
        try:
            with self.step():
                yield
            while trace.current().warnings:
                self.warnings.append(str(self.snippet.error_at(node, trace.current().warnings.pop(0))))
        except Problem as problem:
            raise self.snippet.error_at(node, problem) from None

    @contextmanager
    def _within(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def run(self, statements: Sequence[ast.stmt]) -> Returned | None:
        """Runs the body of a kernel or of a function."""
        outer, self._shortcuts = self._shortcuts, []
        jump = self._block(statements)
        if isinstance(jump, ast.stmt):
            raise self.snippet.error_at(jump, Problem(f"`{ast.unparse(jump)}` is outside a loop"))
        for sizes, value, writes, refusal in self._shortcuts:
            if jump is None or writes != trace.current().writes or not idioms.is_same_view(value, jump.value, sizes):
                raise refusal
        self._shortcuts = outer
        return jump

    def _block(self, statements: Sequence[ast.stmt]) -> Jump:
        for statement in statements:
            with self.at(statement):
                if (jump := self._statement(statement)) is not None:
                    return jump
        return None

    def _statement(self, node: ast.stmt) -> Jump:
        match node:
            case ast.Return(value):
                return Returned(None if value is None else self.evaluate(value), node)
            case ast.If():
                return self._branch(node)
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Break() | ast.Continue():
                return node
            case ast.With(items, body):
                with self._gradients(all([self._keeps_gradients(item) for item in items])):  # noqa: C419
                    return self._block(body)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value):
                if value is not None:
                    self._assign(target, self.evaluate(value))
            case ast.AugAssign():
                self._update(node)
            case ast.Expr(value):
                self.evaluate(value)
            case ast.FunctionDef(name):
                for decorator in node.decorator_list:
                    if (text := ast.unparse(decorator)) != "staticmethod" and not idioms.is_no_grad(decorator):
                        problem = Problem(f"the decorator @{text} is not supported in a kernel", "remove it")
                        raise self.snippet.error_at(decorator, problem)
                has_gradient = not any(map(idioms.is_no_grad, node.decorator_list))
                self.scope[name] = replace(self._define(node), has_gradient=has_gradient)
            case ast.Assert(test):
                self._assert(test)
            case ast.Raise(error):
                what = ast.unparse(error)[:200] if error else "an error"
                raise Problem(f"this raises {what}", "every dtype and both values of each flag are built")
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                for name in map(ast.unparse, targets):
                    if self.scope.maps[0].pop(name, _END) is _END:
                        raise Problem(f"there is no variable '{name}' to delete")
                    if len(self.scope.maps) == 1:
                        self.assignments.pop(name, None)
            case ast.Pass():
                pass
            case _:
                keyword = self.snippet.text[self.snippet.position_of(node) :].split()[0].rstrip(":")
                raise unknown.statement(keyword)
        return None

    def _branch(self, node: ast.If) -> Jump:
        condition = self.evaluate(node.test)
        if operators.has_known_truth(condition):
            return self._block(node.body if condition else node.orelse)
        if _is_on_sizes(condition) and idioms.only_raises(node.body):
            trace.require(("not", condition.formula), f"not ({ast.unparse(node.test)})")
            return self._block(node.orelse)
        if _is_on_sizes(condition) and idioms.only_raises(node.orelse):
            trace.require(condition.formula, ast.unparse(node.test))
            return self._block(node.body)
        hint = "use `a if condition else b` or where; `if` takes flags, `x is None`, and sizes where it raises"
        refusal = Problem(f"`if` is settled at build time, and this condition is {describe(condition)}", hint)
        match node.body, condition.formula if _is_on_sizes(condition) else None:
            case [ast.Return(ast.Name() as value)], ("eq", str(size), int(number)):
                error = self.snippet.error_at(node, refusal)
                sizes = {Var(size): lift(number)}
                self._shortcuts.append(Shortcut(sizes, self.evaluate(value), trace.current().writes, error))
                return self._block(node.orelse)
        raise refusal

    def _loop(self, node: ast.For | ast.While) -> Jump:
        rounds = self.iterate(self.evaluate(node.iter)) if isinstance(node, ast.For) else itertools.repeat(None)
        for item in rounds:
            if isinstance(node, ast.For):
                self._assign(node.target, item)
            elif not self._holds("`while`", node.test):
                break
            jump = self._block(node.body)
            if isinstance(jump, (Returned, ast.Break)):
                return jump if isinstance(jump, Returned) else None
        return self._block(node.orelse)

    def _holds(self, what: str, test: ast.expr) -> bool:
        if not operators.has_known_truth(condition := self.evaluate(test)):
            raise Problem(f"{what} is settled at build time, and this condition is {describe(condition)}")
        return bool(condition)

    def _keeps_gradients(self, item: ast.withitem) -> bool:
        """Accepts only what changes no value."""
        context, switch = item.context_expr, idioms.autocast_switch(item.context_expr)
        with self.at(context):
            if item.optional_vars or not (switch or idioms.is_no_grad(context)):
                raise Problem("`with` takes only torch.no_grad() and torch.autocast(..., enabled=False)")
            if switch and self._holds("`enabled`", switch):
                raise Problem("autocast is supported only with enabled=False", "write the casts, as in x.to(bf16)")
        return switch is not None

    def _gradients(self, are_kept: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _assert(self, test: ast.expr) -> None:
        condition = self.evaluate(test)
        if _is_on_sizes(condition):
            trace.require(condition.formula, ast.unparse(test))
        elif not operators.has_known_truth(condition):
            raise Problem("`assert` can test sizes, dtypes and flags, but not values")
        elif not condition:
            raise Problem("this assertion fails")

    def _assign(self, target: ast.expr, value: Any) -> None:
        with self.at(target):
            if isinstance(target, ast.Name):
                self.scope[target.id] = value
                if len(self.scope.maps) == 1:
                    self.assignments[target.id] = target
                if isinstance(value, Tensor):
                    value.storage.node.named(target.id)
            elif isinstance(target, (ast.Tuple, ast.List)):
                self._unpack(target.elts, self._items(value))
            elif not isinstance(target, ast.Subscript):
                raise Problem("cannot assign to this", "to write a tensor in place, use `x[...] =`")
            elif isinstance(owner := self.evaluate(target.value), (list, dict)):
                containers.set_item(owner, self.evaluate(target.slice), value)
            else:
                self._set_item(owner, self._key(target.slice), value)

    def _set_item(self, owner: Any, key: Any, value: Any) -> None:
        if not isinstance(owner, Tensor) or not isinstance(value, OPERAND_TYPES):
            raise Problem(f"cannot write {describe(value)} into {describe(owner)}")
        masks.set_item(owner, key, value)

    def _items(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Tensor):
            return views.unbind(value)
        if not isinstance(value, containers.ITERABLES):
            raise Problem(f"cannot unpack {describe(value)}, or loop over it")
        return tuple(containers.collected(iter(value)))

    def iterate(self, value: Any) -> Iterator[Any]:
        items = iter(value if isinstance(value, containers.ITERABLES) else self._items(value))

        def following() -> Any:
            with self.step():
                try:
                    return next(items, _END)
                except RuntimeError:
                    raise Problem("this dict changes its size inside a loop over it") from None

        return itertools.takewhile(lambda item: item is not _END, (following() for _ in itertools.count()))

    def _unpack(self, targets: list[ast.expr], items: tuple[Any, ...]) -> None:
        star = next((n for n, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        if star is not None and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - star - 1)
            items = (*items[:star], list(items[star:end]), *items[end:])
        if len(items) != len(targets):
            raise Problem(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items):
            self._assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if not isinstance(target, ast.Subscript):
            current = self.evaluate(target)
            result = self._updated(node, current)
            if isinstance(current, Tensor):
                current.storage.node.named(getattr(target, "id", ""))
            elif not self._is_tensor(current):
                self._assign(target, result)
        elif isinstance(owner := self.evaluate(target.value), (list, dict)):
            key = self.evaluate(target.slice)
            containers.set_item(owner, key, self._updated(node, containers.get_item(owner, key)))
        else:
            self._update_item(owner, self._key(target.slice), node)

    def _update_item(self, owner: Any, key: Any, node: ast.AugAssign) -> None:
        if selection := masks.Selection.of(owner, key):
            selection.update(lambda *operands: self._operate(node.op, *operands), self.evaluate(node.value))
            return
        result = self.operate(node.op, self._get_item(owner, key), self.evaluate(node.value))
        self._set_item(owner, key, result)

    def _updated(self, node: ast.AugAssign, current: Any) -> Any:
        """The result of `+=` and the like, which change a tensor or a list itself."""
        value = self.evaluate(node.value)
        if self._is_tensor(current):
            self._operate_in_place(node.op, current, value)
        elif not isinstance(current, list):
            return self.operate(node.op, current, value)
        elif isinstance(node.op, ast.Add):
            containers.extend(self, current, value)
        else:
            trace.current().writes += 1
            current[:] = self.operate(node.op, current, value)
        return current

    def _operate_in_place(self, operator: ast.operator, tensor: Any, value: Any) -> None:
        tensor.write(self._operate(operator, tensor, value))

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def evaluate(self, node: ast.expr) -> Any:
        with self.at(node):
            value = self._expression(node)
        if isinstance(value, Tensor) and value.storage.node.args:
            value.storage.node.located(functools.partial(_message_at, self.snippet, node))
        return value

    def _expression(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if not isinstance(value, (bytes, complex)):
                return checked_constant(value) if isinstance(value, int) else value
            case ast.JoinedStr():
                return ast.unparse(node)  # it can only be a message
            case ast.Name(name):
                return self.scope[name] if name in self.scope else self._global(name)
            case ast.NamedExpr(target, value):
                self._assign(target, result := self.evaluate(value))
                return result
            case ast.Tuple(items):
                return self._sequence(items)
            case ast.List(items):
                return list(self._sequence(items))
            case ast.Dict(keys, values):
                return self._dict(
                    [(key and self.evaluate(key), self.evaluate(v), not key) for key, v in zip(keys, values)]
                )
            case ast.ListComp(item, clauses):
                return containers.collected(self._generator(item, clauses))
            case ast.GeneratorExp(item, clauses):
                return self._generator(item, clauses)
            case ast.Attribute(owner, name):
                self._check_owner(owner, name)
                return self._member(self.evaluate(owner), name)
            case ast.Subscript(owner, key):
                if isinstance(whole := self.evaluate(owner), containers.CONTAINERS):
                    return containers.get_item(whole, self.evaluate(key))
                return self._get_item(whole, self._key(key))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.UnaryOp(operator, operand):
                return self.operate(operator, self.evaluate(operand))
            case ast.BinOp():
                return self._chain(node)
            case ast.Compare(left, comparisons, rest):
                operands = [self.evaluate(operand) for operand in (left, *rest)]
                results = [self.operate(*triple) for triple in zip(comparisons, operands, operands[1:])]
                return self.logical(ast.And(), iter(results))
            case ast.BoolOp(operator, values):
                return self.logical(operator, map(self.evaluate, values))
            case ast.IfExp(test, body, orelse):
                return self._conditional(self.evaluate(test), body, orelse)
            case ast.Lambda():
                return self._define(node)
            case ast.Call(ast.Name("isinstance"), [value, classes], []) if "isinstance" not in self.scope:
                return self._is_instance(self.evaluate(value), classes)
            case ast.Call(function, args, keywords):
                self._check_callee(function)
                callee, positional = self.evaluate(function), self._sequence(args)
                named = self._dict([(k.arg, self.evaluate(k.value), not k.arg) for k in keywords])
                if not all(isinstance(key, str) for key in named):
                    raise Problem("the names of arguments must be strings")
                return self._invoke(function, callee, positional, named)
        raise Problem(f"this kind of expression ({type(node).__name__}) is not supported in a kernel")

    def operate(self, operator: ast.AST, *operands: Any) -> Any:
        if isinstance(operator, (ast.Is, ast.IsNot)) or not any(type(one) in (list, range) for one in operands):
            return self._operate(operator, *operands)
        if not isinstance(operator, (ast.Add, ast.Mult)):
            return self._operate(operator, *(containers.frozen(self, one) for one in operands))
        return list(self._operate(operator, *(tuple(one) if type(one) is list else one for one in operands)))

    def _operate(self, operator: ast.AST, *operands: Any) -> Any:
        return operators.operate(operator, *operands)

    def _global(self, name: str) -> Any:
        return containers.BUILTINS.get(name) or names.global_name(name, self._variables())

    def _variables(self) -> list[str]:
        return list(self.scope)

    def _dict(self, entries: list[tuple[Any, Any, bool]]) -> dict[Any, Any]:
        """An entry is a key, a value, and whether the value is spread with `**`."""
        result: dict[Any, Any] = {}
        for key, value, is_spread in entries:
            if is_spread and not isinstance(value, dict):
                raise Problem(f"** needs a dict, and this is {describe(value)}")
            result |= value if is_spread else {containers.as_key(key): value}
        return result

    def _generator(self, item: ast.expr, clauses: list[ast.comprehension]) -> containers.Generator:
        """As in Python, the variables are its own, and only the first iterable is evaluated at once."""
        if any(isinstance(part, ast.NamedExpr) for whole in (item, *clauses) for part in ast.walk(whole)):
            raise Problem("`:=` is not supported inside a comprehension", "write a `for` statement")
        if len(clauses) > limits.NESTING:
            raise Problem(f"this nests deeper than the limit of {limits.NESTING}")
        scope = self.scope.new_child()

        def items(values: Iterator[Any], clause: ast.comprehension, *rest: ast.comprehension) -> Iterator[Any]:
            for value in values:
                with self._within(scope):
                    self._assign(clause.target, value)
                    if not all(self._holds("a comprehension's `if`", test) for test in clause.ifs):
                        continue
                    made = items(self.iterate(self.evaluate(rest[0].iter)), *rest) if rest else [self.evaluate(item)]
                yield from made

        return containers.Generator(items(self.iterate(self.evaluate(clauses[0].iter)), *clauses))

    def _is_instance(self, value: Any, classes: ast.expr) -> bool:
        if isinstance(classes, (ast.Tuple, ast.BinOp)):
            parts = classes.elts if isinstance(classes, ast.Tuple) else [classes.left, classes.right]
            with self.at(classes):
                return any(self._is_instance(value, part) for part in parts)
        if (name := ast.unparse(classes)) in ("torch.Tensor", "Tensor"):
            return self._is_tensor(value)
        if name not in _CLASSES:
            raise Problem(f"isinstance cannot test for {name}", f"it takes torch.Tensor, {', '.join(_CLASSES)}")
        kind = _CLASSES[kind_of(value)] if isinstance(value, (Expr, Scalar)) else type(value)
        return issubclass(kind, _CLASSES[name])

    def _conditional(self, condition: Any, body: ast.expr, orelse: ast.expr) -> Any:
        if operators.has_known_truth(condition):
            return self.evaluate(body if condition else orelse)
        writes = trace.current().writes
        branches = self.evaluate(body), self.evaluate(orelse)
        _refuse_writes_since(writes)
        return operators.select(condition, *branches)

    def _chain(self, node: ast.BinOp) -> Any:
        """A loop rather than recursion, so that a long sum does not count as nesting."""
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        result = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            right = self.evaluate(link.right)
            with self.at(link):
                result = self.operate(link.op, result, right)
        return result

    def logical(self, operator: ast.boolop, values: Iterator[Any]) -> Any:
        stops_on = isinstance(operator, ast.Or)
        result = next(values)
        while not (is_known := operators.has_known_truth(result)) or bool(result) != stops_on:
            writes = trace.current().writes
            if (following := next(values, _END)) is _END:
                break
            if isinstance(result, Tensor):
                raise Problem("`and`, `or` and chained comparisons do not apply to each element", "use & and |")
            if is_known:
                result = following
            else:
                _refuse_writes_since(writes)
                result = operators.select(result, *((result, following) if stops_on else (following, result)))
        return result

    def _sequence(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            items += self._items(self.evaluate(node.value)) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return operators.sequence(items)

    def _key(self, node: ast.expr) -> Any:
        """A list in a tensor's subscript is an index tensor, not a tuple of indices."""

        def item(value: Any) -> Any:
            return self._listed(containers.frozen(self, value)) if type(value) in (list, range) else value

        key = self.evaluate(node)
        return tuple(map(item, key)) if type(key) is tuple else item(key)

    def _listed(self, items: tuple[Any, ...]) -> Any:
        return indexing.Listed(creation.tensor(items))

    def _get_item(self, owner: Any, key: Any) -> Any:
        if not isinstance(owner, Tensor):
            raise Problem(f"cannot index {describe(owner)}")
        return indexing.get_item(owner, key)

    def _member(self, owner: Any, name: str) -> Any:
        if isinstance(owner, names.Module) and (owner.name, name) in containers.IN_MODULES:
            return containers.IN_MODULES[owner.name, name]
        if isinstance(owner, str) and (owner, name) == ("cuda", "type"):  # as in `x.device.type`
            return owner
        return containers.method(owner, name) or self._attribute(owner, name)

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner is not names.SELF:
            return names.attribute(owner, name)
        # `self.weight` stays the argument even where the body has reused the name `weight`.
        for known in (self.arguments, self.scope):
            if name in known:
                value = known[name]
                return replace(value, is_bound=True) if isinstance(value, LocalFunction) else value
        raise unknown.member(name, self.arguments)

    def _is_missing_member(self, node: ast.expr) -> bool:
        match node:
            case ast.Attribute(ast.Name("self"), name):
                return self.scope.get("self", names.SELF) is names.SELF and name not in self.scope
        return False

    def _check_callee(self, function: ast.expr) -> None:
        """Reports `self.dense(x)` as a layer. A hint to declare `dense` would mislead."""
        if self._is_missing_member(function):
            defined = [name for name, value in self.scope.items() if isinstance(value, LocalFunction)]
            raise unknown.layer(ast.unparse(function).removeprefix("self."), defined)

    def _check_owner(self, owner: ast.expr, name: str) -> None:
        """Reports `config.eps` and `self.config.eps` as objects. A hint to declare `config` would mislead."""
        if names.is_tensor_attribute(name):
            return
        if isinstance(owner, ast.Name):
            if owner.id not in self.scope and not names.is_global(owner.id):
                problem = unknown.field(owner.id, name, [*self.scope, *names.MODULES])
                raise self.snippet.error_at(owner, problem)
        elif self._is_missing_member(owner):
            raise unknown.field(ast.unparse(owner), name, ())

    def _define(self, node: ast.FunctionDef | ast.Lambda) -> LocalFunction:
        declared = node.args
        pairs = [*zip(reversed(declared.posonlyargs + declared.args), reversed(declared.defaults))]
        pairs += [(arg, default) for arg, default in zip(declared.kwonlyargs, declared.kw_defaults) if default]
        return LocalFunction(node, self.scope, {arg.arg: self.evaluate(default) for arg, default in pairs})

    def _invoke(self, function: ast.expr, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `callee`, which is the value of `function`."""
        if isinstance(function, ast.Name) and function.id not in self.scope:
            if function.id in ("min", "max") and len(args) > 2 and isinstance(args[0], NUMBER_TYPES):
                args = (args,)
            if args and isinstance(args[0], containers.ITERABLES):
                callee = containers.OVERLOADED.get(function.id, callee)
        if isinstance(callee, containers.Builtin):
            return callee.call(self, args, kwargs)
        if isinstance(callee, LocalFunction):
            return self._inline(callee, args, kwargs)
        args = tuple(containers.frozen(self, value) for value in args)
        return self._call(callee, args, {key: containers.frozen(self, value) for key, value in kwargs.items()})

    def _call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, LocalFunction):
            return self._inline(callee, args, kwargs)
        if isinstance(callee, names.MathFunction):
            wanted = 2 if callee.operator == "pow" else 1
            if kwargs or len(args) != wanted or not all(isinstance(arg, NUMBER_TYPES) for arg in args):
                raise Problem(f"this function of math takes {wanted} number(s)", "for a tensor, use torch's")
            keeps_kind = callee.operator in ("pow", "abs")
            return arithmetic(callee.operator, *(arithmetic("float", arg) if keeps_kind else arg for arg in args))
        if isinstance(callee, functools.partial) and not kwargs:  # an op has made it from the body's functions
            return callee(*args)
        if not isinstance(callee, names.Method):
            raise Problem(f"cannot call {describe(callee)}", unknown.LAYER_HINT if isinstance(callee, Tensor) else "")
        if callee.function.takes_functions:
            args, kwargs = tuple(map(self._callback, args)), {key: self._callback(one) for key, one in kwargs.items()}
        return callee.call(args, kwargs)

    def _callback(self, function: Any) -> Any:
        """A function of the body as an op can call it. Anything else stays as it is."""

        def call(*items: Any) -> Any:
            writes, result = trace.current().writes, self._call(function, items, {})
            if trace.current().writes != writes:
                raise Problem("a function that an op calls cannot write in place", "return the new value")
            return containers.frozen(self, result)

        return call if isinstance(function, (LocalFunction, names.Method)) else function

    def _inline(self, function: LocalFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope = function.scope.new_child(function.bind(args, kwargs))
        with self._within(scope), self._gradients(function.has_gradient):
            if isinstance(function.node, ast.Lambda):
                return self.evaluate(function.node.body)
            returned = self.run(function.node.body)
            return returned and returned.value


def _is_on_sizes(condition: Any) -> bool:
    sizes = {variable.name for variable in trace.current().sizes.variables}
    return isinstance(condition, Scalar) and names_in(condition.formula) <= sizes


def _refuse_writes_since(writes: int) -> None:
    if trace.current().writes != writes:
        raise Problem("a branch that is chosen at run time cannot write in place", "choose the value, then write it")


def _message_at(snippet: Snippet, node: ast.AST, message: str, hint: str) -> str:
    return str(snippet.error_at(node, Problem(message, hint)))
