"""What 64-bit integers lose on their way to float64."""

from __future__ import annotations

from typing import Any

from fastnorm._arrays.views import view
from fastnorm._codes import DType

WIDE_INTEGERS = ("int64", "uint64")
LOW_BITS = 2**11 - 1  # Without these, any of them fits the 53 bits of a float64.


def remainder_of(integers: Any) -> Any:
    """``integers - float64(integers)``, exactly, in float64."""
    array = view(integers, "x")
    cast = array.library.cast
    with array.library.activate(array.device):
        bits = cast(array.obj, DType.INT64)  # On CUDA, torch may lack bitwise operators for uint64.
        low = bits & LOW_BITS
        high = cast(bits ^ low, array.dtype)
        high, rounded, low = (cast(part, DType.FLOAT64) for part in (high, array.obj, low))
        return (high - rounded) + low
