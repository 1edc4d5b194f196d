"""What the kernels cost, in counts. Nothing here depends on a time."""

import pytest

from tests.gpu import costs
from tests.gpu.nvrtc import compile_kernel
from tests.gpu.steps import step
from tests.support.problems import each

pytestmark = pytest.mark.usefixtures("emulated")
each_architecture = each("architecture", costs.ARCHITECTURES)

# The channels that Stable Diffusion's UNet normalizes at each halving of its latent image.
UNET = {
    1: (320, 640, 960),
    2: (320, 640, 960, 1280, 1920),
    4: (640, 1280, 1920, 2560),
    8: (1280, 2560),
}


@each_architecture
def test_the_machine_code_stays_slim(architecture):
    counts = costs.table(architecture)
    assert counts["chunk_moments: instructions a value"] <= 14
    assert counts["normalize: instructions of set-up"] <= 300
    assert max(count for name, count in counts.items() if "float64" in name) <= 0.75
    assert counts["chunk_moments: occupancy"] >= 50
    assert counts["float32 rows: occupancy"] >= 37


@each_architecture
def test_the_counts_see_the_whole_of_a_kernel(architecture):
    """The loop that is found holds one tile's loads and stores, and there is no other."""
    moments, _, normalize = costs.channels_last()
    for made, stores in ((moments, 0), (normalize, normalize.kernel.packs)):
        code = compile_kernel(made.kernel, architecture).instructions
        (loop,) = costs.loops(code)
        opcodes = [code[i].opcode[:3] for i in loop]
        assert (opcodes.count("LDG"), opcodes.count("STG")) == (made.kernel.packs, stores)
    rows = compile_kernel(costs.layer_norm("float32").kernel, architecture)
    assert costs.loops(rows.instructions) == []
    assert any(instruction.is_float64 for instruction in rows.instructions)


def test_two_images_fill_132_multiprocessors():
    moments = step("group_norm", (2, 320, 64, 64), "float16", True, num_groups=32).forward[0]
    assert moments.blocks >= 132


@each("operator", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(("length", "passes"), [(8192, 3), (8196, 5), (2**17, 5)])
def test_backward_reads_long_rows_at_most_twice(operator, length, passes):
    kernels = [made.kernel for made in step(operator, (64, length), "float32").backward]
    assert sum(dtype >= 0 for k in kernels for dtype in (k.x, k.dy, k.dx)) == passes


def test_rms_norm_keeps_no_sums_for_a_bias(emulated):
    cuda, sizes, scratch = emulated.xp.cuda, [], {}
    with cuda.using_allocator(lambda size: sizes.append(size) or cuda.MemoryPool().malloc(size)):
        for operator in ("rms_norm", "layer_norm"):
            step(operator, (512, 4096), "float32")
            scratch[operator] = sizes[-1]  # The partial sums are allocated last.
    assert 2 * scratch["rms_norm"] == scratch["layer_norm"]


def distinct(steps):
    return len({repr(kernel) for each in steps for kernel in each.kernels})


def test_sequences_of_many_lengths_share_a_few_kernels():
    lengths = range(100, 100 + 200 * 97, 97)
    assert distinct(step("instance_norm", (4, 64, n), "float32") for n in lengths) <= 20


@each("last", [False, True])
def test_images_of_many_sizes_share_a_few_kernels(last):
    shapes = [
        (2, channels, side // shrink, side // shrink)
        for side in range(32, 96, 8)
        for shrink, widths in UNET.items()
        for channels in widths
    ]
    options = {"num_groups": 32, "activation": "silu"}
    assert distinct(step("group_norm", s, "float16", last, **options) for s in shapes) <= 30


@each("length", [5120, 6144, 7168])
def test_a_held_row_of_features_has_no_padding(length):
    assert all(kernel.whole for kernel in step("rms_norm", (8, length), "float32").kernels[:2])
