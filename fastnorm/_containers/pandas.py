"""pandas Series and DataFrames."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import numpy
import pandas

from fastnorm import _checks
from fastnorm._containers.base import COLUMNS, ROWS, Axis, Container
from fastnorm._containers.index_keys import IndexKeys
from fastnorm._containers.tables import Table

# The name of statistics with one entry for each row, whose labels may be the columns' too. A note
# in `attrs` would spread to every table that they are subtracted from.
BY_ROW = "by row"


class Pandas(Table):
    key_kind = IndexKeys

    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.obj, self.name, index = obj, name, obj.index
        names: Any = [obj.name] if obj.ndim == 1 else obj.columns
        by_row = len(names) == 1 and str(names[0]) == BY_ROW
        if obj.ndim == 1:
            self.axes = (Axis(index.name, ROWS if by_row else None, index),)
        else:
            self.axes = (
                Axis(index.name, ROWS, index, len(index) == 1 and not by_row),
                Axis(names.name, COLUMNS, names, len(names) == 1 and (is_mask or by_row)),
            )
        dtypes = obj.dtypes.tolist() if obj.ndim == 2 else [obj.dtype]
        self.values = self._flags(dtypes) if is_mask else self._numbers(dtypes)

    def _flags(self, dtypes: list[Any]) -> Any:
        """NA is false."""
        for dtype in set(dtypes):
            _checks.mask(_stored_type(dtype) if dtype.kind in "biuf" else "not numeric", (), ())
        return self.obj.to_numpy(bool, na_value=False)

    def _numbers(self, dtypes: list[Any]) -> Any:
        """One array, with NaN for NA. It is a view where the columns lie in one block."""
        table, distinct = self.obj, set(dtypes)
        if any(dtype.kind not in "biuf" for dtype in distinct):
            self.values = self._converted(dtypes)
        elif len(distinct) == 1 and isinstance(dtypes[0], numpy.dtype):
            return table.to_numpy()
        else:
            widest = numpy.result_type(numpy.float32, *map(_stored_type, distinct))
            self.values = table.to_numpy(widest, na_value=numpy.nan)
        if any(map(_is_wide, distinct)):
            self.note_rounding(partial(_wholes, table))
        return self.values

    def _converted(self, dtypes: list[Any]) -> Any:
        """Column by column, for times and decimals."""
        values = numpy.empty((len(self.obj), len(dtypes)), order="F")
        for at, column in enumerate(_columns(self.obj)):
            place = f"column {column.name!r} of {self.name}" if self.obj.ndim == 2 else self.name
            if column.dtype.kind in "mM":
                values[:, at] = numpy.where(column.isna(), numpy.nan, _ticks(column))
                if self.unit is None:
                    self.note_times(column.dtype, len(set(dtypes)) == 1, place)
            elif column.dtype.kind in "biuf" or _holds_decimals(column):
                values[:, at] = column.to_numpy(numpy.float64, na_value=numpy.nan)
            else:
                advice = "convert it with astype(float)"
                if self.obj.ndim == 2:
                    advice += ", or leave it out with select_dtypes('number')"
                self.refuse_type(column.dtype, place, advice)
        return values.reshape(self.obj.shape)

    def restore(self, result: Any, out: Any = None, unit: str | None = None) -> Any:
        x = self.obj
        if x.ndim == 1:
            return pandas.Series(result, x.index, name=x.name, copy=False)
        return pandas.DataFrame(result, x.index, x.columns, copy=False)

    def statistic(self, field: Any, reduced: tuple[int, ...], keepdims: bool) -> Any:
        x = self.obj
        if not reduced:
            return self.restore(field)
        if reduced == (1,):
            column = pandas.Series(field.ravel(), x.index, name=BY_ROW, copy=False)
            return column.to_frame() if keepdims else column
        if keepdims:
            return pandas.DataFrame(field, columns=x.columns, copy=False)
        return pandas.Series(field, x.columns, copy=False)

    @staticmethod
    def column_named(obj: Any, name: Hashable) -> Any:
        if obj.ndim == 2 and name in obj.columns and getattr(obj[name], "ndim", 2) == 1:
            return obj[name]
        is_level = name is not None and name in obj.index.names
        return obj.index.get_level_values(name) if is_level else None

    @staticmethod
    def without(obj: Any, names: list[Hashable]) -> Any:
        return obj.drop(columns=[n for n in names if n in obj.columns]) if obj.ndim == 2 else obj

    @staticmethod
    def rejoined(obj: Any, result: Any) -> Any:
        if obj.ndim == 2:
            for at in numpy.flatnonzero(~obj.columns.isin(result.columns)).tolist():
                result.insert(at, obj.columns[at], obj.iloc[:, at])
            result.columns = obj.columns
        return result

    def keyed(self, field: Any, axis: int, labels: Any, unit: str | None = None) -> Any:
        x = self.obj
        if x.ndim == 1:
            return pandas.Series(field, labels, name=x.name, copy=False)
        index, columns = (x.index, labels) if axis else (labels, x.columns)
        return pandas.DataFrame(field, index, columns, copy=False)

    @classmethod
    def unkeyed(cls, obj: Any, name: str, by: Any) -> tuple[Container, int, Any]:
        own, axis = cls(obj, name), by if obj.ndim == 2 else 0
        labels = obj.axes[axis]
        # A row from `keepdims` serves every key, but one key's row serves no other.
        if not isinstance(labels, pandas.RangeIndex) or labels.name is not None:
            own.axes = tuple(
                a._replace(spreads=a.spreads and at != axis) for at, a in enumerate(own.axes)
            )
        return own, axis, labels


def _stored_type(dtype: Any) -> Any:
    """Of a nullable, Arrow or sparse column."""
    return getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))


def _is_wide(dtype: Any) -> bool:
    return dtype.kind in "mM" or (dtype.kind in "iu" and _stored_type(dtype).itemsize == 8)


def _columns(table: Any) -> Iterator[Any]:
    return iter([table]) if table.ndim == 1 else (column for _, column in table.items())


def _holds_decimals(column: Any) -> bool:
    return bool(pandas.api.types.infer_dtype(column) == "decimal")


def _ticks(times: Any) -> Any:
    kind = pandas.DatetimeIndex if times.dtype.kind == "M" else pandas.TimedeltaIndex
    return kind(times).asi8


def _wholes(table: Any) -> Iterator[tuple[int, Any]]:
    for at, column in enumerate(_columns(table)):
        if column.dtype.kind in "mM":
            yield at, _ticks(column)
        elif _is_wide(column.dtype):
            yield at, column.to_numpy(_stored_type(column.dtype), na_value=0)
