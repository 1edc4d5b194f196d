from typing import Any

import torch
from torch import Tensor, nn

from fastnorm.torch._spec import Spec

MISSING: object

def member(own: dict[str, Any], name: str) -> Any: ...

class Case:
    def __init__(
        self,
        spec: Spec,
        momentum: float | None,
        counts: bool,
        order: list[int] | None,
        wide: torch.dtype,
        narrow: torch.dtype | None,
    ) -> None: ...

class Entry:
    cls: type
    keyword: str
    axes: tuple[int, ...]
    names: tuple[str | None, ...]
    then: tuple[str, ...]
    guards: tuple[tuple[Any, str, Any], ...]
    settings: tuple[tuple[str, Any], ...]
    presence: tuple[tuple[str, bool], ...]
    adds_one: bool
    flattens: bool
    cases: dict[bytes, Case | None]
    def holds(self, layer: nn.Module) -> bool: ...
    def run(self, layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...
    def try_on(self, layer: nn.Module, case: Case, x: Tensor) -> Tensor: ...
