"""polars DataFrames and Series."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy
import polars

from fastnorm._containers.columnar import Columnar, ColumnKeys
from fastnorm._containers.keys import Coded, has_objects, offset_codes, with_missing, without_gaps


class PolarsKeys(ColumnKeys):
    def column_of(self, given: Any) -> Any:
        if isinstance(given, polars.Series):
            return given
        column = super().column_of(given)
        return polars.Series(without_gaps(column) if has_objects(column) else column)

    def codes_of(self, column: Any) -> Coded:
        if column.dtype.is_nested() or column.dtype == polars.Object:
            raise TypeError(f"by is {column.dtype}, which cannot be a key")
        column = column.fill_nan(None) if column.dtype.is_float() else column
        numbers = column.cast(polars.Categorical) if column.dtype == polars.String else column
        numbers = numbers.to_physical()
        is_missing = column.is_null().to_numpy() if column.has_nulls() else numpy.False_
        is_whole = numbers.dtype.is_integer() and "128" not in str(numbers.dtype)
        coded = is_whole and offset_codes(numbers.fill_null(strategy="min").fill_null(0).to_numpy())
        if not coded:
            ranks = numbers.rank("dense").fill_null(0).to_numpy()
            coded = ranks, int(ranks.max(initial=0)) + 1
        return with_missing(coded[0], is_missing), coded[1]


class Polars(Columnar):
    key_kind = PolarsKeys

    @staticmethod
    def column_named(obj: Any, name: Hashable) -> Any:
        return (
            obj.get_column(name)
            if isinstance(name, str) and name in getattr(obj, "columns", ())
            else None
        )

    @staticmethod
    def without(obj: Any, names: list[Hashable]) -> Any:
        return polars.DataFrame([column for column in obj if column.name not in names])

    @staticmethod
    def rejoined(obj: Any, result: Any) -> Any:
        return obj.with_columns(result.get_columns())

    def beside(self, keys: Any, table: Any) -> Any:
        return keys.hstack(table)

    def built(self, matrix: Any, names: list[str], with_nulls: list[str], is_column: bool) -> Any:
        source = self.frame.to_native()
        frame = polars.DataFrame(dict(zip(names, matrix.T, strict=True)))
        frame = frame.with_columns(
            polars.when(source[name].is_not_null()).then(frame[name]).alias(name)
            for name in with_nulls
        )
        return frame.to_series() if is_column else frame
