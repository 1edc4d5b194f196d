"""What an operator does around a norm: checks under its own names, and small arithmetic."""

from __future__ import annotations

from typing import Any

from fastnorm._arrays import Arithmetic, Shape, View
from fastnorm._codes import DType


class OperatorData(Arithmetic):
    def __init__(self, data: object, name: str, least_rank: int) -> None:
        super().__init__(data, name)
        self.shape = shape = self.x.shape
        if len(shape) < least_rank:
            raise ValueError(f"{name} has shape {shape}, but must have rank {least_rank} or more")
        self.saved_type = max(self.x.float_type, DType.FLOAT32)  # of the statistics it returns

    def arrays(self, shape: Shape, **named: object) -> list[View]:
        """These arguments, which must all have this shape."""
        return [self.accept(obj, name, shape) for name, obj in named.items()]

    def smalls(self, shape: Shape, **named: object) -> list[Any]:
        """The same, for arithmetic in float64."""
        return [self.small(obj, name, shape) for name, obj in named.items()]

    def accept_output(self, obj: object, name: str) -> None:
        if obj is not None:
            self.accept_target(obj, name, self.shape, self.x.float_type)

    def saved(self, *statistics: Any, dtype: DType | None = None) -> list[Any]:
        """Copies of these, to return."""
        dtype = self.saved_type if dtype is None else dtype
        return [self.filled(tuple(values.shape), values, dtype) for values in statistics]
