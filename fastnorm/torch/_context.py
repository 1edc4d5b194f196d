"""What torch is doing around a call, which decides how the call may be made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode, has_torch_function_unary

from fastnorm.torch import _internals
from fastnorm.torch._internals import in_export, in_forward_mode, in_jit_trace, in_torch_func

_PLAIN = frozenset({Tensor, nn.Parameter, type(None)})


class Transparent(TorchFunctionMode):
    """A mode that has no need to see what fastnorm's own norms do."""


def has_foreign_mode() -> bool:
    """Whether a function mode may do more than choose where new tensors go."""
    known = (Transparent, _internals.DefaultDevice)
    return not all(isinstance(mode, known) for mode in _internals.function_modes())


def awaits_torch_function(x: Tensor) -> bool:
    """Whether a foreign mode, or a subclass such as MONAI's, asks to be passed each call."""
    return has_torch_function_unary(x) and (has_foreign_mode() or awaits_subclass([type(x)]))


def awaits_subclass(types: Iterable[type]) -> bool:
    """Whether the `__torch_function__` of one of these types has yet to see the call."""
    return _internals.subclasses_have_a_say() and not all(
        cls in _PLAIN or _internals.opts_out(cls) for cls in types
    )


def is_inert(x: Any) -> bool:
    """Whether this is a tensor whose class has no further say in the call."""
    return isinstance(x, Tensor) and not (dispatches_itself(type(x)) or awaits_subclass([type(x)]))


def is_recorded(x: Any) -> bool:
    """Whether a tracer is making a program that must run without fastnorm."""
    return isinstance(x, Proxy) or in_export() or (not is_dynamo_compiling() and in_jit_trace())


def is_transformed() -> bool:
    """Whether forward mode or a `torch.func` transform needs to see each step."""
    return in_torch_func() or in_forward_mode()


def is_first_order(dy: Tensor) -> bool:
    """Whether a backward pass wants just one gradient, and will not differentiate it."""
    return not (
        torch.is_grad_enabled() or is_transformed() or _internals.is_legacy_batchedtensor(dy)
    )


def has_foreign_hooks() -> bool:
    """Whether saved tensors go to hooks, such as checkpointing's, other than `recompute`'s."""
    return (pack := _internals.pack_hook()) is not None and not isinstance(
        getattr(pack, "__self__", None), Transparent
    )


def needs_torch_operators(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the device or a tensor's class knows only torch's own operators."""
    return (
        not (x.is_cpu or x.is_cuda)
        or x.is_nested
        or x.layout != torch.strided
        or dispatches_itself(type(x))
        or not (type(weight) in _PLAIN and type(bias) in _PLAIN)
    )


def dispatches_itself(cls: type) -> bool:
    """True of DTensor, say, but not of a subclass that only carries metadata."""
    return cls not in _PLAIN and any(
        "__torch_dispatch__" in base.__dict__ for base in cls.__mro__ if base is not Tensor
    )
