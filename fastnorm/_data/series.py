"""Groups, weights and windows of plain arrays, by the passes of _series.pxd.

A *table* is a NumPy array of Tallies. Its axes are those of x that are kept, then the groups, of
which that of the missing keys is last, and then a Tally's fields.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy

from fastnorm import _core
from fastnorm._arrays import view
from fastnorm._codes import Pass
from fastnorm._containers import Sample
from fastnorm._data import anchors, tallies
from fastnorm._data.anchors import Anchor, Anchored
from fastnorm._data.doubts import LARGE
from fastnorm._data.kernels import measure, moments_on_host, on_host
from fastnorm._data.options import Axes, Rescaling, Scoring, Window
from fastnorm._data.sorting import sorted_by
from fastnorm._results import LEAST_NORMAL, LEAST_VARIANCE, Moments, undefined_where_empty

FIRST, STOP, LOW, HIGH, ROW = range(5)  # of a Stretch
HEAVIEST = 1e280  # of the weights, so that no sum of them overflows
LONGEST = 2**48  # No series is, and the kernels can add up a few of these.
SCALE, PIVOT, REST, MEAN, VAR, COUNT = range(tallies.FIELDS)


class Series(NamedTuple):
    """A sample, cut into stretches."""

    sample: Sample
    axes: Axes  # the reduced ones
    axis: int  # the one of those that the stretches run along
    order: Any
    length: int  # of a whole stretch
    stretches: Any  # Each one's row is its group.
    bounds: Any  # where each group's stretches start
    remainders: Any

    def run(self, does: Pass, stretches: Any = None, **options: Any) -> Any:
        sample = self.sample
        return _core.run_series(
            does,
            sample.values,
            self.axis,
            self.stretches if stretches is None else stretches,
            self.order,
            mask=sample.mask,
            weights=sample.weights,
            remainders=self.remainders,
            skips_nan=sample.nan_policy == "omit",
            **options,
        )

    @property
    def sizes(self) -> tuple[list[int], list[int]]:
        """Of the axes that are kept, and of the other reduced ones."""
        shape = self.sample.values.shape
        kept = [size for axis, size in enumerate(shape) if axis not in self.axes]
        return kept, [shape[axis] for axis in self.axes if axis != self.axis]

    def strides_of(self, table: Any) -> tuple[int, ...]:
        """For each axis of x. The other reduced ones follow the rows, if the table has them."""
        kept = [axis for axis in range(self.sample.values.ndim) if axis not in self.axes]
        own = [*kept, self.axis, *(axis for axis in self.axes if axis != self.axis)]
        strides = dict(zip(own, table.strides[:-1], strict=False))
        return tuple(strides.get(axis, 0) for axis in range(len(own)))


def cut(sample: Sample, axes: Axes, window: int = 0, by_code: bool = True) -> Series:
    """Unless the groups are wanted `by_code`, the codes that no position has are left out."""
    keys, shape = sample.keys, sample.values.shape
    axis = max(reversed(axes), key=lambda each: shape[each])
    if keys is None:
        order, starts = None, numpy.array([0, shape[axis]])
    else:
        order, starts = sorted_by(keys.codes, keys.groups)
        if not by_code:
            starts = numpy.append(starts[:-2][starts[:-2] < starts[1:-1]], starts[-2:])
    sizes = numpy.diff(starts)
    most = _core.stretch_length(sizes.max(), window)
    pieces = numpy.maximum(-(-sizes // most), 1)
    bounds = numpy.concatenate([[0], pieces.cumsum()])
    group = numpy.arange(len(sizes)).repeat(pieces)
    low, high = starts[group], starts[group + 1]
    first = low + (numpy.arange(len(group)) - bounds[group]) * most
    stop = numpy.minimum(first + most, high)
    reach = (low, high) if window else (first, stop)
    is_keyless = group == (-1 if keys is None else len(sizes) - 1)
    stretches = numpy.stack([first, stop, *reach, group, is_keyless], 1)
    return Series(_checked(sample), axes, axis, order, most, stretches, bounds, _remainders(sample))


def _checked(sample: Sample) -> Sample:
    refuse_bad_weights(sample.weights)
    is_wide = sample.mask is not None and view(sample.mask, "mask").spelling != "bool"
    return sample._replace(mask=sample.mask != 0) if is_wide else sample


def refuse_bad_weights(weights: Any) -> None:
    if weights is None or 0 in weights.shape:
        return
    own = view(weights, "weights")
    with own.library.activate(own.device):
        numbers = own.library.cast(own.obj, own.float_type)
        for end in (numbers.min().item(), numbers.max().item()):
            if not 0 <= end <= HEAVIEST:
                raise ValueError(f"weights holds {end}, but each must be from 0 to {HEAVIEST}")


def _remainders(sample: Sample) -> Any:
    """None unless some integer may be too large for a float64."""
    if not (remainder := anchors.remainder_in(sample)):
        return None
    everything = tuple(range(sample.values.ndim))
    found = moments_on_host(measure(Sample(sample.values, None, "omit"), everything))
    with anchors.quietly():
        largest = abs(found.mean) + numpy.sqrt(found.var * found.count)  # or less
    return None if largest < LARGE else remainder()


def _parts_of(series: Series) -> Any:
    """A table with a row for each stretch, and then the other reduced axes."""
    (kept, others), own = series.sizes, _with_own_rows(series)
    own[:, [LOW, HIGH]] = own[:, [FIRST, STOP]]
    parts = numpy.zeros((*kept, len(own), *others, tallies.FIELDS))
    return series.run(Pass.TALLY, own, table=parts, table_strides=series.strides_of(parts))


def _with_own_rows(series: Series) -> Any:
    stretches = series.stretches.copy()
    stretches[:, ROW] = numpy.arange(len(stretches))
    return stretches


def table_of(series: Series) -> Any:
    (kept, others), stretches, parts = series.sizes, series.stretches, _parts_of(series)
    if not others and len(stretches) == len(series.bounds) - 1:
        return parts
    each = math.prod(others)
    parts = parts.reshape(*kept, len(stretches) * each, tallies.FIELDS)
    return tallies.merged(parts, series.bounds * each)


def moments_in(table: Any, key_axis: int | None, is_weighted: bool) -> Moments:
    """In NumPy. The table has no row for the missing keys."""
    fields = numpy.moveaxis(table, -1, 0)
    fields = fields[..., 0] if key_axis is None else numpy.moveaxis(fields, -1, key_axis + 1)
    scale, pivot, rest, mean, var, count = (fields[at, ...] for at in range(tallies.FIELDS))
    count = count.astype(numpy.float64 if is_weighted else numpy.int64)
    found = Anchored(Anchor(scale, pivot, rest), Moments(count, mean, var)).moved(Anchor())
    var = numpy.where((var > 0) & (var < LEAST_NORMAL), LEAST_VARIANCE, found.var)  # at any scale
    return undefined_where_empty(Moments(count, found.mean, var))


def moments(sample: Sample, axes: Axes) -> Moments:
    table, keys = table_of(cut(sample, axes)), sample.keys
    if keys is None:
        return moments_in(table, None, True)
    return moments_in(table[..., :-1, :], keys.axis, sample.weights is not None)


def zscore(sample: Sample, options: Scoring, out: Any = None, table: Any = None) -> Any:
    """By `table`, if the sample is a chunk of the whole that it describes."""
    if options.window:
        return _over_windows(sample, options, options.window, out)
    series = cut(sample, options.axes, by_code=table is not None)
    wanted = {"ddof": options.ddof, "dtype": options.dtype, "out": out}
    if table is None:
        if len(options.axes) == 1 and len(series.stretches) == len(series.bounds) - 1:
            return series.run(Pass.TALLY_AND_SCORE, **wanted)
        table = table_of(series)
    return series.run(Pass.SCORE, table=table, table_strides=series.strides_of(table), **wanted)


def _over_windows(sample: Sample, options: Scoring, window: Window, out: Any) -> Any:
    before, after, least = window.within(LONGEST)
    series = cut(sample, options.axes, before + after + 1, by_code=False)
    run = partial(series.run, Pass.WINDOWS, ddof=options.ddof, dtype=options.dtype, out=out)
    fewest, length = max(least, options.ddof // 1 + 1), series.length
    if before + after < length:
        return run(window=(before, after, 0, 0, fewest))
    start, stop = 1 - before // length, (after + 1) // length  # in stretches
    cores = tallies.slid(_parts_of(series), series.bounds, start, stop)
    return run(
        _with_own_rows(series),
        window=(before, after, start * length, stop * length, fewest),
        table=cores,
        table_strides=series.strides_of(cores),
    )


def rescale(sample: Sample, mean: Sample, std: Any, options: Rescaling, out: Any = None) -> Any:
    """Along the keys' axis, the statistics have an entry for each code, or one for all."""
    assert sample.keys is not None
    axis, lost = sample.keys.axis, anchors.remainder_in(mean)
    series = cut(sample, (axis,))
    fields = {SCALE: 1, PIVOT: mean.values, VAR: _core.scales_of(std, options.inverse).obj}
    fields[REST] = lost() if lost else 0
    kept = numpy.delete(numpy.broadcast_shapes(mean.values.shape, std.shape), axis)
    table = numpy.zeros((*kept, sample.keys.groups + 1, tallies.FIELDS))
    for at, field in fields.items():
        numpy.moveaxis(table[..., :-1, at], -1, axis)[...] = on_host(field)
    spread = numpy.broadcast_to(table, (*series.sizes[0], *table.shape[-2:]))
    return series.run(
        Pass.UNSTANDARDIZE if options.inverse else Pass.STANDARDIZE,
        table=table,
        table_strides=series.strides_of(spread),
        dtype=options.dtype,
        layout=options.order,
        out=out,
    )
