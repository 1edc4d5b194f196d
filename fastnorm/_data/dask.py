"""Dask arrays: moments for each chunk, merged in a fixed tree, and then applied lazily."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy
from dask.array.optimization import optimize
from dask.array.utils import meta_from_array
from dask.core import flatten
from dask.sizeof import sizeof
from dask.task_spec import DataNode

from fastnorm import _core
from fastnorm._arrays import view
from fastnorm._codes import DType
from fastnorm._containers import Sample, opened
from fastnorm._data import plain
from fastnorm._data.anchors import Anchor, Anchored, merged_summaries, summary
from fastnorm._data.kernels import beside, on_host
from fastnorm._data.options import Axes, Rescaling, Scoring
from fastnorm._results import Moments, undefined_where_empty

FAN_IN = 4  # A merge holds this many parts, and a part can be larger than its chunk.
FIRST_PASS = "first-pass-"
LANES = 509  # of a checksum. A prime, so that a table's columns do not fall in step with them.

BlockId = tuple[int, ...]


@dataclass(frozen=True)
class Findings:
    """What the first pass found in some chunks."""

    summary: Anchored
    is_float64: bool
    checksums: dict[BlockId, int]


sizeof.register(Moments, lambda found: found.nbytes)
sizeof.register(Findings, lambda part: part.summary.found.nbytes + sizeof(part.summary.anchor))


def moments(sample: Sample, axes: Axes) -> Moments:
    x = sample.values
    example = view(opened(_example(x), "x").values, "x")
    whole = _first_pass(x, _chunked_like(x, sample.mask, "mask"), axes, sample.nan_policy, False)
    fields = [
        da.map_blocks(partial(_field, name, axes), whole, meta=numpy.empty((0,) * x.ndim, dtype))
        for name, dtype in [("count", "i8"), ("mean", "f8"), ("var", "f8")]
    ]
    return Moments(*[beside(example, numpy.squeeze(f, axes)) for f in dask.compute(*fields)])


def zscore(sample: Sample, options: Scoring, out: Any = None) -> Any:
    _refuse(out)
    x, policy = sample.values, sample.nan_policy
    mask, whole = _chunked_like(x, sample.mask, "mask"), None
    meta = _score(policy, options, {}, _example(x), None, None)
    if any(x.numblocks[axis] > 1 for axis in options.axes):
        whole = _with_own_tasks(_first_pass(x, mask, options.axes, policy, True))
    work = partial(_score, policy, options, _cuts(mask=mask))
    return da.map_blocks(work, x, mask, whole, meta=meta)


def rescale(sample: Sample, mean: Sample, std: Any, options: Rescaling, out: Any = None) -> Any:
    _refuse(out)
    x = sample.values
    meta = _rescale(options, {}, _example(x), None, *numpy.ones((2, *[1] * x.ndim)))
    if not isinstance(std, da.Array):
        _core.scales_of(std, options.inverse)  # It refuses a negative one now.
    given = {"mask": sample.mask, "mean": mean.values, "std": std}
    operands = {name: _chunked_like(x, operand, name) for name, operand in given.items()}
    work = partial(_rescale, options, _cuts(**operands))
    return da.map_blocks(work, x, *operands.values(), meta=meta)


def _refuse(out: Any) -> None:
    if out is not None:
        raise TypeError("out cannot be used with a Dask array: store the lazy result instead")


def _example(x: Any) -> Any:
    """An array of the chunks' kind and type, to check the options on and to learn the result's."""
    return numpy.zeros_like(meta_from_array(x))


def _chunked_like(x: Any, operand: Any, name: str) -> Any:
    if operand is None:
        return None
    if not isinstance(operand, da.Array):
        own = operand.copy() if hasattr(operand, "copy") else numpy.array(operand)
        operand = da.from_array(own, -1, asarray=False)
    changes = {}
    for axis, (own, wanted) in enumerate(zip(operand.chunks, x.chunks, strict=True)):
        if sum(own) == 1:
            changes[axis] = (1,)
        elif not math.isnan(sum(own) + sum(wanted)):
            changes[axis] = wanted
        elif len(own) != len(wanted):
            raise ValueError(
                f"{name} cannot be cut like x along axis {axis}, where the sizes of the chunks are "
                "unknown: call compute_chunk_sizes() first"
            )
    return operand.rechunk(changes) if changes else operand


def _cuts(**operands: Any) -> dict[str, Axes]:
    """The axes along which each is in several chunks, so that a size of 1 is no broadcast."""
    return {
        name: tuple(axis for axis, blocks in enumerate(operand.numblocks) if blocks > 1)
        for name, operand in operands.items()
        if operand is not None
    }


def _operand(x: Any, chunk: Any, name: str, cuts: dict[str, Axes]) -> Any:
    """A chunk of a mask or a statistic. Its size may have been unknown until now."""
    if chunk is None:
        return None
    values = opened(chunk, name).filled(False if name == "mask" else math.nan)
    if any(values.shape[axis] != x.shape[axis] for axis in cuts.get(name, ())):
        raise ValueError(f"{name} has shape {values.shape} in a chunk where x has {x.shape}")
    return values


def _measure(
    nan_policy: str,
    axes: Axes,
    cuts: dict[str, Axes],
    is_read_again: bool,
    x: Any,
    mask: Any,
    block_id: BlockId = (),
) -> Findings:
    sample = opened(x, "x").sample(_operand(x, mask, "mask", cuts), nan_policy)
    if nan_policy == "raise":
        plain.refuse_nan(sample, axes)
    is_float64 = view(sample.values, "x").float_type == DType.FLOAT64
    checksums = {block_id: _checksum(x, mask)} if is_read_again else {}
    return Findings(summary(sample, axes), is_float64, checksums)


def _merge(parts: Any, axis: Any = None, keepdims: Any = None, computing_meta: bool = False) -> Any:
    if computing_meta:
        return parts
    parts = list(flatten([parts]))
    if len(parts) == 1:
        return parts[0]
    is_float64 = parts[0].is_float64
    checksums = {block: value for part in parts for block, value in part.checksums.items()}
    whole = merged_summaries([part.summary for part in parts], is_float64)
    return Findings(whole, is_float64, checksums)


def _field(name: str, axes: Axes, part: Findings) -> Any:
    found = undefined_where_empty(part.summary.moved(Anchor()))
    return numpy.expand_dims(getattr(found, name), axes)


def _score(
    nan_policy: str,
    options: Scoring,
    cuts: dict[str, Axes],
    x: Any,
    mask: Any,
    whole: Findings | None,
    block_id: BlockId = (),
) -> Any:
    chunk = opened(x, "x")
    sample = chunk.sample(_operand(x, mask, "mask", cuts), nan_policy)
    if whole is None:
        return chunk.restore(plain.zscore(sample, options))
    if _checksum(x, mask) != whole.checksums[block_id]:
        raise ValueError(
            f"chunk {block_id} of x, or of its mask, held other values when it was loaded again to "
            "be scored: call persist() on it first"
        )
    return chunk.restore(plain.zscore_by(whole.summary, sample, options))


def _rescale(
    options: Rescaling, cuts: dict[str, Axes], x: Any, mask: Any, mean: Any, std: Any
) -> Any:
    chunk = opened(x, "x")
    sample = Sample(chunk.values, _operand(x, mask, "mask", cuts), remainder=chunk.remainder)
    mean, std = _operand(x, mean, "mean", cuts), _operand(x, std, "std", cuts)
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


def _first_pass(x: Any, mask: Any, axes: Axes, nan_policy: str, is_read_again: bool) -> Any:
    """An array of x's rank with one block along each of `axes`. A block is a Findings."""
    meta = numpy.empty((0,) * x.ndim, object)
    work = partial(_measure, nan_policy, axes, _cuts(mask=mask), is_read_again)
    parts = da.map_blocks(work, x, mask, meta=meta)
    if not axes:
        return parts
    tree = {"axis": axes, "keepdims": True, "split_every": FAN_IN, "concatenate": False}
    return da.reduction(parts, _merge, _merge, **tree, dtype=object, meta=meta)


