"""Batch norm, within a process and across processes."""

from __future__ import annotations

import inspect
import re
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import Proxy

from fastnorm.torch._arguments import running_statistics
from fastnorm.torch._executors.distributed import group_name
from fastnorm.torch._internals import (
    AnyBatchNorm,
    check_rank,
    in_jit_trace,
    is_scripting,
    member,
    pair,
)
from fastnorm.torch._modules import fx
from fastnorm.torch._modules.base import Activated, scripted, unless_default
from fastnorm.torch._routes import normalize
from fastnorm.torch._spec import Activation, Spec

Model = TypeVar("Model", bound=nn.Module)

# These functions of torch's and timm's take any batch norm, and build a layer without activation.
_REBUILDERS = re.compile(
    r"convert_(sync_batchnorm|splitbn_model)|freeze_batch_norm_2d|fuse_\w+_bn_eval"
)


class _BatchNorm(Activated, AnyBatchNorm):
    _scripted = scripted(AnyBatchNorm.forward)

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

    def __getattr__(self, name: str) -> Any:
        # Whatever rebuilds the layer must read this, so it can be stopped here.
        if name == "running_var" and self.activation is not None and not is_dynamo_compiling():
            reader = inspect.currentframe().f_back.f_code.co_name  # type: ignore[union-attr]
            if _REBUILDERS.fullmatch(reader):
                raise TypeError(
                    f"{reader} would drop this batch norm's activation, {self.activation!r}: make "
                    "that a layer of its own, or to synchronize, use "
                    "fastnorm.torch.SyncBatchNorm.convert_sync_batchnorm"
                )
        return super().__getattr__(name)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `input`, leaving out the positions where `mask` is false."""
        if is_scripting():
            assert mask is None, "a scripted norm takes no mask"
            return self._scripted(input)
        if isinstance(input, Proxy):
            return self._record(input, mask)
        check_rank(self, input)
        return self._normalize(input, mask, None)

    def _normalize(self, x: Tensor, mask: Tensor | None, ranks: str | None) -> Tensor:
        """Follow `train()` and `eval()`, and count the batch. `ranks` names a process group."""
        weight, bias = pair(self, "weight", "bias")
        mean, var = pair(self, "running_mean", "running_var")
        frozen = not self.training and mean is not None
        spec = Spec(
            "batch_norm", self.eps, self.activation, self.negative_slope, (), 0, frozen, ranks
        )
        if not self.training:
            return normalize(spec, x, weight, bias, mask, running_statistics(mean, var, 0.0))
        if not self.track_running_stats:
            return normalize(spec, x, weight, bias, mask)
        batches, momentum = member(self, "num_batches_tracked"), self.momentum
        if batches is None:
            running = running_statistics(mean, var, momentum or 0.0)
            return normalize(spec, x, weight, bias, mask, running)

        # Counted first: checkpointing abandons its second run once the norm has saved its input.
        batches.add_(1)
        if momentum is None:
            # A graph must not take in the count as a constant.
            is_graph = is_compiling() or in_jit_trace()
            momentum = 1 / (batches.double() if is_graph else batches.item())
        try:
            return normalize(spec, x, weight, bias, mask, running_statistics(mean, var, momentum))
        except (TypeError, ValueError, MemoryError):
            batches.sub_(1)
            raise

    def _by_torch(self, input: Tensor) -> Tensor:
        return fx.with_running_statistics(self, input)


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

    _scripted = None  # type: ignore[assignment]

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
            return fx.call(self, input, mask)
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        ranks = group_name(self.process_group) if self.training else None
        return self._normalize(input, mask, ranks)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: Model, process_group: dist.ProcessGroup | None = None
    ) -> Model:
        """Make a model's batch norm layers synchronize, in place.

        Each layer stays the same object. torch's and fastnorm's become `SyncBatchNorm`, and any
        other that `convert` would take keeps its class.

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
        from fastnorm.torch._convert.sync import synchronize  # It imports this module.

        synchronize(module, process_group)
        return module
