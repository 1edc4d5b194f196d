"""Dask arrays on the threaded scheduler."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm import moments, standardize, unstandardize, zscore
from tests.data.exact import exact_moments, exact_standardized, exact_zscore, noise
from tests.support.bounds import assert_same_bits

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

CHUNKINGS = [-1, (1, 4, 7), (40, 2, 3), ((0, 13, 0, 0, 27, 0), (4, 0), (0, 1, 6))]


def never(*arguments, **options):
    raise AssertionError("something was computed")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, (0, 2), None], ids=str)
@pytest.mark.parametrize("chunks", CHUNKINGS, ids=str)
def test_any_chunking_is_lazy_and_meets_the_bounds(chunks, axis, dtype):
    x, mask = noise((40, 4, 7), dtype, mean=1e5, gaps=0.2), noise((40, 1, 7), seed=1) > 2
    x[:, 0], x[1:, 1] = np.nan, 0.1
    lazy = da.from_array(x, chunks)
    with dask.config.set(scheduler=never):
        z = zscore(lazy, axis, 1, "omit", mask=mask)
    assert (z.chunks, z.dtype) == (lazy.chunks, dtype)
    exact_zscore(x, axis, 1, "omit", mask=mask).check(z.compute())

    m = moments(lazy, axis=axis, nan_policy="omit", keepdims=True)
    count, mean, var = exact_moments(x, axis, x == x)
    assert_array_equal(m.count, count, strict=True)
    assert_allclose(m.mean, mean, 1e-6)
    assert_allclose(m.std(), np.sqrt(var), 1e-6, 1e-15)


def test_chunks_of_unknown_size():
    x = noise((50, 6))
    kept = x[:, 0] > 3
    kept[10:20] = False
    lazy, rows = da.from_array(x, (10, 4))[da.from_array(kept, 10)], x[kept]
    for axis in (0, 1, None):
        exact_zscore(rows, axis, mask=rows > 2).check(zscore(lazy, axis, mask=lazy > 2).compute())
        assert_allclose(moments(lazy, axis=axis).mean, rows.mean(axis), 1e-6, strict=False)
    exact_standardized(rows, x[:1], 2).check(standardize(lazy, x[:1], 2).compute())
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        zscore(lazy, mask=rows > 2)


def test_chunks_of_unknown_size_that_prove_not_to_fit():
    x = da.arange(10.0, chunks=5)
    short = x[x > 2]
    for name, lazy in [
        ("mean", standardize(x, short, 1)),
        ("std", unstandardize(x, 0, short)),
        ("mask", zscore(x, mask=short > 0)),
    ]:
        with pytest.raises(ValueError, match=rf"{name} has shape \(2,\)"):
            lazy.compute()


def test_a_chunk_of_one_value_is_no_broadcast():
    x = da.arange(6.0, chunks=3)
    unknown, two = x[x >= 0], x[x % 3 == 0]
    for mean in (two, da.from_array(np.array([0.0, 3]), 1)):
        with pytest.raises(ValueError, match=r"mean has shape \(1,\)"):
            standardize(unknown, mean, 1).compute()
    with pytest.raises(ValueError, match=r"mask has shape \(1,\)"):
        zscore(unknown, mask=two >= 0).compute()


def test_a_chunk_that_lacks_an_axis():
    x = da.zeros((1, 3, 20000), dtype=np.uint8).map_blocks(lambda block: block[0], dtype=np.uint8)
    with pytest.raises(ValueError, match="axis is 2"):
        moments(x, axis=(1, 2))
    with pytest.raises(ValueError, match="mean has shape"):
        standardize(x, 0, 1).compute()


GRAPHS = {
    "random": lambda x: da.random.default_rng(0).normal(size=x.shape, chunks=x.chunks),
    "rechunked": lambda x: x.rechunk((7, 2)),
    "sliced": lambda x: da.concatenate([x[3::2], x[[5, 1, 29]]]),
    "persisted": lambda x: (x + 1).persist(),
    "delayed": lambda x: da.vstack(
        [da.from_delayed(dask.delayed(noise)((4, 6)), (4, 6), "f4")] * 2
    ),
    "overlapped": lambda x: x.map_overlap(np.negative, 1, boundary="reflect").cumsum(0),
    "scored": lambda x: zscore(x, 1),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_any_graph_may_come_before(graph):
    lazy = GRAPHS[graph](da.from_array(noise((30, 6)), (8, 3)))
    x = lazy.compute()
    exact_zscore(x).check(zscore(lazy).compute())
    assert_allclose(moments(lazy, axis=0).var, x.var(0), 1e-5)


def test_a_chunk_is_loaded_once_for_each_pass():
    loads = []
    load = dask.delayed(lambda seed: loads.append(seed) or noise((2, 3), seed=seed))
    lazy = da.vstack([da.from_delayed(load(seed), (2, 3), "f4") for seed in range(3)])
    for axis, passes in [(1, 1), (0, 2)]:
        loads.clear()
        zscore(lazy, axis).compute()
        assert sorted(loads) == sorted([0, 1, 2] * passes)


def test_the_bits_do_not_depend_on_the_scheduler_and_calls_do_not_collide():
    lazy = da.from_array(noise((300, 5)), (7, 5))
    calls = [zscore(lazy), zscore(lazy, ddof=1), zscore(lazy, None), zscore(lazy, mask=lazy > 3)]
    for together, call in zip(dask.compute(*calls, num_workers=4), calls, strict=True):
        assert_same_bits(together, call.compute(scheduler="sync"))
    assert zscore(lazy).name == calls[0].name


def test_known_statistics_may_be_lazy_too():
    x = noise((20, 6))
    lazy = da.from_array(x, (6, 4))
    with dask.config.set(scheduler=never):
        y = standardize(lazy, lazy.rechunk(5).mean(0), x.std(0), channel_axis=1, dtype="float64")
        back = unstandardize(y, x.mean(0, keepdims=True), lazy.std(0, keepdims=True))
    assert (y.chunks, y.dtype) == (lazy.chunks, np.float64)
    assert_allclose(y.compute(), zscore(x), atol=1e-5)
    assert_allclose(back.compute(), x, atol=1e-5)
    assert_allclose(standardize(x, lazy.mean(), 1), x - x.mean(), atol=1e-5)


def test_chunks_that_differ_in_the_second_pass_are_refused():
    rng = np.random.default_rng(0)
    base = da.zeros((2, 4000), chunks=(1, 4000))
    changing = base.map_blocks(lambda block: rng.normal(size=block.shape), meta=np.ones(1))
    drawn = da.random.default_rng(0).choice(1000, size=40, chunks=10)
    for lazy in (zscore(changing), zscore(base, mask=changing > 0)):
        with pytest.raises(ValueError, match=r"call persist\(\)"):
            lazy.compute()
    try:
        assert abs(zscore(drawn).compute().mean()) < 1e-14
    except ValueError as error:
        assert "persist()" in str(error)
    assert abs(zscore(changing.persist()).compute().mean()) < 1e-14


def test_with_query_planning():
    code = """if True:
        import dask.array as da, numpy as np
        from fastnorm import moments, standardize, zscore
        x = 1e6 + np.random.default_rng(0).normal(size=(40, 6))
        lazy, mask = da.from_array(x, (4, 3)), x > 1e6 - 1
        assert hasattr(lazy, "expr")
        z = zscore(x, mask=mask)
        fit = moments(lazy, axis=0, mask=mask)
        np.testing.assert_allclose(zscore(lazy, mask=lazy > 1e6 - 1).compute(), z, atol=1e-13)
        for how in {"by": np.arange(40) % 3}, {"weights": np.arange(40)}, {"window": 6}:
            np.testing.assert_allclose(zscore(lazy, **how).compute(), zscore(x, **how), atol=1e-13)
        np.testing.assert_allclose(zscore(lazy, 1).compute(), zscore(x, 1), atol=1e-13)
        y = standardize(lazy, fit.mean, fit.std(), channel_axis=1, mask=mask)
        np.testing.assert_allclose(y.compute(), z, atol=1e-8)
        y = standardize(lazy, lazy.mean(), lazy.max(0), channel_axis=1)
        np.testing.assert_allclose(y.compute(), (x - x.mean()) / x.max(0), atol=1e-14)
    """
    settings = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-c", code], check=True, env=settings)


def test_chunks_on_any_device(device):
    if device.kind not in ("cpu", "emulator") and "cupy" not in device.name:
        pytest.skip("Dask holds no tensors")
    x = noise((12, 4), np.float64, mean=1e9)
    lazy = da.from_array(device.put(x), (4, 2), asarray=False, name=False)
    mask = x > 1e9 - 1

    def gathered(result):
        blocks = dask.compute(*result.to_delayed().flat)
        return np.block([[device.get(b) for b in blocks[at : at + 2]] for at in (0, 2, 4)])

    with dask.config.set(scheduler="sync"):
        assert_allclose(gathered(zscore(lazy, mask=device.put(mask))), zscore(x, mask=mask), 1e-13)
        fit = moments(lazy, axis=0, keepdims=True)
        assert_allclose(device.get(fit.mean), x.mean(0, keepdims=True), 1e-15)
        assert_allclose(gathered(standardize(lazy, fit.mean, fit.std())), zscore(x), atol=1e-6)


def test_masked_chunks():
    lazy = da.ma.masked_equal(da.from_array(np.array([1, 3, -999]), 1), -999)
    z = zscore(lazy)
    assert z.compute().tolist() == [-1, 1, None]
    assert unstandardize(z, 2, 1).compute().tolist() == [1, 3, None]
    assert moments(lazy).count == 2


def test_inside_xarray():
    xr = pytest.importorskip("xarray")
    field = xr.DataArray(noise((12, 5), gaps=0.1), dims=["time", "place"]).chunk(time=5)
    with dask.config.set(scheduler=never):
        z = zscore(field, dim="time", nan_policy="omit")
        y = standardize(field, field.mean("time"), field.std("time"))
    assert z.chunks == y.chunks == field.chunks
    exact_zscore(field.values, nan_policy="omit").check(z.values)
    assert_allclose(y.values, z.values, atol=1e-5)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_the_smallest_arrays(shape):
    lazy = da.ones(shape, chunks=1)
    assert_array_equal(zscore(lazy, None).compute(), np.zeros(shape), strict=True)
    assert moments(lazy).count == lazy.size


def test_bad_options_are_refused_at_once_and_bad_values_when_computed():
    lazy = da.from_array(np.array([1, np.nan, 3]), 1)
    for call, message in [
        (lambda: zscore(lazy, out=np.empty(3)), "out"),
        (lambda: zscore(lazy, dtype=int), "dtype"),
        (lambda: zscore(lazy, mask=[True, False]), "mask"),
        (lambda: zscore(lazy, mask=lazy), "mask"),
        (lambda: zscore(lazy.astype(complex)), "complex"),
        (lambda: standardize(lazy, 0, -1), "negative"),
        (zscore(lazy, nan_policy="raise").compute, "NaN"),
        (standardize(lazy, 0, -lazy).compute, "negative"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
