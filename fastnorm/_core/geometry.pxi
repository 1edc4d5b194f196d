# Fits an array's axes to the five loops that every kernel runs; _call.pxd draws them.
# From the includer: Part and MAX_PARTS.

from fastnorm._call cimport CHANNEL, GROUP, LEVELS, ROW, RUN, SAMPLE, Level, Loops


cdef bint fit(Part* axes, int rank, Loops* loops) noexcept nogil:
    """Assign axes, outermost in memory first, to levels. False if they alternate too often.

    A sample gets the same rows, channels and run alone as in a batch, and so the same bits.
    """
    cdef Part* long_axes[MAX_PARTS]
    cdef int count = 0, i
    for i in range(rank):
        axes[i].level = SAMPLE if axes[i].kept else RUN
        if axes[i].size != 1:
            long_axes[count] = &axes[i]
            count += 1

    cdef int tail = skip_back(long_axes, count, False)
    cdef int groups = skip_back(long_axes, tail, True)
    cdef int rows = skip_back(long_axes, groups, False)
    if skip_back(long_axes, rows, True) > 0:
        return False

    cdef bint rows_free = tail == 0 or (tail == 1 and long_axes[0].axis == 0)
    if rows_free:
        rows = groups = tail
    elif groups == 0:
        # Nothing is reduced between the kept axes, so two levels can share them.
        while groups < tail and alike(long_axes[groups], long_axes[0]):
            groups += 1
        rows = groups
    assign(long_axes, rows, groups, ROW)
    assign(long_axes, groups, tail, GROUP)
    split_tail(long_axes + tail, count - tail, rows_free)
    measure(long_axes, count, loops)
    return True


cdef void split_tail(Part** axes, int count, bint rows_free) noexcept nogil:
    """Share the innermost reduced axes among run, channel and, if it is free, row."""
    cdef int run = count, channels
    while run > 0 and not axes[run - 1].weighted:
        run -= 1
    cdef bint weighted = run > 0
    if not weighted:
        run = skip_alike(axes, count)
    channels = skip_alike(axes, run) if rows_free else 0
    if rows_free and channels == 0 and not weighted:
        channels = run
    assign(axes, 0, channels, ROW)
    assign(axes, channels, run, CHANNEL)


cdef void measure(Part** axes, int count, Loops* loops) noexcept nogil:
    cdef Py_ssize_t mask_size = 1
    cdef bint weighted, masked
    cdef int level, i
    loops.weight_size = 1
    for level in reversed(range(<int>LEVELS)):
        loops.size[level] = 1
        weighted = masked = False
        for i in range(count):
            if axes[i].level == <Level>level:
                loops.size[level] *= axes[i].size
                weighted |= axes[i].weighted
                masked |= axes[i].masked
        loops.weight_stride[level] = loops.weight_size if weighted else 0
        loops.mask_stride[level] = mask_size if masked else 0
        if weighted:
            loops.weight_size *= loops.size[level]
        if masked:
            mask_size *= loops.size[level]


cdef inline bint alike(const Part* a, const Part* b) noexcept nogil:
    return a.weighted == b.weighted and a.masked == b.masked


cdef int skip_back(Part** axes, int end, bint kept) noexcept nogil:
    while end > 0 and axes[end - 1].kept == kept:
        end -= 1
    return end


cdef int skip_alike(Part** axes, int end) noexcept nogil:
    cdef int start = end
    while start > 0 and alike(axes[start - 1], axes[end - 1]):
        start -= 1
    return start


cdef void assign(Part** axes, int start, int end, Level level) noexcept nogil:
    cdef int i
    for i in range(start, end):
        axes[i].level = level
