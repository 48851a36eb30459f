"""What a matrix product's own launch can still do, where its result must go through memory."""

from __future__ import annotations

from collections import defaultdict

from fusecache.ir import graph
from fusecache.ir.dag import postorder
from fusecache.ir.graph import Node
from fusecache.ir.program import Program


def roundings_after_products(program: Program) -> dict[Node, Node]:
    """For each product whose every use leads to one cast to 16 bits, that cast. It takes half the memory."""
    nodes, roots = postorder(program.roots()), set(program.roots())
    order = {node: position for position, node in enumerate(nodes)}
    users: defaultdict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        for arg in node.args:
            users[arg].add(node)

    def rounding_after(product: Node) -> Node | None:
        front = {product}
        while len(front) > 1 or graph.storage_dtype(first := next(iter(front))).size != 2:
            front.remove(first := min(front, key=order.__getitem__))
            if first in roots or not all(isinstance(user, graph.Elementwise) for user in users[first]):
                return None
            front |= users[first]
        return first

    found = {node: rounding_after(node) for node in nodes if isinstance(node, graph.Product) and node.shape}
    return {node: rounding for node, rounding in found.items() if rounding}
