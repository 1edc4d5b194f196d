"""xarray DataArrays."""

from __future__ import annotations

from typing import Any

import xarray

from fastnorm._data.labels import Labels, is_from, positions


class Named(Labels):
    def __init__(self, x: Any) -> None:
        self.x, self.values = x, x.data

    def axes_named(self, dim: Any) -> tuple[int, ...]:
        dims = self.x.dims
        names = dims if dim is ... else dim if isinstance(dim, tuple | list | set) else [dim]
        if not set(names) <= set(dims) or len(set(names)) < len(names):
            raise ValueError(f"dim is {dim!r}, but must name some of x's dims {dims}, once each")
        return tuple(map(dims.index, names))

    def matched(self, operand: Any, name: str, channel_axis: int | None = None) -> Any:
        dims, indexes = self.x.dims, self.x.indexes
        if isinstance(operand, xarray.Variable):
            operand = xarray.DataArray(operand)
        elif is_from(operand, "pandas", "Series") and channel_axis is not None:
            operand = xarray.DataArray(operand.rename_axis(dims[channel_axis]))
        if not isinstance(operand, xarray.DataArray):
            return operand
        unnamed = tuple(f"dim_{axis}" for axis in range(len(dims)))
        if operand.dims == unnamed and set(unnamed).isdisjoint(dims):
            return operand.data
        if not set(operand.dims) <= set(dims):
            raise ValueError(f"{name} has dims {operand.dims}, but x has only {dims}")
        order = {
            dim: positions(operand.indexes[dim], indexes[dim], name)
            for dim in operand.dims
            if dim in indexes and dim in operand.indexes
        }
        return operand.variable.isel(order).set_dims(dims).data

    def target(self, out: Any) -> Any:
        if not isinstance(out, xarray.DataArray):
            return out
        for dim, labels in self.x.indexes.items():
            if dim in out.indexes and not out.indexes[dim].equals(labels):
                raise ValueError(f"out has other labels than x along {dim!r}")
        return out.transpose(*self.x.dims).data

    def restore(self, result: Any, out: Any) -> Any:
        """Without x's attributes and encoding: its units and packing do not fit the result."""
        if isinstance(out, xarray.DataArray):
            return out
        restored = self.x.copy(deep=False, data=result)
        restored.attrs, restored.encoding = {}, {}
        return restored
