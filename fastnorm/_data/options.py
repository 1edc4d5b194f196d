"""The checked options of a call, which every layer passes on."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import numpy

from fastnorm import _checks
from fastnorm._codes import DType

Axes = tuple[int, ...]
NanPolicy = Literal["propagate", "omit", "raise"]
Order = Literal["K", "C", "F"]

NAN_POLICIES: dict[str, NanPolicy] = {name: name for name in get_args(NanPolicy)}
ORDERS: dict[str, Order] = {name: name for name in get_args(Order)}
FLOAT_TYPES = {dtype.name.lower(): dtype for dtype in DType if "FLOAT" in dtype.name}


class Scoring(NamedTuple):
    axes: Axes
    ddof: float
    nan_policy: NanPolicy
    dtype: DType | None


class Rescaling(NamedTuple):
    inverse: bool
    order: Order
    dtype: DType | None


def float_type(dtype: Any) -> DType | None:
    """From a name, or from NumPy's or torch's object for it."""
    if dtype is None:
        return None
    try:
        return _look_up(dtype)
    except (KeyError, TypeError, ValueError):
        choices = ", ".join(FLOAT_TYPES)
        raise TypeError(f"dtype is {dtype!r}, but must be one of {choices}") from None


@cache
def _look_up(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    return FLOAT_TYPES[name if name in FLOAT_TYPES else numpy.dtype(dtype).name]


def axes_of(axis: Any, rank: int) -> Axes:
    if axis is None:
        return tuple(range(rank))
    given = axis if _checks.is_sequence(axis) else [axis]
    axes = {_checks.axis(each, "axis", rank) for each in given}
    if len(axes) < len(given):
        raise ValueError(f"axis is {axis!r}, but must not name an axis twice")
    return tuple(sorted(axes))


def broadcasts(shape: Any, full: Any) -> bool:
    """Whether it has the same rank, and each size is 1 or the same. Dask's unknown size is NaN."""
    return len(shape) == len(full) and not any(
        size != 1 and abs(size - wanted) > 0 for size, wanted in zip(shape, full, strict=True)
    )
