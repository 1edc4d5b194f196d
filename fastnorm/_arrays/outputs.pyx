"""Memory for new NumPy outputs: aligned, on huge pages, and kept for reuse when it is freed.

The system clears each fresh page, which costs as much as the norm that then fills it.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, realloc
from posix.stdlib cimport posix_memalign

cnp.import_array()

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE MADV_NORMAL
    #endif
    #ifdef __GLIBC__
    #include <malloc.h>
    #else
    #define malloc_trim(pad) 0
    #endif
    """
    int malloc_trim(size_t pad) nogil
    int madvise(void* start, size_t size, int advice) nogil
    enum: MADV_HUGEPAGE

cdef extern from "numpy/ndarrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* (*malloc)(void* context, size_t size) noexcept nogil
        void* (*calloc)(void* context, size_t count, size_t size) noexcept nogil
        void* (*realloc)(void* context, void* data, size_t size) noexcept nogil
        void (*free)(void* context, void* data, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)
    object PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int rank, const cnp.npy_intp* shape,
        const cnp.npy_intp* strides, void* data, int flags, void* base,
    )


cdef enum:
    MAX_RANK = 64
    LINE = 64
    HUGE_PAGE = 2 << 20
    MANAGED_BYTES = 32 << 10  # smaller outputs gain less than a change of handler costs
    MOST_BLOCKS = 8

HUGE_BYTES = 2 * HUGE_PAGE
DEFAULT_LIMIT = 512 << 20


cdef struct Block:
    void* data
    size_t size


cdef Block blocks[MOST_BLOCKS]  # oldest first
cdef int count = 0
cdef size_t held = 0, limit = DEFAULT_LIMIT
cdef cython.pymutex lock


cdef size_t capacity_for(size_t size) noexcept nogil:
    """Sizes are rounded up, or shapes that vary would never meet a kept block.

    To a power of two, which keeps small blocks few and so in cache; a large one by at most 1/8.
    """
    cdef size_t step = MANAGED_BYTES
    while step < (size // 16 if size >= 2 * HUGE_PAGE else size):
        step *= 2
    return ((size or 1) + step - 1) & -step


cdef void* take(int i) noexcept nogil:
    global count, held
    cdef void* data = blocks[i].data
    held -= blocks[i].size
    count -= 1
    for i in range(i, count):
        blocks[i] = blocks[i + 1]
    return data


cdef void trim(int most_blocks, size_t most_bytes) noexcept nogil:
    while count > most_blocks or held > most_bytes:
        free(take(0))


cdef void* allocate(void* context, size_t size) noexcept nogil:
    size = capacity_for(size)
    cdef bint huge = size >= 2 * HUGE_PAGE
    cdef void* data
    cdef int i
    with lock:
        for i in reversed(range(count)):
            if blocks[i].size == size:
                return take(i)
    while posix_memalign(&data, HUGE_PAGE if huge else LINE, size):
        with lock:
            if count == 0:
                return NULL
            free(take(0))
    if huge:
        madvise(data, size, MADV_HUGEPAGE)
    return data


cdef void release(void* context, void* data, size_t size) noexcept nogil:
    global count, held
    size = capacity_for(size)
    with lock:
        if size <= limit and <uintptr_t>data % LINE == 0:
            trim(MOST_BLOCKS - 1, limit - size)
            blocks[count] = Block(data, size)
            count += 1
            held += size
            return
    free(data)


cdef void* allocate_zeros(void* context, size_t items, size_t size) noexcept nogil:
    return calloc(1, capacity_for(items * size))


cdef void* resize(void* context, void* data, size_t size) noexcept nogil:
    return realloc(data, capacity_for(size))


cdef PyDataMem_Handler functions
functions.name[:9] = b"fastnorm\0"
functions.version = 1
functions.allocator.malloc = allocate
functions.allocator.calloc = allocate_zeros
functions.allocator.realloc = resize
functions.allocator.free = release
cdef object handler = PyCapsule_New(&functions, "mem_handler", NULL)


cdef object new_array(int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, dtype):
    cdef cnp.npy_intp steps[MAX_RANK]
    cdef Py_ssize_t itemsize = (<cnp.dtype?>dtype).itemsize, size = itemsize
    cdef int i
    for i in range(rank):
        steps[i] = strides[i] * itemsize
        size *= shape[i]
    previous = PyDataMem_SetHandler(handler) if size >= MANAGED_BYTES else None
    try:
        Py_INCREF(dtype)  # NumPy takes the reference.
        return PyArray_NewFromDescr(
            cnp.ndarray, <cnp.dtype>dtype, rank, <const cnp.npy_intp*>shape, steps, NULL, 0, NULL
        )
    finally:
        if previous is not None:
            PyDataMem_SetHandler(previous)


def empty(shape, strides, dtype):
    cdef Py_ssize_t sizes[MAX_RANK]
    cdef Py_ssize_t steps[MAX_RANK]
    if len(shape) > MAX_RANK:
        raise ValueError(f"an array may have {<int>MAX_RANK} axes, not {len(shape)}")
    for i, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        sizes[i], steps[i] = size, stride
    return new_array(len(shape), sizes, steps, dtype)


def ask_for_huge_pages(uintptr_t start, size_t size):
    """For memory that another library allocated and nobody has touched yet."""
    cdef size_t skipped = -start % HUGE_PAGE
    madvise(<void*>(start + skipped), (size - skipped) // HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE)


def get_limit():
    return limit


def set_limit(size_t size):
    global limit
    with lock:
        limit = size
        trim(MOST_BLOCKS, size)
    malloc_trim(0)  # Freed blocks stay resident for as long as something lies above them.


def held_bytes():
    return held
