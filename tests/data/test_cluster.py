"""Dask on a cluster of two worker processes on loopback, and the memory that a Zarr store takes."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from fastnorm import moments, standardize, zscore
from tests.data.exact import exact_zscore, noise
from tests.support.bounds import assert_same_bits

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
zarr = pytest.importorskip("zarr")

CHUNK = (32, 65536)
CHUNK_BYTES = 4 * CHUNK[0] * CHUNK[1]
FEW = 8  # The codec's buffers, the input, the output and the moments, for each running task.


@pytest.fixture
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_worker_is_killed_between_the_passes(client, tmp_path):
    x = noise((240, 50), mean=1e4, gaps=0.1)
    lazy = da.from_array(x, (10, 25))
    victim = tmp_path / "victim"

    def die_once(chunk, block_id=None):
        """By the time that a chunk is scored, the worker holds moments that the run needs."""
        if block_id == (12, 0) and not victim.exists():
            victim.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    workers = set(client.run(os.getpid).values())
    z = zscore(lazy, 0, 1, "omit")
    survived = z.map_blocks(die_once, meta=x[:0]).compute()
    assert int(victim.read_text()) in workers
    exact_zscore(x, 0, 1, "omit").check(survived)
    assert_same_bits(survived, z.compute(scheduler="threads"))


def test_persisted_and_shuffled_input(client):
    x = noise((40, 12), gaps=0.1)
    persisted = da.from_array(x, (10, 3)).persist()
    for lazy in (persisted, persisted + 0, persisted.rechunk((7, 12), method="p2p")):
        exact_zscore(x, 0, 1, "omit").check(zscore(lazy, 0, 1, "omit").compute())
    assert moments(persisted, nan_policy="omit").count == np.isfinite(x).sum()


def score_a_store(folder, chunks, score=None):
    """Return the most by which this process's memory, or any worker's, has grown in the run.

    Every chunk holds the same values. Only the plain z-score, with no `score`, is checked here.
    """

    def resident(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))

    def start():
        Path("/proc/self/clear_refs").write_text("5")
        return resident("VmRSS")

    def on_each(function, *arguments):
        try:
            return distributed.get_client().run(function, *arguments)
        except ValueError:  # There is no cluster.
            return {"threads": function(*arguments)}

    source, target = f"{folder}/in{chunks}.zarr", f"{folder}/out{chunks}.zarr"
    block = noise(CHUNK, gaps=0.1)
    shape = (chunks * CHUNK[0], CHUNK[1])
    layout = {"shape": shape, "chunks": CHUNK, "dtype": "f4", "compressors": None}
    stored, scored = zarr.create_array(source, **layout), zarr.create_array(target, **layout)
    for index in range(chunks):
        stored.blocks[index] = block

    before = on_each(start)
    z = (score or partial(zscore, nan_policy="omit"))(da.from_zarr(source))
    da.store(z, scored, lock=False, num_workers=2)
    after = on_each(resident, "VmHWM")
    if score is None:
        exact_zscore(block[:, :99], nan_policy="omit").check(scored[-CHUNK[0] :, :99])
    return max(after[worker] - before[worker] for worker in before)


def test_a_workers_memory_does_not_grow_with_the_store(client, tmp_path):
    client.run(exec, "import zarr, fastnorm._data.dask")
    growth = [score_a_store(tmp_path, chunks) / CHUNK_BYTES for chunks in (8, 80)]
    print("chunks for each worker:", growth)
    assert max(growth) < FEW


@pytest.mark.filterwarnings("ignore:Sending large graph")  # The climatology is in it.
def test_nor_with_a_monthly_climatology(client, tmp_path):
    pandas, xarray = map(pytest.importorskip, ["pandas", "xarray"])
    client.run(exec, "import zarr, fastnorm._data.dask")

    def daily(values):
        days = pandas.date_range("2001-01-01", periods=len(values))
        return xarray.DataArray(values, {"time": days}, ["time", "place"])

    def fit_and_apply(values):
        fit = moments(daily(values), by="time.month", nan_policy="omit")
        return standardize(daily(values), fit.mean, fit.std(), by="time.month").data

    growth = [score_a_store(tmp_path, chunks, fit_and_apply) / CHUNK_BYTES for chunks in (24, 240)]
    print("chunks for each worker:", growth)
    x, z = (daily(zarr.open(tmp_path / f"{name}240.zarr")[:, :9]) for name in ("in", "out"))
    july = x.time.dt.month == 7
    exact_zscore(x[july].values, nan_policy="omit").check(z[july].values)
    # The last merge holds the year's tallies three times: its parts, its result, and that as sent.
    tallies = 12 * CHUNK[1] * 48 / CHUNK_BYTES
    assert max(growth) < FEW + 3 * tallies


def test_nor_does_the_threaded_schedulers(tmp_path):
    def growth(chunks):
        code = f"from {__name__} import *; print(score_a_store({str(tmp_path)!r}, {chunks}))"
        root = Path(__file__).parents[2]
        return int(subprocess.check_output([sys.executable, "-c", code], cwd=root))

    each_thread = [growth(chunks) / CHUNK_BYTES / 2 for chunks in (8, 80)]
    print("chunks for each thread:", each_thread)
    assert max(each_thread) < FEW
