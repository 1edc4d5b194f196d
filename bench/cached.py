"""Layers of 50 kB to 1 MB, as models have them at batch 1 to 4, on data that is not centred."""

from __future__ import annotations

from dataclasses import replace

from bench.case import Case
from bench.inputs import Inputs
from bench.libraries import ours
from bench.options import Options
from bench.progress import track
from bench.race import checked, race
from bench.reference import Reference
from bench.report import Column, Report, Row, Table, duration, worst
from bench.rows import PEERS, both_layouts, lead_targets, notes, tables
from bench.timing import measure

MEANS = (0.3, 3)
CASES = [
    replace(case, means=MEANS)
    for case in [
        Case("layer", (4096, 8)),
        Case("layer", (784, 96)),
        Case("layer", (64, 384)),
        Case("layer", (197, 768)),
        Case("layer", (50, 1200)),
        Case("layer", (197, 768), "bfloat16"),
        Case("layer", (256, 512), "float16"),
        Case("rms", (1024, 64)),
        Case("rms", (128, 1024)),
        Case("rms", (128, 1024), "bfloat16"),
        *both_layouts(Case("group", (1, 512, 7, 7))),
        *both_layouts(Case("group", (2, 320, 16, 16))),
        Case("group", (1, 256, 32, 32), "bfloat16", channels_last=True),
        *both_layouts(Case("batch", (4, 256, 14, 14))),
        Case("batch", (4, 64, 28, 28), "float16", channels_last=True),
        *both_layouts(Case("inference", (1, 512, 14, 14))),
    ]
]
HALF_TYPES = ("float16", "bfloat16")
TYPE_CASES = [
    replace(case, means=MEANS, activation=activation)
    for case, fused in [
        (Case("layer", (197, 768)), "gelu"),
        *((case, "silu") for case in both_layouts(Case("group", (2, 320, 16, 16)))),
        (Case("batch", (4, 256, 14, 14), channels_last=True), "relu"),
    ]
    for activation in (None, fused)
]
TYPE_COLUMNS = [
    Column("name", "row"),
    Column("float32", "time", duration),
    *(Column(f"{half}_ratio", half) for half in HALF_TYPES),
]


def run(options: Options) -> Report:
    cases = [case for case in CASES if options.selects(case.name)]
    rows = [
        race(case, options, PEERS, into=False)
        for case in track("cached", cases, lambda case: case.name)
    ]
    types = [_compare_types(case, options) for case in TYPE_CASES if options.selects(case.name)]
    targets = [
        *lead_targets(rows, forward=2.0, with_backward=3.0),
        *(
            worst(f"{half} over float32", types, f"{half}_ratio", at_most=1.2)
            for half in HALF_TYPES
        ),
    ]
    by_type = Table("Forward time in half types, over float32's", TYPE_COLUMNS, types)
    return Report("cached", [*tables(rows), by_type], targets, notes(rows))


def _compare_types(case: Case, options: Options) -> Row:
    calls = {}
    for dtype in ("float32", *HALF_TYPES):
        inputs = Inputs(replace(case, dtype=dtype))
        calls[dtype] = checked(ours.forward(inputs), Reference(inputs).y_error, inputs)
    seconds = measure(calls, options.rounds, pause=False)
    ratios = {f"{half}_ratio": seconds[half] / seconds["float32"] for half in HALF_TYPES}
    return {"name": case.name} | seconds | ratios
