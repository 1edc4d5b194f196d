# What each pass does to one vector: every formula of the engine, once.
#
# Needs format_t, tags.pxi, storage.pxi, activations.pxi, scratch.pxi and walk.pxi.

from libc.stdint cimport uint8_t, uintptr_t

from fastnorm._call cimport IDENTITY, LEAKY_RELU, UNSCALED, Activation, Buffer
from fastnorm._cpu.job cimport LINE, Job
from fastnorm._cpu.kernels.simd cimport (
    DOUBLE_PRECISION, LANES, first_lanes, flags, load, load_flags, multiply_add, numbers_among,
    only, prefetch, splat, vec,
)

cdef enum:
    CHAIN = 16  # additions in a real before the sum moves on to a higher level


# What a kernel reads of its walk, copied so that the compiler can hold it in registers across
# stores, and with a constant wherever the format decides.
cdef struct Flow:
    Buffer x, output, dy, dtotal
    Buffer weight, bias  # where each lane has its own
    Buffer next_x, next_other  # what to prefetch: x, and dy or the residual
    bint fetches
    bint masked, skips_nan
    bint activated
    Activation activation
    vec negative_slope
    bint writes, stream, adds_dtotal
    bint variance_term
    bint lean  # no mean and no bias; in Gradient, no sums


# h = (x - head) * rstd + shift, where head is the mean rounded to a real and shift makes up the
# rest. Subtracting the head first is what keeps a large mean from costing accuracy.
cdef struct Coefficients:
    vec head, rstd, shift
    vec weight, bias
    vec gradient_mean, gradient_slope  # E[g * weight] and -k * E[g * weight * h]


cdef struct Sums:
    vec first, second  # of a and of a * b
    vec count
    vec alarm  # of g * g, which overflows well before any sum of g can


cdef inline void move(format_t* form, Buffer* array, Py_ssize_t values) noexcept nogil:
    """By way of an integer, since the array may be absent or the address beyond it."""
    array.data = <void*>(<uintptr_t>array.data + values * size_of(form, array[0]))


cdef inline Py_ssize_t output_size(format_t* form, const Flow* flow) noexcept nogil:
    return sizeof(float) if format_t is Bytes or format_t is Shorts else size_of(form, flow.output)


cdef inline void move_flow(format_t* form, Flow* flow, Py_ssize_t values) noexcept nogil:
    move(form, &flow.x, values)
    move(form, &flow.dy, values)
    move(form, &flow.dtotal, values)
    move(form, &flow.next_x, values)
    move(form, &flow.next_other, values)
    flow.output.data = <void*>(<uintptr_t>flow.output.data + values * output_size(form, flow))


cdef inline Flow start_flow(format_t* form, const Walk* walk) noexcept nogil:
    cdef const Job* job = walk.job
    cdef Flow flow
    flow.x, flow.output = job.source, job.output
    flow.dy, flow.dtotal = job.call.dy, job.call.dtotal
    flow.fetches = walk.ahead != 0
    flow.next_x = job.call.x
    flow.next_other = job.call.residual if job.call.residual.data else (
        job.call.dy if job.call.dy.data else job.call.x
    )
    move(form, &flow.next_x, walk.ahead)
    move(form, &flow.next_other, walk.ahead)
    flow.masked = format_t is Masked or (format_t is Mixed and walk.mask != NULL)
    flow.skips_nan = format_t is Gapped or (format_t is Mixed and job.call.skips_nan)
    flow.activation = job.call.activation
    flow.activated = is_activated(form) or (format_t is Mixed and flow.activation != IDENTITY)
    flow.negative_slope = splat(job.call.negative_slope if flow.activation == LEAKY_RELU else 0)
    flow.writes = flow.stream = flow.lean = False
    flow.adds_dtotal = format_t is not Masked and job.call.dtotal.data != NULL
    flow.variance_term = job.call.scaling != UNSCALED and not job.call.frozen
    return flow


cdef inline bint counts(pass_t* step, const Flow* flow) noexcept nogil:
    if pass_t is CentredSums:
        return flow.masked or flow.skips_nan
    return pass_t is GradientSums and flow.masked


cdef inline void clear(Sums* sums) noexcept nogil:
    sums.first = sums.second = sums.count = sums.alarm = splat(0)


cdef inline void accumulate(Sums* sums, vec a, vec b) noexcept nogil:
    sums.first = sums.first + a
    sums.second = multiply_add(a, b, sums.second)


cdef inline void add_sums(Sums* sums, const Sums* other) noexcept nogil:
    sums.first = sums.first + other.first
    sums.second = sums.second + other.second
    sums.count = sums.count + other.count
    sums.alarm = sums.alarm + other.alarm


