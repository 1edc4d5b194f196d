"""Z-scores, and the moments behind them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Literal, overload

from fastnorm import _checks
from fastnorm._containers import Container, Groups, Sample, is_dataset, opened
from fastnorm._containers.grouping import dim_of
from fastnorm._containers.named import Parted, parted
from fastnorm._data.keyed import axes_with_keys, groups_for, labelled_groups_for
from fastnorm._data.operands import holder_of, mask_for, only_axis, weights_for
from fastnorm._data.options import (
    NAN_POLICIES,
    Axes,
    NanPolicy,
    Scoring,
    Window,
    float_type,
    window_of,
)
from fastnorm._ops.types import Array, ArrayLike, Axis, Kind
from fastnorm._results import KeyedMoments, Moments

Dim = Hashable | Sequence[Hashable]


@overload
def zscore(
    x: Array[Kind],
    axis: Axis = 0,
    ddof: float = 0,
    nan_policy: NanPolicy = "propagate",
    *,
    by: Any = None,
    window: int | Literal["expanding"] | None = None,
    center: bool = False,
    min_count: int | None = None,
    weights: ArrayLike = None,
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
    by: Any = None,
    window: int | Literal["expanding"] | None = None,
    center: bool = False,
    min_count: int | None = None,
    weights: ArrayLike = None,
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
    by: Any = None,
    window: int | Literal["expanding"] | None = None,
    center: bool = False,
    min_count: int | None = None,
    weights: ArrayLike = None,
    dim: Dim = None,
    mask: ArrayLike = None,
    dtype: object = None,
    out: ArrayLike = None,
) -> Any:
    """``(x - mean) / std``, with the mean and standard deviation of `x` itself.

    It replaces `scipy.stats.zscore`, except that a constant slice gives 0, and that integers of
    up to 16 bits give float32. There is no eps, and float64, 64-bit integers and times are
    within ``1e-14 * (1 + abs(z))`` of exact at any mean and any magnitude. For those, and with
    `by`, `window` or `weights`, a call on a GPU waits for the device.

    Parameters
    ----------
    x : array
        A NumPy, CuPy, torch, `numpy.ma` or Dask array; a pandas, polars or Arrow table or column;
        or an xarray DataArray or Dataset. NA and NaT are NaN. Nulls are left out, and stay null.
    axis : int, sequence of int or None, default 0
        The axes to reduce. None means all.
    ddof : float, default 0
        The variance divides by ``count - ddof``. The result is NaN unless that is positive.
    nan_policy : {"propagate", "omit", "raise"}
        A NaN makes its whole slice NaN; or is left out of the statistics and stays NaN; or
        raises ValueError. On a GPU, "raise" waits for the device.
    by : array, name, or a list of those, optional
        A key for each position along the one reduced axis. Each key has its own statistics, and a
        missing one gives NaN. A name is that of a column, which passes through unchanged, or of a
        level of a pandas index, or of xarray's coordinate, such as ``"time.month"``.
    window : int or "expanding", optional
        Scores each position by that many that end at it, or by all so far, along the one reduced
        axis. With `by`, they are those of its own key. A NaN spoils only the windows that hold it.
        The float64 bound is multiplied by ``max(1, window / 100)``.
    center : bool, default False
        Whether the window lies around its position. An even one has one more before it than after.
    min_count : int, optional
        A window that counts fewer values gives NaN. The default is `window`, or 1 if that is
        "expanding", so lower it to score the windows that have gaps.
    weights : array or a column's name, optional
        From 0 to 1e280. They count as repeats, so `ddof` is taken from their sum. A value of
        weight 0 is scored, but affects no statistic. They are shaped as `mask` is, or are a vector
        along the one reduced axis. Not with `window`.
    dim : name or sequence of names, optional
        For xarray, the axes by name, in place of `axis`. A Dataset needs it or `by`, and a variable
        that has none of them passes through.
    mask : array of bool or int, optional
        True where `x` is valid. It has the rank of `x`, and each size is 1 or that of `x`; or it
        has an entry for each row of a table. A labelled one is matched by label. Other positions
        affect nothing, and give 0.
    dtype : float type, optional
        Of the result, which is rounded to it once.
    out : array, optional
        Receives the result, and may be `x`. Its float type is the result's. Not for tables,
        Datasets or Dask.

    Returns
    -------
    array
        Of the kind of `x`, with its labels, its `numpy.ma` mask or its chunks. A Dask result is
        lazy, and loads `x` twice if the reduced axes are cut into chunks. It is an error if `x`
        differs the second time: ``persist()`` such an `x`.

    See Also
    --------
    standardize : Applies statistics that are already known.

    Examples
    --------
    >>> fastnorm.zscore([1, float("nan"), 3], nan_policy="omit")
    array([-1., nan,  1.])
    >>> fastnorm.zscore([1, 10, 3, 30], by=["a", "b", "a", "b"])
    array([-1., -1.,  1.,  1.])
    >>> fastnorm.zscore([1, 3, 3, 2], window=2)
    array([nan,  1.,  0., -1.])
    """
    _refuse_both(axis, dim, 0)
    ddof = _checks.number(ddof, "ddof", low=0)
    policy = _checks.choice(nan_policy, "nan_policy", NAN_POLICIES)
    moving = window_of(window, center, min_count)
    if moving and weights is not None:
        raise TypeError("weights and window are both given, but only one may be")
    parts = parted(x, by, weights)
    given = parts, axis, ddof, policy, moving, mask, dtype, out
    if not is_dataset(x):
        return parts.rejoined(_scored(parts.data, *given, dim=dim))
    from fastnorm._containers import datasets

    if (dim := dim_of(parts.by or []) if dim is None else dim) is None or out is not None:
        raise TypeError("x is a Dataset, which needs dim, and cannot be written to out")
    scored = datasets.scored(lambda each, dim: _scored(each, *given, dim=dim), parts.data, dim)
    return parts.rejoined(scored)


def _scored(
    x: Any,
    parts: Parted,
    axis: Any,
    ddof: float,
    nan_policy: str,
    window: Window | None,
    mask: Any,
    dtype: Any,
    out: Any,
    dim: Any,
) -> Any:
    held = opened(x, "x")
    axes, target = axes_with_keys(held, parts.by, axis, dim), held.target(out)
    if window:
        only_axis(axes, "window")
    options = Scoring(axes, ddof, float_type(dtype, target), window)
    keys = groups_for(held, parts.by, axes) if parts.by else None
    sample = _sample(held, axes, mask, nan_policy, parts.weights, keys)
    return held.restore(holder_of(held).zscore(sample, options, target), out)


def _sample(
    x: Container, axes: Axes, mask: Any, nan_policy: str, weights: Any, keys: Groups | None
) -> Sample:
    sample = x.sample(mask_for(x, mask), nan_policy)
    if weights is None and keys is None:
        return sample
    return sample._replace(weights=weights_for(x, weights, axes), keys=keys)


def moments(
    x: ArrayLike,
    *,
    axis: Axis | Literal["auto"] = "auto",
    by: Any = None,
    weights: ArrayLike = None,
    mask: ArrayLike = None,
    nan_policy: NanPolicy = "propagate",
    keepdims: bool = False,
    dim: Dim = None,
) -> Moments:
    """The count, mean and biased variance over some axes, in one pass.

    Parameters
    ----------
    x : array
        Anything that `zscore` takes, but for times and quantities, whose unit would be lost. A Dask
        array is measured at once, chunk by chunk.
    axis : int, sequence of int, None or "auto"
        The axes to reduce. None means all. "auto" means 0 for a table, which gives each column
        its own moments, and with `by`. For anything else it means all.
    by : array, name, or a list of those, optional
        As in `zscore`. The reduced axis then has an entry for each key, labelled and sorted, and
        the result is a `KeyedMoments`. For an array with no labels, the keys are integer codes
        from 0, and each one's entry is at that place.
    weights : array or a column's name, optional
        As in `zscore`. The count is then their sum, in float64.
    mask : array of bool or int, optional
        True where `x` is valid, as in `zscore`.
    nan_policy : {"propagate", "omit", "raise"}
        A NaN makes the mean and variance NaN; or is not counted; or raises ValueError.
    keepdims : bool, default False
        Whether the reduced axes stay, with size 1, so that `standardize` can take the fields of
        an array. Labelled fields do not need it.
    dim : name or sequence of names, optional
        For xarray, the axes by name, in place of `axis`.

    Returns
    -------
    Moments
        Its fields lie on the device of `x`, and have the labels of the axes that are kept: each is
        a Series for pandas, a table of one row for polars and Arrow, and a DataArray or Dataset
        for xarray. Where nothing was counted, the mean and variance are NaN. Those of several
        shards add up with ``+`` or `sum`.

    Examples
    --------
    >>> m = fastnorm.moments([1, 3]) + fastnorm.moments([1, 3, float("nan")], nan_policy="omit")
    >>> print(m.count, m.mean, m.std())
    4 2.0 1.0
    >>> fastnorm.moments([1, 10, 3], by=[0, 2, 0]).mean
    array([ 2., nan, 10.])
    """
    is_unset = isinstance(axis, str) and axis == "auto"
    _refuse_both(None if is_unset else axis, dim, None)
    keeps = _checks.flag(keepdims, "keepdims")
    policy = _checks.choice(nan_policy, "nan_policy", NAN_POLICIES)
    parts = parted(x, by, weights)
    if parts.by and is_unset:
        axis = 0
    each = partial(_measured, parts=parts, mask=mask, nan_policy=policy, keepdims=keeps)
    if not is_dataset(x):
        return each(parts.data, axis=axis, dim=dim)
    from fastnorm._containers import datasets

    if not (is_unset or axis is None):
        raise TypeError("x is a Dataset, whose axes have only names: pass dim")
    dim = dim_of(parts.by or []) if dim is None else dim
    return datasets.measured(each, parts.data, ... if dim is None else dim)


def _measured(
    x: Any, *, axis: Any = None, dim: Any, parts: Parted, mask: Any, nan_policy: str, keepdims: bool
) -> Moments:
    held = opened(x, "x")
    held.refuse_unit()
    if isinstance(axis, str) and axis == "auto":
        axis = 0 if held.is_table else None
    axes = axes_with_keys(held, parts.by, axis, dim)
    keyed = labelled_groups_for(held, parts.by, axes) if parts.by else None
    sample = _sample(held, axes, mask, nan_policy, parts.weights, keyed.groups if keyed else None)
    found = holder_of(held).moments(sample, axes)
    fields = [found.count, found.mean, found.var]
    if keyed:
        units = None, held.stated_unit, None
        count, mean, var = (
            held.keyed(field, axes[0], keyed.labels, unit)
            for field, unit in zip(fields, units, strict=True)
        )
        return KeyedMoments(count, mean, var, held.key_place(axes[0], keyed.names))
    if keepdims:
        shape = list(found.mean.shape)
        for reduced in axes:
            shape.insert(reduced, 1)
        fields = [field.reshape(shape) for field in fields]
    return Moments(*held.statistics(fields, axes, keepdims))


def _refuse_both(axis: Any, dim: Any, unset: int | None) -> None:
    if dim is not None and axis is not unset:
        raise TypeError("axis and dim are both given, but only one may be")
