"""No full-size temporary: with out=, a call on 256 MB raises peak memory by under 5% of that.

The calls run in a process of their own, whose allocator has no freed memory to hide one in.
"""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fastnorm

BYTES = 256 * 2**20
CHANNELS, SIDE = 256, 128
ORDERS = {"first": (0, 1, 2, 3), "last": (0, 2, 3, 1)}

# Each call's function, type, and options beside its weight and bias.
CALLS = {
    "batch": ("batch_norm", "float32", {}),
    "instance": ("instance_norm", "float32", {}),
    "group": ("group_norm", "float32", {}),
    "layer": ("layer_norm", "float32", {"axis": 1}),
    "rms": ("rms_norm", "float32", {"axis": 1}),
    "mvn": ("mvn", "float32", {"axis": (1, 2, 3)}),
    "add_layer": ("add_layer_norm", "float32", {"axis": 1}),
    "half_group_silu": ("group_norm", "float16", {"activation": "silu"}),
    "masked_batch": ("batch_norm", "float32", {"mask": (0, 2, 3)}),
    "masked_group": ("group_norm", "float16", {"mask": (0, 2, 3)}),
    "masked_columns": ("instance_norm", "float32", {"mask": (0, 3)}),
}
INTEGERS = ["uint8", "int16", "uint16"]


def growth(call):
    """How far a call raises the peak of resident memory, in bytes."""

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present.
    before = peak()
    call()
    return peak() - before


def image_batch(memory, dtype, layout):
    order = ORDERS[layout]
    shape = (-1, CHANNELS, SIDE, SIDE)
    return memory.view(dtype).reshape([shape[a] for a in order]).transpose(np.argsort(order))


def measure_call(function, options, x, other, out):
    options, ones = dict(options), np.ones(CHANNELS, np.float32)
    if varies := options.get("mask"):
        options["mask"] = np.ones([n if a in varies else 1 for a, n in enumerate(x.shape)], bool)
    positional = {"group_norm": [32, ones, ones], "rms_norm": [ones], "mvn": []}
    positional = positional.get(function, [ones, ones])
    forward, backward = getattr(fastnorm, function), getattr(fastnorm, f"{function}_backward")
    if function.startswith("add_"):
        forward = partial(forward, x, other, *positional, total_out=other)
        backward = partial(backward, x, x, other)
    else:
        forward, backward = partial(forward, x, *positional), partial(backward, other, x)
    forward_growth = growth(lambda: forward(**options, out=out))
    stats = forward(**options, out=out, return_stats=True)[-1]
    return max(forward_growth, growth(lambda: backward(stats, *positional, **options, out=out)))


def measure():
    pattern = np.random.default_rng(0).integers(0x30, 0x40, 2**16 + 1, np.uint8)  # Ordinary floats.
    memory = [np.resize(pattern, BYTES) for _ in range(3)]
    fastnorm.mvn(memory[0][: 2**22].view(np.float32), axis=0)  # Loads the engine, starts threads.
    growths = {"a copy": growth(memory[0].copy)}
    for layout in ORDERS:
        for name, (function, dtype, options) in CALLS.items():
            arrays = [image_batch(m, dtype, layout) for m in memory]
            growths[f"{name}-{layout}"] = measure_call(function, options, *arrays)
        for dtype in INTEGERS:
            out = image_batch(memory[2], "float32", layout)
            x = image_batch(memory[0], dtype, layout)
            growths[f"{dtype}-{layout}"] = max(
                growth(partial(fastnorm.moments, x, axis=(0, 2, 3))),
                growth(partial(fastnorm.mvn, x[: len(out)], axis=(2, 3), out=out)),
            )
    rows, out = (m.view(np.float32).reshape(-1, 8) for m in memory[::2])
    growths["short_rows"] = growth(partial(fastnorm.layer_norm, rows, out=out))
    growths["short_columns"] = growth(
        partial(fastnorm.mvn, rows.reshape(8, -1), axis=0, out=out.reshape(8, -1))
    )
    return growths


@pytest.fixture(scope="module")
def growths():
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    return json.loads(subprocess.check_output([sys.executable, __file__]))


def test_the_measure_sees_a_copy(growths):
    assert growths["a copy"] > 0.95 * BYTES


@pytest.mark.parametrize(
    "call",
    [f"{name}-{layout}" for name in [*CALLS, *INTEGERS] for layout in ORDERS]
    + ["short_rows", "short_columns"],
)
def test_peak_memory_grows_by_under_5_percent(call, growths):
    assert growths[call] < 0.05 * BYTES


if __name__ == "__main__":
    print(json.dumps(measure()))
