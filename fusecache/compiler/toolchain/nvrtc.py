"""NVRTC, loaded from NVIDIA's wheel by path, since a search by name may find another version first."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from fusecache.codegen.source import Source
from fusecache.core.arch import Arch
from fusecache.core.errors import FusecacheError
from fusecache.core.files import write_atomically

from . import settings

OPTIONS = ("--std=c++17", "-frandom-seed=0", "--minimal", "--device-as-default-execution-space")
_NO_OWN_CACHE = "--no-cache"  # NVRTC's own would start the driver, and keep a second copy of everything
_OLDEST_CHIP = 75
# ptxas's note that code touches the registers of a wgmma in flight. The wait that it adds for that may end too early.
_ADDED_WAIT = "(C7517)"
_SYNCHRONOUS_WGMMA = "-DFC_SYNCHRONOUS_WGMMA"


class _Release(NamedTuple):
    folder: str  # in the package `nvidia`
    oldest_minor: int  # that has all of the options above
    remedy: str


RELEASES = {
    12: _Release("cuda_nvrtc/lib", 9, "install fusecache with its extra, [cu12]"),
    13: _Release("cu13/lib", 0, "pip install 'nvidia-cuda-nvrtc==13.*'"),
}


class Nvrtc:
    def __init__(self, cuda: int = settings.DEFAULT_CUDA) -> None:
        if cuda not in RELEASES:
            raise FusecacheError(f"fusecache builds with CUDA {' or '.join(map(str, RELEASES))}, not {cuda!r}")
        release, path = RELEASES[cuda], _in_wheel(cuda)
        try:
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path else ():
                ctypes.CDLL(str(builtins))  # NVRTC opens it by name
            self._library = ctypes.CDLL(str(path or f"libnvrtc.so.{cuda}"))
        except OSError:
            raise FusecacheError(f"cannot load NVRTC {cuda}: {release.remedy}") from None
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version, path = f"{major.value}.{minor.value}", _file_of(self._library)
        if major.value != cuda or minor.value < release.oldest_minor:
            raise FusecacheError(
                f"CUDA {cuda} needs NVRTC {cuda}.{release.oldest_minor} or a later {cuda}.x, "
                f"and {path} is {self.version}: {release.remedy}"
            )
        self.min_driver = cuda * 1000  # a cubin runs on any driver of its major version
        self.min_jit_driver = self.min_driver + minor.value * 10  # but no driver reads PTX that is newer than itself
        # The version leaves out the patch level, which the file's size tells apart.
        self.identity = f"{self.version} {path.stat().st_size}"
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        chips = (ctypes.c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(chips)
        self.chips = [f"sm_{chip}" for chip in chips if chip >= _OLDEST_CHIP]

    def check(self, arch: Arch) -> None:
        if arch.chip not in self.chips:
            raise FusecacheError(
                f"fusecache with NVRTC {self.version} has no {arch.chip}{arch.suffix}; it has {', '.join(self.chips)}"
            )
        if arch.suffix and arch.major < (first := 9 if arch.suffix == "a" else 10):
            raise FusecacheError(
                f"NVRTC {self.version} has no {arch.chip}{arch.suffix}, since '{arch.suffix}' starts at sm_{first}0: "
                f"use {arch._replace(suffix='')}"
            )

    def compile(self, source: Source, headers: Mapping[str, str], arch: Arch, form: str = "CUBIN") -> bytes:
        """`form` is "CUBIN" or "PTX". A virtual architecture has only the second."""
        options = [_target_option(source, arch), *OPTIONS, _NO_OWN_CACHE, *source.flags.options]
        for remedy in [], [_SYNCHRONOUS_WGMMA]:
            image, log = self._attempt(source, headers, [*options, *remedy], "PTX" if arch.virtual else form)
            if _ADDED_WAIT not in log:
                return image
        raise _failure(source, log)

    def _attempt(self, source: Source, headers: Mapping[str, str], options: list[str], form: str) -> tuple[bytes, str]:
        program = ctypes.c_void_p()
        contents, names = _strings(headers.values()), _strings(headers)
        self._library.nvrtcCreateProgram(
            ctypes.byref(program), source.text.encode(), b"kernel.cu", len(headers), contents, names
        )
        try:
            has_failed = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._result(program, "ProgramLog").decode(errors="replace")
            if has_failed:
                raise _failure(source, log)
            return self._result(program, form), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _result(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw


def _in_wheel(cuda: int) -> Path | None:
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or ()
    paths = (Path(root, RELEASES[cuda].folder, f"libnvrtc.so.{cuda}") for root in roots)
    return next(filter(Path.exists, paths), None)


def _file_of(library: ctypes.CDLL) -> Path:
    """The one that the loader really took."""
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(library.nvrtcVersion, found)
    return Path(os.fsdecode(found[0] or b""))


def _target_option(source: Source, arch: Arch) -> str:
    if source.flags.needs_sm_90a:
        # Such a cubin runs wherever sm_90 does, since 9.0 is the only 9.x. Such PTX would run on no later chip.
        if arch.virtual or arch.chip != "sm_90":
            raise _failure(source, f"this needs sm_90a, and was generated for {arch}")
        arch = arch._replace(suffix="a")
    return f"--gpu-architecture={'compute' if arch.virtual else 'sm'}_{arch.major}{arch.minor}{arch.suffix}"


def _strings(items: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [item.encode() for item in items]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _failure(source: Source, log: str) -> FusecacheError:
    path = settings.current().folder / "failed" / f"{hashlib.sha256(source.text.encode()).hexdigest()[:12]}.cu"
    write_atomically(path, f"{source.text}\n/*\n{log.strip(chr(0))}\n*/\n".encode(), durable=False)
    return FusecacheError(
        f"fusecache generated code that does not compile, which is a bug: please report it with {path}"
    )


def nvrtc(cuda: int | None = None) -> Nvrtc:
    """By default, that of the current settings."""
    return _loaded(settings.current().cuda if cuda is None else cuda)


_loaded = functools.cache(Nvrtc)


def default_jobs() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
