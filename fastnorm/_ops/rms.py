"""RMS norm: layer norm without the mean and the bias."""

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
def rms_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[AxisOptions],
) -> Kind: ...
@overload
def rms_norm(
    x: Array[Kind],
    weight: ArrayLike = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[AxisOptions],
) -> tuple[Kind, Stats[Kind]]: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike = ...,
    *,
    return_stats: bool = ...,
    **options: Unpack[AxisOptions],
) -> Any: ...
@documented
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    out: ArrayLike = None,
    return_stats: bool = False,
) -> Any:
    """Divide by the root mean square over `axis`.

    ``y = x / sqrt(mean(x * x) + eps) * weight``, where `weight` has the sizes of those axes, in
    ascending order.

    Returns
    -------
    y : array
        The normalized values.
    stats : Stats
        Only with `return_stats`. `rstd` has `x`'s shape without `axis`, and `mean` is None.

    Examples
    --------
    >>> fastnorm.rms_norm(np.array([1.0, 7.0])).round(3)
    array([0.2, 1.4])
    """
    norm = _core.define(
        "rms_norm",
        x,
        weight,
        axis=axis,
        eps=eps,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.forward(out=out, return_stats=return_stats)


@documented
def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    stats: Stats[Kind],
    weight: ArrayLike = None,
    *,
    axis: Axis = -1,
    mask: ArrayLike = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    needs: Needs = (True, True, True),
    out: ArrayLike = None,
) -> Grads[Kind]:
    """The gradients of `rms_norm`.

    Returns
    -------
    Grads
        `dx` and `dweight`. `dbias` is None, as is `dweight` without a weight.

    Examples
    --------
    >>> x, weight = np.array([1.0, 7.0]), np.ones(2)
    >>> y, stats = fastnorm.rms_norm(x, weight, return_stats=True)
    >>> fastnorm.rms_norm_backward(np.ones(2), x, stats, weight).dweight.round(3)
    array([0.2, 1.4])
    """
    norm = _core.define(
        "rms_norm",
        x,
        weight,
        axis=axis,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.backward(dy, stats, needs=needs, out=out)
