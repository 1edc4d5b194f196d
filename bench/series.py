"""Z-scores over windows, within groups and with weights, with each tool's error beside its time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import bottleneck
import numba
import numbagg
import numpy as np
import pandas
import polars
import xarray

import fastnorm
from bench.options import Options
from bench.progress import track
from bench.report import Column, Report, Row, Table, duration, worst
from bench.timing import Call, measure

ROWS = 5_000_000
CHECKED = 400  # positions, or groups, whose exact z-scores are worked out
HARD_WINDOW = 100


def scientific(value: float) -> str:
    return f"{value:.0e}"


COLUMNS = [
    Column("name", "job"),
    Column("fastnorm", "fastnorm", duration),
    Column("error", "its error", scientific),
    Column("best_peer", "best peer"),
    Column("peer", "its time", duration),
    Column("peer_error", "its error", scientific),
    Column("lead", "lead"),
]
GROWTH_COLUMNS = [Column("name", "change"), Column("ratio", "time, over that before it")]
NOTE = (
    "An error is the largest in z, against long double, over a seeded sample of windows or groups. "
    "Each tool is given the data in its own container, and its keys as they come."
)


class Job(NamedTuple):
    calls: dict[str, Call]
    error: Callable[[Any], float]  # of a call's result


def exact(x: np.ndarray, among: np.ndarray, weights: Any = 1, ddof: int = 0) -> np.ndarray:
    """Along axis 0, without the NaN."""
    weights = np.where(among == among, weights, 0).astype(np.longdouble)
    pivot = np.nanmean(among, 0).astype(np.longdouble)
    moved = np.nan_to_num(among - pivot)
    mean = (moved * weights).sum(0) / weights.sum(0)
    var = ((moved - mean) ** 2 * weights).sum(0) / (weights.sum(0) - ddof)
    return (x - pivot - mean) / np.sqrt(var)


def largest(errors: Any) -> float:
    """A result that is NaN where it should not be is as wrong as can be."""
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf)))


def rolling_calls(x: np.ndarray, window: int) -> dict[str, Call]:
    """With ddof=1, which is all that numbagg has."""
    least, frame = window // 2, pandas.DataFrame(x)
    table, each = polars.DataFrame(x).fill_nan(None), polars.all()

    def by_pandas() -> Any:
        windows = frame.rolling(window, least)
        return (frame - windows.mean()) / windows.std()

    def by_bottleneck() -> Any:
        y = x - bottleneck.move_mean(x, window, least, 0)
        y /= bottleneck.move_std(x, window, least, 0, 1)
        return y

    def by_numbagg() -> Any:
        y = x - numbagg.move_mean(x, window=window, min_count=least, axis=0)
        y /= numbagg.move_std(x, window=window, min_count=least, axis=0)
        return y

    mean = each.rolling_mean(window, min_samples=least)
    std = each.rolling_std(window, min_samples=least)
    return {
        "fastnorm": partial(fastnorm.zscore, x, 0, 1, "omit", window=window, min_count=least),
        "bottleneck": by_bottleneck,
        "numbagg": by_numbagg,
        "pandas": by_pandas,
        "polars": partial(table.select, (each - mean) / std),
    }


def rolling(shape: tuple[int, ...], dtype: str, window: int, gaps: float = 0.0) -> Job:
    """Of random walks about 100."""
    rng = np.random.default_rng(0)
    x = (100 + 0.01 * rng.standard_normal(shape).cumsum(0)).astype(dtype)
    x[rng.random(shape) < gaps] = np.nan
    places = [at for at in rng.integers(window, len(x), CHECKED) if not np.isnan(x[at]).any()]
    expected = np.array([exact(x[at], x[at + 1 - window : at + 1], ddof=1) for at in places])
    return Job(
        rolling_calls(x, window),
        lambda z: largest(abs(np.asarray(z).reshape(shape)[places] - expected)),
    )


def grouped(rows: int, columns: int, groups: int, kind: str) -> Job:
    rng = np.random.default_rng(0)
    codes = rng.integers(0, groups, rows)
    codes = np.sort(codes) if kind == "sorted" else codes
    x = rng.normal(100, 20, (groups, 1))[codes] + rng.standard_normal((rows, columns))
    frame = pandas.DataFrame(x).add_prefix("x")
    names = list(frame)
    frame["key"] = pandas.Series(codes).map("customer {}".format) if kind == "text" else codes
    table, each = polars.from_pandas(frame), polars.col(names)
    table = table.set_sorted("key") if kind == "sorted" else table

    def by_pandas() -> Any:
        found = frame.groupby("key", sort=False)
        return (frame[names] - found.transform("mean")) / found.transform("std")

    def by_polars() -> Any:
        return table.select((each - each.mean().over("key")) / each.std().over("key"))

    members = [np.flatnonzero(codes == code) for code in np.unique(codes[:: rows // 20])]
    expected = np.concatenate([exact(x[at], x[at], ddof=1) for at in members])

    def error(z: Any) -> float:
        return largest(abs(np.asarray(z[names])[np.concatenate(members)] - expected))

    ours = partial(fastnorm.zscore, frame, ddof=1, by="key")
    return Job({"fastnorm": ours, "pandas": by_pandas, "polars": by_polars}, error)


def field() -> xarray.DataArray:
    """Forty years of monthly temperatures, a degree apart."""
    time = pandas.date_range("1981", periods=480, freq="MS")
    coords = {"time": time, "lat": np.arange(-89.5, 90), "lon": np.arange(360)}
    values = 280 + 5 * np.random.default_rng(0).standard_normal((480, 180, 360), np.float32)
    return xarray.DataArray(values, coords)


def weighted() -> Job:
    x, dims = field(), ["lat", "lon"]
    area = np.cos(np.deg2rad(x.lat))
    last = x[-1].values.ravel()
    expected = exact(last, last, area.values.repeat(360))
    calls = {
        "fastnorm": partial(fastnorm.zscore, x, dim=dims, weights=area),
        "xarray": lambda: (x - x.weighted(area).mean(dims)) / x.weighted(area).std(dims),
    }
    return Job(calls, lambda z: largest(abs(z[-1].values.ravel() - expected)))


def anomalies() -> Job:
    x = field()
    expected = exact(x.values[::12, 0], x.values[::12, 0])

    def by_xarray() -> Any:
        months = x.groupby("time.month")
        return (months - months.mean()).groupby("time.month") / months.std()

    calls = {"fastnorm": partial(fastnorm.zscore, x, by="time.month"), "xarray": by_xarray}
    return Job(calls, lambda z: largest(abs(z.values[::12, 0] - expected)))


# Each job's name, its least lead, and how it is made.
JOBS: list[tuple[str, float, Callable[[], Job]]] = [
    *(
        (
            f"rolling 5M, window {window}{', 5% NaN' if gaps else ''}",
            2.5,
            partial(rolling, (ROWS,), "float64", window, gaps),
        )
        for window in (20, 2000)
        for gaps in (0.0, 0.05)
    ),
    ("sliding CMVN 120000x80 float32, window 300", 10, partial(rolling, (120_000, 80), "f4", 300)),
    ("table 500000x20 by 10000 text keys", 4, partial(grouped, 500_000, 20, 10_000, "text")),
    ("5M by 100000 shuffled keys", 2, partial(grouped, ROWS, 1, 100_000, "shuffled")),
    ("5M by 2500 sorted keys", 4, partial(grouped, ROWS, 1, 2500, "sorted")),
    ("field 480x180x360 weighted by latitude", 8, weighted),
    ("field 480x180x360, monthly anomalies", 5, anomalies),
]


def race(job: Job, options: Options) -> Row:
    errors = {name: job.error(call()) for name, call in job.calls.items()}
    assert errors["fastnorm"] < 1e-6, f"fastnorm errs by {errors['fastnorm']}"
    seconds = measure(job.calls, options.rounds)
    best = min(seconds.keys() - {"fastnorm"}, key=seconds.get)
    return seconds | {
        "errors": errors,
        "error": errors["fastnorm"],
        "best_peer": best,
        "peer": seconds[best],
        "peer_error": errors[best],
        "lead": seconds[best] / seconds["fastnorm"],
    }


def growth(options: Options) -> list[Row]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(4 * ROWS)

    def by(rows: int, groups: int) -> Call:
        return partial(fastnorm.zscore, x[:rows], by=rng.integers(0, groups, rows))

    def over(rows: int, window: Any) -> Call:
        return partial(fastnorm.zscore, x[:rows], window=window)

    changes = {
        "rolling, 2M rows to 20M": lambda: (over(2_000_000, 250), over(len(x), 250)),
        "rolling 5M, window 20 to 100000": lambda: (over(ROWS, 20), over(ROWS, 100_000)),
        "rolling 5M, window 20 to expanding": lambda: (over(ROWS, 20), over(ROWS, "expanding")),
        "groups of 50, 2M rows to 20M": lambda: (by(2_000_000, 40_000), by(len(x), 400_000)),
        "5M rows, 100000 keys to 1M": lambda: (by(ROWS, 100_000), by(ROWS, 1_000_000)),
    }
    rows = []
    for name in filter(options.selects, changes):
        seconds = measure(dict(zip("ab", changes[name](), strict=True)), options.rounds)
        rows.append({"name": name, "ratio": seconds["b"] / seconds["a"]})
    return rows


def fading_errors() -> list[Row]:
    """Each tool's largest error in each stretch of a signal that fades from 1e6 to 1e-3."""
    size = np.geomspace(1e6, 1e-3, 20_000)
    x = size * np.random.default_rng(0).standard_normal(len(size))
    windows = np.lib.stride_tricks.sliding_window_view(x, HARD_WINDOW)[1:].T
    expected = exact(x[HARD_WINDOW:], windows, ddof=1)
    with np.errstate(all="ignore"):
        results = {name: call() for name, call in rolling_calls(x, HARD_WINDOW).items()}
    errors = {name: abs(np.ravel(z)[HARD_WINDOW:] - expected) for name, z in results.items()}
    return [
        {"amplitude": size[HARD_WINDOW + at[-1]]}
        | {
            name: error if (error := largest(each[at])) < np.inf else "NaN"
            for name, each in errors.items()
        }
        for at in np.array_split(np.arange(len(expected)), 18)
    ]


def run(options: Options) -> Report:
    numba.set_num_threads(min(options.threads, numba.config.NUMBA_NUM_THREADS))
    jobs = [each for each in JOBS if options.selects(each[0])]
    rows = [
        {"name": name} | race(make(), options)
        for name, _, make in track("series", jobs, lambda each: each[0])
    ]
    targets = [
        worst(name, [row], "lead", at_least=least)
        for (name, least, _), row in zip(jobs, rows, strict=True)
    ]
    fading = fading_errors() if options.selects("fading") else []
    tables = [
        Table("Windows, groups and weights", COLUMNS, rows),
        Table("Growth", GROWTH_COLUMNS, growth(options)),
        Table(
            "Rolling error on a fading signal",
            [Column(key, key, scientific) for row in fading[:1] for key in row],
            fading,
        ),
    ]
    return Report("series", tables, targets, [NOTE])
