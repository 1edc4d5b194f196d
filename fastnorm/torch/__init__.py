"""Less memory for training with PyTorch's norms, and those norms on fastnorm's kernels."""

# torch comes first, so that the kernels join its OpenMP pool rather than start a second one.
try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'fastnorm.torch needs PyTorch: run `pip install ".[torch]"` in the fastnorm checkout',
        name=error.name,
    ) from error

from fastnorm.torch import _stored, functional  # noqa: F401
from fastnorm.torch._convert import Report, convert, report, revert
from fastnorm.torch._modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
    SyncBatchNorm,
)
from fastnorm.torch._recompute import recompute

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LayerNorm2d",
    "RMSNorm",
    "Report",
    "SyncBatchNorm",
    "convert",
    "functional",
    "recompute",
    "report",
    "revert",
]
