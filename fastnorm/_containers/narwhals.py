"""polars and Arrow tables and columns, through Narwhals."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy

from fastnorm import _checks
from fastnorm._containers.base import COLUMNS, ROWS, Axis, Sample, with_valid
from fastnorm._containers.tables import Table

try:
    import narwhals.stable.v2 as nw
except ImportError as error:
    raise ImportError(
        "polars and Arrow are read through Narwhals: install fastnorm's extra `polars` or `arrow`"
    ) from error

NARROW = {nw.Boolean, nw.Int8, nw.UInt8, nw.Int16, nw.UInt16, nw.Float32}  # float32 holds them
WIDE = {nw.Int64, nw.UInt64}


class Columnar(Table):
    """`values` has NaN for null."""

    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.obj, self.name = obj, name
        source = nw.from_native(obj, eager_only=True, allow_series=True)
        self.is_column = isinstance(source, nw.Series)
        self.frame = source.to_frame() if self.is_column else source
        schema = self.frame.schema
        self.names = schema.names()
        self.axes = (Axis(role=ROWS, spreads=len(source) == 1),)
        if not self.is_column:
            self.axes += (Axis(None, COLUMNS, self.names, is_mask and len(self.names) == 1),)
        nulls = self.frame.null_count().row(0) if self.names else ()
        self.with_nulls = [column for column, some in zip(self.names, nulls, strict=True) if some]
        if is_mask:
            self._read_flags(schema)
        else:
            self._read_numbers(schema)

    def _read_flags(self, schema: Any) -> None:
        """Null is false."""
        for dtype in set(schema.dtypes()):
            _checks.mask(dtype, (), ())
        self.values = self._array(self.frame.select(nw.all().cast(nw.Boolean).fill_null(False)))

    def _read_numbers(self, schema: Any) -> None:
        distinct, frame = set(schema.dtypes()), self.frame
        kinds = {dtype.base_type() for dtype in distinct}
        if not all(map(_is_number, distinct)):
            frame = self._with_ticks(schema, len(distinct) == 1)
        float_type = nw.Float32 if kinds <= NARROW else nw.Float64
        self.floats = frame if kinds <= {float_type} else _as_floats(frame, float_type)
        filled = (
            self.floats.select(nw.all().fill_null(math.nan)) if self.with_nulls else self.floats
        )
        self.values = self._array(filled)
        if kinds & WIDE or self.unit:
            self.note_rounding(partial(_wholes, frame))

    def _with_ticks(self, schema: Any, is_one_type: bool) -> Any:
        """Times become whole numbers of their own unit. Any other type may hold only nulls."""
        ticks = []
        for column, dtype in schema.items():
            place = self.name if self.is_column else f"column {column!r} of {self.name}"
            if dtype.is_temporal():
                whole = nw.col(column).cast(nw.Int32) if dtype == nw.Date else nw.col(column)
                ticks.append(whole.cast(nw.Int64))
                if self.unit is None:
                    self.note_times(dtype, is_one_type, place)
            elif not _is_number(dtype) and self.frame[column].null_count() < len(self.frame):
                self.refuse_type(dtype, place, "cast it, or select the other columns")
        return self.frame.with_columns(ticks)

    def _array(self, frame: Any) -> Any:
        if self.is_column or not frame.implementation.is_pyarrow():
            return frame[:, 0].to_numpy() if self.is_column else frame.to_numpy()
        # Narwhals would interleave Arrow's columns, which takes three times as long.
        columns = [column.to_numpy() for column in frame.iter_columns()]
        return numpy.stack(columns).T if columns else numpy.empty(frame.shape)

    def sample(self, mask: Any, nan_policy: str) -> Sample:
        """Unless x holds NaN as well, to omit NaN is to leave out just the nulls."""
        if self.with_nulls and nan_policy != "omit":
            if any(self.floats.select(nw.all().is_nan().any()).row(0)):
                mask = with_valid(mask, self._array(self.frame.select(~nw.all().is_null())))
            else:
                nan_policy = "omit"
        return super().sample(mask, nan_policy)

    def restore(self, result: Any, out: Any = None, unit: str | None = None) -> Any:
        frame = self._frame_of(result.reshape(self.frame.shape))
        frame = frame.with_columns(
            nw.when(~self.frame[column].is_null()).then(nw.col(column)).alias(column)
            for column in self.with_nulls
        )
        return self._native(frame[:, 0] if self.is_column else frame)

    def statistic(self, field: Any, reduced: tuple[int, ...], keepdims: bool) -> Any:
        if reduced == (1,):
            column = nw.new_series("", field.ravel(), backend=self.frame.implementation)
            return self._native(column)
        frame = self._frame_of(field.reshape(1 if reduced else len(field), len(self.names)))
        return self._native(frame[:, 0] if self.is_column else frame)

    def _frame_of(self, array: Any) -> Any:
        columns = dict(zip(self.names, array.T, strict=True))
        return nw.from_dict(columns, backend=self.frame.implementation)

    def _native(self, result: Any) -> Any:
        return result.to_native()


class ArrowChunk(Columnar):
    """A RecordBatch or an Array, which Narwhals reads only as one chunk of a table or a column."""

    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        pyarrow = sys.modules["pyarrow"]
        is_array = isinstance(obj, pyarrow.Array)
        super().__init__((pyarrow.chunked_array if is_array else pyarrow.table)(obj), name, is_mask)

    def _native(self, result: Any) -> Any:
        if isinstance(result, nw.Series):
            return result.to_native().combine_chunks()
        columns = [column.combine_chunks() for column in result.to_native().columns]
        return sys.modules["pyarrow"].record_batch(columns, names=result.columns)


def _is_number(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype == nw.Boolean)


def _as_floats(frame: Any, float_type: Any) -> Any:
    if not frame.implementation.is_pyarrow():
        return frame.select(nw.all().cast(float_type))
    # Narwhals' cast is Arrow's safe one, which refuses to round a large integer.
    pyarrow, table = sys.modules["pyarrow"], frame.to_native()
    wanted = pyarrow.float32() if float_type == nw.Float32 else pyarrow.float64()
    schema = pyarrow.schema([(column, wanted) for column in table.column_names])
    return nw.from_native(table.cast(schema, safe=False))


def _wholes(frame: Any) -> Iterator[tuple[int, Any]]:
    for at, column in enumerate(frame.iter_columns()):
        if column.dtype.base_type() in WIDE:
            yield at, column.fill_null(0).to_numpy()
