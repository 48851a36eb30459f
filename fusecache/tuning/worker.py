"""Checks and times candidates in a process of their own, since one that faults or hangs spoils its whole process."""

from __future__ import annotations

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from fusecache.core.arch import Arch
from fusecache.core.errors import DeviceError, FusecacheError

_STARTING_SECONDS = 600  # for PyTorch to load from a slow disk, and for the reference
_DYING_SECONDS = 10
_DIED = "the measuring process died"


class Gpu(NamedTuple):
    name: str
    arch: Arch
    selector: str  # as CUDA_VISIBLE_DEVICES names it


class WorkerLost(DeviceError):
    """A worker was ended from outside, so its job can be run again."""

    def __init__(self, message: str, for_good: bool = False) -> None:
        super().__init__(message)
        self.for_good = for_good


class Job(NamedTuple):
    spec_text: tuple[str, ...]  # the kernel's file, and those of the kernels that it calls
    kernel: str
    case: int
    sizes: dict[str, int]
    bundle: bytes  # with a kernel for each candidate
    candidates: list[str]
    rounds: int


class Outcome(NamedTuple):
    times: dict[str, list[float]]  # in microseconds, for each round
    rejected: dict[str, str]  # with the reasons
    gpu: str = ""  # its name


# Yields the name of each candidate as it starts on it, and last the outcome.
Measure = Callable[[Job], Iterator[str | Outcome]]


def measure_on_gpu(job: Job) -> Iterator[str | Outcome]:
    from fusecache.bench.timing import Rotation, interleaved
    from fusecache.frontend import parse_specs
    from fusecache.verify.in_memory import open_packed
    from fusecache.verify.trial import Trial

    _free_memory()
    written = {spec.name: spec for spec in parse_specs(job.spec_text)}
    derived = (one for name, spec in written.items() if job.kernel.startswith(name) for one in spec.derived)
    spec = written.get(job.kernel) or next(one for one in derived if one.name == job.kernel)
    library = open_packed(job.bundle, emulated=False)
    trial = Trial(spec, spec.cases[job.case], job.sizes, "cuda")
    trial.expected  # noqa: B018 - computed before any candidate can be blamed for its time
    rotation, replays, rejected, fastest = Rotation(trial), {}, {}, math.inf
    for name in job.candidates:
        yield name
        if problem := trial.mismatch(library[name]):
            rejected[name] = f"it gives a wrong result, in {problem}"
        else:
            replays[name] = rotation.replay(library[name])
            fastest = min(fastest, replays[name].microseconds(1))
    times = interleaved(list(replays.values()), job.rounds, rotation.replays_for(fastest))
    yield Outcome(dict(zip(replays, times)), rejected)


def _free_memory() -> None:
    """The graphs of earlier jobs each leave a pool of their own, and a capture cannot free those when it runs short."""
    import torch

    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] // 4:
        gc.collect()
        torch.cuda.empty_cache()


def _start_pytorch() -> None:
    """That takes seconds, and the first candidates are compiled meanwhile. A failure shows again in the first job."""
    with contextlib.suppress(Exception):
        import torch

        torch.randn(1, device="cuda")


def _serve(connection: Connection, measure: Measure, gpu: Gpu | None) -> None:
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.selector
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    if measure is measure_on_gpu:
        _start_pytorch()
    with contextlib.suppress(EOFError, OSError):
        while True:
            job = connection.recv()
            try:
                for message in measure(job):
                    connection.send(message)
            except Exception as error:
                connection.send(FusecacheError((str(error).strip() or type(error).__name__).splitlines()[0]))
                return


class Worker:
    """One job at a time, from any thread."""

    def __init__(self, measure: Measure = measure_on_gpu, patience: float = 60, gpu: Gpu | None = None) -> None:
        """`patience` is the seconds after which a candidate counts as hung. By default the GPU is the first."""
        self._measure, self._patience, self._gpu = measure, patience, gpu
        self._turn, self._closed = threading.Lock(), False
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._measure, self._gpu), daemon=True)
        self._process.start()
        theirs.close()

    def close(self) -> None:
        self._closed = True
        self._process.kill()

    def run(self, job: Job) -> Outcome:
        """Starts again without any candidate that faults or hangs."""
        faulty: dict[str, str] = {}
        with self._turn:
            while not self._closed:
                culprit, result = self._attempt(job._replace(candidates=[c for c in job.candidates if c not in faulty]))
                if isinstance(result, Outcome):
                    return Outcome(result.times, result.rejected | faulty, self._gpu.name if self._gpu else "")
                self._process.join(_DYING_SECONDS if result == _DIED else 0)
                was_killed = self._process.exitcode in (-signal.SIGKILL, -signal.SIGTERM)  # as no candidate can
                self._process.kill()
                self._process.join()
                if not self._closed:
                    self._start()
                    if was_killed:
                        raise WorkerLost("the measuring process was killed")
                if not culprit:
                    raise DeviceError(result)
                faulty[culprit] = result
        raise DeviceError("tuning was stopped")

    def _attempt(self, job: Job) -> tuple[str, Outcome | str]:
        """The candidate that was started last, and the outcome or what went wrong."""
        current = ""
        try:
            self._connection.send(job)
            while self._connection.poll(self._patience if current else _STARTING_SECONDS):
                message: Any = self._connection.recv()
                if not isinstance(message, str):
                    return current, message if isinstance(message, Outcome) else str(message)
                current = message
        except (EOFError, OSError):
            return current, _DIED
        return current, "it hangs"
