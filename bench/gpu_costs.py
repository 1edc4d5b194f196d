"""What the GPU back end costs, as far as that can be counted without a device.

It runs the real CuPy over the tests' double of the driver, so it needs a process of its own.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastnorm
from bench.options import Options
from bench.report import Report, Target, duration
from bench.timing import measure
from fastnorm.torch._distributed import merge_stacked
from tests.gpu.emulator import driver
from tests.gpu.nvrtc import compile_kernel
from tests.gpu.steps import Step, blank, step

REGISTERS, THREADS, MULTIPROCESSORS = 65536, 2048, 132  # an H100's; the first two for each
LENGTHS = range(100, 100 + 200 * 97, 97)
# The channels that Stable Diffusion's UNet normalizes at each halving of its latent image.
UNET = {
    1: (320, 640, 960),
    2: (320, 640, 960, 1280, 1920),
    4: (640, 1280, 1920, 2560),
    8: (1280, 2560),
}
LATENT_SIDES = range(32, 96, 8)

METHOD = (
    "No kernel runs, so nothing here is a GPU's speed. Host times are of layer norm on 128×768 "
    "CuPy arrays, from CuPy's pool, and leave out the driver's own share of a launch. Registers "
    "and instructions are NVRTC's for sm_90, and a PTX division or root counts as one instruction."
)


def run(options: Options) -> Report:
    return Report("gpu_costs", [], [*host_times(options.rounds), *counts()], [METHOD])


def host_times(rounds: int) -> list[Target]:
    cupy = driver.install()
    rows, weight = blank((4096, 768), "float32"), blank((768,), "float32")
    x, small, unit = rows[:128], torch.ones(1, 768), torch.ones(768)

    def each_once(arrays: list[object]) -> float:
        start = time.perf_counter()
        for array in arrays:
            fastnorm.layer_norm(array, weight, weight)
        return time.perf_counter() - start

    with (
        driver.listening(None),
        mock.patch.object(cupy.cuda.driver, "launchKernel", lambda *_: None),
        cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc),
    ):
        _, stats = fastnorm.layer_norm(x, weight, weight, return_stats=True)
        contenders = {
            "forward": partial(fastnorm.layer_norm, x, weight, weight),
            "backward": partial(fastnorm.layer_norm_backward, x, x, stats, weight, weight),
            "torch": partial(torch.nn.functional.layer_norm, small, (768,), unit, unit),
        }
        seconds = measure(contenders, rounds, pause=False)
        each_once([rows])  # The pool then has a block for any of the shapes.
        fresh = [[rows[: first + n] for n in range(200)] for first in range(200, 4000, 200)]
        new, repeated = map(
            min, zip(*[(each_once(f), each_once([x] * 200)) for f in fresh], strict=True)
        )
    return [
        *[
            Target(
                f"host time {name} ({duration(seconds[name])}) over torch's 1×768 CPU call",
                seconds[name] / seconds["torch"],
                at_most=most,
            )
            for name, most in (("forward", 2.5), ("backward", 5))
        ],
        Target("a new shape over a repeated one", new / repeated, at_most=2),
    ]


def counts() -> list[Target]:
    moments = step("group_norm", (2, 320, 64, 64), "float16", True, num_groups=32).forward[0]
    return [
        *[
            Target(f"passes in {name} backward, rows of {size}", passes(name, size), at_most=most)
            for name in ("layer_norm", "rms_norm")
            for size, most in ((16384, 3), (131072, 5))
        ],
        Target(
            "scratch of RMS backward over layer's",
            scratch("rms_norm") / scratch("layer_norm"),
            at_most=0.5,
        ),
        *[
            Target(
                f"float64 instructions for each value, rows of {size}", doubles(size), at_most=0.5
            )
            for size in (768, 8192)
        ],
        Target("channels-last moments: occupancy, %", occupancy(moments), at_least=50),
        Target("its blocks on 2×320×64×64", moments.blocks, at_least=MULTIPROCESSORS),
        Target("kernels for instance norm at 200 lengths", distinct(instance_norms()), at_most=20),
        Target("kernels for a UNet at eight sizes", distinct(unet_norms(False)), at_most=30),
        Target("the same, channels-last", distinct(unet_norms(True)), at_most=30),
        Target(
            "operations to merge 64 ranks over 2",
            merge_operations(64) / merge_operations(2),
            at_most=1,
        ),
    ]


def passes(operator: str, length: int) -> int:
    """How often a full-size array is read or written."""
    kernels = [made.kernel for made in step(operator, (64, length), "float32").backward]
    return sum(dtype >= 0 for kernel in kernels for dtype in (kernel.x, kernel.dy, kernel.dx))


def scratch(operator: str) -> int:
    """The bytes of partial sums, which are the last that a backward pass allocates."""
    cuda, sizes = driver.install().cuda, []
    with cuda.using_allocator(lambda size: sizes.append(size) or cuda.MemoryPool().malloc(size)):
        step(operator, (512, 4096), "float32")
    return sizes[-1]


def doubles(length: int) -> float:
    """In float32 layer norm's forward kernel, which has no loop."""
    kernel = step("layer_norm", (64, length), "float32").forward[0].kernel
    # What follows the last store of y is the work of one thread in each team.
    shared_by_all = compile_kernel(kernel).ptx.rpartition("st.global.v4")[0]
    arithmetic = re.findall(r"^\s(?!ld|st|mov|selp)\w+\S*\.f64", shared_by_all, re.MULTILINE)
    return len(arithmetic) / (kernel.packs * kernel.width)


def occupancy(made: driver.Launch) -> float:
    threads = made.block[0] * made.block[1]
    registers = -(-compile_kernel(made.kernel).registers // 8) * 8  # They are given out in eights.
    return 100 * min(REGISTERS // (registers * threads) * threads / THREADS, 1)


def instance_norms() -> Iterable[Step]:
    return (step("instance_norm", (4, 64, length), "float32") for length in LENGTHS)


def unet_norms(last: bool) -> Iterable[Step]:
    for side in LATENT_SIDES:
        for shrink, widths in UNET.items():
            for channels in widths:
                shape = (2, channels, side // shrink, side // shrink)
                yield step("group_norm", shape, "float16", last, num_groups=32, activation="silu")


def distinct(steps: Iterable[Step]) -> int:
    """Forward and backward kernels together."""
    return len({repr(kernel) for each in steps for kernel in each.kernels})


def merge_operations(ranks: int) -> int:
    """Each of torch's operations in SyncBatchNorm's merge is at most one launch."""
    operations, messages = [], torch.ones(ranks, 3, 8, dtype=torch.float64)

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            operations.append(operation)
            return operation(*arguments, **options or {})

    with Counting():
        merge_stacked(messages)
    return len(operations)
