"""The keys of pandas and xarray. Their labels are an Index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
import pandas

from fastnorm._containers.keys import Coded, Keys, offset_codes
from fastnorm._containers.matching import refuse_rounding

OWN_KINDS = pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray


class IndexKeys(Keys):
    def column_of(self, given: Any) -> Any:
        is_own = isinstance(given, OWN_KINDS) and not isinstance(given, pandas.MultiIndex)
        column = given if is_own else super().column_of(given)
        if isinstance(column, numpy.ndarray) and not column.dtype.isnative:
            column = column.astype(column.dtype.newbyteorder("="))
        return pandas.Series(column, copy=False)

    def codes_of(self, column: Any) -> Coded:
        if isinstance(column.dtype, numpy.dtype) and (coded := offset_codes(column.to_numpy())):
            return coded
        try:
            codes, distinct = pandas.factorize(column)
        except TypeError as error:
            raise TypeError(f"by holds something that cannot be a key: {error}") from None
        return numpy.asarray(codes, numpy.int64), len(distinct)

    def labels_at(self, rows: Any) -> Any:
        levels = [column.iloc[rows].infer_objects() for column in self.columns]
        if len(levels) > 1:
            return pandas.MultiIndex.from_arrays(levels, names=self.names)
        return pandas.Index(levels[0], tupleize_cols=False).rename(self.names[0])

    @staticmethod
    def in_order(labels: Any) -> tuple[Any, Any]:
        try:
            order = labels.argsort()
        except TypeError as error:
            raise TypeError(f"the keys cannot be sorted: {error}") from None
        return labels.take(order), order

    @classmethod
    def united(cls, labels: Sequence[Any]) -> Any:
        names = labels[0].names
        if any(each.nlevels != len(names) or set(each.names) != set(names) for each in labels):
            raise ValueError(f"the parts have different keys: {[list(i.names) for i in labels]}")
        alike = [each if each.names == names else each.reorder_levels(names) for each in labels]
        refuse_rounding(alike, "the parts")
        first, *others = [each for each in alike if len(each)] or alike  # No keys, so no type.
        return cls.in_order(first.append(others).unique())[0]
