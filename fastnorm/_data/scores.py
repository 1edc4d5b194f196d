"""Z-scores, and the moments behind them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, overload

from fastnorm import _checks
from fastnorm._data import plain
from fastnorm._data.containers import opened, operand, without_index
from fastnorm._data.labels import Labels
from fastnorm._data.options import (
    NAN_POLICIES,
    Axes,
    NanPolicy,
    Scoring,
    axes_of,
    broadcasts,
    float_type,
)
from fastnorm._ops.types import Array, ArrayLike, Axis, Kind
from fastnorm._results import Moments

Dim = Hashable | Sequence[Hashable]


@overload
def zscore(
    x: Array[Kind],
    axis: Axis = 0,
    ddof: float = 0,
    nan_policy: NanPolicy = "propagate",
    *,
    dim: Dim = None,
    mask: ArrayLike = None,
    dtype: object = None,
    out: ArrayLike = None,
) -> Kind: ...
@overload
def zscore(
    x: ArrayLike,
    axis: Axis = 0,
    ddof: float = 0,
    nan_policy: NanPolicy = "propagate",
    *,
    dim: Dim = None,
    mask: ArrayLike = None,
    dtype: object = None,
    out: ArrayLike = None,
) -> Any: ...
def zscore(
    x: ArrayLike,
    axis: Axis = 0,
    ddof: float = 0,
    nan_policy: NanPolicy = "propagate",
    *,
    dim: Dim = None,
    mask: ArrayLike = None,
    dtype: object = None,
    out: ArrayLike = None,
) -> Any:
    """``(x - mean) / std``, with the mean and standard deviation of `x` itself.

    It replaces `scipy.stats.zscore`, except that a constant slice gives 0, and that integers of
    up to 16 bits give float32. There is no eps, so the unit of the data does not matter, as
    long as float64 can hold the variance.

    Parameters
    ----------
    x : array
        A NumPy, CuPy, torch, `numpy.ma` or Dask array, a pandas Series or DataFrame, or an xarray
        DataArray.
    axis : int, sequence of int or None, default 0
        The axes to reduce. None means all.
    ddof : float, default 0
        The variance divides by ``count - ddof``. The result is NaN unless that is positive.
    nan_policy : {"propagate", "omit", "raise"}
        A NaN makes its whole slice NaN; or is left out of the statistics and stays NaN; or
        raises ValueError. On a GPU, "raise" waits for the device.
    dim : name or sequence of names, optional
        For xarray, the axes by name, in place of `axis`.
    mask : array of bool or int, optional
        True where `x` is valid. It has the rank of `x`, and each size is 1 or that of `x`; a
        labelled one is matched by name. Other positions affect nothing, and give 0.
    dtype : float type, optional
        Of the result, which is rounded to it once.
    out : array, optional
        Receives the result, and may be `x`. Not for pandas or Dask.

    Returns
    -------
    array
        Of the kind of `x`, with its labels, its `numpy.ma` mask or its chunks. A Dask result is
        lazy, and loads `x` twice if the reduced axes are cut into chunks: ``persist()`` an `x` that
        could differ the second time.

    See Also
    --------
    standardize : Applies statistics that are already known.

    Examples
    --------
    >>> fastnorm.zscore([1, float("nan"), 3], nan_policy="omit")
    array([-1., nan,  1.])
    """
    labels, holder = opened(x)
    options = Scoring(
        _reduced_axes(labels, axis, dim, unset=0),
        _checks.number(ddof, "ddof", low=0),
        _checks.choice(nan_policy, "nan_policy", NAN_POLICIES),
        float_type(dtype),
    )
    y = holder.zscore(
        labels.values, _mask_for(labels, holder, mask), None, options, labels.target(out)
    )
    return labels.restore(y, out)


def moments(
    x: ArrayLike,
    *,
    axis: Axis = None,
    mask: ArrayLike = None,
    nan_policy: NanPolicy = "propagate",
    keepdims: bool = False,
    dim: Dim = None,
) -> Moments:
    """The count, mean and biased variance over some axes, in one pass.

    Parameters
    ----------
    x : array
        Anything that `zscore` takes. A Dask array is measured at once, chunk by chunk.
    axis : int, sequence of int or None
        The axes to reduce. None means all.
    mask : array of bool or int, optional
        True where `x` is valid, as in `zscore`, except that a pandas one is read by position.
    nan_policy : {"propagate", "omit", "raise"}
        A NaN makes the mean and variance NaN; or is not counted; or raises ValueError.
    keepdims : bool, default False
        Whether the reduced axes stay, with size 1, so that `standardize` can take the fields.
    dim : name or sequence of names, optional
        For xarray, the axes by name, in place of `axis`.

    Returns
    -------
    Moments
        Its fields have no labels, and lie on the device of `x`. All are 0 where nothing was
        counted. Those of several shards add up with ``+`` or `sum`.

    Examples
    --------
    >>> m = fastnorm.moments([1, 3]) + fastnorm.moments([1, 3, float("nan")], nan_policy="omit")
    >>> print(m.count, m.mean, m.std())
    4 2.0 1.0
    """
    labels, holder = opened(without_index(x, "x"))
    mask = without_index(mask, "mask")
    axes, keeps = _reduced_axes(labels, axis, dim, unset=None), _checks.flag(keepdims, "keepdims")
    policy = _checks.choice(nan_policy, "nan_policy", NAN_POLICIES)
    found: Moments = holder.moments(labels.values, _mask_for(labels, holder, mask), axes, policy)
    if not keeps:
        return found
    shape = list(found.mean.shape)
    for reduced in axes:
        shape.insert(reduced, 1)
    return Moments(*[field.reshape(shape) for field in (found.count, found.mean, found.var)])


def _reduced_axes(labels: Labels, axis: Any, dim: Any, unset: int | None) -> Axes:
    if dim is not None:
        if axis is not unset:
            raise TypeError("axis and dim are both given, but only one may be")
        axis = labels.axes_named(dim)
    return axes_of(axis, labels.values.ndim)


def _mask_for(labels: Labels, holder: Any, given: Any) -> Any:
    if given is None:
        return None
    mask = operand(labels.matched(given, "mask"), "mask", missing=False)
    # The front end checks a plain array's, but would see another's too late.
    if holder is not plain and not broadcasts(mask.shape, shape := labels.values.shape):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must have the rank of x's shape {shape}, "
            "with each size 1 or x's own"
        )
    return mask
