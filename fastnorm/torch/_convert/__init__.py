"""Chooses the layers of a model that can run on fastnorm, and says what it chose."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from fastnorm.torch import _internals
from fastnorm.torch._convert import classes, conversion
from fastnorm.torch._convert.classes import Layer
from fastnorm.torch._convert.plans import Plan, Planner
from fastnorm.torch._convert.reader import Unknown
from fastnorm.torch._modules.base import Activated
from fastnorm.torch._modules.batch import Model

Skip = Layer | Iterable[Layer] | Callable[[str, nn.Module], bool]

_NEVER_IN_INFERENCE = "only in training: torch's fused inference never calls it"
_NORM_NAME = re.compile(r"(?i:norm(?!al(?!iz)))|RMS|LN$|BN$")


def convert(model: Model, *, skip: Skip | None = None) -> Model:
    """Make a model's norm layers run on fastnorm, in place.

    Only their speed and rounding change. Each stays the same object, of the same class, with the
    same parameters, buffers and hooks. A class that is not torch's is converted only if its code,
    and its results and gradients on small inputs, show that it is a known norm.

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
    >>> fastnorm.torch.report(model).converted, type(model[0]) is torch.nn.LayerNorm
    (1, True)
    """
    is_skipped, norms, planner = _predicate(skip), _norms(model), Planner()
    # Nothing changes until everything is decided, so a predicate that fails leaves no half measure.
    plans = [
        (layer, _plan(layer, planner))
        for name, layer in norms
        if not (isinstance(layer, Activated) or is_skipped(name, layer))
    ]
    for layer, plan in plans:
        if (existing := conversion.conversion_of(layer)) is not None:
            existing.follow(plan)
        elif not isinstance(plan, Unknown):
            conversion.adopt(layer).follow(plan)
    if not any(isinstance(each, Activated) or conversion.conversion_of(each) for _, each in norms):
        found = f":\n{report(model)}" if norms else ": it has no norm layers"
        warnings.warn(f"nothing in the {type(model).__name__} was converted{found}", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place.

    fastnorm's own layers become torch's too. Those that torch has no match for stay: `LayerNorm2d`,
    and any with an `activation`.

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
    >>> fastnorm.torch.report(fastnorm.torch.revert(layer)).converted
    0
    """
    apart = []
    for name, layer in classes.named_layers(model):
        synchronized = getattr(conversion.conversion_of(layer), "synchronizes", False)
        conversion.release(layer)
        if not conversion.is_wrapped(layer) and classes.to_torchs(layer):
            synchronized = "process_group" in vars(layer)
        if synchronized and not isinstance(layer, nn.SyncBatchNorm):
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
        A class's name, the names of its layers, and why fastnorm does not run them, or does so only
        in training (None if it always does).
    converted, total : int
        How many layers are converted, and how many norm layers there are.
    """

    rows: tuple[Row, ...]

    @property
    def converted(self) -> int:
        return sum(len(row.names) for row in self.rows if row.reason in (None, _NEVER_IN_INFERENCE))

    @property
    def total(self) -> int:
        return sum(len(row.names) for row in self.rows)

    def __repr__(self) -> str:
        lines = [("layer", "count", "converted")]
        for kind, names, reason in self.rows:
            state = (
                reason if reason == _NEVER_IN_INFERENCE else f"no: {reason}" if reason else "yes"
            )
            lines.append((kind, str(len(names)), str(state)))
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
    names: dict[tuple[str, str | None], list[str]] = {}
    norms, planner = _norms(model), Planner()
    bypassed = {
        id(norm)
        for block in model.modules()
        if _is_fused(block)
        for norm in (block.norm1, block.norm2)
    }
    for name, layer in norms:
        reason = _reason(layer, planner) or (_NEVER_IN_INFERENCE if id(layer) in bypassed else None)
        names.setdefault((classes.class_of(layer).__name__, reason), []).append(name)
    return Report(tuple(Row(kind, tuple(found), why) for (kind, why), found in names.items()))


def _reason(layer: nn.Module, planner: Planner) -> str | None:
    """Why the layer does not run on fastnorm."""
    if isinstance(layer, Activated):
        return None
    plan, existing = _plan(layer, planner), conversion.conversion_of(layer)
    if isinstance(plan, Unknown):
        return str(plan)
    if existing is None:
        return "skipped, or not yet converted"
    if existing.goes_beneath or (existing.form is not None and existing.form.holds(layer)):
        return None
    return "its settings or code have changed; convert it again"


def _is_fused(block: Any) -> bool:
    """Whether, in inference, torch reads the block's weights and calls none of its layers."""
    return (
        type(block).forward is nn.TransformerEncoderLayer.forward
        and bool(block.activation_relu_or_gelu)
        and block.self_attn.batch_first
        and block.self_attn.in_proj_bias is not None
        and block.self_attn.num_heads % 2 == 0
    )


def _predicate(skip: Any) -> Callable[[str, nn.Module], bool]:
    if callable(skip) and not isinstance(skip, type):
        return skip  # type: ignore[no-any-return]
    kinds = () if skip is None else tuple(skip) if isinstance(skip, Iterable) else (skip,)
    if not all(isinstance(cls, type) for cls in kinds):
        raise TypeError(f"skip is {skip!r}, but must be classes, or a function of (name, layer)")
    return lambda name, layer: isinstance(layer, kinds)


def _norms(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, layer) for name, layer in classes.named_layers(model) if _is_norm(layer)]


def _is_norm(layer: nn.Module) -> bool:
    """Whether a layer seems to be a norm itself, rather than a block that holds one."""
    if isinstance(layer, (Activated, *classes.KINDS)):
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


def _plan(layer: nn.Module, planner: Planner) -> Plan:
    if conversion.is_wrapped(layer) and conversion.conversion_of(layer) is None:
        return Unknown("a wrapper has replaced its forward")
    return planner.plan(layer)
