"""MXNet's GroupNorm, BatchNorm and quantized_batch_norm.

A backward function returns the gradients of data, gamma and beta. `grad_req` is "write", "add" or
"null": one for all, or one for each, in order or by name. `grads` holds their buffers likewise,
and only "add" needs one. A "null" gradient is None.
"""

from __future__ import annotations

from typing import Any

import numpy

from fastnorm import _checks, _core
from fastnorm._codes import DType
from fastnorm._results import Stats
from fastnorm.compat._docstrings import documented
from fastnorm.compat._grad_req import Buffers, Gradients, GradReq
from fastnorm.compat._operator import OperatorData

__all__ = [
    "batch_norm",
    "batch_norm_backward",
    "group_norm",
    "group_norm_backward",
    "quantized_batch_norm",
]

_FLOAT32_MAX = float(numpy.finfo(numpy.float32).max)


@documented
def group_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    *,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
    out: Any = None,
) -> Any:
    """GroupNorm of `data` (N, C, ...). gamma and beta have length C, or num_groups as in MXNet 1.

    Returns output, or (output, mean, std) with ``std = sqrt(variance + eps)``. These two have shape
    (N, num_groups) and data's type.

    Examples
    --------
    >>> x, one, zero = np.array([[[1.0, 3.0]]]), np.ones(1), np.zeros(1)
    >>> mxnet.group_norm(x, one, zero, eps=0, output_mean_var=True)
    (array([[[-1.,  1.]]]), array([[2.]]), array([[1.]]))
    """
    op = _GroupNorm(data, gamma, num_groups, eps, output_mean_var)
    norm = op.define(op.per_channel(op.gamma, "gamma"), op.per_channel(beta, "beta"))
    if not output_mean_var:
        return norm.forward(out=out)
    y, stats = norm.forward(out=out, return_stats=True)
    with op.active():
        return y, *op.saved(stats.mean, op.library.reciprocal(stats.rstd), dtype=op.x.float_type)


@documented
def group_norm_backward(
    ograd: Any,
    data: Any,
    gamma: Any,
    mean: Any,
    std: Any,
    *,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
    grad_req: GradReq = "write",
    grads: Buffers = None,
) -> tuple[Any, Any, Any]:
    """The gradients of `group_norm`, from the mean and std that it returned.

    Examples
    --------
    >>> x, one, zero = np.array([[[1.0, 3.0]]]), np.ones(1), np.zeros(1)
    >>> y, mean, std = mxnet.group_norm(x, one, zero, output_mean_var=True)
    >>> mxnet.group_norm_backward(x, x, one, mean, std, grad_req={"beta": "write"})
    (None, None, array([4.]))
    """
    op = _GroupNorm(data, gamma, num_groups, eps, output_mean_var)
    [ograd] = op.arrays(op.shape, ograd=ograd)
    mean, std = op.smalls((op.shape[0], op.split[0]), mean=mean, std=std)
    weight = op.per_channel(op.gamma, "gamma")
    with op.active():
        stats = Stats(mean, op.library.reciprocal(std))
    fold = (lambda grad: grad.reshape(op.split).sum(1)) if op.is_per_group else None
    # No gradient depends on beta's values, so gamma stands in for it.
    norm = op.define(weight, weight)
    return Gradients(op, grad_req, grads, op.gamma, None).backward(norm, ograd, stats, fold)


