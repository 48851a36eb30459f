"""Rules for products whose operands are unpacked, gathered or computed, and for those of bytes and of groups."""

import math
import re

from fusecache.ir.expr import ONE, lift

from .builder import listed, need, spelled
from .products import epilogue
from .rules import rule

_DTYPES = ["bf16"] * 6 + ["f16"] * 5 + ["f32"]
_FP8 = ["f8e4m3", "f8e4m3", "f8e5m2"]
_WORD_BITS = {"u8": 8, "i8": 8, "i16": 16, "i32": 32}
# Mostly what the fast code needs: `stream` takes few rows, and every scheduler whole vectors.
_ROWS = [1, 5, 8, 8, 13, 16, 24, 40, 72, 136]
_COLUMNS = [16, 32, 32, 64, 64, 80, 96, 144, 1, 13]
_DEPTHS = [16, 32, 64, 64, 128, 128, 144, 256, 272, 528, 1, 37]
_MOST_TERMS = 3_000_000
_STEPS = ["{} * 0.5", "{} + 1", "3 - {}", "{} * 0.1", "-{}", "{}.abs()", "{}.relu()", "{}.clamp(-2, 3)", "{} / 3"]
_STEPS += ["{}.half().float()", "{}.bfloat16()", "{}.float()"]


def _dims(b, *choices):
    dims = [b.new_dim(b.pick(sizes)) for sizes in choices]
    need(math.prod(b.concrete(dims)) < _MOST_TERMS)
    return dims


def _at(shape, dim, size):
    return (*shape[:dim], size, *shape[dim:][1:])


def _input(b, shape, dtype, data=""):
    variable = b.new_input(shape, dtype)
    b.inputs[-1] = b.inputs[-1]._replace(data=data)
    return variable.name


def _fields(b, shape, dim, word, bits, count):
    """Integers of `shape`, but for `count` times as many along `dim`, which counts from the end."""
    words, mask, width = _input(b, shape, word, "bits"), 2**bits - 1, _WORD_BITS[word]
    if width < 32 and b.chance(0.2):
        words, word, width = f"{words}.int()", "i32", 32
    sign = b.pick(["", "", "", "", "shift", "xor", "where"]) if bits < width else ""

    def field(source, shift):
        if sign == "shift":
            return f"(({source} << ({width - bits} - {shift})) >> {width - bits})"
        is_top = isinstance(shift, int) and shift + bits == width and (word == "u8" or b.chance(0.2))
        shifted = f"({source} >> {shift})" if shift else source
        return shifted if is_top or bits == width else f"({shifted} & {mask})"

    shifts = [bits * place for place in range(count)]
    shifts = b.pick([shifts, shifts, shifts[::-1], shifts[::2] + shifts[1::2]])
    in_halves = b.chance(0.25)
    if count <= 4 and b.chance(0.6):
        parts = ", ".join(field(words, shift) for shift in shifts)
        text = (
            f"torch.cat([{parts}], {dim})" if in_halves else f"torch.stack([{parts}], {dim}).flatten({dim - 1}, {dim})"
        )
    else:
        dtype = b.pick([f", dtype={spelled(word)}"] * 3 + [""] * (sign != "shift"))
        is_range = shifts == sorted(shifts) and b.chance(0.7)
        amounts = f"torch.arange(0, {bits * count}, {bits}{dtype})" if is_range else f"torch.tensor({shifts}{dtype})"
        new = dim - in_halves
        text = field(f"{words}.unsqueeze({new})", f"{amounts}.view({count}{', 1' * (-1 - new)})")
        text += f".flatten({dim - 1}, {dim})"
    half = 2 ** (bits - 1)
    signed = {
        "xor": f"(({text} ^ {half}) - {half})",
        "where": f"torch.where({text} >= {half}, {text} - {mask} - 1, {text})",
    }
    return signed.get(sign, text)


def _looked_up(b, codes, bits, dtype):
    """The table may be too short, and signed codes count from its end."""
    entries = b.pick([2**bits] * 3 + [2**bits - 1, 2**bits + 3])
    if entries <= 20 and b.chance(0.5):
        values = [b.pick([0.0, -0.0, 0.5, -1.5, 0.3, 6.0, -0.07]) * (1 + place) for place in range(entries)]
        return f"torch.tensor({values})[{codes}.long()]"
    return f"{b.new_input((b.new_dim(entries),), b.pick([dtype, 'f32']))}[{codes}.{b.pick(['long', 'int'])}()]"


