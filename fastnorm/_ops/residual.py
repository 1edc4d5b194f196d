"""A residual add and the norm that follows it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from fastnorm import _core
from fastnorm._arrays import view
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import (
    ActivationName,
    AddOptions,
    Array,
    ArrayLike,
    Axis,
    Kind,
    Needs,
)
from fastnorm._results import Grads, Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def add_layer_norm(
    x: Array[Kind],
    residual: ArrayLike,
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[AddOptions],
) -> tuple[Kind, Kind]: ...
@overload
def add_layer_norm(
    x: Array[Kind],
    residual: ArrayLike,
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[AddOptions],
) -> tuple[Kind, Kind, Stats[Kind]]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike = ...,
    bias: ArrayLike = ...,
    *,
    return_stats: bool = ...,
    **options: Unpack[AddOptions],
) -> Any: ...
@documented
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    out: ArrayLike = None,
    total_out: ArrayLike = None,
    return_stats: bool = False,
) -> Any:
    """Compute ``total = x + residual`` and ``y = layer_norm(total)``, in one pass over memory.

    The parameters have the sizes of `axis`, in ascending order.

    Returns
    -------
    y : array
        The norm of `total` as stored, in `x`'s type.
    total : array
        In the wider of the two types; float32 for float16 with bfloat16.
    stats : Stats
        Only with `return_stats`. As in `layer_norm`.

    Examples
    --------
    >>> y, total = fastnorm.add_layer_norm(np.array([0.0, 3.0]), np.array([1.0, 4.0]))
    >>> y.round(3), total
    (array([-1.,  1.]), array([1., 7.]))
    """
    norm = _core.define(
        "layer_norm",
        x,
        weight,
        bias,
        axis=axis,
        eps=eps,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.forward(
        residual=view(residual, "residual"), out=out, total_out=total_out, return_stats=return_stats
    )


@documented
def add_layer_norm_backward(
    dy: ArrayLike,
    dtotal: ArrayLike,
    total: ArrayLike,
    stats: Stats[Kind],
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axis = -1,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    needs: Needs = (True, True, True),
    out: ArrayLike = None,
) -> Grads[Kind]:
    """The gradients of `add_layer_norm`.

    Returns
    -------
    Grads
        `dx` has `total`'s type, and is the gradient of both `x` and `residual`.

    Examples
    --------
    >>> y, total, stats = fastnorm.add_layer_norm([0.0, 3.0], [1.0, 4.0], return_stats=True)
    >>> fastnorm.add_layer_norm_backward(np.zeros(2), [5.0, 6.0], total, stats).dx
    array([5., 6.])
    """
    norm = _core.define(
        "layer_norm",
        view(total, "total"),
        weight,
        bias,
        axis=axis,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.backward(dy, stats, dtotal=dtotal, needs=needs, out=out)


@overload
def add_rms_norm(
    x: Array[Kind],
    residual: ArrayLike,
    weight: ArrayLike = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[AddOptions],
) -> tuple[Kind, Kind]: ...
@overload
def add_rms_norm(
    x: Array[Kind],
    residual: ArrayLike,
    weight: ArrayLike = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[AddOptions],
) -> tuple[Kind, Kind, Stats[Kind]]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike = ...,
    *,
    return_stats: bool = ...,
    **options: Unpack[AddOptions],
) -> Any: ...
@documented
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    out: ArrayLike = None,
    total_out: ArrayLike = None,
    return_stats: bool = False,
) -> Any:
    """Compute ``total = x + residual`` and ``y = rms_norm(total)``, in one pass over memory.

    The parameters have the sizes of `axis`, in ascending order.

    Returns
    -------
    y : array
        The norm of `total` as stored, in `x`'s type.
    total : array
        In the wider of the two types; float32 for float16 with bfloat16.
    stats : Stats
        Only with `return_stats`. As in `rms_norm`.

    Examples
    --------
    >>> y, total = fastnorm.add_rms_norm(np.array([0.0, 3.0]), np.array([1.0, 4.0]))
    >>> y.round(3), total
    (array([0.2, 1.4]), array([1., 7.]))
    """
    norm = _core.define(
        "rms_norm",
        x,
        weight,
        axis=axis,
        eps=eps,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.forward(
        residual=view(residual, "residual"), out=out, total_out=total_out, return_stats=return_stats
    )


@documented
def add_rms_norm_backward(
    dy: ArrayLike,
    dtotal: ArrayLike,
    total: ArrayLike,
    stats: Stats[Kind],
    weight: ArrayLike = None,
    *,
    axis: Axis = -1,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
    needs: Needs = (True, True, True),
    out: ArrayLike = None,
) -> Grads[Kind]:
    """The gradients of `add_rms_norm`.

    Returns
    -------
    Grads
        `dx` has `total`'s type, and is the gradient of both `x` and `residual`.

    Examples
    --------
    >>> y, total, stats = fastnorm.add_rms_norm([0.0, 3.0], [1.0, 4.0], return_stats=True)
    >>> fastnorm.add_rms_norm_backward(np.zeros(2), [5.0, 6.0], total, stats).dx
    array([5., 6.])
    """
    norm = _core.define(
        "rms_norm",
        view(total, "total"),
        weight,
        axis=axis,
        activation=activation,
        negative_slope=negative_slope,
    )
    return norm.backward(dy, stats, dtotal=dtotal, needs=needs, out=out)
