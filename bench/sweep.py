"""A hundred seeded random cases, where a path tuned for round sizes would fall off a cliff.

Every operator, type and layout appears. Sizes are odd or prime more often than not. Batches of one,
one group, 1 to 40 channels, tiny planes, and rows of 2 to a million values all occur.
"""

from __future__ import annotations

import math
import random

from bench.case import Case
from bench.options import Options
from bench.progress import track
from bench.race import race
from bench.report import Report, Target, worst
from bench.rows import PEERS, mean_of, notes, tables

SEED = 0
COUNT = 100
OPS = ("layer", "group", "batch", "instance", "rms", "mvn", "layer", "group", "batch", "inference")
DTYPES = {"float32": 11, "bfloat16": 4, "float16": 3, "float64": 2}
WIDE_CHANNELS = (48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640)
FEWEST_VALUES, MOST_VALUES = 2_000, 6_000_000
SHORTEST_ROW, LONGEST_ROW = 2, 1_000_003


def run(options: Options) -> Report:
    cases = [case for case in draw_cases() if options.selects(case.name)]
    rows = [
        race(case, options, PEERS, into=False, backward_peers=False)
        for case in track("sweep", cases, lambda case: case.name)
    ]
    rows.sort(key=lambda row: row["lead"] or 1 / row["fastnorm_copies"])
    targets = [
        Target("forward lead, geometric mean", mean_of(rows, "lead"), at_least=2.2),
        worst("forward lead, every case", rows, "lead", at_least=0.95),
    ]
    return Report("sweep", tables(rows), targets, [*notes(rows), "The worst case comes first."])


def draw_cases() -> list[Case]:
    rng = random.Random(SEED)
    ops = [OPS[index % len(OPS)] for index in range(COUNT)]
    # Spread evenly on a log scale, so that the shortest and the longest are both there.
    row_cases = sum(op in ("layer", "rms") for op in ops)
    growth = (LONGEST_ROW / SHORTEST_ROW) ** (1 / (row_cases - 1))
    lengths = [round(SHORTEST_ROW * growth**step) for step in range(row_cases)]
    rng.shuffle(lengths)

    cases = []
    for op in ops:
        (dtype,) = rng.choices(list(DTYPES), list(DTYPES.values()))
        if op in ("layer", "rms"):
            length = lengths.pop()
            rows = _size(rng, max(1, FEWEST_VALUES / length), MOST_VALUES / length)
            cases.append(Case(op, (rows, length), dtype))
        else:
            cases.append(_draw_channel_case(rng, op, dtype))
    return cases


def _draw_channel_case(rng: random.Random, op: str, dtype: str) -> Case:
    while True:
        samples = 1 if rng.random() < 0.3 else _size(rng, 2, 128)
        channels = _size(rng, 1, 40) if rng.random() < 0.7 else rng.choice(WIDE_CHANNELS)
        match rng.choice(["features", "sequence", "tiny", "image", "image", "volume"]):
            case "features" if op in ("batch", "inference"):
                samples, plane = _size(rng, 16, 20_000), ()
            case "sequence":
                plane = (_size(rng, 16, 50_000),)
            case "tiny":
                plane = (_size(rng, 2, 7),) * 2
            case "volume":
                plane = tuple(_size(rng, 5, 100) for _ in range(3))
            case _:
                plane = (_size(rng, 8, 600), _size(rng, 8, 600))
        shape = (samples, channels, *plane)
        if FEWEST_VALUES <= math.prod(shape) <= MOST_VALUES:
            break
    divisors = [count for count in range(1, 33) if channels % count == 0]
    channels_last = bool(plane) and channels > 1 and rng.random() < 0.5
    return Case(op, shape, dtype, channels_last, groups=rng.choice(divisors))


def _size(rng: random.Random, low: float, high: float) -> int:
    """Log-uniform, and made odd half of the time."""
    size = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    return size | 1 if rng.random() < 0.5 and size < high else size
