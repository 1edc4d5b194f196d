"""polars DataFrames and Series."""

from __future__ import annotations

from typing import Any

import polars

from fastnorm._containers.columnar import Columnar


class Polars(Columnar):
    def built(self, matrix: Any, names: list[str], with_nulls: list[str], is_column: bool) -> Any:
        source = self.frame.to_native()
        frame = polars.DataFrame(dict(zip(names, matrix.T, strict=True)))
        frame = frame.with_columns(
            polars.when(source[name].is_not_null()).then(frame[name]).alias(name)
            for name in with_nulls
        )
        return frame.to_series() if is_column else frame
