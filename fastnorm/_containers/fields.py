"""Labelled statistics and masks, for code that knows only arrays: merges, and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from fastnorm._containers.base import ROWS, Container, is_dataset, unit_of
from fastnorm._containers.kinds import is_labelled, opened
from fastnorm._containers.matching import arrangement, common_unit

Compute = Callable[[list[Any]], Sequence[Any]]


def fieldwise(compute: Compute, fields: dict[str, Any], with_unit: Sequence[bool]) -> Sequence[Any]:
    """Run `compute` on the fields' numbers, in the order of the first labelled field's labels.

    Its results get those labels, and the means' unit where `with_unit` says so. A field with no
    labels goes by position.
    """
    others = {name: field for name, field in fields.items() if type(field) is not numpy.ndarray}
    if any(map(is_dataset, others.values())):
        from fastnorm._containers.datasets import fieldwise_by_variable

        return fieldwise_by_variable(lambda own: fieldwise(compute, own, with_unit), fields)
    labelled = {}
    for name, field in others.items():
        if is_labelled(field, name) or unit_of(field):
            labelled[name] = opened(field, name)
            labelled[name].refuse_unit()
    if not labelled:
        return compute(list(fields.values()))

    first = next(iter(labelled.values()))
    unit = common_unit(each for name, each in labelled.items() if name.endswith("mean"))
    numbers = {name: in_order_of(first, each) for name, each in labelled.items()}
    results = compute(list((fields | numbers).values()))
    return [
        first.restore(result, unit=unit if has_unit else None)
        for result, has_unit in zip(results, with_unit, strict=True)
    ]


def in_order_of(first: Container, field: Container) -> Any:
    """The values of `field`, which must have the same labels as `first`."""
    values = field.filled(math.nan)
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
