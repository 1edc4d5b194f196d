"""Dask arrays: moments for each chunk, merged in a fixed tree, and then applied lazily."""

from __future__ import annotations

import itertools
import math
from functools import partial
from operator import attrgetter
from typing import Any

import dask
import dask.array as da
import numpy
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from dask.task_spec import DataNode

from fastnorm import _core
from fastnorm._data import masked, plain
from fastnorm._data.options import Axes, Rescaling, Scoring
from fastnorm._results import Moments, merged

FAN_IN = 4  # A merge holds this many parts, and a part can be larger than its chunk.
FIRST_PASS = "first-pass-"

sizeof.register(Moments, attrgetter("nbytes"))


def moments(x: Any, mask: Any, axes: Axes, nan_policy: str) -> Moments:
    whole = _merged_moments(x, _chunked_like(x, mask, "mask"), axes, nan_policy)
    grid = [size for axis, size in enumerate(whole.numblocks) if axis not in axes]
    blocks = dask.compute(*whole.to_delayed().flat)

    def assembled(field: str) -> Any:
        parts = [getattr(block, field) for block in blocks]
        for size in reversed(grid):
            parts = [parts[start : start + size] for start in range(0, len(parts), size)]
        return numpy.block(parts[0])

    return Moments(*map(assembled, ("count", "mean", "var")))


def zscore(x: Any, mask: Any, given: None, options: Scoring, out: Any = None) -> Any:
    _refuse(out)
    mask, whole = _chunked_like(x, mask, "mask"), None
    if any(x.numblocks[axis] > 1 for axis in options.axes):
        whole = _with_own_tasks(_merged_moments(x, mask, options.axes, options.nan_policy))
    meta = _on_chunk("zscore", _sample(x), _sample(mask), None, options=options)
    return _map("zscore", meta, x, mask, whole, options=options)


def rescale(x: Any, mean: Any, std: Any, options: Rescaling, out: Any = None) -> Any:
    _refuse(out)
    meta = _on_chunk("rescale", _sample(x), *numpy.ones((2, *[1] * x.ndim)), options=options)
    if not isinstance(std, da.Array):
        _core.scales_of(std, options.inverse)  # It refuses a negative one now.
    statistics = _chunked_like(x, mean, "mean"), _chunked_like(x, std, "std")
    return _map("rescale", meta, x, *statistics, options=options)


def _refuse(out: Any) -> None:
    if out is not None:
        raise TypeError("out cannot be used with a Dask array: store the lazy result instead")


def _sample(x: Any) -> Any:
    """An array of the chunks' kind and type, to check the options on and to learn the result's."""
    return None if x is None else numpy.zeros_like(da.utils.meta_from_array(x))


def _on_chunk(function: str, chunk: Any, *operands: Any, **options: Any) -> Any:
    holder = masked if numpy.ma.isMaskedArray(chunk) else plain
    return getattr(holder, function)(chunk, *operands, **options)


def _map(function: str, meta: Any, *arrays: Any, **options: Any) -> Any:
    """Chunk by chunk. The other arrays are cut like the first, or broadcast, or are None."""
    axes = tuple(range(arrays[0].ndim))
    indexed = [each for array in arrays for each in (array, None if array is None else axes)]
    work = partial(_on_chunk, function, **options)
    return da.blockwise(work, axes, *indexed, token=function, align_arrays=False, meta=meta)


def _chunked_like(x: Any, operand: Any, name: str) -> Any:
    if operand is None:
        return None
    operand = operand if isinstance(operand, da.Array) else da.from_array(numpy.array(operand), -1)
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


def _merged_moments(x: Any, mask: Any, axes: Axes, nan_policy: str) -> Any:
    """An array of x's rank with one block along each of `axes`. A block is a Moments."""
    meta = numpy.empty((0,) * x.ndim, object)
    parts = _map("moments", meta, x, mask, axes=axes, nan_policy=nan_policy)
    name = f"merge-{parts.name}"
    chunks = [(1,) if axis in axes else sizes for axis, sizes in enumerate(x.chunks)]
    tasks: dict[Any, Any] = {}

    def merge(keys: list[Any], key: Any = None) -> Any:
        key = key or (f"partial-{name}", len(tasks))
        tasks[key] = _merge, keys
        return key

    for block in numpy.ndindex(*map(len, chunks)):
        spans = [range(x.numblocks[a]) if a in axes else [at] for a, at in enumerate(block)]
        keys = [(parts.name, *index) for index in itertools.product(*spans)]
        while len(keys) > FAN_IN:
            keys = [merge(keys[start : start + FAN_IN]) for start in range(0, len(keys), FAN_IN)]
        merge(keys, (name, *block))
    return da.Array(HighLevelGraph.from_collections(name, tasks, [parts]), name, chunks, meta=meta)


def _merge(parts: list[Moments]) -> Moments:
    """A variance beyond float64 becomes NaN, as in one chunk, so that it cannot give zeros."""
    whole = merged(parts)
    whole.var[numpy.isinf(whole.var)] = numpy.nan
    return whole


def _with_own_tasks(whole: Any) -> Any:
    """The first pass under other keys, so that the second loads each chunk again.

    If they shared the chunks, all of x would wait in memory between them. Dask's own `clone`
    breaks on most graphs, since it does not rename the keys inside a Task.
    """
    with dask.config.set({"optimization.fuse.active": True}):  # It makes every task a GraphNode.
        tasks = da.optimize(whole.dask, whole.__dask_keys__())
    # A cluster's shuffle hands out its results only once, and a copy would lose any annotations.
    has_shuffle = any(type(task).__module__.startswith("distributed") for task in tasks.values())
    if has_shuffle or any(layer.annotations for layer in whole.dask.layers.values()):
        return whole

    def renamed(key: Any) -> Any:
        if isinstance(key, tuple):
            return renamed(key[0]), *key[1:]
        return FIRST_PASS + str(key).removeprefix(FIRST_PASS)

    keys = {key: renamed(key) for key, task in tasks.items() if not isinstance(task, DataNode)}
    copies = {
        keys.get(key, key): task.substitute(keys, keys.get(key)) for key, task in tasks.items()
    }
    return da.Array(copies, renamed(whole.name), whole.chunks, meta=whole)
