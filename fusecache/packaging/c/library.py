"""All the files of a bundle's C library."""

from __future__ import annotations

import array
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template

from fusecache.core.arch import Arch, best_match
from fusecache.core.errors import MALFORMED, FusecacheError, did_you_mean
from fusecache.runtime.bundle.calls import Calls
from fusecache.runtime.bundle.reader import Bundle
from fusecache.runtime.bundle.recipes import Recipes

from .interface import Interface
from .kernels import KernelTables
from .models import ModelTables
from .text import Arrays, braced, string

_HERE = Path(__file__).parent
_OWN_SYMBOLS = ("status", "shape", "last_error", "preload")
_OWN_CONSTANTS = ("H", "OK", "BAD_CALL", "NO_CODE", "DEVICE_ERROR", "OUT_OF_MEMORY")
# A header with one of these names would take the place of the system's.
_SYSTEM_HEADERS = "assert cuda dlfcn dlpack errno features limits math pthread sched signal string strings time unistd"
_CMAKE_TARGETS = "all clean edit_cache help install package package_source preinstall rebuild_cache test"
_MOST_ARCHS = 31  # each has a bit
_BYTES_IN_A_FILE = 2 << 20  # of cubins. A compiler takes about 100 times as much memory.


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name) or len(name) > 64:
        raise FusecacheError(f"{name[:80]!r} cannot be a prefix in C: write it like my_kernels")
    if re.match(r"(fc|fusecache)(_|$)|std", name.lower()) or name in f"{_SYSTEM_HEADERS} {_CMAKE_TARGETS}".split():
        raise FusecacheError(f"'{name}' would clash with a system header, a target of CMake or the runtime's own names")
    return name


def library_files(bundle: Bundle, name: str, only: Sequence[str] = (), tvm_ffi: bool = False) -> dict[str, str]:
    """By file name."""
    try:
        return _Library(bundle, checked_name(name), only, tvm_ffi).files()
    except MALFORMED as error:
        raise bundle.damaged(error) from error


