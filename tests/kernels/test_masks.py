"""mask=: a masked call equals the call on the valid values alone."""

import itertools

import numpy as np
import pytest

from tests.support import inputs
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F32, F64, FLOATS, cast, constant, noise, padding, random_mask
from tests.support.problems import LAYOUTS, MASKABLE, build, each, make

pytestmark = each("layout", LAYOUTS)

AXIS_SETS = [axes for n in range(4) for axes in itertools.combinations(range(3), n)]


def with_rubbish(problem):
    """The same problem with NaN, infinity and huge values wherever the mask is false."""
    rubbish = np.resize([np.nan, np.inf, -3e38, 0.0, 7.0], problem.x.shape)

    def spoil(array):
        spoiled = array.copy(order="K")
        np.copyto(spoiled, cast(rubbish, array.dtype), where=~problem.options["mask"])
        return spoiled

    return problem.map(spoil)


def check_masked(problem, device):
    result = problem.check(device)
    hidden = ~np.broadcast_to(problem.options["mask"], problem.x.shape)
    assert not result.y[hidden].any()
    assert not result.dx[hidden].any()
    with_rubbish(problem).run(device).assert_same_bits(result)
    return result


@each("norm", MASKABLE)
@each("dtype", FLOATS)
def test_a_mask_broadcast_along_any_axes(norm, layout, dtype, device):
    for varies in AXIS_SETS:
        check_masked(make(norm, layout, dtype, samples=3, mask=random_mask(varies)), device)


@each("norm", ["batch", "instance", "group"])
@each("side", ["left", "right"])
@pytest.mark.parametrize(
    "sources",
    [{"x": noise(1e6)}, {"x": noise(0, 1e30)}, {"x": noise(0, 1e-25), "eps": 0}],
    ids=["mean_1e6", "scale_1e30", "scale_1e-25"],
)
@pytest.mark.parametrize(
    "sizes", [(300, 19), pytest.param((70_002, 2), marks=pytest.mark.large)], ids=["short", "long"]
)
def test_padded_sequences_of_hard_values(norm, layout, side, sources, sizes, device):
    check_masked(make(norm, layout, F32, *sizes, mask=padding(side), **sources), device)


@each("norm", ["batch", "instance", "group"])
def test_a_few_valid_values_among_thousands(norm, layout, device):
    for varies in [(0, 2), (0, 1, 2)]:
        mask = random_mask(varies, share=0.002)
        check_masked(make(norm, layout, F32, 6000, 3, x=noise(1e6), mask=mask), device)


@each("norm", MASKABLE)
def test_equals_the_unmasked_call_on_the_valid_values(norm, layout, device):
    problem = make(norm, layout, x=noise(1e3), mask=random_mask((2,)))
    valid = problem.options["mask"].ravel()
    result = problem.run(device)
    result.y, result.dx = result.y[..., valid], result.dx[..., valid]
    problem.map(lambda array: array[..., valid], mask=None).judge(result)


@each("norm", ["batch", "instance", "group", "mvn"])
@each("dtype", [F32, F64])
def test_a_masked_constant_gives_exactly_bias(norm, layout, dtype, device):
    problem = make(norm, layout, dtype, x=constant(100.1), mask=padding("left"), eps=0)
    result = check_masked(problem, device)
    np.testing.assert_array_equal(result.y, problem.exact.y.value)
    assert not result.rstd.any()


@each("norm", MASKABLE)
@each("eps", [0.0, 1e-5])
def test_nothing_valid_gives_zeros_and_updates_nothing(norm, layout, eps, device):
    problem = make(norm, layout, eps=eps, mask=random_mask((0, 2), share=0))
    result = check_masked(problem, device)
    assert not any(grad is not None and grad.any() for grad in (result.dweight, result.dbias))
    if norm == "batch":
        assert_same_bits(result.running_mean, problem.options["running_mean"])
        assert_same_bits(result.running_var, problem.options["running_var"])


def test_each_channel_has_its_own_count(layout, device):
    problem = make("batch", layout, length=35, width=4)
    counts = np.array([0, 1, 2, 35])
    rank = np.arange(35).reshape(5, 1, 7)
    result = check_masked(problem.but(mask=rank < counts[:, None]), device)
    assert (result.running_mean != problem.options["running_mean"]).tolist() == list(counts > 0)
    assert (result.running_var != problem.options["running_var"]).tolist() == list(counts > 1)


@each("norm", ["batch", "instance", "group"])
def test_a_mask_in_any_memory_order(norm, layout, device):
    problem = make(norm, layout, mask=random_mask((0, 1, 2)))
    mask, expected = problem.options["mask"], problem.run(device)
    for order in itertools.permutations(range(3)):
        problem.but(mask=inputs.in_order(mask, order)).run(device).assert_same_bits(expected)


@each("norm", ["batch", "instance", "group"])
def test_masks_over_some_spatial_axes_of_a_volume(norm, layout, device):
    order = (0, 1, 2, 3, 4) if layout == "first" else (0, 2, 3, 4, 1)
    options = {"num_groups": 2} if norm == "group" else {}
    for varies in [(0, 2, 3, 4), (2, 4), (0, 3), (1, 4), (0, 1, 2)]:
        mask = random_mask(varies)
        check_masked(build(norm, (2, 4, 3, 5, 7), order, mask=mask, **options), device)
