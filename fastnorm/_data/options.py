"""The checked options of a call, which every layer passes on."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import numpy

from fastnorm import _checks
from fastnorm._arrays import view
from fastnorm._arrays.libraries import library_of
from fastnorm._codes import DType

Axes = tuple[int, ...]
NanPolicy = Literal["propagate", "omit", "raise"]
Order = Literal["K", "C", "F"]

NAN_POLICIES: dict[str, NanPolicy] = {name: name for name in get_args(NanPolicy)}
ORDERS: dict[str, Order] = {name: name for name in get_args(Order)}
FLOAT_TYPES = {dtype.name.lower(): dtype for dtype in DType if "FLOAT" in dtype.name}


class Window(NamedTuple):
    before: int
    after: int
    min_count: int

    def within(self, length: int) -> Window:
        """The same windows of a series that long."""
        return Window(
            min(self.before, length), min(self.after, length), min(self.min_count, length + 1)
        )


EXPANDING = sys.maxsize  # a Window's `before`


class Scoring(NamedTuple):
    axes: Axes
    ddof: float
    dtype: DType | None
    window: Window | None = None


class Rescaling(NamedTuple):
    inverse: bool
    order: Order
    dtype: DType | None


def window_of(window: Any, center: Any, min_count: Any) -> Window | None:
    is_centred = center is not False and _checks.flag(center, "center")
    least = None if min_count is None else _checks.integer(min_count, "min_count")
    if window is None:
        if is_centred or least is not None:
            raise TypeError(
                f"{'center' if is_centred else 'min_count'} is given, but window is not"
            )
        return None
    if isinstance(window, str):
        if window != "expanding":
            raise ValueError(
                f"window is {window!r}, but must be a count of positions or 'expanding'"
            )
        if is_centred:
            raise ValueError("center is True, but an expanding window has no centre")
        size, usual = EXPANDING + 1, 1
    elif (size := (usual := _checks.integer(window, "window"))) < 1:
        raise ValueError(f"window is {window}, but must be at least 1")
    if least is not None and not 0 <= least <= size:
        raise ValueError(f"min_count is {least}, but must be from 0 to the window's length")
    after = (size - 1) // 2 if is_centred else 0
    return Window(size - 1 - after, after, usual if least is None else least)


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
