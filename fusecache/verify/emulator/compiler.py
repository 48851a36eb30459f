"""Builds shared libraries with the system's C++ compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fusecache.core.errors import FusecacheError
from fusecache.core.files import cache_folder, write_atomically

_HERE = Path(__file__).parent
_LANGUAGE = ("-std=c++17", "-fwrapv", "-fno-strict-aliasing", "-fno-exceptions")  # exceptions can crash g++ 12
_OPTIONS = (*_LANGUAGE, "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-pipe")


def find_compiler() -> list[str]:
    names = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise FusecacheError(
        f"the emulator needs a C++ compiler, and found no {' or '.join(names)}: install g++, or set CXX"
    )


@functools.cache
def _own_headers() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted((_HERE / "include").iterdir())}


def build_library(source: str, headers: Mapping[str, str], optimization: str = "-O1") -> ctypes.CDLL:
    """The emulator's own headers take the place of any with the same name."""
    files = {**headers, **_own_headers(), "main.cpp": source}
    command = [*find_compiler(), *_OPTIONS, optimization, "-I.", "main.cpp", "-o", "main.so", "-lm"]
    key = hashlib.sha256(repr((command, platform.machine(), sorted(files.items()))).encode()).hexdigest()
    cached = cache_folder() / "emulator" / f"{key}.so"
    with contextlib.suppress(OSError):
        # A library may have anything after its end, and there a digest guards against loading a damaged one.
        entry = cached.read_bytes()
        if hashlib.sha256(entry[:-32]).digest() == entry[-32:]:
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(prefix="fusecache-") as name:
        folder = Path(name)
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            reason = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr[:200])
            raise FusecacheError(f"{command[0]} cannot build the emulated kernel: {reason}")
        library = (folder / "main.so").read_bytes()
        with contextlib.suppress(FusecacheError):
            write_atomically(cached, library + hashlib.sha256(library).digest(), durable=False)
        return ctypes.CDLL(str((folder / "main.so").rename(folder / cached.name)))


@functools.cache
def machine() -> ctypes.CDLL:
    library = build_library((_HERE / "machine.cpp").read_text(encoding="utf-8"), {}, "-O2")
    library.launch.restype = ctypes.c_char_p
    return library
