"""How fastnorm's time and memory grow with threads and input, and what should change neither."""

from __future__ import annotations

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.case import Case
from bench.inputs import CACHE_PERIOD, Inputs
from bench.libraries import ours
from bench.options import Options
from bench.progress import track
from bench.race import checked, copy_call
from bench.reference import Reference
from bench.report import Column, Report, Row, Table, duration, worst
from bench.rows import both_layouts
from bench.threads import set_threads
from bench.timing import Call, measure

SPEEDUP = 1.6
THREAD_CASES = [
    Case("layer", (4096, 768)),
    Case("layer", (16384, 2048)),
    Case("rms", (1024, 4096), "bfloat16"),
    *both_layouts(Case("group", (2, 320, 64, 64))),
    *both_layouts(Case("instance", (1, 32, 96, 96, 96))),
    *both_layouts(Case("batch", (32, 64, 56, 56))),
    # Each of these is a single group.
    *both_layouts(Case("group", (1, 128, 512, 512), groups=1)),
    Case("layer", (1, 2**25)),
]
# 64 MiB each, with the axis that grows: some gain groups, and in others each group grows.
GROWTH_CASES = [
    (Case("layer", (16384, 1024)), 0),
    (Case("layer", (1, 2**24)), 1),
    *((case, 2) for case in both_layouts(Case("group", (1, 64, 512, 512)))),
    (Case("instance", (4, 64, 256, 256), channels_last=True), 0),
    *((case, 0) for case in both_layouts(Case("batch", (64, 64, 64, 64)))),
]
# 256 MiB each.
MEMORY_CASES = [
    Case("layer", (2**19, 128)),
    Case("rms", (2**15, 2**12), "bfloat16"),
    *both_layouts(Case("group", (2, 128, 512, 512))),
    Case("instance", (1, 32, 128, 128, 128), channels_last=True),
    *both_layouts(Case("batch", (512, 2048, 8, 8))),
    Case("mvn", (1, 1, 8192, 8192)),
]
OFFSETS = (0, 16, 64, 128, 512, 2048, 4096, CACHE_PERIOD - 64)
PLACED_CASES = [
    Case("layer", (128, 1024)),
    Case("layer", (4096, 1024)),
    Case("batch", (256, 512)),
    Case("batch", (4096, 512)),
    Case("batch", (1568, 2048)),
    Case("group", (2, 512, 64, 64), channels_last=True),
    Case("inference", (8, 256, 56, 56), channels_last=True),
]
UNITS = (1, 1e9)
TABLE_CASES = [Case("batch", (2000, 64)), Case("batch", (100_000, 20))]

NAME = Column("name", "row")
THREAD_COLUMNS = [
    NAME,
    Column("fastnorm_before", "one thread", duration),
    Column("fastnorm_after", "two threads", duration),
    Column("speedup", "gain"),
    Column("copy_speedup", "a copy's gain"),
    Column("share", "share of the goal"),
]
GROWTH_COLUMNS = [
    NAME,
    Column("grown", "grown to"),
    Column("fastnorm_before", "time", duration),
    Column("fastnorm_after", "time, grown", duration),
    Column("fastnorm", "ratio"),
    Column("out", "with out="),
    Column("copy", "a copy's ratio"),
]
SPREAD_COLUMNS = [
    NAME,
    Column("best", "best", duration),
    Column("spread", "worst over best"),
    Column("worst", "worst at", "{:g}".format),
]
MEMORY_COLUMNS = [NAME, Column("forward", "forward, %"), Column("step", "with backward, %")]


