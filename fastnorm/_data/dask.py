"""Dask arrays: moments for each chunk, merged in a fixed tree, and then applied lazily."""

from __future__ import annotations

import math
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
from fastnorm._containers import Groups, Sample, opened
from fastnorm._data.chunks import (
    Findings,
    Reading,
    measure_chunk,
    merged_findings,
    moments_of,
    rescale_chunk,
    score_chunk,
)
from fastnorm._data.kernels import beside
from fastnorm._data.operands import along
from fastnorm._data.options import EXPANDING, Axes, Rescaling, Scoring, Window
from fastnorm._data.series import refuse_bad_weights
from fastnorm._results import Moments

FAN_IN = 4  # A merge holds this many parts, and a part can be larger than its chunk.
FIRST_PASS = "first-pass-"

sizeof.register(Moments, lambda found: found.nbytes)
sizeof.register(Findings, lambda part: sizeof(part.summary))


def moments(sample: Sample, axes: Axes) -> Moments:
    x, arrays = sample.values, _arrays(sample)
    reading = _reading(sample, arrays)
    example = view(opened(_example(x), "x").values, "x")
    whole = _first_pass(reading, arrays, sample.keys, axes, False)
    meta = numpy.empty((0,) * x.ndim, object)
    blocks = da.map_blocks(partial(numpy.full, (1,) * x.ndim), whole, meta=meta).compute()

    def nested(blocks: Any, name: str) -> Any:
        is_one = isinstance(blocks, Moments)
        return getattr(blocks, name) if is_one else [nested(each, name) for each in blocks]

    # The fields are worked out here, since that takes several times the memory that they do.
    found = numpy.asarray(
        numpy.frompyfunc(partial(moments_of, axes, reading), 1, 1)(blocks)
    ).tolist()
    fields = [numpy.block(nested(found, name)) for name in ("count", "mean", "var")]
    gone = axes if sample.keys is None else ()
    return Moments(*[beside(example, numpy.squeeze(field, gone)) for field in fields])


def zscore(sample: Sample, options: Scoring, out: Any = None) -> Any:
    _refuse(out)
    x, arrays = sample.values, _arrays(sample)
    reading = _reading(sample, arrays)
    meta = score_chunk(Reading(), options._replace(window=None), _example(x))
    work, whole = partial(score_chunk, reading, options), None
    if any(x.numblocks[axis] > 1 for axis in options.axes):
        if options.window:
            return _over_windows(work, sample, arrays[1], options.axes[0], options.window, meta)
        whole = _with_own_tasks(_first_pass(reading, arrays, sample.keys, options.axes, True))
    return da.map_blocks(work, *arrays, whole, meta=meta)


def _over_windows(
    work: Any, sample: Sample, mask: Any, axis: int, window: Window, meta: Any
) -> Any:
    x = sample.values
    if window.before == EXPANDING or sample.keys is not None:
        needing = "an expanding window" if sample.keys is None else "a window within groups"
        raise ValueError(
            f"{needing} needs all of axis {axis} in one chunk: call rechunk({{{axis}: -1}}) first, "
            "or in xarray chunk({dim: -1})"
        )
    if math.isnan(x.shape[axis]):
        raise ValueError("x has chunks of unknown size: call compute_chunk_sizes() first")
    arrays = [x] if mask is None else [x, da.broadcast_to(mask, x.shape, x.chunks)]
    depth = {axis: window.within(x.shape[axis])[:2]}
    # It joins the chunks that are shorter than the window.
    return da.map_overlap(work, *arrays, depth=depth, boundary="none", meta=meta).rechunk(x.chunks)


