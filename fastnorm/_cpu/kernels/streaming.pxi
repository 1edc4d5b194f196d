# Hands stretches to their kernel, and lets as much of a large output as can bypass the cache.
#
# Needs scratch.pxi, walk.pxi, and `run_kernel`, which picks the kernel for a walk.

from libc.stdint cimport uintptr_t

from fastnorm._call cimport item_size
from fastnorm._cpu.job cimport APPLY, GRADIENT, LINE
from fastnorm._cpu.kernels.simd cimport prefetch
from fastnorm._cpu.thresholds cimport CUT_BYTES, CUTS_AHEAD


cdef inline void hand_over(const Walk* walk, Stretches* stretches) noexcept nogil:
    stretches.stream = False
    if walk.job.stream and (walk.step == APPLY or walk.step == GRADIENT):
        stream_whole_lines(walk, stretches)
    else:
        run_kernel(walk, stretches)


cdef void stream_whole_lines(const Walk* walk, Stretches* stretches) noexcept nogil:
    """Only whole lines may bypass the cache, so long stretches are cut where lines begin."""
    cdef Py_ssize_t size = item_size(walk.job.output.dtype), length = stretches.length
    cdef bint whole_lines = (stretches.step.at * size | length * size) % LINE == 0
    stretches.stream = whole_lines and values_to_line(walk, stretches) == 0
    # A cut depends on the output's address, so it must not reorder a sum.
    cdef bint may_cut = walk.lanes & OWN_WEIGHTS or walk.weight_sums == NULL
    if stretches.stream or not may_cut:
        run_kernel(walk, stretches)
    elif (
        whole_lines and stretches.step.at == length and walk.step == APPLY
        and walk.lanes == OWN_BOTH and not walk.mask
    ):
        shift_to_lines(walk, stretches[0])
    elif length * size < CUT_BYTES:
        run_kernel(walk, stretches)
    else:
        cut_each(walk, stretches)


cdef inline uintptr_t output_address(const Walk* walk, Py_ssize_t at) noexcept nogil:
    return <uintptr_t>walk.job.output.data + at * item_size(walk.job.output.dtype)


cdef inline Py_ssize_t values_to_line(const Walk* walk, const Stretches* stretches) noexcept nogil:
    cdef Py_ssize_t to_line = -output_address(walk, stretches.first.at) & (LINE - 1)
    return to_line // item_size(walk.job.output.dtype)


cdef void run_part(
    const Walk* walk, Stretches part, Py_ssize_t skipped, Py_ssize_t length, bint stream
) noexcept nogil:
    trim(walk, &part, skipped, length)
    part.stream = stream
    if length and part.count:
        run_kernel(walk, &part)


cdef void cut_each(const Walk* walk, const Stretches* stretches) noexcept nogil:
    cdef Py_ssize_t per_line = LINE // item_size(walk.job.output.dtype), length = stretches.length
    cdef Py_ssize_t head, body, later, _
    cdef Stretches one = stretches[0]
    one.count = 1
    for _ in range(stretches.count):
        # The lines at the cuts are read before they are written, which would hold up every store.
        later = one.first.at + CUTS_AHEAD * one.step.at
        prefetch(output_address(walk, later))
        prefetch(output_address(walk, later + length - 1))
        head = values_to_line(walk, &one)
        body = (length - head) & -per_line
        run_part(walk, one, 0, head, False)
        run_part(walk, one, head, body, True)
        run_part(walk, one, head + body, length - head - body, False)
        advance(&one.first, &one.step, 1)


cdef void shift_to_lines(const Walk* walk, Stretches rows) noexcept nogil:
    """Rows that lie end to end need only two cuts, if each takes the start of the next along."""
    cdef Statistics* columns = &walk.scratch.columns
    cdef Py_ssize_t head = values_to_line(walk, &rows), length = rows.length, i
    cdef Stretches one = rows
    for i in range(head):
        columns.head[length + i] = columns.head[i]
        columns.rstd[length + i] = columns.rstd[i]
        columns.shift[length + i] = columns.shift[i]
    one.count, rows.count = 1, rows.count - 1
    run_part(walk, one, 0, head, False)
    run_part(walk, rows, head, length, True)
    advance(&one.first, &one.step, rows.count)
    run_part(walk, one, head, length - head, False)
