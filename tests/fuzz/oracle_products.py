"""Products of bytes and of groups in float64. PyTorch's own take few layouts, and leave some rows unwritten."""

import torch


def _group_of(offs, length):
    """For each position. It is `len(offs)` after the last group."""
    return (torch.arange(length)[:, None] >= offs.values().cummax(0).values).sum(1)


def _grouped(a, b, offs):
    if offs is None:
        return a @ b
    if a.ndim == 3:
        return _grouped(b.mT, a.mT, offs).mT
    groups = _group_of(offs, a.shape[b.ndim == 2])
    if b.ndim == 2:
        return torch.stack([a[:, groups == group] @ b[groups == group] for group in range(len(offs))])
    result = a.new_zeros(len(a), b.shape[-1])
    for group, matrix in enumerate(b):
        result[groups == group] = a[groups == group] @ matrix
    return result


def _scaled(operand, scale):
    """A scale is for a whole dim, for each element of it, or for each 128."""
    for dim, count in enumerate(scale.shape):
        if count not in (1, operand.shape[dim]):
            scale = scale.index_select(dim, torch.arange(operand.shape[dim]) // 128)
    return operand * scale


def different(shadow, rounded):
    def operand(one):
        """An infinity that is read from memory stays one."""
        return one.values().where(one.values().isinf(), rounded(one.values(), one.dtype))

    def result(values, dtype):
        return shadow(rounded(values, dtype) if dtype.itemsize == 1 else values, dtype)

    def int_mm(a, b):
        return shadow((a.values().long() @ b.values().long()).int(), torch.int32)

    def scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype):
        product = _scaled(operand(a), scale_a.values()) @ _scaled(operand(b), scale_b.values())
        return result(product if bias is None else product + bias.values(), out_dtype)

    def grouped_mm(a, b, offs=None):
        return shadow(_grouped(operand(a), operand(b), offs), a.dtype)

    def scaled_grouped_mm(a, b, scale_a, scale_b, offs=None, *, out_dtype):
        columns = scale_b.values()
        columns = columns[:, None] if offs is None else columns[_group_of(offs, len(a)).clamp(max=len(offs) - 1)]
        return result(_grouped(operand(a), operand(b), offs) * scale_a.values()[..., None] * columns, out_dtype)

    own = {"_int_mm": int_mm, "_scaled_mm": scaled_mm, "_scaled_grouped_mm": scaled_grouped_mm}
    return own | dict.fromkeys(("grouped_mm", "_grouped_mm"), grouped_mm)
