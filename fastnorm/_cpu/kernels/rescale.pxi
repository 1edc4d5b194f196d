"""The strided kernel: _elementwise.pxd gives its formula, and patches.pxd its way over the arrays.

This file is a whole module, built once for each instruction set. Its arithmetic is float64, so
that a narrower result is rounded once and nothing overflows on the way.

A patch that is not dense in an array passes through a buffer that stays in the L1 cache. Only a
channel of bytes is picked straight from between the others, which about halves the time (Skylake).
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uintptr_t
from libc.stdlib cimport labs

from fastnorm._call cimport UINT8
from fastnorm._cpu.job cimport LINE
from fastnorm._cpu.kernels.simd cimport finish_streaming, multiply_add, splat
from fastnorm._cpu.patches cimport PATCH_VALUES, Patches, is_dense
from fastnorm._elementwise cimport MEAN, MOST_LOOPS, OPERANDS, SCALE, Loop, X, Y

include "elements.pxi"


cdef extern from "simd_gather.h" nogil:
    enum: PATCH, WINDOW, WIDEST_STEP
    ctypedef struct Picker:
        Py_ssize_t step
    Picker picker_for(Py_ssize_t step, bint following)
    vec load_spaced_bytes(const char* p, const Picker* picker)
    void copy_items(
        char* to, Py_ssize_t to_step, const char* source, Py_ssize_t step, Py_ssize_t count,
        int size,
    )


cdef enum:
    LEAST_PICKED = 4 * WINDOW  # so that each half of a patch holds a window, overlap aside


cdef struct Factors:
    # The means or the scales of a patch.
    const real* values
    Py_ssize_t moves  # 0 if one vector serves the whole patch
    const char* source  # what the buffer was filled from
    Py_ssize_t length
    Stage buffer


cdef struct Patch:
    const char* x  # dense, unless there are pickers
    const Picker* pickers
    char* y
    const real* mean
    const real* scale
    Py_ssize_t count, mean_moves, scale_moves
    bint inverse, streams


cdef inline vec rescaled(vec x, vec mean, vec scale, bint inverse) noexcept nogil:
    return multiply_add(x, scale, mean) if inverse else (x - mean) * scale


cdef inline void rescale_vector(
    const Patch* p, int x_type, int y_type, Py_ssize_t at, int n
) noexcept nogil:
    cdef vec x = read(p.x, x_type, at, n)
    cdef vec mean = load(p.mean + (at & -p.mean_moves), n)
    cdef vec scale = load(p.scale + (at & -p.scale_moves), n)
    write(p.y, y_type, at, rescaled(x, mean, scale, p.inverse), n, p.streams)


cdef inline void rescale_picked(
    Patch p, Picker picker, int y_type, Py_ssize_t at, Py_ssize_t stop, bint streams
) noexcept nogil:
    """In whole pairs of vectors, with the mean and scale in registers."""
    cdef vec x, mean = splat(p.mean[0]), scale = splat(p.scale[0])
    cdef int turn
    while at < stop:
        for turn in range(2):
            x = load_spaced_bytes(p.x + at * picker.step, &picker)
            write(p.y, y_type, at, rescaled(x, mean, scale, False), LANES, streams)
            at += LANES


cdef inline void rescale_spaced(Patch p, int y_type) noexcept nogil:
    """Each half's windows reach into the other half, so that none leaves the patch.

    The halves may overlap, which is harmless: x is bytes, so it cannot be y.
    """
    cdef Py_ssize_t half = p.count // (4 * LANES) * 2 * LANES
    cdef Py_ssize_t rest = (p.count - half + 2 * LANES - 1) & -(2 * LANES)
    if p.streams and half + rest == p.count:
        rescale_picked(p, p.pickers[0], y_type, 0, half, True)
        rescale_picked(p, p.pickers[1], y_type, half, p.count, True)
    else:
        rescale_picked(p, p.pickers[0], y_type, 0, half, False)
        rescale_picked(p, p.pickers[1], y_type, p.count - rest, p.count, False)


cdef inline void rescale_as(Patch p, int x_type, int y_type) noexcept nogil:
    cdef Py_ssize_t at = 0
    if x_type == UINT8 and p.pickers:
        rescale_spaced(p, y_type)
        return
    while at + LANES <= p.count:
        rescale_vector(&p, x_type, y_type, at, LANES)
        at += LANES
    if at < p.count:
        rescale_vector(&p, x_type, y_type, at, p.count - at)


cdef inline void rescale_from(Patch p, int x_type, int y_type) noexcept nogil:
    if y_type == FLOAT64:
        rescale_as(p, x_type, FLOAT64)
    elif y_type == FLOAT32:
        rescale_as(p, x_type, FLOAT32)
    elif y_type == FLOAT16:
        rescale_as(p, x_type, FLOAT16)
    else:
        rescale_as(p, x_type, BFLOAT16)


cdef void rescale_patch(Patch p, int x_type, int y_type) noexcept nogil:
    """The rarer types become float64 first, which keeps the loops above few."""
    cdef Stage wide
    if x_type == UINT8:
        rescale_from(p, UINT8, y_type)
    elif x_type == FLOAT32:
        rescale_from(p, FLOAT32, y_type)
    else:
        if x_type != FLOAT64:
            widen(wide.values, p.x, x_type, p.count)
            p.x = <const char*>wide.values
        rescale_from(p, FLOAT64, y_type)


cdef void gather(
    const Patches* r, int operand, char* to, const char* source, Py_ssize_t length
) noexcept nogil:
    cdef Py_ssize_t item = r.item[operand], i
    for i in range(r.inner.size):
        copy_items(
            to + i * item, r.inner.size * item,
            source + i * r.inner.step[operand], r.line.step[operand], length, item,
        )


cdef void scatter(const Patches* r, char* y, const char* dense, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t item = r.item[Y], i
    for i in range(r.inner.size):
        copy_items(
            y + i * r.inner.step[Y], r.line.step[Y],
            dense + i * item, r.inner.size * item, length, item,
        )


cdef inline void find_factors(
    Factors* factors, const Patches* r, int operand, const char* source, Py_ssize_t length
) noexcept nogil:
    factors.values, factors.moves = factors.buffer.values, 1
    if r.inner.step[operand] == 0 and r.line.step[operand] == 0:
        store(factors.buffer.values, splat((<const real*>source)[0]), LANES, False)
        factors.moves = 0
    elif is_dense(r, operand):
        factors.values = <const real*>source
    elif source != factors.source or length > factors.length:
        gather(r, operand, <char*>factors.buffer.values, source, length)
        factors.source, factors.length = source, length


cdef inline void move_by(char** at, const Loop* loop, Py_ssize_t turns) noexcept nogil:
    cdef int operand
    for operand in range(OPERANDS):
        at[operand] = <char*>(<uintptr_t>at[operand] + turns * loop.step[operand])  # may be NULL


cdef inline bint can_pick(const Patches* r) noexcept nogil:
    """Whether the line is bytes, dense or a few apart, with one mean and scale."""
    return (
        r.x_type == UINT8 and 0 < labs(r.line.step[X]) <= WIDEST_STEP and r.inner.size == 1
        and r.data[MEAN] != NULL and not (r.line.step[MEAN] or r.line.step[SCALE] or r.inverse)
    )


cdef void run_patches(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Patches* r = <const Patches*>context
    cdef Stage x_buffer, y_buffer
    cdef Factors means, scales
    cdef Py_ssize_t index[MOST_LOOPS]
    cdef char* at[4]
    cdef Py_ssize_t rest = start, length, _
    cdef bint dense_x = is_dense(r, X), dense_y = is_dense(r, Y), picks = can_pick(r)
    cdef Picker pickers[2]  # for the first half of a patch, and the second
    cdef int level
    cdef Patch p

    if picks:
        pickers = [picker_for(r.line.step[X], True), picker_for(r.line.step[X], False)]
    means.source = scales.source = NULL
    means.length = scales.length = 0
    memcpy(at, r.data, sizeof(at))
    for level in range(r.rank):
        rest, index[level] = rest // r.outer[level].size, rest % r.outer[level].size
        move_by(at, &r.outer[level], index[level])

    for _ in range(start, stop):
        length = min(r.stretch, r.line.size - index[r.along] * r.stretch)
        p = Patch(at[X], NULL, at[Y], NULL, NULL, length * r.inner.size, 0, 0, r.inverse, False)
        if picks and length >= LEAST_PICKED:
            p.pickers = &pickers[0]
        elif not dense_x:
            gather(r, X, <char*>x_buffer.values, at[X], length)
            p.x = <char*>x_buffer.values
        if not dense_y:
            p.y = <char*>y_buffer.values
        elif r.streams:  # whole cache lines only
            p.streams = (<uintptr_t>p.y | <uintptr_t>(p.count * r.item[Y])) % LINE == 0
        if r.data[MEAN]:
            find_factors(&means, r, MEAN, at[MEAN], length)
            find_factors(&scales, r, SCALE, at[SCALE], length)
            p.mean, p.mean_moves = means.values, means.moves
            p.scale, p.scale_moves = scales.values, scales.moves
            rescale_patch(p, r.x_type, r.y_type)
        else:
            memcpy(p.y, p.x, p.count * r.item[Y])
        if not dense_y:
            scatter(r, at[Y], <char*>y_buffer.values, length)

        for level in range(r.rank):
            if index[level] + 1 < r.outer[level].size:
                index[level] += 1
                move_by(at, &r.outer[level], 1)
                break
            move_by(at, &r.outer[level], -index[level])
            index[level] = 0
    if r.streams:
        finish_streaming()


assert <int>PATCH_VALUES <= <int>PATCH
table = PyCapsule_New(<void*>run_patches, NULL, NULL)
