"""Work on small arrays, such as statistics, in the library and on the device of a call's x."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

from fastnorm import _checks
from fastnorm._arrays.base import CPU, Library, Shape
from fastnorm._arrays.views import Operands
from fastnorm._codes import DType


class Arithmetic(Operands):
    def __init__(self, x: object, name: str) -> None:
        super().__init__(x, name)
        self.library = self.x.library

    def active(self) -> AbstractContextManager[Any]:
        """The context for any operation on the arrays."""
        return self.library.activate(self.x.device)

    def filled(
        self, shape: Shape, values: Any, dtype: DType, library: Library | None = None
    ) -> Any:
        """A new array in C order."""
        strides = tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))
        library = library or self.library
        with self.active():
            obj = library.empty(shape, strides, dtype, self.x.device)
            obj[...] = library.widened(values) if dtype == DType.FLOAT64 else values
        return obj

    def small(self, obj: object, name: str, shape: Shape, dtype: DType = DType.FLOAT64) -> Any:
        """An input's values in x's library. It may be the input itself, so only read it."""
        array = self.accept(obj, name, shape)
        ready = array.native and array.dtype == dtype and array.pointer % array.itemsize == 0
        if ready and array.library is self.library:
            return array.obj
        copy = self.filled(shape, array.obj, dtype, array.library)
        with self.active():
            return copy if array.library is self.library else self.library.xp.from_dlpack(copy)

    def counts(self, obj: object, name: str, shape: Shape) -> Any:
        """As `small`, but integers are int64. One number may stand for them all."""
        if isinstance(obj, Real):
            count = _checks.count(obj, name)
            return self.filled(shape, count, DType.INT64 if type(count) is int else DType.FLOAT64)
        array = self.accept(obj, name, shape, ())
        dtype = DType.FLOAT64 if array.dtype <= DType.FLOAT64 else DType.INT64
        counts = self.small(array, name, array.shape, dtype)
        if array.device == CPU:  # To look at a GPU's values would be to wait for it.
            is_right = counts >= 0 if dtype == DType.INT64 else (counts >= 0) & (counts < math.inf)
            if not is_right.all():
                _checks.count(array.obj[~is_right][0].item(), name)
        return counts if array.shape == shape else self.filled(shape, counts, dtype)
