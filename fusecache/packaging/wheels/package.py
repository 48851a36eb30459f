"""The Python package in a wheel: its name, a module of kernels, type stubs and a copy of the runtime."""

from __future__ import annotations

import json
import keyword
import re
import string
import sys
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from fusecache import runtime
from fusecache.core.errors import FusecacheError
from fusecache.runtime.bundle.signature import Signature

from .stubs import module_stub

# What the runtime imports or looks for, and so a package of kernels must not stand in for.
_TAKEN = {*sys.stdlib_module_names, "fusecache", "cuda", "cuda_bindings", "cuda_pathfinder", "nvidia", "torch", "cupy"}
BUNDLE_NAME = "kernels.fcb"
_EXPORTED = (
    *("BundleError", "CallError", "DeviceError", "FusecacheError", "Kernel", "Library"),
    *("kernels", "load", "preload", "register_torch_ops"),
)


class Project(NamedTuple):
    """A wheel's name and version, in each of their spellings."""

    name: str
    version: str

    @property
    def package(self) -> str:
        """The name to import."""
        return _underscored(self.name)

    @property
    def stem(self) -> str:
        """How the names of its files start."""
        return f"{self.package.lower()}-{self.version}"


def checked_name(name: str) -> str:
    package = _underscored(name)
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9._-]{0,98}[A-Za-z0-9])?", name) or keyword.iskeyword(package):
        raise FusecacheError(f"'{name[:100]}' cannot be a package's name: write it like my_kernels")
    if package.lower() in _TAKEN:
        raise FusecacheError(f"'{name}' is the name of another package that the kernels may need: choose your own")
    return name


def normal_version(version: str) -> str:
    try:
        return str(Version(version))
    except InvalidVersion:
        raise FusecacheError(f"'{version[:100]}' cannot be a wheel's version: write it like 1.0 or 1.0+abc12") from None


def _underscored(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name)


def attributes_of(kernels: Collection[str]) -> dict[str, str]:
    """The kernel behind each attribute of the module. One without a name that is free there is left out."""
    attributes: dict[str, str] = {}
    for kernel in sorted(kernels, key=lambda name: (not name.isidentifier(), name)):
        name = unicodedata.normalize("NFKC", kernel.replace("-", "_"))  # as Python reads identifiers
        if name.isidentifier() and not (keyword.iskeyword(name) or name.startswith("_") or name in _EXPORTED):
            attributes.setdefault(name, kernel)
    return dict(sorted(attributes.items()))


def package_files(
    project: Project,
    signatures: Mapping[str, Signature],
    models: Collection[str],
    extensions: Mapping[str, bytes],
    allow_jit: bool,
) -> dict[str, bytes]:
    """All but the bundle, which is the one file that variants differ in."""
    attributes = attributes_of(signatures)
    module = string.Template(Path(__file__).with_name("package.py.in").read_text("utf-8")).substitute(
        version=json.dumps(project.version),
        exported=json.dumps([*_EXPORTED, *attributes], indent=4, ensure_ascii=False),
        names=json.dumps(attributes, indent=4, ensure_ascii=False),
        bundle=BUNDLE_NAME,
        allow_jit=allow_jit,
    )
    stub = module_stub(
        {attribute: None if name in models else signatures[name] for attribute, name in attributes.items()}
    )
    files = {"__init__.py": module.encode(), "__init__.pyi": stub.encode(), "py.typed": b""}
    root = Path(runtime.__file__).parents[1]
    sources = (path for folder in ("core", "runtime") for path in (root / folder).rglob("[!.]*.py"))
    files |= {f"_fusecache/{path.relative_to(root)}": path.read_bytes() for path in sources}
    files["_fusecache/__init__.py"] = b""
    return files | {f"_fusecache/{path}": data for path, data in extensions.items()}
