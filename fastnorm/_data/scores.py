"""Z-scores, and the moments behind them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Literal, overload

from fastnorm import _checks
from fastnorm._containers import is_dataset, opened
from fastnorm._data.operands import holder_of, mask_for, reduced_axes
from fastnorm._data.options import NAN_POLICIES, NanPolicy, Scoring, float_type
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
    up to 16 bits give float32. There is no eps, and float64, 64-bit integers and times are
    within ``1e-14 * (1 + abs(z))`` of exact at any mean and any magnitude. For those, a call on a
    GPU waits for the device.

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
    dim : name or sequence of names, optional
        For xarray, the axes by name, in place of `axis`. A Dataset needs it, and a variable that
        has none of them passes through.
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
    """
    _refuse_both(axis, dim, 0)
    if is_dataset(x):
        from fastnorm._containers import datasets

        if dim is None or out is not None:
            raise TypeError("x is a Dataset, which needs dim, and cannot be written to out")
        each = partial(zscore, ddof=ddof, nan_policy=nan_policy, mask=mask, dtype=dtype)
        return datasets.scored(each, x, dim)
    held = opened(x, "x")
    axes, target = reduced_axes(held, axis, dim), held.target(out)
    options = Scoring(axes, _checks.number(ddof, "ddof", low=0), float_type(dtype, target))
    policy = _checks.choice(nan_policy, "nan_policy", NAN_POLICIES)
    sample = held.sample(mask_for(held, mask), policy)
    return held.restore(holder_of(held).zscore(sample, options, target), out)


def moments(
    x: ArrayLike,
    *,
    axis: Axis | Literal["auto"] = "auto",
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
        its own moments, and all for anything else.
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
    """
    is_unset = isinstance(axis, str) and axis == "auto"
    _refuse_both(None if is_unset else axis, dim, None)
    keeps = _checks.flag(keepdims, "keepdims")
    policy = _checks.choice(nan_policy, "nan_policy", NAN_POLICIES)
    each = partial(_fields, mask=mask, nan_policy=policy, keepdims=keeps)
    if not is_dataset(x):
        return Moments(*each(x, axis=axis, dim=dim))
    from fastnorm._containers import datasets

    if not (is_unset or axis is None):
        raise TypeError("x is a Dataset, whose axes have only names: pass dim")
    return Moments(*datasets.measured(each, x, ... if dim is None else dim))


def _fields(
    x: Any, *, axis: Any = None, dim: Any, mask: Any, nan_policy: str, keepdims: bool
) -> list[Any]:
    held = opened(x, "x")
    held.refuse_unit()
    if isinstance(axis, str) and axis == "auto":
        axis = 0 if held.is_table else None
    axes = reduced_axes(held, axis, dim)
    found = holder_of(held).moments(held.sample(mask_for(held, mask), nan_policy), axes)
    fields = [found.count, found.mean, found.var]
    if keepdims:
        shape = list(found.mean.shape)
        for reduced in axes:
            shape.insert(reduced, 1)
        fields = [field.reshape(shape) for field in fields]
    return held.statistics(fields, axes, keepdims)


def _refuse_both(axis: Any, dim: Any, unset: int | None) -> None:
    if dim is not None and axis is not unset:
        raise TypeError("axis and dim are both given, but only one may be")
