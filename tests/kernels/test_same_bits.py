"""What must not change a single bit: threads, batch, neighbours, and writing in place."""

import numpy as np
import pytest

import fastnorm
from fastnorm._cpu import threads
from tests.support import inputs
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F16, F32, F64, FLOATS, cast, noise, padding, random_mask
from tests.support.problems import LAYOUTS, NORMS, SIX_NORMS, each, make

VARIANTS = {
    **{norm: (norm, {}) for norm in [*SIX_NORMS, "inference", "add_layer"]},
    "batch_masked_relu": ("batch", {"mask": padding("right"), "activation": "relu"}),
    "group_masked_silu": ("group", {"mask": padding("left"), "activation": "silu"}),
    "instance_per_sample": ("instance", {"per_sample": True, "mask": random_mask((0, 1, 2))}),
    "layer_gelu": ("layer", {"activation": "gelu"}),
}
WITHIN_A_SAMPLE = [name for name, (norm, _) in VARIANTS.items() if norm != "batch"]

# Easy statistics beside ones that need a second try, or a wider type.
UNEVEN = inputs.mixed(
    inputs.varied, noise(1e4), inputs.step(1e3, 0.03), inputs.varied, noise(0, 1e30)
)


def uneven(variant, layout, dtype, sizes):
    norm, options = VARIANTS[variant]
    # Wide parameters keep their gradients unrounded, so that any change of order shows.
    x = UNEVEN if dtype != F16 else inputs.varied
    return make(norm, layout, dtype, *sizes, x=x, parameter_type=F64, **options)


@pytest.fixture
def restored_threads():
    threads.allow_rests(False)
    yield
    threads.allow_rests(True)
    fastnorm.set_num_threads(None)


@pytest.mark.large
@pytest.mark.cpu_only
@pytest.mark.usefixtures("restored_threads")
@each("layout", LAYOUTS)
@each("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(F32, (150_000, 3, 1)), (F32, (1500, 37, 7)), (F16, (48, 1500, 5)), (F64, (40_002, 5, 2))],
    ids=["few_long", "middling", "many_short", "float64"],
)
def test_any_number_of_threads(variant, layout, dtype, sizes, device):
    problem = uneven(variant, layout, dtype, sizes)
    fastnorm.set_num_threads(1)
    serial = problem.run(device)
    for count in (2, 3, 7):
        fastnorm.set_num_threads(count)
        problem.run(device).assert_same_bits(serial)


@each("layout", LAYOUTS)
@each("variant", VARIANTS)
def test_from_run_to_run(variant, layout, device):
    problem = uneven(variant, layout, F32, (3000, 7, 2))
    problem.run(device, out="fresh").assert_same_bits(problem.run(device))


def samples_of(problem, chosen):
    changes = {"mask": problem.options["mask"][chosen]} if "mask" in problem.options else {}
    if problem.function == "instance_norm" and problem.weight.ndim == 2:
        changes |= {"weight": problem.weight[chosen], "bias": problem.bias[chosen]}
    return problem.map(lambda array: array[chosen], **changes)


@each("layout", LAYOUTS)
@each("variant", WITHIN_A_SAMPLE)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        *[pytest.param(dtype, (150, 7, 5), id=str(dtype)) for dtype in FLOATS],
        pytest.param(F32, (6, 1, 41), id="tiny"),
        pytest.param(F32, (50, 1, 41), id="one_row"),
        pytest.param(F32, (9, 3, 41), id="narrow"),
        pytest.param(F32, (3000, 19, 5), id="blocks", marks=pytest.mark.large),
        pytest.param(F32, (70_002, 2, 3), id="chunks", marks=pytest.mark.large),
    ],
)
def test_a_sample_alone_and_in_a_batch(variant, layout, dtype, sizes, device):
    problem = uneven(variant, layout, dtype, sizes)
    whole = problem.run(device)
    for chosen in (slice(1), slice(-1, None), slice(1, 3)):
        part = samples_of(problem, chosen).run(device)
        assert_same_bits(part.y, whole.y[chosen], "y")
        assert_same_bits(part.dx, whole.dx[chosen], "dx")


@each("layout", LAYOUTS)
@each("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        *[pytest.param(dtype, (150, 19), id=str(dtype)) for dtype in FLOATS],
        pytest.param(F32, (9, 3), id="narrow"),
        pytest.param(F32, (40_002, 3, 1), id="chunks", marks=pytest.mark.large),
    ],
)
def test_trouble_stays_inside_its_own_group(variant, layout, dtype, sizes, device):
    norm, options = VARIANTS[variant]
    problem = make(norm, layout, dtype, *sizes, **options)
    clean = problem.run(device)
    own, others = problem.statistic == 1, problem.statistic != 1
    at = tuple(np.argwhere(own & problem.options.get("mask", True))[-1])

    for name in ("x", "dy"):
        for trouble in (np.nan, np.inf, 3e38, "tiny"):
            spoiled = getattr(problem, name).copy(order="K")
            if trouble == "tiny":
                spoiled[own] = cast(spoiled[own].astype(F64) * 1e-28, dtype)
            else:
                spoiled[at] = cast(trouble, dtype)
            result = problem.but(**{name: spoiled}).run(device)
            why = f"beside {trouble} in {name}"
            assert_same_bits(result.y[others], clean.y[others], f"y {why}")
            assert_same_bits(result.dx[others], clean.dx[others], f"dx {why}")
            if name == "x" and np.isnan(spoiled[at]):
                reached = at if norm == "inference" else own & problem.options.get("mask", True)
                assert np.isnan(result.y[reached]).all()


@each("layout", LAYOUTS)
@each("norm", NORMS)
@each("dtype", FLOATS)
def test_in_place(norm, layout, dtype, device):
    problem = make(norm, layout, dtype, x=inputs.varied if dtype == F16 else UNEVEN)
    problem.check(device, out="in_place").assert_same_bits(problem.run(device))


@pytest.mark.large
@each("layout", LAYOUTS)
@each("variant", VARIANTS)
@each("sizes", [(70_002, 5, 1), (300, 345, 2)])
def test_in_place_over_chunks_and_tiles(variant, layout, sizes, device):
    """A group that is redone must not read what its first try wrote."""
    norm, options = VARIANTS[variant]
    dy = inputs.mixed(noise(), noise(), noise(0, 1e37))
    problem = make(norm, layout, F32, *sizes, x=UNEVEN, dy=dy, **options)
    problem.run(device, out="in_place").assert_same_bits(problem.run(device))
