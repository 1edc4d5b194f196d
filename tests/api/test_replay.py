"""A repeated call skips its checks and planning, and must still act as a first call does."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import fastnorm
from fastnorm._cpu import replay
from fastnorm._task import Task
from tests.support.calls import (
    CALLS,
    SHAPE,
    arguments,
    arrays,
    assert_same,
    each_call,
    flattened,
    mapped,
    on_host,
    outcome,
    replayed,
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


def check_after(call, earlier, later, name="the result"):
    """`earlier` and `later` make arguments. The first's calls must not affect the second's."""
    __tracebackhide__ = True
    replay.forget()
    expected = outcome(call, later())
    replay.forget()
    run(call, earlier())
    for _ in range(2):
        assert_same(outcome(call, later()), expected, name)


def maker(call, convert=np.copy, leave_out=(), **changes):
    return lambda: mapped(convert, without(arguments(call, **changes), *leave_out))


each_kernel_call = pytest.mark.parametrize("call", sorted(CALLS.keys() - {"fold_batch_norm"}))


@each_kernel_call
def test_a_repeated_call_is_replayed(call, convert):
    """Or the tests below would prove little."""
    make = maker(call, convert)
    for _ in range(2):  # The very first tensor only introduces torch.
        run(call, make())
    with replayed():
        assert run(call, make())


@each_kernel_call
def test_unaligned_arrays_are_replayed_and_told_from_aligned_ones(call):
    check_after(call, maker(call), maker(call, unaligned))
    with replayed():
        assert_same(outcome(call, maker(call, unaligned)()), outcome(call, maker(call)()))


@pytest.mark.parametrize("call", ["batch_norm", "batch_norm:inference", "layer_norm"])
def test_parameters_mapped_from_a_file_are_not_copied(call, monkeypatch):
    """Those of a safetensors checkpoint often lie at odd addresses."""
    given = arguments(call)
    expected = outcome(call, arguments(call))
    names = given.keys() & {"weight", "bias", "running_mean", "running_var"}
    monkeypatch.delattr(Task, "stand_in")
    replay.forget()
    assert_same(outcome(call, given | {name: unaligned(given[name]) for name in names}), expected)


def with_gaps(convert, array):
    return convert(np.repeat(array, 2, axis=-1))[..., ::2]


def spread(convert, mask):
    return convert(mask).expand(SHAPE) if convert is not np.copy else np.broadcast_to(mask, SHAPE)


@each_kernel_call
def test_copies_in_and_out_are_made_anew(call, convert):
    def make(shift):
        given = maker(call, lambda a: with_gaps(convert, np.roll(a, shift)))()
        if "mask" in given:
            given["mask"] = spread(convert, np.roll(CALLS[call]["mask"], shift))
        return given

    replay.forget()
    expected = outcome(call, make(1))
    replay.forget()
    earlier = make(0)
    first = run(call, earlier)
    kept = list(map(on_host, first))
    with replayed():
        assert_same(outcome(call, make(1)), expected)
    assert_same(list(map(on_host, first)), kept)


def test_a_replayed_copy_overflows_in_silence():
    dy, weight = np.full((4, 4, 4), 6e4, np.float16, order="F"), np.ones(4, np.float16)
    _, stats = fastnorm.instance_norm(dy, weight, weight, return_stats=True)
    with np.errstate(all="raise"):
        for _ in range(2):
            dbias = fastnorm.instance_norm_backward(dy, dy, stats, weight, weight).dbias
            assert np.isposinf(dbias).all()


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("axis", lambda: [0, 1], lambda: [1, 2]),
        ("axis", lambda: np.int64(1), lambda: np.int64(2)),
        ("eps", lambda: np.float32(0.5), lambda: np.float32(50)),
        ("eps", lambda: np.float64(0.5), lambda: np.float64(50)),
        ("activation", "RELU".lower, "SILU".lower),
    ],
)
def test_options_are_known_by_value(name, first, second):
    replay.forget()
    expected = [fastnorm.layer_norm(CUBE, **{name: make()}) for make in (first, second)]
    assert (expected[0] != expected[1]).any()
    with replayed():
        actual = [fastnorm.layer_norm(CUBE, **{name: make()}) for make in (first, second)]
    assert_same(actual, expected)


def test_a_list_that_holds_itself():
    axes = [0]
    axes.append(axes)
    with pytest.raises(TypeError, match=r"^axis"):
        fastnorm.layer_norm(CUBE, axis=axes)


@each_call
def test_new_values_in_the_same_arrays(call, convert):
    given = maker(call, convert)()
    run(call, given)
    for seed, name in enumerate(arrays(call), start=20):
        like = CALLS[call][name]
        new = values(seed, like.shape) > 50 if name == "mask" else values(seed, like.shape)
        given[name][...] = convert(new.astype(like.dtype))
        copies = given | {name: on_host(given[name]) for name in arrays(call)}
        actual = outcome(call, given)
        replay.forget()
        assert_same(actual, outcome(call, copies), name)
        run(call, maker(call, convert)())


OTHER_OPTIONS = {
    "eps": [2.0, 2, 0.0],
    "momentum": [0.5, 1],
    "negative_slope": [-0.25],
    "activation": [None, "relu", "silu"],
    "eps_mode": ["inside_sqrt"],
    "needs": [(True, False, True), [True, True, False]],
    "training": [False],
    "unbiased": [False],
    "return_stats": [False],
    "normalize_variance": [False],
    "stats.frozen": [True],
}


@each_call
def test_one_option_changed(call, convert):
    for name in CALLS[call].keys() & OTHER_OPTIONS.keys():
        for other in OTHER_OPTIONS[name]:
            check_after(call, maker(call, convert), maker(call, convert, **{name: other}), name)


@each_call
def test_one_array_changed_in_type_or_layout(call, convert):
    forms = [
        lambda a: a.astype(a.dtype if a.dtype == bool else np.float16),
        lambda a: a.astype(a.dtype if a.dtype == bool else np.int32),
        np.asfortranarray,
    ]
    outputs = ["out", "total_out"]
    for name in sources(call):
        for form in forms:
            later = maker(call, convert, outputs, **{name: form(CALLS[call][name])})
            check_after(call, maker(call, convert, outputs), later, name)


@each_call
def test_one_array_left_out_or_added(call, convert):
    for name in CALLS[call].keys() & {"weight", "bias", "mask", "out", "total_out", "dtotal"}:
        with_it, without_it = maker(call, convert), maker(call, convert, **{name: None})
        check_after(call, with_it, without_it, name)
        check_after(call, without_it, with_it, name)


def joined(make, first, second, as_view):
    given = make()
    return given | {first: given[second][...] if as_view else given[second]}


@each_call
def test_arguments_that_were_one_array_come_apart(call, convert):
    for first in arrays(call):
        for second in sources(call):
            a, b = CALLS[call][first], CALLS[call][second]
            if first != second and (a.shape, a.dtype) == (b.shape, b.dtype):
                apart = maker(call, convert)
                same, view = (partial(joined, apart, first, second, v) for v in (False, True))
                for earlier, later in (apart, same), (same, apart), (same, view), (view, same):
                    check_after(call, earlier, later, f"{first} and {second}")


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
    replay.forget()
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


def test_more_shapes_than_are_remembered():
    x = values(0, 5000)
    means = [fastnorm.moments(x[:length]).mean for length in [*range(1, 5001), 1]]
    np.testing.assert_allclose(means[:-1], x.cumsum() / np.arange(1, 5001), rtol=1e-6)
    assert means[-1] == x[0]


def test_threads_share_a_replay():
    xs = [values(seed, (64, 512)) for seed in range(4)]
    expected = [fastnorm.layer_norm(x) for x in xs]

    def work(index):
        for repeat in range(100):
            assert_same([fastnorm.layer_norm(xs[index])], [expected[index]])
            if repeat % 25 == index:
                replay.forget()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
