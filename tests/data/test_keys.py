"""Groups, windows and weights of tables, xarray's objects, tensors and Dask arrays."""

import pickle

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm import moments, standardize, unstandardize, zscore
from tests.data.exact import noise
from tests.data.rational import assert_within, by_groups, hard_series
from tests.support.problems import each

pd, pl, pa, xr, da = map(
    pytest.importorskip, ["pandas", "polars", "pyarrow", "xarray", "dask.array"]
)

KINDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "batch": lambda frame: pa.record_batch(pa.table(frame.to_dict("list")).to_pydict()),
}
KEYS = {
    "text": lambda codes: pd.Series(np.array(["b", "a", "d", "c"])[codes]),
    "category": lambda codes: pd.Series(pd.Categorical.from_codes(codes, list("abcde"))),
    "sparse integers": lambda codes: pd.Series(codes * 10**15 - 7, dtype="Int64"),
    "floats": lambda codes: pd.Series(codes / 3),
    "times": lambda codes: pd.Series(pd.to_datetime(codes, unit="D", utc=True)),
}


def sales(rows=40, keys="text", seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": 100 + rng.standard_normal(rows), "b": rng.integers(0, 99, rows)})
    frame.insert(1, "shop", KEYS[keys](rng.integers(0, 4, rows)).mask(np.arange(rows) == 5))
    return frame


def as_pandas(table):
    return table if isinstance(table, pd.DataFrame) else table.to_pandas()


def by_pandas(frame, by, ddof=0):
    groups = frame.groupby(by, observed=True)[["a", "b"]]
    return (frame[["a", "b"]] - groups.transform("mean")) / groups.transform("std", ddof=ddof)


def field(days=800):
    time = pd.date_range("2001-01-01", periods=days)
    coords = {"lat": [-60.0, 0, 30], "time": time}
    values = noise((3, days, 4), np.float64, mean=280)
    return xr.DataArray(values, coords, ["lat", "time", "lon"], "heat", {"units": "K"})


@each("kind", ["pandas", "polars", "arrow"])
@each("keys", KEYS)
def test_the_key_column_passes_through(kind, keys):
    frame = sales(keys=keys)
    table = KINDS[kind](frame)
    z = zscore(table, ddof=1, by="shop")
    assert type(z) is type(table)
    assert list(as_pandas(z)) == ["a", "shop", "b"]
    assert z["shop"].equals(table["shop"])
    assert_within(as_pandas(z)[["a", "b"]], by_pandas(frame, "shop", 1), 1e-11)

    fit = moments(table, by="shop")
    again = standardize(table, fit.mean, fit.std(1), by="shop")
    assert_within(as_pandas(again)[["a", "b"]], as_pandas(z)[["a", "b"]], 1e-11)


@each("kind", KINDS)
@each("by", ["shop", ["shop", "day"]])
def test_shards_with_different_keys_add_up_and_are_applied(kind, by):
    frame = sales(90).dropna().assign(day=lambda own: own.index % 2).reset_index(drop=True)
    frame = frame if by != "shop" else frame.drop(columns="day")
    shards = [frame[frame.shop == "d"], frame[frame.shop != "d"].iloc[:30, ::-1], frame[:0]]
    shards[2:] = [frame[frame.shop != "d"][30:]]
    fit = pickle.loads(pickle.dumps(sum(moments(KINDS[kind](part), by=by) for part in shards)))
    groups = frame.groupby(by)
    for got, expected in (fit.count, groups.count()), (fit.std(1), groups.std()):
        got = got if kind == "pandas" else got.to_pandas().set_index(by)
        pd.testing.assert_frame_equal(got, expected, check_index_type=False)

    new = frame.iloc[::-1, ::-1].reset_index(drop=True)
    expected = by_pandas(new, by)
    new.loc[0, "shop"], expected.loc[0] = "unseen", nan
    z = standardize(KINDS[kind](new), fit.mean, fit.std(), by=by)
    assert_within(as_pandas(z)[["a", "b"]], expected, 1e-11)
    back = as_pandas(unstandardize(z, fit.mean, fit.std(), by=by))
    assert_within(back.b[1:], new.b[1:], 1e-12)


@each("fitted", ["pandas", "polars", "arrow"])
@each("applied", ["pandas", "polars", "arrow"])
def test_a_fit_serves_any_kind_of_table(fitted, applied):
    frame = sales()
    fit = moments(KINDS[fitted](frame), by="shop")
    z = standardize(KINDS[applied](frame), fit.mean, fit.std(), by="shop")
    assert_within(as_pandas(z)[["a", "b"]], by_pandas(frame, "shop"), 1e-11)


@each("kind", ["pandas", "polars", "arrow"])
@pytest.mark.parametrize(
    "keys", [list, np.array, pd.Series, pl.Series, pa.array], ids=lambda make: make.__name__
)
def test_a_column_by_keys_of_any_kind(kind, keys):
    column, by = KINDS[kind](pd.DataFrame({"a": [1, 10, 3, 30, 5]}))["a"], keys([*"xyxy", None])
    assert_array_equal(zscore(column, by=by), [-1, -1, 1, 1, nan])
    fit = moments(column, by=by)
    assert_array_equal(standardize(column, fit.mean, fit.std(), by=by), [-1, -1, 1, 1, nan])


@each("kind", ["pandas", "polars", "arrow"])
def test_one_keys_statistics_serve_no_other(kind):
    fit = moments(KINDS[kind](pd.DataFrame({"k": [0, 0], "a": [1, 3]})), by="k")
    new = KINDS[kind](pd.DataFrame({"k": [1, 0], "a": [3, 3]}))
    assert_array_equal(standardize(new, fit.mean, fit.std(), by="k")["a"], [nan, 1])


BIG = 2**60


@each("kind", ["pandas", "polars", "arrow", "numpy"])
@pytest.mark.parametrize(
    "by",
    [
        [BIG, BIG + 1, None, BIG],
        [2**63, 2**63 + 1, nan, 2**63],
        pd.Series([BIG, BIG + 1, None, BIG], dtype="Int64"),
        pl.Series([BIG, BIG + 1, None, BIG]),
        pa.array([BIG, BIG + 1, None, BIG]),
        pa.array(["a", "b", None, "a"], pa.string_view()),
        pa.table(pl.DataFrame({"k": ["a", "b", None, "a"]}).cast(pl.Categorical))["k"],
    ],
    ids=["list", "unsigned", "pandas", "polars", "arrow", "view", "dictionary"],
)
def test_keys_from_another_library_stay_apart(kind, by):
    frame = pd.DataFrame({"a": [1, 10, 3, 30]})
    if kind == "arrow" and isinstance(by, list):
        by = [
            key if key != key or key is None else key % 2**63 for key in by
        ]  # Arrow infers int64.
    x = frame.a.to_numpy() if kind == "numpy" else KINDS[kind](frame)["a"]
    assert_array_equal(zscore(x, by=by), [-1, 0, nan, 1])
    if kind != "numpy":
        assert len(moments(x, by=by).count) == 2


DAYS = pd.to_datetime(["2020-01-01", "2020-01-02"])


@each("kind", KINDS)
@each("by", ["id", ["site", "id"]])
@pytest.mark.parametrize(
    ("fitted", "foreign", "new"),
    [([1, 2], ["1", "2"], [3.0, 4.0]), (DAYS, DAYS.tz_localize("UTC"), DAYS.shift(9, "D"))],
)
def test_keys_of_another_kind_are_refused_and_not_taken_for_new(fitted, foreign, new, by, kind):
    def table(keys):
        return KINDS[kind](pd.DataFrame({"site": 7, "id": keys, "a": [1.0, 2.0]}))

    fit = moments(table(fitted), by=by)
    assert np.isnan(np.asarray(standardize(table(new), fit.mean, 1, by=by)["a"])).all()
    with pytest.raises(ValueError, match="keys of different kinds"):
        standardize(table(foreign), fit.mean, 1, by=by)


def test_large_keys_are_never_compared_as_floats():
    frame = pd.DataFrame({"id": [BIG, BIG + 1], "a": [1, 2]})
    fit = moments(frame, by="id")
    both = fit + moments(pd.DataFrame({"id": [], "a": []}), by="id")
    assert both.mean.a.to_dict() == {BIG: 1, BIG + 1: 2}
    with pytest.raises(ValueError, match="too large to compare"):
        fit + moments(pd.DataFrame({"id": [1, None], "a": [1, 2]}), by="id")
    with pytest.raises(ValueError, match="too large to compare"):
        standardize(frame.astype({"id": float}), fit.mean, 1, by="id")


def test_tuples_and_nullable_codes_are_keys():
    pairs = [(1, 2), (1, 3)] * 2
    for x in (np.array([1, 10, 3, 30]), pd.Series([1, 10, 3, 30])):
        for by in (pairs, pd.MultiIndex.from_tuples(pairs), list(np.arange(4) % 2)):
            assert_array_equal(zscore(x, by=by), [-1, -1, 1, 1])
    assert_array_equal(moments([1, 2, 3], by=pd.array([1, None, 0], "Int64")).mean, [3, 1])


@each("rows", [2, 3, 4])
def test_a_mistyped_name_is_not_taken_for_a_key(rows):
    with pytest.raises(ValueError, match="'typo', but x has no"):
        zscore(pd.DataFrame(np.ones((rows, 3)), columns=list("abx")), by=["a", "b", "typo"])


def test_one_row_serves_every_key_only_if_it_has_no_key():
    fit = moments(pl.DataFrame({"k": [1], "a": [1]}), by="k")
    new = pl.DataFrame({"j": [1, 2], "a": [3, 5]})
    with pytest.raises(ValueError, match="lacks the columns of the keys"):
        standardize(new, fit.mean, 1, by="j")
    assert standardize(new, fit.mean.drop("k"), 1, by="j")["a"].to_list() == [2, 4]


def test_what_xarrays_keys_and_statistics_carry_is_honoured():
    x = xr.DataArray([1, 10, 3, 30], {"id": ("t", [1, 2, 3, 4])}, "t")
    with pytest.raises(ValueError, match="by has another coordinate 'id'"):
        zscore(x, by=xr.DataArray(list("aabb"), {"id": ("t", [1, 3, 2, 4])}, "t"))

    data = xr.Dataset({"heat": field(40), "land": ("lat", [1, 0, 1])})
    climate = data.groupby("time.month").mean()
    xr.testing.assert_identical(standardize(data, climate, 1, by="time.month").land, data.land)
    january = standardize(data.heat, climate.heat.sel(month=1), 1, by="time.month")
    assert_array_equal(january.notnull().all(["lat", "lon"]), data.time.dt.month == 1)


def test_pandas_keys_and_weights_are_matched_by_label():
    frame = sales().set_index(np.arange(40)[::-1])
    numbers, shuffled = frame[["a", "b"]], frame.sample(frac=1, random_state=0)
    expected = zscore(numbers, by=frame.shop.to_numpy(), weights=frame.b.to_numpy())
    assert zscore(numbers, by=shuffled.shop, weights=shuffled.b).equals(expected)
    assert zscore(frame, by="shop", weights="b").equals(frame.assign(a=expected.a))
    with pytest.raises(ValueError, match="by lacks x's label"):
        zscore(numbers, by=shuffled.shop[1:])


def test_pandas_levels_columns_and_own_statistics():
    frame = sales().dropna()
    expected, groups = by_pandas(frame, "shop", 1), frame.groupby("shop")
    assert_within(zscore(frame.set_index("shop"), ddof=1, by="shop"), expected, 1e-11)
    assert_within(zscore(frame[["a", "b"]].T, 1, 1, by=frame.shop).T, expected, 1e-11)
    z = standardize(frame, groups.mean(), groups.std(), by="shop")
    assert_within(z[["a", "b"]], expected, 1e-11)
    # One Series is by key, and the other by column.
    z = standardize(frame, groups.a.mean(), pd.Series({"b": 1, "a": 2}), by="shop")
    assert_within(z.a, (frame.a - groups.a.transform("mean")) / 2, 1e-11)


def test_statistics_are_never_matched_to_keys_by_position():
    frame = sales()
    with pytest.raises(ValueError, match="no labels to tell"):
        standardize(frame, np.zeros((4, 2)), 1, by="shop")
    with pytest.raises(ValueError, match="only codes"):
        standardize([1, 2], pd.Series([5, 6], [1, 2]), 1, by=[0, 1])
    with pytest.raises(ValueError, match="lacks the columns of the keys"):
        standardize(pl.from_pandas(frame), pl.DataFrame({"a": [0] * 4, "b": [0] * 4}), 1, by="shop")
    with pytest.raises(ValueError, match="'store', but x has no one column"):
        zscore(frame, by=["shop", "store"])


@each("kind", ["polars", "arrow"])
def test_nulls_stay_null_and_are_left_out_of_windows(kind):
    table = KINDS[kind](pd.DataFrame({"k": list("xxxyx"), "a": [1, nan, 3, 9, 3]}))
    z = zscore(table, by="k", window=3, min_count=1)
    assert pl.DataFrame(z)["a"].to_list() == [0, None, 1, 0, 0]


def test_times_and_large_integers_in_a_table_are_exact():
    ticks, keys = hard_series(30)["integers"], np.arange(30) % 3
    frame = pd.DataFrame({"n": ticks, "t": ticks.astype("M8[ns]"), "k": keys})
    z = zscore(frame, by="k")
    assert_within(z[["n", "t"]].T, [by_groups(ticks, keys)] * 2)


@each("chunks", [None, {"time": 37, "lon": 3}])
def test_a_monthly_climatology(chunks):
    heat = field()
    months, x = heat.groupby("time.month"), heat.chunk(chunks) if chunks else heat
    expected = ((months - months.mean()).groupby("time.month") / months.std()).drop_vars("month")
    xr.testing.assert_allclose(zscore(x, by="time.month"), expected, atol=1e-11)

    fit = sum(moments(x.isel(time=part), by="time.month") for part in (slice(50), slice(50, None)))
    xr.testing.assert_allclose(fit.mean, months.mean(), 1e-14)
    assert (fit.count.dtype, fit.std().units) == (np.int64, "K")
    z = standardize(x, fit.mean.T, fit.std().sortby("lat", ascending=False), by="time.month")
    assert z.chunks == x.chunks
    xr.testing.assert_allclose(z, expected, atol=1e-11)
    summer = standardize(x, fit.mean.sel(month=[7]), 1, by=heat.time.dt.month)
    assert_array_equal(summer.notnull().all(["lat", "lon"]), heat.time.dt.month == 7)


@each("chunks", [None, {"lat": 2, "time": 300}])
def test_a_field_weighted_by_latitude(chunks):
    heat = field()
    area, dims = np.cos(np.deg2rad(heat.lat))[::-1], ["lat", "lon"]
    weighted, x = heat.weighted(area), heat.chunk(chunks) if chunks else heat
    expected = (heat - weighted.mean(dims)) / weighted.std(dims)
    xr.testing.assert_allclose(zscore(x, dim=dims, weights=area), expected, atol=1e-11)
    found = moments(x, dim=dims, weights=area)
    assert_allclose(found.count, 4 * float(area.sum()))
    assert_allclose(found.mean, weighted.mean(dims), 1e-14)


def test_a_dataset_by_one_of_its_variables():
    heat = field(30)
    data = xr.Dataset({"phase": ("time", list("abc") * 10), "heat": heat, "land": heat.lat > 0})
    z, fit = zscore(data, by="phase"), moments(data, by="phase")
    xr.testing.assert_identical(z.drop_vars("heat"), data.drop_vars("heat"))
    assert_array_equal(z.heat, zscore(heat.values, 1, by=data.phase.values))
    both = fit + fit
    xr.testing.assert_allclose(standardize(data, both.mean, both.std(), by="phase").heat, z.heat)
    assert_array_equal(zscore(data[["heat"]], dim="time", window=4).heat, zscore(heat, 1, window=4))
    with pytest.raises(ValueError, match="runs along 'time', but must run along 'lat'"):
        zscore(heat, dim="lat", by="time.month")


def test_tensors():
    torch = pytest.importorskip("torch")
    x, codes = noise((20, 3)), np.arange(20) % 3
    tensor, by = torch.from_numpy(x), torch.from_numpy(codes)
    assert_array_equal(
        zscore(tensor, by=by, weights=by + 1), zscore(x, by=codes, weights=codes + 1)
    )
    fit = moments(tensor[:2], by=by[:2]) + moments(tensor[2:], by=by[2:])
    z = standardize(tensor, fit.mean, fit.std(), by=by)
    assert isinstance(z, torch.Tensor)
    assert isinstance(fit.mean, torch.Tensor)
    assert_within(z, zscore(x, by=codes), 1e-6)


@each("name", hard_series(1))
def test_chunks_are_as_exact_as_the_whole(name):
    x, keys, weights = hard_series(60)[name], np.arange(60) // 7 % 3, np.arange(60) % 5 + 0.5
    keys = np.where(np.arange(60) < 3, nan, keys)
    lazy = da.from_array(x, ((3, 0, 1, 20, 11, 25),))
    z = zscore(lazy, by=da.from_array(keys, 9), weights=da.from_array(weights, 13))
    assert z.chunks == lazy.chunks
    assert_within(z.compute(), by_groups(x, keys, weights))


@each("window", [1, 4, 25, 200])
@each("center", [False, True])
def test_windows_overlap_chunks_of_any_length(window, center):
    x, valid = noise((70, 4), np.float64, gaps=0.1), noise((70, 1)) > 2
    lazy = da.from_array(x, ((3, 0, 1, 30, 2, 34), 3))
    options = {"nan_policy": "omit", "window": window, "center": center, "min_count": 1}
    for mask in (None, valid):
        z = zscore(lazy, mask=mask, **options)
        assert z.chunks == lazy.chunks
        assert_within(z.compute(), zscore(x, mask=mask, **options), 2e-14)


@pytest.mark.parametrize(
    "options",
    [{"window": "expanding"}, {"window": 3, "by": np.arange(12) % 2}],
    ids=["expanding", "by"],
)
def test_what_needs_a_whole_axis_is_refused(options):
    x = noise((4, 12))
    with pytest.raises(ValueError, match=r"rechunk\(\{1: -1\}\)"):
        zscore(da.from_array(x, 3), 1, **options)
    assert_array_equal(zscore(da.from_array(x, (3, -1)), 1, **options), zscore(x, 1, **options))


def test_bad_weights_of_a_lazy_array_are_refused_at_once():
    with pytest.raises(ValueError, match="weights holds -1"):
        zscore(da.ones(4, chunks=2), weights=[1, 1, 1, -1])
