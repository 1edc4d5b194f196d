"""numpy.ma arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy
from numpy import ma

from fastnorm._arrays.rounding import WIDE_INTEGERS, remainder_of
from fastnorm._containers.base import Container, Sample, with_valid


class MaskedContainer(Container):
    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.obj, self.name = obj, name
        self.values = self.array_in(ma.getdata(obj))
        if obj.dtype.name in WIDE_INTEGERS:  # `filled` rounds them.
            self.remainder = partial(remainder_of, self.values)

    def sample(self, mask: Any, nan_policy: str) -> Sample:
        if self.obj.mask is not ma.nomask:
            mask = with_valid(mask, ~self.obj.mask)
        return super().sample(mask, nan_policy)

    def filled(self, missing: float) -> Any:
        return numpy.where(self.obj.mask, missing, self.values)

    def target(self, out: Any) -> Any:
        if out is not None and not ma.isMaskedArray(out):
            raise TypeError(f"out is a {type(out).__name__}, but must be a masked array, as x is")
        return None if out is None else out.data

    def restore(self, result: Any, out: Any = None, unit: str | None = None) -> Any:
        x = self.obj
        if out is not None:
            out.mask = x.mask
            return out
        # x's fill value stays, unless it is the default of x's type, or the result cannot hold it.
        stays = numpy.can_cast(x.dtype, result.dtype) and x.fill_value != ma.default_fill_value(x)
        return ma.MaskedArray(result, x.mask.copy(), fill_value=x.fill_value if stays else None)
