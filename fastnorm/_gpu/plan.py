"""Which kernels serve a call, in what order and over which walks. Pure, and cached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnorm._codes import Activation, DType, Scaling
from fastnorm._gpu.walk import (
    DATA,
    STATISTIC,
    WARP,
    WEIGHT,
    Dimension,
    Layout,
    Tuning,
    Walk,
    ceil_div,
    held,
    joined,
    merging,
    streamed,
    volume,
)

ABSENT = -1
ITEM_SIZES = {
    DType.FLOAT16: 2,
    DType.BFLOAT16: 2,
    DType.FLOAT32: 4,
    DType.FLOAT64: 8,
}
MOMENT_PLANES = 4


class Loops(NamedTuple):
    """The Loops of _call.pxd, outermost first: sample, row, group, channel, run."""

    sizes: tuple[int, ...]
    weight_strides: tuple[int, ...]
    mask_strides: tuple[int, ...]
    weight_size: int


class Options(NamedTuple):
    """The part of a call that is compiled into a kernel. An array appears as its type."""

    x: int = ABSENT
    y: int = ABSENT
    residual: int = ABSENT
    total: int = ABSENT
    dy: int = ABSENT
    dtotal: int = ABSENT
    dx: int = ABSENT
    weight: int = ABSENT
    bias: int = ABSENT
    partials: int = ABSENT
    masked: bool = False
    centred: bool = True
    scaling: int = Scaling.INSIDE_SQRT
    activation: int = Activation.NONE
    given: bool = False  # statistics in a forward call, sums in a backward one
    frozen: bool = False
    corrected: bool = False  # ddof is not 0
    skips_nan: bool = False
    aligned: bool = True  # every full-size array starts at a multiple of 16 bytes
    aligned_small: bool = True  # and so do the weight, the bias and the mask

    @property
    def widest_item(self) -> int:
        """The size of the widest full-size type. Integers are unpacked, so they count as 2."""
        types = self.x, self.y, self.residual, self.total, self.dy, self.dtotal, self.dx
        return max(ITEM_SIZES.get(DType(t), 2) for t in types if t != ABSENT)


class Variant(NamedTuple):
    """One compiled kernel."""

    kernel: str
    real: str  # the C++ type of its arithmetic
    options: Options
    layout: Layout


class Launch(NamedTuple):
    variant: Variant
    blocks: int
    walk: NDArray[np.void]  # `struct Walk`


class Plan(NamedTuple):
    """Scratch is `partials` float64 values, then two for each of `statistics`."""

    launches: tuple[Launch, ...]
    partials: int = 0
    statistics: int = 0


@lru_cache(maxsize=1024)
def plan_forward(loops: Loops, options: Options, publishes: bool, tuning: Tuning) -> Plan:
    """`publishes` says whether any statistic, running ones included, is to be written."""
    p = _Planner(loops, options, tuning)
    of_statistics = Options(
        centred=options.centred,
        scaling=options.scaling,
        given=options.given,
        corrected=options.corrected,
    )
    if options.given or p.is_empty:
        if publishes and p.statistics:
            p.launch("merge_moments", p.over_statistics_alone(), of_statistics)
        if not p.is_empty and (options.y, options.total) != (ABSENT, ABSENT):
            p.launch("normalize", p.streamed(p.streaming_items(), p.values), options)
        return p.plan()

    if walk := _held_doubly(p) or p.held(p.values):
        p.launch("forward_held", walk, options)
        return p.plan()

    is_item = p.streaming_items()
    applying = p.streamed(is_item, p.values)
    walk = _tall_columns(p) if p.by_columns else applying
    partials = p.partials_of(walk, is_item, MOMENT_PLANES)
    loading = options._replace(y=ABSENT, weight=ABSENT, bias=ABSENT, activation=Activation.NONE)
    p.launch("chunk_moments", walk, loading)
    p.launch("merge_moments", p.over_statistics(partials), of_statistics)
    if options.y == ABSENT:
        return p.plan()
    p.launch("normalize", applying, options._replace(residual=ABSENT))
    return p.plan(p.statistics)


def _tall_columns(p: _Planner) -> Walk:
    """Each tile and each thread costs a column a float64 merge, so both take twice the rows."""
    tuning = p.tuning._replace(
        stream_threads=max(p.tuning.stream_threads // 2, WARP),
        column_items=2 * p.tuning.column_items,
    )
    return streamed(*_divide(p.levels, p.streaming_items()), p.widest, 2 * p.values, tuning)


def _held_doubly(p: _Planner) -> Walk | None:
    """Twice as many 16-bit values share the cost of a statistic, where registers allow."""
    if p.options.widest_item != 2 or p.options.residual != ABSENT or p.options.masked:
        return None
    walk = p.held(2 * p.values)
    return walk if walk and walk.whole and len(walk.items) == 1 and walk.width == 8 else None


@lru_cache(maxsize=1024)
def plan_backward(
    loops: Loops, options: Options, parameters: bool, counts: bool, tuning: Tuning
) -> Plan:
    """`parameters` and `counts` say whether dweight or dbias, and the count, are wanted.

    dx may replace dy or x, so it is always written by the last kernel that reads them.
    """
    p = _Planner(loops, options, tuning)
    if p.is_empty:
        if parameters and p.weights:
            weights = [Dimension(p.weights, (0, 0, 1, 0))]
            p.launch("merge_parameters", merging(weights, _NOTHING, False, tuning), Options())
        if counts and p.statistics:
            p.launch("merge_sums", p.over_statistics_alone(), Options())
        return p.plan(p.statistics)

    # One weight for each value, as in layer norm: a thread also keeps two sums for each.
    by_value = p.extent > 1 and all(d.strides[WEIGHT] for d in p.levels if _is_reduced(d))
    if walk := p.held(p.values // 2 if by_value else p.values):
        _plan_held_backward(p, walk, parameters, by_value and p.weights == p.extent)
        return p.plan()
    _plan_streamed_backward(p, parameters, counts)
    return p.plan(p.statistics)


def _plan_held_backward(p: _Planner, walk: Walk, parameters: bool, keeps_columns: bool) -> None:
    if not parameters:
        p.launch("backward_held", walk, p.options)
    elif keeps_columns:
        turns = ceil_div(p.statistics, walk.teams)
        one_wave = ceil_div(turns * walk.threads, p.tuning.resident_threads)
        rounds = max(one_wave, ceil_div(p.tuning.least_rows, walk.teams))
        walk = replace(walk, rounds=min(rounds, p.tuning.most_rounds, turns))
        partials_type = DType.FLOAT64 if p.real == "double" else DType.FLOAT32
        p.reserve(walk.blocks * p.extent, ITEM_SIZES[partials_type] // 4)
        p.launch("backward_held", walk, p.options._replace(partials=partials_type))
        partials = [Dimension(p.extent, (1, 0, 1, 0)), Dimension(walk.blocks, (p.extent, 0, 0, 0))]
        p.merge_parameters(partials, partials_type)
    elif walk.moves(WEIGHT):
        _plan_parameter_pass(p)
        p.launch("backward_held", walk, p.options)
    else:
        partials = p.partials_of(walk, _is_reduced, p.sum_planes)
        p.launch("backward_held", walk, p.options._replace(partials=DType.FLOAT64))
        p.merge_parameters(partials)


def _plan_streamed_backward(p: _Planner, parameters: bool, counts: bool) -> None:
    options, is_item = p.options, p.streaming_items()
    if p.run >= p.tuning.run_packs * p.widest:
        is_item = _has_one_weight  # each channel of a group is a cell, so one pass serves all
    walk = p.streamed(is_item, p.values // 2)
    if parameters and walk.moves(WEIGHT):
        _plan_parameter_pass(p)
        parameters = False

    projects = options.dx != ABSENT and not options.frozen
    sums_wanted = (projects and not options.given) or (counts and options.masked)
    partials: Sequence[Dimension] = ()
    if sums_wanted or parameters:
        partials = p.partials_of(walk, is_item, p.sum_planes)
        p.launch("chunk_sums", walk, p.summing)
    if parameters:
        p.merge_parameters(partials)
    if projects or counts:
        merge = Options(
            weight=ABSENT if walk.moves(WEIGHT) else options.weight,
            partials=DType.FLOAT64,
            masked=options.masked and sums_wanted,
            scaling=options.scaling,
            given=options.given,
        )
        over = p.over_statistics(partials) if sums_wanted else p.over_statistics_alone()
        p.launch("merge_sums", over, merge)
    if options.dx != ABSENT:
        p.launch("input_gradient", walk, options._replace(given=False))


def _plan_parameter_pass(p: _Planner) -> None:
    walk = p.streamed(_is_unweighted, p.values // 2)
    partials = p.partials_of(walk, _is_unweighted, p.sum_planes)
    p.launch("chunk_sums", walk, p.summing)
    p.merge_parameters(partials)


@lru_cache(maxsize=1024)
def plan_requantize(loops: Loops, options: Options, tuning: Tuning) -> Plan:
    p = _Planner(loops, options, tuning, widest=16)
    if not p.is_empty:
        p.launch("requantize", p.streamed(p.streaming_items(), 2 * p.values), options)
    return p.plan()


_Choice = Callable[[Dimension], bool]
_NOTHING = (Dimension(0, (0, 0, 0, 0)),)


def _is_reduced(d: Dimension) -> bool:
    return d.strides[STATISTIC] == 0


def _is_unweighted(d: Dimension) -> bool:
    return d.strides[WEIGHT] == 0


def _has_one_weight(d: Dimension) -> bool:
    return _is_reduced(d) and _is_unweighted(d)


def _divide(
    dimensions: Sequence[Dimension], is_item: _Choice
) -> tuple[list[Dimension], list[Dimension]]:
    return joined(d for d in dimensions if not is_item(d)), joined(filter(is_item, dimensions))


class _Planner:
    """The facts of one call, and its launches so far."""

    def __init__(self, loops: Loops, options: Options, tuning: Tuning, widest: int = 0) -> None:
        self.options, self.tuning = options, tuning
        samples, rows, groups, channels, run = loops.sizes
        self.groups, self.run, self.tail = groups, run, channels * run
        self.statistics, self.extent = samples * groups, rows * self.tail
        self.is_empty = 0 in loops.sizes
        self.weights = loops.weight_size

        line = groups * self.tail
        strides = zip(
            (rows * line, line, self.tail, run, 1),
            (groups, 0, 1, 0, 0),
            loops.weight_strides,
            loops.mask_strides,
            strict=True,
        )
        levels = list(map(Dimension, loops.sizes, strides))
        self.row = levels[1]
        self.levels = [d for d in reversed(levels) if d.size != 1]

        self.real = "double" if options.widest_item == 8 else "float"
        self.widest = widest or 16 // options.widest_item
        self.values = tuning.values // (2 if self.real == "double" else 1)
        self.by_columns = rows > 1 and groups > 1 and self.tail < tuning.run_packs * self.widest
        self.sum_planes = 3 if options.masked else 2
        self.summing = options._replace(dx=ABSENT, dtotal=ABSENT, given=False, frozen=False)

        self.launches: list[Launch] = []
        self.plane = self.partials = 0

    def launch(self, kernel: str, walk: Walk, options: Options) -> None:
        variant = Variant(kernel, self.real, options, walk.layout())
        words = np.array(walk.words(self.plane, self.extent), np.uint64)
        self.launches.append(Launch(variant, walk.blocks, words.view(f"V{words.nbytes}")))

    def plan(self, statistics: int = 0) -> Plan:
        return Plan(tuple(self.launches), self.partials, statistics)

    def held(self, values: int) -> Walk | None:
        return held(*_divide(self.levels, _is_reduced), self.widest, values, self.tuning)

    def streamed(self, is_item: _Choice, values: int) -> Walk:
        return streamed(*_divide(self.levels, is_item), self.widest, values, self.tuning)

    def streaming_items(self) -> _Choice:
        """A cell is a statistic, or a column if the statistic's runs are short."""
        return self.row.__eq__ if self.by_columns else _is_reduced

    def reserve(self, plane: int, planes: int) -> None:
        """Launches are in stream order, so each set of partial sums can replace the last."""
        self.plane, self.partials = plane, max(self.partials, plane * planes)

    def partials_of(self, walk: Walk, is_item: _Choice, planes: int) -> list[Dimension]:
        """Reserve a partial sum for each cell and chunk, and return that array's dimensions."""
        dimensions: list[Dimension] = []
        cells = [d for d in self.levels if not is_item(d)]
        for size, strides in (*cells, Dimension(walk.chunks, (0, 0, 0, 0))):
            operands = volume(dimensions), strides[STATISTIC], strides[WEIGHT], 0
            dimensions.append(Dimension(size, operands))
        self.reserve(volume(dimensions), planes)
        return dimensions

    def over_statistics(self, partials: Sequence[Dimension]) -> Walk:
        interleaved = self.by_columns and self.tail == 1 and self.groups >= 8
        return merging(*_divide(partials, _is_reduced), interleaved, self.tuning)

    def over_statistics_alone(self) -> Walk:
        cells = [Dimension(self.statistics, (0, 1, 0, 0))]
        if not self.is_empty:
            cells, _ = _divide(self.levels, _is_reduced)
        return merging(cells, _NOTHING, False, self.tuning)

    def merge_parameters(self, partials: Sequence[Dimension], dtype: int = DType.FLOAT64) -> None:
        cells, items = _divide(partials, _is_unweighted)
        interleaved = bool(cells) and cells[0].strides[DATA] == 1 and cells[0].size >= 8
        walk = merging(cells, items, interleaved, self.tuning)
        self.launch("merge_parameters", walk, Options(partials=dtype))
