"""Turns a variant into a CuPy kernel. CuPy compiles it on first use and keeps it on disk."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any

from fastnorm._arrays.ndarrays import CUDA_ADVICE, import_cupy

if TYPE_CHECKING:
    from fastnorm._gpu.plan import Variant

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
# That must fit a multiprocessor together, which leaves each 128, 168 or 255 registers.
RESIDENT_THREADS = (512, 384, 256)


@cache
def kernel_source() -> str:
    """All the kernels in one string, since CuPy's cache does not look inside included files."""
    folder = resources.files("fastnorm._gpu") / "kernels"
    return "".join(
        f'#line 1 "{name}.cuh"\n{(folder / f"{name}.cuh").read_text("utf-8")}' for name in FILES
    )


def sources_of(variant: Variant) -> Iterator[str]:
    """The variant with ever more registers for each thread. The first that spills none is used."""
    fitting = {max(threads // variant.layout.threads, 1) for threads in RESIDENT_THREADS}
    for resident in sorted(fitting, reverse=True):
        constants = variant.options._asdict() | variant.layout._asdict() | {"resident": resident}
        values = ", ".join(f"{name} = {value:d}" for name, value in constants.items())
        yield f"namespace variant {{ [[maybe_unused]] constexpr int {values}; }}\n{kernel_source()}"


def name_of(variant: Variant) -> str:
    return f"{variant.kernel}<{variant.real}>"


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


@cache
def kernel_for(variant: Variant) -> Any:
    """A `cupy.RawKernel`, which loads itself on each device that it is called on."""
    cupy, name = import_cupy(), name_of(variant)
    for source in sources_of(variant):
        module = cupy.RawModule(code=source, options=compiler_options(), name_expressions=[name])
        kernel = module.get_function(name)
        if kernel.local_size_bytes == 0:
            break
    return kernel