cdef inline void sound_alarm(pass_t* step, Sums* sums) noexcept nogil:
    """Make a sum NaN if g is too large for float32, even where a small weight hides that."""
    if pass_t is GradientSums and not DOUBLE_PRECISION:
        sums.second = multiply_add(sums.alarm, splat(0), sums.second)


cdef inline void splat_statistics(
    pass_t* step, Coefficients* c, const Statistics* groups, Py_ssize_t i
) noexcept nogil:
    c.head = splat(groups.head[i])
    if pass_t is not CentredSums:
        c.rstd = splat(groups.rstd[i])
        c.shift = splat(groups.shift[i])
    if pass_t is Gradient:
        c.gradient_mean = splat(groups.gradient_mean[i])
        c.gradient_slope = splat(groups.gradient_slope[i])


cdef inline void load_statistics(
    pass_t* step, Coefficients* c, const Statistics* columns, Py_ssize_t i, int n
) noexcept nogil:
    c.head = load(columns.head + i, n)
    if pass_t is not CentredSums:
        c.rstd = load(columns.rstd + i, n)
        c.shift = load(columns.shift + i, n)
    if pass_t is Gradient:
        c.gradient_mean = load(columns.gradient_mean + i, n)
        c.gradient_slope = load(columns.gradient_slope + i, n)


cdef inline void fold_weight(Coefficients* c) noexcept nogil:
    """Make rstd and shift give y at once, where the weight changes no faster than they do."""
    c.shift = multiply_add(c.shift, c.weight, c.bias)
    c.rstd = c.rstd * c.weight


cdef inline void fetch(
    const void* array, Py_ssize_t size, Py_ssize_t at, int vectors
) noexcept nogil:
    """Of several neighbouring vectors, one in each line asks."""
    cdef int turn
    for turn in range(vectors):
        if turn * LANES * size % LINE == 0:
            prefetch(<uintptr_t>array + (at + turn * LANES) * size)


cdef inline void fetch_inputs(
    format_t* form, pass_t* step, const Flow* flow, Py_ssize_t at, int vectors
) noexcept nogil:
    if flow.fetches:
        fetch(flow.next_x.data, size_of(form, flow.next_x), at, vectors)
        if pass_t is GradientSums or pass_t is Gradient or (pass_t is Apply and flow.stream):
            fetch(flow.next_other.data, size_of(form, flow.next_other), at, vectors)


cdef inline vec visit(
    format_t* form, pass_t* step, const Flow* flow, const Coefficients* c, bint folded,
    Sums* sums, Py_ssize_t at, const uint8_t* mask, int n,
) noexcept nogil:
    """Add to the sums, and return the output of a pass that has one."""
    cdef bint masked = flow.masked, partial = masked or n != LANES
    cdef flags valid = load_flags(mask, n) if masked else first_lanes(n)
    cdef vec h, g, result

    if pass_t is CentredSums and flow.lean:
        result = read(form, flow.x, at, n)
        sums.second = multiply_add(result, result, sums.second)

    elif pass_t is CentredSums:
        result = read_number(form, flow.x, at, n) - c.head
        if flow.skips_nan:
            valid = numbers_among(valid, result)
        if partial or flow.skips_nan:
            result = only(valid, result)
        accumulate(sums, result, result)

    elif pass_t is Apply and format_t is Quantized:
        result = read(form, flow.x, at, n) * c.weight + c.bias

    elif pass_t is Apply and flow.lean:
        result = multiply_add(read(form, flow.x, at, n) * c.rstd, c.weight, splat(0))

    elif pass_t is Apply:
        result = multiply_add(read_number(form, flow.x, at, n) - c.head, c.rstd, c.shift)
        if not folded:
            result = multiply_add(result, c.weight, c.bias)
        if flow.activated:
            result = activate(flow.activation, flow.negative_slope, result)
        if masked:
            result = only(valid, result)

    else:
        h = multiply_add(read(form, flow.x, at, n) - c.head, c.rstd, c.shift)
        g = read(form, flow.dy, at, n)
        if flow.activated:
            result = multiply_add(h, c.weight, c.bias)
            g = g * activation_slope(flow.activation, flow.negative_slope, result)
        if partial:
            h = only(valid, h)
            g = only(valid, g)
        result = g * c.weight

        if pass_t is GradientSums:
            accumulate(sums, only(valid, result) if masked else result, h)
            sums.alarm = multiply_add(g, g, sums.alarm)
        else:
            if not flow.lean:
                accumulate(sums, g, h)
            result = result - c.gradient_mean
            if flow.variance_term:
                result = multiply_add(h, c.gradient_slope, result)
            result = result * c.rstd
            if masked:
                result = only(valid, result)
            if flow.adds_dtotal:
                result = result + read(form, flow.dtotal, at, n)

    if counts(step, flow):
        sums.count = sums.count + only(valid, splat(1))
    return result
