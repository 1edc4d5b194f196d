"""Copies of the arrays that do not lie as the kernels need: strided, swapped, overlapping."""

from __future__ import annotations

from typing import NamedTuple

from fastnorm._arrays import Shape, View, view
from fastnorm._codes import DType


class Layout(NamedTuple):
    """A frame of request.pxd, with one entry for each part, in the order of x's axes."""

    own: Shape  # 1 along a part that the array lacks
    repeated: Shape
    strides: Shape


def stand_in(x: View, array: View, layout: Layout, dtype: DType, copies: bool) -> View:
    """A new array for the kernels to use instead of `array`, with its values if `copies`."""
    with x.library.activate(x.device):
        obj = array.library.empty(layout.repeated, layout.strides, dtype, x.device)
        if copies:
            obj[...] = array.obj.reshape(layout.own)
    return view(obj, "a copy")


def deliver(x: View, array: View, layout: Layout, staged: View) -> None:
    """Hand `array` what the kernels wrote to its stand-in, summed where that was repeated."""
    repeats = tuple(i for i, size in enumerate(layout.repeated) if size != layout.own[i])
    with x.library.activate(x.device):
        values = staged.obj.sum(repeats) if repeats else staged.obj
        array.library.assign(array.obj, values.reshape(array.shape))


def without_broadcast(mask: View) -> View:
    """A broadcast view, cut back to the values that it holds."""
    return view(mask.obj[tuple(slice(None if step else 1) for step in mask.strides)], "mask")
