"""Check a contender's `y` or `dx` against float64 before it is timed.

The check covers whole groups, evenly spread from the first to the last, so that its cost does not
grow with the input. It shows that the right thing is being timed; the tests hold the accuracy.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bench.inputs import INT8_STEPS, OUTPUT_RANGE, Inputs
from bench.libraries.torch_eager import ACTIVATIONS

CHECKED_VALUES = 2**17
# Closer to zero than this, either slope of a ReLU is right.
KINK = 1e-5
# One level for the output's rounding, and one because MXNet drops the last bit of uint8 input.
LEVELS_EXCUSED = 2


class Reference:
    """The exact results for some of the groups of `inputs`, as they are now."""

    def __init__(self, inputs: Inputs, *, backward: bool = False) -> None:
        self.case = case = inputs.case
        kept = self._grouped(inputs.x).shape[: 1 if case.over_rows or 0 in case.axes else 2]
        groups = math.prod(kept)
        count = min(groups, max(2, CHECKED_VALUES * groups // inputs.x.numel()))
        chosen = torch.arange(count) * (groups - 1) // max(1, count - 1)
        self._index = torch.unravel_index(chosen, kept)

        x = self._pick(inputs.x + inputs.residual if case.residual else inputs.x)
        if case.is_quantized:
            x *= inputs.step
        x.requires_grad_(backward)
        valid = self._pick(inputs.mask) if case.masked else torch.ones_like(x)
        if case.op == "inference":
            mean, var = self._parameter(inputs.running_mean), self._parameter(inputs.running_var)
        else:
            share = valid / valid.sum(1, keepdim=True)
            mean = 0 if case.op == "rms" else (x * share).sum(1, keepdim=True)
            var = ((x - mean).square() * share).sum(1, keepdim=True)
        rstd = torch.rsqrt(var + case.eps)
        h = (x - mean) * rstd
        weight = 1 if inputs.weight is None else self._parameter(inputs.weight)
        bias = 0 if inputs.bias is None else self._parameter(inputs.bias)
        affine = h * weight + bias
        y = (ACTIVATIONS[case.activation](affine.clone()) if case.activation else affine) * valid

        self._y = y.detach()
        self._y_scale = (abs(weight) * (1 + abs(h)) + abs(bias)).detach()
        if backward:
            dy = self._pick(inputs.dy)
            (dx,) = torch.autograd.grad(y, x, dy)
            self._dx = dx + dy if case.residual else dx
            self._dx_scale = (rstd * (1 + abs(dy)) + abs(self._dx)).detach()
            if case.activation:
                self._dx_scale[abs(affine) < KINK] = math.inf

    def y_error(self, y: Tensor) -> float:
        """The largest error, over `abs(weight) * (1 + abs(h)) + abs(bias)`. NaN stays NaN."""
        if self.case.is_quantized:
            levels = y.int_repr().short() - y.q_zero_point() if y.is_quantized else y
            exact = (self._y * INT8_STEPS / OUTPUT_RANGE).clamp(-128, 127)
            return (abs(self._pick(levels) - exact) - LEVELS_EXCUSED).clamp(min=0).max().item()
        return (abs(self._pick(y) - self._y) / self._y_scale).max().item()

    def dx_error(self, dx: Tensor) -> float:
        return (abs(self._pick(dx) - self._dx) / self._dx_scale).max().item()

    def _grouped(self, tensor: Tensor) -> Tensor:
        """A view whose leading axes choose a group."""
        case = self.case
        tensor = tensor.expand(case.shape)
        if case.over_rows:
            return tensor.reshape(-1, case.features)
        if case.op == "group":
            return tensor.unflatten(1, (case.groups, -1))
        return tensor.transpose(0, 1) if 0 in case.axes else tensor

    def _pick(self, tensor: Tensor) -> Tensor:
        """The chosen groups, one to a row."""
        rows = self._grouped(tensor)[self._index]
        return rows.reshape(len(rows), -1).double()

    def _parameter(self, tensor: Tensor) -> Tensor:
        return self._pick(tensor.view(self.case.parameter_shape))
