"""Seeded random problems over shape, axes, memory order, strides, type and options."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import inputs
from tests.support.inputs import FLOATS, noise
from tests.support.problems import ACTIVATABLE, ACTIVATIONS, MASKABLE, NORMS, build, each

SIZES = [1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 33, 64, 100, 257, 0]
VALUES = [inputs.varied, noise(1e3), inputs.drift(100), inputs.two_valued(0.1, 0.7, 0.5)]


def subsets(rank):
    return st.lists(st.sampled_from(range(rank)), unique=True).map(tuple) if rank else st.just(())


@st.composite
def shapes(draw, least_rank):
    shape = []
    for _ in range(draw(st.integers(least_rank, 5))):
        room = 10_000 // max(math.prod(shape), 1)
        shape.append(draw(st.sampled_from([size for size in SIZES if size <= room])))
    return tuple(draw(st.permutations(shape)))


@st.composite
def strided(draw, array):
    """The same values: as they are, in another order, with gaps, or stored backwards."""
    form = draw(st.sampled_from(["dense", "dense", "dense", "reordered", "gaps", "reversed"]))
    if form == "dense" or array.ndim == 0:
        return array
    if form == "reordered":
        return inputs.in_order(array, draw(st.permutations(range(array.ndim))))
    axis = draw(st.sampled_from(range(array.ndim)))
    if form == "gaps":
        return np.repeat(array, 2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
    return np.flip(np.flip(array, axis).copy(order="K"), axis)


@st.composite
def problems(draw, norm):
    has_channels = norm in ("batch", "inference", "instance", "group")
    has_samples = norm in ("instance", "group")
    shape = draw(shapes(least_rank=has_channels + has_samples))
    rank = len(shape)
    options = {
        "x": draw(st.sampled_from(VALUES)),
        "weight": draw(st.sampled_from([noise(), None])),
        "bias": draw(st.sampled_from([noise(), None])),
        "parameter_type": draw(st.sampled_from([None, *FLOATS])),
        "eps": draw(st.sampled_from([1e-5, 0.5])),
        "seed": draw(st.integers(0, 99)),
    }
    if has_channels:
        axis = draw(st.sampled_from(range(has_samples, rank)))
        options["channel_axis"] = axis - rank * draw(st.booleans())
    else:
        options["axis"] = tuple(a - rank * draw(st.booleans()) for a in draw(subsets(rank)))
    if norm == "group":
        divisors = [d for d in range(1, max(shape[axis], 1) + 1) if shape[axis] % d == 0]
        options["num_groups"] = draw(st.sampled_from(divisors))
    if has_samples:
        options["per_sample"] = draw(st.booleans())
    if norm in MASKABLE and draw(st.booleans()):
        options["mask"] = inputs.random_mask(draw(subsets(rank)))
    if norm in ACTIVATABLE and draw(st.booleans()):
        options["activation"] = draw(st.sampled_from(ACTIVATIONS))
    order, dtype = tuple(draw(st.permutations(range(rank)))), draw(st.sampled_from(FLOATS[::-1]))
    return build(norm, shape, order, dtype, **options).map(lambda array: draw(strided(array)))


@each("norm", NORMS)
def test_random_problems(norm, device):
    @settings(max_examples=settings().max_examples // (10 if device.slow else 2))
    @given(
        problems(norm),
        st.sampled_from(["fresh", "given", "in_place"]),
        st.just((True, True, True)) | st.tuples(*[st.booleans()] * 3),
    )
    def within_bounds(problem, out, needs):
        problem.check(device, out, needs)

    within_bounds()
