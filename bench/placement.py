"""What should not change a call's time: where its output lies, and the units of its columns."""

from __future__ import annotations

import copy

import numpy as np
import torch

from bench.case import Case
from bench.inputs import Inputs
from bench.libraries import ours
from bench.options import Options
from bench.progress import track
from bench.race import checked
from bench.reference import Reference
from bench.report import Column, Report, Row, Table, duration, worst
from bench.timing import measure, ratio

# Addresses this far apart share their sets in the first two levels of cache.
PERIOD = 2**17
OFFSETS = (0, 16, 64, 128, 512, 2048, 4096, PERIOD - 64)
CASES = [
    Case("layer", (128, 1024)),
    Case("layer", (4096, 1024)),
    Case("batch", (256, 512)),
    Case("batch", (4096, 512)),
    Case("batch", (1568, 2048)),
    Case("group", (2, 512, 64, 64), channels_last=True),
    Case("inference", (8, 256, 56, 56), channels_last=True),
]
UNIT = 1e9
TABLES = [Case("batch", (2000, 64)), Case("batch", (100_000, 20))]

PLACEMENT_COLUMNS = [
    Column("name", "row"),
    Column("best", "best", duration),
    Column("worst", "worst", duration),
    Column("offset", "at offset", str),
    Column("spread", "worst over best"),
]
UNIT_COLUMNS = [
    Column("name", "row"),
    Column("plain", "plain", duration),
    Column("forward", "forward"),
    Column("step", "with backward"),
]


def run(options: Options) -> Report:
    cases = [case for case in CASES if options.selects(case.name)]
    placed = [_place(case, options) for case in track("placement", cases, lambda case: case.name)]
    scaled = [_mix_units(case, options) for case in TABLES if options.selects(case.name)]
    tables = [
        Table("The output at several offsets in bytes from the input", PLACEMENT_COLUMNS, placed),
        Table(f"Every other column times {UNIT:g}, over a plain table", UNIT_COLUMNS, scaled),
    ]
    targets = [
        worst("worst placement over the best", placed, "spread", at_most=1.5),
        worst("mixed units over plain", scaled, "forward", at_most=2),
    ]
    return Report("placement", tables, targets)


def _place(case: Case, options: Options) -> Row:
    inputs = Inputs(case)
    x, check = inputs.x, Reference(inputs).y_error
    memory = torch.from_numpy(np.empty(x.nbytes + PERIOD, np.uint8))
    calls = {}
    for offset in OFFSETS:
        start = (x.data_ptr() + offset - memory.data_ptr()) % PERIOD
        flat = memory[start : start + x.nbytes].view(x.dtype)
        inputs.out = flat.as_strided(x.shape, x.stride())
        calls[offset] = checked(ours.forward_into(inputs), check, inputs)
    seconds = measure(calls, options.rounds, pause=False)
    slowest = max(seconds, key=seconds.get)
    row = {"name": case.name, "best": min(seconds.values()), "worst": seconds[slowest]}
    return row | {"offset": slowest, "spread": row["worst"] / row["best"]}


def _mix_units(case: Case, options: Options) -> Row:
    plain = Inputs(case)
    mixed = copy.copy(plain)
    mixed.x = plain.noise(plain.dtype, seed=0).copy_(plain.x)
    mixed.x[:, ::2] *= UNIT
    calls = {}
    for name, inputs in (("plain", plain), ("mixed", mixed)):
        reference = Reference(inputs, backward=options.backward)
        calls[name] = checked(ours.forward(inputs), reference.y_error, inputs)
        if options.backward:
            step = ours.forward_backward(inputs)
            calls[f"{name}_step"] = checked(step, reference.dx_error, inputs)
    seconds = measure(calls, options.rounds, pause=False)
    return seconds | {
        "name": case.name,
        "forward": seconds["mixed"] / seconds["plain"],
        "step": ratio(seconds.get("mixed_step"), seconds.get("plain_step")),
    }
