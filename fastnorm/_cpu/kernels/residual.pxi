# The ADD pass. It stands apart from the sums because those may be repeated, and total may be x.
#
# Needs format_t, storage.pxi, walk.pxi and `run_kernel`.

from fastnorm._call cimport GROUP, Buffer
from fastnorm._cpu.job cimport Piece
from fastnorm._cpu.kernels.simd cimport LANES, vec


cdef void add_residual(format_t* form, const Walk* walk, const Stretches* stretches) noexcept nogil:
    cdef Buffer x = walk.job.call.x, residual = walk.job.call.residual, total = walk.job.call.total
    cdef int n = stretches.length % LANES
    cdef Py_ssize_t i, at, stop
    cdef vec both
    for i in range(stretches.count):
        at = stretches.first.at + i * stretches.step.at
        stop = at + stretches.length - n
        while at < stop:
            both = read(form, x, at, LANES) + read(form, residual, at, LANES)
            write(form, total, at, both, LANES, False)
            at += LANES
        if n:
            write(form, total, at, read(form, x, at, n) + read(form, residual, at, n), n, False)


cdef void walk_residual(const Walk* walk, const Piece* piece) noexcept nogil:
    cdef Stretches groups
    cdef Py_ssize_t row
    groups.step = step_along(walk.job, GROUP)
    groups.count, groups.length = piece.groups, piece.stop - piece.start
    if groups.length == groups.step.at:
        groups.count, groups.length = 1, piece.groups * groups.length
    for row in range(piece.first_row, piece.first_row + piece.rows):
        groups.first = place_of(walk.job, piece, row)
        groups.first.at += piece.start
        run_kernel(walk, &groups)
