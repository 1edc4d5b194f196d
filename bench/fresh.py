"""Every call has a shape not seen before, and is timed once."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fastnorm
import fastnorm.torch
from bench.options import Options
from bench.progress import track
from bench.report import Column, Report, Table, duration, worst
from bench.timing import measure, wait_until_idle

Shape = tuple[int, ...]
Contender = Callable[[np.ndarray], Callable[[], Any]]  # prepares, untimed, the call on an input

EPS = 1e-5
SHAPES_PER_ROUND = 60
FRAMES, TOKENS, SIDES = range(50, 1001), range(8, 513), range(32, 225)


def shapes_of(*sizes: int | range) -> list[Shape]:
    """Distinct shapes in a seeded random order. A range stands for a size that varies."""
    rng = np.random.default_rng(0)
    columns = [
        rng.choice(size, 5000) if isinstance(size, range) else [size] * 5000 for size in sizes
    ]
    return list(dict.fromkeys(tuple(map(int, shape)) for shape in zip(*columns, strict=True)))


def plain(x: np.ndarray, axis: Any, centred: bool = True) -> np.ndarray:
    if centred:
        x = x - x.mean(axis, keepdims=True)
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + np.float32(EPS))


def plain_batch_norm(x: Any, w: Any, b: Any, mean: Any, var: Any) -> np.ndarray:
    momentum, count = 1 / x.shape[2], x.size // len(w)
    own_mean, own_var = x.mean((0, 2)), x.var((0, 2))
    mean += momentum * (own_mean - mean)
    var += momentum * (own_var * count / (count - 1) - var)
    return (x - own_mean[:, None]) * (w / np.sqrt(own_var + EPS))[:, None] + b[:, None]


@dataclass(frozen=True)
class Use:
    """Each function takes x, then a weight, a bias, a running mean and a running variance."""

    name: str
    shapes: Sequence[Shape]
    features: int
    ours: Callable[..., Any]
    numpy: Callable[..., Any]
    torch: Callable[..., Any]


USES = [
    Use(
        "utterances, MVN of Tx80",
        shapes_of(FRAMES, 80),
        80,
        lambda x, *_: fastnorm.mvn(x, axis=0, eps=EPS),
        lambda x, *_: plain(x, 0),
        lambda x, *_: functional.batch_norm(x, None, None, training=True),
    ),
    Use(
        "utterances, instance 1x80xT",
        shapes_of(1, 80, FRAMES),
        80,
        lambda x, w, b, *_: fastnorm.instance_norm(x, w, b),
        lambda x, w, b, *_: plain(x, 2) * w[:, None] + b[:, None],
        lambda x, w, b, *_: functional.instance_norm(x, weight=w, bias=b),
    ),
    Use(
        "utterances, group 1x128xT",
        shapes_of(1, 128, FRAMES),
        128,
        lambda x, w, b, *_: fastnorm.group_norm(x, 8, w, b),
        lambda x, w, b, *_: plain(x.reshape(8, -1), 1).reshape(x.shape) * w[:, None] + b[:, None],
        lambda x, w, b, *_: functional.group_norm(x, 8, w, b),
    ),
    Use(
        "utterances, batch 4x64xT, a new momentum",
        shapes_of(4, 64, FRAMES),
        64,
        lambda x, w, b, m, v: fastnorm.batch_norm(
            x, w, b, running_mean=m, running_var=v, training=True, momentum=1 / x.shape[2]
        ),
        plain_batch_norm,
        lambda x, w, b, m, v: functional.batch_norm(x, m, v, w, b, True, 1 / x.shape[2]),
    ),
    Use(
        "sentences, layer Tx768",
        shapes_of(TOKENS, 768),
        768,
        lambda x, w, b, *_: fastnorm.layer_norm(x, w, b),
        lambda x, w, b, *_: plain(x, 1) * w + b,
        lambda x, w, b, *_: functional.layer_norm(x, (768,), w, b),
    ),
    Use(
        "sentences, RMS Tx1024",
        shapes_of(TOKENS, 1024),
        1024,
        lambda x, w, *_: fastnorm.rms_norm(x, w),
        lambda x, w, *_: plain(x, 1, centred=False) * w,
        lambda x, w, *_: functional.rms_norm(x, (1024,), w, EPS),
    ),
    Use(
        "crops, MVN of 1x3xHxW",
        shapes_of(1, 3, SIDES, SIDES),
        3,
        lambda x, *_: fastnorm.mvn(x, axis=(2, 3), eps=EPS),
        lambda x, *_: plain(x, (2, 3)),
        lambda x, *_: functional.instance_norm(x),
    ),
]
LAYERS = {
    "LayerNorm 1xTx768": (shapes_of(1, TOKENS, 768), partial(nn.LayerNorm, 768)),
    "RMSNorm 1xTx1024": (shapes_of(1, TOKENS, 1024), partial(nn.RMSNorm, 1024)),
    "GroupNorm 1x128xT": (shapes_of(1, 128, FRAMES), partial(nn.GroupNorm, 8, 128)),
    "InstanceNorm1d 1x80xT": (shapes_of(1, 80, FRAMES), partial(nn.InstanceNorm1d, 80)),
    "BatchNorm1d 4x64xT": (shapes_of(4, 64, FRAMES), partial(nn.BatchNorm1d, 64)),
    "BatchNorm1d 4x64xT, momentum=None": (
        shapes_of(4, 64, FRAMES),
        partial(nn.BatchNorm1d, 64, momentum=None),
    ),
}
FUNCTION_COLUMNS = [
    Column("name", "use"),
    Column("time", "fastnorm", duration),
    Column("copies", "in copies"),
    Column("over_numpy", "lead over NumPy"),
    Column("over_torch", "lead over PyTorch"),
    Column("tensors_over_torch", "the same, on tensors"),
]
LAYER_COLUMNS = [
    Column("name", "module"),
    Column("inference", "lead in inference"),
    Column("training", "lead in training"),
]
ONE_ROW = "layer 1x768"
ONE_ROW_COLUMNS = [
    Column("name", "call"),
    Column("time", "fastnorm", duration),
    Column("share", "of PyTorch's time"),
]
NOTE = (
    "A time is the median over the shapes, and a lead the median of each shape's own ratio. "
    "A copy is NumPy's, on one thread."
)


def time_once(
    contenders: dict[str, Contender], shapes: Sequence[Shape], rounds: int
) -> dict[str, list[float]]:
    """Each contender's seconds on each shape. The first shape only warms up and checks them."""
    values = np.random.default_rng(1).normal(1, 1, max(map(np.prod, shapes))).astype(np.float32)

    def input_of(shape: Shape) -> np.ndarray:
        return values[: np.prod(shape)].reshape(shape).copy()  # as the step before would leave it

    first, *others = (contender(input_of(shapes[0]))() for contender in contenders.values())
    for other in others:
        np.testing.assert_allclose(first, other, rtol=1e-3, atol=1e-3)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, contender in contenders.items():
            wait_until_idle()
            for shape in shapes[1 + turn :: rounds][:SHAPES_PER_ROUND]:
                call = contender(input_of(shape))
                start = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - start)
    return seconds


