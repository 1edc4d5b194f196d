"""Decides whether a layer can be converted, and with which form."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fastnorm.torch import _internals
from fastnorm.torch._convert import classes, forms, probe
from fastnorm.torch._convert.forms import Form
from fastnorm.torch._convert.reader import Unknown, is_setting
from fastnorm.torch._convert.trials import in_isolation

# A form, or None if every call goes the general way, or why the layer must be left alone.
Plan = Form | Unknown | None
# By fingerprint, for as long as some layer has the form.
_FORMS: weakref.WeakValueDictionary[tuple[Any, ...], Form] = weakref.WeakValueDictionary()


class Planner:
    """Remembers its refusals too, so it must not outlive one look at a model."""

    def __init__(self) -> None:
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def plan(self, layer: nn.Module) -> Plan:
        key = _fingerprint(layer)
        if key not in self._plans:
            plan: Plan = _FORMS.get(key)
            if not (isinstance(plan, Form) and plan.holds(layer)):
                plan = _plan(layer)
            if isinstance(plan, Form):
                _FORMS[key] = plan
            self._plans[key] = plan
        return self._plans[key]


def _plan(layer: nn.Module) -> Plan:
    if isinstance(layer, LazyModuleMixin):
        return Unknown("it is lazy; convert it after its first call")
    if (base := classes.torch_base(layer)) is not None:
        return forms.of_torchs(layer, base)
    try:
        return in_isolation(probe.form_of, layer)
    except Unknown as reason:
        return Unknown(*reason.args)  # Its traceback would hold the layer.


def _fingerprint(layer: nn.Module) -> tuple[Any, ...]:
    """Layers that agree in this have the same form."""
    own = vars(layer)
    settings = [
        (name, repr(value) if is_setting(value) else type(value))
        for name, value in own.items()
        if name != "training" and not name.startswith("__") and not inspect.ismethod(value)
    ]
    members = [
        (name, type(value) if value is None or holder == "_modules" else _described(name, value))
        for holder in _internals.MEMBERS
        for name, value in own[holder].items()
    ]
    return type(layer), *settings, *members


def _described(name: str, tensor: Any) -> Any:
    if nn.parameter.is_lazy(tensor):
        return None
    return tensor.shape, tensor.is_floating_point(), name in forms.RUNNING and tensor.requires_grad
