"""Runs the norm classes that model libraries define, once `_probe` has found their form."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastnorm.torch._arguments import is_widened
from fastnorm.torch._classes import FORM, Converted, restore
from fastnorm.torch._context import is_recorded
from fastnorm.torch._distributed import group_name
from fastnorm.torch._internals import in_torch_func, member, pair
from fastnorm.torch._kernels import OPERATORS
from fastnorm.torch._routes import normalize
from fastnorm.torch._running import running_statistics
from fastnorm.torch._shortcut import infer
from fastnorm.torch._spec import CHANNELS_LAST, Spec
from fastnorm.torch._tracking import batch_norm_of

# The types of an input, and of the layer's weight if it has one.
Types = tuple[torch.dtype, torch.dtype | None]
_BARE = nn.Module()
SETTINGS = (bool, int, float, str, tuple, type(None))


class Form(NamedTuple):
    """What a layer computes, and for which inputs that is known. Pickled with the layer."""

    spec: Spec
    axis: int  # of the channels: 1 or -1
    width: int | None  # their number, where the layer fixes it
    weight: str | None  # the names of the layer's tensors
    bias: str | None
    adds_one: bool  # the factor is 1 + weight
    moves_channels: bool  # they are moved last to be normalized, and stay last in memory
    then: tuple[str, ...]  # children that the result passes through
    has_vectors: bool  # rather than shapes such as (C, 1, 1)
    results: dict[Types, torch.dtype]
    ranks: tuple[int, ...] = ()
    keeps_order: bool = False  # a transposed input gives a result that is transposed alike
    synchronizes: bool = False


def run(form: Form, layer: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """What the layer gives for x, as `dtype`."""
    if dtype is not x.dtype:
        x = x.to(torch.promote_types(x.dtype, dtype))
    spec = form.spec
    if spec.kind == "batch" and not spec.frozen:
        ranks = group_name(layer.process_group) if form.synchronizes and layer.training else None
        y = batch_norm_of(layer, x, None, None, spec.negative_slope, ranks)
    else:
        weight = None if form.weight is None else member(layer, form.weight)
        bias = None if form.bias is None else member(layer, form.bias)
        if not form.has_vectors:
            weight, bias = (p if p is None else p.flatten() for p in (weight, bias))
        if weight is not None and form.adds_one:
            weight = 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
        y = _normalize(form, layer, x, weight, bias)
    if y.dtype is not dtype:
        y = y.to(dtype)
    for name in form.then:
        y = member(layer, name)(y)
    return y


def _normalize(
    form: Form, layer: nn.Module, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    spec = form.spec
    if form.moves_channels and not x.is_contiguous(memory_format=torch.channels_last):
        last = x.movedim(1, -1).contiguous()
        return normalize(Spec(spec.kind, spec.eps, axis=(-1,)), last, weight, bias).movedim(-1, 1)
    if form.axis == -1 and not x.is_contiguous():
        return _in_memory_order(form, x, weight, bias)
    mean, var = pair(layer, "running_mean", "running_var") if spec.frozen else (None, None)
    y = infer(OPERATORS[spec.kind], x, weight, bias, spec.eps, spec.groups, (mean, var), form.axis)
    if y is None:
        y = normalize(spec, x, weight, bias, None, running_statistics(mean, var, 0.0))
    return y


def _in_memory_order(form: Form, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Normalize the last axis of a strided x, such as attention's heads, in the class's layout."""
    if not form.keeps_order:
        return normalize(form.spec, x.contiguous(), weight, bias)
    order = sorted(range(x.dim() - 1), key=x.stride, reverse=True)
    y = normalize(form.spec, x.permute(*order, -1).contiguous(), weight, bias)
    return y.permute(*map(order.index, range(len(order))), -1)


def _result_type(form: Form, layer: nn.Module, x: Tensor) -> torch.dtype | None:
    """The type of the layer's result, or None if the probe has not covered such an input."""
    if x.is_nested or x.dim() not in form.ranks or form.width not in (None, x.shape[form.axis]):
        return None
    # RMS norm has no mean to lose accuracy to, and the compiler fuses the class's own steps.
    if form.spec.kind == "rms" and is_dynamo_compiling():
        return None
    if not (x.is_contiguous() or _has_known_layout(form, x)):
        return None
    # CUDA's autocast widens operators other than batch norm, which a probe on the CPU cannot see.
    if x.is_cuda and form.spec.kind != "batch" and is_widened(x):
        return None
    of_weight = None if form.weight is None else member(layer, form.weight).dtype
    return form.results.get((x.dtype, of_weight))


def _has_known_layout(form: Form, x: Tensor) -> bool:
    if form.axis == -1:
        return not form.keeps_order or (x.stride(-1) == 1 and not is_dynamo_compiling())
    layout = CHANNELS_LAST.get(x.dim())
    return form.moves_channels or (layout is not None and x.is_contiguous(memory_format=layout))


class Recognized(Converted):
    """Goes before a library's class, whose own `forward` takes whatever the form does not cover."""

    fastnorm_form: Form | None = None  # A layer made by `type(layer)(...)` has not been probed.

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        form = self.fastnorm_form
        x = inputs[0] if inputs else next(iter(keywords.values()), None)
        if form is not None and isinstance(x, Tensor) and len(inputs) + len(keywords) == 1:
            if form.synchronizes:
                return run(form, self, x, x.dtype)
            if not (is_recorded(x) or in_torch_func()):
                dtype = _result_type(form, self, x)
                if dtype is not None:
                    return run(form, self, x, dtype)
        return super().forward(*inputs, **keywords)

    def __setattr__(self, name: str, value: Any) -> None:
        form = vars(self).get(FORM)
        outdated = form is not None and _outdates(form, self, name, value)
        super().__setattr__(name, value)
        if outdated:
            restore(self)


def _outdates(form: Form, layer: nn.Module, name: str, new: Any) -> bool:
    """Whether a new setting may send the class's own `forward` down a path that was not probed."""
    is_tracking = form.spec.kind == "batch" and not form.spec.frozen
    if hasattr(_BARE, name) or (is_tracking and name in ("eps", "momentum")):
        return False
    old = getattr(layer, name, new)
    if form.synchronizes or not (isinstance(old, SETTINGS) or isinstance(new, SETTINGS)):
        return False
    return type(old) is not type(new) or old != new
