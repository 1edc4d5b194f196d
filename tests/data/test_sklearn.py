"""fastnorm.sklearn.StandardScaler against scikit-learn's own."""

import doctest

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.data.exact import noise

pytest.importorskip("sklearn")

from scipy import sparse
from sklearn import preprocessing
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from fastnorm.sklearn import StandardScaler

# scikit-learn divides by the count of an empty column.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn")


def pair(**parameters):
    return StandardScaler(**parameters), preprocessing.StandardScaler(**parameters)


def assert_same_fit(ours, theirs, tolerance=1e-12):
    assert vars(ours).keys() == {name for name in vars(theirs) if not name.startswith("_")}
    assert_array_equal(ours.n_samples_seen_, theirs.n_samples_seen_)
    assert np.shape(ours.n_samples_seen_) == np.shape(theirs.n_samples_seen_)
    for name in ("mean_", "var_", "scale_"):
        if (expected := getattr(theirs, name)) is None:
            assert getattr(ours, name) is None
        else:
            assert_allclose(getattr(ours, name), expected, tolerance, 1e-25, strict=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_own_checks():
    check_estimator(StandardScaler())


@pytest.mark.parametrize("with_std", [True, False])
@pytest.mark.parametrize("with_mean", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-12), ("i2", 1e-12)])
def test_random_tables(dtype, tolerance, with_mean, with_std):
    for seed, shape in enumerate([(1, 4), (9, 5), (200, 33), (3000, 4)]):
        gaps = 0.1 * (dtype != "i2" and seed > 1)
        x = (10 * noise(shape, float, gaps=gaps, seed=seed)).astype(dtype, order="CF"[seed % 2])
        x[:, 0], x[:, 1] = 0.1, np.nan if gaps else 0
        ours, theirs = pair(with_mean=with_mean, with_std=with_std)
        y = ours.fit_transform(x)
        assert_allclose(y, theirs.fit_transform(x), tolerance, 50 * tolerance, strict=True)
        assert_same_fit(ours, theirs, tolerance)
        assert_array_equal(ours.transform(x), y)
        assert_allclose(ours.inverse_transform(y), x, tolerance, 50 * tolerance)


def test_a_column_that_varies_only_by_rounding_is_constant():
    x = 0.3 + np.spacing(0.3) * (np.arange(100) % 2)[:, None]
    for table in (x, [[1e-200], [3e-200]]):
        assert [scaler.fit(table).scale_[0] for scaler in pair()] == [1, 1]


@pytest.mark.parametrize("weights", [None, 2.0, 0.37])
def test_partial_fit_with_a_weighted_batch_among_the_others(weights):
    ours, theirs = pair()
    for seed, weight in enumerate([None, None, weights, None]):
        x = noise((21, 3), float, mean=seed, gaps=0.1 * seed, seed=seed)
        assert_same_fit(ours.partial_fit(x, None, weight), theirs.partial_fit(x, None, weight))
    assert_same_fit(ours.fit(x), theirs.fit(x))


def test_a_column_may_get_its_first_values_later():
    scaler = StandardScaler().partial_fit([[np.nan], [np.nan]]).partial_fit([[1], [5]])
    assert (scaler.mean_, scaler.scale_, scaler.n_samples_seen_) == (3, 2, 2)


def test_infinity_is_refused_and_changes_nothing():
    scaler = StandardScaler(copy=False).fit([[1.0], [3.0]])
    x = np.array([[np.nan], [5], [-np.inf]])
    for method in (scaler.partial_fit, scaler.transform, scaler.inverse_transform):
        with pytest.raises(ValueError, match="infinity"):
            method(x)
    assert (scaler.mean_, x[1]) == (2, 5)


def test_the_docstrings_example():
    (example,) = filter(lambda each: each.examples, doctest.DocTestFinder().find(StandardScaler))
    assert not doctest.DocTestRunner().run(example).failed


def test_copy():
    x = noise((9, 3))
    before = x.copy()
    y = StandardScaler().fit_transform(x)
    assert_array_equal(x, before)
    assert StandardScaler(copy=False).fit_transform(x) is x
    assert_array_equal(x, y)