def _with_own_tasks(whole: Any) -> Any:
    """The first pass under other keys, so that the second loads each chunk again.

    If they shared the chunks, all of x would wait in memory between them. Dask's own `clone`
    breaks on most graphs, since it does not rename the keys inside a Task.
    """
    graph, results = whole.__dask_graph__(), set(flatten(whole.__dask_keys__()))
    with dask.config.set({"optimization.fuse.active": True}):  # It makes every task a GraphNode.
        tasks = optimize(graph, results)
    # A cluster's shuffle hands out its results only once, and a copy would lose any annotations.
    has_shuffle = any(type(task).__module__.startswith("distributed") for task in tasks.values())
    if has_shuffle or any(layer.annotations for layer in getattr(graph, "layers", {}).values()):
        return whole

    def renamed(key: Any) -> Any:
        if isinstance(key, tuple):
            return renamed(key[0]), *key[1:]
        return FIRST_PASS + str(key).removeprefix(FIRST_PASS)

    keys = {
        key: renamed(key)
        for key, task in tasks.items()
        if not (key in results or isinstance(task, DataNode))
    }
    copies = {
        keys.get(key, key): task.substitute(keys, keys.get(key)) for key, task in tasks.items()
    }
    rebuild, arguments = whole.__dask_postpersist__()
    return rebuild(copies, *arguments)
