"""pandas Series and DataFrames."""

from __future__ import annotations

from typing import Any

import numpy
import pandas

from fastnorm._data.labels import Labels, is_from, positions


class Table(Labels):
    def __init__(self, x: Any) -> None:
        self.x, self.values = x, numbers(x, "x")

    def matched(self, operand: Any, name: str, channel_axis: int | None = None) -> Any:
        if is_from(operand, "xarray", "DataArray") and operand.indexes:
            operand = operand.to_pandas()
        if not isinstance(operand, pandas.Series | pandas.DataFrame):
            return operand
        along_channels = channel_axis is not None and operand.ndim == 1
        wanted = [self.x.axes[channel_axis]] if along_channels else self.x.axes
        if operand.ndim == len(wanted):  # Any other is about to be refused for its shape.
            # One row serves all rows, and a mask's one column all columns. No statistic's does.
            spreads = [not along_channels, name == "mask"]
            order = [
                slice(None) if len(own) == 1 and spread else positions(own, labels, name)
                for own, labels, spread in zip(operand.axes, wanted, spreads, strict=False)
            ]
            operand = operand.iloc[tuple(order)]
        return flags(operand) if name == "mask" else numbers(operand, name)

    def target(self, out: Any) -> Any:
        if out is not None:
            raise TypeError("out cannot be used with pandas: assign the result instead")

    def restore(self, result: Any, out: Any) -> Any:
        if self.x.ndim == 1:
            return pandas.Series(result, self.x.index, name=self.x.name, copy=False)
        return pandas.DataFrame(result, self.x.index, self.x.columns, copy=False)


def by_position(table: Any, name: str) -> Any:
    """The array that NumPy would make of it, numeric categories included, but with NaN for NA."""
    if name == "mask":
        return flags(table)
    is_categorical = any(isinstance(each, pandas.CategoricalDtype) for each in dtypes_of(table))
    if is_categorical and (array := numpy.asarray(table)).dtype.kind in "biuf":
        return array
    return numbers(table, name)


def dtypes_of(table: Any) -> list[Any]:
    return list(table.dtypes) if table.ndim == 2 else [table.dtype]


def flags(mask: Any) -> Any:
    """NA is false."""
    if others := [dtype for dtype in dtypes_of(mask) if dtype.kind not in "biu"]:
        raise TypeError(f"mask is {others[0]}, but must be bool or integer, true where x is valid")
    return mask.to_numpy(bool, na_value=False)


def numbers(table: Any, name: str) -> Any:
    """One array, with NaN for NA. It is a view where the columns lie in one block."""
    dtypes = dtypes_of(table)
    distinct = set(dtypes)
    if others := {dtype for dtype in distinct if dtype.kind not in "biuf"}:
        at = min(map(dtypes.index, others))
        place = f"column {table.columns[at]!r} of {name}" if table.ndim == 2 else name
        hint = ": select the others, as with select_dtypes('number')" if table.ndim == 2 else ""
        raise TypeError(f"{place} is {dtypes[at]}, but must hold real numbers{hint}")
    if len(distinct) == 1 and isinstance(dtypes[0], numpy.dtype):
        return table.to_numpy()
    stored = [getattr(each, "numpy_dtype", getattr(each, "subtype", each)) for each in distinct]
    return table.to_numpy(numpy.result_type(numpy.float32, *stored), na_value=numpy.nan)
