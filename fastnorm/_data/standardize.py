"""Known statistics, applied and undone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, overload

from fastnorm import _checks
from fastnorm._data.containers import opened, operand
from fastnorm._data.labels import Labels
from fastnorm._data.options import ORDERS, Order, Rescaling, broadcasts, float_type
from fastnorm._ops.types import Array, ArrayLike, Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    channel_axis: int | None
    dtype: object
    order: Order
    out: ArrayLike


@overload
def standardize(
    x: Array[Kind], mean: ArrayLike, std: ArrayLike, **options: Unpack[Options]
) -> Kind: ...
@overload
def standardize(
    x: ArrayLike, mean: ArrayLike, std: ArrayLike, **options: Unpack[Options]
) -> Any: ...
def standardize(
    x: ArrayLike,
    mean: ArrayLike,
    std: ArrayLike,
    *,
    channel_axis: int | None = None,
    dtype: object = None,
    order: Order = "K",
    out: ArrayLike = None,
) -> Any:
    """``(x - mean) / std``, with known statistics, in float64 arithmetic.

    Any crop, flip or transpose of `x` or `out` is read and written where it lies.

    Parameters
    ----------
    x : array
        Anything that `zscore` takes.
    mean : float or array
        A scalar; or an array with the rank of `x`, and each size 1 or that of `x`; or a vector
        along `channel_axis`. A labelled one is matched by name. It may be on the CPU though `x`
        is on a GPU. NaN gives NaN.
    std : float or array
        Likewise. 0 counts as 1. A negative value is an error, and so is one under 2.2e-308. To
        check one that is on a GPU, the call waits for the device.
    channel_axis : int, optional
        The axis of `x` that a vector of statistics runs along.
    dtype : float type, optional
        Of the result, which is rounded to it once.
    order : {"K", "C", "F"}
        The memory order of a new result. "K" keeps that of `x`.
    out : array, optional
        Receives the result, and may be `x`. Not for pandas or Dask.

    Returns
    -------
    array
        Of the kind of `x`, as from `zscore`.

    Examples
    --------
    A uint8 image, channels last, becomes float16 planes:

    >>> image = np.full((2, 2, 3), 130, np.uint8).transpose(2, 0, 1)
    >>> y = fastnorm.standardize(image, [120, 110, 100], 10, channel_axis=0, order="C", dtype="f2")
    >>> y[:, 0, 0], y.flags.c_contiguous
    (array([1., 2., 3.], dtype=float16), True)
    """
    return _rescale(x, mean, std, channel_axis, dtype, order, out, inverse=False)


@overload
def unstandardize(
    y: Array[Kind], mean: ArrayLike, std: ArrayLike, **options: Unpack[Options]
) -> Kind: ...
@overload
def unstandardize(
    y: ArrayLike, mean: ArrayLike, std: ArrayLike, **options: Unpack[Options]
) -> Any: ...
def unstandardize(
    y: ArrayLike,
    mean: ArrayLike,
    std: ArrayLike,
    *,
    channel_axis: int | None = None,
    dtype: object = None,
    order: Order = "K",
    out: ArrayLike = None,
) -> Any:
    """``y * std + mean``, which undoes `standardize`.

    Parameters
    ----------
    y : array
        Anything that `zscore` takes.
    mean : float or array
        In any of the shapes that `standardize` takes.
    std : float or array
        Likewise. Here too, 0 counts as 1.
    channel_axis : int, optional
        The axis of `y` that a vector of statistics runs along.
    dtype : float type, optional
        Of the result, which is rounded to it once.
    order : {"K", "C", "F"}
        The memory order of a new result. "K" keeps that of `y`.
    out : array, optional
        Receives the result, and may be `y`. Not for pandas or Dask.

    Returns
    -------
    array
        Of the kind of `y`.

    Examples
    --------
    >>> x = [[1, 5], [3, 9]]
    >>> m = fastnorm.moments(x, axis=1, keepdims=True)
    >>> fastnorm.unstandardize(fastnorm.zscore(x, axis=1), m.mean, m.std())
    array([[1., 5.],
           [3., 9.]])
    """
    return _rescale(y, mean, std, channel_axis, dtype, order, out, inverse=True)


def _rescale(
    x: Any, mean: Any, std: Any, channel_axis: Any, dtype: Any, order: Any, out: Any, inverse: bool
) -> Any:
    labels, holder = opened(x)
    options = Rescaling(inverse, _checks.choice(order, "order", ORDERS), float_type(dtype))
    if channel_axis is not None:
        channel_axis = _checks.axis(channel_axis, "channel_axis", labels.values.ndim)
    mean = _statistic(labels, mean, "mean", channel_axis)
    std = _statistic(labels, std, "std", channel_axis)
    return labels.restore(
        holder.rescale(labels.values, mean, std, options, labels.target(out)), out
    )


def _statistic(labels: Labels, given: Any, name: str, channel_axis: int | None) -> Any:
    """With x's rank."""
    value = operand(labels.matched(given, name, channel_axis), name, missing=float("nan"))
    shape, full = tuple(value.shape), tuple(labels.values.shape)
    if channel_axis is not None and len(shape) == 1 and not abs(shape[0] - full[channel_axis]) > 0:
        return value[(None,) * channel_axis + (...,) + (None,) * (len(full) - channel_axis - 1)]
    if broadcasts(shape, full):
        return value
    if not shape:
        return value.reshape((1,) * len(full))
    raise ValueError(
        f"{name} has shape {shape}, and the data {full}. It must be a scalar; or a vector, with "
        "channel_axis to say which axis it runs along; or have the data's rank and each size 1 or "
        "the data's own, as from moments(..., keepdims=True)"
    )
