"""Real models: the memory that `recompute` saves and its cost, and the time in converted norms."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib.util import find_spec
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import fastnorm.torch
from bench.architectures import ARCHITECTURES, Architecture
from bench.options import Options
from bench.progress import track
from bench.report import Column, Report, Row, Table, Target, worst
from bench.timing import geomean

TOLERANCE = 1e-3
MODES = ("inference", "training")
IN_NORMS = "time in norms of torch's own classes"
LEAST_SAVING = {
    "UNet2D": 0.5,
    "EfficientNet-B0": 0.5,
    "SegResNet": 0.35,
    "DynUNet": 0.35,
    "ResNet-50": 0.15,
}
COLUMNS = [
    Column("name", "model"),
    Column("input", "input"),
    Column("held", "held, MB", lambda size: f"{size / 1e6:.0f}"),
    Column("saving", "saved by recompute", "{:.0%}".format),
    Column("cost", "step with recompute"),
    Column("layers", "converted"),
    Column("inference", "time in norms: inference"),
    Column("training", "training"),
    Column("converted_saving", "converted: saved by recompute", "{:.0%}".format),
    Column("converted_cost", "step with recompute"),
]
NOTE = (
    "All in float32. Memory is what torch's allocator holds between forward and backward. A step "
    "with recompute is over the original's step without it. Time in norms is the converted "
    "model's over the original's, clocked inside the running model, with the two taking turns; "
    "training adds the norms' backward nodes."
)


def run(options: Options) -> Report:
    chosen = [model for model in ARCHITECTURES if options.selects(model.name)]
    present = [model for model in chosen if find_spec(model.library.partition(".")[0])]
    rows = [race(model, options) for model in track("models", present, lambda model: model.name)]
    torchs = [row for row in rows if row["has_torchs_classes"]]
    times = [{"name": row["name"], "time": row.get(key)} for row in torchs for key in MODES]
    targets = [
        Target(f"{IN_NORMS}, geometric mean", geomean(row["time"] for row in times), at_most=0.95),
        worst(f"{IN_NORMS}, every model", times, "time", at_most=1.15),
    ]
    for row in rows:
        if least := LEAST_SAVING.get(row["name"]):
            name = f"memory saved, {row['name']}"
            targets.append(Target(name, row.get("saving"), at_least=least))
    cost = geomean(row.get("cost") for row in rows)
    targets.append(Target("step with recompute, geometric mean", cost, at_most=1.10))
    targets.append(worst("step with recompute, every model", rows, "cost", at_most=1.25))
    absent = [f"{model.name} needs {model.library}." for model in chosen if model not in present]
    return Report("models", [Table("Real models", COLUMNS, rows)], targets, [NOTE, *absent])


def race(architecture: Architecture, options: Options) -> Row:
    original, x = architecture.build()
    # They share their parameters, so that neither has better luck with its memory.
    shared = {id(parameter): parameter for parameter in original.parameters()}
    converted = fastnorm.torch.convert(copy.deepcopy(original, shared))
    found = fastnorm.torch.report(converted)
    row: Row = {
        "name": architecture.name,
        "input": "×".join(map(str, x.shape)),
        "layers": f"{found.converted} of {found.total}",
    }

    def infer(model: nn.Module) -> Tensor:
        with torch.inference_mode():
            return architecture.call(model, x)

    def loss(model: nn.Module, context: Callable[[], Any] = nullcontext) -> Tensor:
        with context():
            return architecture.call(model, x).mean()

    def step(model: nn.Module, context: Callable[[], Any] = nullcontext) -> None:
        model.zero_grad()
        loss(model, context).backward()

    models = original.eval(), converted.eval()
    expected, actual = map(infer, models)
    if not torch.dist(actual, expected) <= TOLERANCE * expected.norm():
        raise AssertionError(f"{architecture.name} gives other results once converted")
    names = [name for kind in found.rows for name in kind.names]
    homes = [type(original.get_submodule(name)).__module__ for name in names]
    row["has_torchs_classes"] = all(home.startswith("torch.") for home in homes)
    clocks = [partial(time_in_norms, model, names) for model in models]
    row["inference"] = ratio(*(partial(clock, infer) for clock in clocks), options.rounds)
    if options.backward:
        original.train(), converted.train()
        row["training"] = ratio(*(partial(clock, step) for clock in clocks), options.rounds)
        row["held"] = held(partial(loss, original))
        for prefix, model in (("", original), ("converted_", converted)):
            saving = partial(loss, model, fastnorm.torch.recompute)
            row[f"{prefix}saving"] = 1 - held(saving) / row["held"]
            steps = partial(step, original), partial(step, model, fastnorm.torch.recompute)
            row[f"{prefix}cost"] = ratio(*(partial(timed, call) for call in steps), options.rounds)
    return row


def ratio(theirs: Callable[[], float], ours: Callable[[], float], rounds: int) -> float:
    """Our time over theirs. They take turns, and noise only adds time, so the quick ones count."""
    times = [(theirs(), ours()) for _ in range(rounds + 1)][1:]
    slow, fast = (statistics.mean(sorted(t)[: (rounds + 1) // 2]) for t in zip(*times, strict=True))
    return fast / slow


def timed(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def held(forward: Callable[[], Tensor]) -> int:
    """The bytes that `forward` has allocated and not freed, while its result lives."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        _loss = forward()
    return sum(event.self_cpu_memory_usage for event in profile.events())


def time_in_norms(model: nn.Module, names: list[str], use: Callable[[nn.Module], object]) -> float:
    """The seconds that `use(model)` spends in the named layers, forward and backward."""
    marks: list[float] = []  # Starts and ends, in turn.
    entered: list[Any] = []

    def mark(*_: object) -> None:
        marks.append(perf_counter())

    def start(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        entered.append(x.grad_fn)
        mark()
        return stop(forward(x))

    def stop(y: Tensor) -> Tensor:
        if entered:
            mark()
            for node in _nodes_between(y.grad_fn, entered.pop()):
                node.register_prehook(mark)
                node.register_hook(mark)
        return y

    layers = [model.get_submodule(name) for name in names]
    with ExitStack() as clocked:
        for layer in layers:
            clocked.enter_context(patch.object(layer, "forward", partial(start, layer.forward)))
            # timm's norms hold their activation, which is not a norm's time.
            for child in layer.children():
                stopped = partial(lambda forward, y: forward(stop(y)), child.forward)
                clocked.enter_context(patch.object(child, "forward", stopped))
        use(model)
    return sum(marks[1::2]) - sum(marks[::2])


def _nodes_between(last: Any, first: Any) -> set[Any]:
    if last is None or last is first or not last.next_functions:
        return set()
    return {last}.union(*(_nodes_between(node, first) for node, _ in last.next_functions))
