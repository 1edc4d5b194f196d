"""pandas, xarray and numpy.ma, in and out."""

import subprocess
import sys

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm import moments, standardize, unstandardize, zscore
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
    assert_array_equal(m.count, np.array([3, 3, 4, 3]), strict=True)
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
    [list("abcd"), pd.Categorical([1, 2, 1, 2]), pd.date_range("2020", periods=4), [1j] * 4],
    ids=["text", "category", "time", "complex"],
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
    with pytest.raises(ValueError, match="channel_axis"):
        standardize(frame, mean, std)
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


def test_moments_reads_by_position_what_has_no_names_to_match():
    x = pd.Series([1.0, 2, 9], index=[2, 1, 0])
    assert moments(x, mask=pd.Series([True, True, False])).mean == 1.5
    assert moments(x.to_frame("a"), mask=pd.DataFrame([True, True, False])).mean == 1.5
    assert moments(xr.DataArray(x.values, dims="t"), mask=xr.DataArray([1, 1, 0])).mean == 1.5
    assert moments(x.astype("category")).mean == 4


def test_labels_are_matched_across_containers():
    x = xr.DataArray([[0.0, 1], [2, 3]], dims=["t", "c"], coords={"c": ["a", "b"]})
    mean, expected = pd.Series({"b": 10, "a": 0}), [[0, -9], [2, -7]]
    assert_array_equal(standardize(x, x.T.variable, 1), np.zeros((2, 2)))
    assert_array_equal(standardize(x, mean, 1, channel_axis=1), expected)
    assert_array_equal(standardize(x.to_pandas(), mean.to_xarray(), 1, channel_axis=1), expected)
    with pytest.raises(ValueError, match="out has other labels than x along 'c'"):
        zscore(x, dim="c", out=xr.zeros_like(x).sel(c=["b", "a"]))


def test_a_variance_that_overflowed_gives_no_zeros():
    x = np.array([1e200, 2e200, 3e200])
    m = moments(x)
    assert np.isnan(standardize(x, m.mean, m.std())).all()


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
        (lambda: zscore(field.to_dataset()), "Dataset"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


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
