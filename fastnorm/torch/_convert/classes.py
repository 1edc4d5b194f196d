"""Which of torch's layers a layer is, and changes between torch's classes and fastnorm's."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from fastnorm.torch._internals import COMPUTATION
from fastnorm.torch._modules.base import TORCHS

Layer = type[nn.Module]

KINDS: dict[Layer, str] = {
    **dict.fromkeys(
        [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm], "batch_norm"
    ),
    **dict.fromkeys([nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d], "instance_norm"),
    nn.GroupNorm: "group_norm",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
}


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    return list(model.named_modules())


def is_torchs(function: Any) -> bool:
    """Whether torch.nn defines it. A patch may copy a function's names, but not its globals."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.nn.")


def torch_base(layer: nn.Module) -> Layer | None:
    """The torch layer that `layer` is, if it computes just as that does."""
    cls = type(layer)
    base = next((base for base in cls.__mro__ if base in KINDS), None)
    methods = {name: getattr(cls, name) for name in COMPUTATION if hasattr(base, name)}
    is_same = all(own is getattr(base, name) and is_torchs(own) for name, own in methods.items())
    return base if is_same else None


def class_of(layer: nn.Module) -> Layer:
    """The layer's class, beneath any that torch has slipped over it."""
    cls = type(layer)
    while _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def set_class(layer: nn.Module, new: Layer) -> None:
    """Change what `class_of` gives. torch's wrappers must stay outermost."""

    def rebuilt(cls: type) -> type:
        if not _is_wrapper(cls):
            return new
        *mixins, wrapped = cls.__bases__
        return type(cls.__name__, (*mixins, rebuilt(wrapped)), dict(vars(cls)))

    layer.__class__ = rebuilt(type(layer))


def _is_wrapper(cls: type) -> bool:
    """Whether torch made this class on the spot, as `parametrize` and `fully_shard` do."""
    return cls.__module__.startswith("torch.") and not hasattr(
        sys.modules[cls.__module__], cls.__name__
    )


def to_torchs(layer: nn.Module) -> bool:
    """Make one of fastnorm's layers torch's, and return whether torch has a match for it."""
    match = TORCHS.get(class_of(layer))
    if match is None or layer.activation is not None:
        return False
    set_class(layer, match)
    return True
