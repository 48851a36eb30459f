"""Times forward and backward passes beside PyTorch, and prints a line of JSON for each figure.

python benchmarks/training.py [NAME ...] [--compile] > dist/training.jsonl
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusecache
from fusecache.bench.timing import Replay
from fusecache.compiler.planning.sizes import tuning_sizes
from fusecache.frontend import KernelSpec, load_specs
from fusecache.verify.pytorch.eager import traced
from fusecache.verify.samples import draw_inputs

ROOT = Path(__file__).parents[1]
SPECS = ROOT / "benchmarks/training"
FROZEN = ("cos", "sin")
_TWIN = "derived_"
_BERT_LAYER = [(768, 768)] * 4 + [(768, 3072)] * 2 + [(768,)] * 9 + [(3072,)]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_ROUNDS, _CALLS = 3, 4
_WIDE_NORMS = ("rmsnorm_backward", "layernorm_backward")
_WIDTHS, _ELEMENTS = (11008, 12288, 14336, 16384, 28672, 65536), 2**27


def microseconds(call: Callable[[], Any]) -> float:
    def dropping_result() -> None:
        call()

    torch.cuda.empty_cache()  # a capture cannot free what the allocator has cached
    replay = Replay([dropping_result] * _CALLS, rests=True)
    return round(statistics.median(replay.microseconds() for _ in range(_ROUNDS)), 1)


class Passes:
    def __init__(self, spec: KernelSpec, sizes: dict[str, int], device: str = "cuda") -> None:
        self.inputs = draw_inputs(spec, spec.cases[0], sizes, device)
        self._wanted = [name for name, one in self.inputs.items() if one.is_floating_point() and name not in FROZEN]
        self.eager = traced(spec, spec.cases[0], sizes, self._leaves())
        with torch.no_grad():
            self._seeds = [torch.randn_like(one) for one in self.eager(*self.inputs.values())]

    def _leaves(self) -> dict[str, torch.Tensor]:
        """New ones each time, since a leaf remembers the stream that it was first used on."""
        return {name: one.detach().requires_grad_(name in self._wanted) for name, one in self.inputs.items()}

    def forward(self, function: Callable[..., Any]) -> Any:
        return function(*self._leaves().values())

    def both(self, function: Callable[..., Any]) -> Sequence[torch.Tensor]:
        leaves = self._leaves()
        return torch.autograd.grad(function(*leaves.values()), [leaves[name] for name in self._wanted], self._seeds)

    def difference(self, function: Callable[..., Any]) -> float:
        return _distance(self.both(function), self.both(self.eager))

    def figures(self, function: Callable[..., Any]) -> dict[str, float]:
        self.both(function)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.both(function)
        peak = torch.cuda.max_memory_allocated() - before
        forward, both = (microseconds(functools.partial(one, function)) for one in (self.forward, self.both))
        return {"forward": forward, "both": both, "gib": round(peak / 2**30, 2)}


def of_kernel(spec: KernelSpec, kernels: fusecache.Library, compiles: bool) -> dict[str, Any]:
    passes = Passes(spec, tuning_sizes(spec, spec.cases[0])[0])
    functions = {"fusecache": kernels[spec.name], "eager": passes.eager}
    if spec.name.startswith(_TWIN):
        functions["written"] = kernels[spec.name.removeprefix(_TWIN)]
    elif compiles:
        torch.compiler.reset()
        functions["compile"] = torch.compile(passes.eager, dynamic=False, fullgraph=True)
    figures = {name: passes.figures(function) for name, function in functions.items()}
    return {"kernel": spec.name, "difference": passes.difference(kernels[spec.name]), **figures}


def of_adamw(kernels: fusecache.Library) -> dict[str, Any]:
    """Over the 192 f32 tensors of BERT base's layers."""
    params, grads, *moments = ([torch.rand(shape, device="cuda") for shape in _BERT_LAYER * 12] for _ in range(4))
    step, lr = torch.ones((), device="cuda"), torch.tensor(1e-3, device="cuda")
    for param, grad in zip(params, grads):
        param.grad = grad
    theirs = torch.optim.AdamW(params, lr, fused=True, capturable=True).step
    ours = functools.partial(kernels.adamw.foreach, params, grads, *moments, step, lr)
    return {"kernel": "adamw", "fusecache": microseconds(ours), "fused": microseconds(theirs)}


def of_wide_rows(kernel: fusecache.Kernel) -> dict[str, Any]:
    """A norm's written backward at each width, beside a copy of as many bytes."""
    row: dict[str, Any] = {"kernel": kernel.__name__}
    for width in _WIDTHS:
        grad_y, x, spare = torch.randn(3, _ELEMENTS // width, width, dtype=torch.bfloat16, device="cuda")
        leaves = [one.float().requires_grad_() for one in (x, x[0])]
        norm = torch.rms_norm if "rms" in kernel.__name__ else torch.layer_norm
        wanted = torch.autograd.grad(norm(leaves[0], (width,), leaves[1], eps=1e-5), leaves, grad_y.float())
        call = functools.partial(kernel, grad_y, x, x[0], 1e-5)
        ours, copy = microseconds(call), 1.5 * microseconds(functools.partial(spare.copy_, x))
        row[str(width)] = {"fusecache": ours, "copy": round(copy, 1), "difference": _distance(call(), wanted)}
    return row


def _distance(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    """The largest of the relative distances. `fusecache check` is the exact test."""
    return round(max(float(torch.dist(a.float(), b.float()) / b.float().norm()) for a, b in zip(ours, theirs)), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="adamw, rmsnorm_backward, layernorm_backward, or a kernel of benchmarks/training/",
    )
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    options, specs = parser.parse_args(), {spec.name: spec for spec in load_specs(SPECS)}
    names = options.names or [*specs, "adamw", *_WIDE_NORMS]
    with tempfile.TemporaryDirectory() as folder, sdpa_kernel(_CUDNN_FIRST, set_priority=True):
        paths, only = [ROOT / "specs", SPECS], names.copy()
        only += [name.removeprefix(_TWIN) for name in names if name.startswith(_TWIN)]
        kernels = fusecache.load(fusecache.build(paths, "native", Path(folder, "training.fcb"), only=only))
        for name in names:
            if name in specs:
                row = of_kernel(specs[name], kernels, options.compile)
            else:
                row = of_adamw(kernels) if name == "adamw" else of_wide_rows(kernels[name])
            print(json.dumps(row), flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
