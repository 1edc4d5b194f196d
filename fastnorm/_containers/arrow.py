"""Arrow's tables, record batches and arrays."""

from __future__ import annotations

from typing import Any

import numpy
import pyarrow
from pyarrow import compute

from fastnorm._containers.columnar import Columnar


class Arrow(Columnar):
    def __init__(self, obj: Any, name: str, is_mask: bool = False) -> None:
        self.is_chunked = isinstance(obj, pyarrow.Table | pyarrow.ChunkedArray)
        if not self.is_chunked:  # Narwhals reads only those.
            obj = (pyarrow.chunked_array if isinstance(obj, pyarrow.Array) else pyarrow.table)(obj)
        super().__init__(obj, name, is_mask)

    def as_floats(self, frame: Any, is_narrow: bool) -> Any:
        """Narwhals' cast is Arrow's safe one, which refuses to round a large integer."""
        wanted = pyarrow.float32() if is_narrow else pyarrow.float64()
        schema = pyarrow.schema([(name, wanted) for name in self.names])
        return frame.to_native().cast(schema, safe=False)

    def matrix(self, frame: Any) -> Any:
        """Narwhals would interleave the columns, which takes three times as long."""
        return numpy.stack([column.to_numpy() for column in frame.to_native().columns]).T

    def built(self, matrix: Any, names: list[str], with_nulls: list[str], is_column: bool) -> Any:
        source = self.frame.to_native()
        arrays = dict(zip(names, map(pyarrow.array, matrix.T), strict=True))
        for name in with_nulls:
            arrays[name] = compute.if_else(
                source[name].is_null().combine_chunks(), None, arrays[name]
            )
        if is_column:
            return pyarrow.chunked_array(arrays.values()) if self.is_chunked else arrays[names[0]]
        return (pyarrow.table if self.is_chunked else pyarrow.record_batch)(arrays)
