"""pandas Series and DataFrames."""

from __future__ import annotations

from typing import Any

import numpy
import pandas

from fastnorm._data.labels import Labels, positions


class Table(Labels):
    def __init__(self, x: Any) -> None:
        self.x, self.values = x, numbers(x, "x")

    def matched(self, operand: Any, name: str, channel_axis: int | None = None) -> Any:
        if not isinstance(operand, pandas.Series | pandas.DataFrame):
            return operand
        wanted = (
            self.x.axes if channel_axis is None or operand.ndim > 1 else [self.x.axes[channel_axis]]
        )
        if operand.ndim == len(wanted):  # Any other is about to be refused for its shape.
            order = [
                slice(None) if len(own) == 1 else positions(own, labels, name)
                for own, labels in zip(operand.axes, wanted, strict=True)
            ]
            operand = operand.iloc[tuple(order)]
        values = numbers(operand, name)
        return values > 0 if name == "mask" else values  # NA is false

    def target(self, out: Any) -> Any:
        if out is not None:
            raise TypeError("out cannot be used with pandas: assign the result instead")

    def restore(self, result: Any, out: Any) -> Any:
        if self.x.ndim == 1:
            return pandas.Series(result, self.x.index, name=self.x.name, copy=False)
        return pandas.DataFrame(result, self.x.index, self.x.columns, copy=False)


def numbers(table: Any, name: str) -> Any:
    """One array, with NaN for NA. It is a view where the columns lie in one block."""
    dtypes = table.dtypes.tolist() if table.ndim == 2 else [table.dtype]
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
