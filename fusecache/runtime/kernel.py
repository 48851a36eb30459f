"""One kernel of a bundle, as a Python callable.

The general path checks everything, and is the only one that decides or refuses anything. A repeat call, with plain
PyTorch tensors like those of an earlier call, looks its plan up by a cheap key and falls back to the general path at
the first doubt. `Kernel` does that in Python, with `launch/repeats.py`, and `NativeKernel` in C.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ..core.arch import Arch
from ..core.errors import MALFORMED, CallError
from .backend import Backend
from .bundle.recipes import Recipes
from .cuda.interface import Driver
from .foreach import Foreach
from .interop import autograd
from .interop.arrays import Arrays
from .interop.dynamo import Untraced
from .interop.frameworks import Framework, stream_handle
from .interop.pytorch import Torch
from .launch import native
from .launch.arguments import describe_call
from .launch.plan import Launch, Plan
from .launch.repeats import Repeats, remember

_NO_TYPES: Mapping[str, str] = {}


class _InspectSignature:
    """A kernel's `__signature__`. It is made on demand, because importing `inspect` is slow."""

    def __get__(self, kernel: Kernel | None, owner: type | None = None) -> Any:
        return kernel and kernel.signature.for_inspect()


class Kernel:
    __signature__ = _InspectSignature()

    def __init__(self, name: str, backend: Backend, sibling: Callable[[str], Kernel]) -> None:
        """`sibling` gives the bundle's other kernels, by name."""
        self.__name__ = self.__qualname__ = name
        self.backend, self.sibling = backend, sibling
        self.digests: Mapping[str, str] = backend.bundle.kernels[name]  # of its description for each architecture
        self._recipes: dict[Arch, Recipes] = {}
        # Every architecture has the same arguments and cases.
        self.declared = self._recipes_for(backend.bundle.archs[0])
        self.signature = self.declared.signature
        self.__doc__ = f"{self.signature.text}\n\n{self.signature.doc}".strip()
        self._plans: OrderedDict[Any, Plan] = OrderedDict()
        self._repeats: Repeats | None = None  # once a call has brought PyTorch's tensors
        self._replays: OrderedDict[bytes, tuple[Any, ...]] = OrderedDict()  # what C knows of repeat calls
        self._foreach = Foreach(self)

    @property
    def pytorch(self) -> Torch:
        return self.backend.framework

    def __repr__(self) -> str:
        return f"<kernel {self.signature.text}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        return self  # as for a function, so that a model that holds one can be copied

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        repeats, signature = self._repeats, self.signature
        if (
            repeats is None
            or (framework := repeats.framework).is_compiling()
            or framework.is_watched()
            or framework.is_profiled()
        ):
            return self._call(args, kwargs, None)
        try:
            values, options = signature.bind(args, kwargs)
            addresses = [0] * len(values)
            plan, key = (None, None) if options else repeats.find(values, addresses)
            scalars = []
            for argument in signature.scalars:
                scalars.append(argument.number(values[argument.slot]))
        except (CallError, RuntimeError):  # the second from tensors that have no address or strides
            plan = key = None
        if plan is None:
            return self._call(args, kwargs, key)
        try:
            if plan.run(framework, values, addresses, scalars, True):
                return values[signature.first_result] if signature.has_one_output else signature.returned(values)
        except CallError as error:
            raise self.named(error) from None
        return self._call(args, kwargs, None)

    def with_saved(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A call that gives a tuple of the outputs and then the `saved` tensors, all of which `out=` may list."""
        results: tuple[Any, ...] = self._call(args, kwargs, None, with_saved=True)
        return results

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call for each item of the arguments that are lists. It gives a list for each output."""
        try:
            return _FOREACH.get()(self._foreach, args, kwargs)
        except CallError as error:
            raise self.named(error) from None

    def launches(self, /, *args: Any, **kwargs: Any) -> list[str]:
        """The schedule of each launch that a call with these arguments would make. Nothing runs."""
        try:
            values, options = self.signature.bind(args, kwargs, with_saved=True)
            plan = self.find_plan(self._framework_of(values, options), values, options)[0]
        except CallError as error:
            raise self.named(error) from None
        return [step.label for step in plan.steps if isinstance(step, Launch)]

    def preload(self, device: int) -> None:
        recipes = self._recipes_for(self.backend.arch(device))
        for image, name in recipes.functions:
            self.backend.driver.load_on(self.backend.function(image, name), device)

    def named(self, error: CallError) -> CallError:
        """The error with this kernel's name in front. One from a call that autograd made for us has it already."""
        prefix = f"{self.__name__}: "
        return CallError(prefix + str(error).removeprefix(prefix))

    def _recipes_for(self, arch: Arch) -> Recipes:
        if arch not in self._recipes:
            try:
                self._recipes[arch] = Recipes(self.backend.bundle.description(self.__name__, arch))
            except MALFORMED as error:
                raise self.backend.bundle.damaged(error) from None
        return self._recipes[arch]

    def _call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], key: Any, with_saved: bool = False) -> Any:
        """The general path. With a `key`, a repeat of this call will find its plan under that key."""
        return _GENERAL.get()(self, args, kwargs, key, with_saved)

    def _general(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], key: Any, with_saved: bool) -> Any:
        signature = self.signature
        try:
            values, options = signature.bind(args, kwargs, with_saved)
            framework = self._framework_of(values, options)
            if isinstance(framework, Torch):
                with framework.named(self.__name__):
                    self._run_on_torch(framework, values, options, None if framework.is_profiled() else key)
            else:
                self._run_on_arrays(framework, values, options)
        except CallError as error:
            raise self.named(error) from None
        return tuple(values[signature.first_result : -1]) if with_saved else signature.returned(values)

    def _framework_of(self, values: list[Any], options: Mapping[str, Any]) -> Torch | Arrays:
        tensors = [values[slot] for slot in self.signature.tensor_slots if values[slot] is not None]
        return self.backend.framework_for(tensors, options.get("stream"))

    def _run_on_torch(self, framework: Torch, values: list[Any], options: dict[str, Any], key: Any) -> None:
        if framework.is_watched() or framework.is_before_dispatch():
            framework.refuse_unseen(values)
            key = None
        if "stream" in options:
            device = self.find_plan(framework, values, options)[0].device
            with framework.on_stream(options.pop("stream"), device, values):
                self._run_on_torch(framework, values, options, None)
        elif autograd.is_needed(self, values) or autograd.is_needed_by_torch_func(self, values):
            first = self.signature.first_result
            values[first:-1] = autograd.record(self, values[:first], options, autograd.call_kernel)
        else:
            plan, addresses, scalars = self.find_plan(framework, values, options)
            plan.run(framework, values, addresses, scalars)
            if key is not None:
                self._keep_for_repeats(key, plan, values)
            elif self._repeats is None and framework.plain_types:
                self._start_repeats(framework)

    def _run_on_arrays(self, framework: Arrays, values: list[Any], options: Mapping[str, Any]) -> None:
        plan, addresses, scalars = self.find_plan(framework, values, options)
        for slot in plan.written:
            if reason := framework.why_read_only(values[slot]):
                raise CallError(f"argument '{self.signature.arguments[slot].name}' is written, and {reason}")
        with framework.in_order(plan.driver, plan.device):
            plan.run(framework, values, addresses, scalars)

    def _start_repeats(self, framework: Torch) -> None:
        self._repeats = Repeats(self.signature, framework)

    def _keep_for_repeats(self, key: Any, plan: Plan, values: list[Any]) -> None:
        if self._repeats and plan.driver is self.backend.driver:  # a repeat's key does not say which context it is in
            self._repeats.add(key, plan)

    def find_plan(
        self, framework: Framework, values: list[Any], options: Mapping[str, Any]
    ) -> tuple[Plan, list[int], list[Any]]:
        """The call's plan, each slot's address, and the `float` and `int` arguments."""
        given, addresses, scalars, device = describe_call(self.signature, framework, values, options)
        types = self.signature.types
        chosen = {name: framework.dtype_name(options[name]) for name in types if name in options} if options else {}
        stream = stream_handle(options["stream"]) if "stream" in options else framework.stream(device)
        driver = self.backend.driver.for_stream(device, stream, framework.owner)
        return self.plan_for(driver, device, given, chosen), addresses, scalars

    def plan_for(self, driver: Driver, device: int, given: list[Any], chosen: Mapping[str, str] = _NO_TYPES) -> Plan:
        """`given` and `chosen` are as for `Binding`."""
        key = (driver, device, *given, *chosen.items())
        plan = self._plans.get(key)
        if plan is None:
            recipes = self._recipes_for(self.backend.arch(device))
            try:
                plan = Plan(
                    recipes, given, chosen, device, driver, self.backend.function, self.__name__, self.backend.usage
                )
            except MALFORMED as error:
                raise self.backend.bundle.damaged(error) from error
            remember(self._plans, key, plan)
        return plan


_GENERAL, _FOREACH = Untraced(Kernel._general), Untraced(Foreach.run)


class NativeKernel(native.Replayer, Kernel):
    """A kernel whose `__call__` is in C, and calls `_unarmed`, `_missed` or `_failed` where it needs Python."""

    def _unarmed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Any:
        return Kernel.__call__(self, *args, **(kwargs or {}))

    def _missed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, key: bytes | None) -> Any:
        return self._call(args, kwargs or {}, key)

    def _failed(self, function: str, status: int) -> None:
        raise self.backend.driver.failure(function, status)

    def _start_repeats(self, framework: Torch) -> None:
        super()._start_repeats(framework)
        native.arm(self, self.signature, self._replays, self.backend.driver, framework)

    def _keep_for_repeats(self, key: Any, plan: Plan, values: list[Any]) -> None:
        if not isinstance(key, bytes):
            super()._keep_for_repeats(key, plan, values)
        elif not plan.is_repeated:
            plan.is_repeated = True  # the replay is made only next time, since many shapes come just once
        elif key not in self._replays:
            remember(self._replays, key, native.replay_of(plan, values, self.pytorch))
