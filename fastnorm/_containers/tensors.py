"""torch tensors, whose subclasses carry such things as a scan's affine."""

from __future__ import annotations

from typing import Any

import torch

from fastnorm._arrays import view
from fastnorm._containers.base import Container


class TensorContainer(Container):
    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.obj, self.name, self.values = obj, name, view(obj, name).obj

    def restore(self, result: Any, out: Any = None, unit: str | None = None) -> Any:
        if out is not None or type(self.obj) in (torch.Tensor, torch.nn.Parameter):
            return result
        # An operation that has x among its arguments is wrapped as x's own arithmetic would be.
        return result.view_as(self.obj)
