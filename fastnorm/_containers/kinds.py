"""Which container an argument is."""

from __future__ import annotations

import sys
from functools import lru_cache
from importlib import import_module
from typing import Any

from fastnorm._containers.base import Container, is_dataset

# A library and its classes, then the file and the class here that read them.
READ = [
    ("pandas", ("DataFrame", "Series"), "pandas", "Pandas"),
    ("xarray", ("DataArray", "Variable"), "xarray", "Xarray"),
    ("polars", ("DataFrame", "Series"), "polars", "Polars"),
    ("pyarrow", ("Table", "RecordBatch", "ChunkedArray", "Array"), "arrow", "Arrow"),
    ("numpy.ma", ("MaskedArray",), "masked", "MaskedContainer"),
    ("torch", ("Tensor",), "tensors", "TensorContainer"),
]
BY_KEYS = "the data itself, with its keys as by="
# A library and its classes, then what to pass in their place.
REFUSED = [
    ("dask.dataframe", ("DataFrame", "Series"), "{}.compute(), or {}.to_dask_array() to stay lazy"),
    ("polars", ("LazyFrame",), "{}.collect()"),
    ("xarray", ("DataTree",), "one of its Datasets, or use its map_over_datasets()"),
    ("xarray", ("Dataset",), "one of its variables"),
    ("pandas.api.typing", ("DataFrameGroupBy", "SeriesGroupBy", "Resampler"), BY_KEYS),
    ("pandas.api.typing", ("Rolling", "Expanding"), "the data itself, with window="),
    ("polars.dataframe.group_by", ("GroupBy",), BY_KEYS),
    ("pyarrow", ("TableGroupBy",), BY_KEYS),
    ("xarray.core.groupby", ("GroupBy",), BY_KEYS),
]


def opened(obj: Any, name: str, is_mask: bool = False) -> Container:
    """`name` is for errors."""
    cls: type = type(obj)
    return _kind_of(cls, name)(obj, name, is_mask)


def is_labelled(obj: Any, name: str) -> bool:
    cls: type = type(obj)
    return _kind_of(cls, name).is_labelled


def owner_of(obj: Any, name: str = "x") -> type[Container]:
    """The kind that knows its columns. It need not be one that can be opened."""
    if is_dataset(obj):
        return _kind_of(sys.modules["xarray"].DataArray, name)
    cls: type = type(obj)
    return _kind_of(cls, name)


@lru_cache(256)
def _kind_of(cls: type, name: str) -> type[Container]:
    """The answer cannot change, since a class's library was imported before the class existed."""
    for library, classes, file, kind in READ:
        if _is_among(cls, library, classes):
            found: type[Container] = getattr(import_module(f"fastnorm._containers.{file}"), kind)
            return found
    for library, classes, advice in REFUSED:
        if _is_among(cls, library, classes):
            raise TypeError(
                f"{name} is a {cls.__name__} of {library.partition('.')[0]}, which is not read as "
                f"it stands: pass {advice.replace('{}', name)}"
            )
    return Container


def _is_among(cls: type, library: str, classes: tuple[str, ...]) -> bool:
    return any(issubclass(cls, getattr(sys.modules.get(library), name, ())) for name in classes)
