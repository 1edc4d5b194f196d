"""Caffe2's InstanceNorm and SpatialBN, their gradients, and the sums that shards exchange.

`order` is "NCHW" or "NHWC": the channels are axis 1 or the last axis, at any rank from 2. Saved
statistics and sums are float32, or float64 for float64 input.
"""

from __future__ import annotations

import math
import warnings
from typing import Any, Literal

import numpy

from fastnorm import _checks, _core
from fastnorm._codes import DType
from fastnorm._results import GradSums, Moments, Stats
from fastnorm.compat._docstrings import documented
from fastnorm.compat._operator import OperatorData

__all__ = [
    "channel_backprop_stats",
    "channel_stats",
    "instance_norm",
    "instance_norm_gradient",
    "spatial_bn",
    "spatial_bn_gradient",
]

_Order = Literal["NCHW", "NHWC"]
_CHANNEL_AXES = {"NCHW": 1, "NHWC": -1}
_SUM_TYPES = {"float32": DType.FLOAT32, "float64": DType.FLOAT64}


@documented
def instance_norm(
    input: Any,
    scale: Any,
    bias: Any,
    *,
    epsilon: float = 1e-5,
    order: _Order = "NCHW",
    num_outputs: int = 1,
    out: Any = None,
) -> Any:
    """InstanceNorm. Returns the first `num_outputs` of output, saved_mean and saved_inv_stdev.

    The last two have shape (N, C) in both orders.

    Examples
    --------
    >>> x, one, zero = np.array([[[1.0, 3.0]]]), np.ones(1), np.zeros(1)
    >>> caffe2.instance_norm(x, one, zero, epsilon=0, num_outputs=2)
    (array([[[-1.,  1.]]]), array([[2.]]))
    """
    op = _Batch(input, "input", order)
    epsilon = _checks.number(epsilon, "epsilon", low=0)
    if not 1 <= (outputs := _checks.integer(num_outputs, "num_outputs")) <= 3:
        raise ValueError(f"num_outputs is {outputs}, but must be 1, 2 or 3")
    scale, bias = op.arrays(op.channels, scale=scale, bias=bias)
    norm = op.define("instance_norm", scale, bias, epsilon)
    if outputs == 1:
        return norm.forward(out=out)
    y, stats = norm.forward(out=out, return_stats=True)
    return y, *op.saved(*(stats.mean, stats.rstd)[: outputs - 1])


@documented
def instance_norm_gradient(
    input: Any,
    scale: Any,
    bias: Any,
    output_grad: Any,
    saved_mean: Any = None,
    saved_inv_stdev: Any = None,
    *,
    epsilon: float = 1e-5,
    order: _Order = "NCHW",
) -> tuple[Any, Any, Any]:
    """Returns (input_grad, scale_grad, bias_grad). A missing statistic is computed again.

    Examples
    --------
    >>> x, one, zero = np.array([[[1.0, 3.0]]]), np.ones(1), np.zeros(1)
    >>> caffe2.instance_norm_gradient(x, one, zero, x, epsilon=0)[1:]
    (array([2.]), array([4.]))
    """
    op = _Batch(input, "input", order)
    epsilon = _checks.number(epsilon, "epsilon", low=0)
    scale, bias = op.arrays(op.channels, scale=scale, bias=bias)
    [dy] = op.arrays(op.shape, output_grad=output_grad)
    mean, rstd = saved_mean, saved_inv_stdev
    if mean is None or rstd is None:
        found = op.define("instance_norm").moments()
        mean = found.mean if mean is None else mean
        with op.active():
            rstd = op.library.rstd(found.var, epsilon) if rstd is None else rstd
    mean, rstd = op.arrays((op.shape[0], *op.channels), saved_mean=mean, saved_inv_stdev=rstd)
    return op.define("instance_norm", scale, bias).backward(dy, Stats(mean, rstd))


