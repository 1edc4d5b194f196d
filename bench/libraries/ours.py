"""fastnorm, through its public functions, on NumPy arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import fastnorm
from bench.inputs import INPUT_RANGE, OUTPUT_RANGE, Inputs, to_numpy
from bench.libraries import Form
from fastnorm.compat import mxnet


def forward(inputs: Inputs) -> Form:
    """The call that allocates its output."""
    bind = _bind_quantized if inputs.case.is_quantized else _bind_forward
    return Form("allocating", bind(inputs))


def forward_into(inputs: Inputs) -> Form:
    """The call with `out=`."""
    buffers = {"out": to_numpy(inputs.out)}
    if inputs.case.residual:
        buffers["total_out"] = to_numpy(inputs.empty(inputs.dtype))
    return Form("out=", partial(_bind_forward(inputs), **buffers), inputs.out)


def forward_backward(inputs: Inputs, *, into: bool = False) -> Form:
    """Forward, then every gradient. `into` writes both `y` and `dx` to the reused buffer."""
    name, parameters, keywords = _signature(inputs)
    buffer = {"out": to_numpy(inputs.out)} if into else {}
    norm = partial(_bind_forward(inputs), return_stats=True, **buffer)
    backward = partial(getattr(fastnorm, f"{name}_backward"), **keywords, **buffer)
    x, dy = to_numpy(inputs.x), to_numpy(inputs.dy)

    def step() -> object:
        _y, stats = norm()
        return backward(dy, x, stats, *parameters)

    def residual_step() -> object:
        _y, total, stats = norm()
        return backward(dy, dy, total, stats, *parameters)

    return Form("forward and backward", residual_step if inputs.case.residual else step)


def _bind_forward(inputs: Inputs) -> partial:
    name, parameters, keywords = _signature(inputs)
    case = inputs.case
    if case.op in ("batch", "inference"):
        keywords |= {
            "running_mean": to_numpy(inputs.running_mean),
            "running_var": to_numpy(inputs.running_var),
            "training": case.op == "batch",
        }
    arrays = (inputs.x, inputs.residual) if case.residual else (inputs.x,)
    return partial(getattr(fastnorm, name), *map(to_numpy, arrays), *parameters, **keywords)


def _bind_quantized(inputs: Inputs) -> partial:
    arrays = (inputs.x, inputs.weight, inputs.bias, inputs.running_mean, inputs.running_var)
    return partial(
        mxnet.quantized_batch_norm,
        *map(to_numpy, arrays),
        *np.float32([[-INPUT_RANGE], [INPUT_RANGE]]),
        min_calib_range=-OUTPUT_RANGE,
        max_calib_range=OUTPUT_RANGE,
        eps=inputs.case.eps,
    )


def _signature(inputs: Inputs) -> tuple[str, list[Any], dict[str, Any]]:
    """The function's name, and the arguments that forward and backward share."""
    case = inputs.case
    name = {"mvn": "mvn", "inference": "batch_norm"}.get(case.op, f"{case.op}_norm")
    parameters = [
        case.groups if case.op == "group" else None,
        to_numpy(inputs.weight),
        to_numpy(inputs.bias),
    ]
    keywords = {
        "axis": case.axes if case.op == "mvn" else None,
        "mask": to_numpy(inputs.mask),
        "activation": case.activation,
    }
    return (
        f"add_{name}" if case.residual else name,
        [value for value in parameters if value is not None],
        {key: value for key, value in keywords.items() if value is not None},
    )
