"""What a kernel takes and returns, and how a Python call maps to that.

A call becomes one list with a slot for each input, output and saved tensor in order, and last the workspace.
"""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...core.dtypes import DTYPES
from ...core.errors import CallError, did_you_mean, too_new
from ...core.formula import check

if TYPE_CHECKING:
    import inspect

MISSING: Any = object()
MAX_ARGUMENTS, MAX_MODEL_ARGUMENTS = 192, 1024
_SEQUENCES = (tuple, list)
KINDS = ("tensor", "float", "int", "size", "flag")


def from_numpy(value: Any) -> Any:
    """A scalar of NumPy as one of Python. Anything else stays as it is."""
    numpy = sys.modules.get("numpy")
    return value.item() if numpy and isinstance(value, numpy.generic) else value


class Argument:
    """An input, an output or a saved tensor, as a description declares it."""

    def __init__(self, slot: int, declared: Mapping[str, Any], types: Mapping[str, Any]) -> None:
        self.slot = slot
        self.name: str = declared["name"]
        self.kind: str = declared["kind"]
        self.text = str(declared["text"])
        if self.kind not in KINDS:
            raise too_new("argument", self.kind)
        if not self.name.isidentifier():
            raise ValueError("an argument's name is not a name")
        self.is_tensor = self.kind == "tensor"
        self.dtype: str = declared["dtype"] if self.is_tensor else ""
        if self.is_tensor and self.dtype not in types and self.dtype not in DTYPES:
            raise too_new("dtype", self.dtype)
        self.dims = [check(dim) for dim in declared["dims"]] if self.is_tensor else []
        self.leading = bool(declared.get("leading"))
        self.optional = bool(declared.get("optional"))
        default = declared.get("default", MISSING)
        # JSON has no infinity, so such a default is stored as text.
        self.default = float(default) if isinstance(default, str) else default
        self.size_names = [f"{self.name}.size{position}" for position in range(len(self.dims))]
        self.stride_names = [f"{self.name}.stride{position}" for position in range(len(self.dims))]

    def number(self, value: Any) -> Any:
        """`value` as the plain Python number that this argument takes."""
        if self.kind == "flag":
            if isinstance(value, bool) or isinstance(value := from_numpy(value), bool):
                return value
            raise CallError(f"argument '{self.name}': expected True or False, got {type(value).__name__}")
        is_float = self.kind == "float"
        if type(value) is float and is_float:
            return value
        wanted_type = numbers.Real if is_float else numbers.Integral
        if type(value) is not int and not isinstance(value := from_numpy(value), wanted_type):
            wanted = "a float" if is_float else "an int"
            raise CallError(f"argument '{self.name}': expected {wanted}, got {type(value).__name__}")
        if is_float:
            try:
                return float(value)
            except OverflowError:
                raise CallError(f"argument '{self.name}': expected a float, got an int too large for one") from None
        whole = int(operator.index(value))  # type: ignore[arg-type]
        if not -(2**63) <= whole < 2**64:
            got = f"one of {whole.bit_length()}"
            raise CallError(f"argument '{self.name}': expected an int of at most 64 bits, got {got}")
        if self.kind == "size" and not 0 <= whole < 2**63:
            raise CallError(f"argument '{self.name}': expected a size from 0 to 2^63 - 1, got {whole}")
        return whole


