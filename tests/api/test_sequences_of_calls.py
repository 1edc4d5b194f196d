"""No call leaves anything behind for the next, and each reads its arguments afresh."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from itertools import permutations

import numpy as np
import pytest

import fastnorm
from fastnorm._core import staging
from tests.support.calls import (
    CALLS,
    arguments,
    arrays,
    assert_same,
    each_call,
    flattened,
    mapped,
    outcome,
    run,
    sources,
    targets,
    unaligned,
    values,
    without,
)

CUBE = values(0, (4, 4, 4))


@pytest.fixture(params=["numpy", "torch"])
def convert(request):
    return np.copy if request.param == "numpy" else pytest.importorskip("torch").tensor


def maker(call, convert=np.copy, leave_out=(), **changes):
    return lambda: mapped(convert, without(arguments(call, **changes), *leave_out))


@pytest.mark.parametrize("call", ["batch_norm", "batch_norm:inference", "layer_norm"])
def test_parameters_mapped_from_a_file_are_not_copied(call, monkeypatch):
    """Those of a safetensors checkpoint often lie at odd addresses."""
    given = arguments(call)
    expected = outcome(call, arguments(call))
    names = given.keys() & {"weight", "bias", "running_mean", "running_var"}
    monkeypatch.delattr(staging, "stand_in")
    assert_same(outcome(call, given | {name: unaligned(given[name]) for name in names}), expected)


def with_gaps(convert, array):
    return convert(np.repeat(array, 2, axis=-1))[..., ::2]


def test_a_copy_overflows_in_silence():
    dy, weight = np.full((4, 4, 4), 6e4, np.float16, order="F"), np.ones(4, np.float16)
    _, stats = fastnorm.instance_norm(dy, weight, weight, return_stats=True)
    with np.errstate(all="raise"):
        for _ in range(2):
            dbias = fastnorm.instance_norm_backward(dy, dy, stats, weight, weight).dbias
            assert np.isposinf(dbias).all()


def test_a_list_that_holds_itself():
    axes = [0]
    axes.append(axes)
    with pytest.raises(TypeError, match=r"^axis"):
        fastnorm.layer_norm(CUBE, axis=axes)


@each_call
def test_two_inputs_may_be_one_array(call, convert):
    for first, second in permutations(sources(call), 2):
        a, b = CALLS[call][first], CALLS[call][second]
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            given = maker(call, convert)()
            expected = outcome(call, maker(call, convert, **{first: b})())
            assert_same(outcome(call, given | {first: given[second]}), expected, first)


@pytest.mark.parametrize(
    ("function", "name", "first", "second", "options"),
    [
        ("layer_norm", "eps", 0.5, 50.0, {}),
        ("layer_norm", "negative_slope", 0.5, 2.0, {"activation": "leaky_relu"}),
        ("layer_norm", "axis", 1, 2, {}),
        ("mvn", "axis", [0, 1], [1, 2], {}),
        ("moments", "axis", [0], [1], {}),
        ("group_norm", "num_groups", 1, 2, {}),
        ("batch_norm", "channel_axis", 1, 2, {}),
    ],
)
def test_an_option_given_as_an_array_is_read_each_time(
    function, name, first, second, options, convert
):
    def result(value):
        return flattened(getattr(fastnorm, function)(CUBE, **{name: value}, **options))

    result(convert(first))
    assert_same(result(convert(second)), result(second))


def test_a_momentum_given_as_an_array_follows_its_schedule(convert):
    momentum, mean, var = convert(0.0), np.zeros(4), np.ones(4)
    for value in 0.0, 0.0, 1.0:
        momentum[...] = value
        fastnorm.batch_norm(
            CUBE, running_mean=mean, running_var=var, training=True, momentum=momentum
        )
    np.testing.assert_allclose(mean, CUBE.mean((0, 2)))


@pytest.mark.parametrize("eps", [np.float32(0.5), np.float64(0.5), Fraction(1, 2)])
def test_numbers_of_other_types(eps):
    assert_same([fastnorm.layer_norm(CUBE, eps=eps)], [fastnorm.layer_norm(CUBE, eps=0.5)])


def test_equal_options_of_another_type_are_checked_again():
    fastnorm.layer_norm(CUBE, axis=1, eps=1, return_stats=1)
    for change in {"axis": True}, {"axis": 1.0}, {"eps": True}, {"return_stats": 1.0}:
        with pytest.raises(TypeError, match=next(iter(change))):
            fastnorm.layer_norm(CUBE, **{"axis": 1, "eps": 1, "return_stats": 1} | change)


def test_tuples_as_arrays():
    for rows in (CUBE[0, 0], CUBE[0, 1]), ((1.0, 2.0), (4.0, 3.0)), (CUBE[1, 0], CUBE[1, 1]):
        for _ in range(2):
            assert_same([fastnorm.layer_norm(rows)], [fastnorm.layer_norm(np.array(rows))])


@each_call
@pytest.mark.parametrize("dense", [True, False])
def test_results_are_new_each_time_and_nothing_is_kept_alive(call, dense, convert):
    make = maker(call, convert if dense else partial(with_gaps, convert), ["out", "total_out"])
    gc.disable()  # Memory must come back at once, not at the next collection.
    try:
        given = [make() for _ in range(3)]
        results = [result for each in given for result in run(call, each)]
        assert len({np.asarray(result).ctypes.data for result in results}) == len(results)
        results += [each[name] for each in given for name in arrays(call) if name in each]
        alive = list(map(weakref.ref, results))
        del given, results
        assert [each() for each in alive if each() is not None] == []
    finally:
        gc.enable()


@each_call
def test_a_target_that_became_read_only(call):
    for name in targets(call):
        given = arguments(call)
        run(call, given)
        given[name].flags.writeable = False
        with pytest.raises(ValueError, match=f"^{name} is read-only"):
            run(call, given)


def test_torch_modes_are_those_of_each_call():
    torch = pytest.importorskip("torch")
    x, weight = torch.tensor(CUBE), torch.nn.Parameter(torch.ones(4))
    for inference in True, True, False, False, True:
        with torch.inference_mode(inference), torch.no_grad(), torch.device("meta"):
            y = fastnorm.layer_norm(x, weight)
        assert (y.is_inference(), y.requires_grad, y.is_cpu) == (inference, False, True)
    with pytest.raises(ValueError, match=r"^weight requires a gradient"):
        fastnorm.layer_norm(x, weight)


def test_calls_from_several_threads():
    xs = [values(seed, (64, 512)) for seed in range(4)]
    expected = [fastnorm.layer_norm(x) for x in xs]

    def work(index):
        for _ in range(100):
            assert_same([fastnorm.layer_norm(xs[index])], [expected[index]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
