"""pandas, xarray, numpy.ma, quantities and tensor subclasses, in and out."""

import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm import Moments, group_moments, moments, mvn, standardize, unstandardize, zscore
from tests.data.exact import noise

pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")


def test_no_container_is_imported_until_its_object_is_passed():
    code = """if True:
        import sys, numpy
        before = set(sys.modules)
        import fastnorm
        fastnorm.standardize(fastnorm.zscore([1, 2]), 0, fastnorm.moments([1, 2]).std())
        optional = {"pandas", "xarray", "dask", "sklearn", "scipy", "numpy.ma"}
        optional |= {"polars", "pyarrow", "narwhals", "torch"}
        sys.exit(sorted(optional & sys.modules.keys() - before) or None)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def frame():
    columns = {
        "nullable": pd.array([1, None, 3, 8], "Int32"),
        "single": np.float32([1, 2, nan, 4]),
        "whole": [4, 0, 0, 2],
        "flag": pd.array([True, False, None, True]),
    }
    return pd.DataFrame(columns, index=pd.Index(list("wxyz"), name="key"))


def test_a_frame_of_mixed_and_nullable_columns(frame):
    plain = frame.astype("Float64").astype(float)
    expected = (plain - plain.mean()) / plain.std()
    pd.testing.assert_frame_equal(zscore(frame, 0, 1, "omit"), expected)
    pd.testing.assert_series_equal(zscore(frame["nullable"], 0, 1, "omit"), expected["nullable"])

    m = moments(frame, axis=0, nan_policy="omit")
    pd.testing.assert_series_equal(m.count, frame.count())
    pd.testing.assert_frame_equal(standardize(frame, m.mean, m.std(1), channel_axis=1), expected)
    pd.testing.assert_frame_equal(unstandardize(expected, m.mean, m.std(1), channel_axis=1), plain)


def test_a_frames_type_follows_its_widest_column(frame):
    assert set(zscore(frame[["single", "flag"]]).dtypes) == {np.dtype("f4")}
    assert set(zscore(frame[["single", "whole"]]).dtypes) == {np.dtype("f8")}
    assert set(zscore(frame, dtype="float16").dtypes) == {np.dtype("f2")}
    assert zscore(frame[[]]).shape == (4, 0)
    assert zscore(frame[:0]).shape == (0, 4)


@pytest.mark.parametrize(
    "column",
    [list("abcd"), pd.Categorical([1, 2, 1, 2]), [1j] * 4],
    ids=["text", "category", "complex"],
)
def test_another_column_is_refused_by_its_name(frame, column):
    with pytest.raises(TypeError, match="column 'other'"):
        zscore(frame.assign(other=column))


def test_pandas_operands_are_matched_by_label(frame):
    mean, std, mask = (
        frame.mean(),
        frame.std(),
        frame.notna().astype("boolean").replace(False, None),
    )
    expected = zscore(frame, 0, 1, "omit")
    shuffled = standardize(frame, mean[::-1], std.sort_index(), channel_axis=1)
    pd.testing.assert_frame_equal(shuffled, expected)
    pd.testing.assert_frame_equal(
        zscore(frame, 0, 1, mask=mask.iloc[::-1, ::-1]), expected.fillna(0)
    )
    with pytest.raises(ValueError, match="mean lacks x's label 'nullable'"):
        standardize(frame, mean[1:], std, channel_axis=1)
    pd.testing.assert_frame_equal(standardize(frame, mean, std), expected)
    with pytest.raises(TypeError, match="out"):
        zscore(frame, out=frame)


def test_the_statistics_of_one_column_serve_no_other(frame):
    single, whole = frame[["single"]], frame[["whole"]]
    with pytest.raises(ValueError, match="mean lacks x's label 'whole'"):
        standardize(whole, single.mean(), 1, channel_axis=1)
    with pytest.raises(ValueError, match="mean lacks x's label 'nullable'"):
        standardize(frame, single.agg(["mean"]), 1)
    assert standardize(whole, whole.agg(["mean"]), 1)["whole"].tolist() == [2.5, -1.5, -1.5, 0.5]


def test_a_pandas_mask_follows_the_rule_of_other_masks():
    x = pd.Series([1.0, 3, 9])
    assert zscore(x, mask=pd.Series([-1, 1, 0])).tolist() == [-1, 1, 0]
    with pytest.raises(TypeError, match="mask is float64"):
        zscore(x, mask=x)


def test_a_mask_for_the_rows_of_a_table():
    x = pd.DataFrame({"a": [1, 3, 100], "b": [5, 9, 0]})
    for mask in (x["a"] < 50, (x["a"] < 50)[::-1], np.array([1, 1, 0]), [True, True, False]):
        assert zscore(x, mask=mask).to_numpy().tolist() == [[-1, -1], [1, 1], [0, 0]]
        assert moments(x, mask=mask).mean.tolist() == [2, 7]
        assert standardize(x, 1, 1, mask=mask)["b"].tolist() == [4, 8, 0]


def test_a_column_called_unit_makes_no_quantity():
    x = pd.DataFrame({"unit": [1.0, 3], "units": [2.0, 6]})
    assert mvn(x, axis=0, eps=0).tolist() == [[-1, -1], [1, 1]]


@pytest.mark.parametrize("holder", [pd.array, pd.Index])
def test_nullable_integers_keep_their_low_bits_outside_a_table(holder):
    x = holder([2**62, None, 2**62 + 1], dtype="Int64")
    assert_array_equal(zscore(x, nan_policy="omit"), [-1, nan, 1])


def test_times_are_standardized_by_a_time_and_a_duration():
    x = pd.Series(np.array(["2020-01-01", "2020-01-03"], "M8[ns]"))
    assert standardize(x, x.mean(), np.timedelta64(86400 * 10**9, "ns")).tolist() == [-1, 1]
    with pytest.raises(ValueError, match=r"std is in timedelta64\[D\]"):
        standardize(x, x.mean(), np.timedelta64(1, "D"))


def test_decimals_are_numbers():
    x = pd.DataFrame({"price": [Decimal("1.5"), None, Decimal("2.5")], "n": [1, 2, 3]})
    assert_array_equal(zscore(x, nan_policy="omit")["price"], [-1, nan, 1])


def test_the_advice_for_a_groupby_works():
    groups = pd.DataFrame({"k": list("abab"), "v": [1, 10, 3, 30]}).groupby("k")
    with pytest.raises(TypeError, match=r"GroupBy.*with its keys as by="):
        zscore(groups)
    assert groups.transform(zscore)["v"].tolist() == [-1, -1, 1, 1]
    groups = xr.DataArray([1, 10, 3, 30], {"k": ("t", list("abab"))}, "t").groupby("k")
    with pytest.raises(TypeError, match=r"GroupBy.*with its keys as by="):
        zscore(groups)
    assert groups.map(zscore).values.tolist() == [-1, -1, 1, 1]


def test_labels_are_matched_across_containers():
    x = xr.DataArray([[0.0, 1], [2, 3]], dims=["t", "c"], coords={"c": ["a", "b"]})
    mean, expected = pd.Series({"b": 10, "a": 0}), [[0, -9], [2, -7]]
    assert_array_equal(standardize(x, x.T.variable, 1), np.zeros((2, 2)))
    assert_array_equal(standardize(x, mean, 1, channel_axis=1), expected)
    assert_array_equal(standardize(x.to_pandas(), mean.to_xarray(), 1, channel_axis=1), expected)
    with pytest.raises(ValueError, match="out has other labels than x along 'c'"):
        zscore(x, dim="c", out=xr.zeros_like(x).sel(c=["b", "a"]))


@pytest.fixture
def field():
    coords = {"time": range(6), "lat": [10, 20, 30], "lon": [1, 2, 3], "height": 2}
    values = noise((6, 3, 3), np.float64, gaps=0.1)
    return xr.DataArray(values, coords, ["time", "lat", "lon"], "heat", {"units": "K"})


@pytest.mark.parametrize("dim", ["time", ("lon", "lat"), ...])
def test_dim_names_the_axes(field, dim):
    field.encoding["dtype"] = "int16"
    expected = ((field - field.mean(dim)) / field.std(dim)).drop_attrs()
    z = zscore(field, dim=dim, nan_policy="omit")
    xr.testing.assert_allclose(z, expected)
    assert (z.name, z.attrs, z.encoding, field.attrs) == ("heat", {}, {}, {"units": "K"})
    assert_allclose(moments(field, dim=dim, nan_policy="omit").std(), field.std(dim))


def test_xarray_operands_are_matched_by_name_and_label(field):
    mask = xr.DataArray(np.tri(3, dtype=bool), dims=["lon", "lat"])
    z = zscore(field, dim=("lat", "lon"), nan_policy="omit", mask=mask)
    assert_array_equal(z, zscore(field.values, (1, 2), 0, "omit", mask=mask.values.T[None]))

    mean, std = field.mean("time").T[::-1], field.std(("time", "lon"))
    y = standardize(field, mean, std)
    xr.testing.assert_allclose(y, (field - mean) / std)
    out = xr.zeros_like(field).T
    assert unstandardize(y, mean, std, out=out) is out
    xr.testing.assert_allclose(out.T, field)


def test_what_xarray_input_is_refused(field):
    for call, message in [
        (lambda: zscore(field, dim="depth"), "dim is 'depth'"),
        (lambda: zscore(field, 1, dim="time"), "axis and dim"),
        (lambda: moments(field, axis=0, dim="time"), "axis and dim"),
        (lambda: standardize(field, field.rename(lat="y"), 1), "mean has dims"),
        (lambda: standardize(field, field[:, :2], 1), "mean lacks x's label 30"),
        (lambda: zscore(field.to_dataset()), "Dataset, which needs dim"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_dataset_is_done_variable_by_variable(field):
    ds = xr.Dataset({"heat": field, "line": field[:, 0, 0].drop_vars(["lat", "lon"]).fillna(0)})
    ds = ds.assign(area=field[0].drop_vars("time"), crs="WGS84")
    z = zscore(ds, dim="time", nan_policy="omit")
    for name in ("heat", "line"):
        xr.testing.assert_identical(z[name], zscore(ds[name], dim="time", nan_policy="omit"))
    xr.testing.assert_identical(z[["area", "crs"]], ds[["area", "crs"]])

    shards = ds.isel(time=slice(2)), ds.isel(time=slice(2, None), lat=[2, 0, 1])
    fit = sum(moments(shard, dim="time", nan_policy="omit") for shard in shards)
    assert list(fit.mean) == ["heat", "line"]
    again = standardize(ds, fit.mean, fit.std())
    xr.testing.assert_allclose(again, z)
    xr.testing.assert_allclose(unstandardize(again, fit.mean, fit.std()), ds)
    xr.testing.assert_allclose(standardize(ds["heat"], fit.mean, fit.std()), z["heat"])
    with pytest.raises(ValueError, match="mean lacks the variable 'other'"):
        standardize(ds.assign(other=field), fit.mean, fit.std())
    with pytest.raises(ValueError, match=r"parts\[1\].mean lacks the variable 'line'"):
        fit + moments(ds[["heat"]], dim="time")


def test_the_units_attribute_is_kept_and_checked(field):
    fit, celsius = moments(field, dim="time"), field.assign_attrs(units="degC")
    z = standardize(field, fit.mean, fit.std())
    assert z.attrs == fit.var.attrs == {}
    assert (fit + fit).std().units == unstandardize(z, fit.mean, fit.std()).units == "K"
    with pytest.raises(ValueError, match="mean has the units 'K', but x has 'degC'"):
        standardize(celsius, fit.mean, fit.std())
    with pytest.raises(ValueError, match="'degC'"):
        fit + moments(celsius, dim="time")


def test_an_out_that_is_still_in_a_file_is_written(tmp_path):
    pytest.importorskip("scipy")
    x = xr.DataArray([1.0, 3], {"t": [5.0, 6]}, "t", "x")
    x.to_netcdf(tmp_path / "x.nc", engine="scipy")
    with xr.open_dataarray(tmp_path / "x.nc", engine="scipy") as out:
        assert zscore(x, out=out).values.tolist() == out.values.tolist() == [-1, 1]
    with pytest.raises(TypeError, match="out is chunked or is an index"):
        zscore(x, out=x["t"])


def test_a_coordinates_z_score_can_be_written(field):
    z = zscore(field["lat"])
    z += 1
    assert_allclose(z, [1 - 1.5**0.5, 1, 1 + 1.5**0.5])
    assert z["lat"].values.tolist() == field["lat"].values.tolist() == [10, 20, 30]


def test_coordinates_that_no_pandas_index_holds():
    pytest.importorskip("scipy")
    coords = {"east": ("site", [0.0, 1]), "north": ("site", [5.0, 7])}
    x = xr.DataArray([[1.0, 10], [3, 30]], coords, ["time", "site"])
    forms = [x]
    if hasattr(xr.indexes, "NDPointIndex"):
        forms.append(x.set_xindex(["east", "north"], xr.indexes.NDPointIndex))
    for form in forms:
        fit = moments(form, dim="time")
        assert standardize(form, fit.mean, fit.std()).values.tolist() == [[-1, -1], [1, 1]]
        assert zscore(form, out=form.copy()).values.tolist() == [[-1, -1], [1, 1]]
        with pytest.raises(ValueError, match="mean has another coordinate 'east'"):
            standardize(form[:, ::-1], fit.mean, fit.std())


@pytest.mark.parametrize("library", ["astropy.units", "pint"])
def test_a_quantitys_unit_is_honoured_or_refused(library):
    units = pytest.importorskip(library)
    units = units.UnitRegistry() if library == "pint" else units
    x = np.array([1.0, 3]) * units.km
    assert zscore(x).tolist() == standardize(x, 2 * units.km, 1 * units.km).tolist() == [-1, 1]
    for call, message in [
        (lambda: standardize(x, 2000 * units.m, 1000 * units.m), "x is in k.*mean is in m"),
        (lambda: standardize(xr.DataArray(x), 2000 * units.m, 1000 * units.m), "mean is in m"),
        (lambda: standardize(x, 2, 1), "mean is in no unit"),
        (lambda: unstandardize([-1, 1], 2 * units.km, 1000 * units.m), "mean is in k"),
        (lambda: moments(x), "x is in k"),
        (lambda: zscore(x, out=x), "out is in k"),
        (lambda: zscore([x, x.to("m")]), "x is in k"),
        (lambda: group_moments(x[None], 1), "x is in k"),
        (lambda: mvn([1, 3], axis=0, moments=Moments(2, 2 * units.km, 1.0)), "mean is in k"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_tensor_subclass_comes_back_as_from_its_own_arithmetic():
    torch = pytest.importorskip("torch")

    class Tagged(torch.Tensor):
        pass

    x = torch.tensor([1.0, 3])
    for form in (x.as_subclass(Tagged), torch.nn.Parameter(x, requires_grad=False)):
        for y in (zscore(form), standardize(form, 2, 1), unstandardize(form, -2, 1)):
            assert (type(y), y.tolist()) == (type(form - 2), [-1, 1])


@pytest.mark.models
def test_a_scan_keeps_its_affine():
    torch, monai = pytest.importorskip("torch"), pytest.importorskip("monai.data")
    affine = torch.diag(torch.tensor([2.0, 3, 4, 1], dtype=torch.float64))
    scan = monai.MetaTensor(torch.tensor([[[[1, 3]]]], dtype=torch.int16), affine)
    for y in (zscore(scan, None), standardize(scan, 2, 1)):
        assert isinstance(y, monai.MetaTensor)
        assert (y.affine.tolist(), y.ravel().tolist()) == (affine.tolist(), [-1, 1])


def test_masked_values_are_left_out_and_stay_masked():
    x = np.ma.masked_equal([[1, 5], [3, 9], [-999, 1]], -999)
    z, m = zscore(x), moments(x, axis=0, keepdims=True)
    assert z[:, 0].tolist() == [-1, 1, None]
    assert z.filled()[2, 0] == -999
    assert_array_equal(m.count, np.array([[2, 3]]), strict=True)
    for y in (
        z,
        standardize(x, m.mean, m.std()),
        standardize(x, x.mean(0), x.std(0), channel_axis=1),
    ):
        assert_array_equal(y.mask, x.mask)
        assert not np.shares_memory(y.mask, x.mask)
        assert_allclose(y.filled(0), ((x - x.mean(0)) / x.std(0)).filled(0))
    assert zscore(x, mask=[[0], [1], [1]]).tolist() == [[0, 0], [0, 1], [None, -1]]

    out = np.ma.zeros(x.shape)
    assert zscore(x, out=out) is out
    assert out.tolist() == z.tolist()
    assert zscore(np.ma.array([1, 3])).tolist() == [-1, 1]


def test_a_masked_statistic_gives_nan_and_a_masked_mask_is_false():
    missing = np.ma.array([1, 1, 1], mask=[0, 0, 1])
    assert_array_equal(standardize([2, 3, 4], missing, 1), [1, 2, nan])
    assert_array_equal(zscore([1, 3, 9], mask=missing > 0), [-1, 1, 0])
