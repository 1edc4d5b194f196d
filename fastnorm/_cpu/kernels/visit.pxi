# What each pass does to one vector. The two families differ only in how they walk memory and
# where they keep the coefficients and sums.

from libc.stdint cimport uint8_t, uintptr_t

from fastnorm._call cimport GROUP, IDENTITY, LEAKY_RELU, ROW, SAMPLE, UNSCALED, Activation, Buffer
from fastnorm._cpu.job cimport Job, Pair, Piece
from fastnorm._cpu.kernels.simd cimport (
    LANES, add_lane_sums, first_lanes, flags, load_flags, multiply_add, numbers_among, only,
    prefetch, splat, vec,
)

cdef enum:
    CHAIN = 16  # additions in a real before the sum moves on to a higher level


# A local copy of the job, which the compiler can hold in registers across stores.
cdef struct Flow:
    Buffer x, output, dy, dtotal, weight, bias
    bint masked, skips_nan
    Activation activation
    vec negative_slope
    bint stream
    bint variance_term
    uintptr_t next_first, next_second  # the inputs, `ahead` further on
    Py_ssize_t first_size, second_size


# h = (x - head) * rstd + shift, where head is the mean rounded to a real and shift makes up the
# rest. Subtracting the head first is what keeps a large mean from costing accuracy.
cdef struct Coefficients:
    vec head, rstd, shift
    vec weight, bias
    vec gradient_mean, gradient_slope  # E[g * weight] and -k * E[g * weight * h]


# Sums of a and of a * b. Taking turns among up to four hides latency and shortens the chains.
cdef struct Sums:
    vec first[4]
    vec second[4]
    vec count


cdef inline bint is_masked(format_t* form, const Job* job) noexcept nogil:
    return format_t is Masked or (format_t is Mixed and job.call.mask != NULL)


cdef inline Flow start_flow(format_t* form, const Job* job, const Piece* piece) noexcept nogil:
    cdef Flow flow
    cdef Buffer second = job.call.residual if job.call.residual.data else job.call.dy
    flow.x = job.source
    flow.output = job.output
    flow.dy = job.call.dy
    flow.dtotal = job.call.dtotal
    flow.weight = job.call.weight
    flow.bias = job.call.bias
    flow.masked = is_masked(form, job)
    flow.skips_nan = format_t is Gapped or (format_t is Mixed and job.call.skips_nan)
    flow.activation = job.call.activation
    flow.negative_slope = splat(job.call.negative_slope if flow.activation == LEAKY_RELU else 0)
    flow.stream = False
    flow.variance_term = job.call.scaling != UNSCALED and not job.call.frozen
    flow.first_size = size_of(form, job.call.x)
    flow.second_size = size_of(form, second)
    flow.next_first = <uintptr_t>job.call.x.data + piece.ahead * flow.first_size
    flow.next_second = <uintptr_t>second.data + piece.ahead * flow.second_size if second.data else 0
    return flow


cdef inline bint counts(pass_t* step, const Flow* flow) noexcept nogil:
    if pass_t is CentredSums:
        return flow.masked or flow.skips_nan
    return pass_t is GradientSums and flow.masked


cdef inline void clear(Sums* sums) noexcept nogil:
    sums.first[0] = sums.first[1] = sums.first[2] = sums.first[3] = splat(0)
    sums.second[0] = sums.second[1] = sums.second[2] = sums.second[3] = splat(0)
    sums.count = splat(0)


cdef inline void take_turn(vec* turns, int ways, vec updated) noexcept nogil:
    if ways > 1:
        turns[0] = turns[1]
    if ways > 2:
        turns[1] = turns[2]
        turns[2] = turns[3]
    turns[ways - 1] = updated


cdef inline void accumulate(Sums* sums, int ways, vec a, vec b) noexcept nogil:
    take_turn(sums.first, ways, sums.first[0] + a)
    take_turn(sums.second, ways, multiply_add(a, b, sums.second[0]))


