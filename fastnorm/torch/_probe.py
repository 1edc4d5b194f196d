"""Finds out what someone else's norm class computes, by running it on the CPU.

A class may use only arithmetic that has no threshold and no branch on the data. Two such functions
that agree at random points agree everywhere, so a few small calls settle which `Form` it has.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastnorm.torch import _classes, _internals
from fastnorm.torch._arguments import rms_eps
from fastnorm.torch._forms import SETTINGS, Form, Recognized, Types, run
from fastnorm.torch._spec import Spec

_ARITHMETIC = re.compile(
    r"_*[ri]?(add|sub|mul|div|truediv|neg|pow|square|sqrt|reciprocal|addcmul|mean|sum|var|std"
    r"|var_mean|(layer|rms|group|batch)_norm|to|type|type_as|float|double|half|bfloat16|clone"
    r"|contiguous|view|view_as|reshape|reshape_as|flatten|unflatten|squeeze|unsqueeze|permute"
    r"|transpose|movedim|expand|expand_as|getitem|get|size|dim|numel|stride|is_contiguous"
    r"|is_floating_point|assert)_*"
)
_NAMES_OF_PARALLEL_CODE = re.compile("sync|dist|world|parallel|all_reduce", re.IGNORECASE)
_RUNNING = ("running_mean", "running_var", "num_batches_tracked")
_WIDTHS = ("normalized_shape", "num_features", "num_channels", "hidden_size", "dim")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_RANKS = (3, 4, 2, 5)
_SIZES = (2, 3, 5, 2)  # of the axes other than the channels'
# Classes make exceptions for a single value, a single sample and a large batch.
_UNUSUAL_SIZES = ((1, 1, 1, 1), (1, 3, 5, 2), (300, 2, 1, 1))


class Unknown(Exception):
    """Says why a layer is left as it is."""


def form_of(layer: nn.Module) -> Form:
    """What the layer computes. It is not touched, and may be on any device."""
    _check_parts(layer)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        for guess in _guesses(layer):
            if any(_agrees(guess, layer, rank) for rank in _RANKS[:2]):
                return _with_scope(guess, layer)
    raise Unknown("its results or gradients are not those of a known norm")


def adopt(layer: nn.Module, form: Form) -> None:
    vars(layer)[_classes.FORM] = form
    _classes.set_class(layer, _classes.combined(Recognized, _classes.class_of(layer)))


def synchronize(layer: nn.Module) -> bool:
    """Make a batch norm with its own `forward` synchronize, and return whether it could be."""
    try:
        form = vars(layer).get(_classes.FORM) or form_of(layer)
    except Unknown:
        return False
    if form.spec.kind != "batch":
        return False
    if not form.spec.frozen:  # Frozen statistics are the same everywhere already.
        _classes.restore(layer)
        adopt(layer, form._replace(synchronizes=True))
    return True


def fingerprint(layer: nn.Module) -> tuple[Any, ...]:
    """Layers that agree in this have the same form."""
    bare = vars(nn.Module())
    settings = [
        (name, repr(value) if isinstance(value, (*SETTINGS, list)) else id(value))
        for name, value in vars(layer).items()
        if name not in bare
    ]
    shapes = [(name, t.shape, t.requires_grad) for name, t in _internals.tensors(layer).items()]
    return type(layer), *settings, *shapes, *_internals.children(layer)


def _check_parts(layer: nn.Module) -> None:
    cls = _classes.class_of(layer)
    if len(inspect.signature(cls.forward).parameters) != 2:
        raise Unknown("its forward takes more than an input")
    own = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    code = [f.__code__ for base in own for f in vars(base).values() if inspect.isfunction(f)]
    names = [*(b.__name__ for b in cls.__mro__), *(name for c in code for name in c.co_names)]
    if any(map(_NAMES_OF_PARALLEL_CODE.search, names)):
        raise Unknown("it may communicate between processes")
    vectors = _vectors(layer).values()
    if (
        len(vectors) > 2
        or any(vector.numel() not in vector.shape or vector.numel() < 2 for vector in vectors)
        or not all(vector.is_floating_point() for vector in vectors)
        or any(t.requires_grad for name, t in _internals.tensors(layer).items() if name in _RUNNING)
        or any(isinstance(value, Tensor) for value in vars(layer).values())
        or "parametrizations" in _internals.children(layer)
    ):
        raise Unknown("it has tensors other than a plain weight, bias and running statistics")


def _vectors(layer: nn.Module) -> dict[str, Tensor]:
    return {name: t for name, t in _internals.tensors(layer).items() if name not in _RUNNING}


def _width(layer: nn.Module) -> int | None:
    for tensor in _internals.tensors(layer).values():
        if tensor.dim():
            return tensor.numel()
    sizes = [vars(layer).get(name) for name in _WIDTHS]
    sizes = [size[0] if isinstance(size, tuple) and len(size) == 1 else size for size in sizes]
    return next((size for size in sizes if isinstance(size, int) and size > 1), None)


def _guesses(layer: nn.Module) -> Iterator[Form]:
    then = tuple(name for name, child in _internals.children(layer).items() if child is not None)
    roles = dict.fromkeys(itertools.permutations([*_vectors(layer), None, None], 2))
    roles = {pair: None for pair in roles if set(_vectors(layer)) <= set(pair)}
    flat = all(vector.dim() == 1 for vector in _vectors(layer).values())
    blank = Form(Spec("rms", 0.0), -1, _width(layer), None, None, False, False, then, flat, {})
    for eps in _constants(layer, blank):
        for spec, axis, moves_channels in _norms(layer, eps):
            placed = blank._replace(spec=spec, axis=axis, moves_channels=moves_channels)
            for (weight, bias), adds_one in itertools.product(roles, (False, True)):
                if not ((adds_one and weight is None) or (bias and spec.kind == "rms")):
                    yield placed._replace(weight=weight, bias=bias, adds_one=adds_one)


def _norms(layer: nn.Module, eps: float) -> Iterator[tuple[Spec, int, bool]]:
    if isinstance(layer, _internals.AnyBatchNorm):
        yield Spec("batch", eps), 1, False
    if "running_mean" in _internals.tensors(layer):
        yield Spec("batch", eps, frozen=True), 1, False
        return
    if isinstance(groups := vars(layer).get("num_groups"), int):
        yield Spec("group", eps, groups=groups), 1, False
    for axis, moves_channels in ((-1, False), (1, True), (1, False)):
        for kind in ("rms", "layer"):
            yield Spec(kind, eps, axis=(axis,)), axis, moves_channels


def _constants(layer: nn.Module, blank: Form) -> list[float]:
    """The small numbers that the layer computes with, of which one should be its eps."""
    watch = _Watch()
    for axis, rank in itertools.product((-1, 1), _RANKS[:2]):
        twin, x = _trial(blank._replace(axis=axis), layer, rank, 1.0, (torch.float32,) * 2)
        _own_forward(twin, x, watch)
    return [*sorted(n for n in watch.numbers if 0 < n < 1), rms_eps(torch.float32)]


def _with_scope(form: Form, layer: nn.Module) -> Form:
    """Add the ranks and types for which the layer has this form, and the layout of its result."""
    ranks = tuple(rank for rank in _RANKS if _agrees(form, layer, rank))
    _check_sizes(form, layer, ranks[0])
    results: dict[Types, torch.dtype] = {}
    for types in itertools.product(_FLOATS, _FLOATS if form.weight else _FLOATS[:1]):
        y = _compare(form, layer, ranks[0], 1.0, types, layer.training)
        if y is not None and _has_eps(form, layer, ranks[0], types):
            results[types[0], types[1] if form.weight else None] = y.dtype
    twin, x = _trial(form, layer, ranks[0], 1.0, (torch.float32,) * 2)
    y = _own_forward(twin, x.transpose(0, 1), _Watch()) if form.axis == -1 else None
    keeps_order = y is not None and not y.is_contiguous()
    return form._replace(ranks=ranks, results=results, keeps_order=keeps_order)


def _check_sizes(form: Form, layer: nn.Module, rank: int) -> None:
    for sizes in _UNUSUAL_SIZES:
        if _differs(form, layer, rank, math.sqrt(form.spec.eps), (torch.float32,) * 2, sizes):
            raise Unknown("it treats some sizes of input differently")


def _has_eps(form: Form, layer: nn.Module, rank: int, types: Types) -> bool:
    """Some classes choose eps by the type. Below this scale, float16 has no squares."""
    scale = max(math.sqrt(form.spec.eps), 1e-3 if torch.float16 in types else 0)
    return not _differs(form, layer, rank, scale, types, _SIZES)


def _differs(
    form: Form, layer: nn.Module, rank: int, scale: float, types: Types, sizes: tuple[int, ...]
) -> bool:
    """Whether the layer accepts such an input in training, and gives another result."""
    (theirs, x), (ours, same_x) = (_trial(form, layer, rank, scale, types, sizes) for _ in range(2))
    theirs.training = ours.training = True
    y = _own_forward(theirs, x, _Watch())
    return y is not None and not _is_close(
        y, run(form, ours, same_x, y.dtype), _tolerance(form, *types, y.dtype)
    )


def _tolerance(form: Form, *types: torch.dtype | None) -> float:
    # A variance divided by width - 1 changes the result by only 0.5 / width.
    least = min(1e-4, 0.1 / (form.width or 1))
    return max(least, *(8 * torch.finfo(dtype).eps for dtype in types if dtype))


def _agrees(form: Form, layer: nn.Module, rank: int) -> bool:
    """In training and evaluation, on ordinary data and on data so small that eps decides."""
    return all(
        _compare(form, layer, rank, scale, (torch.float32,) * 2, training) is not None
        for training in (True, False)
        for scale in (math.sqrt(form.spec.eps), 1.0)
    )


def _compare(
    form: Form, layer: nn.Module, rank: int, scale: float, types: Types, training: bool
) -> Tensor | None:
    """The layer's result, if the form's is the same, with the same gradients and statistics."""
    (theirs, x), (ours, same_x) = (_trial(form, layer, rank, scale, types) for _ in range(2))
    theirs.training = ours.training = training
    y = _own_forward(theirs, x, _Watch())
    if y is None or y.shape != x.shape or not (y.is_floating_point() and y.requires_grad):
        return None
    try:
        same_y = run(form, ours, same_x, y.dtype)
    except (AttributeError, TypeError, ValueError):  # The layer's tensors do not suit this form.
        return None
    close = partial(_is_close, tolerance=_tolerance(form, *types, y.dtype))
    if y.stride() != same_y.stride() or not close(y, same_y):
        return None
    outcomes = _outcome(theirs, x, y), _outcome(ours, same_x, same_y)
    return y if all(map(close, *outcomes)) else None


def _outcome(twin: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    state = list(_internals.tensors(twin).values())
    leaves = [tensor for tensor in (x, *state) if tensor.requires_grad]
    dy = torch.arange(y.numel(), device="cpu").square().cos().view(y.shape).to(y.dtype)
    return [x, *state, *torch.autograd.grad(y, leaves, dy, materialize_grads=True)]


def _is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    first, second = first.detach().double(), second.detach().double()
    return first.shape == second.shape and bool(
        torch.dist(first, second) <= tolerance * second.norm()
    )


class _Marker(nn.Module):
    """Stands in for a child, and shows whether and in which order it was called."""

    def __init__(self, place: int) -> None:
        super().__init__()
        self.place = place

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.place + 2) + x * x / 8


def _trial(
    form: Form,
    layer: nn.Module,
    rank: int,
    scale: float,
    types: Types,
    sizes: tuple[int, ...] = _SIZES,
) -> tuple[nn.Module, Tensor]:
    """A copy of the layer with random tensors, and an input for it. Every time the same."""
    generator = torch.Generator().manual_seed(rank)

    def draw(shape: Any, dtype: torch.dtype | None, factor: float) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return ((values + 0.25) * factor).to(dtype)

    twin = object.__new__(_classes.class_of(layer))
    for name, value in vars(layer).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    for place, name in enumerate(form.then):
        _internals.substitute(twin, name, _Marker(place))
    for name, tensor in _internals.tensors(layer).items():
        if tensor.is_floating_point():
            factor = {"running_mean": scale, "running_var": scale**2}.get(name, 1.0)
            value = draw(tensor.shape, types[1], factor).requires_grad_(name not in _RUNNING)
        else:
            value = torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
        _internals.substitute(twin, name, value)

    shape = list(sizes[: rank - 1])
    shape.insert(form.axis % rank, form.width or rank + 4)
    return twin, (draw(shape, types[0], 2 * scale) - scale).requires_grad_()


def _own_forward(twin: nn.Module, x: Tensor, watch: _Watch) -> Tensor | None:
    """The layer's result, or None if it refuses this input."""

    def attributes() -> list[Any]:
        values = vars(twin).values()
        return [
            len(value) if isinstance(value, (dict, list, set)) else id(value) for value in values
        ]

    before = attributes()
    try:
        with watch:
            y = twin.forward(x)
    except Unknown:
        raise
    except Exception:
        return None
    if attributes() != before:
        raise Unknown("its forward changes its own attributes")
    return y if isinstance(y, Tensor) else None


class _Watch(TorchFunctionMode):
    """Refuses anything but arithmetic, and notes the constants that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[float] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        # Reading a number allows a branch, but a cumulative average must read its count so.
        if args[0].is_floating_point() if name == "__float__" else not _ARITHMETIC.fullmatch(name):
            raise Unknown(f"its forward calls {name.strip('_')}")
        self.numbers.update(n for n in (*args, *kwargs.values()) if isinstance(n, float))
        return func(*args, **kwargs)
