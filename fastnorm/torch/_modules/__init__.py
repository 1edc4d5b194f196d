"""Subclasses of torch's norm layers that change only `forward`.

They need no state beyond torch's, so that `revert` can change a layer's class and nothing else.
Stored pickles look for them here, and in the files beside this one.
"""

from fastnorm.torch._modules.batch import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from fastnorm.torch._modules.instance import (
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from fastnorm.torch._modules.layer import LayerNorm, LayerNorm2d, RMSNorm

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
    "SyncBatchNorm",
]
