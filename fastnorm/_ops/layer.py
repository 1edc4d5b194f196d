"""Layer norm: one statistic over the chosen axes, along which the weight lies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from fastnorm import _core
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import (
    ActivationName,
    Array,
    ArrayLike,
    Axis,
    AxisOptions,
    Kind,
    Needs,
)
from fastnorm._results import Grads, Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def layer_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[AxisOptions],
) -> Kind: ...
@overload
def layer_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[AxisOptions],
) -> tuple[Kind, Stats[Kind]]: ...
@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: bool = ...,
    **options: Unpack[AxisOptions],
) -> Any: ...
@documented
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    out: ArrayLike = None,
    return_stats: bool = False,
) -> Any:
    """Normalize over `axis`, along which the weight and bias lie.

    ``y = (x - mean) / sqrt(var + eps) * weight + bias``, where `weight` and `bias` have the sizes
    of those axes, in ascending order.

    Returns
    -------
    y : array
        The normalized values.
    stats : Stats
        Only with `return_stats`. Its fields have `x`'s shape without `axis`.

    Examples
    --------
    >>> fastnorm.layer_norm(np.float32([40000, 40001, 40002, 40003])).round(3)
    array([-1.342, -0.447,  0.447,  1.342], dtype=float32)
    """
    norm = _core.define(
        "layer_norm",
        x,
        weight,
        bias,
        axis=axis,
        eps=eps,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.forward(out=out, return_stats=return_stats)


@documented
def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    stats: Stats[Kind],
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axis = -1,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    needs: Needs = (True, True, True),
    out: ArrayLike = None,
) -> Grads[Kind]:
    """The gradients of `layer_norm`.

    Returns
    -------
    Grads
        `dx`, `dweight` and `dbias`. A parameter that is None has a gradient of None.

    Examples
    --------
    >>> x = np.array([1.0, 2.0, 3.0])
    >>> y, stats = fastnorm.layer_norm(x, return_stats=True)
    >>> fastnorm.layer_norm_backward([0.0, 1.0, 0.0], x, stats).dx.round(3)
    array([-0.408,  0.816, -0.408])
    """
    norm = _core.define(
        "layer_norm",
        x,
        weight,
        bias,
        axis=axis,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.backward(dy, stats, needs=needs, out=out)
