"""Makes a model's batch norms share their statistics between processes."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from fastnorm.torch._convert import classes, conversion
from fastnorm.torch._convert.forms import Form
from fastnorm.torch._convert.plans import Planner
from fastnorm.torch._internals import AnyBatchNorm
from fastnorm.torch._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm

_LAZY = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)


def synchronize(model: nn.Module, process_group: Any) -> None:
    missed, planner = [], Planner()
    for name, layer in classes.named_layers(model):
        if isinstance(layer, (AnyBatchNorm, *_LAZY)):
            if _synchronize(layer, planner):
                layer.process_group = process_group
            else:
                missed.append(f"{name or 'the model'} ({type(layer).__name__})")
    if missed:
        warnings.warn(
            f"these batch norms were left as they are: {', '.join(missed)}. Each has its own "
            "forward, or is lazy and has not yet been called",
            stacklevel=3,
        )


def _synchronize(layer: nn.Module, planner: Planner) -> bool:
    """Return whether the layer could be made to synchronize."""
    if isinstance(layer, SyncBatchNorm):
        return True
    if conversion.is_wrapped(layer) or isinstance(layer, _LAZY):
        return False
    cls, base = classes.class_of(layer), classes.torch_base(layer)
    if cls in (BatchNorm1d, BatchNorm2d, BatchNorm3d) or (
        cls is base and not (hasattr(layer, "activation") or hasattr(layer, "negative_slope"))
    ):
        conversion.release(layer)
        classes.set_class(layer, SyncBatchNorm)
        return True
    classes.to_torchs(layer)  # A stored model's subclass.
    if isinstance(layer, nn.SyncBatchNorm):  # Its own `forward` synchronizes.
        return True
    plan = planner.plan(layer)
    if isinstance(plan, Form) and plan.spec.frozen:  # Its statistics are the same everywhere.
        return True
    if plan is None or (
        isinstance(plan, Form) and plan.spec.kind == "batch_norm" and plan.calls_torchs
    ):
        conversion.adopt(layer, synchronizes=True).follow(plan)
        return True
    return False