def rescale(sample: Sample, mean: Sample, std: Any, options: Rescaling, out: Any = None) -> Any:
    _refuse(out)
    x, whole_axis = sample.values, None if sample.keys is None else sample.keys.axis
    ones = numpy.ones((2, *[1] * x.ndim))
    meta = rescale_chunk(Reading(), options, _example(x), None, None, None, *ones)
    if not isinstance(std, da.Array):
        _core.scales_of(std, options.inverse)  # It refuses a negative one now.
    given = {"mean": mean.values, "std": std}
    known = {name: _chunked_like(x, each, name, whole_axis) for name, each in given.items()}
    arrays = _arrays(sample)
    work = partial(rescale_chunk, _reading(sample, arrays, **known), options)
    return da.map_blocks(work, *arrays, *known.values(), meta=meta, chunks=x.chunks)


def _arrays(sample: Sample) -> list[Any]:
    """x, and the mask, the weights and the codes in its chunks. Each of those may be None."""
    x, codes = sample.values, None
    if sample.keys is not None:
        codes = along(sample.keys.axis, x.ndim, sample.keys.codes)
    if not isinstance(sample.weights, da.Array):
        refuse_bad_weights(sample.weights)
    given = {"mask": sample.mask, "weights": sample.weights, "by": codes}
    return [x, *(_chunked_like(x, operand, name) for name, operand in given.items())]


def _reading(sample: Sample, arrays: list[Any], **known: Any) -> Reading:
    """Along an axis that an operand is cut on, a size of 1 is no broadcast."""
    operands = dict(zip(["mask", "weights"], arrays[1:], strict=False)) | known
    cuts = {
        name: tuple(axis for axis, blocks in enumerate(operand.numblocks) if blocks > 1)
        for name, operand in operands.items()
        if operand is not None
    }
    keys = sample.keys and sample.keys._replace(codes=None)
    return Reading(sample.nan_policy, cuts, keys, sample.weights is not None)


def _refuse(out: Any) -> None:
    if out is not None:
        raise TypeError("out cannot be used with a Dask array: store the lazy result instead")


def _example(x: Any) -> Any:
    """An array of the chunks' kind and type, to check the options on and to learn the result's."""
    return numpy.zeros_like(meta_from_array(x))


def _chunked_like(x: Any, operand: Any, name: str, whole_axis: int | None = None) -> Any:
    if operand is None:
        return None
    if not isinstance(operand, da.Array):
        own = operand.copy() if hasattr(operand, "copy") else numpy.array(operand)
        operand = da.from_array(own, -1, asarray=False)
    changes = {}
    for axis, (own, wanted) in enumerate(zip(operand.chunks, x.chunks, strict=True)):
        if sum(own) == 1 or axis == whole_axis:
            changes[axis] = (sum(own),)
        elif not math.isnan(sum(own) + sum(wanted)):
            changes[axis] = wanted
        elif len(own) != len(wanted):
            raise ValueError(
                f"{name} cannot be cut like x along axis {axis}, where the sizes of the chunks are "
                "unknown: call compute_chunk_sizes() first"
            )
    return operand.rechunk(changes) if changes else operand


def _first_pass(
    reading: Reading, arrays: list[Any], keys: Groups | None, axes: Axes, is_read_again: bool
) -> Any:
    """An array of x's rank with one block along each of `axes`. A block is a Findings."""
    meta = numpy.empty((0,) * arrays[0].ndim, object)
    parts = da.map_blocks(partial(measure_chunk, reading, axes, is_read_again), *arrays, meta=meta)
    if not axes:
        return parts
    if keys is not None and len(keys.codes) and hasattr(parts, "blocks"):  # not in query planning
        # Chunks with like keys merge first, so that the parts which wait hold few keys each.
        starts = numpy.cumsum(arrays[0].chunks[keys.axis]) - arrays[0].chunks[keys.axis]
        order = keys.codes.take(starts, mode="clip").argsort(kind="stable")
        parts = parts.blocks[(slice(None),) * keys.axis + (order.tolist(),)]
    tree = {"axis": axes, "keepdims": True, "split_every": FAN_IN, "concatenate": False}
    return da.reduction(parts, _merge, _merge, **tree, dtype=object, meta=meta)


def _merge(parts: Any, axis: Any = None, keepdims: Any = None, computing_meta: bool = False) -> Any:
    return parts if computing_meta else merged_findings(list(flatten([parts])))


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
