"""torch's conventions for arguments, shared by the functions and the modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from fastnorm.torch._internals import AUTOCASTS_RMS_NORM
from fastnorm.torch._spec import Activation, Running

_REQUIRED = ("input", "residual")
_WIDE = (torch.float32, torch.float64)
_ACTIVATIONS = (None, *get_args(Activation))


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not (isinstance(value, Tensor) or (value is None and name not in _REQUIRED)):
            raise TypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")


def check_activation(activation: Activation | None) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {_ACTIVATIONS}")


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


def trailing_axes(x: Tensor, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    """The axes of x that `normalized_shape` stands for."""
    try:
        rank = len(normalized_shape)
    except TypeError:
        raise TypeError(
            f"normalized_shape is {normalized_shape!r}, but must be a sequence of sizes"
        ) from None
    if rank == 1 and x.ndim and x.shape[-1] == normalized_shape[0]:
        return (-1,)
    axes = tuple(range(-rank, 0))
    if not 0 < rank <= x.ndim or [x.size(axis) for axis in axes] != list(normalized_shape):
        raise ValueError(
            f"normalized_shape is {list(normalized_shape)}, "
            f"but must be the last sizes of the input, which has shape {list(x.shape)}"
        )
    return axes


def is_widened(x: Tensor) -> bool:
    return x.is_cuda and x.dtype not in _WIDE and torch.is_autocast_enabled("cuda")


def autocast(x: Tensor) -> Tensor:
    """Under CUDA autocast, torch's group and layer norms take and give float32."""
    return x.float() if x.is_cuda and is_widened(x) else x


def autocast_rms(x: Tensor) -> Tensor:
    """Newer releases of torch do the same for RMS norm."""
    return autocast(x) if AUTOCASTS_RMS_NORM and x.is_cuda else x


def rms_eps(dtype: torch.dtype) -> float:
    """What `eps=None` stands for: the precision of the type that torch computes in."""
    return 2.0**-52 if dtype == torch.float64 else 2.0**-23
