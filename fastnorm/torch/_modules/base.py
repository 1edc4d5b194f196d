"""What the layers have in common."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from fastnorm.torch._arguments import check_activation
from fastnorm.torch._executors.formula import activate
from fastnorm.torch._modules import fx
from fastnorm.torch._spec import Activation

# Each of fastnorm's classes that has a match among torch's, and that match.
TORCHS: dict[type[nn.Module], type[nn.Module]] = {}


class Activated(nn.Module):
    """A layer that can apply an activation in the same pass.

    TorchScript compiles each `forward` only as far as its call of `_scripted`, which is torch's.
    """

    activation: Activation | None = None
    negative_slope: float = 0.01
    _scripted: Callable[..., Tensor]

    def __init_subclass__(cls, replaces: type[nn.Module] | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if replaces is not None:
            TORCHS[cls] = replaces

    def __prepare_scriptable__(self) -> nn.Module:
        if self.activation is not None or getattr(self, "_scripted", None) is None:
            raise TypeError(
                f"torch.jit.script cannot compile {self}, which torch has no layer for: "
                "use torch.jit.trace or torch.export"
            )
        return self

    def _fuse(self, activation: Activation | None, negative_slope: float) -> None:
        check_activation(activation)
        if activation is not None:
            self.activation, self.negative_slope = activation, negative_slope

    def _by_torch(self, input: Tensor) -> Tensor:
        """The norm alone, by torch's operators, without a look at the input's shape."""
        y: Tensor = super().forward(input)
        return y

    def _record(self, input: Tensor, mask: Tensor | None) -> Tensor:
        """Give a tracer what torch's layer would have. Only torch.fx may pass a mask."""
        if isinstance(input, Proxy) and mask is not None:
            if self is not input.tracer.root:
                return fx.call(self, input, mask)
            fx.require_none(mask)
        return activate(self._by_torch(input), self.activation, self.negative_slope)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.activation is not None:
            text += f", activation={self.activation!r}"
        if self.activation == "leaky_relu":
            text += f", negative_slope={self.negative_slope}"
        return text


def scripted(forward: Any) -> Callable[..., Tensor]:
    """One of torch's `forward` methods, under the name that TorchScript is to give it."""
    return FunctionType(forward.__code__, forward.__globals__, "_scripted")


def unless_default(bias: bool) -> dict[str, Any]:
    """`bias` as a keyword for torch's constructors, of which the older ones lack it."""
    return {} if bias else {"bias": False}
