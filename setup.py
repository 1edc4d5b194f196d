"""Compiles the Cython modules, and the kernels once for each instruction set and precision.

docs/install.md lists the environment variables that steer the build.
"""

import copy
import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import Cython
import numpy
from Cython.Build.Dependencies import create_dependency_tree
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

KERNELS = Path("fastnorm/_cpu/kernels")
OPENMP_MODULES = ["fastnorm._cpu.runtime", "fastnorm._cpu.threads"]
# For compiling, and for linking. Apple's clang hides OpenMP behind its preprocessor, and leaves the
# runtime to Homebrew, which keeps it off the search paths.
LIBOMP = "/opt/homebrew/opt/libomp" if platform.machine() == "arm64" else "/usr/local/opt/libomp"
OPENMP_FLAGS = [
    (["-fopenmp"], ["-fopenmp"]),
    (["-Xpreprocessor", "-fopenmp", f"-I{LIBOMP}/include"], [f"-L{LIBOMP}/lib", "-lomp"]),
]
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_level() * _OPENMP; }\n"

DIRECTIVES = (
    "language_level=3,cdivision=True,boundscheck=False,wraparound=False,"
    "freethreading_compatible=True,"
    "warn.unreachable=False"  # Each fused variant leaves the others' branches unreachable.
)
NUMPY_API = "NPY_1_25_API_VERSION"  # That of 1.26 too, the oldest NumPy that fastnorm runs with.
WARNINGS = ["-Werror=implicit-function-declaration", "-Wno-unused-function"]
FLAGS = ["-O3", "-g0"]
ALWAYS_INLINE = "-DCYTHON_INLINE=inline __attribute__((always_inline))"
KERNEL_FLAGS = [
    "-ffp-contract=off",  # Every copy of a formula must round alike.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fno-wrapv",  # Python asks for the opposite, which hampers the analysis of loops.
    "-Wno-psabi",  # Vectors wider than the baseline's pass only between inlined functions.
    "-Wno-unused-but-set-variable",  # in the fused variants that leave a step out
    ALWAYS_INLINE,
]
DOUBLE = ["-DFASTNORM_DOUBLE"]
KERNEL_MODULES = {
    "single": [],
    "double": DOUBLE,
    "rescale": DOUBLE,
    "series": DOUBLE,
    "requantize": [],
}
INSTRUCTION_SETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX2 + AVX512}

# auditwheel refuses a module that links no libc.
LINK_FLAGS = ["-Wl,--no-as-needed", "-lc"] if sys.platform == "linux" else []

if os.environ.get("FASTNORM_SANITIZE") == "1":
    SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    FLAGS = ["-O1", "-g1", "-fno-wrapv", *SANITIZERS]
    KERNEL_FLAGS.remove(ALWAYS_INLINE)  # With it, a kernel takes minutes to instrument.
    LINK_FLAGS += SANITIZERS


def wanted_instruction_sets() -> list[str]:
    names = (os.environ.get("FASTNORM_BUILD_ISAS") or ",".join(INSTRUCTION_SETS)).split(",")
    if not set(names) <= set(INSTRUCTION_SETS):
        sys.exit(f"FASTNORM_BUILD_ISAS takes {','.join(INSTRUCTION_SETS)} here, not {names}")
    return [name for name in INSTRUCTION_SETS if name in names]


