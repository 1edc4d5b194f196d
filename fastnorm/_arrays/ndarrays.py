"""NumPy and CuPy arrays."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy

from fastnorm._arrays import outputs
from fastnorm._arrays.base import Library, Shape, type_name
from fastnorm._codes import DType

CUDA_ADVICE = "install fastnorm's extra `cuda12` or `cuda13`, whichever matches the driver"


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(f"arrays on a GPU need CuPy: {CUDA_ADVICE}") from error
    return cupy


@cache
def numpy_type(dtype: int) -> numpy.dtype[Any]:
    if dtype == DType.BFLOAT16:
        import ml_dtypes

        bfloat16: numpy.dtype[Any] = numpy.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return numpy.dtype(type_name(DType(dtype)))


@cache
def spell(dtype: numpy.dtype[Any]) -> str:
    """NumPy takes microseconds to work out a name."""
    return dtype.name


class NdArrays(Library):
    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def cast(self, obj: Any, dtype: DType) -> Any:
        return self.xp.asarray(obj, numpy_type(dtype))


class NumPy(NdArrays):
    def empty(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Any:
        return outputs.empty(shape, strides, numpy_type(dtype))

    def address(self, obj: Any) -> int:
        return int(obj.ctypes.data)


class CuPy(NdArrays):
    def empty(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Any:
        element = numpy_type(dtype)
        with self.activate(device):
            return self.xp.ndarray(shape, element, None, [s * element.itemsize for s in strides])

    def address(self, obj: Any) -> int:
        return int(obj.data.ptr)

    def download(self, obj: Any) -> Any:
        return obj.get(order="A")

    def widened(self, values: Any) -> Any:
        """CuPy's own conversion flushes float32 subnormals to zero."""
        if not isinstance(values, self.xp.ndarray) or values.dtype != numpy.float32:
            return values
        bits = values.view(numpy.int32)
        digits = bits & 0x7FFFFFFF
        subnormal = self.xp.copysign(digits * 2.0**-149, bits)
        return self.xp.where(digits < 2**23, subnormal, values)

    def activate(self, device: int) -> AbstractContextManager[Any]:
        cuda = self.xp.cuda
        return nullcontext() if cuda.runtime.getDevice() == device else cuda.Device(device)

    def stream(self, device: int) -> int:
        handle: int = self.xp.cuda.get_current_stream(device).ptr
        return handle
