"""polars and Arrow, in and out."""

import datetime
import subprocess
import sys
from decimal import Decimal

import pytest
from numpy import inf, nan
from numpy.testing import assert_equal

from fastnorm import moments, standardize, unstandardize, zscore

pl, pa = map(pytest.importorskip, ["polars", "pyarrow"])

TABLES = {"polars": pl.DataFrame, "arrow": pa.table, "batch": pa.record_batch}
COLUMNS = {
    "polars": lambda values: pl.Series("own", values),
    "chunks": lambda values: pa.chunked_array([values[:1], values[1:]], pa.array(values).type),
    "array": pa.array,
}
each_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


def lists(result):
    if isinstance(result, pl.DataFrame):
        return result.to_dict(as_series=False)
    if isinstance(result, pl.Series):
        return result.to_list()
    return result.to_pydict() if hasattr(result, "to_pydict") else result.to_pylist()


@each_table
def test_nulls_are_left_out_and_stay_null(table):
    price = [Decimal("1.5"), Decimal("2.5"), None]
    x = table({"whole": [1, None, 3], "flag": [None, False, True], "price": price})
    expected = {"whole": [-1, None, 1], "flag": [None, -1, 1], "price": [-1, 1, None]}
    fit = moments(x, nan_policy="raise")
    for y in (zscore(x), standardize(x, fit.mean, fit.std())):
        assert (type(y), lists(y)) == (type(x), expected)
    assert type(fit.mean) is type(fit.std()) is type(x)
    assert lists(fit.count) == {"whole": [2], "flag": [2], "price": [2]}
    assert lists(unstandardize(y, fit.mean, fit.std()))["whole"] == [1, None, 3]
    assert moments(x, axis=None).count == 6


@each_table
def test_nan_policy_governs_nan(table):
    x = table({"a": [1.0, nan, None, 3], "b": [1.0, None, None, 3], "c": [inf, 1, None, 1]})
    spoilt, scored = [nan, nan, None, nan], [-1, None, None, 1]
    assert_equal(lists(zscore(x)), {"a": spoilt, "b": scored, "c": spoilt})
    assert_equal(lists(zscore(x, nan_policy="omit"))["a"], [-1, nan, None, 1])
    assert lists(zscore(x, mask=[1, 0, 0, 1]))["a"] == [-1, 0, None, 1]
    with pytest.raises(ValueError, match="NaN"):
        zscore(x, nan_policy="raise")


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_column(column):
    x = column([1, None, 3, 50])
    z = zscore(x, mask=column([True, True, True, None]))
    assert (isinstance(z, pl.Series | pa.Array), lists(z)) == (
        isinstance(x, pl.Series | pa.Array),
        [-1, None, 1, 0],
    )
    assert getattr(z, "name", None) == getattr(x, "name", None)
    assert moments(x).mean == 18
    assert lists(standardize(x, 1, 2)) == [0, None, 1, 24.5]


@each_table
def test_rows(table):
    x = table({"a": [1, 10], "b": [3, 30]})
    fit, expected = moments(x, axis=1), {"a": [-1, -1], "b": [1, 1]}
    assert lists(zscore(x, 1)) == lists(standardize(x, fit.mean, fit.std())) == expected
    with pytest.raises(ValueError, match="an entry for each row"):
        standardize(x, fit.mean, 1, channel_axis=1)
    with pytest.raises(ValueError, match="goes with a table's columns"):
        standardize(x["a"], moments(x).mean, 1)


@each_table
def test_dates_and_what_is_refused(table):
    days = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 3)]
    assert lists(zscore(table({"day": days}))) == {"day": [-1, 1]}
    x = table({"a": [1, 3]})
    for call, message in [
        (lambda: zscore(table({"a": [1, 3], "name": ["x", "y"]})), "column 'name' of x is String"),
        (lambda: moments(table({"day": days})), "column 'day'"),
        (lambda: zscore(pl.Series([2**100], dtype=pl.Int128)), "x is Int128"),
        (lambda: zscore(x, out=x), "out"),
        (lambda: zscore(x, mask=table({"a": [1.0, 0]})), "mask is Float64"),
        (lambda: zscore(pl.LazyFrame({"a": [1]})), r"x.collect\(\)"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_the_advice_for_a_groupby_works():
    x = pl.DataFrame({"k": ["a", "a"], "v": [1, 3]})
    with pytest.raises(TypeError, match="with its keys as by="):
        zscore(x.group_by("k"))
    z = zscore(x, by="k")
    assert lists(z) == {"k": ["a", "a"], "v": [-1, 1]}


def test_types_and_the_smallest_tables():
    x = pl.DataFrame({"a": [1, 3], "b": [0, 8]}, {"a": pl.Float32, "b": pl.UInt8})
    for form in (lambda frame: frame, pl.DataFrame.to_arrow):
        assert pl.DataFrame(zscore(form(x))).dtypes == [pl.Float32] * 2
        assert pl.DataFrame(zscore(form(x), dtype="f8")).dtypes == [pl.Float64] * 2
        assert zscore(form(x[:0])).shape == (0, 2)
        assert zscore(form(pl.DataFrame())).shape == (0, 0)
        assert_equal(lists(moments(form(x[:0])).mean), {"a": [nan], "b": [nan]})
        assert lists(zscore(form(pl.DataFrame({"none": [None]})))) == {"none": [None]}


def test_polars_needs_neither_pandas_nor_arrow():
    code = """if True:
        import sys
        sys.modules.update(pandas=None, pyarrow=None)
        import fastnorm, polars
        x = polars.DataFrame({"a": [1, None, 3], "b": [0, 4, 8]})
        fit = fastnorm.moments(x) + fastnorm.moments(x["b", "a"])
        z = fastnorm.standardize(x["b", "a"], fit.mean, fit.std())
        assert z["a"].to_list() == [-1, None, 1]
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_polars_column_may_have_no_name():
    y = zscore(pl.Series([1, None, 3]))
    assert (y.name, y.to_list()) == ("", [-1, None, 1])
    assert lists(zscore(pl.DataFrame({"": [1, 3], "b": [6, 2]}))) == {"": [-1, 1], "b": [1, -1]}
