from typing import Any

from torch import Tensor

from fastnorm.torch._spec import Found, Running, Spec

def is_unwatched() -> bool: ...
def accepts(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool: ...
def execute(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running: Running | None,
    residual: Tensor | None = None,
) -> tuple[Any, Found | None]: ...
