"""What every container gives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy

from fastnorm._arrays import view
from fastnorm._arrays.libraries import adopt, library_of, quantity_unit, refuse_mask
from fastnorm._arrays.rounding import WIDE_INTEGERS, remainder_of
from fastnorm._containers.keys import Keys, PlainKeys

ROWS, COLUMNS = "rows", "columns"


# A library that was never imported cannot have made an object.
def is_dataset(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("xarray"), "Dataset", ()))


def _is_dask(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("dask.array"), "Array", ()))


class Axis(NamedTuple):
    name: Hashable = None  # xarray's dim, or the name of a pandas Index
    role: str | None = None  # ROWS or COLUMNS
    labels: Any = None  # a pandas Index, or a list
    spreads: bool = False  # In a mask or a statistic, its one entry serves every position.
    has_keys: bool = False  # The labels are those of `by`, of which a statistic may lack some.


class Groups(NamedTuple):
    """Which key each position along an axis has."""

    axis: int
    codes: Any  # in NumPy's int64, and -1 for a missing key
    groups: int  # All the codes are below this.


class Sample(NamedTuple):
    """A container's numbers, and which of them count."""

    values: Any
    mask: Any = None
    nan_policy: str = "propagate"
    remainder: Callable[[], Any] | None = None  # as in Container
    weights: Any = None  # with the rank of the values
    keys: Groups | None = None

    @property
    def is_uneven(self) -> bool:
        """Not every value along the reduced axes counts once, towards one statistic."""
        return self.weights is not None or self.keys is not None


class Container:
    """As it stands, this serves an argument that has no labels."""

    axes: tuple[Axis, ...] = ()
    is_labelled = False
    is_table = False
    key_kind: type[Keys] = PlainKeys
    holds_integers = False  # though `values` are floats
    is_lazy = False  # `values` is a Dask array.
    # Finds what `values` lost, if they were rounded from 64-bit integers.
    remainder: Callable[[], Any] | None = None
    unit: str | None = None  # of a quantity or a time: no result can be given it
    mixes_units = False  # The columns are not all in that unit.
    stated_unit: str | None = None  # a note beside the numbers, which `restore` can write

    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.obj, self.name = obj, name
        self.values = self.array_in(obj)

    def array_in(self, obj: Any) -> Any:
        """A NumPy, CuPy, torch or Dask array. A unit is noted, and taken off."""
        if type(obj) in (float, int):
            obj = numpy.array(obj)
        if type(obj) is numpy.ndarray and obj.dtype.kind in "biuf":
            return obj
        obj = getattr(obj, "asm8", obj)  # pandas' Timestamp and Timedelta
        self.unit = unit_of(obj)
        obj = getattr(obj, "magnitude", obj)  # pint's
        if self.unit and isinstance(obj, numpy.ndarray):
            refuse_mask(obj, self.name)
            obj = numpy.asarray(obj)
        if _is_dask(obj):
            self.is_lazy = True
            return obj
        # NumPy would make objects of pandas' zoned times, and round its nullable integers.
        dtype: Any = getattr(obj, "dtype", None)
        if getattr(dtype, "tz", None) and hasattr(obj, "to_numpy"):
            obj = obj.to_numpy(dtype.base)
        if str(getattr(dtype, "numpy_dtype", None)) in WIDE_INTEGERS:
            self.remainder = lambda: remainder_of(obj.to_numpy(dtype.numpy_dtype, na_value=0))
        array = obj if library_of(obj) else adopt(obj, self.name, view)
        if not (isinstance(array, numpy.ndarray) and array.dtype.kind in "mM"):
            return view(array, self.name).obj
        ticks = array.astype(numpy.int64)
        self.unit, self.remainder = str(array.dtype), lambda: remainder_of(ticks)
        return numpy.where(numpy.isnat(array), numpy.nan, ticks)

    def sample(self, mask: Any, nan_policy: str) -> Sample:
        """A container that marks its own missing values leaves them out here."""
        return Sample(self.values, mask, nan_policy, self.remainder)

    def filled(self, missing: float) -> Any:
        """The values of a mask or a statistic, with this for any that is missing."""
        return self.values

    def axes_named(self, dim: Any) -> tuple[int, ...]:
        raise TypeError(f"dim is {dim!r}, but only xarray's objects have named axes: pass axis")

    def check_other_labels(self, x: Container) -> None:
        """Refuse what would set this apart from x, but is not among the labels of `axes`."""

    def target(self, out: Any) -> Any:
        """The array in `out` that is to be written."""
        if out is not None and (unit := unit_of(out)):
            raise TypeError(f"out is in {unit}, but the result has no unit: pass a plain array")
        return out

    def restore(self, result: Any, out: Any = None, unit: str | None = None) -> Any:
        """An array of this one's shape, as this kind of container and with its labels."""
        return result

    def statistics(self, fields: list[Any], reduced: tuple[int, ...], keepdims: bool) -> list[Any]:
        """This one's count, mean and variance, with the labels of the axes that were kept."""
        return fields

    @staticmethod
    def column_named(obj: Any, name: Hashable) -> Any:
        """A column, a coordinate or a level of the index. None if there is none."""

    @staticmethod
    def without(obj: Any, names: list[Hashable]) -> Any:
        """It has no columns of those names."""
        raise NotImplementedError

    @staticmethod
    def rejoined(obj: Any, result: Any) -> Any:
        """With the columns of `obj` that it lacks, in their places."""
        raise NotImplementedError

    def keys(self, columns: Sequence[Any], names: Sequence[Hashable]) -> Keys:
        return self.key_kind(columns, names)

    @staticmethod
    def key_dim(names: Sequence[Hashable]) -> Hashable:
        """The name of the keys' axis in a statistic, given those of their columns."""
        return names[0] if len(names) == 1 else None

    @classmethod
    def key_place(cls, axis: int, names: Sequence[Hashable]) -> Any:
        """KeyedMoments' `by`."""
        return axis

    def keyed(self, field: Any, axis: int, labels: Any, unit: str | None = None) -> Any:
        """An array that has an entry for each key along that axis, as this kind of container."""
        return field

    @classmethod
    def unkeyed(cls, obj: Any, name: str, by: Any) -> tuple[Container, int, Any]:
        """It undoes `keyed`: the field, opened with the keys as an axis; that axis; its labels."""
        raise NotImplementedError

    def refuse_unit(self) -> None:
        if self.unit is not None:
            raise TypeError(
                f"{self.name} is in {self.unit}, a unit that the result would lose: "
                "pass plain numbers, in a unit of your choice"
            )


def unit_of(obj: Any) -> str | None:
    """Of an array of times, or of a quantity of astropy, pint or their like."""
    obj = obj._meta if _is_dask(obj) else obj
    if getattr(getattr(obj, "dtype", None), "kind", None) in ("m", "M"):
        return str(obj.dtype)
    return quantity_unit(obj)


def with_valid(mask: Any, valid: Any) -> Any:
    return valid if mask is None else numpy.logical_and(mask, valid)
