"""Instance and group norm, which take each sample's statistics over channels and positions."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fastnorm.torch._arguments import autocast, running_statistics
from fastnorm.torch._internals import (
    AnyInstanceNorm,
    check_rank,
    is_scripting,
    pair,
    unbatched_rank,
)
from fastnorm.torch._modules import fx
from fastnorm.torch._modules.base import Activated, scripted, unless_default
from fastnorm.torch._routes import normalize
from fastnorm.torch._spec import Activation, Spec


class _InstanceNorm(Activated, AnyInstanceNorm):
    _scripted = scripted(AnyInstanceNorm.forward)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
    ) -> None:
        torchs = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*torchs, **unless_default(bias))
        self._fuse(activation, negative_slope)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `input`, leaving out the positions where `mask` is false."""
        if is_scripting():
            assert mask is None, "a scripted norm takes no mask"
            return self._scripted(input)
        if isinstance(input, Proxy):
            return self._record(input, mask)
        check_rank(self, input)
        unbatched = input.dim() == unbatched_rank(self)
        if unbatched:
            input, mask = input.unsqueeze(0), None if mask is None else mask.unsqueeze(0)
        if input.size(1) != self.num_features:
            message = f"input has {input.size(1)} channels, but num_features is {self.num_features}"
            if self.affine:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        weight, bias = pair(self, "weight", "bias")
        mean, var = pair(self, "running_mean", "running_var")
        running = running_statistics(mean, var, self.momentum or 0.0)
        frozen = running is not None and self.track_running_stats and not self.training
        kind = "batch_norm" if frozen else "instance_norm"
        spec = Spec(kind, self.eps, self.activation, self.negative_slope, (), 0, frozen)
        y = normalize(spec, input, weight, bias, mask, running)
        return y.squeeze(0) if unbatched else y

    def _by_torch(self, input: Tensor) -> Tensor:
        return fx.with_running_statistics(self, input)


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d, replaces=nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, for sequences. `InstanceNorm2d` has the parameters.

    Examples
    --------
    >>> fastnorm.torch.InstanceNorm1d(1, eps=0.0)(torch.tensor([[1.0, 3.0]]))
    tensor([[-1.,  1.]])
    """


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d, replaces=nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, with an optional `activation`, and a `mask` in `forward`.

    Parameters
    ----------
    num_features : int
        The C of (N, C, H, W) or (C, H, W) input.
    eps, momentum, affine, track_running_stats, device, dtype, bias
        As in torch.
    activation : {"relu", "leaky_relu", "silu", "gelu", "gelu_tanh"}, optional
        Applied to the result in the same pass.
    negative_slope : float
        The slope of "leaky_relu" below 0.

    Examples
    --------
    >>> x = torch.randn(2, 3, 8, 8)
    >>> expected = torch.nn.InstanceNorm2d(3)(x)
    >>> torch.allclose(fastnorm.torch.InstanceNorm2d(3)(x), expected, atol=1e-5)
    True
    """


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d, replaces=nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, for volumes. `InstanceNorm2d` has the parameters.

    Examples
    --------
    >>> norm = fastnorm.torch.InstanceNorm3d(2, affine=True, activation="leaky_relu")
    >>> norm(torch.randn(1, 2, 4, 4, 4)).shape
    torch.Size([1, 2, 4, 4, 4])
    """


class GroupNorm(Activated, nn.GroupNorm, replaces=nn.GroupNorm):
    """`torch.nn.GroupNorm`, with an optional `activation`, and a `mask` in `forward`.

    Parameters
    ----------
    num_groups : int
        How many groups the channels are split into.
    num_channels : int
        The C of (N, C, ...) input.
    eps, affine, device, dtype, bias
        As in torch.
    activation : {"relu", "leaky_relu", "silu", "gelu", "gelu_tanh"}, optional
        Applied to the result in the same pass.
    negative_slope : float
        The slope of "leaky_relu" below 0.

    Examples
    --------
    >>> x = torch.randn(2, 64, 8, 8)
    >>> apart = torch.nn.Sequential(torch.nn.GroupNorm(32, 64), torch.nn.SiLU())
    >>> torch.allclose(fastnorm.torch.GroupNorm(32, 64, activation="silu")(x), apart(x), atol=1e-5)
    True
    """

    _scripted = scripted(nn.GroupNorm.forward)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
    ) -> None:
        torchs = (num_groups, num_channels, eps, affine, device, dtype)
        super().__init__(*torchs, **unless_default(bias))
        self._fuse(activation, negative_slope)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `input`, leaving out the positions where `mask` is false."""
        if is_scripting():
            assert mask is None, "a scripted norm takes no mask"
            return self._scripted(input)
        if isinstance(input, Proxy):
            return self._record(input, mask)
        weight, bias = pair(self, "weight", "bias")
        spec = Spec(
            "group_norm", self.eps, self.activation, self.negative_slope, (), self.num_groups
        )
        return normalize(spec, autocast(input), weight, bias, mask)
