"""What each argument means, written once. `@documented` puts it in a function's docstring."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Each is a type, then a meaning.
PARAMETERS = {
    "x": """array
        A NumPy or CuPy array, a torch tensor, or anything that NumPy can convert, of a float,
        integer or boolean type, in any layout. Results are of its kind and on its device, and a
        full-size one has its type and memory order.""",
    "dy": """array
        The gradient of the forward call's `y`, in its shape.""",
    "stats": """Stats
        What the forward call returned with ``return_stats=True``. Pass the same parameters, mask
        and options as in that call.""",
    "residual": """array
        Added to `x`, whose shape it has.""",
    "total": """array
        The sum that the forward call returned.""",
    "dtotal": """array or None
        The gradient that reaches `total` from its other uses.""",
    "num_groups": """int
        How many groups of adjacent channels there are. It must divide the number of channels.""",
    "weight": """array, optional
        Multiplies the normalized values. Any float type.""",
    "bias": """array, optional
        Added after the weight. Any float type.""",
    "running_mean": """array, optional
        One running mean for each channel. Give it with `running_var`.""",
    "running_var": """array, optional
        One running variance for each channel.""",
    "training": """bool
        Normalize with the batch's statistics, and update the running ones in place.""",
    "momentum": """float
        The batch's share in the update, from 0 to 1.""",
    "unbiased": """bool
        Apply Bessel's correction to the variance that enters `running_var`.""",
    "axis": """int, sequence of int or None
        The axes that a statistic spans. None means all, and ``()`` makes each value its own.""",
    "channel_axis": """int
        The axis of the channels: 1 for NCHW, -1 for NHWC.""",
    "normalize_variance": """bool
        If false, only the mean is removed.""",
    "eps": """float
        Keeps the divisor from 0. Finite, and 0 or more. Where the divisor is 0, so is `rstd`.""",
    "eps_mode": """{"inside_sqrt", "outside_sqrt"}
        Whether the divisor is ``sqrt(var + eps)`` or ``sqrt(var) + eps``.""",
    "mask": """array of bool or int, optional
        True, or 1, where `x` is valid. It has `x`'s rank, and each size is 1 or `x`'s own. Other
        positions affect nothing, even if NaN, and a full-size result is 0 there.""",
    "activation": """{"relu", "leaky_relu", "silu", "gelu", "gelu_tanh"}, optional
        Applied after the bias, in the same pass. Backward computes it again from the input.""",
    "negative_slope": """float
        The slope of "leaky_relu" below 0.""",
    "moments": """Moments, optional
        Statistics to use instead of `x`'s own. Backward treats them as constants.""",
    "sums": """GradSums, optional
        The total of every shard's `batch_norm_grad_sums`. `dx` is then that of the one big batch,
        even if `stats` is frozen; `dweight` and `dbias` stay this shard's.""",
    "needs": """three bools
        Whether `dx`, `dweight` and `dbias` are wanted. The others are None, and cost nothing.""",
    "out": """array, optional
        Receives `y`, or in backward `dx`, and is returned. It must have that result's shape and
        type, and may be an input.""",
    "total_out": """array, optional
        Receives `total`, as `out` does `y`.""",
    "return_stats": """bool
        Also return the `Stats` that backward needs.""",
}


def documented(function: Function, glossary: dict[str, str] = PARAMETERS) -> Function:
    """Add the arguments that the docstring's own Parameters section, if it has one, leaves out."""
    if function.__doc__ is None:  # python -OO
        return function
    text = inspect.cleandoc(function.__doc__)
    head, *tail = re.split(r"(\n(?:Returns|Examples)\n)", text, maxsplit=1)
    summary, _, own = head.partition("\nParameters\n----------\n")
    written = dict(re.findall(r"^(\w+) : (.*(?:\n .*)*)", own, re.MULTILINE))
    entries = [
        f"{name} : {written.get(name) or glossary[name].replace(' ' * 8, ' ' * 4)}\n"
        for name in inspect.signature(function).parameters
    ]
    function.__doc__ = "".join([summary, "\nParameters\n----------\n", *entries, *tail])
    return function
