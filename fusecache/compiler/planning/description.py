"""A kernel as the runtime reads it from a bundle. docs/formats.md describes the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from fusecache.codegen.source import Source
from fusecache.core.formula import Formula
from fusecache.core.gradients import DONATES, NEEDS
from fusecache.ir.definition import Declaration, KernelDefinition
from fusecache.kernels.generate import GeneratedKernel

from .donation import NO_DONATION, Donation, donation_of
from .needs import Needs, any_needed
from .planner import CasePlan, Variant
from .workspace import where_used, workspace_of


def describe(spec: KernelDefinition, cases: Sequence[CasePlan], digest_of: Callable[[Source], str]) -> dict[str, Any]:
    """`digest_of` gives the digest of the image that a source text was compiled to."""
    functions: dict[tuple[str, str], int] = {}

    def image(code: GeneratedKernel) -> dict[str, Any]:
        def number(name: str) -> int:
            return functions.setdefault((digest_of(code.source), name), len(functions))

        own, function = {"image": number(code.function.name)}, code.function
        return {**own, "foreach": [number(function.twin), function.most_calls]} if function.most_calls else own

    skippable = [output.name for output in spec.outputs] if spec.is_derived_backward and len(spec.outputs) > 1 else []
    options = dict.fromkeys((NEEDS + name for name in skippable), 1)  # further sizes, with their defaults
    described = []
    for plan in cases:
        needs = [Needs(variant.segmentation, skippable) if skippable else None for variant in plan.variants]
        variants = []
        for variant, own in zip(plan.variants, needs):
            if spec.donatable and (donation := donation_of(variant, spec.donatable)).places:
                variants.append(_variant(variant, image, own, donation))
                options[DONATES] = 0
            variants.append(_variant(variant, image, own, NO_DONATION))
        described.append(
            {
                "types": {variable: dtype.name for variable, dtype in plan.case.types.items()},
                "flags": plan.case.flags,
                "solve": plan.case.solve,
                "requires": [requirement._asdict() for requirement in plan.case.program.requires],
                "writes": list(dict.fromkeys(write.buffer.name for write in plan.case.program.updates)),
                "aliases": [*plan.aliases, *_in_place_aliases(spec, plan)],
                "variants": variants,
                **_unused(spec, plan, skippable, [one for one in needs if one]),
            }
        )
    sizes = [Declaration(name=n, kind="size", text="size", has_default=True, default=v) for n, v in options.items()]
    outputs = [describe_argument(argument) for argument in spec.outputs]
    returned = len(outputs) - len(spec.saved)
    return {
        "doc": spec.doc,
        "signature": spec.signature,
        "spec_hash": spec.formula_hash,
        "types": {variable: [dtype.name for dtype in dtypes] for variable, dtypes in spec.types.items()},
        "inputs": [describe_argument(argument) for argument in (*spec.inputs, *sizes)],
        "outputs": outputs[:returned],
        "saved": outputs[returned:],
        "backward": spec.backward or "",
        **({"training": spec.training} if spec.training else {}),
        **({"derived": True} if spec.is_derived else {}),
        **({"same_gradients": dict(spec.same_gradients)} if spec.same_gradients else {}),
        **({"foreach": True} if spec.foreach else {}),
        "cases": described,
        "images": [digest for digest, _ in functions],
        "functions": [name for _, name in functions],
    }


def _unused(spec: KernelDefinition, plan: CasePlan, skippable: Sequence[str], needs: Sequence[Needs]) -> dict[str, Any]:
    """The tensors of a derived kernel that only its other cases have, and the outputs that a call may do without."""
    program = plan.case.program
    used = {buffer.name for buffer in (*program.inputs, *(write.buffer for write in program.outputs))}
    tensors = (one for one in (*spec.inputs, *spec.outputs) if one.kind == "tensor" and not one.optional)
    unused: dict[str, Formula] = {one.name: True for one in tensors if one.name not in used}
    for name in used.intersection(skippable):
        unused[name] = ("not", any_needed([name, *(other for one in needs for other in one.of_buffers.get(name, ()))]))
    return {"unused": dict(sorted(unused.items()))} if unused else {}


def _in_place_aliases(spec: KernelDefinition, plan: CasePlan) -> list[tuple[str, str]]:
    """The pairs of a written input and a read one that may be one tensor, as for `x += b`."""
    inputs, written = plan.case.program.inputs, {write.buffer for write in plan.case.program.updates}
    return [
        (target.name, source.name)
        for i, target in enumerate(inputs)
        for j, source in enumerate(inputs)
        if target in written
        and source not in written
        and (target.dtype, target.shape) == (source.dtype, source.shape)
        and all(
            one.segmentation.allows_alias(one.strategy.program.inputs[i], one.strategy.program.inputs[j])
            for one in plan.variants
        )
        and spec.reads_before_writing(plan.case, target.name, source.name)
    ]


def describe_argument(argument: Declaration) -> dict[str, Any]:
    described: dict[str, Any] = {"name": argument.name, "kind": argument.kind, "text": argument.text}
    if argument.kind == "tensor":
        dims = [dim.formula() for dim in argument.dims]
        described |= {"dtype": argument.dtype, "dims": dims, "leading": argument.leading, "optional": argument.optional}
    if argument.has_default:
        is_infinite = isinstance(argument.default, float) and not math.isfinite(argument.default)
        described["default"] = str(argument.default) if is_infinite else argument.default
    return described


def _variant(
    variant: Variant, image: Callable[[GeneratedKernel], dict[str, Any]], needs: Needs | None, donation: Donation
) -> dict[str, Any]:
    is_needed = {name: any_needed(outputs) for name, outputs in needs.of_buffers.items()} if needs else {}
    workspace = workspace_of(variant.segmentation, variant.steps, is_needed, donation.places)
    places = workspace.slot_of | donation.places

    def in_slot(parameter: tuple[Any, ...]) -> tuple[Any, ...]:
        kind, name, *rest = parameter
        return (kind, places.get(name, name), *rest) if kind in ("pointer", "tensor_map") else parameter

    fills = [
        [{"kind": "fill", "guards": [], "buffer": fill.buffer.name, "word": fill.word, "words": words}]
        for fill in variant.segmentation.fills
        if (words := where_used(workspace.is_used, fill.buffer, fill.words.formula()))
    ]
    launches = [
        [
            {
                "kind": "launch",
                "label": choice.code.label,
                "tuned": choice.tuned,
                "guards": choice.guards,
                **image(choice.code),
                **choice.code.launch,
                "parameters": list(map(in_slot, choice.code.launch["parameters"])),
            }
            for choice in step.choices
        ]
        for step in variant.steps
    ]
    guards = [*donation.guards, *variant.needs, *variant.strategy.guards]
    for choices, served in zip(launches, needs.of_launches) if needs else ():
        choices.insert(0, {"kind": "skip", "guards": [("not", any_needed(served))]})
    if needs and variant.strategy.carries:  # which pays only if the sums that it carries are needed
        guards.append(any_needed(needs.of_launches[-1]))
    return {
        "label": variant.label,
        "guards": guards,
        "workspace": list(workspace.slots.items()),
        "steps": fills + launches,
    }
