"""Chooses the layers of a model that can run on fastnorm, and says what it chose."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from fastnorm.torch import _classes, _internals, _probe
from fastnorm.torch._classes import Layer, Model
from fastnorm.torch._forms import Form
from fastnorm.torch._probe import Unknown

_new_combined = _classes.new_combined  # Stored pickles name it here.

Skip = Layer | Iterable[Layer] | Callable[[str, nn.Module], bool]
# What the probe has found for each fingerprint: a form, or why there is none.
Findings = dict[tuple[Any, ...], Form | Unknown]

_NORM_NAME = re.compile(r"(?i:norm(?!al(?!iz)))|RMS|LN$|BN$")


def convert(model: Model, *, skip: Skip | None = None) -> Model:
    """Make a model's norm layers run on fastnorm, in place.

    Each layer stays the same object, with the same parameters, buffers and hooks. A class that is
    not torch's is first run on small inputs, and converted only if its results and gradients are
    those of a known norm.

    Parameters
    ----------
    model : torch.nn.Module
    skip : class, classes or callable, optional
        Layers to leave alone: instances of these classes, or those for which
        ``skip(name, layer)`` is true.

    Returns
    -------
    torch.nn.Module
        `model` itself.

    Warns
    -----
    UserWarning
        If no layer of the model runs on fastnorm afterwards.

    See Also
    --------
    report, revert

    Examples
    --------
    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.GroupNorm(2, 8))
    >>> model = fastnorm.torch.convert(model, skip=torch.nn.GroupNorm)
    >>> [isinstance(model[0], fastnorm.torch.LayerNorm), type(model[1]) is torch.nn.GroupNorm]
    [True, True]
    """
    is_skipped, norms = _predicate(skip), _norms(model)
    findings: Findings = {}
    # Nothing changes until everything is decided, so a predicate that fails leaves no half measure.
    plans = [
        _plan(layer, findings)
        for name, layer in norms
        if not (isinstance(layer, _classes.Converted) or is_skipped(name, layer))
    ]
    for plan in plans:
        if not isinstance(plan, Unknown):
            plan()
    if not any(isinstance(layer, _classes.Converted) for _, layer in norms):
        found = f":\n{report(model)}" if norms else ": it has no norm layers"
        warnings.warn(f"nothing in the {type(model).__name__} was converted{found}", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Give each converted layer its own class again, in place.

    fastnorm's layers become torch's. Those that torch has no match for stay: `LayerNorm2d`, and
    any with an `activation`.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    torch.nn.Module
        `model` itself.

    Warns
    -----
    UserWarning
        Naming each synchronized batch norm whose own class does not synchronize.

    Examples
    --------
    >>> layer = fastnorm.torch.convert(torch.nn.LayerNorm(8))
    >>> type(fastnorm.torch.revert(layer)) is torch.nn.LayerNorm
    True
    """
    apart = []
    for name, layer in _classes.named_layers(model):
        has_group = isinstance(layer, _internals.AnyBatchNorm) and "process_group" in vars(layer)
        if _classes.restore(layer) and has_group and not isinstance(layer, nn.SyncBatchNorm):
            apart.append(f"{name or 'the model'} ({type(layer).__name__})")
    if apart:
        warnings.warn(f"these batch norms no longer synchronize: {', '.join(apart)}", stacklevel=2)
    return model


class Row(NamedTuple):
    """The layers of one class that fared alike."""

    kind: str
    names: tuple[str, ...]
    reason: str | None


@dataclass(frozen=True, repr=False)
class Report:
    """A model's norm layers, by class. It prints as a table.

    Attributes
    ----------
    rows : tuple of (kind, names, reason)
        A class's name, the names of its layers, and why they are not converted (None if they are).
    converted, total : int
        How many layers run on fastnorm, and how many norm layers there are.
    """

    rows: tuple[Row, ...]

    @property
    def converted(self) -> int:
        return sum(len(row.names) for row in self.rows if row.reason is None)

    @property
    def total(self) -> int:
        return sum(len(row.names) for row in self.rows)

    def __repr__(self) -> str:
        lines = [("layer", "count", "converted")]
        for kind, names, reason in self.rows:
            lines.append((kind, str(len(names)), f"no: {reason}" if reason else "yes"))
        lines.append(("all", str(self.total), str(self.converted)))
        width = max(len(line[0]) for line in lines)
        return "\n".join(f"{kind:{width}}  {count:>5}  {state}" for kind, count, state in lines)


