"""scikit-learn's StandardScaler on fastnorm's kernels. It needs the extra `sklearn`."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy
from scipy.sparse import issparse
from sklearn import get_config, preprocessing
from sklearn.utils.validation import (
    FLOAT_DTYPES,
    _check_sample_weight,
    assert_all_finite,
    check_array,
    check_is_fitted,
    validate_data,
)

from fastnorm import Moments, moments, standardize, unstandardize
from fastnorm._results import LEAST_VARIANCE

__all__ = ["StandardScaler"]

_EPSILON = numpy.finfo(numpy.float64).eps


class StandardScaler(preprocessing.StandardScaler):  # type: ignore[misc]
    """Give each column zero mean and unit variance, as scikit-learn's class of this name does.

    The parameters, the fitted attributes and the methods are those of
    `sklearn.preprocessing.StandardScaler`. NaN is left out of the fit and stays NaN, infinity is
    refused, and a constant column is only centred. Sparse input, callbacks and array API dispatch
    run scikit-learn's own code.

    Parameters
    ----------
    copy : bool, default True
        If false, a writable float array is transformed in place.
    with_mean : bool, default True
        Whether to subtract each column's mean.
    with_std : bool, default True
        Whether to divide by each column's standard deviation.

    Examples
    --------
    >>> from fastnorm.sklearn import StandardScaler
    >>> scaler = StandardScaler().fit([[1, 5], [3, 5]])
    >>> scaler.transform([[4, 7]])
    array([[2., 2.]])
    """

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> StandardScaler:
        """Add the rows of `X` to the fit. `y` is ignored. Dense rows' weights must be 0 or more."""
        if self._can_fit(X):
            self._absorb(X, True, sample_weight)
        else:
            super().partial_fit(X, y, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Fit to `X` and transform it, checking it only once. `y` is ignored."""
        self._reset()
        # A subclass may have its own fit or transform, which must then run.
        if type(self) is not StandardScaler or fit_params or not self._can_fit(X):
            return super().fit_transform(X, y, **fit_params)
        return self._apply(standardize, self._absorb(X, None, None), None)

    def transform(self, X: Any, copy: bool | None = None) -> Any:
        """Centre and scale `X`. `copy` overrides the scaler's own."""
        if not _is_dense(X):
            return super().transform(X, copy)
        check_is_fitted(self)
        table = validate_data(self, X, reset=False, **self._reading(copy))
        _refuse_infinity(table)
        return self._apply(standardize, table, copy)

    def inverse_transform(self, X: Any, copy: bool | None = None) -> Any:
        """Undo `transform`. `copy` overrides the scaler's own."""
        if not _is_dense(X):
            return super().inverse_transform(X, copy)
        check_is_fitted(self)
        table = check_array(X, **self._reading(copy))
        _refuse_infinity(table)
        return self._apply(unstandardize, table, copy)

    def to_sklearn(self) -> Any:
        """scikit-learn's own `StandardScaler`, with a copy of this one's parameters and fit.

        It is for tools that know an estimator by its class, such as skl2onnx and skops.
        """
        theirs = preprocessing.StandardScaler()
        vars(theirs).update(deepcopy(vars(self)))
        return theirs

    def _is_in_place(self, copy: bool | None) -> bool:
        return not (self.copy if copy is None else copy)

    def _reading(self, copy: bool | None) -> dict[str, Any]:
        """pandas hands out a frame's values read-only, and scikit-learn knows when to undo that."""
        writes = self._is_in_place(copy)
        return {"dtype": FLOAT_DTYPES, "ensure_all_finite": False, "force_writeable": writes}

    def _can_fit(self, X: Any) -> bool:
        return _is_dense(X) and not getattr(self, "_skl_callbacks", None)

    def _absorb(self, X: Any, copy: bool | None, sample_weight: Any) -> Any:
        """Fit to more rows, and return them as a checked array."""
        is_first = not hasattr(self, "n_samples_seen_")
        self._validate_params()
        table = validate_data(self, X, reset=is_first, **self._reading(copy))
        weights = sample_weight
        if weights is not None:
            weights = _check_sample_weight(weights, table, ensure_non_negative=True)
        seen = moments(table, axis=0, nan_policy="omit", weights=weights)
        _refuse_infinity(table, seen if weights is None else None)  # Weight 0 would hide one.
        if not is_first:
            seen = self._moments_so_far() + seen

        count, mean, var = seen.count, seen.mean, seen.var
        self.n_samples_seen_ = count[0] if count.min() == count.max() else count
        self.mean_ = mean if self.with_mean or self.with_std else None
        self.var_ = self.scale_ = None
        if self.with_std:
            # scikit-learn's rule: a variance that rounding or underflow hides counts as none.
            noise = count * _EPSILON * var + (count * mean * _EPSILON) ** 2 + LEAST_VARIANCE
            self.var_, self.scale_ = var, numpy.where(var <= noise, 1.0, numpy.sqrt(var))
        return table

    def _moments_so_far(self) -> Moments:
        zeros = numpy.zeros(self.n_features_in_)
        fields = [zeros if field is None else field for field in (self.mean_, self.var_)]
        return Moments(numpy.full(self.n_features_in_, self.n_samples_seen_), *fields)

    def _apply(self, function: Any, table: Any, copy: bool | None) -> Any:
        fit: Any = self.mean_ if self.with_mean else 0, self.scale_ if self.with_std else 1
        # As rows, so that the fit of one column serves any number, as in scikit-learn.
        mean, std = (numpy.reshape(each, (1, -1)) for each in fit)
        return function(table, mean, std, out=table if self._is_in_place(copy) else None)


def _is_dense(X: Any) -> bool:
    """A frame has the accessor `sparse` if all its columns are."""
    is_sparse = issparse(X) or hasattr(getattr(X, "sparse", None), "to_coo")
    return not is_sparse and not get_config()["array_api_dispatch"]


def _refuse_infinity(table: Any, measured: Moments | None = None) -> None:
    """An infinity spoils the variance, so scikit-learn's slower search runs only then."""
    if get_config()["assume_finite"]:
        return
    measured = measured or moments(table, nan_policy="omit")
    if not (numpy.isfinite(measured.var) | (measured.count == 0)).all():
        assert_all_finite(table, allow_nan=True, input_name="X")
