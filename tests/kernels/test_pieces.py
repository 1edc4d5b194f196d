"""Statistics in pieces: unequal shards, one of them empty, give what the whole would."""

import pickle
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import fastnorm
from tests.support import inputs, reference
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F32, F64, FLOATS, cast, noise, random_mask
from tests.support.problems import LAYOUTS, build, each, make

FIELDS = ("count", "mean", "var")
VALUES = {
    **{str(dtype): (dtype, inputs.varied) for dtype in FLOATS},
    "mean_1e6": (F32, noise(1e6)),
    "mean_1e6_float64": (F64, noise(1e6)),
    "drifting": (F32, inputs.drift(1e4)),
    "scale_1e30": (F32, noise(0, 1e30)),
    "constant": (F32, inputs.constant(100.1)),
    "constant_float64": (F64, inputs.constant(100.1)),
}
each_values = pytest.mark.parametrize(("dtype", "x"), VALUES.values(), ids=VALUES)


def on_host(moments, device):
    return SimpleNamespace(**{name: device.get(getattr(moments, name)) for name in FIELDS})


def check_moments(moments, exact, device):
    moments = on_host(moments, device)
    np.testing.assert_array_equal(moments.count, exact.count.astype(np.int64), strict=True)
    assert moments.mean.dtype == moments.var.dtype == F64
    for field, expected in ((moments.mean, exact.mean), (moments.var, exact.var)):
        assert np.isnan(field[moments.count == 0]).all()
        expected.check(np.where(moments.count == 0, 0, field))


