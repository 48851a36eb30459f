"""The C launch path. It is optional: where it does not compile, the install goes on and calls stay in Python."""

import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class PortableBuild(build_ext):
    """Wheels of kernels carry the extension to other machines, where this Python's library path means nothing."""

    def build_extensions(self):
        if linker := getattr(self.compiler, "linker_so", None):
            linker[:] = [word for word in linker if not word.startswith(("-Wl,-rpath,", "-Wl,-rpath="))]
        super().build_extensions()


def extension(module, *headers):
    return Extension(
        module,
        [module.replace(".", "/") + ".c"],
        depends=list(headers),
        extra_compile_args=["-g0"],  # debug information names the build's folder, so no two builds would be equal
        py_limited_api=True,
        optional=True,
    )


launch = extension(
    "fusecache.runtime.launch._launch", *(f"fusecache/runtime/launch/{h}" for h in ("_abi.h", "_call.h"))
)
if sysconfig.get_config_var("Py_GIL_DISABLED"):  # the extension relies on the GIL
    setup()
else:
    setup(
        ext_modules=[launch, extension("fusecache.core._formula")],
        cmdclass={"build_ext": PortableBuild},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
