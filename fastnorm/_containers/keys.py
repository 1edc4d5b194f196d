"""Turns the keys of `by` into codes. As it stands, this serves arrays that have no labels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy

from fastnorm import _checks
from fastnorm._arrays import view
from fastnorm._arrays.libraries import library_of
from fastnorm._codes import DType

MISSING = -1  # the code of a missing key
SPARE_CODES = 1 << 24  # how far a plain array's codes may run beyond their own number

Coded = tuple[Any, int]  # the codes, in int64, and a number that they are all below


class Keys:
    """One or more columns of keys, in the library of x."""

    def __init__(self, columns: Sequence[Any], names: Sequence[Hashable]) -> None:
        self.columns, self.names = list(map(self.column_of, columns)), list(names)

    def column_of(self, given: Any) -> Any:
        if isinstance(given, numpy.ndarray):
            return given
        if library_of(given):
            own = view(given, "by")
            is_half = own.dtype < DType.FLOAT32  # NumPy has no bfloat16.
            wide = own.library.cast(given, DType.FLOAT32) if is_half else given
            return own.library.download(wide)
        is_arrows = hasattr(given, "to_pylist")
        if is_arrows and given.null_count:  # NumPy would miss those of a dictionary.
            return Keys.column_of(self, given.to_pylist())
        is_list = isinstance(given, list | tuple)
        if not (is_list and any(isinstance(key, str | bytes | tuple) for key in given)):
            column = numpy.asarray(given)
            if column.dtype.kind != "f" or not (abs(column) >= 2**53).any():
                return column
        # NumPy would make text of a NaN beside text, and round large integers beside a missing one.
        return numpy.fromiter(given.to_pylist() if is_arrows else given, object, len(given))

    def codes_of(self, column: Any) -> Coded:
        return array_codes(column)

    def coded(self) -> Coded:
        """The codes are in no special order, and some may be unused."""
        codes, groups = self.codes_of(self.columns[0])
        for more, its_groups in map(self.codes_of, self.columns[1:]):
            codes, groups = array_codes(codes * its_groups + more, (codes < 0) | (more < 0))
        return codes, groups

    def labelled(self) -> tuple[Any, Any]:
        """Codes, and their labels in order."""
        codes, groups = self.coded()
        rows = numpy.full(groups + 1, MISSING)
        rows[codes] = numpy.arange(len(codes))
        used = numpy.flatnonzero(rows[:-1] != MISSING)
        labels, order = self.in_order(self.labels_at(rows[used]))
        places = numpy.full(groups + 1, MISSING)
        places[used[order]] = numpy.arange(len(used))
        return places[codes], labels

    def labels_at(self, rows: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def in_order(labels: Any) -> tuple[Any, Any]:
        """They sorted, and where each came from."""
        raise NotImplementedError

    @classmethod
    def united(cls, labels: Sequence[Any]) -> Any:
        """Each that any of them has, once and sorted."""
        raise NotImplementedError

    @staticmethod
    def names_of(labels: Any) -> list[Hashable]:
        return list(labels.names)

    @staticmethod
    def to_match(labels: Any) -> Any:
        """As an Axis holds them."""
        return labels


class PlainKeys(Keys):
    """Statistics with no labels have their keys by position."""

    def labelled(self) -> tuple[Any, Any]:
        column = self.columns[0]
        if column.dtype.kind == "f" and numpy.isnan(column).any():  # as nullable integers arrive
            whole = numpy.nan_to_num(column).clip(-(2**62), 2**62)
            if (whole % 1 == 0).all():
                column = numpy.ma.array(whole, numpy.int64, mask=numpy.isnan(column))
        if len(self.columns) > 1 or (column.dtype.kind not in "biu" and len(column)):
            kind = f"holds {column.dtype.name}" if len(self.columns) == 1 else "is several arrays"
            raise TypeError(
                f"by {kind}, but the statistics of a plain array have no labels: pass integer "
                "codes from 0, as from numpy.unique(keys, return_inverse=True), or pass a table"
            )
        known = numpy.ma.filled(column, 0)
        least, most = (int(known.min()), int(known.max())) if len(known) else (0, -1)
        if least < 0 or most >= len(known) + SPARE_CODES:
            raise ValueError(
                f"by holds {least if least < 0 else most}, but a plain array's codes are places "
                f"among the statistics, from 0 to {len(known) + SPARE_CODES - 1}"
            )
        return with_missing(known, numpy.ma.getmask(column)), range(most + 1)


def array_codes(column: Any, is_missing: Any = numpy.False_) -> Coded:
    if numpy.ma.isMaskedArray(column):
        column, is_missing = column.data, numpy.ma.getmask(column)
    if column.dtype.kind in "OT":
        codes, groups = _object_codes(column.tolist())
    elif coded := offset_codes(column):
        codes, groups = coded
    else:
        is_missing = is_missing | (column != column)
        distinct, codes = numpy.unique(column, return_inverse=True)
        groups = len(distinct)
    return with_missing(codes, is_missing), groups


def offset_codes(column: Any) -> Coded | None:
    """Integers that lie close together need no search."""
    if column.dtype.kind not in "biu" or not len(column):
        return None
    least, most = int(column.min()), int(column.max())
    if most - least > len(column) // 2:
        return None
    if 0 <= least <= most - least:
        return numpy.ascontiguousarray(column, numpy.int64), most + 1
    return numpy.subtract(
        column, column.min(), dtype=numpy.int64, casting="unsafe"
    ), most - least + 1


def _object_codes(keys: list[Any]) -> Coded:
    try:
        distinct = dict.fromkeys(keys, MISSING)
    except TypeError as error:
        raise TypeError(f"by holds something that cannot be a key: {error}") from None
    known = list(filter(_is_known, distinct))
    distinct.update(zip(known, range(len(known)), strict=True))
    return numpy.fromiter(map(distinct.__getitem__, keys), numpy.int64, len(keys)), len(known)


def _is_known(key: Any) -> bool:
    """pandas' NA is neither equal to itself nor not."""
    return key is not None and isinstance(key == key, _checks.BOOLEAN) and bool(key == key)


def has_objects(column: Any) -> bool:
    return column.dtype.kind in "OT" or numpy.ma.isMaskedArray(column)


def without_gaps(column: Any) -> list[Any]:
    """With None for each kind of missing key."""
    return [key if _is_known(key) else None for key in column.tolist()]


def with_missing(codes: Any, is_missing: Any) -> Any:
    codes = numpy.ascontiguousarray(codes, numpy.int64)
    return numpy.where(is_missing, MISSING, codes) if is_missing.any() else codes