def shards(array, axis, device):
    """Unequal pieces: an empty one first and in the middle, and one of a single slice."""
    size = array.shape[axis]
    cuts = [0, 0, 1, size // 3, size // 3, size]
    return [
        device.put(array[(slice(None),) * axis + (slice(start, stop),)].copy(order="K"))
        for start, stop in pairwise(cuts)
    ]


@each("layout", LAYOUTS)
@each_values
def test_moments_over_any_axes(layout, dtype, x, device):
    values = build("mvn", (4, 6, 50), LAYOUTS[layout], dtype, x=x, axis=2).x
    masks = [None, random_mask((0, 2))(np.random.default_rng(0), values.shape), values[:1] > 0]
    for mask in masks:
        options = {} if mask is None else {"mask": device.put(mask)}
        for axis in (None, (), 0, -1, (0, 2), (1, 2)):
            moments = fastnorm.moments(device.put(values), axis=axis, **options)
            check_moments(moments, reference.moments(values, axis=axis, mask=mask), device)
        for groups in (1, 2, 6):
            moments = fastnorm.group_moments(device.put(values), groups, **options)
            check_moments(moments, reference.group_moments(values, groups, mask=mask), device)


def test_moments_of_nothing_are_nan(device):
    empty = fastnorm.moments(device.put(np.empty((0, 3), F32)), axis=0)
    for moments in (empty, fastnorm.merge_moments([empty, empty])):
        fields = list(vars(on_host(moments, device)).values())
        np.testing.assert_array_equal(fields, [[0] * 3, [np.nan] * 3, [np.nan] * 3])


def test_a_thousand_parts_merge_without_drift(device):
    x = cast(noise(1e6)(np.random.default_rng(0), (1000, 2, 3)), F32)
    parts = reference.moments(x, axis=2)
    fields = zip(parts.count.astype(np.int64), parts.mean.value, parts.var.value, strict=True)
    merged = fastnorm.merge_moments(fastnorm.Moments(*map(device.put, f)) for f in fields)
    check_moments(merged, reference.moments(x, axis=(0, 2)), device)


@each("layout", LAYOUTS)
@each("norm", ["instance", "group", "mvn", "mvn_outside", "mvn_mean"])
@each_values
def test_tiles_normalized_with_merged_moments_give_the_whole(norm, layout, dtype, x, device):
    problem = make(norm, layout, dtype, x=x)
    tiles = shards(problem.x, 2, device)
    _, positional, options = problem.arguments()
    if norm == "group":
        parts = [fastnorm.group_moments(tile, positional[0]) for tile in tiles]
    else:
        parts = [fastnorm.moments(tile, axis=2) for tile in tiles]
    merged = fastnorm.merge_moments(parts)
    positional = [device.put(p) if isinstance(p, np.ndarray) else p for p in positional]
    forward = getattr(fastnorm, problem.function)
    ys = [device.get(forward(tile, *positional, **options, moments=merged)) for tile in tiles]
    problem.exact.y.check(np.concatenate(ys, axis=2))


@each("layout", LAYOUTS)
@each("norm", ["batch", "inference", "instance", "group", "mvn", "mvn_outside"])
def test_given_moments_come_first_and_are_constants_to_backward(norm, layout, device):
    problem = make(norm, layout)
    shape, rng = problem.exact.count.shape, np.random.default_rng(0)
    moments = SimpleNamespace(
        count=rng.integers(2, 9, shape), mean=rng.normal(size=shape), var=rng.uniform(1, 2, shape)
    )
    problem.but(moments=moments).check(device)


FUSIONS = {
    "plain": {},
    "masked": {"mask": random_mask((0, 2))},
    "masked_silu": {"mask": random_mask((0, 1, 2)), "activation": "silu"},
    "relu": {"activation": "relu"},
}


@each("layout", LAYOUTS)
@each("fusion", FUSIONS)
@each_values
def test_sharded_batch_norm_gives_the_whole_batch(layout, fusion, dtype, x, device):
    shape, order = (11, 5, 21), LAYOUTS[layout]
    problem = build("batch", shape, order, dtype, x=x, parameter_type=F64, **FUSIONS[fusion])
    weight, bias = device.put(problem.weight), device.put(problem.bias)
    running = {name: problem.options[name] for name in ("running_mean", "running_var")}
    xs, dys = shards(problem.x, 0, device), shards(problem.dy, 0, device)
    masks = shards(problem.options["mask"], 0, device) if "masked" in fusion else [None] * len(xs)
    activation = problem.options.get("activation")
    ranks = [
        SimpleNamespace(x=x, dy=dy, options={"mask": mask, "activation": activation})
        for x, dy, mask in zip(xs, dys, masks, strict=True)
    ]

    parts = [fastnorm.moments(r.x, axis=(0, 2), mask=r.options["mask"]) for r in ranks]
    merged = fastnorm.merge_moments(parts)
    for r in ranks:
        own = {name: device.put(array) for name, array in running.items()}
        r.y, r.stats = fastnorm.batch_norm(
            r.x, weight, bias, **own, training=True, moments=merged, return_stats=True, **r.options
        )
        for expected in problem.exact.running(**running):
            expected.check(device.get(own[expected.name]))
    problem.exact.y.check(np.concatenate([device.get(r.y) for r in ranks]))

    total = sum(
        fastnorm.batch_norm_grad_sums(r.dy, r.x, r.stats, weight, bias, **r.options) for r in ranks
    )
    np.testing.assert_array_equal(device.get(total.count), problem.exact.count)
    problem.exact_grads.dbias.check(device.get(total.dy))
    problem.exact_grads.dweight.check(device.get(total.dy_xhat))

    grads = [
        fastnorm.batch_norm_backward(r.dy, r.x, r.stats, weight, bias, sums=total, **r.options)
        for r in ranks
    ]
    dx, dweight, dbias = ([device.get(g) for g in column] for column in zip(*grads, strict=True))
    problem.exact_grads.check((np.concatenate(dx), sum(dweight), sum(dbias)))


@pytest.mark.cpu_only
def test_pieces_survive_pickling(device):
    problem = make("batch", "first")
    moments = fastnorm.moments(problem.x, axis=(0, 2))
    _, stats = fastnorm.batch_norm(problem.x, return_stats=True)
    sums = fastnorm.batch_norm_grad_sums(problem.dy, problem.x, stats)
    for piece, names in [(moments, FIELDS), (sums, ("count", "dy", "dy_xhat"))]:
        copy = pickle.loads(pickle.dumps(piece))
        for name in names:
            assert_same_bits(getattr(copy, name), getattr(piece, name), name)


@each("dtype", [F32, F64])
@each("absent", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_folded_batch_norm_is_inference(dtype, absent, device):
    problem = make("batch", "first", dtype, eps=1e-2).but(training=False, **dict.fromkeys(absent))
    arrays = [problem.options["running_mean"], problem.options["running_var"]]
    arrays = [a if a is None else device.put(a) for a in (*arrays, problem.weight, problem.bias)]
    scale, shift = map(device.get, fastnorm.fold_batch_norm(*arrays, eps=1e-2))
    ends = problem.but(x=cast(np.arange(2).reshape(2, 1, 1) * np.ones((5, 1)), dtype)).exact.y
    ends.check(cast([shift, scale.astype(F64) + shift], dtype)[..., None])
