"""Opens the models that were stored while `convert` changed a layer's class.

Their pickles name fastnorm's layers, which are where they were, and what is set out at the end.
Stored programs name `fastnorm::norm`, which `_executors/operator.py` defines.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from torch import nn

from fastnorm.torch import _convert
from fastnorm.torch._convert.conversion import adopt

Layer = type[nn.Module]


class Recognized:
    """It went before a library's class."""


class Form(tuple[Any, ...]):
    """What the probe had found. Only its last field still matters: whether to synchronize."""

    def __new__(cls, *fields: Any) -> Form:
        return super().__new__(cls, fields)


def new_combined(first: Any, subclass: Any) -> nn.Module:
    """An empty layer of someone else's class, which had `first` put before it."""
    return object.__new__(_opening(subclass) if first is Recognized else _combined(first, subclass))


@cache
def _combined(first: Layer, subclass: Layer) -> Layer:
    """One of fastnorm's layers, which may since have been given an activation, or take masks."""

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        return new_combined, (first, subclass), layer.__getstate__()

    namespace = {"__reduce_ex__": reduce, "__init__": subclass.__init__}
    return type(subclass.__name__, (first, subclass), namespace, replaces=subclass)


@cache
def _opening(subclass: Layer) -> Layer:
    """A class that gives way to the library's own as soon as the layer has its state."""

    def open_with(layer: Any, state: dict[str, Any]) -> None:
        form = state.pop("fastnorm_form", None)
        layer.__class__ = subclass
        layer.__setstate__(state)
        if form is not None:
            adopt(layer, synchronizes=form[-1])

    return type(subclass.__name__, (subclass,), {"__setstate__": open_with})


sys.modules["fastnorm.torch._classes"] = sys.modules[__name__]  # new_combined
sys.modules["fastnorm.torch._forms"] = sys.modules[__name__]  # Form and Recognized
vars(_convert)["_new_combined"] = new_combined
