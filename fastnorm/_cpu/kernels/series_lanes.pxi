# Moves the lanes' items between their arrays and float64 buffers of one vector for each position.
# Positions count from each lane's own first one. A buffer needs room for whole squares of LANES
# positions. From the includer: elements.pxi.

from libc.string cimport memset

from fastnorm._call cimport UINT8, DType, item_size
from fastnorm._cpu.thresholds cimport SCATTERED_AHEAD


cdef extern from "simd_gather.h" nogil:
    void transpose(real* to, Py_ssize_t to_step, const real* source, Py_ssize_t step)

cdef enum:
    MOVED = 128  # positions at a time, so that a row for each lane fits a Stage


cdef struct Lanes:
    const SeriesCall* call
    int count
    char* series[8][6]  # of each lane, in each array
    const Stretch* stretches[8]
    Py_ssize_t length  # of the longest stretch
    Py_ssize_t lowest, highest  # No lane reads beyond these.


cdef struct Tallies:
    vec scale, pivot, rest, mean, var, count  # a Tally in each lane


cdef inline vec vector_at(const real* buffer, Py_ssize_t position) noexcept nogil:
    return load(buffer + position * LANES, LANES)


cdef inline void set_vector(real* buffer, Py_ssize_t position, vec v) noexcept nogil:
    store(buffer + position * LANES, v, LANES, False)


cdef inline void add_lane(Lanes* lanes, const uintptr_t* at, const Stretch* own) noexcept nogil:
    if lanes.count == 0:
        lanes.length = lanes.lowest = lanes.highest = 0
    memcpy(lanes.series[lanes.count], at, sizeof(lanes.series[0]))
    lanes.stretches[lanes.count] = own
    lanes.count += 1
    lanes.length = max(lanes.length, own.stop - own.first)
    lanes.lowest = min(lanes.lowest, own.low - own.first)
    lanes.highest = max(lanes.highest, own.high - own.first)


cdef struct Ahead:
    # Where the next items probably lie. They are fetched during these ones' arithmetic.
    uintptr_t values, results
    Py_ssize_t values_step, results_step


cdef inline Ahead ahead_of(const Lanes* lanes) noexcept nogil:
    """Right behind these, if their positions are dense. Otherwise it names one harmless place."""
    cdef const SeriesCall* call = lanes.call
    cdef uintptr_t starts[2]
    cdef Py_ssize_t steps[2]
    cdef int array, last = lanes.count - 1
    for array in range(RESULTS + 1):
        starts[array], steps[array] = <uintptr_t>call, 0
        if not call.order and call.along[array] == item_size(<DType>call.types[array]):
            starts[array] = <uintptr_t>lanes.series[last][array]
            starts[array] += lanes.stretches[last].stop * call.along[array]
            steps[array] = LANES * call.along[array]
    return Ahead(starts[VALUES], starts[RESULTS], steps[VALUES], steps[RESULTS])


cdef inline void fetch(Ahead ahead, Py_ssize_t at) noexcept nogil:
    prefetch(ahead.values + at * ahead.values_step)
    prefetch(ahead.results + at * ahead.results_step)


cdef struct Span:
    # What a lane reaches of some positions, in one array.
    char* series
    const int64_t* order
    Py_ssize_t step, first, count
    Py_ssize_t skipped  # the positions before the first
    Py_ssize_t last  # of the series, from the first


