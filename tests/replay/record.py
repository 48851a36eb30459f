"""Writes all that one version of fusecache builds from a folder of specs, as JSON.

It must run under any commit, so it knows only what never changes: `fusecache.build`, the bundle format, and NVRTC's C
interface. Unless it is to record machine code, a stand-in for NVRTC hands the source back as the cubin.
"""

import ctypes
import hashlib
import json
import re
import struct
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

HEADERS = {}


def without_comments(text):
    lines = (re.sub(r"\s*//.*", "", line) for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line)


class EchoingNvrtc:
    def __init__(self, library):
        self._library, self._programs = library, []

    def __getattr__(self, name):
        return getattr(self._library, name)

    def nvrtcCreateProgram(self, handle, source, _name, _count, contents, names):
        HEADERS.update((name.decode(), without_comments(text.decode())) for name, text in zip(names, contents))
        self._programs.append(without_comments(source.decode()).encode())
        handle._obj.value = len(self._programs)

    def nvrtcCompileProgram(self, handle, _count, options):
        self._programs[handle.value - 1] += b"options: " + b" ".join(sorted(options)) + b"\n"

    def nvrtcGetCUBINSize(self, handle, size):
        size._obj.value = len(self._programs[handle.value - 1])

    def nvrtcGetCUBIN(self, handle, buffer):
        buffer.raw = self._programs[handle.value - 1]

    def nvrtcGetProgramLogSize(self, handle, size):
        size._obj.value = 0

    def nvrtcGetProgramLog(self, handle, buffer):
        pass

    def nvrtcDestroyProgram(self, handle):
        self._programs[handle._obj.value - 1] = b""


def stand_in_for_nvrtc():
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, **options: (
        EchoingNvrtc(load(name, **options)) if "libnvrtc.so" in str(name) else load(name, **options)
    )


def machine_code(cubin, function):
    """A digest of the function's instructions, and the static shared memory that it takes."""
    table, entry_size, count, names = struct.unpack_from("<40xQ10xHHH", cubin)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + number * entry_size) for number in range(count)]
    sections = {cubin[headers[names][1] + at :].partition(b"\0")[0].decode(): place for at, *place in headers}
    (start, size), (_, shared) = sections[f".text.{function}"], sections.get(f".nv.shared.{function}", (0, 0))
    return f"{size} bytes of code, {hashlib.sha256(cubin[start : start + size]).hexdigest()[:16]}; {shared} shared\n"


def source_code(image, function):
    text = image.decode()
    return re.search(rf'(?ms)^extern "C"[^\n]* {function}\(.*?^}}\n', text)[0] + text[text.rindex("options: ") :]


def entries(bundle, with_machine_code):
    """The description of each kernel, and the code of each of its launches."""
    read_code = machine_code if with_machine_code else source_code
    for kernel, by_arch in json.loads(bundle.read("manifest.json"))["kernels"].items():
        for arch, digest in by_arch.items():
            description = json.loads(bundle.read(f"kernels/{digest}.json"))
            images = [bundle.read(f"images/{image}.cubin") for image in description.pop("images")]
            for number, (image, function) in enumerate(zip(images, description["functions"])):
                yield f"{kernel} {arch} function {number}", read_code(image, function)
            text = json.dumps(description, indent=1, sort_keys=True) + "\n"
            yield f"{kernel} {arch} launches", re.sub(r' *"label": .*\n', "", text) if with_machine_code else text


def record(specs, archs, with_machine_code):
    if not with_machine_code:
        stand_in_for_nvrtc()
    import fusecache

    # The stand-in keeps a list, so it takes one source at a time, and what it gives must stay out of the cache.
    options = {} if with_machine_code else {"jobs": 1, "cache": False}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            path = fusecache.build(specs, archs, Path(folder, "kernels.fcb"), **options)
        except fusecache.FusecacheError as error:
            return {f"{specs} is refused": f"{error}\n"}
        with zipfile.ZipFile(path) as bundle:
            return dict(entries(bundle, with_machine_code)) | HEADERS


if __name__ == "__main__":
    mode, archs, specs = sys.argv[1:]
    json.dump(record(specs, archs, mode == "machine-code"), sys.stdout)
