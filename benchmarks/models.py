"""Times whole models with random weights beside PyTorch, and prints a line of JSON for each figure.

python benchmarks/models.py [NAME ...] [--compile] > dist/models.jsonl
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from model_specs import MODELS, without_weights
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fusecache
from fusecache.capturing.causal import WithCache

ALLOWED_ERROR_RATIO = 1.25  # of the error against f32, to that of eager bf16
_ROUNDS, _SECONDS_A_ROUND = 5, 0.06
_LARGE_MODULE = 10**8  # parameters
_NEW_LENGTHS = range(301, 2000, 97)
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# For a name that has no mask function, transformers passes no mask: PyTorch's best case.
AttentionInterface.register("unmasked", sdpa_attention_forward)


class Workload(NamedTuple):
    model: str
    label: str
    batch: int
    tokens: int = 0
    slots: int = 0  # of the cache, which the tokens end
    target: float | None = None  # microseconds on an H100 80GB HBM3


WORKLOADS = [
    Workload("llama_1b", "Llama 3.2 1B, one token, 1,024 in the cache", 1, 1, 1024, 1100),
    Workload("llama_1b", "Llama 3.2 1B, a prompt of 2,048", 1, 2048, 2048, 7700),
    Workload("llama_8b", "Llama 3.1 8B, one token, 1,024 in the cache", 1, 1, 1024, 5400),
    Workload("llama_8b_int4", "Llama 3.1 8B with int4 weights, one token, 1,024 in the cache", 1, 1, 1024),
    Workload("qwen3_moe", "Qwen3 30B-A3B, one token, 1,024 in the cache", 1, 1, 1024),
    Workload("bert", "BERT base, 1 x 128", 1, 128, target=460),
    Workload("bert", "BERT base, 64 x 128", 64, 128, target=3100),
    Workload("vit", "ViT base, 32 images", 32, target=2900),
]


def microseconds(call: Callable[[], Any]) -> float:
    """The wall time of calls in a loop."""

    def each(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    each(1)
    count = max(round(_SECONDS_A_ROUND / each(2)), 2)
    return round(1e6 * statistics.median(each(count) for _ in range(_ROUNDS)), 1)


def graph_of(call: Callable[[], Any]) -> Callable[[], None]:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def _first(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result[0]


class Timed:
    def __init__(self, name: str, folder: Path) -> None:
        """Captures and builds, with no GPU."""
        self.name, self.module, self.bundle = name, without_weights(name), folder / f"{name}.fcb"
        self.workloads = [workload for workload in WORKLOADS if workload.model == name]
        self.peer = WithCache(self.module, all_logits=False) if self.workloads[0].slots else self.module
        self.compiled: Callable[..., Any] | None = None
        self.spec = fusecache.capture(self.module, name=name, output=folder, overwrite=True)
        fusecache.build(self.spec, "90_real", self.bundle)
        self.module.set_attn_implementation("unmasked")

    def draw_weights(self) -> None:
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if name not in self.module.state_dict():
                tensor.data = tensor.data.cuda()
                continue
            tensor.data = torch.empty_like(tensor, device="cuda")
            if not tensor.is_floating_point():
                tensor.data.random_(256)
            elif name.endswith("scale"):
                tensor.data.uniform_(0.002, 0.006)
            else:
                tensor.data.normal_("norm" in name.lower() and name.endswith("weight"), 0.02)

    def inputs(self, workload: Workload, model: fusecache.Model) -> dict[str, torch.Tensor]:
        sizes = {"batch": workload.batch, "tokens": workload.tokens, "slots": workload.slots}
        made = {}
        for argument in model.signature.inputs:
            shape = model.shape_of(argument.name, **sizes)
            if argument.dtype == "bf16":
                made[argument.name] = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            elif argument.name == "positions":
                made[argument.name] = torch.arange(workload.slots - workload.tokens, workload.slots).cuda()[None]
            else:
                low, high = (
                    (1, 2) if argument.name == "attention_mask" else (0, 2 if "type" in argument.name else 30000)
                )
                made[argument.name] = torch.randint(low, high, shape, device="cuda")
        return made

    def in_pytorch(self, inputs: dict[str, torch.Tensor], compiled: bool = False) -> Callable[[], torch.Tensor]:
        own = {name: [layer.clone() for layer in one] if one.ndim == 5 else one for name, one in inputs.items()}
        if compiled and self.compiled is None:
            self.compiled = torch.compile(self.peer, dynamic=False)
        return lambda: _first((self.compiled if compiled else self.peer)(**own))

    @contextlib.contextmanager
    def _in_f32(self) -> Iterator[None]:
        """A large module is widened only while it runs, since all of a model's experts in f32 would not fit."""

        def cast(module: torch.nn.Module, dtype: torch.dtype) -> None:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)

        with contextlib.ExitStack() as hooks:
            for module in self.module.modules():
                if sum(parameter.numel() for parameter in module.parameters(recurse=False)) < _LARGE_MODULE:
                    cast(module, torch.float32)
                    hooks.callback(cast, module, torch.bfloat16)
                    continue
                hooks.enter_context(module.register_forward_pre_hook(lambda one, *_: cast(one, torch.float32)))
                hooks.enter_context(module.register_forward_hook(lambda one, *_: cast(one, torch.bfloat16)))
            yield

    def rows(self, compiles: bool) -> Iterator[dict[str, Any]]:
        inputs = [self.inputs(workload, fusecache.load(self.bundle)[self.name]) for workload in self.workloads]
        with self._in_f32():
            widened = [
                {name: one.float() if one.is_floating_point() else one for name, one in own.items()} for own in inputs
            ]
            exact = [self.in_pytorch(own)() for own in widened]
        del widened
        gc.collect()  # else the garbage of capturing sets off a full collection inside the time
        torch.cuda.synchronize()
        start = time.perf_counter()
        bound = fusecache.load(self.bundle)[self.name].bind(self.module.state_dict())
        _first(bound(**inputs[0])).flatten()[0].item()
        yield {"model": self.name, "seconds_to_first_result": round(time.perf_counter() - start, 3)}
        for workload, own, expected in zip(self.workloads, inputs, exact):
            yield self._row(workload, bound, own, expected, compiles)
        if self.workloads[0].slots:
            yield {"model": self.name, "more_ms_for_a_new_length": self._new_lengths(bound)}

    def _row(self, workload: Workload, bound: Any, inputs: Any, exact: torch.Tensor, compiles: bool) -> dict[str, Any]:
        eager = self.in_pytorch(inputs)
        ours, theirs = (
            float((one.float() - exact).norm() / exact.norm()) for one in (_first(bound(**inputs)), eager())
        )
        row = workload._asdict() | {"error": ours, "eager_error": theirs, "launches": len(bound.launches(**inputs))}
        row["is_right"] = ours <= ALLOWED_ERROR_RATIO * theirs
        row["fusecache"] = microseconds(lambda: bound(**inputs))
        row["fusecache_graph"] = microseconds(graph_of(lambda: bound(**inputs)))
        row["eager"], row["eager_graph"] = microseconds(eager), microseconds(graph_of(eager))
        if compiles:
            row["compile_graph"] = microseconds(graph_of(self.in_pytorch(inputs, compiled=True)))
        return row

    def _new_lengths(self, bound: Any) -> list[float]:
        more = []
        for length in _NEW_LENGTHS:
            inputs, times = self.inputs(Workload(self.name, "", 1, length, 2048), bound.model), []
            for _ in range(3):
                torch.cuda.synchronize()
                start = time.perf_counter()
                bound(**inputs)
                torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
            more.append(round(1e3 * (times[0] - min(times[1:])), 2))
        return more


@contextlib.contextmanager
def inference() -> Iterator[None]:
    with torch.no_grad(), sdpa_kernel(_CUDNN_FIRST, set_priority=True):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    options = parser.parse_args()
    for name in options.names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            timed = Timed(name, Path(folder))
            timed.draw_weights()
            with inference():
                for row in timed.rows(options.compile):
                    print(json.dumps(row), flush=True)
        del timed
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
