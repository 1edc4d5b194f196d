"""The way to _cpu/kernels/data.pxi, whose kernels take what the five loops of a norm cannot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy

from fastnorm._arrays import Shape, View, view
from fastnorm._codes import DType
from fastnorm._data.options import Axes
from fastnorm._results import Moments

# The codes of rescale.pxi for the types that DType lacks.
EXTRA_TYPES = {name: len(DType) + i for i, name in enumerate(["int32", "uint32", "uint64"])}
PERIOD = 12  # of bytes.pxi
LEAST_BYTES = 1 << 14  # in an image, to repay the adding up of its lanes


def rescale(loops: Sequence[Any], operands: Sequence[View], inverse: bool) -> None:
    x, y, mean, scale = operands
    addresses = x.pointer, y.pointer, mean.pointer, scale.pointer
    x_type = EXTRA_TYPES.get(x.spelling, x.dtype)
    _kernels().rescale(loops, addresses, x_type, x.itemsize, y.dtype, y.itemsize, inverse)


def make_scales(std: View, inverse: bool) -> bool:
    """In place, in a dense float64 array. False if a value is negative."""
    return bool(_kernels().make_scales(std.pointer, std.obj.size, inverse))


def image_moments(x: Any, axes: Axes) -> Moments | None:
    """Exact, for each channel of dense uint8 NumPy images. None for anything else."""
    if type(x) is not numpy.ndarray or x.dtype.char != "B" or not x.flags.c_contiguous:
        return None
    if not (found := _as_images(x.shape, axes)):
        return None
    sizes, shape = found
    fields = numpy.empty(shape, numpy.int64), numpy.empty(shape), numpy.empty(shape)
    _kernels().measure_bytes(*[view(each, "x").pointer for each in (x, *fields)], *sizes)
    return Moments(*fields)


@lru_cache(maxsize=256)
def _as_images(shape: Shape, axes: Axes) -> tuple[Shape, Shape] | None:
    """How many images, pixels and channels there are, and the shape of the moments."""
    if not axes or axes[-1] - axes[0] >= len(axes):
        return None
    parts = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    _, pixels, channels = sizes = tuple(map(math.prod, parts))
    if 0 in sizes or pixels * channels < LEAST_BYTES or PERIOD % channels:
        return None
    return sizes, parts[0] + parts[2]


def _kernels() -> Any:
    return _built_for(_driver().current_isa())


@cache
def _driver() -> Any:
    """Loaded on first use, for the reason that fastnorm._core gives."""
    return import_module("fastnorm._cpu.driver")


@cache
def _built_for(isa: str) -> Any:
    return import_module(f"fastnorm._cpu.kernels.{isa}_data")
