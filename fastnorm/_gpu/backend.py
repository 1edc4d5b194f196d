"""The back end for arrays on a GPU: a call becomes a plan, and the plan's launches are queued.

Everything goes to CuPy's current device and stream, which the front end has entered. Nothing here
waits for the device or copies from it, so a call can be captured in a graph.
"""

from __future__ import annotations

from fastnorm._gpu.launcher import Call, launch
from fastnorm._gpu.plan import ABSENT, Options, plan_backward, plan_forward, plan_requantize
from fastnorm._gpu.walk import Tuning

TUNING = Tuning()


def forward(call: Call) -> None:
    at, types = call.addresses, call.types
    options = _options(call)._replace(given=types["given_var"] != ABSENT)
    publishes = any(at[name] for name in ("mean", "var", "rstd", "count", "running_mean"))
    plan = plan_forward(call.loops, options, publishes, TUNING)
    # The statistics that the caller does not want still pass from one kernel to the next.
    launch(plan, call, mean=plan.partials, rstd=plan.partials + plan.statistics)


def backward(call: Call) -> None:
    at, options = call.addresses, _options(call)
    options = options._replace(
        bias=options.bias if options.activation else ABSENT,
        given=at["given_dy"] != 0,
        frozen=bool(call.numbers["frozen"]) and not at["given_dy"],
    )
    parameters = bool(at["dweight"] or at["dbias"])
    plan = plan_backward(call.loops, options, parameters, at["count"] != 0, TUNING)
    launch(plan, call, projections=plan.partials)


def requantize(call: Call) -> None:
    launch(plan_requantize(call.loops, _options(call), TUNING), call)


def _options(call: Call) -> Options:
    at, types, numbers = call.addresses, call.types, call.numbers
    full_size = ("x", "y", "residual", "total", "dy", "dtotal", "dx")
    return Options(
        **{name: types[name] for name in (*full_size, "weight", "bias")},
        masked=at["mask"] != 0,
        centred=bool(numbers["centred"]),
        scaling=numbers["scaling"],
        activation=numbers["activation"],
        corrected=numbers["ddof"] != 0,
        skips_nan=bool(numbers["skips_nan"]),
        aligned=not any(at[name] % 16 for name in full_size),
        aligned_small=not (at["weight"] | at["bias"] | at["mask"]) % 16,
    )
