"""A spec's body as PyTorch operations, to time beside the kernel and to check it with.

The text is still not executed. The front end's interpreter walks it again with PyTorch's tensors as its values, so only
the ops that the front end has accepted can be reached.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fusecache.core.dtypes import DType
from fusecache.core.errors import FusecacheError
from fusecache.frontend import KernelSpec, names, trace
from fusecache.frontend.arguments import find_dtype
from fusecache.frontend.calls import Kernel, KernelInterpreter
from fusecache.frontend.functions import LocalFunction
from fusecache.ir.definition import Case
from fusecache.ir.expr import Shape, lift

from ..reference.bounds import torch_dtype
from .attention import ATTENTION, HELPERS

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **{
        getattr(ast, name): getattr(operator, name.lower())
        for name in ["Add", "Sub", "FloorDiv", "Mod", "Pow", "LShift", "RShift", "Invert", "Eq", "Lt", "Gt"]
    },
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Not: operator.not_,
    ast.NotEq: operator.ne,
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    one.__name__: one for one in (min, max, abs, pow, round, float, int, bool)
}
OWN_OPS = ("associative_scan", "reduce", "segment_reduce", "sort_by", "compact", "histogram")


def traced(spec: KernelSpec, case: Case, sizes: Mapping[str, int], inputs: Mapping[str, Any]) -> Callable[..., Any]:
    """A function of the call's tensors, in order, with its numbers and sizes fixed. Tracing runs it once."""
    from torch.fx.experimental.proxy_tensor import make_fx  # takes a second to import, which `check` need not pay

    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    dtypes = [torch_dtype(write.buffer.dtype) for write in case.program.outputs]

    def body(*arguments: Tensor) -> tuple[Tensor, ...]:
        results = Eager(spec, case, {**sizes, **inputs, **dict(zip(tensors, arguments))}).outputs()
        return tuple(_cast(torch.as_tensor(result), dtype).contiguous() for result, dtype in zip(results, dtypes))

    with torch.device(next((tensor.device for tensor in tensors.values()), "cuda")):
        module: Callable[..., Any] = make_fx(body)(*tensors.values())
    return module


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    if dtype.is_floating_point and dtype.itemsize == 1 and value.dtype != dtype:
        value = value.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return value.to(dtype)


