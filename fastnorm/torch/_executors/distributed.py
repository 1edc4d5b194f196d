"""The collectives of batch norm over a process group: one forward, and one backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastnorm import GradSums, Moments
from fastnorm._results import merged
from fastnorm.torch._internals import group_named


def group_name(group: dist.ProcessGroup | None) -> str | None:
    """The name by which an operator finds `group`, or None if this process is on its own."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) < 2:
        return None
    name: str = (group or dist.group.WORLD).group_name  # type: ignore[union-attr]
    return name


def merge(own: Moments, name: str) -> Moments:
    """The moments of all ranks' values together."""
    group = group_named(name)
    # Counts travel as float64, which is exact to 2^53.
    message = torch.stack([own.count.double(), own.mean, own.var])
    # A sum with zeros gathers them. torch's own gather into one tensor has changed its name.
    messages = message.new_zeros(group.size(), *message.shape)
    messages[group.rank()] = message
    dist.all_reduce(messages, group=group)
    return merged([Moments(count.long(), mean, var) for count, mean, var in messages])


def add_up(own: GradSums, name: str) -> GradSums:
    message = torch.stack([own.count.double(), own.dy, own.dy_xhat])
    dist.all_reduce(message, group=group_named(name))
    return GradSums(message[0].long(), message[1], message[2])


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, name: str) -> Tensor:
        ctx.name = name
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group_named(name))
        return total

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(dtotal, ctx.name), None


def sum_over_ranks(values: Tensor, name: str | None) -> Tensor:
    """A sum that autograd can differentiate any number of times."""
    return values if name is None else _SumOverRanks.apply(values, name)  # type: ignore[no-untyped-call]
