"""nGraph's MVN beyond the recorded cases."""

import numpy as np
import pytest

from fastnorm.compat import ngraph
from tests.support import reference

V6 = {"normalize_variance": True, "eps": 0.1, "eps_mode": "inside_sqrt"}


def noise(*shape):
    return np.random.default_rng(0).normal(1000, 1, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({}, (1, 2, 3, 4, 5)),
        ({"reduction_axes": []}, (1, 2, 3, 4, 5)),
        ({"across_channels": False}, (2, 3, 4, 5)),
        ({"reduction_axes": [3]}, (3,)),
        ({"reduction_axes": {4, 0, 2}, "across_channels": False}, (0, 2, 4)),
        ({"reduction_axes": np.array([1, 5, 1])}, (1, 5)),
    ],
)
def test_the_axes_that_are_reduced(device, options, axes):
    data = noise(2, 3, 2, 5, 2, 3)
    reference.mvn(data, axis=axes).y.check(device.get(ngraph.mvn(device.put(data), **options)))


@pytest.mark.parametrize("normalize_variance", [False, True])
@pytest.mark.parametrize("eps", [0, 1e-9])
def test_no_axis_left_gives_zeros(device, normalize_variance, eps):
    options = {"normalize_variance": normalize_variance, "eps": eps}
    row, table = device.put(noise(7)), device.put(noise(3, 7))
    for output in (
        ngraph.mvn(row, **options),
        ngraph.mvn(table, across_channels=False, **options),
        ngraph.mvn6(table, [], eps_mode="outside_sqrt", **options),
    ):
        assert not device.get(output).any()


@pytest.mark.parametrize("eps_mode", ["inside_sqrt", "outside_sqrt"])
@pytest.mark.parametrize("axes", [[0, 2], (-1, 0, 2), np.int32([2, -3])])
def test_version_6_merges_negative_and_repeated_axes(device, axes, eps_mode):
    data, options = noise(3, 4, 5), V6 | {"eps_mode": eps_mode}
    output = ngraph.mvn6(device.put(data), axes, **options)
    reference.mvn(data, axis=(0, 2), **options).y.check(device.get(output))


def test_eps_mode_as_model_files_spell_it():
    data = noise(3, 4)
    output = ngraph.mvn6(data, [1], **V6 | {"eps_mode": "OUTSIDE_SQRT"})
    reference.mvn(data, axis=1, eps=0.1, eps_mode="outside_sqrt").y.check(output)


def test_axes_may_be_a_tensor_or_one_number():
    torch = pytest.importorskip("torch")
    data = noise(3, 4)
    for axes in torch.tensor([0]), torch.tensor(0), 0:
        output = ngraph.mvn6(torch.tensor(data), axes, **V6)
        reference.mvn(data, axis=0, **V6).y.check(output.numpy())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduction_axes": [-1]}, ValueError, "reduction_axes"),
        ({"reduction_axes": [2]}, ValueError, "reduction_axes"),
        ({"reduction_axes": [0.5]}, TypeError, "reduction_axes"),
        ({"eps": -1}, ValueError, "eps"),
        ({"data": [1j]}, TypeError, "data"),
    ],
)
def test_version_0_refusals(options, error, message):
    with pytest.raises(error, match=message):
        ngraph.mvn(**{"data": noise(2, 3)} | options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axes": [-3]}, ValueError, "axes"),
        ({"axes": None}, TypeError, "axes"),
        ({"axes": [[0, 1]]}, TypeError, "axes"),
        ({"eps_mode": "inside"}, ValueError, "eps_mode"),
    ],
)
def test_version_6_refusals(options, error, message):
    with pytest.raises(error, match=message):
        ngraph.mvn6(**{"data": noise(2, 3), "axes": [1]} | V6 | options)
