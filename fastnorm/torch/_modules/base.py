"""What the layers have in common."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Proxy

from fastnorm.torch import _fx
from fastnorm.torch._arguments import check_activation
from fastnorm.torch._classes import FAST, ORIGINAL, Converted, Layer
from fastnorm.torch._formula import activate
from fastnorm.torch._spec import Activation


class Activated(Converted):
    """A layer that can apply an activation in the same pass."""

    activation: Activation | None = None
    negative_slope: float = 0.01

    def __init_subclass__(cls, replaces: Layer | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if replaces is not None:
            FAST[replaces], ORIGINAL[cls] = cls, replaces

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
                return _fx.call(self, input, mask)
            _fx.require_none(mask)
        return activate(self._by_torch(input), self.activation, self.negative_slope)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.activation is not None:
            text += f", activation={self.activation!r}"
        if self.activation == "leaky_relu":
            text += f", negative_slope={self.negative_slope}"
        return text


def unless_default(bias: bool) -> dict[str, Any]:
    """`bias` as a keyword for torch's constructors, of which the older ones lack it."""
    return {} if bias else {"bias": False}
