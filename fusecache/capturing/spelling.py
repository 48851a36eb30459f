"""Writes one ATen op as a spec would have it.

Most ops have the name and the argument names of their Python function, and need no rule here. `support.py` has the
front end read each spelling before it is used.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusecache.frontend.ops.registry import FUNCTIONS

from .sizes import DTYPE_NAMES, SYMBOLIC, Sizes, Unsupported

_END = 2**62  # a slice's bound past this means the dim's end
_UNUSED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "cudnn_enable", "cudnn_enabled"}
_UNUSED |= {"implicit", "sparse_grad"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%", "pow": "**"}
_OPERATORS |= {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "matmul": "@",
    "mm": "@",
    "bmm": "@",
}
_OPERATORS |= {"__and__": "&", "__or__": "|", "__xor__": "^", "__lshift__": "<<", "__rshift__": ">>"}
_OPERATORS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_RENAMED = {"_unsafe_view": "view", "_softmax": "softmax", "_log_softmax": "log_softmax", "log_sigmoid": "logsigmoid"}
_RENAMED |= {"linalg_vector_norm": "vector_norm", "im2col": "F.unfold", "col2im": "fold"}
_SPREAD = {"view", "reshape", "permute", "expand", "repeat"}  # their sizes need no brackets
_METHODS = {"transpose", "unsqueeze", "squeeze", "flatten", "unflatten", "split", "chunk", "sum", "mean", "clamp"}
_METHODS |= {"masked_fill", "type_as", "unfold", *_SPREAD}
_RESIZINGS = {"nearest1d": "nearest", "nearest2d": "nearest", "nearest3d": "nearest", "linear1d": "linear"}
_RESIZINGS |= {"bilinear2d": "bilinear", "bicubic2d": "bicubic", "trilinear3d": "trilinear"}
_GRID_PADDINGS, _BAG_MODES = ("zeros", "border", "reflection"), ("sum", "mean", "max")
# Each changes some elements of its first operand, and so can be a write to it.
UPDATES = {"scatter", "scatter_add", "index_put", "index_copy", "index_add", "slice_scatter", "select_scatter"}


class Spelled(NamedTuple):
    value: str
    write: str = ""  # for an update: the statement that makes it in place, after the name of its first operand


def op_name(node: Node) -> str:
    """Without its overload, and for ops other than ATen's with its namespace."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.name.removeprefix("aten::")
    return getattr(node.target, "__name__", str(node.target))


def arguments_of(node: Node) -> dict[str, Any]:
    """By the names of the op's schema, with its defaults."""
    if not isinstance(node.target, torch._ops.OpOverload):
        raise Unsupported("it is not an ATen op")
    schema = node.target._schema.arguments
    given = {**dict(zip((one.name for one in schema), node.args)), **node.kwargs}
    return {one.name: given.get(one.name, one.default_value) for one in schema if one.name not in _UNUSED}


def is_update(node: Node) -> bool:
    return op_name(node) in UPDATES


