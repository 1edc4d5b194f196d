"""The reference and its judges, which every other test trusts."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.bounds import Expected, ExpectedInNorm
from tests.support.inputs import F16, F32, F64, FLOATS, cast, random_mask
from tests.support.problems import ACTIVATIONS, MASKABLE, NORMS, each, make

VARIANTS = {
    **{norm: (norm, {}) for norm in NORMS},
    **{f"{norm}-masked": (norm, {"mask": random_mask((0, 2))}) for norm in MASKABLE},
    **{name: ("group", {"activation": name, "negative_slope": 0.2}) for name in ACTIVATIONS},
    "per_sample": ("group", {"per_sample": True}),
}


def slopes(loss, array, step=1e-6):
    result = np.empty(array.shape)
    for at in np.ndindex(array.shape):
        up, down = array.copy(), array.copy()
        up[at] += step
        down[at] -= step
        result[at] = (loss(up) - loss(down)) / (up[at] - down[at])
    return result


@each("variant", VARIANTS)
def test_gradients_match_finite_differences(variant):
    norm, options = VARIANTS[variant]
    problem = make(norm, "first", F64, length=12, width=2, eps=0.1, **options)
    for name, grad in zip(("x", "weight", "bias"), problem.exact_grads, strict=True):
        if grad is not None:

            def loss(array, name=name):
                return (problem.but(**{name: array}).exact.y.value * problem.dy).sum()

            numeric = slopes(loss, getattr(problem, name))
            np.testing.assert_allclose(grad.value.astype(F64), numeric, rtol=1e-7, atol=1e-8)


def test_values_worked_by_hand():
    x = np.array([[1.0, 3.0], [5.0, 7.0]])
    root5 = np.sqrt(5)
    for exact, y in [
        (reference.layer_norm(x, np.array([2.0, 3.0]), np.ones(2), eps=0), [[-1, 4], [-1, 4]]),
        (reference.batch_norm(x, eps=12), [[-0.5, -0.5], [0.5, 0.5]]),
        (reference.rms_norm(x, eps=0), [[1 / root5, 3 / root5], x[1] / np.sqrt(37)]),
        (reference.mvn(x, axis=None, eps=0), (x - 4) / root5),
        (reference.mvn(x, axis=0, eps=2, eps_mode="outside_sqrt"), [[-0.5, -0.5], [0.5, 0.5]]),
        (reference.mvn(x, axis=0, normalize_variance=False), [[-2, -2], [2, 2]]),
        (reference.mvn(x, axis=None, eps=0, mask=x < 4), [[-1, 1], [0, 0]]),
    ]:
        np.testing.assert_allclose(exact.y.value.astype(F64), y, rtol=1e-15)
    mean, var = reference.batch_norm(x).running(np.zeros(2), np.ones(2), momentum=0.25)
    assert (mean.value.tolist(), var.value.tolist()) == ([0.75, 1.25], [2.75, 2.75])


@each("activation", ACTIVATIONS)
def test_group_norm_and_activations_agree_with_torch_on_easy_input(activation):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    problem = make("group", "first", F64, activation=activation)
    x, weight, bias = map(torch.tensor, (problem.x, problem.weight, problem.bias))
    z = functional.group_norm(x, problem.options["num_groups"], weight, bias)
    if activation == "gelu_tanh":
        y = functional.gelu(z, approximate="tanh")
    else:
        y = getattr(functional, activation)(z)
    np.testing.assert_allclose(problem.exact.y.value.astype(F64), y.numpy(), atol=1e-12)


def accepts(judge, exact, slack, actual):
    try:
        judge("value", np.array(exact, np.longdouble), np.array(slack)).check(actual)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("judge", [Expected, ExpectedInNorm])
class TestJudges:
    @each("dtype", FLOATS)
    def test_excuse_one_rounding_and_no_more(self, judge, dtype):
        one = cast([1], dtype)
        below, above = (np.nextafter(one, cast([toward], dtype)) for toward in (0, 2))
        for neighbour in (below, above):
            gap = neighbour.astype(F64).astype(np.longdouble) - 1
            assert accepts(judge, 1 + 0.49 * gap, 0.0, one)
            assert not accepts(judge, 1 + 0.49 * gap, 0.0, neighbour)
            if dtype != F64 or np.finfo(np.longdouble).nmant > 52:
                assert not accepts(judge, 1 + 0.51 * gap, 0.0, one)

    @pytest.mark.parametrize(
        ("exact", "slack", "actual", "dtype", "right"),
        [
            (0, 1e-6, 0.99e-6, F32, True),
            (0, 1e-6, 1.01e-6, F32, False),
            (65521, 0, np.inf, F16, True),
            (65519, 0, np.inf, F16, False),
            (65521, 0, 65504, F16, False),
            (1e9, 0, -np.inf, F16, False),
            (1e-38, 0, 0, F32, True),
            (2e-38, 0, 0, F32, False),
            (1e-38, 0, 0, F64, False),
            (1e-7, 0, 0, F16, False),
            (1, 1e9, np.nan, F32, False),
            (np.nan, 1e9, 1, F32, False),
        ],
    )
    def test_edges(self, judge, exact, slack, actual, dtype, right):
        assert accepts(judge, [exact], float(slack), cast([actual], dtype)) == right


@pytest.mark.parametrize(("dtype", "bound", "dx_bound"), [(F32, 1e-6, 2e-6), (F64, 4e-14, 4e-14)])
def test_bounds_are_the_documented_ones(dtype, bound, dx_bound):
    x, weight, bias, dy = (cast(a, dtype) for a in ([[4, 8]], [3, -3], [1, 1], [[3, -4]]))
    for activation, leeway in [(None, 1), ("silu", 2)]:
        exact = reference.layer_norm(x, weight, bias, eps=0, activation=activation)
        dx, dweight, dbias = exact.backward(dy)
        for expected, slack in [
            (exact.y, bound * 7),
            (dx, dx_bound * 0.5 * 3 * 5),
            (dweight, bound * 2 * np.array([3, 4])),
            (dbias, bound * np.array([3, 4])),
        ]:
            np.testing.assert_allclose(np.float64(expected.slack), leeway * slack)
