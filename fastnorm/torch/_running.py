"""Running statistics, where a kernel cannot keep them: in instance spec, and in a graph."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Running(NamedTuple):
    """Running statistics. In a compiled graph, a cumulative average's momentum is a tensor."""

    mean: Tensor
    var: Tensor
    momentum: float | Tensor


def running_statistics(
    mean: Tensor | None, var: Tensor | None, momentum: float | Tensor
) -> Running | None:
    if mean is None or var is None:
        if mean is not None or var is not None:
            raise ValueError("running_mean and running_var must be given both or neither")
        return None
    if momentum is None:
        raise TypeError("momentum is None, but must be a number: only the modules count batches")
    if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise ValueError("running_mean and running_var have no gradient: detach them")
    return Running(mean, var, momentum)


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


def update_running(
    running: Running, mean: Tensor, rstd: Tensor, count: Tensor | int, eps: float
) -> None:
    """Blend in the average over the samples of (N, C) statistics, each of `count` values."""
    # Undoing rstd costs precision only beside eps, which is added again wherever var is used.
    var = (rstd**-2 - eps).clamp_min(0)
    if eps == 0:
        var = torch.where(rstd == 0, 0, var)
    _blend(running.mean, mean, count > 0, running.momentum)
    _blend(running.var, var * count / (count - 1), count > 1, running.momentum)


def _blend(old: Tensor, new: Tensor, counted: Tensor | bool, momentum: float | Tensor) -> None:
    wide = old.to(new.dtype)
    if isinstance(counted, Tensor):
        samples = counted.sum(0)
        average = torch.where(counted, new, 0).sum(0) / samples
        old.copy_(torch.where(samples > 0, wide.lerp(average, momentum), wide))
    elif counted and len(new):
        old.copy_(wide.lerp(new.mean(0), momentum))
