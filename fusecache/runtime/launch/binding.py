"""Gives a value to every name that the formulas of a launch may use, such as `n`, `x.stride0` and `x.address`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.dtypes import DTYPES
from ..bundle.recipes import MAX_LEADING_DIMS, Recipes
from ..bundle.signature import Argument
from ..bundle.sizes import Sizes
from ..interop.frameworks import Allocation, contiguous_strides


class Binding(Sizes):
    """Adds every stride and alignment to the names, also those of the results that are yet to be allocated."""

    def __init__(self, recipes: Recipes, given: Sequence[Any], chosen: Mapping[str, str]) -> None:
        super().__init__(recipes, given, chosen)
        self._merged_dims: dict[str, list[tuple[int, int]]] = {}
        self.has_negative_stride = False
        for argument in self.tensors:
            dtype, shape, strides, _, misalignment = given[argument.slot]
            if misalignment % DTYPES[dtype].size:
                raise self._mismatch(argument, " at an address that is a multiple of its element size")
            self._bind_strides(argument, shape, strides, misalignment)
            if strides and min(strides) < 0:
                self.has_negative_stride = True
        self.allocations: list[Allocation] = []
        for argument in recipes.signature.results:
            if given[argument.slot] is None:
                if self.case.unused.get(argument.slot) is not True:  # guards may read it, even if it is left out
                    self._bind_shape(argument, shape := self.declared_shape(argument))
                    self._bind_strides(argument, shape, contiguous_strides(shape), 0)
                shape, is_returned = self.shape_of(argument), argument in recipes.signature.outputs
                dtype, strides = self.dtype_of(argument), contiguous_strides(shape)
                self.allocations.append(Allocation(argument.slot, shape, strides, dtype, is_returned))

    def _bind_strides(self, argument: Argument, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> None:
        names, name = self.names, argument.name
        names[f"{name}.address"] = offset
        if argument.leading:
            count = len(shape) - len(argument.dims) + 1
            merged = self._merged_dims[name] = _merge_dims(shape[:count], strides[:count])
            if len(merged) > MAX_LEADING_DIMS:
                raise self._mismatch(argument, f" with at most {MAX_LEADING_DIMS} leading dims that cannot be merged")
            names[f"{name}.folds"] = len(merged)
            strides = (merged[0][1], *strides[count:])
        elif 0 not in shape and 1 not in shape:
            names.update(zip(argument.stride_names, strides))
            return
        dense = 1
        for position in range(len(strides) - 1, -1, -1):
            size = names[argument.size_names[position]]
            # The stride of a dim of one is arbitrary, and must not keep a call from the fast variants.
            names[argument.stride_names[position]] = strides[position] if size > 1 else dense
            dense *= size

    def leading_dims(self, name: str) -> list[int]:
        """The kernel's `LeadingDims`: a count, then a size and a stride for each of `MAX_LEADING_DIMS` dims."""
        merged = self._merged_dims[name]
        padded = merged + [(1, 0)] * (MAX_LEADING_DIMS - len(merged))
        return [len(merged), *itertools.chain(*padded)]


def _merge_dims(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """Merges neighbouring dims that one stride can walk. Gives at least one size and stride, innermost first."""
    if len(shape) == 1 and shape[0] > 1:
        return [(shape[0], strides[0])]
    merged: list[tuple[int, int]] = []
    if 0 not in shape:
        for size, stride in zip(shape[::-1], strides[::-1]):
            if merged and stride == merged[-1][0] * merged[-1][1]:
                merged[-1] = (merged[-1][0] * size, merged[-1][1])
            elif size > 1:
                merged.append((size, stride))
    return merged or [(1, 0)]
