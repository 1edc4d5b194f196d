"""The description of one call, which every executor takes, and what follows from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastnorm import Stats, _checks

Activation = Literal["relu", "leaky_relu", "silu", "gelu", "gelu_tanh"]
EpsMode = Literal["inside_sqrt", "outside_sqrt"]
Needs = tuple[bool, bool, bool]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
Found = tuple[Tensor, Tensor, Tensor]  # each statistic's mean, rstd and count

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Spec(NamedTuple):
    """A call's arguments, apart from its tensors. Stored programs hold them in this order."""

    kind: str  # batch_norm, instance_norm, group_norm, layer_norm, rms_norm or mvn
    eps: float
    activation: Activation | None = None
    negative_slope: float = 0.01
    axis: tuple[int, ...] = ()  # layer, rms and mvn
    groups: int = 0  # group
    frozen: bool = False  # batch: the running statistics are used, not updated
    process_group: str | None = None  # batch: the name of the group that shares the statistics
    normalize_variance: bool = True  # mvn
    eps_mode: EpsMode = "inside_sqrt"  # mvn


class Running(NamedTuple):
    """Running statistics. In a compiled graph, a cumulative average's momentum is a tensor."""

    mean: Tensor
    var: Tensor
    momentum: float | Tensor


def as_tensors(stats: Stats, like: Tensor) -> Stats:
    """The kernels' statistics may be NumPy's."""
    mean, rstd = (
        s if s is None else torch.as_tensor(s, device=like.device) for s in (stats.mean, stats.rstd)
    )
    return Stats(mean, rstd, stats.frozen)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor whose axes lie in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def in_torch_layout(x: Tensor) -> Tensor:
    """Return x if it is contiguous or channels-last, or else a copy that is.

    The kernels could keep any order, but models call `view` on what torch's norms return.
    """
    if x.is_contiguous():
        return x
    channels_last = CHANNELS_LAST.get(x.dim())
    if channels_last is not None and (
        x.is_contiguous(memory_format=channels_last)
        or 0 < x.stride(1) < x.stride(-1) <= x.stride(-2) <= x.stride(2) <= x.stride(0)
    ):
        return x.contiguous(memory_format=channels_last)
    return x.contiguous()


def is_linear(spec: Spec, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None) -> bool:
    """Whether backward only scales dy, and so has no use for x."""
    return (
        spec.frozen
        and spec.activation is None
        and mask is None
        and not any(p is not None and p.requires_grad for p in (weight, bias))
    )


def result_type(x: Tensor) -> torch.dtype:
    """x's type, or for integers the float type that NumPy would promote them to."""
    if x.is_complex():
        raise TypeError(f"input is {x.dtype}, but complex data cannot be normalized")
    if x.is_floating_point():
        return x.dtype
    return torch.float32 if x.element_size() <= 2 else torch.float64


def grouped(spec: Spec, x: Tensor) -> tuple[list[int], list[int]]:
    """Return x's shape, with the channels split into groups, and the axes of it to reduce."""
    shape = list(x.shape)
    if spec.kind in ("layer_norm", "rms_norm", "mvn"):
        return shape, list(_checks.axes(spec.axis, "axis", x.dim()))
    if x.dim() < 2:
        raise ValueError(f"input has shape {shape}, but needs a batch axis and a channel axis")
    if spec.kind == "group_norm":
        if spec.groups < 1 or shape[1] % spec.groups:
            raise ValueError(f"num_groups is {spec.groups}, but must divide {shape[1]} channels")
        shape = [shape[0], spec.groups, shape[1] // spec.groups, *shape[2:]]
    spatial = list(range(2, len(shape)))
    return shape, [0, *spatial] if spec.kind == "batch_norm" else spatial


def statistics_shape(spec: Spec, x: Tensor) -> list[int]:
    shape, axes = grouped(spec, x)
    return [size for axis, size in enumerate(shape) if axis not in axes]


def count_values(spec: Spec, x: Tensor, mask: Tensor | None) -> Tensor:
    """How many valid values each statistic has, as int64."""
    shape, axes = grouped(spec, x)
    if mask is None:
        count = math.prod([shape[axis] for axis in axes])
        return x.new_full(statistics_shape(spec, x), count, dtype=torch.int64)
    valid = mask.bool().expand(x.shape).reshape(shape)
    return sum_over(valid, axes).reshape(statistics_shape(spec, x))


def sum_over(values: Tensor, axes: list[int]) -> Tensor:
    """Sum, keeping the axes. No axes means none, where torch takes it to mean all."""
    return values.unsqueeze(-1).sum([*axes, -1], keepdim=True).squeeze(-1)
