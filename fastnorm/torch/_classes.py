"""Changes a layer's class.

The layer stays the same object, so its parameters, buffers, hooks and flags survive, as does every
reference to it.
"""

from __future__ import annotations

import sys
from typing import Any, TypeVar

from torch import nn

from fastnorm.torch._internals import COMPUTATION

Layer = type[nn.Module]
Model = TypeVar("Model", bound=nn.Module)

# Each of torch's layers, and the class that stands in for it.
FAST: dict[Layer, Layer] = {}
# Each class that a layer can be converted to, and the class that it then had.
ORIGINAL: dict[Layer, Layer] = {}
# The attribute in which a converted layer of a library's own class keeps its `Form`.
FORM = "fastnorm_form"

_COMBINED: dict[tuple[Layer, Layer], Layer] = {}


class Converted(nn.Module):
    """A layer that runs on fastnorm."""

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript can compile only the original class, so `torch.jit.script` reverts."""
        if not restore(self):
            raise TypeError(
                f"torch.jit.script cannot compile {self}, and fastnorm.torch.revert has no layer "
                "of torch's to give for it: use torch.jit.trace or torch.export"
            )
        return self


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    return list(model.named_modules())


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


def is_wrapped(layer: nn.Module) -> bool:
    """Whether a wrapper has put a `forward` on the layer, which calls the class that it found."""
    return "forward" in vars(layer)


def torch_base(layer: nn.Module) -> Layer | None:
    """The torch layer that `layer` is, if it computes just as that does."""
    cls = type(layer)
    base = next((base for base in cls.__mro__ if base in FAST), None)
    if base is None or any(
        getattr(cls, name, None) is not getattr(base, name, None) for name in COMPUTATION
    ):
        return None
    return base


def has_option_names(layer: nn.Module) -> bool:
    """Whether the layer has an attribute that fastnorm's layers would take for their option."""
    return hasattr(layer, "activation") or hasattr(layer, "negative_slope")


def restore(layer: nn.Module) -> bool:
    """Give a converted layer its class back, or return False if that would change its results."""
    original = ORIGINAL.get(class_of(layer))
    is_fused = FORM not in vars(layer) and getattr(layer, "activation", None) is not None
    if original is None or is_fused or is_wrapped(layer):
        return False
    set_class(layer, original)
    vars(layer).pop(FORM, None)
    return True


def combined(fast: Layer, subclass: Layer) -> Layer:
    """Someone else's class of layer, with the `forward` of `fast`."""

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # pickle cannot find this class by name, but can find the two that it is made of.
        return new_combined, (fast, subclass), layer.__getstate__()

    if (fast, subclass) not in _COMBINED:
        namespace = {"__reduce_ex__": reduce, "__init__": subclass.__init__}
        cls = _COMBINED[fast, subclass] = type(subclass.__name__, (fast, subclass), namespace)
        ORIGINAL[cls] = subclass
    return _COMBINED[fast, subclass]


def new_combined(fast: Layer, subclass: Layer) -> nn.Module:
    return object.__new__(combined(fast, subclass))
