"""Every private name of torch's that this package uses.

A new release of torch can break only this file. Each name here has no public equal, or its public
equal costs more than a small norm does.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import _assert as require
from torch._C import DisableTorchFunction as outside_torch_function
from torch._C import _are_functorch_transforms_active as in_torch_func
from torch._C import _DisableFuncTorch as outside_torch_func
from torch._C import _has_storage as has_storage
from torch._C import _is_torch_function_enabled as subclasses_have_a_say
from torch._C import _is_torch_function_mode_enabled as in_function_mode
from torch._C import _is_tracing as in_jit_trace
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._C._autograd import _profiler_enabled as in_profiler
from torch._C._autograd import _top_saved_tensors_default_hooks as saved_hooks
from torch._C._functorch import is_legacy_batchedtensor, maybe_current_level
from torch._jit_internal import is_scripting
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm as AnyInstanceNorm
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext as DefaultDevice

__all__ = [
    "AnyBatchNorm",
    "AnyInstanceNorm",
    "DefaultDevice",
    "count_dispatch_modes",
    "has_storage",
    "in_function_mode",
    "in_jit_trace",
    "in_profiler",
    "in_torch_func",
    "is_legacy_batchedtensor",
    "is_scripting",
    "outside_torch_func",
    "outside_torch_function",
    "require",
    "saved_hooks",
    "subclasses_have_a_say",
]

AUTOCASTS_RMS_NORM: bool = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::rms_norm", "AutocastCUDA"
)
function_modes: Callable[[], list[Any]] = _get_current_function_mode_stack
FORWARD_LEVEL = "_current_level"  # of `forward_ad`
# The methods that torch's layers compute with, and those that check their input.
COMPUTATION = ("forward", "_apply_instance_norm", "_handle_no_batch_input")
CHECKS = ("_check_input_dim", "_get_no_batch_dim")
# The dicts in which a layer keeps its tensors and children.
MEMBERS = ("_parameters", "_buffers", "_modules")
REPLICATE = "_replicate_for_data_parallel"
_CALL = nn.Module._call_impl.__code__


def opts_out(cls: Any) -> bool:
    """Whether a tensor subclass has switched `__torch_function__` off."""
    return cls.__torch_function__ is torch._C._disabled_torch_function_impl


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _read_export_flag() -> bool:
    return torch.compiler._is_exporting_flag


# In older releases, the public function is true under torch.compile as well.
in_export = _read_export_flag if torch.__version__ < "2.13" else torch.compiler.is_exporting


def despite_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """For the compiler, which takes entering a mode, inside a checkpoint, for a lasting change."""
    allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allow(function, *arguments)


def count_transforms() -> int:
    """How many of torch.func's transforms enclose this call."""
    return maybe_current_level() or 0


def group_named(name: Any) -> torch.distributed.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)


# Layers


def pair(layer: Any, first: str, second: str) -> tuple[Any, Any]:
    """Two of a layer's tensors, without the cost of `Module.__getattr__`."""
    own = layer._parameters
    if first not in own:
        own = layer._buffers
    if first in own and second in own:
        return own[first], own[second]
    return getattr(layer, first), getattr(layer, second)  # Pruned, parametrized or sharded.


def member(layer: Any, name: str) -> Any:
    """One of a layer's tensors or children, likewise."""
    for own in (layer._parameters, layer._buffers, layer._modules):
        if name in own:
            return own[name]
    return getattr(layer, name)


def called_layer() -> nn.Module | None:
    """The innermost layer whose `__call__` is under way in this thread."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _CALL:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def check_rank(layer: Any, x: Tensor) -> None:
    """Subclasses of torch's batch and instance norms override this check."""
    layer._check_input_dim(x)


def unbatched_rank(layer: Any) -> int:
    rank: int = layer._get_no_batch_dim()
    return rank


def children(layer: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with every name of a child that has several."""
    return layer._modules


def tensors(layer: nn.Module) -> dict[str, Tensor]:
    """The layer's own parameters and buffers."""
    own = {**layer._parameters, **layer._buffers}
    return {name: tensor for name, tensor in own.items() if tensor is not None}


def substitute(layer: nn.Module, name: str, value: Any) -> None:
    """Replace a member with no check and no hook, so that a parameter may become any tensor."""
    for own in (vars(layer), layer._parameters, layer._buffers, layer._modules):
        if name in own:
            own[name] = value


# Autograd's records


def version(tensor: Tensor) -> int:
    """How often the tensor's memory has been written in place."""
    return tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    viewed = tensor._base
    return tensor if viewed is None else viewed


def pack_hook() -> Any:
    """The function that autograd now passes saved tensors to, or None."""
    hooks = saved_hooks(True)
    return None if hooks is None else hooks[0]


def bare_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """An autograd function's `apply`, without the Python that serves only torch.func."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward
    return super(torch.autograd.Function, function).apply