class Signature:
    def __init__(self, description: Mapping[str, Any]) -> None:
        self.text, self.doc = str(description["signature"]), str(description["doc"])
        self.types: dict[str, list[str]] = {name: list(dtypes) for name, dtypes in description["types"].items()}
        for dtype in (dtype for dtypes in self.types.values() for dtype in (dtypes[0], *dtypes)):
            if dtype not in DTYPES:
                raise too_new("dtype", dtype)
        inputs, outputs = description["inputs"], description["outputs"]
        declared = [*inputs, *outputs, *description.get("saved", ())]
        if len(declared) > (MAX_MODEL_ARGUMENTS if "calls" in description else MAX_ARGUMENTS):
            raise ValueError("a kernel has too many arguments")
        self.arguments = [Argument(slot, argument, self.types) for slot, argument in enumerate(declared)]
        self.by_name = {argument.name: argument for argument in self.arguments}
        self.inputs, self.results = self.arguments[: len(inputs)], self.arguments[len(inputs) :]
        self.outputs, self.saved = self.results[: len(outputs)], self.results[len(outputs) :]
        if len(self.by_name) < len(declared) or not all(result.is_tensor for result in self.results):
            raise ValueError("a kernel's arguments contradict each other")
        self.backward = str(description.get("backward", ""))
        self.training = str(description.get("training", ""))  # the kernel that autograd runs in this one's place
        self.has_foreach, self.is_derived = bool(description.get("foreach")), bool(description.get("derived"))
        # Of a derived backward: the gradients that it leaves out, each with the input or output that it equals.
        self.same_gradients: dict[str, str] = dict(description.get("same_gradients", {}))
        unused = {name for case in description.get("cases", ()) for name in case.get("unused", ())}
        self.sometimes_unused = {argument.slot for argument in self.arguments if argument.name in unused}
        self.workspace_slot = len(declared)
        self.input_slots = {argument.name: argument.slot for argument in self.inputs}
        self.tensor_slots = [argument.slot for argument in self.arguments if argument.is_tensor]
        # A plan is made for the values of the settings, and serves any values of the scalars.
        self.scalars = [argument for argument in self.inputs if argument.kind in ("float", "int")]
        self.settings = [argument for argument in self.inputs if argument.kind in ("size", "flag")]
        self.defaults = [*(argument.default for argument in self.inputs), *[None] * (len(self.results) + 1)]
        self.first_result, self.has_one_output = len(inputs), len(outputs) == 1
        self._defaults_from = [self.defaults[count:] for count in range(len(inputs) + 1)]
        self._required = max((arg.slot + 1 for arg in self.inputs if arg.default is MISSING), default=0)

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], with_saved: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        """The slots of a call, and its options: `device`, `stream` and type variables."""
        count, first_result = len(args), self.first_result
        if count > first_result:
            raise CallError(f"expected at most {first_result} arguments, got {count}: {self.text}")
        values = [*args, *self._defaults_from[count]]
        options = {}
        for name in kwargs:
            value = kwargs[name]
            if name in self.input_slots:
                if self.input_slots[name] < count:
                    raise CallError(f"argument '{name}' was given twice")
                values[self.input_slots[name]] = value
            elif name != "out":
                if name not in self.types and name not in ("device", "stream"):
                    hint = did_you_mean(name, [*self.input_slots, "out", "device", "stream"]) or self.text
                    raise CallError(f"unknown argument '{name}': {hint}")
                if value is not None:
                    options[name] = value
            elif self.has_one_output and not isinstance(value, _SEQUENCES):
                values[first_result] = value
            elif value is not None:
                given = value if isinstance(value, _SEQUENCES) else (value,)
                if len(given) != len(self.outputs) and not (with_saved and len(given) == len(self.results)):
                    wanted = f"{len(self.outputs)} tensors ({', '.join(output.name for output in self.outputs)})"
                    raise CallError(f"argument 'out': expected {wanted}, got {len(given)}")
                values[first_result : first_result + len(given)] = given
        if count < self._required:
            for argument in self.inputs[count:]:
                if values[argument.slot] is MISSING:
                    raise CallError(f"argument '{argument.name}' is missing: {self.text}")
        return values, options

    def returned(self, values: list[Any]) -> Any:
        """What a call returns: None, one tensor or a tuple."""
        if self.has_one_output:
            return values[self.first_result]
        return tuple(values[self.first_result : self.first_result + len(self.outputs)]) or None

    def free_types(self) -> list[str]:
        """The type variables that a call's tensors may leave open."""
        settled = {
            argument.dtype
            for argument in self.inputs
            if not argument.optional and argument.slot not in self.sometimes_unused
        }
        return [variable for variable in self.types if variable not in settled]

    def for_inspect(self) -> inspect.Signature:
        from inspect import Parameter, Signature

        parameters = [
            Parameter(
                argument.name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=Parameter.empty if argument.default is MISSING else argument.default,
                annotation=argument.text,
            )
            for argument in self.inputs
        ]
        options = [*self.free_types(), "device", "stream"]
        if self.outputs:
            options.insert(0, "out")
        parameters += [Parameter(o, Parameter.KEYWORD_ONLY, default=None) for o in options if o not in self.input_slots]
        texts = ", ".join(output.text for output in self.outputs)
        returns = f"tuple[{texts}]" if len(self.outputs) > 1 else texts or None
        # Unlike Python, a spec may put an argument without a default after one with.
        return Signature(parameters, return_annotation=returns, __validate_parameters__=False)
