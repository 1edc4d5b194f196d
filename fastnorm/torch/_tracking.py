"""Batch norm as a layer does it: following `train()` and `eval()`, and counting its batches."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from fastnorm.torch._internals import in_jit_trace, member, pair
from fastnorm.torch._routes import normalize
from fastnorm.torch._running import running_statistics
from fastnorm.torch._shortcut import infer
from fastnorm.torch._spec import Activation, Spec


def batch_norm_of(
    layer: Any,
    x: Tensor,
    mask: Tensor | None,
    activation: Activation | None,
    negative_slope: float,
    ranks: str | None,
) -> Tensor:
    """`layer` has the attributes of torch's batch norm. `ranks` names a process group."""
    weight, bias = pair(layer, "weight", "bias")
    mean, var = pair(layer, "running_mean", "running_var")
    if not layer.training:
        if mask is None and activation is None:
            y = infer("batch_norm", x, weight, bias, layer.eps, 0, (mean, var))
            if y is not None:
                return y
        spec = Spec("batch", layer.eps, activation, negative_slope, (), 0, mean is not None)
        return normalize(spec, x, weight, bias, mask, running_statistics(mean, var, 0.0))

    spec = Spec("batch", layer.eps, activation, negative_slope, (), 0, False, ranks)
    if not layer.track_running_stats:
        return normalize(spec, x, weight, bias, mask)
    batches, momentum = member(layer, "num_batches_tracked"), layer.momentum
    if batches is None:
        running = running_statistics(mean, var, momentum or 0.0)
        return normalize(spec, x, weight, bias, mask, running)

    # Counted first: checkpointing abandons its second run as soon as the norm has saved its input.
    batches.add_(1)
    if momentum is None:
        # A graph must not take in the count as a constant.
        momentum = 1 / (batches.double() if is_compiling() or in_jit_trace() else batches.item())
    try:
        return normalize(spec, x, weight, bias, mask, running_statistics(mean, var, momentum))
    except (TypeError, ValueError, MemoryError):
        batches.sub_(1)
        raise
