"""A problem is one norm with all its inputs. It runs on a device, forward and backward."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from types import SimpleNamespace

import numpy as np
import pytest

import fastnorm
from tests.support import reference
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F32, F64, cast, in_order, memory_order, unit_noise, varied

# Each norm's function, and the options that set it apart.
NORMS = {
    "batch": ("batch_norm", {"training": True}),
    "inference": ("batch_norm", {}),
    "instance": ("instance_norm", {}),
    "group": ("group_norm", {}),
    "layer": ("layer_norm", {}),
    "rms": ("rms_norm", {}),
    "mvn": ("mvn", {}),
    "mvn_outside": ("mvn", {"eps_mode": "outside_sqrt"}),
    "mvn_mean": ("mvn", {"normalize_variance": False}),
    "add_layer": ("add_layer_norm", {}),
    "add_rms": ("add_rms_norm", {}),
}
SIX_NORMS = ["batch", "instance", "group", "layer", "rms", "mvn"]
CENTRED = ["batch", "instance", "group", "layer", "mvn", "mvn_outside", "mvn_mean", "add_layer"]
MASKABLE = ["batch", "inference", "instance", "group", "mvn", "mvn_outside", "mvn_mean"]
ACTIVATABLE = ["batch", "inference", "instance", "group", "layer"]
ACTIVATIONS = ["relu", "leaky_relu", "silu", "gelu", "gelu_tanh"]
LAYOUTS = {"first": (0, 1, 2), "last": (0, 2, 1)}  # Where C of (N, C, T) lies in memory.

FORWARD_ONLY = {"running_mean", "running_var", "training", "momentum", "unbiased", "moments"}


def each(name, values):
    """Parametrize a test, with ids that say what each value is."""
    values = list(values)
    return pytest.mark.parametrize(name, values, ids=[str(v).replace(" ", "") for v in values])


def parameter_names(function):
    return [] if function == "mvn" else ["weight"] if "rms" in function else ["weight", "bias"]


def reduction(function, shape, options):
    """x's shape with any groups split out, its reduced axes, and a weight's shape."""
    if "axis" in options:
        axes = reference.reduced_axes(options["axis"], len(shape))
        return shape, axes, tuple(shape[a] for a in axes)
    c = options.get("channel_axis", 1) % len(shape)
    if function == "batch_norm":
        return shape, tuple(a for a in range(len(shape)) if a != c), (shape[c],)
    groups = options.get("num_groups", shape[c])
    split = (*shape[:c], groups, shape[c] // max(groups, 1), *shape[c + 1 :])
    return split, tuple(a for a in range(1, len(split)) if a != c), (shape[c],)


class Result(SimpleNamespace):
    """NumPy copies of all that a problem returned or updated."""

    def assert_same_bits(self, other, names=None):
        __tracebackhide__ = True
        for name in names or vars(other):
            if getattr(other, name) is None:
                assert getattr(self, name) is None, name
            else:
                assert_same_bits(getattr(self, name), getattr(other, name), name)


@dataclass(frozen=True, repr=False)
class Problem:
    function: str
    x: np.ndarray
    dy: np.ndarray
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    residual: np.ndarray | None = None
    dtotal: np.ndarray | None = None
    options: dict = field(default_factory=dict)

    def __repr__(self):
        def brief(a):
            if not isinstance(a, np.ndarray):
                return repr(a)
            return f"{a.dtype}{list(a.shape)}/{[s // a.itemsize for s in a.strides]}"

        given = {name: getattr(self, name) for name in list(self.__dataclass_fields__)[1:-1]}
        parts = [f"{k}={brief(v)}" for k, v in (given | self.options).items() if v is not None]
        return f"{self.function}({', '.join(parts)})"

    def but(self, **changes):
        """The same problem with other arrays or options."""
        arrays = {k: changes.pop(k) for k in list(changes) if k in self.__dataclass_fields__}
        return replace(self, **arrays, options=self.options | changes)

    def map(self, change, **changes):
        """The same problem with each full-size array changed."""
        arrays = {name: getattr(self, name) for name in ("x", "dy", "residual", "dtotal")}
        return self.but(**{k: change(a) for k, a in arrays.items() if a is not None} | changes)

    def arguments(self):
        """The leading arrays, the rest of the positional arguments, and the keywords."""
        options = dict(self.options)
        groups = [options.pop("num_groups")] if self.function == "group_norm" else []
        parameters = [getattr(self, name) for name in parameter_names(self.function)]
        inputs = [self.x] if self.residual is None else [self.x, self.residual]
        return inputs, groups + parameters, options

    @cached_property
    def statistic(self):
        """The flat index of each element's statistic."""
        split, axes, _ = reduction(self.function, self.x.shape, self.options)
        kept = [1 if a in axes else size for a, size in enumerate(split)]
        index = np.arange(math.prod(kept)).reshape(kept)
        return np.broadcast_to(index, split).reshape(self.x.shape)

    @cached_property
    def exact(self):
        inputs, positional, options = self.arguments()
        options = {k: v for k, v in options.items() if k not in ("momentum", "unbiased")}
        return getattr(reference, self.function)(*inputs, *positional, **options)

    @cached_property
    def exact_grads(self):
        return self.exact.backward(self.dy, self.dtotal)

    def run(self, device, out="given", needs=(True, True, True)):
        """`out` is "given" (full of NaN, so that gaps show), "fresh" or "in_place"."""
        sent = []

        def put(value, read_only=True):
            if isinstance(value, SimpleNamespace):
                return fastnorm.Moments(*map(put, (value.count, value.mean, value.var)))
            if not isinstance(value, np.ndarray):
                return value
            copy = device.put(value)
            if read_only:
                sent.append((value, copy))
            return copy

        def output(dtype, over):
            if out == "in_place" and device.get(over).dtype == dtype:
                sent[:] = [pair for pair in sent if pair[1] is not over]
                return over
            return None if out == "fresh" else device.put(np.full_like(self.x, np.nan, dtype))

        def get(array):
            return None if array is None else device.get(array)

        inputs, positional, options = self.arguments()
        updated = ("running_mean", "running_var") if options.get("training") else ()
        inputs, positional = list(map(put, inputs)), list(map(put, positional))
        options = {k: put(v, read_only=k not in updated) for k, v in options.items()}
        y_type = dx_type = reference.result_type(self.x.dtype)
        outputs = {"out": output(y_type, inputs[0])}
        if self.residual is not None:
            dx_type = reference.total_type(self.x, self.residual)
            outputs["total_out"] = output(dx_type, inputs[1])

        forward = getattr(fastnorm, self.function)
        *returned, stats = forward(*inputs, *positional, **options, **outputs, return_stats=True)
        assert out == "fresh" or all(
            a is b for a, b in zip(returned, outputs.values(), strict=True)
        )
        result = Result(y=get(returned[0]), mean=get(stats.mean), rstd=get(stats.rstd))
        vars(result).update({name: get(options.get(name)) for name in updated})
        result.total = None if self.residual is None else get(returned[1])
        assert result.y.dtype == y_type
        assert stats.frozen == self.frozen

        dy = put(self.dy)
        if self.residual is None:
            inputs = [put(self.x) if out == "in_place" else inputs[0]]
        else:
            inputs = [put(self.dtotal), returned[1]]
        left_out = FORWARD_ONLY if self.function == "mvn" else FORWARD_ONLY | {"eps"}
        options = {k: v for k, v in options.items() if k not in left_out}
        dx = output(dx_type, dy) if needs[0] else None
        backward = getattr(fastnorm, f"{self.function}_backward")
        grads = backward(dy, *inputs, stats, *positional, **options, needs=needs, out=dx)
        assert dx is None or grads.dx is dx
        result.dx, result.dweight, result.dbias = map(get, grads)
        assert result.dx is None or result.dx.dtype == dx_type

        for original, copy in sent:
            assert_same_bits(device.get(copy), original, "an input")
        return result

    @property
    def frozen(self):
        running = self.options.get("running_mean") is not None
        return (running and not self.options.get("training")) or "moments" in self.options

    def judge(self, result, needs=(True, True, True)):
        exact = self.exact
        if self.residual is not None:
            np.testing.assert_array_equal(result.total, exact.total, strict=True)
        exact.y.check(result.y)
        for expected, actual in ((exact.mean, result.mean), (exact.rstd, result.rstd)):
            assert (expected is None) == (actual is None)
            if expected is not None:
                assert actual.dtype == F64
                expected.check(actual)
        if getattr(result, "running_mean", None) is not None:
            names = ("running_mean", "running_var", "momentum", "unbiased")
            options = {name: self.options[name] for name in names if name in self.options}
            for expected in exact.running(**options):
                expected.check(getattr(result, expected.name))
        wanted = [g if need else None for g, need in zip(self.exact_grads, needs, strict=True)]
        reference.ExactGrads(*wanted).check((result.dx, result.dweight, result.dbias))
        for grad, parameter in ((result.dweight, self.weight), (result.dbias, self.bias)):
            assert grad is None or grad.dtype == parameter.dtype

    def check(self, device, out="given", needs=(True, True, True)):
        """Run, hold every result to its bound, and return the results."""
        __tracebackhide__ = True
        try:
            result = self.run(device, out, needs)
            self.judge(result, needs)
        except AssertionError as error:
            raise AssertionError(f"{error}\nin {self}") from error
        if out == "fresh" and self.x.size and all(self.x.strides):
            assert memory_order(result.y) == memory_order(self.x), self
        return result


