# A loop's arrays and terms, copied from the job so that the compiler can hold them in registers
# across stores.
#
# Needs format_t, tags.pxi, storage.pxi, formulas.pxi and walk.pxi.

from libc.stdint cimport uintptr_t

from fastnorm._call cimport IDENTITY, LEAKY_RELU, UNSCALED, Buffer
from fastnorm._cpu.job cimport LINE, Job
from fastnorm._cpu.kernels.simd cimport LANES, prefetch, rarely, real, splat, vec
from fastnorm._cpu.thresholds cimport OUTPUT_AHEAD


cdef struct Flow:
    Terms terms
    Buffer x, output, dy, dtotal
    Buffer next_x, next_other  # what to prefetch: x, and dy or the residual
    bint fetches, fetches_other
    bint writes, stream, activates, adds_dtotal


cdef inline Flow start_flow(
    format_t* form, pass_t* step, const Walk* walk, bint stream
) noexcept nogil:
    cdef const Job* job = walk.job
    cdef Flow flow
    cdef Terms* terms = &flow.terms
    terms.centred = True
    terms.masked = format_t is Masked or (format_t is Mixed and walk.mask != NULL)
    terms.skips_nan = format_t is Gapped or (format_t is Mixed and job.call.skips_nan)
    terms.activation = job.call.activation
    terms.activated = is_activated(form) or (
        (format_t is Mixed or pass_t is Apply) and terms.activation != IDENTITY
    )
    flow.activates = pass_t is Apply and terms.activated
    terms.negative_slope = splat(job.call.negative_slope if terms.activation == LEAKY_RELU else 0)
    terms.variance_term = job.call.scaling != UNSCALED and not job.call.frozen

    flow.x, flow.output = job.source, job.output
    flow.dy, flow.dtotal = job.call.dy, job.call.dtotal
    flow.writes = pass_t is Apply or (pass_t is Gradient and job.output.data != NULL)
    flow.stream = stream
    flow.adds_dtotal = pass_t is Gradient and format_t is not Masked and flow.dtotal.data != NULL
    flow.fetches = walk.ahead != 0
    flow.fetches_other = pass_t is not CentredSums and (
        pass_t is not Apply or job.call.residual.data != NULL
    )
    flow.next_x = job.call.x
    flow.next_other = job.call.residual if pass_t is Apply else job.call.dy
    move(form, &flow.next_x, walk.ahead)
    move(form, &flow.next_other, walk.ahead)
    return flow


cdef inline void move(format_t* form, Buffer* array, Py_ssize_t values) noexcept nogil:
    """By way of an integer, since the array may be absent or the address beyond it."""
    array.data = <void*>(<uintptr_t>array.data + values * size_of(form, array[0]))


cdef inline Py_ssize_t output_size(format_t* form, const Flow* flow) noexcept nogil:
    return sizeof(real) if is_integer(form) else size_of(form, flow.output)


cdef inline void move_flow(format_t* form, Flow* flow, Py_ssize_t values) noexcept nogil:
    move(form, &flow.x, values)
    move(form, &flow.dy, values)
    move(form, &flow.dtotal, values)
    move(form, &flow.next_x, values)
    move(form, &flow.next_other, values)
    flow.output.data = <void*>(<uintptr_t>flow.output.data + values * output_size(form, flow))


cdef inline bint is_light(format_t* form) noexcept nogil:
    """Whether a vector's own work is so slight that a loop should take several at once."""
    return not (format_t is Mixed or is_activated(form))


cdef inline bint may_interleave(format_t* form, const Flow* flow, int vectors) noexcept nogil:
    """Lines that are streamed a part at a time, several at once, reach memory in pieces."""
    return not flow.stream or vectors * LANES * output_size(form, flow) >= LINE


cdef inline bint crowds_a_set(format_t* form, const Flow* flow, Py_ssize_t stride) noexcept nogil:
    """Four rows of x and four of y, whole pages apart, would fill a set of L1."""
    return stride * output_size(form, flow) % 2048 == 0


cdef inline void fetch(
    const void* array, Py_ssize_t size, Py_ssize_t at, int vectors
) noexcept nogil:
    """Of several neighbouring vectors, one in each line asks."""
    cdef int k
    for k in range(vectors):
        if k * LANES * size % LINE == 0:
            prefetch(<uintptr_t>array + (at + k * LANES) * size)


cdef inline void fetch_inputs(
    format_t* form, const Flow* flow, Py_ssize_t at, int vectors
) noexcept nogil:
    if rarely(flow.fetches):
        fetch(flow.next_x.data, size_of(form, flow.next_x), at, vectors)
        if flow.fetches_other:
            fetch(flow.next_other.data, size_of(form, flow.next_other), at, vectors)


cdef inline void write_round(
    format_t* form, const Flow* flow, vec* results, int rows, int vectors, Py_ssize_t stride,
    Py_ssize_t i, int n,
) noexcept nogil:
    """After all of a round's loads: a store stalls a later load a multiple of 4 KiB away."""
    cdef Py_ssize_t ahead
    cdef int row, k
    if rarely(flow.activates):
        activate(flow.terms.activation, flow.terms.negative_slope, results, rows * vectors)
    if rarely(flow.adds_dtotal):
        for row in range(rows):
            for k in range(vectors):
                results[row * vectors + k] = results[row * vectors + k] + read(
                    form, flow.dtotal, row * stride + i + k * LANES, n
                )
    if rarely(flow.stream) and n == LANES:
        for row in range(rows):
            write_vectors(
                form, flow.output, row * stride + i, results + row * vectors, vectors, n, True
            )
    elif flow.writes:
        for row in range(rows):
            write_vectors(
                form, flow.output, row * stride + i, results + row * vectors, vectors, n, False
            )
        if n == LANES:
            ahead = OUTPUT_AHEAD + (rows * stride if rows > 1 else 0)
            fetch(flow.output.data, output_size(form, flow), rows * i + ahead, rows * vectors)
