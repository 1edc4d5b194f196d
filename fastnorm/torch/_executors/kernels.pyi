from typing import Any

from torch import Tensor

from fastnorm import Moments, Stats
from fastnorm.torch._spec import Gradients, Needs, Running, Spec

def shared_moments(spec: Spec, x: Tensor, mask: Tensor | None) -> Moments | None: ...
def forward(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None = None,
    running: Running | None = None,
    return_stats: bool = False,
    moments: Moments | None = None,
    residual: Tensor | None = None,
) -> Any: ...
def backward(
    spec: Spec,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    stats: Stats,
    needs: Needs,
    dtotal: Tensor | None = None,
) -> Gradients: ...
