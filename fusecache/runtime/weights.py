"""Binds a model's weights: checks them, puts its constants on their GPU, and makes the calls that need nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..core.dtypes import DTYPES
from ..core.errors import CallError, did_you_mean
from .backend import Backend
from .bundle.calls import TENSOR_KINDS, Calls, Operand
from .interop.frameworks import ANY_DEVICE, Allocation, TensorInfo, contiguous_strides
from .interop.pytorch import Torch
from .kernel import Kernel
from .launch.model_plan import launch_call, plan_call
from .launch.overlap import overlaps_itself, share_memory
from .launch.wiring import Callee, Fixed, Wiring


class BoundWeights:
    def __init__(
        self, model: Calls, backend: Backend, kernel: Callable[[str], Kernel], weights: Mapping[str, Any], device: Any
    ) -> None:
        self._model, self._backend = model, backend
        self._kernels = [kernel(name) for name, _ in model.calls]
        self._declared = {kernel.__name__: kernel.declared for kernel in self._kernels}
        self._written = model.written(self._declared)
        self._fixed: dict[Operand, Fixed] = {}
        self._alive: list[Any] = []
        tensors = {name: weights[name] for name in model.weights if name in weights}
        self._framework = framework = backend.framework_for(list(tensors.values()))
        self.device = self._check(tensors, weights, device)
        self.written = [tensors[one.key] for one in self._written if one.kind == "weight"]
        # An alias keeps the memory, even if the module's parameter is given other data.
        self._alive += [one.detach() if isinstance(framework, Torch) else one for one in tensors.values()]
        self._stream = framework.stream(self.device)
        self._driver = backend.driver.for_stream(self.device, self._stream, framework.owner)
        self._upload_constants()
        self.wiring = self._settle()
        self._driver.synchronize(self._stream, self.device)  # so that a call may come on any stream

    def mark_written(self) -> None:
        self._framework.mark_written(self.written)

    def _check(self, tensors: Mapping[str, Any], given: Mapping[str, Any], asked: Any) -> int:
        """Gives the weights' device."""
        problems, device = [], ANY_DEVICE if asked is None else self._framework.device_index(asked)
        for name, expected in self._model.weights.items():
            try:
                if name not in tensors:
                    raise CallError(f"missing; expected {expected}")
                tensor, address = self._framework.describe(tensors[name])
                if not expected.admits(tensor.dtype, tensor.shape):
                    raise CallError(f"expected {expected}, got {tensor.dtype}{list(tensor.shape)}")
                device = tensor.device if device == ANY_DEVICE else device
                if tensor.device not in (device, ANY_DEVICE):
                    raise CallError(f"expected GPU {device}, got GPU {tensor.device}")
                self._fixed[Operand("weight", name)] = Fixed(tensor, address)
            except CallError as error:
                problems.append(f"\n  {name}: {error}")
        problems += [
            f"\n  {one.key}: {why}" for one in self._fixed if one in self._written and (why := self._clash(one))
        ]
        if problems:
            missing = next((name for name in self._model.weights if name not in tensors), "")
            unused = [name for name in given if isinstance(name, str) and name not in tensors]
            hint = f"\n  hint: for '{missing}', {close}" if (close := missing and did_you_mean(missing, unused)) else ""
            count = f"{len(problems)} of {len(self._model.weights)} weights are missing or wrong"
            raise CallError(f"{count}:{''.join(problems)}{hint}")
        return self._framework.device_index(None) if device == ANY_DEVICE else device

    def _clash(self, written: Operand) -> str:
        tensor, address = self._fixed[written]
        for other, (theirs, their_address) in self._fixed.items():
            if overlaps_itself(tensor) if other == written else share_memory(tensor, theirs, their_address - address):
                return f"it is written, and overlaps '{other.key}'"
        return ""

    def _allocate(self, size: int) -> tuple[Any, int]:
        return self._framework.empty(Allocation(0, (max(size, 1),), (1,), "u8", True), self.device)

    def _keep(self, operand: Operand, tensor: TensorInfo) -> int:
        memory, address = self._allocate(math.prod(tensor.shape) * DTYPES[tensor.dtype].size)
        self._alive.append(memory)
        self._fixed[operand] = Fixed(tensor, address)
        return address

    def _upload_constants(self) -> None:
        for name, (dtype, shape, digest) in self._model.constants.items():
            if len(data := self._backend.bundle.constant(digest)) != math.prod(shape) * DTYPES[dtype].size:
                raise ValueError("a constant does not have the size of its shape")
            tensor = TensorInfo(dtype, shape, contiguous_strides(shape), self.device, 0)
            self._driver.upload(self._keep(Operand("constant", name), tensor), data, self._stream, self.device)

    def _settle(self) -> Wiring:
        """Makes the calls whose results never change, and gives the others."""
        wiring, stages = Wiring(), self._model.stages(self._declared)
        for kernel, (name, operands), stage in zip(self._kernels, self._model.calls, stages):
            callee, fixed = Callee(name, kernel.signature, kernel.plan_for), list(map(self._known, operands))
            if stage.is_settled:
                self._run(callee, [one or Fixed(None) for one in fixed], stage.results)
            else:
                wiring.add(callee, operands, fixed, stage)
        return wiring

    def _known(self, operand: Operand) -> Fixed | None:
        if operand.kind in TENSOR_KINDS:
            return self._fixed.get(operand)
        return Fixed(operand.key) if operand.kind == "literal" else None

    def _run(self, callee: Callee, fixed: list[Fixed], results: range) -> None:
        shared = plan_call(callee, [one.given for one in fixed], self._driver, self.device)
        addresses = [one.address for one in fixed] + [0] * (len(callee.signature.results) + 1)
        scratch = []
        for slot, tensor, size in shared.made:
            if (number := results.start + slot - callee.signature.first_result) in results:
                addresses[slot] = self._keep(Operand("result", number), tensor)
            else:
                memory, addresses[slot] = self._allocate(size)
                scratch.append(memory)
        launch_call(shared, addresses, self._stream)
