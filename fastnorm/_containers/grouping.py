"""Matches keys to the positions of x, and statistics to those keys."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy

from fastnorm._containers.base import Axis, Container
from fastnorm._containers.keys import Keys
from fastnorm._containers.kinds import opened
from fastnorm._containers.matching import AS_IT_IS, order_along
from fastnorm._containers.named import KeyColumn


def dim_of(by: Sequence[KeyColumn]) -> Any:
    """The dim that keys from xarray run along, or None."""
    return next((keys.dims[0] for _, keys, _ in by if getattr(keys, "dims", ())), None)


def keys_for(x: Container, by: Sequence[KeyColumn], axis: int) -> Keys:
    return x.keys([_in_order_of(x, each.keys, axis) for each in by], [each.name for each in by])


def _in_order_of(x: Container, column: Any, axis: int) -> Any:
    shape = tuple(column.shape) if hasattr(column, "shape") else (len(column),)
    if len(shape) != 1:
        raise ValueError(f"by has shape {shape}, but must be a vector, or a list of vectors")
    if dims := getattr(column, "dims", None):  # xarray's
        if not x.is_table and x.is_labelled and dims[0] != x.axes[axis].name:
            raise ValueError(f"by runs along {dims[0]!r}, but must run along {x.axes[axis].name!r}")
        has_index = dims[0] in getattr(column, "indexes", ())
        if x.is_labelled and not (has_index and x.axes[axis].labels is not None):
            blank = column.copy(deep=False, data=numpy.zeros(shape, bool))
            opened(blank, "by").check_other_labels(x)
        column = column.to_series() if has_index else column.values
    has_labels = isinstance(column, getattr(sys.modules.get("pandas"), "Series", ()))
    if x.is_labelled and has_labels:
        order = order_along(column.index, len(column), "by", True, x, axis)
        return column if order is AS_IT_IS else column.iloc[order]
    column = column.compute() if hasattr(column, "dask") else column
    full = x.values.shape[axis]
    if math.isnan(full):
        raise ValueError("x has chunks of unknown size: call compute_chunk_sizes() first")
    if len(column) != full:
        raise ValueError(f"by has {len(column)} keys, but x has {full} along axis {axis}")
    return column


def with_keys(x: Container, axis: int, labels: Any) -> Container:
    """x as statistics are matched to it: with the keys in place of that axis's own labels."""
    keyed, name = copy(x), x.key_dim(x.key_kind.names_of(labels))
    keys = Axis(name, x.axes[axis].role, x.key_kind.to_match(labels), has_keys=True)
    keyed.axes = (*x.axes[:axis], keys, *x.axes[axis + 1 :])
    return keyed
