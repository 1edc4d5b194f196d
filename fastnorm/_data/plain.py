"""NumPy, CuPy and torch arrays, on either back end."""

from __future__ import annotations

from typing import Any

import numpy

from fastnorm import _core
from fastnorm._arrays import CPU, View, view
from fastnorm._arrays.libraries import library_of
from fastnorm._arrays.views import share_elements
from fastnorm._codes import DType
from fastnorm._containers import Sample
from fastnorm._data import anchors, series
from fastnorm._data.anchors import Anchor, Anchored
from fastnorm._data.doubts import LARGE, doubts
from fastnorm._data.kernels import measure, moments_beside, moments_on_host, normalize, on_host
from fastnorm._data.options import Axes, Rescaling, Scoring
from fastnorm._results import Moments, undefined_where_empty

FLOAT64 = DType.FLOAT64


def moments(sample: Sample, axes: Axes) -> Moments:
    x = view(sample.values, "x")
    if sample.is_uneven:
        if sample.nan_policy == "raise":
            refuse_nan(sample, axes)
        return moments_beside(x, series.moments(sample, axes))
    found = measure(sample, axes)
    if sample.nan_policy == "raise":
        refuse_nan(sample, axes, found)
    # Large integers may have been rounded to one value, which would pass for constant.
    if anchors.remainder_in(sample) and (abs(on_host(found.mean)) >= LARGE).any():
        found = moments_beside(x, anchors.summary(sample, axes).moved(Anchor()))
    may_be_empty = sample.mask is not None or sample.nan_policy == "omit" or 0 in x.shape
    return undefined_where_empty(found) if may_be_empty else found


def refuse_nan(sample: Sample, axes: Axes, found: Moments | None = None) -> None:
    x, found = view(sample.values, "x"), found or measure(sample, axes)
    with x.library.activate(x.device):
        # Infinities spoil a mean too, but only NaN changes a count.
        if (found.mean != found.mean).any().item():
            counted = measure(sample._replace(nan_policy="omit"), axes).count
            if (counted != found.count).any().item():
                raise ValueError("x holds NaN, and nan_policy is 'raise'")


def zscore(sample: Sample, options: Scoring, out: Any = None) -> Any:
    x = view(sample.values, "x")
    if sample.nan_policy == "raise":
        refuse_nan(sample, options.axes)
    if sample.is_uneven or options.window:
        return series.zscore(sample, options, out)
    if x.float_type is not FLOAT64:
        return normalize(sample, options, out)
    if out is x.obj or (
        out is not None and library_of(out) and share_elements(x, view(out, "out"))
    ):
        return _zscore_over_x(sample, options, out)
    y, stats = normalize(sample, options, out, stats=True)
    mean, rstd = stats.mean, stats.rstd
    if x.device != CPU:
        mean, rstd = on_host(mean), on_host(rstd)
    if (doubtful := doubts(mean, rstd)) is not None:
        _mend(sample, options, view(y, "y"), mean, rstd, doubtful)
    return y


def _zscore_over_x(sample: Sample, options: Scoring, out: Any) -> Any:
    """x cannot be read again, so its statistics are judged before anything is written."""
    found = measure(sample, options.axes)
    seen = moments_on_host(found)
    rstd = anchors.rstd_of(seen, options.ddof)
    scored = _zscore_anchored(sample, options, out, seen.mean, rstd)
    return normalize(sample, options, out, found) if scored is None else scored


def _zscore_anchored(sample: Sample, options: Scoring, out: Any, mean: Any, rstd: Any) -> Any:
    """None, with nothing written, if these statistics need no anchor."""
    anchor = anchors.anchor_for(sample, options.axes, mean, rstd)
    if anchor is None:
        return None
    x, y = view(sample.values, "x"), view(out, "out")
    # In another memory order than x's, the values would be summed in another order.
    is_workspace = options.dtype in (None, FLOAT64) and _order_of(y) == _order_of(x)
    values = anchors.anchored(sample, anchor, options.axes, out if is_workspace else None)
    return normalize(values, options, out)


def _order_of(array: View) -> list[int]:
    """The axes, outermost in memory first."""
    return sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))


