"""A process on each core, as under a server or a data loader: default threads against one each."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier

import fastnorm
from bench.case import Case
from bench.inputs import Inputs
from bench.libraries import ours
from bench.options import Options
from bench.progress import track
from bench.report import Column, Report, Row, Table, duration, worst
from bench.threads import set_threads

CASES = [
    Case("layer", (128, 768)),
    Case("layer", (4096, 768)),
    Case("group", (2, 320, 16, 16), channels_last=True),
    Case("batch", (32, 64, 56, 56), channels_last=True),
]
TURN_SECONDS = 0.5  # many time slices of the scheduler
COLUMNS = [
    Column("name", "row"),
    Column("serial", "one thread each", duration),
    Column("threaded", "default threads", duration),
    Column("share", "share of the rate"),
]
NOTE = "Times are means, not quantiles: the long waits are what this suite looks for."

_start: Barrier


def run(options: Options) -> Report:
    cases = [case for case in CASES if options.selects(case.name)]
    spawn, cores = multiprocessing.get_context("spawn"), options.threads
    with ProcessPoolExecutor(cores, spawn, _join, [spawn.Barrier(cores)]) as pool:
        rows = [_race(pool, case, options) for case in track("crowded", cases, lambda c: c.name)]
    table = Table(f"Time for a call in each of {cores} processes", COLUMNS, rows)
    target = worst("share of the single-threaded rate", rows, "share", at_least=0.8)
    return Report("crowded", [table], [target], [NOTE])


def _race(pool: ProcessPoolExecutor, case: Case, options: Options) -> Row:
    cores = options.threads
    rates = {"serial": [], "threaded": []}
    for _ in range(options.rounds):
        for name, threads in (("serial", 1), ("threaded", cores)):
            rates[name] += pool.map(_calls_per_second, [case] * cores, [threads] * cores)
    seconds = {name: 1 / statistics.mean(measured) for name, measured in rates.items()}
    return {"name": case.name, "share": seconds["serial"] / seconds["threaded"]} | seconds


def _join(start: Barrier) -> None:
    global _start
    _start = start
    set_threads(1)  # PyTorch only makes the inputs.


def _calls_per_second(case: Case, threads: int) -> float:
    fastnorm.set_num_threads(threads)
    call = ours.forward(Inputs(case)).call
    call()
    _start.wait()
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < TURN_SECONDS:
        call()
        calls += 1
    return calls / elapsed
