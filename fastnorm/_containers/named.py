"""`by` and `weights` that name columns of x. Those are set aside, and pass through unchanged."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set, Sized
from typing import Any, NamedTuple

import numpy

from fastnorm._containers.base import Container
from fastnorm._containers.kinds import owner_of

MOST_NAMES = 64  # A longer list is of the keys themselves.


class KeyColumn(NamedTuple):
    name: Hashable
    keys: Any
    is_of_x: bool


class Parted(NamedTuple):
    whole: Any
    data: Any  # x, without the columns that were named
    by: list[KeyColumn] | None
    weights: Any
    names: list[Hashable]

    def rejoined(self, result: Any) -> Any:
        return owner_of(self.whole).rejoined(self.whole, result) if self.names else result


def parted(x: Any, by: Any, weights: Any = None) -> Parted:
    if by is None and weights is None:
        return Parted(x, x, None, None, [])
    kind, names = owner_of(x), []

    def resolved(given: Any, argument: str) -> Any:
        if not _is_name(kind, x, given):
            return given
        if (column := kind.column_named(x, given)) is None:
            lack = "no one column or coordinate of that name" if kind.is_labelled else "no labels"
            raise ValueError(f"{argument} is {given!r}, but x has {lack}")
        names.append(given)
        return column

    if isinstance(by, list | tuple) and not by and len(x):
        raise ValueError("by is empty, but must name a column or hold the keys")
    if by is not None:
        each = by if _is_several(kind, x, by) else [by]
        by = [_key_column(given, resolved(given, "by")) for given in each]
    if isinstance(weights, str) or (weights is not None and kind.is_table):
        weights = resolved(weights, "weights")
    return Parted(x, kind.without(x, names) if names else x, by, weights, names)


def _key_column(given: Any, keys: Any) -> KeyColumn:
    if isinstance(keys, Mapping | Set):
        raise TypeError(f"by is a {type(keys).__name__}, but must have a key for each position")
    is_of_x = keys is not given
    return KeyColumn(getattr(keys, "name", given if is_of_x else None), keys, is_of_x)


def _is_name(kind: type[Container], x: Any, given: Any) -> bool:
    if isinstance(given, tuple):  # as a MultiIndex has them
        return all(map(_is_scalar, given)) and kind.column_named(x, given) is not None
    return _is_scalar(given)


def _is_scalar(given: Any) -> bool:
    is_array = isinstance(given, Sized) or hasattr(given, "ndim")
    return not is_array or isinstance(given, str | bytes | numpy.generic)


def _is_several(kind: type[Container], x: Any, by: Any) -> bool:
    """Whether a list is of names and columns, rather than of the keys themselves."""
    if not (isinstance(by, list | tuple) and by) or _is_name(kind, x, by):
        return False
    if any(not (_is_scalar(each) or isinstance(each, tuple)) for each in by[:MOST_NAMES]):
        return True
    if not kind.is_labelled or len(by) > MOST_NAMES or not all(isinstance(n, Hashable) for n in by):
        return False
    is_named = [kind.column_named(x, name) is not None for name in by]
    if isinstance(by[0], str) and len(by) not in getattr(x, "shape", [len(x)]):
        return True
    # A mistyped name is likelier than keys that all differ, of which some name columns.
    return len(set(by)) == len(by) and (any if isinstance(by[0], str) else all)(is_named)