class _Library:
    def __init__(self, bundle: Bundle, name: str, only: Sequence[str], tvm_ffi: bool) -> None:
        self._bundle, self._name, self._tvm_ffi = bundle, name, tvm_ffi
        self._archs = [arch for arch in bundle.archs if not arch.virtual]
        if not 0 < len(self._archs) <= _MOST_ARCHS:
            raise FusecacheError(
                f"{bundle.name} must have cubins, for at most {_MOST_ARCHS} architectures: C takes no PTX"
            )
        # Only autograd calls a derived kernel.
        known = [one for one in bundle.kernels if "derived" not in bundle.description(one, self._archs[0])]
        if derived := [one for one in only if one in bundle.kernels and one not in known]:
            raise FusecacheError(f"'{derived[0]}' is for derived gradients, which a C library does not have")
        if unknown := [one for one in only if one not in known]:
            raise FusecacheError(
                f"{bundle.name} has no kernel '{unknown[0]}'. {did_you_mean(unknown[0], known)}".strip()
            )
        self._public = [one for one in known if one in only or not only]
        self._models = {one: Calls(bundle.description(one, self._archs[0])) for one in bundle.models & {*self._public}}
        called = (kernel for model in self._models.values() for kernel, _ in model.calls)
        self._tables = {one: f"FC_OWN(kernel_{n})" for n, one in enumerate(sorted({*self._public, *called}))}
        self._functions: dict[tuple[int, str], list[int]] = {}  # by image and name: its number, and its architectures
        self._data: dict[str, tuple[int, bytes]] = {}  # images and constants, numbered, by digest
        self._interfaces: dict[str, Interface] = {}

    def files(self) -> dict[str, str]:
        files = {f"{self._name}_kernel_{n}.c": self._kernel(one) for n, one in enumerate(self._tables)}
        self._check_symbols()
        files |= {f"{self._name}.c": self._common(), **self._data_files(), "fusecache_names.h": self._names()}
        runtime = (one for one in sorted((_HERE / "runtime").glob("*.[ch]")) if self._tvm_ffi or "tvm" not in one.name)
        files |= {path.name: path.read_text(encoding="utf-8") for path in runtime}
        fields = {
            "archs": ", ".join(map(str, self._archs)),
            "declarations": "\n\n".join(one.declarations() for one in self._interfaces.values()),
            "sources": "\n".join(f"  {file}" for file in files if file.endswith(".c")),
        }
        for file, template in ((f"{self._name}.h", "header.h.in"), ("CMakeLists.txt", "CMakeLists.txt.in")):
            text = Template((_HERE / template).read_text(encoding="utf-8"))
            files[file] = text.substitute(fields, name=self._name, NAME=self._name.upper())
        return files

    def _function(self, arch: int, digest: str, name: str) -> int:
        if digest not in self._data:
            self._data[digest] = len(self._data), self._bundle.image(digest)
        entry = self._functions.setdefault((self._data[digest][0], name), [len(self._functions), 0])
        entry[1] |= 1 << arch
        return entry[0]

    def _constant(self, digest: str, size: int) -> str:
        if len(data := self._bundle.constant(digest)) != size:
            raise ValueError("a constant does not have the size of its shape")
        return f"FC_OWN(data_{self._data.setdefault(digest, (len(self._data), data))[0]})"

    def _kernel(self, name: str) -> str:
        tables = KernelTables(name, [self._bundle.description(name, arch) for arch in self._archs], self._function)
        interface = Interface(self._name, name, tables.signature, self._tables[name], name in self._models)
        lines = []
        if (described := self._models.get(name)) is not None:
            kernels = {one: Recipes(self._bundle.description(one, self._archs[0])) for one, _ in described.calls}
            model = ModelTables(described, tables, kernels)
            lines = model.source(self._tables, self._tables[name], self._constant)
            names = "".join(f"    {string(one)},\n" for one in model.weights)
            lines.append(f"const char *const {interface.name}_weights[] = {{\n{names}    NULL,\n}};\n")
        if name in self._public:
            self._interfaces[name] = interface
            lines += interface.definitions()
            lines += [interface.for_tvm_ffi()] * (self._tvm_ffi and described is None)
        head = ['#include "fusecache_arithmetic.h"\n', "FC_DECLARATIONS\n"]
        return "\n".join([*head, *tables.source(self._tables[name]), *lines])

    def _check_symbols(self) -> None:
        owners = {f"{self._name}_{one}": "the library itself" for one in _OWN_SYMBOLS}
        owners |= {f"{self._name.upper()}_{one}": "the library itself" for one in _OWN_CONSTANTS}
        for name, interface in self._interfaces.items():
            for symbol in interface.symbols:
                if (other := owners.setdefault(symbol, f"'{name}'")) != f"'{name}'":
                    raise FusecacheError(
                        f"'{name}' and {other} both need the C name {symbol}: rename it, or leave it out with --only"
                    )

    def _names(self) -> str:
        name = self._name
        symbols = [f"extern const fc_kernel {one};" for one in self._tables.values()]
        symbols += [f"extern const uint64_t FC_OWN(data_{number})[];" for number, _ in self._data.values()]
        hidden = ['_Pragma("GCC visibility push(hidden)")', *symbols, '_Pragma("GCC visibility pop")']
        return "\n".join(
            [
                f'#pragma once\n\n#include "{name}.h"\n',
                f"#define FC_OWN(symbol) fusecache_{name}_##symbol",
                f"#define FC_STATUS {name}_status\n#define FC_SHAPE {name}_shape",
                " \\\n  ".join(["#define FC_DECLARATIONS", *hidden]) + "\n",
            ]
        )

    def _common(self) -> str:
        arrays, name = Arrays(), self._name
        chips = (Arch(major, minor) for major in range(5, 20) for minor in range(10))
        served = [(chip, arch) for chip in chips if (arch := best_match(self._archs, chip))]
        functions = (braced(image, string(function, is_whole=True)) for image, function in self._functions)
        fields = [
            string(", ".join(map(str, self._archs))),
            f"{int(self._bundle.min_driver)}, {len(served)}, {len(self._functions)}, {len(self._data)}",
            arrays.add("int32_t", "chips", (f"{c.major}{c.minor}, {self._archs.index(a)}" for c, a in served), 10),
            arrays.add("int32_t", "function_archs", (archs for _, archs in self._functions.values()), 30),
            arrays.add("fc_function", "functions", functions),
            arrays.add("const uint64_t *", "images", (f"FC_OWN(data_{n})" for n in range(len(self._data))), 6),
        ]
        return "\n".join(
            [
                '#include "fusecache_runtime.h"\n\nFC_DECLARATIONS\n',
                *arrays.lines,
                f"const fc_bundle_tables fc_bundle = {braced(*fields)};\n",
                f"const char *{name}_last_error(void) {{ return fc_message(); }}",
                f"{name}_status {name}_preload(int device) {{ return ({name}_status)fc_preload(device); }}\n",
            ]
        )

    def _data_files(self) -> dict[str, str]:
        """In 64-bit words, which compile several times as fast as bytes."""
        starts = itertools.accumulate((len(data) for _, data in self._data.values()), initial=0)
        files: dict[str, list[str]] = {}
        for (number, data), start in zip(self._data.values(), starts):
            words = [f"{word:#x}" if word else "0" for word in array.array("Q", data + bytes(8 - len(data) % 8))]
            rows = (",".join(words[first : first + 8]) + "," for first in range(0, len(words), 8))
            head = ['#include "fusecache_runtime.h"\n\nFC_DECLARATIONS\n']
            lines = files.setdefault(f"{self._name}_data_{start // _BYTES_IN_A_FILE}.c", head)
            lines += [f"const uint64_t FC_OWN(data_{number})[] = {{", *rows, "};\n"]
        return {file: "\n".join(lines) for file, lines in files.items()}
