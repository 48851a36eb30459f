"""PyTorch running a body's own text, with the differences that docs/language.md lists. It shares no compiler code.

Each op runs twice: on the declared dtypes, which gives the result's dtype and says whether PyTorch accepts it, and on
float64, which gives the value. A view is a tensor of positions in its storage, so that it always aliases.
"""

import ast
import contextlib
import functools
import math
import operator
import textwrap
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map

from . import oracle_algorithms, oracle_conversion, oracle_products

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
CASTS = {"float": "f32", "double": "f64", "half": "f16", "bfloat16": "bf16", "long": "i64", "int": "i32"}
CASTS |= {"short": "i16", "char": "i8", "byte": "u8", "bool": "bool"}
_VIEWS = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "broadcast_to", "expand_as", "permute"}
_VIEWS |= {"transpose", "swapaxes", "swapdims", "t", "movedim", "moveaxis", "narrow", "select", "split", "chunk"}
_VIEWS |= {"unbind", "reshape_as", "detach", "dropout", "diagonal", "unfold"}
_MAKERS = ("full", "zeros", "ones", "new_", "arange", "tensor", "as_tensor")
_SAME_AS = {"view": "reshape", "view_as": "reshape_as", "contiguous": "clone", "empty": "zeros"}
_SAME_AS |= {"empty_like": "zeros_like", "new_empty": "new_zeros"}


def rounded(values, dtype):
    """What memory of `dtype` would hold, with floats as float64."""
    if dtype.is_floating_point and dtype.itemsize == 1:
        values = values.double().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return _wide(values.to(dtype, copy=True))


def _wide(item):
    if isinstance(item, Shadow):
        return item.values()
    if isinstance(item, torch.dtype):
        return torch.float64 if item.is_floating_point else item
    return item.to(_wide(item.dtype)) if isinstance(item, torch.Tensor) else item


def _declared(item):
    return item.values().to(item.dtype) if isinstance(item, Shadow) else item


class Shadow:
    """A tensor that claims `dtype`, and holds floats as float64."""

    device = "cpu"

    def __init__(self, values, dtype, is_input=False, positions=None):
        self.storage = _wide(values).contiguous().clone() if positions is None else values
        self.dtype, self.is_input, self._positions = dtype, is_input, positions
        self.shape = (values if positions is None else positions).shape
        self.ndim = len(self.shape)

    def positions(self):
        return torch.arange(self.storage.numel()).view(self.shape) if self._positions is None else self._positions

    def values(self):
        return self.storage.clone() if self._positions is None else self.storage.take(self._positions)

    def viewed(self, positions):
        return Shadow(self.storage, self.dtype, self.is_input, positions)

    def stored(self, value):
        """`value` as a write to this tensor leaves it. Only a write to an input rounds."""
        if not isinstance(value, Shadow | torch.Tensor):
            torch.zeros((), dtype=self.dtype).fill_(value)  # PyTorch refuses what does not fit
            value = oracle_conversion.selected(value, self.dtype)
            value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return rounded(_wide(value), self.dtype if self.is_input else _wide(self.dtype))

    def replace(self, values):
        self.storage.view(-1)[self.positions()] = values
        return self

    def __getattr__(self, name):
        if name in ("T", "mT"):
            return self.viewed(getattr(self.positions(), name))
        if name.startswith("__"):
            raise AttributeError(name)
        name = _SAME_AS.get(name, name)
        return functools.partial(_call, name, getattr(torch.Tensor, name), self)

    def __len__(self):
        return self.shape[0]

    def __iter__(self):
        return iter(self.unbind(0))

    def __getitem__(self, key):
        items = key if isinstance(key, tuple) else (key,)
        numbers = [item.values() for item in items if isinstance(item, Shadow)]
        if numbers and list not in map(type, items) and all(number.ndim == 0 and number >= 0 for number in numbers):
            with contextlib.suppress(IndexError):
                return self[tuple(int(item.values()) if isinstance(item, Shadow) else item for item in items)]
        view, key, indices = _subscript(self, key)
        return _read(view, indices, lambda values, safe: values[_filled(key, safe)], wraps=True) if indices else view

    def __setitem__(self, key, value):
        if isinstance(key, Shadow) and key.dtype == torch.bool:
            self.replace(self.values().index_put_((key.values(),), self.stored(value)))
            return
        view, key, indices = _subscript(self, key)
        value = view.stored(value)
        _write(view, indices, lambda values, safe: values.__setitem__(_filled(key, safe), value))


