"""Runs the kernels beneath a layer's own `forward`, where that calls one of torch's norms.

Everything else that the layer does is its own, so this is right for any class, and the compiler can
trace it. A call goes to torch if torch might refuse it, or lay its result out in another way.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastnorm.torch import _context, _internals
from fastnorm.torch._arguments import autocast, autocast_rms, rms_eps, running_statistics
from fastnorm.torch._convert.classes import is_torchs
from fastnorm.torch._routes import normalize
from fastnorm.torch._spec import Spec, dense_strides

_NAMES = ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm")
_METHODS = {getattr(functional, name): name for name in _NAMES}
# (space, name, function) for what a norm of torch's passes through, unless someone patches it.
# The function is None if someone already has.
UNPATCHED = [
    (space, name, found if inspect.isbuiltin(found) or is_torchs(found) else None)
    for space in (functional, torch)
    for name in _NAMES
    for found in [getattr(space, name)]
]
_HALVES = (torch.float16, torch.bfloat16)


def is_wanted() -> bool:
    """Whether the kernels may run: tracers, modes and patches must see what they would have."""
    if _internals.in_export():
        return False
    if is_dynamo_compiling():
        return True
    if _internals.in_jit_trace() or any(getattr(s, name) is not f for s, name, f in UNPATCHED):
        return False
    # A checkpoint's two runs must save the same tensors, though a mode may watch only one of them.
    return _context.has_foreign_hooks() or not (
        _internals.count_dispatch_modes() or _context.has_foreign_mode()
    )


def run(layer: Any, inputs: tuple[Any, ...], keywords: dict[str, Any], ranks: str | None) -> Any:
    with Beneath(ranks, getattr(layer, "momentum", 0) is None):
        return type(layer).forward(layer, *inputs, **keywords)


class Beneath(TorchFunctionMode):
    """Its methods take the arguments of torch's functions, and give None to decline."""

    def __init__(self, ranks: str | None, is_cumulative: bool) -> None:
        super().__init__()
        self.ranks = ranks  # the name of the process group that shares a batch norm's statistics
        self.is_cumulative = is_cumulative  # The momentum comes from the count of batches.

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, y = keywords or {}, None
        if function in _METHODS:
            if not is_dynamo_compiling() and self.ranks is None and _context.awaits_subclass(types):
                return NotImplemented  # The call comes back here once the subclass has had its say.
            y = getattr(self, _METHODS[function])(*arguments, **keywords)
        return function(*arguments, **keywords) if y is None else y

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: Any = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if self.is_cumulative and is_dynamo_compiling():  # The compiler cannot know its value.
            momentum = torch.scalar_tensor(momentum, dtype=torch.float64, device=input.device)
        ranks = self.ranks if training else None
        spec = Spec("batch_norm", eps, frozen=not training, process_group=ranks)
        tensors = (weight, bias, running_mean, running_var)
        if ranks is None and not (_suits_running(spec, input, tensors, momentum) and _lies(input)):
            return None
        running = running_statistics(running_mean, running_var, momentum)
        return normalize(spec, input, weight, bias, None, running)

    def instance_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        spec = (
            Spec("instance_norm", eps) if use_input_stats else Spec("batch_norm", eps, frozen=True)
        )
        if not _suits_running(spec, input, (weight, bias, running_mean, running_var), momentum):
            return None
        x, running = input.contiguous(), running_statistics(running_mean, running_var, momentum)
        return normalize(spec, x, weight, bias, None, running) if _lies_in_order(x) else None

    def group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        spec = Spec("group_norm", eps, groups=num_groups)
        if not (_suits(spec, input, (weight, bias)) and 0 < num_groups < input.numel()):
            return None
        if input.shape[1] % num_groups or not (_lies if input.is_cpu else _lies_in_order)(input):
            return None
        return normalize(spec, autocast(input), weight, bias)

    def layer_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        spec = Spec("layer_norm", eps, axis=tuple(range(-len(normalized_shape), 0)))
        if not _suits(spec, input, (weight, bias), normalized_shape):
            return None
        x = input.contiguous()
        return normalize(spec, autocast(x), weight, bias) if _lies_in_order(x) else None

    def rms_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor | None:
        axes = tuple(range(-len(normalized_shape), 0))
        spec = Spec("rms_norm", rms_eps(input.dtype) if eps is None else eps, axis=axes)
        if not (_suits(spec, input, (weight,), normalized_shape) and _lies_in_order(input)):
            return None
        # torch's may keep only a wider copy for backward, which leaves the input free to change.
        x = input.clone() if input.dtype in _HALVES and torch.is_grad_enabled() else input
        return normalize(spec, autocast_rms(x), weight, None)


def _suits(
    spec: Spec, x: Tensor, tensors: Sequence[Tensor | None], sizes: Sequence[int] | None = None
) -> bool:
    """Whether torch and the kernels both take these. `sizes` is the `normalized_shape`, if any."""
    given = [tensor for tensor in tensors if tensor is not None]
    if any(_context.needs_torch_operators(x, tensor, None) for tensor in (None, *given)):
        return False
    shape = tuple(x.shape[1:2] if sizes is None else sizes)
    if not shape or (sizes is not None and tuple(x.shape[-len(shape) :]) != shape):
        return False
    may_mix = x.dtype in _HALVES and (
        spec.kind == "batch_norm" or (x.is_cpu and spec.kind != "rms_norm")
    )
    return (
        x.dtype in (*_HALVES, torch.float32, torch.float64)
        and x.numel() > 0
        and 0 <= spec.eps < math.inf
        and all(tuple(each.shape) == shape and each.device == x.device for each in given)
        and (
            all(each.dtype == x.dtype for each in given)
            or (may_mix and all(each.dtype == torch.float32 for each in given))
        )
    )


def _suits_running(
    spec: Spec, x: Tensor, tensors: Sequence[Tensor | None], momentum: float | Tensor
) -> bool:
    mean, var = tensors[2:]
    if not (_suits(spec, x, tensors) and (isinstance(momentum, Tensor) or 0 <= momentum <= 1)):
        return False
    if mean is None or var is None:
        if spec.frozen or mean is not var:
            return False
    elif mean.requires_grad or var.requires_grad:
        return False
    statistics = x.shape[1] * (x.shape[0] if spec.kind == "instance_norm" else 1)
    return spec.frozen or (spec.eps > 0 and x.numel() > statistics)


def _lies_in_order(x: Tensor) -> bool:
    """Contiguous, with the usual strides even along axes of size 1."""
    return x.stride() == dense_strides(x.shape, range(x.dim()))


def _lies(x: Tensor) -> bool:
    """That, or channels-last and nothing else."""
    return _lies_in_order(x) or (
        x.dim() in (4, 5)
        and x.stride() == dense_strides(x.shape, (0, *range(2, x.dim()), 1))
        and not x.is_contiguous()
    )
