"""Gradients through a spec's `backward`, for plain calls and for registered ops alike."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ...core.errors import CallError
from ...core.gradients import DONATES, GRADIENT, NEEDS
from ..bundle.recipes import Recipes
from ..bundle.signature import MISSING, Argument, Signature
from ..bundle.sizes import Sizes
from .frameworks import TensorInfo
from .pytorch import Torch


class Kernel(Protocol):
    """What gradients and ops need of `fusecache.Kernel`, which is built on top of them."""

    __name__: str
    declared: Recipes
    signature: Signature
    digests: Mapping[str, str]

    @property
    def pytorch(self) -> Torch: ...
    @property
    def sibling(self) -> Callable[[str], Kernel]: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def with_saved(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]: ...
    def named(self, error: CallError) -> CallError: ...


# Runs a kernel on all of its inputs, with options, and gives its outputs and then its saved tensors.
Runner = Callable[[Kernel, Sequence[Any], Mapping[str, Any]], tuple[Any, ...]]
_WAY_OUT = "detach it, or call under torch.no_grad()"


class _Call:
    """What a node needs besides the inputs. It is not a NamedTuple, since torch.func would take that apart."""

    def __init__(self, kernel: Kernel, options: Mapping[str, Any], run: Runner) -> None:
        self.kernel, self.options, self.run = kernel, options, run


def is_needed(kernel: Kernel, values: Sequence[Any]) -> bool:
    """Whether autograd must record a call. A call that it should record and cannot is refused."""
    torch, signature = sys.modules["torch"], kernel.signature
    if not torch.is_grad_enabled():
        return False
    wanting = [
        argument
        for argument, value in zip(signature.arguments, values)
        if argument.is_tensor and isinstance(value, torch.Tensor) and value.requires_grad
    ]
    if not wanting:
        return False
    subject = f"argument '{wanting[0].name}' requires a gradient"
    if any(value is not None for value in values[len(signature.inputs) :]):
        raise CallError(f"{subject}, and a call with `out=` has none: leave `out=` out, or {_WAY_OUT}")
    if kernel.declared.written:
        raise CallError(f"{subject}, and a kernel that writes in place has none: {_WAY_OUT}")
    _refuse_without_gradients(kernel, wanting)
    return True


def is_needed_by_torch_func(kernel: Kernel, values: Sequence[Any]) -> bool:
    """Like `is_needed`, for a call whose tensors `torch.func` has wrapped, whether or not they need a gradient."""
    torch = sys.modules["torch"]
    if not (torch._C._are_functorch_transforms_active() and is_transformed(torch, values)):
        return False
    if kernel.declared.written or any(value is not None for value in values[len(kernel.signature.inputs) :]):
        raise CallError("under torch.func a call can neither write in place nor have `out=`")
    return True


def is_transformed(torch: Any, values: Sequence[Any]) -> bool:
    """Whether `torch.func.grad` or its kin have wrapped any of these. Only a node of autograd's gets what is inside."""
    is_wrapped = torch._C._functorch.is_gradtrackingtensor
    return any(isinstance(value, torch.Tensor) and is_wrapped(value) for value in values)


def _refuse_without_gradients(kernel: Kernel, wanting: Sequence[Argument]) -> None:
    signature, subject = kernel.signature, f"argument '{wanting[0].name}' requires a gradient"
    if signature.is_derived and not signature.backward:
        raise CallError("a derived gradient has no gradient of its own, which create_graph=True asks for")
    if not signature.backward:
        hint = f"add one, and build without --inference; or {_WAY_OUT}"
        raise CallError(f"{subject}, and this kernel's spec has no `backward`: {hint}")
    backward = kernel.sibling(signature.backward).signature
    gradients = {*(output.name for output in backward.outputs), *backward.same_gradients}
    for argument in wanting:
        if GRADIENT + argument.name not in gradients:
            raise CallError(
                f"argument '{argument.name}' requires a gradient, and {signature.backward} has no output "
                f"'{GRADIENT}{argument.name}': {_WAY_OUT}"
            )


