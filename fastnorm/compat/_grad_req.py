"""MXNet's grad_req: whether each gradient is written, added to its buffer, or left out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from fastnorm import _checks
from fastnorm._arrays import View
from fastnorm._codes import DType
from fastnorm._results import Stats
from fastnorm.compat._operator import OperatorData

if TYPE_CHECKING:
    from fastnorm._core import Norm

Mode = Literal["write", "add", "null"]
GradReq = Mode | Sequence[Mode] | Mapping[str, Mode]
Buffers = Sequence[Any] | Mapping[str, Any] | None

INPUTS = ("data", "gamma", "beta")
MODES = {mode: mode for mode in get_args(Mode)}


class Gradients:
    """Where the gradients of data, gamma and beta go."""

    def __init__(
        self, op: OperatorData, grad_req: object, grads: object, gamma: Any, beta: Any
    ) -> None:
        """`beta` is None if the operator's backward does not take it."""
        modes = (
            (grad_req,) * 3 if isinstance(grad_req, str) else three(grad_req, "grad_req", "null")
        )
        self.op = op
        self.modes = [_checks.choice(mode, "grad_req", MODES) for mode in modes]
        self.buffers = (None,) * 3 if grads is None else three(grads, "grads", None)
        self.like = [
            op.x,
            op.accept(gamma, "gamma"),
            op.accept(gamma if beta is None else beta, "beta"),
        ]
        self.targets = [self.accept(0), self.accept(1), self.accept(2, any_type=beta is None)]

    def accept(self, index: int, any_type: bool = False) -> View | None:
        mode, buffer, like = self.modes[index], self.buffers[index], self.like[index]
        if mode == "add" and buffer is None:
            raise ValueError(
                f"grads has no buffer for {INPUTS[index]}, but its grad_req is 'add', "
                "which needs one"
            )
        if mode == "null" or buffer is None:
            return None
        dtype = None if any_type else like.float_type
        return self.op.accept_target(buffer, f"grads[{index}]", like.shape, dtype)

    def backward(
        self, norm: Norm, ograd: Any, stats: Stats, fold: Callable[[Any], Any] | None = None
    ) -> tuple[Any, Any, Any]:
        """The kernel itself writes or adds data's gradient.

        The norm's weight and bias are float64, so that their gradients are rounded only once, when
        they are stored. `fold` brings these to gamma's shape.
        """
        needs = tuple(mode != "null" for mode in self.modes)
        out = self.buffers[0] if needs[0] else None
        earlier = out if self.modes[0] == "add" else None
        dx, dgamma, dbeta = norm.backward(ograd, stats, needs=needs, out=out, dtotal=earlier)
        with self.op.active():
            return dx, self.store(1, dgamma, fold), self.store(2, dbeta, fold)

    def store(self, index: int, grad: Any, fold: Callable[[Any], Any] | None) -> Any:
        """What is returned for gamma or beta. A `grad` of None stands for zeros."""
        op, target, like = self.op, self.targets[index], self.like[index]
        if self.modes[index] == "null":
            return None
        if grad is None:
            grad = op.filled(like.shape, 0, DType.FLOAT64)
        elif fold:
            grad = fold(grad)
        if target is None:
            return op.filled(like.shape, grad, like.float_type)
        library = target.library
        grad = grad if library is op.library else library.xp.from_dlpack(grad)
        with library.activate(target.device):
            library.assign(target.obj, grad + target.obj if self.modes[index] == "add" else grad)
        return self.buffers[index]


def three(value: object, name: str, default: object) -> tuple[Any, ...]:
    """One entry each for data, gamma and beta, given in that order or by name."""
    needed = "must have one entry each for data, gamma and beta"
    if isinstance(value, Mapping):
        if not set(value) <= set(INPUTS):
            raise ValueError(f"{name} has the keys {list(value)}, but {needed}")
        return tuple(value.get(key, default) for key in INPUTS)
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} is a {type(value).__name__}, but {needed}")
    if len(value) != len(INPUTS):
        raise ValueError(f"{name} has {len(value)} entries, but {needed}")
    return tuple(value)
