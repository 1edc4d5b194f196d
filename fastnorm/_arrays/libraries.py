"""Which library an argument belongs to. What belongs to none becomes NumPy's, or CuPy's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sized
from typing import Any

import numpy

from fastnorm._arrays.base import Library
from fastnorm._arrays.ndarrays import CuPy, NumPy, import_cupy
from fastnorm._arrays.nesting import contents

NUMPY = NumPy(numpy)
LIBRARIES: dict[type, Library] = {numpy.ndarray: NUMPY}
DLPACK_ON_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged
# The methods by which SciPy, NiBabel and pandas objects give their numbers.
WAYS_OUT = {"toarray": "()", "get_fdata": "()", "select_dtypes": '("number").astype(float)'}


def library_of(obj: object) -> Library | None:
    for kind, library in list(LIBRARIES.items()):
        if isinstance(obj, kind):
            return library
    if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
        from fastnorm._arrays.tensors import Torch

        return LIBRARIES.setdefault(torch.Tensor, Torch())
    if (cupy := sys.modules.get("cupy")) and isinstance(obj, cupy.ndarray):
        return LIBRARIES.setdefault(cupy.ndarray, CuPy(cupy))
    return None


def adopt(obj: Any, name: str, check: Callable[[Any, str], object]) -> Any:
    """A NumPy or CuPy array of what is neither, nor a tensor. `check` sees the arrays inside it."""
    kind = type(obj).__name__
    if obj is None:
        raise TypeError(f"{name} is None, but must be an array")
    if type(obj).__module__.startswith("torch.fx"):
        raise TypeError(f"{name} is a {kind} of a symbolic trace: use fastnorm.torch")
    for item in contents(obj, name):
        refuse_extras(item, name)
        if library_of(item) not in (None, NUMPY):
            check(item, name)
    try:
        array = converted(obj)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is a {kind} that cannot be read as an array: {error}") from error
    if array.dtype.kind in "OSUT":
        ways = [f"{name}.{way}{rest}" for way, rest in WAYS_OUT.items() if hasattr(obj, way)]
        raise TypeError(
            f"{name} is a {kind}, which NumPy reads as {array.dtype.name}, not as numbers: "
            f"pass {ways[0] if ways else 'a NumPy, CuPy or torch array of numbers'}"
        )
    return array


def converted(obj: Any) -> Any:
    if hasattr(obj, "__dlpack_device__") and obj.__dlpack_device__()[0] in DLPACK_ON_CUDA:
        return import_cupy().from_dlpack(obj)
    if hasattr(obj, "__cuda_array_interface__"):
        return import_cupy().asarray(obj)
    # __array__ comes first, as NumPy's DLPack has no bfloat16.
    if hasattr(obj, "__dlpack__") and not hasattr(obj, "__array__"):
        return numpy.from_dlpack(obj)
    return numpy.asanyarray(obj)


def quantity_unit(obj: object) -> str | None:
    """A text or a table's column may go by these names too, and does not make a quantity."""
    unit = getattr(obj, "unit", getattr(obj, "units", None))
    is_plain = unit is None or isinstance(unit, Sized) or str(unit) in ("", "dimensionless")
    return None if is_plain else str(unit)


def refuse_extras(obj: object, name: str) -> None:
    """What would be lost if only the numbers were read."""
    refuse_mask(obj, name)
    if unit := quantity_unit(obj):
        raise TypeError(
            f"{name} is in {unit}, a unit that would be ignored: "
            "pass plain numbers, in a unit of your choice"
        )


def refuse_mask(obj: object, name: str) -> None:
    mask = getattr(obj, "mask", None)
    is_mask = isinstance(mask, numpy.ndarray | numpy.bool_)
    ma = sys.modules.get("numpy.ma")  # NumPy imports it only when asked.
    if (ma and isinstance(obj, ma.MaskedArray)) or (is_mask and numpy.any(mask)):
        raise TypeError(
            f"{name} has a mask of its own, as in numpy.ma, which would be ignored: pass "
            f"{name}.data, and mask=~numpy.ma.getmaskarray({name}) where it is taken"
        )
