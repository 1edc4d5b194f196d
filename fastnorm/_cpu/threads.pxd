# `thread` is below the `threads` given to parallel_for.
ctypedef void (*Body)(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil

# How many threads a call may use now: 1 in a forked child or inside a parallel region.
cdef int available_threads() noexcept nogil

# How many of those are worth waking for this many values, which come in so many parts.
cdef int threads_for(Py_ssize_t values, Py_ssize_t parts) noexcept nogil

# Cut range(count) into one contiguous share for each thread, the same way every time. While other
# programs keep the cores busy, the calling thread runs all the shares itself.
cdef void parallel_for(Body body, void* context, Py_ssize_t count, int threads) noexcept nogil
