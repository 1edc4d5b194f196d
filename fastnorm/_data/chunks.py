"""What a worker does with one chunk of a Dask array, and with what it found in several."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from fastnorm._arrays import view
from fastnorm._codes import DType
from fastnorm._containers import Container, Groups, Sample, opened
from fastnorm._data import plain, series, tallies
from fastnorm._data.anchors import Anchor, Anchored, merged_summaries, summary
from fastnorm._data.kernels import on_host
from fastnorm._data.options import Axes, Rescaling, Scoring
from fastnorm._results import Moments, undefined_where_empty

LANES = 509  # of a checksum. A prime, so that a table's columns do not fall in step with them.

BlockId = tuple[int, ...]


class Reading(NamedTuple):
    """How every chunk of a call is read."""

    nan_policy: str = "propagate"
    cuts: dict[str, Axes] | None = None  # the axes along which each operand is in several chunks
    keys: Groups | None = None  # of the whole, without the codes
    is_weighted: bool = False


class Tallied(NamedTuple):
    """A table of series.py, with rows only for the keys that were met."""

    codes: Any  # sorted
    table: Any

    def rows_for(self, codes: Any) -> Any:
        """And a last one, for missing keys."""
        return _with_empty_row(self.table[..., self.codes.searchsorted(codes), :])


@dataclass(frozen=True)
class Findings:
    """What the first pass found in some chunks."""

    summary: Anchored | Tallied
    is_float64: bool
    checksums: dict[BlockId, int]


def _with_empty_row(table: Any) -> Any:
    return numpy.pad(table, [(0, 0)] * (table.ndim - 2) + [(0, 1), (0, 0)])


def _read(
    reading: Reading, x: Any, mask: Any, weights: Any, codes: Any
) -> tuple[Container, Sample, Any]:
    """The sample numbers its own keys from 0. The last result has their codes in the whole."""
    chunk, met, keys = opened(x, "x"), numpy.zeros(1, numpy.int64), reading.keys
    sample = chunk.sample(_operand(reading, x, mask, "mask"), reading.nan_policy)
    if keys is not None:
        met = numpy.unique(codes[codes >= 0])
        own = numpy.where(codes < 0, codes, met.searchsorted(codes))
        keys = Groups(keys.axis, own.ravel(), len(met))
    return chunk, sample._replace(weights=_operand(reading, x, weights, "weights"), keys=keys), met


def _operand(reading: Reading, x: Any, chunk: Any, name: str) -> Any:
    """A chunk of a mask, of weights or of a statistic. Its size may have been unknown until now."""
    if chunk is None:
        return None
    values = opened(chunk, name).filled(False if name == "mask" else math.nan)
    if any(values.shape[axis] != x.shape[axis] for axis in (reading.cuts or {}).get(name, ())):
        raise ValueError(f"{name} has shape {values.shape} in a chunk where x has {x.shape}")
    return values


def measure_chunk(
    reading: Reading,
    axes: Axes,
    is_read_again: bool,
    x: Any,
    mask: Any,
    weights: Any,
    codes: Any,
    block_id: BlockId = (),
) -> Findings:
    _, sample, met = _read(reading, x, mask, weights, codes)
    if reading.nan_policy == "raise":
        plain.refuse_nan(sample, axes)
    is_float64 = view(sample.values, "x").float_type == DType.FLOAT64
    checksums = {block_id: _checksum(x, mask, weights)} if is_read_again else {}
    if not sample.is_uneven:
        return Findings(summary(sample, axes), is_float64, checksums)
    table = series.table_of(series.cut(sample, axes))[..., : len(met), :].copy()
    return Findings(Tallied(met, table), is_float64, checksums)


def merged_findings(parts: list[Findings]) -> Findings:
    if len(parts) == 1:
        return parts[0]
    is_float64 = parts[0].is_float64
    checksums = {block: value for part in parts for block, value in part.checksums.items()}
    summaries: list[Any] = [part.summary for part in parts]
    if isinstance(summaries[0], Tallied):
        return Findings(_merged_tables(summaries), is_float64, checksums)
    return Findings(merged_summaries(summaries, is_float64), is_float64, checksums)


def _merged_tables(parts: list[Tallied]) -> Tallied:
    codes = numpy.unique(numpy.concatenate([part.codes for part in parts]))
    whole = numpy.zeros((*parts[0].table.shape[:-2], len(codes), tallies.FIELDS))
    for part in parts:
        tallies.merge_into(whole, codes.searchsorted(part.codes), part.table)
    return Tallied(codes, whole)


def moments_of(axes: Axes, reading: Reading, whole: Findings) -> Moments:
    """With x's rank."""
    if isinstance(whole.summary, Anchored):
        found = undefined_where_empty(whole.summary.moved(Anchor()))
    elif reading.keys is None:
        found = series.moments_in(whole.summary.table, None, True)
    else:
        (codes, some), (axis, _, groups) = whole.summary, reading.keys
        table = numpy.zeros((*some.shape[:-2], groups, tallies.FIELDS))
        table[..., codes, :] = some
        return series.moments_in(table, axis, reading.is_weighted)
    return Moments(*(numpy.expand_dims(f, axes) for f in (found.count, found.mean, found.var)))


def score_chunk(
    reading: Reading,
    options: Scoring,
    x: Any,
    mask: Any = None,
    weights: Any = None,
    codes: Any = None,
    whole: Findings | None = None,
    block_id: BlockId = (),
) -> Any:
    chunk, sample, met = _read(reading, x, mask, weights, codes)
    if whole is None:
        return chunk.restore(plain.zscore(sample, options))
    if _checksum(x, mask, weights) != whole.checksums[block_id]:
        raise ValueError(
            f"chunk {block_id} of x, or of its mask or weights, held other values when it was "
            "loaded again to be scored: call persist() on it first"
        )
    if isinstance(whole.summary, Anchored):
        return chunk.restore(plain.zscore_by(whole.summary, sample, options))
    return chunk.restore(series.zscore(sample, options, table=whole.summary.rows_for(met)))


def rescale_chunk(
    reading: Reading,
    options: Rescaling,
    x: Any,
    mask: Any,
    weights: None,
    codes: Any,
    mean: Any,
    std: Any,
) -> Any:
    chunk, sample, met = _read(reading, x, mask, weights, codes)
    sample = sample._replace(mask=_operand(reading, x, mask, "mask"))  # not a masked array's own
    mean, std = _operand(reading, x, mean, "mean"), _operand(reading, x, std, "std")
    if reading.keys is not None:
        axis = reading.keys.axis
        mean, std = (
            each if each.shape[axis] == 1 else each.take(met, axis) for each in (mean, std)
        )
    return chunk.restore(plain.rescale(sample, Sample(mean), std, options))


def _checksum(*chunks: Any) -> int:
    """Of sums of their words, which NumPy adds four times as fast as zlib would read them."""
    total = 0
    for chunk in (each for each in chunks if each is not None):
        if numpy.ma.isMaskedArray(chunk):
            total = zlib.crc32(numpy.packbits(numpy.ma.getmaskarray(chunk)).data, total)
            chunk = chunk.compressed()
        dense = numpy.ascontiguousarray(
            chunk if isinstance(chunk, numpy.ndarray) else on_host(chunk)
        )
        raw = dense.reshape(-1).view(numpy.uint8)
        cut = raw.size - raw.size % (8 * LANES)
        sums = raw[:cut].view(numpy.uint64).reshape(-1, LANES).sum(0)
        total = zlib.crc32(raw[cut:].data, zlib.crc32(sums.data, total))
    return total
