"""Makes z-scores exact where one float64 mean and variance cannot describe the data.

A z-score does not change when its data is moved or scaled. So where a statistic is in doubt, the
data is first scaled by a power of two, which brings its variance into range, and then moved by
its rounded mean, which is exact for the values near it. The kernels take it from there. Every
other statistic is scaled by 1 and moved by 0, and keeps its bits.

All statistics here are NumPy's, whatever the data's device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy

from fastnorm import _core
from fastnorm._arrays import view
from fastnorm._arrays.rounding import WIDE_INTEGERS, remainder_of
from fastnorm._codes import DType
from fastnorm._containers import Sample
from fastnorm._data.doubts import LARGE, MOST_RSTD, doubts
from fastnorm._data.kernels import beside, measure, moments_on_host
from fastnorm._data.options import Axes
from fastnorm._results import LEAST_VARIANCE, Moments, merged

# Values beyond 2^±400 are scaled by 2^∓600. Any variance then fits, down to that of two neighbours.
HUGE, TINY, STEP = 2.0**400, 2.0**-400, 2.0**600

quietly = partial(numpy.errstate, all="ignore")


class Anchor(NamedTuple):
    """Stands for ``x * scale - pivot - rest``. Each is a number, or has the statistics' shape."""

    scale: Any = 1.0
    pivot: Any = 0.0
    rest: Any = 0.0  # a whole number: the mean of 64-bit integers may lie far from any float64


class Anchored(NamedTuple):
    """Moments that are exact for any finite data: those of its anchored values."""

    anchor: Anchor
    found: Moments

    def moved(self, to: Anchor) -> Moments:
        """The same moments, of the values that another anchor stands for."""
        own, found = self
        if own is to or not any(map(numpy.any, (own.scale != to.scale, *own[1:], *to[1:]))):
            return found
        with quietly():
            ratio = to.scale / own.scale
            offset = (own.pivot * ratio - to.pivot) + own.rest * ratio - to.rest
            var = found.var * ratio * ratio
            var = numpy.where((var == 0) & (found.var > 0), LEAST_VARIANCE, var)
            return Moments(found.count, numpy.asarray(offset + found.mean * ratio), var)


def anchor_for(sample: Sample, axes: Axes, mean: Any, rstd: Any) -> Anchor | None:
    """Given the statistics that the kernels found. None if those will do."""
    doubtful = doubts(mean, rstd)
    if doubtful is not None and numpy.isnan(rstd).any():
        # NaN is the right answer if it comes from a NaN in x, or from too few values.
        others = _measured(sample._replace(nan_policy="omit"), axes)
        in_range = (others.var == 0) | ((others.var > TINY**2) & (others.var < HUGE**2))
        in_range &= abs(others.mean) < HUGE
        doubtful &= ~(numpy.isnan(rstd) & in_range)
    if doubtful is None or not doubtful.any():
        return None

    def mean_at(anchor: Anchor) -> Any:
        return _measured(anchored(sample, anchor, axes), axes).mean

    return _anchor(doubtful, mean, rstd, mean_at, partial(_reaches, sample, axes))


def _anchor(
    doubtful: Any,
    mean: Any,
    rstd: Any,
    mean_at: Callable[[Anchor], Any],
    reaches: Callable[[float], Any],
) -> Anchor:
    """`reaches` tells of each statistic whether any of its values is larger than a limit."""
    anchor = Anchor()
    if (out_of_range := doubtful & ~(rstd <= MOST_RSTD)).any():
        scale = numpy.where(reaches(HUGE), 1 / STEP, numpy.where(reaches(TINY), 1.0, STEP))
        anchor = Anchor(numpy.where(out_of_range, scale, 1.0))
        mean = mean_at(anchor)
    anchor = Anchor(anchor.scale, numpy.where(doubtful, mean, 0.0))
    if (is_large := _is_large(anchor)).any():
        anchor = anchor._replace(rest=numpy.where(is_large, numpy.rint(mean_at(anchor)), 0.0))
    return anchor


