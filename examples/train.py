"""Trains the transformer of transformer.toml on a text's bytes, beside the same model in plain PyTorch.

fusecache build examples/transformer.toml specs/optimizers.toml --arch native -o train.fcb
python examples/train.py train.fcb README.md
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusecache

WIDTH, LAYERS, LEARNING_RATE, MAX_NORM = 128, 2, 2e-3, 1.0
BLOCK = [(WIDTH,), (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)]


class InPytorch:
    """The same three functions as the specs."""

    @staticmethod
    def embed(tokens: Tensor, table: Tensor, places: Tensor) -> Tensor:
        return F.embedding(tokens, table) + places

    @staticmethod
    def block(x: Tensor, norm1: Tensor, qkv: Tensor, mix: Tensor, norm2: Tensor, up: Tensor, down: Tensor) -> Tensor:
        q, k, v = F.linear(F.rms_norm(x, (WIDTH,), norm1, 1e-5), qkv).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        x = x + F.linear(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2), mix)
        return x + F.linear(F.gelu(F.linear(F.rms_norm(x, (WIDTH,), norm2, 1e-5), up)), down)

    @staticmethod
    def loss(x: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, table).float().flatten(0, 1), targets.flatten())


def loss_of(functions: Any, weights: list[Tensor], window: Tensor) -> Tensor:
    """The weights are in f32, and the model computes with copies in bf16."""
    table, places, *rest = (weight.bfloat16() for weight in weights)
    x = functions.embed(window[:, :-1], table, places)
    for first in range(0, len(rest), len(BLOCK)):
        x = functions.block(x, *rest[first : first + len(BLOCK)])
    return functions.loss(x, table, window[:, 1:])


def train(kernels: Any, text: bytes, steps: int, batch: int, length: int, device: str) -> Iterator[tuple[float, float]]:
    """Each step's loss with the kernels, and in PyTorch."""
    torch.manual_seed(0)
    shapes = [(256, WIDTH), (length, WIDTH), *BLOCK * LAYERS]
    start = [torch.randn(shape) * 0.04 if len(shape) == 2 else torch.ones(shape) for shape in shapes]
    ours, theirs = ([weight.clone().to(device).requires_grad_() for weight in start] for _ in range(2))
    optimizer = torch.optim.AdamW(theirs, LEARNING_RATE)
    moments = [[torch.zeros_like(weight) for weight in ours] for _ in range(2)]
    step, lr = torch.zeros((), device=device), torch.tensor(LEARNING_RATE, device=device)
    windows = torch.tensor(list(text), device=device).unfold(0, length + 1, 1)
    for _ in range(steps):
        window = windows[torch.randint(len(windows), (batch,))]

        loss = loss_of(kernels, ours, window)
        grads = torch.autograd.grad(loss, ours)
        with torch.no_grad():
            total = torch.stack(kernels.squared_norm.foreach(grads)).sum()
            kernels.clip_by_global_norm.foreach(grads, total, MAX_NORM)
            kernels.adamw.foreach(ours, grads, *moments, step.add_(1), lr)

        optimizer.zero_grad()
        (reference := loss_of(InPytorch, theirs, window)).backward()
        torch.nn.utils.clip_grad_norm_(theirs, MAX_NORM)
        optimizer.step()
        yield loss.item(), reference.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("training needs an NVIDIA GPU")
    losses = train(fusecache.load(options.bundle), options.text.read_bytes(), options.steps, 16, 128, "cuda")
    print("step  fusecache  PyTorch")
    for step, (ours, theirs) in enumerate(losses, 1):
        if step % 20 == 0 or step == 1:
            print(f"{step:4}  {ours:9.4f}  {theirs:7.4f}")


if __name__ == "__main__":
    main()
