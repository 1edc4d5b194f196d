"""What pandas, polars and Arrow share: columns of several types become one array."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy

from fastnorm._arrays.rounding import remainder_of
from fastnorm._containers.base import Container


class Table(Container):
    """A table, or one column."""

    is_labelled = is_table = True

    def target(self, out: Any) -> Any:
        if out is not None:
            raise TypeError("out cannot be used with a table or a column: assign the result")

    def statistics(self, fields: list[Any], reduced: tuple[int, ...], keepdims: bool) -> list[Any]:
        if len(reduced) == len(self.axes):
            return fields
        return [self.statistic(field, reduced, keepdims) for field in fields]

    def statistic(self, field: Any, reduced: tuple[int, ...], keepdims: bool) -> Any:
        raise NotImplementedError

    def refuse_type(self, dtype: object, place: str, advice: str) -> NoReturn:
        raise TypeError(f"{place} is {dtype}, but must hold numbers or times: {advice}")

    def note_times(self, time_type: object, is_only_type: bool, place: str) -> None:
        self.unit = f"{time_type}, in {place}" if place != self.name else str(time_type)
        self.mixes_units = not is_only_type

    def note_rounding(self, wholes: Callable[[], Iterable[tuple[int, Any]]]) -> None:
        """`wholes` gives the place and the values of each column of 64-bit integers or times."""
        values = self.values  # Not through self: a cycle would keep them in memory.

        def remainder() -> Any:
            lost = numpy.zeros_like(values, numpy.float64)
            for at, column in wholes():
                (lost if lost.ndim == 1 else lost[:, at])[:] = remainder_of(column)
            return lost

        self.remainder = remainder
