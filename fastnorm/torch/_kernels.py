"""A `Spec` on fastnorm's kernels. Autograd does not see these calls."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fastnorm import Moments, Stats, _core
from fastnorm.torch import _distributed
from fastnorm.torch._running import Running, check_running, update_running
from fastnorm.torch._spec import Gradients, Needs, Spec, count_values

OPERATORS = {kind: f"{kind}_norm" for kind in ("batch", "instance", "group", "layer", "rms")}
OPERATORS["mvn"] = "mvn"


def define(
    spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None
) -> _core.Norm:
    kind, eps, activation, negative_slope, axis, groups, _, _, normalize_variance, eps_mode = spec
    return _core.define(
        OPERATORS[kind],
        x,
        weight,
        bias,
        axis=axis,
        num_groups=groups,
        mask=mask,
        activation=activation,
        negative_slope=negative_slope,
        eps=eps,
        normalize_variance=normalize_variance,
        eps_mode=eps_mode,
    )


def shared_moments(spec: Spec, x: Tensor, mask: Tensor | None) -> Moments | None:
    """The moments of all ranks' values together, if the norm has a process group."""
    if spec.process_group is None:
        return None
    return _distributed.merge(define(spec, x, None, None, mask).moments(), spec.process_group)


def forward(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running: Running | None,
    return_stats: bool,
    moments: Moments | None = None,
) -> Any:
    """Return y, or (y, stats). `running` is updated unless the norm is frozen.

    The stats may hold NumPy arrays, which are quicker to make. `as_tensors` is for other uses than
    `backward`.
    """
    norm = define(spec, x, weight, bias, mask)
    if spec.process_group is not None and moments is None:
        moments = shared_moments(spec, x, mask)
    if running is None:
        return norm.forward(return_stats=return_stats, moments=moments, private=True)
    if spec.kind == "batch":
        return norm.forward(
            return_stats=return_stats,
            moments=moments,
            private=True,
            running_mean=running.mean,
            running_var=running.var,
            training=not spec.frozen,
            momentum=float(running.momentum),
        )
    check_running(running, x)
    y, stats = norm.forward(return_stats=True)
    count = math.prod(x.shape[2:]) if mask is None else count_values(spec, x, mask)
    update_running(running, stats.mean, stats.rstd, count, spec.eps)
    return (y, stats) if return_stats else y


def as_tensors(stats: Stats, x: Tensor) -> Stats:
    mean, rstd = (
        s if s is None else torch.as_tensor(s, device=x.device) for s in (stats.mean, stats.rstd)
    )
    return Stats(mean, rstd, stats.frozen)


def backward(
    spec: Spec,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    stats: Stats,
    needs: Needs,
) -> Gradients:
    """Across processes: dx as for the one big batch, and this rank's share of dweight and dbias."""
    norm = define(spec, x, weight, bias, mask)
    if spec.process_group is None:
        return norm.backward(dy, stats, needs=needs)
    own = define(spec, x, weight, bias, mask).grad_sums(dy, stats)
    # Even if this rank wants no dx: another may, and would wait for ever.
    sums = _distributed.add_up(own, spec.process_group)
    return (
        norm.backward(dy, stats, needs=(needs[0], False, False), sums=sums).dx,
        own.dy_xhat.to(weight.dtype) if weight is not None and needs[1] else None,
        own.dy.to(bias.dtype) if bias is not None and needs[2] else None,
    )
