"""Writes the function that applies the user's score function and mask to a thread's share of a tile."""

from __future__ import annotations

from typing import Any, NamedTuple

from fusecache.codegen.scope import SUM, Code, Scope, conjunction
from fusecache.lower.pull import compute
from fusecache.lower.values import TRUE, Compute, Literal, Load, Score, Value, variable_of

from .problem import AttentionScheduler


class Scaled(NamedTuple):
    """A score as a value times a scale that a whole batch shares."""

    value: Value
    scale: Value
    is_folded: bool  # the scale goes into the softmax's exponent


def scaled(problem: AttentionScheduler[Any]) -> Scaled:
    one, shared = Literal(problem.score.dtype, (), 1.0), problem.axes.batch.variables

    def factored(value: Value) -> tuple[Value, Value]:
        scale: Value = one
        while isinstance(value, Compute) and value.op in ("mul", "div") and not value.axes <= shared:
            a, b = value.args[:: -1 if value.op == "mul" and value.args[0].axes <= shared else 1]
            if not b.axes <= shared:
                break
            scale = b if value.op == "mul" and scale == one else compute(value.op, scale, b)
            value = a
        return value, scale

    value, scale = factored(problem.score)
    if isinstance(value, Compute) and value.op in ("tanh", "tanh_approx"):  # a soft cap
        return Scaled(compute(value.op, compute("mul", *factored(value.args[0]))), scale, True)
    return Scaled(value, scale, True) if isinstance(value, Score) else Scaled(problem.score, one, False)


def write_modify(scope: Scope, problem: AttentionScheduler[Any], top: str, keys: int) -> None:
    """Declares `softmax` and `modify`, for the 16 rows from `top` on and so many keys."""
    context, score = scope.context, scaled(problem)
    context.analyse([score.value])
    scope.emit(f"fc::Softmax<{str(score.is_folded).lower()}> softmax({scope.value(score.scale).text});")
    last_row, count = context.size(problem.rows - 1, "last_row"), context.size(problem.keys, "keys")
    key, row = variable_of(problem.axes.key), variable_of(problem.axes.row)
    # Both rows have a scope of their own out here, so that what they need is worked out once and not for each tile.
    rows = [
        scope.with_axes(
            {row: scope.declare("i32", "own_m", f"fc::minimum<i32>({top} + {down} + threadIdx.x % 32 / 4, {last_row})")}
        )
        for down in (0, 8)
    ]

    def each_score(outer: Scope, root: Value, line: str) -> None:
        with outer.unrolled("u", keys // 4) as step:
            step.emit("const i32 place = first + u / 2 * 8 + u % 2 + threadIdx.x % 4 * 2;")
            reads_keys = any(key in load.axes for load in root.reached(Load))
            step.emit(f"const i32 key = {f'fc::minimum<i32>(place, {count} - 1)' if reads_keys else 'place'};")
            for half, own in enumerate(rows):
                one, slot = own.with_axes({key: "key"}, within=step), f"scores[u / 2 * 4 + u % 2 + {2 * half}]"
                one.known |= dict.fromkeys(problem.products, Code(slot))
                one.emit(line.format(slot=slot, value=one.value(root).within(SUM)))

    with scope.block(
        f"const auto modify = [&](f32 (&scores)[{keys // 2}], i32 first, bool is_partial)", trailer=";"
    ) as body:
        if not isinstance(score.value, Score):
            each_score(body, score.value, "{slot} = {value};")
        with body.block("if (is_partial)") as partial:
            is_seen = conjunction(f"place < {count}", "" if problem.visible == TRUE else "{value}")
            each_score(partial, problem.visible, f"{{slot}} = {is_seen} ? {{slot}} : fc::lowest<f32>();")
