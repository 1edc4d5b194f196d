# A call's working memory. One block is kept between calls, since malloc and free of that much take
# a tenth of a small call's time. Needs nothing from its includer.

from libc.stdlib cimport free, malloc

from fastnorm._cpu.thresholds cimport KEPT_BYTES


cdef extern from * nogil:
    void* exchange "__atomic_exchange_n"(void** place, void* value, int order)
    enum: ACQUIRE_RELEASE "__ATOMIC_ACQ_REL"

cdef void* kept = NULL


cdef inline void* borrow(size_t size) noexcept nogil:
    if size > KEPT_BYTES:
        return malloc(size)
    cdef void* block = exchange(&kept, NULL, ACQUIRE_RELEASE)
    return block if block else malloc(KEPT_BYTES)


cdef inline void give_back(void* block, size_t size) noexcept nogil:
    free(block if size > KEPT_BYTES else exchange(&kept, block, ACQUIRE_RELEASE))