def test_sparse_input():
    x = sparse.random(30, 5, 0.3, "csr", random_state=0)
    ours, theirs = pair(with_mean=False)
    assert_array_equal(ours.fit_transform(x).toarray(), theirs.fit_transform(x).toarray())


def test_a_frame_of_sparse_columns():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(np.eye(4) * 3).astype(pd.SparseDtype(float, 0))
    ours, theirs = pair(with_mean=False)
    assert_array_equal(ours.fit_transform(frame).toarray(), theirs.fit_transform(frame).toarray())
    assert_array_equal(*[each.inverse_transform(frame).toarray() for each in (ours, theirs)])


def test_the_fit_of_one_column_undoes_any_number():
    ours, theirs = (scaler.fit([[1.0], [5]]) for scaler in pair())
    assert_array_equal(ours.inverse_transform([[0, 1, 2]]), theirs.inverse_transform([[0, 1, 2]]))


def test_a_frame_is_scaled_in_place_and_a_read_only_array_is_not():
    pd = pytest.importorskip("pandas")
    for scaler in pair(copy=False):
        frame = pd.DataFrame({"a": [1.0, 3], "b": [0.0, 8]})
        scaler.fit_transform(frame)
        assert frame.to_numpy().tolist() == [[-1, -1], [1, 1]]
        scaler.inverse_transform(frame)
        scaler.transform(frame)
        assert frame.to_numpy().tolist() == [[-1, -1], [1, 1]]
        fixed = np.array([[1.0], [3]])
        fixed.flags.writeable = False
        assert scaler.fit_transform(fixed).tolist() == [[-1], [1]]


def test_to_sklearn_gives_their_class_with_the_same_fit():
    x = noise((9, 3))
    ours = StandardScaler(with_mean=False).fit(x)
    theirs = ours.to_sklearn()
    assert (type(theirs), theirs.get_params()) == (preprocessing.StandardScaler, ours.get_params())
    assert_same_fit(ours, theirs, 0)
    assert not np.shares_memory(ours.scale_, theirs.scale_)
    assert_allclose(theirs.transform(x), ours.transform(x), 1e-6)


def test_frames_in_and_out():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(noise((9, 3), float), list("abcdefghi"), list("xyz"))
    ours, theirs = (scaler.set_output(transform="pandas") for scaler in pair())
    pd.testing.assert_frame_equal(ours.fit_transform(frame), theirs.fit_transform(frame))
    pd.testing.assert_frame_equal(ours.transform(frame), theirs.transform(frame))
    with pytest.raises(ValueError, match="feature names"):
        ours.transform(frame[list("zyx")])


def test_a_pipeline_under_a_parallel_search():
    x = noise((60, 4), float) * [1, 10, 100, 1000]
    grid = {"standardscaler__with_std": [True, False], "ridge__alpha": [0.1, 10]}
    scores = [
        GridSearchCV(make_pipeline(scaler, Ridge()), grid, cv=3, n_jobs=jobs, error_score="raise")
        .fit(x, x[:, 0] + noise(60, seed=1))
        .cv_results_["mean_test_score"]
        for scaler, jobs in zip(pair(), (2, 1), strict=True)
    ]
    assert_allclose(*scores, 1e-9)


def test_fit_transform_runs_a_subclasss_own_methods():
    class OfLogarithms(StandardScaler):
        def fit(self, X, y=None):
            return super().fit(np.log(X))

        def transform(self, X):
            return super().transform(np.log(X))

    scaled = OfLogarithms().fit_transform(np.array([[1.0], [10], [100]]))
    assert_allclose(scaled.ravel(), [-(1.5**0.5), 0, 1.5**0.5], atol=1e-12)


def test_sample_weights_count_as_repeats_and_cannot_be_negative():
    x, repeats = np.array([[1.0, 5], [3, np.nan], [8, 7]]), [2, 1, 3]
    weighted = StandardScaler().fit(x, sample_weight=repeats)
    np.testing.assert_allclose(weighted.var_, StandardScaler().fit(x.repeat(repeats, 0)).var_)
    with pytest.raises(ValueError, match="sample_weight"):
        StandardScaler().fit(x, sample_weight=[1, -1, 1])
