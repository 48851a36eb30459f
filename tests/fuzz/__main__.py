"""python -m tests.fuzz --seed S --count N --jobs J: tries the seeds from S on, in worker processes."""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter
from multiprocessing.connection import wait

import torch

from .compare import STAGES
from .rules import GROUPS
from .trial import shrunk, trial


def _serve(connection, options):
    torch.set_num_threads(1)
    while True:
        seed = connection.recv()
        kind = {"group": options.group, "gradients": options.gradients}
        report, counts = trial(seed, options.stage, **kind)
        connection.send((report and options.shrink and shrunk(seed, options.stage, **kind) or report, counts))


class Worker:
    def __init__(self, options):
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, options), daemon=True)
        self._process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self.started = seed, time.monotonic()
        self.connection.send(seed)

    def result(self):
        if not self.connection.poll():
            return "it hangs", Counter()
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join()
            return f"its worker died with status {self._process.exitcode}", Counter()

    def stop(self):
        self._process.kill()
        self._process.join()


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", help="just these")
    parser.add_argument("--stage", choices=STAGES, default="run", help="stop early, to try more programs")
    parser.add_argument("--group", choices=GROUPS, help="make each program from one rule of this group")
    parser.add_argument("--gradients", action="store_true", help="check each program's derived gradients instead")
    parser.add_argument("--shrink", action="store_true", help="show the shortest beginning that fails")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a program counts as hung")
    return parser.parse_args()


def main():
    options, started = _options(), time.monotonic()
    gc.freeze()  # else each collection in each worker goes through all of PyTorch
    pending = list(reversed(options.seeds or range(options.seed, options.seed + options.count)))
    idle, busy, failed, totals = [], [], [], Counter()
    while pending or busy:
        while pending and len(busy) < options.jobs:
            busy.append(idle.pop() if idle else Worker(options))
            busy[-1].give(pending.pop())
        ready = wait([worker.connection for worker in busy], timeout=1)
        for worker in [w for w in busy if w.connection in ready or time.monotonic() - w.started > options.timeout]:
            report, counts = worker.result()
            totals.update(counts, programs=1)
            busy.remove(worker)
            if report:
                failed.append(worker.seed)
                print(f"--- seed {worker.seed}: {report}\n", flush=True)
            if report.startswith(("it hangs", "its worker")) or "CUDA" in report or "DeviceError" in report:
                worker.stop()  # a fault on the GPU spoils its whole process
            else:
                idle.append(worker)
        if time.monotonic() - started > options.seconds:
            pending.clear()
    for worker in idle:
        worker.stop()
    free, nan = (totals[key] / max(totals["tensors"], 1) for key in ("free", "nan"))
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the emulator"
    print(
        f"{totals['programs']} programs on {where} in {time.monotonic() - started:.0f} s, {len(failed)} failed"
        f"{f' {sorted(failed)}' * bool(failed)}; of the elements {free:.1%} may be anything and {nan:.1%} are NaN"
    )
    if options.gradients:
        print(f"{totals['refused']} were refused, and {totals['compared with autograd']} were compared with autograd")
    if launches := sorted(key for key in totals if key.startswith("ran ")):
        print("launches:", ", ".join(f"{totals[key]} {key.removeprefix('ran ')}" for key in launches))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
