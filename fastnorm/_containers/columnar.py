"""Tables and columns with nulls of their own, which are read through Narwhals.

Each library's file builds its results, since an expression of Narwhals' takes 0.5 ms a column.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy

from fastnorm import _checks
from fastnorm._containers.base import COLUMNS, ROWS, Axis, Container, Sample, with_valid
from fastnorm._containers.keys import Keys
from fastnorm._containers.tables import Table

try:
    import narwhals.stable.v2 as nw
except ImportError as error:
    raise ImportError(
        "polars and Arrow are read through Narwhals: install fastnorm's extra `polars` or `arrow`"
    ) from error

NARROW = {nw.Boolean, nw.Int8, nw.UInt8, nw.Int16, nw.UInt16, nw.Float32}  # float32 holds them
WIDE = {nw.Int64, nw.UInt64}


class ColumnKeys(Keys):
    """Their labels are a Narwhals frame, with a column for each of theirs."""

    def labels_at(self, rows: Any) -> Any:
        columns = [nw.from_native(column, series_only=True)[rows] for column in self.columns]
        named = {str(name): column for name, column in zip(self.names, columns, strict=True)}
        return nw.from_dict(named, backend=columns[0].implementation)

    @staticmethod
    def in_order(labels: Any) -> tuple[Any, Any]:
        place = nw.generate_temporary_column_name(8, labels.columns)
        ordered = labels.with_row_index(place).sort(labels.columns)
        return ordered.drop(place), ordered[place].to_numpy()

    @classmethod
    def united(cls, labels: Sequence[Any]) -> Any:
        if any(each.schema != labels[0].schema for each in labels):
            raise ValueError(f"the parts' keys differ in type: {[dict(e.schema) for e in labels]}")
        return cls.in_order(nw.concat(labels).unique())[0]

    @staticmethod
    def names_of(labels: Any) -> list[Hashable]:
        return list(labels.columns)

    @staticmethod
    def to_match(labels: Any) -> Any:
        return labels.rows() if len(labels.columns) > 1 else labels[:, 0].to_list()


class Columnar(Table):
    """`values` has NaN for null."""

    key_kind = ColumnKeys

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
        self.floats = frame
        if kinds not in ({nw.Float32}, {nw.Float64}):
            self.floats = nw.from_native(self.as_floats(frame, kinds <= NARROW))
        filled = (
            self.floats.select(nw.all().fill_null(math.nan)) if self.with_nulls else self.floats
        )
        self.values = self._array(filled)
        self.holds_integers = all(dtype.is_integer() for dtype in distinct) and not self.with_nulls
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
                self.refuse_type(dtype, place, "cast it to Float64, or leave it out")
        return self.frame.with_columns(ticks)

    def _array(self, frame: Any) -> Any:
        if not self.names:
            return numpy.empty(frame.shape)
        return frame[:, 0].to_numpy() if self.is_column else self.matrix(frame)

    def sample(self, mask: Any, nan_policy: str) -> Sample:
        """Unless x holds NaN as well, to omit NaN is to leave out just the nulls."""
        if self.with_nulls and nan_policy != "omit":
            if any(self.floats.select(nw.all().is_nan().any()).row(0)):
                mask = with_valid(mask, self._array(self.frame.select(~nw.all().is_null())))
            else:
                nan_policy = "omit"
        return super().sample(mask, nan_policy)

    def restore(self, result: Any, out: Any = None, unit: str | None = None) -> Any:
        return self.built(
            result.reshape(self.frame.shape), self.names, self.with_nulls, self.is_column
        )

    def statistic(self, field: Any, reduced: tuple[int, ...], keepdims: bool) -> Any:
        if reduced == (1,):
            return self.built(field.reshape(len(field), 1), [""], [], True)
        shape = (1, len(self.names)) if reduced else self.frame.shape
        return self.built(field.reshape(shape), self.names, [], self.is_column)

    def keys(self, columns: Sequence[Any], names: Sequence[Hashable]) -> Keys:
        """Each gets a name that a column of the statistics can have."""
        own: list[Hashable] = []
        for name in names:
            name = name if name and isinstance(name, str) else "key"
            while name in own or name in self.names:
                name += "_key"
            own.append(name)
        return super().keys(columns, own)

    @classmethod
    def key_place(cls, axis: int, names: Sequence[Hashable]) -> Any:
        return tuple(map(str, names))

    def keyed(self, field: Any, axis: int, labels: Any, unit: str | None = None) -> Any:
        if axis:
            raise TypeError(
                "the keys of a polars or Arrow table's statistics must be those of rows"
            )
        matrix = field.reshape(len(field), len(self.names))
        return self.beside(labels.to_native(), self.built(matrix, self.names, [], False))

    @classmethod
    def unkeyed(cls, obj: Any, name: str, by: Any) -> tuple[Container, int, Any]:
        names = list(by)
        columns = [cls.column_named(obj, each) for each in names]
        if any(column is None for column in columns):
            if len(obj) != 1 or any(column is not None for column in columns):
                raise ValueError(f"{name} lacks the columns of the keys, {names}")
            return cls(obj, name), 0, None
        own, keys = cls(cls.without(obj, names), name), cls.key_kind(columns, names)
        labels = keys.labels_at(numpy.arange(len(obj)))
        own.axes = (Axis(cls.key_dim(names), ROWS, keys.to_match(labels)), *own.axes[1:])
        return own, 0, labels

    def beside(self, keys: Any, table: Any) -> Any:
        """The columns of the first, and then those of the second, as the second's kind."""
        raise NotImplementedError

    def as_floats(self, frame: Any, is_narrow: bool) -> Any:
        return frame.select(nw.all().cast(nw.Float32 if is_narrow else nw.Float64))

    def matrix(self, frame: Any) -> Any:
        """Of columns of one type, with no nulls."""
        return frame.to_numpy()

    def built(self, matrix: Any, names: list[str], with_nulls: list[str], is_column: bool) -> Any:
        """A table, or its one column. Those named in `with_nulls` are null where x's are."""
        raise NotImplementedError


def _is_number(dtype: Any) -> bool:
    """128-bit integers are not, since they could lose all that sets them apart."""
    return dtype == nw.Boolean or (dtype.is_numeric() and dtype not in (nw.Int128, nw.UInt128))


def _wholes(frame: Any) -> Iterator[tuple[int, Any]]:
    for at, column in enumerate(frame.iter_columns()):
        if column.dtype.base_type() in WIDE:
            yield at, column.fill_null(0).to_numpy()
