"""One small, valid call of each public function, with every array that it can take.

A call is a dict of arguments by name. "stats.mean" stands for that field of `stats`.
"""

from dataclasses import fields, is_dataclass

import numpy as np
import pytest

import fastnorm
from tests.support.bounds import assert_same_bits

SHAPE = (3, 4, 5)
RECORDS = {"stats": fastnorm.Stats, "moments": fastnorm.Moments, "sums": fastnorm.GradSums}
STATISTICS = {"batch": (4,), "instance": (3, 4), "group": (3, 2), "layer": (3, 4), "mvn": (4,)}


def values(seed, shape=SHAPE, dtype=np.float32):
    """Small positive integers, which every type holds exactly."""
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def catalogue():
    calls = {}
    fusions = {"activation": "leaky_relu", "negative_slope": 0.25}
    channels = {"weight": values(1, 4), "bias": values(2, 4), "channel_axis": 1, **fusions}
    row = {"weight": values(1, 5), "axis": -1, **fusions}
    norms = {
        "batch_norm": channels,
        "instance_norm": channels | {"weight": values(1, (3, 4))},
        "group_norm": channels | {"num_groups": 2},
        "layer_norm": row | {"bias": values(2, 5)},
        "rms_norm": row,
        "mvn": {"axis": (0, 2), "normalize_variance": True, "eps_mode": "outside_sqrt", "eps": 0.5},
    }
    mask = values(3, (3, 1, 5)) > 25
    for name, options in norms.items():
        shape = STATISTICS[name.removesuffix("_norm").replace("rms", "layer")]
        mean, var = values(4, shape, float), values(5, shape, float)
        forward = {"x": values(0), "eps": 0.5, "out": values(6), "return_stats": True, **options}
        backward = {
            "dy": values(7),
            "stats.mean": None if name == "rms_norm" else mean,
            "stats.rstd": var,
            "stats.frozen": False,
            "needs": (True, True, True),
            "out": values(6),
            **options,
        }
        calls[name] = forward | {"mask": mask}
        calls[f"{name}_backward"] = backward | {"x": values(0), "mask": mask}
        if name in ("layer_norm", "rms_norm"):
            calls[f"add_{name}"] = forward | {"residual": values(8), "total_out": values(9)}
            calls[f"add_{name}_backward"] = backward | {"total": values(0), "dtotal": values(8)}
        else:
            given = {"count": values(10, shape, np.int64), "mean": mean, "var": var}
            calls[f"{name}:moments"] = forward | {f"moments.{k}": v for k, v in given.items()}

    running = {"running_mean": values(11, 4), "running_var": values(12, 4)}
    blend = {"training": True, "momentum": 0.25, "unbiased": True}
    calls["batch_norm:inference"] = calls["batch_norm"] | running
    calls["batch_norm"] |= running | blend
    calls["batch_norm:moments"] |= running | blend
    backward = calls["batch_norm_backward"]
    calls["batch_norm_grad_sums"] = without(backward, "needs", "out")
    calls["batch_norm_backward:sums"] = backward | {
        "sums.count": values(13, 4, np.int64),
        "sums.dy": values(14, 4, float),
        "sums.dy_xhat": values(15, 4, float),
    }
    calls["moments"] = {"x": values(0), "axis": (0, 2), "mask": mask}
    calls["group_moments"] = {"x": values(0), "num_groups": 2, "channel_axis": 1, "mask": mask}
    calls["fold_batch_norm"] = running | {"weight": values(1, 4), "bias": values(2, 4), "eps": 0.5}
    return calls


def without(given, *names):
    return {name: value for name, value in given.items() if name not in names}


def unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    copy[...] = array
    return copy


def mapped(function, given):
    return {k: function(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}


CALLS = catalogue()
each_call = pytest.mark.parametrize("call", CALLS)


def arguments(call, **changes):
    return mapped(np.copy, CALLS[call]) | changes


def arrays(call):
    return [name for name, value in CALLS[call].items() if isinstance(value, np.ndarray)]


def targets(call):
    """The arguments that the call writes."""
    running = ("running_mean", "running_var") if CALLS[call].get("training") else ()
    return [name for name in arrays(call) if name in ("out", "total_out", *running)]


def sources(call):
    return [name for name in arrays(call) if name not in targets(call)]


def leader(call):
    """The argument that decides the library and the type of the results."""
    return next(name for name in ("x", "total", "running_mean") if name in CALLS[call])


def run(call, given):
    """The call's result, flattened to a list of arrays."""
    plain = {name: value for name, value in given.items() if "." not in name}
    for name, record in RECORDS.items():
        own = {k.split(".")[1]: v for k, v in given.items() if k.startswith(f"{name}.")}
        if own and name not in plain:
            plain[name] = record(**own)
    return flattened(getattr(fastnorm, call.split(":")[0])(**plain))


def flattened(result):
    if is_dataclass(result):
        result = tuple(getattr(result, field.name) for field in fields(result) if field.init)
    if isinstance(result, tuple):
        return [array for each in result for array in flattened(each)]
    return [] if result is None or isinstance(result, bool) else [result]


def outcome(call, given):
    """NumPy copies of all that the call returns or writes."""
    return [on_host(each) for each in run(call, given) + [given[name] for name in written(given)]]


def written(given):
    return ("running_mean", "running_var") if given.get("training") is not None else ()


def on_host(array):
    array = array if isinstance(array, np.ndarray) else array.detach().resolve_neg().numpy()
    return np.array(array, array.dtype.newbyteorder("="))


def assert_same(actual, expected, name="the result"):
    __tracebackhide__ = True
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair, name)


def assert_close(actual, expected, name="the result"):
    """For results from another type or layout, whose last bits may differ."""
    __tracebackhide__ = True
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape, name
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-6 * abs(b).max(initial=0), err_msg=name)