def report(model: nn.Module) -> Report:
    """Say which of a model's norm layers run on fastnorm, and why the others do not.

    Parameters
    ----------
    model : torch.nn.Module
        It is not changed.

    Returns
    -------
    Report

    Examples
    --------
    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.LazyBatchNorm1d())
    >>> fastnorm.torch.report(fastnorm.torch.convert(model))
    layer            count  converted
    LayerNorm            1  yes
    LazyBatchNorm1d      1  no: it is lazy; convert it after its first call
    all                  2  1
    """
    findings: Findings = {}
    names: dict[tuple[str, str | None], list[str]] = {}
    for name, layer in _norms(model):
        reason = None
        if not isinstance(layer, _classes.Converted):
            plan = _plan(layer, findings)
            reason = str(plan) if isinstance(plan, Unknown) else "skipped, or not yet converted"
        names.setdefault((_classes.class_of(layer).__name__, reason), []).append(name)
    return Report(tuple(Row(kind, tuple(found), why) for (kind, why), found in names.items()))


def _predicate(skip: Any) -> Callable[[str, nn.Module], bool]:
    if callable(skip) and not isinstance(skip, type):
        return skip  # type: ignore[no-any-return]
    classes = () if skip is None else tuple(skip) if isinstance(skip, Iterable) else (skip,)
    if not all(isinstance(cls, type) for cls in classes):
        raise TypeError(f"skip is {skip!r}, but must be classes, or a function of (name, layer)")
    return lambda name, layer: isinstance(layer, classes)


def _norms(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, layer) for name, layer in _classes.named_layers(model) if _is_norm(layer)]


def _is_norm(layer: nn.Module) -> bool:
    """Whether a layer seems to be a norm itself, rather than a block that holds one."""
    if isinstance(layer, (_classes.Converted, *_classes.FAST)):
        return True
    if type(layer).__module__ == "torch.nn.utils.parametrizations":  # Those of weights.
        return False
    is_named = any(_NORM_NAME.search(cls.__name__) for cls in type(layer).__mro__)
    has_eps = any(name in vars(layer) for name in ("eps", "epsilon", "variance_epsilon"))
    tensors = [t for t in _internals.tensors(layer).values() if not is_lazy(t)]
    return (
        is_named or (has_eps and bool(tensors) and all(t.dim() == 1 for t in tensors))
    ) and not any(
        _is_norm(child) or next(child.parameters(), None) is not None
        for name, child in layer.named_children()
        if name != "parametrizations"
    )


def _plan(layer: nn.Module, findings: Findings) -> Callable[[], None] | Unknown:
    """What would convert the layer, or why nothing can."""
    if _classes.is_wrapped(layer):
        return Unknown("a wrapper has replaced its forward")
    base = _classes.torch_base(layer)
    if base is not None:
        if _classes.has_option_names(layer):
            return Unknown("it has an attribute named activation or negative_slope")
        cls, fast = _classes.class_of(layer), _classes.FAST[base]
        new = fast if cls is base else _classes.combined(fast, cls)
        return partial(_classes.set_class, layer, new)

    if isinstance(layer, LazyModuleMixin):
        return Unknown("it is lazy; convert it after its first call")
    key = _probe.fingerprint(layer)
    if key not in findings:
        try:
            findings[key] = _probe.form_of(layer)
        except Unknown as reason:
            findings[key] = reason
    found = findings[key]
    return found if isinstance(found, Unknown) else partial(_probe.adopt, layer, found)
