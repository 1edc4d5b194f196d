"""What a converted layer computes. Layers of one class with the same settings share a form."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fastnorm.torch import _internals
from fastnorm.torch._arguments import rms_eps
from fastnorm.torch._convert import beneath, classes
from fastnorm.torch._convert.entry import MISSING, Case, Entry, member
from fastnorm.torch._convert.reader import Reader, Unknown, is_setting
from fastnorm.torch._convert.trials import Blank, Trial, case_for, free_size, in_isolation
from fastnorm.torch._spec import Spec, dense_strides

RUNNING = ("running_mean", "running_var")
_TORCHS_SETTINGS = (
    *("eps", "momentum", "affine", "track_running_stats"),
    *("num_features", "num_groups", "normalized_shape"),
)
_TORCHS_ATTRIBUTES = (
    *(*_TORCHS_SETTINGS, "training"),
    *("weight", "bias", *RUNNING, "num_batches_tracked"),
)
# Only a layer that has no weight to fix its width can meet more. The rest go the general way.
_MOST_CASES = 256


class Form(Entry):
    """A norm that `spec` describes, whose result then passes through the children in `then`.

    `names` are those of its weight, bias, running mean and running variance, or None. The factor
    is 1 + weight if it `adds_one`, and it `flattens` shapes such as (C, 1, 1). `reader` is None for
    torch's own classes. A library's may compute with no floats but its `numbers`.
    """

    def __init__(
        self,
        layer: nn.Module,
        spec: Spec,
        names: tuple[str | None, ...],
        reader: Reader | None = None,
    ) -> None:
        self.cls, self.spec, self.names, self.reader = type(layer), spec, names, reader
        self.axes = spec.axis or (1,)  # whose sizes matter
        self.then, self.cases = (), {}
        self.numbers: set[float] = set()
        self.calls_torchs = reader is None  # Its `forward` calls one of torch's norm functions.

    def guard(self, layer: nn.Module) -> None:
        """Note the code and settings that `holds` is to check."""
        own = vars(layer)
        self.keyword = list(inspect.signature(type(layer).forward).parameters)[1]
        if self.reader is None:
            methods = (*_internals.COMPUTATION, *_internals.CHECKS)
            found: list[Any] = [(self.cls, name, getattr(self.cls, name, None)) for name in methods]
            guards = [guard for guard in found if guard[2] is not None]
            settings = [name for name in _TORCHS_SETTINGS if name in own]
            settings += [name for _, name, _ in guards if name != "forward"]
        else:
            guards, settings = list(self.reader.guards.values()), list(self.reader.settings)
        if self.calls_torchs:
            guards += [each for each in beneath.UNPATCHED if each[1] == self.spec.kind]
        self.guards = tuple({(id(guard[0]), guard[1]): guard for guard in guards}.values())
        self.settings = tuple((name, own.get(name, MISSING)) for name in settings)
        others = {name for holder in _internals.MEMBERS for name in own[holder]} - {*self.names}
        self.presence = tuple((name, member(own, name) is None) for name in others)

    def call_for(self, layer: Any, x: Tensor) -> tuple[Spec, float | None, bool]:
        """The spec, the momentum if the running statistics are used, and if the batch counts."""
        spec = self.spec
        if spec.kind == "rms_norm" and self.reader is None and layer.eps is None:
            return spec._replace(eps=rms_eps(x.dtype)), None, False
        if spec.kind != "batch_norm" or spec.frozen:
            return spec, 0.0 if spec.frozen else None, False
        has_running = layer.running_mean is not None
        if not layer.training:
            return spec._replace(frozen=has_running), 0.0 if has_running else None, False
        if not layer.track_running_stats:
            return spec, None, False
        counts = layer.num_batches_tracked is not None
        return spec, float(layer.momentum) if has_running else None, counts

    def learn(
        self, key: bytes, layer: nn.Module, x: Tensor, layout: list[tuple[int, bool]]
    ) -> Case | None:
        """Try the call in miniature. `layout` has (axis, has_gap) for x, innermost first."""
        if len(self.cases) >= _MOST_CASES or (
            self.spec.kind == "instance_norm" and _is_odd(layer, x)
        ):
            return None
        fixed, width = [axis % x.dim() for axis in self.axes], x.shape[self.axes[-1]]
        shape = [
            size if axis in fixed or size == 1 else free_size(axis, width)
            for axis, size in enumerate(x.shape)
        ]
        strides, step = [0] * len(shape), 1
        for axis, has_gap in layout:
            strides[axis] = step * (1 + has_gap)
            step = strides[axis] * shape[axis]
        tensors = {name: member(vars(layer), name) for name in self.names if name}
        blanks = {name: _blank(tensor) for name, tensor in tensors.items() if tensor is not None}
        miniature = _blank(x)._replace(shape=tuple(shape), strides=tuple(strides))
        try:
            case = in_isolation(case_for, self, Trial(layer, miniature, width, blanks, {}))
        except Unknown:
            case = None
        self.guard(layer)  # The trial may have run code that no other did.
        self.cases[key] = case
        return case


def _is_odd(layer: Any, x: Tensor) -> bool:
    """Whether torch's instance norm would add a batch axis, or warn."""
    return x.dim() == _internals.unbatched_rank(layer) or x.shape[1] != layer.num_features


def _blank(tensor: Tensor) -> Blank:
    strides = dense_strides(tensor.shape, range(tensor.dim()))
    is_followed = torch.is_grad_enabled() and tensor.requires_grad
    return Blank(tuple(tensor.shape), strides, tensor.dtype, tensor.device, is_followed)


def _computes_attributes(cls: Any) -> bool:
    """Whether torch's `forward` may read, as from a property, what the `__dict__` does not show."""
    return any(hasattr(cls, name) for name in _TORCHS_ATTRIBUTES) or any(
        getattr(cls, name) is not getattr(nn.Module, name)
        for name in ("__getattr__", "__getattribute__")
    )


def of_torchs(layer: Any, base: classes.Layer) -> Form | None:
    """The form of one of torch's layers, or None if all its calls must go the general way."""
    kind, cls = classes.KINDS[base], type(layer)
    if (
        base is nn.SyncBatchNorm
        or (kind == "instance_norm" and layer.running_mean is not None)
        or not all(is_setting(vars(layer).get(name)) for name in _TORCHS_SETTINGS)
        or _computes_attributes(cls)
        or any(name in vars(layer) for name in (*_internals.COMPUTATION[1:], *_internals.CHECKS))
        or not all(classes.is_torchs(getattr(cls, n)) for n in _internals.CHECKS if hasattr(cls, n))
    ):
        return None
    axes = range(-len(layer.normalized_shape), 0) if kind in ("layer_norm", "rms_norm") else ()
    groups = layer.num_groups if kind == "group_norm" else 0
    spec = Spec(kind, layer.eps or 0.0, axis=tuple(axes), groups=groups)
    running = RUNNING if kind == "batch_norm" else (None, None)
    form = Form(layer, spec, ("weight", None if kind == "rms_norm" else "bias", *running))
    form.guard(layer)
    return form