def lead(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))


def calling(function: Callable[..., Any], features: int, convert: Any = np.asarray) -> Contender:
    vectors = np.random.default_rng(2).uniform(0.5, 2, (4, features)).astype(np.float32)
    rest = [convert(vector.copy()) for vector in vectors]
    return lambda x: partial(function, convert(x), *rest)


def race_functions(use: Use, rounds: int) -> dict[str, Any]:
    contenders = {
        "arrays": calling(use.ours, use.features),
        "tensors": calling(use.ours, use.features, torch.from_numpy),
        "numpy": calling(use.numpy, use.features),
        "torch": calling(use.torch, use.features, torch.from_numpy),
    }
    seconds = time_once(contenders, use.shapes, rounds)
    (copy,) = time_once({"copy": lambda x: x.copy}, use.shapes, rounds).values()
    return {
        "name": use.name,
        "time": statistics.median(seconds["arrays"]),
        "copies": lead(copy, seconds["arrays"]),
        "over_numpy": lead(seconds["arrays"], seconds["numpy"]),
        "over_torch": lead(seconds["arrays"], seconds["torch"]),
        "tensors_over_torch": lead(seconds["tensors"], seconds["torch"]),
    }


def inferring(layer: nn.Module) -> Contender:
    return lambda x: partial(layer.eval(), torch.from_numpy(x))


def training(layer: nn.Module) -> Contender:
    def step(x: torch.Tensor, dy: torch.Tensor) -> Any:
        layer(x).backward(dy)
        return x.grad

    return lambda x: partial(step, torch.from_numpy(x).requires_grad_(), torch.from_numpy(x**2))


def race_layers(name: str, rounds: int) -> dict[str, Any]:
    shapes, make = LAYERS[name]
    row: dict[str, Any] = {"name": name}
    for mode, using in ("inference", inferring), ("training", training):
        contenders = {"ours": using(fastnorm.torch.convert(make())), "torch": using(make())}
        with torch.set_grad_enabled(using is training):
            row[mode] = lead(*time_once(contenders, shapes, rounds).values())
    return row


def race_one_row(rounds: int) -> Iterator[dict[str, Any]]:
    def ours(x: np.ndarray) -> Callable[[], Any]:
        return partial(fastnorm.layer_norm, x, x[0].copy(), x[0].copy())

    def theirs(x: np.ndarray) -> Callable[[], Any]:
        t = torch.from_numpy(x)
        return partial(functional.layer_norm, t, x.shape[1:], t[0].clone(), t[0].clone())

    x = np.random.default_rng(0).normal(1, 1, (1, 768)).astype(np.float32)
    own, torch_time = measure({"ours": ours(x), "torch": theirs(x)}, rounds).values()
    yield {"name": f"{ONE_ROW}, repeated", "time": own, "share": own / torch_time}
    seconds = time_once({"ours": ours, "torch": theirs}, shapes_of(1, range(618, 919)), rounds)
    own, share = statistics.median(seconds["ours"]), 1 / lead(*seconds.values())
    yield {"name": "layer 1x618 to 1x918, each once", "time": own, "share": share}


def run(options: Options) -> Report:
    uses = [use for use in USES if options.selects(use.name)]
    names = list(filter(options.selects, LAYERS))
    functions = [race_functions(u, options.rounds) for u in track("fresh", uses, lambda u: u.name)]
    layers = [race_layers(name, options.rounds) for name in track("fresh", names)]
    one_row = list(race_one_row(options.rounds)) if options.selects(ONE_ROW) else []
    tables = [
        Table("Array functions", FUNCTION_COLUMNS, functions),
        Table("Modules, over PyTorch's", LAYER_COLUMNS, layers),
        Table("One row", ONE_ROW_COLUMNS, one_row),
    ]
    targets = [
        worst("array functions over NumPy", functions, "over_numpy", at_least=2),
        worst("array functions over PyTorch", functions, "over_torch", at_least=2),
        worst("modules in inference", layers, "inference", at_least=1),
        worst("modules in training", layers, "training", at_least=1),
        worst("one row, share of PyTorch's time", one_row, "share", at_most=0.4),
    ]
    return Report("fresh", tables, targets, [NOTE])
