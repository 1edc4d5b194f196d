"""Instance norm: one statistic for each sample and channel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from fastnorm import _core
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import (
    ActivationName,
    Array,
    ArrayLike,
    ChannelOptions,
    Kind,
    Needs,
)
from fastnorm._results import Grads, Moments, Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def instance_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[ChannelOptions],
) -> Kind: ...
@overload
def instance_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[ChannelOptions],
) -> tuple[Kind, Stats[Kind]]: ...
@overload
def instance_norm(
    x: ArrayLike,
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: bool = ...,
    **options: Unpack[ChannelOptions],
) -> Any: ...
@documented
def instance_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    moments: Moments | None = None,
    out: ArrayLike = None,
    return_stats: bool = False,
) -> Any:
    """Normalize each channel of each sample. Axis 0 is the batch.

    ``y = (x - mean) / sqrt(var + eps) * weight + bias``, where `weight` and `bias` have shape (C,),
    or (N, C) to give each sample its own.

    Returns
    -------
    y : array
        The normalized values.
    stats : Stats
        Only with `return_stats`. Its fields have shape (N, C).

    Examples
    --------
    >>> padded = np.array([[[1.0, 3.0, 99.0]]])
    >>> fastnorm.instance_norm(padded, mask=[[[1, 1, 0]]]).round(3)
    array([[[-1.,  1.,  0.]]])
    """
    norm = _core.define(
        "instance_norm",
        x,
        weight,
        bias,
        channel_axis=channel_axis,
        eps=eps,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.forward(moments=moments, out=out, return_stats=return_stats)


@documented
def instance_norm_backward(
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
    needs: Needs = (True, True, True),
    out: ArrayLike = None,
) -> Grads[Kind]:
    """The gradients of `instance_norm`.

    Returns
    -------
    Grads
        `dx`, `dweight` and `dbias`. A parameter that is None has a gradient of None.

    Examples
    --------
    >>> x, weight = np.array([[[1.0, 3.0]]]), np.ones(1)
    >>> y, stats = fastnorm.instance_norm(x, weight, return_stats=True)
    >>> fastnorm.instance_norm_backward(y, x, stats, weight).dweight.round(3)
    array([2.])
    """
    norm = _core.define(
        "instance_norm",
        x,
        weight,
        bias,
        channel_axis=channel_axis,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.backward(dy, stats, needs=needs, out=out)