@lru_cache(maxsize=2)
def build(
    norm,
    shape,
    order,
    dtype=F32,
    *,
    x=varied,
    dy=unit_noise,
    weight=unit_noise,
    bias=unit_noise,
    mask=None,
    per_sample=False,
    parameter_type=None,
    seed=0,
    **options,
):
    """A problem of any shape and memory order. The arrays are given as sources of values."""
    rng = np.random.default_rng(seed)
    function, fixed = NORMS[norm]
    options = fixed | options
    split, axes, weight_shape = reduction(function, shape, options)
    kept_first = [a for a in range(len(split)) if a not in axes] + list(axes)
    length = math.prod(split[a] for a in axes)
    statistics = math.prod(split[a] for a in kept_first[: len(split) - len(axes)])
    float_type = reference.result_type(dtype)
    parameter_type = parameter_type or float_type

    def draw(source):
        return source(rng, (statistics, length))

    def spread(values, dtype):
        values = values.reshape([split[a] for a in kept_first]).transpose(np.argsort(kept_first))
        return in_order(cast(values, dtype).reshape(shape), order)

    values = draw(x)
    arrays = {"x": spread(values, dtype), "dy": spread(draw(dy), float_type)}
    if function.startswith("add_"):
        arrays["x"], arrays["residual"] = spread(values / 2, dtype), spread(draw(x) / 2, dtype)
    for name, source in zip(parameter_names(function), (weight, bias), strict=False):
        if source is not None:
            arrays[name] = cast(source(rng, shape[:per_sample] + weight_shape), parameter_type)
    if mask is not None:
        options["mask"] = in_order(np.asarray(mask(rng, shape)), order)
    if norm == "batch":
        options["running_mean"] = cast(rng.standard_normal(statistics), parameter_type)
        options["running_var"] = cast(rng.uniform(0.5, 2, statistics), parameter_type)
    elif norm == "inference":  # Near the data's own, in a type that holds any of them.
        own = reference.moments(cast(values, dtype), axis=1)
        options["running_var"] = cast(1.5 * own.var.value, F64)
        options["running_mean"] = cast(own.mean.value + np.sqrt(own.var.value) / 4, F64)

    problem = Problem(function, **arrays, options=options)
    if options.get("activation") in ("relu", "leaky_relu"):
        problem.dy[problem.exact.at_kink] = 0  # Leaves no doubt about the gradients.
    return problem


def make(norm, layout, dtype=F32, length=150, width=5, samples=2, *, channels=None, **options):
    """A problem on (N, C, T) with `length` values for each statistic, `width` side by side.

    One layout puts a statistic's values next to each other in memory, and the other interleaves
    the statistics. `channels` is the number in each group of a group norm.
    """
    factor = next((f for f in (3, 2, 5) if length % f == 0), 1)
    if norm in ("batch", "inference"):
        shape = (factor, width, length // factor)
    elif norm == "group":
        channels = channels or factor
        shape, options["num_groups"] = (samples, width * channels, length // channels), width
    elif "layer" in norm or "rms" in norm:
        shape, options["axis"] = (samples, length, width), 1
    else:
        shape = (samples, width, length)
        if norm != "instance":
            options["axis"] = 2
    return build(norm, shape, LAYOUTS[layout], dtype, **options)
