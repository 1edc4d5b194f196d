"""Which container an argument is."""

from __future__ import annotations

import sys
from functools import lru_cache
from importlib import import_module
from typing import Any

from fastnorm._containers.base import Container

# A library and its classes, then the file and the class here that read them.
READ = [
    ("pandas", ("DataFrame", "Series"), "pandas", "Pandas"),
    ("xarray", ("DataArray", "Variable"), "xarray", "Xarray"),
    ("polars", ("DataFrame", "Series"), "polars", "Polars"),
    ("pyarrow", ("Table", "RecordBatch", "ChunkedArray", "Array"), "arrow", "Arrow"),
    ("numpy.ma", ("MaskedArray",), "masked", "MaskedContainer"),
    ("torch", ("Tensor",), "tensors", "TensorContainer"),
]
# A library and its classes, then what to pass in their place.
REFUSED = [
    ("dask.dataframe", ("DataFrame", "Series"), "{}.compute(), or {}.to_dask_array() to stay lazy"),
    ("polars", ("LazyFrame",), "{}.collect()"),
    ("xarray", ("DataTree",), "one of its Datasets, or use its map_over_datasets()"),
    ("xarray", ("Dataset",), "one of its variables"),
    ("pandas.api.typing", ("DataFrameGroupBy", "SeriesGroupBy"), "zscore to {}.transform()"),
    (
        "polars.dataframe.group_by",
        ("GroupBy",),
        "`lambda group: group.with_columns(zscore(group[columns]))` to {}.map_groups()",
    ),
    ("pandas.api.typing", ("Resampler",), "zscore to {}.transform()"),
    ("pyarrow", ("TableGroupBy",), "each group's rows as a table"),
    ("xarray.core.groupby", ("GroupBy",), "zscore to {}.map()"),
]


def opened(obj: Any, name: str, is_mask: bool = False) -> Container:
    """`name` is for errors."""
    cls: type = type(obj)
    return _kind_of(cls, name)(obj, name, is_mask)


def is_labelled(obj: Any, name: str) -> bool:
    cls: type = type(obj)
    return _kind_of(cls, name).is_labelled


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
