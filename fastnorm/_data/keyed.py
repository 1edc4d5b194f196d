"""Reads `by`, and the known statistics that go with its keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy

from fastnorm._containers import Container, Groups, Sample, is_dataset, opened
from fastnorm._containers.grouping import dim_of, keys_for, with_keys
from fastnorm._containers.keys import Keys
from fastnorm._containers.kinds import owner_of
from fastnorm._containers.matching import arrangement, is_counting
from fastnorm._containers.named import KeyColumn
from fastnorm._data.kernels import on_host
from fastnorm._data.operands import only_axis, operand, reduced_axes, with_rank
from fastnorm._data.options import Axes


class Keyed(NamedTuple):
    """Groups whose codes are places among their labels."""

    groups: Groups
    labels: Any
    names: list[Any]


def axes_with_keys(x: Container, by: list[KeyColumn] | None, axis: Any, dim: Any) -> Axes:
    """Keys from xarray say which dim they go with, which then takes the place of axis 0."""
    if by and dim is None and type(axis) is int and axis == 0 and x.is_labelled and not x.is_table:
        dim = dim_of(by)
    return reduced_axes(x, axis, dim)


def _keys(x: Container, by: list[KeyColumn], axes: Axes) -> Keys:
    if only_axis(axes, "by") and x.is_table and any(each.is_of_x for each in by):
        raise ValueError("by names a column, which has a key for each row, but the axis is 1")
    return keys_for(x, by, axes[0])


def groups_for(x: Container, by: list[KeyColumn], axes: Axes) -> Groups:
    codes, groups = _keys(x, by, axes).coded()
    return Groups(axes[0], codes, groups)


def labelled_groups_for(x: Container, by: list[KeyColumn], axes: Axes) -> Keyed:
    keys = _keys(x, by, axes)
    codes, labels = keys.labelled()
    return Keyed(Groups(axes[0], codes, len(labels)), labels, keys.names)


def keyed_operand(x: Container, keyed: Keyed, given: Any, name: str) -> Container:
    """Any columns of keys become the labels of its rows."""
    if is_dataset(given) or not (kind := owner_of(given, name)).is_labelled:
        return operand(x, given, name)
    own, _, labels = kind.unkeyed(given, name, kind.key_place(keyed.groups.axis, keyed.names))
    # One row may serve every key, unless a column that x lacks could be the row's own key.
    if labels is None and own.is_table and len(own.axes) == 2:
        columns = x.axes[1].labels if x.is_table and len(x.axes) == 2 else own.axes[1].labels[:1]
        if not set(own.axes[1].labels) <= set(columns):
            raise ValueError(f"{name} lacks the columns of the keys, {keyed.names}")
    return own


def keyed_statistic_for(x: Container, keyed: Keyed, own: Container) -> Sample:
    """In NumPy, with x's rank, and with an entry for each code or one for all."""
    loaded = opened(own.values.compute(), own.name) if own.is_lazy else own
    arranged, lost = _arrangement(x, keyed, own), own.remainder
    values = arranged(on_host(loaded.filled(math.nan)))
    return Sample(values, remainder=lost and (lambda: numpy.nan_to_num(arranged(lost()))))


def _arrangement(x: Container, keyed: Keyed, own: Container) -> Callable[[Any], Any]:
    axis, shape, full = keyed.groups.axis, own.values.shape, x.values.shape
    if own.is_labelled and x.is_labelled:
        if own.is_table and len(full) == 1 and shape[1:] == (1,):  # as those of a polars Series
            own.axes = (own.axes[0], own.axes[1]._replace(spreads=True))
        # A Series goes with a table's columns, unless its index is named as the keys are.
        names = getattr(own.axes[0].labels, "names", [None]) if len(shape) == 1 else [None]
        is_by_key = None not in names and set(names) <= set(keyed.names)
        return arrangement(own, with_keys(x, axis, keyed.labels), axis if is_by_key else None)
    if x.is_labelled or not shape:
        if shape and (len(shape) != len(full) or shape[axis] != 1):
            raise ValueError(f"{own.name} has no labels to tell which entry is of which key")
        return partial(with_rank, own.name, full, None)
    own_axis = axis if len(shape) == len(full) else 0
    if own.is_labelled and not is_counting(own.axes[own_axis].labels):
        raise ValueError(f"{own.name} has labels, but x has only codes to match them to")
    return partial(_by_code, own.name, (*full[:axis], shape[own_axis], *full[axis + 1 :]), keyed)


def _by_code(name: str, shape: tuple[int, ...], keyed: Keyed, values: Any) -> Any:
    """With NaN for the codes that lie beyond the values."""
    axis, _, groups = keyed.groups
    values = with_rank(name, shape, axis, values)
    if lacking := max(groups - shape[axis], 0):
        widths = [(0, lacking * (each == axis)) for each in range(len(shape))]
        values = numpy.pad(values.astype(numpy.float64), widths, constant_values=math.nan)
    return values[(slice(None),) * axis + (slice(groups),)]
