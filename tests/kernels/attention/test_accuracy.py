"""The error against float64, beside that of plain PyTorch in the same dtype. Neither side uses our reference."""

import pytest
import torch

from fusecache.compiler.planning.planner import plan_kernel
from fusecache.verify.in_memory import in_memory
from tests.support import DEVICE

from .support import ARCH, LIBRARY, attention_spec

MASKED = """
mask = create_block_mask(lambda a, head, i, j: j < lengths[a] - i, b, h, m, n)
y = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)"""
LONG = [(1, 131072), (130, 131072), (2000, 4099)]


def kernel_for(spec):
    return in_memory([plan_kernel(spec, **({"arch": ARCH} if ARCH else {}))], ARCH)[spec.name]


def plain(q, k, v, visible):
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).nan_to_num(0.0) @ v


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_error_is_at_most_twice_that_of_plain_pytorch(dtype):
    name = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}[dtype]
    kernel = kernel_for(attention_spec(MASKED, ["lengths: i32[b]"], 64, dtype=name))
    torch.manual_seed(0)
    for m, n in [(0, 5), (3, 0), (1, 1), (2, 700), (70, 200), *LONG * (DEVICE == "cuda")]:
        q, k, v = (torch.randn(2, heads, rows, 64, device=DEVICE).to(dtype) for heads, rows in ((2, m), (1, n), (1, n)))
        lengths = torch.tensor([n, n // 50], dtype=torch.int32, device=DEVICE)
        visible = torch.arange(n, device=DEVICE) < (lengths[:, None] - torch.arange(m, device=DEVICE))[:, None, :, None]
        exact, theirs = plain(q.double(), k.double(), v.double(), visible), plain(q, k, v, visible)
        k[1, :, n // 50 :] = v[1, :, n // 50 :] = torch.nan
        ours = kernel(q, k, v, lengths)
        for batch in range(2):
            error, allowed = ((one[batch] - exact[batch]).norm() for one in (ours, theirs))
            assert error <= 2 * allowed, (m, n, batch)


@pytest.mark.gpu
def test_a_graph_replays_while_lengths_change():
    kernel = kernel_for(LIBRARY["paged_attention"])
    q, keys, values = (
        torch.randn(shape, device="cuda").bfloat16() for shape in ((3, 1, 8, 128), *[(600, 16, 2, 128)] * 2)
    )
    table, lengths = torch.randperm(600, device="cuda").int().view(3, 200), torch.zeros(3, device="cuda").int()
    kernel(q, keys, values, table, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kernel(q, keys, values, table, lengths)
    k, v = (one[table].flatten(1, 2).transpose(1, 2).repeat_interleave(4, 1).double() for one in (keys, values))
    for now in ([3200, 1, 0], [17, 2049, 640]):
        lengths.copy_(torch.tensor(now))
        graph.replay()
        visible = torch.arange(3200, device="cuda") < lengths[:, None, None, None]
        expected = plain(q.transpose(1, 2).double(), k, v, visible).transpose(1, 2)
        torch.testing.assert_close(y.double(), expected, atol=5e-3, rtol=1e-2)
