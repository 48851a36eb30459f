"""The "Differences from PyTorch" of docs/language.md, applied to one of PyTorch's ops on float64 values."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusecache.frontend.ops import FUNCTIONS

from ..reference.philox import uniform
from .attention import ATTENTION
from .products import STAND_INS
from .widened import Wide, declared, leaves, mapped, rounded


class Rounding(enum.Enum):
    """Where values are rounded to their dtype."""

    KERNEL = enum.auto()  # at casts, outputs, writes to inputs, and operands that PyTorch converts
    COMPARED = enum.auto()  # and both sides of every comparison, as a kernel does where one may need rounding
    EAGER = enum.auto()  # after every op: this is plain PyTorch
    NEVER = enum.auto()  # for derivatives
    NUMBERS = enum.auto()  # for derived ones: only numbers, as in `where(mask, x, 0.3)`, which a program holds rounded

    @property
    def of_tensors(self) -> bool:
        return self not in (Rounding.NEVER, Rounding.NUMBERS)


_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_COMPARISONS |= {"searchsorted", "bucketize", "isin"}
_THRESHOLDS = {"threshold", "hardshrink"}
# PyTorch converts the operands of these to the result's dtype, and their last bit shows in the result.
_CONVERTING = {"where", "masked_fill", "clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "nan_to_num", "pad"}
_CONVERTING |= {"maximum", "minimum", "max", "min", "fmax", "fmin", "remainder", "mod", "fmod", *_THRESHOLDS}
_CONVERTING |= {"cat", "concat", "concatenate", "stack", "index_fill", "scatter"}
_CONVERTING |= {"hstack", "vstack", "row_stack", "dstack", "column_stack", "block_diag", "fill"}
# Where the index is. We take any integers.
_NEED_I64 = {"take": 1, "put": 1, "take_along_dim": 1, "index_fill": 2, "index_copy": 2}
_ADDED_TO_MATMUL: dict[str, tuple[int | str, ...]] = {
    "addmm": (0, "input"),
    "baddbmm": (0, "input"),
    "linear": (2, "bias"),
}
_ADDED_TO_MATMUL |= {"bilinear": (3, "bias"), "linear_cross_entropy": (2, "target", "linear_bias", "weight")}
_ADDED_TO_MATMUL |= dict.fromkeys(("_scaled_mm", "_scaled_grouped_mm"), (2, 3, 4, "scale_a", "scale_b", "bias"))
_ADDED_TO_MATMUL |= {"scaled_dot_product_attention": (3, "attn_mask")}
_ADDED_TO_MATMUL |= dict.fromkeys(("addmv", "addbmm"), (0, "input"))


def group(name: str) -> str:
    return FUNCTIONS[name].group if name in FUNCTIONS else ""


def selected(number: Any, dtype: torch.dtype) -> Any:
    """A number that goes into a result of `dtype`. One that would become 0 or infinite keeps its value."""
    held = _rounded(number, dtype)
    return held if isinstance(held, float) and held and math.isfinite(held) else number


def _rounded(item: Any, dtype: torch.dtype) -> Any:
    if isinstance(item, Wide):
        return Wide(rounded(item.values, dtype), dtype)
    if type(item) not in (int, float) or not dtype.is_floating_point:
        return item
    held = rounded(torch.tensor(item, dtype=torch.float64), dtype).item()
    return item if held == item else held  # a dim stays an int


def as_taken(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: torch.dtype, rounding: Rounding) -> Any:
    """An op's arguments, after the roundings that come before it. `result` is the dtype that the op gives."""
    if rounding.of_tensors and group(name) in ("Matrix products", "Convolutions", "Attention"):
        added = (2, "bias") if group(name) == "Convolutions" else _ADDED_TO_MATMUL.get(name, ())

        def operand(place: int | str, item: Any) -> Any:
            return mapped(lambda x: _rounded(x, x.dtype) if isinstance(x, Wide) and place not in added else x, item)

        return tuple(map(operand, range(len(args)), args)), {key: operand(key, item) for key, item in kwargs.items()}
    if name in ("linspace", "logspace"):  # their dtype is only the result's
        return args, kwargs
    items = leaves((args, kwargs))
    has_dtype = any(isinstance(item, torch.dtype) for item in items)  # as in `sum(dtype=)`
    if rounding.of_tensors and isinstance(items[0], Wide) and has_dtype:
        return mapped(lambda item: _rounded(item, result) if item is items[0] else item, (args, kwargs))
    if name in _COMPARISONS:
        result = torch.result_type(*map(declared, items[:2]))
    elif name not in _CONVERTING:
        return args, kwargs
    indices = [*args[2:3], kwargs.get("index")] if name in ("index_fill", "scatter") else [kwargs.get("sorter")]
    rounds_all = rounding is Rounding.COMPARED and name in _COMPARISONS | _THRESHOLDS

    def taken(item: Any) -> Any:
        if not isinstance(item, Wide):
            return _rounded(item, result) if name in _COMPARISONS else selected(item, result)
        is_operand = rounding.of_tensors and item.dtype != torch.bool and item not in indices
        return _rounded(item, result) if is_operand and (rounds_all or item.dtype != result) else item

    return mapped(taken, (args, kwargs))


