"""Queues a plan's kernels, which are compiled once for each specialization."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

from fastnorm._arrays import Library
from fastnorm._codes import DType
from fastnorm._gpu import compiler
from fastnorm._gpu.plan import Loops, Plan

# `struct Call` of kernels/call.cuh, in its order.
POINTERS = (
    *("x", "y", "residual", "total", "dy", "dtotal", "dx", "weight", "bias", "mask"),
    *("mean", "rstd", "var", "given_dy", "given_dy_xhat", "count", "given_count"),
)
BUFFERS = ("given_mean", "given_var", "running_mean", "running_var", "dweight", "dbias")
SCRATCH = ("partials", "projections")
NUMBERS = ("eps", "negative_slope", "momentum", "ddof", "unbiased")
_CALL = struct.Struct(f"={len(POINTERS)}Q{'Qq' * len(BUFFERS)}2Q4dq")
_CALL_TYPE = np.dtype(f"V{_CALL.size}")


class Call(NamedTuple):
    """The Call of _call.pxd, by its fields' names. An absent array is at 0, with type ABSENT."""

    loops: Loops
    addresses: dict[str, int]
    types: dict[str, Any]
    numbers: dict[str, Any]
    library: Library  # allocates the scratch
    device: int


def launch(plan: Plan, call: Call, **in_scratch: int) -> None:
    """`in_scratch` says where the plan's statistics go, unless the call has arrays for them."""
    # All are compiled first, so that a failure leaves nothing half written.
    kernels = [compiler.kernel_for(each.variant) for each in plan.launches]
    at = dict.fromkeys(SCRATCH, 0) | call.addresses
    if size := plan.partials + 2 * plan.statistics:
        # The library's pool hands this memory out again only to later work on this stream.
        scratch = call.library.empty((size,), (1,), DType.FLOAT64, call.device)
        at["partials"] = call.library.address(scratch)
        for name, offset in in_scratch.items():
            if plan.statistics and not at[name]:
                at[name] = at["partials"] + 8 * offset

    packed = _CALL.pack(
        *[at[name] for name in POINTERS],
        *[field for name in BUFFERS for field in (at[name], call.types[name])],
        *[at[name] for name in SCRATCH],
        *[call.numbers[name] for name in NUMBERS],
    )
    # CuPy passes a NumPy array of one element by value.
    argument = np.frombuffer(packed, _CALL_TYPE)
    for kernel, ((*_, layout), blocks, walk) in zip(kernels, plan.launches, strict=True):
        kernel((blocks,), (layout.threads,), (argument, walk), shared_mem=layout.shared_bytes)
