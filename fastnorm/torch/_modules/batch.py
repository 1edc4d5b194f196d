"""Batch norm, within a process and across processes."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import Proxy

from fastnorm.torch import _classes, _fx, _probe
from fastnorm.torch._classes import Model
from fastnorm.torch._distributed import group_name
from fastnorm.torch._internals import AnyBatchNorm, check_rank
from fastnorm.torch._modules.base import Activated, unless_default
from fastnorm.torch._spec import Activation
from fastnorm.torch._tracking import batch_norm_of

_TORCHS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)


class _BatchNorm(Activated, AnyBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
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
        if isinstance(input, Proxy):
            return self._record(input, mask)
        check_rank(self, input)
        return batch_norm_of(self, input, mask, self.activation, self.negative_slope, None)

    def _by_torch(self, input: Tensor) -> Tensor:
        return _fx.with_running_statistics(self, input)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d, replaces=nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, for (N, C) or (N, C, L) input. `BatchNorm2d` has the parameters.

    Examples
    --------
    >>> frames, lengths = torch.randn(2, 80, 100), torch.tensor([100, 60])
    >>> valid = torch.arange(100) < lengths[:, None]
    >>> y = fastnorm.torch.BatchNorm1d(80)(frames, mask=valid[:, None, :])
    >>> y[1, :, 60:].any()
    tensor(False)
    """


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d, replaces=nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with an optional `activation`, and a `mask` in `forward`.

    Parameters
    ----------
    num_features : int
        The C of (N, C, H, W) input.
    eps, momentum, affine, track_running_stats, device, dtype, bias
        As in torch. ``momentum=None`` keeps a cumulative average.
    activation : {"relu", "leaky_relu", "silu", "gelu", "gelu_tanh"}, optional
        Applied to the result in the same pass.
    negative_slope : float
        The slope of "leaky_relu" below 0.

    Examples
    --------
    >>> norm = fastnorm.torch.BatchNorm2d(3, activation="relu")
    >>> norm(torch.randn(8, 3, 4, 4)).min().item()
    0.0
    """


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d, replaces=nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, for (N, C, D, H, W) input. `BatchNorm2d` has the parameters.

    Examples
    --------
    >>> norm = fastnorm.torch.BatchNorm3d(1, momentum=None)
    >>> y = norm(torch.full((2, 1, 4, 4, 4), 7.0))
    >>> norm.running_mean
    tensor([7.])
    """


# Not a torch.nn.SyncBatchNorm, which DistributedDataParallel refuses on the CPU.
class SyncBatchNorm(_BatchNorm, replaces=nn.SyncBatchNorm):
    """Batch norm whose training statistics span several processes.

    Ranks may hold any number of samples, or none. Each must run every forward and backward pass.

    Parameters
    ----------
    process_group : torch.distributed.ProcessGroup, optional
        The ranks that share their statistics. By default, all.
    num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        As in `BatchNorm2d`.
    activation, negative_slope
        As in `BatchNorm2d`.

    Examples
    --------
    In a process on its own, it is ordinary batch norm.

    >>> x = torch.randn(8, 3)
    >>> torch.equal(fastnorm.torch.SyncBatchNorm(3)(x), fastnorm.torch.BatchNorm1d(3)(x))
    True
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
    ) -> None:
        torchs = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*torchs, bias=bias)
        self._fuse(activation, negative_slope)
        self.process_group = process_group

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `input`, leaving out the positions where `mask` is false."""
        if isinstance(input, Proxy):  # torch has no operator for this.
            return _fx.call(self, input, mask)
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        ranks = group_name(self.process_group) if self.training else None
        return batch_norm_of(self, input, mask, self.activation, self.negative_slope, ranks)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: Model, process_group: dist.ProcessGroup | None = None
    ) -> Model:
        """Make a model's batch norm layers synchronize, in place.

        The layers are chosen, and keep their state, as in `convert`.

        Parameters
        ----------
        module : torch.nn.Module
        process_group : torch.distributed.ProcessGroup, optional
            The ranks that share their statistics. By default, all.

        Returns
        -------
        torch.nn.Module
            `module` itself.

        Warns
        -----
        UserWarning
            Naming each batch norm that could not be changed, and so will not synchronize.

        Examples
        --------
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm2d(3))
        >>> type(fastnorm.torch.SyncBatchNorm.convert_sync_batchnorm(model)[0]).__name__
        'SyncBatchNorm'
        """
        missed = []
        for name, layer in _classes.named_layers(module):
            if isinstance(layer, (AnyBatchNorm, *_LAZY)):
                if _synchronize(layer):
                    layer.process_group = process_group  # type: ignore[assignment]
                else:
                    missed.append(f"{name or 'the model'} ({type(layer).__name__})")
        if missed:
            warnings.warn(
                f"these batch norms were left as they are: {', '.join(missed)}. Each has its own "
                "forward, or is lazy and has not yet been called",
                stacklevel=2,
            )
        return module


def _synchronize(layer: nn.Module) -> bool:
    """Return whether the layer could be made to synchronize."""
    if _classes.is_wrapped(layer) or isinstance(layer, _LAZY):
        return False
    cls = _classes.class_of(layer)
    if _classes.FORM not in vars(layer):
        if cls in _classes.ORIGINAL or (
            _classes.torch_base(layer) and not _classes.has_option_names(layer)
        ):
            original = _classes.ORIGINAL.get(cls, cls)
            plain = original in _TORCHS
            new = SyncBatchNorm if plain else _classes.combined(SyncBatchNorm, original)
            _classes.set_class(layer, new)
            return True
        if isinstance(layer, SyncBatchNorm):
            return True
    return _probe.synchronize(layer)
