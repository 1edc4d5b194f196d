"""Thirty shapes from real models, against the best peer of each."""

from __future__ import annotations

from dataclasses import replace

from bench.case import Case
from bench.libraries import WITH_BACKWARD
from bench.options import PEER_NAMES, Options
from bench.progress import track
from bench.race import race, wrong_answers
from bench.report import Column, Report, Row, Table, Target, duration, worst
from bench.timing import geomean, ratio

PEERS = ("eager", "compile", "ort", "openvino", "onednn")
LARGE_BYTES = 100e6
# A block that fits the second-level cache comes from memory once for both passes.
CACHED_BYTES = 2**20

METHOD = (
    "A copy is PyTorch's threaded copy of the input into a reused buffer. The lead is the best "
    "peer's time over fastnorm's allocating time. ONNX Runtime, OpenVINO and oneDNN write to a "
    "reused buffer; PyTorch allocates, and pays page faults on large outputs."
)
STEP_METHOD = (
    "Forward plus backward allocates every gradient, and moves at least 2.5 copies of memory. "
    "PyTorch's time includes autograd's own, which is most of it on the smallest rows."
)
FORWARD_COLUMNS = [
    Column("name", "row"),
    Column("copy", "copy", duration),
    Column("fastnorm", "time", duration),
    Column("fastnorm_copies", "fastnorm"),
    Column("out_copies", "with out="),
    *(Column(f"{peer}_copies", name) for peer, name in PEER_NAMES.items()),
    Column("lead", "lead"),
    Column("other_load", "cores busy elsewhere"),
]
STEP_COLUMNS = [
    Column("name", "row"),
    Column("fastnorm_step", "time", duration),
    Column("fastnorm_step_copies", "fastnorm"),
    *(Column(f"{peer}_step_copies", PEER_NAMES[peer]) for peer in WITH_BACKWARD),
    Column("step_lead", "lead"),
]


def both_layouts(case: Case) -> list[Case]:
    return [case, replace(case, channels_last=True)]


SMALLEST = Case("layer", (1, 768))
CASES = [
    SMALLEST,
    Case("layer", (128, 768)),
    Case("layer", (4096, 768)),
    Case("layer", (50176, 96)),
    Case("layer", (16384, 2048)),
    Case("layer", (4096, 768), "bfloat16"),
    Case("layer", (4096, 768), "float16"),
    Case("rms", (1, 4096)),
    Case("rms", (1024, 4096)),
    Case("rms", (1024, 4096), "bfloat16"),
    *both_layouts(Case("group", (2, 320, 64, 64))),
    Case("group", (2, 320, 64, 64), "bfloat16", channels_last=True),
    *both_layouts(Case("group", (1, 128, 512, 512))),
    *both_layouts(Case("instance", (4, 64, 128, 128))),
    *both_layouts(Case("instance", (1, 32, 96, 96, 96))),
    *both_layouts(Case("batch", (32, 64, 56, 56))),
    Case("batch", (32, 64, 56, 56), "bfloat16", channels_last=True),
    *both_layouts(Case("batch", (32, 2048, 7, 7))),
    Case("batch", (4096, 512)),
    *both_layouts(Case("inference", (8, 256, 56, 56))),
    *both_layouts(Case("mvn", (8, 3, 512, 512))),
    Case("mvn", (8, 3, 512, 512), "float64"),
]


def run(options: Options) -> Report:
    cases = [case for case in CASES if options.selects(case.name)]
    rows = [race(case, options, PEERS) for case in track("rows", cases, lambda case: case.name)]
    large = [
        (case, row) for case, row in zip(cases, rows, strict=True) if row["bytes"] > LARGE_BYTES
    ]
    once = [row for case, row in large if not read_twice(case)]
    twice = [row for case, row in large if read_twice(case)]
    smallest = next((row for row in rows if row["name"] == SMALLEST.name), {})
    targets = [
        *lead_targets(rows, forward=2.4, with_backward=3.0),
        worst("copies with out=, over 100 MB, read once", once, "out_copies", at_most=1.3),
        worst("copies with out=, over 100 MB, read twice", twice, "out_copies", at_most=1.8),
        Target(
            "1x768 layer norm, share of PyTorch's time",
            ratio(smallest.get("fastnorm"), smallest.get("eager")),
            at_most=0.5,
        ),
    ]
    return Report("rows", tables(rows), targets, notes(rows))


def lead_targets(rows: list[Row], forward: float, with_backward: float) -> list[Target]:
    """The geometric means must reach these leads, and no row may be lost."""
    return [
        Target("forward lead, geometric mean", mean_of(rows, "lead"), at_least=forward),
        worst("forward lead, every row", rows, "lead", at_least=1),
        Target("with backward, geometric mean", mean_of(rows, "step_lead"), at_least=with_backward),
        worst("with backward, every row", rows, "step_lead", at_least=1),
    ]


def read_twice(case: Case) -> bool:
    """Whether the values of one statistic are spread over more memory than a core's cache holds."""
    if case.over_rows:
        values = case.features
    elif case.channels_last:
        values = case.features * case.spatial
    else:
        values = case.spatial * (case.features // case.groups if case.op == "group" else 1)
    return values * 4 > CACHED_BYTES


def mean_of(rows: list[Row], key: str) -> float | None:
    return geomean(row.get(key) for row in rows)


def tables(rows: list[Row]) -> list[Table]:
    """Times in copies, forward and forward plus backward, each above its geometric means."""
    steps = [row for row in rows if "fastnorm_step" in row]
    return [
        Table("Forward, in copies", FORWARD_COLUMNS, rows, _means(rows)),
        Table("Forward plus backward, in copies", STEP_COLUMNS, steps, _means(steps)),
    ]


def notes(rows: list[Row]) -> list[str]:
    has_step = any("eager_step" in row for row in rows)
    return [METHOD, *([STEP_METHOD] if has_step else []), *wrong_answers(rows)]


def _means(rows: list[Row]) -> Row:
    """A peer's mean covers only the rows that it has."""
    keys = sorted(
        {key for row in rows for key in row if key.endswith(("copies", "lead", "over_plain"))}
    )
    return {"name": "geometric mean"} | {key: mean_of(rows, key) for key in keys}
