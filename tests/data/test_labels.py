"""Statistics keep their labels: a shuffle of either side shuffles the result, or is refused."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm import (
    Moments,
    batch_norm,
    layer_norm,
    merge_moments,
    moments,
    mvn,
    standardize,
    unstandardize,
    zscore,
)
from tests.data.exact import noise

pd, xr, pl, pa = map(pytest.importorskip, ["pandas", "xarray", "polars", "pyarrow"])

LEVELS = [("a", "a"), ("a", "b"), ("b", "a"), ("b", "b")]  # Swapped, each is still among them.
TABLE = pd.DataFrame(
    noise((4, 4), float) * [1, 10, 100, 1000],
    pd.RangeIndex(4, name="row"),
    pd.Index(list("abcd"), name="column"),
)


def with_levels(frame, swapped):
    keys = [LEVELS["abcd".index(label)] for label in frame.columns]
    columns = pd.MultiIndex.from_tuples(keys, names=["site", "kind"])
    return frame.set_axis(columns.swaplevel() if swapped else columns, axis=1)


# Each takes a frame, and whether to swap its dims or its levels, if it has any.
FORMS = {
    "pandas": lambda frame, swapped: frame,
    "pandas levels": with_levels,
    "xarray": lambda frame, swapped: xr.DataArray(frame.T if swapped else frame),
    "xarray levels": lambda frame, swapped: xr.DataArray(
        with_levels(frame, swapped), dims=["row", "column"]
    ),
    "polars": lambda frame, swapped: pl.DataFrame(frame.to_dict("list")),
    "arrow": lambda frame, swapped: pa.table(frame.to_dict("list")),
    "arrow batch": lambda frame, swapped: pa.record_batch(frame.to_dict("list")),
}
FAMILIES = [
    {"pandas", "polars", "arrow", "arrow batch"},
    {"pandas", "xarray"},
    {"pandas levels", "xarray levels"},
]
shuffles = st.tuples(st.permutations(range(4)), st.permutations(range(4)), st.booleans())


def shuffled(form, shuffle, table=TABLE):
    rows, columns, swapped = shuffle
    return FORMS[form](table.iloc[rows, columns], swapped)


def as_array(result):
    if isinstance(result, xr.DataArray):
        return result.transpose("row", "column").values
    if isinstance(result, pa.Table | pa.RecordBatch):
        return np.array(result.columns).T
    return result.to_numpy()


def is_shuffled_or_refused(call, x, shuffle, expected):
    """True if it gave a result."""
    try:
        result = call()
    except ValueError as error:
        assert any(name in str(error) for name in ("mean", "mask"))
        return False
    assert type(result) is type(x)
    assert_allclose(as_array(result), expected[np.ix_(*shuffle[:2])], 1e-12)
    return True


@pytest.mark.parametrize("statistics", FORMS)
@pytest.mark.parametrize("data", FORMS)
@settings(max_examples=4)
@given(shuffles, shuffles, shuffles, st.booleans())
def test_columns_statistics(data, statistics, first, second, own, keepdims):
    shards = [shuffled(statistics, each) for each in (first, second)]
    along = {"dim": "row"} if "xarray" in statistics else {}
    fit = pickle.loads(pickle.dumps(sum(moments(s, **along, keepdims=keepdims) for s in shards)))
    x, expected = shuffled(data, own), zscore(TABLE.to_numpy())
    worked = is_shuffled_or_refused(lambda: standardize(x, fit.mean, fit.std()), x, own, expected)
    is_named = {data, statistics} != {"pandas levels", "xarray levels"}
    assert worked or not (is_named and any({data, statistics} <= each for each in FAMILIES))


@pytest.mark.parametrize("statistics", ["pandas", "pandas levels", "xarray"])
@pytest.mark.parametrize("data", ["pandas", "pandas levels", "xarray"])
@settings(max_examples=4)
@given(shuffles, shuffles, st.booleans())
def test_rows_statistics_and_masks(data, statistics, theirs, own, keepdims):
    along = {"dim": "column"} if statistics == "xarray" else {"axis": 1}
    fit = moments(shuffled(statistics, theirs), **along, keepdims=keepdims)
    x, expected = shuffled(data, own), zscore(TABLE.to_numpy(), 1)
    assert is_shuffled_or_refused(lambda: standardize(x, fit.mean, fit.std()), x, own, expected)

    valid = TABLE.gt(TABLE.min())
    mask, expected = shuffled(statistics, theirs, valid), zscore(TABLE.values, mask=valid.values)
    along = {"dim": "row"} if data == "xarray" else {}
    worked = is_shuffled_or_refused(lambda: zscore(x, **along, mask=mask), x, own, expected)
    assert worked or data != statistics


@pytest.fixture
def df():
    return pd.DataFrame({"age": [20, 40], "pay": [1000, 3000]})


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_fit_follows_the_columns(df, keepdims):
    fit, new = moments(df, keepdims=keepdims), pd.DataFrame({"pay": [3000], "age": [40]}, [7])
    z = standardize(new, fit.mean, fit.std())
    assert z.to_dict("list") == {"pay": [1], "age": [1]}
    pd.testing.assert_frame_equal(unstandardize(z, fit.mean, fit.std()), new.astype(float))
    for field in (fit.count, fit.mean, fit.var, fit.std()):
        assert type(field) is (pd.DataFrame if keepdims else pd.Series)
    with pytest.raises(ValueError, match="mean lacks x's label 'height'"):
        standardize(new.assign(height=1), fit.mean, fit.std())


def test_a_table_is_measured_by_column_unless_told_otherwise(df):
    assert moments(df).mean.to_dict() == {"age": 30, "pay": 2000}
    assert moments(df, axis=None).mean == moments(df.to_numpy()).mean == 1015
    assert_array_equal(moments(df.assign(pay=np.nan), nan_policy="omit").mean, [30, np.nan])


def test_moments_merge_by_label(df):
    fit, plain = moments(df), moments(df.to_numpy(), axis=0)
    for total in (fit + moments(df[["pay", "age"]]), merge_moments([plain, fit])):
        assert (total.mean.to_dict(), total.count.tolist()) == ({"age": 30, "pay": 2000}, [4, 4])
    for parts in ([fit, moments(df[["age"]])], [moments(df[["age"]]), fit]):
        with pytest.raises(ValueError, match=r"lacks.*'pay'"):
            merge_moments(parts)
    own = Moments(df.count()[::-1], df.mean(), df.var(ddof=0)[::-1])
    assert (own + own).std().to_dict() == {"age": 10, "pay": 1000}
    assert fit.nbytes == 3 * 2 * 8


@pytest.mark.parametrize("keepdims", [False, True])
def test_the_statistics_of_rows_are_never_taken_for_the_columns(keepdims):
    x = pd.DataFrame(TABLE.to_numpy())
    rows = pickle.loads(pickle.dumps(moments(x, axis=1, keepdims=keepdims)))
    for fit in (rows, rows + rows):
        assert_allclose(standardize(x, fit.mean, fit.std()), zscore(x, 1))
    assert_allclose(standardize(x, x.mean(axis=1), x.std(axis=1), channel_axis=0), zscore(x, 1, 1))
    with pytest.raises(ValueError):
        rows + moments(x, keepdims=keepdims)
    if not keepdims:
        with pytest.raises(ValueError, match="mean has an entry for each row"):
            standardize(x, rows.mean, 1, channel_axis=1)
    one = moments(x[:1], axis=1, keepdims=keepdims)
    with pytest.raises(ValueError, match="mean lacks x's label 1"):
        standardize(x, one.mean, 1)


def test_a_table_less_its_rows_means_is_an_ordinary_table():
    x = pd.DataFrame(TABLE.to_numpy())
    x = x.sub(moments(x, axis=1).mean, axis=0)
    assert_allclose(standardize(x, x.mean(), x.std(ddof=0)), zscore(x))


def test_a_series_is_matched_by_label():
    s = pd.Series([1, 2, 100])
    assert moments(s[::-1], mask=s < 50).mean == 1.5
    assert standardize(s[::-1], s, 1, mask=s < 50).tolist() == [0, 0, 0]
    for call in (lambda: standardize(s, s[:1], 1), lambda: zscore(s, mask=s[:1] > 0)):
        with pytest.raises(ValueError, match="lacks x's label 1"):
            call()


def test_a_series_on_a_data_array():
    mean = pd.Series({"b": 10, "a": 0})
    assert standardize(xr.DataArray([1, 11], {"c": ["a", "b"]}), mean, 1).values.tolist() == [1, 1]
    with pytest.raises(ValueError, match="mean has labels, but x has none"):
        standardize(xr.DataArray([1, 11]), mean, 1)
    with pytest.raises(ValueError, match="channel_axis"):
        standardize(xr.DataArray(np.eye(2), {"r": ["a", "b"], "c": ["a", "b"]}), mean, 1)


def test_some_levels_serve_an_index_that_has_more():
    x = pd.Series([1.0, 3, 10, 30], pd.MultiIndex.from_tuples(LEVELS, names=["site", "kind"]))
    by_site = x.groupby("site")
    assert standardize(x, by_site.mean()[::-1], by_site.std(ddof=0)).tolist() == [-1, 1, -1, 1]
    with pytest.raises(ValueError, match="mean has the levels"):
        standardize(x, x.rename_axis(["kind", "place"]), 1)


def test_a_dask_series_is_refused(df):
    dd = pytest.importorskip("dask.dataframe")
    lazy = dd.from_pandas(df[["pay", "age"]], npartitions=1).mean()
    with pytest.raises(TypeError, match=r"mean is a Series of dask.*mean.compute\(\)"):
        standardize(df, lazy, 1)
    assert standardize(df, lazy.compute(), 1)["age"].tolist() == [-10, 10]


def test_a_norm_matches_moments_and_a_mask_to_a_labelled_x(df):
    swapped, fit = df[["pay", "age"]], moments(df)
    assert mvn(swapped, axis=0, moments=fit, eps=0).tolist() == [[-1, -1], [1, 1]]
    with pytest.raises(ValueError, match="runs along the wrong axis of x"):
        mvn(df, axis=1, moments=fit)
    s = pd.Series([1, 2, 100])
    assert mvn(s[::-1], axis=0, mask=s < 50, eps=0).tolist() == [0, 1, -1]


def test_a_norm_matches_its_other_inputs_to_a_labelled_x(df):
    swapped, fit = df[["pay", "age"]], moments(df)
    y = batch_norm(swapped, running_mean=fit.mean, running_var=fit.var, eps=0)
    assert_allclose(y, [[-1, -1], [1, 1]])
    weight = pd.Series({"pay": 100.0, "age": 1.0})
    assert_allclose(layer_norm(df, weight, weight, eps=0), [[0, 200]] * 2, atol=1e-12)
    with pytest.raises(ValueError, match="weight lacks x's label 'age'"):
        layer_norm(df, weight.rename({"age": "height"}))


def test_std_is_matched_to_the_mean_where_x_has_no_labels(df):
    z = standardize(df.to_numpy(), df.mean(), df.std(ddof=0)[::-1], channel_axis=1)
    assert z.tolist() == [[-1, -1], [1, 1]]


def test_an_array_has_no_labels_and_goes_by_position(df):
    fit = moments(df, keepdims=True)
    assert standardize(df.to_numpy(), fit.mean, fit.std()).tolist() == [[-1, -1], [1, 1]]
    assert standardize(df, [30, 2000], 10, channel_axis=1)["age"].tolist() == [-1, 1]
