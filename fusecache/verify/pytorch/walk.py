"""Walks a body with PyTorch's own ops on the CPU, keeping the differences that docs/language.md lists.

Each op runs twice. On the declared dtypes it gives the result's dtype, and on float64 it gives the value. Nothing here
reads the graph, so a fault in the front end's translation of an op is not repeated.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusecache.core.dtypes import DType
from fusecache.core.errors import FusecacheError
from fusecache.frontend import KernelSpec
from fusecache.frontend.arguments import DTYPE_NAMES
from fusecache.frontend.functions import LocalFunction
from fusecache.ir.definition import Case
from fusecache.ir.expr import Shape

from ..reference.bounds import torch_dtype
from .attention import HELPERS
from .differences import Rounding, as_taken, group, selected, with_our_rules
from .eager import OPERATORS, OWN_OPS, Eager, constant_shape, torch_function
from .widened import Wide, declared, leaves, mapped, rounded, values_of, wide_dtype, widened


class NotComparable(FusecacheError):
    """PyTorch cannot say what this body gives."""


_CASTS = {name: torch_dtype(DTYPE_NAMES[name]) for name in ("float", "double", "half", "bfloat16", "long", "int")}
_CASTS |= {"short": torch.int16, "char": torch.int8, "byte": torch.uint8, "bool": torch.bool}
_SAME_AS = {"view": "reshape", "view_as": "reshape_as", "contiguous": "clone", "empty": "zeros"}
_SAME_AS |= {"empty_like": "zeros_like", "new_empty": "new_zeros", "type": "to", "type_as": "to"}
_UPDATING = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
_VIEWS_OF_EACH = ("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid")


class _Op(NamedTuple):
    name: str
    owner: Wide | None = None


class Walk(Eager):
    def __init__(self, spec: KernelSpec, case: Case, values: Mapping[str, Any], rounding: Rounding) -> None:
        """`values` has the call's tensors, numbers and sizes by name. No tensor is changed."""
        dtypes = {buffer.name: torch_dtype(buffer.dtype) for buffer in case.program.inputs}
        self._inputs = {name: Wide(widened(values[name]), dtype, is_input=True) for name, dtype in dtypes.items()}
        self._case, self._rounding = case, rounding
        self._lost_aliases: list[tuple[Tensor, int]] = []  # with their versions
        self._bit_sources: list[tuple[Tensor, int]] = []  # likewise
        self._held: list[Wide] = []  # the memory of the temporaries that were passed to other kernels
        super().__init__(spec, case, {**values, **self._inputs})

    def results(self) -> dict[str, Tensor]:
        """The outputs, and the inputs as the body leaves them, with floats in float64."""
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = zip(self._case.program.outputs, self.outputs())
                results = {w.buffer.name: self._converted(value, torch_dtype(w.buffer.dtype)) for w, value in outputs}
        except NotComparable:
            raise
        except Exception as error:  # PyTorch has many kinds of error, and we accept more than it does
            raise NotComparable(f"PyTorch refuses it: {next(iter(str(error).splitlines()), '')}") from None
        if any(tensor._version != version for tensor, version in self._lost_aliases):
            raise NotComparable("it writes to a tensor that PyTorch's reshape copies, where ours gives an alias")
        if any(tensor._version != version for tensor, version in self._bit_sources):
            raise NotComparable("it writes to a tensor that it has viewed as another dtype")
        return {name: tensor.values for name, tensor in self._inputs.items()} | results

    def _converted(self, value: Any, dtype: torch.dtype, rounds: bool = True) -> Tensor:
        if isinstance(value, Wide):
            tensor = value.values
        else:
            tensor = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return rounded(tensor, dtype if rounds and self._rounding.of_tensors else wide_dtype(dtype))

    def _stored(self, target: Wide, value: Any) -> Tensor:
        is_held = target.is_input or any(_is_alias(target.values, held) for held in self._held)
        rounds = is_held or self._rounding is Rounding.EAGER
        if self._rounding is not Rounding.NEVER and not isinstance(value, Wide):
            value = selected(value, target.dtype)
        return self._converted(value, target.dtype, rounds)

    def _function(self, name: str) -> Any:
        return _Op(name)

    def _attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Wide):
            return super()._attribute(owner, name)
        if name in ("T", "mT", "H", "mH", "real", "data"):
            return _view_of(owner, getattr(owner.values, name))
        if name in ("shape", "ndim", "device"):
            return "cuda" if name == "device" else getattr(owner.values, name)
        return owner.dtype if name == "dtype" else _Op(name, owner)

    def _items(self, value: Any) -> tuple[Any, ...]:
        return tuple(self._call(_Op("unbind", value), (), {}) if isinstance(value, Wide) else value)

    def _operate(self, operator: ast.AST, *operands: Any) -> Any:
        function = OPERATORS[type(operator)]
        if isinstance(operator, (ast.Is, ast.IsNot)) or not any(isinstance(one, Wide) for one in operands):
            return function(*operands)
        return self._compute(function.__name__, function, operands, {})

    def _conditional(self, condition: Any, body: ast.expr, orelse: ast.expr) -> Any:
        if not isinstance(condition, Wide):
            return super()._conditional(condition, body, orelse)
        mask = Wide(condition.values.bool(), torch.bool)
        return self._compute("where", torch.where, (mask, self.evaluate(body), self.evaluate(orelse)), {})

    def _get_item(self, owner: Any, key: Any) -> Any:
        if not isinstance(owner, Wide):
            return owner[key]
        return _view_of(owner, owner.values[mapped(values_of, key)])

    def _set_item(self, owner: Any, key: Any, value: Any) -> None:
        _refuse_negative_indices(key)
        owner.values[mapped(values_of, key)] = self._stored(owner, value)

    def _operate_in_place(self, op: ast.operator, tensor: Any, value: Any) -> None:
        self._set_item(tensor, ..., self._operate(op, tensor, value))

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, Wide)

    def _named_dtype(self, value: Any) -> Any:
        return super()._named_dtype(_as_dtype(value))

    def _passed(self, tensor: Any, shape: Shape) -> Any:
        memory = tensor.values.new_empty(0).set_(tensor.values.untyped_storage())
        if not tensor.is_input and self._rounding.of_tensors:
            self._held.append(Wide(memory.copy_(rounded(memory, tensor.dtype)), tensor.dtype))
        return self._view(tensor, tensor.values.reshape(constant_shape(shape)))

    def _returned(self, name: str, value: Any, dtype: DType, shape: Shape, whole: Shape) -> Any:
        return Wide(self._converted(value, torch_dtype(dtype)).reshape(constant_shape(whole)), torch_dtype(dtype))

    def _call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(callee, _Op):
            return super()._call(callee, args, kwargs)
        name = _SAME_AS.get(callee.name, callee.name)
        if callee.name in ("view", "view_copy"):
            source, *rest = map(_as_dtype, leaves([[callee.owner] if callee.owner else [], args, kwargs]))
            if isinstance(rest[-1] if rest else None, torch.dtype):
                return self._reinterpreted(source, rest[-1], is_alias=callee.name == "view")
        if name in OWN_OPS:
            raise NotComparable(f"PyTorch has no {name} like ours")
        args, kwargs = self._with_callable_functions(args, kwargs)
        if name in HELPERS:
            return HELPERS[name](*args, **kwargs)
        function = getattr(Tensor, name) if callee.owner and hasattr(Tensor, name) else torch_function(name)
        args = tuple(map(_as_dtype, (callee.owner, *args) if callee.owner else args))
        kwargs = {key: _as_dtype(value) for key, value in kwargs.items() if key not in ("device", "memory_format")}
        first = next(iter((*args, *kwargs.values())), None)
        if name in ("copy_", "fill_"):
            self._set_item(first, ..., [*args, *kwargs.values()][1])
            return first
        if kwargs.pop("inplace", False) or name.endswith("_"):
            plain = "zeros_like" if name == "zero_" else name.removesuffix("_")
            self._set_item(first, ..., self._call(_Op(plain, first), args[1:], kwargs))
            return first
        if name in _VIEWS_OF_EACH:
            results, sources = function(*mapped(values_of, args), **kwargs), iter(leaves(args))
            return mapped(lambda one: _view_of(next(sources), one), results)
        if isinstance(first, Wide):
            if name == "element_size":
                return first.dtype.itemsize
            if name == "to" or name in _CASTS:
                targets = [getattr(one, "dtype", one) for one in (*args, *kwargs.values())]
                dtype = _CASTS.get(name) or [first.dtype, *(one for one in targets if isinstance(one, torch.dtype))][-1]
                return Wide(self._converted(first, dtype), dtype)
            if "dropout" in name:  # accepted only where it does nothing
                return first
            if name == "detach" or group(name) in ("Views", "Shapes"):
                return self._view(first, function(*mapped(values_of, args), **mapped(values_of, kwargs)))
        elif group(name) == "Elementwise" and name not in ("abs", "pow", "round") and len(args) + len(kwargs) == 1:
            return function(torch.tensor(first, dtype=torch.float64)).item()  # as in `rsqrt(hidden)`
        return self._compute(name, function, args, kwargs)

    def _as_callable(self, function: LocalFunction) -> Callable[..., Any]:
        """For attention, whose scores are f32. Its stand-in passes plain tensors, and another function `Wide` ones."""

        def taken(item: Any) -> Any:
            if isinstance(item, Wide):
                return item
            return Wide(widened(item), torch.float32 if item.is_floating_point() else item.dtype)

        def call(*args: Any) -> Any:
            return values_of(self._inline(function, tuple(map(taken, args)), {}))

        return call

    def _view(self, source: Wide, result: Any) -> Any:
        if isinstance(result, Tensor) and not _is_alias(result, source):
            self._lost_aliases += [(tensor, tensor._version) for tensor in (source.values, result)]
        return mapped(lambda one: _view_of(source, one) if isinstance(one, Tensor) else one, result)

    def _reinterpreted(self, source: Wide, dtype: torch.dtype, is_alias: bool) -> Wide:
        if dtype == source.dtype and is_alias:
            return source
        if is_alias:
            self._bit_sources.append((source.values, source.values._version))
        return Wide(widened(torch_function("view")(source.values.detach().to(source.dtype), dtype)), dtype)

    def _compute(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name.startswith(("index_", "scatter")) and name != "index_select":
            _refuse_negative_indices(
                [args[1 if name == "index_put" else 2 :][:1], *map(kwargs.get, ("index", "indices"))]
            )
        function = with_our_rules(name, function, args, kwargs)
        operands, as_declared = (args, kwargs), mapped(declared, (args, kwargs))
        eager = function(*as_declared[0], **as_declared[1])
        dtypes = [one.dtype for one in leaves(eager) if isinstance(one, Tensor)]
        if not dtypes or self._rounding is Rounding.EAGER or name == "nextafter":  # whose step is the dtype's
            self._write_back(name, operands, as_declared)
            return mapped(lambda one: Wide(widened(one), one.dtype) if isinstance(one, Tensor) else one, eager)
        if self._rounding is not Rounding.NEVER:
            args, kwargs = as_taken(name, args, kwargs, dtypes[0], self._rounding)

        def typed(values: Tensor) -> Wide:
            dtype = dtypes.pop(0)
            return Wide(self._converted(Wide(values, dtype), dtype, rounds=group(name) == "Making tensors"), dtype)

        # Autograd keeps an op's operands, and the body may write to them later.
        args, kwargs = mapped(
            lambda one: one.values.clone() if isinstance(one, Wide) else values_of(one), (args, kwargs)
        )
        result = function(*args, **kwargs)
        self._write_back(name, operands, (args, kwargs))
        return mapped(typed, result)

    def _write_back(self, name: str, operands: Any, copies: Any) -> None:
        """Some ops update an operand, as batch_norm does its running statistics. They were given a copy of it."""
        if name in _UPDATING:
            for operand, copy in zip(leaves(operands), leaves(copies)):
                if isinstance(operand, Wide) and not _same(
                    copy, operand.values if copy.dtype != operand.dtype else declared(operand)
                ):
                    self._set_item(operand, ..., Wide(widened(copy), operand.dtype))


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(a.isclose(b, 0, 0, equal_nan=True).all())


def _as_dtype(item: Any) -> Any:
    """As an argument, `half` is the dtype and not the cast, and `float` and `int` are Python's."""
    if isinstance(item, _Op) and item.owner is None:
        return {**_CASTS, "float": torch.float64, "int": torch.int64}.get(item.name, item)
    return item


def _is_alias(values: Tensor, source: Wide) -> bool:
    return values.untyped_storage().data_ptr() == source.values.untyped_storage().data_ptr()


def _view_of(source: Wide, values: Tensor) -> Wide:
    return Wide(values, source.dtype, source.is_input and _is_alias(values, source))


def _refuse_negative_indices(key: Any) -> None:
    if any(isinstance(one, Wide) and bool((one.values < 0).any()) for one in leaves(key)):
        raise NotComparable("it writes at a negative index, which we skip and PyTorch counts from the end")
