"""Runs a layer's own `forward` beside the kernels, on a copy of the layer with random tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fastnorm.torch import _internals
from fastnorm.torch._convert.entry import Case
from fastnorm.torch._convert.reader import Reader, Unknown
from fastnorm.torch._convert.watch import Child, Watch
from fastnorm.torch._spec import is_linear

if TYPE_CHECKING:
    from fastnorm.torch._convert.forms import Form

Result = TypeVar("Result")


def in_isolation(function: Callable[..., Result], *arguments: Any) -> Result:
    """A new thread is free of the caller's modes, hooks, autocast, grad mode and profiler."""
    with ThreadPoolExecutor(1) as pool:
        try:
            futures = [pool.submit(function, *arguments)]
        except RuntimeError as error:  # The main thread has ended, say, and others work on.
            raise Unknown(f"it could not be tried: {error}") from None
        return futures.pop().result()  # An error would hold this frame, and the frame the error.


class Blank(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    requires_grad: bool = True


class Trial(NamedTuple):
    """A call of `layer`, with these tensors and attributes in place of its own."""

    layer: nn.Module
    x: Blank
    width: int
    tensors: dict[str, Blank]
    attributes: dict[str, Any]

    def build(self, scale: float) -> tuple[nn.Module, Tensor]:
        """A copy of the layer, and an input of about this size. Every time the same."""
        generator = torch.Generator().manual_seed(len(self.x.shape))

        def draw(blank: Blank, low: float, high: float) -> Tensor:
            shape, strides, dtype, device, requires_grad = blank
            values = torch.empty(shape, dtype=torch.float32, device="cpu")
            values.uniform_(low, high, generator=generator)
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            return tensor.copy_(values).requires_grad_(requires_grad)

        twin = object.__new__(type(self.layer))
        own = vars(twin)
        own.update(vars(self.layer) | self.attributes)
        own.update({name: dict(own[name]) for name in _internals.MEMBERS})
        own.pop("forward", None)
        for name, tensor in _internals.tensors(twin).items():
            if not tensor.is_floating_point():  # The count of batches.
                count = torch.full(tensor.shape, 3, dtype=tensor.dtype, device=self.x.device)
                _internals.substitute(twin, name, count)
        for name, blank in self.tensors.items():
            factor = {"running_mean": scale, "running_var": scale**2}.get(name, 1.0)
            _internals.substitute(twin, name, draw(blank, factor / 4, factor * 1.25))
        return twin, draw(self.x, -scale / 2, scale * 1.5)


def free_size(axis: int, width: int) -> int:
    """A size for an axis that may have any. Any two values would normalize to 1 and -1."""
    size = 3 + axis % 2
    return 5 if size == width else size


class Outcome(NamedTuple):
    """What a layer's own `forward` did. `y` is the tensor that it passed down its children."""

    y: Tensor | None
    then: tuple[str, ...]
    keeps_input: bool
    watch: Watch


def own_forward(twin: nn.Module, x: Tensor, width: int, reader: Reader | None) -> Outcome:
    """With no reader, the class is torch's, and is trusted."""
    watch, storages = Watch(x, width), []
    calls: list[tuple[str, Any, Any]] = []
    for name, child in _internals.children(twin).items():
        _internals.substitute(twin, name, None if child is None else Child(name, calls))

    def pack(tensor: Tensor) -> Tensor:
        with _internals.outside_torch_function():
            storages.append(tensor.untyped_storage())
            return tensor.detach()

    try:
        with saved_tensors_hooks(pack, lambda tensor: tensor), watch if reader else nullcontext():
            sys.setprofile(partial(reader.watch, vars(twin)) if reader else None)
            try:
                y = type(twin).forward(twin, x)
            finally:
                sys.setprofile(None)
    except Unknown:
        raise
    except Exception:  # It refuses this input.
        y = None
    for _, given, result in reversed(calls):
        y = given if y is result else None
    is_like_x = isinstance(y, Tensor) and y.shape == x.shape and y.is_floating_point()
    keeps_input = any(storage is x.untyped_storage() for storage in storages)
    return Outcome(y if is_like_x else None, tuple(call[0] for call in calls), keeps_input, watch)


def case_for(form: Form, trial: Trial) -> Case | None:
    """How the kernels give what the layer does for such a call, or None if they do not."""
    types = [blank.dtype for blank in (trial.x, *trial.tensors.values())]
    # A variance divided by width - 1 changes the result by only 0.5 / width.
    tolerance = max(min(1e-4, 0.1 / trial.width), *(8 * torch.finfo(t).eps for t in types))
    # So small that eps decides, and so large that a stray term would. float16 has few squares.
    least, most = (1e-3, 30.0) if torch.float16 in types else (0.0, 2.0**20)
    scales = [1.0, max(math.sqrt(form.spec.eps), least), most] if form.reader else [1.0]
    case = None
    for scale in scales:
        (theirs, x), (ours, same_x) = trial.build(scale), trial.build(scale)
        y, then, keeps_input, watch = own_forward(theirs, x, trial.width, form.reader)
        if y is None or then != form.then or not watch.numbers <= form.numbers:
            return None
        try:
            case = _case(form, ours, x, y, keeps_input)
            same_y = form.try_on(ours, case, same_x)
        except (AttributeError, TypeError, ValueError):  # Its tensors do not suit this form.
            return None
        if (y.stride(), y.requires_grad) != (same_y.stride(), same_y.requires_grad):
            return None
        first, second = [y], [same_y]
        if form.reader:
            first, second = _effects(theirs, x, y, trial), _effects(ours, same_x, same_y, trial)
        slack = max(tolerance, 8 * torch.finfo(y.dtype).eps)
        if not all(map(partial(_is_close, slack), first, second)):
            return None
    return case


def _case(form: Form, layer: nn.Module, x: Tensor, y: Tensor, keeps_input: bool) -> Case:
    spec, momentum, counts = form.call_for(layer, x)
    weight, bias = (None if name is None else getattr(layer, name) for name in form.names[:2])
    wide = torch.promote_types(x.dtype, y.dtype)
    # Where the layer leaves x free to be overwritten before backward, so must the kernels.
    would_pin = y.requires_grad and not (keeps_input or is_linear(spec, weight, bias, None))
    order = None
    if would_pin or wide is not x.dtype or y.stride() != x.stride():
        order = sorted(range(y.dim()), key=lambda axis: (-y.stride()[axis], y.shape[axis] == 1))
    return Case(spec, momentum, counts, order, wide, None if y.dtype is wide else y.dtype)


def _effects(twin: nn.Module, x: Tensor, y: Tensor, trial: Trial) -> list[Tensor]:
    """The result, all that the call may have written, and the gradients."""
    names = dict.fromkeys([*trial.tensors, *_internals.tensors(twin)])
    state = [x, *(getattr(twin, name) for name in names)]
    if not y.requires_grad:
        return [y, *state]
    leaves = [tensor for tensor in state if tensor.requires_grad]
    dy = torch.arange(y.numel(), device="cpu").square().cos().view(y.shape).to(y)
    # A GPU's own autograd thread may be the one that waits for this trial, in a checkpoint.
    with torch.autograd.set_multithreading_enabled(False):
        return [y, *state, *torch.autograd.grad(y, leaves, dy, materialize_grads=True)]


def _is_close(tolerance: float, first: Tensor, second: Tensor) -> bool:
    first, second = first.detach().double(), second.detach().double()
    return bool(torch.dist(first, second) <= tolerance * second.norm())
