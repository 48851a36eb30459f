"""One model of a bundle. `bind` gives it weights, and the result is called like a kernel."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ..core.errors import MALFORMED, CallError, did_you_mean
from ..core.formula import evaluate, names_in
from .backend import Backend
from .bundle.calls import Calls, Weight
from .bundle.recipes import Recipes
from .interop.arrays import Arrays
from .interop.dynamo import Untraced
from .interop.frameworks import Allocation, stream_handle
from .interop.pytorch import Torch
from .kernel import Kernel
from .launch.arguments import describe_call
from .launch.model_plan import ModelPlan
from .launch.repeats import remember
from .weights import BoundWeights


class Model:
    def __init__(self, name: str, backend: Backend, kernel: Callable[[str], Kernel]) -> None:
        """`kernel` gives the bundle's kernels, by name."""
        self.__name__, self.backend, self._kernel = name, backend, kernel
        try:
            description = backend.bundle.description(name, backend.bundle.archs[0])
            self.declared, self.described = Recipes(description), Calls(description)
        except MALFORMED as error:
            raise backend.bundle.damaged(error) from None
        self.signature = self.declared.signature
        self.__doc__ = f"{self.signature.text}\n\n{self.signature.doc}".strip()

    def __repr__(self) -> str:
        return f"<model {self.signature.text}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise CallError(f"{self.__name__}: a model needs its weights first: call what `bind(weights)` returns")

    @property
    def weights(self) -> Mapping[str, Weight]:
        """What `bind` needs, by name."""
        return self.described.weights

    def shape_of(self, argument: str, /, **dims: int) -> tuple[int, ...]:
        """The shape of an input or output at these sizes, as for allocating a KV cache."""
        known = self.signature.by_name
        if argument not in known:
            hint = did_you_mean(argument, known) or self.signature.text
            raise CallError(f"{self.__name__}: there is no argument '{argument}': {hint}")
        if missing := sorted({name for dim in known[argument].dims for name in names_in(dim)} - dims.keys()):
            raise CallError(f"{self.__name__}: the shape of '{argument}' needs the size of {', '.join(missing)}")
        return tuple(evaluate(dim, dims) for dim in known[argument].dims)

    def bind(self, weights: Mapping[str, Any], *, device: Any = None) -> BoundModel:
        """Checks the weights, and does the work that depends on them alone. They are not copied."""
        if not isinstance(weights, Mapping):
            hint = ": pass its `state_dict()`" if hasattr(weights, "state_dict") else ""
            raise CallError(f"{self.__name__}: expected tensors by name, got a {type(weights).__name__}{hint}")
        try:
            return BoundModel(self, BoundWeights(self.described, self.backend, self._kernel, weights, device))
        except CallError as error:
            raise CallError(f"{self.__name__}: {error}") from None
        except MALFORMED as error:
            raise self.backend.bundle.damaged(error) from error


class BoundModel:
    def __init__(self, model: Model, weights: BoundWeights) -> None:
        self.model, self._weights = model, weights
        self.__name__, self.__doc__ = model.__name__, model.__doc__
        self._plans: OrderedDict[Any, ModelPlan] = OrderedDict()

    def __repr__(self) -> str:
        return f"<bound model {self.model.signature.text}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> BoundModel:
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _CALL.get()(self, args, kwargs)

    def launches(self, /, *args: Any, **kwargs: Any) -> list[str]:
        """The schedule of each launch that a call with these arguments would make. Nothing runs."""
        try:
            return self._find_plan(*self._read(args, kwargs))[0].labels()
        except CallError as error:
            raise CallError(f"{self.__name__}: {error}") from None

    def _read(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
        values, options = self.model.signature.bind(args, kwargs)
        tensors = [values[slot] for slot in self.model.signature.tensor_slots if values[slot] is not None]
        return self.model.backend.framework_for(tensors, options.get("stream")), values, options

    def _call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        try:
            framework, values, options = self._read(args, kwargs)
            if isinstance(framework, Torch):
                with framework.named(self.__name__):
                    self._run_on_torch(framework, values, options)
            else:
                self._run_on_arrays(framework, values, options)
        except CallError as error:
            raise CallError(f"{self.__name__}: {error}") from None
        return self.model.signature.returned(values)

    def _run_on_torch(self, framework: Torch, values: list[Any], options: dict[str, Any]) -> None:
        if framework.is_watched() or framework.is_before_dispatch():
            framework.refuse_unseen(values)
        if framework.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values):
            raise CallError("an argument requires a gradient, and a model has none: call it under torch.no_grad()")
        if "stream" in options:
            with framework.on_stream(options.pop("stream"), self._weights.device, values):
                self._run(framework, values, *self._find_plan(framework, values, options))
        else:
            self._run(framework, values, *self._find_plan(framework, values, options))

    def _run_on_arrays(self, framework: Arrays, values: list[Any], options: Mapping[str, Any]) -> None:
        plan, addresses = self._find_plan(framework, values, options)
        for slot in plan.written:
            if reason := framework.why_read_only(values[slot]):
                raise CallError(f"argument '{self.model.signature.arguments[slot].name}' is written, and {reason}")
        with framework.in_order(plan.driver, plan.device):
            self._run(framework, values, plan, addresses)

    def _find_plan(
        self, framework: Torch | Arrays, values: list[Any], options: Mapping[str, Any]
    ) -> tuple[ModelPlan, list[int]]:
        model, device = self.model, self._weights.device
        given, addresses, _, found = describe_call(model.signature, framework, values, options)
        if found != device:
            raise CallError(f"expected tensors on GPU {device}, where the weights are, got GPU {found}")
        stream = stream_handle(options["stream"]) if "stream" in options else framework.stream(device)
        driver = model.backend.driver.for_stream(device, stream, framework.owner)
        if (plan := self._plans.get(key := (driver, *given))) is None:
            try:
                calls = self._weights.wiring, model.described.returned
                plan = ModelPlan(model.declared, *calls, given, driver, device, self.__name__, model.backend.usage)
            except MALFORMED as error:
                raise model.backend.bundle.damaged(error) from error
            remember(self._plans, key, plan)
        return plan, addresses

    def _run(self, framework: Torch | Arrays, values: list[Any], plan: ModelPlan, addresses: list[int]) -> None:
        """The workspace comes from the framework's allocator, which reuses it, and keeps streams and graphs apart."""
        plan.check_overlap(addresses)
        workspace = Allocation(plan.signature.workspace_slot, (plan.workspace_bytes,), (1,), "u8", False)
        for allocation in (*plan.allocations, workspace):
            values[allocation.slot], addresses[allocation.slot] = framework.empty(allocation, plan.device)
        plan.launch(framework, addresses, self.model.backend.native)
        if plan.written:
            framework.mark_written([values[slot] for slot in plan.written])
        if self._weights.written:
            self._weights.mark_written()


_CALL = Untraced(BoundModel._call)