def extension(module: Path, source: Path, flags: list[str]) -> Extension:
    return Extension(
        ".".join(module.parts),
        [str(source)],
        include_dirs=[str(source.parent), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", NUMPY_API), ("NPY_TARGET_VERSION", NUMPY_API)],
        extra_compile_args=WARNINGS + FLAGS + flags,
        extra_link_args=list(LINK_FLAGS),
    )


def extensions() -> list[Extension]:
    """The slowest come first, so that the cores finish together."""
    kernels = [
        extension(
            KERNELS / f"{isa}_{name}",
            KERNELS / f"{name}.pxi",
            KERNEL_FLAGS + INSTRUCTION_SETS[isa] + defines,
        )
        for isa in wanted_instruction_sets()
        for name, defines in KERNEL_MODULES.items()
    ]
    sources = sorted(Path("fastnorm").rglob("*.pyx"))
    return kernels + [extension(source.with_suffix(""), source, []) for source in sources]


class BuildExtensions(build_ext):
    """Runs Cython and then the C compiler for each module that changed, on all cores."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True
        if self.inplace:
            # An editable install would build in a temporary folder, and so from scratch.
            self.build_lib = f"build/inplace.{sys.implementation.cache_tag}"
            self.build_temp = f"{self.build_lib}/temp"

    def build_extensions(self) -> None:
        compiling, linking = self.openmp_flags()
        for name in OPENMP_MODULES:
            self.ext_map[name].extra_compile_args += compiling
            self.ext_map[name].extra_link_args += linking
        self.remove_unwanted_kernels()
        self.fingerprints = {ext.name: self.fingerprint(ext) for ext in self.extensions}
        self.translating = {Path(ext.sources[0]): threading.Lock() for ext in self.extensions}
        self.translated: set[Path] = set()
        super().build_extensions()

    def openmp_flags(self) -> tuple[list[str], list[str]]:
        setting = os.environ.get("FASTNORM_OPENMP")
        if setting == "0":
            return [], []
        for compiling, linking in OPENMP_FLAGS:
            with tempfile.TemporaryDirectory() as folder, suppress(CompileError, LinkError):
                probe = Path(folder, "probe.c")
                probe.write_text(OPENMP_PROBE)
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=compiling)
                self.compiler.link_shared_object(objects, "probe", folder, extra_postargs=linking)
                return compiling, linking
        lack = "the compiler has no OpenMP (clang needs libomp; on macOS, `brew install libomp`)"
        if setting == "1":
            sys.exit(f"FASTNORM_OPENMP is 1, but {lack}")
        self.warn(f"{lack}, so fastnorm will run on one thread")
        return [], []

    def remove_unwanted_kernels(self) -> None:
        """Kernels left by an earlier build would be loaded, and may not match this driver."""
        for root in [self.build_lib, "."] if self.inplace else [self.build_lib]:
            for isa in INSTRUCTION_SETS.keys() - wanted_instruction_sets():
                for library in Path(root, KERNELS).glob(f"{isa}_*.so"):
                    library.unlink()

    def fingerprint(self, ext: Extension) -> str:
        """A hash of all that goes into a module. Dates would miss a new compiler or flag."""
        sources = set(map(Path, create_dependency_tree().all_dependencies(ext.sources[0])))
        ours = {path.resolve() for path in sources}
        ours = {path for path in ours if path.is_relative_to(Path("fastnorm").resolve())}
        headers = {header for path in ours for header in path.parent.glob("*.h")}
        inputs = [
            [path.read_bytes() for path in sorted(ours | headers)],
            [Cython.__version__, numpy.__version__, DIRECTIVES, self.compiler.compiler_so],
            [ext.define_macros, ext.extra_compile_args, ext.extra_link_args],
        ]
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def build_extension(self, ext: Extension) -> None:
        stamp = Path(self.build_temp, f"{ext.name}.built")
        library = Path(self.get_ext_fullpath(ext.name))
        unchanged = stamp.exists() and stamp.read_text() == self.fingerprints[ext.name]
        if unchanged and library.exists() and not self.force:
            return
        library.unlink(missing_ok=True)
        translated = copy.copy(ext)
        translated.sources = [self.translate(ext)]
        super().build_extension(translated)
        stamp.write_text(self.fingerprints[ext.name])

    def translate(self, ext: Extension) -> str:
        """Return a module's C source. A kernel's instruction sets share one translation."""
        source = Path(ext.sources[0])
        shared = Path(self.build_temp, "_".join(source.with_suffix(".c").parts))
        with self.translating[source]:
            if source not in self.translated:
                self.run_cython(source, shared)
                self.translated.add(source)
        if source.suffix == ".pyx":
            return str(shared)
        name = ext.name.rpartition(".")[2]
        own = shared.with_name(f"{name}.c")
        own.write_text(f'#define PyInit_{source.stem} PyInit_{name}\n#include "{shared.name}"\n')
        return str(own)

    def run_cython(self, source: Path, target: Path) -> None:
        """In a process of its own, so that several can run at once."""
        module = ".".join(source.with_suffix("").parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".pxi":
            target.with_suffix(".pyx").write_text(f'include "{source}"\n')
            source = target.with_suffix(".pyx")
        options = ["-I.", "-X", DIRECTIVES, "--module-name", module, "-o", target]
        if subprocess.run([sys.executable, "-m", "cython", *options, source]).returncode:
            raise CompileError(f"Cython could not translate {module}")


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildExtensions})
