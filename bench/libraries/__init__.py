"""Each library's ways to compute a case.

A module here has `forms(inputs)`, which yields nothing where the library lacks the operator or the
type. The first form is the library's own operator for that norm. Where others can be faster, they
follow, and the benchmark keeps the fastest that is right. Those in `WITH_BACKWARD` also have
`forward_backward_forms(inputs)`.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from bench.inputs import Inputs, to_torch
from bench.timing import Call

MODULES = {
    "eager": "torch_eager",
    "compile": "torch_compile",
    "ort": "ort",
    "openvino": "ov",
    "onednn": "onednn",
    "numpy": "numpy_zscore",
    "scipy": "scipy_zscore",
}
WITH_BACKWARD = ("eager", "onednn")


@dataclass(frozen=True)
class Form:
    """`call` returns its result, or a tuple that starts with it, unless it writes it to `out`."""

    name: str
    call: Call
    out: torch.Tensor | None = None

    def result(self) -> torch.Tensor:
        if self.out is not None:
            # The buffer is shared, and may hold another contender's right answer.
            self.out.fill_(torch.nan)
            self.call()
            return self.out
        returned = self.call()
        return to_torch(returned[0] if isinstance(returned, tuple) else returned)


def peer_forms(peer: str, inputs: Inputs, *, backward: bool = False) -> Iterator[Form]:
    """The peer's forms. A peer that is not asked for is never imported."""
    module = importlib.import_module(f"{__name__}.{MODULES[peer]}")
    return module.forward_backward_forms(inputs) if backward else module.forms(inputs)