def _is_large(anchor: Anchor) -> Any:
    is_large = abs(anchor.pivot) >= LARGE
    return is_large & (anchor.scale == 1) if is_large.any() else is_large


def _measured(sample: Sample, axes: Axes) -> Moments:
    return moments_on_host(measure(sample, axes))


def _reaches(sample: Sample, axes: Axes, limit: float) -> Any:
    x = view(sample.values, "x")
    with x.library.activate(x.device):
        is_beyond = abs(x.library.cast(x.obj, DType.FLOAT64)) > limit
    return _measured(Sample(is_beyond, sample.mask), axes).mean > 0


def remainder_in(sample: Sample) -> Callable[[], Any] | None:
    """Finds what the values lose when they are read as float64. None if they can lose nothing."""
    if sample.remainder is None and view(sample.values, "x").spelling in WIDE_INTEGERS:
        return partial(remainder_of, sample.values)
    return sample.remainder


def anchored(sample: Sample, anchor: Anchor, axes: Axes, out: Any = None) -> Sample:
    """The sample with the float64 values that the anchor stands for. `out` may be the values."""
    x = view(sample.values, "x")
    one = numpy.ones((1,) * len(x.shape))

    def spread(statistic: Any) -> Any:
        return numpy.expand_dims(statistic, axes) if numpy.ndim(statistic) else statistic * one

    scale, pivot, rest = map(spread, anchor)
    is_large, remainder = _is_large(Anchor(scale, pivot)), remainder_in(sample)
    lost = remainder() if remainder and is_large.any() else None
    values = x if (scale == 1).all() else _core.rescale(x, 0 * one, 1 / scale)
    values = _core.rescale(
        values, pivot, one, dtype=DType.FLOAT64, out=out if lost is None else None
    )
    if lost is not None:
        with x.library.activate(x.device):
            values += lost * beside(x, is_large)
    if rest.any():
        values = _core.rescale(values, rest, one, out=out)
    return Sample(values, sample.mask, sample.nan_policy)


def rstd_of(found: Moments, ddof: float = 0.0) -> Any:
    """To judge the moments by. It is 0, as the kernels' is, where there is no spread to judge."""
    with quietly():
        var = found.var * (found.count / (found.count - ddof)) if ddof else found.var
        rstd = numpy.sqrt(var) / var  # NaN, where the reciprocal of an overflow would be 0
        return numpy.where((found.var == 0) | (found.count <= ddof), 0.0, rstd)


def summary(sample: Sample, axes: Axes) -> Anchored:
    found, anchor = _measured(sample, axes), None
    if view(sample.values, "x").float_type == DType.FLOAT64:
        anchor = anchor_for(sample, axes, found.mean, rstd_of(found))
    if anchor is None:
        return Anchored(Anchor(), found)
    return Anchored(anchor, _measured(anchored(sample, anchor, axes), axes))


def merged_summaries(parts: Sequence[Anchored], is_float64: bool) -> Anchored:
    """It finds an anchor from the parts as `anchor_for` does from the values."""

    def whole_at(anchor: Anchor) -> Moments:
        return merged([part.moved(anchor) for part in parts])

    def reaches(limit: float) -> Any:
        with quietly():
            sizes = [
                abs(own.pivot + m.mean) + numpy.sqrt(m.var) > limit * own.scale for own, m in parts
            ]
        return reduce(numpy.logical_or, sizes)

    whole = whole_at(Anchor())
    if not is_float64:
        return Anchored(Anchor(), whole)
    rstd = rstd_of(whole)
    doubtful = doubts(whole.mean, rstd)
    if doubtful is not None:
        # A part's NaN came from a NaN in x, since its own anchor would have cured any other.
        is_spoilt = [numpy.isnan(m.var) & (m.count > 0) for _, m in parts]
        doubtful &= (whole.count > 0) & ~reduce(numpy.logical_or, is_spoilt)
    if doubtful is None or not doubtful.any():
        return Anchored(Anchor(), whole)
    anchor = _anchor(doubtful, whole.mean, rstd, lambda at: whole_at(at).mean, reaches)
    return Anchored(anchor, whole_at(anchor))
