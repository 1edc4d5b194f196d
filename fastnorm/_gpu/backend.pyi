from collections.abc import Sequence

from fastnorm._arrays import View

def rescale(
    loops: Sequence[tuple[int, Sequence[int]]], operands: Sequence[View], inverse: bool
) -> None: ...
