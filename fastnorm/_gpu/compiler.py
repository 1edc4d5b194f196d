"""Turns a variant into a loaded kernel, which is compiled on first use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import resources
from typing import Any

from fastnorm._arrays.ndarrays import CUDA_ADVICE, import_cupy
from fastnorm._gpu.disk_cache import kept_on_disk

FILES = (
    "call",
    "range",
    "memory",
    "team",
    "tour",
    "activation",
    "moments",
    "statistic",
    "forward",
    "backward",
    "rescale",
    "series",
)
# That must fit a multiprocessor together, which leaves each 64, 80, 128, 168 or 255 registers.
RESIDENT_THREADS = (1024, 768, 512, 384, 256)


@cache
def kernel_source() -> str:
    """All the kernels in one string, which is then all that a cache's key needs."""
    folder = resources.files("fastnorm._gpu") / "kernels"
    return "".join(
        f'#line 1 "{name}.cuh"\n{(folder / f"{name}.cuh").read_text("utf-8")}' for name in FILES
    )


def most_resident(name: str, constants: Mapping[str, int]) -> int:
    """Where to start. Each try that spills costs a compilation, and most kernels would."""
    if name == "chunk_moments<float>" and constants["columns"]:
        return 1024  # Its narrow loads need the most threads to keep the memory busy.
    if name == "forward_held<float>" and constants["packs"] * constants["width"] <= 24:
        return 768
    return 512


def sources_of(name: str, constants: Mapping[str, int]) -> Iterator[str]:
    """The variant with ever more registers for each thread. The first that spills none is used."""
    steps = RESIDENT_THREADS[RESIDENT_THREADS.index(most_resident(name, constants)) :]
    for resident in sorted({max(step // constants["threads"], 1) for step in steps}, reverse=True):
        values = "".join(f"{key} = {value}, " for key, value in constants.items())
        declared = f"[[maybe_unused]] constexpr int {values}resident = {resident};"
        yield f"namespace variant {{ {declared} }}\n{kernel_source()}"


@cache
def compiler_options() -> tuple[str, ...]:
    """Raises ImportError, naming the piece, if NVRTC or the headers are missing."""
    from cuda import pathfinder

    try:
        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError as error:
        raise ImportError(f"the GPU kernels need the NVRTC library: {CUDA_ADVICE}") from error
    headers = pathfinder.find_nvidia_header_directory("cudart")
    if headers is None:
        raise ImportError(f"the GPU kernels need CUDA's header cuda_fp16.h: {CUDA_ADVICE}")
    # Only the source says where to fuse a multiply-add, so all variants round alike.
    return "-std=c++17", "--fmad=false", "--device-as-default-execution-space", f"-I{headers}"


def target() -> str:
    """The current device's architecture or, if NVRTC does not know it, PTX for an older one."""
    cuda = import_cupy().cuda
    own, known = int(cuda.Device().compute_capability), cuda.nvrtc.getSupportedArchs()
    if own < min(known):
        raise RuntimeError(
            f"this GPU is sm_{own}, but the installed NVRTC starts at sm_{min(known)}: "
            "install fastnorm's extra `cuda12` in place of `cuda13`"
        )
    return f"sm_{own}" if own in known else f"compute_{max(a for a in known if a < own)}"


@contextmanager
def compiled_program(source: str, name: str, options: tuple[str, ...]) -> Iterator[int]:
    """CuPy's own compiler would flush float32 subnormals, or miss a GPU newer than NVRTC."""
    nvrtc = import_cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"{name} did not compile: {nvrtc.getProgramLog(program)}") from error
        yield program
    finally:
        nvrtc.destroyProgram(program)


def machine_code(source: str, name: str) -> tuple[str, bytes]:
    """The kernel's symbol, and its module for the current device."""
    options, architecture = compiler_options(), target()
    options += (f"-arch={architecture}",)
    nvrtc = import_cupy().cuda.nvrtc
    code_of = nvrtc.getCUBIN if architecture.startswith("sm") else nvrtc.getPTX

    def compile_it() -> bytes:
        with compiled_program(source, name, options) as program:
            return b"%s %s" % (nvrtc.getLoweredName(program, name).encode(), code_of(program))

    key = (source, name, options, nvrtc.getVersion())
    symbol, _, code = kept_on_disk(key, compile_it).partition(b" ")
    return symbol.decode(), code


def load(name: str, constants: Mapping[str, int]) -> Any:
    """A `cupy.cuda.Function` on the current device."""
    cuda = import_cupy().cuda
    local_bytes = cuda.driver.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
    for source in sources_of(name, constants):
        symbol, code = machine_code(source, name)
        module = cuda.Module()
        module.load(code)
        function = module.get_function(symbol)
        if not cuda.driver.funcGetAttribute(local_bytes, function.ptr):
            break
    return function