@documented
def spatial_bn(
    X: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    sums: Any = None,
    sumsq: Any = None,
    *,
    is_test: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    order: _Order = "NCHW",
    num_batches: int = 1,
    unbiased: bool = False,
    out: Any = None,
) -> Any:
    """SpatialBN. With `is_test` it normalizes with `mean` and `var`, and returns Y.

    Otherwise it returns (Y, mean, var, saved_mean, saved_var), where saved_var holds
    ``1 / sqrt(variance + epsilon)``. mean and var change in place, to
    ``momentum * old + (1 - momentum) * batch``, with Bessel's correction if `unbiased`, as in
    PyTorch 1.8. One of the wrong size is first replaced by zeros, with a warning, so keep the two
    that are returned.

    With `num_batches` above 1, X is one of that many equal shards, and the statistics come from
    `sums` and `sumsq`: the totals of every shard's `channel_stats`.

    Examples
    --------
    >>> x, one, zero = np.array([[[1.0, 3.0]]]), np.ones(1), np.zeros(1)
    >>> caffe2.spatial_bn(x, one, zero, np.zeros(1), np.ones(1))[1]
    array([0.2])
    """
    op = _Batch(X, "X", order, num_batches)
    is_test, unbiased = _checks.flag(is_test, "is_test"), _checks.flag(unbiased, "unbiased")
    momentum = _checks.number(momentum, "momentum", low=0, high=1)
    scale, bias = op.arrays(op.channels, scale=scale, bias=bias)
    norm = op.define("batch_norm", scale, bias, _positive(epsilon))
    if is_test and not op.shape[0]:  # An empty batch never looks at mean and var.
        return norm.forward(out=out)
    if is_test:
        mean, var = op.arrays(op.channels, mean=mean, var=var)
        return norm.forward(running_mean=mean, running_var=var, out=out)

    op.accept_output(out, "out")
    given = _moments_from(op, *op.totals(sums=sums, sumsq=sumsq)) if op.shards > 1 else None
    mean, var = _running(op, mean=mean, var=var)
    y, stats = norm.forward(
        running_mean=mean,
        running_var=var,
        training=True,
        momentum=1 - momentum,
        unbiased=unbiased,
        moments=given,
        out=out,
        return_stats=True,
    )
    return y, mean, var, *op.saved(stats.mean, stats.rstd)


@documented
def spatial_bn_gradient(
    X: Any,
    scale: Any,
    dY: Any,
    saved_mean: Any,
    saved_var: Any,
    dscale_sum: Any = None,
    dbias_sum: Any = None,
    *,
    epsilon: float = 1e-5,
    order: _Order = "NCHW",
    num_batches: int = 1,
) -> tuple[Any, Any, Any]:
    """The gradients of `spatial_bn` in training: (dX, dscale, dbias).

    With `num_batches` above 1, `dscale_sum` and `dbias_sum` are the totals of every shard's
    `channel_backprop_stats`. dX is then that of the one big batch, and dscale and dbias are the
    totals over `num_batches`.

    Examples
    --------
    >>> caffe2.spatial_bn_gradient([[1.0], [3.0]], [1.0], [[0.0], [5.0]], [2.0], [1.0])[1:]
    (array([5.]), array([5.]))
    """
    op = _Batch(X, "X", order, num_batches)
    _positive(epsilon)
    [dy] = op.arrays(op.shape, dY=dY)
    scale, mean, rstd = op.arrays(
        op.channels, scale=scale, saved_mean=saved_mean, saved_var=saved_var
    )
    # No gradient depends on the bias's values, so the scale stands in for it.
    norm, stats = op.define("batch_norm", scale, scale), Stats(mean, rstd)
    if op.shards == 1:
        return norm.backward(dy, stats)

    totals = op.totals(dscale_sum=dscale_sum, dbias_sum=dbias_sum)
    sums = GradSums(op.count, dy=totals[1], dy_xhat=totals[0])
    dx = norm.backward(dy, stats, needs=(True, False, False), sums=sums).dx
    with op.active():
        shares = [t / op.shards if op.count else op.library.xp.zeros_like(t) for t in totals]
    dscale, dbias = op.saved(*shares, dtype=scale.float_type)
    return dx, dscale, dbias


