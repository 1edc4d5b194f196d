"""Everyday z-scores against the tools that people use for them, with peak memory."""

from __future__ import annotations

import ctypes
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import bottleneck
import cv2
import dask
import numba
import numbagg
import numpy as np
import pandas
import polars
import xarray
from scipy import stats
from sklearn import preprocessing

import fastnorm
from bench.options import Options
from bench.progress import track
from bench.report import Column, Report, Row, Table, duration, worst
from bench.timing import Call, measure
from fastnorm.sklearn import StandardScaler

Calls = dict[str, Call]

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
STORE = {"time": 512, "lat": 180, "lon": 360}
TOLERANCE = 5e-3  # It admits float16, and the peers that sum in float32.
COLUMNS = [
    Column("name", "job"),
    Column("fastnorm", "fastnorm", duration),
    Column("best_peer", "best peer"),
    Column("peer", "its time", duration),
    Column("lead", "lead"),
    Column("copy", "copy", duration),
    Column("fastnorm_mb", "fastnorm, MB"),
    Column("peer_mb", "peer, MB"),
]
NOTE = (
    "MB is the growth of resident memory at its peak in one call, the result included. A Zarr job "
    "reads one store and writes another, once in each of several new processes; its copy does "
    "nothing else."
)


def table(shape: tuple[int, ...], dtype: str, gaps: float = 0.0) -> np.ndarray:
    rng = np.random.default_rng(0)
    x = (10 + rng.standard_normal(shape, np.float32)).astype(dtype)
    x[rng.random(shape, np.float32) < gaps] = np.nan
    return x


