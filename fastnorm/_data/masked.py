"""numpy.ma arrays."""

from __future__ import annotations

from typing import Any

from numpy import can_cast, ma

from fastnorm._data import plain
from fastnorm._data.options import Axes, Rescaling, Scoring
from fastnorm._results import Moments


def moments(x: Any, mask: Any, axes: Axes, nan_policy: str) -> Moments:
    return plain.moments(ma.getdata(x), _valid(x, mask), axes, nan_policy)


def zscore(x: Any, mask: Any, given: Moments | None, options: Scoring, out: Any = None) -> Any:
    y = plain.zscore(ma.getdata(x), _valid(x, mask), given, options, _target(out))
    return _masked_like(x, y, out)


def rescale(x: Any, mean: Any, std: Any, options: Rescaling, out: Any = None) -> Any:
    return _masked_like(x, plain.rescale(ma.getdata(x), mean, std, options, _target(out)), out)


def _valid(x: Any, mask: Any) -> Any:
    if x.mask is ma.nomask:
        return mask
    return ~x.mask if mask is None else ma.getdata(mask) * ~x.mask  # Its type is checked later.


def _target(out: Any) -> Any:
    if out is not None and not ma.isMaskedArray(out):
        raise TypeError(f"out is a {type(out).__name__}, but must be a masked array, as x is")
    return None if out is None else out.data


def _fill_value(x: Any, y: Any) -> Any:
    """x's own, unless it is the default of x's type, or y's type cannot hold it."""
    is_chosen = x.fill_value != ma.default_fill_value(x)
    return x.fill_value if is_chosen and can_cast(x.dtype, y.dtype) else None


def _masked_like(x: Any, y: Any, out: Any) -> Any:
    if out is None:
        return ma.MaskedArray(y, x.mask.copy(), fill_value=_fill_value(x, y))
    out.mask = x.mask
    return out
