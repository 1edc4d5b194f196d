# Runs one pass of _series.pxd, on arrays where they lie. From the includer: rescaling.pxi.

from libc.stdint cimport int64_t

from fastnorm._cpu cimport thresholds
from fastnorm._series cimport (
    ARRAYS, RESULTS, TABLE, TALLY, VALUES, WINDOWS, Level, Pass, SeriesCall, Stretch, Window,
)


def stretch_length(Py_ssize_t longest_group, Py_ssize_t window=0):
    """The most positions that a stretch should have."""
    if window > thresholds.LONG_WINDOW:
        return thresholds.SHORT_STRETCH
    if window:
        wanted = min(max(4 * window, thresholds.SHORT_STRETCH), thresholds.LONG_WINDOW)
        return window * (wanted // window)
    is_whole = longest_group <= thresholds.WHOLE_GROUP
    return thresholds.WHOLE_GROUP if is_whole else thresholds.SHORT_STRETCH


def run_series(
    Pass does, values, int axis, stretches, order, *, mask=None, weights=None, remainders=None,
    table=None, tuple table_strides=(), bint skips_nan=False, double ddof=0, tuple window=(0,) * 5,
    dtype=None, str layout="K", out=None,
):
    """The results or, from TALLY, the table.

    The stretches, the order and the table are dense NumPy arrays. `table_strides` are in bytes, for
    each axis of x. `window` has the fields of a Window. The rest have x's rank.
    """
    cdef View x = view(values, "x"), target = None, y = None
    cdef bint may_replace_x = does != WINDOWS
    dtype = x.float_type if dtype is None else dtype
    if out is not None:
        target = Operands(x, "x").take_target(out, "out", x.rank, x.sizes, dtype)
    others = [
        given if given is None else readable(beside(x, view(given, name), name))
        for name, given in [("mask", mask), ("weights", weights), ("remainders", remainders)]
    ]
    if does != TALLY:
        y = target
        if y is None or not y.native or not is_aligned(y) or (
            (clobbers(y, x) if may_replace_x else share_elements(y, x))
            or any([other is not None and share_elements(y, other) for other in others])
        ):
            y = new_result(x, target or x, dtype, layout)
    if x.start == x.stop:
        return table if y is None else delivered(y, target, out)

    cdef list arrays = [readable(x), y, *others]
    cdef View own_stretches = on_device_of(x, stretches), own_order = on_device_of(x, order)
    cdef View own_table = on_device_of(x, table)
    cdef SeriesCall call
    describe_arrays(&call, arrays, axis, len(stretches), table_strides or (0,) * x.rank)
    call.data[<int>TABLE] = <char*>own_table.pointer if table is not None else NULL
    call.order = <const int64_t*>own_order.pointer if order is not None else NULL
    call.stretches = <const Stretch*>own_stretches.pointer
    call.does, call.skips_nan, call.ddof = does, skips_nan, ddof
    call.window = Window(window[0], window[1], window[2], window[3], window[4])
    cdef bint done = True
    if x.device != HOST:
        gpu.run_series(&call, x)
    else:
        with nogil:
            done = driver.run_series(&call)
    require_memory(done)
    return own_table.library.download(own_table.obj) if y is None else delivered(y, target, out)


cdef View on_device_of(View x, array):
    if array is None:
        return None
    return view(array if x.device == HOST else x.library.upload(array, x.device), "an array")


cdef describe_arrays(
    SeriesCall* call, list arrays, int axis, Py_ssize_t stretches, tuple table_strides
):
    cdef View x = arrays[VALUES], array
    cdef int axes[MAX_AXES]
    cdef Level level
    cdef int i, each, own
    for each in range(TABLE):
        array = arrays[each]
        call.data[each] = NULL if array is None else <char*>array.pointer
        call.types[each] = -1 if array is None else array.element.dtype
    call.rank, call.items, call.length = 0, 1, x.sizes[axis]
    find_memory_order(x.rank, x.sizes, x.steps, axes)
    for i in reversed(range(x.rank)):
        own, level.size = axes[i], x.sizes[axes[i]]
        for each in range(TABLE):
            level.step[each] = 0 if arrays[each] is None else step_of(arrays[each], own)
        level.step[<int>TABLE] = table_strides[own]
        if own == axis:
            for each in range(ARRAYS):
                call.along[each], level.step[each] = level.step[each], 0
            call.stretch_level, level.size = call.rank, stretches
        elif level.size == 1:
            continue
        call.levels[call.rank] = level
        call.rank += 1
        call.items *= level.size