def _call(name, function, *args, **kwargs):
    first = args[0] if args else None
    if name in _DIFFERENT:
        return _DIFFERENT[name](*args, **kwargs)
    if name.removesuffix("_") in _SCATTERS:
        return _scatter(name, *args, **kwargs)
    if name in _VIEWS:
        args = tree_map(lambda item: item.positions() if isinstance(item, Shadow) else item, args)
        return tree_map(first.viewed, function(*args, **kwargs))
    makes = name.startswith(_MAKERS)
    if kwargs.get("dtype") and not makes:
        args = (_cast(first, kwargs["dtype"]), *args[1:])
    typed = function(*tree_map(_declared, args), **tree_map(_declared, kwargs))
    args, kwargs = oracle_conversion.converted(Shadow, name, typed, args, kwargs)
    torch.set_default_dtype(torch.float64)
    try:
        values = function(*tree_map(_wide, args), **tree_map(_wide, kwargs))
    finally:
        torch.set_default_dtype(torch.float32)
    if name.endswith("_") or kwargs.get("inplace"):
        return first.replace(first.stored(values))
    if makes:
        return Shadow(rounded(values, typed.dtype), typed.dtype)
    if isinstance(typed, torch.Size) or not isinstance(typed, torch.Tensor | tuple):
        return typed
    return tree_map(lambda value, like: Shadow(value, like.dtype), values, typed)


def _cast(input, dtype=None, **ignored):
    dtype = input.dtype if isinstance(dtype, str | None) else getattr(dtype, "dtype", dtype)
    return Shadow(rounded(input.values(), dtype), dtype)


def _subscript(input, key):
    """The view that the plain items give, the rest of the key, and its tensors by dim."""
    items = list(key) if isinstance(key, tuple) else [key]
    tensors = (Shadow, list)
    view = input.viewed(input.positions()[tuple(slice(None) if isinstance(item, tensors) else item for item in items)])
    skipped = input.ndim - sum(item is not None and item is not ... for item in items)
    rest = []
    for item in items:
        if isinstance(item, list):
            rest.append(Shadow(torch.arange(view.shape[len(rest)])[item], torch.int64))
        elif not isinstance(item, int):
            rest += [slice(None)] * skipped if item is ... else [item if isinstance(item, Shadow) else slice(None)]
    return view, rest, {dim: item for dim, item in enumerate(rest) if isinstance(item, Shadow)}


def _filled(key, indices):
    return tuple(indices.get(dim, item) for dim, item in enumerate(key)) or ...


def _with_spare(input, indices, wraps):
    """The values with a spare element at the end of each indexed dim, and indices that send the invalid there."""
    values, safe = input.values(), {}
    for dim, index in indices.items():
        size, index = values.shape[dim], index.values().long()
        index = torch.where(index < 0, index + size, index) if wraps else index
        safe[dim] = torch.where((index >= 0) & (index < size), index, size)
        shape = list(values.shape)
        shape[dim] = 1
        values = torch.cat([values, values.new_full(shape, math.nan if values.is_floating_point() else 0)], dim)
    return values, safe


def _read(input, indices, read, wraps=False):
    return Shadow(read(*_with_spare(input, indices, wraps)), input.dtype)


def _write(target, indices, write):
    values, safe = _with_spare(target, indices, wraps=False)
    write(values, safe)
    return target.replace(values[tuple(map(slice, target.shape)) or ...])


def _along(function, wraps=False):
    return lambda input, dim, index: _read(input, {dim: index}, lambda v, safe: function(v, dim, safe[dim]), wraps)


_SCATTERS = ("index_add", "index_copy", "index_fill", "index_put", "scatter", "scatter_add")


def _scatter(name, target, *args, **kwargs):
    if not name.endswith("_"):
        return _scatter(f"{name}_", target.clone(), *args, **kwargs)
    adds = "add" in name or kwargs.get("accumulate")
    source = args[-1].values() if adds else target.stored(args[-1])
    if name == "index_put_":
        _write(target, dict(enumerate(args[0])), lambda v, safe: v.index_put_((*safe.values(),), source, **kwargs))
    else:
        source = source if isinstance(args[-1], Shadow) else source.item()
        _write(target, {args[0]: args[1]}, lambda v, safe: getattr(v, name)(args[0], safe[args[0]], source, **kwargs))
    return target.replace(target.stored(target)) if adds else target


def _nan_to_num(input, nan=0.0, posinf=None, neginf=None):
    largest = torch.finfo(input.dtype).max if input.dtype.is_floating_point else 0
    posinf, neginf = largest if posinf is None else posinf, -largest if neginf is None else neginf
    numbers = (oracle_conversion.selected(number, input.dtype) for number in (nan, posinf, neginf))
    return Shadow(input.values().nan_to_num(*numbers), input.dtype)


def _rms_norm(input, normalized_shape, weight=None, eps=None):
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _call("", torch.nn.functional.rms_norm, input, normalized_shape, weight, eps)


def philox(counter, key):
    """Philox4x32-10 on NumPy's unsigned words."""
    a, b, c, d = counter
    for step in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        low, high = (key[0] + step * 0x9E3779B9) % 2**32, (key[1] + step * 0xBB67AE85) % 2**32
        a, b, c, d = (second >> 32) ^ b ^ low, second % 2**32, (first >> 32) ^ d ^ high, first % 2**32
    return a, b, c, d