def _by_group(b, text, operator, other, dim, groups, length):
    """Combines each run of `length` along `dim` with one element of `other`."""
    form, k = b.pick(["view"] * 3 + ["repeat", "divide", "index"]), groups * length
    if form == "view":
        runs = f"{text}.unflatten({dim}, {listed([groups, length])})"
        return f"({runs} {operator} {other}.unsqueeze({dim})).flatten({dim - 1}, {dim})"
    if form == "repeat":
        return f"({text} {operator} {other}.repeat_interleave({length}, {dim}))"
    index = b.index((k,), groups) if form == "index" else f"torch.arange({k}) // {length.grouped()}"
    return f"({text} {operator} {other}[..., {index}{', :' * (-1 - dim)}])"


def _chain(b, text, shape, dtype, most=3):
    """Pointwise steps, and then a cast."""
    for _ in range(b.between(0, most)):
        if b.chance(0.5):
            text = f"({b.pick(_STEPS).format(text)})"
            continue
        own = [dim if b.chance(0.5) else ONE for dim in shape]
        if b.chance(0.2):
            text = f"torch.where({b.new_input(own, 'bool')}, {text}, {b.pick(['0.0', '-0.0', '1.5'])})"
        else:
            text = f"({text} {b.pick('**+-')} {b.new_input(own, b.pick([dtype, dtype, 'f32']))})"
    return f"{text}.to({spelled(dtype)})"


