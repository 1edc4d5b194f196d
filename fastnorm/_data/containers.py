"""Which container an argument is."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import numpy

from fastnorm._arrays import view
from fastnorm._data import plain
from fastnorm._data.labels import Labels, is_from


def opened(x: Any) -> tuple[Labels, Any]:
    """x's labels, whose `values` have a shape, and the holder of those values."""
    if type(x) is numpy.ndarray:
        return Labels(x), plain
    labels = _labels_of(x)
    if is_from(labels.values, "dask.array", "Array"):
        return labels, import_module("fastnorm._data.dask")
    if is_from(labels.values, "numpy.ma", "MaskedArray"):
        return labels, import_module("fastnorm._data.masked")
    labels.values = view(labels.values, "x").obj
    return labels, plain


def without_index(obj: Any, name: str) -> Any:
    if not is_from(obj, "pandas", "Series", "DataFrame"):
        return obj
    return import_module("fastnorm._data.pandas").by_position(obj, name)


def operand(value: Any, name: str, missing: float) -> Any:
    """A mask, mean or std, as a plain array or a Dask one. `missing` fills what is masked."""
    if type(value) is numpy.ndarray:
        return value
    if is_from(value, "xarray", "DataArray"):
        value = value.data
    if is_from(value, "dask.array", "Array"):
        return sys.modules["dask.array"].ma.filled(value, missing)
    if is_from(value, "numpy.ma", "MaskedArray"):
        value = numpy.where(value.mask, missing, value.data)
    return view(value, name).obj


def _labels_of(x: Any) -> Labels:
    if is_from(x, "pandas", "Series", "DataFrame"):
        from fastnorm._data.pandas import Table

        return Table(x)
    if is_from(x, "xarray", "DataArray"):
        from fastnorm._data.xarray import Named

        return Named(x)
    if is_from(x, "xarray", "Dataset", "DataTree"):
        raise TypeError(f"x is a {type(x).__name__}: pass one of its variables, or use its map()")
    if is_from(x, "dask.dataframe", "Series", "DataFrame"):
        raise TypeError("x is a Dask table, which would be loaded whole: pass x.to_dask_array()")
    return Labels(x)