cdef inline Span span_of(
    const Lanes* lanes, int lane, int array, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    cdef const Stretch* own = lanes.stretches[lane]
    cdef Py_ssize_t first = max(own.first + start, own.low)
    cdef Py_ssize_t stop = own.stop if array == RESULTS else own.high
    stop = min(own.first + start + count, stop)
    return Span(
        lanes.series[lane][array], lanes.call.order, lanes.call.along[array], first,
        max(stop - first, 0), min(first - own.first - start, count), lanes.call.length - 1 - first,
    )


cdef inline char* place_in(Span span, Py_ssize_t at) noexcept nogil:
    at += span.first
    return span.series + (span.order[at] if span.order else at) * span.step


cdef inline void copy_each(char* dense, Span span, int size, bint outward) noexcept nogil:
    cdef Py_ssize_t at
    cdef char* own
    for at in range(span.count):
        own = place_in(span, at)
        if span.order:
            prefetch(<uintptr_t>place_in(span, min(at + SCATTERED_AHEAD, span.last)))
        memcpy(own if outward else dense + at * size, dense + at * size if outward else own, size)


cdef inline void copy(char* dense, Span span, int size, bint outward) noexcept nogil:
    if size == 8:
        copy_each(dense, span, 8, outward)
    elif size == 4:
        copy_each(dense, span, 4, outward)
    elif size == 2:
        copy_each(dense, span, 2, outward)
    else:
        copy_each(dense, span, 1, outward)


cdef inline void move_vectors(real* buffer, Span span, int dtype, bint outward) noexcept nogil:
    """Each position of the span is a whole vector."""
    cdef Py_ssize_t at
    cdef char* own
    for at in range(span.count):
        own = place_in(span, at)
        prefetch(<uintptr_t>own + 64)  # for the next items: the hardware cannot follow many rows
        if outward:
            write(own, dtype, 0, vector_at(buffer, at), LANES, False)
        else:
            set_vector(buffer, at, read(own, dtype, 0, LANES))


cdef inline void move_abreast(real* buffer, Span span, int dtype, bint outward) noexcept nogil:
    if dtype == FLOAT64:
        move_vectors(buffer, span, FLOAT64, outward)
    elif dtype == FLOAT32:
        move_vectors(buffer, span, FLOAT32, outward)
    else:
        move_vectors(buffer, span, dtype, outward)


cdef inline bint lie_abreast(const Lanes* lanes, int array) noexcept nogil:
    """Whether the lanes are neighbours in memory at every position, in a type that `read` takes."""
    cdef int dtype = lanes.call.types[array], item = item_size(<DType>dtype), lane
    cdef bint abreast = lanes.count == LANES and (dtype <= FLOAT64 or UINT8 <= dtype <= UINT16)
    for lane in range(1, lanes.count):
        abreast &= lanes.stretches[lane] == lanes.stretches[0]
        abreast &= lanes.series[lane][array] - lanes.series[0][array] == lane * item
    return abreast


cdef inline void read_row(real* row, Span span, int dtype) noexcept nogil:
    cdef int item = item_size(<DType>dtype)
    cdef Stage raw
    if span.step == item and not span.order:
        widen(row, place_in(span, 0), dtype, span.count)
    elif dtype == FLOAT64:
        copy(<char*>row, span, item, False)
    else:
        copy(<char*>raw.values, span, item, False)
        widen(row, <char*>raw.values, dtype, span.count)


cdef inline void write_row(const real* row, Span span, int dtype) noexcept nogil:
    cdef int item = item_size(<DType>dtype)
    cdef Stage raw
    if span.step == item and not span.order:
        narrow(place_in(span, 0), row, dtype, span.count)
    elif dtype == FLOAT64:
        copy(<char*>row, span, item, True)
    else:
        narrow(<char*>raw.values, row, dtype, span.count)
        copy(<char*>raw.values, span, item, True)


cdef void gather(
    const Lanes* lanes, int array, real* to, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """With 0 for what lies beyond a lane's reach."""
    cdef int dtype = lanes.call.types[array], lane
    cdef Py_ssize_t done = 0, some, at
    cdef Span span = span_of(lanes, 0, array, start, count)
    cdef Stage rows
    if lie_abreast(lanes, array):
        if span.count < count:
            memset(to, 0, count * sizeof(vec))
        move_abreast(to + span.skipped * LANES, span, dtype, False)
        return
    memset(rows.values + lanes.count * MOVED, 0, (LANES - lanes.count) * MOVED * sizeof(real))
    while done < count:
        some = min(count - done, MOVED)
        for lane in range(lanes.count):
            span = span_of(lanes, lane, array, start + done, some)
            if span.count < some:
                memset(rows.values + lane * MOVED, 0, some * sizeof(real))
            if span.count:
                read_row(rows.values + lane * MOVED + span.skipped, span, dtype)
        for at in range((some + LANES - 1) // LANES):
            transpose(to + (done + at * LANES) * LANES, LANES, rows.values + at * LANES, MOVED)
        done += some


cdef inline void fill_lane(
    real* buffer, int lane, Py_ssize_t start, Py_ssize_t stop, real value
) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(start, stop):
        buffer[at * LANES + lane] = value


cdef void fill_masked(
    const Lanes* lanes, real* buffer, Py_ssize_t start, Py_ssize_t count, real value
) noexcept nogil:
    cdef Py_ssize_t done = 0, some, at
    cdef Stage valid
    cdef flags stays
    while done < count and lanes.call.data[VALID]:
        some = min(count - done, MOVED)
        gather(lanes, VALID, valid.values, start + done, some)
        for at in range(some):
            stays = less(splat(0), vector_at(valid.values, at))
            set_vector(buffer, done + at, choose(stays, vector_at(buffer, done + at), splat(value)))
        done += some


cdef void fill_absent(
    const Lanes* lanes, real* buffer, Py_ssize_t start, Py_ssize_t count, real value
) noexcept nogil:
    """Where a position is masked, or beyond its lane's reach."""
    cdef const Stretch* own
    cdef int lane
    for lane in range(lanes.count):
        own = lanes.stretches[lane]
        fill_lane(buffer, lane, 0, min(own.low - own.first - start, count), value)
        fill_lane(buffer, lane, max(own.high - own.first - start, 0), count, value)
    for lane in range(lanes.count, LANES):
        fill_lane(buffer, lane, 0, count, value)
    fill_masked(lanes, buffer, start, count, value)


cdef void scatter(const Lanes* lanes, real* results) noexcept nogil:
    cdef int dtype = lanes.call.types[RESULTS], lane
    cdef Py_ssize_t done = 0, count = lanes.length, some, at
    cdef Span span
    cdef Stage rows
    for lane in range(lanes.count):
        if lanes.stretches[lane].is_keyless:
            fill_lane(results, lane, 0, count, NAN)
    fill_masked(lanes, results, 0, count, 0)
    if lie_abreast(lanes, RESULTS):
        move_abreast(results, span_of(lanes, 0, RESULTS, 0, count), dtype, True)
        return
    while done < count:
        some = min(count - done, MOVED)
        for at in range((some + LANES - 1) // LANES):
            transpose(rows.values + at * LANES, MOVED, results + (done + at * LANES) * LANES, LANES)
        for lane in range(lanes.count):
            span = span_of(lanes, lane, RESULTS, done, some)
            if span.count:
                write_row(rows.values + lane * MOVED, span, dtype)
        done += some


cdef void swap_with_table(const Lanes* lanes, Tallies* tallies, bint outward) noexcept nogil:
    cdef real* fields = <real*>tallies
    cdef real* own
    cdef Py_ssize_t step = lanes.call.along[TABLE]
    cdef int lane, field
    for lane in range(lanes.count):
        own = <real*>(lanes.series[lane][TABLE] + lanes.stretches[lane].row * step)
        for field in range(<int>(sizeof(Tallies) // sizeof(vec))):
            if outward:
                own[field] = fields[field * LANES + lane]
            else:
                fields[field * LANES + lane] = own[field]
