"""The checked options of a call, which every layer passes on."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import numpy

from fastnorm._arrays import view
from fastnorm._arrays.libraries import library_of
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
    dtype: DType | None


class Rescaling(NamedTuple):
    inverse: bool
    order: Order
    dtype: DType | None


def float_type(dtype: Any, target: Any) -> DType | None:
    """From a name, or NumPy's or torch's object for it, or else from the array to be written."""
    if dtype is None:
        is_array = target is not None and library_of(target)
        return FLOAT_TYPES.get(view(target, "out").spelling) if is_array else None
    try:
        return _look_up(dtype)
    except (KeyError, TypeError, ValueError):
        choices = ", ".join(FLOAT_TYPES)
        raise TypeError(f"dtype is {dtype!r}, but must be one of {choices}") from None


@cache
def _look_up(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    return FLOAT_TYPES[name if name in FLOAT_TYPES else numpy.dtype(dtype).name]
