"""What fastnorm needs from a library that owns arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy

from fastnorm._codes import DType

Shape = tuple[int, ...]
CPU = -1  # any other device is a GPU's number


def type_name(dtype: DType) -> str:
    return dtype.name.lower()


class Description(NamedTuple):
    """An array that cannot be read through a C interface."""

    spelling: str  # its type's name
    shape: Shape
    strides: Shape  # in bytes
    pointer: int
    device: int
    plain: bool  # its memory holds its values as they are: not byte-swapped, not negated


class Library(ABC):
    """NumPy, CuPy or torch. Their arrays share reshape, sum, indexing and arithmetic."""

    xp: Any  # for where, sqrt and the types

    @abstractmethod
    def empty(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Any:
        """An uninitialized array with these dense strides, in elements."""

    @abstractmethod
    def address(self, obj: Any) -> int:
        """Of an array that `empty` made."""

    @abstractmethod
    def cast(self, obj: Any, dtype: DType) -> Any:
        """For small arrays. A scalar that arithmetic returned becomes an array again."""

    def widened(self, values: Any) -> Any:
        """For small arrays, on their way to float64: a form in which no digit is lost."""
        return values

    def upload(self, values: Any, device: int) -> Any:
        """A copy on a GPU of a NumPy array."""
        with self.activate(device):
            return self.xp.array(values)

    def download(self, obj: Any) -> Any:
        """As a NumPy array, which shares the memory of one that is on the CPU."""
        return obj

    def reciprocal(self, values: Any) -> Any:
        """For small arrays. It is 0 for 0, as the kernels' rstd is."""
        return self.xp.where(values == 0, 0, 1 / values)

    def rstd(self, var: Any, eps: float) -> Any:
        return self.reciprocal(self.xp.sqrt(var + eps))

    def assign(self, obj: Any, values: Any) -> None:
        """Write wherever a kernel could."""
        obj[...] = values

    def activate(self, device: int) -> AbstractContextManager[Any]:
        """Work on the device and its current stream, as silent about NaN as the kernels are."""
        return numpy.errstate(all="ignore")

    def stream(self, device: int) -> int:
        """The handle of a GPU's current stream."""
        raise NotImplementedError

    def note_write(self, obj: Any) -> None:  # noqa: B027
        """A kernel wrote to one of the caller's arrays."""
