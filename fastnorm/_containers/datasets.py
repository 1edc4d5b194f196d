"""xarray Datasets, which are done variable by variable."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import xarray

from fastnorm._containers.xarray import dims_named
from fastnorm._results import Moments

# The key in a statistic's `attrs` of the variables that lacked the reduced dims.
PASSED = "fastnorm_passes_through"


def scored(score: Callable[..., Any], x: Any, dim: Any) -> Any:
    """`score` takes a DataArray and `dim`."""
    return x.assign(_over_dims(score, x, dim))


def measured(measure: Callable[..., Moments], x: Any, dim: Any) -> Moments:
    """The fields note what was left out, so that `rescaled` can tell it from a gap."""
    found = _over_dims(measure, x, dim)
    passed = [key for key in x.data_vars if key not in found]
    fields = {key: (each.count, each.mean, each.var) for key, each in found.items()}
    count, mean, var = _gathered(fields, 3, {PASSED: passed} if passed else {})
    return replace(next(iter(found.values()), Moments(0, 0, 0)), count=count, mean=mean, var=var)


def rescaled(rescale: Callable[[Any], Any], x: Any, statistics: Iterable[Any], dim: Any) -> Any:
    """`dim` is that of any keys. A variable that lacks it passes through."""
    passed = {
        key
        for statistic in statistics
        if isinstance(statistic, xarray.Dataset)
        for key in numpy.ravel(
            statistic.attrs.get(PASSED, ())
        ).tolist()  # A file may hold one bare.
        if key not in statistic
    }
    passed |= {key for key in x if dim is not None and dim not in x[key].dims}
    return x.assign(_each(lambda key: rescale(x[key]), [key for key in x if key not in passed]))


def fieldwise_by_variable(
    compute: Callable[[dict[str, Any]], Sequence[Any]], fields: dict[str, Any]
) -> list[Any]:
    datasets = {name: field for name, field in fields.items() if isinstance(field, xarray.Dataset)}
    first = next(iter(datasets.values()))
    keys = dict.fromkeys(key for dataset in datasets.values() for key in dataset)
    if not keys:
        raise ValueError(f"{next(iter(datasets))} is a Dataset with no variables")

    def of_variable(key: Hashable) -> Sequence[Any]:
        return compute(fields | {name: variable(d, key, name) for name, d in datasets.items()})

    found = _each(of_variable, keys)
    attrs = {PASSED: first.attrs[PASSED]} if PASSED in first.attrs else {}
    return _gathered(found, len(next(iter(found.values()))), attrs)


def variable(dataset: Any, key: Hashable, name: str) -> Any:
    if key not in dataset.data_vars:
        raise ValueError(f"{name} lacks the variable {key!r}")
    return dataset[key]


def _over_dims(function: Callable[..., Any], x: Any, dim: Any) -> dict[Hashable, Any]:
    dims = dims_named(dim, tuple(x.dims))
    own = {key: [each for each in dims if each in array.dims] for key, array in x.items()}
    return _each(lambda key: function(x[key], dim=own[key]), [key for key in own if own[key]])


def _each(function: Callable[[Any], Any], keys: Iterable[Hashable]) -> dict[Hashable, Any]:
    results = {}
    for key in keys:
        try:
            results[key] = function(key)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"in the variable {key!r}, {error}") from error
    return results


def _gathered(found: Mapping[Hashable, Sequence[Any]], count: int, attrs: Any) -> list[Any]:
    return [
        xarray.Dataset({key: fields[at] for key, fields in found.items()}, attrs=dict(attrs))
        for at in range(count)
    ]
