"""Keeps what was worked out from a layer's small arrays, for as long as their values stay.

Inference repeats them on every call, and the work on them takes longer than a small kernel.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy

T = TypeVar("T")

PLAIN = frozenset({bool, int, float, numpy.float32, numpy.float64})
kept: dict[int, tuple[list[Any], Any]] = {}


def remembered(work_out: Callable[..., T], inputs: tuple[Any, ...], *context: object) -> T:
    """`work_out(*inputs)`, which may also depend on `context`. It goes with the first input."""
    owner, marks = inputs[0], list(context)
    for value in inputs:
        kind = type(value)
        if kind in PLAIN:
            marks += kind, value
        elif kind is numpy.ndarray:
            marks += kind, value.dtype, value.shape, value.tobytes()
        else:
            return work_out(*inputs)

    entry = kept.get(id(owner))
    if entry is None or entry[0] != marks:
        result = work_out(*inputs)
        if entry is None:
            weakref.finalize(owner, kept.pop, id(owner), None)
        entry = kept[id(owner)] = marks, result
    return entry[1]
