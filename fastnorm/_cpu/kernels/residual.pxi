# The ADD pass. It stands apart from the sums because those may be repeated, and total may be x.

from fastnorm._call cimport Buffer
from fastnorm._cpu.job cimport Job, Piece
from fastnorm._cpu.kernels.simd cimport LANES, vec


cdef void add_range(
    format_t* form, const Job* job, Py_ssize_t at, Py_ssize_t stop
) noexcept nogil:
    cdef Buffer x = job.call.x, residual = job.call.residual, added = job.call.total
    cdef int n = (stop - at) % LANES
    cdef vec both
    while at + LANES <= stop:
        both = read(form, x, at, LANES) + read(form, residual, at, LANES)
        write(form, added, at, both, LANES, False)
        at += LANES
    if n:
        write(form, added, at, read(form, x, at, n) + read(form, residual, at, n), n, False)


cdef void add_residual(format_t* form, const Job* job, const Piece* piece) noexcept nogil:
    cdef Py_ssize_t width = job.tiling.width, row, i, at
    for row in range(piece.first_row, piece.first_row + piece.rows):
        at = first_place(job, piece, row).at
        if piece.stop - piece.start == width:
            add_range(form, job, at, at + piece.groups * width)
        else:
            for i in range(piece.groups):
                add_range(form, job, at + i * width + piece.start, at + i * width + piece.stop)
