"""The norms from their definitions, in float64, or long double for float64 input.

Each function takes NumPy arrays and the arguments of its namesake in fastnorm:

    exact = reference.group_norm(x, 4, weight, bias)
    exact.y.check(y)                    # raises AssertionError outside the accuracy bounds
    exact.backward(dy).check(grads)     # likewise
    exact.y.value                       # the exact result itself
"""

import math
from collections import namedtuple
from functools import cached_property

import numpy as np

from .bounds import FLOAT32_BOUND, FLOAT64_BOUND, Expected, ExpectedInNorm, two_norm

quietly = np.errstate(all="ignore")


def result_type(dtype):
    return np.result_type(dtype, np.float32) if dtype.kind in "biu" else dtype


def ratio(numerator, denominator):
    """numerator / denominator, but 0 where the denominator is."""
    return np.where(denominator == 0, 0, numerator / np.where(denominator == 0, 1, denominator))


def sum_to(shape, values):
    return values.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def activate(z, activation, negative_slope):
    """Return the activation of z and its derivative. Each is z times a gate."""
    if activation is None:
        return z, 1
    if activation in ("relu", "leaky_relu"):
        gate = np.where(z > 0, 1, negative_slope if activation == "leaky_relu" else 0)
        return z * gate, gate
    if activation == "silu":
        gate = 1 / (1 + np.exp(-z))
        gate_slope = gate * (1 - gate)
    elif activation == "gelu":
        gate = np.vectorize(math.erfc, otypes=[float])(z.astype(float) / -math.sqrt(2)) / 2
        gate_slope = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    else:
        assert activation == "gelu_tanh"
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        gate = (1 + np.tanh(scale * (z + cubic * z**3))) / 2
        gate_slope = 2 * gate * (1 - gate) * scale * (1 + 3 * cubic * z * z)
    return z * gate, gate + z * gate_slope


class ExactGrads(namedtuple("ExactGrads", "dx dweight dbias")):
    def check(self, grads):
        """Judge (dx, dweight, dbias). Each must be None exactly where its parameter was."""
        __tracebackhide__ = True
        for name, expected, actual in zip(self._fields, self, grads, strict=True):
            assert (expected is None) == (actual is None), f"{name} is {actual}"
            if expected is not None:
                expected.check(actual)


