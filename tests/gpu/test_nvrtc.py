"""The kernels as NVRTC compiles them. This guards speed; it does not measure it."""

import re

import numpy as np
import pytest

import fastnorm
from fastnorm import _core
from tests.gpu.devices import KERNELS, UNPLANNED
from tests.gpu.emulator.driver import launches_of
from tests.gpu.nvrtc import compile_kernel, compile_source
from tests.gpu.steps import blank, step
from tests.support.inputs import F16, F32, F64
from tests.support.problems import each

pytestmark = pytest.mark.usefixtures("emulated")

ABSENT, BF16 = -1, np.dtype(pytest.importorskip("ml_dtypes").bfloat16)
# The operator, the shape, and whether the channels are last.
REGIMES = {
    "short_rows": ("layer_norm", (4096, 96), False),
    "long_rows": ("layer_norm", (4096, 8192), False),
    "longest_held": ("group_norm", (8, 32, 16384), False),
    "split_rows": ("layer_norm", (512, 2**17), False),
    "few_huge_groups": ("group_norm", (1, 128, 512 * 512), False),
    "batch_first": ("batch_norm", (32, 64, 56 * 56), False),
    "columns": ("group_norm", (2, 320, 64 * 64), True),
}


def pytest_generate_tests(metafunc):
    """A kernel takes up to a second to compile, so most of the grid waits for --grid."""
    grid = metafunc.config.getoption("--grid")
    if "architecture" in metafunc.fixturenames:
        metafunc.parametrize("architecture", ["sm_80", "sm_90", "sm_120"] if grid else ["sm_90"])
    if "float_type" in metafunc.fixturenames:
        metafunc.parametrize("float_type", [F16, BF16, F32, F64] if grid else [BF16, F32], ids=str)


def both_ways(regime, dtype, **options):
    operator, shape, last = REGIMES[regime]
    return step(operator, shape, dtype, last, num_groups=32, **options).kernels


def forward(regime, dtype, **options):
    operator, shape, last = REGIMES[regime]
    norm = _core.define(operator, blank(shape, dtype, last), num_groups=32)
    return [made.kernel for made in launches_of(norm.forward, **options)]


def check(kernels, architecture, vectors=True):
    """Nothing leaves the registers, and each pack of a tile is one access."""
    for kernel in kernels:
        compiled = compile_kernel(kernel, architecture)
        assert compiled.local_bytes == 0, kernel
        assert "warning" not in compiled.log
        assert not re.search(r"\b(atom|red)\.", compiled.ptx), kernel
        if not vectors or kernel.kind.startswith("merge"):
            continue
        narrow = {"chunk_moments": (8, 8, 8, 16), "input_gradient": (8, 8, 16, 16)}  # by x's type
        size = narrow[kernel.kind][kernel.x] if kernel.columns and kernel.kind in narrow else 16
        inputs = 1 + sum(t != ABSENT for t in (kernel.dy, kernel.residual, kernel.dtotal))
        outputs = sum(t != ABSENT for t in (kernel.y, kernel.dx, kernel.residual))
        assert compiled.access_sizes("ld").count(size) >= inputs * kernel.packs, kernel
        assert compiled.access_sizes("st").count(size) >= outputs * kernel.packs, kernel


def test_the_regimes_reach_every_kernel():
    reached = {kernel.kind for regime in REGIMES for kernel in both_ways(regime, F32)}
    assert reached == set(KERNELS) - UNPLANNED


@each("regime", REGIMES)
def test_each_regime_and_type(regime, float_type, architecture):
    check(both_ways(regime, float_type), architecture)


@each("activation", ["silu", "gelu", "gelu_tanh", "leaky_relu"])
@each("regime", ["longest_held", "columns"])
def test_masks_and_activations(regime, activation, architecture):
    samples, _, pixels = REGIMES[regime][1]
    mask = blank((samples, 1, pixels), bool) if activation == "silu" else None
    check(both_ways(regime, BF16, activation=activation, mask=mask), architecture)


@each("last", [False, True])
def test_inference(last, architecture):
    made = step("batch_norm", (32, 64, 56 * 56), BF16, last, given=True, activation="relu")
    check(made.kernels, architecture)