class Speller:
    def __init__(self, sizes: Sizes, text_of: Callable[[Node], str]) -> None:
        """`text_of` gives a tensor's name, or its expression in parentheses."""
        self._sizes, self._text_of = sizes, text_of

    def spell(self, node: Node) -> Spelled:
        if node.target is operator.getitem:
            return Spelled(f"{self._text(node.args[0])}[{node.args[1]}]")
        name, arguments = op_name(node), arguments_of(node)
        if name in UPDATES:
            return Spelled(self._text(arguments["self"]), self._update(name, node, arguments))
        rule = getattr(self, f"_op_{name.strip('_')}", None)
        if name.removeprefix("upsample_") in _RESIZINGS and "scale_factors" in arguments:
            return Spelled(self._resized(_RESIZINGS[name.removeprefix("upsample_")], **arguments))
        return Spelled((rule and rule(*arguments.values())) or self._usual(name, node, arguments))

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            is_number = isinstance(value.meta.get("val"), (*SYMBOLIC, int, float))
            return f"({self._text(value.meta['val'])})" if is_number else self._text_of(value)
        if isinstance(value, SYMBOLIC):
            return self._sizes.text(value)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, torch.dtype) and value in DTYPE_NAMES:
            return str(value)
        if isinstance(value, float) and not math.isfinite(value):
            return f"({value})"
        if value is None or isinstance(value, (bool, int, float, str)):
            return f"({value!r})"
        raise Unsupported(f"a spec has no {value}")

    def _call(self, function: str, *args: Any, **kwargs: Any) -> str:
        named = (f"{key}={self._text(value)}" for key, value in kwargs.items() if value is not None)
        return f"{function}({', '.join([*map(self._text, args), *named])})"

    def _usual(self, name: str, node: Node, arguments: dict[str, Any]) -> str:
        values = list(arguments.values())
        if name in _OPERATORS and arguments.get("alpha", 1) == 1 and arguments.get("rounding_mode") is None:
            return f"{self._text(values[0])} {_OPERATORS[name]} {self._text(values[1])}"
        name = _RENAMED.get(name, name.removeprefix("special_"))
        if name == "native_dropout":
            raise Unsupported("it is random: call .eval() on the model before exporting it")
        if name not in FUNCTIONS:
            raise Unsupported("the language has no such op")
        if name in _SPREAD and isinstance(values[1], (list, tuple)) and values[1]:
            return self._call(f"{self._text(values[0])}.{name}", *values[1])
        args, kwargs = _matched(FUNCTIONS[name].signature, node, arguments)
        if name in _METHODS or not (hasattr(torch, name) or hasattr(torch.nn.functional, name) or "." in name):
            return self._call(f"{self._text(args[0])}.{name}", *args[1:], **kwargs)
        is_functional = hasattr(torch.nn.functional, name) and name not in ("tanh", "sigmoid")
        return self._call(name if "." in name else f"{'F' if is_functional else 'torch'}.{name}", *args, **kwargs)

    def _subscript(self, tensor: Node, dim: int, item: str) -> str:
        rank = tensor.meta["val"].ndim
        return f"[..., {item}]" if dim % rank == rank - 1 > 1 else f"[{':, ' * (dim % rank)}{item}]"

    def _slice(self, tensor: Node, dim: int, start: Any, end: Any, step: Any) -> str:
        start = None if start == 0 else start
        bounds = ["" if one is None or (type(one) is int and one > _END) else self._text(one) for one in (start, end)]
        return self._subscript(tensor, dim, ":".join(bounds + ([] if step == 1 else [self._text(step)])))

    def _update(self, name: str, node: Node, arguments: dict[str, Any]) -> str:
        tensor, *rest = arguments.values()
        if name == "slice_scatter":
            return f"{self._slice(tensor, *rest[1:])} = {self._text(rest[0])}"
        if name == "select_scatter":
            return f"{self._subscript(tensor, rest[1], self._text(rest[2]))} = {self._text(rest[0])}"
        if name != "index_put":
            args, kwargs = _matched(FUNCTIONS[name].signature, node, arguments)
            return self._call(f".{name}_", *args[1:], **kwargs)
        indices, value, accumulate = rest
        items = [self._wrapped(index, size) for index, size in zip(indices, tensor.meta["val"].shape)]
        if accumulate:
            return f".index_put_([{', '.join(items)}], {self._text(value)}, accumulate=True)"
        return f"[{', '.join(items)}] = {self._text(value)}"

    def _wrapped(self, index: Node | None, size: Any) -> str:
        """PyTorch counts a negative index from the end, where a spec's write would skip it."""
        if index is None or index.meta["val"].dtype == torch.bool:
            return ":" if index is None else self._text(index)
        return f"{self._text(index)} % {self._text(size)}"

    def _resized(self, mode: str, input: Node, output_size: Any, scale_factors: Any, align_corners: Any = None) -> str:
        options = {"size": output_size, "scale_factor": scale_factors, "mode": mode, "align_corners": align_corners}
        return self._call("F.interpolate", input, **options)

    # The rule for the op `name` is `_op_name`. It takes the arguments of the op's schema, less the unused ones.

    def _op_slice(self, tensor: Node, dim: int, start: Any, end: Any, step: Any) -> str:
        return self._text(tensor) + self._slice(tensor, dim, start, end, step)

    def _op_select(self, tensor: Node, dim: int, index: Any) -> str:
        return self._text(tensor) + self._subscript(tensor, dim, self._text(index))

    def _op_index(self, tensor: Node, indices: list[Node | None]) -> str:
        return f"{self._text(tensor)}[{', '.join(':' if one is None else self._text(one) for one in indices)}]"

    def _op_index_fill(self, tensor: Node, dim: int, index: Node, value: Any) -> str:
        wrapped = self._wrapped(index, (tensor.meta["val"].shape or [1])[dim])
        return f"{self._text(tensor)}.index_fill({dim}, {wrapped}, {self._text(value)})"

    def _op_to_copy(self, tensor: Node, dtype: torch.dtype) -> str:
        is_float = dtype == torch.float32
        return f"{self._text(tensor)}.float()" if is_float else self._call(f"{self._text(tensor)}.to", dtype)

    def _op_copy(self, tensor: Node, source: Node) -> str:
        return f"{self._op_to_copy(source, tensor.meta['val'].dtype)}.expand({self._text(tensor.meta['val'].shape)})"

    def _op_neg(self, tensor: Node) -> str:
        return f"-{self._text(tensor)}"

    def _op_embedding(self, weight: Node, indices: Node, *_: Any) -> str:
        return self._call("F.embedding", indices, weight)

    def _op_arange(self, *bounds_and_dtype: Any) -> str:
        return self._call("torch.arange", *bounds_and_dtype[:-1], dtype=bounds_and_dtype[-1])

    def _op_einsum(self, equation: str, tensors: list[Node], path: Any) -> str:
        return self._call("torch.einsum", equation, *tensors)

    def _op_constant_pad_nd(self, tensor: Node, pad: Any, value: Any) -> str:
        return self._call("F.pad", tensor, pad, value=value)

    def _op_cdist(self, x1: Node, x2: Node, p: float, compute_mode: Any) -> str:
        return self._call("torch.cdist", x1, x2, p)

    def _op_grid_sampler(self, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> str:
        names = {"mode": ("bilinear", "nearest", "bicubic")[mode], "padding_mode": _GRID_PADDINGS[padding]}
        return self._call("F.grid_sample", x, grid, **names, align_corners=align_corners)

    def _op_embedding_bag(self, weight: Node, indices: Node, offsets: Node, _: bool, mode: int, *rest: Any) -> str:
        options = dict(zip(("per_sample_weights", "include_last_offset", "padding_idx"), rest[1:]))
        return f"({self._call('F.embedding_bag', indices, weight, offsets, mode=_BAG_MODES[mode], **options)},)"

    def _op_adaptive_max_pool1d(self, x: Node, sizes: list[Any]) -> str:
        return self._call(f"F.adaptive_max_pool{len(sizes)}d", x, sizes, return_indices=True)

    _op_adaptive_max_pool2d = _op_adaptive_max_pool3d = _op_adaptive_max_pool1d

    def _op_native_batch_norm_legit_no_training(self, x: Node, weight: Any, bias: Any, *statistics: Any) -> str:
        mean, variance, _, eps = statistics
        return f"({self._call('F.batch_norm', x, mean, variance, weight, bias, eps=eps)},)"


def _matched(signature: inspect.Signature, node: Node, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Tensors without a default, and arguments that have the function's own name for their place, go by position."""
    parameters = list(signature.parameters.values())
    schema = {one.name: one for one in node.target._schema.arguments}  # type: ignore[union-attr]
    args, kwargs = list[Any](), dict[str, Any]()
    for position, (name, value) in enumerate(arguments.items()):
        if name in ("stride", "padding", "dilation", "output_padding", "kernel_size") and isinstance(value, list):
            value = None if not value else value[0] if len(set(value)) == 1 else value
        if name == "dim" and isinstance(value, list) and len(value) < 2:
            value = value[0] if value else None  # to ATen, no dims means all
        parameter, described = signature.parameters.get(name), schema[name]
        is_default = described.has_default_value() and value == described.default_value
        if (is_default if parameter is None else _is_same(value, parameter.default)) or (is_default and value is None):
            continue
        own = parameters[position] if position == len(args) < len(parameters) else None
        is_in_place = own is not None and own.kind is not own.KEYWORD_ONLY and not described.kwarg_only
        is_tensor = isinstance(value, Node) and isinstance(value.meta["val"], torch.Tensor)
        if parameter is None and own and is_in_place and not described.has_default_value():
            args.append(value)  # such as `self` for `input`
        elif own is parameter and own and is_in_place and (own.default is own.empty or is_tensor or name == "dim"):
            args.append(value)
        else:
            kwargs[name] = value
    return args, kwargs


def _is_same(value: Any, default: Any) -> bool:
    return not isinstance(value, Node) and isinstance(value, bool) == isinstance(default, bool) and value == default
