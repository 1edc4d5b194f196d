"""Applies known statistics to a plain array, reading and writing it where it lies."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

from fastnorm._arrays import CPU, Arithmetic, Shape, View, view
from fastnorm._arrays.libraries import NUMPY
from fastnorm._arrays.views import share_elements
from fastnorm._codes import DType
from fastnorm._data import cpu
from fastnorm._data.options import Rescaling
from fastnorm._gpu.walk import Dimension, joined



def rescale(x: Any, mean: Any, std: Any, options: Rescaling, out: Any = None) -> Any:
    """`mean` and `std` have x's rank."""
    arrays = Arithmetic(x, "x")
    source, library = arrays.x, arrays.library
    shape, dtype = source.shape, source.float_type if options.dtype is None else options.dtype
    target = None if out is None else arrays.accept_target(out, "out", shape, dtype)
    centre = _factors(source, mean, "mean", lambda mean: mean + 0.0)
    scale = _factors(source, std, "std", divisor if options.inverse else _reciprocal)

    y = target
    if y is None or not y.native or not _is_aligned(y):
        strides = _dense_strides(shape, source.strides, options.order)
        y = view((target or source).library.empty(shape, strides, dtype, source.device), "y")
    if not _is_readable(source) or (target and _clobbers(y, source)):
        source = view(arrays.filled(shape, source.obj, source.float_type), "a copy")

    if 0 not in shape:
        operands = source, y, centre, scale
        loops = _loops(shape, *[(each.shape, each.strides) for each in operands])
        if source.device == CPU:
            cpu.rescale(loops, operands, options.inverse)
        else:
            with library.activate(source.device):
                import_module("fastnorm._gpu.rescale").run(loops, operands, options.inverse)
    if target is None:
        return y.obj
    if y is not target:
        with arrays.active():
            target.library.assign(target.obj, y.obj)
    target.library.note_write(target.obj)
    return out


def divisor(std: Any) -> Any:
    if (std < 0).any().item():
        raise ValueError("std must not be negative")
    return std + (std == 0)


def _reciprocal(std: Any) -> Any:
    return 1 / divisor(std)


def _factors(x: View, statistic: Any, name: str, formula: Callable[[Any], Any]) -> View:
    """A new float64 array on x's device, so one that no result can overlap."""
    array = view(statistic, name)
    library, device = array.library, array.device
    if device not in (CPU, x.device):
        raise ValueError(f"{name} is on GPU {device}, but must be on the CPU or on x's device")
    with library.activate(device):
        values = library.cast(formula(library.cast(array.obj, DType.FLOAT64)), DType.FLOAT64)
    return view(values if device == x.device else x.library.upload(values, x.device), name)


def _is_aligned(array: View) -> bool:
    """As well as its device requires."""
    return array.device == CPU or math.gcd(array.pointer, *array.strides) % array.itemsize == 0


def _is_readable(x: View) -> bool:
    if x.device != CPU:
        return x.native and x.dtype != DType.INT64 and _is_aligned(x)
    if x.spelling in cpu.EXTRA_TYPES:
        return bool(x.obj.dtype.isnative if x.library is NUMPY else not x.obj.is_neg())
    return x.native


def _clobbers(y: View, x: View) -> bool:
    """The kernels may replace a value with its own result, but not with another's."""
    in_place = (y.pointer, y.strides, y.itemsize) == (x.pointer, x.strides, x.itemsize)
    return not in_place and share_elements(x, y)


@lru_cache(maxsize=256)
def _dense_strides(shape: Shape, like: Shape, order: str) -> Shape:
    """In elements. A broadcast has no order of its own to keep."""
    axes = list(range(len(shape)))  # outermost first
    if order == "F":
        axes.reverse()
    elif order == "K" and all(like[axis] or shape[axis] == 1 for axis in axes):
        axes.sort(key=lambda axis: (-abs(like[axis]), shape[axis] == 1))
    inside = [axes[axes.index(axis) + 1 :] for axis in range(len(shape))]
    return tuple(math.prod(shape[axis] or 1 for axis in others) for others in inside)


@lru_cache(maxsize=256)
def _loops(shape: Shape, *layouts: tuple[Shape, Shape]) -> tuple[Dimension, ...]:
    """Innermost in y first, with the strides of x, y, mean and scale."""
    loops = [
        Dimension(size, tuple(strides[axis] * (sizes[axis] > 1) for sizes, strides in layouts))
        for axis, size in enumerate(shape)
    ]
    loops.sort(key=lambda loop: abs(loop.strides[1]))
    return tuple(joined(loops) or [Dimension(1, (0, 0, 0, 0))])