def with_our_rules(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """PyTorch's function, or one that breaks ties as we do, or that keeps the defaults of the declared dtype."""
    if stand_in := STAND_INS.get(name) or ATTENTION.get(name):
        return stand_in
    if name in _DIFFERENT:
        return functools.partial(_DIFFERENT[name], function)
    if name in _NEED_I64:
        return lambda *args, **kwargs: function(*_with_long(args, _NEED_I64[name]), **kwargs)
    if name in ("rms_norm", "nan_to_num") and (dtype := (args[0] if args else kwargs["input"]).dtype).is_floating_point:
        largest, eps = torch.finfo(dtype).max, torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        places = {"eps": (3, eps)} if name == "rms_norm" else {"posinf": (2, largest), "neginf": (3, -largest)}
        missing = {key: value for key, (at, value) in places.items() if len(args) <= at and kwargs.get(key) is None}
        return lambda *args, **kwargs: function(*args, **kwargs | missing)
    return function


def _with_long(args: tuple[Any, ...], place: int) -> list[Any]:
    return [item.long() if position == place else item for position, item in enumerate(args)]


def _stable(sort: Callable[..., Any], input: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return sort(input, dim=dim, descending=descending, stable=True)


def _topk(_: Any, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    ordered = input.sort(dim=dim, descending=largest, stable=True)
    return mapped(lambda one: one.narrow(dim, 0, k), ordered) if input.ndim else ordered


def _kthvalue(_: Any, input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    ordered = input.sort(dim=dim, stable=True)
    picked = mapped(lambda one: one.narrow(dim, k - 1, 1), ordered) if input.ndim else ordered
    return picked if keepdim else mapped(lambda one: one.squeeze(dim), picked)


def _histc(histc: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch counts integers only on a GPU."""
    return histc(input if input.is_floating_point() else input.double(), *args, **kwargs).to(input.dtype)


def _bincount(_: Any, input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    kept = (input >= 0) & (input.long() < minlength)
    return torch.bincount(input[kept], None if weights is None else weights[kept], minlength)


def _random_uniform(_: Any, shape: Any, seed: Any, offset: Any = 0) -> Tensor:
    shape = shape if isinstance(shape, tuple) else (shape,)
    return uniform(math.prod(shape), int(seed), int(offset), torch.device("cpu")).float().view(shape)


_DIFFERENT: dict[str, Callable[..., Any]] = {
    "sort": _stable,
    "argsort": _stable,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "histc": _histc,
    "bincount": _bincount,
    "random_uniform": _random_uniform,
}
