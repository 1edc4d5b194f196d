"""Blocks of real models under `torch.compile`, before and after `fastnorm.torch.convert`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fastnorm.torch
from bench.models import ratio, timed
from bench.options import Options
from bench.progress import track
from bench.report import Column, Report, Row, Table, worst

CALLS_PER_ROUND = 8


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def resnet() -> list[nn.Module]:
    branch = []
    for inputs, outputs, size in ((256, 64, 1), (64, 64, 3), (64, 256, 1)):
        convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        branch += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return [Residual(*branch[:-1]), nn.ReLU()]


def unet() -> list[nn.Module]:
    halves = [(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 128, 3, 1, 1)) for _ in range(2)]
    return [Residual(*halves[0], *halves[1])]


def transformer(width: int) -> list[nn.Module]:
    mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    return [Residual(nn.LayerNorm(width), *mlp)]


BLOCKS = {
    "ResNet": (resnet, (2, 256, 28, 28)),
    "UNet": (unet, (1, 128, 32, 32)),
    "transformer MLP": (partial(transformer, 768), (1, 256, 768)),
    "small transformer MLP": (partial(transformer, 384), (1, 64, 384)),
}
COLUMNS = [
    Column("name", "two blocks of"),
    Column("input", "input"),
    Column("inference", "inference"),
    Column("training", "training"),
]
NOTE = "The converted model's speed over the original's, both compiled, in float32."


def run(options: Options) -> Report:
    rows = [race(name, options) for name in track("compiled", [*filter(options.selects, BLOCKS)])]
    targets = [worst(mode, rows, mode, at_least=0.97) for mode in ("inference", "training")]
    return Report("compiled", [Table("Compiled blocks", COLUMNS, rows)], targets, [NOTE])


def race(name: str, options: Options) -> Row:
    torch.compiler.reset()
    torch.manual_seed(0)
    block, shape = BLOCKS[name]
    original, x = nn.Sequential(*block(), *block()), torch.randn(shape)
    shared = {id(parameter): parameter for parameter in original.parameters()}
    models = original, fastnorm.torch.convert(copy.deepcopy(original, shared))
    row: Row = {"name": name, "input": "×".join(map(str, shape))}
    for mode in ("inference", "training")[: 1 + options.backward]:
        calls = [compiled_call(model.train(mode == "training"), x) for model in models]
        torch.testing.assert_close(*(call() for call in calls), rtol=1e-3, atol=1e-3)
        clocks = (partial(timed, call) for call in calls)
        row[mode] = 1 / ratio(*clocks, CALLS_PER_ROUND * options.rounds)
    return row


def compiled_call(model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    forward, leaves = torch.compile(model, fullgraph=True, dynamic=False), [*model.parameters()]

    def step() -> Tensor:
        y = forward(x)
        torch.autograd.grad(y.sum(), leaves)
        return y

    return step if model.training else torch.no_grad()(partial(forward, x))