@documented
def batch_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    moving_mean: Any,
    moving_var: Any,
    *,
    is_train: bool = False,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    cudnn_off: bool = False,
    out: Any = None,
) -> Any:
    """BatchNorm over all axes but `axis`. With `fix_gamma`, gamma counts as 1.

    With `is_train` and without `use_global_stats` it uses the batch's statistics, and sets
    ``moving = momentum * moving + (1 - momentum) * batch`` in place, with the biased variance.
    Otherwise it uses the moving statistics. `cudnn_off` has no effect.

    Returns output, or (output, mean, var), where var holds ``1 / sqrt(variance + eps)``.

    Examples
    --------
    >>> x, one, zero = np.array([[[1.0, 3.0]]]), np.ones(1), np.zeros(1)
    >>> mxnet.batch_norm(x, one, zero, one, 4 * one, eps=0)
    array([[[0., 1.]]])
    """
    _flags(fix_gamma=fix_gamma, output_mean_var=output_mean_var, cudnn_off=cudnn_off)
    op = _BatchNorm(data, axis, eps, momentum)
    training = _uses_batch(is_train, use_global_stats)
    gamma, beta = op.arrays(op.channels, gamma=gamma, beta=beta)
    op.accept_output(out, "out")
    if training:
        op.accept_target(moving_mean, "moving_mean", op.channels)
        op.accept_target(moving_var, "moving_var", op.channels)
    else:
        moving_mean, moving_var = op.moving(moving_mean, moving_var)
    result = op.define(None if fix_gamma else gamma, beta).forward(
        running_mean=moving_mean,
        running_var=moving_var,
        training=training,
        momentum=1 - op.momentum,
        any_momentum=True,
        unbiased=False,
        out=out,
        return_stats=output_mean_var,
    )
    return (result[0], *op.saved(result[1].mean, result[1].rstd)) if output_mean_var else result


@documented
def batch_norm_backward(
    ograd: Any,
    mean: Any,
    var: Any,
    data: Any,
    gamma: Any,
    beta: Any,
    moving_mean: Any,
    moving_var: Any,
    *,
    is_train: bool = True,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    cudnn_off: bool = False,
    grad_req: GradReq = "write",
    grads: Buffers = None,
) -> tuple[Any, Any, Any]:
    """The gradients of `batch_norm`, from the mean and var that it returned.

    Where the moving statistics are used, mean and var are not, and may be None. The moving
    statistics never change here. With `fix_gamma`, gamma's gradient is 0.

    Examples
    --------
    >>> x, one, zero = np.array([[[1.0, 3.0]]]), np.ones(1), np.zeros(1)
    >>> mxnet.batch_norm_backward(x, None, None, x, one, zero, zero, one, is_train=False)[2]
    array([4.])
    """
    _flags(fix_gamma=fix_gamma, output_mean_var=output_mean_var, cudnn_off=cudnn_off)
    op = _BatchNorm(data, axis, eps, momentum)
    [ograd] = op.arrays(op.shape, ograd=ograd)
    weight, bias = op.smalls(op.channels, gamma=gamma, beta=beta)
    moving_mean, moving_var = op.moving(moving_mean, moving_var)
    if _uses_batch(is_train, use_global_stats):
        mean, rstd = op.arrays(op.channels, mean=mean, var=var)
        stats = Stats(mean, rstd)
    else:
        with op.active():
            rstd = op.library.rstd(op.small(moving_var, "moving_var", op.channels), op.eps)
        stats = Stats(moving_mean, rstd, frozen=True)
    norm = op.define(None if fix_gamma else weight, bias)
    return Gradients(op, grad_req, grads, gamma, beta).backward(norm, ograd, stats)


