"""Time several contenders so that none disturbs another.

Contenders take turns, and each round starts one place further along. A turn waits until the last
contender's threads have stopped spinning, warms up, and then takes samples. A sample is a batch of
calls long enough that reading the clock does not count. Noise only adds time, so a contender's time
is the lower quartile, over the rounds, of each turn's median. Calls run back to back on the same
input, so whatever fits the cache is timed in the cache, for every contender alike.
"""

from __future__ import annotations

import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping

Call = Callable[[], object]

SAMPLE_SECONDS = 3e-4
WARM_SECONDS = 3e-3
TURN_SECONDS = 12e-3
# The kernel charges a running thread once per tick, and a tick is at most this long.
TICK_SECONDS = 0.01
# With OMP_WAIT_POLICY=active a pool never rests.
LONGEST_PAUSE_TICKS = 50


def measure(
    contenders: Mapping[str, Call],
    rounds: int,
    *,
    pause: bool = True,
    sync: Call | None = None,
) -> dict[str, float]:
    """Return each contender's seconds per call.

    `pause=False` suits contenders that share one thread pool. `sync` waits for a device to finish,
    and is timed with each sample.
    """
    names = list(contenders)
    turns: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for place in range(len(names)):
            name = names[(first + place) % len(names)]
            if pause:
                wait_until_idle()
            turns[name].append(_take_turn(contenders[name], sync))
    return {name: sorted(seconds)[rounds // 4] for name, seconds in turns.items()}


def wait_until_idle() -> None:
    """Sleep until no thread of this process is using a core."""
    for _ in range(LONGEST_PAUSE_TICKS):
        before = time.process_time()
        time.sleep(TICK_SECONDS)
        if time.process_time() - before < TICK_SECONDS / 10:
            return


def geomean(ratios: Iterable[float | None]) -> float | None:
    """The geometric mean of the ratios that were measured, or None if there are none."""
    measured = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(measured) if measured else None


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    """The quotient, or None unless both were measured."""
    return None if numerator is None or denominator is None else numerator / denominator


def _take_turn(call: Call, sync: Call | None) -> float:
    def clock() -> float:
        if sync is not None:
            sync()
        return time.perf_counter()

    timer = timeit.Timer(call, timer=clock)
    batch = math.ceil(SAMPLE_SECONDS / min(_sample(timer, 1, WARM_SECONDS)))
    return statistics.median(_sample(timer, batch, TURN_SECONDS))


def _sample(timer: timeit.Timer, batch: int, seconds: float) -> list[float]:
    """Seconds per call in each batch, for as many batches as start within `seconds`."""
    deadline = time.perf_counter() + seconds
    samples = [timer.timeit(batch) / batch]
    while time.perf_counter() < deadline:
        samples.append(timer.timeit(batch) / batch)
    return samples
