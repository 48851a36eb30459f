"""How the dims of an attention node map to the axes of its loops."""

from __future__ import annotations

from fusecache.ir.attention import Attention
from fusecache.ir.expr import ONE, Expr, delinearize, product

from .collective import along
from .values import AttentionAxes


def axes_of(node: Attention, key: str = "key") -> AttentionAxes:
    q, k, v = (operand.shape for operand in node.operands)
    extents = product(k[:-2]) * (node.parts or ONE), q[-2] * node.group, k[-2], k[-1], v[-1]
    return AttentionAxes(*map(along, ("batch", "m", key, "depth", "n"), extents))


def places_in(node: Attention, axes: AttentionAxes) -> tuple[tuple[Expr, ...], tuple[Expr, ...], tuple[Expr, ...]]:
    """The part if it has any, the query's index without its last dim, and the keys' without their last two."""
    *shared, part = delinearize(axes.batch, (*node.args[1].shape[:-2], node.parts or ONE))
    query, member = delinearize(axes.row, (node.shape[-2], node.group))
    return (part,) * (node.parts is not None), (*shared[:-1], shared[-1] * node.group + member, query), tuple(shared)
