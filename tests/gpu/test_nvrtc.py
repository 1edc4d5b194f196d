"""The kernels as NVRTC compiles them. This guards speed; it does not measure it."""

import re

import pytest

from fastnorm._codes import Activation, DType, Scaling
from fastnorm._gpu.plan import ABSENT, Loops, Options, plan_backward, plan_forward, plan_requantize
from fastnorm._gpu.rescale import variant_for
from fastnorm._gpu.walk import Tuning
from tests.gpu.devices import KERNELS
from tests.gpu.nvrtc import compile_source, compile_variant
from tests.support.problems import each

pytest.importorskip("cupy")

F16, BF16, F32, F64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64
each_architecture = each("architecture", ["sm_80", "sm_90"])
NOWHERE = (0, 0, 0, 0, 0)


def rows(length):
    return Loops((4096, 1, 1, length, 1), (0, 0, 0, 1, 0), NOWHERE, length)


def groups(samples, channels, pixels, *, last=False):
    """32 groups of `channels` each, and a mask of one value for each pixel."""
    weight_strides = (0, 0, channels, 1, 0)
    if last:
        sizes, mask_strides = (samples, pixels, 32, channels, 1), (pixels, 1, 0, 0, 0)
    else:
        sizes, mask_strides = (samples, 1, 32, channels, pixels), (pixels, 0, 0, 0, 1)
    return Loops(sizes, weight_strides, mask_strides, 32 * channels)


def batch(rows, channels, run):
    return Loops((1, rows, channels, 1, run), (0, 0, 1, 0, 0), (0, run, 0, 0, 1), channels)


REGIMES = {
    "short_rows": rows(96),
    "long_rows": rows(8192),
    "longest_held": groups(8, 1, 16384),
    "split_rows": rows(2**17),
    "few_huge_groups": groups(1, 4, 512 * 512),
    "batch_first": batch(32, 64, 56 * 56),
    "columns": groups(2, 10, 64 * 64, last=True),
}
FUSIONS = {
    "masked_silu": {"masked": True, "activation": Activation.SILU},
    "gelu": {"activation": Activation.GELU},
    "gelu_tanh": {"activation": Activation.GELU_TANH},
    "inference_relu": {"given": True, "activation": Activation.RELU},
    "mvn_leaky": {"scaling": Scaling.OUTSIDE_SQRT, "activation": Activation.LEAKY_RELU},
}


def forward_variants(shape, dtype, /, **options):
    types = dict.fromkeys(["x", "y", "weight", "bias"], dtype)
    plan = plan_forward(shape, Options(**types | options), True, Tuning())
    return [launch.variant for launch in plan.launches]


def backward_variants(shape, dtype, **options):
    types = dict.fromkeys(["x", "dy", "dx", "weight", "bias"], dtype)
    plan = plan_backward(shape, Options(**types | options), True, False, Tuning())
    return [launch.variant for launch in plan.launches]


def both_ways(shape, dtype, **options):
    return forward_variants(shape, dtype, **options) + backward_variants(shape, dtype, **options)


def check(variants, architecture, vectors=True):
    """Nothing leaves the registers, and each pack of a tile is one 16-byte access."""
    for variant in variants:
        compiled = compile_variant(variant, architecture)
        assert compiled.local_bytes == 0, variant
        assert "warning" not in compiled.log
        assert not re.search(r"\b(atom|red)\.", compiled.ptx), variant
        if not vectors or variant.kernel.startswith("merge"):
            continue
        options, packs = variant.options, variant.layout.packs
        inputs = 1 + sum(t != ABSENT for t in (options.dy, options.residual, options.dtotal))
        outputs = sum(t != ABSENT for t in (options.y, options.dx, options.residual))
        assert compiled.access_sizes("ld").count(16) >= inputs * packs, variant
        assert compiled.access_sizes("st").count(16) >= outputs * packs, variant


def test_the_regimes_reach_every_kernel():
    reached = {v.kernel for shape in REGIMES.values() for v in both_ways(shape, F32)}
    assert reached == set(KERNELS) - {"requantize", "rescale"}


@each_architecture
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=lambda dtype: dtype.name)
@each("regime", REGIMES)
def test_each_regime_and_type(regime, dtype, architecture):
    check(both_ways(REGIMES[regime], dtype), architecture)


@each_architecture
@each("fusion", FUSIONS)
@each("regime", ["longest_held", "columns"])
def test_masks_and_activations(regime, fusion, architecture):
    check(both_ways(REGIMES[regime], BF16, **FUSIONS[fusion]), architecture)


@each_architecture
@each("regime", ["short_rows", "long_rows", "split_rows"])
def test_add_rms_norm(regime, architecture):
    shape, rms = REGIMES[regime], {"centred": False, "bias": ABSENT}
    check(forward_variants(shape, BF16, residual=BF16, total=BF16, **rms), architecture)
    check(backward_variants(shape, BF16, dtotal=BF16, **rms), architecture)


@each_architecture
@pytest.mark.parametrize("dtype", [DType.UINT8, DType.INT16, DType.UINT16], ids=lambda t: t.name)
@each("regime", ["longest_held", "columns"])
def test_integer_input(regime, dtype, architecture):
    """A pack fills 16 bytes of y or, without y, has 8 values."""
    for y, width in ((F32, 4), (ABSENT, 8)):
        variants = forward_variants(REGIMES[regime], ABSENT, x=dtype, y=y)
        check(variants, architecture, vectors=False)
        loads = compile_variant(variants[0], architecture).access_sizes("ld")
        assert loads.count(width * (1 if dtype == DType.UINT8 else 2)) >= variants[0].layout.packs


@each_architecture
@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8], ids=lambda dtype: dtype.name)
@each("run", [1, 56 * 56])
def test_the_int8_kernel_moves_16_bytes_and_rounds_twice(run, dtype, architecture):
    options = Options(x=dtype, y=DType.INT8, weight=F32, bias=F32)
    (launch,) = plan_requantize(batch(32, 64, run), options, Tuning()).launches
    check([launch.variant], architecture)
    assert "fma." not in compile_variant(launch.variant, architecture).ptx


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=lambda dtype: dtype.name)
@each("regime", ["longest_held", "columns"])
def test_z_scores_with_gaps(regime, dtype):
    options = {"weight": ABSENT, "bias": ABSENT, "skips_nan": True, "corrected": True}
    check(forward_variants(REGIMES[regime], dtype, **options), "sm_90")


@each_architecture
def test_known_statistics(architecture):
    variants = [variant_for(3, DType.UINT8, F16), variant_for(1, F64, BF16)]
    check(variants, architecture, vectors=False)


@each_architecture
@each("length", [1, 49, 771, 4095, 8191])
def test_odd_lengths(length, architecture):
    check(both_ways(rows(length), F32), architecture, vectors=False)


@each_architecture
def test_only_the_unaligned_arrays_get_narrow_accesses(architecture):
    shape = REGIMES["long_rows"]
    check(forward_variants(shape, F32, aligned_small=False), architecture)
    (variant,) = forward_variants(shape, F32, aligned=False, aligned_small=False)
    compiled = compile_variant(variant, architecture)
    assert max(compiled.access_sizes("ld") + compiled.access_sizes("st")) < 16


def test_an_array_that_leaves_the_registers_shows():
    source = """__global__ void indexed(float* x, int i) {
        float held[64];
        for (int j = 0; j < 64; ++j) held[j] = x[j] * j;
        for (int j = 0; j < i; ++j) held[int(x[j])] += 1;
        x[0] = held[threadIdx.x];
    }"""
    assert compile_source(source, "indexed", "sm_90").local_bytes >= 256
