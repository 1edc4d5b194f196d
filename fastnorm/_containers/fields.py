"""Labelled statistics and masks, for code that knows only arrays: merges, and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy

from fastnorm._arrays import Arithmetic
from fastnorm._containers.base import ROWS, Container, is_dataset, unit_of
from fastnorm._containers.grouping import with_keys
from fastnorm._containers.kinds import is_labelled, opened, owner_of
from fastnorm._containers.matching import arrangement, common_unit

Compute = Callable[[list[Any]], Sequence[Any]]


def fieldwise(
    compute: Compute, fields: dict[str, Any], with_unit: Sequence[bool], by: Any = None
) -> Sequence[Any]:
    """Run `compute` on the fields' numbers, in the order of the first labelled field's labels.

    Its results get those labels, and the means' unit where `with_unit` says so. A field with no
    labels goes by position. With KeyedMoments' `by`, each is first given the keys of them all.
    """
    others = {name: field for name, field in fields.items() if type(field) is not numpy.ndarray}
    if any(map(is_dataset, others.values())):
        from fastnorm._containers.datasets import fieldwise_by_variable

        return fieldwise_by_variable(lambda own: fieldwise(compute, own, with_unit, by), fields)
    if by is not None:
        return _keywise(compute, fields, with_unit, by)
    labelled = {}
    for name, field in others.items():
        if is_labelled(field, name) or unit_of(field):
            labelled[name] = opened(field, name)
            labelled[name].refuse_unit()
    if not labelled:
        return compute(list(fields.values()))

    first, unit = next(iter(labelled.values())), _unit_of_means(labelled.values())
    numbers = {name: in_order_of(first, each) for name, each in labelled.items()}
    results = compute(list((fields | numbers).values()))
    return [
        first.restore(result, unit=unit if has_unit else None)
        for result, has_unit in zip(results, with_unit, strict=True)
    ]


def _unit_of_means(fields: Iterable[Container]) -> str | None:
    return common_unit(each for each in fields if each.name.endswith("mean"))


def _keywise(
    compute: Compute, fields: dict[str, Any], with_unit: Sequence[bool], by: Any
) -> Sequence[Any]:
    kinds = {owner_of(field, name) for name, field in fields.items()}
    if not any(kind.is_labelled for kind in kinds):
        return compute(_padded(fields, by))
    if len(kinds) > 1:
        raise TypeError("moments by key can be merged only with those of the same library")
    parts = [owner_of(field).unkeyed(field, name, by) for name, field in fields.items()]
    if lacking := [own.name for own, _, labels in parts if labels is None]:
        raise ValueError(f"{lacking[0]} lacks the keys {by!r}")
    first, axis, _ = parts[0]
    labels = first.key_kind.united([labels for _, _, labels in parts])
    whole, unit = with_keys(first, axis, labels), _unit_of_means(own for own, _, _ in parts)
    numbers = []
    for own, own_axis, own_labels in parts:
        arrangement(first, with_keys(own, own_axis, own_labels))  # No other label may be dropped.
        numbers.append(arrangement(own, whole)(_numbers(own), 0))
    return [
        first.keyed(result, axis, labels, unit if has_unit else None)
        for result, has_unit in zip(compute(numbers), with_unit, strict=True)
    ]


def _padded(fields: dict[str, Any], axis: int) -> list[Any]:
    """A count of 0 stands for each code beyond a field's own."""
    owners = [Arithmetic(field, name) for name, field in fields.items()]
    groups = max(op.x.shape[axis] for op in owners)
    padded = []
    for op in owners:
        shape = op.x.shape
        padded.append(op.filled((*shape[:axis], groups, *shape[axis + 1 :]), 0, op.x.dtype))
        with op.active():
            padded[-1][(slice(None),) * axis + (slice(shape[axis]),)] = op.x.obj
    return padded


def _numbers(field: Container) -> Any:
    """Whole counts stay so."""
    values = field.filled(math.nan)
    return (
        values.astype(numpy.int64)
        if field.holds_integers and field.name.endswith("count")
        else values
    )


def in_order_of(first: Container, field: Container) -> Any:
    """The values of `field`, which must have the same labels as `first`."""
    values = _numbers(field)
    if field is first or not field.is_labelled:
        return values
    if len(field.axes) != len(first.axes):
        shapes = f"{values.shape}, but {first.name} has {first.values.shape}"
        raise ValueError(f"{field.name} has shape {shapes}")
    is_series = field.is_table and first.is_table and len(field.axes) == 1
    if is_series and field.axes[0].role != first.axes[0].role:
        raise ValueError(f"only one of {first.name} and {field.name} has an entry for each row")
    # The other way round too, so that a label which only `field` has is not dropped.
    arrangement(first, field)
    return arrangement(field, first)(values)


def mask_in_order(x: Any, mask: Any) -> Any:
    """Matched to x by label, if both have labels."""
    if not (is_labelled(mask, "mask") and is_labelled(x, "x")):
        return mask
    own = opened(mask, "mask", is_mask=True)
    return arrangement(own, opened(x, "x"), vector_role=ROWS)(own.filled(False))


def operand_in_order(x: Any, field: Any, name: str, kept: Sequence[bool]) -> Any:
    """Likewise, for any other input of a norm. It may run only along the `kept` axes of x."""
    if not (is_labelled(field, name) and is_labelled(x, "x")):
        return field
    own = opened(field, name)
    values = arrangement(own, opened(x, "x"))(own.filled(math.nan))
    if any(size != 1 for size, is_kept in zip(values.shape, kept, strict=True) if not is_kept):
        raise ValueError(f"{name} runs along the wrong axis of x for this norm")
    return values[(*[slice(None) if is_kept else 0 for is_kept in kept], ...)]
