"""Known statistics, applied and undone."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, overload

from fastnorm import _checks
from fastnorm._containers import Container, Groups, Sample, is_dataset, opened
from fastnorm._containers.fields import in_order_of
from fastnorm._containers.grouping import dim_of
from fastnorm._containers.matching import common_unit
from fastnorm._containers.named import KeyColumn, parted
from fastnorm._data.keyed import (
    axes_with_keys,
    keyed_operand,
    keyed_statistic_for,
    labelled_groups_for,
)
from fastnorm._data.operands import holder_of, mask_for, operand, statistic_for
from fastnorm._data.options import ORDERS, Order, Rescaling, float_type
from fastnorm._ops.types import Array, ArrayLike, Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RescaleOptions(TypedDict, total=False):
    by: Any
    channel_axis: int | None
    mask: ArrayLike
    dtype: object
    order: Order
    out: ArrayLike


@overload
def standardize(
    x: Array[Kind], mean: ArrayLike, std: ArrayLike, **options: Unpack[RescaleOptions]
) -> Kind: ...
@overload
def standardize(
    x: ArrayLike, mean: ArrayLike, std: ArrayLike, **options: Unpack[RescaleOptions]
) -> Any: ...
def standardize(
    x: ArrayLike,
    mean: ArrayLike,
    std: ArrayLike,
    *,
    by: Any = None,
    channel_axis: int | None = None,
    mask: ArrayLike = None,
    dtype: object = None,
    order: Order = "K",
    out: ArrayLike = None,
) -> Any:
    """``(x - mean) / std``, with known statistics, in float64 arithmetic.

    Any crop, flip or transpose of `x` or `out` is read and written where it lies.

    Parameters
    ----------
    x : array
        Anything that `zscore` takes. If it has a unit, `mean` and `std` must have the same.
    mean : float or array
        A scalar; or an array with the rank of `x`, and each size 1 or that of `x`; or a vector
        along `channel_axis`. If it and `x` are labelled, it is matched by label, and must have
        all of those of `x`. It may be on the CPU though `x` is on a GPU. NaN gives NaN.
    std : float or array
        Likewise. 0 counts as 1. A negative value is an error, and so is one under 2.2e-308. To
        check one that is on a GPU, the call waits for the device.
    by : array, name, or a list of those, optional
        A key for each position, as in `zscore`. The statistics have an entry for each key, as from
        ``moments(by=)``, and a key that they lack gives NaN. For an array with no labels, the keys
        are integer codes from 0.
    channel_axis : int, optional
        The axis of `x` that a vector of statistics runs along. On a table, a Series goes with the
        columns unless this is 0. With `by`, it is the axis of the keys, by default 0.
    mask : array of bool or int, optional
        True where `x` is valid, as in `zscore`. Other positions give 0.
    dtype : float type, optional
        Of the result, which is rounded to it once.
    order : {"K", "C", "F"}
        The memory order of a new result. "K" keeps that of `x`.
    out : array, optional
        Receives the result, and may be `x`. Its float type is the result's. Not for tables,
        Datasets or Dask.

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
    return _rescale(x, mean, std, by, channel_axis, mask, dtype, order, out, inverse=False)


@overload
def unstandardize(
    y: Array[Kind], mean: ArrayLike, std: ArrayLike, **options: Unpack[RescaleOptions]
) -> Kind: ...
@overload
def unstandardize(
    y: ArrayLike, mean: ArrayLike, std: ArrayLike, **options: Unpack[RescaleOptions]
) -> Any: ...
def unstandardize(
    y: ArrayLike,
    mean: ArrayLike,
    std: ArrayLike,
    *,
    by: Any = None,
    channel_axis: int | None = None,
    mask: ArrayLike = None,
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
    by : array, name, or a list of those, optional
        A key for each position, as in `standardize`.
    channel_axis : int, optional
        The axis of `y` that a vector of statistics, or `by`, runs along.
    mask : array of bool or int, optional
        True where `y` is valid, as in `zscore`. Other positions give 0.
    dtype : float type, optional
        Of the result, which is rounded to it once.
    order : {"K", "C", "F"}
        The memory order of a new result. "K" keeps that of `y`.
    out : array, optional
        Receives the result, and may be `y`. Its float type is the result's. Not for tables,
        Datasets or Dask.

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
    return _rescale(y, mean, std, by, channel_axis, mask, dtype, order, out, inverse=True)


def _rescale(
    x: Any,
    mean: Any,
    std: Any,
    by: Any,
    channel_axis: Any,
    mask: Any,
    dtype: Any,
    order: Any,
    out: Any,
    inverse: bool,
) -> Any:
    parts, order = parted(x, by), _checks.choice(order, "order", ORDERS)

    def rescaled(data: Any) -> Any:
        held = opened(data, "x")
        target = held.target(out)
        options = Rescaling(inverse, order, float_type(dtype, target))
        keys, centre, scale, unit = _known(held, mean, std, parts.by, channel_axis, inverse)
        sample = Sample(held.values, mask_for(held, mask), remainder=held.remainder, keys=keys)
        y = holder_of(held).rescale(sample, centre, scale.values, options, target)
        return held.restore(y, out, unit)

    if not is_dataset(x):
        return parts.rejoined(rescaled(parts.data))
    from fastnorm._containers import datasets

    if channel_axis is not None or out is not None:
        raise TypeError("the data is a Dataset, which takes neither channel_axis nor out")
    return parts.rejoined(
        datasets.rescaled(rescaled, parts.data, (mean, std), dim_of(parts.by or []))
    )


def _known(
    x: Container, mean: Any, std: Any, by: list[KeyColumn] | None, axis: Any, inverse: bool
) -> tuple[Groups | None, Sample, Sample, str | None]:
    """The groups, the mean and the std with x's rank, and the result's unit."""
    if axis is not None:
        axis = _checks.axis(axis, "channel_axis", x.values.ndim)
    keyed = labelled_groups_for(x, by, axes_with_keys(x, by, axis or 0, None)) if by else None
    read = partial(keyed_operand, x, keyed) if keyed else partial(operand, x)
    mean, std = read(mean, "mean"), read(std, "std")
    unit = _unit_of_result(x, mean, std, inverse)
    if keyed:
        centre, scale = (keyed_statistic_for(x, keyed, own) for own in (mean, std))
        return keyed.groups, centre, scale, unit
    only_they_have_labels = mean.is_labelled and std.is_labelled and not x.is_labelled
    if only_they_have_labels and std.values.shape == mean.values.shape:
        std = opened(in_order_of(mean, std), "std")
    return None, statistic_for(x, mean, axis), statistic_for(x, std, axis), unit


def _unit_of_result(x: Container, mean: Container, std: Container, inverse: bool) -> str | None:
    if inverse:
        for each in (x, mean, std):
            each.refuse_unit()
        return common_unit([mean, std])
    of_a_difference = x.unit and x.unit.replace("datetime", "timedelta")
    for statistic, unit in (mean, x.unit), (std, of_a_difference):
        if statistic.unit != unit:
            raise ValueError(
                f"x is in {x.unit or 'no unit'}, but {statistic.name} is in "
                f"{statistic.unit or 'no unit'}: convert all three to one unit, or to plain numbers"
            )
    if mean.stated_unit or std.stated_unit:
        common_unit([x, mean, std])
    return None