@each("length", [96, 8192, 2**17])
def test_add_rms_norm(length, architecture):
    check(step("rms_norm", (512, length), BF16, residual=True).kernels, architecture)


def test_half_of_a_multiprocessor_fits_the_moments_of_columns(float_type, architecture):
    kernel = both_ways("columns", float_type)[0]
    assert compile_kernel(kernel, architecture).registers <= (128 if float_type == F64 else 64)


@each("dtype", ["uint8", "int16", "uint16"])
def test_integer_input(dtype, architecture):
    """A pack fills 16 bytes of y."""
    kernels = forward("longest_held", dtype) + forward("columns", dtype)
    check(kernels, architecture, vectors=False)
    loads = compile_kernel(kernels[0], architecture).access_sizes("ld")
    assert loads.count(4 * np.dtype(dtype).itemsize) >= kernels[0].packs


@each("dtype", ["int8", "uint8"])
@each("last", [False, True])
def test_the_int8_kernel_moves_16_bytes_and_rounds_twice(last, dtype, architecture):
    x, scale = blank((32, 64, 56 * 56), dtype, last), blank((64,), F32)
    norm = _core.define("batch_norm", x, scale, scale)
    factors, made = launches_of(norm.requantize, scale, scale, (0.0, 1.0), 1.0)
    check([factors.kernel], architecture, vectors=False)
    check([made.kernel], architecture)
    assert "fma." not in compile_kernel(made.kernel, architecture).ptx


@each("regime", ["longest_held", "columns"])
def test_z_scores_with_gaps(regime, float_type, architecture):
    check(forward(regime, float_type, skips_nan=True, ddof=1), architecture)


def test_known_statistics(architecture):
    for dtype in (np.uint8, F64):
        x = blank((4, 3, 5), dtype)
        (made,) = launches_of(fastnorm.standardize, x, [0, 1, 2], [1, 2, 3], channel_axis=1)
        check([made.kernel], architecture, vectors=False)


@each("options", [{"window": 3}, {"by": [0, 1, 0, 1]}, {"weights": np.ones(4)}])
def test_groups_weights_and_windows(options, float_type, architecture):
    (made,) = launches_of(fastnorm.zscore, blank((4, 3), float_type), **options)
    check([made.kernel], architecture, vectors=False)


@each("length", [1, 49, 771, 4095, 8191])
def test_odd_lengths(length, architecture):
    check(step("layer_norm", (512, length), F32).kernels, architecture, vectors=False)


def test_only_the_unaligned_arrays_get_narrow_accesses(architecture):
    weight = blank((8192,), F32, skip=1)
    (made,) = launches_of(fastnorm.layer_norm, blank((8, 8192), F32), weight)
    check([made.kernel], architecture)
    (made,) = launches_of(fastnorm.layer_norm, blank((8, 8192), F32, skip=1), weight)
    compiled = compile_kernel(made.kernel, architecture)
    assert max(compiled.access_sizes("ld") + compiled.access_sizes("st")) < 16


@each("modern", ["sm_100", "sm_120"])
def test_types_chosen_at_run_time_leave_no_stack_frame(modern):
    x, running = blank((32, 64, 56 * 56), F32), blank((2, 64), F16)
    update = {"running_mean": running[0], "running_var": running[1], "training": True}
    kernels = [
        launches_of(fastnorm.batch_norm, x, **update)[1].kernel,
        launches_of(fastnorm.batch_norm, x[:1], **update)[0].kernel,
        step("batch_norm", x.shape, F32, given=True).forward[-1].kernel,
        step("layer_norm", (64, 96), F32).backward[-1].kernel,
    ]
    kinds = ["merge_moments", "forward_held", "normalize", "merge_parameters"]
    assert [kernel.kind for kernel in kernels] == kinds
    check(kernels, modern, vectors=False)


def test_an_array_that_leaves_the_registers_shows():
    source = """__global__ void indexed(float* x, int i) {
        float held[64];
        for (int j = 0; j < 64; ++j) held[j] = x[j] * j;
        for (int j = 0; j < i; ++j) held[int(x[j])] += 1;
        x[0] = held[threadIdx.x];
    }"""
    assert compile_source(source, "indexed", "sm_90").local_bytes >= 256