def image(height: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def with_gaps(shape: tuple[int, int], dtype: str, as_frame: bool = False) -> Calls:
    x = table(shape, dtype, gaps=0.1)
    frame = pandas.DataFrame(x)
    x = frame.to_numpy() if as_frame else x

    def by(library: Any) -> np.ndarray:
        y = x - library.nanmean(x, axis=0)
        y /= library.nanstd(x, axis=0, ddof=1)
        return y

    return {
        "fastnorm": partial(fastnorm.zscore, frame if as_frame else x, 0, 1, "omit"),
        "SciPy": partial(stats.zscore, x, 0, 1, "omit"),
        "pandas": lambda: (frame - frame.mean()) / frame.std(),
        "bottleneck": partial(by, bottleneck),
        "numbagg": partial(by, numbagg),
    }


def with_nulls(shape: tuple[int, int]) -> Calls:
    frame = polars.DataFrame(table(shape, "float64", gaps=0.1)).fill_nan(None)
    each = polars.all()
    return {
        "fastnorm": partial(fastnorm.zscore, frame, ddof=1),
        "polars": partial(frame.select, (each - each.mean()) / each.std()),
    }


def far_from_zero(shape: tuple[int, int]) -> Calls:
    """Every column's mean is 300 deviations, so all of it is moved and scored again."""
    x = 290 + table(shape, "float64")
    return {"fastnorm": partial(fastnorm.zscore, x), "SciPy": partial(stats.zscore, x)}


def reordered(shape: tuple[int, int]) -> Calls:
    """A fit, applied to a table whose columns come in another order."""
    frame = pandas.DataFrame(table(shape, "float64")).add_prefix("gene ")
    fit, new = fastnorm.moments(frame), frame.sample(frac=1, axis=1, random_state=0)
    mean, std = fit.mean, fit.std()

    def by_pandas() -> pandas.DataFrame:
        columns = new.columns
        return (new - mean[columns]) / std[columns]

    return {
        "fastnorm": lambda: fastnorm.standardize(new, mean, std),
        "pandas": by_pandas,
    }


def scaler(shape: tuple[int, int], dtype: str) -> Calls:
    x = table(shape, dtype)
    return {
        "fastnorm": partial(StandardScaler().fit_transform, x),
        "scikit-learn": partial(preprocessing.StandardScaler().fit_transform, x),
    }


def planes(size: tuple[int, int], dtype: str, cropped: bool = False) -> Calls:
    height, width = size
    x = image(height + 32, width + 32)[16:-16, -17:15:-1] if cropped else image(height, width)
    ours = partial(fastnorm.standardize, channel_axis=0, order="C", dtype=dtype)
    blob = cv2.dnn.Image2BlobParams()
    blob.mean, blob.scalefactor = MEAN.tolist(), (1 / STD).tolist()

    def by_numpy() -> np.ndarray:
        y = x.transpose(2, 0, 1).astype(np.float32, order="C")
        y -= MEAN[:, None, None]
        y *= 1 / STD[:, None, None]
        return y.astype(dtype, copy=False)

    def by_opencv() -> np.ndarray:
        """OpenCV flips faster than it copies an array that NumPy has flipped."""
        y = cv2.dnn.blobFromImageWithParams(cv2.flip(x[:, ::-1], 1) if cropped else x, blob)
        return y[0].astype(dtype, copy=False)

    return {
        "fastnorm": lambda: ours(x.transpose(2, 0, 1), MEAN, STD),
        "NumPy": by_numpy,
        "OpenCV": by_opencv,
    }


def image_moments(size: tuple[int, int]) -> Calls:
    x = image(*size)

    def ours() -> tuple[np.ndarray, np.ndarray]:
        found = fastnorm.moments(x, axis=(0, 1))
        return found.mean, found.std()

    return {"fastnorm": ours, "OpenCV": partial(cv2.meanStdDev, x)}


def race(make: Callable[[], Calls], options: Options) -> Row:
    calls = make()
    check({name: call() for name, call in calls.items()})
    return to_row(measure(calls, options.rounds), lambda name: peak_growth(calls[name]))


def anomalies(contender: str, folder: Path, threads: int) -> tuple[float, float]:
    """The seconds and the peak growth of a process's first run."""
    fastnorm.set_num_threads(threads)
    x = xarray.open_zarr(folder / "source", consolidated=False)["heat"]
    seconds = []

    def score_and_store() -> None:
        start = time.perf_counter()
        if contender == "fastnorm":
            z = fastnorm.zscore(x, dim="time", nan_policy="omit")
        elif contender == "copy":
            z = x.copy()
        else:
            z = (x - x.mean("time")) / x.std("time")
        z.encoding = {"compressors": x.encoding["compressors"]}
        z.to_zarr(folder / contender, mode="w", consolidated=False)
        seconds.append(time.perf_counter() - start)

    with dask.config.set(num_workers=threads):
        growth = peak_growth(score_and_store)
    return seconds[0], growth


def race_on_store(chunks: dict[str, int], compressed: bool, options: Options) -> Row:
    x = xarray.DataArray(
        table(tuple(STORE.values()), "float32", 0.1), dims=list(STORE), name="heat"
    )
    x.encoding = {} if compressed else {"compressors": None}
    runs: dict[str, list[tuple[float, float]]] = {"fastnorm": [], "xarray": [], "copy": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x.chunk(chunks).to_zarr(folder / "source", consolidated=False)
        for contender in list(runs) * options.rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                run = process.submit(anomalies, contender, folder, options.threads)
                runs[contender].append(run.result())
        stored = partial(xarray.open_zarr, consolidated=False)
        check({c: stored(folder / c)["heat"][-1] for c in ("fastnorm", "xarray")})
    best = {contender: min(results) for contender, results in runs.items()}
    return to_row({c: seconds for c, (seconds, _) in best.items()}, lambda c: best[c][1])


def check(results: dict[str, Any]) -> None:
    ours = np.ravel(results["fastnorm"])
    for name, result in results.items():
        np.testing.assert_allclose(np.ravel(result), ours, TOLERANCE, TOLERANCE, err_msg=name)


def to_row(seconds: dict[str, float], growth_of: Callable[[str], float]) -> Row:
    best = min(seconds.keys() - {"fastnorm", "copy"}, key=seconds.get)
    return seconds | {
        "best_peer": best,
        "peer": seconds[best],
        "lead": seconds[best] / seconds["fastnorm"],
        "fastnorm_mb": growth_of("fastnorm"),
        "peer_mb": growth_of(best),
    }


def peak_growth(call: Call) -> float:
    """In MB. Memory kept from earlier calls is given back first, or it would hide the growth."""

    def peak() -> int:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    fastnorm.set_output_cache_limit(0)
    fastnorm.set_output_cache_limit(None)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return (peak() - before) / 1e6


class Job(NamedTuple):
    name: str
    run: Callable[[Options], Row]


def job(name: str, make: Callable[..., Calls], size: tuple[int, int], *rest: Any) -> Job:
    words = [name, "x".join(map(str, size)), *(word for word in rest if isinstance(word, str))]
    return Job(" ".join(words), partial(race, partial(make, size, *rest)))


SMALL, LARGE = (224, 224), (1080, 1920)
TABLES = [((200_000, 50), "float64"), ((20_000, 500), "float32")]
IMAGES = [(SMALL, "float32"), (SMALL, "float16"), (LARGE, "float32")]
# Each target, its least lead, and its jobs.
TARGETS = [
    (
        "table with 10% NaN",
        5,
        [
            *(job("gaps, array", with_gaps, *each) for each in TABLES),
            job("gaps, frame", with_gaps, *TABLES[0], True),
        ],
    ),
    ("polars table with 10% nulls", 1, [job("nulls, polars", with_nulls, (500_000, 20))]),
    ("float64 far from 0", 1, [job("far from 0", far_from_zero, (200_000, 50))]),
    ("matched by label", 1, [job("reordered", reordered, (10, n)) for n in (10_000, 100_000)]),
    ("StandardScaler.fit_transform", 12, [job("scaler", scaler, *each) for each in TABLES]),
    ("uint8 HWC to CHW", 4, [job("planes", planes, *each) for each in IMAGES]),
    ("with a crop and flip", 3, [job("crop and flip", planes, *each, True) for each in IMAGES]),
    ("uint8 mean and std", 1.2, [job("mean and std", image_moments, s) for s in (SMALL, LARGE)]),
    (
        "anomalies of a Zarr store",
        3,
        [
            Job("zarr, cut in space", partial(race_on_store, {"lat": 45, "lon": 90}, False)),
            Job("zarr, cut in time", partial(race_on_store, {"time": 64}, False)),
            Job("zarr, cut in time, zstd", partial(race_on_store, {"time": 64}, True)),
        ],
    ),
]


def run(options: Options) -> Report:
    cv2.setNumThreads(options.threads)
    numba.set_num_threads(min(options.threads, numba.config.NUMBA_NUM_THREADS))
    jobs = [each for *_, group in TARGETS for each in group if options.selects(each.name)]
    rows = {
        name: {"name": name} | run_job(options)
        for name, run_job in track("zscores", jobs, lambda each: each.name)
    }
    targets = [
        worst(title, [rows[name] for name, _ in group if name in rows], "lead", at_least=least)
        for title, least, group in TARGETS
    ]
    return Report("zscores", [Table("Z-scores", COLUMNS, list(rows.values()))], targets, [NOTE])
