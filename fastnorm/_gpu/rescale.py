"""Queues the kernel of kernels/rescale.cuh on the current device and stream."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastnorm._arrays import View
from fastnorm._gpu import compiler
from fastnorm._gpu.plan import Options, Variant
from fastnorm._gpu.walk import Dimension, Walk, ceil_div, divisor, volume

THREADS, VALUES = 256, 4  # in a block; for each thread
MOST_LOOPS = 40  # Each has two or more turns, so no device holds an array that needs more.


def variant_for(rank: int, x: int, y: int) -> Variant:
    loops = [Dimension(2, (0, 0, 0, 0))] * rank  # Only their number is compiled in.
    walk = Walk(cells=loops, items=(), threads=THREADS, members=1, packs=VALUES)
    return Variant("rescale", "double", Options(x=x, y=y), walk.layout())


def run(loops: Sequence[Dimension], operands: Sequence[View], inverse: bool) -> None:
    """`operands` are x, y, mean and scale, and the loops have their strides in bytes."""
    count = volume(loops)
    words = [*(operand.pointer for operand in operands), count, inverse]
    for size, strides in loops:
        words += *divisor(size), *(stride % 2**64 for stride in strides)
    call = np.zeros(6 + 7 * MOST_LOOPS, np.uint64)  # `struct Rescaling`
    call[: len(words)] = np.array(words, np.uint64)
    kernel = compiler.kernel_for(variant_for(len(loops), operands[0].dtype, operands[1].dtype))
    grid = (ceil_div(count, THREADS * VALUES),)
    kernel(grid, (THREADS,), (call.view(f"V{call.nbytes}"),), shared_mem=0)
