"""Matches the labels of a mask or a statistic to those of x, for every pair of containers."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy

from fastnorm._containers.base import COLUMNS, ROWS, Axis, Container

AS_IT_IS = slice(None)


def arrangement(
    own: Container, x: Container, channel_axis: int | None = None, vector_role: str = COLUMNS
) -> Callable[..., Any]:
    """A function that gives an array laid out as `own` the rank of x, and the order of x's labels.

    A Series does not say which way it runs. It follows `channel_axis`, or else `vector_role`.
    The function's second argument is the value for a key that `own` lacks.
    """
    own.check_other_labels(x)
    kept = [at for at, axis in enumerate(own.axes) if not axis.spreads]
    places = [
        _place(own.axes[at], own, x, len(kept) == 1, channel_axis, vector_role) for at in kept
    ]
    if len(set(places)) < len(places):
        raise ValueError(f"{own.name} has two axes that go with one axis of {x.name}")
    orders = [
        order_along(own.axes[at].labels, own.values.shape[at], own.name, own.is_table, x, place)
        for at, place in zip(kept, places, strict=True)
    ]

    def arranged(values: Any, lacking: float = math.nan) -> Any:
        if len(kept) < len(own.axes):
            values = values[(*[0 if axis.spreads else AS_IT_IS for axis in own.axes], ...)]
        for at, order in enumerate(orders):
            if order is not AS_IT_IS:
                if x.axes[places[at]].has_keys and (order < 0).any():
                    values = _with_last(values, at, lacking)
                values = values[(AS_IT_IS,) * at + (order,)]
        if places != sorted(places):
            values = values.transpose(tuple(numpy.argsort(places).tolist()))
        return values[(*[AS_IT_IS if at in places else None for at in range(len(x.axes))], ...)]

    return arranged


def _with_last(values: Any, axis: int, entry: float) -> Any:
    shape = (*values.shape[:axis], 1, *values.shape[axis + 1 :])
    return numpy.concatenate([values, numpy.full(shape, entry)], axis)


def _place(
    axis: Axis,
    own: Container,
    x: Container,
    is_vector: bool,
    channel_axis: int | None,
    vector_role: str,
) -> int:
    """The axis of x that this one of `own` runs along."""
    if own.is_table and x.is_table:
        return _place_in_table(axis, own, x, channel_axis, vector_role)
    names = [each.name for each in x.axes]
    if axis.name is not None and names.count(axis.name) == 1:
        return names.index(axis.name)
    nameless = [f"dim_{at}" for at in range(len(names))]  # xarray's names for axes that have none
    if axis.name in nameless and len(own.axes) == len(names) and set(nameless).isdisjoint(names):
        return nameless.index(str(axis.name))
    if not (own.is_table or x.is_table):
        raise ValueError(
            f"{own.name} has dims {own.obj.dims}, but {x.name} has only {tuple(names)}"
        )
    if is_vector and (channel_axis is not None or len(names) == 1):
        return channel_axis or 0
    raise ValueError(
        f"{own.name} has an axis named {axis.name!r}, but those of {x.name} are named {names}: "
        "give them one name, or for a vector of statistics pass channel_axis"
    )


def _place_in_table(
    axis: Axis, own: Container, x: Container, channel_axis: int | None, vector_role: str
) -> int:
    roles = [each.role for each in x.axes]
    is_series = len(own.axes) == 1
    if is_series and roles == [None]:
        return 0
    asked = roles[channel_axis] if is_series and channel_axis is not None else None
    if axis.role and asked and asked != axis.role:
        raise ValueError(
            f"{own.name} has an entry for each row, but channel_axis names the columns"
        )
    role = axis.role or asked or vector_role
    if role == ROWS:
        return 0
    if role not in roles:
        raise ValueError(
            f"{own.name} goes with a table's columns, but {x.name} is a Series: "
            f"pick the entry of {own.name} that is meant"
        )
    return roles.index(role)


def order_along(labels: Any, size: int, name: str, is_table: bool, x: Container, place: int) -> Any:
    """An index into one axis of an argument, which goes with the axis of x at `place`."""
    wanted, has_keys = x.axes[place].labels, x.axes[place].has_keys
    if labels is not None and wanted is not None:
        return positions(labels, wanted, name, x.name, has_keys)
    if has_keys:
        raise ValueError(f"{name} has no labels to tell which entry is of which key")
    full = x.values.shape[place]
    if size < full or size > full:  # Dask's unknown size is NaN.
        raise ValueError(
            f"{name} has {size} entries along axis {place} of {x.name}, which has {full}, "
            "and they cannot be matched by label"
        )
    # xarray's own rule for a dim with no coordinate is to go by position.
    if labels is not None and (is_table or x.is_table) and not is_counting(labels):
        raise ValueError(
            f"{name} has labels, but {x.name} has none along axis {place} to match them to: "
            f"give it some, or pass {name}.to_numpy() to go by position"
        )
    return AS_IT_IS


def is_counting(labels: Any) -> bool:
    return hasattr(labels, "equals") and labels.equals(_index(range(len(labels))))


def positions(own: Any, wanted: Any, name: str, x_name: str, may_lack: bool = False) -> Any:
    """Where `own` has each label of `wanted`, or else -1. Two lists need no pandas."""
    repeats = f"{name} repeats a label, so it cannot be matched to {x_name}"
    if isinstance(own, list) and isinstance(wanted, list):
        if own == wanted:
            return AS_IT_IS
        places = {label: at for at, label in enumerate(own)}
        if len(places) < len(own):
            raise ValueError(repeats)
        found = numpy.array([places.get(label, -1) for label in wanted], numpy.intp)
    else:
        own = _index(own)
        wanted = _with_levels_of(own, _index(wanted), name, x_name)
        refuse_rounding([own, wanted], f"{name} and {x_name}")
        if own.equals(wanted):
            return AS_IT_IS
        if not own.is_unique:
            raise ValueError(repeats)
        found = own.get_indexer(wanted)
    if not may_lack and (found < 0).any():
        raise ValueError(f"{name} lacks {x_name}'s label {_label(wanted, int(found.argmin()))!r}")
    if len(own) and len(wanted) and (found < 0).all():
        _refuse_other_kind(_label(own, 0), _label(wanted, 0), f"{name} and {x_name}")
    return found


def _label(labels: Any, at: int) -> Any:
    return labels[at] if isinstance(labels, list) else labels[at : at + 1].tolist()[0]


def _refuse_other_kind(own: Any, wanted: Any, names: str) -> None:
    """Text never equals a number, nor a naive time one with a zone, so all keys would seem new."""
    levels = [key if isinstance(key, tuple) else (key,) for key in (own, wanted)]
    try:
        _ = [a < b for a, b in zip(*levels, strict=False) if a is not None]
    except TypeError:
        raise ValueError(
            f"{names} have keys of different kinds, such as {own!r} and {wanted!r}: use one type"
        ) from None


def refuse_rounding(indexes: Sequence[Any], names: str) -> None:
    """pandas compares numbers of different kinds as float64, where large integers fall together."""
    if len({index.nlevels for index in indexes}) > 1:
        return
    for levels in zip(*(getattr(i, "levels", [i]) for i in indexes if len(i)), strict=True):
        kinds = [level.dtype.kind for level in levels]
        wholes = [level for level in levels if level.dtype.kind in "iu" and len(level)]
        is_mixed = len(set(kinds) & set("iuf")) > 1
        if is_mixed and any(max(int(each.max()), -int(each.min())) > 2**53 for each in wholes):
            types = " and ".join(dict.fromkeys(str(level.dtype) for level in levels))
            raise ValueError(f"{names} have labels of {types}, too large to compare: use one type")


def _index(labels: Any) -> Any:
    index = sys.modules["pandas"].Index
    return labels if isinstance(labels, index) else index(labels)


def _with_levels_of(own: Any, wanted: Any, name: str, x_name: str) -> Any:
    """The levels of a MultiIndex that `own` names, in its order."""
    names, theirs = list(own.names), list(wanted.names)
    is_flat = len(names) == len(theirs) == 1
    is_unnamed = {None} in (set(names), set(theirs))
    if is_flat or names == theirs or (is_unnamed and len(names) == len(theirs)):
        return wanted
    if any(names.count(level) != 1 or theirs.count(level) != 1 for level in names):
        raise ValueError(f"{name} has the levels {names}, but {x_name} has {theirs}")
    levels = [theirs.index(level) for level in names]
    # A level's name may be a number too, and would then be taken for its place.
    wanted = wanted.set_names([None] * len(theirs))
    others = [at for at in range(len(theirs)) if at not in levels]
    kept = wanted.reorder_levels(levels + others)
    return kept.droplevel(list(range(len(levels), len(theirs))))


def common_unit(containers: Iterable[Container]) -> str | None:
    """The unit that they state, if any does."""
    stating = [each for each in containers if each.stated_unit is not None]
    for other in stating[1:]:
        if other.stated_unit != stating[0].stated_unit:
            raise ValueError(
                f"{other.name} has the units {other.stated_unit!r}, but {stating[0].name} has "
                f"{stating[0].stated_unit!r}: convert one, or correct its attrs"
            )
    return stating[0].stated_unit if stating else None
