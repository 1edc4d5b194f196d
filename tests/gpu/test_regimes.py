"""Each regime at its true thresholds, on the smallest inputs that reach it."""

import math
import mmap

import numpy as np
import pytest

import fastnorm
from tests.gpu.devices import KERNELS, TUNINGS, UNPLANNED, Emulated
from tests.gpu.emulator.driver import on_device
from tests.support.bounds import assert_same_bits
from tests.support.devices import exact_copy
from tests.support.inputs import F16, F32, F64, noise, random_mask
from tests.support.problems import LAYOUTS, build, each, make

pytestmark = pytest.mark.usefixtures("emulated")

HELD = {"forward_held", "backward_held", "merge_parameters"}
SPLIT = set(KERNELS) - {"forward_held", "backward_held"} - UNPLANNED
SPLIT_ROWS = SPLIT - {"input_gradient"}

# The norm, its (N, C, T), where C lies, its options, and the kernels that it must reach.
REGIMES = {
    "short_rows": ("layer", (70, 96, 1), "last", {"axis": 1}, HELD),
    "warp_rows": ("rms", (19, 768, 1), "last", {"axis": 1}, HELD),
    "long_rows": ("add_layer", (9, 4096, 1), "last", {"axis": 1}, HELD),
    "five_warps": ("layer", (9, 2560, 1), "last", {"axis": 1}, HELD),
    "ragged_rows": ("layer", (9, 3001, 1), "last", {"axis": 1}, HELD),
    "across_channels": ("layer", (2, 96, 49), "first", {"axis": 1}, HELD),
    "held_planes": ("instance", (1, 2, 8192), "first", {}, HELD),
    "small_images": ("batch", (32, 5, 49), "first", {}, HELD),
    "split_rows": ("layer", (2, 40_000, 1), "last", {"axis": 1}, SPLIT_ROWS),
    "split_rms": ("add_rms", (3, 20_000, 1), "last", {"axis": 1}, SPLIT_ROWS),
    "few_huge_groups": ("group", (1, 6, 20_000), "first", {"num_groups": 2}, SPLIT),
    "batch_first": ("batch", (13, 2, 3136), "first", {}, SPLIT),
    "batch_columns": ("batch", (2, 24, 3000), "last", {}, SPLIT),
    "three_columns": ("instance", (1, 3, 20_000), "last", {}, SPLIT),
    "group_columns": ("group", (1, 40, 3000), "last", {"num_groups": 4}, SPLIT),
}


def problem_of(regime, dtype, **more):
    norm, shape, layout, options, _ = REGIMES[regime]
    return build(norm, shape, LAYOUTS[layout], dtype, **options, **more)


def kernels_of(device):
    return {made.kernel.kind for made in device.launched}


@each("dtype", [F16, F32, F64])
@each("regime", REGIMES)
def test_each_regime(regime, dtype, emulated):
    problem_of(regime, dtype, x=noise(1e3)).check(emulated)
    assert kernels_of(emulated) == REGIMES[regime][-1]


@each("regime", [name for name, regime in REGIMES.items() if "axis" not in regime[3]])
def test_each_regime_with_a_mask_and_an_activation(regime, emulated):
    problem = problem_of(regime, F16, mask=random_mask((0, 1, 2)), activation="silu")
    problem.check(emulated, out="in_place")


@each("tuning", TUNINGS)
def test_each_tuning_forces_its_regime_on_a_small_input(tuning):
    device = Emulated(tuning)
    with device.active():
        make("group", "last").check(device)
        make("layer", "last").check(device)
    layouts = [made.kernel for made in device.launched]
    assert ("forward_held" in kernels_of(device)) == (tuning in ("default", "long"))
    assert tuning != "long" or any(made.block[0] > 32 for made in device.launched)
    assert tuning != "split" or any(layout.chunked and not layout.columns for layout in layouts)
    assert tuning != "columns" or any(layout.chunked and layout.columns for layout in layouts)


class Unaligned(Emulated):
    """Arrays of this many dimensions start one element past a multiple of 16 bytes."""

    def __init__(self, tuning, rank):
        super().__init__(tuning)
        self.rank = rank

    def put(self, array):
        skip = array.itemsize * (array.ndim == self.rank)
        copy, _ = exact_copy(array, lambda size: np.empty(size + skip, np.uint8)[skip:])
        return on_device(copy)


@each("tuning", TUNINGS)
@each("layout", LAYOUTS)
@each("norm", ["group", "add_layer"])
@each("dtype", [F16, F32, F64])
def test_alignment_changes_no_bit(norm, layout, dtype, tuning):
    problem = make(norm, layout, dtype, length=144, width=8)
    results = []
    for rank in (None, 1, 3):
        device = Unaligned(tuning, rank)
        with device.active():
            results.append(problem.check(device))
        options = [made.kernel for made in device.launched]
        assert all(o.aligned for o in options) == (rank != 3)
        assert all(o.aligned_small for o in options) == (rank != 1)
    for result in results[1:]:
        result.assert_same_bits(results[0])


@each("layout", LAYOUTS)
@each("norm", ["layer", "inference"])
def test_the_far_end_of_over_2_to_the_32_elements(norm, layout, emulated):
    """Only the blocks at each end run, so the pages between are never touched."""

    def call(x):
        x = on_device(x if layout == "first" else x.transpose(0, 2, 1))
        if norm == "layer":
            return fastnorm.layer_norm(x, axis=1, out=x)
        mean, var = (emulated.put(np.full(x.shape[1], value)) for value in (0.5, 4.0))
        return fastnorm.batch_norm(x, running_mean=mean, running_var=var, out=x)

    sample = np.random.default_rng(0).standard_normal((1, 64, 2**14)).astype(F16)
    x = untouched((2**12 + 1, 64, 2**14), F16)
    x[-1] = sample[0]
    emulated.ends = 2
    call(x)
    emulated.ends = 0
    call(sample)
    assert_same_bits(x[-1, -1, -8:], sample[0, -1, -8:])


def untouched(shape, dtype):
    """Zeros that take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    return np.frombuffer(memory, dtype).reshape(shape)
