"""xarray DataArrays and Variables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import xarray
from xarray.indexes import PandasIndex

from fastnorm._containers.base import Axis, Container
from fastnorm._containers.index_keys import IndexKeys

UNNAMED_KEYS = "group"  # as xarray calls them


class Xarray(Container):
    is_labelled = True
    key_kind = IndexKeys

    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.is_variable = isinstance(obj, xarray.Variable)
        self.obj = xarray.DataArray(obj) if self.is_variable else obj
        self.name = name
        self.values = self.array_in(obj.data)
        indexes = self.obj.xindexes
        self.axes = tuple(_axis(dim, size, indexes.get(dim)) for dim, size in obj.sizes.items())
        self.stated_unit = obj.attrs.get("units")

    def axes_named(self, dim: Any) -> tuple[int, ...]:
        return tuple(map(self.obj.dims.index, dims_named(dim, self.obj.dims)))

    def check_other_labels(self, x: Container) -> None:
        """Along a dim with no index to match by, the coordinates must be x's as they stand."""
        if not isinstance(x, Xarray):
            return
        bare = {axis.name for axis in self.axes + x.axes if axis.labels is None}
        for key, own in self.obj.coords.variables.items():
            if bare.isdisjoint(own.dims) or key not in x.obj.coords:
                continue
            theirs = x.obj.coords.variables[key]
            if own.sizes != theirs.sizes or not own.broadcast_equals(theirs):
                raise ValueError(
                    f"{self.name} has another coordinate {key!r} than {x.name}, and no index to "
                    "match them by: put them in one order, or make it the dim's own with swap_dims"
                )

    def target(self, out: Any) -> Any:
        if not isinstance(out, xarray.DataArray):
            return super().target(out)
        if out.chunks is not None or isinstance(out.variable, xarray.IndexVariable):
            raise TypeError(
                "out is chunked or is an index, so it cannot be written: assign instead"
            )
        # Values that are still in a file would be read into a temporary array, and written there.
        given = Xarray(out.load().transpose(*self.obj.dims), "out")
        given.check_other_labels(self)
        for own, other in zip(self.axes, given.axes, strict=True):
            if not (own.labels is None or other.labels is None or own.labels.equals(other.labels)):
                raise ValueError(f"out has other labels than x along {own.name!r}")
        return super().target(given.obj.data)

    def restore(self, result: Any, out: Any = None, unit: str | None = None) -> Any:
        """Without x's attributes and encoding: its units and packing do not fit the result."""
        if isinstance(out, xarray.DataArray):
            out.attrs = {key: note for key, note in out.attrs.items() if key != "units"}
            out.attrs |= _attrs(unit)
            return out
        x = self.obj
        if isinstance(x.variable, xarray.IndexVariable):  # Its copy could never be written.
            restored = xarray.DataArray(result, x.coords, x.dims, x.name)
        else:
            restored = x.copy(deep=False, data=result)
        restored.attrs, restored.encoding = _attrs(unit), {}
        return restored.variable if self.is_variable else restored

    def statistics(self, fields: list[Any], reduced: tuple[int, ...], keepdims: bool) -> list[Any]:
        x = self.obj
        gone = {x.dims[axis] for axis in reduced}
        dims = tuple(dim for dim in x.dims if keepdims or dim not in gone)
        count = xarray.DataArray(fields[0], self._coords_without(gone), dims, x.name)
        mean, var = (count.copy(deep=False, data=field) for field in fields[1:])
        mean.attrs = _attrs(self.stated_unit)
        return [each.variable if self.is_variable else each for each in (count, mean, var)]

    def _coords_without(self, dims: set[Hashable]) -> Any:
        x = self.obj
        lost = [key for key, coord in x.coords.variables.items() if not dims.isdisjoint(coord.dims)]
        return x.drop_vars(lost).coords

    @staticmethod
    def column_named(obj: Any, name: Hashable) -> Any:
        try:
            return obj[name] if isinstance(name, str) and hasattr(obj, "coords") else None
        except (KeyError, AttributeError):  # The second is of a part that times do not have.
            return None

    @staticmethod
    def without(obj: Any, names: list[Hashable]) -> Any:
        return obj.drop_vars([name for name in names if name in getattr(obj, "data_vars", ())])

    @staticmethod
    def rejoined(obj: Any, result: Any) -> Any:
        return obj.assign(result.data_vars) if isinstance(obj, xarray.Dataset) else result

    @staticmethod
    def key_dim(names: Sequence[Hashable]) -> Hashable:
        return UNNAMED_KEYS if len(names) > 1 or names[0] is None else names[0]

    @classmethod
    def key_place(cls, axis: int, names: Sequence[Hashable]) -> Any:
        return cls.key_dim(names)

    def keyed(self, field: Any, axis: int, labels: Any, unit: str | None = None) -> Any:
        x, dim = self.obj, self.key_dim(labels.names)
        dims = (*x.dims[:axis], dim, *x.dims[axis + 1 :])
        if dims.count(dim) > 1:
            raise ValueError(f"by is named {dim!r}, as another dim of x is: rename it")
        own = xarray.DataArray(
            field, self._coords_without({x.dims[axis]}), dims, x.name, _attrs(unit)
        )
        if labels.nlevels > 1:
            return own.assign_coords(xarray.Coordinates.from_pandas_multiindex(labels, dim))
        return own.assign_coords({dim: labels.rename(dim)})

    @classmethod
    def unkeyed(cls, obj: Any, name: str, by: Any) -> tuple[Container, int, Any]:
        if by in getattr(obj, "coords", ()) and not obj[by].dims:  # It is of that one key.
            obj = obj.expand_dims(by)
        own = cls(obj, name)
        axis = obj.dims.index(by) if by in obj.dims else 0
        return own, axis, own.axes[axis].labels if by in obj.dims else None


def dims_named(dim: Any, dims: tuple[Hashable, ...]) -> list[Hashable]:
    names = list(dims if dim is ... else dim if isinstance(dim, tuple | list | set) else [dim])
    if not set(names) <= set(dims) or len(set(names)) < len(names):
        raise ValueError(f"dim is {dim!r}, but must name some of x's dims {dims}, once each")
    return names


def _axis(dim: Hashable, size: int, index: Any) -> Axis:
    labels = index.index if isinstance(index, PandasIndex) else None
    return Axis(dim, None, labels, size == 1 and labels is None)


def _attrs(unit: str | None) -> dict[str, str]:
    return {} if unit is None else {"units": unit}