cdef inline vec total(const vec* turns, int ways) noexcept nogil:
    if ways == 4:
        return (turns[0] + turns[1]) + (turns[2] + turns[3])
    return turns[0] + turns[1] if ways == 2 else turns[0]


cdef inline void add_totals(Pair* totals, const Sums* sums, int ways) noexcept nogil:
    add_lane_sums(&totals.first, total(sums.first, ways), total(sums.second, ways))


cdef inline Py_ssize_t index(
    const Py_ssize_t* strides, Py_ssize_t sample, Py_ssize_t row, Py_ssize_t group
) noexcept nogil:
    return sample * strides[<int>SAMPLE] + row * strides[<int>ROW] + group * strides[<int>GROUP]


cdef inline void splat_parameters(Coefficients* c, const Flow* flow, Py_ssize_t at) noexcept nogil:
    c.weight = splat(read_parameter(flow.weight, at, 1))
    c.bias = splat(read_parameter(flow.bias, at, 0))


cdef inline void fold_weight(Coefficients* c) noexcept nogil:
    """Make rstd and shift give y at once, where the weight changes no faster than they do."""
    c.shift = multiply_add(c.shift, c.weight, c.bias)
    c.rstd = c.rstd * c.weight


cdef inline void fetch_ahead(pass_t* step, const Flow* flow, Py_ssize_t at) noexcept nogil:
    prefetch(flow.next_first + at * flow.first_size)
    if pass_t is GradientSums or pass_t is Gradient or (pass_t is Apply and flow.next_second):
        prefetch(flow.next_second + at * flow.second_size)


cdef inline void visit(
    format_t* form, pass_t* step, const Flow* flow, const Coefficients* c, bint folded,
    Sums* sums, int ways, Py_ssize_t at, const uint8_t* mask, int n,
) noexcept nogil:
    cdef bint masked = flow.masked, partial = masked or n != LANES
    cdef bint activated = format_t is Activated or (
        format_t is Mixed and flow.activation != IDENTITY
    )
    cdef flags valid = load_flags(mask, n) if masked else first_lanes(n)
    cdef vec d, h, g, result

    if pass_t is CentredSums:
        d = read_number(form, flow.x, at, n) - c.head
        if flow.skips_nan:
            valid = numbers_among(valid, d)
        if partial or flow.skips_nan:
            d = only(valid, d)
        accumulate(sums, ways, d, d)

    elif pass_t is Apply and format_t is Quantized:
        write(form, flow.output, at, read(form, flow.x, at, n) * c.weight + c.bias, n, False)

    elif pass_t is Apply:
        result = multiply_add(read_number(form, flow.x, at, n) - c.head, c.rstd, c.shift)
        if not folded:
            result = multiply_add(result, c.weight, c.bias)
        if activated:
            result = activate(flow.activation, flow.negative_slope, result)
        if masked:
            result = only(valid, result)
        write(form, flow.output, at, result, n, flow.stream)

    else:
        h = multiply_add(read(form, flow.x, at, n) - c.head, c.rstd, c.shift)
        g = read(form, flow.dy, at, n)
        if activated:
            result = multiply_add(h, c.weight, c.bias)
            g = g * activation_slope(flow.activation, flow.negative_slope, result)
        if partial:
            h = only(valid, h)
            g = only(valid, g)

        if pass_t is GradientSums:
            accumulate(sums, ways, g * c.weight, h)
        else:
            accumulate(sums, ways, g, h)
            if flow.output.data:
                result = g * c.weight - c.gradient_mean
                if flow.variance_term:
                    result = multiply_add(h, c.gradient_slope, result)
                result = result * c.rstd
                if masked:
                    result = only(valid, result)
                if format_t is not Masked and flow.dtotal.data:
                    result = result + read(form, flow.dtotal, at, n)
                write(form, flow.output, at, result, n, flow.stream)

    if counts(step, flow):
        sums.count = sums.count + only(valid, splat(1))