def call_kernel(kernel: Kernel, inputs: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    if kernel.signature.saved:
        return kernel.with_saved(*inputs, **options)
    return as_tuple(kernel(*inputs, **options))


def as_tuple(returned: Any) -> tuple[Any, ...]:
    if returned is None:
        return ()
    return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


def record(kernel: Kernel, inputs: Sequence[Any], options: Mapping[str, Any], run: Runner) -> tuple[Any, ...]:
    """Runs the kernel as a node of autograd's graph. `run` runs both it and, later, its backward kernel."""
    torch = sys.modules["torch"]
    node = _function_class(torch, torch._C._are_functorch_transforms_active())
    training = kernel.sibling(kernel.signature.training) if kernel.signature.training else kernel
    results: tuple[Any, ...] = node.apply(_Call(training, options, run), *inputs)
    return results[: len(kernel.signature.results)]


def sizes_of(kernel: Kernel, inputs: Sequence[Any], options: Mapping[str, Any]) -> Sizes:
    """A call's dtypes and dims, from its tensors' shapes alone, so that they may be fake and symbolic."""
    framework, signature = kernel.pytorch, kernel.signature
    given: list[Any] = [None] * len(signature.arguments)
    for argument, value in zip(signature.inputs, inputs):
        if argument.is_tensor and value is not None:
            given[argument.slot] = TensorInfo(framework.dtype_name(value.dtype), tuple(value.shape), (), 0, 0)
        elif argument.kind in ("size", "flag"):
            given[argument.slot] = value
    chosen = {name: framework.dtype_name(options[name]) for name in signature.types if name in options}
    return Sizes(kernel.declared, given, chosen)


@functools.cache
def _function_class(torch: Any, is_transformed: bool) -> Any:
    """The `torch.autograd.Function` of all kernels. torch.func needs `setup_context`, which slows every other call."""
    methods: dict[str, Any] = {"forward": _forward, "backward": _backward}
    if is_transformed:
        methods |= {"forward": _forward_alone, "setup_context": _setup_context, "vmap": _vmap}
    static = {name: staticmethod(method) for name, method in methods.items()}
    return type(torch.autograd.Function)("FusecacheKernel", (torch.autograd.Function,), static)


def _forward(ctx: Any, call: _Call, *inputs: Any) -> tuple[Any, ...]:
    results = call.run(call.kernel, inputs, call.options)
    ctx.kernel, ctx.is_transformed = call.kernel, False
    _keep(ctx, call, inputs, results)
    return results


def _forward_alone(call: _Call, *inputs: Any) -> tuple[Any, ...]:
    return call.run(call.kernel, inputs, call.options)


def _setup_context(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    ctx.kernel, ctx.is_transformed = arguments[0].kernel, True
    if ctx.kernel.signature.backward:
        _keep(ctx, arguments[0], arguments[1:], results)


def _vmap(_info: Any, _dims: Any, call: _Call, *_inputs: Any) -> None:
    raise call.kernel.named(CallError("kernels have no rule for vmap, which jacrev and hessian use too"))


def _keep(ctx: Any, call: _Call, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Puts into `ctx` what the backward kernel will take of this call."""
    kernel, options, signature = call.kernel, call.options, call.kernel.signature
    backward = kernel.sibling(signature.backward).signature
    known = dict(zip(signature.by_name, (*inputs, *results)))
    ctx.options = {}
    sizes_lacking = (a for a in backward.inputs if a.kind == "size" and a.name not in known)
    open_types = backward.free_types()
    if open_types or any(not a.name.startswith((NEEDS + GRADIENT, DONATES)) for a in sizes_lacking):
        sizes = sizes_of(kernel, inputs, options)
        known = {**sizes.names, **known}
        dtypes = kernel.pytorch.dtypes
        ctx.options = {name: dtypes[sizes.types[name]] for name in open_types if name in sizes.types}
    kept = [argument for argument in backward.inputs if argument.name in known]
    ctx.run, ctx.has_donated = call.run, False
    ctx.tensor_names = [argument.name for argument in kept if argument.is_tensor]
    ctx.numbers = {argument.name: known[argument.name] for argument in kept if not argument.is_tensor}
    ctx.save_for_backward(*(known[name] for name in ctx.tensor_names))
    outputs = results[: len(signature.outputs)]
    ctx.layouts = [(output.shape, output.dtype, output.device) for output in outputs]
    # torch.func always asks for a graph. So it is refused only once a gradient comes for a saved tensor.
    saved = [t for t in results[len(outputs) :] if not (ctx.is_transformed and t.is_floating_point())]
    ctx.mark_non_differentiable(*(t for t in outputs if not t.is_floating_point()), *saved)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    torch, kernel = sys.modules["torch"], ctx.kernel
    signature = kernel.signature
    if ctx.is_transformed:
        try:
            _refuse_without_gradients(kernel, [a for a, w in zip(signature.inputs, ctx.needs_input_grad[1:]) if w])
            if any(gradient is not None for gradient in gradients[len(signature.outputs) :]):
                raise CallError("a second derivative needs a gradient of its `saved` tensors, which have none")
        except CallError as error:
            raise kernel.named(error) from None
    backward = kernel.sibling(signature.backward)
    known = {**ctx.numbers, **dict(zip(ctx.tensor_names, ctx.saved_tensors))}
    if torch.is_grad_enabled() and not ctx.is_transformed and any(saved.name in known for saved in signature.saved):
        raise kernel.named(CallError("create_graph=True needs a gradient of its `saved` tensors, which have none"))
    for output, gradient, (shape, dtype, device) in zip(signature.outputs, gradients, ctx.layouts):
        if GRADIENT + output.name in backward.signature.input_slots:
            zeros = gradient is None or gradient._is_zerotensor()  # as `sgn` gives: zeros without memory
            gradient = torch.zeros(shape, dtype=dtype, device=device) if zeros else gradient
            # That of `y.sum()` is one number, stretched. Only slow general code reads such a tensor.
            known[GRADIENT + output.name] = gradient.contiguous() if 0 in gradient.stride() else gradient
        elif gradient is not None:
            message = f"a gradient came for '{output.name}', and {backward.__name__} takes no '{GRADIENT}{output.name}'"
            raise kernel.named(CallError(message))
    same, names = backward.signature.same_gradients, [GRADIENT + argument.name for argument in signature.inputs]
    wanted = [same.get(name, name) if is_wanted else None for name, is_wanted in zip(names, ctx.needs_input_grad[1:])]
    if any(output.name in wanted for output in backward.signature.outputs):
        known |= _gradients(ctx, backward, known | {NEEDS + name: int(name in wanted) for name in names})
    return None, *(name and known[name] for name in wanted)


def _gradients(ctx: Any, backward: Kernel, known: dict[str, Any]) -> dict[str, Any]:
    torch = sys.modules["torch"]
    if DONATES in backward.signature.input_slots:
        if ctx.has_donated:  # autograd frees the saved tensors only if the node returns
            raise ctx.kernel.named(
                CallError("an interrupted backward pass overwrote what was saved: run the forward pass again")
            )
        # An op has promised PyTorch that it writes no input.
        is_last_use = not (ctx.is_transformed or torch._C._autograd._get_current_graph_task_keep_graph())
        ctx.has_donated = is_last_use and ctx.run is call_kernel
        known[DONATES] = int(ctx.has_donated)
    inputs = [_value(argument, known) for argument in backward.signature.inputs]
    inputs = [value.resolve_neg() if isinstance(value, torch.Tensor) and value.is_neg() else value for value in inputs]
    if ctx.is_transformed:
        returned = _function_class(torch, True).apply(_Call(backward, ctx.options, ctx.run), *inputs)
    else:
        returned = ctx.run(backward, inputs, ctx.options)
    return dict(zip((output.name for output in backward.signature.outputs), returned))


def _value(argument: Argument, known: Mapping[str, Any]) -> Any:
    value = known.get(argument.name, argument.default)
    if value is MISSING:
        raise CallError(f"the backward kernel takes '{argument.name}', which the forward call does not have")
    return value
