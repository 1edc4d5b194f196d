"""`python -m fastnorm --check`: each norm, forward and backward, on each kind of array.

x is two samples, repeated until it is large. That changes no statistic, so the definition need only
be worked out for the two, and the call that is checked is the one that is timed.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import fastnorm
from fastnorm import _gpu
from fastnorm._arrays.ndarrays import import_cupy

SAMPLES, CHANNELS, PIXELS, GROUPS, EPS = 2, 96, 1024, 4, 1e-5
# The axes that each norm reduces, of x[sample][group][channel][pixel].
REDUCED = {
    "batch_norm": (0, 3),
    "instance_norm": (3,),
    "group_norm": (2, 3),
    "layer_norm": (1, 2),
    "rms_norm": (1, 2),
    "mvn": (0, 3),
}
# Of the largest exact value. The first two are nearly all rounding, and the last is the check's.
TOLERANCES = {"bfloat16": 4e-3, "float16": 5e-4, "float32": 2e-6, "float64": 1e-12}
TIMED_CALLS = 10


class ArrayKind(NamedTuple):
    name: str
    types: tuple[str, ...]
    repeats: int  # of the samples
    xp: Any
    upload: Callable[[Any, str], Any]  # a NumPy array, to the type of this name
    download: Callable[[Any], Any]
    wait: Callable[[], object]


def array_kinds() -> Iterator[ArrayKind]:
    types = ("float16", "float32", "float64")
    yield ArrayKind("NumPy on the CPU", types, 4, np, np.asarray, np.asarray, lambda: None)
    if not _gpu.is_available():
        return
    cupy = import_cupy()
    repeats = 256  # 100 MB of a half type, which is beyond any card's cache
    wait = cupy.cuda.runtime.deviceSynchronize
    yield ArrayKind("CuPy on the GPU", types, repeats, cupy, cupy.asarray, cupy.asnumpy, wait)
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            cupy.get_default_memory_pool().free_all_blocks()
            yield tensors_on("cuda", repeats)


def tensors_on(device: str, repeats: int) -> ArrayKind:
    import torch

    return ArrayKind(
        f"PyTorch on {device}",
        ("float16", "bfloat16", "float32"),
        repeats,
        torch,
        lambda values, dtype: torch.tensor(values, dtype=getattr(torch, dtype), device=device),
        lambda tensor: tensor.cpu().double().numpy(),
        getattr(torch, device).synchronize,
    )


@cache
def inputs() -> tuple[Any, ...]:
    """x, dy, weight and bias, in values that every type holds exactly."""
    rng = np.random.default_rng(0)
    full = (SAMPLES, CHANNELS, PIXELS)
    x, dy, weight, bias = (rng.integers(-64, 64, s) / 32 for s in (full, full, CHANNELS, CHANNELS))
    return x + rng.integers(0, 5, (SAMPLES, CHANNELS, 1)), dy, weight, bias


@cache
def exact(norm: str) -> dict[str, Any]:
    """From the definition. The parameters' gradients are those of the two samples."""
    x, dy = (array.reshape(SAMPLES, GROUPS, -1, PIXELS) for array in inputs()[:2])
    weight, bias = (array.reshape(GROUPS, -1, 1) for array in inputs()[2:])
    centred, weighted = norm != "rms_norm", norm != "mvn"
    mean = partial(np.mean, axis=REDUCED[norm], keepdims=True)
    deviation = x - centred * mean(x)
    rstd = 1 / np.sqrt(mean(deviation**2) + EPS)
    h, g = deviation * rstd, dy * weight**weighted
    full = {"y": h * weight**weighted + bias * (centred and weighted)}
    full["dx"] = rstd * (g - centred * mean(g) - h * mean(g * h))
    results = {name: values.reshape(SAMPLES, CHANNELS, PIXELS) for name, values in full.items()}
    summed = {"dweight": dy * h, "dbias": dy} if centred else {"dweight": dy * h}
    return results | {name: terms.sum((0, 3)).ravel() for name, terms in summed.items() if weighted}


