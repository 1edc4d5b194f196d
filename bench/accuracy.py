"""Each library's error on float32 unit noise, as the mean of the data grows.

The error is the largest in `y`, over `abs(weight) * (1 + abs(h)) + abs(bias)`, where `h` is the
exact normalized value of the same float32 input. Each peer runs its own operator for the norm.
"""

from __future__ import annotations

import math

import torch

from bench.case import Case
from bench.inputs import Inputs
from bench.libraries import ours, peer_forms
from bench.options import PEER_NAMES, Options
from bench.progress import track
from bench.reference import Reference
from bench.report import Column, Report, Row, Table, worst
from bench.rows import PEERS, both_layouts

MEANS = (1, 10, 100, 1_000, 10_000, 100_000, 1_000_000)
BOUND = 1e-6
# Small enough that the reference covers every value.
CASES = [
    Case("layer", (128, 768)),
    *both_layouts(Case("group", (2, 64, 32, 32))),
    Case("instance", (2, 16, 64, 64)),
    *both_layouts(Case("batch", (8, 16, 32, 32))),
]
COLUMNS = [
    Column("name", "row"),
    Column("mean", "mean", "{:.0e}".format),
    Column("fastnorm", "fastnorm", "{:.1e}".format),
    *(Column(peer, name, "{:.1e}".format) for peer, name in PEER_NAMES.items()),
]
NOT_FINITE = "not finite"


def run(options: Options) -> Report:
    cases = [case for case in CASES if options.selects(case.name)]
    rows = [
        row
        for case in track("accuracy", cases, lambda case: case.name)
        for row in _errors(case, options)
    ]
    shares = [
        row | {"share": math.inf if row["fastnorm"] == NOT_FINITE else row["fastnorm"] / BOUND}
        for row in rows
    ]
    target = worst(f"fastnorm's error, as a share of {BOUND:g}", shares, "share", at_most=1)
    return Report("accuracy", [Table("Largest error of y", COLUMNS, rows)], [target])


def _errors(case: Case, options: Options) -> list[Row]:
    inputs = Inputs(case)
    noise = inputs.noise(inputs.dtype, seed=0)
    forms = {"fastnorm": ours.forward(inputs)} | {
        peer: form
        for peer in PEERS
        if peer in options.peers and (form := next(peer_forms(peer, inputs), None))
    }
    rows = []
    for mean in MEANS:
        torch.add(noise, mean, out=inputs.x)
        reference = Reference(inputs)
        row = {"name": case.name, "mean": mean}
        for name, form in forms.items():
            error = reference.y_error(form.result())
            row[name] = error if math.isfinite(error) else NOT_FINITE
        rows.append(row)
    return rows
