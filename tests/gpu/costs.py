"""What the kernels cost, counted in their machine code. None of it is a speed.

`python -m tests.gpu.costs` prints the figures of docs/gpu.md.
"""

import math
from functools import cache

import ml_dtypes

from tests.gpu.nvrtc import compile_kernel
from tests.gpu.steps import step

ARCHITECTURES = ("sm_90", "sm_120")
REGISTERS = 65536  # of a multiprocessor
MOST_THREADS = {"sm_90": 2048, "sm_120": 1536}
IMAGES = (64, 320, 64, 64)


@cache
def channels_last():
    """The launches of chunk_moments, merge_moments and normalize."""
    return step("group_norm", IMAGES, ml_dtypes.bfloat16, True, num_groups=32).forward


@cache
def layer_norm(dtype):
    return step("layer_norm", (4096, 768), dtype).forward[0]


def loops(code):
    """The spans of the branches that go back."""
    return [range(at.target, i + 1) for i, at in enumerate(code) if (at.target or i) < i]


def tile_loop(code):
    return max(loops(code), key=lambda span: sum("LDG" in code[i].opcode for i in span), default=())


def per_value(made, values, architecture, counts=lambda instruction: True):
    """The instructions of all threads over the launch's values, as if none were ever skipped.

    The loop over tiles turns as often as the values need, and any other once for each warp.
    """
    code, threads = compile_kernel(made.kernel, architecture).instructions, math.prod(made.block)
    share = values / (made.blocks * threads)
    turns = [1] * len(code)
    for span in loops(code):
        is_main = made.kernel.chunked and span == tile_loop(code)
        for i in span:
            turns[i] *= share / (made.kernel.packs * made.kernel.width) if is_main else threads / 32
    return sum(n for n, instruction in zip(turns, code, strict=True) if counts(instruction)) / share


def float64_per_value(made, values, architecture):
    return per_value(made, values, architecture, lambda instruction: instruction.is_float64)


def set_up(made, architecture):
    """The instructions outside the loop over tiles."""
    code = compile_kernel(made.kernel, architecture).instructions
    return len(code) - len(tile_loop(code))


def occupancy(made, architecture):
    """In percent, as far as registers decide it."""
    threads = math.prod(made.block)
    registers = -(-compile_kernel(made.kernel, architecture).registers // 8) * 8  # given in eights
    return 100 * min(REGISTERS // (registers * threads) * threads / MOST_THREADS[architecture], 1)


def table(architecture):
    moments, _, normalize = channels_last()
    single, half = layer_norm("float32"), layer_norm(ml_dtypes.bfloat16)
    images, rows = math.prod(IMAGES), 4096 * 768
    return {
        "chunk_moments: instructions a value": per_value(moments, images, architecture),
        "chunk_moments: float64 a value": float64_per_value(moments, images, architecture),
        "chunk_moments: occupancy": occupancy(moments, architecture),
        "normalize: instructions of set-up": set_up(normalize, architecture),
        "float32 rows: instructions a value": per_value(single, rows, architecture),
        "float32 rows: float64 a value": float64_per_value(single, rows, architecture),
        "float32 rows: occupancy": occupancy(single, architecture),
        "bfloat16 rows: instructions a value": per_value(half, rows, architecture),
        "bfloat16 rows: float64 a value": float64_per_value(half, rows, architecture),
        "bfloat16 rows: occupancy": occupancy(half, architecture),
    }


if __name__ == "__main__":
    columns = [table(architecture) for architecture in ARCHITECTURES]
    print(f"{'':40}" + "".join(f"{architecture:>8}" for architecture in ARCHITECTURES))
    for name in columns[0]:
        print(f"{name:40}" + "".join(f"{column[name]:8.3g}" for column in columns))