class Exact:
    """One norm over `axes` of x, with weight and bias varying along `weight_axes`.

    `split` is the shape in which those axes are counted, if it is not x's own. `given` is
    (mean, var, count), to use in place of x's own statistics.
    """

    @quietly
    def __init__(
        self,
        x,
        axes,
        weight=None,
        bias=None,
        weight_axes=(),
        *,
        eps,
        split=None,
        centred=True,
        scaling="inside_sqrt",
        given=None,
        mask=None,
        activation=None,
        negative_slope=0.01,
    ):
        self.double = result_type(x.dtype) == np.float64
        self.wide = np.longdouble if self.double else np.float64
        self.shape, self.split, self.axes = x.shape, split or x.shape, tuple(axes)
        self.centred, self.scaling, self.frozen = centred, scaling, given is not None
        self.activation, self.negative_slope = activation, negative_slope
        self.valid = None if mask is None else np.broadcast_to(mask, x.shape).reshape(self.split)
        self.given_weight, self.given_bias = weight, bias
        self.w = self.aligned(weight, weight_axes, absent=1)
        self.b = self.aligned(bias, weight_axes, absent=0)

        x = self.widened(x)
        ones = np.broadcast_to(True, self.split) if mask is None else self.valid
        self.n = ones.sum(self.axes, keepdims=True)
        if given is not None:
            self.mu, self.v = (a.astype(self.wide).reshape(self.n.shape) for a in given[:2])
            self.n = np.broadcast_to(given[2], given[0].shape).reshape(self.n.shape)
        else:
            self.mu = self.average(x) if centred else np.zeros(self.n.shape, self.wide)
            if centred:  # A second pass makes the mean of a constant exact.
                self.mu += self.average(self.masked(x - self.mu))
            self.v = self.average(self.masked(x - self.mu) ** 2)

        self.std = np.sqrt(self.v)
        self.spread = self.std + eps if scaling == "outside_sqrt" else np.sqrt(self.v + eps)
        self.r = ratio(self.n > 0, self.spread) if scaling else np.ones_like(self.v)
        self.h = self.masked((x - self.mu) * self.r)
        self.z = self.h * self.w + self.b

        self.bound = FLOAT32_BOUND
        if self.double:
            self.bound = FLOAT64_BOUND * (1 + ratio(abs(self.mu), self.spread))
        self.y_bound = self.bound
        self.leeway = 2 if activation else 1

    def widened(self, array):
        return self.masked(array.astype(self.wide).reshape(self.split))

    def masked(self, values):
        return values if self.valid is None else np.where(self.valid, values, 0)

    def average(self, values):
        return ratio(values.sum(self.axes, keepdims=True), self.n)

    def aligned(self, parameter, axes, absent):
        """A (C,) or (N, C) parameter, say, reshaped to broadcast against x."""
        if parameter is None:
            return self.wide(absent)
        axes = axes(parameter) if callable(axes) else axes
        shape = [size if i in axes else 1 for i, size in enumerate(self.split)]
        return parameter.astype(self.wide).reshape(shape)

    @cached_property
    @quietly
    def z_slack(self):
        unit = 1 if self.scaling else self.std
        return self.masked(self.y_bound * (abs(self.w) * (unit + abs(self.h)) + abs(self.b)))

    @cached_property
    @quietly
    def y(self):
        y = self.masked(activate(self.z, self.activation, self.negative_slope)[0])
        slack = self.leeway * self.z_slack
        return Expected("y", y.reshape(self.shape), slack.reshape(self.shape))

    @cached_property
    def at_kink(self):
        """Where a ReLU's input is within its bound of zero, so that either slope is right."""
        if self.activation not in ("relu", "leaky_relu"):
            return np.zeros(self.shape, bool)
        return (abs(self.z) <= self.z_slack).reshape(self.shape)

    # The statistics may err by as much as would use up the bound on y.

    def statistic(self, name, value, slack):
        return Expected(name, value.squeeze(self.axes), slack.squeeze(self.axes))

    @property
    def count(self):
        return self.n.squeeze(self.axes)

    @property
    def mean(self):
        slack = self.bound * self.spread + FLOAT64_BOUND * abs(self.mu) * (not self.double)
        return self.statistic("mean", self.mu, slack) if self.centred else None

    @property
    def var(self):
        return self.statistic("var", self.v, 2 * self.bound * self.spread**2)

    @property
    def rstd(self):
        return self.statistic("rstd", self.r, self.bound * self.r * bool(self.scaling))

    def running(self, running_mean, running_var, momentum=0.1, unbiased=True):
        """What a training step makes of these running statistics."""

        def blend(old, new, correction, counted):
            old = old.astype(self.wide)
            value = (1 - momentum) * old + momentum * correction * new.value
            slack = FLOAT64_BOUND * (abs(old) + abs(value)) + momentum * correction * new.slack
            return Expected(f"running_{new.name}", np.where(counted, value, old), slack * counted)

        n, lost = self.count, int(unbiased)
        return (
            blend(running_mean, self.mean, 1, n > 0),
            blend(running_var, self.var, ratio(n, n - lost), n > lost),
        )

    @quietly
    def backward(self, dy, dtotal=None):
        dy = self.widened(dy)
        g = self.masked(dy * activate(self.z, self.activation, self.negative_slope)[1])
        dh = dx = g * self.w
        if self.centred and not self.frozen:
            dx = dx - self.average(dh)
        if self.scaling and not self.frozen:
            k = ratio(self.spread, self.std) if self.scaling == "outside_sqrt" else 1
            dx = dx - self.h * (k * self.average(dh * self.h))
        dx = self.masked(dx * self.r)
        if dtotal is not None:
            dx = dx + self.widened(dtotal)

        allowed = self.leeway * self.bound * abs(dy)
        undecided = self.at_kink.reshape(self.split) * abs(dy)
        dx_slack = two_norm(self.r * self.w * allowed) * (1 if self.double else 2)
        dx_slack += two_norm(self.r * self.w * undecided)

        def summed(name, given, aligned, terms, slack):
            if given is None:
                return None
            value, slack = (sum_to(aligned.shape, a).reshape(given.shape) for a in (terms, slack))
            return Expected(name, value, slack)

        dweight_slack = allowed * (1 + abs(self.h)) + undecided * abs(self.h)
        return ExactGrads(
            ExpectedInNorm("dx", dx.reshape(self.shape), dx_slack),
            summed("dweight", self.given_weight, self.w, g * self.h, dweight_slack),
            summed("dbias", self.given_bias, self.b, g, allowed + undecided),
        )