def _view(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Ours takes any strides."""
    dtype = next((item for item in (*args, *kwargs.values()) if isinstance(item, torch.dtype)), None)
    if dtype is None:
        return input.reshape(*args, **kwargs)
    if dtype.itemsize == input.itemsize:
        return input.view(dtype)
    length = input.shape[-1] * input.itemsize // dtype.itemsize
    packed = input.clone(memory_format=torch.contiguous_format).as_strided([input.numel()], [1])
    return packed.view(dtype).view(*input.shape[:-1], length)


def torch_function(name: str) -> Callable[..., Any]:
    """PyTorch's function for one of the language's ops."""
    owners: tuple[Any, ...] = (torch.nn.functional, torch, torch.special, torch.linalg, Tensor)
    if name.startswith(("linalg.", "masked.")):
        module, _, name = name.partition(".")
        owners = (getattr(torch, module),)
    elif name.startswith(("F.", "torch.")):
        module, _, name = name.partition(".")
        owners = (owners[module == "torch"],)
    elif name == "unfold":  # F.unfold is another op
        owners = (Tensor,)
    elif name == "view":
        return _view
    elif name in ("softmax", "log_softmax"):  # in F, the third argument is not the dtype
        owners = (torch,)
    found = next((getattr(owner, name) for owner in owners if callable(getattr(owner, name, None))), None)

    def call(*args: Any, **kwargs: Any) -> Any:
        if name in _ON_NUMBERS and not any(isinstance(arg, Tensor) for arg in args):
            return _ON_NUMBERS[name](*args)
        if found is None:
            raise FusecacheError(f"PyTorch has no {name}")
        return found(*args, **kwargs)

    return len if name == "len" else call


class Eager(KernelInterpreter):
    def __init__(self, spec: KernelSpec, case: Case, values: Mapping[str, Any]) -> None:
        """`values` has the call's tensors, numbers and sizes by name."""
        super().__init__(spec.as_callee, {**self._type_values(case.types), **values}, spec.callees)
        self._copies: list[tuple[Tensor, Tensor, int]] = []  # an argument, its reshaped copy, and its version

    def outputs(self) -> list[Any]:
        """Walks the body. The results are not yet converted to their declared dtypes."""
        with trace.recording(trace.Sizes([])):
            return [value for value, _ in self.results_of(self.snippet.parse())]

    def _function(self, name: str) -> Callable[..., Any]:
        if name == "random_uniform":
            return lambda shape, seed, offset=0: torch.rand(shape)
        if name in (*OWN_OPS, "bincount", "varlen_attn"):
            raise FusecacheError(f"PyTorch has no {name} like ours that a graph can capture")
        if name in HELPERS or (name in ATTENTION and not hasattr(torch.nn.functional, name)):
            return HELPERS.get(name) or ATTENTION[name]
        return torch_function(name)

    def _in_torch(self, value: Any) -> Any:
        """What the front end makes of a name that is not a variable, as PyTorch has it."""
        if isinstance(value, names.Method):
            return self._function(f"{value.function.name}_" if value.writes else value.function.name)
        if isinstance(value, names.MathFunction):
            return getattr(math, value.operator, abs)
        return torch_dtype(value) if isinstance(value, DType) else value

    def _global(self, name: str) -> Any:
        return self._in_torch(super()._global(name))

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, names.Module):
            return self._in_torch(super()._attribute(owner, name))
        return functools.partial(_view, owner) if name == "view" else getattr(owner, name)

    def _call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._with_callable_functions(args, kwargs)
        return callee(*args, **kwargs)

    def _with_callable_functions(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        def made(item: Any) -> Any:
            return self._as_callable(item) if isinstance(item, LocalFunction) else item

        return tuple(map(made, args)), {key: made(item) for key, item in kwargs.items()}

    def _as_callable(self, function: LocalFunction) -> Callable[..., Any]:
        return lambda *args: self._inline(function, args, {})

    def _operate(self, operator: ast.AST, *operands: Any) -> Any:
        return OPERATORS[type(operator)](*operands)

    def _conditional(self, condition: Any, body: ast.expr, orelse: ast.expr) -> Any:
        if isinstance(condition, Tensor):
            return torch.where(condition.bool(), self.evaluate(body), self.evaluate(orelse))
        return self.evaluate(body if condition else orelse)

    def _assert(self, test: ast.expr) -> None:
        pass

    def _items(self, value: Any) -> tuple[Any, ...]:
        return tuple(value)

    def _listed(self, items: tuple[Any, ...]) -> Any:
        return list(items)

    def _get_item(self, owner: Any, key: Any) -> Any:
        return owner[key]

    def _set_item(self, owner: Any, key: Any, value: Any) -> None:
        owner[key] = _cast(value, owner.dtype)

    def _operate_in_place(self, op: ast.operator, tensor: Any, value: Any) -> None:
        getattr(operator, f"i{OPERATORS[type(op)].__name__.rstrip('_')}")(tensor, value)

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def _gradients(self, are_kept: bool) -> AbstractContextManager[Any]:
        return nullcontext() if are_kept else torch.no_grad()

    def _inline_kernel(self, call: ast.expr, kernel: Kernel, values: dict[str, Any]) -> Any:
        earlier = len(self._copies)
        result = super()._inline_kernel(call, kernel, values)
        while len(self._copies) > earlier:
            argument, copy, version = self._copies.pop()
            if copy._version != version:
                argument.copy_(copy.view(argument.shape))
        return result

    def _type_values(self, types: dict[str, DType]) -> dict[str, Any]:
        return {variable: torch_dtype(dtype) for variable, dtype in types.items()}

    def _named_dtype(self, value: Any) -> Any:
        return find_dtype(str(value))

    def _type_of(self, tensor: Any) -> tuple[DType, Shape]:
        return find_dtype(str(tensor.dtype)), tuple(map(lift, self._attribute(tensor, "shape")))

    def _passed(self, tensor: Any, shape: Shape) -> Any:
        reshaped = tensor.reshape(constant_shape(shape))
        if reshaped.data_ptr() != tensor.data_ptr():
            self._copies.append((tensor, reshaped, reshaped._version))
        return reshaped

    def _returned(self, name: str, value: Any, dtype: DType, shape: Shape, whole: Shape) -> Any:
        return _cast(torch.as_tensor(value), torch_dtype(dtype)).clone().reshape(constant_shape(whole))


def constant_shape(shape: Shape) -> list[int]:
    return [size.at({}) for size in shape]
