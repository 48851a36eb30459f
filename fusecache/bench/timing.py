"""Times calls as a service makes them: replayed from a CUDA graph, with large inputs kept out of the L2 cache."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusecache.ir.attention import Attention
from fusecache.ir.dag import postorder
from fusecache.ir.graph import Product
from fusecache.runtime import Kernel
from fusecache.verify.trial import Trial

from .traffic import traffic

_ROTATED_BYTES = 256 << 20  # several times any L2 cache
_SMALL_BYTES = 16 << 20  # below this, as in decoding, the inputs are in the cache in a real model too
_LARGE_CALLS, _SMALL_CALLS = 8, 100
_REPLAYS = 5
_ENOUGH_MICROSECONDS = 4000  # for the tuner to tell two candidates apart
_MOST_OUTPUT_BYTES = 4 << 30
# Times as long as a measurement. Without it tensor cores reach the power limit, and times swing by a tenth.
_REST = 2


class Replay:
    """Calls captured in a graph. What they return stays alive, so each has memory of its own."""

    def __init__(self, calls: Sequence[Callable[[], object]], rests: bool = False) -> None:
        """With `rests`, the GPU idles after each measurement."""
        self._rests = rests
        self._count, self._graph = len(calls), torch.cuda.CUDAGraph()
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            calls[0]()
            self._graph.capture_begin()
            try:
                self._results = [call() for call in calls]
            finally:
                self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def microseconds(self, replays: int = _REPLAYS) -> float:
        """The median for one call. The replays queue up behind a first one, so the GPU never waits for the host."""
        events: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]  # type: ignore[no-untyped-call]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        if self._rests:
            time.sleep(_REST * events[0].elapsed_time(events[-1]) / 1000)
        return float(statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:])) * 1000 / self._count)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


class Rotation:
    """The arguments of each call of one graph."""

    def __init__(self, trial: Trial, is_cold: bool = False) -> None:
        self._trial = trial
        read = sum(value.nbytes for value in trial.inputs.values() if isinstance(value, torch.Tensor))
        written = sum(tensor.nbytes for tensor in trial.new_outputs().values())
        touched = sum(traffic(trial.case, trial.sizes))
        self.is_small = touched < _SMALL_BYTES and not is_cold
        self.rests = any(isinstance(node, (Product, Attention)) for node in postorder(trial.case.program.roots()))
        if self.is_small:
            self.inputs, self._outputs = [trial.copy_of_inputs()] * _SMALL_CALLS, [trial.new_outputs()] * _SMALL_CALLS
            return
        least_read = _ROTATED_BYTES // _SMALL_CALLS if is_cold else _SMALL_BYTES
        sets = [trial.copy_of_inputs() for _ in range(max(-(-_ROTATED_BYTES // max(read, least_read)), 2))]
        calls = _LARGE_CALLS // 2 if self.rests or written * _LARGE_CALLS > _MOST_OUTPUT_BYTES else _LARGE_CALLS
        self.inputs = sets * -(-calls // len(sets))
        self._outputs = [trial.new_outputs() for _ in self.inputs]

    def replays_for(self, microseconds: float) -> int:
        """How many a tuner's measurement needs, where a call takes so long."""
        return min(max(round(_ENOUGH_MICROSECONDS / (max(microseconds, 1) * len(self.inputs))), 1), _REPLAYS)

    def replay(self, kernel: Kernel) -> Replay:
        return Replay([self._trial.call(kernel, *pair) for pair in zip(self.inputs, self._outputs)], self.rests)


def interleaved(replays: Sequence[Replay], rounds: int, each: int = _REPLAYS) -> list[list[float]]:
    """Each replay's time in each round. Taking turns spreads any drift of the clocks over all of them."""
    return [list(times) for times in zip(*([replay.microseconds(each) for replay in replays] for _ in range(rounds)))]