@documented
def channel_stats(X: Any, *, order: _Order = "NCHW", dtype: Any = None) -> tuple[Any, Any]:
    """ChannelStats: each channel's (sum, sumsq).

    Float32 sums lose the variance when the mean is large; ``dtype="float64"`` keeps more of it.

    Examples
    --------
    >>> caffe2.channel_stats([[1.0], [3.0]])
    (array([4.]), array([10.]))
    """
    op = _Batch(X, "X", order)
    sum_type = None if dtype is None else _sum_type(dtype)
    found = op.define("batch_norm").moments()
    with op.active():
        sums = found.mean * op.count, (found.var + found.mean * found.mean) * op.count
    total, squares = op.saved(*sums, dtype=sum_type)
    return total, squares


@documented
def channel_backprop_stats(
    X: Any, mean: Any, inv_std: Any, output_grad: Any, *, order: _Order = "NCHW"
) -> tuple[Any, Any]:
    """ChannelBackpropStats: one shard's (scale_grad, bias_grad).

    Examples
    --------
    >>> caffe2.channel_backprop_stats([[1.0], [3.0]], [2.0], [1.0], [[1.0], [5.0]])
    (array([4.]), array([6.]))
    """
    op = _Batch(X, "X", order)
    mean, rstd = op.arrays(op.channels, mean=mean, inv_std=inv_std)
    [dy] = op.arrays(op.shape, output_grad=output_grad)
    sums = op.define("batch_norm").grad_sums(dy, Stats(mean, rstd))
    scale_grad, bias_grad = op.saved(sums.dy_xhat, sums.dy)
    return scale_grad, bias_grad


class _Batch(OperatorData):
    def __init__(self, data: object, name: str, order: object, num_batches: object = 1) -> None:
        super().__init__(data, name, least_rank=2)
        shape = self.shape
        self.axis = _checks.choice(order, "order", _CHANNEL_AXES) % len(shape)
        self.channels = (shape[self.axis],)
        self.shards = _checks.integer(num_batches, "num_batches")
        if self.shards < 1:
            raise ValueError(f"num_batches is {num_batches}, but must be at least 1")
        self.count = self.shards * math.prod(shape[: self.axis] + shape[self.axis + 1 :])

    def define(
        self, operator: str, scale: Any = None, bias: Any = None, eps: float = 0.0
    ) -> _core.Norm:
        return _core.define(operator, self.x, scale, bias, channel_axis=self.axis, eps=eps)

    def totals(self, **named: object) -> list[Any]:
        """Sums over all the shards."""
        for name, obj in named.items():
            if obj is None:
                raise ValueError(f"{name} is None, but is needed with num_batches={self.shards}")
        return self.smalls(self.channels, **named)


def _positive(epsilon: object) -> float:
    if (value := _checks.number(epsilon, "epsilon")) <= 0:
        raise ValueError(f"epsilon is {epsilon!r}, but must be greater than 0")
    return value


def _moments_from(op: _Batch, sums: Any, sumsq: Any) -> Moments:
    count = max(op.count, 1)
    with op.active():
        mean = sums / count
        var = sumsq / count - mean * mean
        return Moments(op.count, mean, op.library.xp.where(var < 0, 0, var))


def _running(op: _Batch, **named: object) -> list[Any]:
    """The arrays to update. This comes last among the checks, so that only a good call warns."""
    resets = {}
    for name, obj in named.items():
        array = op.accept(obj, name)
        if math.prod(array.shape) == op.channels[0]:
            op.accept_target(obj, name, op.channels)
        else:
            resets[name] = array
    for name, array in resets.items():
        message = f"{name} has shape {array.shape}, not {op.channels}, and is reset to zeros"
        warnings.warn(message, stacklevel=3)
        named[name] = op.filled(op.channels, 0, op.saved_type)
    return list(named.values())


def _sum_type(dtype: Any) -> DType:
    """From a name, or a type of NumPy's or torch's."""
    name = numpy.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in _SUM_TYPES:
        raise TypeError(f"dtype is {dtype!r}, but must be float32, float64 or None")
    return _SUM_TYPES[name]
