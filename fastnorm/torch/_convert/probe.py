"""Finds the form of a library's own norm class, by trying each that it might have."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fastnorm.torch import _internals
from fastnorm.torch._convert.forms import RUNNING, Form
from fastnorm.torch._convert.reader import Reader, Unknown
from fastnorm.torch._convert.trials import Blank, Trial, case_for, free_size, own_forward
from fastnorm.torch._spec import Spec, dense_strides

_STATISTICS = (*RUNNING, "num_batches_tracked")
_WIDTHS = ("normalized_shape", "num_features", "num_channels", "hidden_size", "dim")
_RANKS = (3, 4)
_NORMS = {"batch_norm", "group_norm", "layer_norm", "rms_norm"}


def form_of(layer: nn.Module) -> Form:
    """What the layer computes. It is not touched, and may be on any device."""
    _check_parts(layer)
    reader = Reader(type(layer))
    for axis, rank in itertools.product((-1, 1), _RANKS):
        trials = [_trial(layer, axis, rank, training) for training in (True, False)]
        outcomes = [own_forward(*trial.build(1.0), trial.width, reader) for trial in trials]
        if any(outcome.y is None for outcome in outcomes):
            continue
        numbers = outcomes[0].watch.numbers | outcomes[1].watch.numbers
        for form in _guesses(layer, axis, numbers, reader):
            form.then, form.numbers = outcomes[0].then, numbers
            if all(case_for(form, trial) for trial in trials):
                form.calls_torchs = bool(_NORMS & outcomes[0].watch.names)
                form.guard(layer)
                return form
    raise Unknown("its results or gradients are not those of a known norm")


def _check_parts(layer: nn.Module) -> None:
    forward = type(layer).forward
    if not isinstance(forward, FunctionType):
        raise Unknown("its forward is not a Python function")
    if len(inspect.signature(forward).parameters) != 2:
        raise Unknown("its forward takes more than an input")
    vectors, tensors = _vectors(layer).values(), _internals.tensors(layer)
    if (
        len(vectors) > 2
        or any(vector.numel() not in vector.shape or vector.numel() < 2 for vector in vectors)
        or not all(vector.is_floating_point() for vector in vectors)
        or any(tensors[name].requires_grad for name in _STATISTICS if name in tensors)
        or any(isinstance(value, Tensor) for value in vars(layer).values())
        or "parametrizations" in _internals.children(layer)
    ):
        raise Unknown("it has tensors other than a plain weight, bias and running statistics")


def _vectors(layer: nn.Module) -> dict[str, Tensor]:
    return {name: t for name, t in _internals.tensors(layer).items() if name not in _STATISTICS}


def _width(layer: nn.Module) -> int:
    """The number of channels, if the layer has one. Otherwise any will do."""
    sizes: list[Any] = [t.numel() for t in _internals.tensors(layer).values()]
    sizes += [vars(layer).get(name) for name in _WIDTHS]
    sizes = [size[0] if isinstance(size, tuple) and len(size) == 1 else size for size in sizes]
    return next((size for size in sizes if isinstance(size, int) and size > 1), 7)


def _trial(layer: nn.Module, axis: int, rank: int, training: bool) -> Trial:
    """In float32, contiguous, and with every gradient wanted."""

    def blank(shape: Any, requires_grad: bool) -> Blank:
        strides = dense_strides(shape, range(len(shape)))
        return Blank(tuple(shape), strides, requires_grad=requires_grad)

    width = _width(layer)
    shape = [width if each == axis % rank else free_size(each, width) for each in range(rank)]
    tensors = {
        name: blank(tensor.shape, name not in RUNNING)
        for name, tensor in _internals.tensors(layer).items()
        if tensor.is_floating_point()
    }
    attributes: dict[str, Any] = {"training": training}
    if isinstance(layer, _internals.AnyBatchNorm) and layer.momentum is None:
        # A cumulative average reads its count, which no trial allows: it goes the general way.
        attributes["momentum"] = 0.1
    return Trial(layer, blank(shape, True), width, tensors, attributes)


def _guesses(layer: nn.Module, axis: int, numbers: set[float], reader: Reader) -> Iterator[Form]:
    vectors = _vectors(layer)
    pairs = dict.fromkeys(itertools.permutations([*vectors, None, None], 2))
    # One of the small numbers that it computes with should be its eps.
    for eps in [*sorted(number for number in numbers if 0 < number < 1), 2.0**-23]:
        for spec, (weight, bias), adds_one in itertools.product(
            _specs(layer, axis, eps), pairs, (False, True)
        ):
            is_possible = (weight or not adds_one) and not (bias and spec.kind == "rms_norm")
            if is_possible and vectors.keys() <= {weight, bias}:
                running = RUNNING if spec.kind == "batch_norm" else (None, None)
                form = Form(layer, spec, (weight, bias, *running), reader)
                form.adds_one = adds_one
                form.flattens = any(vector.dim() != 1 for vector in vectors.values())
                yield form


def _specs(layer: nn.Module, axis: int, eps: float) -> Iterator[Spec]:
    tensors = _internals.tensors(layer).keys()
    if axis == 1 and isinstance(layer, _internals.AnyBatchNorm):
        yield Spec("batch_norm", eps)
    if axis == 1 and tensors >= {*RUNNING}:
        yield Spec("batch_norm", eps, frozen=True)
    if tensors & {*_STATISTICS}:
        return
    if axis == 1 and isinstance(groups := vars(layer).get("num_groups"), int):
        yield Spec("group_norm", eps, groups=groups)
    yield Spec("rms_norm", eps, axis=(axis,))
    yield Spec("layer_norm", eps, axis=(axis,))
