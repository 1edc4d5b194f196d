"""Applies known statistics to a plain array, reading and writing it where it lies."""

from __future__ import annotations

import math
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy

from fastnorm._arrays import CPU, Arithmetic, Shape, View, view
from fastnorm._arrays.libraries import NUMPY
from fastnorm._arrays.views import Operands, share_elements
from fastnorm._codes import DType
from fastnorm._data import cpu
from fastnorm._data.options import Rescaling

Loop = tuple[int, Shape]  # a size, and the strides of x, y, mean and scale


def rescale(x: Any, mean: Any, std: Any, options: Rescaling, out: Any = None) -> Any:
    """`mean` and `std` have x's rank."""
    source = view(x, "x")
    shape, dtype = source.shape, source.float_type if options.dtype is None else options.dtype
    target = None if out is None else Operands(source, "x").accept_target(out, "out", shape, dtype)
    centre = _beside(source, _float64_copy(mean, "mean"), "mean")
    scale = _beside(source, scales_of(std, options.inverse), "std")

    y = target
    if y is None or not y.native or not _is_aligned(y):
        strides = _dense_strides(shape, source.strides, options.order)
        y = view((target or source).library.empty(shape, strides, dtype, source.device), "y")
    if not _is_readable(source) or (target and _clobbers(y, source)):
        source = view(
            Arithmetic(source, "x").filled(shape, source.obj, source.float_type), "a copy"
        )

    if 0 not in shape:
        operands = source, y, centre, scale
        loops = _loops(shape, source.strides, y.strides, centre.shape, scale.shape)
        if source.device == CPU:
            cpu.rescale(loops, operands, options.inverse)
        else:
            import_module("fastnorm._gpu.backend").rescale(loops, operands, options.inverse)
    if target is None:
        return y.obj
    if y is not target:
        with source.library.activate(source.device):
            target.library.assign(target.obj, y.obj)
    target.library.note_write(target.obj)
    return out


def scales_of(std: Any, inverse: bool) -> View:
    """What to multiply by, where `std` lies. A std of 0 counts as 1."""
    scales = _float64_copy(std, "std")
    if scales.device == CPU:
        is_valid = cpu.make_scales(scales, inverse)  # NumPy would take 10 us over three values.
    else:
        with scales.library.activate(scales.device):
            is_valid = not (scales.obj < 0).any().item()
            divisor = scales.obj + (scales.obj == 0)
            scales = view(divisor if inverse else 1 / divisor, "std")
    if not is_valid:
        raise ValueError("std must not be negative")
    return scales


def _float64_copy(statistic: Any, name: str) -> View:
    """In C order, and overlapped by no result. On the CPU it is NumPy's."""
    array = view(statistic, name)
    if array.library is NUMPY:
        return view(array.obj.astype(numpy.float64, "C"), name)
    copy = Arithmetic(array, name).filled(array.shape, array.obj, DType.FLOAT64)
    return view(numpy.asarray(copy) if array.device == CPU else copy, name)


def _beside(x: View, array: View, name: str) -> View:
    if array.device == x.device:
        return array
    if array.device != CPU:
        raise ValueError(f"{name} is on GPU {array.device}, but must be on the CPU or with x")
    return view(x.library.upload(array.obj, x.device), name)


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
def _loops(shape: Shape, x: Shape, y: Shape, *statistics: Shape) -> tuple[Loop, ...]:
    """Innermost in y first. From the strides of x and y, and the shapes of mean and scale."""
    loops: list[Loop] = []
    for axis in sorted(range(len(shape)), key=lambda axis: abs(y[axis])):
        steps = [8 * math.prod(own[axis + 1 :]) * (own[axis] > 1) for own in statistics]
        size, strides = shape[axis], (x[axis], y[axis], *steps)
        if loops and strides == tuple(loops[-1][0] * stride for stride in loops[-1][1]):
            loops[-1] = loops[-1][0] * size, loops[-1][1]
        elif size != 1:
            loops.append((size, strides))
    return tuple(loops or [(1, (0, 0, 0, 0))])
