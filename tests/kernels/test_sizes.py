"""Sizes and memory orders on each side of every seam: vectors, blocks, tiles and chunks."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest

from tests.support.devices import Cpu, exact_copy
from tests.support.inputs import F32, F64, FLOATS, noise, random_mask
from tests.support.problems import LAYOUTS, SIX_NORMS, build, each, make


def around(*sizes):
    return [size + change for size in sizes for change in (-1, 0, 1)]


class FencedCpu(Cpu):
    """Each array ends at an unreadable page: an overrun faults, with or without a sanitizer."""

    @staticmethod
    def allocate(size):
        end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
        fence = ctypes.c_void_p(pages.ctypes.data + end)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return pages[end - size : end]

    def put(self, array):
        return exact_copy(array, self.allocate)[0]


@pytest.fixture
def fenced(device):
    return FencedCpu(device.name) if device.kind == "cpu" else device


SHORT = [2, 13, *around(4, 8, 16, 32), 49, *around(64), 129]
WITH_EVERY_STEP = {
    **{norm: (norm, {}) for norm in SIX_NORMS},
    "add_layer": ("add_layer", {}),
    "masked_silu": ("instance", {"mask": random_mask((0, 1, 2)), "activation": "silu"}),
    "padded_batch": ("batch", {"mask": random_mask((0, 2))}),
}


@each("layout", LAYOUTS)
@each("variant", WITH_EVERY_STEP)
@each("dtype", FLOATS)
def test_lengths_and_widths_around_each_vector_width(variant, layout, dtype, fenced):
    norm, options = WITH_EVERY_STEP[variant]
    sizes = [(size, 3) for size in SHORT] + [(11, size) for size in [1, *SHORT]]
    for length, width in sizes:
        make(norm, layout, dtype, length, width, **options).check(fenced)


@each("layout", LAYOUTS)
@each("channels", [1, 2, 3, 10, 16, 33])
@each("dtype", FLOATS)
def test_channels_per_group(channels, layout, dtype, fenced):
    for groups, pixels in itertools.product([1, 3, 13], [1, 7, 8, 49]):
        make("group", layout, dtype, channels * pixels, groups, channels=channels).check(fenced)


@each("run", [1, 2, 3, 7, 16, 49, 100])
@each("dtype", FLOATS)
def test_batch_norm_of_small_images(run, dtype, fenced):
    for rows, channels in itertools.product([2, 7, 8, 9, 70], [1, 3, 13]):
        build("batch", (rows, channels, run), (0, 1, 2), dtype, x=noise(50)).check(fenced)


@pytest.mark.large
@each("layout", LAYOUTS)
@each("norm", ["batch", "instance", "group", "layer"])
@each("length", [*around(512, 2048), 4099, *around(32768), 65537])
def test_lengths_around_blocks_and_chunks(norm, layout, length, fenced):
    make(norm, layout, F32, length, width=3, samples=1, x=noise(1e3)).check(fenced)


@pytest.mark.large
@each("norm", ["batch", "instance", "group", "layer"])
@each("width", [341, 342, *around(1024), 2100])
@each("dtype", [F32, FLOATS[0]])
def test_widths_around_a_tile_of_columns(norm, width, dtype, fenced):
    make(norm, "first" if norm == "layer" else "last", dtype, 27, width).check(fenced)


@pytest.mark.large
@pytest.mark.parametrize(
    ("norm", "shape", "layout", "options"),
    [
        ("group", (2, 2060, 9), "last", {"num_groups": 2}),  # a group wider than a tile
        ("group", (1, 96, 3001), "last", {"num_groups": 1}),
        ("group", (1, 80_000, 2), "first", {"num_groups": 2}),
        ("batch", (40, 60, 49), "first", {}),  # short runs that straddle tiles
        ("batch", (3, 2, 40_001), "first", {}),  # chunks that straddle runs
        ("batch", (9000, 2, 5), "first", {}),
        ("batch", (1, 40, 33_001), "last", {}),
        ("batch", (1, 1, 2_200_000), "first", {}),  # more values than the most chunks would hold
        ("layer", (300, 770, 1), "last", {"axis": 1}),  # many tables of weight gradients
        ("rms", (5, 40_001, 1), "last", {"axis": 1}),
        ("layer", (66_000, 3, 1), "last", {"axis": 1}),  # beyond a 16-bit grid
        ("layer", (1, 3, 66_000), "first", {"axis": 1}),
        ("instance", (66_000, 2, 3), "last", {}),
        ("group", (2, 132_000, 2), "first", {"num_groups": 66_000}),
        ("batch", (3, 66_000, 1), "first", {}),
        ("mvn", (66_000, 2, 2), "first", {"axis": 2}),
    ],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_lopsided_shapes(norm, shape, layout, options, device):
    build(norm, shape, LAYOUTS[layout], **options).check(device)


ORDERS = list(itertools.permutations(range(4)))
OPTIONS_ON_FOUR_AXES = {
    "batch": ("batch", {"channel_axis": 2}),
    "instance": ("instance", {"per_sample": True}),
    "group": ("group", {"num_groups": 2}),
    "group_last": ("group", {"num_groups": 3, "channel_axis": -1, "per_sample": True}),
    "layer_tail": ("layer", {"axis": (-3, -2, -1)}),
    "layer_apart": ("layer", {"axis": (3, 1)}),
    "rms_head": ("rms", {"axis": (0, 1)}),
    "add_layer": ("add_layer", {"axis": (0, 2)}),
    "mvn": ("mvn", {"axis": (0, 2, 3), "mask": random_mask((0, 3))}),
}


@each("variant", OPTIONS_ON_FOUR_AXES)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 10, 9, 6), F32), ((9, 4, 2, 33), F64)])
def test_every_memory_order(variant, shape, dtype, fenced):
    norm, options = OPTIONS_ON_FOUR_AXES[variant]
    for order in ORDERS:
        build(norm, shape, order, dtype, **options).check(fenced, out="fresh")


@pytest.mark.large
@each("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0), (1, 2, 0), (2, 0, 1)])
@each("shape", [(300, 4, 250), (9, 3, 8000), (9000, 3, 8)])
def test_long_groups_whose_weight_varies_on_both_sides_of_a_kept_axis(shape, order, device):
    build("layer", shape, order, axis=(0, 2), x=noise(1e3)).check(device)


@each("norm", ["layer", "rms", "mvn"])
@each("axis", [None, (), 0, (0, 2, 4), (1, 3), (0, 1, 3, 5)])
def test_any_set_of_axes(norm, axis, device):
    build(norm, (3, 2, 5, 2, 4, 3), tuple(range(6)), axis=axis).check(device, out="fresh")
