# Cuts a StridedCall into patches, and shares those among threads.
# From the includer: `rescale_kernel`, which runs a range of them.

from libc.stdlib cimport labs

from fastnorm._cpu.job cimport LINE
from fastnorm._cpu.patches cimport PATCH_VALUES, Patches, is_dense
from fastnorm._cpu.threads cimport parallel_for, threads_for
from fastnorm._cpu.thresholds cimport SHORT_LOOP, STREAMED_BYTES, TRANSPOSED_STRETCH
from fastnorm._elementwise cimport MEAN, OPERANDS, SCALE, Loop, StridedCall, X, Y

cdef enum:
    WHOLE_LINES = 16  # a multiple of this many float32 values fills its cache lines


cdef bint is_narrow_table(const Patches* patches) noexcept nogil:
    """Whether a patch could take many whole rows, with nothing to gather for each."""
    return (
        patches.inner.size * WHOLE_LINES <= PATCH_VALUES
        and is_dense(patches, X) and is_dense(patches, Y)
        and patches.line.step[MEAN] == 0 and patches.line.step[SCALE] == 0
    )


cdef void arrange_patches(Patches* patches, const Loop* loops, int count) noexcept nogil:
    """Choose the line, its stretches, and the order of the patches."""
    cdef int level, operand, nearest = 0
    patches.inner, patches.line = loops[0], loops[count > 1]
    if count > 1 and (patches.inner.size < SHORT_LOOP or is_narrow_table(patches)):
        loops, count = loops + 1, count - 1
    else:
        patches.inner, patches.line = Loop(1, [0, 0, 0, 0]), loops[0]
    patches.stretch = PATCH_VALUES // patches.inner.size // WHOLE_LINES * WHOLE_LINES

    # If x is densest along another loop, that goes first, to use the whole of each line of x.
    for level in range(1, count):
        if 0 < labs(loops[level].step[X]) < labs(loops[nearest].step[X]):
            nearest = level
    if nearest and labs(patches.line.step[X]) >= LINE:
        patches.stretch = min(patches.stretch, TRANSPOSED_STRETCH)
    patches.outer[0], patches.rank, patches.along = loops[nearest], 1, nearest != 0
    for level in range(count):
        if level != nearest:
            patches.outer[patches.rank] = loops[level]
            patches.rank += 1

    cdef Loop* stretches = &patches.outer[patches.along]
    stretches.size = (patches.line.size + patches.stretch - 1) // patches.stretch
    for operand in range(OPERANDS):
        stretches.step[operand] *= patches.stretch


cdef void rescale(const StridedCall* call) noexcept nogil:
    cdef Patches patches
    cdef Py_ssize_t values = 1, count = 1
    cdef int level
    for level in range(call.rank):
        values *= call.loops[level].size
    patches.data = [call.data[X], call.data[Y], call.data[MEAN], call.data[SCALE]]
    patches.item = [call.x_item, call.y_item, sizeof(double), sizeof(double)]
    patches.x_type, patches.y_type, patches.inverse = call.x_type, call.y_type, call.inverse
    # A vector of a half type is a quarter of a cache line, and streaming those took 40% longer.
    patches.streams = call.y_item > 2 and values * call.y_item >= STREAMED_BYTES // 2
    arrange_patches(&patches, call.loops, call.rank)
    for level in range(patches.rank):
        count *= patches.outer[level].size
    parallel_for(rescale_kernel, &patches, count, threads_for(values, count))
