"""Turns a variant into a loaded kernel. CuPy compiles it on first use and keeps it on disk."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources
from typing import Any

from fastnorm._arrays.ndarrays import CUDA_ADVICE, import_cupy

FILES = (
    "call",
    "memory",
    "team",
    "walk",
    "activation",
    "moments",
    "forward",
    "backward",
    "rescale",
)
# That must fit a multiprocessor together, which leaves each 64, 128, 168 or 255 registers.
RESIDENT_THREADS = (1024, 512, 384, 256)


@cache
def kernel_source() -> str:
    """All the kernels in one string, since CuPy's cache does not look inside included files."""
    folder = resources.files("fastnorm._gpu") / "kernels"
    return "".join(
        f'#line 1 "{name}.cuh"\n{(folder / f"{name}.cuh").read_text("utf-8")}' for name in FILES
    )


def sources_of(name: str, constants: Mapping[str, int]) -> Iterator[str]:
    """The variant with ever more registers for each thread. The first that spills none is used."""
    # Narrow loads need the most threads to keep the memory busy. Other kernels rarely fit so few.
    is_narrow = name.startswith("chunk_moments") and constants["columns"]
    steps = RESIDENT_THREADS[0 if is_narrow else 1 :]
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
    return "-std=c++17", "--fmad=false", f"-I{headers}"


def load(name: str, constants: Mapping[str, int]) -> Any:
    """A `cupy.cuda.Function` on the current device."""
    cupy = import_cupy()
    for source in sources_of(name, constants):
        module = cupy.RawModule(code=source, options=compiler_options(), name_expressions=[name])
        kernel = module.get_function(name)
        if kernel.local_size_bytes == 0:
            break
    return kernel.kernel