def reduced_axes(axis, rank):
    axes = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    return tuple(sorted(a % rank for a in axes))


def as_given(moments):
    return None if moments is None else (moments.mean, moments.var, moments.count)


def batch_norm(
    x,
    weight=None,
    bias=None,
    *,
    running_mean=None,
    running_var=None,
    training=False,
    channel_axis=1,
    eps=1e-5,
    moments=None,
    **fusions,
):
    """The running statistics are only read; `Exact.running` gives their update."""
    channel = channel_axis % x.ndim
    given = as_given(moments)
    if given is None and running_mean is not None and not training:
        given = (running_mean, running_var, 1)
    axes = [a for a in range(x.ndim) if a != channel]
    return Exact(x, axes, weight, bias, [channel], eps=eps, given=given, **fusions)


def group_norm(
    x, num_groups, weight=None, bias=None, *, channel_axis=1, eps=1e-5, moments=None, **fusions
):
    group = channel_axis % x.ndim
    channels = x.shape[group] // max(num_groups, 1)
    split = (*x.shape[:group], num_groups, channels, *x.shape[group + 1 :])
    axes = [a for a in range(1, len(split)) if a != group]

    def weight_axes(parameter):
        return (0, group, group + 1)[-1 - parameter.ndim :]

    given = as_given(moments)
    return Exact(x, axes, weight, bias, weight_axes, split=split, eps=eps, given=given, **fusions)


def instance_norm(x, weight=None, bias=None, *, channel_axis=1, **options):
    return group_norm(x, x.shape[channel_axis], weight, bias, channel_axis=channel_axis, **options)


def layer_norm(x, weight=None, bias=None, *, axis=-1, eps=1e-5, **fusions):
    axes = reduced_axes(axis, x.ndim)
    return Exact(x, axes, weight, bias, axes, eps=eps, **fusions)


def rms_norm(x, weight=None, *, axis=-1, eps=1e-5):
    return layer_norm(x, weight, axis=axis, eps=eps, centred=False)


def mvn(
    x, *, axis, normalize_variance=True, eps=1e-9, eps_mode="inside_sqrt", mask=None, moments=None
):
    scaling, eps = (eps_mode, eps) if normalize_variance else (None, 0)
    axes = reduced_axes(axis, x.ndim)
    return Exact(x, axes, eps=eps, scaling=scaling, mask=mask, given=as_given(moments))


def moments(x, *, axis=None, mask=None):
    return mvn(x, axis=axis, eps=0, mask=mask)


def group_moments(x, num_groups, *, channel_axis=1, mask=None):
    return group_norm(x, num_groups, channel_axis=channel_axis, eps=0, mask=mask)


def total_type(x, residual):
    """The wider of the two types; float16 and bfloat16 meet in float32."""
    types = {result_type(x.dtype), result_type(residual.dtype)}
    if len(types) == 1:
        return types.pop()
    return np.dtype(np.float64 if np.dtype(np.float64) in types else np.float32)


@quietly
def of_total(norm, x, residual, *parameters, **options):
    dtype = total_type(x, residual)
    total = np.asarray(x.astype(dtype) + residual.astype(dtype))
    exact = norm(total, *parameters, **options)
    exact.total = total
    if result_type(x.dtype) != np.float64:
        exact.y_bound = np.maximum(exact.bound, FLOAT32_BOUND)
    return exact


def add_layer_norm(x, residual, weight=None, bias=None, **options):
    return of_total(layer_norm, x, residual, weight, bias, **options)


def add_rms_norm(x, residual, weight=None, **options):
    return of_total(rms_norm, x, residual, weight, **options)