def calls(norm: str, x: Any, dy: Any, parameters: list[Any], axis: int) -> tuple[Any, Any]:
    """The forward pass, and the backward pass, which wants the statistics."""
    arguments = {"group_norm": [GROUPS, *parameters], "rms_norm": parameters[:1], "mvn": []}
    rest = arguments.get(norm, parameters)
    keywords: dict[str, dict[str, Any]] = {
        "layer_norm": {"axis": axis},
        "rms_norm": {"axis": axis},
        "mvn": {"axis": (0, 3 - axis), "eps": EPS},  # EPS is the others' default.
    }
    options = keywords.get(norm, {"channel_axis": axis})
    forward, backward = getattr(fastnorm, norm), getattr(fastnorm, f"{norm}_backward")
    return (
        partial(forward, x, *rest, **options, return_stats=True),
        lambda stats: backward(dy, x, stats, *rest, **options),
    )


def seconds_for(call: Callable[[], object], kind: ArrayKind) -> float:
    call()
    kind.wait()
    start = time.perf_counter()
    for _ in range(TIMED_CALLS):
        call()
    kind.wait()
    return (time.perf_counter() - start) / TIMED_CALLS


def wrong_results(norm: str, results: dict[str, Any], kind: ArrayKind, dtype: str) -> Iterator[str]:
    for name, expected in exact(norm).items():
        if expected.ndim == 1:
            actual = kind.download(results[name]) / kind.repeats
        else:  # the first two samples, and the last two
            actual = np.stack([kind.download(results[name][i:][:SAMPLES]) for i in (0, -SAMPLES)])
        error = abs(actual - expected).max() / abs(expected).max()
        if not error <= TOLERANCES[dtype]:
            yield f"{name} errs by {error:.1g}"


def check_kind(kind: ArrayKind) -> int:
    """Print a line for each case, and return the number that are wrong."""
    shape = (SAMPLES * kind.repeats, CHANNELS, PIXELS)
    print(f"\n{kind.name}, {'x'.join(map(str, shape))}. Times are in copies of x.")
    print(f"{'norm':15}{'channels':10}{'type':10}{'forward':>8}{'backward':>10}  result")
    wrong = 0
    for dtype, axis in itertools.product(kind.types, (1, 2)):
        x, dy = (
            kind.xp.tile(kind.upload(array.swapaxes(1, axis).copy(), dtype), (kind.repeats, 1, 1))
            for array in inputs()[:2]
        )
        # The gradients of a half type's parameters would overflow it.
        parameter_type = "float64" if dtype == "float64" else "float32"
        parameters = [kind.upload(array, parameter_type) for array in inputs()[2:]]
        copy = seconds_for(partial(kind.xp.empty_like(x).__setitem__, ..., x), kind)
        for norm in REDUCED:
            forward, backward = calls(norm, x, dy, parameters, axis)
            y, stats = forward()
            dx, dweight, dbias = backward(stats)
            full = {"y": y.swapaxes(1, axis), "dx": dx.swapaxes(1, axis)}
            results = full | {"dweight": dweight, "dbias": dbias}
            faults = ", ".join(wrong_results(norm, results, kind, dtype))
            del y, dx, full, results  # A small card has room for little more.
            wrong += bool(faults)
            there, back = (seconds_for(c, kind) / copy for c in (forward, partial(backward, stats)))
            case = f"{norm:15}{'first' if axis == 1 else 'last':10}{dtype:10}"
            verdict = f"WRONG: {faults}" if faults else "right"
            print(f"{case}{there:8.1f}{back:10.1f}  {verdict}", flush=True)
    print(f"The last copy moved {2 * math.prod(shape) * x.itemsize / copy / 1e9:.0f} GB/s.")
    return wrong


def check() -> bool:
    """Whether every result is right."""
    wrong = {kind.name: check_kind(kind) for kind in array_kinds()}
    verdicts = [f"{name}: {f'{n} WRONG' if n else 'all right'}." for name, n in wrong.items()]
    print("\n" + " ".join(verdicts) + (" No GPU was checked." if len(wrong) == 1 else ""))
    return not any(wrong.values())
