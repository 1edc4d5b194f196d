"""Batch norm: one statistic for each channel, over everything else."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from fastnorm import _core
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import (
    ActivationName,
    Array,
    ArrayLike,
    BatchOptions,
    Kind,
    Needs,
)
from fastnorm._results import Grads, GradSums, Moments, Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def batch_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[BatchOptions],
) -> Kind: ...
@overload
def batch_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[BatchOptions],
) -> tuple[Kind, Stats[Kind]]: ...
@overload
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: bool = ...,
    **options: Unpack[BatchOptions],
) -> Any: ...
@documented
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    running_mean: ArrayLike = None,
    running_var: ArrayLike = None,
    training: bool = False,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    moments: Moments | None = None,
    out: ArrayLike = None,
    return_stats: bool = False,
) -> Any:
    """Normalize each channel over the batch and all other axes.

    ``y = (x - mean) / sqrt(var + eps) * weight + bias``, where `weight` and `bias` have shape (C,).

    The statistics are `moments` if given, else the running ones if given and not `training`, else
    the batch's own. With `training`, ``running = (1 - momentum) * running + momentum * batch``.

    Returns
    -------
    y : array
        The normalized values.
    stats : Stats
        Only with `return_stats`. Its fields have shape (C,).

    Examples
    --------
    >>> x = np.array([[1.0, 10.0], [3.0, 50.0]])
    >>> mean, var = np.zeros(2), np.ones(2)
    >>> fastnorm.batch_norm(x, running_mean=mean, running_var=var, training=True).round(3)
    array([[-1., -1.],
           [ 1.,  1.]])
    >>> mean
    array([0.2, 3. ])
    """
    norm = _core.define(
        "batch_norm",
        x,
        weight,
        bias,
        channel_axis=channel_axis,
        eps=eps,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.forward(
        running_mean=running_mean,
        running_var=running_var,
        training=training,
        momentum=momentum,
        unbiased=unbiased,
        moments=moments,
        out=out,
        return_stats=return_stats,
    )


@documented
def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    stats: Stats[Kind],
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    channel_axis: int = 1,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    sums: GradSums | None = None,
    needs: Needs = (True, True, True),
    out: ArrayLike = None,
) -> Grads[Kind]:
    """The gradients of `batch_norm`.

    Returns
    -------
    Grads
        `dx`, `dweight` and `dbias`. A parameter that is None has a gradient of None.

    Examples
    --------
    >>> x, weight, bias = np.array([[1.0], [3.0]]), np.ones(1), np.zeros(1)
    >>> y, stats = fastnorm.batch_norm(x, weight, bias, return_stats=True)
    >>> fastnorm.batch_norm_backward(np.ones_like(y), x, stats, weight, bias).dbias
    array([2.])
    """
    norm = _core.define(
        "batch_norm",
        x,
        weight,
        bias,
        channel_axis=channel_axis,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.backward(dy, stats, sums=sums, needs=needs, out=out)


@documented
def batch_norm_grad_sums(
    dy: ArrayLike,
    x: ArrayLike,
    stats: Stats,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    channel_axis: int = 1,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
) -> GradSums:
    """One shard's part of the `sums` that `batch_norm_backward` takes.

    Returns
    -------
    GradSums
        Its fields have shape (C,). Add those of all shards with ``+`` or ``sum()``.

    Examples
    --------
    >>> x = np.array([[1.0], [2.0], [6.0]])
    >>> y, stats = fastnorm.batch_norm(x, return_stats=True)
    >>> total = sum(fastnorm.batch_norm_grad_sums(part, part, stats) for part in (x[:1], x[1:]))
    >>> total.count, total.dy
    (array([3]), array([9.]))
    """
    norm = _core.define(
        "batch_norm",
        x,
        weight,
        bias,
        channel_axis=channel_axis,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.grad_sums(dy, stats)