@documented
def quantized_batch_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    moving_mean: Any,
    moving_var: Any,
    min_data: Any,
    max_data: Any,
    *,
    min_calib_range: float,
    max_calib_range: float,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    cudnn_off: bool = False,
) -> tuple[Any, Any, Any]:
    """BatchNorm's inference from int8 or uint8 `data` to int8, with the bits that MXNet gives.

    `min_data` and `max_data` are the range that data stands for: numbers, or arrays of one value.
    Of BatchNorm's attributes only `eps` and `axis` have an effect: gamma always counts.

    Returns (output, min_output, max_output). The last two repeat the calibration range.

    Examples
    --------
    >>> x, one, zero = np.int8([[10], [-100]]), np.ones(1), np.zeros(1)
    >>> ranges = {"min_calib_range": -2, "max_calib_range": 2}
    >>> mxnet.quantized_batch_norm(x, one, zero, zero, one, -1, 1, **ranges)[0].ravel()
    array([  5, -50], dtype=int8)
    """
    _flags(fix_gamma=fix_gamma, output_mean_var=output_mean_var, cudnn_off=cudnn_off)
    _flags(use_global_stats=use_global_stats)
    op = _BatchNorm(data, axis, eps, momentum)
    if op.x.spelling not in ("int8", "uint8"):
        raise TypeError(f"data is {op.x.spelling}, but must be int8 or uint8")
    low = _float32(min_calib_range, "min_calib_range")
    high = _float32(max_calib_range, "max_calib_range")
    if low == high == 0:
        raise ValueError("min_calib_range and max_calib_range are both 0, but one must not be")
    norm = op.define(*op.arrays(op.channels, gamma=gamma, beta=beta))
    ends = op.limit(min_data, "min_data"), op.limit(max_data, "max_data")
    output = norm.requantize(moving_mean, moving_var, ends, max(abs(low), abs(high)))
    return output, op.single(low), op.single(high)


class _GroupNorm(OperatorData):
    def __init__(self, data: Any, gamma: Any, groups: Any, eps: Any, output_mean_var: Any) -> None:
        super().__init__(data, "data", least_rank=3)
        _flags(output_mean_var=output_mean_var)
        self.groups, self.eps = groups, _float32(eps, "eps", low=0)
        self.define(None, None)  # It checks num_groups, on which gamma's shape depends.
        channels = self.shape[1]
        self.split = int(groups), channels // int(groups)
        self.gamma = self.accept(gamma, "gamma", (channels,), self.split[:1])
        self.is_per_group = self.gamma.shape != (channels,)

    def define(self, weight: Any, bias: Any) -> _core.Norm:
        return _core.define(
            "group_norm", self.x, weight, bias, num_groups=self.groups, eps=self.eps
        )

    def per_channel(self, obj: object, name: str) -> Any:
        """gamma or beta, in float64."""
        vector = self.small(obj, name, self.gamma.shape)
        if not self.is_per_group:
            return vector
        with self.active():
            return self.library.xp.broadcast_to(vector[:, None], self.split).reshape(self.shape[1])


class _BatchNorm(OperatorData):
    def __init__(self, data: Any, axis: Any, eps: Any, momentum: Any) -> None:
        super().__init__(data, "data", least_rank=1)
        self.axis = _checks.axis(axis, "axis", len(self.shape))
        self.channels = (self.shape[self.axis],)
        self.eps = _checks.number(eps, "eps", low=0)
        self.momentum = _float32(momentum, "momentum")

    def define(self, weight: Any, bias: Any) -> _core.Norm:
        return _core.define(
            "batch_norm", self.x, weight, bias, channel_axis=self.axis, eps=self.eps
        )

    def moving(self, mean: object, var: object) -> list[Any]:
        return self.arrays(self.channels, moving_mean=mean, moving_var=var)

    def single(self, value: float) -> Any:
        return self.filled((1,), float(value), DType.FLOAT32)

    def limit(self, value: object, name: str) -> Any:
        """One end of the input's range. An array stays on its device, so that nothing waits."""
        if isinstance(value, int | float | numpy.generic):
            return _float32(value, name)
        shape = () if getattr(value, "shape", None) == () else (1,)
        return self.small(value, name, shape, DType.FLOAT32)


def _flags(**flags: object) -> None:
    for name, value in flags.items():
        _checks.flag(value, name)


def _uses_batch(is_train: object, use_global_stats: object) -> bool:
    _flags(is_train=is_train, use_global_stats=use_global_stats)
    return bool(is_train and not use_global_stats)


def _float32(value: object, name: str, low: float = -_FLOAT32_MAX) -> float:
    """An attribute that MXNet holds as a float32."""
    return float(numpy.float32(_checks.number(value, name, low, _FLOAT32_MAX)))
