"""The kernels of kernels.toml behind either launch path: on the GPU if there is one, else emulated."""

import ctypes
import functools
import itertools
import struct
import subprocess
import sys
import threading
from pathlib import Path

import torch

from fusecache.compiler import pipeline
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.kernels import headers
from fusecache.runtime.backend import Backend
from fusecache.runtime.cuda.interface import Geometry
from fusecache.runtime.library import Library
from fusecache.verify.emulator import EMULATED_ARCH, EmulatedDriver
from fusecache.verify.emulator.driver import CpuArrays, CpuTorch
from fusecache.verify.in_memory import in_memory
from tests.support import DEVICE

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
FIXTURE = HERE / "fixtures" / "format1.fcb"
SECOND_FIXTURE = FIXTURE.with_name("format2.fcb")
THIRD_FIXTURE = FIXTURE.with_name("format3.fcb")
_WORD = ctypes.c_uint64


class Machine(EmulatedDriver):
    """The emulator with contexts, a log, and entry points that the C launch path can call."""

    def __init__(self, gpus=(EMULATED_ARCH,), cuda=13000):
        super().__init__(headers(), gpus, cuda)
        self.log, self.loaded, self.status, self.runs = [], [], 0, True
        self._functions, self._thread = [], threading.local()
        pointer = ctypes.POINTER(_WORD)
        self._callbacks = [
            ctypes.CFUNCTYPE(ctypes.c_int, *types)(function)
            for function, types in (
                (self._launch_from_c, (_WORD, _WORD, _WORD, pointer)),
                (lambda *arguments: self.fill(*arguments) or 0, (_WORD, ctypes.c_uint32, _WORD, _WORD)),
                (lambda context: context.__setitem__(0, self.contexts[-1]) or 0, (pointer,)),
                (lambda context: self.contexts.append(context) or 0, (_WORD,)),
                (lambda context: self.contexts.pop() * 0, (pointer,)),
                (lambda: 1, ()),  # no kernel here has a tensor map: test_driver.py has those
                (lambda _, context: context.__setitem__(0, self.contexts[-1]) or 0, (_WORD, pointer)),
                (lambda context, number: number.__setitem__(0, context) or 0, (_WORD, pointer)),
            )
        ]

    @property
    def contexts(self):
        """This thread's stack. A new thread has no context, which is 0."""
        return self._thread.__dict__.setdefault("contexts", [0])

    def load(self, image, function):
        self.loaded.append(image)
        self._functions.append(entry := super().load(image, function))
        return self._functions.index(entry)

    def enter(self, device):
        self.contexts.append(self.context(device))
        return True

    def leave(self):
        self.contexts.pop()

    def launch(self, prepared, stream, parameters):
        if self.status:
            raise self.failure("cuLaunchKernelEx", self.status)
        if self.runs:
            self.log.append({"device": self.contexts[-1] - 1, "stream": stream})
            self.memory.spans.append((0, 2**63))  # a repeat call does not say where its tensors are
            super().launch((self._functions[prepared[0]], prepared[1]), stream, parameters)

    def _launch_from_c(self, config, function, _, extra):
        grid, _, _, width, height, _, shared, stream, listed, count = struct.unpack(
            "7IQQI", ctypes.string_at(config, 52)
        )
        attributes = dict(struct.iter_unpack("I4xI60x", ctypes.string_at(listed, 72 * count)))
        geometry = Geometry(grid, width, height, shared, attributes.get(4, 1), 6 in attributes)
        if not self.status:
            self.launch((function, geometry), stream, ctypes.string_at(extra[1], _WORD.from_address(extra[3]).value))
        return self.status

    def entry_points(self):
        return [ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks]


class RepeatingTorch(CpuTorch):
    def __init__(self, memory):
        super().__init__(memory)
        self.plain_types = (torch.Tensor, torch.nn.Parameter)


@functools.cache
def plans():
    return [plan_kernel(spec) for spec in pipeline.read_kernels(HERE / "kernels.toml")]


@functools.cache
def bundle(device):
    return in_memory(plans(), pipeline.native_arch() if device == "cuda" else None)._backend.bundle


def emulated(machine, path="python", source=None):
    frameworks = functools.partial(RepeatingTorch, machine.memory), functools.partial(CpuArrays, machine.memory)
    return Library(Backend(source or bundle("cpu"), lambda: machine, *frameworks, native=path == "c"))


def open_kernels(path):
    return Library(Backend(bundle(DEVICE), native=path == "c")) if DEVICE == "cuda" else emulated(Machine(), path)


def rand(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def warm(kernel, *args, **kwargs):
    """Calls until the next such call is a repeat, on either path."""
    for _ in range(4):
        kernel(*args, **kwargs)


_namespaces = itertools.count()


def new_namespace():
    return f"fusecache_test{next(_namespaces)}"


def run_python(code, **options):
    """The output of a fresh interpreter."""
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
