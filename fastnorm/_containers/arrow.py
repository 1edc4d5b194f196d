"""Arrow's tables, record batches and arrays."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy
import pyarrow
from pyarrow import compute

from fastnorm._containers.columnar import Columnar, ColumnKeys
from fastnorm._containers.keys import MISSING, Coded, has_objects, without_gaps

PLAINER = {
    pyarrow.string_view(): pyarrow.large_string(),
    pyarrow.binary_view(): pyarrow.large_binary(),
    pyarrow.float16(): pyarrow.float32(),
}


class ArrowKeys(ColumnKeys):
    def column_of(self, given: Any) -> Any:
        if not isinstance(given, pyarrow.Array | pyarrow.ChunkedArray):
            column = super().column_of(given)
            given = pyarrow.array(without_gaps(column) if has_objects(column) else column)
        column = (
            given if isinstance(given, pyarrow.ChunkedArray) else pyarrow.chunked_array([given])
        )
        if pyarrow.types.is_nested(column.type):
            raise TypeError(f"by is {column.type}, which cannot be a key")
        # Arrow cannot sort a dictionary, take from a view, or add half floats.
        stored = getattr(column.type, "value_type", column.type)
        wanted = PLAINER.get(stored, stored)
        if pyarrow.types.is_dictionary(column.type):
            return pyarrow.chunked_array(
                [each.dictionary.cast(wanted).take(each.indices) for each in column.chunks], wanted
            )
        return column.cast(wanted)

    def codes_of(self, column: Any) -> Coded:
        if pyarrow.types.is_floating(column.type):
            # Arrow tells -0.0 from 0.0, and adding 0 makes them one.
            column = compute.if_else(compute.is_nan(column), None, compute.add(column, 0.0))
        encoded = column.dictionary_encode().combine_chunks()
        codes = encoded.indices.cast(pyarrow.int64()).fill_null(MISSING)
        return codes.to_numpy(), len(encoded.dictionary)


class Arrow(Columnar):
    key_kind = ArrowKeys

    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.is_chunked = isinstance(obj, pyarrow.Table | pyarrow.ChunkedArray)
        if not self.is_chunked:  # Narwhals reads only those.
            obj = (pyarrow.chunked_array if isinstance(obj, pyarrow.Array) else pyarrow.table)(obj)
        super().__init__(obj, name, is_mask)

    @staticmethod
    def column_named(obj: Any, name: Hashable) -> Any:
        return (
            obj.column(name)
            if isinstance(name, str) and name in getattr(obj, "column_names", ())
            else None
        )

    @staticmethod
    def without(obj: Any, names: list[Hashable]) -> Any:
        return obj.select([name for name in obj.column_names if name not in names])

    @staticmethod
    def rejoined(obj: Any, result: Any) -> Any:
        scored = dict(zip(result.column_names, result.columns, strict=True))
        return obj.from_pydict({name: scored.get(name, obj[name]) for name in obj.column_names})

    def beside(self, keys: Any, table: Any) -> Any:
        columns = [column.combine_chunks() for column in keys.columns] + table.columns
        return table.from_arrays(columns, keys.column_names + table.column_names)

    def as_floats(self, frame: Any, is_narrow: bool) -> Any:
        """Narwhals' cast is Arrow's safe one, which refuses to round a large integer."""
        wanted = pyarrow.float32() if is_narrow else pyarrow.float64()
        schema = pyarrow.schema([(name, wanted) for name in self.names])
        return frame.to_native().cast(schema, safe=False)

    def matrix(self, frame: Any) -> Any:
        """Narwhals would interleave the columns, which takes three times as long."""
        return numpy.stack([column.to_numpy() for column in frame.to_native().columns]).T

    def built(self, matrix: Any, names: list[str], with_nulls: list[str], is_column: bool) -> Any:
        source = self.frame.to_native()
        arrays = dict(zip(names, map(pyarrow.array, matrix.T), strict=True))
        for name in with_nulls:
            arrays[name] = compute.if_else(
                source[name].is_null().combine_chunks(), None, arrays[name]
            )
        if is_column:
            return pyarrow.chunked_array(arrays.values()) if self.is_chunked else arrays[names[0]]
        return (pyarrow.table if self.is_chunked else pyarrow.record_batch)(arrays)