def _quantized(b, lead, dtype):
    """The text of a weight `[*lead, k, n]`, and its K and N."""
    word = b.pick(["u8", "u8", "i32", "i32", "i8", "i16"])
    bits = b.pick([1, 2, 3, 4, 4, 4, 4, 8])
    count = _WORD_BITS[word] // bits
    count = 1 << count.bit_length() - 1 if b.chance(0.7) else count
    k_dim, packs_k = b.pick([-1, -2]), b.chance(0.7)
    n_dim, length, columns = -3 - k_dim, b.pick([16, 32, 32, 64, 128, 128, 8, 6]), b.pick(_COLUMNS)
    groups = b.new_dim(b.pick([1, 2, 3, 4, 5]))
    run = b.count(-(-length // count) if packs_k else length)
    across = b.new_dim(columns if packs_k else -(-columns // count))
    length, n = (run * count, across) if packs_k else (run, across * count)

    def stored(k, n):
        return (*lead, *((n, k) if k_dim == -1 else (k, n)))

    text = _fields(b, stored(groups * run, across), k_dim if packs_k else n_dim, word, bits, count)
    if b.chance(0.25):
        text = _looked_up(b, text, bits, dtype)
    else:
        casts_first = b.chance(0.5)
        text = f"{text}.to({spelled(b.pick([dtype, dtype, 'f32']))})" if casts_first else text
        zero = b.pick(["", "constant", "constant", "groups", "packed"])
        if zero == "constant":
            text = f"({text} {b.pick('--+')} {b.pick([2 ** (bits - 1) - (bits == 8), 1, 120, 7.5])})"
        elif zero == "packed" and not packs_k:
            zeros = _fields(b, stored(groups, across), n_dim, word, bits, count)
            text = _by_group(b, text, "-", zeros, k_dim, groups, length)
        elif zero:
            zeros = b.new_input(stored(groups, n), b.pick([dtype, "u8", "i8", "i32"]))
            text = _by_group(b, text, "-", zeros, k_dim, groups, length)
    for operator in b.pick(["*", "*", "*", "*+", ""]):
        scale = b.new_input(stored(groups, n), b.pick([dtype, dtype, "f32"]))
        text = _by_group(b, text, operator, scale, k_dim, groups, length)
    text = _chain(b, text, stored(groups * length, n), dtype, most=b.pick([0, 0, 2]))
    return f"{text}.mT" if k_dim == -1 else text, groups * length, n


def _moved(b, shape, dtype):
    """A matrix that is plain, transposed, gathered, padded, sliced or expanded."""
    if b.chance(0.12):
        return f"{_moved(b, (*shape[:-2], shape[-1], shape[-2]), dtype)}.mT"
    form, dim = b.pick(["plain"] * 8 + ["gather"] * 4 + ["pad", "pad", "slice", "expand"]), b.pick([-2, -2, -1])
    if form == "gather":
        dim = b.pick([-2, -2, -2, -1, -len(shape)])
        source = b.new_input(_at(shape, dim, b.new_dim(b.pick([3, 8, 24]))), dtype)
        return f"{source}[{':, ' * (len(shape) + dim)}{b.index((shape[dim],), source.shape[dim])}]"
    before, after = b.count(0, 1, 8, 16), b.pick([0, 3, 8, 16])
    # Padding rounds an f8e5m2 operand again, and so saturates its infinities.
    if form == "pad" and dtype != "f8e5m2" and b.value(shape[dim] - before) > after:
        source = b.new_input(_at(shape, dim, shape[dim] - before - after), dtype)
        return f"F.pad({source}, {listed([0, 0] * (-1 - dim) + [before, after])}, value={b.pick([0, 0, 0, 1.5])})"
    if form == "slice":
        return (
            f"{b.new_input(_at(shape, dim, shape[dim] + before + after), dtype)}.narrow({dim}, {before}, {shape[dim]})"
        )
    if form == "expand" and not shape[dim].variables:
        return f"{b.new_input(_at(shape, dim, ONE), dtype)}.expand({listed(shape)})"
    return b.shaped(shape, dtype).name


def _rows(b, shape, dtype):
    text = _moved(b, shape, dtype)
    return _chain(b, text, shape, dtype) if b.chance(0.2) else text


def _matrix(b, lead, k, n, dtype):
    """`[*lead, k, n]`, most often contiguous along K."""
    return f"{_moved(b, (*lead, n, k), dtype)}.mT"


def _weight(b, lead, dtype):
    """As `_quantized` gives it."""
    if b.chance(0.65):
        return _quantized(b, lead, dtype)
    k, n = _dims(b, _DEPTHS, _COLUMNS)
    source = b.pick([dtype, dtype, "i8", *_FP8])
    return _chain(b, f"{_matrix(b, lead, k, n, source)}.to({spelled(dtype)})", (k, n), dtype, most=2), k, n


def _finish(b, text, shape, k):
    need(math.prod(b.concrete((*shape, k))) < _MOST_TERMS)
    b.let(text, shape)
    epilogue(b)


@rule("prologue", "dequantized dequantized_left padded_weight chosen_experts")
def computed_operand(b, name):
    dtype, m = b.pick(_DTYPES), b.new_dim(b.pick(_ROWS))
    lead = _dims(b, [2, 3]) if name == "chosen_experts" else []
    weight, k, n = _weight(b, lead, dtype)
    batch = _dims(b, [1, 2, 3]) if lead or b.chance(0.15) else []
    if lead:
        weight = f"{weight}[{b.index(batch, lead[0])}]"
    if name == "padded_weight":
        margins = [b.count(0, 0, 8, 32, 3) for _ in range(4)]
        weight, k, n = f"F.pad({weight}, {listed(margins)})", k + sum(margins[2:]), n + sum(margins[:2])
    rows = _rows(b, (*batch, m, k), dtype)
    if name == "dequantized_left":
        _finish(b, f"{weight}.mT @ {rows}.mT", (*batch, n, m), k)
    else:
        _finish(b, f"{rows} @ {weight}", (*batch, m, n), k)


@rule("prologue", "siblings gated_weights")
def products_of_one_input(b, name):
    dtype, m = b.pick(_DTYPES), b.new_dim(b.pick(_ROWS[:-1]))
    first = len(b.inputs)
    weight, k, n = _weight(b, [], dtype) if b.chance(0.6) else (None, *_dims(b, _DEPTHS, _COLUMNS))
    sources = [one for one in b.inputs[first:] if one.tensor and one.limit is None]
    need(math.prod(b.concrete((m, k, n))) < _MOST_TERMS // 2)
    rows = b.let(_rows(b, (m, k), dtype), (m, k))
    b.used.append(rows.name)

    def another(columns):
        if weight is None:
            return _matrix(b, [], k, columns, dtype)
        twins = {one.name: _input(b, one.tensor.shape, one.tensor.dtype, one.data) for one in sources}
        return re.sub(r"\bx\d+\b", lambda match: twins.get(match[0], match[0]), weight)

    if name == "gated_weights":
        _finish(b, f"F.silu({rows} @ {weight or another(n)}) * ({rows} @ {another(n)})", (m, n), k)
        return
    for number in range(b.pick([2, 2, 3])):
        columns = b.new_dim(b.pick(_COLUMNS)) if number and not weight and b.chance(0.6) else n
        b.let(f"{rows} @ {weight if weight and not number else another(columns)}", (m, columns))
        if b.chance(0.4):
            epilogue(b)


def _bytes(b, shape, dtype):
    """Read as they are, or quantised on the way."""
    if b.chance(0.85):
        return _moved(b, shape, dtype)
    return f"({b.new_input(shape, 'bf16')} * 9).nan_to_num().clamp(-100, 100).to({spelled(dtype)})"


@rule("prologue", "_int_mm")
def int_mm(b, name):
    m, k, n = _dims(b, _ROWS, _DEPTHS, _COLUMNS)
    if b.chance(0.3):
        right, k = f"{_fields(b, (n, k), -1, b.pick(['u8', 'i8']), 4, 2)}.to(torch.int8)", 2 * k
    else:
        right = _bytes(b, (n, k), "i8")
    _finish(b, f"torch._int_mm({_bytes(b, (m, k), 'i8')}, {right}.T)", (m, n), k)


def _out_dtype(b):
    return f"out_dtype={spelled(b.pick(['bf16', 'bf16', 'f16', 'f32', 'f8e4m3']))}"


@rule("prologue", "_scaled_mm")
def scaled_mm(b, name):
    m, k, n = _dims(b, _ROWS, _DEPTHS, [*_COLUMNS, 256, 272])

    def scale(side):
        blocks = (k + 127) // 128
        return b.pick([(ONE, ONE), (side, ONE), (side, ONE), (side, blocks), ((side + 127) // 128, blocks)])

    operands = f"{_bytes(b, (m, k), b.pick(_FP8))}, {_bytes(b, (n, k), b.pick(_FP8))}.T"
    left = b.new_input(scale(m) if b.chance(0.9) else (), "f32")
    right = f"{b.new_input(scale(n), 'f32')}.T" if b.chance(0.5) else b.new_input(scale(n)[::-1], "f32")
    bias = f", bias={b.new_input((n,), b.pick(['bf16', 'f32']))}" * b.chance(0.3)
    _finish(b, f"torch._scaled_mm({operands}, {left}, {right}{bias}, {_out_dtype(b)})", (m, n), k)


def _offsets(b, groups, length):
    ends = b.new_input((groups,), "i32", lift(length) + 1, strays=b.chance(0.2))
    b.inputs[-1] = b.inputs[-1]._replace(data="ends")
    return f"offs={ends}"


@rule("prologue", "grouped_mm _grouped_mm")
def grouped_mm(b, name):
    dtype, (groups, m) = b.pick(_DTYPES), _dims(b, [1, 2, 3, 5], _ROWS)
    ranks, call = b.pick([(2, 3)] * 5 + [(3, 2), (2, 2), (3, 3)]), f"{'torch' if name[0] == '_' else 'F'}.{name}"
    lead = [[groups] * (rank - 2) for rank in ranks]
    if b.chance(0.4):
        right, k, n = _weight(b, lead[1], dtype)
    else:
        k, n = _dims(b, _DEPTHS, _COLUMNS)
        right = _matrix(b, lead[1], k, n, dtype)
    split = {(2, 3): m, (3, 2): n, (2, 2): k}.get(ranks)
    offsets = "" if split is None else f", {_offsets(b, groups, split)}"
    left = _rows(b, (*lead[0], m, k), dtype)
    text = f"{call}({left}, {right}{offsets})"
    if ranks == (2, 3) and b.chance(0.2):
        text = f"F.silu({text}) * {call}({left}, {_matrix(b, [groups], k, n, dtype)}{offsets})"
    _finish(b, text, (groups, m, n) if ranks[0] == ranks[1] else (m, n), k)


@rule("prologue", "_scaled_grouped_mm")
def scaled_grouped_mm(b, name):
    groups, m, k, n = _dims(b, [1, 2, 3, 5], _ROWS, _DEPTHS, _COLUMNS)
    rows = (m,) if b.chance(0.8) else (groups, m)
    operands = f"{_bytes(b, (*rows, k), b.pick(_FP8))}, {_bytes(b, (groups, n, k), b.pick(_FP8))}.mT"
    scales = f"{b.new_input(rows, 'f32')}, {b.new_input((groups, n), 'f32')}"
    offsets = f", {_offsets(b, groups, m)}" if len(rows) == 1 else ""
    _finish(b, f"torch._scaled_grouped_mm({operands}, {scales}{offsets}, {_out_dtype(b)})", (*rows, n), k)
