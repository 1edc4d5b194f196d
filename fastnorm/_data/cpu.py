"""The way to _cpu/kernels/data.pxi, whose kernels take what the five loops of a norm cannot."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from fastnorm._arrays import CPU, View
from fastnorm._codes import DType
from fastnorm._data.options import Axes
from fastnorm._results import Moments

# The codes of rescale.pxi for the types that DType lacks.
EXTRA_TYPES = {name: len(DType) + i for i, name in enumerate(["int32", "uint32", "uint64"])}


def rescale(loops: Sequence[Any], operands: Sequence[View], inverse: bool) -> None:
    x, y, mean, scale = operands
    addresses = x.pointer, y.pointer, mean.pointer, scale.pointer
    x_type = EXTRA_TYPES.get(x.spelling, x.dtype)
    _kernels().rescale(loops, addresses, x_type, x.itemsize, y.dtype, y.itemsize, inverse)


def image_moments(x: View, axes: Axes) -> Moments | None:
    """Exact, for each channel of dense uint8 images. None for anything else."""
    is_bytes = x.spelling == "uint8" and x.device == CPU and x.native
    fields = _kernels().measure_bytes(x, axes) if is_bytes and axes else None
    return fields and Moments(*fields)


def _kernels() -> Any:
    return _built_for(_driver().current_isa())


@cache
def _driver() -> Any:
    """Loaded on first use, for the reason that fastnorm._core gives."""
    return import_module("fastnorm._cpu.driver")


@cache
def _built_for(isa: str) -> Any:
    return import_module(f"fastnorm._cpu.kernels.{isa}_data")
