"""A bundle to the files of one release: the plain wheel, and perhaps variant wheels with their index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusecache.compiler.toolchain.writer import pack_bundle
from fusecache.core.arch import Arch
from fusecache.core.errors import MALFORMED, FusecacheError
from fusecache.runtime.bundle.reader import Bundle
from fusecache.runtime.bundle.signature import Signature

from .archive import PURE_TAG, pack_wheel
from .extension import installed_extensions, wheel_tag
from .labels import labels_for
from .package import BUNDLE_NAME, Project, attributes_of, package_files


class Release(NamedTuple):
    files: dict[str, bytes]  # by name, the plain wheel first and the index last
    notes: list[str]


def make_release(data: bytes, source: str, project: Project, *, pure: bool, variants: bool, allow_jit: bool) -> Release:
    """`data` is a bundle, and `source` what errors call it."""
    bundle = Bundle(data, source)
    bundle.verify()
    try:
        signatures = {name: Signature(bundle.description(name, bundle.archs[0])) for name in bundle.kernels}
    except MALFORMED as error:
        raise bundle.damaged(error) from None
    has_ptx = any(arch.virtual for arch in bundle.archs)
    if allow_jit and not has_ptx:
        raise FusecacheError(f"--allow-jit needs PTX, and {source} has none: build it for a target such as 90_virtual")
    extensions = {} if pure else installed_extensions()
    tag = PURE_TAG if pure else wheel_tag(*extensions.values())
    package = package_files(project, signatures, bundle.models, extensions, allow_jit)
    notes = [
        f"the kernel '{name}' cannot be an attribute: call it as {project.package}.kernels[{name!r}]"
        for name in sorted(signatures.keys() - attributes_of(signatures).values())
    ]
    if has_ptx and not allow_jit:
        notes.append(f"without --allow-jit, only {project.package}.load(allow_jit=True) uses the bundle's PTX")
    plain = pack_wheel(project, tag, {**package, BUNDLE_NAME: data}, {}, bundle.min_driver)
    release = Release({f"{project.stem}-{tag}.whl": plain}, notes)
    if variants:
        _add_variants(release, bundle, project, tag, package)
    return release


def _add_variants(release: Release, bundle: Bundle, project: Project, tag: str, package: Mapping[str, bytes]) -> None:
    from .variants import VariantIndex  # needs an extra

    index = VariantIndex()
    for label in labels_for(bundle.archs):
        word, info = index.add(label.sm_arch, _lower_bound(bundle, label.sm_arch))
        files = {**package, BUNDLE_NAME: _part(bundle, label.targets)}
        release.files[f"{project.stem}-{tag}-{word}.whl"] = pack_wheel(project, tag, files, info, bundle.min_driver)
        if not label.picked_for:
            release.notes.append(f"no installer will pick the variant {word}: no GPU ranks {label.sm_arch} first")
        if label.unserved:
            chips = ", ".join(chip.chip for chip in label.unserved)
            release.notes.append(f"the variant {word} also matches {chips}, which the bundle has no code for")
    release.files[f"{project.stem}-variants.json"] = index.to_bytes()


def _lower_bound(bundle: Bundle, sm_arch: Arch) -> int:
    """PTX needs a newer driver. But the bound ranks ahead of `sm_arch`, so saying so must not put it before cubins."""
    meets_cubins = any(not arch.virtual and arch.major == sm_arch.major for arch in bundle.archs)
    return bundle.min_driver if meets_cubins else bundle.min_jit_driver


def _part(bundle: Bundle, archs: Sequence[Arch]) -> bytes:
    """The bundle with only these of its targets."""
    descriptions = {arch: {name: bundle.description(name, arch) for name in bundle.kernels} for arch in archs}
    images = {image for kernels in descriptions.values() for one in kernels.values() for image in one["images"]}
    return pack_bundle(
        descriptions,
        map(bundle.image, images),
        bundle.manifest["toolchain"],
        bundle.min_driver,
        min_jit_driver=bundle.min_jit_driver,
        version=bundle.version,
        format=bundle.manifest["format"],
        constants=bundle.constants(),
    )
