"""The Python half of the C launch path: it writes a plan out as a flat replay, which `_launch.c` runs.

The C half decides nothing. It finds a replay by the call's tensors, sizes and flags, and hands the call back to
`NativeKernel` whenever there is none or anything is out of the ordinary.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import struct
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..bundle.signature import Signature
from ..cuda.interface import MAX_MAP_DIMS, Driver
from ..interop.pytorch import Torch
from .plan import Launch, Plan

_PROTOCOL = 8  # of what the two halves pass each other; an extension left from another version is not used
_EXCHANGE_API = "__dlpack_c_exchange_api__"
_FILL, _LAUNCH = 0, 1
_entry_points_of: weakref.WeakKeyDictionary[Driver, bytes] = weakref.WeakKeyDictionary()
_KIND_CODES = {"tensor": b"t", "float": b"n", "int": b"n", "size": b"s", "flag": b"f"}


def _find_extension() -> Any:
    try:
        module = importlib.import_module("._launch", __package__)
    except ImportError:
        return None
    return module if getattr(module, "PROTOCOL", None) == _PROTOCOL else None


_extension = _find_extension()
if TYPE_CHECKING:

    class Replayer:
        def _arm(self, setup: tuple[Any, ...], /) -> bool: ...

else:
    Replayer = _extension.Replayer if _extension else type("Replayer", (), {})


def is_installed() -> bool:
    return _extension is not None


def launch_path(torch: Any = None) -> tuple[str, str]:
    """Which path repeat calls take, "C" or "Python", and why. `torch` is the module, where it is there to ask."""
    torch = torch or sys.modules.get("torch")
    if not is_installed():
        return "Python", "the C extension is not built; install again with a C compiler and Python's headers"
    if torch is not None and not hasattr(torch.Tensor, _EXCHANGE_API):
        return "Python", f"PyTorch {torch.__version__} lacks DLPack's C exchange API, which 2.11 has"
    return "C", "for PyTorch tensors"


def arm(replayer: Replayer, signature: Signature, replays: Mapping[bytes, Any], driver: Driver, pytorch: Torch) -> None:
    """Makes `replayer` look for each later call in `replays`, if C can reach this driver and this PyTorch."""
    tensor_type = pytorch.torch.Tensor
    entry_points, exchange = driver.entry_points(), getattr(tensor_type, _EXCHANGE_API, None)
    if entry_points and exchange and pytorch.quick_empty:
        # Asking PyTorch goes through CUDA's runtime. With one GPU the answer is always 0, which `int()` gives.
        current_device = int if driver.device_count() == 1 else pytorch.current_device
        # In the order of `enum Setup`.
        setup = (
            b"".join(_KIND_CODES[argument.kind] for argument in signature.arguments),
            _words([len(signature.inputs), len(signature.outputs), *entry_points]),
            signature.input_slots,
            tuple(signature.defaults),
            replays,
            exchange,
            pytorch.plain_types,
            pytorch.modes,
            pytorch.is_grad_enabled,
            tensor_type.is_neg,
            pytorch.quick_empty,
            pytorch.mark_written,
            pytorch.is_before_dispatch,
            current_device,
            tensor_type.storage_offset,
            "requires_grad",
            "out",
        )
        replayer._arm(setup)


def replay_of(plan: Plan, values: list[Any], pytorch: Torch) -> tuple[Any, ...]:
    """What C needs to repeat the call that had these values, in the order of `enum Replay`."""
    words = [plan.driver.context(plan.device), plan.device, plan.tally.count.buffer_info()[0]]
    words += [len(plan.pairs), *(word for pair in plan.pairs for word in pair[1:])]
    words += [len(plan.allocations), *(allocation.slot for allocation in plan.allocations)]
    words += [len(plan.written), *plan.written, *_step_words(plan)]
    tensors = [values[slot] for slot in plan.tensor_slots]
    is_alike, requires_grad = pytorch.matcher_of(tensors), any(tensor.requires_grad for tensor in tensors)
    allocations = tuple((one.shape, one.strides, pytorch.dtypes[one.dtype]) for one in plan.allocations)
    return _words(words), is_alike, requires_grad, allocations, plan.check_pair, functools.partial(_pack, plan), [None]


def can_run_models(driver: Driver) -> bool:
    return is_installed() and bool(_entry_points(driver))


def table_of(calls: Sequence[Sequence[tuple[int, int]]]) -> bytes:
    """The values of a model's calls, as `run_program` in `_launch.c` reads them."""
    return _words([word for values in calls for word in (len(values), *itertools.chain(*values))])


def program_of(plans: Sequence[Any], order: list[int], slots: list[int], offsets: list[int], context: int) -> bytes:
    """All else that `run_program` needs, from a `ModelPlan`."""
    starts, rest = list[int](), bytearray()
    for shared in plans:
        words, packed = _words(_step_words(shared.plan)), _packed(shared.steps)
        starts += len(rest), len(rest) + len(words)
        rest += words + packed + bytes(-len(packed) % 8)
    return _words([context, len(order), len(slots), len(plans), *order, *slots, *offsets, *starts]) + rest


def run_program(table: bytes, program: bytes, addresses: list[int], stream: int, driver: Driver) -> None:
    if failure := _extension.run_program(_entry_points(driver), table, program, _words(addresses), stream):
        raise driver.failure(*failure)


def _entry_points(driver: Driver) -> bytes:
    if driver not in _entry_points_of:
        _entry_points_of[driver] = _words(driver.entry_points())
    return _entry_points_of[driver]


def _step_words(plan: Plan) -> list[int]:
    words = [len(plan.steps)]
    for step in plan.steps:
        words += [_LAUNCH, *_launch_words(plan, step)] if isinstance(step, Launch) else [_FILL, *step]
    return words


def _launch_words(plan: Plan, launch: Launch) -> list[int]:
    """A `LaunchHeader`, followed by its pointers, its tensor maps and the offsets of its parameters."""
    parameters = launch.parameters
    words = [plan.driver.load_on(launch.function, plan.device), *launch.geometry, parameters.layout.size]
    words += [len(launch.pointers), len(launch.tensor_maps), len(parameters.offsets)]
    for position, place in launch.pointers:
        words += [parameters.byte_offset(position), *place]
    for position, place, layout in launch.tensor_maps:
        words += [parameters.byte_offset(position), *place, layout.data_type, len(layout.sizes)]
        for numbers in (layout.sizes, layout.strides, layout.box):
            words += [*numbers, *[0] * (MAX_MAP_DIMS - len(numbers))]
    return words + parameters.offsets


def _pack(plan: Plan, scalars: Sequence[Any]) -> bytes:
    """The parameters of every launch, one after the other, with zeros for the pointers."""
    return _packed(plan.with_numbers(scalars))


def _packed(steps: Sequence[tuple[Any, list[Any]]]) -> bytes:
    return b"".join([step.parameters.layout.pack(*values) for step, values in steps if isinstance(step, Launch)])


def _words(numbers: list[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)