def _random_uniform(shape, seed, offset=0):
    seed, offset = (int(_wide(number)) % 2**64 for number in (seed, offset))
    count = math.prod(shape)
    block = torch.arange(-(-count // 4)).numpy().astype("uint64")
    words = philox((block, block * 0, block * 0 + offset % 2**32, block * 0 + (offset >> 32)), (seed, seed >> 32))
    numbers = torch.stack([torch.from_numpy((word >> 8) / 2**24) for word in words], 1)
    return Shadow(numbers.flatten()[:count].view(shape), torch.float32)


def _group_norm(input, num_groups, weight=None, bias=None, eps=1e-5):
    """PyTorch folds the weight into the mean first, which makes NaN of an infinite one."""
    result = _call("", torch.nn.functional.group_norm, input, num_groups, eps=eps)
    channels = (-1, *[1] * (input.ndim - 2))
    result = result if weight is None else result * weight.view(channels)
    return result if bias is None else result + bias.view(channels)


def _with_mean(spread):
    """PyTorch's running mean turns an infinity into NaN or not, depending on where in the row it is."""

    def both(input, dim=None, keepdim=False, **options):
        return getattr(input, spread)(dim, keepdim=keepdim, **options), input.mean(dim, keepdim=keepdim)

    return both


def _product(function, operands=(0, 1)):
    """Its operands are rounded to their dtype."""

    def call(*args, **options):
        values = [rounded(_wide(one), one.dtype) if n in operands else _wide(one) for n, one in enumerate(args)]
        return Shadow(function(*values, **options), args[0].dtype)

    return call


_DIFFERENT = {
    **{name: _product(getattr(torch, name)) for name in ("matmul", "mm", "bmm", "mv")},
    **{name: _product(getattr(torch, name), operands=(1, 2)) for name in ("addmm", "baddbmm")},
    "linear": _product(torch.nn.functional.linear),
    **{name: _product(getattr(torch, name)) for dims in "123" for name in (f"conv{dims}d", f"conv_transpose{dims}d")},
    **{name: functools.partial(_cast, dtype=DTYPES[dtype]) for name, dtype in CASTS.items()},
    **dict.fromkeys(("to", "type", "type_as"), _cast),
    "gather": _along(torch.gather),
    "index_select": _along(torch.index_select),
    "take_along_dim": lambda input, indices, dim: _along(
        lambda values, dim, index: values.take_along_dim(index, dim), wraps=True
    )(input, dim, indices),
    "embedding": lambda input, weight: _read(weight, {0: input}, lambda v, safe: torch.embedding(v, safe[0])),
    "nan_to_num": _nan_to_num,
    "nan_to_num_": lambda input, **limits: input.copy_(_nan_to_num(input, **limits)),
    "var_mean": _with_mean("var"),
    "std_mean": _with_mean("std"),
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
}
_DIFFERENT |= oracle_algorithms.different(Shadow) | oracle_products.different(Shadow, rounded)


def _method(name, function):
    return lambda *args: _call(name, function, *args)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
):
    _function = getattr(operator, f"__{_name}__")
    setattr(Shadow, f"__{_name}__", _method(_name, _function))
    setattr(Shadow, f"__r{_name}__", _method(_name, lambda a, b, function=_function: function(b, a)))
    setattr(Shadow, f"__i{_name}__", _method(f"{_name}_", getattr(operator, f"__i{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "abs"):
    setattr(Shadow, f"__{_name}__", _method(_name, getattr(operator, _name)))


class _Module:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        found = getattr(self._module, _SAME_AS.get(name, name))
        if name in ("nn", "functional", "special", "linalg"):
            return _Module(found)
        is_op = callable(found) and name not in ("finfo", "iinfo")
        return functools.partial(_call, _SAME_AS.get(name, name), found) if is_op else found


class _Globals(dict):
    def __missing__(self, name):
        for module in (torch, torch.nn.functional):
            if hasattr(module, name) and name not in ("float", "int", "bool", "abs", "min", "max"):
                return getattr(_Module(module), name)
        raise KeyError(name)


def new_scope():
    scope = _Globals(DTYPES, torch=_Module(torch), F=_Module(torch.nn.functional), nn=_Module(torch.nn), math=math)
    del scope["bool"]
    scope.update(oracle_algorithms.own(Shadow), random_uniform=_random_uniform)
    return scope


def run(compute, values, outputs):
    """What PyTorch gives for the named outputs, not yet cast, and leaves in the inputs. No tensor is changed."""
    arguments = {
        name: Shadow(value, value.dtype, is_input=True) if isinstance(value, torch.Tensor) else value
        for name, value in values.items()
    }
    module = ast.parse(f"def body({', '.join(arguments)}): return [{', '.join(outputs)}]")
    module.body[0].body[:0] = ast.parse(textwrap.dedent(compute)).body
    scope = new_scope()
    scope["self"] = SimpleNamespace(**arguments)
    exec(compile(module, "<compute>", "exec"), scope)
    results = scope["body"](**arguments)
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Shadow)}
    return inputs | dict(zip(outputs, [results] if isinstance(results, Shadow) else results or ()))
