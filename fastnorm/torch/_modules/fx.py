"""What `torch.fx` records for a layer. It keeps torch's own layers whole, but steps into these."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as nn_functional

from fastnorm.torch._internals import AnyInstanceNorm, require, unbatched_rank


def call(layer: nn.Module, x: Any, *rest: Any) -> Tensor:
    """Record a call of the layer itself."""
    y: Tensor = x.tracer.create_proxy("call_module", x.tracer.path_of_module(layer), (x, *rest), {})
    return y


def require_none(mask: Any) -> None:
    """The root of a trace is given a proxy for every argument, even one that has a default."""
    absent = mask.tracer.create_proxy("call_function", operator.is_, (mask, None), {})
    message = "a layer that torch.fx traced alone takes no mask: trace its parent"
    mask.tracer.create_proxy("call_function", require, (absent, message), {})


def with_running_statistics(layer: Any, x: Any) -> Tensor:
    """A batch or instance norm, as operators that go on following `train()` and `eval()`."""

    def attribute(name: str) -> Any:
        path = f"{x.tracer.path_of_module(layer)}.{name}".lstrip(".")
        return x.tracer.create_proxy("get_attr", path, (), {})

    tensors: tuple[Any, Any, Any, Any] = (None, None, layer.weight, layer.bias)
    training, momentum = True, layer.momentum or 0.0
    if layer.track_running_stats:
        tensors = (layer.running_mean, layer.running_var, *tensors[2:])
        training = attribute("training")
    if isinstance(layer, AnyInstanceNorm):
        batch = x.unsqueeze(0).flatten(0, -1 - unbatched_rank(layer))
        y = nn_functional.instance_norm(batch, *tensors, training, momentum, layer.eps)
        return y.reshape_as(x)
    if layer.track_running_stats:
        batches = attribute("num_batches_tracked").add_(training)
        if layer.momentum is None:
            momentum = 1 / batches.clamp_min(1).item()
    return nn_functional.batch_norm(x, *tensors, training, momentum, layer.eps)
