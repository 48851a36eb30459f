"""The installed C launch path, and the wheel tag that is true of it.

The tag follows from what the file links to, and not from the machine that packs it: a wheel that is made on a new
distribution still installs on an old one. Two tables of the ELF file say that, which is too little to need a library.
"""

from __future__ import annotations

import importlib.util
import re
import struct
from pathlib import Path

from fusecache.core.errors import MALFORMED, FusecacheError
from fusecache.runtime.launch import native

_MODULES, _SUFFIX = ("runtime.launch._launch", "core._formula"), ".abi3.so"
_PYTHON_TAG = "cp311-abi3"  # as setup.py builds it
_MACHINES = {62: "x86_64", 183: "aarch64"}
_GLIBC = re.compile(r"libc\.so\.6|libm\.so\.6|libdl\.so\.2|libpthread\.so\.0|ld-linux-(x86-64\.so\.2|aarch64\.so\.1)")
_OLDEST_GLIBC = 17  # installers know no older tag for aarch64
_SECTION = struct.Struct("<4xI16xQQII16x")  # kind, place, size, its string table, count of entries
_DYNAMIC_SECTION, _VERSIONS_NEEDED_SECTION, _LIBRARY_NEEDED = 6, 0x6FFFFFFE, 1
_WAY_OUT = "pass --pure for a wheel that launches from Python"


def installed_extensions() -> dict[str, bytes]:
    """By their paths in the package."""
    specs = (importlib.util.find_spec(f"fusecache.{module}") for module in _MODULES)
    origins = [spec.origin or "" if spec else "" for spec in specs]
    if not (native.is_installed() and all(origin.endswith(_SUFFIX) for origin in origins)):
        raise FusecacheError(
            "this fusecache has no C launch path to put in the wheel: install it again with a C compiler and "
            f"Python's headers, or {_WAY_OUT}"
        )
    return {module.replace(".", "/") + _SUFFIX: Path(path).read_bytes() for module, path in zip(_MODULES, origins)}


def wheel_tag(*extensions: bytes) -> str:
    try:
        if not all(extension.startswith(b"\x7fELF\x02\x01") for extension in extensions):
            raise ValueError
        machine = _MACHINES[struct.unpack_from("<H", extensions[0], 18)[0]]
        libraries, versions = ([name for own in part for name in own] for part in zip(*map(_needs, extensions)))
    except MALFORMED:
        raise FusecacheError(f"the C launch path is not built for Linux on x86_64 or aarch64: {_WAY_OUT}") from None
    matches = [re.fullmatch(r"GLIBC_2\.(\d+)(\.\d+)?", version) for version in versions]
    if not (libraries and all(map(_GLIBC.fullmatch, libraries)) and all(matches)):
        return f"{_PYTHON_TAG}-linux_{machine}"  # which promises nothing of other machines
    glibc = max([_OLDEST_GLIBC, *(int(match[1]) for match in matches if match)])
    return f"{_PYTHON_TAG}-manylinux_2_{glibc}_{machine}"


def _needs(elf: bytes) -> tuple[list[str], list[str]]:
    """The libraries that the file needs, and the versions of their symbols."""
    start, count = struct.unpack_from("<Q12xH", elf, 40)
    sections = [_SECTION.unpack_from(elf, start + number * _SECTION.size) for number in range(count)]

    def text(table: int, offset: int) -> str:
        first = sections[table][1] + offset
        return elf[first : elf.index(0, first)].decode()

    libraries, versions = [], []
    for kind, place, size, strings, entries in sections:
        if kind == _DYNAMIC_SECTION:
            pairs = struct.iter_unpack("<qQ", elf[place : place + size])
            libraries += [text(strings, value) for key, value in pairs if key == _LIBRARY_NEEDED]
        elif kind == _VERSIONS_NEEDED_SECTION:
            for _ in range(entries):
                listed, offset, to_next_library = struct.unpack_from("<2xH4xII", elf, place)
                for _ in range(listed):
                    name, to_next_version = struct.unpack_from("<8xII", elf, place + offset)
                    versions.append(text(strings, name))
                    offset += to_next_version
                place += to_next_library
    return libraries, versions
