"""Fused CUDA kernels from a few lines of PyTorch, built ahead of time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .core import __version__ as __version__
from .core.errors import BundleError, CallError, CaptureError, DeviceError, FusecacheError, SpecError, SpecWarning
from .runtime import BoundModel, Kernel, Library, Model, load

if TYPE_CHECKING:
    from pathlib import Path

__all__ = [
    "BoundModel",
    "BundleError",
    "CallError",
    "CaptureError",
    "DeviceError",
    "FusecacheError",
    "Kernel",
    "Library",
    "Model",
    "SpecError",
    "SpecWarning",
    "build",
    "capture",
    "emulate",
    "load",
]

_Path = str | os.PathLike[str]


# The compiler is imported on first use, so that a service that only loads a bundle never pays for it.
def build(
    specs: _Path | Iterable[_Path] = "specs/",
    arch: str | Iterable[str] = "native",
    output: _Path = "dist/kernels.fcb",
    *,
    only: Sequence[str] = (),
    require_tuned: bool = False,
    jobs: int | None = None,
    version: str | None = None,
    cuda: int = 13,
    cache_dir: _Path | None = None,
    cache: bool = True,
    ray: str | None = None,
    inference: bool = False,
) -> Path:
    """Compiles spec files and folders into a bundle, with the tuning records beside them, and returns its path.

    The options are those of `fusecache build`, and `cache=False` is its `--no-cache`.
    """
    from pathlib import Path

    from .compiler import pipeline
    from .compiler.toolchain.ray_cluster import connect
    from .compiler.toolchain.settings import Settings, using

    with using(Settings(cuda, None if cache_dir is None else Path(cache_dir), cache)), connect(ray) as cluster:
        built = pipeline.build(
            specs,
            arch,
            output,
            only=only,
            require_tuned=require_tuned,
            jobs=jobs,
            version=version,
            remote=cluster,
            inference=inference,
        )
    return built.path


def capture(
    program: Any, name: str, output: _Path = "specs/", *, overwrite: bool = False, all_logits: bool = False
) -> Path:
    """Writes the specs of a `torch.export` program, or of a model of transformers, into the folder `output`.

    Returns the path of `NAME.toml`. The options are those of `fusecache capture`.
    """
    from .capturing import pipeline

    pipeline.check_name(name)
    return pipeline.capture(pipeline.exported(program, all_logits), name, output, overwrite)


def emulate(specs: _Path | Iterable[_Path] = "specs/", *, only: Sequence[str] = ()) -> Library:
    """The specs' kernels and models, for CPU tensors. They run the generated CUDA, built by the C++ compiler."""
    from .verify import in_memory

    return in_memory.emulate(specs, only=only)
