"""What the public functions need from a labelled container."""

from __future__ import annotations

import sys
from typing import Any


def is_from(obj: object, module: str, *classes: str) -> bool:
    """A library that was never imported cannot have made it."""
    library = sys.modules.get(module)
    for name in classes if library else ():  # noqa: SIM110 (a generator is slower)
        if isinstance(obj, getattr(library, name, ())):
            return True
    return False


class Labels:
    """As it stands, this serves an `x` that has no labels."""

    def __init__(self, x: Any) -> None:
        self.values = x

    def axes_named(self, dim: Any) -> tuple[int, ...]:
        raise TypeError(f"dim is {dim!r}, but only an xarray DataArray has named axes: pass axis")

    def matched(self, operand: Any, name: str, channel_axis: int | None = None) -> Any:
        """A mask, mean or std, without labels of its own and in x's order."""
        return operand

    def target(self, out: Any) -> Any:
        """The array in `out` that is to be written."""
        return out

    def restore(self, result: Any, out: Any) -> Any:
        return result


def positions(own: Any, wanted: Any, name: str) -> Any:
    """Where the pandas Index `own` has each label of `wanted`."""
    if own.equals(wanted):
        return slice(None)
    if not own.is_unique:
        raise ValueError(f"{name} repeats a label, so it cannot be matched to x")
    found = own.get_indexer(wanted)
    if (found < 0).any():
        raise ValueError(f"{name} lacks x's label {wanted[found < 0].tolist()[0]!r}")
    return found
