"""Reads the arguments that go with x: its axes, a mask, weights and known statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

from fastnorm import _checks
from fastnorm._containers import Container, Sample, is_dataset, opened
from fastnorm._containers.base import COLUMNS, ROWS
from fastnorm._containers.matching import arrangement
from fastnorm._data import plain
from fastnorm._data.options import Axes


def holder_of(x: Container) -> Any:
    return _dask() if x.is_lazy else plain


@cache
def _dask() -> Any:
    return import_module("fastnorm._data.dask")


def reduced_axes(x: Container, axis: Any, dim: Any) -> Axes:
    axes = _checks.axes(axis if dim is None else x.axes_named(dim), "axis", x.values.ndim)
    if x.mixes_units and 1 in axes:
        raise TypeError(f"x is partly in {x.unit}, so its columns cannot be pooled")
    return axes


def only_axis(axes: Axes, option: str) -> int:
    if len(axes) != 1:
        raise ValueError(f"{option} needs exactly one reduced axis, but there are {len(axes)}")
    return axes[0]


def weights_for(x: Container, given: Any, axes: Axes) -> Any:
    """With x's rank. A vector goes with the one reduced axis."""
    if given is None:
        return None
    if not axes:
        raise ValueError("weights needs a reduced axis, but there is none")
    own, axis = operand(x, given, "weights"), axes[0] if len(axes) == 1 else None
    own.refuse_unit()
    weights, full = _loaded(x, own, math.nan), x.values.shape
    if own.is_labelled and x.is_labelled:
        weights = arrangement(own, x, axis, COLUMNS if axis else ROWS)(weights)
    elif weights.ndim == 1 and (axis is not None or x.is_table):
        weights = along(axis or 0, len(full), weights)
    if not _checks.broadcasts(weights.shape, full):
        raise ValueError(
            f"weights has shape {tuple(own.values.shape)}, and x {tuple(full)}. It must be a "
            "vector along the one reduced axis, or have the rank of x and each size 1 or that of x"
        )
    return weights


def operand(x: Container, given: Any, name: str) -> Container:
    """Of a Dataset, it is the variable with x's name."""
    if x.is_labelled and not x.is_table and is_dataset(given):
        given = import_module("fastnorm._containers.datasets").variable(given, x.obj.name, name)
    return opened(given, name, name == "mask")


def mask_for(x: Container, given: Any) -> Any:
    """With x's rank. A vector goes with a table's rows."""
    if given is None:
        return None
    own = operand(x, given, "mask")
    mask = _loaded(x, own, False)
    if own.is_labelled and x.is_labelled:
        mask = arrangement(own, x, vector_role=ROWS)(mask)
    elif x.is_table and (mask.ndim, x.values.ndim) == (1, 2):
        mask = mask[:, None]
    _checks.mask(own.unit or mask.dtype, mask.shape, x.values.shape)
    return mask


def statistic_for(x: Container, own: Container, channel_axis: int | None) -> Sample:
    """With x's rank."""
    arranged: Callable[[Any], Any]
    if own.is_labelled and x.is_labelled:
        arranged = arrangement(own, x, channel_axis)
    else:
        arranged = partial(with_rank, own.name, x.values.shape, channel_axis)
    remainder = own.remainder
    values = arranged(_loaded(x, own, math.nan))
    return Sample(values, remainder=remainder and (lambda: arranged(remainder())))


def _loaded(x: Container, own: Container, missing: float) -> Any:
    """It stays lazy only beside a lazy x."""
    if own.is_lazy and not x.is_lazy:
        own = opened(own.values.compute(), own.name)
    return own.filled(missing)


def along(axis: int, rank: int, vector: Any) -> Any:
    return vector[(None,) * axis + (...,) + (None,) * (rank - axis - 1)]


def with_rank(name: str, full: Any, channel_axis: int | None, values: Any) -> Any:
    shape, full = tuple(values.shape), tuple(full)
    if channel_axis is not None and len(shape) == 1 and not abs(shape[0] - full[channel_axis]) > 0:
        return along(channel_axis, len(full), values)
    if _checks.broadcasts(shape, full):
        return values
    if not shape:
        return values[(None,) * len(full)]
    raise ValueError(
        f"{name} has shape {shape}, and the data {full}. It must be a scalar; or a vector, with "
        "channel_axis to say which axis it runs along; or have the data's rank and each size 1 or "
        "the data's own, as from moments(..., keepdims=True)"
    )
