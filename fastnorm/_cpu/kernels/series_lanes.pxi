# Moves the lanes' items between their arrays and float64 buffers of one vector for each position.
# Positions count from each lane's own first one. From the includer: elements.pxi.

from fastnorm._call cimport DType, item_size

cdef enum:
    MOVED = 128  # positions at a time, so that all the lanes find their buffer in the L1 cache


cdef struct Lanes:
    const SeriesCall* call
    int count
    char* series[8][6]  # of each lane, in each array
    const Stretch* stretches[8]
    Py_ssize_t length  # of the longest stretch
    Py_ssize_t lowest, highest  # No lane reads beyond these.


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


cdef struct Move:
    char* staged
    char* series
    const int64_t* order
    Py_ssize_t staged_step, step, first, stop


cdef inline void copy_each(Move m, int size, bint is_ordered, bint outward) noexcept nogil:
    cdef Py_ssize_t at
    cdef char* own
    for at in range(m.first, m.stop):
        own = m.series + (m.order[at] if is_ordered else at) * m.step
        if size > 8:
            prefetch(<uintptr_t>own + 64)  # for the next items, as so many rows elude the hardware
        memcpy(own if outward else m.staged, m.staged if outward else own, size)
        m.staged += m.staged_step


cdef inline void copy_sized(Move m, int size, bint outward) noexcept nogil:
    if m.order:
        copy_each(m, size, True, outward)
    else:
        copy_each(m, size, False, outward)


cdef inline void copy(Move m, int size, bint outward) noexcept nogil:
    if size == 8:
        copy_sized(m, 8, outward)
    elif size == 4:
        copy_sized(m, 4, outward)
    elif size == 2:
        copy_sized(m, 2, outward)
    elif size == 1:
        copy_sized(m, 1, outward)
    elif size == 16:
        copy_sized(m, 16, outward)
    elif size == 32:
        copy_sized(m, 32, outward)
    else:
        copy_sized(m, 8 * LANES, outward)


cdef inline bint lie_abreast(const Lanes* lanes, int array, int item) noexcept nogil:
    """Whether the lanes are neighbours in memory, at every position."""
    cdef bint abreast = lanes.count == LANES
    cdef int lane
    for lane in range(1, lanes.count):
        abreast &= lanes.stretches[lane] == lanes.stretches[0]
        abreast &= lanes.series[lane][array] - lanes.series[0][array] == lane * item
    return abreast


cdef inline void move(
    const Lanes* lanes, int array, char* staged, Py_ssize_t start, Py_ssize_t count, bint outward
) noexcept nogil:
    """In the array's own type. It skips what lies beyond a lane's reach."""
    cdef int item = item_size(<DType>lanes.call.types[array]), lane
    cdef bint abreast = lie_abreast(lanes, array, item)
    cdef const Stretch* own
    cdef Move m
    m.order, m.step, m.staged_step = lanes.call.order, lanes.call.along[array], LANES * item
    for lane in range(1 if abreast else lanes.count):
        own, m.series = lanes.stretches[lane], lanes.series[lane][array]
        m.first = max(own.first + start, own.low)
        m.stop = min(own.first + start + count, own.stop if array == RESULTS else own.high)
        if m.first < m.stop:
            m.staged = staged + ((m.first - own.first - start) * LANES + lane) * item
            copy(m, LANES * item if abreast else item, outward)


cdef void gather(
    const Lanes* lanes, int array, real* to, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """What lies beyond a lane's reach may be any number."""
    cdef int dtype = lanes.call.types[array]
    cdef Py_ssize_t done = 0, some
    cdef Stage raw
    while done < count:
        some = min(count - done, MOVED)
        if dtype == FLOAT64:
            move(lanes, array, <char*>(to + done * LANES), start + done, some, False)
        else:
            move(lanes, array, <char*>raw.values, start + done, some, False)
            widen(to + done * LANES, <char*>raw.values, dtype, some * LANES)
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


cdef void scatter(
    const Lanes* lanes, real* results, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    cdef int dtype = lanes.call.types[RESULTS], lane
    cdef Py_ssize_t done = 0, some, at
    cdef Stage raw
    cdef char* staged
    for lane in range(lanes.count):
        if lanes.stretches[lane].is_keyless:
            fill_lane(results, lane, 0, count, NAN)
    fill_masked(lanes, results, start, count, 0)
    while done < count:
        some, staged = min(count - done, MOVED), <char*>(results + done * LANES)
        if dtype != FLOAT64:
            staged = <char*>raw.values
            for at in range(some):
                write(staged, dtype, at * LANES, vector_at(results, done + at), LANES, False)
        move(lanes, RESULTS, staged, start + done, some, True)
        done += some
