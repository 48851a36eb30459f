"""The whole build: specs, then plans, then cubins, then a bundle."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusecache.core import __version__
from fusecache.core.arch import Arch
from fusecache.core.errors import DeviceError, FusecacheError
from fusecache.core.files import check_output, write_output
from fusecache.frontend import KernelSpec, load_all, load_specs, with_derived
from fusecache.frontend.failures import Failures
from fusecache.frontend.toml.finding import Paths, as_paths, is_litter, spec_files
from fusecache.frontend.toml.loader import read_bodies
from fusecache.ir.definition import KernelDefinition
from fusecache.kernels import headers
from fusecache.runtime.cuda.driver import cuda_driver

from .compiled import CompiledKernel
from .models import constants_of, describe_model
from .planning.images import in_shared_images
from .planning.large_stores import warn_of_large_stores
from .planning.planner import KernelPlan, plan_kernel
from .planning.records import RecordStore, chip_folders, record_files
from .planning.used_sizes import FILE, with_used_sizes
from .toolchain.compiler import Compiler, Remote
from .toolchain.nvrtc import nvrtc
from .toolchain.writer import check_version, pack_bundle


class Summary(NamedTuple):
    kernel: str
    arch: str
    cubins: int
    points: int  # at which it is to be tuned
    tuned_points: int


class Built(NamedTuple):
    path: Path
    kernels: list[Summary]
    stale_records: list[Path]
    size: int = 0  # in bytes


def build(
    specs: Paths,
    arch: str | Iterable[str],
    output: str | os.PathLike[str],
    *,
    only: Sequence[str] = (),
    require_tuned: bool = False,
    jobs: int | None = None,
    on_compiled: Callable[[], None] = lambda: None,
    version: str | None = None,
    remote: Remote | None = None,
    inference: bool = False,
) -> Built:
    paths, archs = as_paths(specs), parse_archs(arch)
    if version is not None:
        check_version(version)
    compilers = {target: Compiler(target, headers(), jobs, remote) for target in archs}
    written, models = load_all(paths, _names(only))
    for spec in written if inference else ():
        spec.leave_out_derived_gradients()
    kernels = as_built(written, paths)
    if inference and (left_out := set(_names(only)) - {one.name for one in kernels} - {one.name for one in models}):
        raise FusecacheError(f"{min(left_out)} is for derived gradients, which a build for inference leaves out")
    built = Built(Path(output), [], [])
    protect_sources(output, paths, (path for model in models if (path := model.constants_path)))
    descriptions, images, stale = dict[Arch, dict[str, Any]](), list[bytes](), list[Path]()
    for target, compiler in compilers.items():
        records = RecordStore(tuning_folder(paths), target)
        compiled = _compile(kernels, compiler, records, require_tuned and not target.virtual, on_compiled)
        descriptions[target] = {name: kernel.description for name, kernel in compiled.items()}
        descriptions[target] |= {model.name: describe_model(model) for model in models}
        for name, kernel in compiled.items():
            images += kernel.cubins.values()
            tuned = sum(records.get(key) is not None for key in kernel.points)
            built.kernels.append(Summary(name, str(target), len(kernel.cubins), len(kernel.points), tuned))
        wanted = [key for kernel in compiled.values() for key in kernel.points]
        stale += records.stale(wanted, None if covers_tuning_folder(paths, only) and not inference else compiled)
    built.stale_records.extend(dict.fromkeys(stale))  # 90 and 90a have the same records
    toolchain = {"fusecache": __version__, "nvrtc": nvrtc().version}
    data = pack_bundle(
        descriptions,
        images,
        toolchain,
        nvrtc().min_driver,
        min_jit_driver=nvrtc().min_jit_driver,
        version=version,
        constants=constants_of(models),
    )
    write_output(built.path, data)
    return built._replace(size=len(data))


def protect_sources(output: str | os.PathLike[str], specs: list[Path], others: Iterable[Path] = ()) -> None:
    """Refuses an output that would take the place of a spec, a tuning record or one of `others`."""
    name, target = os.fspath(output), Path(os.path.realpath(output))
    # A TOML file that is not among these specs is still somebody's source.
    is_spec = os.path.isfile(target) and target.suffix.lower() == ".toml"
    if name.endswith(os.sep) or is_spec or target in map(Path.resolve, spec_files(specs)):
        raise FusecacheError(f"cannot write {name}, which names a folder or one of the specs")
    records = (path for folder in chip_folders(tuning_folder(specs)) for path in record_files(folder))
    check_output(output, itertools.chain(others, records, [tuning_folder(specs) / FILE]))


def _compile(
    kernels: Sequence[KernelDefinition],
    compiler: Compiler,
    records: RecordStore,
    require_tuned: bool,
    on_compiled: Callable[[], None],
) -> dict[str, CompiledKernel]:
    done = {spec.name: kernel for spec in kernels if (kernel := CompiledKernel.from_cache(spec, compiler, records))}
    read_bodies(changed := [spec for spec in kernels if spec.name not in done])
    planned: Iterable[KernelPlan] = map(in_shared_images, plan_kernels(changed, records))
    if require_tuned:
        planned = list(planned)
        points = {name: kernel.points for name, kernel in done.items()}
        points |= {plan.spec.name: frozenset(point.key for point in plan.points) for plan in planned}
        if untuned := sorted(name for name, keys in points.items() if not all(map(records.get, keys))):
            raise FusecacheError(
                f"{records.folder} has no current tuning records for {', '.join(untuned)}: "
                "run `fusecache tune` on such a GPU"
            )
    # Each kernel compiles while the next is planned.
    planned, plans = itertools.tee(planned)
    cubins = compiler.compile_all((choice.code.source for plan in planned for choice in plan.choices()), on_compiled)
    for plan in plans:
        done[plan.spec.name] = CompiledKernel.of(plan, compiler, cubins)
        done[plan.spec.name].to_cache(plan.spec, compiler, records)
    return dict(sorted(done.items()))


def read_kernels(specs: Paths, only: Sequence[str] = ()) -> list[KernelDefinition]:
    read_bodies(kernels := load_specs(paths := as_paths(specs), _names(only)))
    return as_built(kernels, paths)


def as_built(written: Iterable[KernelSpec], paths: Sequence[Path]) -> list[KernelDefinition]:
    """With the kernels that are derived from them, and all the sizes to tune at."""
    return with_used_sizes(with_derived(written), tuning_folder(paths))


def plan_kernels(kernels: Iterable[KernelDefinition], records: RecordStore) -> Iterator[KernelPlan]:
    """After a kernel whose `schedule` is refused, the rest are planned only to report theirs too."""
    failures = Failures()
    for kernel in kernels:
        with failures.noting():
            plan = plan_kernel(kernel, records)
            warn_of_large_stores(plan)
        if not failures:
            yield plan
    failures.raise_any()


def _names(only: Sequence[str]) -> Sequence[str]:
    return [only] if isinstance(only, str) else only


def tuning_folder(paths: Sequence[Path]) -> Path:
    """Records live beside the first of the specs."""
    return (paths[0] if paths[0].is_dir() else paths[0].parent) / "tuning"


def covers_tuning_folder(paths: Sequence[Path], only: Sequence[str]) -> bool:
    """Whether these are all the kernels beside the records. They share records, so only then is one surely unused."""
    if only or paths[0].is_dir():
        return not only
    named = {path.resolve() for path in spec_files(list(paths))}
    return all(
        path.resolve() in named
        for path in paths[0].parent.iterdir()
        if (path.suffix.lower() == ".toml" and not is_litter(path)) or (path.is_dir() and path.name != "tuning")
    )


def stale_records(records: RecordStore, plans: Sequence[KernelPlan], are_all: bool = False) -> list[Path]:
    wanted = (point.key for plan in plans for point in plan.points)
    return records.stale(wanted, None if are_all else {plan.spec.name for plan in plans})


def parse_archs(arch: str | Iterable[str]) -> list[Arch]:
    words = [
        word for text in ([arch] if isinstance(arch, str) else arch) for word in re.split(r"[,;\s]+", str(text)) if word
    ]
    if not words:
        raise FusecacheError("no architecture was given; name one such as 90_real")
    return sorted({one for word in words for one in _archs_of(word)})


def _archs_of(word: str) -> list[Arch]:
    """As in TORCH_CUDA_ARCH_LIST, `9.0+PTX` is the chip's cubins and its PTX."""
    name = re.sub(r"(?i)(?<=.)\+ptx$", "", word)
    arch = native_arch() if name == "native" else Arch.parse(name)
    return [arch] if name == word else [arch, arch._replace(virtual=True)]


def native_arch() -> Arch:
    try:
        return cuda_driver().arch(0)
    except DeviceError as error:
        raise DeviceError(f"'native' needs a GPU ({error}); name an architecture, such as 90_real") from None