def run(options: Options) -> Report:
    jobs = [
        *(("threads", case, _two_threads) for case in THREAD_CASES),
        *(("growth", case, partial(_ten_times, axis)) for case, axis in GROWTH_CASES),
        *(("memory", case, _peak_memory) for case in MEMORY_CASES),
        *(("placement", case, partial(_spread, "offset", OFFSETS)) for case in PLACED_CASES),
        *(("units", case, partial(_spread, "unit", UNITS)) for case in TABLE_CASES),
    ]

    def label(job: tuple) -> str:
        return f"{job[0]} {job[1].name}"

    rows = {part: [] for part, _, _ in jobs}
    for part, case, job in track("scaling", [j for j in jobs if options.selects(label(j))], label):
        rows[part].append({"name": case.name} | job(case, options))
    tables = [
        Table("Two threads over one, allocating", THREAD_COLUMNS, rows["threads"]),
        Table("Ten times the input", GROWTH_COLUMNS, rows["growth"]),
        Table("Growth of peak memory with out=, over the input", MEMORY_COLUMNS, rows["memory"]),
        Table("The output at several offsets from the input", SPREAD_COLUMNS, rows["placement"]),
        Table("Every other column in another unit", SPREAD_COLUMNS, rows["units"]),
    ]
    goal = f"two threads' gain, over the lesser of {SPEEDUP} and a copy's"
    targets = [
        worst(goal, rows["threads"], "share", at_least=1),
        worst("time for ten times the input", rows["growth"], "fastnorm", at_most=12),
        worst("growth of peak memory, % of 256 MiB", rows["memory"], "forward", at_most=5),
        worst("worst placement over the best", rows["placement"], "spread", at_most=1.5),
        worst("worst units over the best", rows["units"], "spread", at_most=2),
    ]
    return Report("scaling", tables, targets)


def _calls(case: Case) -> dict[str, Call]:
    inputs = Inputs(case)
    check = Reference(inputs).y_error
    return {
        "fastnorm": checked(ours.forward(inputs), check, inputs),
        "out": checked(ours.forward_into(inputs), check, inputs),
        "copy": copy_call(inputs),
    }


def _compare(before: dict[str, Call], after: dict[str, Call], options: Options) -> Row:
    """Time both sets in the same rounds. Under each name is its time after over its time before."""
    calls = {f"{name}_before": call for name, call in before.items()}
    calls |= {f"{name}_after": call for name, call in after.items()}
    seconds = measure(calls, options.rounds)
    return seconds | {name: seconds[f"{name}_after"] / seconds[f"{name}_before"] for name in before}


def _two_threads(case: Case, options: Options) -> Row:
    def on_threads(count: int, call: Call) -> object:
        set_threads(count)
        return call()

    calls = _calls(case)
    one, two = (
        {name: partial(on_threads, count, calls[name]) for name in ("fastnorm", "copy")}
        for count in (1, 2)
    )
    row = _compare(one, two, options)
    set_threads(options.threads)
    speedup, copy_speedup = 1 / row.pop("fastnorm"), 1 / row.pop("copy")
    share = speedup / min(SPEEDUP, copy_speedup)
    return row | {"speedup": speedup, "copy_speedup": copy_speedup, "share": share}


def _ten_times(axis: int, case: Case, options: Options) -> Row:
    shape = tuple(size * 10 if index == axis else size for index, size in enumerate(case.shape))
    row = _compare(_calls(case), _calls(replace(case, shape=shape)), options)
    return row | {"grown": "x".join(map(str, shape))}


def _spread(field: str, values: tuple[float, ...], case: Case, options: Options) -> Row:
    """The call with `out=`, for each value of one of the case's fields."""
    calls = {value: _calls(replace(case, **{field: value}))["out"] for value in values}
    seconds = measure(calls, options.rounds, pause=False)
    best, slowest = min(seconds.values()), max(seconds, key=seconds.get)
    return {"best": best, "spread": seconds[slowest] / best, "worst": slowest}


def _peak_memory(case: Case, options: Options) -> Row:
    """Measured in a new process, where no memory kept from an earlier call can hide the growth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_growth, case, options).result()


def _peak_growth(case: Case, options: Options) -> Row:
    """Percent of the input by which resident memory peaks above its level before the first call."""
    set_threads(options.threads)
    inputs = Inputs(case)
    forms = {"forward": ours.forward_into(inputs)}
    if options.backward:
        forms["step"] = ours.forward_backward(inputs, into=True)
    inputs.out.zero_()
    Path("/proc/self/clear_refs").write_text("5")  # Linux's way to forget the peak so far.
    before = _peak_bytes()
    growth = {}
    for name, form in forms.items():
        form.call()
        growth[name] = 100 * (_peak_bytes() - before) / inputs.x.nbytes
    return growth


def _peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
