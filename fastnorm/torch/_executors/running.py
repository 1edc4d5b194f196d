"""Running statistics, where a kernel cannot keep them: in instance norm, and in a graph."""

from __future__ import annotations

import torch
from torch import Tensor

from fastnorm.torch._spec import Found, Running, Spec


def check_running(running: Running, x: Tensor) -> None:
    if not isinstance(running.momentum, Tensor) and not 0 <= running.momentum <= 1:
        raise ValueError(f"momentum is {running.momentum}, but must be from 0 to 1")
    for name, statistic in (("running_mean", running.mean), ("running_var", running.var)):
        if not statistic.is_floating_point():
            raise TypeError(f"{name} is {statistic.dtype}, but needs a float type")
        if statistic.shape != x.shape[1:2] or statistic.device != x.device:
            raise ValueError(
                f"{name} has shape {list(statistic.shape)} on {statistic.device}, "
                f"but needs {list(x.shape[1:2])} on {x.device}"
            )


def update_running(running: Running, spec: Spec, found: Found) -> None:
    """Blend in batch norm's statistics, or the average over the samples of instance norm's."""
    mean, rstd, count = (part[None] if spec.kind == "batch_norm" else part for part in found)
    # Undoing rstd costs precision only beside eps, which is added again wherever var is used.
    var = (rstd.detach() ** -2 - spec.eps).clamp_min(0)
    if spec.eps == 0:
        var = torch.where(rstd == 0, 0, var)
    _blend(running.mean, mean.detach(), count > 0, running.momentum)
    _blend(running.var, var * count / (count - 1), count > 1, running.momentum)


def _blend(old: Tensor, new: Tensor, counted: Tensor, momentum: float | Tensor) -> None:
    wide, samples = old.to(new.dtype), counted.sum(0)
    average = torch.where(counted, new, 0).sum(0) / samples
    old.copy_(torch.where(samples > 0, wide.lerp(average, momentum), wide))
