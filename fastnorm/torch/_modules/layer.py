"""Layer and RMS norm, which take each position's statistics over its features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fastnorm.torch._arguments import autocast, autocast_rms, rms_eps, trailing_axes
from fastnorm.torch._context import is_recorded
from fastnorm.torch._internals import is_scripting, member, pair
from fastnorm.torch._modules.base import Activated, scripted
from fastnorm.torch._routes import normalize
from fastnorm.torch._spec import Activation, Spec


class _LayerNorm(Activated, nn.LayerNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]
        self._fuse(activation, negative_slope)


class LayerNorm(_LayerNorm, replaces=nn.LayerNorm):
    """`torch.nn.LayerNorm`, with an optional `activation`, and a `mask` in `forward`.

    Parameters
    ----------
    normalized_shape : int or sequence of int
        The last sizes of the input, which the statistics are taken over.
    eps, elementwise_affine, bias, device, dtype
        As in torch.
    activation : {"relu", "leaky_relu", "silu", "gelu", "gelu_tanh"}, optional
        Applied to the result in the same pass.
    negative_slope : float
        The slope of "leaky_relu" below 0.

    Examples
    --------
    >>> fastnorm.torch.LayerNorm(2, eps=0.0)(torch.tensor([1e7 + 1, 1e7 + 2])).tolist()
    [-1.0, 1.0]
    """

    _scripted = scripted(nn.LayerNorm.forward)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `input`, leaving out the positions where `mask` is false."""
        if is_scripting():
            assert mask is None, "a scripted norm takes no mask"
            return self._scripted(input)
        if is_recorded(input) and (mask is None or isinstance(input, Proxy)):
            return self._record(input, mask)
        weight, bias = pair(self, "weight", "bias")
        axes = trailing_axes(input, self.normalized_shape)
        spec = Spec("layer_norm", self.eps, self.activation, self.negative_slope, axes)
        return normalize(spec, autocast(input), weight, bias, mask)


class LayerNorm2d(_LayerNorm):
    """Layer norm over the C of (N, C, H, W) or (C, H, W) input, with no permutation.

    Parameters
    ----------
    normalized_shape : int
        C.
    eps, elementwise_affine, bias, device, dtype, activation, negative_slope
        As in `LayerNorm`.

    Examples
    --------
    >>> x = torch.randn(2, 16, 8, 8)
    >>> expected = torch.nn.LayerNorm(16)(x.movedim(1, -1)).movedim(-1, 1)
    >>> torch.allclose(fastnorm.torch.LayerNorm2d(16)(x), expected, atol=1e-5)
    True
    """

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `input`, leaving out the positions where `mask` is false."""
        if is_recorded(input) and (mask is None or isinstance(input, Proxy)):
            return self._record(input, mask)
        if input.dim() not in (3, 4) or (input.size(-3),) != self.normalized_shape:
            raise ValueError(
                f"input has shape {list(input.shape)}, but needs (N, C, H, W) or (C, H, W) "
                f"with (C,) = {self.normalized_shape}"
            )
        weight, bias = pair(self, "weight", "bias")
        spec = Spec("layer_norm", self.eps, self.activation, self.negative_slope, (-3,))
        return normalize(spec, autocast(input), weight, bias, mask)

    def _by_torch(self, input: Tensor) -> Tensor:
        # Not movedim, which the TorchScript exporter to ONNX gets wrong for negative axes.
        last = input.transpose(-3, -2).transpose(-2, -1)
        return super()._by_torch(last).transpose(-2, -1).transpose(-3, -2)


class RMSNorm(Activated, nn.RMSNorm, replaces=nn.RMSNorm):
    """`torch.nn.RMSNorm`, with an optional `activation`, and a `mask` in `forward`.

    Parameters
    ----------
    normalized_shape : int or sequence of int
        The last sizes of the input, which the mean square is taken over.
    eps, elementwise_affine, device, dtype
        As in torch.
    activation, negative_slope
        As in `LayerNorm`.

    Examples
    --------
    >>> fastnorm.torch.RMSNorm(2, eps=0.0)(torch.tensor([-4.0, 4.0])).tolist()
    [-1.0, 1.0]
    """

    _scripted = scripted(nn.RMSNorm.forward)

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        self._fuse(activation, negative_slope)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `x`, leaving out the positions where `mask` is false."""
        if is_scripting():
            assert mask is None, "a scripted norm takes no mask"
            return self._scripted(x)
        if is_recorded(x) and (mask is None or isinstance(x, Proxy)):
            return self._record(x, mask)
        eps = rms_eps(x.dtype) if self.eps is None else self.eps
        axes = trailing_axes(x, self.normalized_shape)
        spec = Spec("rms_norm", eps, self.activation, self.negative_slope, axes)
        return normalize(spec, autocast_rms(x), member(self, "weight"), None, mask)
