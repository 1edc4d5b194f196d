"""xarray DataArrays."""

from __future__ import annotations

from typing import Any

import xarray

from fastnorm._data.labels import Labels, positions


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
        if not isinstance(operand, xarray.DataArray):
            return operand
        dims, indexes = self.x.dims, self.x.indexes
        if not set(operand.dims) <= set(dims):
            raise ValueError(f"{name} has dims {operand.dims}, but x has only {dims}")
        order = {
            dim: positions(operand.indexes[dim], indexes[dim], name)
            for dim in operand.dims
            if dim in indexes and dim in operand.indexes
        }
        return operand.variable.isel(order).set_dims(dims).data

    def target(self, out: Any) -> Any:
        return out.transpose(*self.x.dims).data if isinstance(out, xarray.DataArray) else out

    def restore(self, result: Any, out: Any) -> Any:
        """Without x's attributes and encoding: its units and packing do not fit the result."""
        if isinstance(out, xarray.DataArray):
            return out
        restored = self.x.copy(deep=False, data=result)
        restored.attrs, restored.encoding = {}, {}
        return restored