def _mend(sample: Sample, options: Scoring, y: View, mean: Any, rstd: Any, doubtful: Any) -> None:
    """Score again where there is doubt: if it is only in a few slabs of x, just those."""
    x = view(sample.values, "x")
    order = _order_of(x)
    kept = [axis for axis in range(len(order)) if axis not in options.axes]
    can_pick = x.device == CPU and y.native and y.spelling == "float64"
    if can_pick and kept and order[0] in kept:
        along = kept.index(order[0])
        slabs = numpy.flatnonzero(
            numpy.moveaxis(doubtful, along, 0).any(tuple(range(1, len(kept))))
        )
        if 2 * len(slabs) < doubtful.shape[along]:
            few = _picked(sample, order, slabs)
            place = few.values if x.spelling == "float64" else numpy.empty_like(few.values, float)
            statistics = mean.take(slabs, along), rstd.take(slabs, along)
            if _zscore_anchored(few, options, place, *statistics) is not None:
                on_host(y)[(slice(None),) * order[0] + (slabs,)] = place
            return
    _zscore_anchored(sample, options, y.obj, mean, rstd)


def _picked(sample: Sample, order: list[int], slabs: Any) -> Sample:
    """A copy of some positions along the outermost axis, in the same memory order."""

    def pick(array: Any) -> Any:
        nested = on_host(array).transpose(order)
        nested = nested[slabs] if len(nested) > 1 else nested
        dense = numpy.ascontiguousarray(nested, nested.dtype.newbyteorder("="))
        return dense.transpose(numpy.argsort(order))

    values, mask, nan_policy, remainder, *_ = sample
    return Sample(
        pick(values),
        None if mask is None else pick(mask),
        nan_policy,
        remainder and (lambda: pick(remainder())),
    )


def zscore_by(whole: Anchored, sample: Sample, options: Scoring) -> Any:
    """Of a chunk, by the moments of the whole that it belongs to."""
    x, anchor = view(sample.values, "x"), whole.anchor
    if not numpy.any(anchor.pivot) and numpy.all(anchor.scale == 1):
        return normalize(sample, options, None, moments_beside(x, whole.found))
    own = anchors.anchored(sample, anchor, options.axes)
    out = own.values if options.dtype in (None, FLOAT64) else None
    return normalize(own, options, out, moments_beside(x, whole.found))


def rescale(sample: Sample, mean: Sample, std: Any, options: Rescaling, out: Any = None) -> Any:
    """The statistics have x's rank."""
    if sample.keys is not None:
        return series.rescale(sample, mean, std, options, out)
    x, centre = view(sample.values, "x"), mean.values
    inverse, order, dtype = options
    # The mask is checked first, so that a fault in it leaves `out` as it was.
    mask = sample.mask
    if mask is not None:
        _core.define("mvn", x, axis=None, mask=mask)
    if not inverse and x.float_type is FLOAT64 and (anchor := _exact_centre(sample, mean)):
        x = view(anchors.anchored(sample, anchor, ()).values, "x")
        centre = numpy.zeros((1,) * len(x.shape))
    y = _core.rescale(x, centre, std, inverse=inverse, order=order, dtype=dtype, out=out)
    if mask is not None:
        # A norm that subtracts 0 and does not scale leaves all but the masked positions alone.
        nothing = moments_beside(x, Moments(numpy.array(1), numpy.zeros(()), numpy.ones(())))
        zeroing = _core.define("mvn", y, axis=None, mask=mask, normalize_variance=False)
        zeroing.forward(moments=nothing, out=y)
    return y


def _exact_centre(sample: Sample, mean: Sample) -> Anchor | None:
    """The mean in two parts, if it or x would lose bits that matter to their difference."""
    remainder = anchors.remainder_in(mean)
    if not (remainder or anchors.remainder_in(sample)):
        return None
    given = view(mean.values, "mean")
    with given.library.activate(given.device):
        pivot = on_host(given.library.cast(given.obj, FLOAT64))
    if not (abs(pivot) >= LARGE).any():
        return None
    return Anchor(1.0, pivot, on_host(remainder()) if remainder else 0.0)
