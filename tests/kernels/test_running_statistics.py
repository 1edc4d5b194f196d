"""When batch norm reads its running statistics, and how it updates them."""

import numpy as np

import fastnorm
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F32, FLOATS, cast, noise
from tests.support.problems import LAYOUTS, each, make


def test_two_steps_worked_by_hand(device):
    x = device.put(np.array([[1, 10], [3, 10], [5, 10]], F32))
    mean, var = device.put(np.zeros(2, F32)), device.put(np.ones(2, F32))
    for _ in range(2):
        fastnorm.batch_norm(x, running_mean=mean, running_var=var, training=True, momentum=0.5)
    assert device.get(mean).tolist() == [2.25, 7.5]
    assert device.get(var).tolist() == [3.25, 0.25]


@each("layout", LAYOUTS)
@each("dtype", FLOATS)
@each("running_type", FLOATS)
def test_update_in_any_type(layout, dtype, running_type, device):
    problem = make("batch", layout, dtype, length=12, x=noise(30), parameter_type=running_type)
    for momentum in (0.0, 0.1, 1.0):
        for unbiased in (False, True):
            problem.but(momentum=momentum, unbiased=unbiased).check(device)


@each("layout", LAYOUTS)
@each("running_type", FLOATS)
def test_inference_reads_any_type_and_changes_nothing(layout, running_type, device):
    problem = make("inference", layout)
    names = ("running_mean", "running_var")
    problem.but(**{n: cast(problem.options[n], running_type) for n in names}).check(device)


@each("training", [False, True])
def test_without_running_statistics_the_batch_is_used(training, device):
    problem = make("batch", "first")
    alone = problem.but(running_mean=None, running_var=None, training=training).run(device)
    alone.assert_same_bits(problem.run(device), ["y", "dx", "mean", "rstd"])


def test_one_value_leaves_an_unbiased_variance_as_it_is(device):
    problem = make("batch", "first", length=1)
    assert_same_bits(problem.check(device).running_var, problem.options["running_var"])
    assert not problem.but(unbiased=False, momentum=1.0).check(device).running_var.any()


@each("layout", LAYOUTS)
def test_in_inference_nan_reaches_only_its_own_output(layout, device):
    problem = make("inference", layout)
    x = problem.x.copy(order="K")
    x[1, 2, 3] = np.nan
    result = problem.but(x=x).run(device)
    assert np.argwhere(np.isnan(result.y)).tolist() == [[1, 2, 3]]
    problem.exact_grads._replace(dweight=None).check((result.dx, None, result.dbias))
